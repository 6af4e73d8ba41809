"""When bars close in UTC, whether the newest is finished and fresh, and the market's holidays."""

from contextlib import suppress

import numpy as np
import pandas as pd

from trl_trading.data import Bars, clock
from trl_trading.data.calendar import closing_times, period_ends, sessions
from trl_trading.errors import UserError
from trl_trading.live.brokers.base import Clock

_RECENT_BARS = 50_000  # five weeks of minutes
_EXCHANGES = ("XNYS", "XLON", "XETR", "XPAR", "XTSE", "XTKS", "XHKG", "XASX", "XSWX")


def closed_in_utc(bars: Bars, timezone: str | None) -> pd.DatetimeIndex:
    """Return when each bar closes, in UTC.

    Without a calendar, a day ends at midnight in a market that never closes, and at 16:00 local
    time in others.
    """
    closed, is_dated = bars.closed_at, clock.are_dates(bars.times)
    if names := set(bars.calendars.values()) - {None}:
        if is_dated:
            tables = (sessions(str(name), bars)["close"] for name in names)
            return pd.DatetimeIndex(
                np.max([t.reindex(bars.times, method="ffill") for t in tables], 0)
            )
        closed = pd.DatetimeIndex(np.max([closing_times(bars, name)[0] for name in names], 0))
        return clock.in_utc(closed, bars.zone or "UTC")
    if not is_dated:
        return clock.in_utc(closed, bars.zone or timezone or "UTC")
    if bars.bar_size == clock.DAY and 5 in bars.times[-_RECENT_BARS:].day_of_week:
        return closed
    days = (closed - clock.DAY).to_numpy().astype("datetime64[D]")
    if bars.bar_size > clock.DAY:
        days = np.busday_offset(days, 0, "backward")
    local = pd.DatetimeIndex(days).as_unit("us") + pd.Timedelta(hours=16)
    return clock.in_utc(local, timezone or "America/New_York")


def count_finished(bars: Bars, closed_at: pd.DatetimeIndex, time: Clock) -> int:
    """Count the bars that have closed by this time. A market that has shut early counts too."""
    day, is_daily = bars.times[-1], clock.are_dates(bars.times) and bars.bar_size == clock.DAY
    reopens = day if time.is_open or time.next_open is None else time.next_open.normalize()
    if bars.seed is not None or (is_daily and day <= time.now and day < reopens):
        return len(bars)
    return int((closed_at <= time.now).sum())


def staleness(bars: Bars, age: pd.Timedelta) -> str | None:
    """Return a sentence if the newest bar, which closed that long ago, is stale.

    A bar is stale if its age is over 1.5 times the longest recent gap, or if two newer bars are
    due at times of the week that nearly always have one.
    """
    times = bars.times[-_RECENT_BARS:]
    gap = pd.Timedelta(np.diff(times[-1000:]).max()) if len(times) > 1 else bars.bar_size
    if age > 1.5 * gap or _missed_bars(times, bars.bar_size, age) >= 2:
        return f"The data is stale: its newest bar, {bars.label(-1)}, is {describe_span(age)} old."
    return None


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


def describe_span(time: pd.Timedelta) -> str:
    for unit in ("days", "hours", "minutes"):
        if (count := time / pd.Timedelta(1, unit)) >= 2:
            return f"{count:,.0f} {unit}"
    return f"{time.total_seconds():.0f} seconds"


def find_calendar(bars: Bars, every: str) -> str | None:
    """Name the exchange that has the holidays of these daily bars, if they have any.

    A week or a month may end early for a holiday, which no bar so far can show.
    """
    days = bars.times[bars.times > bars.times[-1] - 730 * clock.DAY]
    if bars.bar_size != clock.DAY or not clock.are_dates(days) or 5 in days.day_of_week:
        return None
    has_holidays = len(pd.bdate_range(days[0], days[-1]).difference(days)) > 0
    for name in _EXCHANGES if has_holidays else ():
        with suppress(UserError):  # the calendar does not reach back as far
            open_days = sessions(name, bars).loc[days[0] : days[-1]].index
            if days.isin(open_days).all() and len(open_days) <= 1.004 * len(days):
                return name
    is_missing = len(pd.bdate_range(days[0], days[-1])) > 1.02 * len(days) + 2
    if (
        is_missing
        or period_ends(on_calendar(bars, "XNYS"), every)[-1] > period_ends(bars, every)[-1]
    ):
        raise UserError(
            f"With env.decide_every={every}, the account must know the holidays ahead, and the "
            "data does not show its exchange. Set data.calendar, such as XNYS, or 24/5 for none."
        )
    return None


def on_calendar(bars: Bars, name: str | None) -> Bars:
    return bars.replace(calendars=dict.fromkeys(bars.assets, name)) if name else bars
