"""What an account's capital can hold: a book in whole lots, beside the same book in fractions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torchrl.envs import Compose, EnvBase

from trl_trading import stats
from trl_trading.envs import TradingEnv, Weights
from trl_trading.envs.transformed import TransformedTradingEnv, frozen_clone, pipeline, trading_env
from trl_trading.evaluation.result import AGENT, Result
from trl_trading.evaluation.runner import trade_episode
from trl_trading.policies.agent import Agent
from trl_trading.stats.metrics import MIN_RETURNS
from trl_trading.transforms import TrackingLots

_NAMED = 12


def traded_in_fractions(env: EnvBase, agent: Agent) -> TradingEnv:
    """Trade the episode of an env that records again, with no lots."""
    base = trading_env(env)
    base = base.replace(account=replace(base.stated_account, lot_size=0)).eval()
    kept = (frozen_clone(each) for each in pipeline(env) if not isinstance(each, TrackingLots))
    trade_episode(TransformedTradingEnv(base, Compose(*kept)), agent)
    return base


def beside_fractions(result: Result, env: TradingEnv, trade: Callable[[], TradingEnv]) -> Result:
    """Add to a result in whole lots how closely it follows the account that `trade` gives."""
    has_lots = env.account.lot_size and isinstance(env.scheme, Weights)
    if not (has_lots and result.with_verdict and len(result.equity) > MIN_RETURNS):
        return result
    blotter = trade().blotter
    assert blotter is not None
    track, own = blotter.track(), result.equity[AGENT].to_numpy()
    returns = stats.simple_returns(np.stack([own, track.equity]))
    if not returns[1].std():
        return result
    correlation = float(np.corrcoef(returns)[0, 1]) if returns[0].std() else 0.0
    # The lots that the account with its own equity would need for the other's weights.
    scale = own / np.where(track.equity > 0, track.equity, np.inf)
    lots = abs(blotter.positions() * env.market.adjustment[track.rows] * scale[:, None])
    is_small = lots < 0.5 * np.asarray(env.ledger.asset_settings["lot"])
    is_held = (result.weights != 0).to_numpy()
    is_missed = 2 * (is_small & (lots > 0) & ~is_held).sum(0) > (lots > 0).sum(0)
    missed = list(np.array(env.bars.assets)[is_missed])
    named = ", ".join(missed[:_NAMED]) + f" and {len(missed) - _NAMED} more" * (
        len(missed) > _NAMED
    )
    cash = env.market.interest("cash_rate", track.rows)
    sharpe = stats.sharpe(returns[1] - cash, result.bars_per_year)
    said = (
        f"In whole lots, its returns have a correlation of {correlation:.2f} with those of the "
        f"same book in fractions, whose Sharpe ratio is {sharpe or 0:.2f}. "
    )
    said += (
        f"Too large to hold on most bars: {named}." if missed else "No asset was too large to hold."
    )
    metrics = result.metrics.copy()
    metrics.loc[AGENT, ["fractional_correlation", "assets_too_large"]] = correlation, len(missed)
    return replace(result, metrics=metrics, cost_summary=f"{result.cost_summary} {said}")
