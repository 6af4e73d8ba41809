"""Writing files whole or not at all, and reading those that carry a format version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from trl_trading.errors import UserError


@contextmanager
def replacing(path: Path, name: str | None = None) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` once all of it is on the disk.

    Args:
        name: its name until then. The next write of that name clears what a kill has left.
    """
    partial = path.with_name(name or f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Read a file whose "format" is at most `newest`."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    check_format(path, version, newest)
    return dict(content)


def check_format(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise UserError(
            f"{path} has format {version}, but this release of trl-trading knows formats up to "
            f"{newest}. Upgrade trl-trading."
        )
