"""What the report of each command holds."""

import re
from collections.abc import Sequence
from typing import Protocol

import pandas as pd

from trl_trading.data import clock
from trl_trading.evaluation.explanation import Explanation
from trl_trading.evaluation.result import Result
from trl_trading.reporting import charts, sections, tables
from trl_trading.reporting.blocks import Block, Chart, KeyFigures, Section, Text, Written
from trl_trading.reporting.report import Report
from trl_trading.reporting.tables import MetricColumn, format_table
from trl_trading.utils.options import counted

_VALIDATION = "Validation, on which the policy was chosen"
_SHOWN_FILLS = 200
_UNITS, _PRICE, _MONEY = "{:+z,.6g}", "{:,.6g}", "{:z,.2f}"
_ORDER_COLUMNS = {
    "quantity": MetricColumn("Quantity", _UNITS, "to buy, or to sell if negative"),
    "filled": MetricColumn("Filled", _UNITS),
    "fill_price": MetricColumn("Fill price", _PRICE, "the average"),
}
_FILL_COLUMNS = {
    "quantity": MetricColumn("Quantity", _UNITS),
    "price": MetricColumn("Price", _PRICE),
    "paper_price": MetricColumn("Paper price", _PRICE, "the price that the simulator fills at"),
    "slippage_bp": MetricColumn(
        "Slippage, bp", "{:+z,.1f}", "positive where the real price was worse"
    ),
    "slippage_cost": MetricColumn("Slippage", _MONEY),
    "fee": MetricColumn("Fees", _MONEY, "with a share of those that were charged apart"),
    "assumed_cost": MetricColumn(
        "Assumed cost", _MONEY, "the fee, spread and impact of the run's env"
    ),
}


def training_section(curve: pd.DataFrame, selection: str | None, kept_at: int | None) -> Section:
    """Describe how an agent was trained.

    Args:
        selection: says which policy was kept; None if nothing was selected.
        kept_at: the frames to mark on the learning curve.
    """
    kept = [Text([selection])] if selection else []
    return Section("Training", kept, charts.learning([curve], kept_at), is_preface=True)


def training_report(
    title: str, valid: Result, test: Result, training: Section, explanation: Explanation | None
) -> Report:
    parts = [*sections.result_sections("Test", test)]
    if explanation is not None:
        why = [*sections.explanation_blocks(explanation, 8)]
        parts.append(
            Section("Why it trades", details=why + sections.explanation_charts(explanation))
        )
    heading = _VALIDATION if training.blocks else "Validation"
    parts += [training, sections.summary(heading, valid, is_preface=True)]
    return Report(title, sections.result_headline(test), parts)


def explanation_report(title: str, found: Explanation) -> Report:
    blocks = sections.explanation_blocks(found, 30)
    return Report(title, [], [Section("Explanation", blocks, sections.explanation_charts(found))])


def backtest_report(title: str, result: Result) -> Report:
    parts = sections.result_sections("Back-test", result)
    return Report(title, sections.result_headline(result), parts)


def walkforward_report(title: str, result: Result, curves: Sequence[pd.DataFrame]) -> Report:
    """Describe a walk-forward, with the learning curves of the policies that were chosen."""
    learning = Section("Learning curves of the chosen policies", details=charts.learning(curves))
    parts = [*sections.result_sections("Walk-forward", result), learning]
    return Report(title, sections.result_headline(result), parts)


def episode_report(result: Result) -> Report:
    """Describe the episode of `inspect`, which has a verdict only on a test period."""
    top = [] if result.stress is None else sections.result_headline(result)
    return Report("Inspection", top, [sections.summary("The whole episode", result)])


def account_report(
    title: str,
    now: Sequence[Section],
    warnings: Sequence[str],
    result: Result | None,
) -> Report:
    """Describe an account: how it stands `now`, and any `result` since its start.

    Args:
        now: such as `sections.orders_section`.
        warnings: those about the newest data, which have been logged.
    """
    if result is None:
        return Report(title, [], now)
    then = [
        re.sub(r"\bis (\d[^:]*) old\b", r"was \1 old when this was written", w) for w in warnings
    ]
    top = [Written(pd.Timestamp.now("UTC")), *sections.warning_notices(then, is_logged=True)]
    if len(result.equity) > 1:
        top += sections.result_headline(result)
    else:
        top.append(Text(["The account is new, so it has no returns yet."]))
        top += sections.warning_notices(result.caveats.warnings)
    return Report(
        title, top, [*now, *sections.result_sections("Since its start", result, newest_first=True)]
    )


class ShortfallTables(Protocol):
    """The tables of `fills.csv` and `shortfall.csv`."""

    @property
    def fills(self) -> pd.DataFrame: ...

    @property
    def equity(self) -> pd.DataFrame: ...


def broker_report(
    title: str,
    notes: Sequence[str],
    warnings: Sequence[str],
    orders: pd.DataFrame,
    sheet: pd.DataFrame | None = None,
    result: Result | None = None,
    comparison: ShortfallTables | None = None,
) -> Report:
    """Describe a broker account.

    Args:
        orders: a row for each current order, with its status.
        sheet: the content of `orders.csv`.
    """
    blocks: list[Block] = [Text(notes)]
    if sheet is not None and len((table := tables.orders_table(sheet)).cells):
        blocks.append(table)
    if orders.empty:
        blocks.append(Text(["There are no orders."]))
    else:
        rows = orders.assign(fill_price=orders["fill_price"].where(orders["filled"] != 0))
        rows = rows.set_index("asset")
        said = {
            "Status": rows["status"].array,
            "Note": rows["reason"].map(tables.plain_reason).array,
        }
        blocks += [Text(["The orders, in the order of sending:"])]
        rows["limit_price"] = rows["limit_price"].where(rows["limit_price"] > 0)
        limit = {"limit_price": tables.LIMIT_PRICE} if rows["limit_price"].any() else {}
        blocks += [format_table(rows, _ORDER_COLUMNS | limit, **said)]
    sections = [Section("Positions and orders", blocks)]
    if comparison is not None and len(comparison.equity) > 1:
        sections.append(_against_paper(comparison.fills, comparison.equity))
    return account_report(title, sections, warnings, result)


def _against_paper(fills: pd.DataFrame, equity: pd.DataFrame) -> Section:
    last, priced = equity.iloc[-1], fills.dropna(subset="slippage")
    figures = {
        "Real equity": _MONEY.format(last["real"]),
        "Paper equity": _MONEY.format(last["paper"]),
        "Difference": f"{last['difference']:+z,.2f}",
    }
    said = ["The paper account took the same decisions. Both leave out deposits and withdrawals."]
    if value := priced["value"].sum():
        slippage, fees, assumed = priced[["slippage_cost", "fee", "assumed_cost"]].sum()

        def cost(amount: float) -> str:
            return f"{amount:z,.2f} ({1e4 * amount / value:z,.1f} bp)"

        said += [
            f"Over {counted(len(priced), 'fill')} worth {value:,.2f}, slippage cost "
            f"{cost(slippage)} and fees {cost(fees)}.",
            f"Together that is {cost(slippage + fees)}, where {cost(assumed)} was assumed.",
        ]
    if by_hand := int((fills["order"] == "").sum()):
        said.append(f"The paper account has no part in {counted(by_hand, 'fill')} made by hand.")
    line = {"x": list(map(clock.label, equity.index)), "y": equity["difference"].round(6).tolist()}
    layout = {"height": 260, "showlegend": False, "yaxis": {"title": {"text": "Real less paper"}}}
    details: list[Block] = [Chart("The difference in equity", [line | {"mode": "lines"}], layout)]
    if len(fills):
        rows = fills[::-1][:_SHOWN_FILLS].assign(slippage_bp=1e4 * fills["slippage"])
        rows = rows.set_axis(pd.Index(rows["time"].dt.strftime("%Y-%m-%d %H:%M"), name="UTC"))
        details.append(Text(["The latest fills. All of them are in fills.csv."]))
        details.append(format_table(rows, _FILL_COLUMNS, Asset=rows["asset"].array))
    return Section("Real against paper", [KeyFigures(figures), Text(said)], details)
