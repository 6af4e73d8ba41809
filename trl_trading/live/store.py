"""An account's SQLite file. Its format version is SQLite's `user_version`.

A paper account's quantities are at adjusted prices, and a broker account's in real shares. A call
holds the account's lock, but the halt switch is written without it, since a halt must reach a call
that is sending.
"""

import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
from filelock import FileLock, Timeout

from trl_trading.errors import UserError
from trl_trading.experiment import migrations
from trl_trading.live.session import Snapshot
from trl_trading.utils import storage
from trl_trading.utils.storage import FORMAT

_APPLICATION = int.from_bytes(b"trlt")
_WAIT_SECONDS = 120
_PREVIOUS = "previous call/"  # before the names of that snapshot's tensors
TRANSFERS = ("transfer", "accepted")  # the kinds of activity that are neither profit nor loss
UNSENT = ("waiting", "pending")
UNFINISHED = (*UNSENT, "sending", "open")
_LOCK_SECONDS = 600
_TIMES = ("time", "closed_at", "bar")
# `TABLES` lists each table's columns. Those in `_TEXT` are text, and the rest are numbers.
_TEXT = ("time", "asset", "reason")
TABLES = {
    "bars": ("time", "asset", "open", "high", "low", "close", "volume"),
    "decisions": ("time", "asset", "quantity", "target_weight"),
    "fills": ("time", "asset", "quantity", "price", "cost", "reason", "ordered", "value", "step"),
    "positions": ("time", "asset", "quantity"),
    "equity": ("time", "equity", "gross", "interest", "borrow", "funding", "roll", "transfers"),
    "adjustments": ("time", "asset", "ratio"),
}


@dataclass(frozen=True)
class AccountHeader:
    """The state from which an account resumes.

    Attributes:
        metadata: its `start`, and its `policy`, `assets` and `settings`, which a take-over changes.
        last: the newest bar that it has seen.
        previous: the state before the call that first saw that bar, to decide on it again.
    """

    metadata: dict[str, Any]
    last: pd.Timestamp
    snapshot: Snapshot
    previous: "AccountHeader | None" = None


class Rows(NamedTuple):
    """Rows to add to a table, in place of those that meet the SQL condition `replaced`."""

    name: str
    replaced: str
    table: pd.DataFrame


def read(path: Path, *tables: str) -> tuple[AccountHeader | None, dict[str, pd.DataFrame]]:
    """Read the header and `tables` in one transaction. The header is None for no account."""
    if not path.exists():
        return None, {}
    with transaction(path, "DEFERRED") as db:
        head = _head(db, path)
        return head, {name: _table(db, name) for name in tables if head is not None}


def broker_facts(path: Path) -> dict[str, Any]:
    """Read what an account knows of its broker; nothing for a paper account, or for no account."""
    if not path.exists():
        return {}
    with transaction(path, "DEFERRED") as db, storage.reading(path):
        if not (_is_account(db, path) and has_table(db, "broker")):
            return {}
        facts = {name: json.loads(value) for name, value in db.execute("SELECT * FROM broker")}
        return migrations.broker_facts(facts)


def write(
    path: Path,
    head: AccountHeader,
    after: pd.Timestamp | None,
    rows: Sequence[Rows],
    also: Callable[[sqlite3.Connection], None],
) -> None:
    """Record one call in a single transaction.

    Args:
        after: the bar that the call went on from. Rows of later bars are deleted first.
        also: makes further changes within that transaction.
    """
    metadata, tensors = head.metadata, head.snapshot.tensors
    if (previous := head.previous) is not None:
        metadata = metadata | {"previous": [str(previous.last), str(previous.snapshot.time)]}
        tensors = tensors | {_PREVIOUS + k: v.clone() for k, v in previous.snapshot.tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with transaction(path, "IMMEDIATE") as db:
        _is_account(db, path)
        _add_tables(db)
        for name in TABLES:
            db.execute(f"DELETE FROM {name} WHERE time > ?", (str(after or ""),))
        for name, replaced, table in rows:
            table = table.reindex(columns=list(TABLES[name]))
            table["time"] = table["time"].map(str)
            db.execute(f"DELETE FROM {name} WHERE {replaced}")
            marks = ", ".join("?" * table.shape[1])
            db.executemany(f"INSERT INTO {name} VALUES ({marks})", table.itertuples(index=False))
        (revision,) = db.execute("SELECT coalesce(max(revision), 0) + 1 FROM account").fetchone()
        times = (str(head.last), str(head.snapshot.time))
        db.execute("DELETE FROM account")
        db.execute(
            "INSERT INTO account VALUES (?, ?, ?, ?, ?)",
            (revision, json.dumps(metadata), *times, storage.pack_tensors(tensors)),
        )
        also(db)


@contextmanager
def transaction(path: Path, kind: str) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path.absolute(), _WAIT_SECONDS, isolation_level=None)) as db:
            db.execute(f"BEGIN {kind}")
            yield db
            db.execute("COMMIT")
    except (sqlite3.Error, pd.errors.DatabaseError) as error:
        raise UserError(
            f"Cannot use the account {path}: {error}. Check the path and the free space, or "
            "restore it from a copy."
        ) from error


def has_table(db: sqlite3.Connection, name: str) -> bool:
    return bool(_columns(db, name))


def _is_account(db: sqlite3.Connection, path: Path) -> bool:
    if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        return False  # an empty file, left by a kill during the first call
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise UserError(f"{path} is another program's database. Name a new file for the account.")
    storage.check_format(path, db.execute("PRAGMA user_version").fetchone()[0])
    return True


def _head(db: sqlite3.Connection, path: Path) -> AccountHeader | None:
    if not _is_account(db, path):
        return None
    row = db.execute("SELECT * FROM account").fetchone()
    if row is None and has_table(db, "broker"):
        return None  # it has been reconciled, but has not traded
    with storage.reading(path):
        metadata, tensors = json.loads(row[1]), storage.unpack_tensors(row[4], path)
        earlier = {k.removeprefix(_PREVIOUS): tensors.pop(k) for k in [*tensors] if _PREVIOUS in k}
        previous = None
        if earlier:
            last, decided = pd.DatetimeIndex(metadata.pop("previous"))
            previous = AccountHeader(metadata, last, Snapshot(decided, earlier))
        snapshot = Snapshot(pd.Timestamp(row[3]), tensors)
        return AccountHeader(metadata, pd.Timestamp(row[2]), snapshot, previous)


def _table(db: sqlite3.Connection, name: str) -> pd.DataFrame:
    kinds = {column: "str" if column in _TEXT else "float64" for column in TABLES[name]}
    table = pd.DataFrame()
    if has_table(db, name):
        table = pd.read_sql_query(f"SELECT * FROM {name} ORDER BY rowid", db)
    table = table.reindex(columns=list(kinds)).astype(kinds)
    return table.assign(time=pd.to_datetime(table["time"], format="ISO8601").dt.as_unit("us"))


def _columns(db: sqlite3.Connection, table: str) -> list[str]:
    return [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))]


def _add_tables(db: sqlite3.Connection) -> None:
    """Add the tables and the columns that the file lacks, which is all of them for a new one."""
    db.execute(f"PRAGMA application_id = {_APPLICATION}")
    db.execute(f"PRAGMA user_version = {FORMAT}")
    head = "revision INTEGER, terms TEXT, last TEXT, decided TEXT, state BLOB"
    db.execute(f"CREATE TABLE IF NOT EXISTS account ({head})")
    for name, columns in TABLES.items():
        db.execute(f"CREATE TABLE IF NOT EXISTS {name} (time TEXT)")
        db.execute(f"CREATE INDEX IF NOT EXISTS {name}_by_time ON {name} (time)")
        for each in columns[len(_columns(db, name)) :]:
            db.execute(f"ALTER TABLE {name} ADD {each} {'TEXT' if each in _TEXT else 'REAL'}")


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
    limit_price: float = 0.0  # 0 for a market order


@dataclass
class Booking:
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


Record = OrderRecord | Booking
_RECORDS: dict[str, Any] = {"orders": OrderRecord, "activities": Booking}


class AccountStore:
    """The records of one account. Change them in place, and `save` them. Hold `locked` meanwhile.

    Attributes:
        facts: the `broker`, the `setup` that it connects with, and when it was last `reconciled`.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.facts = path, broker_facts(path)
        self.facts.pop("halted", None)  # which another call may change at any time
        self.orders: list[OrderRecord] = []
        self.entries: list[Booking] = []
        if self.facts:
            with transaction(path, "DEFERRED") as db, storage.reading(path):
                self.orders, self.entries = (_read(db, name) for name in _RECORDS)

    @property
    def is_halted(self) -> bool:
        return bool(broker_facts(self.path).get("halted"))

    def with_status(self, *statuses: str) -> list[OrderRecord]:
        return [each for each in self.orders if each.status in statuses]

    def save(self, *records: Record, without: Sequence[Record] = ()) -> None:
        """Write the facts and these records, and delete those `without`, in one transaction."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with transaction(self.path, "IMMEDIATE") as db:
            self.write(db, *records, without=without)

    def write(
        self, db: sqlite3.Connection, *records: Record, without: Sequence[Record] = ()
    ) -> None:
        """Like `save`, within the caller's transaction."""
        if not has_table(db, "broker"):
            _create(db)
        elif "limit_price" not in _columns(db, "orders"):
            db.execute("ALTER TABLE orders ADD limit_price REAL DEFAULT 0")
        facts = [(name, json.dumps(value)) for name, value in self.facts.items()]
        db.executemany("INSERT OR REPLACE INTO broker VALUES (?, ?)", facts)
        for record in without:
            db.execute(f"DELETE FROM {_table_of(record)} WHERE id = ?", (record.id,))
        for record in records:
            row = {k: str(v) if isinstance(v, pd.Timestamp) else v for k, v in vars(record).items()}
            table = _table_of(record)
            db.execute(
                f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in row)}) ON CONFLICT "
                f"DO UPDATE SET {', '.join(f'{name} = :{name}' for name in row)}",
                row,
            )

    def clear(self) -> None:
        """Forget the opening balance of an account that has not traded."""
        with transaction(self.path, "IMMEDIATE") as db:
            db.execute("DELETE FROM activities")
            db.execute("DELETE FROM broker WHERE name NOT IN ('halted', 'allow_margin')")
        self.facts, self.entries = {"allow_margin": self.facts["allow_margin"]}, []


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other call changes this account. The lock is released if the process dies."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another call is still using {path}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def set_halted(path: Path, halted: bool) -> None:
    """Set the switch without the lock, so that a call that is sending stops at its next order."""
    with transaction(path, "IMMEDIATE") as db:
        db.execute("INSERT OR REPLACE INTO broker VALUES ('halted', ?)", (json.dumps(halted),))


def _table_of(record: Record) -> str:
    return "orders" if isinstance(record, OrderRecord) else "activities"


def _create(db: sqlite3.Connection) -> None:
    _add_tables(db)
    db.execute("CREATE TABLE broker (name TEXT PRIMARY KEY, value TEXT)")
    for name, kind in _RECORDS.items():
        columns = (
            f"{each.name} {'REAL' if each.type is float else 'TEXT'}" for each in fields(kind)
        )
        db.execute(f"CREATE TABLE {name} ({', '.join(columns)}, UNIQUE (id))")


def _read(db: sqlite3.Connection, name: str) -> list[Any]:
    columns = _columns(db, name)
    rows = db.execute(f"SELECT {', '.join(columns)} FROM {name} ORDER BY rowid")
    return [
        _RECORDS[name](
            *(
                pd.Timestamp(v) if v and k in _TIMES else v
                for k, v in zip(columns, row, strict=True)
            )
        )
        for row in rows
    ]
