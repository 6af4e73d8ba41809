"""Showing a policy what it last did, on any env."""

import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Transform

from trl_trading import keys
from trl_trading.envs.wrapping import unwrap


class Feedback(Transform):
    """Adds the last action, one-hot if discrete, and the last reward. Both start at zero."""

    ACTION, REWARD = "last_action", "last_reward"
    lean, inverts = True, False  # see `LeanEnv`

    def __init__(self) -> None:
        super().__init__(in_keys=[], out_keys=[self.ACTION, self.REWARD])

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        action, shape = tensordict.get(keys.ACTION), self._action_shape()
        if not action.is_floating_point():
            action = torch.nn.functional.one_hot(action, shape[-1])
        next_tensordict.set(self.ACTION, action.float().reshape(shape))
        return next_tensordict.set(self.REWARD, next_tensordict.get(keys.REWARD).float().asinh())

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        for key, shape in (self.ACTION, self._action_shape()), (self.REWARD, (*fresh.shape, 1)):
            fresh.set(key, torch.zeros(shape, dtype=torch.float32, device=fresh.device))
        return fresh

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for key, shape in (self.ACTION, self._action_shape()), (self.REWARD, (*spec.shape, 1)):
            spec[key] = Unbounded(shape, dtype=torch.float32, device=spec.device)
        return spec

    def _action_shape(self) -> tuple[int, ...]:
        spec = unwrap(self.container).action_spec
        return (*spec.shape, int(spec.n) if isinstance(spec, Categorical) else 1)
