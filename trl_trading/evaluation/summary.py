"""A result in words and formatted figures, for the terminal and the report alike."""

import math
from typing import Any

import pandas as pd

from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.stats.metrics import FEWEST_RETURNS, FEWEST_YEARS

MAIN = {
    "total_return": ("Total return", "{:+z,.1%}"),
    "annual_return": ("Annual return", "{:+z,.1%}"),
    "volatility": ("Volatility", "{:.1%}"),
    "sharpe": ("Sharpe", "{:z.2f}"),
    "max_drawdown": ("Max drawdown", "{:.1%}"),
    "turnover": ("Turnover a year", "{:,.1f}"),
    "costs": ("Costs", "{:,.0f}"),
}
MORE = {
    "sortino": ("Sortino", "{:z.2f}"),
    "calmar": ("Calmar", "{:z.2f}"),
    "alpha": ("Alpha", "{:+z,.1%}"),
    "beta": ("Beta", "{:z.2f}"),
    "exposure": ("Exposure", "{:.0%}"),
    "round_trips": ("Round trips", "{:,.0f}"),
    "win_rate": ("Won", "{:.0%}"),
    "mean_profit": ("Mean profit", "{:+z,.0f}"),
    "profit_factor": ("Profit factor", "{:.2f}"),
    "mean_bars_held": ("Bars held", "{:,.0f}"),
}
BY_PART = {
    "bars": ("Bars", "{:,.0f}"),
    AGENT: ("Agent", "{:+z,.1%}"),
    MARKET: ("Buy-and-hold", "{:+z,.1%}"),
    "edge": ("Edge a year", "{:+z,.1%}"),
}
_YEARLY_RETURNS = ("annual_return", "alpha", "calmar")


def show(value: float | None, style: str) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    if abs(value) >= (1e4 if "%" in style else 1e9):
        return f"{value:.1e}{'x' * ('%' in style)}"
    if style.endswith(".1%}") and 1e-6 <= abs(value) < 5e-4:  # which would be rounded to nothing
        return f"{100 * value:{'+' if '+' in style else ''}.1g}%"
    return style.format(value)


def fitting(columns: dict[str, tuple[str, str]], years: float) -> dict[str, tuple[str, str]]:
    """`columns` for a period of so many years. A short one shows no return as a yearly figure."""
    return {k: v for k, v in columns.items() if years >= FEWEST_YEARS or k not in _YEARLY_RETURNS}


def formatted(table: pd.DataFrame, columns: dict[str, tuple[str, str]]) -> pd.DataFrame:
    """Numbers as text. `columns` has a heading and a style for each column to show."""
    cells = {head: [show(v, style) for v in table[name]] for name, (head, style) in columns.items()}
    return pd.DataFrame(cells, table.index)


def figures(result: Result, columns: dict[str, tuple[str, str]] = MAIN) -> pd.DataFrame:
    table = result.metrics.copy()
    if stress := _stress_to_tell(result):
        table.loc["random (median)"] = pd.Series(stress["random"]["median"], dtype=float)
    return formatted(table, fitting(columns, result.years))


def by_part(result: Result, parts: dict[str, dict[str, float | None]]) -> pd.DataFrame:
    """A table of `stress.json`, such as that by year."""
    table = pd.DataFrame.from_dict(parts, orient="index", dtype=float)
    table["edge"] = table["edge"].where(table["bars"] >= FEWEST_YEARS * result.bars_per_year)
    return formatted(table, {k: v for k, v in BY_PART.items() if table[k].notna().any()})


def span(result: Result) -> str:
    first, last = result.equity.index[[0, -1]].astype(str)
    if first == last:
        return f"One bar, {first}"
    return f"{first} to {last}, {len(result.equity):,} bars at {result.bars_per_year:,.0f} a year"


def remarks(result: Result) -> list[str]:
    """What a reader should take from the table, and what it does not show."""
    total = result.metrics["total_return"]
    if result.trades.empty:
        said = ["The agent never traded."]
    else:
        lead = total[AGENT] - total[MARKET]
        outcome = "level with" if abs(lead) < 5e-5 else "ahead of" if lead > 0 else "behind"
        fills = f"{len(result.trades):,} fill{'s' * (len(result.trades) != 1)}"
        said = [f"The agent ended {outcome} buy-and-hold, after {fills}."]
    if (stress := _stress_to_tell(result)) and stress["tracks_buy_and_hold"]:
        beta = show(result.metrics["beta"][AGENT], "{:.2f}")
        said.append(f"It is only buy-and-hold in disguise, at {beta} times the size.")
    cut = result.trades["reason"][result.trades["reason"] != "order"]
    for what, reasons in ("Cut or forced", cut), ("Not filled", result.unfilled["reason"]):
        if len(reasons):
            counts = ", ".join(f"{n:,} {why}" for why, n in reasons.value_counts().items())
            said.append(f"{what}: {counts}.")
    return said


def stresses(result: Result) -> list[str]:
    if not (stress := _stress_to_tell(result)):
        return []
    edge, random = result.metrics["alpha"][AGENT], stress["random"]
    scale, unit = (result.years, "in all") if result.is_short else (1, "a year")
    now, late = (show(v and v * scale, "{:+z,.1%}") for v in (edge, stress["edge_one_bar_later"]))
    said = [
        f"Its Sharpe ratio beats {random['beaten']} of {random['count']} random policies with "
        "about its turnover and exposure.",
        f"Filled one bar later, the edge goes from {now} to {late} {unit}.",
    ]
    if random["median"]["turnover"] < 0.75 * result.metrics["turnover"][AGENT]:
        said = [
            "Many of its trades open and close within a bar, which the random and the late "
            "accounts cannot copy, so their figures are no fair match."
        ]
    if stress["extra_fee"] is None:
        return [*said, "There is no edge for higher fees or impact to take away."]
    if (fee := stress["break_even_fee"]) is None:
        said.append(f"The edge vanishes if fees rise by {stress['extra_fee']:.2g}.")
    else:
        said.append(f"The edge vanishes at a fee of {fee:.3g}.")
    if (capital := stress["break_even_capital"]) is None:
        return [*said, "The capital at which impact would eat it is unknown: that needs volume."]
    return [*said, f"Impact would eat it at a capital of about {float(f'{capital:.2g}'):,.0f}."]


def _stress_to_tell(result: Result) -> dict[str, Any] | None:
    """The stress figures, if they have enough behind them."""
    return None if result.trades.empty or len(result.excess) < FEWEST_RETURNS else result.stress
