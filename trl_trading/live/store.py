"""An account's SQLite file. `docs/live.md` describes its tables, and `journal` adds a broker's."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading.errors import UserError
from trl_trading.live.session import Snapshot
from trl_trading.utils import storage
from trl_trading.utils.storage import FORMAT

_APPLICATION = int.from_bytes(b"trlt")
_WAIT_SECONDS = 120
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
        revision: how many times it has been written.
        metadata: its `start`, and its `policy`, `assets` and `settings`, which a take-over changes.
        last: the newest bar that it has seen.
    """

    revision: int
    metadata: dict[str, Any]
    last: pd.Timestamp
    snapshot: Snapshot


class ConcurrentUpdate(Exception):
    """Another process has written the account since this process read it."""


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
        return {name: json.loads(value) for name, value in db.execute("SELECT * FROM broker")}


def write(
    path: Path,
    head: AccountHeader,
    rows: list[tuple[str, str, pd.DataFrame]],
    also: Callable[[sqlite3.Connection], None] | None = None,
) -> None:
    """Record one call in a single transaction.

    Args:
        rows: a table's name, an SQL condition for rows to delete from it, and rows to add.
        also: makes further changes within that transaction.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with transaction(path, "IMMEDIATE") as db:
        before = _head(db, path)
        migrate(db)
        if head.revision != (before.revision if before else 0) + 1:
            raise ConcurrentUpdate
        for name, replaced, table in rows:
            table = table.reindex(columns=list(TABLES[name]))
            table["time"] = table["time"].map(str)
            db.execute(f"DELETE FROM {name} WHERE {replaced}")
            marks = ", ".join("?" * table.shape[1])
            db.executemany(f"INSERT INTO {name} VALUES ({marks})", table.itertuples(index=False))
        times = (str(head.last), str(head.snapshot.time))
        state = storage.pack_tensors(head.snapshot.tensors)
        db.execute("DELETE FROM account")
        db.execute(
            "INSERT INTO account VALUES (?, ?, ?, ?, ?)",
            (head.revision, json.dumps(head.metadata), *times, state),
        )
        if also is not None:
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
        revision, terms, last, decided, tensors = row
        snapshot = Snapshot(pd.Timestamp(decided), storage.unpack_tensors(tensors, path))
        return AccountHeader(revision, json.loads(terms), pd.Timestamp(last), snapshot)


def _table(db: sqlite3.Connection, name: str) -> pd.DataFrame:
    kinds = {column: "str" if column in _TEXT else "float64" for column in TABLES[name]}
    table = pd.DataFrame()
    if has_table(db, name):
        table = pd.read_sql_query(f"SELECT * FROM {name} ORDER BY rowid", db)
    table = table.reindex(columns=list(kinds)).astype(kinds)
    return table.assign(time=pd.to_datetime(table["time"], format="ISO8601").dt.as_unit("us"))


def _columns(db: sqlite3.Connection, table: str) -> list[str]:
    return [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))]


def migrate(db: sqlite3.Connection) -> None:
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
