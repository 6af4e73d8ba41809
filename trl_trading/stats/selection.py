"""How much of a winner's lead the search alone explains. Sharpe ratios here are per bar."""

import math
from itertools import combinations

import numpy as np
from arch.bootstrap import SPA
from scipy.stats import kurtosis, norm, skew

from trl_trading.stats.bootstrap import block_size, pooled
from trl_trading.stats.metrics import FEWEST_RETURNS, FLAT

_PARTS = 12


def best_by_luck(trials: int, variance: float) -> float:
    """The expected best of `trials` Sharpe ratios with this variance and a true value of zero."""
    if trials < 2:
        return 0.0
    first, second = norm.isf([1 / trials, 1 / (trials * math.e)])
    return float(math.sqrt(variance) * ((1 - np.euler_gamma) * first + np.euler_gamma * second))


def chance_above(bar: float, sharpe: float, count: int, skewness: float, tails: float) -> float:
    """Bailey and López de Prado's probability that the true Sharpe ratio is above `bar`.

    Args:
        tails: the kurtosis, which is 3 for normal returns.
    """
    variance = (1 - skewness * sharpe + (tails - 1) / 4 * sharpe**2) / (count - 1)
    return float(norm.cdf((sharpe - bar) / math.sqrt(max(variance, FLAT))))


def probabilistic_sharpe(excess: np.ndarray, bar: float = 0.0) -> float | None:
    """With `bar` from `best_by_luck`, this is the deflated Sharpe ratio."""
    if len(excess) < FEWEST_RETURNS or excess.std() < FLAT:
        return None
    scaled = (excess - excess.mean()) / excess.std()
    sharpe = float(excess.mean() / excess.std(ddof=1))
    return chance_above(bar, sharpe, len(excess), skew(scaled), kurtosis(scaled, fisher=False))


def superior_ability(gains: np.ndarray) -> float | None:
    """Hansen's p-value for the best column of `[time, trial]` having a mean above zero."""
    if len(gains) < FEWEST_RETURNS or not (varies := gains.std(0) > FLAT).any():
        return None
    losses = -pooled(gains[:, varies] / gains[:, varies].std(0))
    test = SPA(np.zeros(len(losses)), losses, block_size(len(losses)), reps=500, seed=0)
    test.compute()
    return float(test.pvalues["consistent"])


def overfitting(excess: np.ndarray) -> float | None:
    """The probability of back-test overfitting of `[time, trial]` returns.

    It is how often the best Sharpe ratio on half of the time is below the median on the rest.
    """
    if len(excess) < FEWEST_RETURNS or excess.shape[1] < 2:
        return None
    parts = np.array_split(excess, _PARTS)
    sums = np.array([[np.full(p.shape[1], len(p)), p.sum(0), (p**2).sum(0)] for p in parts])
    choices = combinations(range(_PARTS), _PARTS // 2)
    chosen = np.array([[p in c for p in range(_PARTS)] for c in choices])

    def sharpes(halves: np.ndarray) -> np.ndarray:
        count, total, squares = np.einsum("hp,pmt->mht", halves, sums)
        variance = squares / count - (total / count) ** 2
        return total / count / np.sqrt(np.where(variance > FLAT**2, variance, np.inf))

    inside, outside = sharpes(chosen), sharpes(~chosen)
    best = np.take_along_axis(outside, inside.argmax(1)[:, None], 1)
    standing = np.sign(best - outside).sum(1)
    return float(((standing < 0) + (standing == 0) / 2).mean())
