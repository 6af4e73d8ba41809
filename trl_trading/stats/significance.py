"""Skill or luck: a block-bootstrap test of alpha, and corrections for testing many runs.

Beta is estimated in hindsight, which flatters an exposure that drifts against the price. So the
standard error is never below that of independent returns, and grows by the change in alpha when
each bar is hedged with the beta known before it. A fixed multiple of buy-and-hold is not tested.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy

from trl_trading.stats.metrics import EPSILON, MIN_RETURNS, MIN_YEARS, exposures
from trl_trading.stats.verdict import Verdict, is_passive

BUY_AND_HOLD = "buy_and_hold"
_POWER = 0.8
_WHOLE_MARKET = "all listed assets"
SIGNIFICANCE = 0.05  # the level of one-sided tests, so intervals are 90%
_DRAWS = 1000
_MAX_ROWS = 2000
_PARTS = 12


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error
    freedom: float  # degrees of freedom, about the number of blocks

    @property
    def interval(self) -> tuple[float, float]:
        reach = -float(scipy.special.stdtrit(self.freedom, SIGNIFICANCE)) * self.error
        return self.value - reach, self.value + reach

    @property
    def p_value(self) -> float:
        """The one-sided p-value against a true value of zero."""
        return float(scipy.special.stdtr(self.freedom, -self.value / self.error))

    def times(self, factor: float) -> "Estimate":
        return self._replace(value=self.value * factor, error=self.error * factor)


def alpha_test(
    excess: np.ndarray,
    market: np.ndarray,
    bars_per_year: float,
    benchmarks: Sequence[np.ndarray] = (),
    omits_assets: bool = False,
    factors: Mapping[str, np.ndarray] | None = None,
) -> Verdict:
    """Test the alpha of per-bar excess returns against buy-and-hold's excess returns.

    Args:
        benchmarks: the excess returns of other ways to hold the whole market. An edge must also
            show against the mix of them all that explains the most.
        omits_assets: whether buy-and-hold omits assets that list later. The mix then decides alone.
        factors: by name, the excess returns that alpha is measured against all at once, in place of
            `market`. The mix is tested only if they include `BUY_AND_HOLD`.
    """
    if len(excess) < MIN_RETURNS:
        few = f"{len(excess)} return{'' if len(excess) == 1 else 's'}"
        return Verdict(
            "no_evidence",
            f"No evidence of an edge: {few} cannot be tested. It takes {MIN_RETURNS} bars to "
            "try, and usually years to tell.",
        )
    if excess.std() < EPSILON and abs(excess.mean()) < EPSILON:
        said = "No evidence of an edge: the account earned just what cash does."
        return Verdict("no_evidence", f"{said} More data would not change that.", 0.5, 0, (0, 0))
    if factors:
        return _against_several(excess, market, bars_per_year, benchmarks, omits_assets, factors)
    return _against_market(excess, market, bars_per_year, benchmarks, omits_assets, {})


def _against_several(
    excess: np.ndarray,
    market: np.ndarray,
    bars_per_year: float,
    benchmarks: Sequence[np.ndarray],
    omits_assets: bool,
    factors: Mapping[str, np.ndarray],
) -> Verdict:
    """Test against `factors`, and say if they explain an edge over buy-and-hold alone."""
    others = {name: each for name, each in factors.items() if name != BUY_AND_HOLD}
    whole_market = (excess, market, bars_per_year, benchmarks, omits_assets)
    if BUY_AND_HOLD in factors:
        found = _against_market(*whole_market, others)
    else:
        found = _against(excess, others, bars_per_year)
    betas = exposures(excess, np.stack([*factors.values()], 1))
    found = replace(found, exposures=dict(zip(factors, betas.tolist(), strict=True)))
    if found.verdict == "edge" or (alone := _against_market(*whole_market, {})).verdict != "edge":
        return found
    said = "Against buy-and-hold alone, it has an edge."
    if (found.edge or 0) < (alone.edge or 0) / 2:
        most = max(others, key=lambda name: found.exposures[name] * others[name].mean())
        said = f"Its edge over buy-and-hold alone is mostly explained by its exposure to {most}."
    return replace(found, sentence=f"{found.sentence} {said}")


def _against_market(
    excess: np.ndarray,
    market: np.ndarray,
    bars_per_year: float,
    benchmarks: Sequence[np.ndarray],
    omits_assets: bool,
    others: Mapping[str, np.ndarray],
) -> Verdict:
    found = _against(excess, {"buy-and-hold": market, **others}, bars_per_year)
    is_edge = found.verdict == "edge"
    if not benchmarks or not (is_edge or omits_assets):
        return found
    held = (each for each in (market, *benchmarks) if is_passive(excess, each, bars_per_year))
    mix = next(held, _best_mix(excess, np.stack([market, *benchmarks], 1)))
    whole = _against(excess, {_WHOLE_MARKET: mix, **others}, bars_per_year)
    return found if (whole.verdict == "edge") == is_edge else whole


def _best_mix(excess: np.ndarray, markets: np.ndarray) -> np.ndarray:
    """Return the long-only mix of `markets` that best explains the account, held long or short."""
    centred, own = markets - markets.mean(0), excess - excess.mean()
    weights, _ = min(
        (scipy.optimize.nnls(centred, side * own) for side in (1, -1)), key=lambda fit: fit[1]
    )
    return markets @ weights / weights.sum() if weights.any() else markets[:, 0]


def _against(
    excess: np.ndarray, factors: Mapping[str, np.ndarray], bars_per_year: float
) -> Verdict:
    returns, (*first, last) = np.stack([*factors.values()], 1), factors
    name = f"{', '.join(first)} and {last}" if first else last
    sharpe, alpha = bootstrap_estimates(excess, returns)
    edge, years = alpha.times(bars_per_year), len(excess) / bars_per_year
    ratio = sharpe.times(bars_per_year**0.5).interval if excess.std() > EPSILON else None
    figures: dict[str, Any] = {
        "edge": edge.value,
        "sharpe_interval": ratio,
        "probabilistic_sharpe": probabilistic_sharpe(excess),
    }
    mixes = {**factors, name: returns @ exposures(excess, returns)} if first else factors
    if held := [each for each, mix in mixes.items() if is_passive(excess, mix, bars_per_year)]:
        said = f"No evidence of an edge: the account moved just as a holding of {held[0]} does."
        return Verdict("no_evidence", f"{said} More data would not change that.", 0.5, **figures)
    errors_needed = float(scipy.special.ndtri(_POWER) - scipy.special.ndtri(SIGNIFICANCE))
    needed = None
    if abs(alpha.value) > EPSILON and years >= MIN_YEARS:
        needed = years * (errors_needed * edge.error / edge.value) ** 2
    verdict: Literal["edge", "no_evidence", "worse"] = "no_evidence"
    if edge.p_value < SIGNIFICANCE:
        verdict = "edge"
    elif edge.p_value > 1 - SIGNIFICANCE and _WHOLE_MARKET not in factors:
        verdict = "worse"
    said = _sentence(verdict, edge, years, needed, name)
    return Verdict(
        verdict, said, edge.p_value, edge_interval=edge.interval, years_needed=needed, **figures
    )


def percent(value: float) -> str:
    return f"{value:+.2%}" if abs(value) < 0.01 else f"{value:+,.1%}"


def _sentence(verdict: str, edge: Estimate, years: float, needed: float | None, name: str) -> str:
    is_short = years < MIN_YEARS
    shown = edge.times(years) if is_short else edge
    low, high = map(percent, shown.interval)
    found = (
        f"the agent's alpha, its return beyond its exposure to {name}, was {percent(shown.value)} "
        f"{'in all' if is_short else 'a year'} after costs (90% interval {low} to {high}) over "
        f"{_time(years)}"
    )
    chance = min(edge.p_value, 1 - edge.p_value)
    often = f"{chance:.1%}" if chance >= 0.001 else "under 0.1%"
    if verdict == "edge":
        return f"An edge: {found}. Luck alone does that well {often} of the time."
    if verdict == "worse":
        return f"Worse than {name}: {found}. Luck alone does that badly {often} of the time."
    said = f"No evidence of an edge: {found}. Luck alone does that well {edge.p_value:.0%} of the"
    if is_short:
        return f"{said} time, and so short a test says little either way."
    if edge.value <= 0:
        return f"{said} time."
    more = "over a century" if needed is None or needed > 100 else f"about {_time(needed - years)}"
    return (
        f"{said} time. Even if an edge of this size is real, it would take {more} of further data "
        "to have an 80% chance of showing it."
    )


def _time(years: float) -> str:
    if years >= 1:
        return f"{years:.{int(years < 10)}f} years"
    return f"{12 * years:.0f} months" if years > 0.15 else f"{365 * years:.2g} days"


def mean_estimate(values: np.ndarray) -> Estimate:
    """Estimate a series' mean. Its error is the larger of the plain one and the bootstrap's."""
    resampled = _resamples(len(values)) @ values / len(values)
    error = max(resampled.std(ddof=1), values.std(ddof=1) / len(values) ** 0.5, 1e-4)
    return Estimate(
        float(values.mean()), float(error), max(len(values) / block_size(len(values)) - 1, 1)
    )


def bootstrap_estimates(excess: np.ndarray, factors: np.ndarray) -> tuple[Estimate, Estimate]:
    """Bootstrap the per-bar Sharpe ratio, and alpha on `[time, factor]` returns."""
    factors = factors.reshape(len(excess), -1)
    columns = np.column_stack([np.ones_like(excess), excess, factors])
    sums = np.stack([aggregate_rows(columns * each[:, None]) for each in columns.T], 1)
    block, draws = block_size(len(sums)), _resamples(len(sums)) @ sums.reshape(len(sums), -1)
    values = _figures(sums.sum(0)[None])[:, 0]
    errors = _figures(draws.reshape(-1, *sums.shape[1:])).std(1, ddof=1)
    # Blocks understate the error of a strategy that buys dips, and so does hindsight.
    plain = (excess - factors @ exposures(excess, factors)).std() / len(excess) ** 0.5
    errors[1] = max(errors[1], plain) + abs(_beta_hindsight_bias(sums))
    freedom = max(len(sums) / block - 1 - factors.shape[1], 1)
    # The floor stops rounding noise, as against an identical account, from being significant.
    sharpe, alpha = (
        Estimate(float(value), max(float(error), EPSILON), freedom)
        for value, error in zip(values, errors, strict=True)
    )
    return sharpe, alpha


@lru_cache(maxsize=16)
def _resamples(rows: int) -> np.ndarray:
    """Return `[draw, row]`: how often each circular block resample holds each row.

    They are those of the package `arch`, which takes a second to import.
    """
    size = block_size(rows)
    starts = np.random.default_rng(0).integers(rows, size=(_DRAWS, -(-rows // size), 1))
    draws = ((each + np.arange(size)).ravel()[:rows] % rows for each in starts)
    return np.array([np.bincount(drawn, minlength=rows) for drawn in draws], np.uint8)


def _beta_hindsight_bias(sums: np.ndarray) -> float:
    """Return how much alpha changes if each bar is hedged with the betas known before it.

    Beta is measured after the fact. That flatters an exposure which drifts against the price for
    years, and resampling in blocks cannot see it.
    """
    so_far = sums.cumsum(0)
    betas = _solved(so_far[:, 2:, 2:], so_far[:, 2:, 1])
    known = betas[np.maximum(np.arange(len(sums)) - 1, MIN_RETURNS - 1)]
    return float(((known - betas[-1]) * sums[:, 0, 2:]).sum() / sums[:, 0, 0].sum())


def _figures(sums: np.ndarray) -> np.ndarray:
    """Return the Sharpe ratio and alpha, from sums of products of 1, the return and the factors."""
    moments = sums / sums[:, :1, :1]
    means = moments[:, 0, 1:]
    covariance = moments[:, 1:, 1:] - means[:, None] * means[..., None]
    own = np.where(covariance[:, 0, 0] > EPSILON**2, covariance[:, 0, 0], np.inf)
    betas = _solved(covariance[:, 1:, 1:], covariance[:, 1:, 0])
    return np.stack([means[:, 0] / np.sqrt(own), means[:, 0] - (betas * means[:, 1:]).sum(1)])


def _solved(squares: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Solve a stack of normal equations. A flat factor gets 0, and copies share a beta."""
    varies = squares.diagonal(0, 1, 2) > EPSILON**2
    inverse = np.linalg.pinv(squares * varies[:, None] * varies[..., None], 1e-12, hermitian=True)
    return np.einsum("nij,nj->ni", inverse, products)


def mean_p_value(values: np.ndarray) -> float:
    """Return the one-sided p-value against a mean of zero, from a t-test on means of blocks."""
    size = block_size(len(values))
    blocks = values[len(values) % size :].reshape(-1, size).mean(1, dtype=float)
    if len(blocks) < 2:
        return 1.0
    error = max(float(blocks.std(ddof=1)) / len(blocks) ** 0.5, EPSILON)
    return Estimate(float(blocks.mean()), error, len(blocks) - 1).p_value


def aggregate_rows(values: np.ndarray) -> np.ndarray:
    """Sum blocks of consecutive rows, so that resampling costs the same at any length."""
    count = min(len(values), _MAX_ROWS)
    return np.add.reduceat(values, np.arange(count) * len(values) // count)


def block_size(rows: int) -> int:
    return round(rows ** (1 / 3))


def probabilistic_sharpe_from_moments(
    bar: float, sharpe: float, count: int, skewness: float, tails: float
) -> float:
    """Return Bailey and López de Prado's probability that the true Sharpe ratio exceeds `bar`.

    Args:
        tails: the kurtosis, which is 3 for normal returns.
    """
    variance = (1 - skewness * sharpe + (tails - 1) / 4 * sharpe**2) / (count - 1)
    return float(scipy.special.ndtr((sharpe - bar) / math.sqrt(max(variance, EPSILON))))


def probabilistic_sharpe(excess: np.ndarray, bar: float = 0.0) -> float | None:
    """Return the probability that the true per-bar Sharpe ratio exceeds `bar`.

    With `bar` from `expected_max_sharpe`, this is the deflated Sharpe ratio.
    """
    if len(excess) < MIN_RETURNS or excess.std() < EPSILON:
        return None
    scaled = (excess - excess.mean()) / excess.std()
    sharpe = float(excess.mean() / excess.std(ddof=1))
    return probabilistic_sharpe_from_moments(
        bar,
        sharpe,
        len(excess),
        scipy.stats.skew(scaled),
        scipy.stats.kurtosis(scaled, fisher=False),
    )


def expected_max_sharpe(trials: int, variance: float) -> float:
    """Return the expected maximum of `trials` Sharpe ratios with this variance and mean zero."""
    if trials < 2:
        return 0.0
    first, second = -scipy.special.ndtri([1 / trials, 1 / (trials * math.e)])
    return float(math.sqrt(variance) * ((1 - np.euler_gamma) * first + np.euler_gamma * second))


def spa_test(gains: np.ndarray) -> float | None:
    """Return Hansen's SPA p-value for a positive mean in the best column of `[time, trial]`."""
    from arch.bootstrap import SPA  # slow to import

    if len(gains) < MIN_RETURNS or not (varies := gains.std(0) > EPSILON).any():
        return None
    losses = -aggregate_rows(gains[:, varies] / gains[:, varies].std(0))
    test = SPA(np.zeros(len(losses)), losses, block_size(len(losses)), reps=500, seed=0)
    test.compute()
    return float(test.pvalues["consistent"])


def pbo(excess: np.ndarray) -> float | None:
    """Estimate the probability of back-test overfitting of `[time, trial]` returns.

    This is how often the best trial by Sharpe ratio on half of the data is below the median on
    the other half.
    """
    if len(excess) < MIN_RETURNS or excess.shape[1] < 2:
        return None
    parts = np.array_split(excess, _PARTS)
    sums = np.array([[np.full(p.shape[1], len(p)), p.sum(0), (p**2).sum(0)] for p in parts])
    choices = combinations(range(_PARTS), _PARTS // 2)
    chosen = np.array([[p in c for p in range(_PARTS)] for c in choices])

    def sharpes(halves: np.ndarray) -> np.ndarray:
        count, total, squares = np.einsum("hp,pmt->mht", halves, sums)
        variance = squares / count - (total / count) ** 2
        return total / count / np.sqrt(np.where(variance > EPSILON**2, variance, np.inf))

    inside, outside = sharpes(chosen), sharpes(~chosen)
    best = np.take_along_axis(outside, inside.argmax(1)[:, None], 1)
    standing = np.sign(best - outside).sum(1)
    return float(((standing < 0) + (standing == 0) / 2).mean())
