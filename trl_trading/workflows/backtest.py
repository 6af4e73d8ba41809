"""Back-testing a saved run, a walk-forward or a file of actions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.restore import first_test_row, match_assets, restore_for_test
from trl_trading.artifacts.run import (
    WALKFORWARD_FILE,
    Run,
    output_folder,
    provenance,
    walkforward_info,
)
from trl_trading.config.builders import make_transforms, market_env
from trl_trading.config.data import make_bars, make_index
from trl_trading.config.schema import DEFAULT_TRANSFORMS, Config
from trl_trading.data import Bars
from trl_trading.data.periods import Period
from trl_trading.envs.episodes import SequentialEpisodes
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Result, evaluate
from trl_trading.evaluation.backtest import replay_actions, result_of
from trl_trading.evaluation.result import RESULT_FILES
from trl_trading.process import isolated
from trl_trading.reporting.pages import backtest_report
from trl_trading.stats.verdict import Caveats
from trl_trading.transforms.overlays import Overlay
from trl_trading.workflows.audit import audit_before_verdict
from trl_trading.workflows.folds import combined_record, load_fold_policies, stitch_folds

_CHANGED = Caveats(("The data has changed since this run was trained.",))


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
        caveats = audit_before_verdict(saved, config, panel, transforms, data_hash)
        # A fold's hash covers only the bars before its test period.
        hashes = (each.fingerprint() for each in (panel, panel.head(env.period.start)))
        if bars is None and config.data == saved.config.data and data_hash not in (None, *hashes):
            caveats |= _CHANGED
        outcome = evaluate(policy, env, index=make_index(config))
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
        outcome = result_of(env, combined_record(fold_policies), make_index(config))
        caveats = audit_before_verdict(saved, config, panel, transforms, data_hash)
    if bars is None and config.data == saved.config.data and panel.fingerprint() != data_hash:
        caveats |= _CHANGED
    return replace(outcome, caveats=outcome.caveats | caveats)


def write_result(
    outcome: Result, folder: Path, config: Config, what: str, own: Sequence[str] = ()
) -> None:
    """Write the result and its report, atomically, replacing only the `own` files."""
    report = backtest_report(f"{what} in {folder.name}", outcome)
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
        return replay_actions(path, env, make_index(config))
