"""Filming an episode of a gymnasium env."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading import keys
from trl_trading.envs import Gym
from trl_trading.envs.gym import replayable
from trl_trading.envs.wrapping import rewrap
from trl_trading.errors import UserError
from trl_trading.evaluation.rollout import Agent

_MOST_FRAMES = 1000


class Camera:
    """Making one draws a frame, so that a machine that cannot is found out before training."""

    def __init__(self, gym: Gym, seed: int, device: torch.device | str) -> None:
        if find_spec("imageio_ffmpeg") is None:
            raise UserError("env.video needs imageio. Install trl-trading with its extra [mujoco].")
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")
        options = gym.options | {"render_mode": "rgb_array"}
        self._env = replace(gym, num_envs=1, options=options).make(seed, device)
        self._env.reset()
        (self._seen,) = replayable(self._env)
        try:
            self._seen.render()
        except Exception as error:
            raise UserError(
                f"{gym.id} cannot be drawn here ({error}). MuJoCo without a screen needs EGL: on "
                "Debian, libegl1 and libgl1-mesa-dri. Install those, or set env.video=false."
            ) from error

    def film(self, policy: Agent, training: EnvBase, path: Path) -> None:
        """One deterministic episode under `training`'s transforms, as MP4. It works once."""
        from imageio.v2 import get_writer

        env = rewrap(training, self._env)
        with (
            get_writer(
                path, fps=self._seen.metadata.get("render_fps", 30), macro_block_size=2
            ) as out,
            torch.no_grad(),
            set_exploration_type(ExplorationType.DETERMINISTIC),
        ):
            step = env.reset()
            for _ in range(_MOST_FRAMES):
                out.append_data(self._seen.render())
                step = env.step_mdp(env.step(policy(step)))
                if step.get(keys.DONE).any():
                    break
        self._seen.close()
