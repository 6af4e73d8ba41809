"""From a user's tables to `Bars`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
import pyarrow

from trl_trading.data import clock
from trl_trading.data.adjustments import (
    adjust_for_dividends,
    adjust_for_splits,
    mask_zero_prices,
    merge_live_row,
    merge_ticker_case,
)
from trl_trading.data.bars import Bars, DataSource
from trl_trading.data.calendar import filter_sessions
from trl_trading.data.currencies import with_exchange_rates
from trl_trading.data.quality import QualityIssue, Suspect, mixed_scale_assets
from trl_trading.data.readers.assets import with_asset_tables, with_currencies
from trl_trading.data.readers.files import ReadOptions, find_files
from trl_trading.data.readers.panel import (
    LAST_DAY,
    Rows,
    compound_returns,
    describe_row,
    is_wanted,
    read_rows,
    resample,
    select_rows,
    to_panel,
)
from trl_trading.data.readers.series import (
    with_fields,
    with_price_fields,
    with_series,
    with_traded_prices,
)
from trl_trading.data.readers.tables import from_frame, read_tables
from trl_trading.data.screening import (
    check_bar_size,
    check_clocks,
    jump_error,
    screen_suspects,
    with_gaps,
    without_filled_prices,
)
from trl_trading.data.synthetic import intraday, random_walk
from trl_trading.errors import UserError
from trl_trading.utils.options import checked

log = logging.getLogger(__name__)
SAMPLE = Path(__file__).parent / "sample" / "stocks.csv.gz"
_DATED = "bars by date"
_CARRIED = (
    "info",
    "seed",
    "warnings",
    "market_zone",
    "unscreened",
    "currency",
)  # what a frame does not hold


def load_bars(source: str | Path | pd.DataFrame | None = None, **options: Any) -> Bars:
    """Read bars from a file, a folder, a glob or a DataFrame; the bundled sample by default.

    Args:
        options: the keys under `data` that say how to read: `adjust`, `stamp`, `bar`, `assets`,
            `start`, `end`, `series`, `fields`, `info`, `universe`, `fx`, `values`, `calendar`,
            `repair`, `drop_suspects`, `columns`, `date_format`, `timezone`, `decimal` and
            `encoding`.
    """

    def as_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_text(each) for key, each in value.items()}
        return str(value) if isinstance(value, Path) else value

    reading = read_bars(source, ReadOptions(**as_text(options)))
    # Raw prices have their splits. Those are refused only once the bars are given to a command.
    return (reading if reading.options.adjust else reading._replace(jumps=[])).settled()


@checked
@dataclass(frozen=True, kw_only=True)
class Files(ReadOptions, DataSource):
    """The arguments of `load_bars`, as a part that a config can name."""

    path: str | None = None
    sample: Literal["stocks", "fx", "crypto", "intraday"] = "stocks"

    def load(self) -> Bars:
        bars = read_bars(self.origin(), self).settled()
        pyarrow.default_memory_pool().release_unused()  # several times the size of the bars
        return bars

    def origin(self) -> str | pd.DataFrame | None:
        """Return the source to pass to `read_bars`."""
        if self.path is not None or self.sample == "stocks":
            return self.path
        return intraday() if self.sample == "intraday" else random_walk(self.sample)

    def applied_to(self, given: Bars | pd.DataFrame) -> Bars:
        """Read the caller's own data with these options, in place of the file."""
        if isinstance(given, pd.DataFrame):
            bars = read_bars(given, self).settled()
            return with_gaps(bars, ~bars.priced)  # as they load from a run's folder
        if self.timezone:
            zone = given.zone or (None if clock.are_dates(given.times) else self.timezone)
            given = given.replace(zone=zone, market_zone=self.timezone)
        names = ("bar", "assets", "start", "end", "series", "fields", "calendar")
        bars = given
        if any(chosen := [getattr(self, name) for name in names]):
            kept = ("date_format", "decimal", "encoding")  # for the side files
            options = dict(zip(names, chosen, strict=True)) | {n: getattr(self, n) for n in kept}
            options |= {"adjust": False, "repair": False, "drop_suspects": False}
            bars = load_bars(given.to_stored_frame(), stamp=given.stamp, **options)
            bars = bars.replace(
                **{name: getattr(given, name) for name in _CARRIED},
                zone=bars.zone or given.zone,
                calendars=bars.calendars or given.calendars,
            )
        bars, jumps = screen_suspects(bars, self.drop_suspects, given.assets)
        check_bar_size(bars)
        bars = with_exchange_rates(with_asset_tables(with_gaps(bars, ~bars.priced), self), self)
        return Reading(bars, [], jumps, self).settled(given.repairs)


class Reading(NamedTuple):
    """Bars as they were read, which may still have jumps that the user must explain.

    Attributes:
        columns: a line for each distinct mapping of columns to roles.
    """

    bars: Bars
    columns: list[str]
    jumps: list[Suspect]
    options: ReadOptions

    def settled(self, noted: tuple[str, ...] = ()) -> Bars:
        """Return the bars and note the repairs that are not `noted` yet, or refuse the jumps."""
        if self.jumps:
            raise jump_error(self.bars, self.jumps, self.options.drop_suspects)
        if notes := [note for note in self.bars.repairs if note not in noted]:
            log.warning(" ".join(notes))
        return self.bars


def read_bars(source: str | Path | pd.DataFrame | None, options: ReadOptions) -> Reading:
    if isinstance(source, pd.DataFrame):
        parts = [read_rows(from_frame(source, options), options)]
    else:
        files = find_files(SAMPLE if source is None else source)
        parts = [
            read_rows(table, options) for file in files for table in read_tables(file, options)
        ]
    ticks, utc = parts[0].columns.ticks, any(part.utc for part in parts)
    parts = _alike(parts, options)
    rows = _repaired(_joined(parts, options), parts, options)
    if options.calendar and options.bar:
        if ticks and not clock.duration(options.bar) % clock.duration("1min"):
            rows = resample(rows, replace(options, bar="1min"), ticks, utc)
            ticks = False
        rows = rows if ticks else _in_session(rows, options, utc)
    if options.bar or ticks:
        rows = resample(rows, options, ticks, utc)
    if ticks and not options.bar:
        log.warning("These are ticks, so each time is a bar. data.bar=1min would make minute bars.")
    rows = select_rows(rows, options)
    bars = to_panel(rows, "start")
    bars = without_filled_prices(bars) if options.repair and not ticks else bars
    if parts[0].table.gaps and not options.bar:
        gaps = pd.Series(pd.to_datetime(list(parts[0].table.gaps), format="ISO8601"))
        gaps = gaps[is_wanted(gaps, gaps, replace(options, assets=None))]
        bars = bars.with_times(bars.times.union(pd.DatetimeIndex(gaps)))
    check_bar_size(bars)
    bars = _stamped(bars, options, ticks)
    utc = utc and not clock.are_dates(bars.times)
    bars = with_currencies(bars, rows)
    bars = bars.replace(zone="UTC" if utc else None, market_zone=options.timezone)
    if options.calendar and not (options.bar and bars.bar_size > clock.DAY):
        bars = filter_sessions(bars, options.calendar)
    known = {str(asset) for part in parts for asset in part.frame["asset"].unique()}
    bars, jumps = screen_suspects(bars, options.drop_suspects, known)
    known_at = bars.closed_at
    if LAST_DAY in rows:  # a week that ends on Friday does not see its weekend
        known_at = pd.DatetimeIndex(rows.groupby("time")[LAST_DAY].max()[bars.times]) + clock.DAY
    if options.series:
        bars = with_series(bars, options, utc, known_at)
    bars = with_asset_tables(with_fields(bars, options, utc, known_at), options)
    bars = with_exchange_rates(bars, options)
    return Reading(bars, list(dict.fromkeys(str(part.columns) for part in parts)), jumps, options)


def _repaired(rows: pd.DataFrame, parts: list[Rows], options: ReadOptions) -> pd.DataFrame:
    """Apply the repairs that need no guess, and log them in one note."""
    notes: list[str] = []
    ticks = parts[0].columns.ticks
    rows = _without_mixed_scales(mask_zero_prices(with_price_fields(rows, options), notes))
    if not ticks:
        rows = _without_repeats(rows, parts, options)
    if options.repair and not options.assets:
        rows = merge_ticker_case(rows, notes)
    if options.values != "prices":
        rows = compound_returns(rows)
    elif options.repair and not ticks:
        rows = adjust_for_splits(rows, notes, options.adjust)
        rows = merge_live_row(rows, notes) if options.stamp != "end" else rows
    if any(part.columns.is_crsp for part in parts):
        notes.append("As in CRSP's files, a negative price is read as the mid quote.")
    if notes:
        log.warning(" ".join(notes))
    return with_traded_prices(rows)


def _in_session(rows: pd.DataFrame, options: ReadOptions, utc: bool) -> pd.DataFrame:
    """Keep the rows within the calendar's sessions, before they are resampled."""
    assert options.calendar is not None
    bars = to_panel(rows[["time", "asset", "close"]], options.stamp or "start")
    kept = filter_sessions(bars.replace(zone="UTC" if utc else None), options.calendar).to_frame()
    rows = rows.assign(asset=rows["asset"].astype("str"))
    return rows.merge(kept[["time", "asset"]], on=["time", "asset"])


def _stamped(bars: Bars, options: ReadOptions, ticks: bool) -> Bars:
    """Set `stamp`, which says whether the bars' times mark their start or their end."""
    if options.bar and clock.duration(options.bar) > clock.DAY:
        return bars  # resampled bars are dated by their first day
    if (ticks and not options.bar) or options.stamp == "end":
        return bars.replace(stamp="end")
    if options.stamp or not clock.are_period_ends(bars.times):
        return bars
    log.warning(
        f"The bars are dated by their last days, such as {bars.times[0]:%A %Y-%m-%d}, so they are "
        "read as with data.stamp=end."
    )
    return bars.replace(stamp="end")


def _alike(parts: list[Rows], options: ReadOptions) -> list[Rows]:
    """Refuse a mix of bar sizes, of dates, zoned times and naive times, or of ticks and bars.

    Dates go with other times if all are resampled to days. They are then put on the same clock.
    """
    if len(parts) == 1:
        return parts
    to_days = bool(options.bar and clock.duration(options.bar) >= clock.DAY)
    kinds, clocks, is_utc = {}, {}, any(part.utc for part in parts)
    for number, part in enumerate(parts):
        times = pd.DatetimeIndex(part.frame["time"])
        wanted = times[is_wanted(part.frame["time"], part.frame["asset"], options)]
        clocks[part.table.origin] = wanted.unique().sort_values()
        if to_days and times.is_normalized and is_utc and not part.utc and options.timezone:
            frame = part.frame.assign(time=clock.in_utc(times, options.timezone))
            parts[number] = replace(part, frame=frame)
        if len(times) > 1 and not (to_days and times.is_normalized):
            kind = (
                f"{'ticks' if part.columns.ticks else 'bars'} with {'a' if part.utc else 'no'} zone"
            )
            kinds[_DATED if times.is_normalized else kind] = part.table.origin
    if len(kinds) > 1:
        said = " but ".join(f"{origin} has {kind}" for kind, origin in list(kinds.items())[:2])
        key = "data.bar=1d" if _DATED in kinds else "data.timezone"
        raise UserError(
            f"The files do not go together: {said}. Set {key}, or choose files of one kind with a "
            "glob."
        )
    if not (options.bar or parts[0].columns.ticks):
        check_clocks(clocks)
    return parts


def _joined(parts: list[Rows], options: ReadOptions) -> pd.DataFrame:
    """Concatenate the tables' rows, adjusted if asked, with each table's number in the index."""
    frames = [
        adjust_for_dividends(p, options) if options.adjust and "adj_close" in p.frame else p.frame
        for p in parts
    ]
    rows = pd.concat(frames, keys=range(len(parts)))
    return select_rows(rows, replace(options, start=None, end=None)) if options.assets else rows


def _without_mixed_scales(rows: pd.DataFrame) -> pd.DataFrame:
    if not (assets := mixed_scale_assets(rows)):
        return rows
    found = QualityIssue("The close is on another scale than the open, high and low of", assets)
    log.warning(f"{found} It seems to be adjusted while they are raw, so only closes are used.")
    return rows.drop(columns=["open", "high", "low"], errors="ignore")


def _without_repeats(rows: pd.DataFrame, parts: list[Rows], options: ReadOptions) -> pd.DataFrame:
    times = pd.Index(rows["time"])
    rising = times.is_monotonic_increasing and times.is_unique
    if rising or not rows.duplicated(["time", "asset"]).any():
        return rows
    rows = rows.drop_duplicates()
    repeats = rows.duplicated(["time", "asset"])
    if (clash := repeats & is_wanted(rows["time"], rows["asset"], options)).any():
        row = rows[clash].iloc[0]
        number, label = rows.index[clash][0]
        raise UserError(
            f"In {parts[number].table.place(label)}, a second row gives other values for "
            f"{describe_row(row)}. Delete one of the two or, if they are different assets, "
            "name their column with data.columns.asset=NAME."
        )
    return rows[~repeats]
