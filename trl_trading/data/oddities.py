"""What is odd in bars, as lists of cases to show."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data.bars import Bars

_STALE_BARS = 10
_NAMED = 4


class Oddity(NamedTuple):
    title: str
    cases: list[str]

    def __str__(self) -> str:
        more = f" and {len(self.cases) - _NAMED:,} more" * (len(self.cases) > _NAMED)
        return f"{self.title}: {', '.join(self.cases[:_NAMED])}{more}."


def off_scale(rows: pd.DataFrame) -> list[str]:
    """The assets whose close is on another scale than the rest of their bars."""
    if "low" in rows and "high" in rows:
        apart = (rows["close"] < 0.999 * rows["low"]) | (rows["close"] > 1.001 * rows["high"])
        share = 0.02
    elif "open" in rows:
        apart, share = rows["close"] < 0.98 * rows["open"], 0.4
    else:
        return []
    if not apart.any():
        return []
    counts = apart.groupby(rows["asset"].to_numpy()).agg(["sum", "size"])
    least = 2 if "low" in rows else 20
    return list(counts.index[(counts["sum"] >= least) & (counts["sum"] > share * counts["size"])])


def coverage(bars: Bars) -> Iterator[Oddity]:
    """The assets that do not have all the bars."""
    priced, names = bars.priced, bars.assets
    first, last = priced.argmax(0), len(bars) - 1 - priced[::-1].argmax(0)
    gaps = (last - first + 1 - priced.sum(0)) * priced.any(0)
    late, early = np.flatnonzero(first), np.flatnonzero(last < len(bars) - 1)
    yield Oddity("Listed late", [f"{names[i]} ({bars.label(first[i])})" for i in late])
    yield Oddity("Ended early", [f"{names[i]} ({bars.label(last[i])})" for i in early])
    counted = (f"{names[i]} ({n:,} bar{'s' * int(n > 1)})" for i, n in enumerate(gaps) if n)
    yield Oddity("Gaps", list(counted))


def suspicions(bars: Bars) -> Iterator[Oddity]:
    """What may be right, but is worth a look."""
    steps = bars.times[1:] - bars.times[:-1]
    pauses = np.flatnonzero(steps > max(pd.Timedelta(days=4, hours=12), 2 * bars.bar_size))
    yield Oddity(
        "No bars at all", [f"{bars.label(i)} to {bars.label(i + 1)}" for i in pauses.tolist()]
    )
    close = bars["close"]
    change = close / close.ffill().shift() - 1
    size = pd.DataFrame(np.abs(np.log1p(change)))
    rows, assets = np.nonzero((size > 20 * size[size > 0].median()) & (size > 0.05) | (size > 0.4))
    order = np.argsort(-size.to_numpy()[rows, assets], kind="stable")
    rows, assets = rows[order], assets[order]
    yield Oddity("Suspicious jumps", _cases(bars, rows, assets, change.to_numpy()[rows, assets]))
    stale = []
    for asset in bars.assets:
        same = change[asset].dropna() == 0
        if (runs := same.groupby((~same).cumsum()).cumsum()).max() >= _STALE_BARS:
            until = bars.label(bars.times.get_indexer(runs.index)[runs.argmax()])
            stale.append(f"{asset} ({runs.max():,} bars to {until})")
    yield Oddity("Stale prices", stale)
    if "high" in bars and "low" in bars:
        outside = ((close > 1.001 * bars["high"]) | (close < 0.999 * bars["low"])).to_numpy()
        places = np.argwhere(outside)
        cases = [f"{bars.assets[asset]} ({bars.label(row)})" for row, asset in places]
        yield Oddity("Closes outside their bar's range", cases)


def _cases(bars: Bars, rows: np.ndarray, assets: np.ndarray, changes: np.ndarray) -> list[str]:
    return [
        f"{bars.assets[asset]} ({change:+.0%} at {bars.label(row)})"
        for row, asset, change in zip(rows, assets, changes, strict=True)
    ]
