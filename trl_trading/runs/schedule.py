"""Where the folds of a walk-forward lie."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from trl_trading.data import Bars, Period
from trl_trading.errors import OptionError, UserError
from trl_trading.experiment.config import Node
from trl_trading.utils.options import Count, Natural, checked

_DEFAULT_FOLDS = 4


class Fold(NamedTuple):
    """One fold's periods. `trades` is the rows on which its policy decides; empty for the last."""

    train: Period
    valid: Period
    trades: range


@checked
@dataclass(frozen=True, kw_only=True)
class WalkForwardConfig:
    """The settings of a walk-forward, which `docs/judging.md` explains. Lengths are in bars."""

    candidates: Annotated[dict[str, Node], Field(min_length=1)]
    ensemble: Literal["best", "average"] = "best"
    train_bars: Annotated[int, Field(ge=2)] | None = None
    valid_bars: Annotated[int, Field(ge=2)] | None = None
    test_bars: Count | None = None
    gap: Natural = 5
    warm_start: bool = False
    jobs: Count = 1

    def __post_init__(self) -> None:
        if self.ensemble == "average" and len(self.candidates) < 2:
            raise OptionError("ensemble", "=average needs several, as in 'candidates=[ppo,a2c]'.")
        if self.warm_start and self.jobs > len(self.candidates):
            raise UserError(
                "With warm_start, each fold waits for the one before, so only candidates can "
                f"train in parallel. Use at most jobs={len(self.candidates)}."
            )

    def folds(self, bars: Bars, first: int, decide_every: int) -> list[Fold]:
        """Plan the folds that trade from row `first` to the end, and a last one for future bars."""
        last = len(bars) - 1
        usual = min((last - first) / _DEFAULT_FOLDS, bars.bars_per_year)
        length = self.test_bars or decide_every * math.ceil(usual / decide_every)
        if length % decide_every:
            raise OptionError("test_bars", f"={length} should be a multiple of env.decide_every.")
        trades = [range(row, min(row + length, last)) for row in range(first, last, length)]
        ends = [each.start - self.gap for each in trades]
        folds = []
        for end, rows in zip([*ends, len(bars)], [*trades, range(0)], strict=True):
            middle = end - (self.valid_bars or max(length, 2))
            stop = middle - self.gap
            start = 0 if self.train_bars is None else stop - self.train_bars
            if start < 0 or stop < 2:
                raise UserError(
                    f"The {first} bars before {bars.label(first)} are too few for the first fold's "
                    f"windows and gaps. Raise data.test_start, or lower {self._lengths()}."
                )
            fit = range(start, stop)
            folds.append(
                Fold(Period("train", start, stop, fit), Period("valid", middle, end, fit), rows)
            )
        return folds

    def _lengths(self) -> str:
        validation = "valid_bars" if self.valid_bars else "test_bars"
        return f"train_bars or {validation}" if self.train_bars else validation
