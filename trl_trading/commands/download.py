"""The `download` command. It imports no torch."""

import os
from pathlib import Path

from filelock import FileLock

from trl_trading.commands._command import command
from trl_trading.data import Bars
from trl_trading.data.download import download as download_file
from trl_trading.data.load import Files, load_bars
from trl_trading.data.quality import describe_bars
from trl_trading.data.screening import JumpError
from trl_trading.experiment.compose import compose
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_source
from trl_trading.experiment.instantiate import config_prefix
from trl_trading.utils import progress


@command({"data.assets", "data.bar", "data.start", "data.end"}, shell={"path": "out"})
def download(path: str | os.PathLike[str], *overrides: str, vendor: str = "yahoo") -> Bars:
    """Fetch bars from Yahoo or a crypto exchange into a file, or extend it.

    In Python, it returns all that the file then holds.

    Args:
        path: the file to write or extend.
        vendor: yahoo, or the name of an exchange in ccxt.

    Examples:
        download 'data.assets=[AAPL,MSFT]' data.start=2010-01-01 out=prices.csv
        download vendor=binance 'data.assets=[BTC/USDT]' data.bar=1h out=btc.csv
    """
    source, file = make_source(Config.of(compose(*overrides))), Path(path).expanduser()
    assert isinstance(source, Files)
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_name(f".{file.name}.lock")), config_prefix("data"):
        added = download_file(file, vendor, source, progress.share("Downloading"))
    try:
        bars = load_bars(file)
    except JumpError as error:  # which the commands that trade it will ask about
        bars = error.bars
    progress.say(f"Added {added:,} rows. {file} has {describe_bars(bars)}.")
    return bars
