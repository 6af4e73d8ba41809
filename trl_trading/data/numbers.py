"""Reading numbers as people write them."""

import logging
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trl_trading.data.names import CURRENCY, EMPTY, NUMBER, SPACES, TIME
from trl_trading.errors import UserError

if TYPE_CHECKING:
    from trl_trading.data.tables import Table

log = logging.getLogger(__name__)
_SUFFIXES = {"K": "e3", "k": "e3", "M": "e6", "B": "e9", "%": "e-2"}


def _grammar(decimal: str) -> str:
    """Digits, in groups of three or in India's groups of two, and then decimals."""
    mark, group = re.escape(decimal), "[,]" if decimal == "." else "[.]"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}"
    number = rf"[-+]?(?:(?:\d+|{grouped})(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?"
    return number.replace(r"\d", "[0-9]")


def decimal_mark(cells: list[str], separator: str | None, origin: str) -> str:
    """The mark that most of the telling cells need. 1,234 and 1.234 tell nothing."""
    numbers = (cell for cell in cells if NUMBER.fullmatch(cell) and not TIME.fullmatch(cell))
    marked = [re.sub(r"[^\d.,]|[eE].*", "", cell) for cell in numbers if re.search("[.,]", cell)]
    fits = {mark: sum(bool(re.fullmatch(_grammar(mark), c)) for c in marked) for mark in ".,"}
    if fits["."] != fits[","] or not marked:
        return max(fits, key=lambda mark: fits[mark])
    has_comma = any("," in cell for cell in marked)
    if separator == "," or (separator != ";" and not has_comma):
        return "."
    doubt = f"In {origin}, the mark in numbers such as {marked[0]} could set off thousands"
    if separator != ";" or (has_comma and any("." in cell for cell in marked)):
        raise UserError(f"{doubt} or decimals. Name the decimal mark: data.decimal=. or ,")
    log.warning(f"{doubt}. It is taken for the decimal mark; data.decimal changes that.")
    return "," if has_comma else "."


def read_numbers(table: "Table", label: Any, checked: "pd.Series | bool" = True) -> pd.Series:
    """Finite numbers, and NaN for empty cells. Other text is refused in the rows `checked`."""
    numbers, bad = parse_numbers(table.frame[label], table.decimal)
    if bad.any() and (bad := bad & checked).any():
        problem = "which is not a finite number. Correct it, or leave the cell empty."
        raise table.bad(bad.idxmax(), label, problem)
    return numbers


def parse_numbers(column: pd.Series, decimal: str) -> tuple[pd.Series, pd.Series]:
    """The numbers, and which cells hold something else."""
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.astype("float64")
        bad = numbers.abs() == np.inf
        return numbers.mask(bad) if bad.any() else numbers, bad
    text = column.astype("str").str.strip()
    text = text.mask(text.isin(EMPTY))
    grammar = _grammar(decimal)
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
