"""Any gymnasium env, batched."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium
import torch
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from trl_trading.errors import OptionError
from trl_trading.options import Count, checked


@checked
@dataclass(frozen=True)
class Gym:
    """`num_envs` copies of the env `id`, stepped in turn, with flat float observations.

    Attributes:
        options: passed to `gymnasium.make`.
    """

    id: str
    num_envs: Count = 8
    options: dict[str, Any] = field(default_factory=dict)

    def make(self, seed: int, device: torch.device | str = "cpu") -> EnvBase:
        env = SerialEnv(self.num_envs, self._one, device=device)
        env.set_seed(seed)
        return env

    def _one(self) -> EnvBase:
        try:
            env = gymnasium.make(self.id, **self.options)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            reason = str(error).splitlines()[0]
            raise OptionError("id", f"={self.id} cannot be made: {reason}") from error
        flat = gymnasium.wrappers.FlattenObservation(env)
        floats = gymnasium.wrappers.DtypeObservation(flat, "float32")
        return GymWrapper(floats, categorical_action_encoding=True)
