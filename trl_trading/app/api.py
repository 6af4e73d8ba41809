"""The `tt.*` functions that take overrides or print: each composes a config for one workflow."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase, Transform

from trl_trading import progress
from trl_trading.app.commands import fold_settings, print_training, retest_with
from trl_trading.app.compose import compose, compose_saved
from trl_trading.app.console import Terminal
from trl_trading.app.launch import candidate_losses, compose_command, repeatable
from trl_trading.app.overrides import check_keys, key_of
from trl_trading.app.usage import COMMANDS
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.provenance import invoked_as
from trl_trading.artifacts.result import load_result
from trl_trading.artifacts.run import Run, output_folder, saved_config
from trl_trading.config.data import make_bars
from trl_trading.config.schema import Config, literal, resolved
from trl_trading.config.strategies import GIVEN, passing
from trl_trading.data.bars import Bars
from trl_trading.envs.transformed import untrained_clones
from trl_trading.errors import UserError
from trl_trading.evaluation.comparison import Comparison
from trl_trading.evaluation.explanation import Explanation
from trl_trading.evaluation.leakage.audit import Finding
from trl_trading.evaluation.result import Result
from trl_trading.live.brokers import Broker
from trl_trading.policies.export import EXPORT_FILES
from trl_trading.progress import Display
from trl_trading.strategies import Strategy
from trl_trading.strategies.base import as_strategy
from trl_trading.training import Callback
from trl_trading.workflows import compare as comparing
from trl_trading.workflows import explain as explaining
from trl_trading.workflows import live
from trl_trading.workflows.accounts import OrderTicket
from trl_trading.workflows.audit import audit_findings
from trl_trading.workflows.backtest import (
    backtest_run,
    backtest_strategy,
    optional_output,
    write_result,
)
from trl_trading.workflows.export import export_run
from trl_trading.workflows.inspect import Inspection, inspect_episode
from trl_trading.workflows.save import save_module
from trl_trading.workflows.trade import BrokerAccount, trade_account
from trl_trading.workflows.train import train_run
from trl_trading.workflows.walkforward import resume_folder, run_walkforward

PathLike = str | os.PathLike[str]


def train(
    cfg: Mapping[Any, Any] | Config,
    *,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
    quiet: bool = False,
    callbacks: Sequence[Callback | Callable[..., object]] = (),
) -> Run:
    """Train, back-test on the validation and test periods, and write a run folder.

    Args:
        bars: data to use instead of the config's. The run folder keeps a copy.
        transforms: appended to the config's. Pass them again to use the run in another process.
        quiet: print nothing.
        callbacks: each a `training.Callback`, or a `function(trainer, row)` for each validation.
    """
    untrained = untrained_clones(transforms)
    with _display(quiet):
        outcome = train_run(Config.within(cfg), bars, transforms, callbacks)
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
    run: str | os.PathLike[str] | Strategy | Callable[..., Any] | Mapping[Any, Any],
    *overrides: str,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] | None = None,
) -> Result:
    """Back-test a saved policy from the start of its test period, beside the baselines.

    In a walk-forward's folder, each fold's policy trades its own window again. `run` can also be a
    strategy, a function from bars to weights, or a config with a `strategy`.

    Args:
        overrides: as on the command line, such as "env.fee=0.002". "out=..." saves the result.
        bars: data to use instead of the run's.
        transforms: the transforms passed to `train`. A `Run` from `train` has them already.
    """
    if not isinstance(run, str | os.PathLike):
        return _backtest_strategy(run, overrides, bars, transforms or ())
    check_keys("backtest run=", map(key_of, overrides))
    config = compose_saved(run, overrides)
    passed = _transforms_of(run, transforms)
    words = repeatable("backtest", [f"run={os.fspath(run)}", *overrides])
    with optional_output(config) as folder, invoked_as(() if passed or bars is not None else words):
        result = backtest_run(Path(run), config, bars, passed)
        if folder is not None:
            write_result(result, folder, config)
    return result


def _backtest_strategy(
    given: Any, overrides: Sequence[str], bars: Any, transforms: Sequence[Transform]
) -> Result:
    check_keys("backtest strategy=", map(key_of, overrides))
    if is_config := isinstance(given, Mapping):
        config = Config.within(given)
        if overrides or not config.strategy:
            raise UserError("Compose the config with strategy=NAME and all its other settings.")
    else:
        config = replace(Config.of(compose(*overrides)), strategy=GIVEN)
    with (
        nullcontext() if is_config else passing(as_strategy(given)),
        optional_output(config) as out,
    ):
        result = backtest_strategy(config, bars, transforms)
        if out is not None:
            write_result(result, out, config)
    return result


def explain(run: PathLike, *overrides: str) -> Explanation:
    """Say what a run's policy depends on, on validation or "period=test". "out=..." keeps that."""
    config, arguments = _with_run("explain", run, overrides)
    saved, passed = SavedPolicy.open(Path(run)), _transforms_of(run, None)
    with optional_output(config, *explaining.FILES) as folder:
        found = explaining.explain_run(saved, config, arguments["period"], passed)
        if folder is not None:
            explaining.write_explanation(found, folder, config, Path(run))
    return found


def save_run(
    policy: TensorDictModuleBase,
    env: EnvBase,
    folder: str | os.PathLike[str],
    *,
    rebuild: Callable[[], nn.Module] | str | None = None,
    curve: Sequence[dict[str, float]] | pd.DataFrame = (),
) -> Run:
    """Make a run folder from any `TensorDictModule` that was trained on `env`, and test it.

    Args:
        rebuild: for a module that cannot be traced, an importable function that builds it again.
        curve: the learning curve, such as `Trainer.curve`: rows of numbers, each with its "frames".
            The report plots "train_reward" and "valid_reward".
    """
    path = Path(folder).expanduser()
    save_module(policy, env, path, Config.of(compose()), rebuild, curve)
    return Run(path)


def walkforward(cfg: Mapping[Any, Any], *, quiet: bool = False, **settings: Any) -> Result:
    """Retrain and trade forward, fold by fold, or resume that. The result has the `folder`.

    Args:
        settings: the command's own keys, such as `test_bars=63`. They may be in `cfg` too.
    """
    node = resolved(cfg)
    own = {name: node.pop(name, usual) for name, usual in COMMANDS["walkforward"].arguments.items()}
    own |= settings
    config = Config.within(literal(node))
    if (names := own["candidates"]) is not None:
        own["candidates"] = candidate_losses(list(names), [], None)
    with _display(quiet):
        outcome = run_walkforward(config, fold_settings(config, own))
    if not quiet:
        print_training(outcome)
    if outcome is None:
        return load_result(str(config.out))
    return replace(outcome.result, folder=outcome.folder)


def compare(runs: PathLike | Sequence[PathLike], *overrides: str) -> Comparison:
    """Rank runs on validation, and judge the best config's test. "out=..." keeps the files.

    Args:
        runs: a sweep's folder, or several runs or such folders.
        overrides: other terms for that test, such as "env.fee=0.002".
    """
    config, arguments = compose_command("compare", list(overrides))
    roots = [
        Path(each).expanduser()
        for each in ([runs] if isinstance(runs, str | os.PathLike) else runs)
    ]
    with optional_output(config, *comparing.FILES) as folder, TemporaryDirectory() as scratch:
        return comparing.compare_runs(
            roots, folder or Path(scratch), retest_with(arguments["terms"])
        )[0]


def orders(run: PathLike, *overrides: str) -> pd.DataFrame:
    """Return what to trade after the newest bar, as in `orders.csv`, which "out=..." writes.

    Args:
        overrides: such as "data.path=prices.csv", and "holdings=held.csv" or "account=paper.db".
    """
    config, arguments = _with_run("orders", run, overrides)
    folder = None if config.out is None else live.orders_folder(config)
    holdings, account = (
        arguments[k] and Path(arguments[k]).expanduser() for k in ("holdings", "account")
    )
    ticket = live.next_orders(SavedPolicy.open(Path(run)), config, holdings, account)
    if folder is not None:
        live.write_orders(ticket, folder)
    return _with_notes(ticket)


def paper(run: PathLike, account: PathLike, *overrides: str) -> live.PaperAccount:
    """Advance a paper account over the bars that it has not seen. "out=..." writes its result."""
    config, arguments = _with_run("paper", run, [f"account={os.fspath(account)}", *overrides])
    saved, path = SavedPolicy.open(Path(run)), Path(account).expanduser()
    start, take_over = arguments["start"], arguments["take_over"]
    ticket, result = live.advance_paper_account(saved, config, path, start, True, take_over)
    return live.PaperAccount(_with_notes(ticket), result)


def trade(
    run: PathLike, account: PathLike, *overrides: str, broker: Broker | str | None = None
) -> BrokerAccount:
    """Reconcile with a broker, and decide on the newest bar. "send=true" sends the orders.

    Args:
        overrides: as on the command line, such as "broker=alpaca" and "max_order=5000".
        broker: an adapter or its name, in place of "broker=NAME".
    """
    named = [f"broker={broker}"] if isinstance(broker, str) else []
    config, given = _with_run("trade", run, [f"account={os.fspath(account)}", *named, *overrides])
    if broker is not None and not named:
        if given["broker"] or not isinstance(broker, Broker):
            raise UserError(
                "broker= takes an instance of Broker, in place of all broker overrides."
            )
        given["broker"] = broker
    settings = {key: value for key, value in given.items() if key not in ("run", "account")}
    saved, path = SavedPolicy.open(Path(run)), Path(account).expanduser()
    return trade_account(saved, config, path, settings, judged=True)[0]


def export(run: PathLike, folder: PathLike) -> Path:
    """Write the policy through `torch.export` and as ONNX, and return the folder."""
    config, _ = _with_run("export", run, [f"out={os.fspath(folder)}"])
    with output_folder(config, "export", EXPORT_FILES) as written:
        export_run(SavedPolicy.open(Path(run)), written)
    return written


def audit(
    cfg: Mapping[Any, Any] | PathLike,
    *,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
) -> list[Finding]:
    """Check a config's or a run's pipeline for look-ahead. A finding's `kind` may be "leak"."""
    config = saved_config(cfg) if isinstance(cfg, str | os.PathLike) else Config.within(cfg)
    passed = (*cfg.transforms, *transforms) if isinstance(cfg, Run) else transforms
    return audit_findings(config, make_bars(config, bars), passed, cuts=8)


def inspect(cfg: Mapping[Any, Any] | PathLike) -> Inspection:
    """Run a config's episode with random actions, or a run's test period, and keep every step."""
    if isinstance(cfg, str | os.PathLike):
        return inspect_episode(saved_config(cfg), Path(cfg))
    return inspect_episode(Config.within(cfg), None)


def _with_run(name: str, run: PathLike, overrides: Sequence[str]) -> tuple[Config, dict[str, Any]]:
    return compose_command(name, [f"run={os.fspath(run)}", *overrides])


def _with_notes(ticket: OrderTicket) -> pd.DataFrame:
    ticket.orders.attrs["notes"] = ticket.notes
    return ticket.orders


def _display(quiet: bool) -> AbstractContextManager[None]:
    return progress.showing(Display() if quiet else Terminal())


def _transforms_of(
    run: str | os.PathLike[str], given: Sequence[Transform] | None
) -> Sequence[Transform]:
    if given is None and isinstance(run, Run):
        return run.transforms
    return given or ()
