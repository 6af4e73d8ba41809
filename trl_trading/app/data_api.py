"""The `tt.*` functions of the `data` and `download` commands, which import no torch."""

import os
from contextlib import nullcontext
from pathlib import Path

from trl_trading.app.launch import compose_command
from trl_trading.data import Bars, load_bars
from trl_trading.data.quality import quality_issues
from trl_trading.workflows.data import download_bars


def check_data(bars: Bars) -> list[str]:
    """Say what is odd in the bars, as the `data` command does: a sentence for each kind."""
    return [*bars.repairs, *(str(issue) for issue in quality_issues(bars) if issue.cases)]


def download(path: str | os.PathLike[str], *overrides: str) -> Bars:
    """Fetch bars into a file, or extend it, and return all that it then holds.

    Args:
        overrides: such as "data.assets=[AAPL,MSFT]", "data.start=2010-01-01" or "vendor=binance".
    """
    config, arguments = compose_command("download", list(overrides))
    file = Path(path).expanduser()
    download_bars(config, file, str(arguments["vendor"]), nullcontext(lambda symbol, done: None))
    return load_bars(file)
