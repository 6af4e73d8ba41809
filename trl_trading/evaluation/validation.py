"""Scoring a policy while it trains."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys, stats
from trl_trading.data import Period
from trl_trading.envs import Pieces
from trl_trading.envs.wrapping import rewrap, trading_env
from trl_trading.evaluation.rollout import Agent, play
from trl_trading.losses.pathwise import wants_excess_returns
from trl_trading.transforms.rewards import excess_return, growth

_DECISIONS_PER_PIECE = 126
_MOST_PIECES = 512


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
        pieces = min(max(decisions // _DECISIONS_PER_PIECE, 1), _MOST_PIECES)
        self._training, self._utility = env, utility
        self._base = base.replace(period=period, episodes=Pieces(pieces), num_envs=pieces)
        rows = slice(period.start, period.stop)
        self._steps_per_year = base.bars.bars_per_year_in(rows) / base.decide_every

    def __call__(self, policy: Agent) -> dict[str, float]:
        rewards, returns, excess = [], [], []
        base = self._base.replace()  # so that nothing is remembered from the last time
        for step in play(rewrap(self._training, base), policy):
            after = step.get("next")
            rewards.append(after.get(keys.REWARD) * ~step.get(keys.TERMINATED))
            returns.append(growth(step, after) - 1)
            excess.append(excess_return(base.market, step, after))
        gains = torch.cat(excess if wants_excess_returns(self._utility) else returns, -1)
        sharpe = stats.sharpe(torch.cat(excess, -1).numpy(force=True), self._steps_per_year)
        return {
            "score": float(self._utility(torch.cat(rewards, -1), gains)),
            "reward": float(torch.cat(rewards, -1).mean()),
            "sharpe": math.nan if sharpe is None else sharpe,
        }
