"""Reconciling an account's books with the broker, who is the truth for cash, positions and fills.

The books are the sum of the account's entries. New entries are kept only once that sum equals the
broker's balance.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import pandas as pd

from trl_trading.errors import UserError
from trl_trading.live import connection
from trl_trading.live.brokers.base import AccountSetup, Activity, Balance
from trl_trading.live.connection import Connection
from trl_trading.live.splits import TradedPrices
from trl_trading.live.store import TRANSFERS, AccountStore, Booking, OrderRecord

CASH = ""  # the name under which cash is summed beside the assets
_OVERLAP = pd.Timedelta(days=3)  # brokers post some activities late
_PAUSES = (0.25, 1.0)  # an order may fill between two requests, so a difference is read again
_NOISE = 1e-12
# How much of a shortfall is taken for a fee that the broker has charged but not listed.
_OVER_ASSUMED = 1.5  # times the cost assumed for new fills
_COIN_FEE = 0.003  # of a new purchase's quantity, or of the value of a fill that is not listed
_REGULATORY_FEE = 0.00005  # of the value of recent fills
_UNLISTED, _FROM_STATUS = "unlisted", "status of"  # how the ids of inferred entries start
OURS = (_UNLISTED, _FROM_STATUS, "opening", "rounding", *TRANSFERS)  # and of all that we make


class Discrepancy(UserError):
    """The broker's balance is not what its activities explain."""


def totals(entries: Iterable[Booking]) -> defaultdict[str, float]:
    """Sum the entries into the quantity of each asset, and the cash under `CASH`."""
    parts = defaultdict(list)
    for each in entries:
        parts[CASH].append(each.amount)
        if each.asset:
            parts[each.asset].append(each.quantity)
    sums = {name: (math.fsum(each), max(map(abs, each))) for name, each in parts.items()}
    return defaultdict(
        float, {k: v if abs(v) > _NOISE * most else 0.0 for k, (v, most) in sums.items()}
    )


class Reconciler:
    """Keeps the account's entries equal to the broker's balance.

    Attributes:
        balance: the broker's, as of the latest `reconcile`, also if that failed.
        booked: the entries that this call has added.
        outside: the assets outside the policy whose money this call has booked as transfers.
    """

    balance: Balance

    def __init__(self, connection: Connection, store: AccountStore, setup: AccountSetup) -> None:
        self.connection, self.store, self.setup = connection, store, setup
        self.booked: list[Booking] = []
        self.outside: set[str] = set()
        self._others: list[str] = []

    def reconcile(
        self, refresh_orders: Callable[[], None], accept: bool, prices: TradedPrices | None
    ) -> None:
        """Book what has happened, or raise `Discrepancy`. `accept` books that as a transfer.

        Args:
            prices: those of the data; None if it could not be read.
        """
        store, now = self.store, self.connection.clock().now
        if "reconciled" not in store.facts:
            return self._keep(self._opening(now), now)
        since = min(pd.Timestamp(store.facts["reconciled"]), now) - _OVERLAP
        self._read_balance()  # which refuses another account before any order is looked up
        for wait in (*_PAUSES, None):
            refresh_orders()
            listed = self.connection.activities(since)
            self._read_balance()
            new = self._entries(listed, now)
            if not (differences := self._explain(new, now)) or wait is None:
                break
            connection.pause(wait)
        if differences and not accept:
            raise Discrepancy(self._describe(differences))
        for name, difference in differences.items():
            new.append(self._adjustment("accepted", "accepted", name, difference, now, new))
        self._keep(new, now)

    def unconfirmed(self, newest: pd.Timestamp) -> list[OrderRecord]:
        """Return the orders from before this bar of which it is not known how they ended."""
        return []

    def publish(self) -> None:
        """Make the account's orders known to a user who places them."""

    def _keep(self, new: list[Booking], now: pd.Timestamp) -> None:
        self.store.facts |= {"reconciled": str(now), "assets": list(self.setup.assets)}
        self.store.facts["others"] = self._others
        self.store.save(*new)
        self.store.entries += new
        self.booked += new

    def _read_balance(self) -> None:
        balance = self.connection.balance()
        held = {name: balance.positions.get(name, 0.0) for name in self.setup.assets}
        self.balance = replace(balance, positions=held)
        others = (name for name, units in balance.positions.items() if units and name not in held)
        self._others = sorted(others)
        digest = hashlib.sha256(balance.account_id.encode()).hexdigest()[:16]
        if self.store.facts.setdefault("account", digest) != digest:
            raise UserError(
                f"These keys are of another account than the one that {self.store.path} follows. "
                "Export that account's keys, or name a new file."
            )

    def _opening(self, now: pd.Timestamp) -> list[Booking]:
        """Return the first balance, and the activities that it holds already."""
        listed = self.connection.activities(now - _OVERLAP)
        for _ in range(len(_PAUSES) + 1):
            self._read_balance()
            before, listed = listed, self.connection.activities(now - _OVERLAP)
            if len(before) == len(listed):
                break
        entries = [Booking(each.id, each.time, "earlier") for each in listed]
        entries.append(Booking("opening", now, "opening", amount=self.balance.cash))
        held = self.balance.positions.items()
        return entries + [Booking(f"opening {a}", now, "opening", a, q) for a, q in held if q]

    def _entries(self, listed: list[Activity], now: pd.Timestamp) -> list[Booking]:
        """Turn the activities that are not yet booked into entries."""
        old, new = self.store.entries, list[Booking]()
        known = {each.id for each in old}
        inferred = {each.order_id for each in old if each.id.startswith(_FROM_STATUS)}
        # A new policy may bring assets that were held outside the old one, or leave some out.
        changed = set(self.setup.assets) ^ set(self.store.facts["assets"])
        for each in listed:
            if each.id in known or each.order_id in inferred:
                continue
            new.append(self._entry(each, each.asset in changed))
            self.outside |= {each.asset} - {"", *changed, *self.setup.assets}
        for asset in sorted(changed):
            if moved := self.balance.positions.get(asset, 0.0) - totals(old)[asset]:
                new.append(self._adjustment("transfer", "transfer", asset, moved, now, new))
        return new

    def _entry(self, activity: Activity, is_outside: bool = False) -> Booking:
        """Book an activity. The money of an asset outside the policy is a transfer."""
        multiplier = self.setup.multipliers.get(activity.asset, 1.0)
        paid = activity.quantity * activity.price * multiplier if activity.kind == "fill" else 0.0
        amount = activity.amount - paid - activity.fee
        if is_outside or (activity.asset and activity.asset not in self.setup.multipliers):
            return Booking(activity.id, activity.time, "transfer", amount=amount)
        entry = Booking(**vars(activity))
        entry.amount = amount
        return entry

    def _explain(self, new: list[Booking], now: pd.Timestamp) -> dict[str, float]:
        """Add the entries that can be inferred to `new`, and return the differences left."""
        actual = {CASH: self.balance.cash, **self.balance.positions}
        books = totals([*self.store.entries, *new])
        gaps = {name: value - books[name] for name, value in actual.items()}
        self._infer_fills(new, gaps)
        self._size_splits(new, gaps)
        size = max(abs(each.amount) for each in (*self.store.entries, *new))
        cents = 0.01 * (1 + sum(each.kind == "fill" for each in new))
        left = {}
        for name, gap in gaps.items():
            scale = size if name == CASH else max(abs(actual[name]), abs(books[name]))
            rounding = (
                min(cents, 1e-4 * size) + 1e-6 * size if name == CASH else 1e-7 + 1e-9 * scale
            )
            if abs(gap) <= _NOISE * scale:
                continue
            least, most = self._fee_range(name, new, now)
            if abs(gap) <= rounding:
                new.append(self._adjustment("rounding", "rounding", name, gap, now, new))
            elif least - rounding <= gap <= most + rounding:
                fills = [each.time for each in new if each.kind == "fill"]
                new.append(self._adjustment(_UNLISTED, "fee", name, gap, max(fills or [now]), new))
            else:
                left[name] = gap
        return left

    def _infer_fills(self, new: list[Booking], gaps: dict[str, float]) -> None:
        """Book what our orders have filled, where the balance shows it and no activity does."""
        booked = defaultdict(list)
        for each in (*self.store.entries, *new):
            if each.kind == "fill":
                booked[each.order_id].append(each)
        for order in (each for each in self.store.orders if each.filled and each.fill_price):
            fills, gap = booked[order.broker_id], gaps.get(order.asset, 0.0)
            missing = order.filled - sum(each.quantity for each in fills)
            if missing / order.filled < 1e-9 or gap / missing < 1 - 2 * _COIN_FEE:
                continue
            value = order.filled * order.fill_price - sum(f.quantity * f.price for f in fills)
            amount = -value * self.setup.multipliers[order.asset]
            name, fill = f"{_FROM_STATUS} {order.id} {len(fills)}", (missing, value / missing, 0.0)
            new.append(
                Booking(name, order.closed_at, "fill", order.asset, *fill, amount, order.broker_id)
            )
            gaps[order.asset] -= missing
            gaps[CASH] -= amount

    def _size_splits(self, new: list[Booking], gaps: dict[str, float]) -> None:
        """Give a split of unknown size the change in its position, once the balance shows one."""
        unsized = [each for each in new if each.kind == "split" and not each.quantity]
        for asset in {each.asset for each in unsized} & self.balance.positions.keys():
            rows, held = [e for e in unsized if e.asset == asset], self.balance.positions[asset]
            if abs(gaps[asset]) > 1e-6 * abs(held) and held * (held - gaps[asset]) >= 0:
                rows[0].quantity, gaps[asset] = gaps[asset], 0.0
            elif held and not any(each.amount for each in rows):
                new[:] = [each for each in new if each not in rows]

    def _fee_range(self, name: str, new: list[Booking], now: pd.Timestamp) -> tuple[float, float]:
        """Return how far the balance may lie below and above the books on account of fees.

        It lies above them when a fee that was booked as unlisted is listed after all.
        """

        def change(entries: Iterable[Booking]) -> float:
            return totals(entries)[name]

        old, fills = self.store.entries, [each for each in new if each.kind == "fill"]
        listed = -change(each for each in new if each.kind == "fee")
        taken = (e for e in old if e.id.startswith(_UNLISTED) or e.kind == "accepted")
        most = max(min(listed, -change(taken)), 0.0)
        if name != CASH:
            bought = sum(max(each.quantity, 0) for each in fills if each.asset == name)
            return min(listed - _COIN_FEE * bought, 0.0), most
        rates = {each.broker_id: _OVER_ASSUMED * each.cost_rate for each in self.store.orders}
        usual = self.connection.broker.unlisted_fee
        due = sum(
            abs(each.amount)
            * max(
                usual, rates.get(each.order_id, 0.0), _COIN_FEE * each.id.startswith(_FROM_STATUS)
            )
            for each in fills
            if not each.fee
        )
        recent = [each for each in old if each.kind == "fill" and each.time > now - _OVERLAP]
        regulatory = _REGULATORY_FEE * sum(abs(each.amount) for each in (*recent, *fills))
        return -max(due - listed, 0.0) - regulatory, most

    def _adjustment(
        self,
        label: str,
        kind: str,
        name: str,
        change: float,
        time: pd.Timestamp,
        new: list[Booking],
    ) -> Booking:
        entry = Booking(f"{label} #{len(self.store.entries) + len(new)}", time, kind, name)
        return replace(entry, amount=change) if name == CASH else replace(entry, quantity=change)

    def _describe(self, differences: dict[str, float]) -> str:
        parts = []
        for name, gap in differences.items():
            if name == CASH:
                cash = self.balance.cash
                parts.append(f"{cash:z,.2f} in cash, where {cash - gap:z,.2f} was expected")
            else:
                held = self.balance.positions[name]
                parts.append(
                    f"{held:,.9g} of {name}, where {round(held - gap, 9):z,.9g} was expected"
                )
        return (
            f"Trading is stopped by a difference that no activity explains. The broker has "
            f"{'; and '.join(parts)}. Check the account. To accept the broker's figures, run this "
            "once with accept=true."
        )
