"""What the report of an execution run holds."""

from html import escape
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.evaluation.execution import CURVE, ExecutionResult
from trl_trading.evaluation.result import AGENT
from trl_trading.reporting.blocks import Block, Chart, KeyFigures, Notice, Section, Text
from trl_trading.reporting.report import Report
from trl_trading.reporting.sections import warning_notices
from trl_trading.reporting.tables import MetricColumn, format_table

_COLUMNS = {
    "tracking_error_bp": MetricColumn(
        "Tracking error, bp", "{:,.2f}", "the root mean square of the slippage before costs"
    ),
    "impact_bp": MetricColumn(
        "Impact, bp", "{:,.2f}", "the mean; it is a model, and not a measurement"
    ),
    "slippage_bp": MetricColumn(
        "Slippage, bp", "{:+z,.2f}", "the mean after costs; positive is worse than the benchmark"
    ),
}
_COLOURS = {AGENT: "#1f5fbf", CURVE: "#d9822b", "twap": "#7a7f87", "almgren_chriss": "#8e5bb5"}
_SHOWN_DAYS = 120


def execution_report(
    title: str, valid: ExecutionResult | None, test: ExecutionResult, training: Section | None
) -> Report:
    metrics, verdict = test.metrics.T, test.verdict
    figures = {}
    for name, label in ("tracking_error_bp", "tracking error"), ("impact_bp", "impact"):
        figures[label.capitalize()] = f"{metrics[AGENT][name]:,.1f} bp"
        figures[f"The volume curve's {label}"] = f"{metrics[CURVE][name]:,.1f} bp"
    top = [
        KeyFigures(figures),
        Notice(verdict.verdict, verdict.sentence),
        *warning_notices(verdict.other_warnings),
    ]
    parts = [
        Section("Test", _summary(test)),
        Section("Slippage of each order", details=_distribution(test)),
        Section("A day's schedule", details=_schedules(test)),
    ]
    if training is not None and valid is not None:
        parts += [
            training,
            Section("Validation, on which the policy was chosen", _summary(valid), is_preface=True),
        ]
    return Report(title, top, parts)


def child_orders_report(orders: pd.DataFrame) -> Report:
    columns = {
        "quantity": MetricColumn("Buy (+) or sell", "{:+z,.8g}"),
        "left_after": MetricColumn("Left after that", "{:+z,.8g}"),
    }
    table = format_table(orders.set_index("asset"), columns, Deadline=orders["deadline"].array)
    said = f"Child orders, to spread over the bar from {orders['trade_from'].iloc[0]}:"
    return Report("Child orders", [], [Section("Child orders", [Text([said]), table])])


def _summary(result: ExecutionResult) -> list[Block]:
    days, env = result.orders["day"], result.env
    against = "the market's VWAP" if env.benchmark == "vwap" else "the arrival price"
    said = (
        f"{len(env.parents):,} orders from {days.min():%Y-%m-%d} to {days.max():%Y-%m-%d}, a "
        f"purchase and a sale of each asset in each session, measured against {against}."
    )
    after = [
        "The row vwap is the static volume curve.",
        "Read tracking error and impact together, since a policy can buy one with the other. "
        "Impact is a model, and not a measurement.",
    ]
    return [Text([said]), format_table(result.metrics, _COLUMNS), Text(after)]


def _distribution(result: ExecutionResult) -> list[Block]:
    slippage = result.orders.groupby("agent", sort=False)["slippage_bp"]
    low, high = slippage.get_group(CURVE).quantile([0.01, 0.99])
    edges, data = np.linspace(low - 1e-6, high + 1e-6, 42), []
    for name, values in slippage:
        shares = np.histogram(values, edges)[0] / len(values)
        points = {
            "x": ((edges[1:] + edges[:-1]) / 2).round(2).tolist(),
            "y": shares.round(4).tolist(),
        }
        data.append(points | _line(str(name), "hvh"))
    layout = {
        "showlegend": True,
        "xaxis": {"title": {"text": "Slippage after costs, bp"}},
        "yaxis": {"title": {"text": "Share of the orders"}, "tickformat": ".0%"},
    }
    return [Chart("The distribution of slippage", data, layout)]


def _schedules(result: ExecutionResult) -> list[Block]:
    """Plot one purchase's fills against the market's volume, with a menu of the latest days."""
    env, parents = result.env, result.env.parents
    bought = parents[parents["side"] > 0]
    busiest = np.nansum(env.sessions.volume * env.sessions.price, (0, 1))[bought["asset"]]
    days = bought[busiest == busiest.max()][::-1][:_SHOWN_DAYS]
    chosen = pd.concat([days, bought[bought["session"] == bought["session"].max()][:_SHOWN_DAYS]])
    volume, own, buttons = env.by_order(env.sessions.volume), result.orders.iloc, list[Any]()
    for order, (session, first, last) in chosen[~chosen.index.duplicated()][
        ["session", "first", "last"]
    ].iterrows():
        times = pd.DatetimeIndex(env.sessions.starts[session, first : last + 1])
        series: Any = [
            each[order] / each[order].sum()
            for each in (volume, result.fills[CURVE], result.fills[AGENT])
        ]
        shown = {
            "x": [times.astype(str).tolist()],
            "y": [each[: len(times)].round(5).tolist() for each in series],
        }
        label = escape(f"{own[order]['asset']}, {own[order]['day']:%Y-%m-%d}")
        buttons.append({"label": label, "method": "restyle", "args": [shown]})
    shown = buttons[0]["args"][0]
    styles = [
        {"type": "bar", "name": "the market's volume", "marker": {"color": "#c9ced6"}},
        _line(CURVE),
        _line(AGENT),
    ]
    data = [
        style | {"x": shown["x"][0], "y": y} for style, y in zip(styles, shown["y"], strict=True)
    ]
    menu = {
        "buttons": buttons,
        "x": 0,
        "xanchor": "left",
        "y": 1.02,
        "yanchor": "bottom",
        "bgcolor": "white",
    }
    layout = {
        "height": 380,
        "showlegend": True,
        "legend": {"orientation": "h", "y": -0.2},
        "updatemenus": [menu],
        "yaxis": {"title": {"text": "Share of the day's total"}, "tickformat": ".1~%"},
    }
    return [Text(["Choose an asset and a day."]), Chart("A day's schedule", data, layout)]


def _line(name: str, shape: str = "linear") -> dict[str, Any]:
    line = {"color": _COLOURS.get(name), "width": 2.5 if name == AGENT else 1.5, "shape": shape}
    return {"name": escape(name), "mode": "lines", "line": line}
