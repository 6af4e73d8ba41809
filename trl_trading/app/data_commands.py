"""The `data` and `download` commands. They start quickly, because they do not import torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from trl_trading.app import console
from trl_trading.app.data_api import check_data
from trl_trading.config.schema import Config
from trl_trading.data import clock
from trl_trading.data.load import load_bars
from trl_trading.data.quality import describe_bars
from trl_trading.errors import UserError
from trl_trading.workflows.data import describe_source, download_bars, write_bars

_NAMED_ASSETS = 40


def data(config: Config) -> None:
    out = None if config.out is None else Path(config.out).expanduser()
    if out is not None and (out.suffix != ".parquet" or out.exists()):
        raise UserError(f"out={out} should be a new file, named like clean.parquet. Choose one.")
    bars, columns, refusal = describe_source(config)
    assets = ", ".join(bars.assets[:_NAMED_ASSETS])
    if (more := len(bars.assets) - _NAMED_ASSETS) > 0:
        assets += f" and {more:,} more"
    issues = check_data(bars)
    lines = [
        *(f"Columns: {line}." for line in columns),
        f"Fields: {', '.join(bars.fields)}.",
        f"Assets: {assets}.",
        f"Span: {describe_bars(bars)}.",
        f"Bar size: {clock.format_duration(bars.bar_size)}; "
        f"{bars.bars_per_year:,.0f} bars per year.",
        *(issues or ["No gaps, late listings, suspicious jumps or stale prices."]),
    ]
    console.say("\n".join(lines))
    if refusal and out is not None:
        raise refusal
    if refusal:
        console.say(f"Other commands refuse this data. {refusal}")
    if out is not None:
        write_bars(bars, out)
        advice = " Read it with data.stamp=end." if bars.stamp == "end" else ""
        console.say(f"Wrote {out}.{advice}")


def download(config: Config, vendor: str) -> None:
    if config.out is None:
        raise UserError("Name the file to write or extend, as in out=prices.csv.")
    path = Path(config.out).expanduser()
    added = download_bars(config, path, str(vendor), _progress_bar())
    bars = load_bars(path, drop_suspects=False)
    console.say(f"Added {added:,} rows. {path} has {describe_bars(bars)}.")


@contextmanager
def _progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Show a progress bar, on a terminal only. Its callback takes a symbol and the share done."""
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
