"""Reconciling an account with the file of fills that its user keeps.

No broker's balance can confirm that file, so each new row is checked against its bar, its order and
the cash. The file is the truth: a corrected row takes the place of the one that was booked.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from trl_trading.data import clock
from trl_trading.errors import UserError
from trl_trading.live.brokers import Balance, Manual, OrderStatus
from trl_trading.live.reconcile import CASH, OURS, Discrepancy, Reconciler, totals
from trl_trading.live.splits import TradedPrices
from trl_trading.live.store import Booking, OrderRecord

_ORDER_COLUMNS = ["id", "decided_at", "asset", "quantity", "filled", "status", "limit_price"]
_ZONES = pd.Timedelta(hours=15)  # by which a local time may be ahead of UTC
_ORDER_LIFE = 4 * clock.DAY  # how long after its decision an order that has ended takes a late row
_OVERFILL = 0.05  # of an order, for a user who rounds it up
_MOST_NAMED = 6


class _Group:
    """The orders of one decision for one asset and side. A reversal has two."""

    def __init__(self, orders: list[OrderRecord]) -> None:
        self.orders, self.first, self.fills = orders, orders[0], list[Booking]()
        self.size = abs(sum(order.quantity for order in orders))
        # `close_all` goes by the clock, which a replay of old bars is behind.
        self.placed = self.first.time if self.first.leg == "flatten" else self.first.closed_at

    @property
    def filled(self) -> float:
        return abs(math.fsum(fill.quantity for fill in self.fills))

    @property
    def is_filled(self) -> bool:
        """Whether all of it has filled, or all of its whole shares."""
        return self.filled >= min(0.995 * self.size, math.floor(self.size) or math.inf)

    @property
    def excess(self) -> float:
        most = max((1 + _OVERFILL) * self.size, math.ceil(self.size) * self.filled.is_integer())
        return self.filled - self.size if self.filled > most else 0.0

    def update(self) -> None:
        left, value = self.filled, sum(abs(fill.quantity) * fill.price for fill in self.fills)
        for order in self.orders:
            part = left if order is self.orders[-1] else min(left, abs(order.quantity))
            order.filled, left = math.copysign(part, order.quantity) + 0.0, left - part
            order.fill_price = value / self.filled if part else 0.0
            if self.is_filled or part >= abs(order.quantity):
                order.status = "filled"
            elif order.status == "filled":
                order.status = "open"


class ManualReconciler(Reconciler):
    """Keeps the account's entries equal to its opening balance and the rows of its file."""

    @property
    def _broker(self) -> Manual:
        assert isinstance(self.connection.broker, Manual)
        return self.connection.broker

    def reconcile(
        self, refresh_orders: Callable[[], None], accept: bool, prices: TradedPrices | None
    ) -> None:
        store, now = self.store, self.connection.clock().now
        if (settled := store.facts.get("settled_until")) is not None:
            settled = pd.Timestamp(settled)
        fixed = [
            e for e in store.entries if settled and e.time <= settled
        ] or self._opening_entries()
        if start := self._broker.start or store.facts.get("start"):
            self._broker.start, store.facts["start"] = pd.Timestamp(start), str(start)
        self._broker.likely_days = self._likely_days(prices)
        self._tell_broker(store.entries or fixed)
        try:
            listed = sorted(self.connection.activities(now), key=lambda row: row.time)
        except UserError as error:
            raise Discrepancy(str(error)) from None
        own = [e for e in store.entries if not (e.id.startswith(OURS) or e.kind == "earlier")]
        rows = [self._entry(row) for row in listed if not (settled and row.time <= settled)]
        kept, new, gone, places = _compared(
            [e for e in own if not settled or e.time > settled], rows
        )
        repeated, added = _repeated(rows) if new else set(), {places[entry.id] for entry in new}
        first = rows[0].time.normalize() if rows else pd.Timestamp.max
        # An export may reach back only so far.
        older = [e for e in gone if e.time < first and (rows or e.bar)]
        if any(entry.kind == "accepted" and not settled for entry in store.entries):
            older, gone = [], []  # the books were made equal to the file since
        entries = [*fixed, *older, *kept, *new]
        orders = [replace(order) for order in store.orders if order.broker_id]
        rolls = _rolls(new) if prices and prices.rolls else set()
        groups = _matched(orders, [*older, *kept], [e for e in new if e.id not in rolls])
        for order in orders:
            if order.status == "open" and order.id in self._broker.canceled:
                order.status, order.reason = "canceled", "marked so in the file of orders"
            elif order.status == "open" and prices and prices.has_lapsed(order):
                order.status, order.reason = "expired", "the price did not trade through its limit"
        due = _due(orders, prices.bars.times[-1] if prices else None)
        unchecked = [e for e in kept if not e.bar and e.id not in store.facts.get("checked", ())]
        for group in (group for group in groups if len(group.orders) > 1):  # a reversal's two fills
            if sorted(f.quantity for f in group.fills) == sorted(o.quantity for o in group.orders):
                repeated -= {places.get(fill.id, "") for fill in group.fills}
        unfunded = self._unfunded(entries, new, orders, due, prices)
        problems = [
            *["the cash no longer pays for the open orders, so do not place them"] * bool(unfunded),
            *self._row_problems(new, unchecked, places, prices),
            *(f"{places[e.id]} repeats another row" for e in new if places[e.id] in repeated),
            *self._order_problems(groups, new, due, places),
            *(
                f"{row.id} names {row.asset}, which the policy does not trade"
                for row in listed
                if row.kind == "fill" and row.asset not in self.setup.assets and row.id in added
                if any(order.quantity == row.quantity for order in due)
            ),
            *self._book_problems(entries, new, places, prices),
            *(
                f"{_describe(e)} was booked, but its row has gone"
                for e in gone
                if e.time >= first and e.bar
            ),
        ]
        future = [places[entry.id] for entry in new if entry.time > now + _ZONES]
        if future or (problems and not accept):
            self._tell_broker(entries, groups)
            raise Discrepancy(self._stop_message(future, problems))
        for order in due + unfunded if accept else ():
            order.status, order.reason = "canceled", "given up with accept=true"
        if accept:  # a row is checked until a bar counts it
            store.facts["checked"] = [entry.id for entry in entries if not entry.bar]
        self._commit(entries, orders, now)
        self.outside |= {row.asset for row in listed if row.id in added} - {"", *self.setup.assets}

    def unconfirmed(self, newest: pd.Timestamp) -> list[OrderRecord]:
        return _due(self.store.orders, newest)

    def publish(self) -> None:
        rows = [
            (o.id, o.closed_at, o.asset, o.quantity, o.filled, o.status, o.limit_price or None)
            for o in self.store.orders
            if o.broker_id
        ]
        if rows:
            table = pd.DataFrame(rows, columns=_ORDER_COLUMNS)
            self._broker.write_orders(table.dropna(axis="columns", how="all"))

    def _opening_entries(self) -> list[Booking]:
        time, held = pd.Timestamp(0), self.setup.holdings.items()
        entries = [Booking("opening", time, "opening", amount=self.setup.cash)]
        entries += [Booking(f"opening {a}", time, "opening", a, q) for a, q in held if q]
        stored = {entry.id: entry for entry in self.store.entries if entry.kind == "opening"}
        return [
            stored[e.id] if e.id in stored and _key(e)[1:] == _key(stored[e.id])[1:] else e
            for e in entries
        ]

    def _likely_days(self, prices: TradedPrices | None) -> list[pd.DatetimeIndex]:
        """Return the days of the booked rows and of the open orders, and then all days so far."""
        newest = prices.bars.times[-1] if prices else self.connection.clock().now
        end, opened = newest + _ORDER_LIFE, [o.closed_at for o in self.store.with_status("open")]
        booked = pd.DatetimeIndex([entry.time for entry in self.store.entries]).normalize()
        recent = pd.date_range(min([*opened, (prices and prices.last) or newest]).normalize(), end)
        return [booked.union(recent), pd.date_range(end=end.normalize(), periods=3650)]

    def _tell_broker(self, entries: list[Booking], groups: Iterable[_Group] = ()) -> None:
        """Give it the books, less what the fills of these groups have over their orders."""
        books = totals(entries)
        for group in groups:
            books[group.first.asset] -= math.copysign(group.excess, group.first.quantity)
        held = {asset: books[asset] for asset in self.setup.assets}
        self.balance = self._broker.books = Balance(books[CASH], held)
        self._broker.statuses = {
            order.id: OrderStatus(order.id, "open", abs(order.filled), order.fill_price)
            for order in self.store.with_status("open")
        }

    def _commit(self, entries: list[Booking], orders: list[OrderRecord], now: pd.Timestamp) -> None:
        store, stored = self.store, {id(entry) for entry in self.store.entries}
        new, current = [e for e in entries if id(e) not in stored], {id(e) for e in entries}
        records = {order.id: order for order in store.orders}
        changed = [order for order in orders if order != records[order.id]]
        store.facts |= {"reconciled": str(now), "assets": list(self.setup.assets)}
        store.save(*new, *changed, without=[e for e in store.entries if id(e) not in current])
        for order in changed:
            vars(records[order.id]).update(vars(order))
        store.entries = entries
        self.booked += new
        self._tell_broker(entries)

    def _row_problems(
        self,
        new: list[Booking],
        unchecked: list[Booking],
        places: dict[str, str],
        prices: TradedPrices | None,
    ) -> Iterator[str]:
        if prices is None:
            return
        counted = [entry.bar for entry in self.store.entries if entry.bar]
        began, newest = min(counted, default=prices.bars.times[-1]), prices.closed_at[-1]
        # Holdings at the start are the outcome of earlier rows, which would then count twice.
        earliest = began - clock.DAY * (0 if any(self.setup.holdings.values()) else 14)
        opened = began + prices.bars.bar_size  # and the cash is the outcome of earlier deposits
        known = {entry.time for entry in self.store.entries if entry.kind == "earlier"}
        early = [e for e in new if e.time < (opened if e.kind == "transfer" else earliest)]
        if early := [e for e in early if e.time not in known]:
            yield (
                f"{places[early[-1].id]} is from before the account began. To leave out the rows "
                f"that its opening balance includes, set broker.start={began + clock.DAY:%Y-%m-%d}"
            )
        for entry in (e for e in (*unchecked, *new) if e.time >= earliest):
            value, problem = abs(entry.amount + entry.fee), None
            if entry.time > newest + max(5 * clock.DAY, 2 * prices.bars.bar_size):
                problem = f"the data ends long before, at {prices.bars.label(-1)}"
            elif entry.kind == "fill" and entry.fee > 20 + 0.015 * value:
                problem = f"a fee of {entry.fee:,.2f} is too much for a trade of {value:,.2f}"
            elif entry.kind == "fill":
                problem = prices.fill_problem(entry)
            if problem:
                yield f"in {places[entry.id]}, {problem}"

    def _order_problems(
        self,
        groups: list[_Group],
        new: list[Booking],
        due: list[OrderRecord],
        places: dict[str, str],
    ) -> Iterator[str]:
        ids = {entry.id for entry in new}
        for group in groups:
            order, added = group.first, [fill for fill in group.fills if fill.id in ids]
            if added and group.excess:
                yield (
                    f"with {places[added[-1].id]}, {group.filled:,.9g} of {order.asset} have "
                    f"filled, where the order was for {group.size:,.9g}"
                )
        filled = {order.id for group in groups if group.fills for order in group.orders}
        if lacking := [order for order in due if order.id not in filled]:
            named = ", ".join(f"{order.quantity:+,.6g} of {order.asset}" for order in lacking[:10])
            yield f"no fill is listed for the orders of {clock.label(lacking[0].time)}: {named}"

    def _unfunded(
        self,
        entries: list[Booking],
        new: list[Booking],
        orders: list[OrderRecord],
        due: list[OrderRecord],
        prices: TradedPrices | None,
    ) -> list[OrderRecord]:
        """Return the newest orders, if a withdrawal or a corrected deposit has taken their cash."""
        placed = [order for order in orders if order.status == "open" and order not in due]
        if prices is None or self.setup.on_margin or all(e.kind != "transfer" for e in new):
            return []
        sizes = self.setup.multipliers
        need = sum((o.quantity - o.filled) * o.price * sizes[o.asset] for o in placed)
        return (
            placed
            if need
            > max(1.05 * totals(entries)[CASH], 0.0)
            + 0.02 * sum(abs(o.quantity * o.price) for o in placed)
            else []
        )

    def _book_problems(
        self,
        entries: list[Booking],
        new: list[Booking],
        places: dict[str, str],
        prices: TradedPrices | None,
    ) -> Iterator[str]:
        if not new or prices is None:
            return
        books, setup, closes = totals(entries), self.setup, prices.newest
        values = [books[name] * closes[name] * setup.multipliers[name] for name in setup.assets]
        equity = books[CASH] + sum(values)
        for entry in new:
            is_income = entry.kind in ("dividend", "interest", "funding", "fee")
            if is_income and abs(entry.amount) > 0.1 * (equity - entry.amount) > 0:
                yield f"in {places[entry.id]}, {entry.amount:,.2f} is over a tenth of the account"
        spent = min(new, key=lambda entry: entry.amount)
        if spent.amount < 0 and (
            equity <= 0 or (books[CASH] < -0.02 * equity and not setup.on_margin)
        ):
            yield f"after {places[spent.id]}, the cash is {books[CASH]:,.2f}"
        for asset, entry in {entry.asset: entry for entry in new if entry.quantity < 0}.items():
            if books[asset] < 0 and not setup.on_margin:
                yield f"after {places[entry.id]}, the position in {asset} is {books[asset]:,.9g}"

    def _stop_message(self, future: list[str], problems: list[str]) -> str:
        file = self._broker.fills_file
        if future:
            return f"Trading is stopped: {future[0]} has a time in the future. Correct it."
        more = f"; and {len(problems) - _MOST_NAMED} more" if len(problems) > _MOST_NAMED else ""
        return (
            f"Trading is stopped: {'; '.join(problems[:_MOST_NAMED])}{more}. Correct {file}, and "
            "run this again. If it is right and complete, run this once with accept=true."
        )


def _key(entry: Booking) -> tuple[Any, ...]:
    """What tells rows apart, in a form that a spreadsheet's saving does not change."""
    numbers = (f"{value:.9g}" for value in (entry.quantity, entry.price, entry.amount + 0.0))
    return (entry.time.value // 60_000_000_000, entry.kind, entry.asset, *numbers)


def _describe(entry: Booking) -> str:
    size = f"{entry.quantity:+,.9g} of {entry.asset}" if entry.quantity else f"{entry.amount:,.2f}"
    return f"the {entry.kind} of {size} on {entry.time:%Y-%m-%d}"


def _compared(
    booked: list[Booking], rows: list[Booking]
) -> tuple[list[Booking], list[Booking], list[Booking], dict[str, str]]:
    """Return the entries that the file still has, its other rows, and the entries that have gone.

    An entry that a row corrects is in none of these. Each row's place is returned too, by its id.
    """
    by_key, kept, new, places = defaultdict(list), [], [], {}
    taken = {entry.id for entry in booked}
    for entry in booked[::-1]:
        by_key[_key(entry)].append(entry)
    for row in rows:
        if same := by_key.get(key := _key(row)):
            kept.append(entry := same.pop())
        else:
            name = f"row {hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
            while name in taken:
                name += "+"
            taken.add(name)
            new.append(entry := replace(row, id=name, order_id=""))
        places[entry.id] = row.id
    gone = {entry.id: entry for same in by_key.values() for entry in same}
    newest = max((entry.bar for entry in booked if entry.bar), default=pd.Timestamp.min)
    likenesses: list[Callable[[Booking], Any]] = [
        lambda e: (e.time.date(), e.kind, e.asset),
        lambda e: (e.time.date(), _key(e)[-1]),
        # Only the date differs. A regular deposit looks so too, but comes after the booked bars.
        lambda e: (_key(e)[1:], e.kind == "fill" or e.time.normalize() <= newest),
    ]
    left = new
    for likeness in likenesses if gone else ():
        alike, unpaired = defaultdict(list), []
        for entry in gone.values():
            alike[likeness(entry)].append(entry)
        for row in left:
            if not (found := alike.get(likeness(row))):
                unpaired.append(row)
                continue
            old = gone.pop(found.pop().id)
            if old.asset == row.asset and old.quantity * row.quantity > 0:
                row.order_id = old.order_id
            row.bar = old.bar if old.kind == row.kind == "split" else None
        left = unpaired
    return kept, new, list(gone.values()), places


def _rolls(new: list[Booking]) -> set[str]:
    """Return the ids of the fills that sell and buy as many of one future on one day."""
    unpaired, found = defaultdict[tuple[str, object, float], list[str]](list), set[str]()
    for fill in (entry for entry in new if entry.kind == "fill" and not entry.order_id):
        if others := unpaired[fill.asset, fill.time.date(), -fill.quantity]:
            found |= {fill.id, others.pop()}
        else:
            unpaired[fill.asset, fill.time.date(), fill.quantity].append(fill.id)
    return found


def _matched(orders: list[OrderRecord], booked: list[Booking], new: list[Booking]) -> list[_Group]:
    """Credit each new fill to an order for its asset and side, and update the orders."""
    parts, by_side = defaultdict(list), defaultdict(list)
    for order in orders:
        parts[order.time, order.asset, order.quantity > 0, order.leg == "flatten"].append(order)
    groups = [_Group(own) for own in parts.values()]
    by_id = {order.id: group for group in groups for order in group.orders}
    for group in groups:
        by_side[group.first.asset, group.first.quantity > 0].append(group)
    for fill in (entry for entry in (*booked, *new) if entry.order_id in by_id):
        by_id[fill.order_id].fills.append(fill)
    for fill in (entry for entry in new if entry.kind == "fill" and not entry.order_id):
        latest = fill.time + (clock.DAY if fill.time == fill.time.normalize() else _ZONES)
        recent = by_side[fill.asset, fill.quantity > 0][-50:]
        waiting = [g for g in recent if g.orders[-1].status == "open" and g.placed < latest]
        ended = [g for g in recent if fill.time - _ORDER_LIFE < g.first.closed_at <= fill.time]
        unfilled = [g for g in waiting if not g.is_filled]
        exact = [g for g in unfilled + ended if not g.fills and g.size == abs(fill.quantity)]
        if found := exact or unfilled or waiting[-1:] or ended[-1:]:
            found[0].fills.append(fill)
            fill.order_id = found[0].first.id
    for group in groups:
        group.update()
    return groups


def _repeated(rows: list[Booking]) -> set[str]:
    """Return the places of the rows that repeat another, also in any id that the broker gave."""
    by_day = (
        row if row.kind == "fill" else replace(row, time=row.time.normalize()) for row in rows[::-1]
    )
    firsts = {(_key(row), row.order_id): row.id for row in by_day}
    return {row.id for row in rows} - set(firsts.values())


def _due(orders: list[OrderRecord], newest: pd.Timestamp | None) -> list[OrderRecord]:
    """Return the open orders after which a bar has closed, so that their fills should be known."""
    placed = ((o, o.closed_at if o.leg == "flatten" else o.time) for o in orders)
    return [order for order, time in placed if order.status == "open" and newest and time < newest]
