"""Choosing a folder to write, and reading and writing its versioned files."""

import itertools
import json
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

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
        raise UserError(f"{folder} already holds {taken[0]}, which stays. Choose another out=.")
    return folder


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write all of it or none."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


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
