"""The task of trading a market's bars."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torchrl.envs import Compose, EnvBase, Transform

from trl_trading.envs import SequentialEpisodes
from trl_trading.envs.account import RATES
from trl_trading.envs.transformed import TransformedTradingEnv, pipeline, set_training, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.evaluation.explanation import Explanation, explain_agent
from trl_trading.evaluation.leakage.audit import Finding
from trl_trading.evaluation.references import References
from trl_trading.evaluation.runner import Validation
from trl_trading.experiment.build import (
    SHIPPED,
    is_strategy_name,
    make_account,
    make_algorithm,
    make_strategy,
    market_env,
    strategy_node,
)
from trl_trading.experiment.config import Selection
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.run_folder import (
    WALKFORWARD_FILE,
    Run,
    read_folds,
    walkforward_info,
)
from trl_trading.losses import Algorithm, Pathwise
from trl_trading.losses.base import Teacher
from trl_trading.policies import Policy
from trl_trading.policies.agent import Agent
from trl_trading.policies.module import ModulePolicy
from trl_trading.reporting.blocks import Section
from trl_trading.reporting.pages import training_report
from trl_trading.reporting.report import Report
from trl_trading.reporting.sentences import describe_market
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.strategies.agents import as_teacher
from trl_trading.tasks.base import SPLITS, Validate
from trl_trading.tasks.market import MarketTask
from trl_trading.tasks.trading.audit import (
    audit_before_training,
    audit_before_verdict,
    audit_findings,
)
from trl_trading.tasks.trading.folds import in_fractions, load_fold_policies, stitched_result
from trl_trading.tasks.trading.references import check_references, make_references
from trl_trading.tasks.trading.selection import choose_selection, trading_speed
from trl_trading.transforms.normalize import Normalize

log = logging.getLogger(__name__)
_CUTS = 8
_CHANGED = Caveats(("The data has changed since this run was trained. This is on the new data.",))


class TradingTask(MarketTask):
    """Trains on the first bars, validates on the next, and tests on the rest, beside baselines."""

    _explanation: Explanation | None = None  # of the validation period, once it is evaluated

    @cached_property
    def references(self) -> References:
        return make_references(self.experiment)

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(name for name in SPLITS[1:] if self.period(name).start < len(self.bars))

    def make_env(self, split: str, transforms: Sequence[Transform]) -> EnvBase:
        episodes = None if split == "train" else SequentialEpisodes()
        env = market_env(self.config, self.bars, self.period(split), transforms, episodes)
        is_given = self.experiment.given_bars is not None
        env.base_env.origin = SimpleNamespace(
            config=self.config, bars=None if is_given else self.bars
        )
        return set_training(env, split == "train")

    def check(self, earlier: Sequence[str] = ()) -> None:
        config, bars = self.config, self.bars
        if config.data.get("series") and not (config.data.get("features") or config.strategy):
            account = vars(make_account(config, bars))
            if not any(isinstance(account[key], str) for key in RATES):
                log.warning(
                    "The policy sees a series from data.series once data.features names it."
                )
        for split in reversed(self.splits):
            period = self.period(split)
            check_references(self._references(split), bars, slice(period.start, period.stop))
        self.warnings = audit_before_training(self.experiment, earlier)

    def audit(self) -> list[Finding]:
        return audit_findings(self.experiment, _CUTS)

    def describe(self, env: EnvBase) -> str:
        return describe_market(trading_env(env).market)

    @cached_property
    def trains_on_fractions(self) -> bool:
        """Whether the account has lots, which pass no gradient to a loss that needs one."""
        config = self.config
        needs_gradient = (
            config.loss and not config.strategy and isinstance(make_algorithm(config), Pathwise)
        )
        return bool(needs_gradient and make_account(config, self.bars).lot_size)

    def training_env(self) -> EnvBase:
        if not self.trains_on_fractions:
            return super().training_env()
        self.make_env("train", self.experiment.acting_transforms())  # which may refuse the lots
        (task := copy.copy(self)).experiment = in_fractions(self.experiment)
        task.config = task.experiment.config
        return MarketTask.training_env(task)

    def member_env(self, env: EnvBase, seed: int, is_refit: bool) -> EnvBase:
        train, valid, _ = self.periods
        period = replace(train, stop=valid.stop) if is_refit else train
        base = trading_env(env).replace(seed=seed, period=period)
        return TransformedTradingEnv(base, Compose(*(each.clone() for each in pipeline(env))))

    def starting_policy(self) -> SavedPolicy | None:
        if (start := super().starting_policy()) is None:
            return None
        seen, unseen = start.record.end_on(self.bars), self.description["test_start"]
        if seen is not None and pd.Timestamp(seen) > pd.Timestamp(unseen):
            raise UserError(
                f"The policy of init= was trained on bars up to {seen}, so a test from {unseen} "
                f"would not be out of sample. Set data.test_start to {seen} or later."
            )
        if start.market.get("bar_seconds") != self.bars.bar_size.total_seconds():
            raise UserError(
                "The policy of init= was trained on bars of another size. Use the same."
            )
        return start

    def teacher(self, name: str, env: EnvBase) -> Teacher:
        """Load a teacher from a strategy's name, a run or policy folder, or an actions file."""
        base, path = trading_env(env), Path(name).expanduser()
        if is_strategy_name(name):
            strategy = make_strategy(strategy_node(name), self.config, "The teacher")
            return Teacher(as_teacher(strategy, base))
        if path.is_dir():
            saved, unseen = SavedPolicy.open(path), self.description["test_start"]
            if (seen := saved.record.end) and pd.Timestamp(seen) > pd.Timestamp(unseen):
                raise UserError(
                    f"The teacher in {path} was trained on bars up to {seen}, so it would leak the "
                    f"test period, which starts at {unseen}. Train it on earlier bars."
                )
            if saved.config.strategy:
                return Teacher(as_teacher(saved.strategy().strategy, base, is_fitted=True))
            _check_same_inputs(saved, env)
            return super().teacher(name, env)
        if not path.is_file():
            raise UserError(
                f"There is no teacher {name!r}. Give an actions file, a run folder, a function "
                f"such as mine.rule, or one of {', '.join(SHIPPED)}."
            )
        file = ActionsFile(path, base)
        rows = range(max(file.first, base.period.start), min(file.last + 2, base.period.stop))
        if len(rows) < 2:
            raise UserError(f"{path} has no actions in the training period. Use earlier ones.")
        return Teacher(file, rows)

    def selection(self, env: EnvBase, algorithm: Algorithm) -> Selection:
        return choose_selection(self.config.selection, env, algorithm)

    def speed(self, selection: Selection, policy: Policy, env: EnvBase, validate: Any) -> float:
        return trading_speed(selection, policy, env, validate)

    def validation(self, env: EnvBase, algorithm: Algorithm) -> Validate:
        return Validation(env, self.periods.valid, algorithm.utility)

    def evaluate(self, agent: Agent, env: EnvBase, split: str) -> Result:
        period = self.period(split)
        result = backtest_agent(agent, env, period, self._references(split), split == "test")
        if split == "valid" and "test" in self.splits:
            try:
                self._explanation = explain_agent(agent, env, period, result)
            except Exception as error:  # a user's part need not work on shuffled inputs
                if not (self.experiment.own_parts() or isinstance(agent, ModulePolicy)):
                    raise
                log.warning(f"The report has no explanation, since that fails with {error!r}.")
        return result

    def report(self, title: str, valid: Any, test: Any, training: Section) -> Report:
        is_open_to_gradients = self.config.env["_target_"].endswith((".Weights", ".Risk"))
        if is_open_to_gradients and "horizon" not in self.config.loss:
            test = replace(test, untried=(*test.untried, "loss"))
        return training_report(title, valid, test, training, self._explanation)

    def _references(self, split: str) -> References:
        return self.references if split == "test" else replace(self.references, index=None)


def _check_same_inputs(teacher: SavedPolicy, env: EnvBase) -> None:
    def statistics(transforms: Sequence[Transform]) -> dict[str, Tensor]:
        scalers = (each for each in transforms if isinstance(each, Normalize))
        return {name: values for each in scalers for name, values in each.statistics.items()}

    same_clock = teacher.market.get("bar_seconds") == trading_env(env).bars.bar_size.total_seconds()
    theirs = statistics(Experiment(teacher.config).replace(saved=teacher).restored_transforms())
    ours = statistics(pipeline(env))
    if not same_clock or not all(
        name in ours and ours[name].shape == values.shape and torch.allclose(ours[name], values)
        for name, values in theirs.items()
    ):
        raise UserError(
            f"The teacher in {teacher.folder} was trained on other data or other features, so it "
            "would misread these. Use the same data, periods and transforms as it had."
        )


def backtest_run(experiment: Experiment) -> Result:
    """Back-test a run, a policy folder or a walk-forward from the start of its test period."""
    run = Path(str(experiment.run))
    folds = load_fold_policies(run) if (run / WALKFORWARD_FILE).is_file() else []
    saved = folds[0].members[0] if folds else experiment.on_unseen_market().saved
    task = TradingTask(experiment.replace(saved=saved))
    experiment, bars = experiment.replace(bars=task.bars), task.bars
    if folds:
        first, data_hash = (
            task.test_period(folds[0].start).start,
            walkforward_info(run)["data_hash"],
        )
        result = stitched_result(folds, experiment, first, task.references)[0]
        starts = [fold.start for fold in folds]
        result = replace(result, folds=read_folds(run).assign(test_start=starts))
    else:
        first = task.period("test").start
        data_hash = Run(run).info["data_hash"] if (run / "run.json").is_file() else None
        env = task.make_env("test", experiment.restored_transforms())
        result = task.evaluate(saved.agent(env, experiment.untrained), env, "test")
    caveats = audit_before_verdict(experiment, saved.warnings)
    # A fold's hash covers only the bars before its test period.
    hashes = (None, task.data_hash, bars.head(first).fingerprint())
    is_own_data = experiment.given_bars is None and experiment.config.data == saved.config.data
    if is_own_data and data_hash not in hashes:
        caveats |= _CHANGED
    return replace(result, caveats=result.caveats | caveats)
