"""Reading what a user holds."""

import json
import re
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError

from trl_trading.data import Bars, names
from trl_trading.data.files import SHEETS
from trl_trading.data.numbers import decimal_mark, parse_numbers
from trl_trading.errors import UserError
from trl_trading.live.desk import real_units
from trl_trading.options import suggest

_QUANTITY = ("quantity", "qty", "shares", "units", "position")
_FORM = "It should have the columns asset and quantity, and a row named cash."


def read_holdings(path: Path, bars: Bars, short: bool) -> tuple[float, dict[str, float]]:
    """The cash, and the positions in units of the newest bar's adjusted prices."""
    held = _quantities(path)
    is_cash = (held.index.str.lower() == "cash") & ~held.index.isin(bars.assets)
    if not is_cash.any():
        if "cash" in bars.assets:
            raise UserError(
                f"The data has an asset named 'cash', so in {path} that row is its units. Give "
                "the money in a row named in capitals, as in: CASH,1000"
            )
        raise UserError(f"{path} has no row for cash. Add one, as in: cash,1000")
    cash, held = float(held[is_cash].sum()), held[~is_cash & (held != 0)]
    close = bars["close"].ffill().iloc[-1].dropna()
    if unknown := [asset for asset in held.index if asset not in close]:
        raise UserError(
            f"{path} holds {', '.join(unknown)}, for which the policy has no price. Add it to the "
            f"data, or leave it out. {suggest(unknown[0], [str(name) for name in close.index])}"
        )
    if not short and (held < 0).any():
        raise UserError(
            f"{path} is short of {held.idxmin()}, but this account cannot be. Close that first."
        )
    units = held / pd.Series(real_units(bars, len(bars) - 1), bars.assets)[held.index]
    if cash <= 0 and units.empty:
        raise UserError(f"{path} has nothing to trade with. Add cash.")
    return cash, {str(asset): float(value) for asset, value in units.items()}


def _quantities(path: Path) -> pd.Series:
    """By asset. Several rows for one are added up."""
    if not path.is_file():
        raise UserError(f"There is no holdings file at {path}. Check the path.")
    try:
        rows, separator = _rows(path)
    except (ValueError, CalamineError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot read {path} ({reason}). Save it as CSV in UTF-8.") from error
    rows = rows.fillna("").map(str.strip)
    is_header = rows.map(names.plain).isin(_QUANTITY).any(axis="columns")
    if not is_header.any():
        raise UserError(f"{path} has no column of quantities. {_FORM}")
    header, rows = rows[is_header].iloc[0], rows[is_header.cummax() & ~is_header]
    labels = header.sort_values(key=lambda texts: texts.map(names.plain) == "name", kind="stable")
    assets = [c for c, label in labels.items() if names.role(label) == "asset"]
    if not assets:
        raise UserError(f"{path} has no column of assets. {_FORM}")
    quantity = next(c for name in _QUANTITY for c, v in header.items() if names.plain(v) == name)
    rows = rows[(rows[[assets[0], quantity]] != "").any(axis="columns")]
    cells = rows[quantity]
    numbers, _ = parse_numbers(cells, decimal_mark(cells.tolist(), separator, str(path)))
    is_money = cells.str.contains(names.CURRENCY) & (rows[assets[0]].str.lower() != "cash")
    spills = (rows.loc[:, header == ""] != "").any(axis="columns") & (header.iloc[0] != "")
    bad = numbers.isna() | (rows[assets[0]] == "") | cells.str.contains("%") | is_money | spills
    if bad.any():
        line = separator.join(rows[bad].iloc[0]).rstrip(separator)
        raise UserError(f"In {path}, {line!r} is not an asset and its units. Correct that row.")
    return numbers.groupby(rows[assets[0]].str.removeprefix("'")).sum()


def _rows(path: Path) -> tuple[pd.DataFrame, str]:
    if path.suffix.lower() in SHEETS:
        return pd.read_excel(path, header=None, dtype=str, na_filter=False, engine="calamine"), ","
    content = path.read_bytes()
    encoding = json.detect_encoding(content)
    header = re.search(f"(?i).*({'|'.join(_QUANTITY)}).*", content.decode(encoding))
    separator = max(",;\t|", key=(header[0] if header else "").count)
    options = {"header": None, "names": range(32), "dtype": str, "na_filter": False}
    rows = pd.read_csv(path, sep=separator, encoding=encoding, **options)  # type: ignore[call-overload]
    return rows.loc[:, (rows.fillna("") != "").any()], separator
