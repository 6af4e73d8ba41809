"""The report on a broker account: its orders, and how it compares with a paper account."""

from collections.abc import Sequence
from typing import Protocol

import pandas as pd

from trl_trading.data import clock
from trl_trading.evaluation.result import Result
from trl_trading.reporting import tables
from trl_trading.reporting.blocks import Block, Chart, KeyFigures, Section, Text
from trl_trading.reporting.pages import account_report
from trl_trading.reporting.report import Report
from trl_trading.reporting.tables import Column, format_table
from trl_trading.utils.options import counted

_SHOWN_FILLS = 200
_UNITS, _PRICE, _MONEY = "{:+z,.6g}", "{:,.6g}", "{:z,.2f}"
_ORDER_COLUMNS = {
    "quantity": Column("Quantity", _UNITS, "to buy, or to sell if negative"),
    "filled": Column("Filled", _UNITS),
    "fill_price": Column("Fill price", _PRICE, "the average"),
}
_FILL_COLUMNS = {
    "quantity": Column("Quantity", _UNITS),
    "price": Column("Price", _PRICE),
    "paper_price": Column("Paper price", _PRICE, "the price that the simulator fills at"),
    "slippage_bp": Column("Slippage, bp", "{:+z,.1f}", "positive where the real price was worse"),
    "slippage_cost": Column("Slippage", _MONEY),
    "fee": Column("Fees", _MONEY, "with a share of those that were charged apart"),
    "assumed_cost": Column("Assumed cost", _MONEY, "the fee, spread and impact of the run's env"),
}


class Comparison(Protocol):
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
    comparison: Comparison | None = None,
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
        said = {"Status": rows["status"].array, "Note": rows["reason"].array}
        blocks += [Text(["Market orders, in the order of sending:"])]
        blocks += [format_table(rows, _ORDER_COLUMNS, **said)]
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
