"""Choosing the folder that a command writes."""

import itertools
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from glob import has_magic
from pathlib import Path

from trl_trading import storage
from trl_trading.app.config.compose import Config
from trl_trading.errors import UserError

# If one of these is there, the folder holds a run or a result.
_SIGNS = ("config.yaml", "policy", "checkpoint", "equity.csv", "report.html")


def choose(config: Config, label: str, names: Iterable[str] = ()) -> Path:
    """`config.out`, if it is free for files of these `names`, or else a new name under `runs/`."""
    if config.out is None:
        stem = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}"
        unused = (Path(stem + f"_{n}" if n > 1 else stem) for n in itertools.count(1))
        return next(name for name in unused if not name.exists())
    folder = named(config)
    if (folder / "run.json").exists():
        resume = f"`resume {shlex.quote(f'run={folder}')}`"
        raise UserError(
            f"{folder} already holds run.json. Choose another out=, or go on with {resume}."
        )
    storage.require_free(folder, [*_SIGNS, *names])
    return folder


def named(config: Config) -> Path:
    """`config.out`, if it can be a folder whose tables would not be read as prices."""
    folder = Path(str(config.out)).expanduser()
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise UserError(f"out={config.out} is, or lies in, a file. Name a folder.")
    if isinstance(path := config.data.get("path"), str):
        source = Path(path).expanduser()
        if has_magic(source.name) and Path("equity.csv").match(source.name):
            source = source.parent
        if source.resolve() == folder.resolve():
            raise UserError(
                f"out={config.out} is where data.path looks for prices, so results would be read "
                "as prices next time. Choose another out=."
            )
    return folder


@contextmanager
def output(config: Config, label: str, names: Iterable[str]) -> Iterator[Path]:
    """`choose` a folder, and hold its lock while the work for it is done."""
    folder = choose(config, label, names)
    with storage.locked(folder):
        storage.finish_move(folder)
        storage.require_free(folder, [*_SIGNS, *names])  # another process may have been quicker
        yield folder
