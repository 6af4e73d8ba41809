"""Reading a column as times or as numbers."""

import numpy as np
import pandas as pd

from trl_trading.data.tables import Table
from trl_trading.errors import UserError

_OFFSET = r"(?<=:\d\d)(\.\d+)?\s*(?:Z|[+-]\d\d:?\d\d)$"


def read_times(table: Table, label: object) -> pd.Series:
    """ISO 8601 times without a zone: daily bars keep their local date, others become UTC."""
    column = table.frame[label]
    if pd.api.types.is_datetime64_any_dtype(column):
        local = column.dt.tz_localize(None)
        utc = column if column.dt.tz is None else column.dt.tz_convert(None)
    else:
        if pd.api.types.is_float_dtype(column):
            column = column.round().astype("Int64")
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        text = pd.Series(distinct).astype("str").str.strip()
        utc, local = (
            pd.to_datetime(each, format="ISO8601", errors="coerce", utc=True)
            .dt.tz_localize(None)
            .iloc[codes]
            .set_axis(column.index)
            for each in (text, text.str.replace(_OFFSET, r"\1", regex=True))
        )
    if utc.isna().any():
        row = column.index[utc.isna()][0]
        raise UserError(
            f"In {table.place(row)}, column {label!r} holds {str(column[row])!r}, which is not "
            "a time. Write times as 2020-12-31 or 2020-12-31 16:00:00."
        )
    return (local if (local == local.dt.normalize()).all() else utc).dt.as_unit("us")


def read_numbers(table: Table, label: object) -> pd.Series:
    """Finite numbers, and NaN for empty cells."""
    column = table.frame[label]
    numbers = pd.to_numeric(column, errors="coerce").astype("float64")
    if (bad := column.notna() & ~np.isfinite(numbers)).any():
        row = column.index[bad][0]
        raise UserError(
            f"In {table.place(row)}, column {label!r} holds {str(column[row])!r}, which is not "
            "a finite number. Correct it, or leave the cell empty."
        )
    return numbers
