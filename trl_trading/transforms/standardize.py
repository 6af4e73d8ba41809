"""Standardising the observation of a gymnasium env."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec, Unbounded
from torchrl.envs import EnvBase, Transform

from trl_trading.envs import TradingEnv
from trl_trading.envs.wrapping import unwrap
from trl_trading.errors import UserError
from trl_trading.options import Count, Positive, checked

_KEY = "observation"


@checked
class Standardize(Transform):
    """Gives a gymnasium env's observation mean 0 and deviation 1 under random actions.

    The statistics come from `fit` and then stay, so that workers all use the same.

    Args:
        steps: of each copy of the env, to fit on.
        clip: the most deviations that a value may lie from the mean.
    """

    def __init__(self, steps: Count = 200, clip: Positive = 10.0) -> None:
        super().__init__(in_keys=[_KEY], out_keys=[_KEY])
        self.steps, self.clip = steps, clip
        self.statistics: dict[str, Tensor] = {}  # as `Normalize` keeps them

    def fit(self, env: EnvBase) -> None:
        seen = env.rollout(self.steps, break_when_any_done=False).get(_KEY).flatten(0, 1)
        deviation = seen.std(0, correction=0)
        deviation = torch.where(deviation > 1e-6, deviation, 1.0)
        self.statistics = {_KEY: torch.stack([seen.mean(0), deviation]).cpu()}

    def get_extra_state(self) -> dict[str, Tensor]:
        return dict(self.statistics)

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.statistics = dict(state)

    def _apply_transform(self, observation: Tensor) -> Tensor:
        if not self.statistics:
            raise UserError("Standardize has no statistics yet. Call its fit(env) first.")
        mean, deviation = self.statistics[_KEY].to(observation.device)
        return ((observation - mean) / deviation).clamp(-self.clip, self.clip)

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        return self._call(fresh)

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        if isinstance(unwrap(self.container), TradingEnv):
            raise UserError("Standardize is for env=gym. On a market, use Normalize.")
        old = observation_spec[_KEY]
        observation_spec[_KEY] = Unbounded(old.shape, dtype=old.dtype, device=old.device)
        return observation_spec
