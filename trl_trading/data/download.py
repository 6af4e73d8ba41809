"""Writing a vendor's bars to a file, or extending one.

To extend a file, its last ten bars are fetched again, which shows any new split or dividend. A
symbol whose vendor no longer has those bars is left as it was, since it would get a gap.
"""

import logging
import signal
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import ArrowException

from trl_trading.data import clock, vendors
from trl_trading.data.bars import PRICES
from trl_trading.data.readers.files import ReadOptions
from trl_trading.errors import OptionError, Stopped, UserError
from trl_trading.utils import storage

log = logging.getLogger(__name__)
_OVERLAP = 10  # bars that are fetched again, to see how the vendor has restated them
_FALSE_JUMP = 0.05  # how much more than the close an adjusted close may move in a bar
_NOTES = {
    "nothing": "{vendor} returned nothing for {cases}.",
    "late": "The history starts later than asked for {cases}. {vendor} has no earlier bars.",
    "early": "The history ends earlier than asked for {cases}. {vendor} has no later bars.",
    "gaps": "{vendor} has gaps in {cases}. Check whether the market was closed.",
    "repaired": (
        "{vendor} gave prices that are not above zero for {cases}. Such opens, highs and lows are "
        "left empty, and such adjusted closes follow the close."
    ),
}


class _NoOverlap(Exception):
    """The vendor's bars and the file's have no time in common."""


def download(
    path: Path,
    vendor_name: str,
    options: ReadOptions,
    progress: AbstractContextManager[Callable[[str, float], None]] | None = None,
) -> int:
    """Fetch `options.assets` and the assets in the file at `path`; return the rows added.

    After a failure or Ctrl-C, the bars that leave no gap are written before the error is raised.

    Args:
        progress: entered while bars are fetched. It gives a callback, which takes the symbol and
            the share of the whole download that is done.
    """
    if path.suffix not in (".csv", ".parquet"):
        raise UserError(f"out={path} should end in .csv or .parquet. Rename it.")
    old = _read(path, yahoo=vendor_name == "yahoo") if path.exists() else {}
    bar = _bar(old, options, path)
    vendor = vendors.Yahoo(bar) if vendor_name == "yahoo" else vendors.Exchange(vendor_name, bar)
    if not (symbols := list(dict.fromkeys([*old, *(options.assets or ())]))):
        raise UserError("Say what to download, as in 'data.assets=[AAPL,MSFT]'.")
    start = _utc(clock.parse_time(options.start, "start")) if options.start else None
    end = _utc(clock.parse_time(options.end, "end", last=True)) if options.end else None
    if end and any(_utc(rows.index[-1]) > end for rows in old.values()):
        raise OptionError("end", f"={options.end} lies before the end of {path}. Drop it.")
    # A new symbol starts where the file does, unless the file's first download is still under way.
    unfinished = path.with_name(f".{path.name}.unfinished")
    if old and start is None and not unfinished.exists():
        start = min(_utc(rows.index[0]) for rows in old.values())

    job = _Download(vendor, old, start, end, backfill=bool(options.start))
    try:
        with progress or nullcontext(lambda symbol, done: None) as show:
            job.run(symbols, show)
    except BaseException as error:
        advice = "Nothing was written."
        if job.changed:
            if start is None:
                unfinished.touch()
            job.save(path, vendor_name)
            advice = (
                f"{job.added:,} new rows are in {path}. Run the same command again to continue."
            )
        if isinstance(error, KeyboardInterrupt):
            raise Stopped(advice, getattr(error, "signal", signal.SIGINT)) from error
        if isinstance(error, UserError):
            raise UserError(f"{error} {advice}") from error
        raise
    if job.changed:
        job.save(path, vendor_name)
        unfinished.unlink(missing_ok=True)
    if job.refused:
        risk = "there would be a gap" + (", and a split could go unseen" if vendor.adjusts else "")
        raise UserError(
            f"The bars that {vendor_name} has of {', '.join(job.refused)} do not overlap those in "
            f"{path}, so {risk}. Their rows are left as they were. Download into a new file with "
            "another out=, and extend it more often."
        )
    if not job.changed:
        nothing = _NOTES["nothing"].format(vendor=vendor_name, cases=", ".join(symbols))
        raise UserError(f"{nothing} Check the symbols, the dates and vendor=.")
    return job.added


class _Download:
    """Merges a vendor's bars into a file's, and collects warnings about them.

    Attributes:
        changed: whether any of the vendor's bars have been merged in.
        refused: the symbols whose new bars do not overlap the file's.
    """

    def __init__(
        self,
        vendor: vendors.Vendor,
        old: dict[str, pd.DataFrame],
        start: pd.Timestamp | None,
        end: pd.Timestamp | None,
        backfill: bool,
    ) -> None:
        self._vendor, self._start, self._end, self._backfill = vendor, start, end, backfill
        self._notes: dict[str, dict[str, str]] = defaultdict(dict)  # by kind, then by symbol
        self._tables = {symbol: self._repaired(symbol, rows) for symbol, rows in old.items()}
        self._old_rows = sum(map(len, old.values()))
        self._adjusted = any("adj_close" in rows for rows in old.values())
        self.changed = False
        self.refused: list[str] = []

    @property
    def added(self) -> int:
        return sum(map(len, self._tables.values())) - self._old_rows

    def run(self, symbols: list[str], show: Callable[[str, float], None]) -> None:
        def show_share(number: int, done: float) -> None:
            show(symbols[number], (number + done) / len(symbols))

        for number, symbol in enumerate(symbols):
            show_share(number, 0)
            try:
                self._update(symbol, partial(show_share, number))
            except _NoOverlap:
                self.refused.append(symbol)

    def save(self, path: Path, vendor_name: str) -> None:
        _write(self._tables, path)
        for kind, note in _NOTES.items():
            if cases := [f"{symbol}{detail}" for symbol, detail in self._notes[kind].items()]:
                log.warning(note.format(vendor=vendor_name, cases=", ".join(cases)))

    def _update(self, symbol: str, show: Callable[[float], None]) -> None:
        vendor, start = self._vendor, self._start
        end = min(self._end or vendors.now(), vendors.now())
        if (known := self._tables.get(symbol)) is None:
            if start is None and vendor.usual_bars:
                start = end - vendor.usual_bars * vendor.bar
            since = start
        else:
            start, since = start if self._backfill else None, _utc(known.index[-_OVERLAP:][0])
            if start and start < _utc(known.index[0]):
                self._fetch(symbol, start, _utc(known.index[:_OVERLAP][-1]) + vendor.bar, show)
        if not self._fetch(symbol, since, end, show):
            self._notes["nothing"][symbol] = ""
            return
        first, last = self._tables[symbol].index[[0, -1]]
        if start and _utc(first) - start > vendor.longest_step:
            self._notes["late"][symbol] = f" (at {_label(first)})"
        if end - _utc(last) > vendor.longest_step + 2 * vendor.bar:
            self._notes["early"][symbol] = f" (at {_label(last)})"

    def _fetch(
        self,
        symbol: str,
        start: pd.Timestamp | None,
        end: pd.Timestamp,
        show: Callable[[float], None],
    ) -> bool:
        """Merge in the vendor's bars from `start` to `end`. Returns whether it had any."""
        pages = []
        try:
            for bars, done in self._vendor.pages(symbol, start, min(end, vendors.now())):
                pages.append(bars)
                show(done)
        except BaseException:
            with suppress(_NoOverlap):  # the older bars fetched so far do not reach the file's
                self._merge(symbol, pages, start)
            raise
        return self._merge(symbol, pages, start)

    def _merge(self, symbol: str, pages: list[pd.DataFrame], start: pd.Timestamp | None) -> bool:
        pages = [page for page in pages if not page.empty]
        if not pages or (new := _between(pd.concat(pages), start, self._end)).empty:
            return False
        if self._adjusted and "adj_close" not in new:
            new = new.assign(adj_close=new["close"])
        merged = new = self._repaired(symbol, new)
        if (known := self._tables.get(symbol)) is not None:
            if known.index.intersection(new.index).empty:
                if start and start < _utc(known.index[0]) < _utc(new.index[0]):
                    return False  # asked for older bars, the vendor gave its newest
                raise _NoOverlap
            kept = _restated(known, new) if self._vendor.adjusts else known
            merged = pd.concat([kept.drop(new.index, errors="ignore"), new]).sort_index()
        self._tables[symbol], self.changed = merged, True
        self._note_gaps(symbol, pd.DatetimeIndex(merged.loc[new.index[0] : new.index[-1]].index))
        return True

    def _note_gaps(self, symbol: str, times: pd.DatetimeIndex) -> None:
        steps = times[1:] - times[:-1]
        if count := (steps > self._vendor.longest_step).sum():
            longest = int(steps.argmax())
            before, after = times[longest], times[longest + 1]
            where = f"between {_label(before)} and {_label(after)}"
            detail = f" ({where})" if count == 1 else f" ({count:,}, the longest {where})"
            self._notes["gaps"][symbol] = self._notes["gaps"].get(symbol, "") + detail

    def _repaired(self, symbol: str, rows: pd.DataFrame) -> pd.DataFrame:
        """Blank the prices that are not positive, and rebuild such adjusted closes."""
        repaired = rows.assign(**{name: rows[name].where(rows[name] > 0) for name in PRICES})
        if "adj_close" in rows and not (rows["adj_close"] > 0).all():
            repaired["adj_close"] = _adjusted_close(rows["close"], rows["adj_close"])
        if not repaired.equals(rows):
            self._notes["repaired"][symbol] = ""
        return repaired


def _adjusted_close(close: pd.Series, adjusted: pd.Series) -> pd.Series:
    """Repair `adjusted`: a bar without a positive value takes the next bar's adjustment factor."""
    factor = (adjusted / close).where(adjusted > 0).bfill().ffill().fillna(1)
    if (adjusted < 0).any():
        # Near zero, an adjusted close changes by large factors while the close barely moves. A real
        # dividend does the opposite: it makes the adjusted close move less.
        step, move = factor / factor.shift(-1), close / close.shift(-1)
        is_real = np.abs(np.log(step * move)) <= np.abs(np.log(move)) + _FALSE_JUMP
        factor = step.where(is_real, 1).iloc[::-1].cumprod().iloc[::-1] * factor.iloc[-1]
    return close * factor


def _restated(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Rescale the old rows for the splits and dividends that the new rows reflect."""
    both = old.index.intersection(new.index)[:3]
    # The median, so that one corrected bar is not taken for an adjustment.
    ratio = (new.loc[both] / old.loc[both]).median()
    split = ratio["close"] if abs(ratio["close"] - 1) > 1e-3 else 1.0
    scales = {**dict.fromkeys(PRICES, split), "volume": 1 / split}
    if "adj_close" in old:
        scales["adj_close"] = ratio["adj_close"] / ratio["close"] * split
    return old * pd.Series(scales)[old.columns]


def _label(time: pd.Timestamp) -> str:
    return clock.label(time.tz_localize(None))


def _between(
    rows: pd.DataFrame, start: pd.Timestamp | None, end: pd.Timestamp | None
) -> pd.DataFrame:
    rows = rows[~rows.index.duplicated("last") & (rows["close"] > 0)].sort_index()
    times = pd.to_datetime(rows.index, utc=True)
    return rows[(times >= (start or times.min())) & (times <= (end or times.max()))]


def _bar(old: dict[str, pd.DataFrame], options: ReadOptions, path: Path) -> pd.Timedelta:
    longest = max(old.values(), key=len, default=pd.DataFrame())
    if len(longest) < 3:
        return clock.duration(options.bar or "1d")
    own = clock.bar_size(pd.DatetimeIndex(longest.index).tz_localize(None))
    if options.bar and clock.duration(options.bar) != own:
        raise OptionError(
            "bar", f"={options.bar}, but {path} has {clock.format_duration(own)}. Drop it."
        )
    return own


def _utc(time: pd.Timestamp) -> pd.Timestamp:
    return pd.to_datetime(time, utc=True)


def _read(path: Path, yahoo: bool) -> dict[str, pd.DataFrame]:
    columns = ["time", "asset", *vendors.FIELDS]
    foreign = UserError(
        f"{path} is not as `download` writes it for this vendor, so it is left alone. "
        "Check vendor=, or choose another out=."
    )
    try:
        if path.suffix == ".parquet":
            table = pd.read_parquet(path)
        else:
            table = pd.read_csv(path, converters={"asset": str})
        if list(table) not in (columns, [*columns, "adj_close"]):
            raise foreign
        table.index = pd.to_datetime(table.pop("time"), format="ISO8601")
        daily, adjusted = pd.DatetimeIndex(table.index).tz is None, "adj_close" in table
        # Yahoo's daily bars have an adjusted close, and only an exchange's symbols have a slash.
        from_exchange = not adjusted and (
            daily or table["asset"].astype(str).str.contains("/").any()
        )
        if from_exchange if yahoo else adjusted:
            raise foreign
        if adjusted and not daily and np.allclose(table["adj_close"], table["close"]):
            del table["adj_close"]  # earlier versions stored this copy of the close
        groups = table.groupby(table.pop("asset").to_numpy())
        return {str(asset): rows.astype(float).sort_index() for asset, rows in groups}
    except (ValueError, TypeError, ArrowException) as error:
        raise foreign from error


def _write(tables: dict[str, pd.DataFrame], path: Path) -> None:
    table = pd.concat(tables, names=["asset", "time"]).swaplevel().sort_index().reset_index()
    with storage.replacing(path) as file:
        if path.suffix == ".parquet":
            table.to_parquet(file)
        else:
            table.to_csv(file, index=False)
