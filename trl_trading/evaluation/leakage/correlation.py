"""Finding look-ahead in precomputed values, by how well they predict later returns.

The correlations are of ranks within each asset, so that a placeholder such as -999 hides nothing. A
column is also checked as a ratio to the close and as a difference, which finds a future close or a
centred mean. The standard errors that a finding needs are a Bonferroni bound for the search.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.bars import ADJUSTMENT
from trl_trading.evaluation.leakage.audit import FeatureTable, Finding
from trl_trading.evaluation.leakage.lead_search import (
    MIN_SAMPLE,
    NEXT_BAR,
    FutureReturns,
    Lead,
    Window,
)

_NEAR = (0.2, 0.6)  # a note and a leak, by the correlation with the return that an order earns
_FAR = (0.5, 0.9)  # the same, for any other return
_ONE_TEST = 3.3  # standard errors that chance exceeds once in a thousand times
_MANY_TESTS = 5.5  # exceeded once in 26 million: a Bonferroni bound for the search
_FEWEST_PERIODS = 9
_HELD = "the return until it next changes"
_EARNED = "the return that its bar's order earns"


class _Reading(NamedTuple):
    """One view of a feature table, such as its level, its change or its ratio to the close.

    Attributes:
        subject: what a message calls it.
        near: the limits for its correlation with the return that an order earns.
        where: the rows that it is confined to, if any.
    """

    subject: str
    values: np.ndarray
    near: tuple[float, float]
    where: str = ""


class _Evidence(NamedTuple):
    severity: int  # 0 for none, 1 for a note and 2 for a leak
    lead: Lead
    subject: str
    target: str  # what a message calls the return

    @property
    def rank(self) -> tuple[int, float]:
        return self.severity, abs(self.lead.correlation)


def check_leakage(bars: Bars, tables: Iterable[FeatureTable], fill: str) -> list[Finding]:
    """Correlate tables with later returns.

    Altering the bars cannot reveal look-ahead in values that were computed elsewhere. Tables
    with the same name share one finding.

    Args:
        fill: the account's, which decides what return an order can earn.
    """
    if not (tables := list(tables)):
        return []
    closes, worst = FutureReturns(bars), dict[str, tuple[_Evidence, FeatureTable]]()
    fills = _fill_prices(bars, fill)
    is_close = np.allclose(fills[:-1], closes.prices[:-1], rtol=1e-9, equal_nan=True)
    earned = closes if is_close else FutureReturns(bars, fills)
    for table in tables:
        for found in _evidence(closes, earned, np.broadcast_to(table.values, fills.shape)):
            if found.severity and (
                table.name not in worst or found.rank > worst[table.name][0].rank
            ):
                worst[table.name] = found, table
    return [_finding(*each) for each in worst.values()]


def _fill_prices(bars: Bars, fill: str) -> np.ndarray:
    """Return the `[time, asset]` prices at which the orders that are decided at each close fill."""
    prices = bars.array("close")
    if fill == "close":
        return prices
    if "open" in bars:  # as in the ledger, a bar has opens only if all its assets do
        has_opens = ~(bars.priced & np.isnan(bars.array("open"))).any(1, keepdims=True)
        prices = np.where(has_opens & bars.priced, bars.array("open"), prices)
    return np.vstack([prices[1:], np.full_like(prices[:1], np.nan)])


def _evidence(
    closes: FutureReturns, earned: FutureReturns, values: np.ndarray
) -> Iterator[_Evidence]:
    """Yield the strongest evidence for each reading, stopping at the first reading that leaks."""

    def graded(
        lead: Lead, returns: FutureReturns, near: tuple[float, float], errors: float, subject: str
    ) -> _Evidence:
        limits = near if returns is earned and lead.window == NEXT_BAR else _FAR
        target = _describe(lead.window) if returns is closes else _EARNED
        return _Evidence(_severity(lead, limits, errors), lead, subject, target)

    both = dict.fromkeys([closes, earned])
    for returns in both:
        coming = returns.prices[1:] / returns.prices[:-1] - 1
        yield graded(_pearson(values[:-1], coming), returns, _NEAR, _ONE_TEST, "it")
    yield graded(_picks(values[:-1], coming), earned, _FAR, _MANY_TESTS, "it")
    yield _Evidence(*_holding_periods(values, earned.prices), "it", _HELD)
    to_close = closes.prices[1:] / earned.prices[:-1] - 1  # from the open, if orders fill there
    yield graded(_pearson(values[:-1], to_close), earned, _NEAR, _ONE_TEST, "it")
    for reading in _readings(closes, values):
        found = []
        for returns in both:
            for lead in returns.leads(reading.values):
                lead = lead._replace(where=f"{lead.where} {reading.where}".strip())
                found.append(graded(lead, returns, reading.near, _MANY_TESTS, reading.subject))
        if found:
            yield (best := max(found, key=lambda e: (e.severity, e.lead.bound(_MANY_TESTS))))
            if best.severity == 2:
                return


def _severity(lead: Lead, limits: tuple[float, float], errors: float) -> int:
    """Grade a correlation: 0 for nothing, 1 for a note and 2 for a leak.

    A subset was picked from many for its correlation, so only its lower bound counts.
    """
    if (bound := lead.bound(errors)) <= 0:
        return 0
    return sum((bound if lead.where else abs(lead.correlation)) > limit for limit in limits)


def _readings(returns: FutureReturns, values: np.ndarray) -> Iterator[_Reading]:
    values = np.where(np.isfinite(values), values, np.nan)
    known = values[~np.isnan(values)]
    if not len(known):
        return
    yield _Reading("it", values, _NEAR)

    sample = np.random.default_rng(0).choice(known, 4096)
    distinct, counts = np.unique(sample, return_counts=True)
    filled = values == distinct[counts.argmax()]
    filled[1:] |= values[1:] == values[:-1]
    if filled.sum() > 0.02 * len(known):
        where = "on the rows where it has a value of its own"
        yield _Reading("it", np.where(filled, np.nan, values), _NEAR, where)

    # Tomorrow's price predicts tomorrow's return only once it is divided by today's.
    bars = returns.bars
    closes = [bars.array("close")]
    if ADJUSTMENT in bars:
        closes.append(closes[0] / bars.array(ADJUSTMENT))
    for close in closes:
        if (ratio := _ratio_to(close, np.where(filled, np.nan, values))) is not None:
            yield _Reading("its ratio to the close", ratio, (_FAR[0], _NEAR[1]))
    is_level = (sample > 0).mean() > 0.9
    level = np.log(np.where(values > 0, values, np.nan)) if is_level else values
    change = returns.unexplained(np.diff(level, axis=0, prepend=np.nan))
    yield _Reading("its change from bar to bar, beyond what past returns explain,", change, _FAR)


def _ratio_to(close: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """Divide `values` by `close`, for the assets whose values track the close like a price."""
    rows = np.random.default_rng(0).permutation(len(close))[: max(2**16 // close.shape[1], 256)]
    known = ~np.isnan(values[rows] + close[rows])
    ranks = [pd.DataFrame(table[rows]).where(known).rank(pct=True) for table in (values, close)]
    # Unrelated ranks are a third apart on average.
    apart = (ranks[0] - ranks[1]).abs().median()
    follows = ((apart < 0.15) & (ranks[0].nunique() >= MIN_SAMPLE)).to_numpy()
    return np.where(follows, values / close, np.nan) if follows.any() else None


def _pearson(values: np.ndarray, coming: np.ndarray) -> Lead:
    """Return the Pearson correlation with the next return, pooled over assets.

    This catches a leak of the few largest returns, which rank correlation understates.
    """
    known = np.isfinite(values) & np.isfinite(coming)
    times = int(known.any(1).sum())
    if not (times and np.ptp(values[known]) and np.ptp(coming[known])):
        return Lead(0.0, 0, NEXT_BAR, "")
    correlation = float(np.corrcoef(values[known], coming[known])[0, 1])
    return Lead(correlation if math.isfinite(correlation) else 0.0, times, NEXT_BAR, "")


def _picks(values: np.ndarray, coming: np.ndarray) -> Lead:
    """Return the uncentred correlation with the next return, where sparse values are not zero.

    A table that picks tomorrow's best of many assets has hardly any correlation over all cells.
    """
    picked = np.isfinite(values + coming) & (values != 0)
    if not 0 < picked.sum() < 0.2 * (known := np.isfinite(coming)).sum():
        return Lead(0.0, 0, NEXT_BAR, "")
    one, other = (
        values[picked],
        (coming - pd.DataFrame(coming).where(known).mean().to_numpy())[picked],
    )
    correlation = one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), 1e-300)
    return Lead(float(correlation), int(picked.any(1).sum()), NEXT_BAR, "where it is not zero")


def _holding_periods(values: np.ndarray, prices: np.ndarray) -> tuple[int, Lead]:
    """Grade a table that changes seldom, by the returns from each of its changes to the next.

    Their few periods could never show a correlation by the usual test. So it is suspect if a book
    that follows it gains in nearly all of them: by more than the deviation of that gain.
    """
    held = pd.DataFrame(values).ffill().fillna(0.0).to_numpy()
    rows = np.flatnonzero(np.append(held[0].any(), (held[1:] != held[:-1]).any(1)))
    if not _FEWEST_PERIODS <= len(rows) <= len(values) // 3:
        return 0, Lead(0.0, 0, NEXT_BAR, "")
    at = pd.DataFrame(prices).ffill().to_numpy()[rows]
    bets, returns = held[rows[:-1]], np.nan_to_num(at[1:] / at[:-1] - 1)
    bets, returns = bets - bets.mean(0), returns - returns.mean(0)
    if np.ptp(bets, axis=1).any():  # a choice among assets is judged apart from the market's moves
        relative = returns - returns.mean(1, keepdims=True)
        returns = max(returns, relative, key=lambda each: _steadiness((bets * each).sum(1)))
    steadiness = _steadiness((bets * returns).sum(1))
    correlation = (bets * returns).sum() / max(
        np.linalg.norm(bets) * np.linalg.norm(returns), 1e-300
    )
    is_suspect = steadiness > 0.9 and steadiness * len(bets) ** 0.5 > _ONE_TEST + 1
    return int(is_suspect), Lead(float(correlation), len(bets), NEXT_BAR, "")


def _steadiness(gains: np.ndarray) -> float:
    return float(abs(gains.mean()) / max(gains.std(), 1e-300))


def _finding(evidence: _Evidence, table: FeatureTable) -> Finding:
    lead, name = evidence.lead, table.name
    fact = f"a correlation of {lead.correlation:+.2f} with {evidence.target}"
    fact = f"{lead.where} {evidence.subject} has {fact}".strip()
    if evidence.severity == 2:
        return Finding(
            "leak",
            f"{name} leaks: {fact}. Shift it so that each row holds only what was known then.",
        )
    remedy = "give its input as a column, with data.fields.NAME=FILE, and vouch for that"
    if table.sources:
        remedy = f"set data.trusted=[{','.join(table.sources)}]"
    return Finding(
        "note",
        f"{name} may hold look-ahead: {fact}, which real signals seldom have. If each row holds "
        f"only what was known then, {remedy}.",
    )


def _describe(window: Window) -> str:
    if window == NEXT_BAR:
        return "the next bar's return"
    if window.first == 1:
        return f"the return over the next {window.last} bars"
    if window.length == 1:
        return f"the return {window.last} bars ahead"
    return f"the return from {window.first} to {window.last} bars ahead"
