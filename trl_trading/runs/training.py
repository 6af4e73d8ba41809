"""Training a run, or resuming one: checkpoints, results and the report."""

import math
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from trl_trading import stats
from trl_trading.collectors.workers import WorkerError
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.result import AGENT
from trl_trading.experiment import migrations
from trl_trading.experiment.build import make_algorithm, run_label, strategy_label
from trl_trading.experiment.code import config_parts, refuse_edits
from trl_trading.experiment.config import Config, check_same, run_identity
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.instantiate import instantiate
from trl_trading.experiment.policy_folder import BEFORE_REFIT, SavedPolicy
from trl_trading.experiment.run_folder import (
    Run,
    output_folder,
    saved_config,
    with_absolute_paths,
)
from trl_trading.losses.auxiliary import StudentLoss
from trl_trading.policies import Specs
from trl_trading.policies.agent import TrainingRecord
from trl_trading.policies.policy import Policy
from trl_trading.reporting.report import Report
from trl_trading.runs.ensemble import EnsembleTrainer, Fit, describe_selection
from trl_trading.runs.writer import RUN_FILES, RunWriter
from trl_trading.strategies.agents import fitted_agent
from trl_trading.tasks.base import Task, make_task
from trl_trading.tasks.trading.task import TradingTask
from trl_trading.training import Trainer
from trl_trading.training.checkpoints import Checkpoints
from trl_trading.training.loggers import Logger
from trl_trading.utils import progress, storage
from trl_trading.utils.process import SignalHandler, isolated

_SECONDS_BETWEEN_CHECKPOINTS = 30


class TrainingJob:
    """Trains a policy into `config.out`, whose lock the caller holds.

    The constructor checks the whole config, and writes nothing to the folder.
    """

    def __init__(self, task: Task, callbacks: Sequence[Any] = ()) -> None:
        self.task, config = task, task.config
        self.label, self.folder = run_label(config), Path(str(config.out))
        self.logger = instantiate(config.logger, "logger", Logger)
        self.logger.check()
        self.ensemble = ensemble = EnsembleTrainer(task, callbacks)
        self.writer = RunWriter(
            task, replace(config, frames=ensemble.budget, selection=ensemble.selection)
        )
        record = self.trainer.learner.policy.record or TrainingRecord()
        self.writer.warnings = [*dict.fromkeys(task.warnings + record.warnings)]
        self._checkpoints = Checkpoints(self.folder / "checkpoint")
        if task.experiment.own_parts():
            self._try_saving()

    @property
    def trainer(self) -> Trainer:
        return self.ensemble.trainer

    @property
    def config(self) -> Config:
        return self.writer.config

    @property
    def identity(self) -> dict[str, Any]:
        return run_identity(self.config, self.task.data_hash, self.task.experiment.extra_transforms)

    def _try_saving(self) -> None:
        """Save and reload before training, to fail early if a user's part cannot be loaded."""
        with tempfile.TemporaryDirectory() as scratch, isolated():
            try:
                saved = self._save_policy(Path(scratch, "policy"), self.trainer.best_policy())
                self.writer.reloaded(saved, self.trainer.env)
                Checkpoints(Path(scratch)).check(self.trainer.snapshot())
            except Exception as error:
                reason = (str(error).strip().splitlines() or [""])[0][:300]
                raise UserError(
                    f"A run with these parts could not be loaded again ({reason}). Keep what your "
                    "own parts learn in buffers or parameters, which their constructors make."
                ) from error

    def _save_policy(self, folder: Path, policy: Policy) -> SavedPolicy:
        env, members = self.trainer.env, len(policy.networks)
        return self.writer.write_agent(policy, env, policy.specs, folder, members)

    def restore(self) -> None:
        """Restore the newest checkpoint, if there is one."""
        if (state := self._checkpoints.load()) is None:
            return
        state = migrations.checkpoint(state)
        check_same(state["identity"], self.identity, self.folder)
        trainer = self.trainer
        if trainer.budget <= state["trainer"]["frames"] - trainer.source.frames:
            raise UserError(
                f"frames={trainer.budget} is below the {state['trainer']['frames']:,} that the run "
                "has done. Raise it."
            )
        self.ensemble.restore(state)

    def run(self, trained: Callable[[], None] = lambda: None) -> Report | None:
        """Train to the budget, call `trained`, then write the policy, results and report."""
        self.writer.write_config()
        self._write_info()
        advice = f"Go on with: trl-trading resume {shlex.quote(f'run={self.folder}')}"
        self.logger.open(self.folder, vars(self.config))
        with SignalHandler(advice) as signals:
            with closing(self.logger):
                try:
                    fits = self._train(signals)
                except WorkerError as error:
                    self._save()
                    raise UserError(f"{error} {advice}") from error
            trained()
            return self._finish(fits)

    def _train(self, signals: SignalHandler) -> list[Fit]:
        """Run every fit that is left, and return them all."""
        ensemble, config = self.ensemble, self.config
        progress.say(self.task.describe(self.trainer.env))
        with progress.bar(
            f"Training {self.label}", ensemble.count * ensemble.budget, "frames"
        ) as show:
            while True:
                self._train_fit(signals, show)
                done = [*ensemble.earlier, ensemble.finish()]
                if config.refit and len(done) == ensemble.validated:
                    self._save_policy(self.folder / BEFORE_REFIT, ensemble.policy(done))
                if len(done) == ensemble.count:
                    break
                ensemble.start_next(done[-1])
        self.logger.publish(ensemble.curve)
        return done

    def _train_fit(self, signals: SignalHandler, show: Callable[[int, str], None]) -> None:
        ensemble, trainer, every, remark = (
            self.ensemble,
            self.trainer,
            self.config.checkpoint_every,
            "",
        )
        saved_frames, saved_time = trainer.frames, time.monotonic()
        signals.wait = True
        with closing(ensemble.rounds()) as rounds:
            for row in rounds:
                if row is not None:
                    remark = f"(validation score {row['valid_score']:+.3g})"
                    self.writer.write_curve(pd.DataFrame(ensemble.curve))
                show(len(ensemble.earlier) * ensemble.budget + trainer.frames, remark)
                if every is None:
                    due = time.monotonic() - saved_time > _SECONDS_BETWEEN_CHECKPOINTS
                else:
                    due = trainer.frames // every > saved_frames // every
                if (stopping := signals.pending) or due or trainer.frames >= trainer.budget:
                    self._save()
                    saved_frames, saved_time = trainer.frames, time.monotonic()
                if stopping:
                    break
        signals.wait = False
        signals.raise_pending()

    def _save(self) -> None:
        state = {"identity": self.identity, **self.ensemble.snapshot()}
        self._checkpoints.save(self.ensemble.frames, state)
        self._write_info()
        self.logger.publish(self.ensemble.curve)

    def _finish(self, fits: list[Fit]) -> Report | None:
        config, writer, env = self.config, self.writer, self.trainer.env
        final = fits[-config.members :]
        saved = self._save_policy(self.folder / "policy", self.ensemble.policy(final))
        for term in self.trainer.learner.terms.values():
            if isinstance(term, StudentLoss):
                saved.as_student(term.hidden).write(term.policy, env)
        valid = test = writer.reloaded(saved, env)
        if config.refit:
            valid = writer.reloaded(SavedPolicy.open(self.folder / BEFORE_REFIT), env)
        kept_at = final[0].kept_at if config.members == 1 else None
        selection = describe_selection(config, [fit.speed for fit in final], kept_at)
        outcomes, curve = writer.evaluate(valid=valid, test=test), pd.DataFrame(self.ensemble.curve)
        report = writer.write_results(self.label, outcomes, curve, selection, kept_at)
        self._write_info(fits)
        return report

    def _write_info(self, finished: Sequence[Fit] = ()) -> None:
        """Write `run.json`. With several fits, its frames and `kept_at` are those of the first."""
        trainer, earlier = self.trainer, self.ensemble.earlier
        scores = [*(fit.score for fit in earlier), trainer.best.get("score", math.nan)]
        self.writer.write_info(
            bool(finished),
            earlier[0].frames if earlier else trainer.frames,
            fmean(scores[: self.ensemble.validated]),
            loss=trainer.learner.algorithm.name,
            train_seconds=trainer.seconds + sum(fit.seconds for fit in earlier),
            final_weights=trainer.weights_hash() if finished else None,
            kept_at=earlier[0].kept_at if earlier else trainer.best.get("frames"),
            speeds=[fit.speed for fit in finished[-self.config.members :]],
        )


def without_network(config: Config) -> Config:
    """Return a strategy's config without the keys that only training a network reads."""
    return replace(
        config, loss={}, policy={}, frames=None, members=1, refit=False, selection="best"
    )


def fit_strategy(task: Task) -> Report | None:
    """Fit the config's strategy on the training period, and write its run."""
    if not isinstance(task, TradingTask):
        raise UserError("A strategy trades a market, and not this env. Leave strategy= out.")
    experiment, writer = task.experiment, RunWriter(task, without_network(task.config))
    env, train = task.make_env("valid", experiment.acting_transforms()), task.periods.train
    progress.say(task.describe(env))
    strategy, rows = experiment.strategies()["strategy"], range(train.start, train.stop)
    agent = fitted_agent(strategy, trading_env(env), rows, task.config.seed)
    writer.warnings += task.bars.warnings
    with writer.whole():
        writer.keep_data()
        writer.write_config()
        count = len(task.bars.assets)
        saved = writer.write_agent(agent, env, Specs({}, (count,), assets=count))
        loaded = writer.reloaded(saved, env)
        outcomes = writer.evaluate(valid=loaded, test=loaded)
        valid = outcomes["valid"]
        score = stats.sharpe(valid.excess[AGENT].to_numpy(), valid.bars_per_year)
        curve = pd.DataFrame({"frames": [0], "valid_score": [score]})
        report = writer.write_results(strategy_label(task.config.strategy), outcomes, curve)
        writer.write_info(True, 0, score)
    return report


def train_run(experiment: Experiment, callbacks: Sequence[Any] = ()) -> tuple[Path, Report | None]:
    """Train or fit the agent, evaluate it, and write a new run folder."""
    config = experiment.config
    if config.strategy and callbacks:
        raise UserError("A strategy has no training loop for callbacks to watch. Drop them.")
    label = strategy_label(config.strategy) if config.strategy else run_label(config)
    with output_folder(config, label, RUN_FILES) as folder, experiment.isolated():
        task = make_task(experiment.configured(out=str(folder)))
        task.check()
        if config.strategy:
            return folder, fit_strategy(task)
        job = TrainingJob(task, callbacks)
        job.trainer.refuse_untrained_transforms()
        job.writer.keep_data()
        return folder, job.run()


def resume_run(folder: Path, experiment: Experiment) -> Report | None:
    """Continue a run from its newest checkpoint. Returns None if its budget is spent already."""
    with storage.locked(folder), experiment.isolated():
        saved = saved_config(folder)
        config = migrations.repeated(experiment.config, saved)
        info = Run(folder).info if (folder / "run.json").exists() else {}
        has_policy = (folder / "policy" / "policy.json").exists()
        code = SavedPolicy.open(folder).code if has_policy else info.get("code", {})
        refuse_edits(code, [*config_parts(saved), *map(type, experiment.transforms)])
        if saved.strategy:
            config = without_network(config)
        else:
            make_algorithm(saved)  # which refuses a run from `save_run`
        frames, selection = config.frames or saved.frames, config.selection or saved.selection
        config = replace(config, frames=frames, selection=selection, out=str(folder))
        # Check before building anything, or a changed network would fail with an obscure error.
        now = run_identity(with_absolute_paths(config), None, [])
        check_same(run_identity(saved, None, []), now, folder)
        if saved.strategy and info:
            progress.say(f"{folder} is finished. A strategy has no training to go on with.")
            return None
        if frames != saved.frames and (saved.members > 1 or saved.refit):
            raise UserError(
                f"The run in {folder} has several fits, each of {saved.frames:,} frames, so frames "
                "cannot change. Leave it out, or train anew."
            )
        task = make_task(experiment.replace(config=config, run=None))
        task.check(info.get("warnings", ()))
        if saved.strategy:
            return fit_strategy(task)
        job = TrainingJob(task)
        if info:
            before = run_identity(job.config, info["data_hash"], experiment.extra_transforms)
            check_same(before, job.identity, folder)
        job.restore()
        done = job.trainer.frames or info.get("frames", 0)
        if info.get("finished") and job.ensemble.count > 1:
            progress.say(f"{folder} is finished.")
            return None
        if info.get("finished") and done >= job.trainer.budget:
            progress.say(f"{folder} is finished, at {done:,} frames. Raise frames= to go on.")
            return None
        if info.get("finished") and not job.trainer.frames:
            raise UserError(f"{folder} has no checkpoint left to go on from. Train anew.")
        fit = (
            f"fit {len(job.ensemble.earlier) + 1} of {job.ensemble.count} "
            if job.ensemble.count > 1
            else ""
        )
        progress.say(f"Resuming {fit}from {job.trainer.frames:,} of {job.trainer.budget:,} frames.")
        if frames != saved.frames:
            progress.say("Schedules now follow the new budget, so a decayed rate rises again.")
        return job.run()
