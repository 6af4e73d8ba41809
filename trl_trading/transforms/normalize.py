"""Scaling observations to mean 0 and standard deviation 1."""

import math

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import TensorSpec, Unbounded
from torchrl.envs import EnvBase, Transform

from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import pipeline, unwrap
from trl_trading.errors import UserError
from trl_trading.transforms.base import TradingTransform
from trl_trading.utils.options import Count, Positive, checked
from trl_trading.utils.parts import pure

_KEY = "observation"


class Scaler(nn.Module):
    """Computes `(x - mean) / deviation`, clipped. NaN stays NaN.

    Args:
        statistics: `[2, features]`, the mean and the standard deviation.
    """

    statistics: Tensor

    def __init__(self, statistics: Tensor, clip: float = math.inf) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("statistics", statistics)

    @staticmethod
    def fit(sample: np.ndarray, noise: float = 0.0) -> Tensor:
        """Return the statistics of a `[rows, features]` sample, ignoring NaN.

        A feature that is constant, or varies by at most `noise`, gets a deviation of 1.
        """
        mean, deviation = np.nanmean(sample, 0), np.nanstd(sample, 0)
        constant = deviation <= np.maximum(1e-12 * np.maximum(np.abs(mean), 1e-2), noise)
        return torch.from_numpy(np.stack([mean, np.where(constant, 1.0, deviation)]))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.statistics[0]) / self.statistics[1]).clamp(-self.clip, self.clip)


@pure
@checked
class Normalize(TradingTransform):
    """Gives each market feature mean 0 and deviation 1 over the training period.

    Assets are pooled, so one that lists later has statistics too. It applies to every
    `MarketFeature` of its pipeline, before it or after, when that feature's table is built, and so
    costs nothing in a step. The statistics are in the state dict.

    Args:
        clip: the most deviations that a value may lie from the mean.
    """

    reads_only_bars = True

    def __init__(self, clip: Positive = 5.0) -> None:
        super().__init__()
        self.clip = clip
        self.statistics: dict[str, Tensor] = {}  # by feature, as a `Scaler` takes them

    def standardize(
        self, name: str, values: np.ndarray, fit: range, pooled: bool, members: np.ndarray
    ) -> np.ndarray:
        """Rescale `values`, fitting on the `members` in the rows `fit` if `name` is new."""
        if name not in self.statistics:
            sample = values[fit.start : fit.stop]
            if values.ndim == 3 and not members.all():
                sample = sample[members[fit.start : fit.stop]]
            sample = sample.reshape(-1, 1 if pooled else values.shape[-1])
            if np.isnan(sample).all(0).any():
                raise UserError(
                    f"The feature {name!r} has no values in the training period, so it cannot be "
                    "scaled. Use more data, shorten what it looks back on, or drop it."
                )
            self.statistics[name] = Scaler.fit(sample)
        return Scaler(self.statistics[name].cpu(), self.clip)(torch.from_numpy(values)).numpy()

    def get_extra_state(self) -> dict[str, Tensor]:
        return dict(self.statistics)

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        known = self.statistics
        if state.keys() == known.keys() and all(state[k].cpu().equal(known[k]) for k in state):
            return
        self.statistics = {name: values.cpu() for name, values in state.items()}
        for transform in pipeline(self.container):  # tables that were built with the old ones
            if isinstance(transform, TradingTransform) and "env" in vars(transform):
                transform.prepare()


@pure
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
        self.statistics = {_KEY: Scaler.fit(seen.double().numpy(force=True), noise=1e-6).float()}

    def get_extra_state(self) -> dict[str, Tensor]:
        return dict(self.statistics)

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.statistics = dict(state)

    def _apply_transform(self, observation: Tensor) -> Tensor:
        if not self.statistics:
            raise UserError("Standardize has no statistics yet. Call its fit(env) first.")
        return Scaler(self.statistics[_KEY].to(observation.device), self.clip)(observation)

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        return self._call(fresh)

    def transform_observation_spec(self, observation_spec: TensorSpec) -> TensorSpec:
        if isinstance(unwrap(self.container), TradingEnv):
            raise UserError("Standardize is for env=gym. On a market, use Normalize.")
        old = observation_spec[_KEY]
        observation_spec[_KEY] = Unbounded(old.shape, dtype=old.dtype, device=old.device)
        return observation_spec
