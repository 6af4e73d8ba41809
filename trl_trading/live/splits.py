"""Splits and dividends, which show as changes in the bars that an account has seen.

The simulator books them itself, with `restate`. A broker books them for us, and `TradedPrices`
checks that it agrees with the data.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data import Bars, clock
from trl_trading.data.bars import PRICES
from trl_trading.live.store import Booking, OrderRecord

_SAME = 1e-5  # vendors' adjusted prices wobble in their seventh digit
_ROUNDING = 2e-3  # looser, since rescaled prices are rounded again
_ROLL = 0.001  # a smaller change in the traded price over the rolled one is rounding
_SPLIT = 0.17  # in logarithms; a larger re-adjustment of past prices is no dividend
_ZONES = pd.Timedelta(hours=14)  # by which a time that is taken for UTC may be off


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


class TradedPrices:
    """The real prices of the bars, as the data has them now and as a broker account saw them.

    Args:
        seen: the account's table of bars; None for a new account.
        last: the newest bar that it has seen.
        rolls: whether the prices are of futures, whose adjustment is for rolls and not for splits.
    """

    def __init__(
        self,
        bars: Bars,
        closed_at: pd.DatetimeIndex,
        seen: pd.DataFrame | None,
        last: pd.Timestamp | None,
        rolls: bool,
    ) -> None:
        self.bars, self.closed_at, self.last, self.rolls = bars, closed_at, last, rolls
        self.first_new = int(bars.times.searchsorted(last, "right")) if last else len(bars) - 1
        self._close, assets = bars["close"].ffill().to_numpy(), list(bars.assets)
        # The real price over the adjusted one: in the data, and in the account's newest record.
        self._now = np.ones_like(self._close) / (1 if bars.adjustment is None else bars.adjustment)
        self._recorded, self._then = pd.DataFrame(columns=assets), self._now
        if seen is not None:
            closes = seen.pivot(index="time", columns="asset", values="close")
            self._recorded = closes.reindex(columns=assets)
            then = (self._recorded.reindex(bars.times) / self._close).ffill().to_numpy()
            self._then = np.where(np.isnan(then), self._now, then)

    @property
    def newest(self) -> dict[str, float]:
        return dict(zip(self.bars.assets, np.nan_to_num(self._close * self._now)[-1], strict=True))

    def recorded(self, times: pd.DatetimeIndex) -> np.ndarray:
        """Return the `[time, asset]` real closes of recorded bars, and 0 before a listing."""
        rows = (self.bars.times.searchsorted(times, "right") - 1).clip(min=0)
        own = self._recorded.reindex(times).ffill().to_numpy(float)
        return np.nan_to_num(np.where(np.isnan(own), self._close[rows] * self._now[rows], own))

    def has_lapsed(self, order: OrderRecord) -> bool:
        """Whether a limit order's bar has closed without trading through its price."""
        row, bars = int(self.bars.times.searchsorted(order.time, "right")), self.bars
        if not order.limit_price or row == len(bars):
            return False
        side, asset = np.sign(order.quantity), bars.assets.index(order.asset)
        best = bars.array("low" if side > 0 else "high")[row, asset] * self._then[row - 1, asset]
        return not side * (order.limit_price - best) > 1e-6 * best

    def fill_problem(self, fill: Booking) -> str | None:
        """Say if the price of a fill lies well outside the bars around its time."""
        bars, column = self.bars, self.bars.assets.index(fill.asset)
        is_dated = fill.time == fill.time.normalize()
        moments = [fill.time - _ZONES, fill.time, fill.time + (clock.DAY if is_dated else _ZONES)]
        first, row, last = map(int, self.closed_at.searchsorted(pd.DatetimeIndex(moments)))
        rows, own = slice(max(first - 1, 0), last + 1), min(row, len(bars) - 1)
        around = [bars.array(name)[rows, column] for name in PRICES[:3] if name in bars]
        prices = np.concatenate([self._close[rows, column], *around])
        if np.isnan(prices).all():
            return f"the data has no price of {fill.asset} at that time"
        tolerance = 0.2 if row == len(bars) else 0.03 if len(around) == 3 else 0.1
        low, high = np.nanmin(prices), np.nanmax(prices)
        scales = (self._then[own, column], self._now[own, column])
        if any(low * (1 - tolerance) <= fill.price / s <= high * (1 + tolerance) for s in scales):
            return None
        span = f"{low * scales[1]:,.6g} to {high * scales[1]:,.6g}"
        return f"{fill.asset} traded from {span} at that time, and not at {fill.price:,.6g}"

    def after_splits(
        self, held: np.ndarray, recent: Sequence[Booking], bars_of: Mapping[str, pd.Timestamp]
    ) -> tuple[np.ndarray, list[str]]:
        """Compare the splits that the data shows with those that the account has booked.

        Args:
            held: `[asset]`, at the last recorded close.
            recent: the activities that no recorded close counts.

        Returns:
            The `[new bar, asset]` real price over the adjusted one, and the disagreements.
        """
        factor, last, doubts = self._now[self.first_new :].copy(), self.first_new - 1, []
        if self.last is None:
            return factor, []
        if self.rolls:
            return factor, self._missed_rolls(held, recent)
        times, ratios = self.bars.times, self._then[last] / self._now[-1]
        has_split = {entry.asset for entry in recent if entry.kind == "split" and entry.quantity}
        for column, (asset, ratio) in enumerate(zip(self.bars.assets, ratios, strict=True)):
            if not (is_split := abs(np.log(ratio)) > _SPLIT) and asset not in has_split:
                continue
            own = [
                e
                for e in recent
                if e.asset == asset and bars_of.get(e.id, times[-1]) >= times[last]
            ]
            splits = [entry for entry in own if entry.kind == "split"]
            rows = {
                entry.id: int(times.searchsorted(bars_of.get(entry.id, times[-1]))) for entry in own
            }
            early = [
                e for e in own if e.kind == "fill" and self._is_early(e, rows[e.id], column, splits)
            ]
            before = held[column] + sum(
                e.quantity for e in early if e.id not in bars_of or rows[e.id] > last
            )
            booked = sum(entry.quantity for entry in splits)
            ends = [rows[e.id] for e in splits] or [rows[e.id] + 1 for e in early]
            if is_split and ends:
                factor[:, column] = self._around_split(column, max(ends))
            if doubt := self._split_doubt(column, ratio if is_split else 1.0, before, booked):
                doubts.append(doubt)
        return factor, doubts

    def _missed_rolls(self, held: np.ndarray, recent: Sequence[Booking]) -> list[str]:
        """Name the futures that were held through a roll, whose gap would count as a profit."""
        last, found = self.first_new - 1, []
        has_rolled = abs(np.log(self._now[last] / self._now[-1])) > _ROLL
        for column in np.flatnonzero(has_rolled & (held != 0)):
            asset, side = self.bars.assets[column], np.sign(held[column])
            own = (-side * e.quantity for e in recent if e.asset == asset and e.kind == "fill")
            if sum(max(quantity, 0) for quantity in own) < abs(held[column]) - 1e-9:
                found.append(
                    f"{asset} has rolled since {self.bars.label(last)}, but no fill closes the old "
                    "contract. Roll the position, and list both fills"
                )
        return found

    def _around_split(self, column: int, row: int) -> np.ndarray:
        """Return an asset's factors, at the old prices until the shares split on `row`."""
        then, now = self._then[self.first_new - 1, column], self._now[self.first_new - 1 :, column]
        is_before = np.arange(self.first_new, len(self.bars)) < row
        # The vendor may have restated the earlier bars, or may date the split otherwise.
        own, usual = (
            now[1:] * np.where(is_before, then / now[0], 1),
            np.where(is_before, then, now[-1]),
        )
        return np.where(np.abs(np.log(own / usual)) < _SPLIT, own, usual)

    def _is_early(self, fill: Booking, row: int, column: int, splits: Sequence[Booking]) -> bool:
        """Whether a fill was before the split: by its price, or else by its time."""
        paid = fill.price / self._close[row, column]
        old, new = self._then[self.first_new - 1, column], self._now[-1, column]
        if abs(np.log(old / new)) > _SPLIT:
            return bool(abs(np.log(paid / old)) < abs(np.log(paid / new)))
        return fill.time < min(split.time for split in splits)

    def _split_doubt(self, column: int, ratio: float, before: float, booked: float) -> str | None:
        asset, last = self.bars.assets[column], self.first_new - 1
        since = f"since {self.bars.label(last)}"
        if ratio == 1:  # a small dividend in shares, or prices that still show the split's jump
            growth = 1 + booked / before if before else np.inf
            jump = self._close[-1, column] / self._close[last, column]
            if growth > 0 and min(abs(np.log(growth)), abs(np.log(growth * jump))) < _SPLIT:
                return None
            return f"{asset} has split in the account {since}, but not in the data"
        size = max(ratio, 1 / ratio)
        whole = float(Fraction(size).limit_denominator(4 if size < 4 else 1))
        is_round = abs(size / whole - 1) < 0.04  # a dividend may have come with it
        ratio = (whole if ratio > 1 else 1 / whole) if is_round else ratio
        due = before * (ratio - 1)
        # A fraction of a share may be paid out in cash.
        slack = 0.05 * abs(before * ratio) * (not is_round) + (1 - 1e-6 if booked else 1e-9)
        if abs(booked - due) <= slack:
            return None
        found = f"a split of {booked:+,.6g} shares" if booked else "no split"
        return (
            f"the past prices of {asset} were divided by {ratio:.4g}, but the broker shows {found} "
            f"{since}, where {due:+,.6g} shares are due"
        )
