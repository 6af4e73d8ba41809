"""Finished runs as the trials of a search, grouped by market and by config."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from trl_trading.data import clock
from trl_trading.data.calendar import is_calendar_interval
from trl_trading.errors import DamagedFile, UserError
from trl_trading.evaluation.result import AGENT, MARKET
from trl_trading.experiment.instantiate import find_class
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.result_folder import read_by_time, read_result_tables, read_verdict
from trl_trading.runs.sweeps import FinishedRun, find_runs, name_groups
from trl_trading.stats.metrics import simple_returns
from trl_trading.stats.verdict import Verdict
from trl_trading.tasks.base import Task
from trl_trading.tasks.trading.task import TradingTask
from trl_trading.utils import storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial(FinishedRun):
    """A run that traded a market.

    Attributes:
        at: the closing times to read results at; by default all.
    """

    at: pd.DatetimeIndex | None = None

    def has_data_of(self, other: "Trial") -> bool:
        """Whether both trials used the same bars, or the same source at different bar sizes."""
        if self.settings.get("data.bar") == other.settings.get("data.bar"):
            return self.data_hash == other.data_hash
        one, two = (each.config.data | {"bar": None, "features": None} for each in (self, other))
        return one == two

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


class MarketRuns(NamedTuple):
    """The runs on one market or env, by name, and the name of each one's config."""

    runs: dict[str, FinishedRun]
    configs: dict[str, str]


def find_markets(roots: Sequence[Path]) -> tuple[dict[str, MarketRuns], list[str]]:
    """Group the finished runs under `roots` by market, and list the names of unfinished ones."""
    found, failed = find_runs(roots)
    groups: list[dict[str, FinishedRun]] = []
    for name, run in found.items():
        try:
            if issubclass(find_class(run.config.task, "task", Task), TradingTask):
                (run := Trial(**vars(run))).check()
        except DamagedFile as error:
            log.warning(f"{name} is left out: {error}")
            failed.append(name)
            continue
        own = next((g for g in groups if _is_same_market(run, next(iter(g.values())))), None)
        if own is None:
            groups.append({name: run})
        elif twin := next(
            (n for n, other in own.items() if _identity(run) == _identity(other)), None
        ):
            log.warning(f"{name} has the config, seed and data of {twin}, so it is left out.")
        else:
            own[name] = run
    if not groups:
        raise UserError(f"Every run under {roots[0]} is damaged. Restore them, or train again.")
    settings = {name: run.described for group in groups for name, run in group.items()}
    table = pd.DataFrame(settings).T
    within = {
        k for g in groups for k, n in table.loc[list(g)].nunique(dropna=False).items() if n > 1
    }
    of_market = {
        str(key) for key in table if key not in within and str(key).startswith(("data.", "env."))
    }
    configs = name_groups(settings, [str(key) for key in table if key not in of_market])
    markets = (MarketRuns(group, {name: configs[name] for name in group}) for group in groups)
    return dict(zip(_market_names(groups, of_market), markets, strict=True)), sorted(failed)


def _identity(run: FinishedRun) -> tuple[Any, ...]:
    return run.config.seed, run.data_hash, run.settings


def _is_same_market(one: FinishedRun, other: FinishedRun) -> bool:
    if isinstance(one, Trial) and isinstance(other, Trial):
        return one.has_data_of(other)
    # Any of a user's own options may change what a reward is worth.
    envs = [run.config.env | {"num_envs": None, "video": None} for run in (one, other)]
    periods = [
        [run.config.data.get(f"{s}_start") for s in ("valid", "test")] for run in (one, other)
    ]
    return one.data_hash == other.data_hash and envs[0] == envs[1] and periods[0] == periods[1]


def _market_names(groups: list[dict[str, FinishedRun]], keys: set[str]) -> list[str]:
    """Name each market by the keys that were swept over markets, or else by its settings."""
    firsts = {str(number): next(iter(group.values())) for number, group in enumerate(groups)}
    swept = {
        number: {k: str(v) for k, v in (run.swept or {}).items()} for number, run in firsts.items()
    }
    typed = {k for own in swept.values() for k in own if k in {*keys, "data", "env", "preset"}}
    described = {
        n: {k: v for k, v in run.described.items() if k in keys} for n, run in firsts.items()
    }
    for own in described.values():
        own |= {"data.path": Path(own["data.path"]).name} if "data.path" in own else {}
    for settings, usable in (
        (swept, sorted(typed)),
        (described, sorted(keys, key=lambda key: (key != "data.path", key))),
    ):
        names = list(name_groups(settings, usable).values())
        if len(set(names) - set(firsts)) == len(groups):
            return names
    return [f"the data of {next(iter(group))}" for group in groups] if len(groups) > 1 else [""]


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
