"""Rollouts that keep their gradients."""

from collections.abc import Iterator
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.finite import check_finite
from trl_trading.losses.pathwise import Differentiator
from trl_trading.training import sizes
from trl_trading.training.replay import by_bar
from trl_trading.training.sources import Source
from trl_trading.training.stepping import Stepper


class Differentiable(Source):
    """One batch a round: the next `horizon` steps of every account, cut off from those before."""

    def __init__(self, env: EnvBase, learner: Differentiator) -> None:
        self.env, self.learner = env, learner
        self.frames = learner.recipe.horizon * env.batch_size.numel()
        unread = [] if len(learner.terms) else [feature.name for feature in by_bar(env)]
        sizes.check_batch(env, self.frames, "Lower loss.horizon or env.num_envs.")
        sizes.check_update(learner, self.frames)
        self._stepper = Stepper(env, learner.policy, without=unread)

    def round(self) -> Iterator[TensorDictBase]:
        steps = self._stepper.take(self.learner.recipe.horizon)
        check_finite(steps.detach(), self.env)
        self.reward = steps.get(("next", keys.REWARD)).mean().item()
        yield steps

    def snapshot(self) -> dict[str, Any]:
        return self._stepper.snapshot()

    def restore(self, saved: dict[str, Any]) -> None:
        self._stepper.restore(saved)
