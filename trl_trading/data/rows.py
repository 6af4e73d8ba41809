"""One table as rows of `time`, `asset` and numeric fields, each row with a close."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import ADJUSTMENT, PRICES
from trl_trading.data.columns import Columns, name_columns
from trl_trading.data.names import EMPTY, ROLES
from trl_trading.data.numbers import parse_numbers, read_numbers
from trl_trading.data.reading import Reading
from trl_trading.data.tables import Table
from trl_trading.data.times import read_times
from trl_trading.errors import UserError

SPREAD = "spread"
_TOTAL_LOSS = 1e-8  # what is left of a price after it


@dataclass(frozen=True)
class Rows:
    """
    Attributes:
        frame: indexed like the table that it is from.
        table: that one, less its cells.
        utc: whether the times are known to be UTC.
    """

    frame: pd.DataFrame
    table: Table
    columns: Columns
    utc: bool


def read_rows(table: Table, how: Reading) -> Rows:
    nothing = UserError(f"There is no row with a close in {table.origin}. Check the file.")
    if table.frame.empty:
        raise nothing
    columns = name_columns(table, how.columns or {}, how.values != "prices")
    labels = [roles.get("close", roles.get("bid")) for roles in columns.assets.values()]
    cells = table.frame[labels]
    blank = cells.select_dtypes(exclude="number").isin(EMPTY)
    blank = blank.reindex(columns=cells.columns, fill_value=False)
    table = _where(table, (cells.notna() & ~blank).any(axis="columns"))
    if table.frame.empty:
        raise nothing
    times, utc = read_times(table, columns.time, how)
    parts = [
        _asset_rows(table, times, asset, roles, how, columns.is_crsp)
        for asset, roles in columns.assets.items()
    ]
    frame = pd.concat(parts).dropna(axis="columns", how="all")
    if frame.empty:
        raise nothing
    if columns.ticks and pd.DatetimeIndex(times).is_normalized:
        columns = replace(columns, ticks=False)
    return Rows(frame, replace(table, frame=pd.DataFrame()), columns, utc)


def is_wanted(times: pd.Series, assets: pd.Series, how: Reading) -> pd.Series:
    """The rows that the selected bars are made of. Only in those is a bad value refused."""
    margin = clock.duration(how.bar) + clock.DAY if how.bar else pd.Timedelta(0)
    wanted = assets.isin(how.assets) if how.assets else pd.Series(True, times.index)
    if how.start:
        wanted &= times >= clock.moment(how.start, "start") - margin
    if how.end:
        wanted &= times <= clock.moment(how.end, "end", last=True) + margin
    return wanted


def adjusted(rows: Rows, how: Reading) -> pd.DataFrame:
    """With the prices and the volume on the scale of the adjusted close."""
    frame = rows.frame.copy(deep=False)
    lacking = frame["adj_close"].isna()
    # An asset with no adjusted close at all stays raw; half an adjustment would fake a jump.
    if lacking.any() and (partly := lacking & frame["asset"].isin(frame["asset"][~lacking])).any():
        if not (wanted := partly & is_wanted(frame["time"], frame["asset"], how)).any():
            return adjusted(replace(rows, frame=frame[~partly]), how)
        row = frame[wanted].iloc[0]
        raise UserError(
            f"In {rows.table.place(row.name)}, {describe(row)} has a close but no adjusted close. "
            "Fill it in, delete the row, or use raw prices with data.adjust=false."
        )
    close = frame.pop("adj_close").where(~lacking, frame["close"])
    factor = close / frame["close"]
    scaled = {name: frame[name] * factor for name in ("open", "high", "low") if name in frame}
    if "volume" in frame:
        scaled["volume"] = frame["volume"] / factor
    return frame.assign(**scaled, close=close, **{ADJUSTMENT: factor})


def describe(row: pd.Series) -> str:
    return f"{row['asset']} at {clock.label(row['time'])}"


def _asset_rows(
    table: Table,
    times: pd.Series,
    asset: str | None,
    roles: dict[str, Any],
    how: Reading,
    is_crsp: bool,
) -> pd.DataFrame:
    assets = _assets(table, asset, roles)
    wanted = is_wanted(times, assets, how)
    if how.values == "prices":
        fields = {n: read_numbers(table, roles[n], wanted) for n in ROLES[2:] if n in roles}
    else:
        fields = {"close": _growth(table, roles, wanted, how.values)}
        fields |= {n: read_numbers(table, roles[n], wanted) for n in roles.keys() & {"volume"}}
    for name in (n for n in (*PRICES, "adj_close", "split_factor", "bid", "ask") if n in fields):
        if is_crsp:  # which writes 0 for no price
            fields[name] = fields[name].abs().mask(fields[name] == 0)
        # A zero open, high or low is repaired later.
        bad = fields[name] < 0 if name in PRICES[:3] else fields[name] <= 0
        if bad.any():
            if (bad & wanted).any():
                row: Any = (bad & wanted).idxmax()
                bar = describe(pd.Series({"asset": assets[row], "time": times[row]}))
                raise UserError(
                    f"In {table.place(row)}, the {name} of {bar} is {fields[name][row]:g}, in "
                    f"column {roles[name]!r}. {_remedy(fields[name])}"
                )
            fields[name] = fields[name].mask(bad)
    _derive(fields)
    for name, label in roles.items():
        if name not in ROLES and name not in fields:
            fields |= _extra(table, name, label)
    frame = pd.DataFrame({"time": times, "asset": assets, **fields}, copy=False)
    return frame[frame["close"].notna()] if frame["close"].hasnans else frame


def _remedy(prices: pd.Series) -> str:
    if (prices < 0).sum() >= 0.2 * prices.count():
        return (
            "If the file holds returns, set data.values=returns for fractions, or "
            "data.values=percent. Prices must be above zero."
        )
    return (
        "Prices must be above zero: correct it, delete the row to leave a gap, or leave it out "
        "with data.start or data.end."
    )


def _growth(table: Table, roles: dict[str, Any], wanted: pd.Series, values: str) -> pd.Series:
    """One plus each return, which `compounded` turns into prices."""
    if "close" not in roles:
        raise UserError(f"{table.origin} has no returns. Name them with data.columns.close=NAME.")
    # CRSP writes letters for a missing return, and French these numbers.
    is_code = table.frame[roles["close"]].isin(list("ABCDE"))
    returns = read_numbers(table, roles["close"], wanted & ~is_code)
    growth = 1 + returns.mask(returns.isin([-99.99, -999])) / (100 if values == "percent" else 1)
    if growth.count() > 2 and growth.min() > 1 and growth.median() > 1.15:
        raise UserError(
            f"In {table.origin}, column {roles['close']!r} only ever gains, typically "
            f"{growth.median() - 1:,.0%} a bar. If it holds prices, drop data.values={values}."
        )
    if (bad := (growth < 0) & wanted).any():
        remedy = "Correct it" if values == "percent" else "For percentages, set data.values=percent"
        raise table.bad(bad.idxmax(), roles["close"], f"which is a loss of over 100%. {remedy}.")
    return growth.mask(growth < 0).clip(lower=_TOTAL_LOSS)


def compounded(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows whose closes are growth factors, as prices that stood at 100 before the first."""
    rows = rows.sort_values("time", kind="stable")
    return rows.assign(
        close=100 * rows.groupby("asset", observed=True)["close"].cumprod().to_numpy()
    )


def _derive(fields: dict[str, pd.Series]) -> None:
    if "bid" in fields and "ask" in fields:
        bid, ask = fields.pop("bid"), fields.pop("ask")
        fields.setdefault("close", (bid + ask) / 2)
        fields[SPREAD] = (2 * (ask - bid) / (bid + ask)).clip(lower=0)
    if "split_factor" in fields:
        fields.setdefault("adj_close", fields["close"] / fields.pop("split_factor"))
    if "money_volume" in fields:
        fields.setdefault("volume", fields["money_volume"] / fields["close"])
    if "volume" in fields:  # -1 is some brokers' word for unknown
        fields["volume"] = fields["volume"].where(fields["volume"] >= 0)


def _extra(table: Table, name: str, label: Any) -> dict[str, pd.Series]:
    """A further column, unless it is text. Whatever is no number in it counts as unknown."""
    column = table.frame[label]
    if parse_numbers(column.dropna().head(100), table.decimal)[1].mean() > 0.5:
        return {}
    return {name: parse_numbers(column, table.decimal)[0]}


def _assets(table: Table, asset: str | None, roles: dict[str, Any]) -> pd.Series:
    index = table.frame.index
    if "asset" not in roles:
        only = pd.Categorical.from_codes(
            np.zeros(len(index), np.int8), pd.Index([asset or table.stem])
        )
        return pd.Series(only, index)
    names = table.frame[roles["asset"]].astype("str").str.strip()
    if (empty := names.isna() | (names == "")).any():
        raise UserError(f"In {table.place(empty.idxmax())}, the asset has no name. Fill it in.")
    return names.astype("category")


def _where(table: Table, keep: pd.Series) -> Table:
    return table if keep.all() else replace(table, frame=table.frame[keep])
