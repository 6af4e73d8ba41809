"""Tables about the assets: a row of facts for each, and their spells in a universe."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import CURRENCY, MEMBER, Bars
from trl_trading.data.quality import QualityIssue
from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.panel import QUOTED_IN
from trl_trading.data.readers.side import assets_named, side_options, side_tables
from trl_trading.data.readers.tables import RawTable
from trl_trading.data.readers.values import parse_numbers, read_times
from trl_trading.errors import OptionError, UserError

log = logging.getLogger(__name__)
_STARTS = ("start", "startdate", "from", "fromdate", "added", "dateadded", "mbrstartdt")
_ENDS = ("end", "enddate", "ending", "to", "thru", "removed", "dateremoved", "mbrenddt")
_MINOR_UNITS = ("GBp", "ZAc")  # pence and cents, which only their case tells from GBP and ZAC


def with_asset_tables(bars: Bars, options: ReadOptions) -> Bars:
    """Add `options.info` as the bars' `info`, and `options.universe` as a field."""
    own = side_options(options)
    if options.info:
        info = _read_info(options.info, own, bars)
        bars = bars.replace(info=_merged_currencies(info, bars, options.info))
    if options.universe:
        bars = bars.with_fields({MEMBER: _read_members(options.universe, own, bars)})
    return bars


def with_currencies(bars: Bars, rows: pd.DataFrame) -> Bars:
    """Put the currencies of the rows into `info` or, if they are all the same, into `currency`."""
    if QUOTED_IN not in rows:
        return bars
    pairs = rows[["asset", QUOTED_IN]].drop_duplicates().astype("str").set_index("asset")
    found = _currency_codes(pairs[QUOTED_IN]).dropna().groupby("asset").unique()
    for asset, codes in found.items():
        if len(codes) > 1:
            raise UserError(
                f"{asset} has prices in both {codes[0]} and {codes[1]}. Convert them to one "
                "currency, or leave one out with data.start or data.end."
            )
    info = found.explode().astype("str").to_frame(CURRENCY)
    if info[CURRENCY].nunique() > 1:
        return bars.replace(info=info)
    return bars.replace(currency=next(iter(info[CURRENCY]), None))


def currencies_of(bars: Bars) -> pd.Series:
    """Return the currency of each asset that has a price; NaN where none is given."""
    labels = [label for label in bars.info if names.plain(label) in names.CURRENCY_COLUMNS]
    label = CURRENCY if CURRENCY in bars.info else next(iter(labels), None)
    codes = bars.info[label] if label else pd.Series(bars.currency, bars.info.index, "str")
    return _currency_codes(codes)[np.asarray(bars.priced.any(0))]


def _currency_codes(cells: pd.Series) -> pd.Series:
    text = cells.astype("str").str.strip()
    return text.where(text.isin(_MINOR_UNITS), text.str.upper()).mask(text.isin(names.EMPTY))


def _merged_currencies(info: pd.DataFrame, bars: Bars, path: str) -> pd.DataFrame:
    """Give `info` the column `CURRENCY`, from its own column and the prices', if they vary."""
    info = info.reindex(list(bars.assets))
    labels = [label for label in info if names.plain(label) in names.CURRENCY_COLUMNS][:1]
    unknown = pd.Series(index=info.index, dtype="str")
    listed = _currency_codes(info[labels[0]]) if labels else unknown
    quoted = bars.info.get(CURRENCY, pd.Series(bars.currency, info.index, "str"))
    if (clash := (listed != quoted) & listed.notna() & quoted.notna()).any():
        asset = str(clash.idxmax())
        problem = f"={path} has {asset} in {listed[asset]}, but its prices are in {quoted[asset]}."
        raise OptionError("info", f"{problem} Correct one of the two.")
    if (merged := listed.fillna(quoted)).nunique() < 2:
        return info
    return info.rename(columns=dict.fromkeys(labels, CURRENCY)).assign(**{CURRENCY: merged})


def _read(option: str, path: str, options: ReadOptions, bars: Bars) -> tuple[RawTable, pd.Series]:
    """Read a table with a column of assets. Return the rest, and the assets of the known rows."""
    found = [
        t for t in side_tables(path, options, names.ASSET) if "asset" in map(names.role, t.frame)
    ]
    if not found:
        raise OptionError(option, f"={path} has no column of assets. Name one 'asset'.")
    # Several files or sheets under one header are one table.
    frames = [table.frame for table in found if set(table.frame) == set(found[0].frame)]
    frame = pd.concat(frames, ignore_index=len(frames) > 1)
    labels = sorted((label for label in frame if names.role(label) == "asset"), key=names.ranked)
    cells = {label: frame[label].astype("str").str.strip() for label in labels}
    label = max(labels, key=lambda c: bool(names.match_assets(cells[c].dropna(), bars.assets)))
    meant = assets_named(cells[label].dropna(), bars.assets, f"data.{option}={path}")
    if not (known := cells[label].isin(meant)).any():
        problem = f"={path} names none of the data's assets, such as {bars.assets[0]}. Check it."
        raise OptionError(option, problem)
    return replace(found[0], frame=frame.drop(columns=label)), cells[label][known].map(meant)


def _read_info(path: str, options: ReadOptions, bars: Bars) -> pd.DataFrame:
    """Return a row for each asset. A column is numeric if all its filled cells are."""
    table, assets = _read("info", path, options, bars)
    columns = {}
    for label, cells in table.frame.loc[assets.index].items():
        numbers, is_text = parse_numbers(cells, table.decimal)
        text = cells.astype("str").str.strip()
        if names.plain(label) not in names.CURRENCY_COLUMNS:  # Tech and TECH are one group
            text = text.groupby(text.str.casefold().str.split().str.join("")).transform("first")
        columns[str(label)] = text.mask(text == "") if is_text.any() else numbers
    rows = pd.DataFrame(columns, assets.index).assign(**{" asset": assets}).drop_duplicates()
    if (again := rows[" asset"].duplicated()).any():
        asset = rows[" asset"][again].iloc[0]
        raise OptionError("info", f"={path} has two rows for {asset}. Delete one.")
    return rows.set_index(" asset").rename_axis("asset")


def _read_members(path: str, options: ReadOptions, bars: Bars) -> np.ndarray:
    """Return `[time, asset]`: 1 from the first close of a spell's start until that of its end."""
    table, assets = _read("universe", path, options, bars)
    start, end = _spell_times(table, assets.index, options, path)
    start, end = start.fillna(pd.Timestamp("0001-01-01")), end.fillna(pd.Timestamp("9999-12-31"))
    if (bad := end < start).any():
        place = table.place(bad.idxmax())
        raise OptionError("universe", f": in {place}, the spell ends before it starts. Correct it.")
    if not clock.are_dates(bars.times) and clock.are_dates(pd.DatetimeIndex(end)):
        end = end + clock.DAY  # a date includes its whole day
    members = np.zeros(bars.priced.shape)
    first, stop = (bars.times.searchsorted(pd.DatetimeIndex(each)) for each in (start, end))
    for asset, low, high in zip(assets, first, stop, strict=True):
        members[low:high, bars.assets.index(asset)] = 1
    if not (is_ever := (members * bars.priced).any(0)).any():
        raise OptionError("universe", f"={path} has no spell during the bars. Check its dates.")
    if not is_ever.all():
        never = list(np.array(bars.assets)[~is_ever])
        log.warning(str(QualityIssue("Never in data.universe, and so never traded", never)))
    return np.where(bars.priced, members, np.nan)  # like every field of stored bars


def _spell_times(
    table: RawTable, rows: pd.Index, options: ReadOptions, path: str
) -> list[pd.Series]:
    """Read the starts and the ends of the spells in `rows`; NaT where a cell is empty."""
    labels = [c for known in (_STARTS, _ENDS) for c in _named(table, known)[:1]]
    if len(labels) < 2:
        raise OptionError(
            "universe", f"={path} should have the columns asset, start and end. Rename its columns."
        )

    def read(cells: pd.Series) -> pd.Series:
        filled = cells.notna() & ~cells.astype("str").str.strip().isin(names.EMPTY)
        times = pd.Series(pd.NaT, cells.index, "datetime64[us]")
        if filled.any():
            part = replace(table, frame=cells[filled].to_frame())
            times[filled] = read_times(part, [cells.name], options)[0]
        return times

    with suppress(UserError):  # any date in the file can tell day from month for all
        both = read(pd.concat([table.frame[label] for label in labels], keys=labels).rename("time"))
        return [both[label].loc[rows] for label in labels]
    return [read(table.frame.loc[rows, label]) for label in labels]


def _named(table: RawTable, known: Collection[str]) -> list[str]:
    return [str(label) for label in table.frame if names.plain(label) in known]
