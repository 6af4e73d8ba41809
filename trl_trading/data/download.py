"""Writing a vendor's bars to a file, or extending one."""

import logging
from pathlib import Path

import pandas as pd
from pyarrow import ArrowException

from trl_trading import storage
from trl_trading.data import clock, vendors
from trl_trading.data.bars import PRICES
from trl_trading.data.reading import Reading
from trl_trading.errors import OptionError, UserError

log = logging.getLogger(__name__)
_OVERLAP = 10  # bars that are fetched again, to see how the vendor has restated them


def download(path: Path, vendor_name: str, how: Reading) -> int:
    """Fetch `how.assets`, or else those of the file at `path`. Returns the number of new rows."""
    if path.suffix not in (".csv", ".parquet"):
        raise UserError(f"out={path} should end in .csv or .parquet. Rename it.")
    old = _read(path, adjusted=vendor_name == "yahoo") if path.exists() else {}
    bar = _bar(old, how, path)
    vendor = vendors.Yahoo(bar) if vendor_name == "yahoo" else vendors.Exchange(vendor_name, bar)
    if not (symbols := list(dict.fromkeys([*old, *(how.assets or ())]))):
        raise UserError("Say what to download, as in 'data.assets=[AAPL,MSFT]'.")
    start = _utc(clock.moment(how.start, "start")) if how.start else None
    end = _utc(clock.moment(how.end, "end", last=True)) if how.end else None
    if end and any(_utc(rows.index[-1]) > end for rows in old.values()):
        raise OptionError("end", f"={how.end} lies before the end of {path}. Drop it.")
    if old and start is None:
        start = min(_utc(rows.index[0]) for rows in old.values())

    tables, silent = dict(old), []
    for symbol in symbols:
        known, since = old.get(symbol), start
        if known is not None and start and not (how.start and start < _utc(known.index[0])):
            since = _utc(known.index[-_OVERLAP:][0])
        new = _between(
            vendor.fetch(symbol, since, min(end or vendors.now(), vendors.now())), since, end
        )
        if new.empty:
            silent.append(symbol)
        elif known is None:
            tables[symbol] = new
        else:
            kept = _restated(known, new, symbol) if vendor.adjusts else known
            tables[symbol] = pd.concat([kept.drop(new.index, errors="ignore"), new]).sort_index()
    nothing = f"{vendor_name} returned nothing for {', '.join(silent)}."
    if len(silent) == len(symbols):
        raise UserError(f"{nothing} Check the symbols, the dates and vendor=.")
    if silent:
        log.warning(nothing)
    _write(tables, path)
    return sum(map(len, tables.values())) - sum(map(len, old.values()))


def _restated(old: pd.DataFrame, new: pd.DataFrame, symbol: str) -> pd.DataFrame:
    """The old rows, on the scale to which splits and dividends have moved the new ones."""
    if (both := old.index.intersection(new.index)[:3]).empty:
        raise UserError(
            f"The vendor no longer has the file's last bars of {symbol}, so a split since then "
            "could go unseen. Nothing was written. Download into a new file."
        )
    # The median, so that one corrected bar is not taken for an adjustment.
    ratio = (new.loc[both] / old.loc[both]).median()
    split = ratio["close"] if abs(ratio["close"] - 1) > 1e-3 else 1.0
    whole = ratio["adj_close"] / ratio["close"] * split
    scales = {**dict.fromkeys(PRICES, split), "volume": 1 / split, "adj_close": whole}
    return old * pd.Series(scales)[old.columns]


def _between(
    rows: pd.DataFrame, start: pd.Timestamp | None, end: pd.Timestamp | None
) -> pd.DataFrame:
    if rows.empty:
        return rows
    rows = rows[~rows.index.duplicated("last") & (rows["close"] > 0)].sort_index()
    times = pd.to_datetime(rows.index, utc=True)
    return rows[(times >= (start or times.min())) & (times <= (end or times.max()))]


def _bar(old: dict[str, pd.DataFrame], how: Reading, path: Path) -> pd.Timedelta:
    longest = max(old.values(), key=len, default=pd.DataFrame())
    if len(longest) < 3:
        return clock.duration(how.bar or "1d")
    own = clock.bar_size(pd.DatetimeIndex(longest.index).tz_localize(None))
    if how.bar and clock.duration(how.bar) != own:
        raise OptionError("bar", f"={how.bar}, but {path} has {clock.as_text(own)}. Drop it.")
    return own


def _utc(time: pd.Timestamp) -> pd.Timestamp:
    return pd.to_datetime(time, utc=True)


def _read(path: Path, adjusted: bool) -> dict[str, pd.DataFrame]:
    columns = ["time", "asset", *vendors.FIELDS, *["adj_close"] * adjusted]
    foreign = UserError(
        f"{path} is not as `download` writes it for this vendor, so it is left alone. "
        "Check vendor=, or choose another out=."
    )
    try:
        if path.suffix == ".parquet":
            table = pd.read_parquet(path)
        else:
            table = pd.read_csv(path, converters={"asset": str})
        if list(table) != columns:
            raise foreign
        table.index = pd.to_datetime(table.pop("time"), format="ISO8601")
        groups = table.groupby(table.pop("asset").to_numpy())
        return {str(asset): rows.astype(float).sort_index() for asset, rows in groups}
    except (ValueError, ArrowException) as error:
        raise foreign from error


def _write(tables: dict[str, pd.DataFrame], path: Path) -> None:
    table = pd.concat(tables, names=["asset", "time"]).swaplevel().sort_index().reset_index()
    with storage.replacing(path) as file:
        if path.suffix == ".parquet":
            table.to_parquet(file)
        else:
            table.to_csv(file, index=False)
