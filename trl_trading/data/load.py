"""From a user's tables to `Bars`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from trl_trading.data.bars import ADJUSTMENT, PRICES, Bars
from trl_trading.data.columns import ROLES, name_columns, names_assets
from trl_trading.data.source import Source
from trl_trading.data.tables import Table, find_files, from_frame, read_table
from trl_trading.data.values import read_numbers, read_times
from trl_trading.errors import OptionError, UserError
from trl_trading.options import checked

SAMPLE = Path(__file__).parent / "sample" / "stocks.csv.gz"


def load_bars(
    source: str | Path | pd.DataFrame | None = None,
    *,
    adjust: bool = True,
    stamp: Literal["start", "end"] = "start",
) -> Bars:
    """Read bars from a file, a folder, a glob or a DataFrame; the bundled sample by default.

    Args:
        source: one asset, a long panel with an asset column, or a file per asset.
        adjust: put the prices and the volume on the scale of the adjusted close, if there is one.
        stamp: whether the times mark a bar's start or its end.
    """
    if stamp not in ("start", "end"):
        raise OptionError("stamp", f"={stamp!r} is not valid: it should be 'start' or 'end'.")
    if isinstance(source, pd.DataFrame):
        tables = [from_frame(source)]
    else:
        files = find_files(SAMPLE if source is None else source)
        tables = [read_table(file, names_assets) for file in files]
    rows = pd.concat([_tidy(table, adjust) for table in tables], keys=range(len(tables)))
    return _panel(_without_repeats(rows, tables), stamp)


@checked
@dataclass(frozen=True)
class Files(Source):
    """The options of `load_bars`, as a part that a config can name."""

    path: str | None = None
    adjust: bool = True
    stamp: Literal["start", "end"] = "start"

    def load(self) -> Bars:
        return load_bars(self.path, adjust=self.adjust, stamp=self.stamp)


def _tidy(table: Table, adjust: bool) -> pd.DataFrame:
    """One table as rows of `time`, `asset` and numeric fields, each row with a close."""
    labels = name_columns(table)
    table = replace(table, frame=table.frame[table.frame[labels["close"]].notna()])
    if table.frame.empty:
        raise UserError(f"There is no row with a close in {table.origin}. Check the file.")
    rows = {"time": read_times(table, labels.pop("time")), "asset": _assets(table, labels)}
    for name in (*PRICES, "volume", "adj_close"):
        if name in labels:
            rows[name] = read_numbers(table, labels[name])
    for name, label in labels.items():
        if name not in ROLES and pd.api.types.is_numeric_dtype(table.frame[label]):
            rows[name] = table.frame[label].astype("float64").replace([np.inf, -np.inf], np.nan)
    frame = pd.DataFrame(rows).dropna(axis="columns", how="all")
    _check_prices(frame, table)
    return _adjusted(frame, table) if adjust and "adj_close" in frame else frame


def _assets(table: Table, labels: dict[str, object]) -> pd.Series:
    if "asset" not in labels:
        return pd.Series(table.stem, table.frame.index)
    names = table.frame[labels["asset"]].astype("str").str.strip()
    if (empty := names.isna() | (names == "")).any():
        raise UserError(f"In {table.place(empty.idxmax())}, the asset has no name. Fill it in.")
    return names


def _check_prices(frame: pd.DataFrame, table: Table) -> None:
    for name in (*PRICES, "adj_close"):
        if name in frame and (bad := frame[name] <= 0).any():
            row = frame[bad].iloc[0]
            raise UserError(
                f"In {table.place(row.name)}, the {name} of {_bar(row)} is {row[name]:g}. "
                "Prices must be above zero: correct it, or delete the row to leave a gap."
            )


def _adjusted(frame: pd.DataFrame, table: Table) -> pd.DataFrame:
    lacking = frame["adj_close"].isna()
    # An asset with no adjusted close at all stays raw; half an adjustment would fake a jump.
    if (partly := lacking & ~lacking.groupby(frame["asset"]).transform("all")).any():
        row = frame[partly].iloc[0]
        raise UserError(
            f"In {table.place(row.name)}, {_bar(row)} has a close but no adjusted close. "
            "Fill it in, delete the row, or use raw prices with data.adjust=false."
        )
    close = frame.pop("adj_close").fillna(frame["close"])
    factor = close / frame["close"]
    scaled = {name: frame[name] * factor for name in ("open", "high", "low") if name in frame}
    if "volume" in frame:
        scaled["volume"] = frame["volume"] / factor
    return frame.assign(**scaled, close=close, **{ADJUSTMENT: factor})


def _without_repeats(rows: pd.DataFrame, tables: list[Table]) -> pd.DataFrame:
    if not rows.duplicated(["time", "asset"]).any():
        return rows
    rows = rows.drop_duplicates()
    if (clash := rows.duplicated(["time", "asset"])).any():
        row = rows[clash].iloc[0]
        number, label = rows.index[clash][0]
        raise UserError(
            f"In {tables[number].place(label)}, a second row gives other values for {_bar(row)}. "
            "Delete one of the two or, if they are different assets, add a 'ticker' column."
        )
    return rows


def _panel(rows: pd.DataFrame, stamp: str) -> Bars:
    row, times = pd.factorize(rows["time"], sort=True)
    column, assets = pd.factorize(rows["asset"], sort=True)
    fields = {}
    for name in rows.columns.drop(["time", "asset"]):
        fields[name] = np.full((len(times), len(assets)), np.nan)
        fields[name][row, column] = rows[name]
    return Bars(pd.DatetimeIndex(times), list(assets), fields, stamp)


def _bar(row: pd.Series) -> str:
    return f"{row['asset']} at {str(row['time']).removesuffix(' 00:00:00')}"
