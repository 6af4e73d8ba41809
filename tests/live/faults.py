"""Making the real clients' requests go wrong, and killing a call at a chosen point."""

from contextlib import contextmanager
from unittest.mock import patch

import requests

from trl_trading.live import store

# "before" and "after" are relative to the broker's acting on the request. A "late" one arrives
# once the client has given up on it.
FAULTS = ("timeout before", "timeout after", "429 before", "504 before", "504 after", "200 after")
LATE = ("timeout late", "504 late", "kill late")
KILLS = ("kill before", "kill after")


class Killed(BaseException):
    """Stands for SIGKILL: nothing catches it, and an open transaction is lost."""


@contextmanager
def injected(venue, of_request, of_commit=lambda: None):
    """`of_request(method, path)` and `of_commit()` give the name of a fault, or None."""
    send, transaction = requests.Session.send, store.transaction

    def faulty_send(session, request, **options):
        fault = of_request(request.method, request.path_url.partition("?")[0]) or ""
        if fault and not fault.startswith("kill"):
            request.headers["Fault"] = fault
        if fault == "kill before":
            raise Killed
        if fault == "kill late":
            request.headers["Fault"] = "504 late"
        assert options["timeout"], "Every request needs a timeout."
        if fault.startswith("timeout"):
            options["timeout"] = (10, 0.005)
        venue.handled.clear()
        try:
            reply = send(session, request, **options)
        finally:
            assert venue.handled.wait(10)
        if fault.startswith("kill"):
            raise Killed
        return reply

    @contextmanager
    def faulty_transaction(path, kind):
        fault = of_commit() if kind == "IMMEDIATE" else None
        with transaction(path, kind) as db:
            yield db
            if fault == "kill before":
                raise Killed
        if fault == "kill after":
            raise Killed

    with (
        patch.object(requests.Session, "send", faulty_send),
        patch.object(store, "transaction", faulty_transaction),
    ):
        yield


def once(fault, on="POST"):
    """Give the fault to the first request with this method."""
    left = [fault]
    return lambda method, path: left.pop() if left and method == on else None
