"""Finding files and reading them as tables."""

import glob
import lzma
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from trl_trading.errors import UserError

_SUFFIXES = (".csv", ".txt", ".parquet", ".pq")
_EMPTY = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"]
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


@dataclass(frozen=True)
class Table:
    """A table, and where it came from.

    Attributes:
        frame: indexed by each row's line in a text file, or else by its number from 1.
        origin: what to call the table in a message.
        stem: what to call its asset if no column says.
    """

    frame: pd.DataFrame
    origin: str
    stem: str
    unit: str = "row"

    def place(self, label: object) -> str:
        return f"{self.origin}, {self.unit} {label}"


def find_files(path: str | Path) -> list[Path]:
    """The file at `path`, the tables in that folder, or the matches of that glob."""
    path = Path(path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if _is_table(file)]
        if not files:
            raise UserError(f"The folder {path} has no CSV or Parquet file. Check the path.")
        return files
    files = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    if not (files := [file for file in files if file.is_file()]):
        raise UserError(f"There is no file at {path}. Check the path and the working folder.")
    return files


def read_table(path: Path, is_text: Callable[[str], bool] = lambda _: False) -> Table:
    """Read one file. Columns that are text stay as written: `000001` and `NA` are asset names."""
    plain = _uncompressed(path)
    try:
        if plain.suffix.lower() in (".parquet", ".pq"):
            return from_frame(pd.read_parquet(path), str(path), plain.stem)
        header = pd.read_csv(path, nrows=0).columns
        text = [label for label in header if is_text(label)]
        frame = pd.read_csv(
            path,
            dtype=dict.fromkeys(text, "str"),
            keep_default_na=False,
            na_values={label: [""] if label in text else _EMPTY for label in header},
            skip_blank_lines=False,
            low_memory=False,
        )
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, lzma.LZMAError) as error:
        raise UserError(
            f"Cannot read {path}: {str(error).strip()}. "
            "It should be Parquet, or a UTF-8 CSV file with commas and one header line."
        ) from error
    frame.index = pd.RangeIndex(2, len(frame) + 2)
    return Table(frame, str(path), plain.stem, "line")


def from_frame(frame: pd.DataFrame, origin: str = "the DataFrame", stem: str = "asset") -> Table:
    """A table from a DataFrame, whose index counts as columns if it is named or holds times."""
    if isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None:
        frame = frame.rename_axis("time")
    levels = [name for name in frame.index.names if name and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    return Table(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), origin, stem)


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def _is_table(file: Path) -> bool:
    hidden = file.name.startswith(".")
    return file.is_file() and not hidden and _uncompressed(file).suffix.lower() in _SUFFIXES
