"""Reading a file or a DataFrame as a table, whose cells may still be text."""

import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import PurePath
from typing import Any

import pandas as pd
from pyarrow import ArrowException
from python_calamine import CalamineError

from trl_trading.data.bars import EMPTY_ROWS
from trl_trading.data.readers import names
from trl_trading.data.readers.files import (
    COLUMNAR,
    DAMAGE,
    PARQUET,
    SHEETS,
    SMALLER,
    File,
    ReadOptions,
)
from trl_trading.data.readers.names import EMPTY, NUMBER, TIME, number_pattern, plain, role
from trl_trading.errors import UserError
from trl_trading.utils.limits import explained_memory

Row = list[str]
_FIRST_LINES = 200
_CANDLE = ("time", "open", "high", "low", "close", "volume")


@dataclass(frozen=True)
class Layout:
    """The separator, header and first rows of a text table.

    Attributes:
        skip: the lines before the first row.
        labels: a name for each column, or a pair of field and asset; none without a header.
        rows: the first few, as cells.
    """

    separator: str
    skip: int
    labels: list[str] | list[tuple[str, str]]
    rows: list[Row]
    has_times: bool = True

    @property
    def width(self) -> int:
        return max([len(self.labels), *map(len, self.rows)])


def find_layout(lines: list[str]) -> Layout | None:
    splits = {separator: [_cells(line, separator) for line in lines] for separator in ",;\t|"}
    if not any(any(map(_is_data, rows)) or any(map(_is_header, rows)) for rows in splits.values()):
        splits = {r"\s+": [line.split() for line in lines]}
    separator, rows = max(splits.items(), key=lambda split: _fitness(split[1]))
    first = next((index for index, row in enumerate(rows) if _is_data(row)), len(rows))
    above = [index for index in range(first) if any(rows[index])]
    named = [index for index in above if _is_header(rows[index])]
    if first == len(rows) and not named:
        return None
    labels: list[str] | list[tuple[str, str]] = []
    if pairs := _pairs([rows[index] for index in above[-3:]]):
        labels = pairs
    elif named:
        labels, first = rows[named[-1]], named[-1] + 1
    elif above and _spans(rows[above[-1]], rows[first]):
        labels = rows[above[-1]]
    return Layout(separator, first, labels, [row for row in rows[first:] if any(row)])


def find_header(lines: list[str], names: Collection[str]) -> Layout | None:
    """Find the layout of a table without times, headed by the first line with any of `names`."""
    for index, line in enumerate(lines):
        headers = {separator: _cells(line, separator) for separator in ",;\t|"}
        separator, labels = max(headers.items(), key=lambda header: len(header[1]))
        if any(plain(label) in names for label in labels):
            rows = [_cells(each, separator) for each in lines[index + 1 :]]
            return Layout(separator, index + 1, labels, [row for row in rows if any(row)], False)
    return None


def _cells(line: str, separator: str) -> Row:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _is_data(row: Row) -> bool:
    times = [index for index, cell in enumerate(row) if TIME.fullmatch(cell)]
    if not times or role(row[0]):  # "From,2020-01-01" and "Date,20200101,20201231" are titles
        return False
    return any(NUMBER.fullmatch(cell) for index, cell in enumerate(row) if index != times[0])


def _is_header(row: Row) -> bool:
    roles = {role(cell) for cell in row}
    has_times = any(TIME.fullmatch(cell) for cell in row)
    return sum(map(bool, row)) > 1 and bool(roles & {"time", "close"}) and not has_times


def _spans(header: Row, row: Row) -> bool:
    """Whether a line of unknown names is as wide as the table, which a title is not."""
    return sum(map(bool, header)) >= max(sum(map(bool, row)) - 1, 1 if header[0] == "" else 2)


def _fitness(rows: list[Row]) -> tuple[int, float, int]:
    data = [row for row in rows if _is_data(row)]
    cells = [cell for row in data for cell in row]
    values = sum(c in EMPTY or bool(NUMBER.fullmatch(c) or TIME.fullmatch(c)) for c in cells)
    return len(data) + sum(map(_is_header, rows)), values / max(len(cells), 1), values


def _pairs(rows: list[Row]) -> list[tuple[str, str]]:
    """Read (field, asset) labels from a row of fields and a row of assets, in either order."""
    # Forward-fill, since a spreadsheet merges repeated header cells.
    filled = [list(accumulate(row[1:], _or_last)) for row in rows]
    levels = [
        (row[0], cells) for row, cells in zip(rows, filled, strict=True) if cells and cells[0]
    ]
    if len(levels) < 2:
        return []
    for (_, fields), (corner, assets) in levels[-2:], levels[:-3:-1]:
        if len(fields) != len(assets) or (corner and role(corner.removesuffix("s")) != "asset"):
            continue
        closes = Counter(
            asset
            for field, asset in zip(fields, assets, strict=True)
            if role(field) in ("close", "adj_close")
        )
        if closes.keys() == set(assets):
            return [("time", ""), *zip(fields, assets, strict=True)]
    return []


def _or_last(last: str, cell: str) -> str:
    return cell or last


@dataclass(frozen=True)
class RawTable:
    """A table, and where it came from.

    Attributes:
        frame: indexed by each row's line in a text file, or else by its number from 1. A label is
            text, or a pair of field and asset.
        origin: what to call the table in a message.
        stem: what to call its asset if no column says.
        decimal: the decimal mark of the numbers that are still text.
        named: whether it had a header.
        gaps: the times at which stored bars have a row without any price.
    """

    frame: pd.DataFrame
    origin: str
    stem: str
    unit: str = "row"
    decimal: str = "."
    named: bool = True
    gaps: tuple[str, ...] = ()

    def place(self, row: object) -> str:
        return f"{self.origin}, {self.unit} {row}"

    def bad(self, row: Any, label: Any, problem: str) -> UserError:
        cell = self.frame.at[row, label]
        held = "nothing" if pd.isna(cell) else repr(str(cell)[:60])
        return UserError(f"In {self.place(row)}, column {label!r} holds {held}, {problem}")


def read_tables(file: File, options: ReadOptions, header: Collection[str] = ()) -> list[RawTable]:
    """Read the table in a file, or one table from each sheet of a workbook that has one.

    Args:
        header: for a table without times, the plain names of which its header has one. Its cells
            then stay text, and a file without such a header has no table.
    """
    suffix = file.name.suffix.lower()
    try:
        with explained_memory(f"Reading {file.origin}", SMALLER):
            if suffix in (*COLUMNAR, ".json"):
                frame = _candles(file) if suffix == ".json" else _columnar(file)
                tables = [from_frame(frame, options, file.origin, file.name.stem)]
            else:
                tables = (_sheets if suffix in SHEETS else _text)(file, options, header)
    except UnicodeError as error:
        raise UserError(
            f"{file.origin} is not {options.encoding or 'UTF-8'} text. Save it as UTF-8 or, for "
            "prices, name its encoding, as in data.encoding=cp1252."
        ) from error
    except (*DAMAGE, csv.Error, ArrowException, CalamineError) as error:
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"Cannot read {file.origin}: {reason}. Correct or replace it.") from error
    if not (tables or header):
        raise UserError(
            f"Cannot read {file.origin}: its first {_FIRST_LINES} lines have no row with a time "
            "and a number, and no header with a time column. Check the file."
        )
    return tables


def from_frame(
    frame: pd.DataFrame, options: ReadOptions, origin: str = "the DataFrame", stem: str = "asset"
) -> RawTable:
    """Make a table from a DataFrame. The index becomes columns if it is named or not numeric."""
    index = frame.index
    labels: list[Any] = list(frame.columns)
    if frame.columns.nlevels == 2:
        fields_last = any(names.role(last) in ("close", "adj_close") for _, last in labels)
        pairs = (pair[::-1] if fields_last and pair[1] else pair for pair in labels)
        labels = [(str(field), str(asset)) if asset else str(field) for field, asset in pairs]
    else:
        labels = [str(label).strip() for label in labels]
    levels: dict[str, Any] = {}
    for number, name in enumerate(index.names):
        values = index.get_level_values(number)
        if (name or not pd.api.types.is_numeric_dtype(values)) and name not in labels:
            levels[str(name or ("time", "asset")[bool(number)])] = values
    rows = pd.RangeIndex(1, len(frame) + 1)
    whole = pd.concat([pd.DataFrame(levels, rows), frame.set_axis(rows)], axis="columns")
    whole.columns = _distinct([*levels, *labels])
    cells = [c for row in whole.head(_FIRST_LINES).to_numpy() for c in row if isinstance(c, str)]
    decimal, gaps = decimal_mark(cells, None, origin, options), frame.attrs.get(EMPTY_ROWS, "")
    return RawTable(whole, origin, stem, decimal=decimal, gaps=tuple(gaps.split()))


def _columnar(file: File) -> pd.DataFrame:
    read: Any = pd.read_parquet if file.name.suffix.lower() in PARQUET else pd.read_feather
    with file.open() as stream:
        return read(stream)


def _candles(file: File) -> pd.DataFrame:
    """Read JSON candles: a list of records, a list per column, or rows in ccxt's order."""
    with file.open() as stream:
        frame = pd.DataFrame(json.load(stream))
    if any(isinstance(cell, list | dict) for cell in frame.head().to_numpy().flat):
        raise ValueError("it should be a list of candles, each a list or a record of numbers")
    if isinstance(frame.columns, pd.RangeIndex):
        return frame.iloc[:, : len(_CANDLE)].rename(columns=dict(enumerate(_CANDLE)))
    return frame


def _sheets(file: File, options: ReadOptions, header: Collection[str]) -> list[RawTable]:
    with file.open() as stream:
        as_text: dict[str, Any] = {"header": None, "dtype": object, "keep_default_na": False}
        sheets = pd.read_excel(stream, sheet_name=None, engine="calamine", **as_text)
    tables = []
    for name, sheet in sheets.items():
        text = sheet.to_csv(header=False, index=False).encode()
        part = File(f"{file.origin}, sheet {name}", PurePath(), lambda t=text: io.BytesIO(t))  # type: ignore[misc]
        found = _text(part, replace(options, encoding=None), header)
        tables += [replace(each, stem=name, unit="row") for each in found]
    return [replace(tables[0], stem=file.name.stem)] if len(tables) == 1 else tables


def _text(file: File, options: ReadOptions, header: Collection[str]) -> list[RawTable]:
    with file.open() as stream:
        encoding = options.encoding or json.detect_encoding(stream.read(4))
    with io.TextIOWrapper(file.open(), encoding) as text:
        lines = [line.strip("\ufeff\n") for line in islice(text, _FIRST_LINES)]
        if (layout := find_header(lines, header) if header else find_layout(lines)) is None:
            return []
    cells = [cell for row in layout.rows for cell in row]
    decimal = decimal_mark(cells, layout.separator, file.origin, options)
    labels = _distinct([*layout.labels, *[""] * (layout.width - len(layout.labels))])
    # Text stays as written: 000001 and NA are names of assets, and 093000 is a time.
    kept = [
        i for i, label in enumerate(labels) if decimal == "," or _is_text(layout, i, label, options)
    ]
    empty: Any = {i: [""] if i in kept else names.EMPTY for i in range(layout.width)}
    with io.TextIOWrapper(file.open(), encoding) as text, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        frame = pd.read_csv(
            text,
            sep=layout.separator,
            skiprows=layout.skip,
            names=range(layout.width),
            dtype=dict.fromkeys(kept, "str"),
            keep_default_na=False,
            na_values=empty,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    frame = frame.set_axis(pd.RangeIndex(len(frame)) + layout.skip + 1)
    frame = frame.set_axis(labels, axis="columns")
    frame = _without_text_lines(frame, layout) if layout.has_times else frame
    table = RawTable(frame, file.origin, file.name.stem, "line", decimal, bool(layout.labels))
    for label in labels[len(layout.labels) :] if layout.labels and not header else ():
        if (row := frame[label].first_valid_index()) is not None:
            raise table.bad(row, label, "beyond the header's last column. Correct that line.")
    return [table]


def _is_text(layout: Layout, index: int, label: object, options: ReadOptions) -> bool:
    said = [(options.columns or {}).get(role) for role in ("time", "asset")]
    if names.role(label) in ("time", "asset") or label in said or str(index + 1) in said:
        return True
    return not layout.has_times or (not layout.labels and index == 1)  # it may be a time of day


def _without_text_lines(frame: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Drop the footer, and the headers of files that were pasted together."""
    for row, cells in frame.tail(30)[::-1].iterrows():
        texts = [str(cell).strip() for cell in cells.dropna()]
        is_total = bool(texts) and names.plain(texts[0]).startswith(("total", "sum", "average"))
        numbers = sum(bool(names.NUMBER.fullmatch(text)) for text in texts)
        if any(map(names.TIME.fullmatch, texts[:3])) or (numbers and not is_total):
            frame = frame.loc[:row]
            break
    for label, column in zip(layout.labels, frame, strict=False):
        is_time = isinstance(label, str) and names.role(label) == "time"
        if is_time and (again := frame[column] == label).any():
            return frame[~again]
    return frame


def _distinct(labels: list[Any]) -> pd.Index:
    seen: Counter[Any] = Counter()
    distinct = []
    for number, label in enumerate(labels, 1):
        if label == ("time", ""):
            label = "time"
        if not label or str(label).startswith("Unnamed: "):
            label = f"column_{number}"
        seen[label] += 1
        distinct.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return pd.Index(distinct, tupleize_cols=False, dtype=object)


def decimal_mark(cells: list[str], separator: str | None, origin: str, options: ReadOptions) -> str:
    """Infer the decimal mark from what most cells need. 1,234 and 1.234 are ambiguous."""
    if options.decimal and not options.has_side_files:
        return options.decimal
    numbers = (cell for cell in cells if NUMBER.fullmatch(cell) and not TIME.fullmatch(cell))
    marked = [re.sub(r"[^\d.,]|[eE].*", "", cell) for cell in numbers if re.search("[.,]", cell)]
    fits = {mark: sum(bool(re.fullmatch(number_pattern(mark), c)) for c in marked) for mark in ".,"}
    if fits["."] != fits[","]:
        return max(fits, key=lambda mark: fits[mark])
    marks = set("".join(marked)) & set(".,")
    if options.decimal and (separator != "," or marks != {"."}):
        return options.decimal
    if not marks or separator == "," or (separator != ";" and marks == {"."}):
        return "."
    if separator == ";" and marks == {","}:  # which is why the cells are not separated by commas
        return ","
    raise UserError(
        f"In {origin}, the mark in numbers such as {marked[0]} could separate thousands or "
        "decimals. Name the decimal mark: data.decimal=. or ,"
    )
