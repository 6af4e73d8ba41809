"""Showing a walk-forward."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from trl_trading.app.work.folds import home
from trl_trading.evaluation import Result, charts, summary
from trl_trading.evaluation.report import Report


def write_report(
    folder: Path, stage: Path, result: Result, table: pd.DataFrame, facts: Mapping[str, str]
) -> None:
    """`table` is the content of `folds.csv`, and `facts` what it takes to reproduce it."""
    report = Report(f"Walk-forward in {folder.name}")
    starts = pd.to_datetime(table["test_start"].dropna())
    report.result(result, {f"fold {number}": time for number, time in starts.items()})
    report.heading("Folds")
    report.text("The last fold has traded nothing yet. Its policy is the one that is saved.")
    report.table(shown(table))
    report.heading("Learning curves of the policies that were chosen")
    chosen = enumerate(table["chosen"].str.split("+"))
    homes = [home(folder, number, name) for number, names in chosen for name in names]
    report.chart(charts.learning([pd.read_csv(each / "curve.csv") for each in homes]))
    report.stress(result)
    report.write(stage / "report.html", facts)


def shown(table: pd.DataFrame) -> pd.DataFrame:
    sharpes = [name for name in table.columns if name.startswith("valid_sharpe_")]
    styles = {c: (c.replace("valid_sharpe_", "Validation Sharpe, "), "{:.2f}") for c in sharpes}
    styles |= {f"return_{name}": summary.BY_PART[name] for name in ("agent", "buy_and_hold")}
    words = pd.DataFrame(
        {"Trades from": table["test_start"].fillna("next"), "Chosen": table["chosen"]}
    )
    return words.join(summary.formatted(table, styles))
