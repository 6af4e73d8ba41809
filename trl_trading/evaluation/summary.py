"""A result in words and formatted figures, for the terminal and the report alike."""

import math

import pandas as pd

from trl_trading.evaluation.result import AGENT, Result

_COLUMNS = {
    "total_return": ("Total return", "{:+,.1%}"),
    "annual_return": ("Annual return", "{:+,.1%}"),
    "volatility": ("Volatility", "{:.1%}"),
    "sharpe": ("Sharpe", "{:.2f}"),
    "max_drawdown": ("Max drawdown", "{:.1%}"),
    "turnover": ("Turnover a year", "{:,.1f}"),
    "costs": ("Costs", "{:,.0f}"),
}


def figures(result: Result) -> pd.DataFrame:
    """The metrics as text, under headings."""

    def show(value: float, style: str) -> str:
        if math.isnan(value):
            return "n/a"
        if abs(value) >= (1e4 if "%" in style else 1e9):
            return f"{value:.1e}{'x' * ('%' in style)}"
        return style.format(value)

    return pd.DataFrame(
        {
            heading: [show(value, style) for value in result.metrics[name]]
            for name, (heading, style) in _COLUMNS.items()
        },
        result.metrics.index,
    )


def span(result: Result) -> str:
    first, last = result.equity.index[[0, -1]].astype(str)
    return f"{first} to {last}, {len(result.equity):,} bars at {result.bars_per_year:,.0f} a year"


def remarks(result: Result) -> list[str]:
    """What a reader should take from the table, and what it does not show."""
    total = result.metrics["total_return"]
    if result.trades.empty:
        said = ["The agent never traded."]
    else:
        lead = total[AGENT] - total["buy_and_hold"]
        outcome = "level with" if abs(lead) < 5e-5 else "ahead of" if lead > 0 else "behind"
        caveat = " One period cannot tell skill from luck." * (outcome == "ahead of")
        fills = f"{len(result.trades):,} fill{'s' * (len(result.trades) != 1)}"
        said = [f"The agent ended {outcome} buy-and-hold, after {fills}.{caveat}"]
    cut = result.trades["reason"][result.trades["reason"] != "order"]
    for what, reasons in ("Cut or forced", cut), ("Not filled", result.unfilled["reason"]):
        if len(reasons):
            counts = ", ".join(f"{n:,} {why}" for why, n in reasons.value_counts().items())
            said.append(f"{what}: {counts}.")
    return said
