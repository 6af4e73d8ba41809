"""Any gymnasium env as a batched TorchRL env."""

import copy
import json
import sys
import warnings
from contextlib import closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from trl_trading.errors import OptionError
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, checked

_BYTES_PER_COPY = 25_000  # of an env as small as CartPole, with its wrappers


@checked
@dataclass(frozen=True)
class Gym:
    """`num_envs` copies of the env `id`, stepped in turn, with flat float observations.

    Attributes:
        options: passed to `gymnasium.make`.
        video: whether a run records a video of one test episode.
    """

    id: str
    num_envs: Count = 8
    options: dict[str, Any] = field(default_factory=dict)
    video: bool = False

    def make(self, seed: int, device: torch.device | str = "cpu") -> EnvBase:
        _rule_out_gym_folder()
        with closing(self._one()) as one:
            observation = one.observation_spec["observation"].shape.numel()
        size = self.num_envs * (_BYTES_PER_COPY + 16 * observation)  # observation and bounds, twice
        require_memory(size, f"env.num_envs={self.num_envs} copies of {self.id}", "Lower it.")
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
            warnings.filterwarnings("ignore", ".*precision lowered by casting")  # that is intended
            floats = gymnasium.wrappers.DtypeObservation(flat, np.float32)
        # With its own device set, each env gets its actions and reset mask moved there.
        return GymWrapper(
            ActionRecorder(_FromZero(floats)), categorical_action_encoding=True, device="cpu"
        )


def _rule_out_gym_folder() -> None:
    """Block `import gym` if only a folder such as `out=gym` matches, since TorchRL tries it."""
    if (spec := find_spec("gym")) is None or spec.origin is None:
        sys.modules["gym"] = None  # type: ignore[assignment]


class _FromZero(gymnasium.ActionWrapper):
    """Takes discrete actions that count from zero, as TorchRL's do whatever the space's `start`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.action_space = _from_zero(env.action_space)

    def action(self, action: Any) -> Any:
        return _from_start(self.env.action_space, action)


def _from_zero(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        space = copy.copy(space)
        space.start = space.start * 0
    elif isinstance(space, spaces.Tuple):
        space = spaces.Tuple(map(_from_zero, space))
    elif isinstance(space, spaces.Dict):
        space = spaces.Dict([(name, _from_zero(each)) for name, each in space.items()])
    return space


def _from_start(space: spaces.Space, action: Any) -> Any:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.any(space.start):
        return action + space.start
    if isinstance(space, spaces.Tuple):
        return tuple(map(_from_start, space, action))
    if isinstance(space, spaces.Dict):
        return {name: _from_start(each, action[name]) for name, each in space.items()}
    return action


class ActionRecorder(gymnasium.Wrapper):
    """Saves an env's state as plain data: its RNG state at the last reset, and later actions."""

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


def action_recorders(env: EnvBase) -> list[ActionRecorder]:
    """Return the recorder of each sub-env of an env from `Gym.make`; none for any other env."""
    inner = [getattr(each, "_env", None) for each in getattr(env, "_envs", ())]
    return [each for each in inner if isinstance(each, ActionRecorder)]
