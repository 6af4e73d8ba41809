"""What it would take to lose an edge, and where it came from."""

from typing import Any

import numpy as np
import pandas as pd

from trl_trading import stats
from trl_trading.envs import TradingEnv
from trl_trading.envs.blotter import TrackRecord
from trl_trading.evaluation.baselines import LATE, RANDOM
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.stats.metrics import EPSILON, finite_or_none
from trl_trading.stats.verdict import is_passive, tracks_market

_REGIME_BARS = 20
_REGIMES = ("calm", "normal", "turbulent")


def stress_of(
    env: TradingEnv, track: TrackRecord, result: Result, metrics: pd.DataFrame
) -> dict[str, Any]:
    """The content of `stress.json`. The agent's decisions are taken as they were.

    Args:
        metrics: a row for the agent, and for each placebo portfolio.
    """
    own, market = (result.excess[name].to_numpy() for name in (AGENT, MARKET))
    alpha, beta = stats.regress(own, market)
    holds = is_passive(own, market, result.bars_per_year)
    has_edge = alpha > EPSILON and not holds

    def drag(costs: np.ndarray) -> float:
        """By how much these costs, one for each order, would lower alpha."""
        paid = np.bincount(track.placed["step"], costs, minlength=len(own))
        equity = np.where(track.equity > 0, track.equity, np.inf)[:-1]
        return stats.regress(paid / equity, market)[0]

    per_fee = drag(track.placed["value"].to_numpy())
    fee = env.account.fee if isinstance(env.account.fee, int | float) else None
    extra_fee = alpha / per_fee if has_edge and per_fee > EPSILON else None
    capital = None
    impact = _impact(env, track)
    if has_edge and impact is not None and (now := drag(impact)) > EPSILON:
        # As a share of equity, impact grows with the square root of the capital.
        capital = track.equity[0] * (alpha / now + bool(env.account.impact)) ** 2
    random, sharpe = metrics.loc[RANDOM], metrics["sharpe"][AGENT]
    edges = pd.Series(own - beta * market, result.excess.index)
    return {
        "extra_fee": extra_fee,
        "break_even_fee": None if fee is None or extra_fee is None else fee + extra_fee,
        "edge_one_bar_later": finite_or_none(metrics["alpha"][LATE]),
        "break_even_capital": finite_or_none(capital),
        "tracks_buy_and_hold": tracks_market(own, market) or holds,
        "random": {
            "count": len(random),
            "beaten": int((random["sharpe"].fillna(0) < sharpe).sum()),
            "median": {name: finite_or_none(_median(random[name])) for name in random},
        },
        "by_year": _by(pd.DatetimeIndex(edges.index).year, result, edges),
        "by_volatility": _by(_regimes(result.excess[MARKET]), result, edges),
    }


def _median(values: pd.Series) -> float | None:
    return values.median() if values.count() else None


def _impact(env: TradingEnv, track: TrackRecord) -> np.ndarray | None:
    """Each order's cost at `env.impact` or, without one, at one bar's volatility."""
    bars, orders = env.bars, track.placed
    if "volume" not in bars:
        return None
    column = pd.Index(bars.assets).get_indexer(pd.Index(orders["asset"]))
    volume = bars.array("volume")[bars.times.get_indexer(pd.Index(orders["time"])), column]
    if not (known := volume > 0).any():
        return None
    volatility = bars["close"].iloc[track.rows].pct_change().std().fillna(0).to_numpy()
    share = (orders["value"] / orders["price"]).to_numpy() / np.where(known, volume, np.inf)
    return (env.account.impact or volatility[column]) * orders["value"].to_numpy() * np.sqrt(share)


def _regimes(market: pd.Series) -> pd.Categorical:
    """Thirds of the period, by the volatility of buy-and-hold over the bars before each."""
    ranks = market.rolling(_REGIME_BARS).std().shift().rank(method="first", pct=True)
    return pd.Categorical(pd.cut(ranks, [0, 1 / 3, 2 / 3, 1], labels=_REGIMES))


def _by(groups: Any, result: Result, edges: pd.Series) -> dict[str, dict[str, float | None]]:
    returns = stats.simple_returns(result.equity[[AGENT, MARKET]].to_numpy().T)
    table = pd.DataFrame({AGENT: returns[0], MARKET: returns[1], "edge": edges.to_numpy()})
    with np.errstate(over="ignore"):
        return {
            str(name): {
                "bars": len(rows),
                **{
                    who: finite_or_none(np.prod(1 + rows[who].to_numpy()) - 1)
                    for who in (AGENT, MARKET)
                },
                "edge": finite_or_none(rows["edge"].mean() * result.bars_per_year),
            }
            for name, rows in table.groupby(groups, observed=True)
        }
