"""`download`: bars from a vendor into a file."""

from pathlib import Path

from filelock import FileLock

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
        added = download(path, str(vendor), how)
    console.say(f"Added {added:,} rows. {path} has {console.span(load_bars(path))}.")
