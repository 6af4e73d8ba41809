"""Finding the files that a path stands for."""

import bz2
import glob
import gzip
import lzma
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from trl_trading.errors import UserError

COLUMNAR, SHEETS = (".parquet", ".pq", ".feather", ".arrow"), (".xlsx", ".xlsm", ".xls", ".ods")
_TABLES = (".csv", ".tsv", ".txt", ".zip", *COLUMNAR, *SHEETS)
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@dataclass(frozen=True)
class File:
    """
    Attributes:
        origin: what to call it in a message.
        name: without the suffix of its compression.
    """

    origin: str
    name: PurePath
    open: Callable[[], IO[bytes]]


def find_files(path: str | Path) -> list[File]:
    """The file at `path`, the tables in that folder or archive, or the matches of that glob."""
    path = Path(path).expanduser()
    if path.is_file():
        found = [path]
    elif path.is_dir():
        found = _tables(sorted(file for file in path.iterdir() if file.is_file()), path)
    else:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not (found := [match for match in matches if match.is_file()]):
            raise UserError(f"There is no file at {path}. Check the path and the working folder.")
    return [file for each in found for file in _unpacked(each)]


def _unpacked(path: Path) -> list[File]:
    if path.suffix.lower() != ".zip":
        opener = partial(_COMPRESSED.get(path.suffix.lower(), open), path, "rb")
        return [File(str(path), _uncompressed(path), opener)]
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(PurePath(each) for each in archive.namelist() if each[-1] != "/")
    except zipfile.BadZipFile as error:
        raise UserError(f"Cannot read {path}: {error}. Download or save it again.") from error
    return [
        File(f"{path}/{name}", name, partial(_member, path, name))
        for name in (names if len(names) == 1 else _tables(names, path))
    ]


def _member(path: Path, name: PurePath) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(name.as_posix())


def _tables(files: list[Any], home: Path) -> list[Any]:
    kinds = {
        file: _uncompressed(file).suffix.lower()
        for file in files
        if not file.name.lower().startswith((".", "~$", "readme", "license"))
    }
    # Beside other tables, a text file is a note or a status report.
    tables = [file for file, kind in kinds.items() if kind in _TABLES and kind != ".txt"]
    if not (tables := tables or [file for file, kind in kinds.items() if kind == ".txt"]):
        raise UserError(f"{home} has no CSV, Parquet, Feather or Excel file. Check the path.")
    return tables


def _uncompressed(path: PurePath) -> PurePath:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
