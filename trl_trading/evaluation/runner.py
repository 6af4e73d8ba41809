"""The deterministic rollout behind validation, back-tests and walk-forwards."""

import math
from contextlib import nullcontext

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys, progress
from trl_trading.envs import TradingEnv
from trl_trading.envs.checks import check_finite
from trl_trading.envs.schedule import CalendarSchedule
from trl_trading.envs.schemes import TargetScheme
from trl_trading.envs.transformed import trading_env
from trl_trading.ledger import Targets
from trl_trading.policies.open_loop import OpenLoop, can_run_ahead
from trl_trading.policies.policy import Agent, DeterministicAgent
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.strategies.agents import StrategyAgent

_LONG = 10_000  # decisions, from which a back-test shows a progress bar


def trade_episode(env: EnvBase, agent: Agent, bars: int | None = None) -> None:
    """Trade an episode, or its first `bars`, for what the env's blotter records of it.

    Decisions that do not depend on the account go through the ledger in one call.
    """
    base, acting = trading_env(env), DeterministicAgent.of(agent)
    step = _reset(env, acting)
    decisions = _decisions(base, bars)
    rows = [int(base.state.bar[0])]
    for _ in range(decisions):
        rows.append(base.schedule.next_after(rows[-1]))
    bars = min(rows[-1] - rows[0], base.bars_left)
    with acting.evaluating():
        if (targets := _planned(env, acting.agent, bars)) is not None:
            base.run(targets, bars, base.schedule.multiple)
            return
        is_long = decisions >= _LONG
        with progress.bar("Back-test", bars, "bars") if is_long else nullcontext() as advance:
            for done in range(decisions):
                step = env.step_mdp(_step(env, acting.act, step))
                if advance and not done % 256:
                    advance(done * base.decide_every, "")
            if advance:
                advance(bars, "")


def run_episode(env: EnvBase, agent: Agent, bars: int | None = None) -> list[TensorDictBase]:
    """Return each step of an episode, or of its first `bars`. An ended account stays, in cash."""
    acting = DeterministicAgent.of(agent)
    step, steps = _reset(env, acting), []
    with acting.evaluating():
        for _ in range(_decisions(trading_env(env), bars)):
            steps.append(_step(env, acting.act, step))
            step = env.step_mdp(steps[-1])
    return steps


def _reset(env: EnvBase, acting: DeterministicAgent) -> TensorDictBase:
    if isinstance(acting.agent, StrategyAgent):
        acting.agent.on(trading_env(env))
    return env.eval().reset()


def _decisions(env: TradingEnv, bars: int | None) -> int:
    rows = env.state.bar.numpy(force=True)
    return env.schedule.steps(rows, env.plan.length if bars is None else bars)


def _step(env: EnvBase, agent: Agent, step: TensorDictBase) -> TensorDictBase:
    step = env.step(agent(step))
    # A discrete action hides a NaN that it was chosen from, but its log-probability does not.
    probes = (step.get(key, None) for key in (keys.LOG_PROB, keys.ACTION_VALUE))
    for probe in step.get("next").get(keys.CASH), *probes:
        if probe is not None and not math.isfinite(probe if probe.numel() == 1 else probe.sum()):
            check_finite(step.unsqueeze(1), env)
    return step


def _planned(env: EnvBase, agent: Agent, bars: int) -> Targets | None:
    """Return the targets for the next `bars`, if they can all be known now."""
    base = trading_env(env)
    offsets = torch.arange(0, bars, base.schedule.multiple, device=base.device)
    bar = base.state.bar + offsets[:, None]
    if isinstance(agent, ActionsFile | StrategyAgent) and can_run_ahead(env):
        if (targets := agent.targets(bar)) is None:
            return None
    elif _rounds_orders(base) or (open_loop := OpenLoop.of(agent, env)) is None:
        return None
    elif (actions := open_loop.actions(bar)).isfinite().all():
        assert isinstance(base.scheme, TargetScheme)
        targets = base.scheme.targets(actions, base.market.tradable[bar], bar)
    else:  # the steps find and name the cause of the NaN
        return None
    if isinstance(base.schedule, CalendarSchedule):
        return targets.where(base.places_orders(bar))
    return targets


def _rounds_orders(env: TradingEnv) -> bool:
    """Whether the last digit of a network's output can change a trade.

    That digit differs between a batch and one bar, and `paper` must agree with a back-test.
    """
    account = env.account
    has_steps = account.lot_size or account.min_trade or account.no_trade_band or account.min_fee
    return bool(has_steps) or not env.scheme.differentiable
