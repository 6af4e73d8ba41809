"""Data quality: gaps, stale prices, and suspect bars, which are likely a vendor's error.

The checks use hindsight, so no policy ever sees their outcome.

The usual move is the median absolute return of the 20 bars before or after, whichever is larger.
- A spike is 25 usual moves and at least 2%, and reverts in one bar. That comes within 3 bars, or
  within 20 if the price about doubled or halved.
- A lasting jump is a factor of 5. Or it is a gap of 10 usual moves from a close to the next open,
  which is a factor of 1.4 or the ratio of a 5:4 or 4:3 split. Without volume, it must have the
  ratio of a 2:1 to 5:1 split, or be a factor of 1.8 or 1.5 that calm bars follow.
- A bad print is an open 25 usual moves beyond the closes around it. A high or a low must also be
  about double or half.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import ADJUSTMENT, PRICES, Bars
from trl_trading.utils.options import counted

_STALE_BARS = 10
_NAMED = 4
_NEIGHBOURS = 20  # bars on each side of a move, from which the usual move is estimated
_SPIKE, _JUMP = 25, 10  # times the usual move
_SMALLEST = 0.02
_SPLIT, _DOUBLING, _ABSURD = np.log([1.4, 1.8, 5])
_WIDEST_MARKET = np.log([0.45, 1.4])  # the most that a whole market falls or rises in a bar
_SMALL_SPLITS = np.log([5 / 4, 4 / 3, 3 / 2])
_WHOLE_SPLITS = np.log([2, 3, 4, 5])
_SURGE = 3  # real news multiplies the turnover, or the moves after it, by this much
_MAX_PER_ASSET = 500  # how many of an asset's largest moves are examined


class QualityIssue(NamedTuple):
    title: str
    cases: list[str]

    def __str__(self) -> str:
        more = f" and {len(self.cases) - _NAMED:,} more" if len(self.cases) > _NAMED else ""
        return f"{self.title}: {', '.join(self.cases[:_NAMED])}{more}."


def mixed_scale_assets(rows: pd.DataFrame) -> list[str]:
    """List the assets whose close is on a different scale from their open, high and low."""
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


def coverage_issues(bars: Bars) -> Iterator[QualityIssue]:
    """Yield the assets that list late, end early or have gaps."""
    priced, names = bars.priced, bars.assets
    first, last = priced.argmax(0), len(bars) - 1 - priced[::-1].argmax(0)
    gaps = (last - first + 1 - priced.sum(0)) * priced.any(0)
    late, early = np.flatnonzero(first), np.flatnonzero(last < len(bars) - 1)
    yield QualityIssue("Listed late", [f"{names[i]} ({bars.label(first[i])})" for i in late])
    yield QualityIssue("Ended early", [f"{names[i]} ({bars.label(last[i])})" for i in early])
    cases = [f"{names[i]} ({counted(n, 'bar')})" for i, n in enumerate(gaps) if n]
    yield QualityIssue("Gaps", cases)


def overdue_from(table: pd.DataFrame, bars: Bars) -> pd.Timestamp | None:
    """Return the first bar for which a series, or a `[time, asset]` field, has been late since.

    A column that has had a value for every recent bar is late at once. Any other is late after
    three times its longest recent pause. In a large panel, a tenth of the assets may be late.
    """
    rows = []
    for name, column in table.items():
        if name in bars.assets and not bars.priced[-1, bars.assets.index(name)]:
            continue
        if len(seen := np.unique(bars.times.searchsorted(column.dropna().index))[-250:]) > 1:
            rows.append(seen[-1] + 1 + 3 * (np.diff(seen).max() - 1))
    row = sorted(rows)[len(rows) // 10] if rows else len(bars)
    return bars.times[row] if row < len(bars) else None


def describe_bars(bars: Bars) -> str:
    """Give the number of bars and of assets, and the first and the last time."""
    span = f"{bars.label(0)} to {bars.label(-1)}"
    return f"{len(bars):,} bars of {counted(len(bars.assets), 'asset')}, {span}"


def quality_issues(bars: Bars) -> Iterator[QualityIssue]:
    """Yield every check of the `data` command, with the cases that it finds."""
    yield from coverage_issues(bars)
    steps = bars.times[1:] - bars.times[:-1]
    pauses = np.flatnonzero(steps > max(pd.Timedelta(days=4, hours=12), 2 * bars.bar_size))
    yield QualityIssue(
        "No bars at all", [f"{bars.label(i)} to {bars.label(i + 1)}" for i in pauses.tolist()]
    )
    close = bars["close"]
    change = close / close.ffill().shift() - 1
    suspects = [each.describe(bars) for each in find_suspects(bars)]
    yield QualityIssue("Suspicious jumps and other suspect bars", suspects)
    stale = []
    for asset in bars.assets:
        same = change[asset].dropna() == 0
        if (runs := same.groupby((~same).cumsum()).cumsum()).max() >= _STALE_BARS:
            until = bars.label(bars.times.get_indexer(runs.index)[runs.argmax()])
            stale.append(f"{asset} ({runs.max():,} bars to {until})")
    yield QualityIssue("Stale prices", stale)
    if "high" in bars and "low" in bars:
        outside = ((close > 1.001 * bars["high"]) | (close < 0.999 * bars["low"])).to_numpy()
        places = np.argwhere(outside)
        cases = [f"{bars.assets[asset]} ({bars.label(row)})" for row, asset in places]
        yield QualityIssue("Closes outside their bar's range", cases)


class Suspect(NamedTuple):
    """A bar that is probably a data error.

    Attributes:
        kind: a "spike" of the close that comes back, a "jump" that stays, or a "print": an open,
            high or low that is far from the closes around it.
        row: the bar on which the error appears.
        last: the bar on which a spike comes back; else `row`.
        ratio: the suspect price over the one before it.
    """

    kind: Literal["spike", "jump", "print"]
    asset: int
    row: int
    last: int
    ratio: float

    def describe(self, bars: Bars) -> str:
        return f"{bars.assets[self.asset]} ({self.ratio - 1:+,.0%} at {bars.label(self.row)})"


def find_suspects(bars: Bars) -> list[Suspect]:
    """Find the suspect bars, largest move first. A synthetic market has none."""
    if bars.seed is not None or len(bars) < 2:
        return []
    found = [each for asset in range(len(bars.assets)) for each in _Asset(bars, asset).suspects()]
    return sorted(found, key=lambda each: -abs(np.log(each.ratio)))


def unconfirmed_moves(bars: Bars) -> list[Suspect]:
    """Find large moves of single assets on the newest bar, which no later bar can confirm yet."""
    assets = np.flatnonzero(bars.priced[-1]).tolist() if bars.seed is None else ()
    return [found for asset in assets if (found := _Asset(bars, asset).newest_move())]


def without_suspects(bars: Bars, suspects: list[Suspect]) -> Bars:
    """Replace suspect bars with gaps. A jump would outlast its gap, so it is also adjusted for."""
    fields = {name: bars.array(name).copy() for name in (*PRICES, "volume") if name in bars}
    for kind, asset, row, last, _ in suspects:
        names = PRICES[:3] if kind == "print" else fields
        for name in fields.keys() & names:
            fields[name][row : max(last, row + 1), asset] = np.nan
    bars = bars.with_fields(fields)
    return adjust_for_jumps(bars, [each for each in suspects if each.kind == "jump"])


def adjust_for_jumps(bars: Bars, jumps: list[Suspect]) -> Bars:
    """Rescale the prices before each jump to the level after it."""
    if not jumps:
        return bars
    scale = np.ones(bars.priced.shape)
    for each in jumps:
        scale[: each.row, each.asset] *= each.ratio
    powers = dict.fromkeys((*PRICES, ADJUSTMENT), 1) | {"volume": -1}
    fields = {name: bars.array(name) * scale**p for name, p in powers.items() if name in bars}
    return bars.with_fields({ADJUSTMENT: np.where(bars.priced, scale, np.nan)} | fields)


class _Asset:
    """One asset's priced bars, in logarithms. `moves[i]` leads from bar `i - 1` to bar `i`."""

    def __init__(self, bars: Bars, asset: int) -> None:
        self.bars, self.asset, self.rows = bars, asset, np.flatnonzero(bars.priced[:, asset])
        self.close = np.log(self._field("close"))
        self.moves = np.diff(self.close, prepend=self.close[:1])
        # The fallback for the usual move where prices hardly move: 1% a day. A few bars do not
        # show that a shorter bar moves less.
        shortest = 1.0 if np.count_nonzero(self.moves) < _NEIGHBOURS else 0.0
        self.typical = 0.01 * max(bars.bar_size / clock.DAY, shortest) ** 0.5

    def suspects(self) -> list[Suspect]:
        if len(self.rows) < 3:  # a lone move has no other to stand out from
            return []
        sizes = np.abs(self.moves)
        least = np.clip(_JUMP * self._median(sizes), _SMALLEST, 0.2)
        found, explained = [], set[int]()
        for at in _largest(sizes, least):
            if at not in explained and (each := self._spike(at) or self._jump(at)):
                found.append(each)
                explained |= set(range(at, int(self.rows.searchsorted(each.last)) + 1))
        return found + self._prints(least, explained)

    def newest_move(self) -> Suspect | None:
        if (at := len(self.rows) - 1) < 2:
            return None
        usual = self._usual(at) * (self.rows[at] - self.rows[at - 1]) ** 0.5
        is_large = abs(self.moves[at]) > min(max(0.1, _SPIKE * usual), max(0.25, _JUMP * usual))
        if not is_large or self._has_surged(at) or self._is_market_wide(at):
            return None
        return self._suspect("jump", at, at, self.moves[at])

    def _spike(self, at: int) -> Suspect | None:
        size = abs(self.moves[at])
        ahead = self.close[at + 1 : at + 1 + (_NEIGHBOURS if size > _DOUBLING else 3)]
        # A spike leaves in one bar and returns in one, which no real crash and recovery does.
        returns = np.abs(np.diff(ahead, prepend=self.close[at]) + self.moves[at]) < 0.2 * size
        if not returns.any() or not (size > _ABSURD or size > _SPIKE * self._usual(at)):
            return None
        if (size < _DOUBLING and self._has_surged(at)) or (
            size < 0.25 and self._is_market_wide(at)
        ):
            return None
        return self._suspect("spike", at, at + 1 + int(returns.argmax()), self.moves[at])

    def _jump(self, at: int) -> Suspect | None:
        opening = self._field("open", at)
        gap = np.log(opening) - self.close[at - 1] if opening > 0 else self.moves[at]
        if surged := self._has_surged(at):
            return None
        if abs(self.moves[at]) > _ABSURD:
            is_gap = abs(gap - self.moves[at]) < _SPLIT
            return self._suspect("jump", at, at, gap if is_gap else self.moves[at])
        size, missed = abs(gap), self.rows[at] - self.rows[at - 1]
        if size < _JUMP * self._usual(at) * missed**0.5 or self._is_market_wide(at):
            return None
        is_round = np.abs(size - _SMALL_SPLITS) < (0.015, 0.015, 0.03)
        if surged is None:  # with no volume to go by
            after = np.abs(self.moves[at + 1 : at + 6])
            is_turmoil = len(after) > 2 and after.mean() > _SURGE * self._usual(at, ahead=0)
            likely = not is_turmoil and (size > _DOUBLING or is_round[-1])
            likely |= (np.abs(size - _WHOLE_SPLITS) < 0.03).any()
        else:
            likely = size > _SPLIT or is_round.any()
        return self._suspect("jump", at, at, gap) if likely else None

    def _prints(self, least: float, explained: set[int]) -> list[Suspect]:
        """Find opens, highs and lows far beyond both their bar's close and the previous one."""
        before = self.close - self.moves
        top, bottom = np.maximum(before, self.close), np.minimum(before, self.close)
        found = {}
        for name in (name for name in ("low", "high", "open") if name in self.bars):
            price = np.log(self._field(name))
            beyond = np.nan_to_num(price - price.clip(bottom, top))
            # Real highs and lows reach far in a flash crash.
            for at in _largest(np.abs(beyond), least if name == "open" else _DOUBLING):
                size = abs(beyond[at])
                is_real = size < _DOUBLING and (
                    self._has_surged(at) or self._is_market_wide(at, name)
                )
                is_far = size > min(_SPIKE * self._usual(at), _ABSURD)
                if is_far and not is_real and at not in explained:
                    found[at] = self._suspect("print", at, at, price[at] - before[at])
        return list(found.values())

    def _usual(self, at: int, ahead: int = _NEIGHBOURS) -> float:
        """Return the median move on the more volatile side, so that turbulence is not flagged."""
        sides = (self.moves[max(at - _NEIGHBOURS, 0) : at], self.moves[at + 1 : at + 1 + ahead])
        known = [np.abs(side) for side in sides if np.count_nonzero(side) >= 5]
        return max(map(self._median, known), default=self.typical)

    def _median(self, sizes: np.ndarray) -> float:
        return float(np.median(sizes[sizes > 0])) if np.count_nonzero(sizes) >= 5 else self.typical

    def _has_surged(self, at: int) -> bool | None:
        """Whether both the units and the value traded soared. A split changes only the units."""
        span = slice(max(at - _NEIGHBOURS, 0), at + 1)
        units = self._field("volume", span)
        if not (units[-1] > 0 and (traded := units[:-1] > 0).any()):
            return None
        both = (units, units * np.exp(self.close[span]))
        return all(each[-1] > _SURGE * np.median(each[:-1][traded]) for each in both)

    def _is_market_wide(self, at: int, name: str = "close") -> bool:
        """Whether the median of the other assets moved the same way, a quarter as far or more."""
        after, before = (
            self.bars.array(name)[self.rows[at]],
            self.bars.array("close")[self.rows[at - 1]],
        )
        moves = pd.Series(np.log(after / before))
        others, own = moves.drop(self.asset).dropna(), moves[self.asset]
        # A single other asset stands for the market only if it moved about as far.
        is_market = len(others) > 1 or (len(others) == 1 and abs(others.iloc[0] - own) < 0.1)
        is_possible = at > 0 and is_market and _WIDEST_MARKET[0] < own < _WIDEST_MARKET[1]
        return bool(is_possible and own and others.median() / own > 0.25)

    def _field(self, name: str, at: int | slice = slice(None)) -> np.ndarray:
        if name not in self.bars:
            return np.full(np.shape(self.rows[at]), np.nan)
        return self.bars.array(name)[self.rows[at], self.asset]

    def _suspect(
        self, kind: Literal["spike", "jump", "print"], at: int, last: int, move: float
    ) -> Suspect:
        rows = int(self.rows[at]), int(self.rows[last])
        return Suspect(kind, self.asset, *rows, float(np.exp(move)))


def _largest(sizes: np.ndarray, least: float) -> list[int]:
    """Return the indices of the largest sizes above `least`, in time order."""
    places = np.flatnonzero(sizes > least)
    return np.sort(places[np.argsort(-sizes[places])[:_MAX_PER_ASSET]]).tolist()
