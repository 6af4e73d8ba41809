"""The commands. Each checks its arguments, calls one workflow, and prints what that returns."""

import csv
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading import progress
from trl_trading.app import console
from trl_trading.app.compose import compose_saved
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.run import named_folder, output_folder
from trl_trading.config.builders import make_algorithm, named_transforms
from trl_trading.config.data import make_bars
from trl_trading.config.schema import Config
from trl_trading.config.strategies import strategy_label
from trl_trading.errors import UserError
from trl_trading.evaluation.result import RESULT_FILES
from trl_trading.policies.export import EXPORT_FILES
from trl_trading.progress import Display
from trl_trading.reporting.pages import backtest_report, episode_report
from trl_trading.workflows import compare as comparing
from trl_trading.workflows import explain as explaining
from trl_trading.workflows.audit import audit_findings
from trl_trading.workflows.backtest import (
    agent_kind,
    backtest_actions,
    backtest_run,
    backtest_strategy,
    write_result,
)
from trl_trading.workflows.export import export_run
from trl_trading.workflows.folds import WalkForwardConfig
from trl_trading.workflows.inspect import inspect_episode
from trl_trading.workflows.live import (
    advance_paper_account,
    next_orders,
    orders_folder,
    write_orders,
)
from trl_trading.workflows.trade import trade_account
from trl_trading.workflows.train import TrainingOutcome, train_run
from trl_trading.workflows.walkforward import (
    WalkForwardOutcome,
    candidate_node,
    resume_folder,
    run_walkforward,
)

_SHOWN_ENTRIES = 6


def train(config: Config) -> None:
    print_training(train_run(config))


def resume(config: Config, run: str | None, jobs: int | None) -> None:
    if run is None:
        raise UserError("Say which run to resume, with run=DIR.")
    print_training(resume_folder(Path(run).expanduser(), config, jobs=jobs))


def walkforward(config: Config, **settings: Any) -> None:
    print_training(run_walkforward(config, fold_settings(config, settings)))


def sweep_job(name: str, config: Config, **settings: Any) -> None:
    """Run one job of a `train` or `walkforward` sweep, or resume it. No test period is shown."""
    folder = Path(str(config.out))
    with progress.showing(Display()):
        if name == "walkforward":
            run_walkforward(config, fold_settings(config, settings))
        elif (folder / "config.yaml").exists():
            resume_folder(folder, config)
        else:
            train_run(config)


def backtest(config: Config, run: str | None, actions: str | None) -> None:
    if (run is None) == (actions is None) and (run or not config.strategy):
        raise UserError(
            "Give either run=DIR, for a saved policy, or actions=FILE, to replay, or strategy=NAME."
        )
    with output_folder(config, "backtest", RESULT_FILES) as folder:
        if run is None and actions is None:
            result = backtest_strategy(config)
        elif run is None:
            result = backtest_actions(Path(str(actions)), config)
        else:
            result = backtest_run(Path(run), config)
        kind = agent_kind(config) if actions is None else "actions"
        source = run or actions
        subject = Path(source).resolve().name if source else strategy_label(config.strategy)
        report = backtest_report(f"Back-test of {subject}", result, kind)
        write_result(result, folder, config, report)
    console.show(report)
    _print_wrote(folder)


def explain(config: Config, run: str | None, period: str) -> None:
    saved = _open_policy(run)
    with output_folder(config, "explain", explaining.FILES) as folder:
        found = explaining.explain_run(saved, config, period)
        report = explaining.write_explanation(found, folder, config, Path(str(run)))
    console.show(report)
    _print_wrote(folder)


def inspect(config: Config, run: str | None, steps: int) -> None:
    if not isinstance(steps, int) or steps < 1:
        raise UserError(f"steps={steps} is not valid: it should be a whole number from 1.")
    found = inspect_episode(config, None if run is None else Path(run))
    who = "random actions" if run is None else "the saved policy"
    console.say(f"\nWhat the policy sees, over {len(found.decisions):,} decisions with {who}:")
    console.table(found.observations.map(lambda v: v if isinstance(v, str) else f"{v:.3g}"))
    console.say(f"\nThe first decisions, on {_abridged(list(found.result.weights.columns))}:")
    first = found.decisions[:steps]
    actions = [_abridged([f"{entry:.2g}" for entry in action]) for action in first["action"]]
    columns = {
        "reward": ("reward", "{:+.4g}"),
        "cash": ("cash after", "{:z,.2f}"),
        "equity": ("equity after", "{:,.2f}"),
    }
    shown = {head: first[name].map(style.format) for name, (head, style) in columns.items()}
    console.table(pd.DataFrame({"action": actions, **shown}, first.index))
    orders = found.orders[found.orders["decision"] < steps].drop(columns="decision")
    console.say("\nTheir orders:" if len(orders) else "\nThey placed no orders.")
    if len(orders):
        console.table(orders.map(lambda v: v if isinstance(v, str) else f"{v + 0:,.6g}"))
    console.show(episode_report(found.result))
    if config.out is not None:
        console.say(f"\nWrote {named_folder(config)}.")


def audit(config: Config, run: str | None) -> int:
    findings = audit_findings(config, make_bars(config), (), cuts=8)
    for finding in findings:
        console.say(f"{finding.kind.capitalize()}: {finding.message}")
    if any(finding.kind == "leak" for finding in findings):
        return 1
    parts = [*named_transforms(config), *(["strategy"] if config.strategy else ())]
    console.say(f"No look-ahead found in env, {', '.join(parts)}.")
    return 0


def compare(config: Config, runs: str | None, terms: list[str]) -> None:
    """Compare runs. `terms` are the overrides under which the best config is tested again."""
    if not runs:
        raise UserError("Say which runs to compare, with runs=DIR.")
    is_list = runs.startswith("[") and runs.endswith("]") and not Path(runs).exists()
    names = next(csv.reader([runs[1:-1]], skipinitialspace=True)) if is_list else []
    retest = retest_with(terms)
    with output_folder(config, "compare", comparing.FILES) as folder:
        _, report = comparing.compare_runs(
            [Path(n).expanduser() for n in names or [runs]], folder, retest
        )
    console.show(report)
    _print_wrote(folder)


def orders(config: Config, run: str | None, holdings: str | None, account: str | None) -> None:
    saved = _open_policy(run)
    folder = orders_folder(config)
    ticket = next_orders(saved, config, _path(holdings), _path(account))
    console.show(ticket.report(config))
    console.say(f"Wrote {write_orders(ticket, folder)}.")


def paper(
    config: Config, run: str | None, account: str | None, start: str | None, take_over: bool
) -> None:
    saved = _open_policy(run)
    if (path := _path(account)) is None:
        raise UserError("Name the account's file, as in account=paper.db.")
    ticket, result = advance_paper_account(saved, config, path, start, take_over=take_over)
    console.show(ticket.report(config, result))
    if result is not None:
        _print_wrote(named_folder(config))


def trade(config: Config, run: str | None, account: str | None, **settings: Any) -> None:
    saved = _open_policy(run)
    if (path := _path(account)) is None:
        raise UserError("Name the account's file, as in account=live.db.")
    found, report = trade_account(saved, config, path, settings)
    console.show(report)
    if found.result is not None:
        _print_wrote(named_folder(config))


def export(config: Config, run: str | None) -> None:
    saved = _open_policy(run)
    with output_folder(config, "export", EXPORT_FILES) as folder:
        policy = export_run(saved, folder)
    console.say(f"Inputs: {', '.join(policy.inputs)}. Outputs: {', '.join(policy.outputs)}.")
    console.say(f"Wrote {', '.join(EXPORT_FILES)} in {folder}.")


def print_training(outcome: TrainingOutcome | WalkForwardOutcome | None) -> None:
    """Print the outcome of a training or a walk-forward. None means it was already finished."""
    if outcome is None:
        return
    if outcome.report is not None:
        console.show(outcome.report)
    _print_wrote(outcome.folder)


def _print_wrote(folder: Path) -> None:
    console.say(f"\nWrote {folder}. Open {folder / 'report.html'}.")


def retest_with(terms: list[str]) -> comparing.Retest | None:
    return comparing.Retest(terms, lambda run: compose_saved(run, terms)) if terms else None


def fold_settings(config: Config, settings: dict[str, Any]) -> WalkForwardConfig:
    if not settings["candidates"]:
        name = strategy_label(config.strategy) if config.strategy else make_algorithm(config).name
        settings["candidates"] = {name: candidate_node(config)}
    return WalkForwardConfig(**settings)


def _open_policy(run: str | None) -> SavedPolicy:
    if run is None:
        raise UserError("Say which policy to use, with run=DIR.")
    return SavedPolicy.open(run)


def _path(typed: str | None) -> Path | None:
    return None if typed is None else Path(typed).expanduser()


def _abridged(items: list[str]) -> str:
    return " ".join(items[:_SHOWN_ENTRIES]) + (" ..." if len(items) > _SHOWN_ENTRIES else "")
