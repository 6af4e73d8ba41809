"""From a decision to a broker's orders. The ledger sizes them, at the broker's latest prices."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

from trl_trading.envs import TradingEnv
from trl_trading.ledger import Kind, Ledger, Reason, State, Targets
from trl_trading.ledger.types import FILL_COLUMNS
from trl_trading.live.brokers.base import Balance
from trl_trading.live.connection import Connection
from trl_trading.live.execution import client_id
from trl_trading.live.journal import OrderRecord
from trl_trading.live.orders import previewer


class OrderSizer:
    """Sizes orders after the newest bar of `env`, in real units.

    Attributes:
        closes: the real last close of each asset that has one.
        prices: the same, or the broker's `quotes` where it has them.
    """

    def __init__(
        self, env: TradingEnv, connection: Connection, quotes: Mapping[str, float]
    ) -> None:
        self.env, self.connection, self.assets = env, connection, list(env.bars.assets)
        row, market = len(env.bars) - 1, env.market
        self._real = market.adjustment[row]
        closes = market.tables.close[row] / market.multiplier / self._real
        listed = zip(self.assets, closes.tolist(), market.listed[row], strict=True)
        self.closes = {asset: close for asset, close, is_listed in listed if is_listed}
        self.prices = self.closes | dict(quotes)
        self._values = self._by_asset(self.prices, 1.0) * market.multiplier
        self._ledger = previewer(env.ledger, np.array([row]), self._real[None])

    def equity(self, balance: Balance) -> float:
        return balance.cash + float(self._by_asset(balance.positions) @ self._values)

    def value(self, asset: str, quantity: float) -> float:
        return quantity * float(self._values[self.assets.index(asset)])

    def plan(
        self,
        state: State,
        quantity: np.ndarray,
        balance: Balance,
        decision: tuple[str, pd.Timestamp, pd.Timestamp],
    ) -> list[OrderRecord]:
        """Turn a decision's `[asset]` adjusted units into orders, of which none crosses zero.

        Args:
            decision: the policy's digest, the bar, and when that closed.
        """
        held = self._by_asset(balance.positions)
        asked = quantity * self._real
        asked = np.where(np.abs(asked + held) <= 1e-9 * np.abs(held), -held, asked)
        fill = self._estimate(self.equity(balance), held, asked, int(state.halted))
        # More cash may be at hand by the time that an order for a new position is sent.
        is_rationed = np.isin(fill.reason, (Reason.CASH, Reason.LEVERAGE))
        closing = fill.quantity.clip(np.minimum(-held, 0), np.maximum(-held, 0))
        opening = np.where(is_rationed, fill.ordered, fill.quantity) - closing
        opening[(opening * held < 0) & (closing != -held)] = 0.0
        policy, time, closed_at = decision
        orders = []
        for leg, wanted, sizes in (
            ("close", closing, closing),
            ("open", opening, fill.quantity - closing),
        ):
            for index in np.flatnonzero(wanted):
                asset = self.assets[index]
                order = OrderRecord(
                    client_id(policy, time, asset, leg),
                    *(time, closed_at, asset, leg, float(wanted[index])),  # type: ignore[arg-type]
                    quantity=0.0,
                    price=0.0,
                    cost_rate=0.0,
                    status="pending" if leg == "close" else "waiting",
                )
                position = held[index] + closing[index] * (leg == "open")
                self._size(order, sizes[index], fill, position)
                if leg == "close" and not order.quantity:
                    order.status, order.reason = "skipped", "too small for the broker"
                orders.append(order)
        return orders

    def resize(
        self, waiting: list[OrderRecord], balance: Balance, working: list[OrderRecord]
    ) -> None:
        """Cut the waiting orders to the cash and leverage that are left once `working` fill."""
        equity, held = self.equity(balance), self._by_asset(balance.positions)
        for order in working:
            left, index = order.quantity - order.filled, self.assets.index(order.asset)
            equity -= abs(self.value(order.asset, left)) * order.cost_rate
            held[index] = 0.0 if abs(held[index] + left) < 1e-9 * abs(left) else held[index] + left
        wanted = self._by_asset({each.asset: each.wanted for each in waiting})
        fill = self._estimate(equity, held, wanted, None)
        for order in waiting:
            index = self.assets.index(order.asset)
            self._size(order, fill.quantity[index], fill, held[index])

    def _size(self, order: OrderRecord, size: float, fill: SimpleNamespace, held: float) -> None:
        index, order.price = self.assets.index(order.asset), self.prices[order.asset]
        value = abs(self.value(order.asset, fill.quantity[index]))
        order.cost_rate = float(fill.cost[index] / value) if value else 0.0
        order.quantity = self.connection.round_quantity(
            order.asset, float(size), order.price, float(held)
        )
        reason = Reason(int(fill.reason[index]))
        order.reason = "" if reason == Reason.ORDER else reason.name.lower()

    def _estimate(
        self, equity: float, held: np.ndarray, asked: np.ndarray, halted: int | None
    ) -> SimpleNamespace:
        """Fill orders in the ledger at `prices`. Return its log, with a value for each asset.

        Args:
            halted: the account's. With None, the rules and the band have had their say already.
        """
        market, settings = self._ledger.market, {**self._ledger.settings, "on_margin": False}
        market = market._replace(
            **dict.fromkeys(("open", "high", "low", "close"), np.tile(self._values, (2, 1))),
            delisted=market.delisted[:0],
            accrual=market.accrual[:0],
        )
        if halted is None:
            market = market._replace(schedule=market.schedule[:0])
            settings["no_trade_band"] = 0.0
        position, price = (torch.tensor(each[None]) for each in (held, self._values))
        worth, bar = (
            torch.tensor([[equity]], dtype=torch.float64),
            torch.zeros(1, dtype=torch.int64),
        )
        cash, tradable = worth - position @ price.T, self.env.market.tradable[-1:].cpu()
        books = (cash, position, price, tradable, worth, worth, worth)
        state = State(bar, bar + 1, *books, torch.tensor([[halted or 0]]))
        targets = Targets(torch.tensor(asked[None]), Kind.UNITS)
        log = (
            Ledger(market, settings, self._ledger.asset_settings)
            .step(state, targets, True)[1]
            .fills
        )
        return SimpleNamespace(**dict(zip(FILL_COLUMNS, log[log[:, 1].argsort()].T, strict=True)))

    def _by_asset(self, values: Mapping[str, float], rest: float = 0.0) -> np.ndarray:
        return np.array([values.get(asset, rest) for asset in self.assets], float)
