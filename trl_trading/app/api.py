"""The `tt.*` functions that take overrides or print: each composes a config for one workflow."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pandas as pd
from torchrl.envs import Transform

from trl_trading import progress
from trl_trading.app.commands import print_training
from trl_trading.app.compose import compose_saved
from trl_trading.app.console import Terminal
from trl_trading.app.overrides import check_keys, key_of
from trl_trading.artifacts.run import Run
from trl_trading.config.schema import Config
from trl_trading.data.bars import Bars
from trl_trading.envs.transformed import untrained_clones
from trl_trading.errors import UserError
from trl_trading.evaluation.result import Result
from trl_trading.progress import Display
from trl_trading.workflows.backtest import backtest_run, optional_output, write_result
from trl_trading.workflows.train import train_run
from trl_trading.workflows.walkforward import resume_folder


def train(
    cfg: Mapping[Any, Any] | Config,
    *,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
    quiet: bool = False,
) -> Run:
    """Train, back-test on the validation and test periods, and write a run folder.

    Args:
        bars: data to use instead of the config's. The run folder keeps a copy.
        transforms: appended to the config's. Pass them again to use the run in another process.
        quiet: print nothing.
    """
    untrained = untrained_clones(transforms)
    with _display(quiet):
        outcome = train_run(Config.of(cfg), bars, transforms)
    if not quiet:
        print_training(outcome)
    return Run(outcome.folder, untrained)


def resume(
    run: str | os.PathLike[str],
    *overrides: str,
    transforms: Sequence[Transform] | None = None,
    quiet: bool = False,
) -> Run:
    """Continue a run from its newest checkpoint, to its own budget or to a larger "frames=N".

    Args:
        transforms: the transforms passed to `train`. A `Run` from `train` has them already.
    """
    config, folder = compose_saved(run, overrides), Path(run).expanduser()
    if config.out is not None:
        raise UserError("A run is resumed in place, so out has no effect. Leave it out.")
    untrained = untrained_clones(_transforms_of(run, transforms))
    with _display(quiet):
        outcome = resume_folder(folder, config, untrained_clones(untrained))
    if not quiet:
        print_training(outcome)
    return Run(folder, untrained)


def backtest(
    run: str | os.PathLike[str],
    *overrides: str,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] | None = None,
) -> Result:
    """Back-test a saved policy from the start of its test period, beside the baselines.

    In a walk-forward's folder, each fold's policy trades its own window again.

    Args:
        overrides: as on the command line, such as "env.fee=0.002". "out=..." saves the result.
        bars: data to use instead of the run's.
        transforms: the transforms passed to `train`. A `Run` from `train` has them already.
    """
    check_keys("backtest run=", map(key_of, overrides))
    config = compose_saved(run, overrides)
    with optional_output(config) as folder:
        result = backtest_run(Path(run), config, bars, _transforms_of(run, transforms))
        if folder is not None:
            write_result(result, folder, config, "Back-test")
    return result


def _display(quiet: bool) -> AbstractContextManager[None]:
    return progress.showing(Display() if quiet else Terminal())


def _transforms_of(
    run: str | os.PathLike[str], given: Sequence[Transform] | None
) -> Sequence[Transform]:
    if given is None and isinstance(run, Run):
        return run.transforms
    return given or ()
