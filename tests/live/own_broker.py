"""A user's own broker, with the four methods that are required and no others."""

import os

from trl_trading.live.brokers import Balance, Broker, OrderRejected, OrderStatus


class Bare(Broker):
    """Fills at once, lists no activities, and fills a repeated id again. `venue` is a fake's."""

    venue, fault = None, staticmethod(lambda moment: None)

    def __init__(self, note=""):  # it does not call Broker's
        self.note = note

    def balance(self):
        return Balance(self.venue.cash, dict(self.venue.positions))

    def submit(self, order):
        self.fault("before")
        if order.quantity * self.venue.prices[order.asset] > self.venue.cash + 1e-6:
            raise OrderRejected(f"No money, says {os.environ['BINANCE_SECRET']}")
        self.venue.place(order.client_id, order.asset, order.quantity)
        self.fault("after")
        return self.find_order(order)

    def find_order(self, order):
        for each in self.venue.orders:
            if each.client_id == order.client_id:
                price = each.value / each.filled if each.filled else 0.0
                return OrderStatus(str(each.number), each.status, abs(each.filled), price)
        return None

    def cancel(self, order):
        self.venue.orders[int(order.id) - 1].status = "canceled"
