"""Plain strategies to measure an agent against, run in the same env at the same costs."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trl_trading.data import Bars
from trl_trading.envs import Orders, Pieces, State, TradingEnv, Weights
from trl_trading.envs.journal import Journal
from trl_trading.ledger import Reason


class Baseline(ABC):
    """Trades to its weights on its first bar, and again on the bars of `schedule`."""

    def schedule(self, bars: Bars) -> np.ndarray:
        """`[time]` bool, each known at that bar's close."""
        return np.zeros(len(bars), dtype=bool)

    @abstractmethod
    def weights(self, state: State) -> Tensor:
        """`[B, A]` fractions of equity."""


class BuyAndHold(Baseline):
    """Equal parts of what is listed on the first bar."""

    def weights(self, state: State) -> Tensor:
        return state.tradable.double() / state.tradable.sum(-1, keepdim=True).clamp_min(1)


class EqualWeight(BuyAndHold):
    """Equal parts of what is listed, decided anew on each month's first bar."""

    def schedule(self, bars: Bars) -> np.ndarray:
        months = bars.times.year * 12 + bars.times.month
        return np.diff(months, prepend=months[0]) != 0


BASELINES: dict[str, Baseline] = {"buy_and_hold": BuyAndHold(), "equal_weight": EqualWeight()}


def run_baselines(agent_env: TradingEnv) -> Journal:
    """One account per baseline, over the bars of `agent_env`'s episode.

    The agent's risk rules and no-trade band are part of its strategy, so they are left out. A
    rebalance that the volume cap cuts goes on over the next bars, until it is done.
    """
    broker, first = agent_env.broker, int(agent_env.plan.starts[0])
    lot = broker.lot_size or (1.0 if agent_env.scheme.whole_shares else None)
    env = agent_env.replace(
        period=replace(agent_env.period, start=first, stop=first + agent_env.plan.length + 1),
        scheme=Weights(),
        broker=replace(broker, lot_size=lot, no_trade_band=0.0),
        rules=(),
        episodes=Pieces(),
        num_envs=len(BASELINES),
        decide_every=1,
        record=True,
    )
    env.reset()
    journal = env.journal
    assert journal is not None
    due = np.stack([each.schedule(env.bars) for each in BASELINES.values()], 1)
    due[first] = True
    unfinished = np.zeros(len(BASELINES), dtype=bool)
    for bar in range(first, env.period.stop - 1):
        if not (acts := due[bar] | unfinished).any():
            env.trade(None)
            continue
        state = env.state
        weights = torch.stack([each.weights(state)[i] for i, each in enumerate(BASELINES.values())])
        quantity = state.orders_for(weights * min(broker.leverage, 1.0))
        env.trade(Orders(quantity * env.market.tensor(acts[:, None])))
        assert journal.last_reasons is not None
        unfinished = (journal.last_reasons == Reason.VOLUME).any(-1).numpy(force=True)
    return journal
