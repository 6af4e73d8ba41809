"""A walk-forward: planning its folds, training each, choosing its policy, and the result."""

import math
import multiprocessing
import operator
import os
import shlex
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pandas as pd
from pydantic import Field

from trl_trading.data import Bars, Period, Periods
from trl_trading.envs import SequentialEpisodes
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.errors import OptionError, Stopped, UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import replaceable_files
from trl_trading.experiment.build import make_transforms, market_env
from trl_trading.experiment.code import code_digests, config_parts, refuse_edits
from trl_trading.experiment.config import Config, Node, check_same, run_identity
from trl_trading.experiment.data import make_periods
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.result_folder import provenance
from trl_trading.experiment.run_folder import (
    FOLDS_FILE,
    WALKFORWARD_FILE,
    Run,
    fold_folder,
    library_versions,
    walkforward_info,
    with_absolute_paths,
)
from trl_trading.reporting.pages import walkforward_report
from trl_trading.reporting.report import Report
from trl_trading.runs.training import TrainingJob, fit_strategy
from trl_trading.tasks.base import make_task
from trl_trading.tasks.trading.audit import audit_before_training
from trl_trading.tasks.trading.folds import FoldPolicy, stitched_result
from trl_trading.tasks.trading.references import check_references, make_references
from trl_trading.tasks.trading.task import TradingTask
from trl_trading.training.checkpoints import Checkpoints
from trl_trading.utils import progress, storage
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, Natural, checked
from trl_trading.utils.process import SignalHandler, exit_with_parent
from trl_trading.utils.progress import Display
from trl_trading.utils.storage import FORMAT

_DEFAULT_FOLDS = 4
_BYTES_PER_PROCESS = 300e6  # once it has imported torch


class Fold(NamedTuple):
    """One fold's periods. `trades` is the rows on which its policy decides; empty for the last."""

    train: Period
    valid: Period
    trades: range


@checked
@dataclass(frozen=True, kw_only=True)
class WalkForwardConfig:
    """The settings of a walk-forward, which `docs/results.md` explains. Lengths are in bars."""

    candidates: Annotated[dict[str, Node], Field(min_length=1)]
    ensemble: Literal["best", "average"] = "best"
    train_bars: Annotated[int, Field(ge=2)] | None = None
    valid_bars: Annotated[int, Field(ge=2)] | None = None
    test_bars: Count | None = None
    gap: Natural = 5
    warm_start: bool = False
    jobs: Count = 1

    def __post_init__(self) -> None:
        if self.ensemble == "average" and len(self.candidates) < 2:
            raise OptionError("ensemble", "=average needs several, as in 'candidates=[ppo,a2c]'.")
        if self.warm_start and self.jobs > len(self.candidates):
            raise UserError(
                "With warm_start, each fold waits for the one before, so only candidates can "
                f"train in parallel. Use at most jobs={len(self.candidates)}."
            )

    def folds(self, bars: Bars, first: int, decide_every: int) -> list[Fold]:
        """Plan the folds that trade from row `first` to the end, and a last one for future bars."""
        last = len(bars) - 1
        usual = min((last - first) / _DEFAULT_FOLDS, bars.bars_per_year)
        length = self.test_bars or decide_every * math.ceil(usual / decide_every)
        if length % decide_every:
            raise OptionError("test_bars", f"={length} should be a multiple of env.decide_every.")
        trades = [range(row, min(row + length, last)) for row in range(first, last, length)]
        ends = [each.start - self.gap for each in trades]
        folds = []
        for end, rows in zip([*ends, len(bars)], [*trades, range(0)], strict=True):
            middle = end - (self.valid_bars or max(length, 2))
            stop = middle - self.gap
            start = 0 if self.train_bars is None else stop - self.train_bars
            if start < 0 or stop < 2:
                raise UserError(
                    f"The {first} bars before {bars.label(first)} are too few for the first fold's "
                    f"windows and gaps. Raise data.test_start, or lower {self._lengths()}."
                )
            fit = range(start, stop)
            folds.append(
                Fold(Period("train", start, stop, fit), Period("valid", middle, end, fit), rows)
            )
        return folds

    def _lengths(self) -> str:
        validation = "valid_bars" if self.valid_bars else "test_bars"
        return f"train_bars or {validation}" if self.train_bars else validation


class WalkForward:
    """One walk-forward. The constructor checks every candidate, and writes nothing."""

    def __init__(self, experiment: Experiment, schedule: WalkForwardConfig, folder: Path) -> None:
        self.references = make_references(experiment)
        self.config = config = with_absolute_paths(replace(experiment.config, out=str(folder)))
        self.bars = experiment.bars
        self.experiment = experiment = experiment.replace(config=config, run=None)
        self.configs = {
            name: with_absolute_paths(candidate_config(config, node))
            for name, node in schedule.candidates.items()
        }
        self.schedule = replace(
            schedule, candidates={name: candidate_node(c) for name, c in self.configs.items()}
        )
        self.folder = folder
        self._parts = [part for each in self.configs.values() for part in config_parts(each)]
        self._code = code_digests(self._parts)
        test = make_periods(config, self.bars).test
        check_references(self.references, self.bars, slice(test.start, test.stop))
        rules = {str(each.strategy): each.strategy for each in self.configs.values()}.values()
        found = (audit_before_training(experiment.configured(strategy=rule)) for rule in rules)
        self.warnings = tuple(dict.fromkeys(chain.from_iterable(found)))
        with experiment.isolated():
            env = market_env(config, self.bars, test, make_transforms(config), SequentialEpisodes())
            base = trading_env(env)
            self.folds = schedule.folds(
                self.bars, base.schedule.first_from(test.start), base.schedule.multiple
            )
            learnt = [name for name, each in self.configs.items() if not each.strategy]
            for name in learnt:
                job = TrainingJob(self._task(0, name))
        if schedule.warm_start and not learnt:
            raise UserError("warm_start has no effect on a strategy. Leave it out.")
        if schedule.warm_start and (config.members > 1 or config.refit):
            raise UserError(
                "warm_start goes on from a fold's one fit. Drop it, or set members=1 refit=false."
            )
        if schedule.ensemble == "average":
            if len(learnt) < len(self.configs):
                raise UserError("Strategies have no actions to average. Use ensemble=best.")
            if job.trainer.learner.policy.specs.discrete:
                raise UserError("Discrete actions have no average. Use ensemble=best.")
            if learning := [each for each in pipeline(env) if hasattr(each, "frozen_copy")]:
                name = type(learning[0]).__name__
                raise UserError(
                    f"{name} differs between candidates. Use ensemble=best, or drop it."
                )

    def run(self) -> tuple[Result, Report] | None:
        """Train and trade the folds that are left. Returns None if it was finished already."""
        config, folder = self.config, self.folder
        advice = f"Go on with: trl-trading resume {shlex.quote(f'run={folder}')}"
        with storage.locked(folder), SignalHandler(advice):
            if (folder / WALKFORWARD_FILE).is_file():
                before = walkforward_info(folder)
                check_same(before["identity"], self._identity(), folder)
                refuse_edits(before["code"], self._parts)
                if before["finished"]:
                    progress.say(f"{folder} is finished. Open {folder / 'report.html'}.")
                    return None
            self._write_info(finished=False)
            storage.write_text(folder / "config.yaml", config.to_yaml())
            try:
                self._train()
            except Stopped as stopped:
                raise Stopped(advice, stopped.signal) from None
            except BrokenProcessPool:
                raise UserError(
                    f"A fold's process died, maybe for lack of memory. {advice}"
                ) from None
            with self.experiment.isolated():
                result = self._trade()
            result = replace(result, folds=(table := self._table(result)), folder=folder)
            facts = provenance(
                config, self.bars.fingerprint(), "walkforward", **vars(self.schedule)
            )
            curves = [
                pd.read_csv(self._home(number, name) / "curve.csv")
                for number in range(len(self.folds))
                for name in self._chosen(number)
            ]
            report = walkforward_report(f"Walk-forward in {folder.name}", result, curves)
            own = replaceable_files(folder)
            with storage.staging(folder, own and [*own, FOLDS_FILE, "report.html"]) as stage:
                result.write(stage)
                table.to_csv(stage / FOLDS_FILE)
                report.write(stage / "report.html", facts)
            self._write_info(finished=True)
        return result, report

    def _home(self, number: int, name: str) -> Path:
        return fold_folder(self.folder, number, name)

    def _train(self) -> None:
        schedule, count = self.schedule, len(self.folds)
        rounds = [[n] for n in range(count)] if schedule.warm_start else [list(range(count))]
        jobs = min(schedule.jobs, len(rounds[0]) * len(self.configs))
        if jobs > 1:
            require_memory(jobs * _BYTES_PER_PROCESS, f"jobs={schedule.jobs}", "Lower it.")
        spawn = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(jobs, spawn, exit_with_parent, (os.getpid(),))
        try:
            for numbers in rounds:
                due = [(n, c) for n in numbers for c in self.configs]
                due = [(n, c) for n, c in due if not is_finished(self._home(n, c))]
                work = (self._training(number, name) for number, name in due)
                done = (pool.map if schedule.jobs > 1 else map)(operator.call, work)
                for (number, name), _ in zip(due, done, strict=True):
                    progress.say(f"Trained {name} for fold {number + 1} of {count}.")
        except BaseException:
            for child in multiprocessing.active_children():
                child.kill()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _training(self, number: int, name: str) -> Callable[[], None]:
        """Return the call that trains one candidate on one fold. It can be sent to a process."""
        after = self._home(number - 1, name) if self.schedule.warm_start and number else None
        return partial(train_fold, self._task(number, name), after)

    def _task(self, number: int, name: str) -> TradingTask:
        """Return a candidate's task in a fold, which has no bar after its validation period."""
        (train, valid, _), home = self.folds[number], self._home(number, name)
        config, end = replace(self.configs[name], out=str(home)), valid.stop
        task = make_task(self.experiment.replace(config=config, bars=self.bars.head(end)))
        if not isinstance(task, TradingTask):
            raise UserError("A walk-forward trades a market, and not this env. Use `train`.")
        task.periods = Periods(train, valid, Period("test", end, end, train.fit))
        task.references, task.warnings = References(), self.warnings
        return task

    def _sharpes(self, number: int) -> dict[str, float | None]:
        files = {name: self._home(number, name) / "valid" / "metrics.json" for name in self.configs}
        figures = {name: storage.read_json(file, ["agent"]) for name, file in files.items()}
        return {name: each["agent"]["sharpe"] for name, each in figures.items()}

    def _chosen(self, number: int) -> list[str]:
        """Name the candidate with the best validation Sharpe ratio, or all of them if averaging.

        A candidate that never traded counts as having a Sharpe ratio of zero.
        """
        sharpes = self._sharpes(number)
        best = max(sharpes, key=lambda name: sharpes[name] or 0.0)
        return [best] if self.schedule.ensemble == "best" else list(sharpes)

    def _trade(self) -> Result:
        """Run one account through all the folds, and save the last one's policy."""
        fold_policies = []
        for number, fold in enumerate(self.folds):
            members = [SavedPolicy.open(self._home(number, name)) for name in self._chosen(number)]
            start = fold.trades.start if fold.trades else len(self.bars) - 1
            fold_policies.append(FoldPolicy(self.bars.label(start), members))
        first = self.folds[0].trades.start
        result, base = stitched_result(
            fold_policies, self.experiment, first, self.references, self.warnings
        )
        losses = [loss for each in members for loss in each.members or [each.config.loss]]
        several = losses if len(losses) > 1 else []
        newest = replace(members[0], folder=self.folder / "policy", members=several)
        newest.write(*fold_policies[-1].on(base, self.experiment))
        return result

    def _table(self, result: Result) -> pd.DataFrame:
        label, first, rows = self.bars.label, self.folds[0].trades.start, []
        for number, (train, valid, trades) in enumerate(self.folds):
            row: dict[str, Any] = {
                "train_start": label(train.start),
                "valid_start": label(valid.start),
                "valid_end": label(valid.stop - 1),
                "test_start": label(trades.start) if trades else None,
                "chosen": "+".join(self._chosen(number)),
                **{f"valid_sharpe_{name}": v for name, v in self._sharpes(number).items()},
            }
            for name in ("agent", "buy_and_hold") if trades else ():
                start, end = result.equity[name].iloc[[trades.start - first, trades.stop - first]]
                row[f"return_{name}"] = end / start - 1 if start > 0 else None
            rows.append(row)
        return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="fold"))

    def _identity(self) -> dict[str, Any]:
        settings = run_identity(self.config, self.bars.fingerprint(), []) | vars(self.schedule)
        return {**settings, "frames": self.config.frames, "jobs": None}

    def _write_info(self, finished: bool) -> None:
        info = {
            "format": FORMAT,
            "finished": finished,
            "settings": vars(self.schedule),
            "identity": self._identity(),
            "code": self._code,
            "first_choice": self._chosen(0) if finished else None,
            "data_hash": self.bars.fingerprint(),
            "versions": library_versions(),
        }
        storage.write_json(self.folder / WALKFORWARD_FILE, info)


def candidate_config(config: Config, node: Node) -> Config:
    """Return the config of a candidate, whose node is a `loss` or has one key, "strategy"."""
    if "strategy" in node:
        return replace(config, strategy=node["strategy"])
    return replace(config, loss=node, strategy={})


def candidate_node(config: Config) -> Node:
    return {"strategy": config.strategy} if config.strategy else config.loss


def is_finished(folder: Path) -> bool:
    return (folder / "run.json").is_file() and Run(folder).info["finished"]


def train_fold(task: TradingTask, after: Path | None) -> None:
    """Train or resume one candidate on one fold. `after` is a finished fold to warm-start from."""
    folder = Path(str(task.config.out))
    with storage.locked(folder), task.experiment.isolated(), progress.showing(Display()):
        if task.config.strategy:
            fit_strategy(task)
            return
        job = TrainingJob(task)
        learner = job.trainer.learner
        if after is not None:
            if (earlier := Checkpoints(after / "networks").load()) is None:
                raise UserError(f"{after} has lost its networks. Delete it, and run this again.")
            learner.load_state_dict(earlier["networks"])
        job.restore()
        # Hundreds of replay buffers would fill the disk, so only the networks are kept.
        job.run(
            lambda: Checkpoints(folder / "networks").save(0, {"networks": learner.state_dict()})
        )
        shutil.rmtree(folder / "checkpoint")
