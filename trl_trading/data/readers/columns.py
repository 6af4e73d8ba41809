"""Detecting what each column of a table holds."""

import logging
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data.bars import PRICES
from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.tables import RawTable
from trl_trading.data.readers.values import parse_numbers
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import suggest

log = logging.getLogger(__name__)
_SAMPLE = 2000


@dataclass
class ColumnRoles:
    """The role of each column of a table.

    Attributes:
        time: the label of the times, or those of the date and of the time of day.
        assets: for each asset, a label by role or by the column's own name. Where a column names
            the assets, or the file does, the one key is None.
        ticks: whether a row may be a single trade or quote.
    """

    time: list[Any]
    assets: dict[str | None, dict[str, Any]] = field(default_factory=dict)
    ticks: bool = False

    @property
    def is_crsp(self) -> bool:
        """Whether this is CRSP data, where a negative price is the mid quote of a no-trade day."""
        return names.CRSP.get(names.plain(self.assets.get(None, {}).get("close"))) == "close"

    def __str__(self) -> str:
        time = f"time from {' and '.join(map(repr, self.time))}"
        roles = next(iter(self.assets.values()))
        if None not in self.assets:
            return f"{time}; side by side for {len(self.assets)} assets: {', '.join(roles)}"
        known = [f"{role} from {roles[role]!r}" for role in names.ROLES if role in roles]
        return ", ".join([time, *known])


def detect_columns(table: RawTable, options: ReadOptions) -> ColumnRoles:
    """Detect the role of each column.

    `options.columns` fixes some roles, by label or by column number from 1. In a file of returns,
    their column takes the role of the close.
    """
    given, returns = options.columns or {}, options.values != "prices"
    chosen = {role: _label(table, role, name) for role, name in given.items()}
    whole, table = table, replace(table, frame=table.frame.iloc[:: len(table.frame) // _SAMPLE + 1])
    time, chosen = find_time(table, chosen), _special_roles(table, returns) | chosen
    rest: list[Any] = [
        label for label in table.frame if label not in time and label not in chosen.values()
    ]
    rest = [label for label in rest if whole.frame[label].notna().any()]
    if not table.named and "close" not in chosen:
        roles = _by_position(table, rest, chosen)
    else:
        roles = _by_name(table, [label for label in rest if isinstance(label, str)], chosen)
    if not roles.keys() & {"close", "bid", "ask"} or ("close" not in roles and _one_side(roles)):
        return ColumnRoles(time, _side_by_side(table, rest, roles, returns))
    is_price = (
        "close" not in roles or not table.named or names.ranked(roles["close"]) != ("close", 0)
    )
    columns = ColumnRoles(
        time, {None: roles}, is_price and not roles.keys() & {"open", "high", "low"}
    )
    columns.ticks &= not (returns or columns.is_crsp)
    if not table.named and "close" not in chosen:
        log.warning(f"{table.origin} has no header. Read: {columns}. data.columns changes that.")
    if options.adjust and not returns and "close" in roles:
        _find_adjusted(whole, roles)
    return columns


def _special_roles(table: RawTable, returns: bool) -> dict[str, Any]:
    """Find the roles that only a file of returns or a CRSP file has."""
    labels = {names.plain(label): label for label in table.frame if isinstance(label, str)}
    roles = {names.role(label) for label in labels}
    found = {}
    is_crsp = "asset" in roles or labels.keys() & {"shrout", "cfacpr", "vol"}
    if is_crsp and "close" not in roles and labels.keys() & {"prc", "dlyprc"}:
        found = {role: labels[name] for name, role in names.CRSP.items() if name in labels}
    if returns and (name := next((each for each in names.RETURNS if each in labels), None)):
        found["close"] = labels[name]
    return found


def _find_adjusted(table: RawTable, roles: dict[str, Any]) -> None:
    """Give a column such as "Adj Last" the role of the adjusted close, if it moves like one."""
    adjusted = [name for name in roles if names.ADJUSTED.fullmatch(names.plain(name))]
    if not adjusted or "adj_close" in roles or "adj" in names.plain(roles["close"]):
        return
    close = _numbers(table, roles["close"])
    drift, move = (
        c.pct_change().abs().median() for c in (_numbers(table, adjusted[0]) / close, close)
    )
    if not drift <= 0.2 * move:
        raise UserError(
            f"In {table.origin}, the column {adjusted[0]!r} may be an adjusted close. If so, set "
            "data.columns.adj_close to its name. If not, set data.adjust=false."
        )
    roles["adj_close"] = roles.pop(adjusted[0])


def find_time(table: RawTable, chosen: dict[str, Any]) -> list[Any]:
    frame: Any = table.frame

    def looks(label: Any, pattern: re.Pattern[str]) -> bool:
        cells = frame[label].dropna().head(20).astype("str").str.strip().str.removesuffix(".0")
        return sum(bool(pattern.fullmatch(cell)) for cell in cells) > len(cells) / 2

    named: list[Any] = [label for label in frame if names.role(label) == "time"]
    found = [chosen.pop("time")] if "time" in chosen else named
    if not found:
        first = [label for label in frame.columns[:3] if looks(label, names.TIME)]
        found = (["t"] if "t" in frame else first or [c for c in frame if looks(c, names.TIME)])[:1]
    if not found:
        raise UserError(
            f"There is no time column in {table.origin}. {_listed(table)} Name it with "
            "data.columns.time=NAME."
        )
    clocks = [label for label in named if names.ranked(label)[1] and looks(label, names.CLOCK)]
    clocks = [label for label in clocks if not looks(label, names.TIME)]
    # Given both a date and a full timestamp, take the finer one.
    date = max(
        [label for label in found if label not in clocks] or found,
        key=lambda label: (frame[label].nunique(), -names.ranked(label)[1]),
    )
    if not table.named:
        following = frame.columns[list(frame).index(date) + 1 :][:1]
        is_date = looks(date, re.compile(r"\d{8}|\d+[-/.]\d+[-/.]\d+"))
        pattern = re.compile(r"\d\d?:\d\d.*|[0-2]\d[0-5]\d[0-5]\d")
        clocks = [c for c in following if is_date and looks(c, pattern) and len(frame.columns) > 2]
    return [date, *[label for label in clocks if label != date][:1]]


def _label(table: RawTable, role: str, name: str) -> Any:
    if role not in names.ROLES:
        raise OptionError("columns", f" has no role {role!r}. {suggest(role, names.ROLES)}")
    labels = list(table.frame)
    if name in labels:
        return name
    if name.isdigit() and 1 <= int(name) <= len(labels):
        return labels[int(name) - 1]
    hint = suggest(name, map(str, labels))
    raise OptionError("columns", f".{role}={name} is not a column of {table.origin}. {hint}")


def _by_name(table: RawTable, labels: list[str], chosen: dict[str, Any]) -> dict[str, Any]:
    letters = set("ohlc") <= {label.lower() for label in labels} and len(labels) < 12
    candidates: dict[str, list[tuple[int, str]]] = {}
    for label in labels:
        role, rank = names.ranked(label)
        if role := role or (names.LETTERS.get(label.lower(), "") if letters else ""):
            candidates.setdefault(role, []).append((rank, label))
    roles = dict(chosen)
    for role in (role for role in candidates if role not in chosen and role != "time"):
        (rank, label), *others = sorted(candidates[role], key=lambda rival: rival[0])
        for other in (other for their, other in others if their == rank and role != "money_volume"):
            if not table.frame[label].equals(table.frame[other]):
                raise UserError(
                    f"In {table.origin}, both {label!r} and {other!r} could be the {role} column. "
                    f"Choose with data.columns.{role}=NAME."
                )
        roles[role] = label
    if "close" not in roles and "adj_close" in roles:
        roles["close"] = roles.pop("adj_close")
        for label in labels:
            if (role := re.sub("^adj(usted)?", "", names.plain(label))) in (*PRICES[:3], "volume"):
                roles[role] = label if label.lower().startswith("adj") else roles[role]
    if "close" in roles and not chosen.keys() & {"volume", "money_volume"}:
        _find_units(table, labels, roles)
    if "money_volume" in chosen and "volume" not in chosen:
        roles.pop("volume", None)
    return roles | _others(labels, roles)


def _find_units(table: RawTable, labels: list[str], roles: dict[str, Any]) -> None:
    """If one volume column is another times the price, assign them to money and unit volume."""
    volumes = {each: _numbers(table, each) for each in labels if "volume" in names.plain(each)}
    close = _numbers(table, roles["close"])
    for label, units in volumes.items():
        for other, money in volumes.items():
            counts = other != label and roles.get("volume", other) == other
            if counts and ((money / units / close).dropna() - 1).abs().le(0.1).mean() > 0.8:
                roles["volume"] = label
                roles["money_volume"] = other
                return


def _by_position(table: RawTable, labels: list[str], chosen: dict[str, Any]) -> dict[str, Any]:
    values = {label: _numbers(table, label) for label in labels}
    numeric = [label for label in labels if values[label].notna().any()]
    text = [label for label in labels if label not in numeric]
    first = [values[label] for label in numeric[:4]]
    near = [(each / first[0] - 1).abs().median() < 0.2 for each in first]
    if _is_bar(first):
        order: tuple[str, ...] = (*PRICES, "volume")
    elif near[1:3] in ([True], [True, False]) and (first[1] >= first[0]).mean() > 0.95:
        order = ("bid", "ask")
    elif first and not any(near[1:2]):
        order = ("close", "volume")
    else:
        raise UserError(
            f"{table.origin} has no header, and its columns are not open, high, low and close, bid "
            "and ask, or price and size. Name them by number, as in data.columns.close=5."
        )
    roles = dict(zip(order, numeric, strict=False))
    if order[:1] == ("open",) and len(numeric) > 5:
        # Yahoo's order, with an adjusted close before the volume.
        drift = (values[numeric[4]] / values[numeric[3]]).pct_change().abs().median()
        roles |= {"adj_close": numeric[4], "volume": numeric[5]} if drift < 1e-4 else {}
    leading = [c for c in text if list(table.frame).index(c) < list(table.frame).index(numeric[0])]
    roles |= dict(zip(["asset"], leading, strict=False)) | chosen
    return roles | _others(labels, roles)


def _side_by_side(
    table: RawTable, labels: list[Any], roles: dict[str, Any], returns: bool
) -> dict[Any, Any]:
    """Map each asset to its columns, in a wide table with a group or a close per asset."""
    groups: dict[str, dict[str, Any]] = {}
    for label in labels:
        if pair := label if isinstance(label, tuple) else _split(label):
            groups.setdefault(pair[1], {})[names.role(pair[0]) or pair[0]] = label
    for group in groups.values():
        if "close" not in group and "adj_close" in group:
            group["close"] = group.pop("adj_close")
    if groups := {asset: group for asset, group in groups.items() if "close" in group}:
        return groups
    values = {c: _numbers(table, c) for c in labels if not re.fullmatch(r"column_\d+", str(c))}
    numeric = [label for label, column in values.items() if column.notna().any()]
    # LOW and OPEN are tickers, but Low and volume are not.
    fields = [label for role, label in roles.items() if role in names.ROLES]
    is_wide = len(fields) < 3 and all(str(label).isupper() for label in fields)
    # A column of asset names or of volumes shows that the other columns are fields, not assets.
    is_wide &= "asset" not in roles or (
        roles["asset"] in numeric and values[roles["asset"]].std() > 0
    )
    is_wide &= returns or not any(_is_count(values[label]) for label in numeric)
    if not numeric or not is_wide or _is_bar([values[label] for label in numeric[:4]], True):
        raise UserError(
            f"There is no close column in {table.origin}. {_listed(table)} Name it with "
            "data.columns.close=NAME, and the others likewise."
        )
    return {str(label): {"close": label} for label in numeric}


def _is_count(column: pd.Series) -> bool:
    """Whether a column looks like a volume, not a price: large, erratic whole numbers."""
    values = column[column > 0]
    if len(values) < 4 or (values % 1).any() or values.median() < 1000:
        return False
    changes = values.apply(np.log).diff().dropna()
    reverses = (changes * changes.shift() < 0).sum() >= 0.55 * (len(changes) - 1)
    return bool(changes.abs().median() > 0.12 and reverses)


def _split(label: str) -> tuple[str, str] | None:
    """Split a label such as "AAPL.Close" or "close_AAPL" into its field and asset."""
    cuts = [(label[: m.start()], label[m.end() :]) for m in re.finditer("[ _.:]", label)]
    pairs = [pair for cut in cuts for pair in (cut, cut[::-1]) if names.role(pair[0]) and pair[1]]
    return max(pairs, key=lambda pair: len(pair[0]), default=None)


def _is_bar(four: list[pd.Series], any_order: bool = False) -> bool:
    """Whether these are an open, a high, a low and a close."""
    if len(four) < 4 or (prices := pd.concat(four, axis="columns").dropna()).empty:
        return False
    most, least = prices.max(axis="columns"), prices.min(axis="columns")
    highs, lows = (prices.eq(end, axis=0).mean().to_numpy() > 0.9 for end in (most, least))
    if any_order:
        # A bar's range is about as wide as its moves. Calm assets lie many moves apart.
        is_narrow = (most - least).median() < 5 * prices.diff().abs().mean().mean()
        is_narrow &= len(prices) > 9 and (most / least).median() < 1.1
        return bool(highs.any() and lows.any() and is_narrow)
    return bool(highs[1] and lows[2] and (most / least).median() < 2)


def _one_side(roles: dict[str, Any]) -> bool:
    return not {"bid", "ask"} <= roles.keys()


def _others(labels: list[str], roles: dict[str, Any]) -> dict[str, str]:
    """Map the columns without a role to their own names, skipping an unnamed row counter."""
    taken = {"column_1", *names.ROLES, *roles.values()}
    return {c: c for c in labels if c not in taken and names.role(c) not in ("time", "asset")}


def _numbers(table: RawTable, label: Any) -> pd.Series:
    return parse_numbers(table.frame[label], table.decimal)[0]


def _listed(table: RawTable) -> str:
    return f"Its columns are {', '.join(map(str, table.frame.columns[:20]))}."
