"""From rows to the panel: choosing, coarsening and aligning them."""

from typing import Any

import numpy as np
import pandas as pd

from trl_trading import limits
from trl_trading.data import clock
from trl_trading.data.bars import UNLAGGED, Bars
from trl_trading.data.reading import Reading
from trl_trading.data.rows import SPREAD
from trl_trading.errors import OptionError, UserError
from trl_trading.options import suggest

_MONDAY = pd.Timestamp("1970-01-05")
_MERGES = {"open": "first", "high": "max", "low": "min", SPREAD: "mean"}
_SUMS = ["volume", "money_volume"]
LAST_DAY = " last day"  # of a bar that was made from dated ones: the date of the last of them


def selected(rows: pd.DataFrame, how: Reading) -> pd.DataFrame:
    if how.assets:
        known = sorted(rows["asset"].unique())
        for asset in sorted(set(how.assets) - set(known)):
            problem = f" has {asset!r}, which the data lacks. {suggest(asset, known)}"
            raise OptionError("assets", problem)
        rows = rows[rows["asset"].isin(how.assets)]
    span = f"{rows['time'].min()} to {rows['time'].max()}"
    if how.start:
        rows = rows[rows["time"] >= clock.moment(how.start, "start")]
    if how.end:
        rows = rows[rows["time"] <= clock.moment(how.end, "end", last=True)]
    if rows.empty:
        raise UserError(f"data.start and data.end leave none of the bars from {span}. Widen them.")
    return rows


def coarsened(rows: pd.DataFrame, how: Reading, ticks: bool, utc: bool) -> pd.DataFrame:
    """A row for each `how.bar` in which an asset has any; without one, for each time."""
    if rows["time"].iloc[0] > rows["time"].iloc[-1]:  # ticks that share a time are reversed too
        rows = rows[::-1]
    rows = rows.sort_values("time", kind="stable").reset_index(drop=True)
    times = rows["time"]
    if how.bar:
        size = clock.duration(how.bar)
        if not ticks:
            distinct = pd.DatetimeIndex(times.unique())
            own = clock.bar_size(distinct)
            if size < own or size % own:
                problem = (
                    f"={how.bar} is not a multiple of the data's {clock.as_text(own)}. Raise it."
                )
                raise OptionError("bar", problem)
            if how.stamp == "end" and not clock.are_dates(distinct):
                times = times - own
            if size > clock.DAY and own == clock.DAY:
                rows = rows.assign(**{LAST_DAY: times})
        if utc and how.timezone and size >= clock.DAY:
            times = times.dt.tz_localize("UTC").dt.tz_convert(how.timezone).dt.tz_localize(None)
        times = _MONDAY + (times - _MONDAY).dt.floor(size)
        if how.stamp == "end" and size < clock.DAY:
            times = times + size
        if ticks:
            rows = rows.assign(open=rows["close"], high=rows["close"], low=rows["close"])
    groups = rows.assign(time=times).groupby(["time", "asset"], observed=True, sort=False)
    fields = rows.columns.drop(["time", "asset"])
    merges: dict[Any, Any] = {
        name: "mean" if name.endswith(UNLAGGED) else _MERGES.get(name, "last") for name in fields
    }
    merged = groups.agg(merges)
    for name in fields.intersection(_SUMS):
        merged[name] = groups[name].sum(min_count=1)
    return merged.reset_index()


def aligned(rows: pd.DataFrame, stamp: str) -> Bars:
    row, times = pd.factorize(rows["time"], sort=True)
    column, found = pd.factorize(rows["asset"])
    assets = sorted(found)
    column = pd.Index(assets).get_indexer(pd.Index(list(found)))[column]
    names = rows.columns.drop(["time", "asset", LAST_DAY], errors="ignore")
    # The env's own tables take a few times as much again.
    size, memory = 8 * len(times) * len(assets) * len(names), limits.memory()
    if size > memory / 4:
        raise UserError(
            f"A panel of {len(times):,} times, {len(assets):,} assets and {len(names)} fields "
            f"would take {size / 1e9:,.1f} GB, over a quarter of the {memory / 1e9:.0f} GB of "
            "memory. Use longer bars, as in data.bar=1h, or choose with data.assets, data.start "
            "and data.end."
        )
    fields = {}
    for name in names:
        fields[name] = np.full((len(times), len(assets)), np.nan)
        fields[name][row, column] = rows[name]
    return Bars(pd.DatetimeIndex(times), assets, fields, stamp)
