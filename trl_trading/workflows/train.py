"""Training a run, or resuming one: checkpoints, results and the report."""

import math
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torchrl.envs import Transform

from trl_trading import progress, storage
from trl_trading.artifacts.policy import EARLIER_POLICIES, SavedPolicy
from trl_trading.artifacts.provenance import provenance
from trl_trading.artifacts.run import (
    OWN_BARS,
    OWN_INFO,
    RUN_FORMAT,
    Run,
    keep_bars,
    library_versions,
    output_folder,
    saved_config,
    with_absolute_paths,
)
from trl_trading.config.builders import (
    make_algorithm,
    make_device,
    make_encoder,
    own_classes,
    run_label,
)
from trl_trading.config.instantiate import instantiate
from trl_trading.config.schema import Config, check_same, run_identity
from trl_trading.config.strategies import strategy_label
from trl_trading.data.bars import Bars
from trl_trading.envs.copying import is_builtin
from trl_trading.errors import UserError
from trl_trading.losses.auxiliary import StudentLoss
from trl_trading.policies.policy import TrainingRecord
from trl_trading.process import SignalHandler, isolated
from trl_trading.reporting.pages import training_report
from trl_trading.reporting.report import Report
from trl_trading.training import Trainer
from trl_trading.training.checkpoints import Checkpoints
from trl_trading.training.collectors import CollectorConfig
from trl_trading.training.loggers import Logger
from trl_trading.training.workers import WorkerError
from trl_trading.workflows.strategy import without_network, write_strategy_run
from trl_trading.workflows.tasks import (
    GymTask,
    MarketTask,
    checked_market,
    find_teacher,
    load_starting_weights,
    make_task,
)

_SECONDS_BETWEEN_CHECKPOINTS = 30
_LOGS = ("curve.csv", "tensorboard", "wandb.json")
_WRITTEN = ("valid", "test", "student", EARLIER_POLICIES, OWN_BARS, OWN_INFO, *_LOGS)


class TrainingOutcome(NamedTuple):
    folder: Path
    report: Report | None  # None for a fold, which has no test period


class TrainingJob:
    """One training run. The caller locks the folder.

    The constructor checks the whole config, and writes nothing to the folder.
    """

    def __init__(
        self,
        config: Config,
        folder: Path,
        task: MarketTask | GymTask,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self.folder, self.task = folder, task
        self.label, self.passed = run_label(config), task.passed
        self.logger = instantiate(config.logger, "logger", Logger)
        self.logger.check()
        self.env = self.task.env
        unseen = task.market.get("test_start")
        algorithm = make_algorithm(
            config, lambda name: find_teacher(name, config, self.env, unseen)
        )
        learner = algorithm.learner(self.env, make_encoder(config))
        load_starting_weights(config, learner.policy)
        self.trainer = Trainer(
            learner,
            self.env,
            frames=config.frames,
            collector=instantiate(config.collector, "collector", CollectorConfig),
            validate=self.task.validation(algorithm),
            validate_every=config.validate_every,
            compile=config.compile,
            callbacks=callbacks,
        )
        self.config = with_absolute_paths(
            replace(config, frames=self.trainer.budget, out=str(folder))
        )
        self._checkpoints = Checkpoints(folder / "checkpoint")
        if own_classes(config) or self.passed or not is_builtin(self._encoder):
            self._try_saving()

    @property
    def _encoder(self) -> object:
        policy = self.trainer.learner.policy
        return policy.actor.encoder if policy.rnn is None else policy.rnn

    @property
    def warnings(self) -> list[str]:
        """The warnings of the audit, the data and the teachers."""
        record = self.trainer.learner.policy.record or TrainingRecord()
        return [*dict.fromkeys(self.task.warnings + record.warnings)]

    def _try_saving(self) -> None:
        """Save and reload before training, to fail early if a user's part cannot be loaded."""
        with tempfile.TemporaryDirectory() as scratch, isolated():
            try:
                saved = self._save_policy(Path(scratch))
                saved.policy()
                self.task.reloaded(saved)
                Checkpoints(Path(scratch)).check(self.trainer.snapshot())
            except Exception as error:
                reason = (str(error).strip().splitlines() or [""])[0][:300]
                raise UserError(
                    f"A run with these parts could not be loaded again ({reason}). Keep what your "
                    "own parts learn in buffers or parameters, which their constructors make."
                ) from error

    def _save_policy(self, folder: Path) -> SavedPolicy:
        policy, market = self.trainer.best_policy(), self.task.market
        saved = SavedPolicy(
            folder / "policy",
            self.config,
            policy.specs,
            market,
            self.passed,
            warnings=self.warnings,
        )
        saved.write(policy, self.env)
        return SavedPolicy.open(saved.folder)

    @property
    def identity(self) -> dict[str, Any]:
        return run_identity(self.config, self.task.data_hash, self.passed)

    def keep_bars(self) -> None:
        """Put the data into the folder, and point the config at it."""
        assert isinstance(self.task, MarketTask)
        self.config = keep_bars(self.config, self.task.bars, self.folder, self.folder)

    def restore(self) -> None:
        """Restore the newest checkpoint, if there is one."""
        if (state := self._checkpoints.load()) is None:
            return
        check_same(state["identity"], self.identity, self.folder)
        trainer = self.trainer
        if trainer.budget <= state["trainer"]["frames"] - trainer.source.frames:
            raise UserError(
                f"frames={trainer.budget} is below the {state['trainer']['frames']:,} that the run "
                "has done. Raise it."
            )
        trainer.restore(state["trainer"])

    def run(self, trained: Callable[[], None] = lambda: None) -> TrainingOutcome:
        """Train to the budget, call `trained`, then write the policy, results and report."""
        storage.write_text(self.folder / "config.yaml", self.config.to_yaml())
        self._write_info(finished=False)
        advice = f"Go on with: trl-trading resume {shlex.quote(f'run={self.folder}')}"
        self.logger.open(self.folder, vars(self.config))
        with SignalHandler(advice) as signals:
            with closing(self.logger), closing(self.trainer.source):
                try:
                    self._train(signals)
                except WorkerError as error:
                    self._save()
                    raise UserError(f"{error} {advice}") from error
            trained()
            return self._finish()

    def _train(self, signals: SignalHandler) -> None:
        trainer, every, remark = self.trainer, self.config.checkpoint_every, ""
        progress.say(self.task.describe())
        saved_frames, saved_time = trainer.frames, time.monotonic()
        signals.wait = True
        with progress.bar(f"Training {self.label}", trainer.budget, "frames") as show:
            for row in trainer.rounds():
                if row is not None:
                    remark = f"(validation score {row['valid_score']:+.3g})"
                    self._write_curve()
                show(trainer.frames, remark)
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
        self.logger.publish(trainer.curve)

    def _save(self) -> None:
        state = {"identity": self.identity, "trainer": self.trainer.snapshot()}
        self._checkpoints.save(self.trainer.frames, state)
        self._write_info(finished=False)
        self.logger.publish(self.trainer.curve)

    def _finish(self) -> TrainingOutcome:
        trainer, saved = self.trainer, self._save_policy(self.folder)
        for term in trainer.learner.terms.values():
            if isinstance(term, StudentLoss):
                saved.as_student(term.hidden).write(term.policy, self.env)
        self._write_curve()
        results = self.task.judge(saved, self.folder)
        kept_at, report = trainer.best["frames"], None
        if "test" in results:
            title, curve = f"{self.label} in {self.folder.name}", pd.DataFrame(trainer.curve)
            report = training_report(
                title, results["valid"], results["test"], curve, kept_at, self.task.explanation
            )
            facts = provenance(self.config, self.task.data_hash, None if self.passed else "train")
            report.write(self.folder / "report.html", facts)
        self._write_info(finished=True)
        return TrainingOutcome(self.folder, report)

    def _write_curve(self) -> None:
        text = pd.DataFrame(self.trainer.curve).to_csv(index=False)
        storage.write_text(self.folder / "curve.csv", text)

    def _write_info(self, finished: bool) -> None:
        trainer, score = self.trainer, self.trainer.best.get("score", math.nan)
        info = {
            "format": RUN_FORMAT,
            "finished": finished,
            "loss": trainer.learner.algorithm.name,
            "frames": trainer.frames,
            "train_seconds": trainer.seconds,
            "final_weights": trainer.weights_hash() if finished else None,
            "kept_at": trainer.best.get("frames"),
            "valid_score": score if math.isfinite(score) else None,
            "warnings": self.warnings,
            "data_hash": self.task.data_hash,
            "versions": library_versions(),
        }
        storage.write_json(self.folder / "run.json", info)


def train_run(
    config: Config,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
    callbacks: Sequence[Any] = (),
) -> TrainingOutcome:
    """Train, back-test on the validation and test periods, and write a new run folder."""
    device = make_device(config.device)
    if config.strategy:
        if callbacks:
            raise UserError("A strategy has no training loop for callbacks to watch. Drop them.")
        with output_folder(config, strategy_label(config.strategy), _WRITTEN) as folder:
            return _strategy_run(config, folder, bars, transforms)
    with (
        output_folder(config, run_label(config), _WRITTEN) as folder,
        isolated(config.seed, config.threads, device),
    ):
        job = TrainingJob(config, folder, make_task(config, bars, transforms), callbacks)
        if bars is not None:
            job.keep_bars()
        return job.run()


def _strategy_run(
    config: Config, folder: Path, bars: Bars | pd.DataFrame | None, passed: Sequence[Transform]
) -> TrainingOutcome:
    with isolated(config.seed, config.threads):
        market = checked_market(config, bars, passed)
        if bars is not None:
            config = keep_bars(config, market[0], folder, folder)
        return TrainingOutcome(folder, write_strategy_run(config, folder, *market, passed))


def resume_run(
    folder: Path, config: Config, transforms: Sequence[Transform] = ()
) -> TrainingOutcome | None:
    """Continue a run from its newest checkpoint. Returns None if its budget is spent already."""
    device = make_device(config.device)
    with storage.locked(folder), isolated(config.seed, config.threads, device):
        storage.finish_move(folder)
        saved = saved_config(folder)
        if saved.strategy:
            now = run_identity(with_absolute_paths(without_network(config)), None, [])
            check_same(run_identity(saved, None, []), now, folder)
            if not (folder / "run.json").exists():
                return _strategy_run(config, folder, None, transforms)
            progress.say(f"{folder} is finished. A strategy has no training to go on with.")
            return None
        make_algorithm(saved)  # which refuses a run from `save_run`
        info = Run(folder).info if (folder / "run.json").exists() else {}
        # Check before building anything, or a changed network would fail with an obscure error.
        now = run_identity(with_absolute_paths(config), None, [])
        check_same(run_identity(saved, None, []), now, folder)
        frames = config.frames or saved.frames
        task = make_task(config, None, transforms, folder)
        job = TrainingJob(replace(config, frames=frames), folder, task)
        if info:
            before = run_identity(job.config, info["data_hash"], job.passed)
            check_same(before, job.identity, folder)
        job.restore()
        done = job.trainer.frames or info.get("frames", 0)
        if info.get("finished") and done >= job.trainer.budget:
            progress.say(f"{folder} is finished, at {done:,} frames. Raise frames= to go on.")
            return None
        if info.get("finished") and not job.trainer.frames:
            raise UserError(f"{folder} has no checkpoint left to go on from. Train anew.")
        progress.say(f"Resuming from {job.trainer.frames:,} of {job.trainer.budget:,} frames.")
        if frames != saved.frames:
            progress.say("Schedules now follow the new budget, so a decayed rate rises again.")
        return job.run()
