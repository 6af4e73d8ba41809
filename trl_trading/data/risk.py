"""The risk model: shrunk correlations between the assets, each from earlier bars alone."""

import numpy as np
import pandas as pd

from trl_trading.data import clock, indicators
from trl_trading.data.bars import Bars

_HORIZON = 5  # bars in one return, since markets close at different hours
_AGES = 4  # older returns than this many mean ages are left out
_KEPT_VALUES = 2**24
_LARGEST = 4.0  # deviations that one return may count for
HOLIDAY_BARS = 5  # an asset stays in the cross-section for that many bars without a price


class Correlations:
    """The correlations of returns in risk units, as of the first bar of each month.

    On bars shorter than a day, they are estimated each day.

    Args:
        shrinkage: the share by which each is moved towards zero.
        age: the mean age of the returns, in bars, whose weights fall exponentially.

    Attributes:
        updates: the rows on which they are estimated.
    """

    def __init__(self, bars: Bars, shrinkage: float, age: int = 300) -> None:
        self._kept, self._weights = 1 - shrinkage, np.exp(np.arange(-_AGES * age, 1) / (2 * age))
        known = pd.DataFrame(indicators.volatility(bars)).shift().to_numpy()
        moves = indicators.member_returns(bars).to_numpy() / known * bars.bars_per_year**0.5
        moves = pd.DataFrame(np.nan_to_num(moves).clip(-_LARGEST, _LARGEST))
        self._returns = moves.rolling(_HORIZON, min_periods=1).sum().to_numpy()
        is_new = indicators.month_starts(bars)
        if bars.bar_size < clock.DAY:
            is_new = np.diff(bars.times.day, prepend=0) != 0
        self.updates = np.union1d(0, np.flatnonzero(is_new))
        self._estimates: dict[int, np.ndarray] = {}

    def in_force(self, row: int) -> np.ndarray:
        """Return the latest estimate up to a row. Those that were used lately are kept."""
        if (
            row := self.updates[self.updates.searchsorted(row, "right") - 1]
        ) not in self._estimates:
            if len(self._estimates) * self._returns.shape[1] ** 2 > _KEPT_VALUES:
                self._estimates.clear()
            self._estimates[row] = self.at(row)
        return self._estimates[row]

    def at(self, row: int) -> np.ndarray:
        """Return the `[asset, asset]` estimate on a row. What has no returns is uncorrelated."""
        count = min(len(self._weights), row + 1)
        past = self._returns[row + 1 - count : row + 1] * self._weights[-count:, None]
        past /= np.linalg.norm(past, axis=0).clip(min=1e-12)
        matrix = self._kept * (past.T @ past)
        np.fill_diagonal(matrix, 1.0)
        return matrix


def decorrelated(signals: np.ndarray, bars: Bars, shrinkage: float, age: int = 300) -> np.ndarray:
    """Multiply `[time, asset, ...]` signals, in risk units, by the inverse of their correlations.

    A dozen assets that move together then count as about one bet. This is Pedersen, Babu and
    Levine's enhanced portfolio optimisation. The result is also scaled with the number of
    independent bets, so that signals of size 1 give the book about the risk of one position.
    """
    model, table = Correlations(bars, shrinkage, age), signals.reshape(*bars.priced.shape, -1)
    recent = pd.DataFrame(table.reshape(len(table), -1)).ffill(limit=HOLIDAY_BARS).fillna(0.0)
    is_live = bars["close"].ffill(limit=HOLIDAY_BARS).notna().to_numpy() & bars.members
    is_live &= ~np.isnan(indicators.volatility(bars))
    result = recent.to_numpy().reshape(table.shape) * is_live[..., None]
    for start, stop in zip(model.updates, [*model.updates[1:], len(bars)], strict=True):
        live = is_live[start]
        matrix = np.where(live & live[:, None], model.at(start), np.eye(len(live)))
        inverse = np.linalg.inv(matrix)
        scale = live.sum() / inverse.diagonal()[live].sum() ** 0.5 if live.any() else 1.0
        result[start:stop] = scale * inverse @ result[start:stop]
    return np.where(np.isnan(table), np.nan, result).reshape(signals.shape)
