"""The parts that several kinds of report share: a result, an account's orders, an explanation."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from trl_trading.evaluation.explanation import Explanation
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.reporting import charts, sentences, tables
from trl_trading.reporting.blocks import Block, KeyFigures, Notice, Section, Text, Timeline
from trl_trading.reporting.tables import RETURN, MetricColumn, format_value
from trl_trading.stats.metrics import MIN_RETURNS, MIN_YEARS
from trl_trading.stats.verdict import Verdict
from trl_trading.utils.options import counted

_CHARTED = 5  # returns, from which a page starts with a chart


def headline(
    verdict: Verdict, own: pd.Series, market: pd.Series, equity: pd.DataFrame, years: float
) -> list[Block]:
    """Describe the verdict, and the main metrics of the agent and of buy-and-hold.

    Args:
        equity: the agent's, and then buy-and-hold's.
    """
    returns = len(equity) - 1
    scale, name = (1, "Alpha a year") if years >= MIN_YEARS else (years, "Alpha in all")
    figures = {
        "Total return": format_value(own["total_return"], RETURN),
        "Buy-and-hold's return": format_value(market["total_return"], RETURN),
        name: format_value(verdict.edge and verdict.edge * scale, RETURN),
        "Sharpe ratio": format_value(own["sharpe"] if returns >= MIN_RETURNS else None, "{:z.2f}"),
        "Max drawdown": format_value(own["max_drawdown"], "{:.1%}"),
        "Trading costs": format_value(own["costs"], "{:,.0f}"),
    }
    return [
        KeyFigures({name: text for name, text in figures.items() if text != "n/a"}),
        Notice(verdict.verdict, verdict.sentence),
        *warning_notices(verdict.other_warnings),
        *[charts.equity(equity)] * (returns >= _CHARTED),
    ]


def warning_notices(warnings: Sequence[str], is_logged: bool = False) -> list[Block]:
    return [Notice("warning", f"Warning: {each}", is_logged=is_logged) for each in warnings]


def result_headline(result: Result) -> list[Block]:
    own, market = (result.metrics.T[name] for name in (AGENT, MARKET))
    top = headline(result.verdict, own, market, result.equity[[AGENT, MARKET]], result.years)
    return [*top, *sentences.advice(result)]


def summary(heading: str, result: Result, is_preface: bool = False) -> Section:
    """Describe a period: its dates, the metrics of every account, the costs and the fills."""
    blocks: list[Block] = [Text([sentences.describe_period(result)])]
    if len(result.equity) == 1:
        return Section(heading, [*blocks, Text([result.cost_summary])], is_preface=is_preface)
    blocks.append(tables.metrics_table(result))
    blocks.append(Text([*sentences.cost_sentences(result), *sentences.result_sentences(result)]))
    return Section(heading, blocks, is_preface=is_preface)


def result_sections(heading: str, result: Result, newest_first: bool = False) -> list[Section]:
    """Describe a tested period in full."""
    if len(result.equity) == 1:
        return [summary(heading, result)]
    equity = result.equity
    equity = equity[[AGENT, MARKET, *equity.columns.drop([AGENT, MARKET])]]
    timeline = Timeline(
        equity,
        tables.fold_spans(result.folds, equity.index),
        weights=result.weights,
        prices=result.prices,
        trades=result.trades.assign(reason=result.trades["reason"].map(tables.plain_reason)),
        units=result.units,
        newest_first=newest_first,
    )
    risk: list[Block] = [
        tables.metrics_table(result, tables.EXTRA_COLUMNS),
        Text(sentences.sharpe_sentences(result)),
        *_round_trips(result),
    ]
    return [
        summary(heading, result),
        *folds_section(result.folds, equity),
        Section("Equity, holdings and trades", details=[timeline]),
        Section("Risk and trading", details=risk),
        Section("Monthly returns", details=[tables.months_table(equity[AGENT])]),
        _stress(result),
    ]


def folds_section(folds: pd.DataFrame, equity: pd.DataFrame) -> list[Section]:
    if folds.empty:
        return []
    table = tables.folds_table(folds, equity)
    blocks: list[Block] = [table]
    if not table.cells["To"].iloc[-1]:
        blocks.append(Text(["The last fold has not traded yet. Its policy is the saved one."]))
    return [Section("Folds", blocks, is_preface=True)]


def _round_trips(result: Result) -> list[Block]:
    if result.trades.empty:
        return []
    if (table := tables.round_trips_table(result)) is not None:
        return [table]
    trips = counted(int(result.metrics["round_trips"][AGENT]), "round trip")
    said = f"The agent made {trips} in {counted(len(result.trades), 'fill')}"
    said += ", counting its open positions."
    return [Text([said, "A win rate or a profit factor of so few would not describe its trading."])]


def _stress(result: Result) -> Section:
    details: list[Block] = []
    regimes = "By the volatility of buy-and-hold over the previous 20 bars, in thirds:"
    for part, caption in ("by_year", "By year:"), ("by_volatility", regimes):
        if result.stress is not None and (rows := result.stress[part]):
            details += [Text([caption]), tables.breakdown_table(result, rows)]
    said = sentences.stress_sentences(result)
    return Section("Stress tests", [Text(said)] if said else [], details)


def orders_section(orders: pd.DataFrame, fills: str, notes: Sequence[str]) -> Section:
    """Describe an account's positions and next orders, from the rows of `orders.csv`."""
    said = f"Orders, to fill {fills}:" if orders["quantity"].any() else "There are no orders."
    table = tables.orders_table(orders)
    blocks: list[Block] = [Text([*notes, said]), *([table] if len(table.cells) else [])]
    return Section("Positions and pending orders", blocks)


def explanation_blocks(found: Explanation, most: int) -> list[Block]:
    """Describe an explanation, in tables of at most `most` rows."""
    period = {"train": "training", "valid": "validation"}.get(found.period, found.period)
    blocks: list[Block] = [Text([f"On the {period} period, {found.start} to {found.end}."])]
    if len(found.importance):
        blocks.insert(0, Text(sentences.direction_sentences(found)))
        table = pd.DataFrame({"position": found.importance, "profit": found.profit_importance})
        columns: dict[Any, MetricColumn] = {
            "position": MetricColumn(
                "Change in weights", "{:.2%}", "the mean, summed over the assets"
            ),
            "profit": MetricColumn(
                "Yearly return lost", RETURN, "negative if shuffling the input helps"
            ),
        }
        horizons: Any = found.correlations.columns
        columns |= {
            h: MetricColumn(f"Rank corr., {counted(h, 'bar')}", "{:+z.3f}") for h in horizons
        }
        said = [
            "Permutation importance: what changes when an input is shuffled.",
            "The rank correlations are between the input and the return over the next bars.",
        ]
        if len(table) > most:
            said.append(f"These are the {most} most important of {len(table)} inputs.")
        blocks += [Text(said), tables.format_table(table.join(found.correlations)[:most], columns)]
    for name, profits in {"asset": found.profits, **found.groups}.items():
        caption = Text([f"Profit by {name} and side, before financing:"])
        blocks += [caption, tables.profits_table(profits, most)]
    betas = ", ".join(f"{name} {beta:z.2f}" for name, beta in found.exposures.items())
    return [*blocks, Text([f"Betas to the benchmarks: {betas}."])]


def explanation_charts(found: Explanation) -> list[Block]:
    return charts.responses(found.curves) if found.curves else []
