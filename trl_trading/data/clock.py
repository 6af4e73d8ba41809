"""Inferring bar size, closing times and bars per year from timestamps."""

import numpy as np
import pandas as pd

from trl_trading.errors import OptionError

DAY = pd.Timedelta(days=1)
YEAR = pd.Timedelta(days=365)
_EXCHANGE_DAYS = 252


def are_dates(times: pd.DatetimeIndex) -> bool:
    return bool(times.is_normalized)


def label(time: pd.Timestamp) -> str:
    """Format a time, as a date alone at midnight."""
    return str(time).removesuffix(" 00:00:00")


def bar_size(times: pd.DatetimeIndex) -> pd.Timedelta:
    """Return the most common step between bars; on a tie, the shortest."""
    if len(times) < 2:
        return DAY
    steps, counts = np.unique(np.diff(times.to_numpy()), return_counts=True)
    return pd.Timedelta(steps[counts.argmax()])


def close_times(times: pd.DatetimeIndex, size: pd.Timedelta, stamp: str) -> pd.DatetimeIndex:
    """Return when each bar closes. An end-stamped date closes at the following midnight."""
    if stamp == "end":
        return times + DAY if are_dates(times) else times
    if size <= DAY:
        return times + size
    ends = times + size
    if months := whole_months(size):
        # A month's bar may be dated by its first trading day.
        starts_month = times.day.max() <= 7
        ends = times + (pd.offsets.MonthBegin if starts_month else _months)(months)
    following = times[1:].append(ends[-1:])
    return pd.DatetimeIndex(np.minimum(ends, following), name=times.name)


def whole_months(size: pd.Timedelta) -> int:
    """Count the months in a bar of this size; 0 for a bar shorter than a month."""
    return round(size.days / 30.4) if size.days >= 28 else 0


def _months(count: int) -> pd.DateOffset:
    return pd.DateOffset(months=count)


def are_period_ends(times: pd.DatetimeIndex) -> bool:
    """Whether these are bars of weeks or months that seem to be dated by their last days."""
    size = bar_size(times)
    if size < 7 * DAY or not are_dates(times):
        return False
    if whole_months(size) and (times.days_in_month - times.day <= 4).mean() > 0.8:
        return True
    return not size % (7 * DAY) and bool((times.day_of_week >= 3).mean() > 0.8)


def in_utc(times: pd.DatetimeIndex, zone: str) -> pd.DatetimeIndex:
    """Convert local times in `zone` to UTC. An ambiguous time is taken as the later one."""
    summer = np.zeros(len(times), dtype=bool)
    return times.tz_localize(zone, ambiguous=summer, nonexistent="shift_forward").tz_convert(None)


def years_between(times: pd.DatetimeIndex) -> np.ndarray:
    """Return the calendar years from each time to the next, one value fewer than `times`."""
    return np.diff(times.to_numpy()) / YEAR.to_timedelta64()


def bars_per_year(times: pd.DatetimeIndex) -> float:
    """Estimate bars per year: those of a typical day, times 365 if weekends trade, else 252."""
    size = bar_size(times)
    if size > DAY:
        return float(max(round(YEAR / size), 1)) if size >= 7 * DAY else float(YEAR / size)
    weekdays = np.bincount(times.day_of_week, minlength=7) / len(times)
    # One weekend day is not enough: FX opens on Sunday, and some exchanges close on Friday.
    all_week = bool(weekdays[5:].min() > 0.05)
    if size == DAY:
        return 365.0 if all_week else float(_EXCHANGE_DAYS)
    span = times[-1] - times[0]
    if span >= DAY and span / size < 1.05 * len(times):
        return float(YEAR / size)
    per_day = times.normalize().value_counts(sort=False).to_numpy()
    typical = np.quantile(per_day, 0.5, method="higher")
    return float(typical * (365 if all_week else _EXCHANGE_DAYS))


def duration(text: str) -> pd.Timedelta:
    """Parse an `options.Duration`, such as "4h" or "1d"."""
    return pd.Timedelta(text.replace("d", "D").replace("w", "W"))


def parse_time(text: str, option: str, last: bool = False) -> pd.Timestamp:
    """Parse the value of `option`. With `last`, a day, month or year stands for its end."""
    try:
        stamp = pd.to_datetime(str(text), format="ISO8601", utc=True).tz_localize(None)
        return pd.Period(text).end_time.floor("us") if last and ":" not in text else stamp
    except ValueError:
        raise OptionError(option, f"={text} is not a time. Write it as 2020-12-31.") from None


def format_duration(size: pd.Timedelta) -> str:
    """Format a duration as the text that `duration` parses."""
    for unit in "w", "d", "h", "min":
        if not size % (one := duration(f"1{unit}")):
            return f"{size // one}{unit}"
    return f"{size.total_seconds():g}s"
