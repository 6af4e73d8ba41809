"""What a run trains on, a market or a gymnasium env, and how its policy is judged there."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from torchrl.envs import Transform

from trl_trading.app import auditing, console, parts, sources
from trl_trading.app.config import Config
from trl_trading.data import Bars
from trl_trading.envs.wrapping import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Result, Validation, evaluate
from trl_trading.evaluation.episodes import EpisodeReturn
from trl_trading.losses import Recipe
from trl_trading.policies import Policy

log = logging.getLogger(__name__)
Validate = Callable[[Policy], dict[str, float]]
# By heading: a market's result, or a sentence about a gymnasium env.
Outcomes = dict[str, Result | str]


class MarketTask:
    def __init__(
        self, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
    ) -> None:
        self.bars = sources.make_bars(config, bars)
        if config.data.get("series") and not config.data.get("features"):
            log.warning("The policy sees a series from data.series once data.features names it.")
        self.periods = sources.make_periods(config, self.bars)
        if config.audit:
            auditing.before_training(config, self.bars, transforms)
        pipeline = parts.make_transforms(config, transforms)
        self.env = parts.market_env(config, self.bars, self.periods.train, pipeline)
        self.data_hash: str | None = self.bars.fingerprint()
        self.market: dict[str, Any] = {
            "assets": self.bars.assets,
            "bar_seconds": self.bars.bar_size.total_seconds(),
            "valid_start": self.bars.label(self.periods.valid.start),
            "test_start": self.bars.label(self.periods.test.start),
        }

    def introduce(self) -> None:
        console.data(trading_env(self.env).market)

    def validation(self, recipe: Recipe) -> Validate:
        return Validation(self.env, self.periods.valid, recipe.utility)

    def judge(self, policy: Policy, folder: Path) -> Outcomes:
        valid, test = (evaluate(policy, self.env, period) for period in self.periods[1:])
        valid.save(folder / "valid")
        test.save(folder / "test")
        return {"Test period": test, "Validation period, on which the policy was chosen": valid}


class GymTask:
    """Validation and the test each play their own fixed seeds."""

    def __init__(
        self, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
    ) -> None:
        if bars is not None:
            raise UserError("bars have no effect on env=gym. Leave them out.")
        self.env, self._gym = parts.make_env(config, transforms=transforms), parts.make_gym(config)
        self.data_hash: str | None = None
        self.market: dict[str, Any] = {}
        make = partial(self._gym.make, config.seed, self.env.device)
        self._valid, self._test = (EpisodeReturn(self.env, make, 2**31 - n) for n in (1, 2))

    def introduce(self) -> None:
        console.say(f"Env: {self._gym.num_envs} copies of {self._gym.id}.")

    def validation(self, recipe: Recipe) -> Validate:
        return self._valid

    def judge(self, policy: Policy, folder: Path) -> Outcomes:
        outcomes: Outcomes = {}
        for name, heading, play in (
            ("test", "Test", self._test),
            ("valid", "Validation", self._valid),
        ):
            score, episodes = play(policy)["score"], self._gym.num_envs
            (folder / name).mkdir(exist_ok=True)
            figures = {"agent": {"mean_return": score, "episodes": episodes}}
            (folder / name / "metrics.json").write_text(json.dumps(figures, indent=2) + "\n")
            outcomes[heading] = f"A mean return of {score:,.1f} over {episodes} episodes."
        return outcomes
