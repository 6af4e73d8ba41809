"""Ways to hold the whole market at no cost, whenever its members list."""

from itertools import pairwise

import numpy as np
import pandas as pd

NAMES = ("all_listed", "all_listed_monthly")


def whole_market(values: pd.DataFrame, listed: np.ndarray) -> pd.DataFrame:
    """The value of 1 in equal parts of all listed assets, by time. The columns are `NAMES`.

    Both portfolios go back to equal parts when an asset lists, and the second each month too.

    Args:
        values: `[time, asset]`, what holding a unit has been worth.
        listed: `[time, asset]` bool, whether the asset can be held from that close on.
    """
    times = pd.DatetimeIndex(values.index)
    lists = np.append(True, (listed[1:] & ~listed[:-1]).any(1))
    new_month = np.diff(times.year * 12 + times.month, prepend=0) != 0
    curves = (_equal_parts(values.to_numpy(), listed, due) for due in (lists, lists | new_month))
    return pd.DataFrame(dict(zip(NAMES, curves, strict=True)), times)


def _equal_parts(values: np.ndarray, listed: np.ndarray, rebalances: np.ndarray) -> np.ndarray:
    curve = np.ones(len(values))
    for start, stop in pairwise([*np.flatnonzero(rebalances), len(values) - 1]):
        held = values[start : stop + 1, listed[start]]
        curve[start : stop + 1] = curve[start] * ((held / held[0]).mean(1) if held.size else 1)
    return curve
