"""Bars on which decisions can follow the clock."""

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import Bars
from trl_trading.errors import OptionError


def on_grid(bars: Bars, every: str) -> Bars:
    """`bars` with all the rows of each stretch of `every` that has any, up to the newest bar.

    The new rows have no prices. So an hour is 60 rows of minutes, also where the file lacks some.
    """
    length, count = clock.duration(every), _count(bars, every)
    ends = bars.closed_at.ceil(length).unique().to_numpy()
    closes = (ends[:, None] - np.arange(count)[::-1] * bars.bar_size.to_timedelta64()).ravel()
    times = pd.DatetimeIndex(closes) - (bars.closed_at[0] - bars.times[0])
    if not bars.times.isin(times).all():
        raise OptionError(
            "decide_every", f"={every} needs bars on a regular clock. Make them with data.bar."
        )
    return bars.with_times(times[times <= bars.times[-1]])


def decisions(bars: Bars, every: str) -> range:
    """The rows that close when the clock is at a multiple of `every`."""
    count = _count(bars, every)
    due = np.flatnonzero(bars.closed_at.ceil(clock.duration(every)) == bars.closed_at)
    if not len(due) or bars.priced[due].any(1).mean() < 0.5 or (np.diff(due) != count).any():
        raise OptionError(
            "decide_every",
            f"={every} decides when the clock is at a multiple of that, and the data lacks many "
            "of the bars that close then. Give a number of bars instead.",
        )
    return range(int(due[0]), len(bars), count)


def _count(bars: Bars, every: str) -> int:
    if clock.DAY % clock.duration(every):
        problem = f"={every} does not divide a day. Give a number of bars instead."
        raise OptionError("decide_every", problem)
    count, rest = divmod(clock.duration(every), bars.bar_size)
    if rest:
        size = clock.as_text(bars.bar_size)
        raise OptionError(
            "decide_every", f"={every} is not a whole number of bars of {size}. Change it."
        )
    return int(count)
