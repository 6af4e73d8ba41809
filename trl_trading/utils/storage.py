"""Writing files: locked, atomically, and never over a user's own.

This module also reads the files that carry a format version or a checksum.

A checksum lies in the safetensors metadata, so that it cannot be parted from its file.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from filelock import FileLock, Timeout

from trl_trading.errors import DamagedFile, UserError

if TYPE_CHECKING:
    from torch import Tensor
FORMAT = 3  # of all that is written. `experiment.migrations` upgrades the earlier ones.
_LOCK, _STAGING, _STAGED, _OWN = ".lock", ".trl-staging", ".trl-staged", ".move.json"


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Create the folder and lock it for this thread. The lock is released if the process dies.

    The lock is re-entrant. A move that a kill cut short is finished first. A folder that was
    created here and left empty is removed.
    """
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / _LOCK, is_singleton=True)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise UserError(f"Another process is writing {folder}. Wait for it, or stop it.") from None
    try:
        _finish_move(folder)
        yield
    finally:
        is_unused = made and folder.is_dir() and all(p.name == _LOCK for p in folder.iterdir())
        lock.release()
        if is_unused:
            with suppress(OSError):
                (folder / _LOCK).unlink(missing_ok=True)
                for each in made:
                    each.rmdir()


@contextmanager
def staging(folder: Path, own: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder to fill, whose content moves into `folder` once it is all on disk.

    Args:
        own: names in `folder` that we wrote earlier. They are replaced, and nothing else is.
    """
    with locked(folder):
        stage = folder / _STAGING
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
            names = sorted(entry.name for entry in stage.iterdir() if entry.name != _LOCK)
            require_free(folder, [name for name in names if name not in own])
            for file in filter(Path.is_file, stage.rglob("*")):
                with file.open("r+b") as opened:
                    os.fsync(opened.fileno())
            write_json(stage / _OWN, {"own": list(own), "names": names})
            stage.rename(folder / _STAGED)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        _finish_move(folder)


def _finish_move(folder: Path) -> None:
    """Finish moving staged files into place, also after a kill. The caller holds the lock."""
    if (plan := (staged := folder / _STAGED) / _OWN).is_file():
        own, names = itemgetter("own", "names")(read_json(plan))
        for name in own:
            is_moved = name in names and not (staged / name).exists()
            if (folder / name).is_dir() and not is_moved:
                shutil.rmtree(folder / name)
            elif name not in names:
                (folder / name).unlink(missing_ok=True)
        for name in names:
            if (staged / name).exists() and (name in own or not os.path.lexists(folder / name)):
                (staged / name).replace(folder / name)
    shutil.rmtree(staged, ignore_errors=True)


def require_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder that already holds one of these names."""
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise UserError(
            f"{folder} already holds {taken[0]}. Choose another out=, or move that file."
        )


@contextmanager
def replacing(path: Path, name: str | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` once it is all on disk.

    Args:
        name: the temporary name. The next write under that name clears what a kill has left.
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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Raise `DamagedFile` for `path` if reading or parsing it fails within the context."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip()
        raise DamagedFile(path, reason) from error


def read_json(path: Path, required: Iterable[str] = ()) -> dict[str, Any]:
    """Read an object with the `required` keys. A "format" that is too new is refused first."""
    with reading(path):
        content = dict(json.loads(path.read_text(encoding="utf-8")))
        check_format(path, int(content.get("format", FORMAT)))
        return content | {key: content[key] for key in required}


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UserError(
            f"{path} has format {version}, but this release of trl-trading knows formats up to "
            f"{FORMAT}. Upgrade trl-trading."
        )


def pack_tensors(tensors: Mapping[str, "Tensor"]) -> bytes:
    """Serialise the tensors in the safetensors format, with a checksum in its metadata."""
    from safetensors.torch import save

    plain = {key: value.detach().cpu().clone().contiguous() for key, value in tensors.items()}
    return save(plain, {"sha256": hashlib.sha256(_split(save(plain))[1]).hexdigest()})


def unpack_tensors(content: bytes, path: Path) -> dict[str, "Tensor"]:
    """Load safetensors bytes read from `path`, and verify their checksum if they have one."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        tensors = load(content)
    except SafetensorError as error:
        raise DamagedFile(path, str(error)) from error
    header, data = _split(content)
    stored = header.get("__metadata__", {}).get("sha256")
    if stored not in (None, hashlib.sha256(data).hexdigest()):
        raise DamagedFile(path, "its content does not match its checksum")
    return tensors


def _split(content: bytes) -> tuple[dict[str, Any], bytes]:
    """Split a safetensors file into its header and its data."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]
