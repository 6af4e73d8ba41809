"""Joining series that belong to no asset, as of the time they were known."""

from dataclasses import replace

import numpy as np
import pandas as pd

from trl_trading.data import clock, names
from trl_trading.data.bars import Bars
from trl_trading.data.columns import find_time
from trl_trading.data.files import find_files
from trl_trading.data.numbers import parse_numbers, read_numbers
from trl_trading.data.reading import Reading
from trl_trading.data.tables import Table, read_tables
from trl_trading.data.times import read_times
from trl_trading.errors import UserError


def with_series(bars: Bars, how: Reading, utc: bool) -> Bars:
    """Add the series of `how.series` as fields. `utc` is whether the bars' times are in it."""
    assert how.series is not None
    own = Reading(timezone=how.timezone, encoding=how.encoding)
    for table in (each for file in find_files(how.series) for each in read_tables(file, own)):
        values, known = _read(table, own, bars, utc)
        for name, column in values.items():
            if str(name) in bars:
                raise UserError(f"{table.origin} has {name!r}, as the data has. Rename one.")
            present = column.set_axis(known).dropna()
            seen = present[~present.index.duplicated("last")].reindex(
                bars.closed_at, method="ffill"
            )
            if seen.isna().all():
                raise UserError(f"{name!r} in {table.origin} starts after the bars. Use an older.")
            bars = bars.with_fields(
                {str(name): np.where(bars.priced, seen.to_numpy()[:, None], np.nan)}
            )
    return bars


def _read(table: Table, how: Reading, bars: Bars, utc: bool) -> tuple[pd.DataFrame, pd.Index]:
    """Each series in order of time, and when each row became known."""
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
        return rows, stamps + size
    # A row may be dated by the start of the week or month that it sums up.
    known = stamps + (pd.DateOffset(months=round(size.days / 30.4)) if size.days >= 28 else size)
    if utc:  # without a zone, the day has ended in New York, if not everywhere
        zone = how.timezone or "America/New_York"
        first = np.zeros(len(known), dtype=bool)
        known = known.tz_localize(zone, ambiguous=first, nonexistent="shift_forward")
        known = known.tz_convert(None)
    return rows, known
