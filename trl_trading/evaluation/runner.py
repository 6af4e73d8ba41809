"""The deterministic rollout behind validation, back-tests and walk-forwards."""

import math
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading import keys
from trl_trading.envs.checks import check_finite
from trl_trading.envs.transformed import trading_env
from trl_trading.policies.policy import Agent, DeterministicAgent


def run_episode(env: EnvBase, agent: Agent, bars: int | None = None) -> Iterator[TensorDictBase]:
    """Each step of an episode, or of its first `bars`. An account that ends stays in, in cash."""
    base = trading_env(env)
    agent = agent if isinstance(agent, DeterministicAgent) else DeterministicAgent(agent)
    step = env.eval().reset()
    for _ in range(math.ceil((base.plan.length if bars is None else bars) / base.decide_every)):
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            step = env.step(agent(step))
        following = step.get("next")
        # A discrete action hides a NaN that it was chosen from, but its log-probability does not.
        probes = [step.get(key, None) for key in (keys.LOG_PROB, keys.ACTION_VALUE)]
        if not all(p is None or math.isfinite(p.sum()) for p in [following[keys.CASH], *probes]):
            check_finite(step.unsqueeze(1), env)
        yield step
        step = env.step_mdp(step)
