"""Corrections for trying many strategies. Sharpe ratios here are per bar."""

import math
from itertools import combinations

import numpy as np
from scipy.special import ndtri

from trl_trading.stats.metrics import EPSILON, MIN_RETURNS
from trl_trading.stats.significance import aggregate_rows, block_size

_PARTS = 12


def expected_max_sharpe(trials: int, variance: float) -> float:
    """Return the expected maximum of `trials` Sharpe ratios with this variance and mean zero."""
    if trials < 2:
        return 0.0
    first, second = -ndtri([1 / trials, 1 / (trials * math.e)])
    return float(math.sqrt(variance) * ((1 - np.euler_gamma) * first + np.euler_gamma * second))


def spa_test(gains: np.ndarray) -> float | None:
    """Return Hansen's SPA p-value for a positive mean in the best column of `[time, trial]`."""
    from arch.bootstrap import SPA  # slow to import

    if len(gains) < MIN_RETURNS or not (varies := gains.std(0) > EPSILON).any():
        return None
    losses = -aggregate_rows(gains[:, varies] / gains[:, varies].std(0))
    test = SPA(np.zeros(len(losses)), losses, block_size(len(losses)), reps=500, seed=0)
    test.compute()
    return float(test.pvalues["consistent"])


def pbo(excess: np.ndarray) -> float | None:
    """Estimate the probability of back-test overfitting of `[time, trial]` returns.

    This is how often the best trial by Sharpe ratio on half of the data is below the median on
    the other half.
    """
    if len(excess) < MIN_RETURNS or excess.shape[1] < 2:
        return None
    parts = np.array_split(excess, _PARTS)
    sums = np.array([[np.full(p.shape[1], len(p)), p.sum(0), (p**2).sum(0)] for p in parts])
    choices = combinations(range(_PARTS), _PARTS // 2)
    chosen = np.array([[p in c for p in range(_PARTS)] for c in choices])

    def sharpes(halves: np.ndarray) -> np.ndarray:
        count, total, squares = np.einsum("hp,pmt->mht", halves, sums)
        variance = squares / count - (total / count) ** 2
        return total / count / np.sqrt(np.where(variance > EPSILON**2, variance, np.inf))

    inside, outside = sharpes(chosen), sharpes(~chosen)
    best = np.take_along_axis(outside, inside.argmax(1)[:, None], 1)
    standing = np.sign(best - outside).sum(1)
    return float(((standing < 0) + (standing == 0) / 2).mean())
