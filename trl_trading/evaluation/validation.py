"""Scoring a policy while it trains."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys, stats
from trl_trading.data import Period
from trl_trading.envs import SequentialEpisodes
from trl_trading.envs.transformed import trading_env, with_base_env
from trl_trading.evaluation.runner import play, run_episode, start_episode
from trl_trading.losses.pathwise import wants_excess_returns
from trl_trading.policies.agent import AgentLike, as_agent
from trl_trading.transforms.rewards import excess_return, growth

_DECISIONS_PER_PIECE = 126
_MAX_PIECES = 512
_MAX_STEPS = 10_000  # for envs with no time limit of their own


class Validation:
    """Scores a policy on `period`, cut into pieces that run as parallel accounts.

    Args:
        env: the training env, whose account and transforms are used.
        utility: from `[pieces, steps]` rewards and returns to a score; by default the mean reward.
    """

    def __init__(
        self,
        env: EnvBase,
        period: Period,
        utility: Callable[[Tensor, Tensor], Tensor] = lambda rewards, _: rewards.mean(),
    ) -> None:
        base = trading_env(env)
        decisions = (period.stop - period.start) // base.decide_every
        pieces = min(max(decisions // _DECISIONS_PER_PIECE, 1), _MAX_PIECES)
        self._training, self._utility = env, utility
        self._base = base.replace(
            period=period, episodes=SequentialEpisodes(pieces), num_envs=pieces
        )
        rows = slice(period.start, period.stop)
        self._steps_per_year = base.bars.bars_per_year_in(rows) / base.decide_every

    def __call__(self, policy: AgentLike) -> dict[str, float]:
        rewards, returns, excess = self._run(policy)
        gains = excess if wants_excess_returns(self._utility) else returns
        sharpe = stats.sharpe(excess.numpy(force=True), self._steps_per_year)
        return {
            "score": float(self._utility(rewards, gains)),
            "reward": float(rewards.mean()),
            "sharpe": math.nan if sharpe is None else sharpe,
        }

    def rewards(self, policy: AgentLike) -> Tensor:
        """Return the `[pieces, steps]` rewards."""
        return self._run(policy)[0]

    def _run(self, policy: AgentLike) -> tuple[Tensor, ...]:
        rewards, returns, excess = [], [], []
        base = self._base.replace()  # so that nothing is remembered from the last time
        for step in run_episode(with_base_env(self._training, base), policy):
            after = step.get("next")
            rewards.append(after.get(keys.REWARD).float() * ~step.get(keys.TERMINATED))
            returns.append(growth(step, after) - 1)
            excess.append(excess_return(base.market, step, after))
        return tuple(torch.cat(each, -1) for each in (rewards, returns, excess))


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

    def __call__(self, policy: AgentLike) -> dict[str, float]:
        env, agent = with_base_env(self._training, self._base), as_agent(policy)
        total, steps, running = 0.0, 0, torch.tensor(True)

        def add(taken: TensorDictBase) -> bool:
            nonlocal total, steps, running
            total += float((taken.get(("next", keys.REWARD)) * running).sum())
            steps += int(running.sum())
            running = running & ~taken.get(("next", keys.DONE))
            return not running.any()

        with torch.random.fork_rng([]), torch.no_grad():
            env.set_seed(self._seed)
            first = start_episode(env, agent)
            running = torch.ones_like(first.get(keys.DONE))
            play(env, agent, first, _MAX_STEPS, add, resets=True)
        return {"score": total / running.numel(), "reward": total / steps}
