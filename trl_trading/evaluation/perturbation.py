"""The altered copies of the bars that an audit builds its envs on."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.bars import PRICES, UNLAGGED

_TILT = {"open": 0.7, "high": 1.2, "low": 0.8, "close": 1.4}  # the next bar rises, or falls
_CYCLE = np.timedelta64(146_097, "D")  # 400 years, after which dates fall on the same weekdays


class _Copy(Bars):
    """Never gives up its address, or a cache keyed on `id(bars)` would take later bars for it."""

    _discarded: ClassVar[list[Bars]] = []

    def __del__(self) -> None:
        vars(self).clear()
        self._discarded.append(self)


def altered(bars: Bars, cut: int, up: bool) -> Bars:
    """The same bars up to `cut`. After it prices jump and wander, and other fields are jumbled."""
    rng = np.random.default_rng(cut + 1 + up)
    shape = (len(bars) - cut - 1, len(bars.assets))
    factor = rng.uniform(1.5, 3, shape[1]) * rng.uniform(0.9, 1.1, shape)
    fields = {name: bars.array(name).copy() for name in bars.fields}
    for name, values in fields.items():
        future = values[cut + 1 :]
        if name in PRICES:
            # Each price moves by itself too, or the ratios within a bar would not change.
            own = factor * rng.uniform(0.8, 1.25, shape) * _TILT[name]
            future *= own if up else 1 / own
        elif len(known := values[~np.isnan(values)]):
            others = rng.choice(known, shape)
            others[0] = known.max() if up else known.min()
            future[...] = np.where(np.isnan(future), np.nan, others)
        if not up and shape[1] > 1:
            future[1:, -1] = np.nan  # a delisting
    return _copy(bars, slice(None), fields)


def holed(bars: Bars, row: int) -> Bars:
    """The bars with a row's extra fields missing, and one asset's prices, to show a back-fill."""
    fields = {name: bars.array(name).copy() for name in bars.fields}
    for name, values in fields.items():
        if name not in PRICES:
            values[row] = np.nan
        if len(bars.assets) > 1:
            values[row, bars.priced[row].argmax()] = np.nan
    return _copy(bars, slice(None), fields)


def cropped(bars: Bars, start: int, stop: int) -> Bars:
    """The rows from `start` to `stop - 1`."""
    return _copy(bars, slice(start, stop))


def prices_alone(bars: Bars) -> Bars:
    """The same prices on other times, beside other fields that are jumbled."""
    prices = {name: bars.array(name) for name in PRICES if name in bars}
    return disguised(altered(bars, -1, up=True).with_fields(prices), 5)


def disguised(bars: Bars, number: int) -> Bars:
    """The bars `number` times 400 years later, with as many rows added, so that caches miss."""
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
    whole = {name: bars.array(name) for name in bars.fields} | unlagged | dict(fields or {})
    chosen = {name: values[rows] for name, values in whole.items()}
    times = bars.times[rows] if times is None else times
    return _Copy(times, bars.assets, chosen, bars.stamp, bars.seed)
