"""What the report of each command shows."""

from collections.abc import Mapping, Sequence

import pandas as pd

from trl_trading.evaluation.baselines import INDEX
from trl_trading.evaluation.comparison import Comparison
from trl_trading.evaluation.explanation import Explanation
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.options import counted
from trl_trading.reporting import charts
from trl_trading.reporting.report import Report
from trl_trading.reporting.tables import (
    PERIOD_HEADINGS,
    describe_period,
    folds_table,
    metrics_table,
    ranking_table,
    search_sentences,
    seeds_table,
)


def training_report(
    title: str,
    valid: Result | str,
    test: Result | str,
    curve: pd.DataFrame,
    kept_at: int | None,
    explanation: Explanation | None = None,
) -> Report:
    """Build a run's report. On a gymnasium env, `valid` and `test` are sentences."""
    report = Report(title)
    if isinstance(test, Result) and isinstance(valid, Result):
        report.result(test, validation=valid)
        report.heading(PERIOD_HEADINGS["valid"])
        report.text(f"{describe_period(valid)}.")
        report.table(metrics_table(valid))
    else:
        report.text(f"Test: {test}", f"Validation: {valid}")
    if explanation is not None:
        report.heading("Why it trades")
        report.explanation(explanation)
    if len(curve) > 1 or "valid_reward" in curve:
        report.heading("Learning curve")
        report.chart(charts.learning([curve], kept_at))
    if isinstance(test, Result):
        report.stress(test)
    return report


def explanation_report(title: str, found: Explanation) -> Report:
    report = Report(title)
    report.explanation(found, most=60)
    return report


def backtest_report(title: str, result: Result) -> Report:
    report = Report(title)
    report.result(result)
    report.stress(result)
    return report


def walkforward_report(
    title: str, result: Result, folds: pd.DataFrame, curves: Sequence[pd.DataFrame]
) -> Report:
    """Build a walk-forward's report, from `folds.csv` and the chosen policies' learning curves."""
    report = Report(title)
    starts = pd.to_datetime(folds["test_start"].dropna())
    report.result(result, {f"fold {number}": time for number, time in starts.items()})
    report.heading("Folds")
    report.text("The last fold has traded nothing yet. Its policy is the one that is saved.")
    report.table(folds_table(folds))
    report.heading("Learning curves of the policies that were chosen")
    report.chart(charts.learning(curves))
    report.stress(result)
    return report


def comparison_report(
    title: str,
    found: Comparison,
    equities: Mapping[str, pd.DataFrame],
    curves: Sequence[pd.DataFrame],
) -> Report:
    """Build a comparison's report, from the best config's test equities and learning curves."""
    report = Report(title)
    report.verdict(found.verdict)
    report.text(
        f"That is one test of {found.runs['config'][0]}, which was picked on validation alone, "
        f"averaged over {counted(len(equities), 'seed')}. Each run's own report has its "
        "weights, trades, costs and stress."
    )
    agents = pd.DataFrame({name: equity[AGENT] for name, equity in equities.items()})
    markets = next(iter(equities.values())).filter([MARKET, INDEX])
    report.chart(charts.seeds(agents, markets))
    report.table(seeds_table(found))
    mean = agents.mean(axis="columns")
    report.drawdown_and_months(pd.DataFrame({"mean": mean, MARKET: markets[MARKET]}))
    report.heading("The search, on validation")
    report.text(*search_sentences(found))
    report.chart(charts.trials(found.runs))
    report.table(ranking_table(found))
    report.heading("Learning curves of the pick")
    report.chart(charts.learning(curves))
    return report
