"""The commands. Each checks its arguments, calls one workflow, and prints what that returns."""

import csv
import shlex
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
from trl_trading.evaluation.result import RESULT_FILES, Result
from trl_trading.policies.export import EXPORT_FILES
from trl_trading.progress import Display
from trl_trading.reporting.tables import (
    PERIOD_HEADINGS,
    cost_sentences,
    describe_period,
    explanation_parts,
    folds_table,
    metrics_table,
    orders_table,
    ranking_table,
    result_sentences,
    search_sentences,
    seeds_table,
    stress_sentences,
)
from trl_trading.workflows import compare as comparing
from trl_trading.workflows import explain as explaining
from trl_trading.workflows.audit import audit_findings
from trl_trading.workflows.backtest import (
    backtest_actions,
    backtest_run,
    backtest_strategy,
    write_result,
)
from trl_trading.workflows.export import export_run
from trl_trading.workflows.folds import WalkForwardConfig
from trl_trading.workflows.inspect import inspect_episode
from trl_trading.workflows.live import (
    OrderTicket,
    advance_paper_account,
    next_orders,
    orders_folder,
    write_orders,
)
from trl_trading.workflows.train import TrainingOutcome, train_run
from trl_trading.workflows.walkforward import (
    WalkForwardOutcome,
    candidate_node,
    resume_folder,
    run_walkforward,
)

_SHOWN_CONFIGS = 20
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
        write_result(result, folder, config, "Back-test")
    _print_result("Back-test", result)
    _print_wrote(folder)


def explain(config: Config, run: str | None, period: str) -> None:
    saved = _open_policy(run)
    with output_folder(config, "explain", explaining.FILES) as folder:
        found = explaining.explain_run(saved, config, period)
        explaining.write_explanation(found, folder, config, Path(str(run)))
    for part in explanation_parts(found):
        console.say(f"\n{part}") if isinstance(part, str) else console.table(part)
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
    _print_result("The whole episode", found.result)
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
        found = comparing.compare_runs(
            [Path(n).expanduser() for n in names or [runs]], folder, retest
        )
    console.say("Validation Sharpe ratios, over each config's seeds:")
    console.table(ranking_table(found).head(_SHOWN_CONFIGS))
    if found.unfinished:
        console.say(f"Unfinished or damaged, but counted as trials: {', '.join(found.unfinished)}.")
    console.say("\n".join(search_sentences(found)))
    console.say(f"\nThe test period of {found.runs['config'][0]}{retest or ''}:")
    console.table(seeds_table(found))
    best = shlex.quote(f"run={found.best_run}")
    console.say(f"\n{found.verdict}\n\nThe pick's best run on validation, for `orders`: {best}")
    console.say(f"Wrote {folder}. Open {folder / 'report.html'}.")


def orders(config: Config, run: str | None, holdings: str | None, account: str | None) -> None:
    saved = _open_policy(run)
    folder = orders_folder(config)
    ticket = next_orders(saved, config, _path(holdings), _path(account))
    _print_orders(ticket)
    console.say(f"Wrote {write_orders(ticket, folder)}.")


def paper(config: Config, run: str | None, account: str | None, start: str | None) -> None:
    saved = _open_policy(run)
    if (path := _path(account)) is None:
        raise UserError("Name the account's file, as in account=paper.db.")
    ticket, result = advance_paper_account(saved, config, path, start)
    _print_orders(ticket)
    if result is not None:
        if len(result.equity) > 1:
            _print_result("Since its start", result)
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
    if isinstance(outcome, WalkForwardOutcome):
        console.table(folds_table(outcome.folds))
        _print_result("Walk-forward", outcome.result)
    else:
        if outcome.selection is not None:
            console.say(outcome.selection)
        for name, result in outcome.results.items():
            _print_result(PERIOD_HEADINGS[name], result)
    _print_wrote(outcome.folder)


def _print_result(heading: str, result: Result | str) -> None:
    if isinstance(result, str):
        return console.say(f"{heading}: {result}")
    console.say(f"\n{heading}: {describe_period(result)}")
    console.table(metrics_table(result))
    console.say(
        "\n".join([*cost_sentences(result), *result_sentences(result), *stress_sentences(result)])
    )
    if result.stress is not None:
        console.say(f"\n{result.verdict}")


def _print_orders(ticket: OrderTicket) -> None:
    console.say("\n".join(ticket.notes))
    has_orders = ticket.orders["quantity"].any()
    console.say(f"Orders, to fill {ticket.fills}:" if has_orders else "There are no orders.")
    if len(table := orders_table(ticket.orders)):
        console.table(table)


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
