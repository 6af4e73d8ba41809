"""One run: its parts, its loop with checkpoints, and the files that it leaves."""

import math
import shlex
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly import parts, sources
from trl_trading.app.assembly.process import Signals, isolated
from trl_trading.app.config import targets
from trl_trading.app.config.compose import Config
from trl_trading.app.config.identity import check_same, identity
from trl_trading.app.stored import runs
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.stored.teaching import find_teacher
from trl_trading.app.work.tasks import GymTask, MarketTask, Outcomes
from trl_trading.envs.wrapping import is_shipped
from trl_trading.errors import UserError
from trl_trading.evaluation import Result, charts, summary
from trl_trading.evaluation.report import Report
from trl_trading.losses.terms import StudentLoss
from trl_trading.policies.record import TrainingRecord
from trl_trading.training import Trainer
from trl_trading.training.checkpoints import Checkpoints
from trl_trading.training.collectors import Collection
from trl_trading.training.loggers import Logger
from trl_trading.training.workers import WorkerError

_SECONDS_BETWEEN_CHECKPOINTS = 30
_HEADINGS = {"valid": "Validation, on which the policy was chosen", "test": "Test"}


class Job:
    """Making one checks the whole config, and writes nothing. The caller locks the folder."""

    def __init__(
        self, config: Config, folder: Path, task: MarketTask | GymTask, quiet: bool = True
    ) -> None:
        self.folder, self.task, self.quiet = folder, task, quiet
        self.label, self.passed = parts.label(config), task.passed
        self.logger = targets.build(config.logger, "logger", Logger)
        self.logger.check()
        self.env = self.task.env
        unseen = task.market.get("test_start")
        recipe = parts.make_recipe(config, lambda name: find_teacher(name, self.env, unseen))
        self.trainer = Trainer(
            recipe.learner(self.env, parts.make_encoder(config)),
            self.env,
            frames=config.frames,
            collector=targets.build(config.collector, "collector", Collection),
            validate=self.task.validation(recipe),
            validate_every=config.validate_every,
            compile=config.compile,
        )
        self.config = runs.portable(replace(config, frames=self.trainer.budget, out=str(folder)))
        self._checkpoints = Checkpoints(folder / "checkpoint")
        if parts.own_classes(config) or self.passed or not is_shipped(self._encoder):
            self._try_saving()

    @property
    def _encoder(self) -> object:
        policy = self.trainer.learner.policy
        return policy.actor.encoder if policy.memory is None else policy.memory

    @property
    def warnings(self) -> list[str]:
        """The audit's, and those of the data and the teachers."""
        record = self.trainer.learner.policy.record or TrainingRecord()
        return [*dict.fromkeys(self.task.warnings + record.warnings)]

    def _try_saving(self) -> None:
        """Find out now, not after the training, if a user's own part cannot be loaded again."""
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
        policy, market = self.trainer.kept(), self.task.market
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
        return identity(self.config, self.task.data_hash, self.passed)

    def keep_bars(self) -> None:
        """Put the data into the folder, and point the config at it."""
        assert isinstance(self.task, MarketTask)
        bars, path, data = self.task.bars, self.folder / runs.OWN_BARS, self.config.data
        with storage.replacing(path) as file:
            bars.to_stored_frame().to_parquet(file)
        use = {name: data[name] for name in vars(sources.data_use(self.config)) if name in data}
        source = {"_target_": "trl_trading.data.Files", "path": str(path), "adjust": False}
        calendars = {asset: name for asset, name in bars.calendars.items() if name}
        source |= {"stamp": bars.stamp, "calendar": calendars or None}
        self.config = runs.portable(replace(self.config, data=use | source).upgraded())

    def restore(self) -> None:
        """Go back to the newest checkpoint, if the run got that far."""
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

    def run(self, trained: Callable[[], None] = lambda: None) -> None:
        """Spend the budget, call `trained`, then write the policy, the results and the report."""
        storage.write_text(self.folder / "config.yaml", self.config.to_yaml())
        self._write_info(finished=False)
        advice = f"Go on with: trl-trading resume {shlex.quote(f'run={self.folder}')}"
        self.logger.open(self.folder, vars(self.config))
        with Signals(advice) as signals:
            with closing(self.logger), closing(self.trainer.source):
                try:
                    self._train(signals)
                except WorkerError as error:
                    self._save()
                    raise UserError(f"{error} {advice}") from error
            trained()
            self._finish()

    def _train(self, signals: Signals) -> None:
        trainer, every, remark = self.trainer, self.config.checkpoint_every, ""
        if not self.quiet:
            self.task.introduce()
        saved_frames, saved_time = trainer.frames, time.monotonic()
        signals.wait = True
        with console.progress(f"Training {self.label}", trainer.budget, not self.quiet) as show:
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

    def _finish(self) -> None:
        trainer, saved = self.trainer, self._save_policy(self.folder)
        for term in trainer.learner.terms.values():
            if isinstance(term, StudentLoss):
                saved.as_student(term.hidden).write(term.policy, self.env)
        self._write_curve()
        results = self.task.judge(saved, self.folder)
        if "test" in results:
            self._write_report(results)
        self._write_info(finished=True)
        if not self.quiet:
            console.say(f"Kept the policy from {trainer.best['frames']:,} frames.")
            for name, result in results.items():
                console.result(_HEADINGS[name], result)
            console.say(f"\nWrote {self.folder}. Open {self.folder / 'report.html'}.")

    def _write_report(self, results: Outcomes) -> None:
        report = Report(f"{self.label} in {self.folder.name}")
        valid, test = results["valid"], results["test"]
        if isinstance(test, Result) and isinstance(valid, Result):
            report.result(test, validation=valid)
            report.heading(_HEADINGS["valid"])
            report.text(f"{summary.span(valid)}.")
            report.table(summary.figures(valid))
        else:
            report.text(f"Test: {test}", f"Validation: {valid}")
        report.heading("Learning curve")
        report.chart(
            charts.learning([pd.DataFrame(self.trainer.curve)], self.trainer.best["frames"])
        )
        if isinstance(test, Result):
            report.stress(test)
        report.write(self.folder / "report.html", runs.provenance(self.config, self.task.data_hash))

    def _write_curve(self) -> None:
        text = pd.DataFrame(self.trainer.curve).to_csv(index=False)
        storage.write_text(self.folder / "curve.csv", text)

    def _write_info(self, finished: bool) -> None:
        trainer, score = self.trainer, self.trainer.best.get("score", math.nan)
        info = {
            "format": runs.FORMAT,
            "finished": finished,
            "loss": trainer.learner.recipe.name,
            "frames": trainer.frames,
            "train_seconds": trainer.seconds,
            "final_weights": trainer.weights_hash() if finished else None,
            "kept_at": trainer.best.get("frames"),
            "valid_score": score if math.isfinite(score) else None,
            "warnings": self.warnings,
            "data_hash": self.task.data_hash,
            "versions": runs.versions(),
        }
        storage.write_json(self.folder / "run.json", info)
