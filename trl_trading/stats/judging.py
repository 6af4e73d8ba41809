"""Skill or luck: one test of the edge, and a sentence."""

from typing import Any, Literal

import numpy as np
from scipy.stats import norm

from trl_trading.stats.bootstrap import LEVEL, Estimate, estimate
from trl_trading.stats.holding import only_holds
from trl_trading.stats.metrics import FEWEST_RETURNS, FLAT
from trl_trading.stats.selection import probabilistic_sharpe
from trl_trading.stats.verdict import Verdict

_POWER = 0.8


def judge(excess: np.ndarray, market: np.ndarray, bars_per_year: float) -> Verdict:
    """Test the edge of per-bar returns above the cash rate, against those of buy-and-hold."""
    if len(excess) < FEWEST_RETURNS:
        few = f"{len(excess)} return{'s' * (len(excess) != 1)}"
        return Verdict(
            "no_evidence",
            f"No evidence of an edge: {few} cannot be tested. It takes {FEWEST_RETURNS} bars to "
            "try, and usually years to tell.",
        )
    if excess.std() < FLAT and abs(excess.mean()) < FLAT:
        said = "No evidence of an edge: the account earned just what cash does."
        return Verdict("no_evidence", f"{said} More data would not change that.", 0.5, 0, (0, 0))
    sharpe, alpha = estimate(excess, market)
    edge, years = alpha.times(bars_per_year), len(excess) / bars_per_year
    ratio = sharpe.times(bars_per_year**0.5).interval if excess.std() > FLAT else None
    figures: dict[str, Any] = {
        "edge": edge.value,
        "sharpe_interval": ratio,
        "probabilistic_sharpe": probabilistic_sharpe(excess),
    }
    if only_holds(excess, market, bars_per_year):
        said = "No evidence of an edge: the account moved just as a holding of buy-and-hold does."
        return Verdict("no_evidence", f"{said} More data would not change that.", 0.5, **figures)
    errors_needed = float(norm.isf(LEVEL) + norm.ppf(_POWER))
    needed = None
    if abs(alpha.value) > FLAT:
        needed = years * (errors_needed * edge.error / edge.value) ** 2
    verdict: Literal["edge", "no_evidence", "worse"] = "no_evidence"
    if edge.p_value < LEVEL:
        verdict = "edge"
    elif edge.p_value > 1 - LEVEL:
        verdict = "worse"
    said = _sentence(verdict, edge, years, needed)
    return Verdict(
        verdict, said, edge.p_value, edge_interval=edge.interval, years_needed=needed, **figures
    )


def percent(value: float) -> str:
    return f"{value:+.2%}" if abs(value) < 0.01 else f"{value:+,.1%}"


def _sentence(verdict: str, edge: Estimate, years: float, needed: float | None) -> str:
    low, high = map(percent, edge.interval)
    found = (
        f"beyond its exposure to buy-and-hold, the agent made {percent(edge.value)} a year after "
        f"costs (90% interval {low} to {high}) over {_time(years)}"
    )
    chance = min(edge.p_value, 1 - edge.p_value)
    often = f"{chance:.1%}" if chance >= 0.001 else "under 0.1%"
    if verdict == "edge":
        return f"An edge: {found}. Luck alone does that well {often} of the time."
    if verdict == "worse":
        return f"Worse than buy-and-hold: {found}. Luck alone does that badly {often} of the time."
    more = "over a century" if needed is None or needed > 100 else f"about {_time(needed - years)}"
    return (
        f"No evidence of an edge: {found}. Luck alone does that well {edge.p_value:.0%} of the "
        f"time, and it would take {more} of further data to tell this result from luck."
    )


def _time(years: float) -> str:
    if years >= 1:
        return f"{years:.{int(years < 10)}f} years"
    return f"{12 * years:.0f} months" if years > 0.15 else f"{365 * years:.2g} days"
