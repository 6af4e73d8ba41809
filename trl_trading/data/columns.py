"""Telling what each column of a table holds, from its name."""

import re

from trl_trading.data.tables import Table
from trl_trading.errors import UserError

_NAMES = {
    "time": ("time", "date", "datetime", "timestamp"),
    "asset": ("asset", "ticker", "tic", "symbol"),
    "open": ("open",),
    "high": ("high",),
    "low": ("low",),
    "close": ("close",),
    "adj_close": ("adjclose", "adjustedclose"),
    "volume": ("volume", "vol"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
ROLES = tuple(_NAMES)


def names_assets(label: str) -> bool:
    return _role(label) == "asset"


def _role(label: object) -> str:
    name = str(label).strip()
    return _ROLES.get(re.sub(r"[^a-z0-9]", "", name.lower()), name)


def name_columns(table: Table) -> dict[str, object]:
    """Map each role, and each other column's name, to its label in the table."""
    found: dict[str, object] = {}
    for label in table.frame.columns:
        if (role := _role(label)) in found:
            raise UserError(
                f"In {table.origin}, both {found[role]!r} and {label!r} could be the {role} "
                "column. Remove or rename one of them."
            )
        if not role.startswith("Unnamed:"):
            found[role] = label
    if "close" not in found and "adj_close" in found and not {"open", "high", "low"} & set(found):
        found["close"] = found.pop("adj_close")
    for role in ("time", "close"):
        if role not in found:
            raise UserError(
                f"There is no {role} column in {table.origin}. Its columns are "
                f"{', '.join(map(str, table.frame.columns[:20]))}. "
                f"Name one of them {' or '.join(map(repr, _NAMES[role]))}."
            )
    return found
