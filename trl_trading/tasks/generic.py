"""The task of a gymnasium env, or of a user's own: its score is the mean return of an episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, InitTracker, Transform, TransformedEnv

from trl_trading import keys
from trl_trading.envs import Gym, TradingEnv
from trl_trading.envs.custom import Custom
from trl_trading.envs.transformed import independent_clone, set_training, unwrap, with_base_env
from trl_trading.errors import UserError
from trl_trading.evaluation.result import AGENT
from trl_trading.evaluation.runner import EpisodeReturn
from trl_trading.experiment.build import make_device
from trl_trading.experiment.compose import compose_node
from trl_trading.experiment.config import Config
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.instantiate import (
    built_options,
    config_prefix,
    find_class,
    find_target,
    instantiate,
)
from trl_trading.losses import Algorithm
from trl_trading.policies.agent import Agent, AgentLike
from trl_trading.reporting.blocks import Section, Text
from trl_trading.reporting.report import Report
from trl_trading.reporting.tables import plain_table
from trl_trading.reporting.video import VideoRecorder
from trl_trading.stats.metrics import finite_or_none
from trl_trading.tasks.base import SPLITS, Validate
from trl_trading.tasks.market import MarketTask
from trl_trading.transforms.normalize import Standardize
from trl_trading.utils import storage
from trl_trading.utils.options import Count, validated


@dataclass(frozen=True, repr=False)
class Scores:
    """The `metrics` of one split, with a row for the agent and for each baseline."""

    metrics: pd.DataFrame

    def __repr__(self) -> str:
        own = self.metrics.loc[AGENT]
        return f"A mean return of {own['mean_return']:,.4g} over {own['episodes']:,.0f} episodes."

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        rows = self.metrics.to_dict("index").items()
        figures = {str(name): {k: finite_or_none(v) for k, v in row.items()} for name, row in rows}
        storage.write_json(folder / "metrics.json", figures)


class GenericTask(MarketTask):
    """Validates and tests on one episode of each env in the batch, each from its own fixed seed.

    An env that takes `bars` and `period` gets those of each split. Subclass this for `baselines`
    and `metrics` of your own.
    """

    _settings: Gym | Custom

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        node, self._device = self.config.env, make_device(self.config.device)
        self._recorder: VideoRecorder | None = None
        if find_target(node, "env") is Gym:
            self._settings = instantiate(node, "env", Gym)
        elif issubclass(kind := find_class(node, "env", EnvBase), TradingEnv):
            raise UserError(
                f"{kind.__name__} is a TradingEnv, which has its own task. Drop env=custom."
            )
        else:
            options = built_options(node, "env", kind)
            count = validated("env.num_envs", Count | None, options.pop("num_envs", None))
            self._settings = Custom(kind, options, count)
        is_custom = isinstance(settings := self._settings, Custom)
        self.reads_bars = isinstance(settings, Custom) and any(
            map(settings.takes, ("bars", "period"))
        )
        if not self.reads_bars:
            name = f"{node['_target_']}, which takes no `bars`" if is_custom else "env=gym"
            if experiment.given_bars is not None:
                raise UserError(f"bars have no effect on {name}. Leave them out.")
            if self.config.data and not (
                is_custom and self.config.data == compose_node(None, [])["data"]
            ):
                raise UserError(f"data has no effect on {name}. Leave it out.")
        elif isinstance(settings, Custom) and not settings.takes("period"):
            raise UserError(
                f"{node['_target_']} takes `bars` but no `period`, so it would be tested on the "
                "bars that it trains on. Take `period`, and keep to its rows from start to stop."
            )

    def baselines(self, env: EnvBase) -> Mapping[str, AgentLike]:
        """Return agents to play the same episodes, by name. Each writes the action into a step.

        Args:
            env: the split's env, without transforms.
        """
        return {}

    def metrics(self, steps: TensorDictBase) -> Mapping[str, float]:
        """Return figures of `[episodes, time]` steps. After an episode's end, "mask" is false."""
        return {}

    def check(self, earlier: Sequence[str] = ()) -> None:
        super().check(earlier)
        config = self.config
        if config.baselines is not None or config.benchmark != Config.benchmark:
            raise UserError("baselines and benchmark work on a trading env. Write a task's own.")
        if isinstance(self._settings, Gym) and self._settings.video:
            with config_prefix("env"):
                self._recorder = VideoRecorder(self._settings, config.seed, self._device)

    def describe(self, env: EnvBase) -> str:
        is_gym = isinstance(self._settings, Gym)
        name = self.config.env["id"] if is_gym else type(unwrap(env)).__name__
        return f"Env: {env.batch_size.numel():,} copies of {name}."

    def make_env(self, split: str, transforms: Sequence[Transform]) -> EnvBase:
        for index, transform in enumerate(transforms):
            if isinstance(transform, Standardize) and not transform.statistics:
                earlier = Compose(*map(independent_clone, transforms[:index]))
                with self.experiment.isolated():
                    transform.fit(TransformedEnv(self.base_env("train"), earlier))
        return set_training(self.transformed(self.base_env(split), transforms), split == "train")

    def transformed(self, base: EnvBase, transforms: Sequence[Transform] | EnvBase) -> EnvBase:
        """Put an env from `base_env` under these transforms, or frozen copies of another env's."""
        if isinstance(transforms, EnvBase):
            return with_base_env(transforms, base)
        first = [] if keys.IS_INIT in base.observation_spec else [InitTracker()]
        env = TransformedEnv(base, Compose(*first, *transforms))
        _ = env.observation_spec  # so that what cannot work is refused at once
        return env

    def validation(self, env: EnvBase, algorithm: Algorithm) -> Validate:
        return partial(self._player(env, "valid").score, utility=algorithm.utility)

    def evaluate(self, agent: Agent, env: EnvBase, split: str) -> Scores:
        player, rows = self._player(env, split), {}
        agents: dict[str, AgentLike] = {AGENT: agent, **self.baselines(player.base)}
        for name, playing in agents.items():
            steps = player.play(playing)
            returns = (steps["next", keys.REWARD] * steps["mask"]).sum(1).double()
            rows[name] = {"mean_return": float(returns.mean()), "episodes": len(steps)}
            rows[name] |= {key: float(value) for key, value in self.metrics(steps).items()}
        if split == "test" and self._recorder is not None:
            (folder := Path(str(self.experiment.config.out), split)).mkdir(exist_ok=True)
            self._recorder.film(agent, env, folder / "video.mp4")
        return Scores(pd.DataFrame.from_dict(rows, orient="index"))

    def report(self, title: str, valid: Any, test: Any, training: Section | None) -> Report:
        shown = {k: v for k, v in {"Validation": valid, "Test": test}.items() if v is not None}
        top = [Text([f"{name}: {scores}" for name, scores in shown.items()])]
        parts = [] if training is None else [training]
        if test.metrics.size > 2:
            parts += [
                Section(k, [plain_table(v.metrics.drop(columns="episodes"))])
                for k, v in shown.items()
            ]
        return Report(title, [*top], parts)

    def base_env(self, split: str, **arguments: Any) -> Any:
        """Make a split's env, without transforms. `arguments` go to one that reads bars."""
        settings = self._settings
        if self.reads_bars:
            offered = {"bars": self.bars, "period": arguments.get("period") or self.period(split)}
            settings = replace(settings, offered=offered | arguments)  # type: ignore[arg-type]
        with config_prefix("env"):
            return settings.make(self._seed(split), self._device)

    def _seed(self, split: str) -> int:
        return self.config.seed if split == "train" else 2**31 - SPLITS.index(split)

    def _player(self, env: EnvBase, split: str) -> EpisodeReturn:
        return EpisodeReturn(env, partial(self.base_env, split), self._seed(split))
