"""From a user's tables to `Bars`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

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
from trl_trading.data.bars import Bars
from trl_trading.data.calendar import filter_sessions
from trl_trading.data.quality import (
    QualityIssue,
    find_suspects,
    mixed_scale_assets,
    without_suspects,
)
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
from trl_trading.data.readers.series import with_fields, with_price_fields, with_series
from trl_trading.data.readers.tables import from_frame, read_tables
from trl_trading.data.source import DataSource
from trl_trading.data.synthetic import random_walk
from trl_trading.errors import UserError
from trl_trading.options import checked

log = logging.getLogger(__name__)
SAMPLE = Path(__file__).parent / "sample" / "stocks.csv.gz"


def load_bars(source: str | Path | pd.DataFrame | None = None, **options: Any) -> Bars:
    """Read bars from a file, a folder, a glob or a DataFrame; the bundled sample by default.

    Args:
        options: the keys under `data` that say how to read: `adjust`, `stamp`, `bar`, `assets`,
            `start`, `end`, `series`, `fields`, `info`, `universe`, `values`, `calendar`, `repair`,
            `drop_suspects`, `columns`, `date_format`, `timezone`, `decimal` and `encoding`.
    """

    def as_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_text(each) for key, each in value.items()}
        return str(value) if isinstance(value, Path) else value

    return read_bars(source, ReadOptions(**as_text(options)))[0]


@checked
@dataclass(frozen=True, kw_only=True)
class Files(ReadOptions, DataSource):
    """The arguments of `load_bars`, as a part that a config can name."""

    path: str | None = None
    sample: Literal["stocks", "fx", "crypto"] = "stocks"

    def load(self) -> Bars:
        bars = read_bars(self.origin(), self)[0]
        pyarrow.default_memory_pool().release_unused()  # several times the size of the bars
        return bars

    def origin(self) -> str | pd.DataFrame | None:
        """Return the source to pass to `read_bars`."""
        if self.path is not None or self.sample == "stocks":
            return self.path
        return random_walk(self.sample)

    def applied_to(self, given: Bars | pd.DataFrame) -> Bars:
        """Read the caller's own data with these options, in place of the file."""
        if isinstance(given, pd.DataFrame):
            return read_bars(given, self)[0]
        if self.timezone:
            zone = given.zone or (None if clock.are_dates(given.times) else self.timezone)
            given = given.replace(zone=zone, market_zone=self.timezone)
        names = ("bar", "assets", "start", "end", "series", "fields", "calendar", "drop_suspects")
        chosen = {name: getattr(self, name) for name in names}
        if not any(chosen.values()):
            return with_asset_tables(given, self)
        chosen |= {"adjust": False, "repair": False, "stamp": given.stamp}
        bars = load_bars(given.to_stored_frame(), **chosen)
        bars = bars.replace(
            info=given.info,
            seed=given.seed,
            warnings=[*dict.fromkeys(given.warnings + bars.warnings)],
            zone=bars.zone or given.zone,
            calendars=bars.calendars or given.calendars,
            market_zone=given.market_zone,
        )
        return with_asset_tables(bars, self)


def read_bars(
    source: str | Path | pd.DataFrame | None, options: ReadOptions
) -> tuple[Bars, list[str]]:
    """Read the bars, and describe each distinct mapping of columns to roles in one line."""
    if isinstance(source, pd.DataFrame):
        parts = [read_rows(from_frame(source, options), options)]
    else:
        files = find_files(SAMPLE if source is None else source)
        parts = [
            read_rows(table, options) for file in files for table in read_tables(file, options)
        ]
    ticks, utc = parts[0].columns.ticks, any(part.utc for part in parts)
    _check_alike(parts)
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
    bars = _stamped(to_panel(rows, "start"), options, ticks)
    utc = utc and not clock.are_dates(bars.times)
    bars = with_currencies(bars, rows)
    bars = bars.replace(zone="UTC" if utc else None, market_zone=options.timezone)
    if options.calendar and not (options.bar and bars.bar_size > clock.DAY):
        bars = filter_sessions(bars, options.calendar)
    bars = _screened(bars, options)
    known_at = bars.closed_at
    if LAST_DAY in rows:  # a week that ends on Friday does not see its weekend
        known_at = pd.DatetimeIndex(rows.groupby("time")[LAST_DAY].max()) + clock.DAY
    if options.series:
        bars = with_series(bars, options, utc, known_at)
    bars = with_asset_tables(with_fields(bars, options, utc, known_at), options)
    return bars, list(dict.fromkeys(str(part.columns) for part in parts))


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
        rows = adjust_for_splits(rows, notes) if options.adjust else rows
        rows = merge_live_row(rows, notes) if options.stamp != "end" else rows
    if any(part.columns.is_crsp for part in parts):
        notes.append("As in CRSP's files, a negative price is read as the mid quote.")
    if notes:
        log.warning(" ".join(notes))
    return rows


def _in_session(rows: pd.DataFrame, options: ReadOptions, utc: bool) -> pd.DataFrame:
    """Keep the rows within the calendar's sessions, before they are resampled."""
    assert options.calendar is not None
    bars = to_panel(rows[["time", "asset", "close"]], options.stamp or "start")
    kept = filter_sessions(bars.replace(zone="UTC" if utc else None), options.calendar).to_frame()
    rows = rows.assign(asset=rows["asset"].astype("str"))
    return rows.merge(kept[["time", "asset"]], on=["time", "asset"])


def _screened(bars: Bars, options: ReadOptions) -> Bars:
    """Warn of suspect bars, and drop them if `options.drop_suspects` is set."""
    if not (suspects := find_suspects(bars)):
        return bars
    cases = [each.describe(bars) for each in suspects]
    if options.drop_suspects:
        log.warning(str(QualityIssue("Suspect bars, which are made gaps", cases)))
        clean = without_suspects(bars, suspects)
        if not (jumps := [each.describe(bars) for each in suspects if each.kind == "jump"]):
            return clean
        taken = QualityIssue("data.drop_suspects took these moves for splits", jumps)
        doubt = f"{taken} If one was real, the result lacks that gain or loss."
        return clean.replace(warnings=[*bars.warnings, doubt])
    log.warning(
        f"{QualityIssue('Suspect bars, such as glitches or missed splits', cases)} They count "
        "as gains or losses. Correct them, or make them gaps with data.drop_suspects=true."
    )
    return bars


def _stamped(bars: Bars, options: ReadOptions, ticks: bool) -> Bars:
    """Set `stamp`, which says whether the bars' times mark their start or their end."""
    if options.bar and clock.duration(options.bar) > clock.DAY:
        return bars  # resampled bars are dated by their first day
    if (ticks and not options.bar) or options.stamp == "end":
        return bars.replace(stamp="end")
    if not clock.are_period_ends(bars.times):
        return bars
    found = f"The bars seem to be dated by their last days, such as {bars.times[0]:%A %Y-%m-%d}"
    if options.stamp is None:
        log.warning(f"{found}, so they are read as with data.stamp=end. If not, set it to start.")
        return bars.replace(stamp="end")
    if options.series is None:
        return bars
    warning = (
        f"{found}. With data.stamp=start, each then sees values of data.series from after its "
        "close. If so, set data.stamp=end and train again."
    )
    log.warning(warning)
    return bars.replace(warnings=[warning])


def _check_alike(parts: list[Rows]) -> None:
    """Refuse a mix of dates, zoned times and naive times, or of ticks and bars."""

    def kind(part: Rows) -> str:
        if pd.DatetimeIndex(part.frame["time"]).is_normalized:
            return "bars by date"
        return f"{'ticks' if part.columns.ticks else 'bars'} {'in' if part.utc else 'with no'} zone"

    kinds = {kind(part): part.table.origin for part in parts if len(parts) > 1 < len(part.frame)}
    if len(kinds) > 1:
        said = " but ".join(f"{origin} has {kind}" for kind, origin in list(kinds.items())[:2])
        raise UserError(
            f"The files do not go together: {said.replace(' in zone', ' with a zone')}. Set "
            "data.timezone, or choose files of one kind with a glob."
        )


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
