"""Back-testing what a run or a walk-forward saved."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.app.assembly import sources
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config import scope
from trl_trading.app.config.compose import Config
from trl_trading.app.config.overrides import key_of
from trl_trading.app.stored import folders, runs
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.stored.restore import first_test_row, matched, on_test_period, seen_until
from trl_trading.app.work import folds, relay
from trl_trading.data import Bars
from trl_trading.envs.wrapping import trading_env
from trl_trading.evaluation import Result, evaluate, result
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.report import Report

log = logging.getLogger(__name__)
_CHANGED = "The data has changed since this run was trained."


def backtest(
    run: str | os.PathLike[str],
    *overrides: str,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] | None = None,
) -> Result:
    """Back-test a saved policy from the start of its test period, beside the baselines.

    In a walk-forward's folder, each fold's policy trades its own window again.

    Args:
        overrides: as on the command line, such as "env.fee=0.002". With "out=..." it writes.
        bars: data to use instead of the run's.
        transforms: those that were passed to `train`; a `Run` from `train` has them already.
    """
    scope.check("backtest run=", [key_of(each) for each in overrides])
    config = runs.changed_config(run, overrides)
    if transforms is None:
        transforms = run.transforms if isinstance(run, runs.Run) else ()
    folder = None if config.out is None else folders.choose(config.out, "", result.FILES)
    outcome = of_run(Path(run), config, bars, transforms)
    if folder is not None:
        write(outcome, folder, config, "Back-test")
    return outcome


def of_run(
    run: Path, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
) -> Result:
    run = run.expanduser()
    if (run / folds.FILE).is_file():
        return _of_walk(run, config, bars, transforms)
    saved = SavedPolicy.open(run)
    with isolated(config.seed, config.threads):
        policy, env = on_test_period(saved, config, bars, transforms)
        if bars is None and config.data == saved.config.data and (run / "run.json").is_file():
            panel = trading_env(env).bars  # a fold had only those before its test period
            hashes = (each.fingerprint() for each in (panel, panel.head(env.period.start)))
            if runs.Run(run).info["data_hash"] not in hashes:
                log.warning(_CHANGED)
        outcome = evaluate(policy, env, index=sources.make_index(config))
    return replace(outcome, seen_until=seen_until(saved, config, outcome.equity.index[0]))


def _of_walk(
    run: Path, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
) -> Result:
    data_hash = storage.read_json(run / folds.FILE, folds.FORMAT)["data_hash"]
    legs = relay.read_legs(run)
    saved = legs[0].members[0]
    panel = matched(sources.make_bars(config, bars), saved)
    if bars is None and config.data == saved.config.data and panel.fingerprint() != data_hash:
        log.warning(_CHANGED)
    with isolated(config.seed, config.threads):
        first = first_test_row(config, panel, legs[0].start)
        env = relay.trade(legs, config, panel, first, transforms)
        outcome = result_of(env, index=sources.make_index(config))
    return replace(outcome, seen_until=seen_until(saved, config, outcome.equity.index[0]))


def write(outcome: Result, folder: Path, config: Config, what: str) -> None:
    outcome.save(folder)
    report = Report(f"{what} in {folder.name}")
    report.result(outcome)
    report.stress(outcome)
    report.write(folder / "report.html", runs.provenance(config, None))
