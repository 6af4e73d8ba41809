"""The task of an env that is no market: its score is the mean return of an episode."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchrl.envs import Compose, EnvBase, InitTracker, Transform, TransformedEnv

from trl_trading.envs import Gym
from trl_trading.envs.transformed import independent_clone
from trl_trading.errors import UserError
from trl_trading.evaluation.runner import EpisodeReturn
from trl_trading.experiment.build import make_device
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.instantiate import config_prefix, instantiate
from trl_trading.losses import Algorithm
from trl_trading.policies.agent import Agent
from trl_trading.reporting.blocks import Section, Text
from trl_trading.reporting.render import VideoRecorder
from trl_trading.reporting.report import Report
from trl_trading.tasks.base import SPLITS, Task, Validate
from trl_trading.transforms.normalize import Standardize
from trl_trading.utils import storage


class MeanReturn(NamedTuple):
    mean_return: float
    episodes: int

    def __str__(self) -> str:
        return f"A mean return of {self.mean_return:,.1f} over {self.episodes} episodes."

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        storage.write_json(folder / "metrics.json", {"agent": self._asdict()})


class GenericTask(Task):
    """Trains on a gymnasium env. Validation and the test each use their own fixed seeds."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        if experiment.given_bars is not None:
            raise UserError("bars have no effect on env=gym. Leave them out.")
        if self.config.data:
            raise UserError("data has no effect on env=gym. Leave it out.")
        self._gym = instantiate(self.config.env, "env", Gym)
        self._device = make_device(self.config.device)
        self._recorder: VideoRecorder | None = None

    def _base_env(self) -> EnvBase:
        with config_prefix("env"):
            return self._gym.make(self.config.seed, self._device)

    def check(self, earlier: Sequence[str] = ()) -> None:
        super().check(earlier)
        if self._gym.video:
            with config_prefix("env"):
                self._recorder = VideoRecorder(self._gym, self.config.seed, self._device)

    def describe(self, env: EnvBase) -> str:
        return f"Env: {self._gym.num_envs} copies of {self._gym.id}."

    def make_env(self, split: str, transforms: Sequence[Transform]) -> EnvBase:
        for index, transform in enumerate(transforms):
            if isinstance(transform, Standardize) and not transform.statistics:
                earlier = Compose(*map(independent_clone, transforms[:index]))
                with self.experiment.isolated():
                    transform.fit(TransformedEnv(self._base_env(), earlier))
        return TransformedEnv(self._base_env(), Compose(InitTracker(), *transforms))

    def validation(self, env: EnvBase, algorithm: Algorithm) -> Validate:
        return self._player(env, "valid")

    def evaluate(self, agent: Agent, env: EnvBase, split: str) -> MeanReturn:
        outcome = MeanReturn(self._player(env, split)(agent)["score"], env.batch_size.numel())
        if split == "test" and self._recorder is not None:
            (folder := Path(str(self.experiment.config.out), split)).mkdir(exist_ok=True)
            self._recorder.film(agent, env, folder / "video.mp4")
        return outcome

    def report(self, title: str, valid: Any, test: Any, training: Section) -> Report:
        return Report(title, [Text([f"Validation: {valid}", f"Test: {test}"])], [training])

    def _player(self, env: EnvBase, split: str) -> EpisodeReturn:
        return EpisodeReturn(env, self._base_env, 2**31 - SPLITS.index(split))
