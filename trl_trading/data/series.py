"""Joining series that belong to no asset, as of the time they were known."""

from dataclasses import replace

import numpy as np
import pandas as pd

from trl_trading.data import clock, names
from trl_trading.data.bars import UNLAGGED, Bars
from trl_trading.data.columns import find_time
from trl_trading.data.files import find_files
from trl_trading.data.numbers import parse_numbers, read_numbers
from trl_trading.data.reading import Reading
from trl_trading.data.tables import Table, read_tables
from trl_trading.data.times import read_times
from trl_trading.errors import UserError


def with_series(bars: Bars, how: Reading, utc: bool, known_at: pd.DatetimeIndex) -> Bars:
    """Add the series of `how.series` as fields.

    A feature sees a value once its period has ended. A cost is charged during that period.

    Args:
        utc: whether the bars' times are in UTC.
        known_at: for each bar, the last moment that it may know of.
    """
    assert how.series is not None
    own = Reading(timezone=how.timezone, encoding=how.encoding)
    for table in (each for file in find_files(how.series) for each in read_tables(file, own)):
        values, starts, known = _read(table, own, bars, utc)
        for name, column in values.items():
            if str(name) in bars:
                raise UserError(f"{table.origin} has {name!r}, as the data has. Rename one.")
            present = column.set_axis(known).dropna()
            seen = present[~present.index.duplicated("last")].reindex(known_at, method="ffill")
            if seen.isna().all():
                raise UserError(f"{name!r} in {table.origin} starts after the bars. Use an older.")
            during = _mean_during(column.set_axis(starts).dropna(), bars)
            bars = bars.with_fields(
                {
                    str(name): np.where(bars.priced, seen.to_numpy()[:, None], np.nan),
                    f"{name}{UNLAGGED}": np.broadcast_to(during[:, None], bars.priced.shape),
                }
            )
    return bars


def _mean_during(series: pd.Series, bars: Bars) -> np.ndarray:
    """`[time]`: the mean over each bar, where a value holds until the next. NaN before any."""
    origin, second = series.index[0], pd.Timedelta(seconds=1)
    starts, values = np.asarray((series.index - origin) / second), series.to_numpy()
    closes = np.asarray((bars.closed_at - origin) / second)
    opens = (closes - bars.bar_size / second).clip(min=0)
    first, last = starts.searchsorted(opens, "right") - 1, starts.searchsorted(closes) - 1
    areas = np.append(0, np.cumsum(values[:-1] * np.diff(starts)))
    area = areas[last] + values[last] * (closes - starts[last])
    area -= areas[first] + values[first] * (opens - starts[first])
    mean = np.divide(area, closes - opens, out=values[first], where=last > first)
    return np.where(last < 0, np.nan, mean)


def _read(
    table: Table, how: Reading, bars: Bars, utc: bool
) -> tuple[pd.DataFrame, pd.Index, pd.Index]:
    """Each series in order of time, when each row's period starts, and when it became known."""
    time = find_time(table, {})
    rest = [label for label in table.frame if label not in time and label != "column_1"]
    numeric = [c for c in rest if parse_numbers(table.frame[c], table.decimal)[0].notna().any()]
    closes = [c for c in numeric if names.role(c[0] if isinstance(c, tuple) else c) == "close"]
    if not numeric:
        raise UserError(f"{table.origin} has no column of numbers. Check data.series.")
    table = replace(table, frame=table.frame.dropna(subset=closes or numeric, how="all"))
    named = {c[1] if isinstance(c, tuple) else table.stem: c for c in closes[::-1]}
    values = pd.DataFrame(
        {
            n: read_numbers(table, c)
            for n, c in (named or dict(zip(numeric, numeric, strict=True))).items()
        }
    )
    times, is_utc = read_times(table, time, how, bars.times)
    rows = values.assign(**{" time": times}).drop_duplicates().sort_values(" time", kind="stable")
    if (again := rows[" time"].duplicated()).any():
        raise UserError(f"In {table.place(again.idxmax())}, a time has a second row. Delete one.")
    stamps = pd.DatetimeIndex(rows.pop(" time"))
    size = clock.bar_size(stamps)
    if not clock.are_dates(stamps):
        if is_utc != utc and not clock.are_dates(bars.times):
            raise UserError(f"Of {table.origin} and the bars, one has no zone. Set data.timezone.")
        return rows, stamps, stamps + size
    # A row may be dated by the start of the week or month that it sums up.
    months = clock.whole_months(size)
    known = stamps + (pd.DateOffset(months=months) if months else size)
    if utc:  # without a zone, the day has ended in New York, if not everywhere
        known = _in_utc(known, how.timezone or "America/New_York")
        stamps = _in_utc(stamps, how.timezone or "UTC")
    return rows, stamps, known


def _in_utc(times: pd.DatetimeIndex, zone: str) -> pd.DatetimeIndex:
    first = np.zeros(len(times), dtype=bool)
    return times.tz_localize(zone, ambiguous=first, nonexistent="shift_forward").tz_convert(None)
