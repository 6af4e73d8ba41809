"""A broker account's cash, positions and equity at each close, as the sum of its activities."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from trl_trading.envs import TradingEnv
from trl_trading.envs.blotter import ACCRUALS
from trl_trading.live.splits import TradedPrices
from trl_trading.live.store import TRANSFERS, Booking, Rows


class Valuation:
    """Values the account at every close of its life, so that a corrected fill corrects its past.

    Args:
        stored: the account's tables; empty for a new one.
        restates: count an activity at its own time, even if that bar is recorded already. Otherwise
            the first new bar counts one that was listed late.

    Attributes:
        bars_of: by id, the bar that counts each activity that no earlier call has counted.
        tables: `bars`, `positions` and `equity`, in real units at real prices.
        cash, held: at each of `times`.
    """

    def __init__(
        self,
        env: TradingEnv,
        prices: TradedPrices,
        entries: Sequence[Booking],
        stored: dict[str, pd.DataFrame],
        restates: bool,
    ) -> None:
        self._env, self._stored, bars = env, stored, env.bars
        self.times, assets = bars.times[prices.first_new :], list(bars.assets)
        if stored:
            self.times = pd.DatetimeIndex([*stored["equity"]["time"], *self.times])
        self.bars_of = self._count(prices, entries, restates)
        last = prices.last or pd.Timestamp.min
        counted = [
            (e, self.bars_of.get(e.id) or (e.bar if e.bar and e.bar <= last else None))
            for e in entries
        ]
        books = pd.DataFrame([vars(entry) | {"bar": bar} for entry, bar in counted if bar])
        books["row"] = self.times.searchsorted(pd.DatetimeIndex(books["bar"]))
        books["column"] = pd.Index(assets).get_indexer(pd.Index(books["asset"]))
        is_transfer = books["kind"].isin(TRANSFERS)
        self.cash, self.held = self._money(books).cumsum(), self._units(books).cumsum(0)
        self.held[np.abs(self.held) <= 1e-11 * np.abs(self.held).max(0)] = 0.0
        is_recent = [entry.bar is None or entry.bar > last for entry in entries]
        recent = [entry for entry, is_new in zip(entries, is_recent, strict=True) if is_new]
        before = self.held[self.times.searchsorted(last)] if stored else 0 * self.held[0]
        factor, self.doubts = prices.after_splits(before, recent, self.bars_of)
        rows = slice(prices.first_new, None)
        real = factor * env.market.listed[rows] / env.market.multiplier
        new = {name: getattr(env.market.tables, name)[rows] * real for name in ("open", "close")}
        self._closes = np.vstack([prices.recorded(self.times[: -len(real) or None]), new["close"]])
        values = self._closes * env.market.multiplier
        transfers = self._money(books[is_transfer])
        transfers += (self._units(books[is_transfer]) * values).sum(1)
        flows = {name: self._money(books[books["kind"] == name]) for name in ACCRUALS}
        equity = pd.DataFrame(flows | {"transfers": transfers})
        equity.iloc[0] = 0.0
        equity["equity"] = self.cash + (self.held * values).sum(1)
        equity["gross"] = np.abs(self.held * values).sum(1)
        self._seen = _long(bars.times[rows], assets, env.market.listed[rows], **new)
        self.tables = {
            "equity": equity.assign(time=self.times),
            "positions": _long(self.times, assets, self.held != 0, quantity=self.held),
            "bars": pd.concat([stored["bars"], self._seen]) if stored else self._seen,
        }
        self._growth = growth_by_transfers(
            equity["equity"].to_numpy(), equity["transfers"].to_numpy()
        )

    @property
    def first_restated(self) -> pd.Timestamp | None:
        """The first recorded close whose equity has changed, if there is one."""
        if not self._stored:
            return None
        old, names = self._stored["equity"], ["equity", "gross", "transfers"]
        is_same = np.isclose(old[names], self.tables["equity"][names][: len(old)], 1e-9, 1e-9).all(
            1
        )
        return None if is_same.all() else self.times[int(is_same.argmin())]

    def rows(self) -> list[Rows]:
        """Return the rows that are new or have changed."""
        known = len(self._stored["equity"]) if self._stored else 0
        since = self.first_restated or (self.times[known] if known < len(self.times) else None)
        if since is None:
            return []
        tables = ((name, self.tables[name]) for name in ("equity", "positions"))
        changed = (Rows(k, f"time >= '{since}'", v[v["time"] >= since]) for k, v in tables)
        return [Rows("bars", "0", self._seen), *changed]

    def books_from(self, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the arguments of `BrokerSession.follow`, for the data's bars from `row` on."""
        market, times = self._env.market, self._env.bars.times[row:]
        own = self.times.searchsorted(times, "right") - 1
        units = self.held[own] * self._closes[own] * market.multiplier / market.tables.close[row:]
        return self.cash[own], units, np.where(self.times[own] == times, self._growth[own], 1.0)

    def highest_equity(self, time: pd.Timestamp) -> float:
        """Return the highest equity up to `time`, had its transfers been there all along."""
        scale = self._growth[self.times <= time].cumprod()
        return float((self.tables["equity"]["equity"][: len(scale)] / scale).max() * scale[-1])

    def _count(
        self, prices: TradedPrices, entries: Sequence[Booking], restates: bool
    ) -> dict[str, pd.Timestamp]:
        times, found = self._env.bars.times, {}
        for entry in entries:
            if entry.bar is None or prices.last is None or entry.bar > prices.last:
                row = int(prices.closed_at.searchsorted(entry.time, "right"))
                if not restates or entry.kind == "split":
                    row = max(row, prices.first_new)
                if row < len(times) or prices.first_new < len(times):
                    found[entry.id] = max(times[min(row, len(times) - 1)], self.times[0])
        return found

    def _money(self, books: pd.DataFrame) -> np.ndarray:
        return np.bincount(books["row"], books["amount"], len(self.times)).astype(float)

    def _units(self, books: pd.DataFrame) -> np.ndarray:
        units, own = np.zeros((len(self.times), len(self._env.bars.assets))), books["column"] >= 0
        np.add.at(units, (books["row"][own], books["column"][own]), books["quantity"][own])
        return units


def _long(
    times: pd.DatetimeIndex, assets: list[str], where: np.ndarray, **values: np.ndarray
) -> pd.DataFrame:
    row, column = np.nonzero(where)
    found = {name: table[row, column] for name, table in values.items()}
    return pd.DataFrame({"time": times[row], "asset": pd.Index(assets)[column], **found})


def growth_by_transfers(equity: np.ndarray, transfers: np.ndarray) -> np.ndarray:
    """Return each close's equity over what it would have been without that bar's transfers."""
    is_valid = (equity > 0) & (equity - transfers > 0)
    return np.divide(equity, equity - transfers, out=np.ones(len(equity)), where=is_valid)
