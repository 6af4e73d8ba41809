"""`download`: bars from a vendor into a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from trl_trading.app import console
from trl_trading.app.assembly import sources
from trl_trading.app.config import targets
from trl_trading.app.config.compose import Config
from trl_trading.data import Files, load_bars
from trl_trading.data.download import download
from trl_trading.errors import UserError


def command(config: Config, vendor: str) -> None:
    if config.out is None:
        raise UserError("Name the file to write or extend, as in out=prices.csv.")
    path, how = Path(config.out).expanduser(), sources.make_source(config)
    assert isinstance(how, Files)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")), targets.under("data"):
        added = download(path, str(vendor), how, _progress())
    console.say(f"Added {added:,} rows. {path} has {console.span(load_bars(path))}.")


@contextmanager
def _progress() -> Iterator[Callable[[str, float], None]]:
    """A progress bar, on a terminal. It gives a function that takes a symbol and the share done."""
    columns = (
        TextColumn("Downloading {task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    screen = Console(stderr=True)
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task("", total=1)
        yield lambda symbol, done: bar.update(task, description=symbol, completed=done)
