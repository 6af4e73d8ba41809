"""The outcome of a test for skill."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    """Skill or luck. Figures are yearly, intervals are of 90%, and what is undefined is None.

    Attributes:
        edge: the net return above the cash rate, less what exposure to buy-and-hold explains.
        p_value: how often no edge would show as this much or more.
        probabilistic_sharpe: the probability that the true Sharpe ratio is above zero.
        years_needed: the whole length of test that would show an edge of this size 4 times in 5.
    """

    verdict: Literal["edge", "no_evidence", "worse"]
    sentence: str
    p_value: float | None = None
    edge: float | None = None
    edge_interval: tuple[float, float] | None = None
    sharpe_interval: tuple[float, float] | None = None
    probabilistic_sharpe: float | None = None
    years_needed: float | None = None

    def __str__(self) -> str:
        return self.sentence
