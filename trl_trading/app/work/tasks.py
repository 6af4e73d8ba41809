"""What a run trains on, a market or a gymnasium env, and how its policy is judged there."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from torchrl.envs import EnvBase, Transform

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly import parts, sources
from trl_trading.app.config import targets
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import restore
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.work import review
from trl_trading.data import Bars, Periods
from trl_trading.envs.wrapping import trading_env, untrained
from trl_trading.errors import UserError
from trl_trading.evaluation import Result, Validation, evaluate
from trl_trading.evaluation.episodes import EpisodeReturn
from trl_trading.evaluation.rivals import aligned_index
from trl_trading.evaluation.video import Camera
from trl_trading.losses import Recipe
from trl_trading.policies import Policy
from trl_trading.policies.record import TrainingRecord

log = logging.getLogger(__name__)
Validate = Callable[[Policy], dict[str, float]]
# By period: a market's result, or a sentence about a gymnasium env.
Outcomes = dict[str, Result | str]


def make_task(
    config: Config,
    bars: Bars | pd.DataFrame | None,
    transforms: Sequence[Transform],
    resumed: Path | None = None,
) -> "MarketTask | GymTask":
    """`resumed` is the folder of a run that goes on."""
    if sources.is_gym(config):
        return GymTask(config, bars, transforms)
    panel = sources.make_bars(config, bars)
    if config.data.get("series") and not config.data.get("features"):
        log.warning("The policy sees a series from data.series once data.features names it.")
    periods, index = sources.make_periods(config, panel), sources.make_index(config)
    if index is not None:
        aligned_index(index, panel, slice(periods.test.start, periods.test.stop))
    if resumed is None:
        warnings = review.before_training(config, panel, transforms)
    else:
        warnings = review.before_resuming(config, panel, transforms, resumed)
    return MarketTask(config, panel, periods, warnings, transforms, index)


class MarketTask:
    """A fold of a walk-forward has bars that end with its validation, and an empty test period."""

    def __init__(
        self,
        config: Config,
        bars: Bars,
        periods: Periods,
        warnings: Sequence[str],
        transforms: Sequence[Transform] = (),
        index: Bars | None = None,
    ) -> None:
        self.bars, self.periods, self._index = bars, periods, index
        self.warnings, self._untrained = tuple(warnings), untrained(transforms)
        pipeline = parts.make_transforms(config, transforms)
        self.env = parts.market_env(config, bars, periods.train, pipeline)
        for warning in trading_env(self.env).broker.warnings():
            log.warning(warning)
        self.passed = [type(each).__name__ for each in transforms]
        self.data_hash: str | None = bars.fingerprint()
        self._tested = periods.test.start < len(bars)
        self.market: dict[str, Any] = {
            "assets": bars.assets,
            "bar_seconds": bars.bar_size.total_seconds(),
            "start": bars.label(0),
            "valid_start": bars.label(periods.valid.start),
            "test_start": TrainingRecord.until(bars, periods.test.start).end,
            "seed": bars.seed,
        }

    def introduce(self) -> None:
        console.data(trading_env(self.env).market)

    def validation(self, recipe: Recipe) -> Validate:
        return Validation(self.env, self.periods.valid, recipe.utility)

    def reloaded(self, saved: SavedPolicy) -> EnvBase:
        """The env as a later back-test will build it, with no more state than `saved` has."""
        if not parts.own_classes(saved.config, self._untrained):
            return self.env  # ours have no other state, and their tables are ready
        pipeline = restore.restored_transforms(saved, saved.config, self._untrained)
        return parts.market_env(saved.config, self.bars, self.periods.train, pipeline)

    def judge(self, saved: SavedPolicy, folder: Path) -> Outcomes:
        policy, env = saved.policy().to(self.env.device), self.reloaded(saved)
        results = {"valid": evaluate(policy, env, self.periods.valid, judged=False)}
        if self._tested:
            results["test"] = evaluate(policy, env, self.periods.test, index=self._index)
        for name, result in results.items():
            result.save(folder / name)
        return {**results}


class GymTask:
    """Validation and the test each play their own fixed seeds."""

    def __init__(
        self, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
    ) -> None:
        if bars is not None:
            raise UserError("bars have no effect on env=gym. Leave them out.")
        self._gym, self._camera = parts.make_gym(config), None
        if self._gym.video:
            with targets.under("env"):
                self._camera = Camera(self._gym, config.seed, parts.make_device(config.device))
        self.warnings: tuple[str, ...] = ()
        self._untrained = untrained(transforms)
        self.env = parts.make_env(config, transforms=transforms)
        self.passed = [type(each).__name__ for each in transforms]
        self.data_hash: str | None = None
        self.market: dict[str, Any] = {}
        make = partial(self._gym.make, config.seed, self.env.device)
        self._valid, self._test = (EpisodeReturn(self.env, make, 2**31 - n) for n in (1, 2))

    def introduce(self) -> None:
        console.say(f"Env: {self._gym.num_envs} copies of {self._gym.id}.")

    def validation(self, recipe: Recipe) -> Validate:
        return self._valid

    def reloaded(self, saved: SavedPolicy) -> EnvBase:
        """Its transforms are restored only to see that they can be."""
        restore.restored_transforms(saved, saved.config, self._untrained)
        return self.env

    def judge(self, saved: SavedPolicy, folder: Path) -> Outcomes:
        policy = saved.policy().to(self.env.device or "cpu")
        outcomes: Outcomes = {}
        for name, play in ("valid", self._valid), ("test", self._test):
            score, episodes = play(policy)["score"], self._gym.num_envs
            (folder / name).mkdir(exist_ok=True)
            figures = {"agent": {"mean_return": score, "episodes": episodes}}
            storage.write_json(folder / name / "metrics.json", figures)
            outcomes[name] = f"A mean return of {score:,.1f} over {episodes} episodes."
        if self._camera is not None:
            self._camera.film(policy, self.env, folder / "test" / "video.mp4")
        return outcomes
