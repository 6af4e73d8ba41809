"""Bars laid out by session and time of day, with what is known of each before it begins."""

from functools import cached_property

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import Bars
from trl_trading.data.calendar import market_zone
from trl_trading.data.readers.names import plain
from trl_trading.errors import UserError

MIN_HISTORY = 5  # sessions, before an asset has a volume curve
_VWAP = ("vwap", "vw", "wap")
_HOUR = pd.Timedelta(hours=1)
_FLOOR = 1e-3  # the part of the curve that is flat, so that every bar has some
_EARLY = 0.1  # a session that lacks less of its end than this has missing bars, and is no half day


class Sessions:
    """`[session, slot, asset]` arrays, where a slot is a usual time of day.

    Args:
        history: the earlier sessions that the volume curve and the volatility are means of.
        length: for daily bars, the number of them that count as one session.

    Attributes:
        starts: `[session, slot]`, when each bar starts, on the market's clock.
        rows: `[session, slot]`, each bar's row, or -1.
        known: `[session, slot]`, the newest row that has closed when the bar starts.
        volume: 0 where an asset has no bar.
        price: the bar's VWAP, or else its typical price. Where there is no bar, the last one.
        has_vwap: whether the data gives each bar's VWAP.
        first: the bar's open, or else the close before it.
        closes: `[session]`, the last slot. It is the calendar, which only the times of bars give.
    """

    def __init__(self, bars: Bars, history: int = 20, length: int | None = None) -> None:
        if "volume" not in bars or not (bars.array("volume") > 0).any():
            raise UserError("Execution needs volume, and the data has none. Add a volume column.")
        self.bars, self._history = bars, history
        self.is_daily = bars.bar_size >= clock.DAY
        if self.is_daily:
            self.rows = np.arange(len(bars) // (length or 1) * (length or 1)).reshape(
                -1, length or 1
            )
            self.starts = bars.times.to_numpy()[self.rows]
        else:
            self.rows, self.starts = _by_time_of_day(bars)
        newest = np.maximum.accumulate(self.rows.ravel())
        self.known = np.append(0, newest[:-1]).clip(min=0).reshape(self.rows.shape)
        is_priced = bars.priced[self.rows] & (self.rows >= 0)[..., None]
        self.volume = np.nan_to_num(bars.array("volume")[self.rows]).clip(min=0) * is_priced
        close = bars["close"]
        opening = bars["open"] if "open" in bars else close.ffill().shift()
        price, self.has_vwap = _fill_price(bars)
        self.close, self.price = self._laid_out(close, is_priced), self._laid_out(price, is_priced)
        self.first = self._laid_out(opening.fillna(close), is_priced)
        self.closes = (
            _closes(is_priced) if not self.is_daily else np.full(len(self.rows), self.slots - 1)
        )

    @property
    def slots(self) -> int:
        return self.rows.shape[1]

    @cached_property
    def daily_volume(self) -> np.ndarray:
        """`[session, asset]`: the mean of the earlier whole sessions, or days; NaN at first."""
        return self._trailing(self.volume.sum(1)) / (self.slots if self.is_daily else 1)

    @cached_property
    def expected_volume(self) -> np.ndarray:
        """The static volume curve: each slot's mean share of the earlier sessions, in units."""
        total = self.volume.sum(1, keepdims=True)
        shares = self._trailing(self.volume / np.where(total > 0, total, np.nan))
        return (shares + _FLOOR * (1 / self.slots - shares)) * self._trailing(total)

    @cached_property
    def returns(self) -> np.ndarray:
        """Each bar's log return, without the night's."""
        before = np.concatenate([self.first[:, :1], self.close[:, :-1]], 1)
        return np.nan_to_num(np.log(self.close / before))

    @cached_property
    def volatility(self) -> np.ndarray:
        """`[session, asset]`: that of one bar, in the earlier sessions."""
        return np.sqrt(self._trailing(np.square(self.returns).mean(1))).clip(min=1e-6)

    def features(self) -> np.ndarray:
        """Return `[session, slot, asset, feature]`: how the session differs from the usual.

        Each is known when the bar starts: the volume over the last bar, over a few and over all so
        far, that of the whole market, that of the session before, and the recent volatility.
        """
        usual = self.expected_volume
        found = [
            _log_ratio(*(_before(v, decay) for v in (self.volume, usual))) for decay in (0, 0.75, 1)
        ]
        traded = (self.volume.cumsum(1) - self.volume) > 0
        market = (found[-1] * traded).sum(2, keepdims=True) / traded.sum(2, keepdims=True).clip(
            min=1
        )
        last = np.roll(_log_ratio(self.volume.sum(1), self._trailing(self.volume.sum(1))), 1, 0)
        last[np.append(True, self.closes[:-1] < self.slots - 1)] = 0.0
        moves = np.abs(self.returns)
        recent = _log_ratio(*(_before(v, 0.75) for v in (moves, self._trailing(moves))))
        return np.stack(np.broadcast_arrays(*found, market, last[:, None], recent), -1).astype(
            np.float32
        )

    def _trailing(self, values: np.ndarray) -> np.ndarray:
        """Average over the `history` of earlier sessions, less half days and those without bars."""
        is_whole = (self.closes == self.slots - 1)[:, None] & self.volume.any(1)
        kept = np.where(is_whole if values.ndim == 2 else is_whole[:, None], values, np.nan)
        window = pd.DataFrame(kept.reshape(len(kept), -1)).rolling(
            self._history, min(MIN_HISTORY, self._history)
        )
        return window.mean().shift().to_numpy().reshape(values.shape)

    def _laid_out(self, table: pd.DataFrame, is_priced: np.ndarray) -> np.ndarray:
        values = np.where(is_priced, table.to_numpy()[self.rows], np.nan)
        return (
            pd.DataFrame(values.reshape(-1, values.shape[2]))
            .ffill()
            .to_numpy()
            .reshape(values.shape)
        )


def clock_zone(bars: Bars) -> str | None:
    """Return the zone of the market's own clock, if that is known."""
    return market_zone(bars, set(bars.calendars.values()))


def local_starts(bars: Bars) -> pd.DatetimeIndex:
    """Return when each bar starts, on the market's clock if that is known."""
    return bars.local(bars.closed_at - bars.bar_size, clock_zone(bars))


def _by_time_of_day(bars: Bars) -> tuple[np.ndarray, np.ndarray]:
    """Return `rows` and `starts`. Sessions part in the longest daily closure, or at midnight."""
    starts = local_starts(bars)
    usual = np.unique(starts - starts.normalize())
    gaps = np.diff(usual, append=usual[0] + clock.DAY)
    has_closure = gaps.max() >= _HOUR + bars.bar_size
    cut = usual[gaps.argmax()] + gaps.max() / 2 if has_closure else pd.Timedelta(0)
    days = (starts - cut).normalize() + cut
    table = pd.DataFrame({"day": days, "slot": starts - days, "row": np.arange(len(bars))})
    table = table[np.asarray(bars.priced.any(1))]
    # In UTC, summer time moves the whole session by an hour.
    opens = table.groupby("day")["slot"].transform("min")
    is_moved = ((opens - opens.iloc[0]).abs() == _HOUR) & (
        has_closure and starts.equals(bars.closed_at - bars.bar_size) and bars.zone == "UTC"
    )
    shift = (opens - opens.iloc[0]).where(is_moved, pd.Timedelta(0))
    table = table.assign(day=table["day"] + shift, slot=table["slot"] - shift)
    rows = table.pivot_table("row", "day", "slot", "first")
    rows = rows.loc[:, rows.notna().mean() >= 0.5]
    if rows.shape[1] < 2:
        raise UserError("The data has no regular sessions. Resample it, as with data.bar=5min.")
    return rows.fillna(-1).to_numpy(int), rows.index.to_numpy()[:, None] + rows.columns.to_numpy()


def _closes(is_priced: np.ndarray) -> np.ndarray:
    """Find each session's last slot. A few bars after an early close do not count."""
    slots = is_priced.shape[1]
    is_open = 2 * is_priced.sum(2) >= is_priced.any(1).sum(1, keepdims=True).clip(min=1)
    is_run = is_open & np.roll(is_open, 1, 1) & np.roll(is_open, 2, 1)
    last = slots - 1 - is_run[:, ::-1].argmax(1)
    is_late = is_open[:, slots - 1 - int(_EARLY * slots) :].any(1)
    return np.where(is_late, slots - 1, last)


def _fill_price(bars: Bars) -> tuple[pd.DataFrame, bool]:
    """Return each bar's VWAP and True, or else the mean of its high, low and close, and False."""
    close = bars["close"]
    high, low = (bars[name].fillna(close) if name in bars else close for name in ("high", "low"))
    typical = (high + low + close) / 3
    for name in (name for name in bars.fields if plain(name) in _VWAP):
        for vwap in bars[name], bars[name] * (1.0 if bars.adjustment is None else bars.adjustment):
            is_inside = ((vwap >= low * 0.9999) & (vwap <= high * 1.0001)) | ("high" not in bars)
            # A chart's VWAP runs from the session's start, and so is seldom within the bar.
            if is_inside.to_numpy()[(vwap > 0).to_numpy()][:2000].mean() > 0.9:
                return vwap.where(is_inside & (vwap > 0), typical), True
    return typical, False


def _before(values: np.ndarray, decay: float) -> np.ndarray:
    """Sum each session's earlier bars, of which each counts `decay` times as much as the next."""
    sums = np.zeros(values.shape)
    for bar in range(1, values.shape[1]):
        sums[:, bar] = values[:, bar - 1] + decay * sums[:, bar - 1]
    return sums


def _log_ratio(seen: np.ndarray, usual: np.ndarray) -> np.ndarray:
    is_known = usual > 0
    return np.log(np.where(is_known, seen / np.where(is_known, usual, 1.0), 1.0).clip(0.1, 10))
