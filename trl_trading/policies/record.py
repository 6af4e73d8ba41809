"""What a policy has learnt from."""

from dataclasses import dataclass

import pandas as pd

from trl_trading.data import Bars, clock


@dataclass(frozen=True)
class TrainingRecord:
    """It goes wherever the policy goes, so that no result on the same bars gets a verdict.

    Attributes:
        end: the first time that was used neither to fit the policy nor to choose it.
        data_seed: of the synthetic market that it learnt on; None for any other.
        warnings: doubts about its training, which every result of it repeats.
    """

    end: str | None = None
    data_seed: int | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def until(cls, bars: Bars, row: int) -> "TrainingRecord":
        """Of learning from the bars before `row`."""
        end = bars.label(row) if row < len(bars) else clock.label(bars.times[-1] + bars.bar_size)
        return cls(end, bars.seed, bars.warnings)

    def __or__(self, other: "TrainingRecord") -> "TrainingRecord":
        """Of learning from both."""
        dated = [each for each in (self, other) if each.end is not None]
        seeds = {each.data_seed for each in dated}
        return TrainingRecord(
            max((str(each.end) for each in dated), key=pd.Timestamp, default=None),
            seeds.pop() if len(seeds) == 1 else None,
            tuple(dict.fromkeys(self.warnings + other.warnings)),
        )

    def end_on(self, bars: Bars) -> str | None:
        """`end`, unless `bars` are a synthetic market that is independent of the one it saw."""
        seeds = {self.data_seed, bars.seed}
        return None if len(seeds) == 2 and None not in seeds else self.end
