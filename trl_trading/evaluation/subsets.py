"""The subsets of bars that a leak can be confined to, and cuts that fall in each of them."""

import calendar
from collections.abc import Iterator

import numpy as np
import pandas as pd

from trl_trading.data import Bars

_PERIODS = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
_CANDIDATES = 64  # rows of a subset that compete to be its cut


def calendar_subsets(bars: Bars) -> dict[str, np.ndarray]:
    """The rows of each weekday, hour, month end and so on, by a phrase such as "on Fridays"."""
    times = bars.times
    subsets = {f"on {calendar.day_name[day]}s": rows for day, rows in _groups(times.day_of_week)}
    subsets |= {f"in the hour from {hour:02}:00": rows for hour, rows in _groups(times.hour)}
    subsets |= {f"on day {day} of the month": rows for day, rows in _groups(times.day)}
    subsets |= {f"in {calendar.month_name[month]}": rows for month, rows in _groups(times.month)}
    for name, code in _PERIODS.items():
        ends = np.flatnonzero(np.diff(pd.PeriodIndex(times, freq=code).view("int64")))
        if len(ends) < len(times) // 2:
            subsets[f"on the last bar of each {name}"] = ends
            subsets[f"on the first bar of each {name}"] = ends + 1
    return {name: rows for name, rows in subsets.items() if 0 < len(rows) < len(times)}


def stretches(bars: Bars, count: int) -> dict[str, np.ndarray]:
    """The rows of `count` consecutive pieces of time, by their dates."""
    pieces = [rows for rows in np.array_split(np.arange(len(bars)), count) if len(rows)]
    return {f"from {bars.label(rows[0])} to {bars.label(rows[-1])}": rows for rows in pieces}


def covering_cuts(bars: Bars, low: int, high: int) -> list[int]:
    """Rows from `low` to `high` that between them fall in every subset, by a greedy set cover.

    The ends of days, weeks and months come first, then weekdays and hours, so that a caller who
    can afford only some of the cuts takes the likeliest.
    """
    times = bars.times
    named = calendar_subsets(bars) | stretches(bars, min(len(bars) // 50 + 1, 32))
    subsets = [named[name] for name in sorted(named, key=lambda name: "bar of each" not in name)]
    nth_weekday = times.day_of_week * 5 + (times.day - 1) // 7  # such as the third Friday
    subsets += [rows for labels in (nth_weekday, times.minute) for _, rows in _groups(labels)]

    usable = np.zeros(len(bars), bool)
    usable[low : high + 1] = bars.priced[low : high + 1].any(1)
    subsets = [rows[usable[rows]] for rows in subsets if usable[rows].any()]
    rng = np.random.default_rng(0)
    drawn = [rng.choice(rows, _CANDIDATES) for rows in subsets]
    if not drawn:
        return []
    member = np.array([np.isin(drawn, rows, kind="table") for rows in subsets])
    cuts, uncovered = [], np.ones(len(subsets), bool)
    while uncovered.any():
        subset = uncovered.argmax()
        best = member[uncovered, subset].sum(0).argmax()
        cuts.append(int(drawn[subset][best]))
        uncovered &= ~member[:, subset, best]
    return cuts


def rare_cuts(values: np.ndarray, low: int, high: int) -> list[int]:
    """Rows from `low` to `high` where a feature that is mostly a filler has another value.

    Args:
        values: `[time, asset, feature]`.
    """
    cuts = []
    for table in np.moveaxis(values[low : high + 1], -1, 0):
        if (known := ~np.isnan(table)).any():
            rows = np.flatnonzero((known & (table != np.median(table[known]))).any(1))
            if 0 < len(rows) < known.any(1).sum() / 2:
                cuts += [low + int(rows[0]), low + int(rows[-1])]
    return cuts


def _groups(labels: pd.Index) -> Iterator[tuple[int, np.ndarray]]:
    values = labels.to_numpy()
    for label in np.flatnonzero(np.bincount(values)):
        yield int(label), np.flatnonzero(values == label)
