"""A broker account: taking the policy over the new bars, with the broker as the executor."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.envs import Orders, TradingEnv
from trl_trading.envs.blotter import ACCRUALS
from trl_trading.errors import UserError
from trl_trading.ledger import History, Kind, Ledger, State, Targets, types
from trl_trading.live import store
from trl_trading.live.books import TRANSFERS
from trl_trading.live.journal import AccountStore, Entry, OrderRecord
from trl_trading.live.orders import Decision
from trl_trading.live.session import TradingSession

RECORDED = ("bars", "decisions", "positions", "equity")
_HOLD = Targets(torch.zeros(()), Kind.HOLD)
_SPLIT = 0.2  # in logarithms; a larger re-adjustment of past prices is no dividend


class _BookedLedger(Ledger):
    """Fills nothing. It takes each close's cash and positions from the books, and marks them.

    Attributes:
        scale: `[row]`, by which the books are multiplied, so that a transfer is no return.
    """

    def __init__(self, ledger: Ledger, first: int, cash: np.ndarray, units: np.ndarray) -> None:
        simulated = ("payout", "delisted", "schedule", "accrual")
        unused = {name: getattr(ledger.market, name)[:0] for name in simulated}
        settings = {**ledger.settings, "on_margin": False}
        super().__init__(ledger.market._replace(**unused), settings, ledger.asset_settings)
        self.first, self.cash, self.units, self.scale = first, cash, units, np.ones(len(cash))

    def run(
        self, state: State, targets: Targets, bars: int, every: int = 1, record: bool = False
    ) -> tuple[State, History]:
        history = super().run(state, _HOLD, bars, bars, True)[1]
        for step in range(1, bars + 1):
            row, halted = int(state.bar) + 1 - self.first, state.halted
            position = state.position.new_tensor(self.units[None, row] * self.scale[row])
            cash = torch.full_like(state.cash, self.cash[row] * self.scale[row])
            equity = cash + (position * state.price).sum(-1, keepdim=True)
            booked = state._replace(cash=cash, position=position, equity=equity, halted=halted * 0)
            state, marked = super().run(booked, _HOLD, 1, 1, True)
            state = state._replace(halted=halted.where(halted > 0, state.halted))
            history.arrays.totals[:, step] = marked.arrays.totals[:, 1]
            history.arrays.totals[types.HALTED, step] = int(state.halted)
            history.arrays.holdings[:, step] = marked.arrays.holdings[:, 1]
        return state, history._replace(fills=history.fills[:0])


class BrokerSession(TradingSession):
    """A session whose fills are the broker's. Call `follow` before it trades.

    Attributes:
        latest: the last decision that counted, if it was made in this call.
    """

    latest: Decision | None = None

    def follow(self, cash: np.ndarray, units: np.ndarray, growth: np.ndarray) -> None:
        """Take the books of each close from the account's bar on.

        Args:
            growth: the factor by which that bar's transfers changed the equity.
        """
        self._booked = _BookedLedger(self.base.ledger, int(self.base.state.bar), cash, units)
        self._growth = growth

    def _decide(self, step: TensorDictBase) -> None:
        super()._decide(step)
        if self.places_orders:
            self.latest = self.decision()

    def _execute(self) -> TensorDictBase:
        base, row = self.base, int(self.base.state.bar)
        end = min(base.schedule.next_after(row), len(base.bars) - 1)
        return self._on_books(end - row, super()._execute)

    def _hold(self, orders: Orders, bars: int) -> None:
        self._on_books(bars, lambda: self.base.run(None, bars, bars))

    def _on_books(self, bars: int, move: Callable[[], Any]) -> Any:
        """Move on by `bars`, as if their transfers had been in the account all along."""
        base, booked, state = self.base, self._booked, self.base.state
        row = int(state.bar) - booked.first
        later = self._growth[row + 1 : row + bars + 1]
        booked.scale[row : row + bars + 1] = np.append(later[::-1].cumprod()[::-1], 1.0)
        if (scale := float(booked.scale[row])) != 1:
            money = ("cash", "position", "equity", "initial", "peak")
            base.adopt(state._replace(**{name: getattr(state, name) * scale for name in money}))
            for step in self.step, getattr(self, "_decided", self.step):
                state = base.state
                step.update({keys.CASH: state.cash, keys.EQUITY: state.equity})
                step.set(keys.POSITION, state.position)
        simulator, base.ledger = base.ledger, booked
        try:
            return move()
        finally:
            base.ledger = simulator


class BrokerUpdate:
    """Making one brings the policy to the newest bar, and writes nothing.

    Args:
        session: at the account's last decision, or at the newest bar for a new account.
        tables: those in `RECORDED`, as `store.read` gives them.
        close_time: gives the time in UTC at which a row of the bars closed.
        takes_over: whether the session's policy is new to the account.

    Attributes:
        tables: the same with the new bars, in real units at real prices.
        bars_of: by id, the bar that counts each entry that had none.
        doubts: where the data and the broker disagree about a split.
    """

    def __init__(
        self,
        session: BrokerSession,
        head: store.AccountHeader | None,
        tables: dict[str, pd.DataFrame],
        entries: Sequence[Entry],
        close_time: Callable[[int], pd.Timestamp],
        takes_over: bool = False,
    ) -> None:
        self.session, self.head, self.takes_over = session, head, takes_over
        self.env: TradingEnv = session.base
        self.bars = bars = session.base.bars
        self._start, newest = int(self.env.state.bar), len(bars) - 1
        self.first_new = int(bars.times.searchsorted(head.last, "right")) if head else newest
        new = range(self.first_new, newest + 1)
        self.bars_of = {
            each.id: bars.times[
                min(new.start + bisect_right(new, each.time, key=close_time), newest)
            ]
            for each in entries
            if each.bar is None and new
        }
        self.doubts = [
            f"{each.asset} has split since the newest bar"
            for each in entries
            if each.kind == "split" and each.quantity and not each.bar
            if each.time > close_time(newest)
        ]
        self._new_rows = self._book(entries, tables.get("bars"))
        self._trade()
        self._new_rows["decisions"] = self._decisions()
        self.tables = {
            name: pd.concat([tables[name], rows], ignore_index=True) if head else rows
            for name, rows in self._new_rows.items()
        }

    @property
    def new_bars(self) -> int:
        return len(self.bars) - self.first_new

    @property
    def decides(self) -> bool:
        """Whether there is a new decision, which takes the place of any earlier orders."""
        return bool(self.new_bars) and self.session.latest is not None

    def decision(self) -> Decision:
        """Return the account and its orders now, also for a decision on a bar that was missed."""
        state, orders = self.session.decision()
        if self.decides and (latest := self.session.latest) and latest[0].bar != state.bar:
            target = latest[0].position + latest[1].quantity
            orders = Orders((target - state.position) * (latest[1].quantity != 0))
        return state, orders

    def save(self, journal: AccountStore, terms: dict[str, Any], orders: list[OrderRecord]) -> None:
        """Record the new bars, the decision and its orders, all in one transaction."""
        counted = [each for each in journal.entries if each.id in self.bars_of]
        for each in counted:
            each.bar = self.bars_of[each.id]
        revision = (self.head.revision if self.head else 0) + 1
        head = store.AccountHeader(revision, terms, self.bars.times[-1], self._snapshot)
        rows = [(name, "0", table) for name, table in self._new_rows.items()]
        store.write(journal.path, head, rows, lambda db: journal.write(db, *counted, *orders))
        journal.orders += orders

    def _book(self, entries: Sequence[Entry], seen: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
        """Sum the entries up to each close, give that to the session, and return the new rows."""
        market, rows = self.env.market, np.arange(self._start, len(self.bars))
        times, assets = self.bars.times[rows], list(self.bars.assets)
        sums = {name: np.zeros(len(rows)) for name in ("cash", "transfers", *ACCRUALS)}
        changes = {name: np.zeros((len(rows), len(assets))) for name in ("all", "in", "split")}
        largest, columns = np.zeros(len(assets)), {name: i for i, name in enumerate(assets)}
        counted = [(e, bar) for e in entries if (bar := e.bar or self.bars_of.get(e.id))]
        places = times.searchsorted(pd.DatetimeIndex([bar for _, bar in counted]))
        for (each, _), row in zip(counted, places, strict=True):
            is_transfer = each.kind in TRANSFERS
            sums["cash"][row] += each.amount
            if is_transfer or each.kind in ACCRUALS:
                sums["transfers" if is_transfer else each.kind][row] += each.amount
            if (column := columns.get(each.asset)) is not None:
                changes["all"][row, column] += each.quantity
                changes["in"][row, column] += each.quantity * is_transfer
                changes["split"][row, column] += each.quantity * (
                    each.kind == "split" and not each.bar
                )
                largest[column] = max(largest[column], abs(each.quantity))
        cash, held = sums.pop("cash").cumsum(), changes["all"].cumsum(0)
        held[np.abs(held) <= 1e-11 * largest] = 0.0
        if (unpriced := (held[-1] != 0) & ~market.listed[-1]).any():
            name = assets[unpriced.argmax()]
            raise UserError(f"The account holds {name}, for which the data has no price. Add it.")
        factor = self._real_over_adjusted(rows, seen, held, changes["split"])
        values = market.tables.close[rows] * factor * market.listed[rows]
        equity = cash + (held * values).sum(1)
        sums["transfers"] += (changes["in"] * values).sum(1)
        sums["transfers"][0] = 0.0
        self._books = (cash, held * factor, growth_by_transfers(equity, sums["transfers"]))
        gross = np.abs(held * values).sum(1)
        table = pd.DataFrame({"time": times, "equity": equity, "gross": gross, **sums})
        if self.head is None:
            table[list(ACCRUALS)] = 0.0
        long = pd.DataFrame({"time": times.repeat(len(assets)), "asset": assets * len(rows)})
        prices = {
            name: (getattr(market.tables, name)[rows] * factor / market.multiplier).ravel()
            for name in ("open", "close")
        }
        found = {
            "equity": table,
            "positions": long.assign(quantity=held.ravel())[held.ravel() != 0],
            "bars": long.assign(**prices)[market.listed[rows].ravel()],
        }
        return {k: v[v["time"] > self.head.last] if self.head else v for k, v in found.items()}

    def _real_over_adjusted(
        self, rows: np.ndarray, seen: pd.DataFrame | None, held: np.ndarray, splits: np.ndarray
    ) -> np.ndarray:
        """Return `[row, asset]`: the price that was really paid on a bar, over the data's."""
        bars, market = self.bars, self.env.market
        factor = 1 / market.adjustment[rows]
        if seen is None or not (old := self.first_new - self._start):
            return factor
        closes = seen[seen["time"] >= bars.times[rows[0]]].pivot(index="time", columns="asset")
        closes = closes["close"].reindex(index=bars.times[rows[:old]], columns=list(bars.assets))
        then = closes.to_numpy() * market.multiplier / market.tables.close[rows[:old]]
        restated = np.nan_to_num(then[-1] / factor[old - 1], nan=1.0)
        has_split = (splits != 0).cumsum(0) > 0
        # The vendor has restated the bars before a split, which were traded at the old prices.
        factor = factor * np.where(has_split[-1] & ~has_split, restated, 1.0)
        factor[:old] = np.where(np.isnan(then), factor[:old], then)
        is_alone = (np.abs(np.log(restated)) > _SPLIT) & ~has_split[-1] & (held[old - 1] != 0)
        for index in np.flatnonzero(is_alone & market.listed[rows[old - 1]]):
            self.doubts.append(
                f"the past prices of {bars.assets[index]} were divided by {restated[index]:.4g}, "
                "but the broker shows no split"
            )
        return factor

    def _trade(self) -> None:
        session, head, market = self.session, self.head, self.env.market
        session.follow(*self._books)
        if head is None:
            cash, position = (market.tensor(each[:1]) for each in self._books[:2])
            session.open_with(cash.unsqueeze(0), position)
        else:
            assets = list(self.bars.assets)
            snapshot = head.snapshot.on_assets(head.metadata["assets"], assets)
            ratios = market.tables.close[self._start] / _array(snapshot.tensors["state/price"])
            ratios = np.where(np.abs(ratios - 1) > 1e-12, ratios, 1.0)
            if self.takes_over:
                session.take_over(snapshot, ratios, np.zeros(len(assets)), np.zeros(len(assets)))
            else:
                session.restore(snapshot, ratios, np.zeros(len(assets)))
        self._snapshot = session.snapshot()
        for is_last in session.advance():
            if is_last:
                self._snapshot = session.snapshot()

    def _decisions(self) -> pd.DataFrame:
        state, orders = self.decision()
        target = state._replace(position=state.position + orders.quantity).weights
        table = {
            "time": self.bars.times[-1],
            "asset": list(self.bars.assets),
            "quantity": _array(orders.quantity) * self.env.market.adjustment[-1],
            "target_weight": _array(target),
        }
        return pd.DataFrame(table)[: len(self.bars.assets) * self.decides]


def growth_by_transfers(equity: np.ndarray, transfers: np.ndarray) -> np.ndarray:
    """Return each close's equity over what it would have been without that bar's transfers."""
    is_valid = (equity > 0) & (equity - transfers > 0)
    return np.divide(equity, equity - transfers, out=np.ones(len(equity)), where=is_valid)


def _array(account: Tensor) -> np.ndarray:
    return account.numpy(force=True).reshape(-1)
