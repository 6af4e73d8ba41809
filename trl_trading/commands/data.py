"""The `data` command. It starts quickly, because it imports no torch."""

from pathlib import Path

from trl_trading.commands._command import command
from trl_trading.data import clock
from trl_trading.data.bars import CURRENCY, Bars
from trl_trading.data.load import Files, read_bars
from trl_trading.data.quality import describe_bars, quality_issues
from trl_trading.data.screening import JumpError, jump_error
from trl_trading.errors import UserError
from trl_trading.experiment.compose import compose
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_source
from trl_trading.experiment.instantiate import config_prefix
from trl_trading.experiment.key_sets import PERIODS, check_keys
from trl_trading.experiment.overrides import value_of
from trl_trading.utils import progress, storage

_NAMED_ASSETS = 40


@command({"data", "out"}, ignored={"data.features", "data.index", "data.trusted"} | PERIODS)
def check_data(bars: Bars | None = None, *overrides: str) -> list[str]:
    """Show how a price file is read, and check its data quality.

    In Python, it returns a sentence for each kind of oddity.

    Args:
        bars: data to check instead of the config's.

    Examples:
        data data.path=prices.csv
        data data.path=ticks.csv data.bar=1min out=bars.parquet
    """
    out = Path(text).expanduser() if (text := value_of(list(overrides), "out")) else None
    if out is not None and (out.suffix != ".parquet" or out.exists()):
        raise UserError(f"out={out} should be a new file, named like clean.parquet. Choose one.")
    columns, refusal = list[str](), None
    if bars is None:
        bars, columns, refusal = _read(Config.of(compose(*overrides)))
    else:
        check_keys("check_data(bars)", overrides, {"out"})
    assets = ", ".join(bars.assets[:_NAMED_ASSETS])
    if (more := len(bars.assets) - _NAMED_ASSETS) > 0:
        assets += f" and {more:,} more"
    issues = [*bars.repairs, *(str(issue) for issue in quality_issues(bars) if issue.cases)]
    lines = [
        *(f"Columns: {line}." for line in columns),
        f"Fields: {', '.join(bars.fields)}.",
        f"Assets: {assets}.",
        f"Span: {describe_bars(bars)}.",
        f"Bar size: {clock.format_duration(bars.bar_size)}; "
        f"{bars.bars_per_year:,.0f} bars per year.",
        *(issues or ["No gaps, late listings, suspicious jumps or stale prices."]),
    ]
    progress.say("\n".join(lines))
    if refusal and out is not None:
        raise refusal
    if refusal:
        progress.say(f"Other commands refuse this data. {refusal}")
    if out is not None:
        _write(bars, out)
        advice = " Read it with data.stamp=end." if bars.stamp == "end" else ""
        progress.say(f"Wrote {out}.{advice}")
    return issues


def _read(config: Config) -> tuple[Bars, list[str], JumpError | None]:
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


def _write(bars: Bars, path: Path) -> None:
    """Write a Parquet file that loads as the same bars."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = bars.to_stored_frame()
    if CURRENCY in bars.info:
        table[CURRENCY] = table["asset"].map(bars.info[CURRENCY])
    with storage.replacing(path) as file:
        table.to_parquet(file)
