"""Retraining and trading forward, fold by fold, in one account."""

import json
import multiprocessing
import os
import shlex
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly import parts, sources
from trl_trading.app.assembly.process import Signals, isolated
from trl_trading.app.config.compose import Config
from trl_trading.app.config.identity import check_same, identity
from trl_trading.app.stored import runs
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.work import relay, review
from trl_trading.app.work.folds import (
    FILE,
    FORMAT,
    TABLE,
    Fold,
    Walk,
    home,
    is_finished,
    make_job,
    read_info,
    train_fold,
)
from trl_trading.app.work.walk_report import shown, write_report
from trl_trading.envs import Pieces
from trl_trading.envs.wrapping import pipeline, trading_env
from trl_trading.errors import Stopped, UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.result import own_files
from trl_trading.evaluation.rivals import aligned_index
from trl_trading.limits import require_memory
from trl_trading.policies.record import TrainingRecord

_BYTES_PER_PROCESS = 300e6  # once it has imported torch


def go_on(folder: Path, config: Config, quiet: bool, jobs: int | None = None) -> None:
    settings = read_info(folder)["settings"]
    walk = Walk(**settings | ({} if jobs is None else {"jobs": jobs}))
    WalkForward(config, walk, folder, quiet).run()


class WalkForward:
    """Making one checks every candidate, and writes nothing."""

    def __init__(self, config: Config, walk: Walk, folder: Path, quiet: bool) -> None:
        self.config = config = runs.portable(replace(config, out=str(folder)))
        self.configs = {
            n: runs.portable(replace(config, loss=c)) for n, c in walk.candidates.items()
        }
        self.walk = replace(walk, candidates={name: c.loss for name, c in self.configs.items()})
        self.folder, self.quiet = folder, quiet
        self.bars, self.index = sources.make_bars(config), sources.make_index(config)
        test = sources.make_periods(config, self.bars).test
        if self.index is not None:
            aligned_index(self.index, self.bars, slice(test.start, test.stop))
        self.warnings = review.before_training(config, self.bars, ())
        with isolated(config.seed, config.threads, parts.make_device(config.device)):
            env = parts.market_env(config, self.bars, test, parts.make_transforms(config), Pieces())
            base = trading_env(env)
            self.folds = walk.folds(self.bars, base.decision_from(test.start), base.decide_every)
            for each in self.configs.values():
                job = make_job(each, self.bars, self.warnings, self.folds[0], folder)
        if walk.ensemble == "average":
            if job.trainer.learner.policy.specs.discrete:
                raise UserError("Discrete actions have no average. Use ensemble=best.")
            for each in (each for each in pipeline(env) if hasattr(each, "frozen_copy")):
                name = type(each).__name__
                raise UserError(
                    f"{name} differs between candidates. Use ensemble=best, or drop it."
                )

    def run(self) -> None:
        config, folder = self.config, self.folder
        advice = f"Go on with: trl-trading resume {shlex.quote(f'run={folder}')}"
        with storage.locked(folder), Signals(advice):
            storage.finish_move(folder)
            if (folder / FILE).is_file():
                before = read_info(folder)
                check_same(before["identity"], self._identity(), folder)
                if before["finished"]:
                    return self._say(f"{folder} is finished. Open {folder / 'report.html'}.")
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
            with isolated(config.seed, config.threads, parts.make_device(config.device)):
                result = self._trade()
            table = self._table(result)
            settings = json.dumps(vars(self.walk), indent=2)
            facts = runs.provenance(config, self.bars.fingerprint(), Folds=settings)
            own = [*own_files(folder), TABLE, "report.html"] if own_files(folder) else []
            with storage.staging(folder, own) as stage:
                result.write(stage)
                table.to_csv(stage / TABLE)
                write_report(folder, stage, result, table, facts)
            self._write_info(finished=True)
        if not self.quiet:
            console.table(shown(table))
            console.result("Walk-forward", result)
            console.say(f"\nWrote {folder}. Open {folder / 'report.html'}.")

    def _home(self, number: int, name: str) -> Path:
        return home(self.folder, number, name)

    def _train(self) -> None:
        walk, count = self.walk, len(self.folds)
        rounds = [[n] for n in range(count)] if walk.warm_start else [list(range(count))]
        jobs = min(walk.jobs, len(rounds[0]) * len(self.configs))
        if jobs > 1:
            require_memory(jobs * _BYTES_PER_PROCESS, f"jobs={walk.jobs}", "Lower it.")
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _end_with_parent)
        try:
            for numbers in rounds:
                due = [(n, c) for n in numbers for c in self.configs]
                due = [(n, c) for n, c in due if not is_finished(self._home(n, c))]
                work = [
                    (
                        self.configs[c],
                        self.bars,
                        self.warnings,
                        self.folds[n],
                        self._home(n, c),
                        after,
                    )
                    for n, c in due
                    for after in [self._home(n - 1, c) if walk.warm_start and n else None]
                ]
                done = (pool.map if walk.jobs > 1 else map)(_train_fold, work)
                for (number, name), _ in zip(due, done, strict=True):
                    self._say(f"Trained {name} for fold {number + 1} of {count}.")
        except BaseException:
            for child in multiprocessing.active_children():
                child.kill()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _sharpes(self, number: int) -> dict[str, float | None]:
        files = {name: self._home(number, name) / "valid" / "metrics.json" for name in self.configs}
        figures = {name: storage.read_json(file, None, ["agent"]) for name, file in files.items()}
        return {name: each["agent"]["sharpe"] for name, each in figures.items()}

    def _chosen(self, number: int) -> list[str]:
        """A candidate that never traded counts as having a Sharpe ratio of zero."""
        sharpes = self._sharpes(number)
        best = max(sharpes, key=lambda name: sharpes[name] or 0.0)
        return [best] if self.walk.ensemble == "best" else list(sharpes)

    def _trade(self) -> Result:
        """Run one account through all the folds, and save the last one's policy."""
        config, legs = self.config, []
        for number, fold in enumerate(self.folds):
            members = [SavedPolicy.open(self._home(number, name)) for name in self._chosen(number)]
            start = fold.trades.start if fold.trades else len(self.bars) - 1
            legs.append(relay.Leg(self.bars.label(start), members))
        base = relay.trade(legs, config, self.bars, self.folds[0].trades.start)
        losses = [each.config.loss for each in members] if len(members) > 1 else []
        newest = replace(members[0], folder=self.folder / "policy", members=losses)
        newest.write(*legs[-1].on(base, config))
        record = relay.record_of(legs) | TrainingRecord(warnings=tuple(self.warnings))
        return result_of(base, record, self.index)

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
        settings = identity(self.config, self.bars.fingerprint(), []) | vars(self.walk)
        return {**settings, "frames": self.config.frames, "jobs": None}

    def _write_info(self, finished: bool) -> None:
        info = {
            "format": FORMAT,
            "finished": finished,
            "settings": vars(self.walk),
            "identity": self._identity(),
            "first_choice": self._chosen(0) if finished else None,
            "data_hash": self.bars.fingerprint(),
            "versions": runs.versions(),
        }
        storage.write_json(self.folder / FILE, info)

    def _say(self, text: str) -> None:
        if not self.quiet:
            console.say(text)


def _train_fold(work: tuple[Config, Any, list[str], Fold, Path, Path | None]) -> None:
    train_fold(*work)


def _end_with_parent() -> None:
    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
