"""When accounts trade: where their episodes start, and on which bars they decide."""

import logging
import math
import traceback
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Annotated, ClassVar, Literal, NamedTuple, get_args

import numpy as np
from pydantic import Field

from trl_trading.data import Bars, clock
from trl_trading.data.calendar import decision_rows, is_calendar_interval, market_zone, period_ends
from trl_trading.envs.rules import clock_zone, since_midnight
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import ClockTime, Count, Duration, checked

Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_DEFAULT_DECISIONS = 252
log = logging.getLogger(__name__)
_COPIERS = ("torchrl.envs.batched_envs", "torchrl.envs.async_envs", "torchrl.collectors._runner")


class EpisodePlan(NamedTuple):
    starts: np.ndarray  # the rows that an episode may start on
    length: int  # bars from an episode's first close to its last
    random: bool  # draw a start at each reset; if False, assign starts to accounts in turn


class Episodes(ABC):
    min_bars: ClassVar[int] = 2

    @abstractmethod
    def plan(self, bars: Bars, first: int, last: int, decide_every: int) -> EpisodePlan:
        """Plan episodes within rows `first` to `last`, both included."""


@checked
@dataclass(frozen=True)
class SequentialEpisodes(Episodes):
    """The period cut into `count` equal consecutive episodes, one per account; uncut by default."""

    count: Count = 1

    def plan(self, bars: Bars, first: int, last: int, decide_every: int) -> EpisodePlan:
        length = max((last - first) // self.count, 1)
        starts = np.minimum(first + length * np.arange(self.count), last - length)
        return EpisodePlan(starts, length, random=False)


class OpenEndedEpisode(Episodes):
    """One episode that runs to the newest bar, and may also start on it."""

    min_bars = 1

    def plan(self, bars: Bars, first: int, last: int, decide_every: int) -> EpisodePlan:
        return EpisodePlan(np.array([first]), last - first, random=False)


@checked
@dataclass(frozen=True)
class RandomEpisodes(Episodes):
    """Episodes with random starts.

    Attributes:
        episode_bars: their length; by default 252 decisions, or half of a shorter period.
        start_days: the weekdays to start on.
        start_at: "open" to start on a day's first bar, or a time of day for the first bar
            at or after it.
        max_gap: leave out episodes with a longer wait between two bars, such as "12h".
        timezone: the time zone of `start_days` and `start_at`; by default the market's.
    """

    episode_bars: Count | None = None
    start_days: Annotated[tuple[Weekday, ...], Field(min_length=1)] | None = None
    start_at: ClockTime | Literal["open"] | None = None
    max_gap: Duration | None = None
    timezone: str | None = None

    def plan(self, bars: Bars, first: int, last: int, decide_every: int) -> EpisodePlan:
        length = self._length(last - first, decide_every)
        starts = np.arange(first, last - length + 1)
        zone, calendars = self.timezone, set(bars.calendars.values())
        if zone is None and self.start_at not in (None, "open"):
            zone = clock_zone(bars, calendars, "start_at")
        times = bars.local(bars.times, zone or market_zone(bars, calendars))
        if self.start_days:
            days = [get_args(Weekday).index(day) for day in self.start_days]
            starts = starts[np.isin(times.day_of_week[starts], days)]
        if self.start_at:
            if bars.bar_size >= clock.DAY:
                raise OptionError("start_at", " needs bars shorter than a day. Drop it.")
            since = since_midnight("00:00" if self.start_at == "open" else self.start_at)
            late_enough = np.flatnonzero(times - times.normalize() >= since)
            firsts = late_enough[~times[late_enough].normalize().duplicated()]
            starts = np.intersect1d(starts, firsts)
        if self.max_gap:
            longest = clock.duration(self.max_gap).to_timedelta64()
            gaps = np.append(0, np.cumsum(np.diff(bars.times.to_numpy()) > longest))
            starts = starts[gaps[starts + length] == gaps[starts]]
        if not len(starts):
            chosen = [name for name in ("start_days", "start_at", "max_gap") if getattr(self, name)]
            raise UserError(
                f"No episode of {length} bars meets {' and '.join(f'env.{n}' for n in chosen)}. "
                "Loosen that, or lower env.episode_bars."
            )
        return EpisodePlan(starts, length, random=True)

    def _length(self, available: int, decide_every: int) -> int:
        if decide_every > available:
            raise UserError(
                f"env.decide_every={decide_every} is more than the {available} bars there are to "
                "train on. Lower it, or use more data."
            )
        if self.episode_bars is None:
            return decide_every * max(min(_DEFAULT_DECISIONS, available // 2 // decide_every), 1)
        if self.episode_bars > available:
            raise UserError(
                f"env.episode_bars={self.episode_bars} is more than the {available} bars there "
                "are to train on. Lower it, or use more data."
            )
        if self.episode_bars % decide_every:
            raise UserError(
                f"env.episode_bars={self.episode_bars} is not a whole number of decisions at "
                f"env.decide_every={decide_every}. Make it a multiple of {decide_every}."
            )
        return self.episode_bars


def warn_if_copied(seed: int) -> None:
    """Warn if TorchRL is running copies of an env, which would all share one seed.

    Call this at the first reset of an env that still has its original seed.
    """
    if any(frame.f_globals.get("__name__") in _COPIERS for frame, _ in traceback.walk_stack(None)):
        _warn_of_seed(seed)


@cache
def _warn_of_seed(seed: int) -> None:
    log.warning(
        f"This env has seed={seed}, and copies of it with the same seed play identical episodes. "
        "Call set_seed on the batch or the collector. Or raise env.num_envs instead, which is "
        "faster too."
    )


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
