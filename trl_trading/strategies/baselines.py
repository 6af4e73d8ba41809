"""The baselines: plain rules that an agent is measured against."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls
from tensordict import TensorDictBase

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.envs import TradingEnv
from trl_trading.policies.policy import Agent

_MIN_RETURNS = 20
_SHRINKAGE = 0.1


@dataclass(frozen=True)
class Baseline:
    """Trades to its weights on its first bar and, if `monthly`, on each month's first.

    Attributes:
        sizes: from the `[time, asset]` log returns of the last year to relative sizes.
        looks_back: whether it reads them. If so, an asset counts once it has enough.
    """

    sizes: Callable[[np.ndarray], np.ndarray]
    monthly: bool = True
    looks_back: bool = True

    def schedule(self, bars: Bars) -> np.ndarray:
        """`[time]` bool, each known at that bar's close."""
        months = bars.times.year * 12 + bars.times.month
        return (np.diff(months, prepend=months[0]) != 0) & self.monthly

    def weights(self, env: TradingEnv, row: int) -> np.ndarray:
        """`[asset]` fractions of equity, from what is known at `row`'s close."""
        market, bars = env.market, env.bars
        counts = market.investable[row].copy()
        year = slice(max(row - int(bars.bars_per_year * self.looks_back), 0), row + 1)
        returns = np.diff(np.log(market.tables.close[year]), axis=0)
        returns[~market.listed[year][:-1]] = np.nan
        if self.looks_back:
            counts &= (np.abs(returns) > 0).sum(0) >= min(_MIN_RETURNS, bars.bars_per_year / 2)
        weights = np.zeros(len(counts))
        if counts.any():
            weights[counts] = self.sizes(returns[:, counts])
        return weights / (weights.sum() or 1) * min(env.account.leverage, 1.0)


def _equal(returns: np.ndarray) -> np.ndarray:
    return np.ones(returns.shape[1])


def _least_variance(returns: np.ndarray) -> np.ndarray:
    """Long-only, with correlations shrunk a little towards zero."""
    centred = np.nan_to_num(returns - np.nanmean(returns, 0)) / np.sqrt(np.isfinite(returns).sum(0))
    covariance = (1 - _SHRINKAGE) * centred.T @ centred
    np.fill_diagonal(covariance, _deviation(returns) ** 2)
    root = cholesky(covariance / covariance.diagonal().mean())
    return nnls(root, solve_triangular(root, _equal(returns), trans="T"))[0]


def _winners(returns: np.ndarray) -> np.ndarray:
    """The third that rose most, as far as they rose at all."""
    gains = np.nansum(returns, 0)
    return (gains >= np.sort(gains)[-max(len(gains) // 3, 1)]) & (gains > 0)


def _deviation(returns: np.ndarray) -> np.ndarray:
    deviation = returns.std(0)
    if (has_gaps := np.isnan(deviation)).any():  # `nanstd` takes four times as long
        deviation[has_gaps] = np.nanstd(returns[:, has_gaps], 0)
    return deviation.clip(min=1e-9)


BASELINES = {
    "buy_and_hold": Baseline(_equal, monthly=False, looks_back=False),
    "equal_weight": Baseline(_equal, looks_back=False),
    "cash": Baseline(lambda returns: 0 * _equal(returns), monthly=False, looks_back=False),
    "min_variance": Baseline(_least_variance),
    "inverse_volatility": Baseline(lambda returns: 1 / _deviation(returns)),
    "momentum": Baseline(_winners),
}


def as_agent(baseline: Baseline, env: TradingEnv) -> Agent:
    """The baseline as a teacher, in `env`'s own actions. It also trades when under-invested."""
    schedule, listed = baseline.schedule(env.bars), env.market.listed
    anew = schedule | np.append(True, (listed[1:] != listed[:-1]).any(1))
    table = env.market.tensor([baseline.weights(env, row) for row in np.flatnonzero(anew).tolist()])
    latest, due = env.market.tensor(np.cumsum(anew) - 1), env.market.tensor(schedule[:, None])
    spec = env.action_spec

    def act(step: TensorDictBase) -> TensorDictBase:
        state = env.state_in(step)
        weights = table[latest[state.bar]] * state.tradable
        # Told from the account alone, so that a student who sees the account can tell it too.
        astray = (weights - state.weights).sum(-1, keepdim=True).abs() > 0.1
        quantity = state.orders_for(weights) * (due[state.bar] | astray)
        return step.set(keys.ACTION, env.scheme.imitate(quantity, state, spec))

    return act
