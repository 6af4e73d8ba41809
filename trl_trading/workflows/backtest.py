"""Back-testing a saved run, a walk-forward or a file of actions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.provenance import provenance
from trl_trading.artifacts.restore import first_test_row, match_assets, restore_for_test
from trl_trading.artifacts.run import (
    WALKFORWARD_FILE,
    Run,
    output_folder,
    read_folds,
    walkforward_info,
)
from trl_trading.artifacts.strategy import fit_strategy
from trl_trading.config.builders import make_transforms, market_env, overlays_of
from trl_trading.config.data import data_options, make_bars, make_periods
from trl_trading.config.schema import DEFAULT_TRANSFORMS, Config
from trl_trading.config.strategies import named_strategies, warn_of_idle_keys
from trl_trading.data import Bars
from trl_trading.data.periods import Period
from trl_trading.envs.episodes import SequentialEpisodes
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.backtest import backtest_agent, replay_actions, result_of
from trl_trading.evaluation.result import RESULT_FILES
from trl_trading.policies.policy import TrainingRecord
from trl_trading.process import isolated
from trl_trading.reporting.pages import backtest_report
from trl_trading.reporting.report import Report
from trl_trading.reporting.sentences import AgentKind
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms.overlays import Overlay
from trl_trading.workflows.audit import audit_actions, audit_before_verdict
from trl_trading.workflows.folds import combined_record, load_fold_policies, stitch_folds
from trl_trading.workflows.references import make_references

_CHANGED = Caveats(("The data has changed since this run was trained. This is on the new data.",))


@contextmanager
def optional_output(config: Config, *more: str) -> Iterator[Path | None]:
    """Yield the locked folder for a result and `more` files; None if the config has no `out`."""
    if config.out is None:
        yield None
    else:
        with output_folder(config, "", (*RESULT_FILES, *more)) as folder:
            yield folder


def backtest_run(
    run: Path,
    config: Config,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
) -> Result:
    """Back-test a run, a policy folder or a walk-forward from the start of its test period."""
    run = run.expanduser()
    if (run / WALKFORWARD_FILE).is_file():
        return _backtest_walkforward(run, config, bars, transforms)
    saved = SavedPolicy.open(run)
    with isolated(config.seed, config.threads):
        policy, env = restore_for_test(saved, config, bars, transforms)
        panel = trading_env(env).bars
        data_hash = Run(run).info["data_hash"] if (run / "run.json").is_file() else None
        caveats = audit_before_verdict(saved, config, panel, transforms)
        # A fold's hash covers only the bars before its test period.
        hashes = (each.fingerprint() for each in (panel, panel.head(env.period.start)))
        if bars is None and config.data == saved.config.data and data_hash not in (None, *hashes):
            caveats |= _CHANGED
        period = trading_env(env).period
        outcome = backtest_agent(policy, env, period, make_references(config, transforms))
    return replace(outcome, caveats=outcome.caveats | caveats)


def _backtest_walkforward(
    run: Path, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
) -> Result:
    data_hash = walkforward_info(run)["data_hash"]
    fold_policies = load_fold_policies(run)
    saved = fold_policies[0].members[0]
    panel = match_assets(make_bars(config, bars), saved)
    with isolated(config.seed, config.threads):
        first = first_test_row(config, panel, fold_policies[0].start)
        env = stitch_folds(fold_policies, config, panel, first, transforms)
        outcome = result_of(env, combined_record(fold_policies), make_references(config))
        caveats = audit_before_verdict(saved, config, panel, transforms)
    if bars is None and config.data == saved.config.data and panel.fingerprint() != data_hash:
        caveats |= _CHANGED
    folds = read_folds(run).assign(test_start=[each.start for each in fold_policies])
    return replace(outcome, caveats=outcome.caveats | caveats, folds=folds)


def agent_kind(config: Config) -> AgentKind:
    return "strategy" if config.strategy else "policy"


def write_result(
    outcome: Result,
    folder: Path,
    config: Config,
    report: Report | None = None,
    own: Sequence[str] = (),
) -> None:
    """Write the result and its report, atomically, replacing only the `own` files.

    The default report is that of a back-test.
    """
    report = report or backtest_report(f"Back-test in {folder.name}", outcome, agent_kind(config))
    with storage.staging(folder, own) as stage:
        outcome.write(stage)
        report.write(stage / "report.html", provenance(config, None))


def backtest_actions(path: Path, config: Config) -> Result:
    """Replay a file of actions. They use no observations, so only overlays can be added."""
    with isolated(config.seed, config.threads):
        bars = make_bars(config)
        added = {k: v for k, v in (config.transforms or {}).items() if k not in DEFAULT_TRANSFORMS}
        overlays = make_transforms(replace(config, transforms=added, data={}))
        if idle := [each for each in overlays if not isinstance(each, Overlay)]:
            raise UserError(f"{type(idle[0]).__name__} has no effect on given actions. Drop it.")
        env = market_env(config, bars, Period.whole(bars), overlays, SequentialEpisodes())
        return replay_actions(path, env, make_references(config), partial(audit_actions, config))


def backtest_strategy(
    config: Config, bars: Bars | pd.DataFrame | None = None, passed: Sequence[Transform] = ()
) -> Result:
    """Back-test the config's strategy from its first weights.

    One that learns is fitted on the training period, and trades the test period.
    """
    with isolated(config.seed, config.threads):
        panel, strategy = make_bars(config, bars), named_strategies(config, passed)["strategy"]
        warn_of_idle_keys(config, passed)
        period, record = Period("test", 0, len(panel), range(0)), TrainingRecord()
        if strategy.learns or data_options(config).test_start:
            period = make_periods(config, panel).test
        env = market_env(config, panel, period, overlays_of(config, passed), SequentialEpisodes())
        base = trading_env(env)
        if strategy.learns:
            record = TrainingRecord.until(panel, period.fit.stop)
            strategy = fit_strategy(
                strategy, base.market.known_bars.head(period.fit.stop), config.seed
            )
        agent = StrategyAgent(strategy, base, record)
        if agent.first is None or agent.first > len(panel) - 2:
            raise UserError(
                f"{strategy.name} gives no weight before the last of the {len(panel):,} bars. Use "
                "more history, or a shorter look-back."
            )
        period = replace(period, start=max(period.start, agent.first))
        outcome = backtest_agent(agent, env, period, make_references(config, passed))
        # `audit=false` saves the time of an audit only where there is no edge to check.
        config = replace(config, audit=config.audit or outcome.verdict.verdict == "edge")
        caveats = audit_before_verdict(None, config, panel, passed)
    return replace(outcome, caveats=outcome.caveats | caveats)
