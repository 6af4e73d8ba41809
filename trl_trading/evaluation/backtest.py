"""A back-test: one account's deterministic rollout, beside the baselines."""

import numpy as np
import pandas as pd
from torchrl.envs import EnvBase

from trl_trading import stats
from trl_trading.data import Period, clock
from trl_trading.envs import Pieces, TradingEnv, derive
from trl_trading.envs.wrapping import trading_env
from trl_trading.evaluation.baselines import BASELINES, run_baselines
from trl_trading.evaluation.result import AGENT, Result
from trl_trading.evaluation.rollout import Agent, play


def evaluate(agent: Agent, env: EnvBase, period: Period | None = None) -> Result:
    """Back-test `agent` on `period`, by default `env`'s own, with its account and transforms.

    `agent` is a policy, or any function that writes the action into a TensorDict and returns it.
    """
    period = period or trading_env(env).period
    single = derive(env, period=period, episodes=Pieces(), num_envs=1, record=True)
    for _ in play(single, agent):
        pass
    return result_of(trading_env(single))


def result_of(env: TradingEnv) -> Result:
    """The result of the episode that `env` has just recorded."""
    journal, others = env.journal, run_baselines(env)
    assert journal is not None
    accounts = {AGENT: (journal, 0)} | {name: (others, i) for i, name in enumerate(BASELINES)}
    times = env.bars.times[journal.rows]
    equity = pd.DataFrame({name: j.equity()[i] for name, (j, i) in accounts.items()}, times)
    orders = {name: j.orders(i) for name, (j, i) in accounts.items()}
    figures = {name: _figures(env, equity[name], orders[name]) for name in accounts}
    filled = orders[AGENT]["quantity"] != 0
    trades = orders[AGENT].loc[filled, ["time", "asset", "quantity", "price", "cost", "reason"]]
    unfilled = orders[AGENT].loc[~filled, ["time", "asset", "ordered", "reason"]]
    return Result(
        equity=equity,
        trades=trades.reset_index(drop=True),
        unfilled=unfilled.reset_index(drop=True),
        weights=pd.DataFrame(journal.weights(0), times, list(env.bars.assets)),
        metrics=pd.DataFrame.from_dict(figures, orient="index", dtype=float),
        bars_per_year=env.bars.bars_per_year,
    )


def _figures(env: TradingEnv, equity: pd.Series, orders: pd.DataFrame) -> dict[str, float | None]:
    years = clock.years_between(pd.DatetimeIndex(equity.index))
    return stats.summarize(
        equity.to_numpy(),
        env.bars.bars_per_year,
        cash_returns=(1 + env.broker.cash_rate) ** years - 1,
        traded=np.bincount(orders["step"], orders["value"], minlength=len(years)),
        costs=float(orders["cost"].sum()),
    )
