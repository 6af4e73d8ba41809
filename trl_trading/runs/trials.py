"""Finished runs, read from their folders as the trials of a search."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading.data import clock
from trl_trading.data.calendar import is_calendar_interval
from trl_trading.errors import DamagedFile, UserError
from trl_trading.evaluation.result import AGENT, MARKET
from trl_trading.experiment.config import run_identity
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.result_folder import read_by_time, read_result_tables, read_verdict
from trl_trading.experiment.run_folder import (
    WALKFORWARD_FILE,
    Run,
    fold_folder,
    saved_config,
    walkforward_info,
)
from trl_trading.stats.metrics import simple_returns
from trl_trading.stats.verdict import Verdict
from trl_trading.utils import storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """A finished run or walk-forward.

    Attributes:
        settings: everything that identifies the run except its seed, by dotted key.
        valid: the result folders used for selection. A walk-forward uses only its first fold's,
            since later folds validate in its test period.
        at: the closing times to read results at; by default all.
    """

    folder: Path
    settings: dict[str, Any]
    seed: int
    data_hash: str
    valid: list[Path]
    test: Path
    at: pd.DatetimeIndex | None = None

    def repeats(self, other: "Trial") -> bool:
        same = ("seed", "data_hash", "settings")
        return all(getattr(self, name) == getattr(other, name) for name in same)

    def has_data_of(self, other: "Trial") -> bool:
        """Whether both trials used the same bars, or the same source at different bar sizes."""
        if self.settings.get("data.bar") == other.settings.get("data.bar"):
            return self.data_hash == other.data_hash
        one, two = (saved_config(each.folder).data | {"bar": None} for each in (self, other))
        return one | {"features": None} == two | {"features": None}

    def equity(self, result: Path) -> pd.DataFrame:
        return self._at_closes(read_by_time(result / "equity.csv"))

    @cached_property
    def bar(self) -> pd.Timedelta:
        return pd.Timedelta(seconds=SavedPolicy.open(self.folder).market["bar_seconds"])

    def bars_per_year(self, result: Path) -> float:
        """Return the number of rows a year in the table that `equity` returns."""
        stored = storage.read_json(result / "metrics.json", ["bars_per_year"])
        return stored["bars_per_year"] / (1 if self.at is None else self._decide_every)

    def decisions(self) -> pd.DatetimeIndex:
        """Return the closing times at which the policy decided, in validation and in the test."""
        periods = (read_by_time(each / "equity.csv") for each in (self.valid[0], self.test))
        valid, test = (self._closes(each)[:: self._decide_every] for each in periods)
        return valid.union(test)

    @property
    def _decide_every(self) -> int:
        every = self.settings["env.decide_every"]
        if is_calendar_interval(every):
            raise UserError(
                f"Runs with env.decide_every={every} must have one data.bar. Compare them "
                "separately."
            )
        return clock.duration(every) // self.bar if isinstance(every, str) else every

    def _closes(self, table: pd.DataFrame) -> pd.DatetimeIndex:
        times = pd.DatetimeIndex(table.index)
        made_here = self.settings.get("data.bar") and self.bar > clock.DAY  # dated by their start
        stamp = "start" if made_here else self.settings.get("data.stamp", "start")
        return clock.close_times(times, self.bar, stamp)

    def _at_closes(self, table: pd.DataFrame) -> pd.DataFrame:
        if self.at is None:
            return table
        table = table.set_axis(self._closes(table))
        return table[table.index.isin(self.at)]

    def excess(self, *results: Path) -> pd.DataFrame:
        """Return `Result.excess`, averaged over these result folders."""
        tables = [read_result_tables(result)["excess_returns"] for result in results]
        return self.resampled(sum(tables[1:], tables[0]) / len(tables), results[0])

    def resampled(self, returns: pd.DataFrame, result: Path) -> pd.DataFrame:
        """Compound a result folder's returns from each of the times `at` to the next."""
        if self.at is None:
            return returns
        growth = 1 + returns.reindex(read_by_time(result / "equity.csv").index, fill_value=0)
        values = self._at_closes(growth.cumprod())
        return pd.DataFrame(simple_returns(values.to_numpy().T).T, values.index[1:], values.columns)

    def check(self) -> None:
        """Raise a `UserError` that names the first of the trial's files that is damaged."""
        for result in (*self.valid, self.test):
            read_result_tables(result)
        for result in self.valid:
            with storage.reading(result.parent / "curve.csv"):
                pd.read_csv(result.parent / "curve.csv")[["frames", "valid_score"]]
        _ = self.metrics, self.verdict, self.bar, self.bars_per_year(self.valid[0])

    @property
    def verdict(self) -> Verdict | None:
        return read_verdict(self.test)

    @property
    def metrics(self) -> dict[str, Any]:
        return storage.read_json(self.test / "metrics.json", ["bars_per_year", AGENT, MARKET])


def find_trials(roots: Sequence[Path]) -> tuple[dict[str, Trial], list[str]]:
    """Find the finished trials, keyed by path under `roots`, and the names of unfinished ones."""
    found: dict[str, Trial] = {}
    failed: set[str] = set()
    if missing := [root for root in roots if not root.is_dir()]:
        raise UserError(f"There is no finished run under {missing[0]}. Check the path.")
    top = Path(os.path.commonpath([os.path.normpath(root.absolute()) for root in roots]))

    def name_of(folder: Path) -> str:
        return Path(os.path.relpath(folder, top)).as_posix().removeprefix(".") or top.name

    for file in (each for root in roots for each in root.rglob(".outcomes/*.job")):
        name = name_of(file.parents[1] / file.stem)
        try:
            if storage.read_json(file, ["error"])["error"]:
                failed.add(name)
        except UserError as error:
            log.warning(str(error))
            failed.add(name)
    walks = (os.walk(root, followlinks=True) for root in dict.fromkeys(roots))
    for folder, inner, files in chain.from_iterable(walks):
        inner.sort()
        if {"run.json", WALKFORWARD_FILE} & set(files):
            inner.clear()
            name = name_of(Path(folder))
            try:
                trial = _trial(Path(folder))
            except DamagedFile as error:
                log.warning(f"{name} is left out: {error}")
                trial = None
            if trial is None:
                failed.add(name)
            elif twin := next((n for n, other in found.items() if trial.repeats(other)), None):
                log.warning(f"{name} has the config, seed and data of {twin}, so it is left out.")
            else:
                found[name] = trial
    if not found:
        where = " or ".join(map(str, roots))
        raise UserError(f"There is no finished run under {where}. Give the out= of a sweep.")
    return found, sorted(failed - set(found))


def at_common_times(trials: dict[str, Trial]) -> dict[str, Trial]:
    """Make trials with different bar sizes comparable, by keeping their common decision times."""
    if len({trial.settings.get("data.bar") for trial in trials.values()}) == 1:
        return trials
    own = [trial.decisions() for trial in trials.values()]
    common = reduce(pd.DatetimeIndex.intersection, own)
    if len(common) < 0.9 * max(map(len, own)):
        raise UserError(
            "The runs differ in data.bar and decide at different times, so their figures cannot "
            "be compared. Give them one env.decide_every that is a duration, such as 1h."
        )
    log.warning(f"The runs differ in data.bar, so they are judged at {len(common):,} decisions.")
    return {name: replace(trial, at=pd.DatetimeIndex(common)) for name, trial in trials.items()}


def _trial(folder: Path) -> Trial | None:
    config = saved_config(folder)
    settings = run_identity(config, None, []) | {"frames": config.frames}
    if (folder / WALKFORWARD_FILE).is_file():
        info = walkforward_info(folder)
        settings |= {name: value for name, value in info["settings"].items() if name != "jobs"}
        valid = [fold_folder(folder, 0, name) / "valid" for name in info["first_choice"] or ()]
        test = folder
    else:
        info, valid, test = Run(folder).info, [folder / "valid"], folder / "test"
    if not info["finished"]:
        return None
    if info["data_hash"] is None:
        raise UserError(
            f"{folder} is a run on a gymnasium env, which has no back-test. Move it out of this "
            "folder."
        )
    if not test.exists() and folder.parents[1].name == "folds":
        raise UserError(f"{folder} is one fold, with no test. Give the walk-forward's own folder.")
    del settings["seed"]
    trial = Trial(folder, settings, config.seed, info["data_hash"], valid, test)
    trial.check()
    return trial
