"""Choosing a folder to write, and locking it."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from trl_trading.errors import UserError

# If one of these is there, the folder holds a run or a result.
_SIGNS = ("run.json", "config.yaml", "policy", "checkpoint", "equity.csv", "report.html")


def choose(out: str | None, label: str, also: Iterable[str] = ()) -> Path:
    """`out`, or else a new name under `runs/`. `also` names more files that would be written."""
    if out is None:
        stem = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}"
        names = (Path(stem + f"_{n}" * (n > 1)) for n in itertools.count(1))
        return next(name for name in names if not name.exists())
    folder = Path(out).expanduser()
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise UserError(f"out={out} is, or lies in, a file. Name a folder.")
    if taken := [name for name in (*_SIGNS, *also) if (folder / name).exists()]:
        resume = f", or go on with `resume run={folder}`" * (taken[0] == "run.json")
        raise UserError(f"{folder} already holds {taken[0]}. Choose another out={resume}.")
    return folder


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Make the folder, and be the one process that writes it. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        raise UserError(f"Another process is writing {folder}. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        lock.release()
