"""Ways to hold the whole market at no cost, whenever its members list."""

from itertools import pairwise

import numpy as np
import pandas as pd

MONTHLY, AT_LISTINGS = "all_listed_monthly", "all_listed"


def whole_market(values: pd.DataFrame, listed: np.ndarray) -> pd.DataFrame:
    """The value of 1 in equal parts of all listed assets, by time.

    The column `MONTHLY` goes back to equal parts each month, and when an asset lists. If any lists
    after the first bar, there is also `AT_LISTINGS`, which does so only then.

    Args:
        values: `[time, asset]`, what holding a unit has been worth.
        listed: `[time, asset]` bool, whether the asset can be held from that close on.
    """
    times = pd.DatetimeIndex(values.index)
    lists = np.append(True, (listed[1:] & ~listed[:-1]).any(1))
    new_month = np.diff(times.year * 12 + times.month, prepend=0) != 0
    due = {MONTHLY: lists | new_month} | ({AT_LISTINGS: lists} if lists[1:-1].any() else {})
    return pd.DataFrame(
        {k: _equal_parts(values.to_numpy(), listed, v) for k, v in due.items()}, times
    )


def _equal_parts(values: np.ndarray, listed: np.ndarray, rebalances: np.ndarray) -> np.ndarray:
    curve = np.ones(len(values))
    for start, stop in pairwise([*np.flatnonzero(rebalances), len(values) - 1]):
        held = values[start : stop + 1, listed[start]]
        curve[start : stop + 1] = curve[start] * ((held / held[0]).mean(1) if held.size else 1)
    return curve
