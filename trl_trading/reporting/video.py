"""A video of an episode of a gymnasium env."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs import Gym
from trl_trading.envs.gymnasium import action_recorders
from trl_trading.envs.transformed import with_base_env
from trl_trading.errors import UserError
from trl_trading.evaluation.runner import play, start_episode
from trl_trading.policies.agent import Agent

_MAX_FRAMES = 1000


class VideoRecorder:
    """Records a gymnasium env. The constructor renders a frame, to fail before training."""

    def __init__(self, gym: Gym, seed: int, device: torch.device | str) -> None:
        if find_spec("imageio_ffmpeg") is None:
            raise UserError("env.video needs imageio. Install trl-trading with its extra [mujoco].")
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")
        options = gym.options | {"render_mode": "rgb_array"}
        self._env = replace(gym, num_envs=1, options=options).make(seed, device)
        self._env.reset()
        (self._seen,) = action_recorders(self._env)
        try:
            self._seen.render()
        except Exception as error:
            raise UserError(
                f"{gym.id} cannot be drawn here ({error}). MuJoCo without a screen needs EGL: on "
                "Debian, libegl1 and libgl1-mesa-dri. Install those, or set env.video=false."
            ) from error

    def film(self, policy: Agent, training: EnvBase, path: Path) -> None:
        """Record one deterministic episode with `training`'s transforms, as MP4. Call only once."""
        from imageio.v2 import get_writer

        env = with_base_env(training, self._env)
        fps = self._seen.metadata.get("render_fps", 30)
        with get_writer(path, fps=fps, macro_block_size=2) as out:

            def add_frame(taken: TensorDictBase) -> bool:
                if not (is_over := bool(taken.get(("next", keys.DONE)).any())):
                    out.append_data(self._seen.render())
                return is_over

            first = start_episode(env, policy)
            out.append_data(self._seen.render())
            play(env, policy, first, _MAX_FRAMES, add_frame)
        self._seen.close()
