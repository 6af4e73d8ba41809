"""Calling a broker, ours or a user's: with a deadline, with retries, and with keys redacted.

None of that is in the adapters, so that a user's own gets it too.
"""

import math
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import pandas as pd

from trl_trading.errors import UserError
from trl_trading.live.brokers.base import (
    AccountSetup,
    Activity,
    Balance,
    Broker,
    Clock,
    Order,
    OrderRejected,
    OrderStatus,
)

Reply = TypeVar("Reply")
PAUSES = (0.25, 1.0, 4.0, 15.0)  # seconds before each further attempt
_RATE_LIMIT_PAUSES = (*PAUSES, 45.0)  # a rate limit counts requests over a minute
SECRET_NAME = re.compile(r"(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|PASSPHRASE)$", re.IGNORECASE)
# The deadline of an adapter's method, in timeouts. A listing may take many requests.
_ONE_REQUEST, _MANY_REQUESTS = 3, 30
_abandoned: dict[Path, Future[Any]] = {}  # by account: a call that may yet send its order


class BrokerError(UserError):
    """A request failed, or its reply made no sense."""

    def __init__(self, what: str, cause: str) -> None:
        super().__init__(what, cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"The broker failed to {self.args[0]} ({self.cause}). Run the same command again, "
            "which sends nothing twice."
        )


def redact(text: str) -> str:
    """Put text on one short line, without the values of the environment's keys and secrets."""
    secrets = {value.strip() for name, value in os.environ.items() if SECRET_NAME.search(name)}
    secrets |= {line.strip() for secret in secrets for line in re.split(r"\n|\\n", secret)}
    for secret in sorted((each for each in secrets if len(each) > 3), key=len, reverse=True):
        text = text.replace(secret, "***")
    return " ".join(re.sub(r"signature=\w+", "signature=***", text).split())[:400]


def pause(seconds: float) -> None:
    time.sleep(seconds)


def in_utc(time: Any) -> pd.Timestamp:
    """Return a time in UTC, without a zone."""
    if pd.isna(stamp := pd.Timestamp(time)):
        raise ValueError("a time is missing")
    return (stamp if stamp.tz is None else stamp.tz_convert(None)).as_unit("us")


class Connection:
    """A broker within one `trade` call. All of its methods run on one thread, one at a time."""

    def __init__(self, broker: Broker, path: Path) -> None:
        self.broker, self._path = broker, path.resolve()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def __enter__(self) -> "Connection":
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._jobs.put(None)

    def connect(self, setup: AccountSetup) -> None:
        self._read("connect", lambda: self.broker.connect(setup))

    def balance(self) -> Balance:
        return self._read("give the balance", lambda: _expect(self.broker.balance(), Balance))

    def activities(self, since: pd.Timestamp) -> list[Activity]:
        def read() -> list[Activity]:
            found = {each.id: each for each in self.broker.activities(since)}
            return [replace(each, time=in_utc(each.time)) for each in found.values()]

        return self._read("list the account's activities", read)

    def prices(self, assets: Sequence[str]) -> dict[str, float]:
        def read() -> dict[str, float]:
            found = self.broker.prices(assets)
            return {name: float(found[name]) for name in assets if float(found.get(name) or 0) > 0}

        return self._read("give prices", read) if assets else {}

    def clock(self) -> Clock:
        def read() -> Clock:
            clock = self.broker.clock()
            opens = None if clock.next_open is None else in_utc(clock.next_open)
            return Clock(in_utc(clock.now), clock.is_open, opens)

        return self._read("give the time", read)

    def round_quantity(self, asset: str, quantity: float, price: float, position: float) -> float:
        def read() -> float:
            size = float(self.broker.round_quantity(asset, quantity, price, position))
            if not 0 <= size / quantity <= 1 + 1e-9:
                raise UserError(
                    f"The broker's round_quantity made {size:g} of {quantity:g}. It must round "
                    "towards zero."
                )
            return size

        return self._read(f"describe {asset}", read) if quantity else 0.0

    def round_price(self, asset: str, price: float, is_purchase: bool) -> float:
        """Round a limit price to the broker's tick, on the passive side."""
        tick = self._read(f"describe {asset}", lambda: float(self.broker.tick_size(asset, price)))
        if not tick:
            return price
        ticks = math.floor(price / tick + 1e-6) if is_purchase else math.ceil(price / tick - 1e-6)
        return float(f"{ticks * tick:.12g}")

    def max_quantity(self, asset: str, price: float) -> float:
        return self._read(
            f"describe {asset}", lambda: float(self.broker.max_quantity(asset, price))
        )

    def find_order(self, order: Order) -> OrderStatus | None:
        def read() -> OrderStatus | None:
            found = self.broker.find_order(order)
            return None if found is None else _expect(found, OrderStatus)

        return self._read(f"look up the order for {order.asset}", read, _ONE_REQUEST)

    def cancel(self, order: Order) -> None:
        what = f"cancel the order for {order.asset}"
        self._read(what, lambda: self.broker.cancel(order), _ONE_REQUEST)

    def submit(self, order: Order) -> OrderStatus:
        """Send an order once. A `BrokerError` leaves it in doubt."""
        what = f"take the order for {order.asset}"
        return self._call(
            what, lambda: _expect(self.broker.submit(order), OrderStatus), _ONE_REQUEST
        )

    def _read(self, what: str, method: Callable[[], Reply], span: int = _MANY_REQUESTS) -> Reply:
        """Make a call that is safe to repeat, and repeat it if it fails."""
        attempt = 0
        while True:
            try:
                return self._call(what, method, span)
            except OrderRejected as error:
                raise BrokerError(what, str(error)) from None
            except BrokerError as error:
                is_limited = re.search(r"(?i)\b429\b|rate ?limit|too many", error.cause)
                if attempt >= len(pauses := _RATE_LIMIT_PAUSES if is_limited else PAUSES):
                    raise
            pause(pauses[attempt])
            attempt += 1

    def _call(self, what: str, method: Callable[[], Reply], span: int) -> Reply:
        if (earlier := _abandoned.get(self._path)) is not None and not earlier.done():
            raise UserError(
                "An earlier request to the broker has still not returned, and might yet send an "
                "order. Wait for it, or start a new process."
            )
        future = _abandoned[self._path] = Future[Reply]()
        self._jobs.put((method, future))
        if not wait([future], seconds := span * self.broker.timeout).done:
            raise UserError(
                f"The broker did not {what} within {seconds:g} seconds. Run the same command "
                "again, which sends nothing twice."
            )
        del _abandoned[self._path]
        if (error := future.exception()) is None:
            return future.result()
        if not isinstance(error, Exception):
            raise error
        # The original is not chained, since a traceback would show its text.
        if isinstance(error, OrderRejected | UserError):
            kind = OrderRejected if isinstance(error, OrderRejected) else UserError
            raise kind(redact(str(error)))
        status = getattr(error, "status_code", None)
        name = f"HTTP {status}" if status else type(error).__name__
        raise BrokerError(what, redact(f"{name}: {error}").removesuffix(":"))

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            method, future = job
            try:
                future.set_result(method())
            except BaseException as error:
                future.set_exception(error)


def _expect(reply: Any, kind: type[Reply]) -> Reply:
    if not isinstance(reply, kind):
        raise TypeError(f"the adapter returned {type(reply).__name__}, not {kind.__name__}")
    return reply
