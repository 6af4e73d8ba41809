"""Rendering an episode: a picture of a market's, or a video of a gymnasium env's."""

import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.envs import Gym
from trl_trading.envs.gymnasium import action_recorders
from trl_trading.envs.transformed import with_base_env
from trl_trading.errors import UserError
from trl_trading.evaluation.runner import play, start_episode
from trl_trading.policies.agent import Agent

_NAMED_ASSETS = 10
_MAX_FRAMES = 1000


class EpisodeRenderer:
    def __init__(self, bars: Bars) -> None:
        self.bars = bars
        self._closes: list[tuple[int, float, np.ndarray]] = []

    def add(self, row: int, equity: float, weights: np.ndarray, is_first: bool) -> None:
        if is_first:
            self._closes.clear()
        self._closes.append((row, equity, weights))

    def draw(self) -> np.ndarray:
        """Draw prices, weights and equity as a `[480, 640, 3]` uint8 image."""
        rows, equity, weights = map(np.array, zip(*self._closes, strict=True))
        close = self.bars["close"].iloc[rows]
        figure = Figure((6.4, 4.8), 100, layout="constrained")
        panels = {
            "Price, from 1": close / close.bfill().iloc[0],
            "Weight": weights,
            "Equity": equity,
        }
        axes = figure.subplots(len(panels), sharex=True)
        for panel, (name, values) in zip(axes, panels.items(), strict=True):
            panel.plot(close.index, values, linewidth=1, marker="." if len(rows) == 1 else "")
            panel.set_ylabel(name)
            panel.ticklabel_format(axis="y", useOffset=False)
        axes[-1].lines[0].set_color("black")
        axes[-1].xaxis.set_major_locator(ticks := AutoDateLocator(minticks=2, maxticks=9))
        axes[-1].xaxis.set_major_formatter(ConciseDateFormatter(ticks))
        names = list(self.bars.assets[:_NAMED_ASSETS])
        legend = figure.legend(axes[0].lines[: len(names)], names, loc="outside right upper")
        for text in legend.get_texts():
            text.set_parse_math(False)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3].copy()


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
