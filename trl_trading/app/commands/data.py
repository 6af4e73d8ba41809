"""`data`: how a file was understood, and what is odd in it."""

from pathlib import Path

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly import sources
from trl_trading.app.config import targets
from trl_trading.app.config.compose import Config
from trl_trading.data import Files, clock, load, oddities, quality
from trl_trading.errors import UserError

_NAMED_ASSETS = 40


def command(config: Config) -> None:
    out = None if config.out is None else Path(config.out).expanduser()
    if out is not None and (out.suffix != ".parquet" or out.exists()):
        raise UserError(f"out={out} should be a new file, named like clean.parquet. Choose one.")
    source = sources.make_source(config)
    with targets.under("data"):
        if isinstance(source, Files):
            bars, columns = load.read(source.origin(), source)
        else:
            bars, columns = source.load(), []
    more = len(bars.assets) - _NAMED_ASSETS
    found = [str(o) for o in (*oddities.coverage(bars), *oddities.suspicions(bars)) if o.cases]
    if suspects := [each.describe(bars) for each in quality.find_suspects(bars)]:
        found.append(str(oddities.Oddity("Suspect bars", suspects)))
    lines = [
        *(f"Columns: {line}." for line in columns),
        f"Fields: {', '.join(bars.fields)}.",
        f"Assets: {', '.join(bars.assets[:_NAMED_ASSETS])}{f' and {more:,} more' * (more > 0)}.",
        f"Span: {console.span(bars)}.",
        f"Bar size: {clock.as_text(bars.bar_size)}; {bars.bars_per_year:,.0f} bars per year.",
        *(found or ["No gaps, late listings, suspicious jumps or stale prices."]),
    ]
    console.say("\n".join(lines))
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with storage.replacing(out) as file:
            bars.to_stored_frame().to_parquet(file)
        console.say(f"Wrote {out}.{' Read it with data.stamp=end.' * (bars.stamp == 'end')}")
