"""What a series of times says about its bars."""

import numpy as np
import pandas as pd

from trl_trading.errors import OptionError

DAY = pd.Timedelta(days=1)
YEAR = pd.Timedelta(days=365)
_EXCHANGE_DAYS = 252


def are_dates(times: pd.DatetimeIndex) -> bool:
    return bool(times.is_normalized)


def label(time: pd.Timestamp) -> str:
    """A time as text, without the clock at midnight."""
    return str(time).removesuffix(" 00:00:00")


def bar_size(times: pd.DatetimeIndex) -> pd.Timedelta:
    """The commonest step between bars, and the shortest of those that tie."""
    if len(times) < 2:
        return DAY
    steps, counts = np.unique(np.diff(times.to_numpy()), return_counts=True)
    return pd.Timedelta(steps[counts.argmax()])


def close_times(times: pd.DatetimeIndex, size: pd.Timedelta, stamp: str) -> pd.DatetimeIndex:
    """When bars close. A date names its whole day, so a bar that ends on it closes at midnight."""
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
    """The months in a bar of this size; 0 for a shorter bar."""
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
    """Clock times of `zone` in UTC. Of a time that comes twice, it takes the later."""
    summer = np.zeros(len(times), dtype=bool)
    return times.tz_localize(zone, ambiguous=summer, nonexistent="shift_forward").tz_convert(None)


def years_between(times: pd.DatetimeIndex) -> np.ndarray:
    """Calendar years from each time to the next; one shorter than `times`."""
    return np.diff(times.to_numpy()) / YEAR.to_timedelta64()


def bars_per_year(times: pd.DatetimeIndex) -> float:
    """Bars in a typical day, times 365 days for a market that trades at weekends, else 252."""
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
    """An `options.Duration`, such as "4h" or "1d"."""
    return pd.Timedelta(text.replace("d", "D").replace("w", "W"))


def parse_time(text: str, option: str, last: bool = False) -> pd.Timestamp:
    """The value of `option` as a time; with `last`, the end of the day, month or year it names."""
    try:
        stamp = pd.to_datetime(str(text), format="ISO8601", utc=True).tz_localize(None)
        return pd.Period(text).end_time.floor("us") if last and ":" not in text else stamp
    except ValueError:
        raise OptionError(option, f"={text} is not a time. Write it as 2020-12-31.") from None


def format_duration(size: pd.Timedelta) -> str:
    """The reverse of `duration`."""
    for unit in "w", "d", "h", "min":
        if not size % (one := duration(f"1{unit}")):
            return f"{size // one}{unit}"
    return f"{size.total_seconds():g}s"
