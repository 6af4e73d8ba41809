"""The options for reading, and the files that a path stands for."""

import bz2
import glob
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Annotated, Any, Literal

from pyarrow import ArrowException
from pydantic import Field

from trl_trading.errors import OptionError, UserError
from trl_trading.utils.limits import as_bytes, memory
from trl_trading.utils.options import Duration, check_zone, checked

PARQUET = (".parquet", ".pq")
COLUMNAR, SHEETS = (*PARQUET, ".feather", ".arrow"), (".xlsx", ".xlsm", ".xls", ".ods")
DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
SMALLER = "Keep fewer assets, columns or bars in it."
_MEMORY_PER_BYTE = 2  # a lower bound: loading peaks at 3 to 6 times a table's size
_TABLES = (".csv", ".tsv", ".txt", ".zip", *COLUMNAR, *SHEETS)
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@checked
@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options for reading prices; see `docs/data.md`. An unambiguous file needs none."""

    adjust: bool = True
    stamp: Literal["start", "end"] | None = None
    bar: Duration | None = None
    assets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    start: str | None = None
    end: str | None = None
    series: str | None = None
    fields: dict[str, str] | None = field(default_factory=dict)
    info: str | None = None
    universe: str | None = None
    fx: str | None = None
    values: Literal["prices", "returns", "percent"] = "prices"
    calendar: str | dict[str, str] | None = None
    repair: bool = True
    drop_suspects: bool | dict[str, bool | None] | None = None
    columns: dict[str, str] | None = field(default_factory=dict)
    date_format: str | None = None
    timezone: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_zone(self.timezone or "UTC")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            problem = f"={self.encoding} is not an encoding. Write one such as cp1252 or gbk."
            raise OptionError("encoding", problem) from None

    @property
    def has_side_files(self) -> bool:
        """Whether `date_format` and `decimal` may be meant for another of the files."""
        return bool(self.series or self.fields or self.info or self.universe or self.fx)


@dataclass(frozen=True)
class File:
    """A file on disk or in an archive.

    Attributes:
        origin: what to call it in a message.
        name: its name without the compression suffix.
        size: its bytes once unpacked; None if that is unknown before unpacking.
    """

    origin: str
    name: PurePath
    open: Callable[[], IO[bytes]]
    size: int | None = None


def find_files(path: str | Path) -> list[File]:
    """Find the file at `path`, the tables in that folder or archive, or that glob's matches.

    The files are refused if together they would not fit in memory.
    """
    files = [file for each in find_paths(path) for file in _unpacked(each)]
    _check_size(files, path)
    return files


def find_paths(path: str | Path) -> list[Path]:
    """Expand a file, folder or glob into paths, without opening any file."""
    path = Path(path).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _tables(sorted(file for file in path.iterdir() if file.is_file()), path)
    # An existing folder is never a pattern, and brackets are first tried as literal characters.
    root = next((folder for folder in path.parents if folder.is_dir()), Path(path.anchor))
    pattern = str(path.relative_to(root))
    for each in pattern.replace("[", "[[]"), pattern:
        names = sorted(glob.glob(each, root_dir=root, recursive=True))  # noqa: PTH207
        if found := [root / name for name in names if (root / name).is_file()]:
            return found
    raise UserError(f"There is no file at {path}. Check the path and the working folder.")


def _check_size(files: list[File], path: str | Path) -> None:
    """Refuse files that would not fit in memory. Compressed ones are streamed to count bytes."""
    most, total = memory() // _MEMORY_PER_BYTE, 0
    for file in files:
        with suppress(*DAMAGE, ArrowException):  # the reader reports damage later
            total += _table_bytes(file, most - total)
        if total > most:
            raise UserError(
                f"{path} holds more than {as_bytes(most)} once unpacked. Reading takes at least "
                f"{_MEMORY_PER_BYTE} times that, and the limit is this machine's "
                f"{as_bytes(memory())} of memory. {SMALLER}"
            )


def _table_bytes(file: File, most: int) -> int:
    """Measure a file's text or cells in bytes, stopping early once the size exceeds `most`."""
    suffix, size = file.name.suffix.lower(), file.size or 0
    with file.open() as stream:
        while file.size is None and size <= most and (chunk := stream.read(2**20)):
            size += len(chunk)
        if size > most:
            return size
        if suffix in COLUMNAR:
            from pyarrow import dataset

            kind = dataset.ParquetFileFormat if suffix in PARQUET else dataset.IpcFileFormat
            table = kind().make_fragment(stream)
            return 8 * table.count_rows() * len(table.physical_schema)
        if suffix in SHEETS and zipfile.is_zipfile(stream):
            with zipfile.ZipFile(stream) as workbook:
                return sum(member.file_size for member in workbook.infolist())
    return size


def _unpacked(path: Path) -> list[File]:
    if path.suffix.lower() != ".zip":
        opener = _COMPRESSED.get(path.suffix.lower(), open)
        size = path.stat().st_size if opener is open else None
        return [File(str(path), _uncompressed(path), partial(opener, path, "rb"), size)]
    try:
        with zipfile.ZipFile(path) as archive:
            # zipfile reads no more of a member than the size that the archive declares for it.
            members = (each for each in archive.infolist() if not each.is_dir())
            sizes = {PurePath(each.filename): each.file_size for each in members}
    except zipfile.BadZipFile as error:
        raise UserError(f"Cannot read {path}: {error}. Download or save it again.") from error
    return [
        File(f"{path}/{name}", name, partial(_member, path, name), sizes[name])
        for name in (sizes if len(sizes) == 1 else _tables(sorted(sizes), path))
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
    # Next to other tables, .txt files are notes or status reports, and JSON is metadata.
    groups = (set(_TABLES) - {".txt"}, {".txt"}, {".json"})
    found = ([file for file, kind in kinds.items() if kind in group] for group in groups)
    if not (tables := next(filter(None, found), None)):
        raise UserError(f"{home} has no CSV, JSON, Parquet, Feather or Excel file. Check the path.")
    return tables


def _uncompressed(path: PurePath) -> PurePath:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path
