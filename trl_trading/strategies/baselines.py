"""Long-only allocations that rebalance monthly, from the last year's returns."""

from typing import ClassVar

import numpy as np
import pandas as pd
import scipy

from trl_trading.data import Bars, indicators
from trl_trading.strategies.base import Allocation, Strategy

_MIN_RETURNS = 20
_SHRINKAGE = 0.1


class MonthlyAllocation(Strategy):
    """Trades to its weights on its first bar and, if `monthly`, on each month's first.

    Attributes:
        looks_back: whether `sizes` reads the returns. If so, an asset counts once it has enough.
    """

    monthly: ClassVar[bool] = True
    looks_back: ClassVar[bool] = True

    def sizes(self, returns: np.ndarray) -> np.ndarray:
        """Return relative sizes, from the `[time, asset]` log returns of the last year."""
        return np.ones(returns.shape[1])

    def weights(self, bars: Bars) -> pd.DataFrame:
        latest, is_new = self._allocation(bars, 0)
        return pd.DataFrame(latest, bars.times, list(bars.assets)).where(is_new)

    def allocation(self, bars: Bars, first: int = 0) -> Allocation:
        if type(self).weights is not MonthlyAllocation.weights:
            return super().allocation(bars, first)
        return self._allocation(bars, first)

    def _allocation(self, bars: Bars, first: int) -> Allocation:
        """Compute weights only from `first` on, since each month's may take a matrix inversion."""
        due = indicators.month_starts(bars) & self.monthly
        due[0] = True
        rows = np.array([first, *(first + 1 + np.flatnonzero(due[first + 1 :]))])
        return Allocation(
            self.from_rows(bars, rows), np.broadcast_to(due[:, None], bars.priced.shape)
        )

    def from_rows(self, bars: Bars, rows: np.ndarray) -> np.ndarray:
        """Return `[time, asset]` weights that are computed on these rows, and then stay."""
        logs = np.log(bars["close"].ffill().to_numpy()) if self.looks_back else None
        table = np.array([self._on(bars, logs, row) for row in rows.tolist()])
        latest = np.full(bars.priced.shape, np.nan)
        latest[rows[0] :] = table.repeat(np.diff(rows, append=len(bars)), 0)
        return latest

    def _on(self, bars: Bars, logs: np.ndarray | None, row: int) -> np.ndarray:
        counts, returns = bars.investable[row], np.empty((0, len(bars.assets)))
        if logs is not None:
            returns = np.diff(logs[max(row - int(bars.bars_per_year), 0) : row + 1], axis=0)
            enough = min(_MIN_RETURNS, bars.bars_per_year / 2)
            counts = counts & ((np.abs(returns) > 0).sum(0) >= enough)
        weights = np.zeros(len(counts))
        if counts.any():
            weights[counts] = self.sizes(returns[:, counts])
        return weights / (weights.sum() or 1)


class EqualWeight(MonthlyAllocation):
    """Equal parts of what is listed, rebalanced monthly."""

    looks_back = False


class BuyAndHold(EqualWeight):
    """Equal parts of what is listed on the first bar, and no trade after that."""

    monthly = False


class Cash(BuyAndHold):
    """No position."""

    def sizes(self, returns: np.ndarray) -> np.ndarray:
        return np.zeros(returns.shape[1])


class InverseVolatility(MonthlyAllocation):
    """Weights in inverse proportion to volatility."""

    def sizes(self, returns: np.ndarray) -> np.ndarray:
        return 1 / _deviation(returns)


class MinVariance(MonthlyAllocation):
    """The long-only mix of least variance."""

    def sizes(self, returns: np.ndarray) -> np.ndarray:
        root = scipy.linalg.cholesky(_covariance(returns))
        ones = scipy.linalg.solve_triangular(root, np.ones(len(root)), trans="T")
        return scipy.optimize.nnls(root, ones)[0]


class RiskParity(MonthlyAllocation):
    """The long-only mix in which each asset adds as much to the variance as any other."""

    def sizes(self, returns: np.ndarray) -> np.ndarray:
        covariance = _covariance(returns)
        sizes = covariance.diagonal() ** -0.5
        sizes *= (len(sizes) / (sizes @ covariance @ sizes)) ** 0.5
        for _ in range(200):  # damped Newton steps towards `sizes * (covariance @ sizes) == 1`
            slope = sizes * (covariance @ sizes) - 1
            if abs(slope).max() < 1e-10:
                break
            step = _newton_step(covariance, sizes, slope)
            sizes = sizes * (1 - step / max(1, 2 * abs(step).max()))
        return sizes


def _newton_step(covariance: np.ndarray, sizes: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """Return the step as a share of each size, by conjugate gradients, which invert no matrix."""
    curvature = scipy.sparse.linalg.LinearOperator(
        covariance.shape, lambda step: sizes * (covariance @ (sizes * step)) + step, dtype=float
    )
    return scipy.sparse.linalg.cg(curvature, slope, rtol=1e-3)[0]


class Momentum(MonthlyAllocation):
    """The third of the assets that rose most, as far as they rose at all."""

    def sizes(self, returns: np.ndarray) -> np.ndarray:
        gains = np.nansum(returns, 0)
        return (gains >= np.sort(gains)[-max(len(gains) // 3, 1)]) & (gains > 0)


def _covariance(returns: np.ndarray) -> np.ndarray:
    """Return the covariances, scaled to about 1, with correlations shrunk a little towards zero."""
    centred = np.nan_to_num(returns - np.nanmean(returns, 0)) / np.sqrt(np.isfinite(returns).sum(0))
    covariance = (1 - _SHRINKAGE) * centred.T @ centred
    np.fill_diagonal(covariance, _deviation(returns) ** 2)
    return covariance / covariance.diagonal().mean()


def _deviation(returns: np.ndarray) -> np.ndarray:
    deviation = returns.std(0)
    if (has_gaps := np.isnan(deviation)).any():  # `nanstd` takes four times as long
        deviation[has_gaps] = np.nanstd(returns[:, has_gaps], 0)
    return deviation.clip(min=1e-9)
