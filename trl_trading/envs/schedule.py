"""When accounts decide: every so many bars, on the clock, or at the ends of weeks or months."""

import math

import numpy as np

from trl_trading.data import Bars
from trl_trading.data.calendar import decision_rows, is_calendar_interval, period_ends


class RegularSchedule:
    """Steps of a fixed number of bars. An episode's first row is always a decision.

    Attributes:
        every: the bars in a step.
        multiple: the number of bars that an episode or a fold should be a multiple of.
    """

    def __init__(self, bars: Bars, decide_every: int | str) -> None:
        is_clock = isinstance(decide_every, str)
        self._rows = decision_rows(bars, str(decide_every)) if is_clock else range(len(bars))
        self.every = self.multiple = self._rows.step if is_clock else int(decide_every)

    def first_from(self, row: int) -> int:
        """Return the first row from `row` on that an episode can start on, or else the last."""
        return min(row + (self._rows.start - row) % self._rows.step, self._rows[-1])

    def aligned(self, starts: np.ndarray, random: bool) -> np.ndarray:
        """Move the rows that episodes would start on to rows that they can start on."""
        return starts - (starts - self._rows.start) % self._rows.step

    def is_due(self, row: int) -> bool:
        """Whether a step that starts on `row` places its orders, in an account of any age."""
        return True

    def next_after(self, row: int) -> int:
        """Return where a step from `row` ends. That may lie beyond the bars."""
        return row + self.every

    def steps(self, rows: np.ndarray, bars: int) -> int:
        """Count the steps until accounts at these rows have all moved on by `bars`."""
        return math.ceil(bars / self.every)


class CalendarSchedule(RegularSchedule):
    """Steps from one week's or month's end to the next.

    A new account that starts between two decides at once; see `TradingEnv.places_orders`.

    Attributes:
        every: the usual number of bars in a step.
        due: `[time]` bool, the rows to decide on.
        following: `[time]`, the next such row after each; the number of bars if there is none.
    """

    def __init__(self, bars: Bars, decide_every: str) -> None:
        self.due = period_ends(bars, decide_every)
        self._count = self.due.cumsum()
        self.following = np.append(np.flatnonzero(self.due), len(bars))[self._count]
        a_year = (12 if decide_every.endswith("M") else 52) / int(decide_every[:-1])
        self.every, self.multiple = max(round(bars.bars_per_year / a_year), 1), 1

    def first_from(self, row: int) -> int:
        return row

    def aligned(self, starts: np.ndarray, random: bool) -> np.ndarray:
        return starts[self.due[starts]] if random and self.due[starts].any() else starts

    def is_due(self, row: int) -> bool:
        return bool(self.due[row])

    def next_after(self, row: int) -> int:
        return int(self.following[row])

    def steps(self, rows: np.ndarray, bars: int) -> int:
        last = np.minimum(rows + bars, len(self.due)) - 1
        return int((self._count[last] - self._count[rows]).max()) + 1 if bars else 0


def make_schedule(bars: Bars, decide_every: int | str) -> RegularSchedule:
    if is_calendar_interval(decide_every):
        return CalendarSchedule(bars, str(decide_every))
    return RegularSchedule(bars, decide_every)
