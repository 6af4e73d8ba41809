"""Any gymnasium env, batched."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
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
        video: whether a run films an episode of its test.
    """

    id: str
    num_envs: Count = 8
    options: dict[str, Any] = field(default_factory=dict)
    video: bool = False

    def make(self, seed: int, device: torch.device | str = "cpu") -> EnvBase:
        env = SerialEnv(self.num_envs, self._one, device=device)
        env.settings = self
        env.set_seed(seed)
        return env

    def _one(self) -> EnvBase:
        try:
            env = gymnasium.make(self.id, **self.options)
        except (gymnasium.error.Error, ImportError, TypeError) as error:
            reason = str(error).splitlines()[0]
            if "mujoco" in reason.lower():
                reason = "MuJoCo is missing. Install trl-trading with its extra [mujoco]."
            raise OptionError("id", f"={self.id} cannot be made: {reason}") from error
        flat = gymnasium.wrappers.FlattenObservation(env)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered by casting")  # as it is meant to
            floats = gymnasium.wrappers.DtypeObservation(flat, np.float32)
        return GymWrapper(Replayable(floats), categorical_action_encoding=True)


class Replayable(gymnasium.Wrapper):
    """An env's state as plain data: its generator at the last reset, and the actions since."""

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._start = (seed, json.dumps(self.unwrapped.np_random.bit_generator.state))
        self._actions: list[Any] = []
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple:
        self._actions.append(np.asarray(action).tolist())
        return super().step(action)

    def snapshot(self) -> tuple:
        return (*self._start, list(self._actions))

    def restore(self, saved: tuple) -> None:
        seed, generator, actions = saved
        self.unwrapped.np_random.bit_generator.state = json.loads(generator)
        self.reset(seed=seed)
        for action in actions:
            self.step(np.asarray(action, self.action_space.dtype)[()])


def replayable(env: EnvBase) -> list[Replayable]:
    """The copies inside an env from `Gym.make`; none for any other env."""
    inner = [getattr(each, "_env", None) for each in getattr(env, "_envs", ())]
    return [each for each in inner if isinstance(each, Replayable)]
