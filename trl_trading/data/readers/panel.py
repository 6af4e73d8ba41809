"""From a table to long rows of `time`, `asset` and fields, and from those to the panel."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import PRICES, UNLAGGED, VENDOR_SPLITS, Bars
from trl_trading.data.readers.columns import ColumnRoles, detect_columns
from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.names import CURRENCY_COLUMNS, EMPTY, ROLES, plain
from trl_trading.data.readers.tables import RawTable
from trl_trading.data.readers.values import parse_numbers, read_numbers, read_times
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.limits import memory
from trl_trading.utils.options import suggest

SPREAD = "spread"
UNADJUSTED = "unadjusted"  # the field of traded prices
_TOTAL_LOSS = 1e-8  # the fraction of a price left after a return of -100%
_MONDAY = pd.Timestamp("1970-01-05")
_MERGES = {"open": "first", "high": "max", "low": "min", SPREAD: "mean", VENDOR_SPLITS: "last"}
_DATABENTO_PRICE = re.compile(r"open|high|low|close|price|(bid|ask)px\d\d")
_SUMS = ["volume", "money_volume"]
LAST_DAY = " last day"  # for a bar resampled from daily bars: the date of the last one
QUOTED_IN = " currency"  # the currency of a row's prices


@dataclass(frozen=True)
class Rows:
    """One table's data as long rows of `time`, `asset` and fields.

    Attributes:
        frame: the rows, indexed like the source table.
        table: the source table without its cells, for messages.
        utc: whether the times are known to be UTC.
    """

    frame: pd.DataFrame
    table: RawTable
    columns: ColumnRoles
    utc: bool


def read_rows(table: RawTable, options: ReadOptions) -> Rows:
    nothing = UserError(f"There is no row with a close in {table.origin}. Check the file.")
    if table.frame.empty:
        raise nothing
    table = _without_fixed_point(table)
    columns = detect_columns(table, options)
    labels = [roles.get("close", roles.get("bid")) for roles in columns.assets.values()]
    cells = table.frame[labels]
    blank = cells.select_dtypes(exclude="number").isin(EMPTY)
    blank = blank.reindex(columns=cells.columns, fill_value=False)
    table = _where(table, (cells.notna() & ~blank).any(axis="columns"))
    if table.frame.empty:
        raise nothing
    times, utc = read_times(table, columns.time, options)
    parts = [
        _asset_rows(table, times, asset, roles, options, columns.is_crsp)
        for asset, roles in columns.assets.items()
    ]
    frame = pd.concat(parts).dropna(axis="columns", how="all")
    if frame.empty:
        raise nothing
    if columns.ticks and pd.DatetimeIndex(times).is_normalized:
        columns = replace(columns, ticks=False)
    return Rows(frame, replace(table, frame=pd.DataFrame()), columns, utc)


def _without_fixed_point(table: RawTable) -> RawTable:
    """Scale Databento's prices, if they are whole billionths. The largest int64 is no price."""
    labels = {plain(label): label for label in table.frame if isinstance(label, str)}
    if not labels.keys() & {"tsevent", "tsrecv", "publisherid"}:
        return table
    priced = [label for name, label in labels.items() if _DATABENTO_PRICE.fullmatch(name)]
    prices = pd.DataFrame({c: parse_numbers(table.frame[c], table.decimal)[0] for c in priced})
    prices = prices.mask(prices > 9.2e18)
    if not prices.abs().median().max() > 1e6 or (prices % 1).any(axis=None):
        return table
    return replace(table, frame=table.frame.assign(**{str(c): prices[c] / 1e9 for c in priced}))


def is_wanted(times: pd.Series, assets: pd.Series, options: ReadOptions) -> pd.Series:
    """Mask the rows that the selected bars are made from. Bad values elsewhere are not refused."""
    margin = clock.duration(options.bar) + clock.DAY if options.bar else pd.Timedelta(0)
    wanted = assets.isin(options.assets) if options.assets else pd.Series(True, times.index)
    if options.start:
        wanted &= times >= clock.parse_time(options.start, "start") - margin
    if options.end:
        wanted &= times <= clock.parse_time(options.end, "end", last=True) + margin
    return wanted


def describe_row(row: pd.Series) -> str:
    return f"{row['asset']} at {clock.label(row['time'])}"


def _asset_rows(
    table: RawTable,
    times: pd.Series,
    asset: str | None,
    roles: dict[str, Any],
    options: ReadOptions,
    is_crsp: bool,
) -> pd.DataFrame:
    assets = _assets(table, asset, roles)
    wanted = is_wanted(times, assets, options)
    if options.values == "prices":
        fields = {n: read_numbers(table, roles[n], wanted) for n in ROLES[2:] if n in roles}
    else:
        fields = {"close": _growth(table, roles, wanted, options.values)}
        fields |= {n: read_numbers(table, roles[n], wanted) for n in roles.keys() & {"volume"}}
    for name in (n for n in (*PRICES, "adj_close", "split_factor", "bid", "ask") if n in fields):
        if is_crsp:  # CRSP writes 0 for a missing price
            fields[name] = fields[name].abs().mask(fields[name] == 0)
        # A zero open, high or low is repaired later.
        bad = fields[name] < 0 if name in PRICES[:3] else fields[name] <= 0
        if bad.any() and UNADJUSTED not in (options.fields or {}):  # see `without_back_adjustment`
            if (bad & wanted).any():
                row: Any = (bad & wanted).idxmax()
                bar = describe_row(pd.Series({"asset": assets[row], "time": times[row]}))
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
            "data.values=percent. If it holds back-adjusted futures, give their traded prices as "
            "data.fields.unadjusted=FILE."
        )
    return (
        "Prices must be above zero: correct it, delete the row to leave a gap, or leave it out "
        "with data.start or data.end. Back-adjusted futures need data.fields.unadjusted=FILE."
    )


def _growth(table: RawTable, roles: dict[str, Any], wanted: pd.Series, values: str) -> pd.Series:
    """Read returns as growth factors (1 + return), which `compound_returns` turns into prices."""
    if "close" not in roles:
        raise UserError(f"{table.origin} has no returns. Name them with data.columns.close=NAME.")
    # CRSP writes a letter for a missing return, and Kenneth French's files -99.99 or -999.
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


def compound_returns(rows: pd.DataFrame) -> pd.DataFrame:
    """Compound the growth factors in `close` into prices, from 100 before the first row."""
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
    if "volume" in fields:  # some brokers write -1 for unknown
        fields["volume"] = fields["volume"].where(fields["volume"] >= 0)


def _extra(table: RawTable, name: str, label: Any) -> dict[str, pd.Series]:
    """Read an extra column as numbers, with NaN for other cells. Of text, keep a currency."""
    column = table.frame[label]
    if parse_numbers(column.dropna().head(100), table.decimal)[1].mean() > 0.5:
        return {QUOTED_IN: column.astype("str")} if plain(name) in CURRENCY_COLUMNS else {}
    return {name: parse_numbers(column, table.decimal)[0]}


def _assets(table: RawTable, asset: str | None, roles: dict[str, Any]) -> pd.Series:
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


def _where(table: RawTable, keep: pd.Series) -> RawTable:
    return table if keep.all() else replace(table, frame=table.frame[keep])


def select_rows(rows: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    if options.assets:
        known = sorted(rows["asset"].unique())
        if unknown := sorted(set(options.assets) - set(known)):
            problem = f" has {unknown[0]!r}, which the data lacks. {suggest(unknown[0], known)}"
            raise OptionError("assets", problem)
        rows = rows[rows["asset"].isin(options.assets)]
    span = f"{rows['time'].min()} to {rows['time'].max()}"
    if options.start:
        rows = rows[rows["time"] >= clock.parse_time(options.start, "start")]
    if options.end:
        rows = rows[rows["time"] <= clock.parse_time(options.end, "end", last=True)]
    if rows.empty:
        raise UserError(f"data.start and data.end leave none of the bars from {span}. Widen them.")
    return rows


def resample(rows: pd.DataFrame, options: ReadOptions, ticks: bool, utc: bool) -> pd.DataFrame:
    """Aggregate rows into bars of `options.bar` or, if that is unset, one bar per timestamp."""
    if rows["time"].iloc[0] > rows["time"].iloc[-1]:  # ticks that share a time are reversed too
        rows = rows[::-1]
    rows = rows.sort_values("time", kind="stable").reset_index(drop=True)
    times = rows["time"]
    if options.bar:
        size = clock.duration(options.bar)
        if not ticks:
            distinct = pd.DatetimeIndex(times.unique())
            own = clock.bar_size(distinct)
            if size < own or size % own:
                length = clock.format_duration(own)
                problem = f"={options.bar} is not a multiple of the data's {length}. Raise it."
                raise OptionError("bar", problem)
            if options.stamp == "end" and not clock.are_dates(distinct):
                times = times - own
            if size > clock.DAY and own == clock.DAY:
                rows = rows.assign(**{LAST_DAY: times})
        if utc and options.timezone and size >= clock.DAY:
            times = times.dt.tz_localize("UTC").dt.tz_convert(options.timezone).dt.tz_localize(None)
        times = _MONDAY + (times - _MONDAY).dt.floor(size)
        if options.stamp == "end" and size < clock.DAY:
            times = times + size
        if ticks:
            rows = rows.assign(open=rows["close"], high=rows["close"], low=rows["close"])
    groups = rows.assign(time=times).groupby(["time", "asset"], observed=True, sort=False)
    fields = rows.columns.drop(["time", "asset"])
    merges: dict[Any, Any] = {
        name: _MERGES.get(name, "mean" if name.endswith(UNLAGGED) else "last") for name in fields
    }
    merged = groups.agg(merges)
    for name in fields.intersection(_SUMS):
        merged[name] = groups[name].sum(min_count=1)
    return merged.reset_index()


def to_panel(rows: pd.DataFrame, stamp: str) -> Bars:
    row, times = pd.factorize(rows["time"], sort=True)
    column, found = pd.factorize(rows["asset"])
    assets = sorted(found)
    column = pd.Index(assets).get_indexer(pd.Index(list(found)))[column]
    names = rows.columns.drop(["time", "asset", LAST_DAY, QUOTED_IN], errors="ignore")
    # The env's own tables take a few times as much again.
    size, limit = 8 * len(times) * len(assets) * len(names), memory()
    if size > limit / 4:
        raise UserError(
            f"A panel of {len(times):,} times, {len(assets):,} assets and {len(names)} fields "
            f"would take {size / 1e9:,.1f} GB, over a quarter of the {limit / 1e9:.0f} GB of "
            "memory. Use longer bars, as in data.bar=1h, or choose with data.assets, data.start "
            "and data.end."
        )
    fields = {}
    for name in names:
        fields[name] = np.full((len(times), len(assets)), np.nan)
        fields[name][row, column] = rows[name]
    return Bars(pd.DatetimeIndex(times), assets, fields, stamp)
