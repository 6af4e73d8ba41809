"""How well a series of returns measures its Sharpe ratio and its alpha."""

from typing import NamedTuple

import numpy as np
from arch.bootstrap import CircularBlockBootstrap
from scipy.stats import t as student

from trl_trading.stats.metrics import FEWEST_RETURNS, FLAT, regress

LEVEL = 0.05  # of one-sided tests; so intervals are of 90%
_DRAWS = 1000
_MOST_ROWS = 2000


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error
    freedom: float  # degrees of it, which are about the number of blocks

    @property
    def interval(self) -> tuple[float, float]:
        reach = float(student.isf(LEVEL, self.freedom)) * self.error
        return self.value - reach, self.value + reach

    @property
    def p_value(self) -> float:
        """How often a true value of zero would show as this much or more."""
        return float(student.sf(self.value / self.error, self.freedom))

    def times(self, factor: float) -> "Estimate":
        return self._replace(value=self.value * factor, error=self.error * factor)


def pooled(values: np.ndarray) -> np.ndarray:
    """Sums over stretches of consecutive rows, so that resampling costs the same on any length."""
    count = min(len(values), _MOST_ROWS)
    return np.add.reduceat(values, np.arange(count) * len(values) // count)


def block_size(rows: int) -> int:
    return round(rows ** (1 / 3))


def estimate(excess: np.ndarray, market: np.ndarray) -> tuple[Estimate, Estimate]:
    """The Sharpe ratio and the alpha against `market`, per bar, by a circular block bootstrap."""
    products = (np.ones_like(excess), excess, market, excess**2, market**2, excess * market)
    sums = pooled(np.stack(products, 1))
    block = block_size(len(sums))
    draws = CircularBlockBootstrap(block, sums, seed=0).apply(lambda rows: rows.sum(0), _DRAWS)
    values, errors = _figures(sums.sum(0)), _figures(draws.T).std(1, ddof=1)
    # Blocks understate the error of a strategy that buys dips, and so does hindsight.
    plain = (excess - regress(excess, market)[1] * market).std() / len(excess) ** 0.5
    errors[1] = max(errors[1], plain) + abs(_hindsight(sums))
    # The floor keeps rounding noise, as between an account and its own copy, from counting.
    sharpe, alpha = (
        Estimate(float(value), max(float(error), FLAT), len(sums) / block - 2)
        for value, error in zip(values, errors, strict=True)
    )
    return sharpe, alpha


def _hindsight(sums: np.ndarray) -> float:
    """How much alpha changes if each bar is hedged with the beta known before it.

    Beta is measured after the fact. That flatters an exposure which drifts against the price for
    years, and resampling in blocks cannot see it.
    """
    _, _, _, _, xx, xy = sums.cumsum(0).T
    betas = np.divide(xy, xx, out=np.zeros_like(xy), where=xx > FLAT**2)
    known = betas[np.maximum(np.arange(len(sums)) - 1, FEWEST_RETURNS - 1)]
    return float((known - betas[-1]) @ sums[:, 2] / sums[:, 0].sum())


def _figures(sums: np.ndarray) -> np.ndarray:
    y, x, yy, xx, xy = sums[1:] / sums[0]
    own, theirs = (np.where(v > FLAT**2, v, np.inf) for v in (yy - y**2, xx - x**2))
    return np.stack([y / np.sqrt(own), y - (xy - x * y) / theirs * x])
