"""How a vendor's history differs from the bars that an account has seen."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.bars import PRICES

_SAME = 1e-5  # vendors' adjusted prices wobble in their seventh digit
_ROUNDING = 2e-3  # and prices that were rescaled have been rounded again


class Revisions(NamedTuple):
    """
    Attributes:
        ratios: by asset, new prices over old, where all of its history was rescaled; else 1.
        changed: the `time` and `asset` of each bar that differs otherwise, has gone or is new.
    """

    ratios: pd.Series
    changed: pd.DataFrame


def find_revisions(seen: pd.DataFrame, bars: Bars) -> Revisions:
    """Compare the long table `seen` with `bars`, over the time that both cover."""
    seen, now = seen[seen["time"] >= bars.times[0]], bars.to_frame()
    now = now[now["time"].between(seen["time"].min(), seen["time"].max())]
    old, new = (each.set_index(["time", "asset"]) for each in (seen, now))
    old, new = old.reindex(columns=list(PRICES)).align(new.reindex(columns=list(PRICES)))
    moves = (new / old).astype(float).sort_index()
    ratios = moves["close"].dropna().groupby("asset").agg(_ratio)
    ratios = ratios.reindex(list(bars.assets), fill_value=1.0)
    expected = ratios[moves.index.get_level_values("asset")].to_numpy()[:, None]
    off = np.abs(moves / expected - 1) > np.where(expected == 1, _SAME, _ROUNDING)
    changed = np.any(off, axis=1) | moves["close"].isna()
    return Revisions(ratios, moves.index[changed].to_frame(index=False))


def _ratio(moves: pd.Series) -> float:
    """The newest bars tell, since one corrected close is no split."""
    usual, last = moves.tail(3).median(), moves.iloc[-1]
    if abs(usual - 1) < _SAME or ((moves / usual - 1).abs() < _ROUNDING).mean() <= 0.5:
        return 1.0
    return float(last if abs(last / usual - 1) < 10 * _SAME else usual)
