"""The `backtest` command."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import pandas as pd
from omegaconf import OmegaConf
from torchrl.envs import Transform

from trl_trading.commands._command import announce, command
from trl_trading.data import Period
from trl_trading.envs import SequentialEpisodes
from trl_trading.envs.schemes import Risk
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.experiment.build import market_env, strategy_label
from trl_trading.experiment.config import CONF, DEFAULT_TRANSFORMS, Node
from trl_trading.experiment.data import data_options, make_periods
from trl_trading.experiment.experiment import Data, Experiment, PathLike
from trl_trading.experiment.key_sets import (
    ALL,
    EPISODES,
    JUDGING,
    MARKET,
    PERIODS,
    SAVED,
    STRATEGY,
    check_keys,
)
from trl_trading.experiment.result_folder import provenance, write_result
from trl_trading.experiment.run_folder import optional_output
from trl_trading.reporting.pages import backtest_report
from trl_trading.strategies import Strategy
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.strategies.agents import fitted_agent
from trl_trading.strategies.base import as_strategy
from trl_trading.strategies.forecasts import Forecast
from trl_trading.tasks.base import make_task
from trl_trading.tasks.trading.audit import audit_actions, audit_before_verdict
from trl_trading.tasks.trading.references import make_references
from trl_trading.tasks.trading.task import TradingTask, backtest_run
from trl_trading.transforms import Overlay
from trl_trading.transforms.features import MarketFeature
from trl_trading.utils import storage

log = logging.getLogger(__name__)
_OF_RUN = SAVED | JUDGING | {"data.test_start"}
_OF_ACTIONS = (MARKET | JUDGING | {"env.position_volatility"}) - {"env.decide_every"}
_OF_TRAINING = PERIODS | EPISODES | {"data.features", "env.num_envs"}


@command(ALL, writes=True)
def backtest(
    run: PathLike | Strategy | Callable[..., Any] | Mapping[Any, Any] | None = None,
    *overrides: str,
    actions: PathLike | None = None,
    bars: Data = None,
    transforms: Sequence[Transform] | None = None,
) -> Result:
    """Back-test a run, a walk-forward or a strategy, or replay a file of actions.

    In Python, `run` can also be a strategy, a function from bars to weights, or a config with a
    `strategy`, and the result is saved only with "out=...".

    Args:
        run: the folder of a run, a walk-forward or a policy.
        actions: a file with a time column, and a column of actions for each asset.
        bars: data to use instead of the config's.
        transforms: the transforms passed to `train`. A `Run` from `train` has them already.

    Examples:
        backtest run=runs/first env.fee=0.002 'benchmark=[buy_and_hold,trend]'
        backtest strategy=trend data.path=prices.csv env.short=true
        backtest actions=mine.csv data.path=prices.csv
    """
    choose = (
        "Give either run=DIR, for a saved policy, or actions=FILE, to replay, or strategy=NAME."
    )
    if actions is not None:
        if run is not None:
            raise UserError(choose)
        check_keys("backtest actions=", overrides, _OF_ACTIONS, _OF_TRAINING)
        experiment = Experiment.compose(None, overrides, bars, transforms or ())
        subject, trade = Path(actions).name, partial(_replay, Path(actions))
    elif isinstance(run, str | os.PathLike):
        check_keys("backtest run=", overrides, _OF_RUN)
        experiment = Experiment.open(run, overrides, bars, transforms)
        subject, trade = Path(run).resolve().name, partial(backtest_run)
        if not isinstance(make_task(experiment), TradingTask):
            return _test_again(experiment, f"Test of {subject}")
    else:
        is_config = run is None or isinstance(run, Mapping)
        experiment = Experiment.compose(
            cast(Any, run) if is_config else None, overrides, bars, transforms or ()
        )
        if not is_config:
            if experiment.config.strategy:
                raise UserError(choose)
            strategy = as_strategy(run)
            node = {"_target_": f"{strategy.source.__module__}.{strategy.name}"}
            experiment = experiment.configured(strategy=node).replace(given_strategy=strategy)
        if not experiment.config.strategy:
            raise UserError(choose)
        check_keys("backtest strategy=", overrides, STRATEGY)
        subject, trade = strategy_label(experiment.config.strategy), partial(_backtest_strategy)
    with optional_output(experiment.config) as folder:
        with experiment.isolated():
            result = trade(experiment)
        if folder is not None:
            report = backtest_report(f"Back-test of {subject}", result)
            write_result(result, folder, experiment.config, report)
            announce(report, folder)
    return result


def _test_again(experiment: Experiment, title: str) -> Any:
    """Run the test of a run whose task is not trading, and return that task's outcome."""
    with optional_output(experiment.config) as folder, experiment.isolated():
        task = make_task(experiment.on_unseen_market() if experiment.saved.market else experiment)
        saved = task.experiment.saved
        if saved.market and (seen := saved.record.end_on(experiment.bars)):
            start = experiment.config.data["test_start"] or seen
            if pd.Timestamp(start) < pd.Timestamp(seen):
                raise UserError(f"The policy has seen the bars before {seen}. Test from there on.")
        env = task.make_env("test", experiment.restored_transforms())
        outcome = task.evaluate(saved.agent(env, experiment.untrained), env, "test")
        if folder is not None:
            report = task.report(title, None, outcome, None)
            with storage.staging(folder) as stage:
                outcome.save(stage)
                report.write(stage / "report.html", provenance(experiment.config, task.data_hash))
            announce(report, folder)
    return outcome


def _replay(path: Path, experiment: Experiment) -> Result:
    """Replay a file of actions. They use no observations, so only overlays can be added."""
    config, bars = experiment.config, experiment.bars
    added = {k: v for k, v in (config.transforms or {}).items() if k not in DEFAULT_TRANSFORMS}
    overlays = experiment.configured(transforms=added, data={}).acting_transforms()
    if idle := [each for each in overlays if not isinstance(each, Overlay)]:
        raise UserError(f"{type(idle[0]).__name__} has no effect on given actions. Drop it.")
    env = market_env(config, bars, Period.whole(bars), overlays, SequentialEpisodes())
    agent = ActionsFile(path, base := trading_env(env))
    if (start := base.schedule.first_from(max(base.needs.history, agent.first))) != agent.first:
        raise UserError(
            f"A transform needs the bars up to {bars.label(start)} as history, but {path} starts "
            "before that. Start it later."
        )
    period = replace(base.period, name="replay", start=agent.first)
    result = backtest_agent(agent, env, period, make_references(experiment))
    return replace(result, caveats=result.caveats | audit_actions(experiment, agent))


def _backtest_strategy(experiment: Experiment) -> Result:
    """Back-test the config's strategy from its first weights.

    One that learns is fitted on the training period, and trades the test period.
    """
    config, bars, strategy = experiment.config, experiment.bars, experiment.strategies()["strategy"]
    _warn_of_idle_keys(experiment)
    period = Period("test", 0, len(bars), range(0))
    if strategy.learns or data_options(config).test_start:
        period = make_periods(config, bars).test
    env = market_env(config, bars, period, experiment.acting_transforms(), SequentialEpisodes())
    agent = fitted_agent(strategy, trading_env(env), period.fit, config.seed)
    agent.attach(env)
    if agent.first is None or agent.first > len(bars) - 2:
        raise UserError(
            f"{strategy.name} gives no weight before the last of the {len(bars):,} bars. Use more "
            "history, or a shorter look-back."
        )
    period = replace(period, start=max(period.start, agent.first))
    result = backtest_agent(agent, env, period, make_references(experiment))
    # `audit=false` saves the time of an audit only where there is no edge to check.
    audited = experiment.configured(audit=config.audit or result.verdict.verdict == "edge")
    return replace(result, caveats=result.caveats | audit_before_verdict(audited))


def _warn_of_idle_keys(experiment: Experiment) -> None:
    """Name the settings that no strategy reads. They pass, so that one file serves policies too."""
    config, rules = experiment.config, experiment.strategies()
    usual = OmegaConf.load(CONF / "transforms/default.yaml")
    defaults = {f"transforms.{k}": v for k, v in cast(Node, OmegaConf.to_container(usual)).items()}
    nodes = {f"transforms.{k}": v for k, v in (config.transforms or {}).items()}
    forecasts = any(isinstance(each, Forecast) for each in rules.values())
    idle = [
        "data.features" if key == "transforms.columns" else key
        for key, each in experiment.named_transforms().items()
        if not (isinstance(each, Overlay) or (forecasts and isinstance(each, MarketFeature)))
        and (key not in nodes or nodes[key] != defaults.get(key))
        and (key != "transforms.columns" or "path" in config.data)  # a made market shows its signal
    ]
    if config.data.get("valid_start") and not rules["strategy"].learns:
        idle.append("data.valid_start")
    is_usual = config.env.get("volatility_bars") in (None, Risk().volatility_bars)
    if not (is_usual or config.env.get("target_volatility")):
        idle.append("env.volatility_bars")
    for key in idle:
        log.warning(f"{key} has no effect on {rules['strategy'].name}, and is ignored.")
