"""Parsing numbers and times as people write them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.names import CURRENCY, EMPTY, SPACES, number_pattern
from trl_trading.data.readers.tables import RawTable
from trl_trading.errors import OptionError, UserError

_SUFFIXES = {"K": "e3", "k": "e3", "M": "e6", "B": "e9", "%": "e-2"}
_ZONE = r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(Z|UTC|GMT|(?:GMT|UTC)?[+-]\d\d?(?::?\d\d)?)$"
_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
_WORDED = ("%d %b %Y", "%d %b %y", "%d %B %Y", "%Y %b %d")
_DATES = (
    *(order.replace(" ", mark) for order in (*_ORDERS, *_WORDED) for mark in "-/."),
    *(*_WORDED, "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d%b%Y", "%Y%m%d", "%Y年%m月%d日"),
)
# Time-of-day formats, keyed by how the text ends. The patterns count digits, since a format alone
# would accept one digit for two.
_CLOCKS = {
    r":\d\d:\d\d$": " %H:%M:%S",
    r" \d\d?:\d\d$": " %H:%M",
    r":\d\d\.\d+$": " %H:%M:%S.%f",
    r":\d\d:\d\d [APap][Mm]$": " %I:%M:%S %p",
    r" \d\d?:\d\d [APap][Mm]$": " %I:%M %p",
    r"\d-[AP]M$": " %I-%p",
    r" \d{6}$": " %H%M%S",
    r" \d{9}$": " %H%M%S%f",
    r"\S{8} \d{4}$": " %H%M",
    "": "",
}
_RUN_ON = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_RUN_ON[17] = "%Y%m%d%H%M%S%f"
_EPOCHS = {"s": 1e11, "ms": 1e14, "us": 1e17, "ns": 9e18}  # the largest value of each unit
_SAMPLE = 500


def read_numbers(table: RawTable, label: Any, checked: pd.Series | bool = True) -> pd.Series:
    """Read a column as finite numbers, NaN if empty. Refuse other text in the rows `checked`."""
    numbers, bad = parse_numbers(table.frame[label], table.decimal)
    if bad.any() and (bad := bad & checked).any():
        problem = "which is not a finite number. Correct it, or leave the cell empty."
        raise table.bad(bad.idxmax(), label, problem)
    return numbers


def parse_numbers(column: pd.Series, decimal: str) -> tuple[pd.Series, pd.Series]:
    """Parse a column into numbers, and a mask of the cells that hold something else."""
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.astype("float64")
        bad = numbers.abs() == np.inf
        return numbers.mask(bad) if bad.any() else numbers, bad
    text = column.astype("str").str.strip()
    text = text.mask(text.isin(EMPTY))
    grammar = number_pattern(decimal)
    if not (valid := text.str.fullmatch(grammar) | text.isna()).all():
        bare = text.str.normalize("NFKC").str.replace(f"{CURRENCY}|[{SPACES}]", "", regex=True)
        text = bare.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
        for suffix, exponent in _SUFFIXES.items():
            text = text.str.replace(suffix, exponent)
        valid = text.str.fullmatch(grammar) | text.isna()
    digits = text.where(valid).str.replace("," if decimal == "." else ".", "")
    numbers = digits.str.replace(",", ".").str.lstrip("+").astype("float64[pyarrow]")
    numbers, infinite = parse_numbers(numbers.astype("float64"), decimal)
    return numbers, ~valid | infinite


class Times(NamedTuple):
    values: pd.Series  # without a zone
    utc: bool  # if False, the values are dates or in an unknown zone


def read_times(
    table: RawTable,
    labels: Sequence[Any],
    options: ReadOptions,
    among: pd.DatetimeIndex | None = None,
    intraday: bool = False,
) -> Times:
    """Read a table's times. Daily bars keep their local date; others become UTC if zoned.

    A time is zoned if it has an offset or `options.timezone` is set.

    Args:
        labels: the column of the times, or those of the date and of the time of day.
        among: known times or days that should include these, used to tell day from month.
        intraday: keep the time of day, even if the rows are a day apart.
    """
    column = table.frame[labels[0]]
    if len(labels) > 1:
        column = _joined(column, table.frame[labels[1]])
    codes: Any = np.arange(len(column))
    distinct: Any = column.array
    if not column.head(20_000).is_unique:  # a panel repeats each time once per asset
        codes, distinct = pd.factorize(column, use_na_sentinel=False)

    def bad(which: pd.Series, problem: str) -> UserError:
        row = column.index[np.argmax(which.to_numpy()[codes])]
        whole = RawTable(column.to_frame(labels[0]), table.origin, table.stem, table.unit)
        return whole.bad(row, labels[0], problem)

    cells, where = pd.Series(distinct), f"{table.origin}, column {labels[0]!r}"
    local, offset = _parse(cells, options, where, among)
    if options.date_format and options.has_side_files and local.isna().any():
        with suppress(UserError):  # the format is for another file, if this one needs none
            own = _parse(cells, replace(options, date_format=None), where, among)
            local, offset = (local, offset) if own[0].isna().any() else own
    if local.isna().any():
        like = (
            f"like data.date_format={options.date_format}"
            if options.date_format
            else "like the others"
        )
        raise bad(local.isna(), f"which is not a time {like}. Correct it, or set data.date_format.")
    local, utc, zoned = local.dt.as_unit("us"), local - offset, offset.notna()
    if options.timezone and not (_at_midnight(local) and not zoned.all()):
        placed = local.dt.tz_localize(options.timezone, ambiguous="NaT", nonexistent="NaT")
        if (utc := utc.where(zoned, placed.dt.tz_convert(None))).isna().any():
            raise bad(
                utc.isna(),
                f"which {options.timezone} skips or has twice. If the file's clock has no daylight "
                "saving time, use a fixed data.timezone, such as Etc/GMT+5 for five hours behind "
                "UTC.",
            )
        if not _at_midnight(local):
            local = utc.dt.tz_localize("UTC").dt.tz_convert(options.timezone).dt.tz_localize(None)
    elif zoned.any() and not zoned.all() and not _at_midnight(local):
        raise bad(~zoned, "which has no offset, though others have. Set data.timezone.")
    knows_place = bool(options.timezone) or (offset != pd.Timedelta(0)).any()
    # Yahoo stamps the newest of its daily or weekly rows with the time of its latest quote.
    earlier = local[local < local.max()] if options.repair and len(local) > 4 else local
    is_dated = _at_midnight(earlier)
    if not intraday and (is_dated or (knows_place and utc.notna().all() and _daily(local))):
        chosen, is_utc = local.dt.normalize(), False
        if is_dated and chosen.max() == earlier.max():  # `merge_live_row` merges those two
            chosen = local
    else:
        is_utc = bool(utc.notna().all())
        chosen = utc.dt.as_unit("us") if is_utc else local
    return Times(pd.Series(chosen.to_numpy()[codes], column.index), is_utc)


def _at_midnight(times: pd.Series) -> bool:
    return bool(pd.DatetimeIndex(times).is_normalized)


def _daily(times: pd.Series) -> bool:
    steps = np.diff(np.unique(times.to_numpy()[:10_000]))
    return len(steps) > 1 and bool(steps.min() >= np.timedelta64(22, "h"))


def _joined(date: pd.Series, clock: pd.Series) -> pd.Series:
    text = clock.astype("str").str.strip().str.removesuffix(".0")
    if text.dropna().str.isdigit().all():  # a spreadsheet drops leading zeros
        longest = text.str.len().max()
        text = text.str.zfill(4 if longest <= 4 else 6 if longest <= 6 else 9)
    return date.astype("str").str.strip().str.removesuffix(" 00:00:00") + " " + text


def _parse(
    values: pd.Series, options: ReadOptions, where: str, among: pd.DatetimeIndex | None
) -> tuple[pd.Series, pd.Series]:
    """Parse local times and their offsets from UTC. Either is NaT where unknown."""
    # Not pd.NaT, which NumPy up to 2.3.0 turns into 292 years when it is cast to this unit.
    offset: pd.Series = pd.Series(np.full(len(values), np.timedelta64("NaT", "us")), values.index)
    zero = offset.fillna(pd.Timedelta(0))
    if pd.api.types.is_datetime64_any_dtype(values):
        local = values.dt.tz_localize(None)
        return local, offset if values.dt.tz is None else local - values.dt.tz_convert(None)
    text = values.astype("str").str.strip()
    sample = text.iloc[:: len(text) // _SAMPLE + 1].dropna()
    if options.date_format and re.search("%[zZ]", options.date_format):
        return _formatted(text, options.date_format), zero
    if not options.date_format and sample.str.fullmatch(r"-?\d+(?:\.\d+)?").mean() > 0.5:
        times, is_epoch = _numeric(text.str.removesuffix(".0"))
        return times, zero if is_epoch else offset
    if (zoned := text.str.contains(re.sub(r"\((?!\?)", "(?:", _ZONE))).any():
        zones = text.where(zoned).str.replace(f"^.*?{_ZONE}", r"\2", regex=True)
        offset = pd.to_timedelta(
            zones.map({z: _minutes(z) for z in zones.dropna().unique()}), "min"
        )
        text = text.str.replace(_ZONE, r"\1", regex=True)
        sample = text[sample.index]
    if options.date_format:
        whole = re.search("%[HI]|ISO", options.date_format)
        return (_formatted if whole else _with_clock)(text, options.date_format), offset
    if sample.str.fullmatch(r"\d{4}-\d\d(?:-\d\d(?:[ T]\d\d:[\d:.]+)?)?").all():
        return _formatted(text, "ISO8601"), offset
    return _by_trial(
        text.str.replace(r"(\d)T(\d)|(\d)  +(\d)", r"\1\3 \2\4", regex=True), where, among
    ), offset


def _minutes(zone: str) -> int:
    if not (found := re.search(r"([+-])(\d\d?):?(\d\d)?$", zone)):
        return 0
    return int(f"{found[1]}1") * (60 * int(found[2]) + int(found[3] or 0))


def _formatted(text: pd.Series, form: str) -> pd.Series:
    try:
        times = pd.to_datetime(text, format=form, errors="coerce", utc=True, cache=False)
    except (ValueError, re.error) as error:
        raise OptionError("date_format", f"={form} is not valid ({error}). Correct it.") from None
    times = times.dt.tz_localize(None).dt.as_unit("us")
    if not times.count():
        return times
    # pandas reads the words "now" and "today" under any format.
    return times.where(times.dt.year.between(1700, 2200) & ~text.isin(["now", "today"]))


def _clocks_of(text: pd.Series) -> dict[str, np.ndarray]:
    """Return the time-of-day formats that any of the texts may have, with the mask of those."""
    masks = {clock: text.str.contains(ending).to_numpy(bool) for ending, clock in _CLOCKS.items()}
    return {clock: mask for clock, mask in masks.items() if mask.any()}


def _with_clock(
    text: pd.Series, date: str, clocks: dict[str, np.ndarray] | None = None
) -> pd.Series:
    values = np.full(len(text), np.datetime64("NaT", "us"))
    for clock, mask in (clocks or _clocks_of(text)).items():
        if (left := mask & np.isnat(values)).any():
            values[left] = _formatted(text[left], date + clock).to_numpy()
    times = pd.Series(values, text.index)
    if "%y" not in date or not times.count():
        return times
    future = times > pd.Timestamp.now() + pd.DateOffset(years=1)
    return times.mask(future, times - pd.DateOffset(years=100))


def _by_trial(text: pd.Series, where: str, among: pd.DatetimeIndex | None) -> pd.Series:
    """Parse with the date format that fits the most rows, and refuse a tie that is ambiguous."""

    def best(rows: pd.Series, dates: Sequence[str]) -> dict[str, pd.Series]:
        clocks = _clocks_of(rows)
        readings = {date: _with_clock(rows, date, clocks) for date in dates}
        most = max(times.count() for times in readings.values())
        return {date: times for date, times in readings.items() if times.count() == most}

    sample = text.iloc[:: len(text) // _SAMPLE + 1]
    marks = set("".join(sample.dropna()))
    fitting = best(sample, [d for d in _DATES if set(re.sub("%.", "", d)) <= marks])
    if not (first := next(iter(fitting.values()))).count():
        return first.reindex(text.index)
    readings = fitting if len(sample) == len(text) else best(text, list(fitting))
    # A format that mistakes days for years spreads the dates over decades.
    tightest = min(readings, key=lambda date: readings[date].max() - readings[date].min())
    readings = {d: t for d, t in readings.items() if (d[1] == "y") == (tightest[1] == "y")}
    if among is not None:
        hits = {
            d: (t.isin(among) | t.dt.normalize().isin(among)).sum() for d, t in readings.items()
        }
        readings = {d: t for d, t in readings.items() if hits[d] == max(hits.values())}
    (one, times), *others = readings.items()
    for other, rival in others:
        if times.notna().all() and (differ := times != rival).any():
            row: Any = differ.idxmax()
            raise UserError(
                f"In {where}, day and month cannot be told apart: {text[row]!r} is ambiguous "
                f"between {times[row]:%Y-%m-%d} and {rival[row]:%Y-%m-%d}. Set "
                f"data.date_format={one} or data.date_format={other}, or write dates as 2020-12-31."
            )
    return times


def _numeric(text: pd.Series) -> tuple[pd.Series, bool]:
    """Parse numeric times, and return whether they were Unix epochs.

    The other forms are packed digits such as 20201231, and a spreadsheet's serial days.
    """
    length = int(text.str.len().median())
    sample = text.iloc[:: len(text) // _SAMPLE + 1]
    if (form := _RUN_ON.get(length)) and _formatted(sample, form).notna().mean() > 0.9:
        dated = _formatted(text.where(text.str.len() == length), form)
        if length != 10 or dated.min().year >= 1900:
            return dated, False
    numbers = pd.to_numeric(text, errors="coerce")
    size = float(numbers.abs().quantile(0.9))
    if size < 1e8:
        days = numbers.where(numbers.between(10_000, 80_000))
        return pd.to_datetime(days, unit="D", origin="1899-12-30").dt.round("s"), False
    # Binance went from milliseconds to microseconds in 2025. From 1990 on, a value's magnitude
    # tells its unit.
    thousands = np.log10(numbers.clip(lower=1) / 1e8) // 3
    if thousands.nunique() > 1 and (numbers / 1000**thousands).between(6.3e8, 4.2e9).all():
        numbers, size = (numbers * 1000 ** (2 - thousands)).round(), _EPOCHS["ms"]
    unit: Any = next((unit for unit, most in _EPOCHS.items() if size < most), "ns")
    plausible = numbers.where(numbers.abs() < _EPOCHS[unit] * (1 if unit == "ns" else 0.09))
    return pd.to_datetime(plausible, unit=unit, errors="coerce").dt.round("us"), True
