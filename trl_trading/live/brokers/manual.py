"""Any other broker, by hand: orders go into one file, and real fills come from another."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions, find_files
from trl_trading.data.readers.tables import RawTable, read_tables
from trl_trading.data.readers.values import read_numbers, read_times
from trl_trading.errors import UserError
from trl_trading.evaluation.result import escape_formula
from trl_trading.live.brokers.base import (
    AccountSetup,
    Activity,
    Balance,
    Broker,
    Kind,
    Order,
    OrderStatus,
)
from trl_trading.utils import storage
from trl_trading.utils.options import checked

_ORDER_COLUMNS = ["id", "decided_at", "asset", "quantity", "filled", "status"]
_NUMBERS = ("quantity", "price", "fee", "amount")
_SYNONYMS = {"date": "time", "symbol": "asset", "ticker": "asset", "qty": "quantity"}
_SYNONYMS |= {"cost": "fee", "commission": "fee", "fees": "fee"}
_SIGNED = {"deposit": 1, "withdrawal": -1}
_FORM = "time,asset,quantity,price,fee"


@checked
class Manual(Broker):
    """Writes orders into a file for you to place, and books your file of real fills.

    Args:
        fills: the file of fills; null is the account's name with `.fills.csv`.
        orders: the file to write orders into; null is the account's name with `.orders.csv`.
    """

    reports_fills = False

    def __init__(self, fills: str | Path | None = None, orders: str | Path | None = None) -> None:
        super().__init__(timeout=60.0, grace_period=0.0)
        self.fills, self.orders = fills, orders

    def connect(self, setup: AccountSetup) -> None:
        self._setup = setup
        fills = Path(self.fills or setup.path.with_suffix(".fills.csv")).expanduser()
        self.orders_file = Path(self.orders or setup.path.with_suffix(".orders.csv")).expanduser()
        if self.fills and not fills.is_file():
            raise UserError(f"There is no file of fills at {fills}. Make one, headed {_FORM}.")
        self._orders = _read_orders(self.orders_file)
        found = _read_activities(fills, setup) if fills.is_file() else ()
        before, self._activities = [dict(each) for each in self._orders], []
        for order in self._orders:
            order["filled"] = 0.0
        for activity in found:
            self._activities.append(self._matched(activity))
        if self._orders != before:
            self._write()

    def balance(self) -> Balance:
        cash, held = self._setup.cash, dict(self._setup.holdings)
        for each in self._activities:
            multiplier = self._setup.multipliers.get(each.asset, 1.0)
            cash += each.amount - each.quantity * each.price * multiplier - each.fee
            held[each.asset] = held.get(each.asset, 0.0) + each.quantity
        return Balance(cash, held)

    def activities(self, since: pd.Timestamp) -> list[Activity]:
        return self._activities

    def submit(self, order: Order) -> OrderStatus:
        row = (order.client_id, order.decided_at, escape_formula(order.asset), order.quantity)
        self._orders.append(dict(zip(_ORDER_COLUMNS, (*row, 0.0, "open"), strict=True)))
        try:
            self._write()
        except OSError as error:
            self._orders.pop()
            raise UserError(
                f"Cannot write {self.orders_file}: {error.strerror}. Close it, or check the path."
            ) from None
        return OrderStatus(order.client_id, "open")

    def find_order(self, order: Order) -> OrderStatus | None:
        if (row := self._row(order)) is None:
            return None
        fills = [each for each in self._activities if each.order_id == order.client_id]
        size = sum(abs(each.quantity) for each in fills)
        price = sum(abs(each.quantity) * each.price for each in fills) / size if size else 0.0
        return OrderStatus(row["id"], row["status"], abs(row["filled"]), price)

    def cancel(self, order: Order) -> None:
        if (row := self._row(order)) is not None and row["status"] == "open":
            row["status"] = "canceled"
            self._write()

    def _row(self, order: Order) -> dict[str, Any] | None:
        return next((each for each in self._orders if each["id"] == order.client_id), None)

    def _matched(self, fill: Activity) -> Activity:
        """Credit a fill to the latest decision before it that ordered that asset on that side."""
        rows = [
            each
            for each in self._orders
            if each["asset"] == escape_formula(fill.asset)
            and each["quantity"] * fill.quantity > 0
            and each["decided_at"] <= fill.time
        ]
        if fill.kind != "fill" or not rows:
            return fill
        rows = [each for each in rows if each["decided_at"] == rows[-1]["decided_at"]]
        left, first = fill.quantity, None
        for row in rows:  # a reversal has two
            part = left if row is rows[-1] else min(left, row["quantity"] - row["filled"], key=abs)
            row["filled"], left = row["filled"] + part, left - part
            first = first or (row["id"] if part else None)
            if abs(row["filled"]) >= abs(row["quantity"]) * (1 - 1e-6):
                row["status"] = "filled"
        return replace(fill, order_id=first or "")

    def _write(self) -> None:
        table = pd.DataFrame(self._orders, columns=_ORDER_COLUMNS)
        self.orders_file.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(self.orders_file, table.to_csv(index=False, lineterminator="\n"))


def _read_orders(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    if not path.read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(b"id,decided_at,asset,"):
        raise UserError(f"{path} is not a file of our orders. Name another in broker.orders.")
    with storage.reading(path):
        kinds = {"id": str, "asset": str, "quantity": float, "filled": float}
        table = pd.read_csv(path, dtype=kinds, keep_default_na=False)
        table["decided_at"] = pd.to_datetime(table["decided_at"], format="ISO8601")
        if not table["status"].isin(["open", "filled", "canceled"]).all():
            raise ValueError("a status is not open, filled or canceled")
        rows: Any = table[_ORDER_COLUMNS].to_dict("records")
        return rows


def _read_activities(path: Path, setup: AccountSetup) -> Iterator[Activity]:
    """Read the file of fills. A row's id is a hash of its content, so rows may be reordered."""
    tables = read_tables(find_files(path)[0], ReadOptions(), ("quantity", "qty"))
    plain = {names.plain(label): label for table in tables[:1] for label in table.frame}
    labels = {_SYNONYMS.get(name, name): label for name, label in plain.items()}
    if lacking := [name for name in ("time", "asset", "quantity", "price") if name not in labels]:
        raise UserError(f"{path} has no column {lacking[0]!r}. Head it {_FORM}.")
    table = tables[0]
    table = replace(table, frame=table.frame[table.frame.notna().any(axis="columns")])
    if table.frame.empty:
        return
    rows = pd.DataFrame(index=table.frame.index)
    rows["time"] = read_times(table, [labels["time"]], ReadOptions(), intraday=True).values
    for name in _NUMBERS:
        rows[name] = read_numbers(table, labels[name]).fillna(0.0) if name in labels else 0.0
    for name in "asset", "kind", "side":
        cells = table.frame[labels[name]].astype("str") if name in labels else None
        rows[name] = "" if cells is None else cells.fillna("").str.strip().str.removeprefix("'")
    seen = Counter[str]()
    for line, row in rows.sort_values("time", kind="stable").to_dict("index").items():
        activity = _activity(row, table, line, labels, setup)
        seen[content := repr(activity)] += 1
        yield replace(activity, id=hashlib.sha256(f"{content}{seen[content]}".encode()).hexdigest())


def _activity(
    row: Any, table: RawTable, line: object, labels: dict[str, Any], setup: AccountSetup
) -> Activity:
    def refuse(column: str, problem: str) -> UserError:
        if column not in labels:
            return UserError(f"{table.place(line)} needs a column {column!r}. Add it.")
        return table.bad(line, labels[column], f"{problem} Correct it.")

    kind: Any = row["kind"].lower() or "fill"
    side, asset = row["side"].lower(), row["asset"]
    quantity, price, fee, amount = (row[name] for name in _NUMBERS)
    if kind in _SIGNED:
        kind, amount = "transfer", _SIGNED[kind] * abs(amount)
    if kind not in get_args(Kind):
        raise refuse("kind", f"which is none of {', '.join([*get_args(Kind), *_SIGNED])}.")
    if side not in ("", "buy", "sell"):
        raise refuse("side", "which is neither buy nor sell.")
    if quantity and not asset:
        raise refuse("asset", "but a quantity needs one.")
    if asset not in setup.assets:
        asset = next((each for each in setup.assets if each.lower() == asset.lower()), asset)
    if kind in ("fill", "split") and not quantity:
        raise refuse("quantity", f"but a {kind} needs one.")
    if kind == "fill":
        if price <= 0:
            raise refuse("price", "but a fill needs a price above 0.")
        quantity = -abs(quantity) if side == "sell" else abs(quantity) if side else quantity
        return Activity("", row["time"], "fill", asset, quantity, price, fee)
    if not (amount or (quantity and kind in ("transfer", "split", "fee"))):
        raise refuse("amount", f"but a {kind} needs one.")
    amount = -abs(amount) if kind == "fee" else amount
    moved = quantity if kind in ("transfer", "split", "fee") else 0.0
    return Activity("", row["time"], kind, asset, moved, amount=amount - fee)
