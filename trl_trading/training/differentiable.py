"""Rollouts that keep their gradients."""

from collections.abc import Iterator
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.finite import check_finite
from trl_trading.envs.wrapping import trading_env
from trl_trading.losses.pathwise import Differentiator
from trl_trading.training.sources import Source


class Differentiable(Source):
    """One batch a round: the next `horizon` steps of every account, cut off from those before."""

    def __init__(self, env: EnvBase, learner: Differentiator) -> None:
        self.env, self.learner = env, learner
        self.frames = learner.recipe.horizon * env.batch_size.numel()
        self._step = env.reset()

    def round(self) -> Iterator[TensorDictBase]:
        step, taken, base = self._step, [], trading_env(self.env)
        for _ in range(self.learner.recipe.horizon):
            done, step = self.env.step_and_maybe_reset(self.learner.policy(step))
            taken.append(done)
        self._step = step.detach()
        base.set_state(base.get_state())
        steps = TensorDict.stack(taken, 1)
        check_finite(steps.detach(), self.env)
        self.reward = steps.get(("next", keys.REWARD)).mean().item()
        yield steps

    def snapshot(self) -> dict[str, Any]:
        return {"env": trading_env(self.env).get_state().to_dict(), "step": self._step.to_dict()}

    def restore(self, saved: dict[str, Any]) -> None:
        trading_env(self.env).set_state(TensorDict(saved["env"]))
        self._step = TensorDict(saved["step"], self.env.batch_size).to(self.env.device)
