"""Skill or luck: one test of the edge, and a sentence."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy.stats import norm

from trl_trading.stats.bootstrap import LEVEL, Estimate, estimate
from trl_trading.stats.holding import only_holds
from trl_trading.stats.metrics import FEWEST_RETURNS, FEWEST_YEARS, FLAT
from trl_trading.stats.selection import probabilistic_sharpe
from trl_trading.stats.verdict import Verdict

_POWER = 0.8
_WHOLE_MARKET = "all listed assets in equal parts"


def judge(
    excess: np.ndarray,
    market: np.ndarray,
    bars_per_year: float,
    benchmarks: Sequence[np.ndarray] = (),
) -> Verdict:
    """Test the edge of per-bar returns above the cash rate, against those of buy-and-hold.

    Args:
        benchmarks: the excess returns of other ways to hold the whole market. An edge must show
            against each of them too; the first that explains it away gives the verdict.
    """
    if len(excess) < FEWEST_RETURNS:
        few = f"{len(excess)} return{'' if len(excess) == 1 else 's'}"
        return Verdict(
            "no_evidence",
            f"No evidence of an edge: {few} cannot be tested. It takes {FEWEST_RETURNS} bars to "
            "try, and usually years to tell.",
        )
    if excess.std() < FLAT and abs(excess.mean()) < FLAT:
        said = "No evidence of an edge: the account earned just what cash does."
        return Verdict("no_evidence", f"{said} More data would not change that.", 0.5, 0, (0, 0))
    found = _against(excess, market, bars_per_year, "buy-and-hold")
    if found.verdict != "edge":
        return found
    others = (_against(excess, each, bars_per_year, _WHOLE_MARKET) for each in benchmarks)
    return next((each for each in others if each.verdict != "edge"), found)


def _against(excess: np.ndarray, market: np.ndarray, bars_per_year: float, name: str) -> Verdict:
    sharpe, alpha = estimate(excess, market)
    edge, years = alpha.times(bars_per_year), len(excess) / bars_per_year
    ratio = sharpe.times(bars_per_year**0.5).interval if excess.std() > FLAT else None
    figures: dict[str, Any] = {
        "edge": edge.value,
        "sharpe_interval": ratio,
        "probabilistic_sharpe": probabilistic_sharpe(excess),
    }
    if only_holds(excess, market, bars_per_year):
        said = f"No evidence of an edge: the account moved just as a holding of {name} does."
        return Verdict("no_evidence", f"{said} More data would not change that.", 0.5, **figures)
    errors_needed = float(norm.isf(LEVEL) + norm.ppf(_POWER))
    needed = None
    if abs(alpha.value) > FLAT and years >= FEWEST_YEARS:
        needed = years * (errors_needed * edge.error / edge.value) ** 2
    verdict: Literal["edge", "no_evidence", "worse"] = "no_evidence"
    if edge.p_value < LEVEL:
        verdict = "edge"
    elif edge.p_value > 1 - LEVEL and name != _WHOLE_MARKET:
        verdict = "worse"
    said = _sentence(verdict, edge, years, needed, name)
    return Verdict(
        verdict, said, edge.p_value, edge_interval=edge.interval, years_needed=needed, **figures
    )


def percent(value: float) -> str:
    return f"{value:+.2%}" if abs(value) < 0.01 else f"{value:+,.1%}"


def _sentence(verdict: str, edge: Estimate, years: float, needed: float | None, name: str) -> str:
    is_short = years < FEWEST_YEARS
    shown = edge.times(years) if is_short else edge
    low, high = map(percent, shown.interval)
    found = (
        f"beyond its exposure to {name}, the agent made {percent(shown.value)} "
        f"{'in all' if is_short else 'a year'} after costs (90% interval {low} to {high}) over "
        f"{_time(years)}"
    )
    chance = min(edge.p_value, 1 - edge.p_value)
    often = f"{chance:.1%}" if chance >= 0.001 else "under 0.1%"
    if verdict == "edge":
        return f"An edge: {found}. Luck alone does that well {often} of the time."
    if verdict == "worse":
        return f"Worse than buy-and-hold: {found}. Luck alone does that badly {often} of the time."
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
