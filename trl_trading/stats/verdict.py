"""The outcome of a test for skill, and what qualifies it."""

from dataclasses import dataclass, replace
from typing import Literal

import pandas as pd


@dataclass(frozen=True)
class Verdict:
    """Skill or luck. Figures are yearly, intervals are of 90%, and what is undefined is None.

    Attributes:
        edge: the net return above the cash rate, less what exposure to the market explains.
        p_value: how often no edge would show as this much or more.
        probabilistic_sharpe: the probability that the true Sharpe ratio is above zero.
        years_needed: the whole length of test that has 80% power against an edge of this size.
        warnings: reasons to doubt the result, a sentence or two each.
        seen_until: the first time that was used neither to fit the policy nor to choose it.
        withheld: why no test was made, if the result cannot be trusted to be out of sample.
        suspect_bars: the times of those in the period. An edge must also show without them.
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

    def __str__(self) -> str:
        return "\n".join([self.sentence, *(f"Warning: {each}" for each in self.warnings)])


@dataclass(frozen=True)
class Caveats:
    """The fields of a `Verdict` that its returns cannot tell. `a | b` has those of both."""

    warnings: tuple[str, ...] = ()
    seen_until: str | None = None
    withheld: str | None = None
    suspect_bars: tuple[str, ...] = ()

    def __or__(self, other: "Caveats") -> "Caveats":
        ends = [each.seen_until for each in (self, other) if each.seen_until]
        return Caveats(
            tuple(dict.fromkeys((*self.warnings, *other.warnings))),
            max(ends, key=pd.Timestamp, default=None),
            self.withheld or other.withheld,
            tuple(sorted({*self.suspect_bars, *other.suspect_bars})),
        )

    def on(self, verdict: Verdict) -> Verdict:
        """`verdict` with these caveats, or what takes its place."""
        if self.withheld:
            verdict = Verdict("no_evidence", f"No evidence of an edge: {self.withheld}")
        return replace(verdict, **vars(self))
