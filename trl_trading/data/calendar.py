"""Putting bars on an exchange's sessions, or on a regular grid of times."""

import logging
from collections.abc import Collection, Mapping
from functools import cache

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import Bars
from trl_trading.errors import OptionError
from trl_trading.utils.options import suggest

log = logging.getLogger(__name__)
_MARGIN = pd.Timedelta(days=30)  # so that the session after the newest bar is known


def asset_calendars(
    given: str | Mapping[str, str], assets: tuple[str, ...]
) -> tuple[str | None, ...]:
    """Return each asset's calendar. `given` is one name, or names by asset and a "default"."""
    names = {"default": given} if isinstance(given, str) else given
    if unknown := [asset for asset in names if asset not in (*assets, "default")]:
        problem = f" names {unknown[0]!r}, which the data lacks. {suggest(unknown[0], assets)}"
        raise OptionError("calendar", problem)
    return tuple(names.get(asset, names.get("default")) for asset in assets)


def sessions(name: str, bars: Bars) -> pd.DataFrame:
    """Return the schedule of sessions around the bars, by date, in the bars' zone or else UTC."""
    first, last = (time.normalize() for time in bars.times[[0, -1]])
    table, _ = _schedule(name, first - _MARGIN, last + _MARGIN)
    return table.apply(lambda times: times.dt.tz_convert(bars.zone or "UTC").dt.tz_localize(None))


@cache
def _schedule(name: str, start: pd.Timestamp, end: pd.Timestamp) -> tuple[pd.DataFrame, str]:
    import exchange_calendars

    if name not in (known := exchange_calendars.get_calendar_names()):
        raise OptionError("calendar", f"={name} is not a calendar. {suggest(name, known)}")
    kind = type(exchange_calendars.get_calendar(name))
    known_from, known_to = kind.bound_min() or start, kind.bound_max() or end
    if start + _MARGIN < known_from or end - _MARGIN > known_to:
        raise OptionError(
            "calendar",
            f"={name} does not cover all of the data: it runs from {known_from:%Y-%m-%d} to "
            f"{known_to:%Y-%m-%d}. Choose bars with data.start and data.end, or drop it.",
        )
    calendar = kind(start=max(start, known_from), end=min(end, known_to))
    return calendar.schedule[["open", "break_start", "break_end", "close"]], str(calendar.tz)


def filter_sessions(bars: Bars, given: str | Mapping[str, str]) -> Bars:
    """Keep the bars that overlap a session. Times without a zone are taken as exchange time."""
    names = asset_calendars(given, bars.assets)
    if bars.bar_size > clock.DAY:
        raise OptionError("calendar", " needs bars of a day or less. Drop it.")
    if bars.zone is None and not clock.are_dates(bars.times):
        day = bars.times[0].normalize()
        zones = {_schedule(name, day - _MARGIN, day + _MARGIN)[1] for name in names if name}
        if len(zones) > 1 or None in names:
            problem = (
                " differs by asset, so the times need a time zone. Set data.timezone, such as UTC."
            )
            raise OptionError("calendar", problem)
        bars = bars.replace(zone=zones.pop())
    is_open = {name: in_session(name, bars) for name in set(names)}
    inside = np.stack([is_open[name] for name in names], 1)
    if not (kept := bars.priced & inside).any():
        raise OptionError(
            "calendar", " has no session during any bar. Check it, and data.timezone."
        )
    if (outside := bars.priced & ~inside).any():
        first = bars.label(int(outside.any(1).argmax()))
        log.warning(
            f"{outside.sum():,} of {bars.priced.sum():,} bars lie outside the sessions of "
            f"data.calendar, the first at {first}, and are left out."
        )
        bars = bars.with_fields({n: np.where(kept, bars.array(n), np.nan) for n in bars.fields})
        bars = bars.with_times(bars.times[kept.any(1)])
    return bars.replace(calendars=dict(zip(bars.assets, names, strict=True)))


def closing_times(bars: Bars, name: str | None) -> tuple[pd.DatetimeIndex, pd.DatetimeIndex]:
    """Return when each intraday bar closes, and when the next one is expected to close.

    With a calendar, a session's last bar closes with the session, and the next bar is in
    the next session.
    """
    closes, size = bars.closed_at, bars.bar_size
    if name is None:
        return closes, closes + size
    table = sessions(name, bars)
    opens, ends = table["open"].to_numpy(), table["close"].to_numpy()
    own = _session_of(bars, ends)
    closes = pd.DatetimeIndex(np.minimum(closes, ends[own]))
    following = np.where(
        closes < ends[own],
        np.minimum(closes + size, ends[own]),
        opens[np.minimum(own + 1, len(opens) - 1)] + size.to_timedelta64(),
    )
    return closes, pd.DatetimeIndex(following)


def in_session(name: str | None, bars: Bars) -> np.ndarray:
    """Return `[time]` bool: whether each bar overlaps a session of this calendar."""
    if name is None:
        return np.ones(len(bars), dtype=bool)
    table = sessions(name, bars)
    if clock.are_dates(bars.times):
        return bars.times.isin(table.index)
    own = _session_of(bars, table["close"].to_numpy())
    opens, lunch, afternoon = (
        table[n].to_numpy()[own] for n in ("open", "break_start", "break_end")
    )
    at_lunch = (bars.closed_at - bars.bar_size >= lunch) & (bars.closed_at <= afternoon)
    return np.asarray((bars.closed_at > opens) & ~at_lunch)


def _session_of(bars: Bars, ends: np.ndarray) -> np.ndarray:
    """Return the index of the first session that ends after each bar's start."""
    starts = bars.closed_at - bars.bar_size
    if bars.stamp == "end":  # a short bar starts where the one before it ended
        starts = pd.DatetimeIndex(np.maximum(starts, starts[:1].append(bars.times[:-1])))
    return np.minimum(ends.searchsorted(starts.to_numpy(), "right"), len(ends) - 1)


def fill_grid(bars: Bars, every: str) -> Bars:
    """Add the missing rows of each `every` interval that has any bar, up to the newest bar.

    The new rows have no prices. An hour is then 60 one-minute rows, even if the file lacks some.
    """
    length, count = clock.duration(every), _bars_per_decision(bars, every)
    ends = bars.closed_at.ceil(length).unique().to_numpy()
    closes = (ends[:, None] - np.arange(count)[::-1] * bars.bar_size.to_timedelta64()).ravel()
    times = pd.DatetimeIndex(closes) - (bars.closed_at[0] - bars.times[0])
    if not bars.times.isin(times).all():
        raise OptionError(
            "decide_every", f"={every} needs bars on a regular clock. Make them with data.bar."
        )
    return bars.with_times(times[times <= bars.times[-1]])


def decision_rows(bars: Bars, every: str) -> range:
    """Return the rows that close when the clock is at a multiple of `every`."""
    count = _bars_per_decision(bars, every)
    due = np.flatnonzero(bars.closed_at.ceil(clock.duration(every)) == bars.closed_at)
    if not len(due) or bars.priced[due].any(1).mean() < 0.5 or (np.diff(due) != count).any():
        raise OptionError(
            "decide_every",
            f"={every} decides when the clock is at a multiple of that, and the data lacks many "
            "of the bars that close then. Give a number of bars instead.",
        )
    return range(int(due[0]), len(bars), count)


def is_calendar_interval(every: object) -> bool:
    """Whether `every` is a number of weeks or months, such as "1w" or "3M"."""
    return isinstance(every, str) and every.endswith(("w", "W", "M"))


def period_ends(bars: Bars, every: str) -> np.ndarray:
    """Return `[time]` bool: the last bar of each week or month, as that bar itself can tell.

    If a holiday that no calendar has named takes that bar away, the next one stands in for it.
    """
    count, is_monthly = int(every[:-1]), every.endswith("M")
    if bars.bar_size.days > count * (31 if is_monthly else 7):
        size = clock.format_duration(bars.bar_size)
        raise OptionError("decide_every", f"={every} is shorter than the bars of {size}. Raise it.")
    today = _day_of(bars.closed_at)

    def period(days: pd.DatetimeIndex) -> np.ndarray:
        if is_monthly:
            return np.asarray(days.year * 12 + days.month - 1) // count
        # A market that is shut on Saturday starts its week on Sunday.
        eve = days - clock.DAY
        starts_week = (days.day_of_week == 6) & ~(eve.isin(today) & (eve <= today))
        starts_week &= bars.bar_size <= clock.DAY
        return np.asarray((days - pd.Timestamp("1970-01-05")).days + starts_week) // (7 * count)

    own = period(today)
    ends = period(_day_of(next_closes(bars))) > own
    return ends | np.append(False, (own[1:] > own[:-1]) & ~ends[:-1])


def _day_of(closes: pd.DatetimeIndex) -> pd.DatetimeIndex:
    return (closes - pd.Timedelta(microseconds=1)).normalize()


def next_closes(bars: Bars) -> pd.DatetimeIndex:
    """Return when the bar after each is expected to close, as that bar itself can tell."""
    names = set(bars.calendars.values()) or {None}
    return pd.DatetimeIndex(np.min([_next_closes(bars, name).to_numpy() for name in names], 0))


def _next_closes(bars: Bars, name: str | None) -> pd.DatetimeIndex:
    if name is not None and bars.bar_size < clock.DAY:
        return closing_times(bars, name)[1]
    if name is not None and bars.bar_size == clock.DAY:
        days = pd.DatetimeIndex(sessions(name, bars).index)
        following = days.searchsorted(bars.times.normalize(), "right").clip(max=len(days) - 1)
        return days[following] + clock.DAY
    if months := clock.whole_months(bars.bar_size):
        return bars.closed_at + pd.DateOffset(months=months)
    closes = bars.closed_at + bars.bar_size
    if bars.bar_size <= clock.DAY:
        open_days = (bars.closed_at - bars.bar_size).normalize().unique()
        for _ in range(2):
            day = (closes - bars.bar_size).normalize()
            closes = closes.where(~_is_shut(day, open_days), day + clock.DAY + bars.bar_size)
    return closes


def _is_shut(days: pd.DatetimeIndex, open_days: pd.DatetimeIndex) -> np.ndarray:
    """Guess from earlier bars which of `days` fall on the market's weekend.

    A Saturday or a Sunday does if it had no bars a week before. So does a Friday if the market
    opened on Sunday, and on neither of the last two Fridays.
    """

    def had_bars(days_before: int) -> np.ndarray:
        return (days - days_before * clock.DAY).isin(open_days)

    from_sunday = had_bars(5) & ~(had_bars(6) | had_bars(7) | had_bars(14))
    return np.where(days.day_of_week == 4, from_sunday, (days.day_of_week >= 5) & ~had_bars(7))


def market_zone(bars: Bars, calendars: Collection[str | None]) -> str | None:
    """Return the zone of the market's own clock: `data.timezone`, or else that of its calendar."""
    day = bars.times[0].normalize()
    zones = {name and _schedule(name, day - _MARGIN, day + _MARGIN)[1] for name in calendars}
    own = zones.pop() if len(zones) == 1 else None
    # A file's times are often in UTC, wherever its exchange is.
    return own or bars.market_zone if bars.market_zone in (None, "UTC") else bars.market_zone


def _bars_per_decision(bars: Bars, every: str) -> int:
    if clock.DAY % clock.duration(every):
        problem = f"={every} does not divide a day. Give a number of bars, or 1w or 1M."
        raise OptionError("decide_every", problem)
    count, rest = divmod(clock.duration(every), bars.bar_size)
    if rest:
        size = clock.format_duration(bars.bar_size)
        raise OptionError(
            "decide_every", f"={every} is not a whole number of bars of {size}. Change it."
        )
    return int(count)
