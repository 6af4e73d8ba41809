"""Scoring a policy on an env that is not a market."""

from collections.abc import Callable
from functools import cached_property

import torch
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading import keys
from trl_trading.envs.wrapping import rewrap
from trl_trading.policies.inference import Agent, Deterministic

_MOST_STEPS = 10_000  # for envs with no time limit of their own


class EpisodeReturn:
    """The mean return of one deterministic episode in each copy of an env, from the same seeds.

    Args:
        env: the training env, whose transforms are used.
        make: gives an env like the one under them.
    """

    def __init__(self, env: EnvBase, make: Callable[[], EnvBase], seed: int) -> None:
        self._training, self._make, self._seed = env, make, seed

    @cached_property
    def _base(self) -> EnvBase:
        return self._make()

    @torch.no_grad()
    def __call__(self, policy: Agent) -> dict[str, float]:
        env, policy = rewrap(self._training, self._base).eval(), Deterministic(policy)
        with torch.random.fork_rng([]), set_exploration_type(ExplorationType.DETERMINISTIC):
            env.set_seed(self._seed)
            step = env.reset()
            running = torch.ones_like(step.get(keys.DONE))
            total, steps = 0.0, 0
            for _ in range(_MOST_STEPS):
                taken, step = env.step_and_maybe_reset(policy(step))
                total += float((taken.get(("next", keys.REWARD)) * running).sum())
                steps += int(running.sum())
                if not (running := running & ~taken.get(("next", keys.DONE))).any():
                    break
        return {"score": total / running.numel(), "reward": total / steps}
