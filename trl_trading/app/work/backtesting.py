"""Back-testing what a run or a walk-forward saved."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from trl_trading.app.stored.restore import first_test_row, matched, on_test_period
from trl_trading.app.work import folds, relay, review
from trl_trading.data import Bars
from trl_trading.envs.wrapping import trading_env
from trl_trading.evaluation import Result, evaluate, result
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.report import Report
from trl_trading.stats.verdict import Caveats

_CHANGED = Caveats(("The data has changed since this run was trained.",))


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
    with optional_output(config) as folder:
        outcome = of_run(Path(run), config, bars, transforms)
        if folder is not None:
            write(outcome, folder, config, "Back-test")
    return outcome


@contextmanager
def optional_output(config: Config, *more: str) -> Iterator[Path | None]:
    """The locked folder for a result and `more` files, if the config has an `out`."""
    if config.out is None:
        yield None
    else:
        with folders.output(config, "", (*result.FILES, *more)) as folder:
            yield folder


def of_run(
    run: Path, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
) -> Result:
    run = run.expanduser()
    if (run / folds.FILE).is_file():
        return _of_walk(run, config, bars, transforms)
    saved = SavedPolicy.open(run)
    with isolated(config.seed, config.threads):
        policy, env = on_test_period(saved, config, bars, transforms)
        panel = trading_env(env).bars
        data_hash = runs.Run(run).info["data_hash"] if (run / "run.json").is_file() else None
        caveats = review.before_judging(saved, config, panel, transforms, data_hash)
        # A fold had only the bars before its test period.
        hashes = (each.fingerprint() for each in (panel, panel.head(env.period.start)))
        if bars is None and config.data == saved.config.data and data_hash not in (None, *hashes):
            caveats |= _CHANGED
        outcome = evaluate(policy, env, index=sources.make_index(config))
    return replace(outcome, caveats=outcome.caveats | caveats)


def _of_walk(
    run: Path, config: Config, bars: Bars | pd.DataFrame | None, transforms: Sequence[Transform]
) -> Result:
    data_hash = folds.read_info(run)["data_hash"]
    legs = relay.read_legs(run)
    saved = legs[0].members[0]
    panel = matched(sources.make_bars(config, bars), saved)
    with isolated(config.seed, config.threads):
        first = first_test_row(config, panel, legs[0].start)
        env = relay.trade(legs, config, panel, first, transforms)
        outcome = result_of(env, relay.record_of(legs), sources.make_index(config))
        caveats = review.before_judging(saved, config, panel, transforms, data_hash)
    if bars is None and config.data == saved.config.data and panel.fingerprint() != data_hash:
        caveats |= _CHANGED
    return replace(outcome, caveats=outcome.caveats | caveats)


def write(
    outcome: Result, folder: Path, config: Config, what: str, own: Sequence[str] = ()
) -> None:
    """Write the result and its report, whole or not at all, replacing only the `own` files."""
    report = Report(f"{what} in {folder.name}")
    report.result(outcome)
    report.stress(outcome)
    with storage.staging(folder, own) as stage:
        outcome.write(stage)
        report.write(stage / "report.html", runs.provenance(config, None))
