"""Telling an account that is buy-and-hold in disguise."""

import numpy as np

from trl_trading.stats.metrics import FLAT, regress


def tracks(excess: np.ndarray, market: np.ndarray) -> bool:
    return bool(min(excess.std(), market.std()) > FLAT and np.corrcoef(excess, market)[0, 1] > 0.99)


def only_holds(excess: np.ndarray, market: np.ndarray, bars_per_year: float) -> bool:
    """Whether the account is a fixed multiple or a fixed amount of buy-and-hold.

    Next to nothing is then left unexplained, so a test would find an edge in how the multiple is
    kept up, or in how a fixed amount's exposure drifts with the price.
    """
    alpha, beta = regress(excess, market)
    if tracks(excess, market) and abs(alpha) * bars_per_year**0.5 < 0.05 * excess.std():
        return True
    own, theirs = np.log1p(np.stack([excess, market]).clip(min=FLAT - 1)).cumsum(1)
    held = market * np.exp(np.append(0, theirs - own)[:-1].clip(-30, 30))
    left = (excess - regress(excess, held)[1] * held).std()
    return bool(left < 0.2 * (excess - beta * market).std() - FLAT)
