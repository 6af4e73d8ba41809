"""Any other broker, by hand: orders go into one file, and real fills come from another."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pandas as pd

from trl_trading.data import clock
from trl_trading.data.readers.files import ReadOptions
from trl_trading.errors import UserError
from trl_trading.evaluation.result import escape_formula
from trl_trading.live.brokers.base import (
    AccountSetup,
    Activity,
    Balance,
    Broker,
    Order,
    OrderStatus,
)
from trl_trading.live.brokers.exports import FILLS_FORM, read_activities, read_canceled
from trl_trading.utils import storage
from trl_trading.utils.options import checked


@checked
class Manual(Broker):
    """Writes orders into a file for you to place, and books your file of real fills.

    It has no balance of its own to compare. `ManualReconciler` checks the fills instead, and tells
    it the `books`, the `statuses` of the orders, and the `likely_days` of the fills.

    Args:
        fills: the file of fills; null is the account's name with `.fills.csv`.
        orders: the file to write orders into; null is the account's name with `.orders.csv`.
        start: leave out the fills before this time, which the opening balance includes.
        date_format: of the fills' dates, if day and month cannot be told apart.
        decimal: their decimal mark, if that is in doubt.
    """

    reports_fills, takes_limit_orders = False, True
    books: Balance

    def __init__(
        self,
        fills: str | Path | None = None,
        orders: str | Path | None = None,
        start: str | None = None,
        date_format: str | None = None,
        decimal: Literal[".", ","] | None = None,
    ) -> None:
        super().__init__(timeout=60.0, grace_period=0.0)
        self.fills, self.orders = fills, orders
        self.start = None if start is None else clock.parse_time(start, "start")
        self._options = ReadOptions(date_format=date_format, decimal=decimal)

    def connect(self, setup: AccountSetup) -> None:
        self._setup, self.statuses = setup, dict[str, OrderStatus]()
        self.likely_days: Sequence[pd.DatetimeIndex] = ()
        self.fills_file = Path(self.fills or setup.path.with_suffix(".fills.csv")).expanduser()
        self.orders_file = Path(self.orders or setup.path.with_suffix(".orders.csv")).expanduser()
        self.canceled = read_canceled(self.orders_file) if self.orders_file.exists() else set()

    def balance(self) -> Balance:
        return self.books

    def activities(self, since: pd.Timestamp) -> list[Activity]:
        if self.fills and not self.fills_file.is_file():
            raise UserError(
                f"There is no file of fills at {self.fills_file}. Make one, headed {FILLS_FORM}."
            )
        if not (self.fills_file.is_file() and self.fills_file.stat().st_size):
            return []
        try:
            found = [
                *read_activities(self.fills_file, self._setup, self._options, self.likely_days)
            ]
        except UserError as error:  # the reader names the keys of a price file
            text = str(error).replace("data.date_format", "broker.date_format")
            raise UserError(text.replace("data.decimal", "broker.decimal")) from None
        return [row for row in found if self.start is None or row.time >= self.start]

    def submit(self, order: Order) -> OrderStatus:
        return self.statuses.setdefault(order.client_id, OrderStatus(order.client_id, "open"))

    def find_order(self, order: Order) -> OrderStatus | None:
        return self.statuses.get(order.client_id)

    def cancel(self, order: Order) -> None:
        self.statuses[order.client_id] = replace(self.statuses[order.client_id], status="canceled")

    def write_orders(self, table: pd.DataFrame) -> None:
        """Bring the file of orders up to date."""
        table = table.assign(asset=table["asset"].map(escape_formula))
        text, file = table.to_csv(index=False, lineterminator="\n"), self.orders_file
        try:
            if not file.exists() or file.read_bytes() != text.encode():
                file.parent.mkdir(parents=True, exist_ok=True)
                storage.write_text(file, text)
        except OSError as error:
            raise UserError(
                f"Cannot write {file}: {error.strerror}. Close it, and run this again."
            ) from None
