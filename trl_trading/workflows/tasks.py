"""What a run trains on: a market or a gymnasium env, and any teacher."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torchrl.envs import EnvBase, Transform

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.restore import policy_for, restored_transforms
from trl_trading.artifacts.strategy import load_strategy
from trl_trading.config.builders import (
    account_in_force,
    gym_env,
    make_device,
    make_gym,
    make_transforms,
    market_env,
    own_classes,
)
from trl_trading.config.data import is_gym, make_bars, make_periods
from trl_trading.config.instantiate import config_prefix
from trl_trading.config.schema import Config
from trl_trading.config.strategies import SHIPPED, is_strategy_name, make_strategy, strategy_node
from trl_trading.data import Bars, Periods
from trl_trading.envs.account import RATES
from trl_trading.envs.transformed import pipeline, trading_env, untrained_clones
from trl_trading.errors import UserError
from trl_trading.evaluation import Result, Validation
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.evaluation.explanation import Explanation, explain
from trl_trading.evaluation.references import References
from trl_trading.evaluation.validation import EpisodeReturn
from trl_trading.losses import Algorithm, Teacher
from trl_trading.policies import Policy, Specs
from trl_trading.policies.policy import TrainingRecord
from trl_trading.reporting.render import VideoRecorder
from trl_trading.reporting.sentences import describe_market
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.strategies.agents import as_teacher
from trl_trading.transforms import Normalize
from trl_trading.workflows.audit import audit_before_resuming, audit_before_training
from trl_trading.workflows.references import check_references, make_references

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
    """Build the task of a config, auditing a market first. `resumed` is a resumed run's folder."""
    if is_gym(config):
        return GymTask(config, bars, transforms)
    panel, periods, warnings, references = checked_market(config, bars, transforms, resumed)
    return MarketTask(config, panel, periods, warnings, transforms, references)


def checked_market(
    config: Config,
    bars: Bars | pd.DataFrame | None,
    transforms: Sequence[Transform],
    resumed: Path | None = None,
) -> tuple[Bars, Periods, list[str], References]:
    """Load a config's market and what it is judged against, with the warnings of its audit."""
    panel = make_bars(config, bars)
    is_read = config.data.get("features") or _reads_a_series(config, panel)
    if config.data.get("series") and not is_read:
        log.warning("The policy sees a series from data.series once data.features names it.")
    periods, references = make_periods(config, panel), make_references(config, transforms)
    check_references(references, panel, slice(periods.test.start, periods.test.stop))
    check_references(
        replace(references, index=None), panel, slice(periods.valid.start, periods.valid.stop)
    )
    if resumed is None:
        warnings = audit_before_training(config, panel, transforms)
    else:
        warnings = audit_before_resuming(config, panel, transforms, resumed)
    return panel, periods, warnings, references


def _reads_a_series(config: Config, bars: Bars) -> bool:
    account = vars(account_in_force(config, bars))
    return bool(config.strategy) or any(isinstance(account[key], str) for key in RATES)


def describe_periods(bars: Bars, periods: Periods) -> dict[str, Any]:
    """Return the `market` of a `SavedPolicy`."""
    valid, test = (TrainingRecord.until(bars, each.start).end for each in periods[1:])
    sizes = {"assets": bars.assets, "bar_seconds": bars.bar_size.total_seconds()}
    return sizes | {
        "start": bars.label(0),
        "valid_start": valid,
        "test_start": test,
        "seed": bars.seed,
    }


def starting_policy(config: Config) -> SavedPolicy | None:
    """Open the policy that `init` names."""
    if config.init is None:
        return None
    saved = SavedPolicy.open(config.init)
    if saved.module is not None or saved.members or saved.config.strategy:
        raise UserError(
            f"init={config.init} is an ensemble, a strategy or from save_run, and not one of our "
            "networks. Learn from it with loss=bc and loss.demonstrations= instead."
        )
    return saved


def _check_start(start: SavedPolicy, bars: Bars, periods: Periods) -> None:
    seen, unseen = start.record.end_on(bars), TrainingRecord.until(bars, periods.test.start).end
    if seen is not None and pd.Timestamp(seen) > pd.Timestamp(str(unseen)):
        raise UserError(
            f"The policy of init= was trained on bars up to {seen}, so a test from {unseen} would "
            f"not be out of sample. Set data.test_start to {seen} or later."
        )
    if start.market.get("bar_seconds") != bars.bar_size.total_seconds():
        raise UserError("The policy of init= was trained on bars of another size. Use the same.")


def load_starting_weights(config: Config, policy: Policy) -> None:
    """Give `policy` the weights of `init`, if that is set, and what that policy has seen."""
    if (start := starting_policy(config)) is None:
        return
    earlier = start.policy()
    try:
        policy.load_state_dict(earlier.state_dict())
    except RuntimeError as error:
        raise UserError(
            f"The network of init={config.init} does not fit this one: "
            f"{str(error).splitlines()[-1].strip()} Keep its policy, transforms and kind of loss. "
            "For another number of assets, it must be policy=eiie or policy=attention."
        ) from error
    if policy.record is not None:
        policy.record |= TrainingRecord(warnings=start.record.warnings)


class MarketTask:
    """The env, validation and back-tests of a run on a market.

    For a walk-forward's fold, the bars end with validation and the test period is empty.
    """

    def __init__(
        self,
        config: Config,
        bars: Bars,
        periods: Periods,
        warnings: Sequence[str],
        transforms: Sequence[Transform] = (),
        references: References | None = None,
    ) -> None:
        self.bars, self.periods, self.references = bars, periods, references or References()
        self.explanation: Explanation | None = None  # of the validation period, once it is judged
        self.warnings, self._untrained = tuple(warnings), untrained_clones(transforms)
        pipeline = make_transforms(config, transforms)
        if (start := starting_policy(config)) is not None:
            _check_start(start, bars, periods)
            start.restore(pipeline)
        self.env = market_env(config, bars, periods.train, pipeline)
        self.passed = [type(each).__name__ for each in transforms]
        self.data_hash: str | None = bars.fingerprint()
        self._tested = periods.test.start < len(bars)
        self.market = describe_periods(bars, periods)

    def describe(self) -> str:
        return describe_market(trading_env(self.env).market)

    def validation(self, algorithm: Algorithm, env: EnvBase) -> Validate:
        return Validation(env, self.periods.valid, algorithm.utility)

    def reloaded(self, saved: SavedPolicy) -> EnvBase:
        """Rebuild the env as a later back-test will, with only the state that `saved` has."""
        if not own_classes(saved.config, self._untrained):
            return self.env  # built-in parts have no other state, and their tables are ready
        pipeline = restored_transforms(saved, saved.config, self._untrained)
        return market_env(saved.config, self.bars, self.periods.train, pipeline)

    def judge(self, saved: SavedPolicy, validated: SavedPolicy, folder: Path) -> Outcomes:
        """Back-test `saved` on the test period, and on validation the policy before any refit."""
        policy, env = validated.policy().to(self.env.device), self.reloaded(validated)
        valid, references = self.periods.valid, replace(self.references, index=None)
        results = {"valid": backtest_agent(policy, env, valid, references, judged=False)}
        if self._tested:
            final = policy, env
            if saved is not validated:
                final = saved.policy().to(self.env.device), self.reloaded(saved)
            results["test"] = backtest_agent(*final, self.periods.test, self.references)
            try:
                self.explanation = explain(policy, env, valid, results["valid"], repeats=1)
            except Exception as error:  # a user's part need not work on shuffled inputs
                if not own_classes(saved.config, self._untrained):
                    raise
                log.warning(f"The report has no explanation, since that fails with {error!r}.")
        for name, result in results.items():
            result.save(folder / name)
        return {**results}


class GymTask:
    """A run's task on a gymnasium env. Validation and the test each use their own fixed seeds."""

    def __init__(
        self, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
    ) -> None:
        if bars is not None:
            raise UserError("bars have no effect on env=gym. Leave them out.")
        self._gym, self._recorder = make_gym(config), None
        if self._gym.video:
            with config_prefix("env"):
                self._recorder = VideoRecorder(self._gym, config.seed, make_device(config.device))
        self.warnings: tuple[str, ...] = ()
        self.explanation = None
        self._untrained = untrained_clones(transforms)
        pipeline = make_transforms(config, transforms)
        if (start := starting_policy(config)) is not None:
            start.restore(pipeline)
        self.env = gym_env(config, pipeline)
        self.passed = [type(each).__name__ for each in transforms]
        self.data_hash: str | None = None
        self.market: dict[str, Any] = {}
        make = partial(self._gym.make, config.seed, self.env.device)
        self._valid, self._test = (EpisodeReturn(self.env, make, 2**31 - n) for n in (1, 2))

    def describe(self) -> str:
        return f"Env: {self._gym.num_envs} copies of {self._gym.id}."

    def validation(self, algorithm: Algorithm, env: EnvBase) -> Validate:
        return self._valid

    def reloaded(self, saved: SavedPolicy) -> EnvBase:
        """Check that the saved transforms can be restored, and return the training env."""
        restored_transforms(saved, saved.config, self._untrained)
        return self.env

    def judge(self, saved: SavedPolicy, validated: SavedPolicy, folder: Path) -> Outcomes:
        policy = saved.policy().to(self.env.device or "cpu")
        outcomes: Outcomes = {}
        for name, play in ("valid", self._valid), ("test", self._test):
            score, episodes = play(policy)["score"], self._gym.num_envs
            (folder / name).mkdir(exist_ok=True)
            figures = {"agent": {"mean_return": score, "episodes": episodes}}
            storage.write_json(folder / name / "metrics.json", figures)
            outcomes[name] = f"A mean return of {score:,.1f} over {episodes} episodes."
        if self._recorder is not None:
            self._recorder.film(policy, self.env, folder / "test" / "video.mp4")
        return outcomes


def find_teacher(name: str, config: Config, env: EnvBase, test_start: str | None) -> Teacher:
    """Load a teacher from a strategy's name, a run or policy folder, or an actions file."""
    if is_strategy_name(name):
        strategy = make_strategy(strategy_node(name), config, "The teacher")
        return Teacher(as_teacher(strategy, trading_env(env)))
    if (path := Path(name).expanduser()).is_dir():
        saved = SavedPolicy.open(path)
        theirs = saved.record.end
        if theirs and test_start and pd.Timestamp(theirs) > pd.Timestamp(test_start):
            raise UserError(
                f"The teacher in {path} was trained on bars up to {theirs}, so it would leak the "
                f"test period, which starts at {test_start}. Train it on earlier bars."
            )
        if saved.config.strategy:
            return Teacher(as_teacher(load_strategy(saved), trading_env(env), is_fitted=True))
        return _from_policy(saved, env)
    if not path.is_file():
        raise UserError(
            f"There is no teacher {name!r}. Give an actions file, a run folder, a function such as "
            f"mine.rule, or one of {', '.join(SHIPPED)}."
        )
    base = trading_env(env)
    file = ActionsFile(path, base)
    rows = range(max(file.first, base.period.start), min(file.last + 2, base.period.stop))
    if len(rows) < 2:
        raise UserError(f"{path} has no actions in the training period. Use earlier ones.")
    return Teacher(file, rows)


def _from_policy(saved: SavedPolicy, env: EnvBase) -> Teacher:
    specs, known = Specs.of(env), saved.specs.observations
    if saved.market:
        base = trading_env(env)
        same_clock = saved.market["bar_seconds"] == base.bars.bar_size.total_seconds()
        theirs = _statistics(restored_transforms(saved, saved.config))
        ours = _statistics(pipeline(env))
        if not same_clock or not all(
            name in ours and ours[name].shape == values.shape and torch.allclose(ours[name], values)
            for name, values in theirs.items()
        ):
            raise UserError(
                f"The teacher in {saved.folder} was trained on other data or other features, so it "
                "would misread these. Use the same data, periods and transforms as it had."
            )
    shown = specs.seeing({key: shape for key, shape in specs.observations.items() if key in known})
    return Teacher(policy_for(saved, saved.policy(), shown).to(env.device))


def _statistics(transforms: list) -> dict[str, torch.Tensor]:
    return {k: v for t in transforms if isinstance(t, Normalize) for k, v in t.statistics.items()}
