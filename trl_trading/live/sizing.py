"""From a decision to orders in real units. The ledger sizes them, at the latest prices."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trl_trading.envs import Orders, TradingEnv
from trl_trading.envs.account import per_asset
from trl_trading.envs.blotter import reason_names, without_noise
from trl_trading.ledger import Kind, Ledger, Reason, State, Targets
from trl_trading.ledger.types import FILL_COLUMNS, MarketTables
from trl_trading.live.brokers.base import Balance
from trl_trading.live.connection import Connection
from trl_trading.live.order_manager import client_id
from trl_trading.live.session import Decision
from trl_trading.live.store import OrderRecord


class OrderSizer:
    """Sizes orders after the newest bar of `env`, in real units.

    Args:
        cash_buffer: for a broker who gives no buying power, the fraction of it to leave unused.
            None leaves enough for the orders to fill whole after a rise overnight.

    Attributes:
        closes: the real last close of each asset that has one.
        prices: the same, or the broker's `quotes` where it has them.
    """

    def __init__(
        self,
        env: TradingEnv,
        connection: Connection,
        quotes: Mapping[str, float],
        cash_buffer: float | None = 0.0,
    ) -> None:
        self.env, self.connection, self.assets = env, connection, list(env.bars.assets)
        row, market = len(env.bars) - 1, env.market
        self._real = market.adjustment[row]
        closes = market.tables.close[row] / market.multiplier / self._real
        listed = zip(self.assets, closes.tolist(), market.listed[row], strict=True)
        self.closes = {asset: close for asset, close, is_listed in listed if is_listed}
        self.prices = self.closes | dict(quotes)
        self._values = self._by_asset(self.prices, 1.0) * market.multiplier
        self._cash_buffer = cash_buffer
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
        limits: np.ndarray,
    ) -> list[OrderRecord]:
        """Turn a decision's `[asset]` adjusted units into orders, of which none crosses zero.

        Args:
            decision: the policy's digest, the bar, and when that closed.
            limits: each asset's limit price; 0 for a market order.
        """
        held = self._by_asset(balance.positions)
        order_qty = quantity * self._real
        order_qty = np.where(np.abs(order_qty + held) <= 1e-9 * np.abs(held), -held, order_qty)
        equity = self._spendable(self.equity(balance), held, order_qty)
        fill = self._estimate(equity, held, order_qty, int(state.halted))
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
                if limits[index]:
                    is_purchase = bool(wanted[index] > 0)
                    order.limit_price = self.connection.round_price(
                        asset, float(limits[index]), is_purchase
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
        fill = self._estimate(self._spendable(equity, held, wanted), held, wanted, None)
        for order in waiting:
            index = self.assets.index(order.asset)
            self._size(order, fill.quantity[index], fill, held[index])

    def _spendable(self, equity: float, held: np.ndarray, orders: np.ndarray) -> float:
        """Return the equity, less what backs the buying power that is to stay unused."""
        closing = orders.clip(np.minimum(-held, 0), np.maximum(-held, 0))
        opening = np.abs(orders - closing) * self._values
        if (buffer := self._cash_buffer) == 0 or not opening.any():
            return equity
        if buffer is None:  # three deviations of the move from a close to the next first price
            tables = self.env.market.tables
            close, first = tables.close[-61:], tables.open[-60:]
            first = np.where(self.env.market.has_opens[-60:], first, close[-60:])
            moves = first[1 - len(close) :] / close[:-1] - 1 if len(close) > 1 else 0 * close
            rises = (3 * np.sqrt(np.nanmean(moves**2, 0))).clip(0.02, 0.15)
            buffer = 1 - 1 / (1 + float(np.average(rises, weights=opening)))
        power = equity - np.abs(held + closing) @ self._values / self.env.account.leverage
        return float(equity - buffer * max(power, 0.0))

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
        self, equity: float, held: np.ndarray, order_qty: np.ndarray, halted: int | None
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
        targets = Targets(torch.tensor(order_qty[None]), Kind.UNITS)
        log = (
            Ledger(market, settings, self._ledger.asset_settings)
            .step(state, targets, True)[1]
            .fills
        )
        return SimpleNamespace(**dict(zip(FILL_COLUMNS, log[log[:, 1].argsort()].T, strict=True)))

    def _by_asset(self, values: Mapping[str, float], rest: float = 0.0) -> np.ndarray:
        return np.array([values.get(asset, rest) for asset in self.assets], float)


def order_sheet(env: TradingEnv, decisions: Sequence[Decision]) -> pd.DataFrame:
    """Return a row for each decision and asset. Fills are estimated at the deciding close."""
    states, placed = zip(*decisions, strict=True)
    state = State(*map(_joined, zip(*states, strict=True)))  # type: ignore[arg-type]
    shape = states[0].position.shape
    orders = Orders(*(_joined(field, shape) for field in zip(*placed, strict=True)))  # type: ignore[arg-type]
    rows = state.bar.numpy()
    real = torch.from_numpy(env.market.adjustment[rows])
    state = state._replace(position=state.position * real, price=state.price / real)
    orders = orders._replace(quantity=orders.quantity * real)
    at_rows = state._replace(bar=torch.arange(len(rows)))
    log = previewer(env.ledger, rows, real.numpy()).step(at_rows, orders.targets(), True)[1].fills
    log = log[np.lexsort((log[:, 1], log[:, 0]))].T.reshape(-1, *real.shape)
    fill = SimpleNamespace(**dict(zip(FILL_COLUMNS, log, strict=True)))
    traded = fill.quantity if env.scheme.whole_shares else fill.ordered
    target = state._replace(position=state.position + torch.from_numpy(traded)).weights
    held = state.position.numpy()
    price = state.price.numpy() / env.market.multiplier
    columns = {
        "quantity": fill.quantity,
        "target_weight": (target if env.account.short else target.clamp_min(0)).numpy(),
        "weight": state.weights.numpy(),
        "held": held,
        "price": np.where(env.market.listed[rows], env.bars.quoted(price, rows), np.nan),
        "cost": fill.cost,
    }
    for name in "stop", "take":
        if (level := getattr(orders, name)) is not None:
            # A position that has none, such as a starting holding, gets it without a trade.
            is_bare = (getattr(state, name).numpy() == 0) & (held != 0) & (level.numpy() > 0)
            columns[name] = np.where((fill.quantity != 0) | is_bare, level, np.nan)
    if env.account.order_type == "limit":
        own = (
            0.0
            if orders.limit is None
            else orders.limit.numpy() / real.numpy() / env.market.multiplier
        )
        side, ticks = np.sign(fill.quantity), np.array([_ticks(env, row) for row in rows])
        limit = np.where(own > 0, own, price * (1 - side * env.account.limit_offset))
        limit = side * np.floor(side * limit / ticks + 1e-6) * ticks  # to the passive side
        columns["limit_price"] = np.where(
            (side != 0) & (fill.reason < Reason.STOP_LOSS), limit, np.nan
        )
    reasons = np.where(env.market.tables.live[rows], fill.reason, Reason.NO_PRICE)
    return pd.DataFrame(
        {
            "decided_at": np.repeat([env.bars.label(row) for row in rows], shape[1]),
            "asset": np.tile(env.bars.assets, len(rows)),
            **{name: without_noise(values.ravel()) + 0.0 for name, values in columns.items()},
            "reason": reason_names(reasons.ravel().astype(int)),
        }
    )


def _ticks(env: TradingEnv, row: int) -> np.ndarray:
    """Return each asset's `tick_size`, or else the last decimal place of its recent real closes."""
    if env.account.tick_size:
        return np.array(per_asset("tick_size", env.account.tick_size, env.bars))
    rows, market = slice(max(row - 50, 0), row + 1), env.market
    closes = (market.tables.close[rows] / market.multiplier / market.adjustment[rows])[..., None]
    steps = 10.0 ** -np.arange(2, 13)
    fits = (np.abs(closes - np.round(closes / steps) * steps) <= 2e-7 * closes).mean(0) >= 0.8
    return steps[fits.argmax(1)]


def _joined(parts: Sequence[Tensor | None], shape: torch.Size | None = None) -> Tensor | None:
    """Concatenate on the CPU, with zeros for the parts that are None, unless all are."""
    if (some := next((each for each in parts if each is not None), None)) is None:
        return None
    filled = (torch.zeros_like(some) if each is None else each for each in parts)
    return torch.cat([each if shape is None else each.expand(shape) for each in filled]).cpu()


def previewer(ledger: Ledger, rows: np.ndarray, real: np.ndarray) -> Ledger:
    """Return a ledger of these rows alone, that fills at the close and logs every order.

    It counts in real shares. It has no volume cap, because the next bar's volume is not known yet.
    """
    rows, real = np.append(rows, rows[-1]), np.vstack([real, real[-1]])  # a step needs a next bar
    market = MarketTables(*(table[rows] if len(table) else table for table in ledger.market))
    market = market._replace(lots=market.lots[:0], payout=market.payout[:0])
    if len(market.volume):
        market = market._replace(volume=real * np.where(market.volume > 0, market.volume, np.inf))
    changes = {
        "max_volume_share": np.inf,
        "fills_at_close": True,
        "dry_run": True,
        "has_limits": False,
    }
    return Ledger(market, {**ledger.settings, **changes}, ledger.asset_settings)
