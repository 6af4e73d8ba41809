"""A broker account's orders and activities, in tables beside those of a paper account."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from filelock import FileLock, Timeout

from trl_trading.errors import UserError
from trl_trading.live import store
from trl_trading.live.brokers.base import Order
from trl_trading.utils import storage

UNSENT = ("waiting", "pending")
UNFINISHED = (*UNSENT, "sending", "open")
_LOCK_SECONDS = 600
_TIMES = ("time", "closed_at", "bar")


@dataclass
class OrderRecord:
    """An order, from before it is sent.

    Attributes:
        time, closed_at: the deciding bar, and when it closed in UTC.
        id: the client id.
        leg: "close" reduces a position, "open" adds to one, and "flatten" is of `close_all`.
        wanted: the quantity before the limits of cash and leverage.
        quantity: what is sent. While the order waits, it is an estimate.
        price, cost_rate: what it was sized at, and the cost assumed, as a fraction of its value.
        status: "waiting" to be sized, "pending" to be sent, "sending" while it may or may not
            have arrived, "skipped" if nothing is left of it, or else the broker's status.
    """

    id: str
    time: pd.Timestamp
    closed_at: pd.Timestamp
    asset: str
    leg: Literal["close", "open", "flatten"]
    wanted: float
    quantity: float
    price: float
    cost_rate: float
    status: str
    reason: str = ""
    broker_id: str = ""
    filled: float = 0.0
    fill_price: float = 0.0

    @property
    def order(self) -> Order:
        reduces, known = self.leg != "open", self.broker_id or None
        return Order(self.id, self.asset, self.quantity, reduces, self.closed_at, known)


@dataclass
class Entry:
    """A change in cash, in a position, or in both. Their sum is the account.

    Attributes:
        time: in UTC.
        kind: a broker's kind of activity; or "opening" for the first balance, "earlier" for what
            that balance held already, "rounding", or "accepted".
        amount: the change in cash, after any `fee`.
        bar: the first bar whose close counts it; None until there is one.
    """

    id: str
    time: pd.Timestamp
    kind: str
    asset: str = ""
    quantity: float = 0.0
    price: float = 0.0
    fee: float = 0.0
    amount: float = 0.0
    order_id: str = ""
    bar: pd.Timestamp | None = None


_TABLES: dict[str, Any] = {"orders": OrderRecord, "activities": Entry}


class AccountStore:
    """The records of one account. Change them in place, and `save` them. Hold `locked` meanwhile.

    Attributes:
        facts: the `broker`, the `setup` that it connects with, and when it was last `reconciled`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.facts = path, store.broker_facts(path)
        self.facts.pop("halted", None)  # which another call may change at any time
        self.orders: list[OrderRecord] = []
        self.entries: list[Entry] = []
        if self.facts:
            with store.transaction(path, "DEFERRED") as db, storage.reading(path):
                self.orders, self.entries = (_read(db, name) for name in _TABLES)

    @property
    def is_halted(self) -> bool:
        return bool(store.broker_facts(self.path).get("halted"))

    def with_status(self, *statuses: str) -> list[OrderRecord]:
        return [each for each in self.orders if each.status in statuses]

    def save(self, *records: OrderRecord | Entry) -> None:
        """Write the facts and these records, new or changed, in one transaction."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with store.transaction(self.path, "IMMEDIATE") as db:
            self.write(db, *records)

    def write(self, db: sqlite3.Connection, *records: OrderRecord | Entry) -> None:
        """Like `save`, within the caller's transaction."""
        if not store.has_table(db, "broker"):
            _create(db)
        facts = [(name, json.dumps(value)) for name, value in self.facts.items()]
        db.executemany("INSERT OR REPLACE INTO broker VALUES (?, ?)", facts)
        for record in records:
            row = {k: str(v) if isinstance(v, pd.Timestamp) else v for k, v in vars(record).items()}
            table = "orders" if isinstance(record, OrderRecord) else "activities"
            db.execute(
                f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in row)}) ON CONFLICT "
                f"DO UPDATE SET {', '.join(f'{name} = :{name}' for name in row)}",
                row,
            )

    def delete(self, entries: list[Entry]) -> None:
        if entries:
            with store.transaction(self.path, "IMMEDIATE") as db:
                db.executemany("DELETE FROM activities WHERE id = ?", [(e.id,) for e in entries])
            self.entries = [each for each in self.entries if each not in entries]

    def clear(self) -> None:
        """Forget the opening balance of an account that has not traded."""
        with store.transaction(self.path, "IMMEDIATE") as db:
            db.execute("DELETE FROM activities")
            db.execute("DELETE FROM broker WHERE name != 'halted'")
        self.facts, self.entries = {}, []


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other call trades this account. The lock is released if the process dies."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another call is still trading {path}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def set_halted(path: Path, halted: bool) -> None:
    """Set the switch without the lock, so that a call that is sending stops at its next order."""
    with store.transaction(path, "IMMEDIATE") as db:
        db.execute("INSERT OR REPLACE INTO broker VALUES ('halted', ?)", (json.dumps(halted),))


def _create(db: sqlite3.Connection) -> None:
    store.migrate(db)
    db.execute("CREATE TABLE broker (name TEXT PRIMARY KEY, value TEXT)")
    for name, kind in _TABLES.items():
        columns = (
            f"{each.name} {'REAL' if each.type is float else 'TEXT'}" for each in fields(kind)
        )
        db.execute(f"CREATE TABLE {name} ({', '.join(columns)}, UNIQUE (id))")


def _read(db: sqlite3.Connection, name: str) -> list[Any]:
    columns = [each.name for each in fields(_TABLES[name])]
    rows = db.execute(f"SELECT {', '.join(columns)} FROM {name} ORDER BY rowid")
    return [
        _TABLES[name](
            *(
                pd.Timestamp(v) if v and k in _TIMES else v
                for k, v in zip(columns, row, strict=True)
            )
        )
        for row in rows
    ]
