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
from typing import Any, NamedTuple

import pandas as pd
from torchrl.envs import EnvBase, Transform

from trl_trading import progress, storage
from trl_trading.artifacts.code import code_digests, config_parts, refuse_edits
from trl_trading.artifacts.policy import BEFORE_REFIT, EARLIER_POLICIES, SavedPolicy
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
    own_classes,
    run_label,
)
from trl_trading.config.instantiate import instantiate
from trl_trading.config.schema import Config, check_same, run_identity
from trl_trading.config.strategies import strategy_label
from trl_trading.data.bars import Bars
from trl_trading.envs.copying import is_builtin
from trl_trading.envs.transformed import pipeline
from trl_trading.errors import UserError
from trl_trading.losses.auxiliary import StudentLoss
from trl_trading.policies.policy import Policy, TrainingRecord
from trl_trading.process import SignalHandler, isolated
from trl_trading.reporting.pages import training_report
from trl_trading.reporting.report import Report
from trl_trading.training import Trainer
from trl_trading.training.checkpoints import Checkpoints
from trl_trading.training.loggers import Logger
from trl_trading.training.workers import WorkerError
from trl_trading.workflows.fits import Fit, Fits
from trl_trading.workflows.selection import describe_selection
from trl_trading.workflows.strategy import without_network, write_strategy_run
from trl_trading.workflows.tasks import (
    GymTask,
    MarketTask,
    checked_market,
    make_task,
)

_SECONDS_BETWEEN_CHECKPOINTS = 30
_LOGS = ("curve.csv", "tensorboard", "wandb.json")
_POLICIES = ("student", BEFORE_REFIT, EARLIER_POLICIES)
_WRITTEN = ("valid", "test", *_POLICIES, OWN_BARS, OWN_INFO, *_LOGS)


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
        self.fits = fits = Fits(config, task, callbacks)
        self.config = with_absolute_paths(
            replace(config, frames=fits.budget, selection=fits.selection, out=str(folder))
        )
        self._checkpoints = Checkpoints(folder / "checkpoint")
        # Taken now, since the user may edit a file while the run trains.
        self._code = code_digests([*config_parts(config), *map(type, pipeline(task.env))])
        if own_classes(config) or self.passed or not is_builtin(self._encoder):
            self._try_saving()

    @property
    def trainer(self) -> Trainer:
        return self.fits.trainer

    @property
    def env(self) -> EnvBase:
        return self.trainer.env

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
                saved = self._save_policy(Path(scratch, "policy"), self.trainer.best_policy())
                saved.policy()
                self.task.reloaded(saved)
                Checkpoints(Path(scratch)).check(self.trainer.snapshot())
            except Exception as error:
                reason = (str(error).strip().splitlines() or [""])[0][:300]
                raise UserError(
                    f"A run with these parts could not be loaded again ({reason}). Keep what your "
                    "own parts learn in buffers or parameters, which their constructors make."
                ) from error

    def _save_policy(self, folder: Path, policy: Policy) -> SavedPolicy:
        count, market = len(policy.networks), self.task.market
        members = [self.config.loss] * count if count > 1 else []
        saved = SavedPolicy(
            folder,
            self.config,
            policy.specs,
            market,
            self.passed,
            members,
            self._code,
            self.warnings,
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
        self.fits.restore(state)

    def run(self, trained: Callable[[], None] = lambda: None) -> TrainingOutcome:
        """Train to the budget, call `trained`, then write the policy, results and report."""
        storage.write_text(self.folder / "config.yaml", self.config.to_yaml())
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
        fits, config = self.fits, self.config
        progress.say(self.task.describe())
        with progress.bar(f"Training {self.label}", fits.count * fits.budget, "frames") as show:
            while True:
                self._train_fit(signals, show)
                done = [*fits.earlier, fits.finish()]
                if config.refit and len(done) == fits.validated:
                    self._save_policy(self.folder / BEFORE_REFIT, fits.policy(done))
                if len(done) == fits.count:
                    break
                fits.start_next(done[-1])
        self.logger.publish(fits.curve)
        return done

    def _train_fit(self, signals: SignalHandler, show: Callable[[int, str], None]) -> None:
        fits, trainer, every, remark = self.fits, self.trainer, self.config.checkpoint_every, ""
        saved_frames, saved_time = trainer.frames, time.monotonic()
        signals.wait = True
        with closing(fits.rounds()) as rounds:
            for row in rounds:
                if row is not None:
                    remark = f"(validation score {row['valid_score']:+.3g})"
                    self._write_curve()
                show(len(fits.earlier) * fits.budget + trainer.frames, remark)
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
        state = {"identity": self.identity, **self.fits.snapshot()}
        self._checkpoints.save(self.fits.frames, state)
        self._write_info()
        self.logger.publish(self.fits.curve)

    def _finish(self, fits: list[Fit]) -> TrainingOutcome:
        config, final = self.config, fits[-self.config.members :]
        saved = self._save_policy(self.folder / "policy", self.fits.policy(final))
        validated = SavedPolicy.open(self.folder / BEFORE_REFIT) if config.refit else saved
        for term in self.trainer.learner.terms.values():
            if isinstance(term, StudentLoss):
                saved.as_student(term.hidden).write(term.policy, self.env)
        self._write_curve()
        results, report = self.task.judge(saved, validated, self.folder), None
        kept_at = final[0].kept_at if config.members == 1 else None
        selection = describe_selection(config, [fit.speed for fit in final], kept_at)
        if "test" in results:
            title, curve = f"{self.label} in {self.folder.name}", pd.DataFrame(self.fits.curve)
            report = training_report(
                title,
                results["valid"],
                results["test"],
                curve,
                selection,
                kept_at,
                self.task.explanation,
            )
            facts = provenance(self.config, self.task.data_hash, None if self.passed else "train")
            report.write(self.folder / "report.html", facts)
        self._write_info(fits)
        return TrainingOutcome(self.folder, report)

    def _write_curve(self) -> None:
        text = pd.DataFrame(self.fits.curve).to_csv(index=False)
        storage.write_text(self.folder / "curve.csv", text)

    def _write_info(self, finished: Sequence[Fit] = ()) -> None:
        """Write `run.json`. With several fits, its frames and `kept_at` are those of the first."""
        trainer, earlier = self.trainer, self.fits.earlier
        scores = [*(fit.score for fit in earlier), trainer.best.get("score", math.nan)]
        score = fmean(scores[: self.fits.validated])
        info = {
            "format": RUN_FORMAT,
            "finished": bool(finished),
            "loss": trainer.learner.algorithm.name,
            "frames": earlier[0].frames if earlier else trainer.frames,
            "train_seconds": trainer.seconds + sum(fit.seconds for fit in earlier),
            "final_weights": trainer.weights_hash() if finished else None,
            "kept_at": earlier[0].kept_at if earlier else trainer.best.get("frames"),
            "speeds": [fit.speed for fit in finished[-self.config.members :]],
            "valid_score": score if math.isfinite(score) else None,
            "warnings": self.warnings,
            "code": self._code,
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
        saved = saved_config(folder)
        config = config.continuing(saved)
        info = Run(folder).info if (folder / "run.json").exists() else {}
        has_policy = (folder / "policy" / "policy.json").exists()
        code = SavedPolicy.open(folder).code if has_policy else info.get("code", {})
        refuse_edits(code, [*config_parts(saved), *map(type, transforms)])
        if saved.strategy:
            now = run_identity(with_absolute_paths(without_network(config)), None, [])
            check_same(run_identity(saved, None, []), now, folder)
            if not info:
                return _strategy_run(config, folder, None, transforms)
            progress.say(f"{folder} is finished. A strategy has no training to go on with.")
            return None
        make_algorithm(saved)  # which refuses a run from `save_run`
        config = replace(config, selection=config.selection or saved.selection)
        # Check before building anything, or a changed network would fail with an obscure error.
        now = run_identity(with_absolute_paths(config), None, [])
        check_same(run_identity(saved, None, []), now, folder)
        frames = config.frames or saved.frames
        if frames != saved.frames and (saved.members > 1 or saved.refit):
            raise UserError(
                f"The run in {folder} has several fits, each of {saved.frames:,} frames, so frames "
                "cannot change. Leave it out, or train anew."
            )
        task = make_task(config, None, transforms, folder)
        job = TrainingJob(replace(config, frames=frames), folder, task)
        if info:
            before = run_identity(job.config, info["data_hash"], job.passed)
            check_same(before, job.identity, folder)
        job.restore()
        done = job.trainer.frames or info.get("frames", 0)
        if info.get("finished") and job.fits.count > 1:
            progress.say(f"{folder} is finished.")
            return None
        if info.get("finished") and done >= job.trainer.budget:
            progress.say(f"{folder} is finished, at {done:,} frames. Raise frames= to go on.")
            return None
        if info.get("finished") and not job.trainer.frames:
            raise UserError(f"{folder} has no checkpoint left to go on from. Train anew.")
        fit = f"fit {len(job.fits.earlier) + 1} of {job.fits.count} " if job.fits.count > 1 else ""
        progress.say(f"Resuming {fit}from {job.trainer.frames:,} of {job.trainer.budget:,} frames.")
        if frames != saved.frames:
            progress.say("Schedules now follow the new budget, so a decayed rate rises again.")
        return job.run()
