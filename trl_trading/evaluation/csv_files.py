"""Writing long tables as CSV. PyArrow does it ten times as fast as pandas."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trl_trading.data.clock import are_dates


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write the columns of `table`, so that pandas reads back the same values and types."""
    columns = [_column(values) for _, values in table.items()]
    text = (pc.unique(each) for each in columns if pa.types.is_large_string(each.type))
    has_separator = any(pc.any(pc.match_substring_regex(t, '[,"\r\n]')).as_py() for t in text)
    options = pyarrow.csv.WriteOptions(
        include_header=False, quoting_style="needed" if has_separator else "none"
    )
    csv.writer(header := io.StringIO(), lineterminator="\n").writerow(table.columns)
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        pyarrow.csv.write_csv(pa.table(columns, list(map(str, table.columns))), file, options)


def _column(values: pd.Series) -> pa.Array:
    if values.dtype.kind == "M":
        times = pd.DatetimeIndex(values)
        if are_dates(times):
            return pa.array(times).cast(pa.date32())
        return pa.array(times.as_unit("s") if (times == times.floor("s")).all() else times)
    if values.dtype.kind != "f":
        return pa.array(values, pa.large_string())
    numbers = values.to_numpy()
    is_whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 1e10)
    text = pa.array(values).cast(pa.string())
    if not is_whole.any():
        return text
    return pc.if_else(
        is_whole, pc.binary_join_element_wise(text, ".0", ""), text
    )  # or "1" is read as an integer


def significant(values: np.ndarray, digits: int) -> np.ndarray:
    """Round to significant digits, down to 1e-16 or so."""
    sizes = np.abs(values).clip(1e-16, 10.0 ** (digits - 1))
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(sizes)))
    return np.round(values * scale) / scale
