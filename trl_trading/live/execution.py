"""Sending orders exactly once, and in the right order.

An order is recorded before it is sent, and marked "sending" until the broker's answer is recorded.
An order with that mark is looked up, and is sent again only if the broker has not had it by the end
of the grace period.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

from trl_trading.errors import UserError
from trl_trading.live import connection
from trl_trading.live.brokers.base import Balance, OrderRejected, OrderStatus
from trl_trading.live.connection import PAUSES, BrokerError, Connection
from trl_trading.live.journal import UNFINISHED, UNSENT, AccountStore, OrderRecord

# Sets the `quantity` and `cost_rate` of waiting orders, given the balance and the orders under way.
Resize = Callable[[list[OrderRecord], Balance, list[OrderRecord]], None]
_CANCEL_SECONDS = 10.0
_LONGEST_POLL = 2.0


def client_id(*decision: object) -> str:
    """Derive an order's id from what identifies it. Every exchange takes 32 letters and digits."""
    return "trl" + hashlib.sha256("\n".join(map(str, decision)).encode()).hexdigest()[:29]


class OrderManager:
    """Moves the journal's orders on, and records each step before it takes the next.

    Args:
        give_up: take an order that the broker has lost, or will not cancel, for canceled.

    Attributes:
        sent, ended: the orders that this call has sent, and those that it saw come to an end.
    """

    def __init__(
        self, connection: Connection, journal: AccountStore, give_up: bool = False
    ) -> None:
        self.connection, self.journal, self.give_up = connection, journal, give_up
        self.sent: list[OrderRecord] = []
        self.ended: list[OrderRecord] = []

    def refresh(self) -> None:
        """Look up every order that is in doubt, and then every open one."""
        opened = self.journal.with_status("open")
        for order in self.journal.with_status("sending"):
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
                self.connection.cancel(order.order)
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
        pending = [each for each in self.journal.with_status("pending") if each.leg != "open"]
        for order in sorted(pending, key=lambda each: each.quantity > 0):
            held = balance.positions.get(order.asset, 0.0)
            if order.quantity * held >= 0:
                self._end(order, "skipped", "the position has gone")
                continue
            if abs(order.quantity) > abs(held) * (1 + 1e-9):  # some was traded by hand since
                order.quantity = self.connection.round_quantity(
                    order.asset, -held, order.price, held
                )
            self._send(order)
        if self.journal.with_status("waiting") and not self.journal.is_halted:
            self._release(resize, wait)
        self._send_openings(cash_buffer)

    def _release(self, resize: Resize, wait: float) -> None:
        """Size the waiting orders, and let those go that depend on no unfilled order."""
        journal, is_watched = self.journal, self.connection.broker.reports_fills
        self._await([each for each in journal.with_status("open") if each.leg != "open"], wait)
        balance = self._steady_balance()
        working = journal.with_status("open", "pending")
        closing = {each.asset for each in working if each.leg != "open"}
        reverses = {
            each.asset
            for each in journal.with_status("waiting")
            if each.wanted * balance.positions.get(each.asset, 0.0) < 0
        }
        for order in journal.with_status("waiting"):
            if order.asset in reverses - closing:
                self._end(order, "canceled", "not sent, because the old position did not close")
        if not (waiting := journal.with_status("waiting")):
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
        journal.save(*waiting)

    def _send_openings(self, cash_buffer: float) -> None:
        """Send short sales and then purchases, each within the broker's buying power."""
        pending = [each for each in self.journal.with_status("pending") if each.leg == "open"]
        balance, power = None, 0.0
        for order in sorted(pending, key=lambda each: each.quantity > 0):
            if balance is None or self._outlay(order) > 0.9 * power:
                balance = self.connection.balance()
                power = math.inf if balance.buying_power is None else balance.buying_power
                power = max(power * (1 - cash_buffer), 0.0)
            if (outlay := self._outlay(order)) > power * (1 + 1e-9):
                held, cut = balance.positions.get(order.asset, 0.0), order.quantity * power / outlay
                order.quantity = self.connection.round_quantity(order.asset, cut, order.price, held)
                order.reason = "cut to the broker's buying power"
            power -= self._outlay(order)
            self._send(order)

    def _outlay(self, order: OrderRecord) -> float:
        multiplier = self.journal.facts["setup"]["multipliers"][order.asset]
        margin = self.connection.broker.short_margin if order.quantity < 0 else 1.0
        return abs(order.quantity) * order.price * multiplier * (margin + order.cost_rate)

    def _send(self, order: OrderRecord) -> None:
        failure = None
        for seconds in (0.0, *PAUSES):
            connection.pause(seconds)
            if order.leg != "flatten" and self.journal.is_halted:
                return
            # Also the first time: the account's file may have been restored from an older copy.
            if (found := self.connection.find_order(order.order)) is not None:
                return self._update(order, found)
            if not order.quantity:
                return self._end(order, "skipped", order.reason or "too small for the broker")
            order.status = "sending"
            self.journal.save(order)
            try:
                found = self.connection.submit(order.order)
            except OrderRejected as error:  # as a repeated id is too
                if (found := self.connection.find_order(order.order)) is None:
                    return self._end(order, "rejected", str(error))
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
        if (found := self.connection.find_order(order.order)) is None:
            connection.pause(self.connection.broker.grace_period)
            found = self.connection.find_order(order.order)
        if found is not None:
            return self._update(order, found)
        order.status = "pending"
        self.journal.save(order)

    def _poll(self, order: OrderRecord) -> None:
        if (found := self.connection.find_order(order.order)) is None:
            connection.pause(self.connection.broker.grace_period)
            found = self.connection.find_order(order.order)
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
                [each.filled for each in self.journal.orders],
                self.connection.balance(),
            )
            self.refresh()
            if before == [each.filled for each in self.journal.orders]:
                break
        return balance

    def _update(self, order: OrderRecord, found: OrderStatus) -> None:
        before = dict(vars(order))
        order.status, order.broker_id = found.status, found.id
        order.filled = math.copysign(found.filled, order.wanted) + 0.0
        order.fill_price = found.price
        if vars(order) != before:
            self.journal.save(order)
        if order.status not in UNFINISHED:
            self.ended.append(order)

    def _end(self, order: OrderRecord, status: str, why: str) -> None:
        order.status, order.reason = status, why
        self.journal.save(order)
        self.ended.append(order)
