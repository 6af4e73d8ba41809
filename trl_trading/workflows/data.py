"""Reading, converting and downloading price files. Nothing here imports torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock

from trl_trading import storage
from trl_trading.config.data import make_source
from trl_trading.config.instantiate import config_prefix
from trl_trading.config.schema import Config
from trl_trading.data.bars import CURRENCY, Bars
from trl_trading.data.download import download
from trl_trading.data.load import Files, read_bars
from trl_trading.data.screening import JumpError, jump_error


def describe_source(config: Config) -> tuple[Bars, list[str], JumpError | None]:
    """Load the config's bars, even if they have jumps that other commands refuse.

    Returns:
        The bars, a line for each way in which a table's columns were read, and that refusal.
    """
    source = make_source(config)
    with config_prefix("data"):
        if not isinstance(source, Files):
            return source.load(), [], None
        bars, columns, jumps, _ = read_bars(source.origin(), source)
    return bars, columns, jump_error(bars, jumps, source.drop_suspects) if jumps else None


def write_bars(bars: Bars, path: Path) -> None:
    """Write a Parquet file that loads as the same bars."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = bars.to_stored_frame()
    if CURRENCY in bars.info:
        table[CURRENCY] = table["asset"].map(bars.info[CURRENCY])
    with storage.replacing(path) as file:
        table.to_parquet(file)


def download_bars(
    config: Config,
    path: Path,
    vendor: str,
    on_progress: AbstractContextManager[Callable[[str, float], None]] | None = None,
) -> int:
    """Write or extend the file at `path`, and return the number of new rows."""
    source = make_source(config)
    assert isinstance(source, Files)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")), config_prefix("data"):
        return download(path, vendor, source, on_progress)
