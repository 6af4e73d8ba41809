"""Plain strategies to measure an agent against, run in the same env at the same costs."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.envs import Orders, Pieces, State, TradingEnv, Weights
from trl_trading.envs.journal import Journal
from trl_trading.evaluation.rollout import Agent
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


def as_agent(baseline: Baseline, env: TradingEnv) -> Agent:
    """The baseline as a teacher, in `env`'s own actions. It also trades when under-invested."""
    due, spec = env.market.tensor(baseline.schedule(env.bars)[:, None]), env.action_spec

    def act(step: TensorDictBase) -> TensorDictBase:
        state = env.state_in(step)
        weights = baseline.weights(state) * min(env.broker.leverage, 1.0)
        # Told from the account alone, so that a student who sees the account can tell it too.
        astray = (weights - state.weights).sum(-1, keepdim=True).abs() > 0.1
        quantity = state.orders_for(weights) * (due[state.bar] | astray)
        return step.set(keys.ACTION, env.scheme.imitate(quantity, state, spec))

    return act


def run_baselines(agent_env: TradingEnv) -> Journal:
    """One account per baseline, over the bars of `agent_env`'s episode.

    The agent's risk rules and no-trade band are part of its strategy, so they are left out. An
    order that lapses in a gap, or that the volume cap cuts, is placed again until it is done.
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
    market, nothing = env.market, torch.zeros_like(env.state.position)
    wanted, pending = nothing, nothing.bool()  # values to hold, and which are still to be reached
    for bar in range(first, env.period.stop - 1):
        state = env.state
        if not (due[bar].any() or pending.any()):
            env.trade(None)
            continue
        listed = market.tensor(market.listed[bar]).expand_as(pending)
        listed = listed if market.delisted is None else listed & ~market.delisted[bar]
        seen, acts = state._replace(tradable=listed), market.tensor(due[bar, :, None])
        weights = torch.stack([each.weights(seen)[i] for i, each in enumerate(BASELINES.values())])
        wanted = torch.where(acts, weights * min(broker.leverage, 1.0) * state.equity, wanted)
        pending = (pending | acts) & listed
        env.trade(Orders((wanted / state.price - state.position) * pending))
        cut = (journal.last_reasons == Reason.VOLUME) | (journal.last_reasons == Reason.NO_PRICE)
        pending = pending & (cut | ~state.tradable)
    return journal
