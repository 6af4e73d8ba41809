"""Reading what a user holds."""

from pathlib import Path

import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions, find_files
from trl_trading.data.readers.tables import read_tables
from trl_trading.data.readers.values import parse_numbers
from trl_trading.errors import UserError
from trl_trading.utils.options import suggest

_FORM = "It should have the columns asset and quantity, and a row named cash."


def read_holdings(path: Path, bars: Bars, short: bool) -> tuple[float, dict[str, float]]:
    """Read the cash, and the real shares of each position."""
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
    if cash <= 0 and held.empty:
        raise UserError(f"{path} has nothing to trade with. Add cash.")
    return cash, {str(asset): float(value) for asset, value in held.items()}


def _quantities(path: Path) -> pd.Series:
    """Read the quantity of each asset, summing repeated rows."""
    if not path.is_file():
        raise UserError(f"There is no holdings file at {path}. Check the path.")
    tables = read_tables(find_files(path)[0], ReadOptions(), names.QUANTITY)
    labels = {names.plain(label): label for table in tables[:1] for label in table.frame}
    if not (quantities := [labels[name] for name in names.QUANTITY if name in labels]):
        raise UserError(f"{path} has no column of quantities. {_FORM}")
    if not (assets := [label for label in labels.values() if names.role(label) == "asset"]):
        raise UserError(f"{path} has no column of assets. {_FORM}")
    table, columns = tables[0], [min(assets, key=names.ranked), quantities[0]]
    for label in table.frame.columns[1:]:  # as when 1,200 is written without quotes
        row = table.frame[label].first_valid_index()
        if label.startswith("column_") and row is not None and table.frame.columns[0] != "column_1":
            raise table.bad(row, label, "under no heading. Correct that row.")
    rows = table.frame[columns].astype("str").fillna("").map(str.strip)
    # Files that were pasted together repeat the header.
    rows = rows[(rows != "").any(axis="columns") & (rows[columns[1]] != columns[1])]
    asset, cells = (rows[label].astype("str") for label in columns)
    numbers, _ = parse_numbers(cells, table.decimal)
    is_money = cells.str.contains(names.CURRENCY) & (asset.str.lower() != "cash")
    if (bad := numbers.isna() | (asset == "") | cells.str.contains("%") | is_money).any():
        line = ",".join(rows[bad].iloc[0]).rstrip(",")
        raise UserError(f"In {path}, {line!r} is not an asset and its units. Correct that row.")
    return numbers.groupby(asset.str.removeprefix("'")).sum()
