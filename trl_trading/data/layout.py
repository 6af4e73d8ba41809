"""Finding the table in the first lines of a text: its separator, its header and its first row."""

import csv
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

from trl_trading.data.names import EMPTY, NUMBER, TIME, plain, role

Row = list[str]


@dataclass(frozen=True)
class Layout:
    """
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
    """For a table without times, whose header is the first line with one of these plain names."""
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
    """The columns under a row of fields and a row of assets, in either order."""
    # A spreadsheet merges the cells that repeat.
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
