"""Reconciling a vendor's revised history with the bars that an account has seen."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.bars import PRICES

_SAME = 1e-5  # vendors' adjusted prices wobble in their seventh digit
_ROUNDING = 2e-3  # looser, since rescaled prices are rounded again


class Adjustment(NamedTuple):
    """A split or a dividend.

    Attributes:
        ratio: the asset's new prices over its old ones.
        until: the first bar that was seen at the new scale, if the vendor adjusted late.
    """

    asset: str
    ratio: float
    until: pd.Timestamp = pd.Timestamp.max

    def covers(self, table: pd.DataFrame) -> pd.Series:
        return (table["asset"] == self.asset) & (table["time"] < self.until)


def find_revisions(seen: pd.DataFrame, bars: Bars) -> tuple[list[Adjustment], pd.DataFrame]:
    """Compare the long table `seen` with `bars`, over the time and the assets that both have.

    Returns the splits and dividends found, and the `time` and `asset` of each bar that differs
    in another way, has gone or is new.
    """
    now = bars.to_frame()
    seen = seen[(seen["time"] >= bars.times[0]) & seen["asset"].isin(now["asset"].unique())]
    now = now[now["time"].between(seen["time"].min(), seen["time"].max())]
    old, new = (t.set_index(["time", "asset"]).reindex(columns=list(PRICES)) for t in (seen, now))
    moves = (new / old).astype(float).sort_index().reset_index()
    by_asset = moves.dropna(subset="close").set_index("time").groupby("asset")["close"]
    found = [each for asset, ratios in by_asset if (each := _adjustment(str(asset), ratios))]
    expected = np.ones((len(moves), 1))
    for each in found:
        expected[each.covers(moves)] = each.ratio
    allowed = np.where(expected == 1, _SAME, _ROUNDING)
    off = (np.abs(moves[list(PRICES)].to_numpy() / expected - 1) > allowed).any(1)
    return found, moves.loc[off | moves["close"].isna(), ["time", "asset"]]


def _adjustment(asset: str, ratios: pd.Series) -> Adjustment | None:
    """Infer a split or dividend from new-to-old close ratios.

    Most of the ratios must agree, since a single corrected close is not a split.
    """
    usual = float(ratios.median())
    if abs(usual - 1) < _SAME or ((ratios / usual - 1).abs() < _ROUNDING).mean() <= 0.5:
        return None
    moved = ratios[(ratios - 1).abs() >= _SAME]
    last, after = float(moved.iloc[-1]), ratios.index[ratios.index > moved.index[-1]]
    # The newest ratio keeps the value exact, whatever the rounding.
    return Adjustment(asset, last if abs(last / usual - 1) < 10 * _SAME else usual, *after[:1])


def restate(tables: dict[str, pd.DataFrame], each: Adjustment) -> float:
    """Rescale an account's tables for a split or dividend, in place.

    Returns the units credited to the account because the vendor adjusted late.
    """
    powers = dict.fromkeys((*PRICES, "price"), 1) | {"volume": -1, "quantity": -1, "ordered": -1}
    for table in (tables[name] for name in ("bars", "fills", "positions")):
        for column in table.columns.intersection(list(powers)):
            table.loc[each.covers(table), column] *= each.ratio ** powers[column]
    equity, positions, seen = tables["equity"], tables["positions"], tables["bars"]
    late = equity["time"] >= each.until
    held = positions[positions["asset"] == each.asset].set_index("time")["quantity"]
    owed = held.get(equity["time"][~late].max(), 0.0) * (1 - each.ratio) if late.any() else 0.0
    if owed:
        times = equity["time"][late]
        closes = seen[seen["asset"] == each.asset].set_index("time")["close"].sort_index()
        close = closes.reindex(times, method="ffill").to_numpy()
        before = held.reindex(times, fill_value=0.0).to_numpy()
        equity.loc[late, "equity"] += owed * close
        equity.loc[late, "gross"] += (np.abs(before + owed) - np.abs(before)) * close
        kept = positions[(positions["asset"] != each.asset) | (positions["time"] < each.until)]
        added = pd.DataFrame({"time": times, "asset": each.asset, "quantity": before + owed})
        tables["positions"] = pd.concat([kept, added], ignore_index=True)
    return float(owed)
