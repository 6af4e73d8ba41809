"""Where an audit cuts the bars, and how it alters them after the cut.

A few cuts on the whole panel find a leak that is on every bar. Many cuts on short panels cover each
weekday, hour, month and end of a period. A cut on bars that are shifted by centuries finds a leak
that hides in a cache.
"""

import calendar
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import ClassVar

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.bars import APPLIED_FX, MEMBER, PRICES, UNLAGGED

_TILT = {"open": 0.7, "high": 1.2, "low": 0.8, "close": 1.4}  # the next bar rises, or falls
_CYCLE = np.timedelta64(146_097, "D")  # 400 years, after which dates fall on the same weekdays
_PERIODS = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
_CANDIDATES = 64  # how many rows of a subset are sampled when choosing its cut


class _Copy(Bars):
    """Bars whose `id` is never reused, so that a cache keyed on `id(bars)` cannot confuse them."""

    _discarded: ClassVar[list[Bars]] = []

    def __del__(self) -> None:
        vars(self).clear()
        self._discarded.append(self)


def altered(bars: Bars, cut: int, up: bool) -> Bars:
    """Perturb the bars after `cut`: prices jump and wander; other fields are redrawn at random.

    Each asset ends further up, or down, than any real price ever was. The assets end in a random
    order, and in its reverse for `up=False`, so one of the two changes any rank, sign or threshold.
    """
    order = np.random.default_rng(cut + 1).permutation(len(bars.assets)) / len(bars.assets)
    rng, side = np.random.default_rng([cut + 1, up]), 1 if up else -1
    shape = (len(bars) - cut - 1, len(bars.assets))
    log_close = np.log(bars["close"].ffill().bfill().fillna(1.0).to_numpy())
    jump, reach = side * np.log(1.5 + 1.5 * order), np.ptp(log_close, axis=0).max() + 1
    drift = side * reach * (1 + order) - (log_close[-1] - log_close[0]) - jump
    trend = jump + drift * np.linspace(0, 1, shape[0])[:, None]
    roughness = rng.uniform(0.2, 1, shape[1]) * (np.arange(shape[0]) < shape[0] - 1)[:, None]
    fields = {name: bars.array(name).copy() for name in bars.fields}
    for name, values in fields.items():
        future = values[cut + 1 :]
        if name in PRICES:
            # Each price field gets its own noise, or the ratios within a bar would not change.
            future *= (
                np.exp(trend + roughness * rng.uniform(-0.3, 0.3, shape)) * _TILT[name] ** side
            )
        elif len(known := values[~np.isnan(values)]):
            others = (np.max if up else np.min)(rng.choice(known, (2, *shape)), 0)
            others[0] = known.max() if up else known.min()
            future[...] = np.where(np.isnan(future), np.nan, others)
        if not up and shape[1] > 1:
            future[1:, -1] = np.nan  # a delisting
    return _copy(bars, slice(None), fields)


def holed(bars: Bars, row: int) -> Bars:
    """Blank one row's non-price fields and one asset's prices, to expose a back-fill."""
    fields = {name: bars.array(name).copy() for name in bars.fields}
    for name, values in fields.items():
        if name not in PRICES:
            values[row] = np.nan
        if len(bars.assets) > 1:
            values[row, bars.priced[row].argmax()] = np.nan
    return _copy(bars, slice(None), fields)


def cropped(bars: Bars, start: int, stop: int) -> Bars:
    """Return the rows from `start` to `stop - 1`."""
    return _copy(bars, slice(start, stop))


def prices_alone(bars: Bars, kept: Collection[str] = ()) -> Bars:
    """Keep the prices and the `kept` fields, but shift the times and redraw the other fields."""
    prices = {name: bars.array(name) for name in (*PRICES, MEMBER, *kept) if name in bars}
    return disguised(altered(bars, -1, up=True).with_fields(prices), 5)


def columns_read(bars: Bars, is_same: Callable[[Bars], bool]) -> list[str]:
    """Find the columns, other than prices, that an output depends on, by shuffling their rows."""
    rows = np.random.default_rng(0).permutation(len(bars))

    def search(names: list[str]) -> list[str]:
        shuffled = {name: np.roll(bars.array(name)[rows], 1, 1) for name in names}
        if not names or is_same(_copy(bars, slice(None), shuffled)):
            return []
        half = len(names) // 2
        return search(names[:half]) + search(names[half:]) if half else names

    return search([name for name in bars.fields if name not in (*PRICES, MEMBER)])


def disguised(bars: Bars, number: int) -> Bars:
    """Shift the bars by `number` times 400 years and add `number` rows, so that caches miss."""
    added = bars.times[-1] + pd.TimedeltaIndex(np.arange(1, number + 1) * bars.bar_size)
    times = pd.DatetimeIndex(bars.times.append(added).to_numpy() + number * _CYCLE)
    rows = np.arange(len(times)).clip(max=len(bars) - 1)
    return _copy(bars, rows, times=times)


def _copy(
    bars: Bars,
    rows: slice | np.ndarray,
    fields: Mapping[str, np.ndarray] | None = None,
    times: pd.DatetimeIndex | None = None,
) -> Bars:
    unlagged = {
        name + UNLAGGED: v for name in bars.fields if (v := bars.unlagged(name)) is not None
    }
    unlagged |= {} if bars.exchange_rate is None else {APPLIED_FX: bars.exchange_rate}
    whole = {name: bars.array(name) for name in bars.fields} | unlagged | dict(fields or {})
    chosen = {name: values[rows] for name, values in whole.items()}
    times = bars.times[rows] if times is None else times
    return _Copy(times, bars.assets, chosen, bars.stamp, bars.seed, info=bars.info)


def calendar_subsets(bars: Bars) -> dict[str, np.ndarray]:
    """Group rows by weekday, hour, month end and so on, keyed by phrases like "on Fridays"."""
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
    """Split the rows into `count` consecutive spans, keyed by their dates."""
    pieces = [rows for rows in np.array_split(np.arange(len(bars)), count) if len(rows)]
    return {f"from {bars.label(rows[0])} to {bars.label(rows[-1])}": rows for rows in pieces}


def covering_cuts(bars: Bars, low: int, high: int) -> list[int]:
    """Choose rows from `low` to `high` that cover every calendar subset, by greedy set cover.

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
    """Find rows from `low` to `high` where a mostly constant feature takes another value.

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


def winning_cuts(values: np.ndarray, bars: Bars, low: int, high: int) -> list[int]:
    """Find the rows on which a feature that predicts returns well gains the most from one.

    A feature of the prices alone may honestly predict them, and a cut there tells.

    Args:
        values: `[time, asset or 1, feature]`.
    """
    cuts, moves = [], bars["close"].ffill().pct_change()
    for coming in (moves.shift(-lead).fillna(0.0).to_numpy()[low : high + 1] for lead in (1, 2)):
        for table in np.moveaxis(values[low : high + 1], -1, 0):
            centred = np.nan_to_num(
                table - pd.DataFrame(table).mean().to_numpy(), posinf=0, neginf=0
            )
            gains = (centred * coming).sum(1)
            if abs(gains.sum()) > 3 * np.linalg.norm(gains):
                cuts.append(low + int((gains * gains.sum()).argmax()))
    return cuts


def _groups(labels: pd.Index) -> Iterator[tuple[int, np.ndarray]]:
    values = labels.to_numpy()
    for label in np.flatnonzero(np.bincount(values)):
        yield int(label), np.flatnonzero(values == label)
