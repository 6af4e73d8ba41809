"""Finding the later returns that a table of values is most correlated with.

The search runs on cross-correlations of bounded scores, which are cheap for every lead, asset and
subset at once. The few candidates that it turns up are then measured by rank correlation.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from trl_trading.data import Bars
from trl_trading.evaluation.leakage.perturbation import calendar_subsets, stretches

MIN_SAMPLE = 12  # the fewest non-overlapping returns for a correlation to count
_MAX_LEADS = 1024
_SUBSET_LEADS = 48
_LONGEST_PAST = 256  # the longest past return, in bars, that values are regressed on
_SAMPLE = 20_000  # cells that a rank correlation is computed on
_CANDIDATES = 3  # how many candidates of each kind of subset are measured
_PROMISING = 0.08  # what a candidate's score, less two standard errors, must exceed


class Window(NamedTuple):
    """The return over the bars `first` to `last` after a row. The next bar is 1."""

    first: int
    last: int

    @property
    def length(self) -> int:
        return self.last - self.first + 1


NEXT_BAR = Window(1, 1)


class Lead(NamedTuple):
    """A rank correlation with a later return.

    Attributes:
        size: the number of independent returns behind it. Overlapping returns count for less, and
            those of several assets at one time count once, since assets move together.
        where: the subset, such as "for AAPL on Fridays"; empty for the whole panel.
    """

    correlation: float
    size: int
    window: Window
    where: str

    def bound(self, errors: float) -> float:
        """Return the absolute correlation less `errors` standard errors, by Fisher's z."""
        if self.size < MIN_SAMPLE:
            return 0.0
        score = math.atanh(min(abs(self.correlation), 0.9999))
        return math.tanh(score - errors / math.sqrt(self.size - 3))


class FutureReturns:
    """The returns of `bars`, precomputed for correlating with many feature tables.

    Assets that accrue like cash are left out: their own yield predicts them, with no look-ahead.

    Args:
        fills: `[time, asset]` prices to use in place of the closes, for the next return alone.
    """

    def __init__(self, bars: Bars, fills: np.ndarray | None = None) -> None:
        self.bars, self.prices = bars, bars.array("close") if fills is None else fills
        self._log_price = np.log(pd.DataFrame(self.prices).ffill().to_numpy())
        self._priced = ~np.isnan(self.prices) & ~_accrues(self._log_price, bars.bars_per_year)
        steps = np.diff(self._log_price, axis=0, prepend=np.nan)
        self._leads = max(min(len(bars) // 3, _MAX_LEADS), 1) if fills is None else 1
        scores = _scores(np.where(self._priced, steps, np.nan))
        size = np.sqrt(np.square(scores).sum(0) / np.maximum(self._priced.sum(0), 1))
        scores /= np.maximum(size, 1e-9).astype(np.float32)
        self._scores = np.pad(scores, [(0, self._leads), (0, 0)])
        self._length = scipy.fft.next_fast_len(len(self._scores), real=True)
        self._spectrum = scipy.fft.rfft(self._scores, self._length, axis=0)
        self._subsets = calendar_subsets(bars) | stretches(bars, 5) | stretches(bars, 20)
        self._members = _membership(list(self._subsets.values()), len(bars))

    def leads(self, values: np.ndarray) -> Iterator[Lead]:
        """Yield the strongest correlations of `[time, asset]` values with later returns."""
        values = np.where(self._priced & np.isfinite(values), values, np.nan)
        if not (scores := _scores(values)).any():
            return
        known = ~np.isnan(values)
        candidates = [*self._over_all_bars(scores, known), *self._over_subsets(scores, known)]
        for window, asset, subset in dict.fromkeys([(NEXT_BAR, None, ""), *candidates]):
            yield self._measure(values, window, asset, subset)

    def unexplained(self, values: np.ndarray) -> np.ndarray:
        """Regress `values` on each asset's past returns; return the residual if the fit is good.

        A centred mean is half past and half future, and the residual is the future half.
        """
        cells = np.flatnonzero(np.isfinite(values) & self._priced)
        if len(cells) < 100:
            return values
        cells = np.random.default_rng(0).choice(cells, min(len(cells), 2000), False)
        rows, assets = np.unravel_index(cells, values.shape)
        spans, price = np.arange(1, min(len(values) // 8, _LONGEST_PAST) + 2), self._log_price
        past = price[rows, assets, None] - price[(rows[:, None] - spans).clip(0), assets[:, None]]
        target = values[rows, assets]
        deviation = np.abs(target - np.median(target))
        usual = (deviation <= 10 * np.median(deviation)) & np.isfinite(past).all(1)
        if usual.sum() < 50 or not np.ptp(target[usual]):
            return values
        chosen, weights, left = _stepwise(past[usual], target[usual])
        if left > 0.75:
            return values
        if left < 1e-8:  # the residual is rounding error
            return np.full_like(values, np.nan)
        residual = values - weights.sum() * price
        for span, weight in zip(spans[chosen], weights, strict=True):
            residual[span:] += weight * price[:-span]
            residual[:span] = np.nan
        return residual

    def _over_all_bars(
        self, scores: np.ndarray, known: np.ndarray
    ) -> Iterator[tuple[Window, int | None, str]]:
        spectrum = scipy.fft.rfft(scores, self._length, axis=0).conj() * self._spectrum
        products = scipy.fft.irfft(spectrum, self._length, axis=0)[1 : self._leads + 1].T
        squares, cells = np.square(scores).sum(0), known.sum(0)
        pooled = _ratio(products.sum(0, keepdims=True), squares.sum() * cells.sum())
        for _, window in _best_windows(pooled, known.any(1).sum(keepdims=True)):
            yield window, None, ""
        if scores.shape[1] > 1:
            each = _ratio(products, (squares * cells)[:, None])
            for asset, window in _best_windows(each, cells):
                yield window, asset, ""

    def _over_subsets(
        self, scores: np.ndarray, known: np.ndarray
    ) -> Iterator[tuple[Window, int | None, str]]:
        """Yield candidates per subset: several leads pooled, and the next bar for each asset."""
        rows, assets = scores.shape
        names, members = list(self._subsets), self._members
        leads = range(1, min(self._leads, _SUBSET_LEADS) + 1)
        products = np.empty((len(names), len(leads)))
        for lead in leads:
            by_row = np.einsum("ta,ta->t", scores, self._scores[lead : lead + rows])
            products[:, lead - 1] = members @ by_row
        squares, cells = members @ np.square(scores), members @ known.astype(np.float32)
        pooled = _ratio(products, (squares.sum(1) * cells.sum(1))[:, None])
        for subset, window in _best_windows(pooled, members @ known.any(1).astype(np.float32)):
            yield window, None, names[subset]
        if assets > 1:
            coming = self._scores[1 : rows + 1] * known
            each = _ratio(members @ (scores * coming), squares * (members @ np.square(coming)))
            # There are thousands of these, and stale prices make a few of them look predictable.
            each *= (np.abs(each) > 0.6) & (cells >= 4 * MIN_SAMPLE)
            for index, window in _best_windows(each.reshape(-1, 1), cells.ravel()):
                yield window, index % assets, names[index // assets]

    def _measure(self, values: np.ndarray, window: Window, asset: int | None, subset: str) -> Lead:
        """Measure the rank correlation at `window`, or at a better one near it."""
        rng = np.random.default_rng(0)
        rows = self._subsets[subset] if subset else np.arange(len(values))
        assets = np.flatnonzero(~np.isnan(values).all(0)) if asset is None else np.array([asset])
        assets = rng.permutation(assets)[: max(_SAMPLE // len(rows), 10)]
        table, price, priced = (each[:, assets] for each in (values, self._log_price, self._priced))
        rows = rows[~np.isnan(table[rows]).all(1)]
        rows = np.sort(rng.permutation(rows)[: _SAMPLE // len(assets)])
        sample = table[rows]
        whose = "" if asset is None else f"for {self.bars.assets[asset]}"

        def at(window: Window) -> Lead:
            inside = rows + window.last < len(values)
            start, stop = rows[inside] + window.first - 1, rows[inside] + window.last
            later = np.where(priced[stop], price[stop] - price[start], np.nan)
            correlation, count = _rank_correlation(sample[inside], later, start // window.length)
            if window.length >= 4 and count >= MIN_SAMPLE:
                # Bartlett: overlapping returns count for more, the less persistent the values.
                earlier = table[(rows - window.length // 4).clip(0)]
                persistence, paired = _rank_correlation(sample, earlier, rows)
                count = max(count, min(int(count / max(abs(persistence), 0.4)), paired))
            return Lead(correlation, count, window, f"{whose} {subset}".strip())

        best, step = at(window), max(window.length // 4, 1)
        while step and window != NEXT_BAR and best.bound(2) > 0.3:
            first, last = best.window
            near = [(first + move, last) for move in (-step, step)]
            near += [(first, last + move) for move in (-step, step)]
            tried = [at(Window(a, b)) for a, b in near if 1 <= a <= b]
            better = max([best, *tried], key=lambda lead: lead.bound(2))
            best, step = better, step // 2 if better is best else step
        return best


def _stepwise(table: np.ndarray, target: np.ndarray) -> tuple[list[int], np.ndarray, float]:
    """Select up to three columns by forward stepwise regression.

    Returns their indices, their weights, and the share of the variance left unexplained.
    """
    table, target = table - table.mean(0), target - target.mean()
    rest, residual, chosen = table, target, list[int]()
    for _ in range(3):
        gains = np.square(_ratio(residual @ rest, np.square(rest).sum(0)))
        if chosen and gains.max() <= 0.15 * (residual @ residual):
            break
        chosen.append(int(gains.argmax()))
        unit = _ratio(rest[:, chosen[-1]], np.square(rest[:, chosen[-1]]).sum())
        rest, residual = rest - np.outer(unit, unit @ rest), residual - unit * (unit @ residual)
    weights = np.linalg.lstsq(table[:, chosen], target)[0]
    return chosen, weights, float(residual @ residual / (target @ target))


def _membership(subsets: list[np.ndarray], rows: int) -> "scipy.sparse.csr_array":
    """Build a `[subset, time]` matrix that is 1 where a row is in a subset."""
    ends = np.cumsum([0, *map(len, subsets)])
    entries = (np.ones(ends[-1], np.float32), np.concatenate(subsets), ends)
    return scipy.sparse.csr_array(entries, shape=(len(subsets), rows))


def _best_windows(correlations: np.ndarray, counts: np.ndarray) -> Iterator[tuple[int, Window]]:
    """Yield the most promising groups of `[group, lead]` correlations, with their best windows.

    Returns are close to uncorrelated, so the correlation with a sum of them is the sum of the
    correlations over the root of their number.
    """
    sums = np.pad(correlations.cumsum(1), [(0, 0), (1, 0)])
    lengths = np.unique(np.geomspace(1, correlations.shape[1], 32).round().astype(int))
    scores, starts = np.empty((2, len(lengths), len(sums)))
    for index, length in enumerate(lengths):
        sizes = np.abs(sums[:, length:] - sums[:, :-length]) / math.sqrt(length)
        errors = np.sqrt(length / np.maximum(counts, 1))
        scores[index] = np.where(counts >= MIN_SAMPLE * length, sizes.max(1) - 2 * errors, 0)
        starts[index] = sizes.argmax(1)
    for group in np.argsort(-scores.max(0))[:_CANDIDATES]:
        if scores[(best := scores[:, group].argmax()), group] > _PROMISING:
            start = int(starts[best, group])
            yield int(group), Window(start + 1, start + int(lengths[best]))


def _rank_correlation(one: np.ndarray, other: np.ndarray, blocks: np.ndarray) -> tuple[float, int]:
    """Return the rank correlation of two `[time, asset]` tables, and its sample size.

    Ranks are within each asset. The sample size is the number of distinct `blocks` of rows used.

    The count is also at most the number of cells that differ from their asset's median: two tables
    of zeros that share one other cell have a correlation of 1.
    """
    known = ~np.isnan(one) & ~np.isnan(other)
    if not known.any():
        return 0.0, 0
    ranks = [pd.DataFrame(np.where(known, each, np.nan)).rank().to_numpy() for each in (one, other)]
    middle = known.sum(0) // 2, np.arange(known.shape[1])
    varied = np.minimum(*(((each != np.sort(each, 0)[middle]) & known).sum(0) for each in ranks))
    known &= varied > 2
    count = min(len(np.unique(blocks[known.any(1)])), int(varied[varied > 2].sum()))
    a, b = ((each / (known.sum(0) + 1) - 0.5)[known] for each in ranks)
    return float(_ratio(a @ b, (a @ a) * (b @ b))), count


def _scores(values: np.ndarray) -> np.ndarray:
    """Squash each asset's values to limit outliers, and centre them on 0. NaN becomes 0."""
    known = ~np.isnan(values)
    sample = pd.DataFrame(values[np.random.default_rng(0).permutation(len(values))[:1024]])
    centre = sample.median().fillna(0.0)
    scale = 3 * (sample - centre).abs().median().fillna(0.0).to_numpy() + 1e-300
    deviation = np.where(known, values - centre.to_numpy(), 0.0)
    scores = (deviation / (np.abs(deviation) + scale)).astype(np.float32)
    return (scores - (scores.sum(0, float) / known.sum(0).clip(1)).astype(np.float32)) * known


def _accrues(log_price: np.ndarray, bars_per_year: float) -> np.ndarray:
    """Flag the assets that accrue like cash.

    Such an asset has a yearly volatility below 5%, and 20-bar returns over twice a random walk's.
    """
    short, long = (pd.DataFrame(log_price).diff(span).pow(2).mean().to_numpy() for span in (1, 20))
    return (short * bars_per_year < 0.05**2) & (long > 4 * 20 * short)


def _ratio(products: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return products / np.sqrt(np.maximum(squares, 1e-12))
