"""Sending orders exactly once, and in the right order.

An order is recorded before it is sent, and marked "sending" until the broker's answer is recorded.
An order with that mark is looked up, and is sent again only if the broker has not had it by the end
of the grace period.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trl_trading.errors import UserError
from trl_trading.live import connection
from trl_trading.live.brokers.base import Balance, Order, OrderRejected, OrderStatus
from trl_trading.live.connection import PAUSES, BrokerError, Connection
from trl_trading.live.store import UNFINISHED, UNSENT, AccountStore, OrderRecord

# Sets the `quantity` and `cost_rate` of waiting orders, given the balance and the orders under way.
Resize = Callable[[list[OrderRecord], Balance, list[OrderRecord]], None]
_CANCEL_SECONDS = 10.0
_LONGEST_POLL = 2.0
# Brokers check funds at the ask. A purchase that they refuse for that is cut by these in turn.
_CUTS = (0.005, 0.02, 0.05)


def client_id(*decision: object) -> str:
    """Derive an order's id from what identifies it. Every exchange takes 32 letters and digits."""
    return "trl" + hashlib.sha256("\n".join(map(str, decision)).encode()).hexdigest()[:29]


class OrderManager:
    """Moves an account's orders on, and records each step before it takes the next.

    Args:
        give_up: take an order that the broker has lost, or will not cancel, for canceled.

    Attributes:
        sent, ended: the orders that this call has sent, and those that it saw come to an end.
    """

    def __init__(self, connection: Connection, store: AccountStore, give_up: bool = False) -> None:
        self.connection, self.store, self.give_up = connection, store, give_up
        self.sent: list[OrderRecord] = []
        self.ended: list[OrderRecord] = []

    def refresh(self) -> None:
        """Look up every order that is in doubt, and then every open one."""
        opened = self.store.with_status("open")
        for order in self.store.with_status("sending"):
            self._resolve(order)
        for order in opened:
            self._poll(order)

    def cancel(self, orders: Sequence[OrderRecord], why: str) -> None:
        """End these orders, and return once none of them can fill any more."""
        for order in orders:
            if order.status in UNSENT:
                self._end(order, "canceled", f"not sent, because {why}")
            elif order.status == "open":
                order.reason = why
                self.connection.cancel(_request(order))
        for order in self._await(orders, _CANCEL_SECONDS):
            if not self.give_up:
                raise UserError(
                    f"The broker has not yet canceled the order for {order.asset} "
                    f"({order.broker_id}), so no new one is sent. Run this again later or, if it "
                    "can no longer fill, once with accept=true."
                )
            self._end(order, "canceled", "given up with accept=true")

    def send(self, balance: Balance, resize: Resize, wait: float, cash_buffer: float = 0.0) -> None:
        """Send what reduces a position, and then as much of the rest as can go by now.

        Args:
            wait: the seconds to wait for the first orders to fill, where others depend on them.
            cash_buffer: the fraction of the broker's buying power to leave unused.
        """
        for order in self._pending(opening=False):
            if order.leg == "flatten":  # the fees of earlier sales may have come out of it
                balance = self.connection.balance()
            if order.quantity * balance.positions.get(order.asset, 0.0) >= 0:
                self._end(order, "skipped", "the position has gone")
                continue
            self._cut_to_position(order, balance)
            self._send(order, balance)
        if self.store.with_status("waiting") and not self.store.is_halted:
            self._release(resize, wait)
        self._send_openings(cash_buffer)

    def _release(self, resize: Resize, wait: float) -> None:
        """Size the waiting orders, and let those go that depend on no unfilled order."""
        store, is_watched = self.store, self.connection.broker.reports_fills
        self._await([each for each in store.with_status("open") if each.leg != "open"], wait)
        balance = self._steady_balance()
        working = store.with_status("open", "pending")
        closing = {each.asset for each in working if each.leg != "open"}
        reverses = {
            each.asset
            for each in store.with_status("waiting")
            if each.wanted * balance.positions.get(each.asset, 0.0) < 0
        }
        for order in store.with_status("waiting"):
            if order.asset in reverses - closing:
                self._end(order, "canceled", "not sent, because the old position did not close")
        if not (waiting := store.with_status("waiting")):
            return
        resize(waiting, balance, working)
        ready = [each for each in waiting if not (is_watched and each.asset in reverses)]
        if closing and is_watched:
            power = balance.buying_power
            if power is None:  # cash that backs a short position buys nothing
                is_short = any(each < 0 for each in balance.positions.values())
                power = 0.0 if is_short else balance.cash
            if sum(map(self._outlay, ready)) > power:
                ready = []
        for order in ready:
            order.status = "pending"
        store.save(*waiting)

    def _send_openings(self, cash_buffer: float) -> None:
        """Send short sales and then purchases, each within the broker's buying power."""
        balance, power = None, 0.0
        for order in self._pending(opening=True):
            if balance is None or self._outlay(order) > 0.9 * power:
                balance = self.connection.balance()
                power = math.inf if balance.buying_power is None else balance.buying_power
                power = max(power * (1 - cash_buffer), 0.0)
            if (outlay := self._outlay(order)) > power * (1 + 1e-9):
                self._cut_to_funds(order, power / outlay, balance)
            self._send(order, balance)
            power -= self._outlay(order)

    def _pending(self, opening: bool) -> Iterator[OrderRecord]:
        """Yield the pending orders once, sales first, and then the parts that were split off."""
        tried: set[str] = set()
        while orders := [
            order
            for order in self.store.with_status("pending")
            if (order.leg == "open") == opening and order.id not in tried
        ]:
            tried.update(order.id for order in orders)
            yield from sorted(orders, key=lambda order: order.quantity > 0)

    def _outlay(self, order: OrderRecord) -> float:
        broker = self.connection.broker
        multiplier = self.store.facts["setup"]["multipliers"][order.asset]
        margin = broker.short_margin if order.quantity < 0 else broker.purchase_margin
        return abs(order.quantity) * order.price * multiplier * (margin + order.cost_rate)

    def _rounded(self, order: OrderRecord, quantity: float, balance: Balance) -> float:
        held = balance.positions.get(order.asset, 0.0)
        return self.connection.round_quantity(order.asset, quantity, order.price or math.inf, held)

    def _cut_to_position(self, order: OrderRecord, balance: Balance) -> None:
        """Close no more than is held, since some may have been traded by hand or paid as a fee."""
        held = balance.positions.get(order.asset, 0.0)
        if abs(order.quantity) > abs(held) * (1 - 1e-12):
            order.quantity = self._rounded(order, -held, balance)

    def _cut_to_funds(self, order: OrderRecord, share: float, balance: Balance) -> None:
        size = order.quantity * share
        is_whole = order.quantity.is_integer() and order.wanted.is_integer() and abs(size) >= 1
        order.quantity = self._rounded(order, math.trunc(size) if is_whole else size, balance)
        order.reason = "cut to the broker's buying power"

    def _send(self, order: OrderRecord, balance: Balance) -> None:
        """Send an order, and a smaller one in its place if the balance explains a refusal."""
        self._split(order, balance)
        for cut in (*_CUTS, None):
            try:
                return self._submit(order)
            except OrderRejected as error:
                refused, balance = order.quantity, self.connection.balance()
                power, outlay = balance.buying_power, self._outlay(order)
                if cut and order.leg != "open":
                    self._cut_to_position(order, balance)
                elif cut and power is not None and outlay > 0.9 * power > 0:
                    self._cut_to_funds(order, min(power / outlay, 1) * (1 - cut), balance)
                if not 0 < order.quantity / refused < 1:
                    order.quantity = refused
                    return self._end(order, "rejected", str(error))

    def _split(self, order: OrderRecord, balance: Balance) -> None:
        """Leave what is over the broker's largest size to another order."""
        most = self.connection.max_quantity(order.asset, order.price)
        if (parts := math.ceil(abs(order.quantity) / most)) < 2:
            return
        if size := self._rounded(order, order.quantity / parts, balance):
            left = self._rounded(order, (order.quantity - size) * (1 + 1e-13), balance)
            rest = replace(order, id=client_id(order.id), wanted=order.wanted - size, quantity=left)
            order.wanted = order.quantity = size
            self.store.save(order, rest)
            self.store.orders.append(rest)

    def _submit(self, order: OrderRecord) -> None:
        """Get an order to the broker exactly once, or raise `OrderRejected`."""
        failure = None
        for seconds in (0.0, *PAUSES):
            connection.pause(seconds)
            if order.leg != "flatten" and self.store.is_halted:
                return
            # Also the first time: the account's file may have been restored from an older copy.
            if (found := self.connection.find_order(_request(order))) is not None:
                return self._update(order, found)
            if not order.quantity:
                return self._end(order, "skipped", order.reason or "too small for the broker")
            order.status = "sending"
            self.store.save(order)
            try:
                found = self.connection.submit(_request(order))
            except OrderRejected:  # as a repeated id is too
                if (found := self.connection.find_order(_request(order))) is None:
                    raise
            except BrokerError as error:
                failure = error
                self._resolve(order)
                if order.status == "pending":
                    continue
            self.sent.append(order)
            return self._update(order, found) if found else None
        assert failure is not None
        raise failure

    def _resolve(self, order: OrderRecord) -> None:
        """Find out whether an order in doubt has arrived. If not, it is pending again."""
        if (found := self.connection.find_order(_request(order))) is None:
            connection.pause(self.connection.broker.grace_period)
            found = self.connection.find_order(_request(order))
        if found is not None:
            return self._update(order, found)
        order.status = "pending"
        self.store.save(order)

    def _poll(self, order: OrderRecord) -> None:
        if (found := self.connection.find_order(_request(order))) is None:
            connection.pause(self.connection.broker.grace_period)
            found = self.connection.find_order(_request(order))
        if found is not None:
            return self._update(order, found)
        if not self.give_up:
            raise UserError(
                f"The broker took the order for {order.asset} ({order.broker_id}), but no longer "
                "knows it. Check the account. To take it for canceled, run this once with "
                "accept=true."
            )
        self._end(order, "canceled", "given up with accept=true")

    def _await(self, orders: Sequence[OrderRecord], seconds: float) -> list[OrderRecord]:
        """Poll these orders until they have ended, or for `seconds`. Return the open ones."""
        interval = 0.1
        while True:
            for order in orders:
                if order.status == "open":
                    self._poll(order)
            orders = [each for each in orders if each.status == "open"]
            if not orders or seconds <= 0 or not self.connection.broker.reports_fills:
                return orders
            connection.pause(min(interval, seconds))
            seconds, interval = seconds - interval, min(2 * interval, _LONGEST_POLL)

    def _steady_balance(self) -> Balance:
        """Return a balance that holds just the fills that the orders show."""
        for _ in PAUSES:
            before, balance = (
                [each.filled for each in self.store.orders],
                self.connection.balance(),
            )
            self.refresh()
            if before == [each.filled for each in self.store.orders]:
                break
        return balance

    def _update(self, order: OrderRecord, found: OrderStatus) -> None:
        before = dict(vars(order))
        order.status, order.broker_id = found.status, found.id
        order.filled = math.copysign(found.filled, order.wanted) + 0.0
        order.fill_price = found.price
        if vars(order) != before:
            self.store.save(order)
        if order.status not in UNFINISHED:
            self.ended.append(order)

    def _end(self, order: OrderRecord, status: str, why: str) -> None:
        order.status, order.reason = status, why
        self.store.save(order)
        self.ended.append(order)


def _request(order: OrderRecord) -> Order:
    reduces, known = order.leg != "open", order.broker_id or None
    return Order(
        order.id,
        order.asset,
        order.quantity,
        reduces,
        order.closed_at,
        known,
        order.limit_price or None,
    )
