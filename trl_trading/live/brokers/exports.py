"""Reading the files of trades and of positions that brokers export, or that a user keeps.

A new broker's file should need no more than new names in the tables at the top.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions, find_files
from trl_trading.data.readers.tables import RawTable, read_tables
from trl_trading.data.readers.values import parse_numbers, read_numbers, read_times
from trl_trading.errors import UserError
from trl_trading.live.brokers.base import AccountSetup, Activity
from trl_trading.utils.options import suggest

# For each role, its headings from most to least certain, in `names.plain` form.
_HEADINGS = {
    "time": "orderexecutiontime executiontime exectime filledtime filledat transactiontime "
    "datetime timeutc dateutc timestamp tradetime time tradedate rundate transactiondate "
    "activitydate date",
    "asset": "asset symbol ticker tickersymbol symbolscrip tradingsymbol scrip instrument "
    "financialinstrument pair tic code stock security market isin name",
    "quantity": "filledqty filledquantity executedqty quantity qty qtyquantity shares noofshares "
    "units position quantityavailable filled executed size",
    "price": "filledavgprice fillprice avgfillprice executionprice tradeprice tprice avgprice "
    "averageprice price priceshare pricepershare shareprice unitprice",
    "amount": "netamount netcash amount total totalamount proceeds trademoney principalamount "
    "value consideration cost",
    "value": "marketvalue mktvalmarketvalue currentvalue positionvalue value curval totalvalue",
    # Each of these may say what a row is. The last few often say something else, such as "Cash".
    "kind": "kind side action buysell bs tradetype transactiontype transcode transaction "
    "direction activity activitytype",
    "vague": "type ordertype longshort description",
    "account": "accountnumber accountid account clientaccountid",
    "id": "tradeid execid executionid ibexecid transactionid id",
}
_FEE = re.compile(
    r"(?!(currency|ccy)(?!conv))(.*)(comm|fee|tax|stamp|brokerage|charge|levy|duty).*|[cis]?gst|[hp]st|vat|stt|ctt|taf|ftt|sebi"
)
_NOT_A_FEE = re.compile(r".*(currency|ccy|asset|coin|rate|comment|commodity|taxlot).{0,2}")
# What a row is, by the words in its cell. The word that comes first counts.
_WORDS = {
    "buy": r"buy|bought|bot|purchased?|cover|bto|^btc$|^b$|reinvest shares|reinvestment",
    "sell": r"sell|sold|sale|sld|short(?!.term)|sto|stc|^s$",
    "fill": r"^fill$|^trade$",
    "dividend": r"dividends?|c?div|cap(ital)? gains?|distribution",
    "interest": r"interest|int",
    "funding": r"funding",
    "fee": r"fees?|tax|withholding",
    "split": r"split",
    "deposit": r"deposit",
    "withdrawal": r"withdrawal",
    "transfer": r"transfer(red)?|journal|wire|ach",
}
_KINDS = re.compile("|".join(rf"\b(?P<{kind}>{words})\b" for kind, words in _WORDS.items()), re.I)
_CASH = re.compile(r"(?i)cash\b.*|pending activity|usd( cash)?|(fcash|core|[a-z]{3}xx)(\*\*)?")
_TOTAL = re.compile(r"(?i)(\w+ ){0,2}(sub)?totals?:?")
# The sections of an Interactive Brokers statement that follow its trades, and move cash.
_SECTIONS = {"Deposits & Withdrawals": "transfer", "Dividends": "dividend", "Interest": "interest"}
_SECTIONS |= {"Withholding Tax": "fee", "Fees": "fee"}
_PARENTS = {"done": "done filled filledqty executed executedqty cumqty", "start": "start starttime"}
_PARENTS["deadline"] = "deadline end endtime due duetime until"
_UNREAD = re.compile("limit|price|stop|max|urgency|participation|pov|tif|time|expir|remain|left")
_PARENTS_FORM = "It should have the columns asset, side, quantity and done."
FILLS_FORM = "time,asset,quantity,price,fee"
_HOLDINGS_FORM = "It should have the columns asset and quantity, and a row named cash."


class _Export:
    """The table in a file, without empty rows or repeated headers."""

    def __init__(self, path: Path, options: ReadOptions, form: str) -> None:
        if not (tables := read_tables(find_files(path)[0], options, _HEADINGS["quantity"].split())):
            raise UserError(f"{path} has no column of quantities. {form}")
        frame = tables[0].frame
        self.plain = {names.plain(label): label for label in frame.columns[::-1]}
        if not self.labels("quantity") or not self.labels("asset"):
            raise UserError(f"{path} has no column of assets, or none of quantities. {form}")
        is_header = frame[self.labels("quantity")[0]] == self.labels("quantity")[0]
        self.table: RawTable = replace(tables[0], frame=frame[~is_header].dropna(how="all"))
        for label in frame.columns[1:] if frame.columns[0] != "column_1" else ():
            if label.startswith("column_"):  # as for 1,200 without quotes
                is_number = self.text(label).str.fullmatch(r"[-+\d.,]+")
                if is_number.any() and not self.is_statement:
                    raise self.table.bad(
                        is_number.idxmax(), label, "under no heading. Correct that row."
                    )
        for label in self.labels("account")[:1]:
            rows = (self.text(label) != "") & (self.text(self.labels("asset")[0]) != "")
            if len(found := self.text(label)[rows].unique()) > 1:
                raise UserError(
                    f"{path} has the accounts {found[0]} and {found[1]}. Export one alone."
                )

    @property
    def is_statement(self) -> bool:
        """Whether each line starts with the name of its section, and then Header or Data."""
        return list(self.table.frame.columns[1:2]) == ["Header"]

    def labels(self, role: str) -> list[Any]:
        return [self.plain[name] for name in _HEADINGS[role].split() if name in self.plain]

    def text(self, label: Any) -> pd.Series:
        cells = self.table.frame[label].astype("str").fillna("")
        return cells.str.replace(r"^\s*(--?\s*$|')|^\s+|\s+$", "", regex=True)

    def numbers(self, label: Any) -> np.ndarray:
        return read_numbers(self.table, label).fillna(0.0).to_numpy()

    def keep(self, rows: pd.Series) -> None:
        self.table = replace(self.table, frame=self.table.frame[rows])


def read_holdings(
    path: Path, bars: Bars, short: bool, currency: str | None = None
) -> tuple[float, dict[str, float]]:
    """Read the cash, which must be in `currency`, and the real shares of each position."""
    if not path.is_file():
        raise UserError(f"There is no holdings file at {path}. Check the path.")
    try:
        export = _Export(path, ReadOptions(), _HOLDINGS_FORM)
    except UserError as error:  # the reader names a key of the price file
        remedy = "Write them without a mark for thousands, and with a point for decimals."
        raise UserError(re.sub("Name the decimal mark.*", remedy, str(error))) from None
    cash, held = _positions(export, bars.assets, currency or bars.currency)
    if cash is None and "cash" in bars.assets:
        raise UserError(
            f"The data has an asset named 'cash', so in {path} that row is its units. Give the "
            "money in a row named in capitals, as in: CASH,1000"
        )
    if cash is None:
        raise UserError(f"{path} has no row for cash. Add one, as in: cash,1000")
    priced = [str(name) for name in bars["close"].ffill().iloc[-1].dropna().index]
    meant = names.match_assets(held.index, priced)
    if unknown := [name for name in held.index if name not in meant]:
        raise UserError(
            f"{path} holds {', '.join(unknown)}, for which the policy has no price. Add it to the "
            f"data, or leave it out. {suggest(unknown[0], priced)}"
        )
    held = held.groupby(held.index.map(meant)).sum()
    if not short and (held < 0).any():
        raise UserError(
            f"{path} is short of {held.idxmin()}, but this account cannot be. Close that first."
        )
    if cash <= 0 and held.empty:
        raise UserError(f"{path} has nothing to trade with. Add cash.")
    return cash, {str(asset): float(value) for asset, value in held.items()}


def _positions(
    export: _Export, assets: Sequence[str], currency: str | None
) -> tuple[float | None, pd.Series]:
    """Return the sum of the rows of cash, if there are any, and the units under each other name."""
    asset, cells = (export.text(export.labels(role)[0]) for role in ("asset", "quantity"))
    is_known = asset.isin(assets)
    is_cash = asset.str.fullmatch(_CASH.pattern) & ~is_known
    for label in export.labels("value")[:1]:  # a row of cash has its money there
        cells = cells.mask(is_cash & (export.text(label) != ""), export.text(label))
    is_note = (cells == "") & ((asset == "") | asset.str.contains(" ") | is_cash)
    is_used = ~(is_note | (asset.str.fullmatch(_TOTAL.pattern) & ~is_known))
    numbers, _ = parse_numbers(cells, export.table.decimal)
    is_money = cells.str.contains(names.CURRENCY) & ~is_cash
    if (
        bad := is_used & (numbers.isna() | (asset == "") | cells.str.contains("%") | is_money)
    ).any():
        line = f"{asset[bad].iloc[0]},{cells[bad].iloc[0]}".rstrip(",")
        place = export.table.place(bad.idxmax())
        raise UserError(f"In {place}, {line!r} is not an asset and its units. Correct that row.")
    for label in export.labels("kind") + export.labels("vague"):
        numbers = numbers.mask(export.text(label).str.lower() == "short", -numbers.abs())
    if (again := export.table.frame.duplicated() & is_used & (numbers != 0)).any():
        place = export.table.place(again.idxmax())
        raise UserError(f"{place} repeats another row. Delete it or, if both count, add them up.")
    for label in (export.plain[name] for name in names.CURRENCY_COLUMNS if name in export.plain):
        codes = export.text(label)[is_used & is_cash & (numbers != 0)].str.upper()
        if len(found := sorted({*codes, (currency or "").upper()} - {""})) > 1:
            raise UserError(
                f"{export.table.origin} has cash in {' and '.join(codes.unique())}. Write it as "
                f"one row, in {currency or found[0]}."
            )
    is_held = is_used & ~is_cash & (numbers != 0)
    cash = float(numbers[is_used & is_cash].sum()) if (is_used & is_cash).any() else None
    return cash, numbers[is_held].groupby(asset[is_held]).sum()


def read_activities(
    path: Path, setup: AccountSetup, options: ReadOptions, likely: Sequence[pd.DatetimeIndex]
) -> Iterator[Activity]:
    """Read a file of fills. An activity's `id` is its row's place, and its `order_id` any trade id.

    Args:
        likely: sets of days, from the most likely on, that tell a day from a month.
    """
    export = _Export(path, options, f"Head it {FILLS_FORM}.")
    if lacking := [role for role in ("time", "price") if not export.labels(role)]:
        raise UserError(f"{path} has no column {lacking[0]!r}. Head it {FILLS_FORM}.")
    labels = {role: found[0] for role in _HEADINGS if (found := export.labels(role))}
    if export.is_statement:
        yield from _cash_sections(export)
        export.keep(export.text(first := export.table.frame.columns[0]) == first)
    is_dated = export.text(labels["time"]).str.contains(r"^\w{0,9}\W?\d")
    is_total = export.text(export.table.frame.columns[0]).str.fullmatch(_TOTAL.pattern)
    export.keep(~is_total & (is_dated | export.text(labels["price"]).str.contains(r"\d")))
    if "id" in labels:  # exports that overlap repeat rows whole
        export.keep(~export.table.frame.duplicated() | (export.text(labels["id"]) == ""))
    if export.table.frame.empty:
        return
    table = export.table
    rows = pd.DataFrame({"time": _times(export, options, likely)}, table.frame.index)
    rows["asset"] = export.text(labels["asset"])
    meant = names.match_assets(rows["asset"].unique(), setup.assets)
    rows["asset"] = rows["asset"].map(lambda name: meant.get(name, name))
    for role in "quantity", "price", "amount":
        rows[role] = export.numbers(labels[role]) if role in labels else 0.0
    rows["value"] = (rows["quantity"] * rows["price"]).abs()
    rows["value"] *= rows["asset"].map(setup.multipliers).fillna(1.0).astype(float)
    rows["fee"], rows["kind"], rows["side"] = _fees(export), *_kinds(export)
    has_column = export.labels("kind") not in ([], [export.plain.get("kind")])
    rows["has_sides"] = bool(rows["side"].any()) or has_column
    rows["trade_id"] = export.text(labels["id"]) if "id" in labels else ""
    if "cost" in export.plain:  # in our own files it is the fee, and in others the amount
        cost = np.abs(export.numbers(export.plain["cost"]))
        is_fee = (cost < rows["value"] / 2) & (rows["fee"] == 0)
        rows["fee"] = rows["fee"].mask(is_fee, cost)
        if labels["amount"] == export.plain["cost"]:
            rows["amount"] = rows["amount"].mask(cost < rows["value"] / 2, 0.0)
    # Where purchases have negative amounts, a positive one is a sale's.
    is_bought = (rows["kind"] == "fill") & (rows["quantity"] > 0) & (rows["side"] >= 0)
    is_signed: Any = (is_bought & (rows["amount"] < 0)).any()
    row: Any
    for row in rows.itertuples():
        is_sweep = _CASH.fullmatch(str(row.asset)) and row.asset not in setup.assets
        if not (is_sweep and row.kind == "fill"):  # a money-market fund counts as cash
            yield _activity(row._replace(asset="") if is_sweep else row, table, labels, is_signed)


def _cash_sections(export: _Export) -> Iterator[Activity]:
    table, headings = export.table, list[str]()
    for row, (section, line, *cells) in zip(
        table.frame.index, table.frame.fillna("").to_numpy(), strict=True
    ):
        headings = cells if line == "Header" else headings
        found = dict(zip(headings, cells, strict=False))
        day = found.get("Date") or found.get("Settle Date")
        if section in _SECTIONS and line == "Data" and day:
            try:
                time, amount = pd.Timestamp(day), float(found["Amount"].replace(",", ""))
            except (KeyError, ValueError):
                raise UserError(f"{table.place(row)} has no date and amount. Correct it.") from None
            kind: Any = _SECTIONS[section]
            yield Activity(table.place(row), time, kind, amount=amount)


def _times(export: _Export, options: ReadOptions, likely: Sequence[pd.DatetimeIndex]) -> pd.Series:
    """Read each row's time. Rows that were added later may be written in another way."""
    label, *others = export.labels("time")
    text = export.text(label)
    if others and text.str.fullmatch(r"\d\d?:\d\d.*|").all():  # the date is in another column
        text = (export.text(others[0]) + " " + text).str.strip()
    text = text.str.replace(r".* as of | [ECMP][SD]?T$", "", regex=True)
    text = text.str.replace(r"(\d)(?:;|, )(\d\d:|\d{6})", r"\1 \2", regex=True)
    shape = text.str.replace(r"[ T]\d\d?:\d\d(:[\d.]+)?", " T", regex=True)
    shape = shape.str.replace(r"^\d{4}", "Y", regex=True).str.replace(r"\d+", "9", regex=True)
    zoned = shape.str.contains(r"T ?(?:Z|UTC|GMT|[+-])")
    parts = []
    for (is_iso, _), cells in text.groupby([shape.str.startswith("Y"), zoned]):
        table = replace(export.table, frame=cells.to_frame(label))
        own = replace(options, date_format=None) if is_iso else options
        for days in likely:
            with suppress(UserError):
                parts.append(read_times(table, [label], own, days, intraday=True).values)
                break
        else:
            parts.append(read_times(table, [label], own, intraday=True).values)
    return pd.concat(parts)


def _fees(export: _Export) -> np.ndarray | float:
    """Sum each row's fees, whatever their sign. A column that is their total counts alone."""
    plain = {name.removesuffix("usd"): label for name, label in export.plain.items()}
    labels = [v for k, v in plain.items() if _FEE.fullmatch(k) and not _NOT_A_FEE.fullmatch(k)]
    labels = [label for label in labels if "total" in names.plain(label)][:1] or labels
    return sum((np.abs(export.numbers(label)) for label in labels), 0.0)


def _kinds(export: _Export) -> tuple[pd.Series, pd.Series]:
    """Return each row's kind of activity, and the side of a fill: 1, -1, or 0 if none is given."""
    table, kinds = export.table, pd.Series("", export.table.frame.index)
    named, known = export.labels("kind"), {*export.labels("asset"), export.plain.get("description")}
    for label in (*named, *(label for label in table.frame if label not in named)):
        if label not in named and not str(table.frame[label].iloc[0]).strip()[:1].isalpha():
            continue
        cells = export.text(label).str.replace("_", " ")
        words = {
            cell: (found := _KINDS.search(cell)) and found.lastgroup for cell in cells.unique()
        }
        said = cells.map(words).fillna("")
        if label in named and (bad := (said == "") & (cells != "") & (kinds == "")).any():
            problem = f"which is none of {', '.join(_WORDS)}. Correct it, or delete the row."
            raise table.bad(bad.idxmax(), label, problem)
        # Any other column counts if each of its cells starts with such a word.
        is_plain = all(_KINDS.match(cell) for cell in words if cell)
        if label in named or (is_plain and label not in known):
            kinds = kinds.mask(kinds.isin(("", "fill")) & (said != ""), said)
    side = kinds.map({"buy": 1, "sell": -1}).fillna(0)
    return kinds.mask(kinds.isin(("", "buy", "sell")), "fill"), side


def _activity(row: Any, table: RawTable, labels: dict[str, Any], is_signed: bool) -> Activity:
    kind: Any = row.kind
    place, quantity, amount = table.place(row.Index), row.quantity, row.amount

    def refuse(role: str, problem: str) -> UserError:
        if role not in labels:
            return UserError(f"{place} needs a column {role!r}. Add it.")
        return table.bad(row.Index, labels[role], f"{problem} Correct that row.")

    if quantity and not row.asset and kind != "dividend":
        raise refuse("asset", "but a quantity needs one.")
    if kind in ("fill", "split") and not quantity:
        raise refuse("quantity", f"but a {kind} needs one.")
    if kind != "fill":
        is_paid = kind in ("withdrawal", "fee") and not is_signed
        kind = "transfer" if kind in ("deposit", "withdrawal") else kind
        moved = quantity if kind in ("transfer", "split", "fee") else 0.0
        if not (amount or moved or row.fee):
            raise refuse("amount", f"but a {kind} needs one.")
        # A broker's total is net of the tax and the fees beside it. Our own `amount` is not.
        is_net = amount and (labels["amount"] != "amount" or (kind == "fee" and row.fee == amount))
        amount = (-abs(amount) if is_paid else amount) - (0.0 if is_net else row.fee)
        return Activity(place, row.time, kind, row.asset, moved, amount=amount)
    if row.price <= 0:
        raise refuse("price", "but a fill needs a price above 0.")
    if row.side > 0 > quantity:
        raise refuse("quantity", "but the row is a purchase.")
    side, fee = row.side or np.sign(quantity), row.fee
    implied = side * (abs(amount) - row.value)  # the fees, if the amount is net of them
    slack = 0.011 + 1e-5 * row.value
    may_be_sale = row.has_sides or (amount and ((is_signed and amount > 0) or implied < -slack))
    if may_be_sale and not row.side and side > 0:
        raise UserError(
            f"{place} may be a sale, but nothing gives the side. Write buy or sell in a column "
            "`side`, or a sale's quantity as negative."
        )
    if amount and abs(implied) > slack:
        rounding = min(0.005 * abs(quantity), 1e-3 * row.value) + slack  # of the price
        if not -rounding <= implied - fee <= (rounding if fee else 0.02 * row.value):
            expected = row.value + side * fee
            raise refuse(
                "amount", f"but the quantity, the price and the fees give {expected:,.2f}."
            )
        fee = fee if abs(implied - fee) < 1e-6 else implied
    return Activity(
        place,
        row.time,
        "fill",
        row.asset,
        side * abs(quantity),
        row.price,
        fee,
        order_id=row.trade_id,
    )


def read_parents(path: Path, bars: Bars) -> pd.DataFrame:
    """Read each order's `asset`, `side`, `quantity`, what is `done`, `start` and `deadline`."""
    if not path.is_file():
        raise UserError(f"There is no file of parent orders at {path}. Check the path.")
    export = _Export(path, ReadOptions(), _PARENTS_FORM)
    found = {
        role: next((export.plain[n] for n in its.split() if n in export.plain), None)
        for role, its in _PARENTS.items()
    }
    roles = {"asset": export.labels("asset")[0], **found}
    roles["quantity"] = next((n for n in export.labels("quantity") if n != found["done"]), None)
    if None in (found["done"], roles["quantity"]) or export.table.frame.empty:
        raise UserError(f"{path} does not say what was ordered and what is done. {_PARENTS_FORM}")
    for name, label in export.plain.items():
        if _UNREAD.search(name) and label not in roles.values() and export.text(label).any():
            raise UserError(
                f"{path} has the column {label!r}, which would have no effect. {_PARENTS_FORM} "
                "The columns start and deadline may follow."
            )
    asset, quantity, side = (
        export.text(roles["asset"]),
        export.numbers(roles["quantity"]),
        _kinds(export)[1],
    )
    table = pd.DataFrame({"asset": asset.map(names.match_assets(asset.unique(), bars.assets))})
    table = table.assign(quantity=abs(quantity), done=abs(export.numbers(found["done"])))
    has_sides = bool(side.any() or export.labels("kind"))
    table["side"] = side if has_sides else np.sign(quantity)
    for name in "start", "deadline":
        text = export.text(found[name]) if found[name] else pd.Series("", table.index)
        times = pd.to_datetime(text.where(text.str.contains(":")), format="mixed", errors="coerce")
        table[name] = times.dt.strftime("%H:%M").fillna(text.map({"": ""}))
    problems = {
        "asset": (table["asset"].isna(), "which the data lacks."),
        "quantity": (
            (table["side"] * quantity == 0) | ((side > 0) & (quantity < 0)),
            "but an order needs a side and a size, and a purchase a positive one.",
        ),
        "done": (table["done"] > table["quantity"], "which is more than the whole order."),
        **{
            name: (table[name].isna(), "which is no time such as 15:30.")
            for name in ("start", "deadline")
        },
    }
    for role, (is_bad, problem) in problems.items():
        if is_bad.any():
            raise export.table.bad(is_bad.idxmax(), roles[role], f"{problem} Correct that row.")
    if (again := export.table.frame.duplicated()).any():
        raise UserError(f"{export.table.place(again.idxmax())} repeats another row. Delete it.")
    return table


def read_canceled(path: Path) -> set[str]:
    """Return the ids that a user has marked as canceled in our file of orders."""
    tables = read_tables(find_files(path)[0], ReadOptions(decimal="."), ("decidedat",))
    if not tables or not {"id", "status"} <= set(frame := tables[0].frame):
        raise UserError(f"{path} is not a file of our orders. Name another in broker.orders.")
    return set(frame["id"][frame["status"].astype("str").str.lower().str.startswith("cancel")])
