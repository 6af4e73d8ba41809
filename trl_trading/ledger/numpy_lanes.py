"""The lanes in plain NumPy, for running the kernel as Python under `NUMBA_DISABLE_JIT=1`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

__all__ = [
    "any_of",
    "lane",
    "lane_numbers",
    "maximum",
    "minimum",
    "put",
    "sqrt",
    "take",
    "trunc",
    "where",
]
WIDTH = 8
sqrt, trunc, any_of = np.sqrt, np.trunc, np.any


class Lanes(np.ndarray):
    """A value, as in the compiled code: `a += b` makes a new one, and changes no other name's."""

    def _not_in_place(self, other: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __iand__ = __ior__ = _not_in_place


def _lanes(value: Any) -> Any:
    return np.full(WIDTH, value).view(Lanes)


def where(mask: Any, chosen: Any, other: Any) -> Any:
    return _lanes(np.where(mask, chosen, other).astype(float))


def minimum(one: Any, other: Any) -> Any:
    return where(other < one, other, one)


def maximum(one: Any, other: Any) -> Any:
    return where(other > one, other, one)


def lane_numbers() -> Any:
    return _lanes(np.arange(float(WIDTH)))


def lane(value: Any, number: int) -> float:
    return float(value[number])


def take(table: np.ndarray, rows: Any, column: int) -> Any:
    values = table[rows.astype(int), column]
    return _lanes(values if table.dtype == bool else values.astype(float))


def put(table: np.ndarray, rows: Any, column: int, values: Any) -> None:
    table[rows.astype(int), column] = values


class Record:
    """One NumPy record, whose fields are attributes."""

    def __init__(self, fields: np.void) -> None:
        vars(self)["fields"] = fields

    def __getattr__(self, name: str) -> Any:
        if not (value := self.fields[name]).shape:
            return value.item()
        return _lanes(value if value.dtype == float else value != 0)

    def __setattr__(self, name: str, value: Any) -> None:
        self.fields[name] = value


class Records:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Record]:
        return map(Record, self.array)

    def __getitem__(self, index: int | slice) -> Any:
        found = self.array[index]
        return Records(found) if isinstance(found, np.ndarray) else Record(found)

    def __setitem__(self, index: int, record: Record) -> None:
        self.array[index] = record.fields


def as_argument(value: Any) -> Any:
    """Wrap the arrays of records in an argument of the kernel."""
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(as_argument, value))
    return Records(value) if isinstance(value, np.ndarray) and value.dtype.names else value
