"""The one deterministic rollout, behind validation, back-tests, explanations and videos."""

import itertools
import math
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs import TradingEnv
from trl_trading.envs.checks import check_finite
from trl_trading.envs.schedule import CalendarSchedule
from trl_trading.envs.transformed import trading_env
from trl_trading.policies.agent import Agent, AgentLike, as_agent
from trl_trading.utils import progress

_LONG = 10_000  # decisions, from which a back-test shows a progress bar


def play(
    env: EnvBase,
    agent: Agent,
    step: TensorDictBase,
    count: int,
    watch: Callable[[TensorDictBase], object],
    resets: bool = False,
) -> None:
    """Take up to `count` steps from `step`. `watch` gets each, and returns true to stop.

    Args:
        resets: start a new episode where one ends. Otherwise an ended account stays, in cash.
    """
    with agent.evaluating():
        for _ in range(count):
            taken = env.step(agent(step))
            # A discrete action hides a NaN that it was chosen from. Its log-probability does not.
            probes = (taken.get(key, None) for key in (keys.LOG_PROB, keys.ACTION_VALUE))
            for probe in taken.get("next").get(keys.CASH, None), *probes:
                if not (
                    probe is None or math.isfinite(probe if probe.numel() == 1 else probe.sum())
                ):
                    check_finite(taken.unsqueeze(1), env)
            if watch(taken):
                return
            step = env.maybe_reset(env.step_mdp(taken)) if resets else env.step_mdp(taken)


def start_episode(env: EnvBase, agent: Agent) -> TensorDictBase:
    agent.attach(env)
    return env.eval().reset()


def run_episode(env: EnvBase, agent: AgentLike, bars: int | None = None) -> list[TensorDictBase]:
    """Return each step of a trading env's episode, or of its first `bars`."""
    agent, steps = as_agent(agent), list[TensorDictBase]()
    first = start_episode(env, agent)
    play(env, agent, first, _decisions(trading_env(env), bars), steps.append)
    return steps


def trade_episode(env: EnvBase, agent: AgentLike, bars: int | None = None) -> None:
    """Trade an episode, or its first `bars`, for what the env's blotter records of it.

    Decisions that do not depend on the account go through the ledger in one call.
    """
    base, agent = trading_env(env), as_agent(agent)
    step, decisions = start_episode(env, agent), _decisions(base, bars)
    first = last = int(base.state.bar[0])
    for _ in range(decisions):
        last = base.schedule.next_after(last)
    bars = min(last - first, base.bars_left)
    bar = (
        base.state.bar + torch.arange(0, bars, base.schedule.multiple, device=base.device)[:, None]
    )
    with agent.evaluating():
        if (targets := agent.plan(env, bar)) is not None:
            if isinstance(base.schedule, CalendarSchedule):
                targets = targets.where(base.places_orders(bar))
            base.run(targets, bars, base.schedule.multiple)
            return
    if decisions < _LONG:
        play(env, agent, step, decisions, lambda _: None)
        return
    with progress.bar("Back-test", bars, "bars") as advance:
        done = itertools.count()

        def show(_: TensorDictBase) -> None:
            if not (count := next(done)) % 256:
                advance(count * base.decide_every, "")

        play(env, agent, step, decisions, show)
        advance(bars, "")


def _decisions(env: TradingEnv, bars: int | None) -> int:
    rows = env.state.bar.numpy(force=True)
    return env.schedule.steps(rows, env.plan.length if bars is None else bars)
