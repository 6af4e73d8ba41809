"""The outcome of a test for skill, and what qualifies it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Literal

import numpy as np
import pandas as pd

from trl_trading.stats.metrics import EPSILON, regress

# Policies and results store their warnings as text, so the words tell which ones doubt an edge.
_DOUBT = re.compile("look-ahead|out of sample")
_SUSPECTED = re.compile(r"data\.trusted=\[(.*)\]")


@dataclass(frozen=True)
class Verdict:
    """Skill or luck. Figures are annualised, or None if undefined; intervals are 90%.

    Attributes:
        edge: the net return above the cash rate, less what exposure to the market explains.
        p_value: the one-sided p-value against an edge of zero.
        probabilistic_sharpe: the probability that the true Sharpe ratio is above zero.
        years_needed: the whole length of test that has 80% power against an edge of this size.
        warnings: a sentence or two each. One about look-ahead rules out an edge.
        seen_until: the first time that was used neither to fit the policy nor to choose it.
        withheld: why no test was made, or why a significant alpha is no edge.
        suspect_bars: the times of the period's suspect bars. An edge must also show without them.
        trusted: the columns, or "actions", that the user has vouched for.
        exposures: the beta to each benchmark, if there are others than buy-and-hold.
    """

    verdict: Literal["edge", "no_evidence", "worse"]
    sentence: str
    p_value: float | None = None
    edge: float | None = None
    edge_interval: tuple[float, float] | None = None
    sharpe_interval: tuple[float, float] | None = None
    probabilistic_sharpe: float | None = None
    years_needed: float | None = None
    warnings: tuple[str, ...] = ()
    seen_until: str | None = None
    withheld: str | None = None
    suspect_bars: tuple[str, ...] = ()
    exposures: dict[str, float] = field(default_factory=dict, hash=False)
    trusted: tuple[str, ...] = ()

    def doubted(self, reason: str) -> "Verdict":
        """Return these figures as "no_evidence", for this reason."""
        said = f"No evidence of an edge: {reason}"
        return replace(self, verdict="no_evidence", sentence=said, withheld=reason)

    def __repr__(self) -> str:
        figures = {
            "edge": self.edge,
            "p_value": self.p_value,
            "warnings": len(self.warnings) or None,
        }
        shown = (f"{name}={value:.3g}" for name, value in figures.items() if value is not None)
        return f"Verdict({', '.join([repr(self.verdict), *shown])})"

    def __str__(self) -> str:
        return "\n".join([self.sentence, *(f"Warning: {each}" for each in self.other_warnings)])

    @property
    def other_warnings(self) -> list[str]:
        """The warnings that the sentence does not already hold."""
        return [each for each in self.warnings if each not in self.sentence]


@dataclass(frozen=True)
class Caveats:
    """The fields of a `Verdict` that do not come from the returns. `a | b` merges two."""

    warnings: tuple[str, ...] = ()
    seen_until: str | None = None
    withheld: str | None = None
    suspect_bars: tuple[str, ...] = ()
    trusted: tuple[str, ...] = ()

    @classmethod
    def of(cls, verdict: Verdict | None) -> "Caveats":
        """Read them from a stored verdict. One that has figures was tested, and not withheld."""
        if verdict is None:
            return cls()
        found = cls(**{each.name: getattr(verdict, each.name) for each in fields(cls)})
        return found if verdict.edge is None else replace(found, withheld=None)

    def __or__(self, other: "Caveats") -> "Caveats":
        ends = [each.seen_until for each in (self, other) if each.seen_until]
        trusted = tuple(sorted({*self.trusted, *other.trusted}))
        warnings = dict.fromkeys((*self.warnings, *other.warnings))
        return Caveats(
            tuple(each for each in warnings if not is_vouched_for(each, trusted)),
            max(ends, key=pd.Timestamp, default=None),
            self.withheld or other.withheld,
            tuple(sorted({*self.suspect_bars, *other.suspect_bars})),
            trusted,
        )

    def on(self, verdict: Verdict) -> Verdict:
        """Attach these caveats to `verdict`. A withheld or doubted edge becomes "no_evidence"."""
        if self.withheld:
            verdict = Verdict("no_evidence", "").doubted(self.withheld)
        elif verdict.verdict == "edge" and (doubts := [*filter(_DOUBT.search, self.warnings)]):
            verdict = verdict.doubted(f"the alpha is significant, but in doubt. {doubts[0]}")
        return replace(replace(verdict, **vars(self)), withheld=verdict.withheld)


def is_vouched_for(warning: str, trusted: Collection[str]) -> bool:
    """Whether a warning only suspects columns or actions that are all `trusted`."""
    found = _SUSPECTED.search(warning)
    return found is not None and all(name in trusted for name in found[1].split(","))


def tracks_market(excess: np.ndarray, market: np.ndarray) -> bool:
    return bool(
        min(excess.std(), market.std()) > EPSILON and np.corrcoef(excess, market)[0, 1] > 0.99
    )


def is_passive(excess: np.ndarray, market: np.ndarray, bars_per_year: float) -> bool:
    """Whether the account is a fixed multiple or a fixed amount of buy-and-hold.

    The residual is then tiny, so a test would find a false edge in how the multiple is
    maintained, or in how a fixed amount's exposure drifts with the price.
    """
    alpha, beta = regress(excess, market)
    if tracks_market(excess, market) and abs(alpha) * bars_per_year**0.5 < 0.05 * excess.std():
        return True
    own, theirs = np.log1p(np.stack([excess, market]).clip(min=EPSILON - 1)).cumsum(1)
    held = market * np.exp(np.append(0, theirs - own)[:-1].clip(-30, 30))
    left = (excess - regress(excess, held)[1] * held).std()
    return bool(left < 0.2 * (excess - beta * market).std() - EPSILON)
