"""Checks that the data is fit to decide on: enough history, fresh, and within the trained range."""

import logging
from bisect import bisect_right

import numpy as np
import pandas as pd
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Bars, clock
from trl_trading.data.calendar import closing_times, sessions
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.live.brokers.base import Clock
from trl_trading.transforms import Columns, MarketFeature, Normalize

log = logging.getLogger(__name__)
_RECENT_BARS = 50_000  # five weeks of minutes


def check_history(env: EnvBase, row: int, trained_from: pd.Timestamp) -> None:
    """Refuse to decide on `row` with less history than a back-test would have had."""
    base = trading_env(env)
    needs = {"The pipeline": int(base.plan.starts[0]) + 1}
    if base.bars.times[0] > trained_from:
        features = [each for each in pipeline(env) if isinstance(each, MarketFeature)]
        if unknown := [each.name for each in features if not each.known[row]]:
            raise UserError(
                f"The feature {unknown[0]!r} has no value at {base.bars.label(row)}: too short a "
                "history, or an empty column. Use data that starts earlier and has it."
            )
        needs |= {f"The feature {f.name!r}": f.lookback + (f.window or 1) - 1 for f in features}
        parts = (each for each in (base.scheme, *pipeline(env)) if each not in features)
        needs |= {type(each).__name__: getattr(each, "lookback", 1) for each in parts}
    who, most = max(needs.items(), key=lambda item: item[1])
    if most > row + 1:
        raise UserError(
            f"Too short a history: there are {row + 1} bars up to {base.bars.label(row)}. {who} "
            f"needs {most}. Use data that starts earlier."
        )


def logged(warnings: list[str]) -> list[str]:
    """Log the warnings, and return them for a report."""
    for each in warnings:
        log.warning(each)
    return warnings


def warn_if_stale(bars: Bars, now: pd.Timestamp, timezone: str | None) -> list[str]:
    """Warn if the newest bar is unfinished or stale at `now`, which is in UTC."""
    if (left := closed_in_utc(bars, timezone) - now) > pd.Timedelta(0):
        found: str | None = (
            f"The newest bar, {bars.label(-1)}, is unfinished: it closes in {_span(left)}, so "
            "these orders rest on a price that is not its close. Ask again after that, with the "
            "finished bar. If the data's times are not in UTC, set data.timezone."
        )
    else:
        found = staleness(bars, now, timezone)
    return logged([found] if found else [])


def staleness(bars: Bars, now: pd.Timestamp, timezone: str | None) -> str | None:
    """Return a sentence if the newest bar is stale at `now`, which is in UTC.

    A bar is stale if its age is over 1.5 times the longest recent gap, or if two newer bars are
    due at times of the week that nearly always have one.
    """
    times, age = bars.times[-_RECENT_BARS:], now - closed_in_utc(bars, timezone)
    gap = pd.Timedelta(np.diff(times[-1000:]).max()) if len(times) > 1 else bars.bar_size
    if age > 1.5 * gap or _missed_bars(times, bars.bar_size, age) >= 2:
        newest = f"its newest bar, {bars.label(-1)}, is {_span(age)} old"
        return f"The data is stale: {newest}. Download newer bars."
    return None


def finished_bars(bars: Bars, time: Clock, timezone: str | None) -> Bars:
    """Return the bars that have closed by the broker's time."""

    def closes(count: int) -> pd.Timestamp:
        return closed_in_utc(bars.head(count), timezone)

    day, is_daily = bars.times[-1], clock.are_dates(bars.times) and bars.bar_size == clock.DAY
    reopens = day if time.is_open or time.next_open is None else time.next_open.normalize()
    has_shut = is_daily and day <= time.now and day < reopens  # also after an early close
    if has_shut or closed_in_utc(bars, timezone) <= time.now:
        return bars
    count = 1 + bisect_right(range(2, len(bars)), time.now, key=closes)
    if count < 2:
        raise UserError(
            f"At the broker it is {time.now:%Y-%m-%d %H:%M} UTC, and too few bars have closed by "
            "then. Check the data's times, and data.timezone."
        )
    log.warning(
        f"The bar at {bars.label(count)} is unfinished, so the data is used up to the one before."
    )
    return bars.head(count)


def closed_in_utc(bars: Bars, timezone: str | None) -> pd.Timestamp:
    """Return when the newest bar closes, in UTC.

    Without a calendar, a day ends at midnight in a market that never closes, and at 16:00 local
    time in others.
    """
    closed, recent = bars.closed_at[-1], bars.times[-_RECENT_BARS:]
    if names := set(bars.calendars.values()) - {None}:
        if clock.are_dates(recent):
            tables = (sessions(str(name), bars) for name in names)
            return max(table["close"][: recent[-1]].iloc[-1] for table in tables)
        closed = max(closing_times(bars, name)[0][-1] for name in names)
        return clock.in_utc(pd.DatetimeIndex([closed]), bars.zone or "UTC")[0]
    if not clock.are_dates(recent):
        return clock.in_utc(pd.DatetimeIndex([closed]), bars.zone or timezone or "UTC")[0]
    if bars.bar_size == clock.DAY and 5 in recent.day_of_week:
        return closed
    day = pd.offsets.BDay().rollback(closed - clock.DAY)
    return (
        (day + pd.Timedelta(hours=16)).tz_localize(timezone or "America/New_York").tz_convert(None)
    )


def _missed_bars(times: pd.DatetimeIndex, size: pd.Timedelta, age: pd.Timedelta) -> int:
    """Count the bars due within `age`, from the times of the week that usually have one."""
    week = 7 * clock.DAY
    if size >= week:
        return 0
    # With under two weeks of history, only an unbroken run of bars predicts the next ones.
    if (weeks := (times[-1] - times[0]) // week) < 2:
        return age // size if times[-1] - times[0] == size * (len(times) - 1) else 0
    weeks = min(weeks, 8)
    ahead = ((times[times > times[-1] - weeks * week] - times[-1]) % week).value_counts()
    usual = ahead.index[ahead >= 0.75 * weeks]
    return int(((usual > pd.Timedelta(0)) & (usual <= age)).sum())


def _span(time: pd.Timedelta) -> str:
    for unit in ("days", "hours", "minutes"):
        if (count := time / pd.Timedelta(1, unit)) >= 2:
            return f"{count:,.0f} {unit}"
    return f"{time.total_seconds():.0f} seconds"


def warn_of_empty_columns(env: EnvBase) -> list[str]:
    """Warn of columns that have been empty for longer than ever before."""
    bars = trading_env(env).bars
    columns = [name for each in pipeline(env) if isinstance(each, Columns) for name in each.names]
    found = []
    for name in columns:
        filled = np.flatnonzero(~np.isnan(bars.array(name)).all(1))
        if len(filled) > 1 and len(bars) - filled[-1] > np.diff(filled).max():
            found.append(f"{name} is empty after {bars.label(filled[-1])}, so that value is used.")
    return logged(found)


def warn_if_out_of_range(env: EnvBase, step: TensorDictBase) -> list[str]:
    """Warn of features whose newest value `Normalize` had to clip."""
    assets, transforms, found = np.array(trading_env(env).bars.assets), pipeline(env), []
    clip = next((each.clip for each in transforms if isinstance(each, Normalize)), np.inf)
    for each in (t for t in transforms if isinstance(t, MarketFeature) and t.standardized):
        values = each.gather(step[keys.BAR])[0].numpy(force=True)
        far = (np.abs(values[:, -1] if each.window else values) >= np.float32(clip)).any(-1)
        if far.any():
            found.append(f"{each.name} of {', '.join(assets[far][:5])}" if far.ndim else each.name)
    warning = (
        f"The data is far outside what the policy was trained on: {'; '.join(found)} "
        f"(over {clip:g} deviations from the mean). Check the newest bar."
    )
    return logged([warning] if found else [])
