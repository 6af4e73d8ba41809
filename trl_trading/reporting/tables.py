"""A result's figures as formatted tables, with the meaning of each column."""

import calendar
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trl_trading import stats
from trl_trading.data import clock
from trl_trading.evaluation.comparison import Comparison
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.reporting.blocks import Span, Table
from trl_trading.stats.metrics import MIN_RETURNS, MIN_YEARS


class MetricColumn(NamedTuple):
    heading: str
    style: str
    meaning: str = ""


Columns = Mapping[str, MetricColumn]
RETURN = "{:+z,.1%}"
MAIN_COLUMNS = {
    "total_return": MetricColumn("Total return", RETURN, "the change in equity, after all costs"),
    "sharpe": MetricColumn(
        "Sharpe", "{:z.2f}", "the yearly return above the cash rate, over volatility"
    ),
    "max_drawdown": MetricColumn("Max drawdown", "{:.1%}", "the largest fall from a peak"),
    "annual_return": MetricColumn(
        "Annual return", RETURN, "the total return as a compound yearly rate"
    ),
    "volatility": MetricColumn(
        "Volatility", "{:.1%}", "the annualised standard deviation of returns"
    ),
    "turnover": MetricColumn(
        "Turnover", "{:,.1f}", "value bought plus value sold a year, over equity"
    ),
    "cost_share": MetricColumn(
        "Costs", "{:.1%}", "fees, spread and impact, over the starting capital"
    ),
}
EXTRA_COLUMNS = {
    "sortino": MetricColumn(
        "Sortino", "{:z.2f}", "the Sharpe ratio, with downside deviation as risk"
    ),
    "calmar": MetricColumn("Calmar", "{:z.2f}", "the annual return over the max drawdown"),
    "expected_shortfall": MetricColumn(
        "Expected shortfall", "{:z.2%}", "the mean loss of the worst 5% of bars"
    ),
    "alpha": MetricColumn("Alpha", RETURN, "the yearly return beyond what beta explains"),
    "beta": MetricColumn(
        "Beta", "{:z.2f}", "the slope of the returns against those of buy-and-hold"
    ),
    "exposure": MetricColumn(
        "Gross exposure", "{:.0%}", "mean long plus short positions, over equity"
    ),
    "net_exposure": MetricColumn(
        "Net exposure", "{:z.0%}", "mean long less short positions, over equity"
    ),
}
_TRIP_COLUMNS = {
    "round_trips": MetricColumn(
        "Round trips", "{:,.0f}", "positions, each from opening to closing"
    ),
    "win_rate": MetricColumn(
        "Win rate", "{:.0%}", "the share of round trips that gained, after costs"
    ),
    "mean_profit": MetricColumn(
        "Mean profit", "{:+z,.0f}", "of a round trip, in the account's currency"
    ),
    "profit_factor": MetricColumn(
        "Profit factor", "{:.2f}", "the round trips' gains over their losses"
    ),
    "mean_bars_held": MetricColumn("Bars held", "{:,.0f}", "the mean length of a round trip"),
}
_BREAKDOWN_COLUMNS = {
    "bars": MetricColumn("Bars", "{:,.0f}"),
    AGENT: MetricColumn("Agent", RETURN, "the agent's return over those bars"),
    MARKET: MetricColumn("Buy-and-hold", RETURN, "buy-and-hold's return over those bars"),
    "edge": MetricColumn("Alpha a year", RETURN, "given for half a year or more"),
}
LIMIT_PRICE = MetricColumn("Limit", "{:,.10g}", "the worst price to accept; n/a is a market order")
_ORDER_COLUMNS = {
    "quantity": MetricColumn("Buy (+) or sell", "{:+z,.6g}", "the units to trade"),
    "limit_price": LIMIT_PRICE,
    "price": MetricColumn("Last price", "{:,.6g}"),
    "cost": MetricColumn("Estimated cost", "{:,.2f}", "fees, spread and impact at the last price"),
    "held": MetricColumn("Held", "{:z,.6g}", "the units held now; negative is short"),
    "weight": MetricColumn("Weight", "{:z.1%}", "the position's value over equity, now"),
    "target_weight": MetricColumn("Target", "{:z.1%}", "the weight that the policy wants"),
    "stop": MetricColumn("Stop-loss", "{:.1%}"),
    "take": MetricColumn("Take-profit", "{:.1%}"),
}
_REASONS = {  # for the codes in `trades.csv`
    "order": "as ordered",
    "no_price": "no price on that bar",
    "no_short": "short sales not allowed",
    "cash": "not enough cash",
    "leverage": "not enough buying power",
    "volume": "too little volume",
    "lot_size": "rounded to whole lots",
    "min_trade": "below the minimum trade",
    "no_trade_band": "within the no-trade band",
    "weight_limit": "cut to the weight limit",
    "volatility_target": "scaled to the volatility target",
    "turnover_cap": "cut to the turnover cap",
    "cooldown": "too soon after a stop-loss",
    "max_net": "cut to the net exposure limit",
    "max_beta": "cut to the beta limit",
    "max_group": "cut to a group's limit",
    "limit_price": "limit price not reached",
    "stop_loss": "stop-loss",
    "take_profit": "take-profit",
    "liquidation": "margin call",
    "day_end": "closed at the day's end",
    "turbulence": "closed in a turbulent market",
    "drawdown": "closed at the drawdown limit",
    "profit_target": "closed at the profit target",
    "ruin": "bankrupt",
    "universe": "left the universe",
}
_YEARLY_RETURNS = ("annual_return", "alpha", "calmar")
_YEARLY_RISKS = ("volatility", "sharpe", "sortino", "calmar")
_MIN_TRIPS = 20
_MAX_FILLS_A_TRIP = 100  # beyond which the agent rebalances, and hardly ever closes a position
_TERMINAL_CONFIGS = 20


def plain_reason(code: str) -> str:
    return _REASONS.get(code, code)


def format_value(value: float | None, style: str) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    if abs(value) >= (1e4 if "%" in style else 1e9):
        return f"{value:.1e}x" if "%" in style else f"{value:.1e}"
    if style.endswith(".1%}") and 1e-6 <= abs(value) < 5e-4:  # else it would round to 0.0%
        return f"{100 * value:{'+' if '+' in style else ''}.1g}%"
    return style.format(value)


def format_table(values: pd.DataFrame, columns: Columns, **words: Any) -> Table:
    """Format the `columns` of `values`. `words` are further columns, which are text already."""
    values = values.reindex(columns=list(columns))  # a stored result may lack a newer metric
    cells = {c.heading: [format_value(v, c.style) for v in values[k]] for k, c in columns.items()}
    meanings = {each.heading: each.meaning for each in columns.values() if each.meaning}
    return Table(pd.DataFrame(cells, values.index).assign(**words), meanings)


def plain_table(values: pd.DataFrame) -> Table:
    """Format figures of any unit, under their own names."""
    return format_table(values, {str(name): plain_column(str(name)) for name in values})


def plain_column(name: str) -> MetricColumn:
    return MetricColumn(name.replace("_", " ").capitalize(), "{:z,.4g}")


def _for_length(columns: Columns, years: float, returns: int) -> Columns:
    """Drop the annualised figures that the period is too short for."""
    hidden = _YEARLY_RETURNS * int(years < MIN_YEARS) + _YEARLY_RISKS * int(returns < MIN_RETURNS)
    return {name: column for name, column in columns.items() if name not in hidden}


def metrics_table(result: Result, columns: Columns = MAIN_COLUMNS) -> Table:
    table = result.metrics.copy()
    if stress := reportable_stress(result):
        table.loc["random (median)"] = pd.Series(stress["random"]["median"], dtype=float)
    table["cost_share"] = table["costs"] / result.equity[AGENT].iloc[0]
    shown = _for_length(columns, result.years, len(result.excess))
    return format_table(table.reindex(columns=list(columns)), shown)


def reportable_stress(result: Result) -> dict[str, Any] | None:
    """Return the stress figures, or None if there were no trades or too few returns."""
    return None if result.trades.empty or len(result.excess) < MIN_RETURNS else result.stress


def round_trips_table(result: Result) -> Table | None:
    """Format the agent's round trips; None if they are too few to describe its trading."""
    trips = result.metrics["round_trips"][AGENT]
    if trips < max(_MIN_TRIPS, len(result.trades) / _MAX_FILLS_A_TRIP):
        return None
    return format_table(result.metrics.loc[[AGENT]], _TRIP_COLUMNS)


def breakdown_table(result: Result, parts: dict[str, dict[str, float | None]]) -> Table:
    """Format a breakdown from `stress.json`, such as the one by year."""
    table = pd.DataFrame.from_dict(parts, orient="index", dtype=float)
    table["edge"] = table["edge"].where(table["bars"] >= MIN_YEARS * result.bars_per_year)
    columns = {k: v for k, v in _BREAKDOWN_COLUMNS.items() if table[k].notna().any()}
    return format_table(table, columns)


def months_table(equity: pd.Series) -> Table:
    """Format the return of each calendar month, in a row for each year."""
    times = pd.DatetimeIndex(equity.index[1:])
    growth = pd.Series(1 + stats.simple_returns(equity.to_numpy()))
    months = (growth.groupby([times.year, times.month]).prod() - 1).unstack()
    months = months.reindex(columns=range(1, 13)).rename_axis(None)
    months.columns = pd.Index(calendar.month_abbr[1:])
    cells = months.map(lambda value: "" if np.isnan(value) else format_value(value, RETURN))
    return Table(cells, shades=months.fillna(0.0) / (np.nanmax(months.abs()) or 1.0))


def fold_spans(folds: pd.DataFrame, times: pd.Index) -> list[Span]:
    """Return the part of `times` that each row of `folds.csv` traded, if any."""
    if folds.empty:
        return []
    starts = pd.to_datetime(folds["test_start"].dropna(), format="ISO8601")
    starts = starts.clip(times[0], times[-1])
    spans = zip(starts.index, starts, [*starts[1:], times[-1]], strict=True)
    return [Span(f"fold {n}", a, b, str(folds["chosen"][n])) for n, a, b in spans if a < b]


def folds_table(folds: pd.DataFrame, equity: pd.DataFrame) -> Table:
    """Format `folds.csv`, with what each fold made of `equity`."""
    table = folds.set_axis(pd.Index([f"fold {number}" for number in folds.index]))
    table = table.assign(start="", end="", **{AGENT: np.nan, MARKET: np.nan})
    for name, start, end, _ in fold_spans(folds, equity.index):
        first, last = (equity[[AGENT, MARKET]][:time].iloc[-1] for time in (start, end))
        table.loc[name, [AGENT, MARKET]] = (last / first.where(first > 0) - 1).to_numpy()
        table.loc[name, ["start", "end"]] = [clock.label(start), clock.label(end)]
    columns = {name: _BREAKDOWN_COLUMNS[name] for name in (AGENT, MARKET)}
    for name in table.filter(regex="^valid_sharpe_").columns:
        heading = name.replace("valid_sharpe_", "Validation Sharpe, ")
        columns[name] = MetricColumn(heading, "{:z.2f}", "n/a if it held cash")
    figures = format_table(table, columns)
    words = {"Trades from": table["start"], "To": table["end"], "Chosen": table["chosen"]}
    meaning = {"Chosen": "the candidate that traded the fold, by its validation Sharpe ratio"}
    return Table(pd.DataFrame(words).join(figures.cells), {**meaning, **figures.meanings})


def _speed(found: Comparison) -> Columns:
    meaning = "the lowest share of the way to its target that a policy trades; at 0 it holds cash"
    is_slowed = (found.runs["speed"] < 1).any()
    return {"speed": MetricColumn("Slowed to", "{:.3g}", meaning)} if is_slowed else {}


def ranking_table(found: Comparison) -> Table:
    table = found.runs.groupby("config", sort=False)["sharpe"].agg(["count", "mean", "min", "max"])
    names = {"mean": "Mean Sharpe", "min": "Lowest", "max": "Highest"}
    columns = {name: MetricColumn(heading, "{:z.2f}") for name, heading in names.items()}
    table["speed"] = found.runs.groupby("config")["speed"].min()
    shown = format_table(
        table, {"count": MetricColumn("Seeds", "{:.0f}"), **columns, **_speed(found)}
    )
    return replace(shown, terminal_rows=_TERMINAL_CONFIGS)


def runs_table(found: Comparison, links: Mapping[str, str]) -> Table:
    runs = found.runs.set_index("run")
    columns = {"sharpe": MetricColumn("Validation Sharpe", "{:z.2f}"), **_speed(found)}
    return replace(format_table(runs, columns, Config=runs["config"]), links=links)


def seeds_table(found: Comparison, capital: float, links: Mapping[str, str]) -> Table:
    """Format the test metrics of the best config's seeds, beside the baselines."""
    table = found.test_metrics.assign(cost_share=found.test_metrics["costs"] / capital)
    length = table[["years", "returns"]].iloc[0]
    shown = _for_length(MAIN_COLUMNS | {"alpha": EXTRA_COLUMNS["alpha"]}, *length)
    cells = format_table(table, shown, Verdict=table["verdict"].fillna("").str.replace("_", " "))
    meaning = {"Verdict": "whether alpha is significantly above zero (edge) or below it (worse)"}
    return replace(cells, meanings={**cells.meanings, **meaning}, links=links)


def orders_table(orders: pd.DataFrame) -> Table:
    """Format the rows of `orders.csv` for the assets that are traded, held or wanted."""
    table = orders.set_index("asset")
    table = table[(table[["quantity", "held", "target_weight"]] != 0).any(axis="columns")]
    columns = {k: v for k, v in _ORDER_COLUMNS.items() if k in table}
    return format_table(table, columns, Note=table["reason"].replace("order", "").map(plain_reason))


def profits_table(profits: pd.DataFrame, most: int) -> Table:
    """Format the `most` largest profits and losses, then the rest and the total."""
    table = profits[profits.any(axis="columns")]
    table = table.assign(net=table["long"] + table["short"] - table["costs"])
    shown = table.loc[table["net"].abs().nlargest(most).index].sort_values("net", ascending=False)
    if len(rest := table.drop(shown.index)):
        shown.loc[f"{len(rest)} others"] = rest.sum()
    columns = {
        "long": MetricColumn("Long", "{:z,.0f}", "the price gain of long positions"),
        "short": MetricColumn("Short", "{:z,.0f}", "the price gain of short positions"),
        "costs": MetricColumn("Costs", "{:z,.0f}"),
        "net": MetricColumn("Net", "{:z,.0f}", "both gains less costs, in the account's currency"),
    }
    return format_table(pd.concat([shown, table.sum().to_frame("all").T]), columns)
