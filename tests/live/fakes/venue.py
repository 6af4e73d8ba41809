"""What the fake brokers share: an account that fills orders, served on loopback.

A request that has the header `Fault` goes wrong in that way. `tests/live/faults.py` adds it.
"""

import json
import socket
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import pandas as pd

KEY, SECRET = "PKEY4TESTS9Z", "s3cr3t-0f-the-fake"


class Refusal(Exception):
    """Its arguments are the HTTP status, the service's own code and its message."""


class Venue:
    """Cash, positions and orders. While it `is_open`, an order fills at once at `prices`.

    Attributes:
        outcomes: gives for each order the share that fills and the status that it is left in, or
            "rejected" for one that is taken and then fails, or "refused" for one that is not taken.
        held_back: orders that are on their way, each with the seconds that it still needs.
        missing: the paths that are not served.
        ask: over the last trade. Funds are checked at it.
    """

    suffix, ask = "", 1.0

    def __init__(self, cash=100_000.0, fee=0.0):
        self.cash, self.fee, self.positions, self.prices = cash, fee, defaultdict(float), {}
        self.now, self.is_open, self.slippage = pd.Timestamp("2021-01-01"), True, 0.0
        self.orders, self.activities, self.refusals = [], [], []
        self.requests, self.replies = [], []
        self.outcomes, self.held_back, self.missing = lambda order: (1.0, "filled"), [], ()
        self.lock, self.handled = threading.RLock(), threading.Event()
        self.before_reply = lambda method, path: None

    def working(self, symbol=None):
        opened = [each for each in self.orders if each.status == "open"]
        return [each for each in opened if symbol in (None, each.symbol)]

    def place(self, client_id, symbol, quantity, **more):
        order = SimpleNamespace(client_id=client_id, symbol=symbol, quantity=quantity, **more)
        vars(order).update(number=len(self.orders) + 1, status="open", filled=0.0, value=0.0)
        order.outcome, order.time = self.outcomes(order), self.now
        if order.outcome[1] == "refused":
            raise self.refusal_for_funds()
        self.orders.append(order)
        if self.is_open:
            self.work(order)
        return order

    def work(self, order):
        """Fill an order as far as its outcome says. What stays open fills the next time."""
        share, status = order.outcome
        limit = getattr(order, "limit", None)
        if limit and (self.prices[order.symbol] - limit) * order.quantity > 0:
            return
        if quantity := self.whole_steps(order.quantity * share) - order.filled:
            price = self.prices[order.symbol] * (1 + self.slippage * (1 if quantity > 0 else -1))
            order.filled, order.value = order.filled + quantity, order.value + quantity * price
            self.fill(order, quantity, price)
        order.status, order.outcome = status, (1.0, "filled")

    def fill(self, order, quantity, price):
        fee = abs(quantity) * price * self.fee
        self.cash -= quantity * price + fee
        self.positions[order.symbol] = round(self.positions[order.symbol] + quantity, 9)
        self.record("fill", order=order, quantity=quantity, price=price, fee=fee)

    def record(self, kind, **facts):
        number = len(self.activities) + 1
        self.activities.append(SimpleNamespace(kind=kind, number=number, time=self.now, **facts))

    def by_hand(self, symbol, quantity):
        order = self.place(f"hand{len(self.orders)}", symbol, quantity)
        while order.status == "open":
            self.work(order)

    def pay(self, kind, amount, symbol=None):
        self.cash += amount
        self.record(kind, amount=amount, symbol=symbol)

    def open(self):
        """Open the market, and work the orders that are waiting for it, in their order."""
        self.is_open = True
        for order in self.working():
            self.work(order)

    def sleep(self, seconds):
        """Let time pass for the orders that are on their way."""
        with self.lock:
            waiting, self.held_back = self.held_back, []
            for left, request in waiting:
                if left <= seconds:
                    self.answer(*request)
                else:
                    self.held_back.append((left - seconds, request))

    @property
    def equity(self):
        return self.cash + sum(q * self.prices[name] for name, q in self.positions.items() if q)

    def answer(self, method, url, headers, body):
        path = unquote(urlsplit(url).path)
        try:
            if path in self.missing:
                raise Refusal(404, None, "Not Found")
            status, reply = self.route(method, path, urlsplit(url).query, headers, body)
        except Refusal as refusal:
            status, reply = refusal.args[0], self.error(*refusal.args[1:])
            if method == "POST":
                self.refusals.append(refusal.args[2])
        self.requests.append((method, path))
        self.replies.append((method, path, status, reply))
        self.before_reply(method, path)
        return status, reply


def query_of(text):
    return dict(parse_qsl(text))


class Server(ThreadingHTTPServer):
    """Serves whichever `venue` it is given."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.venue = f"http://127.0.0.1:{self.server_port}", None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that has been killed or has timed out no longer listens."""


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        venue, fault = self.server.venue, self.headers.get("Fault", "")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        request = (self.command, self.path, self.headers, body)
        with venue.lock:
            if fault.endswith("late"):
                venue.held_back.append((0.9, request))
            elif not fault.endswith("before"):
                status, reply = venue.answer(*request)
        venue.handled.set()
        if fault.startswith("timeout"):
            self.connection.recv(1, socket.MSG_PEEK)  # until the client gives up
            self.close_connection = True
            return
        text = "" if fault or reply is None else json.dumps(reply)
        if fault:
            status, text = int(fault[:3]), "<html>The gateway has a problem.</html>"
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.send_header("Content-Type", "application/json; charset=utf-8")
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = do_DELETE = serve
    disable_nagle_algorithm, protocol_version, wbufsize = True, "HTTP/1.1", -1

    def log_message(self, *arguments):
        pass
