"""The ledger's plain case as one loop on the CPU: long only, unlevered, and a fee as the only cost.

It restates `execute`, `settle` and `equity` for that case, and property tests hold the two equal.
Numba compiles it on first use and keeps the result, so users need no compiler.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from trl_trading.ledger.book import RUINED
from trl_trading.ledger.execution import DUST
from trl_trading.ledger.rationing import LOT_NUDGE, MARGIN
from trl_trading.ledger.types import Reason

_NO_PRICE, _NO_SHORT = int(Reason.NO_PRICE), int(Reason.NO_SHORT)
_LOT_SIZE, _CASH, _RUIN = int(Reason.LOT_SIZE), int(Reason.CASH), int(Reason.RUIN)
_SAME = 1e-9  # an order that changes by less than this fraction was not cut
_FEW = 64  # assets
_BUY, _SELL, _LOT = range(3)  # the rows of `terms`
Array = np.ndarray


def _compiled(function: Callable[..., Any]) -> Any:
    compile_ = partial(njit, function, error_model="numpy", nogil=True)
    try:
        return compile_(cache=True)
    except RuntimeError:  # Numba can write neither beside the package nor in the home folder
        return compile_()


@_compiled
def trade(
    cash: Array,
    position: Array,
    orders: Array,
    rows: Array,
    prices: Array,
    live: Array,
    terms: Array,
    largest_first: bool,
    record: Array,
) -> tuple[Array, Array]:
    """Fill and book `[B, A]` orders. Returns the new cash and positions.

    Args:
        rows: `[B]`, each account's row of the `[time, asset]` tables `prices` and `live`.
        terms: `[3, A]`: the fee on buys, the fee on sales, and the lot or 0.
        record: `[4, B, A]`, or empty. It comes with each order's reason in its first plane, and
            leaves with the reason, quantity, price and cost of each fill.
    """
    accounts, assets = position.shape
    new_cash, new_position = np.empty_like(cash), np.empty_like(position)
    allowed, filled, spare = np.empty(assets), np.empty(assets), np.empty((2, assets), np.int64)
    # Rows are indexed, not sliced, and each loop does one thing, so that it can be vectorised.
    for b in range(accounts):
        row, worth = rows[b], cash[b, 0]
        for a in range(assets):
            worth += position[b, a] * prices[row, a]
        for a in range(assets):
            asked, whole = orders[b, a], -position[b, a]
            noise = (abs(asked) * prices[row, a] < DUST * worth) & (asked != whole)
            allowed[a] = 0.0 if noise else asked
            covered = allowed[a] if live[row, a] else 0.0
            filled[a] = whole if covered <= whole else _whole_lots(covered, terms[_LOT, a])
        for a in range(assets if record.size else 0):
            tradable = allowed[a] if live[row, a] else 0.0
            covered = max(tradable, -position[b, a])
            why = _blame(record[0, b, a], allowed[a], tradable, _NO_PRICE)
            why = _blame(why, tradable, covered, _NO_SHORT)
            record[0, b, a], allowed[a] = _blame(why, covered, filled[a], _LOT_SIZE), filled[a]
        room, need = cash[b, 0], 0.0
        for a in range(assets):
            room -= min(filled[a], 0.0) * prices[row, a] * (1 - terms[_SELL, a])
            need += max(filled[a], 0.0) * prices[row, a] * (1 + terms[_BUY, a])
        room = 0.0 if room < DUST * worth else room
        if need > room and largest_first:
            _largest_first(filled, room, prices[row], terms, spare)
        elif need > room:
            share = room / need * (1 - MARGIN)
            for a in range(assets):
                cut = _whole_lots(filled[a] * share, terms[_LOT, a])
                filled[a] = cut if filled[a] > 0 else filled[a]
        paid = 0.0
        for a in range(assets):
            value = filled[a] * prices[row, a]
            cost = max(value * terms[_BUY, a], -value * terms[_SELL, a])
            paid += cost + value
            new_position[b, a] = position[b, a] + filled[a]
            if record.size:
                record[0, b, a] = _blame(record[0, b, a], allowed[a], filled[a], _CASH)
                record[1, b, a], record[2, b, a], record[3, b, a] = filled[a], prices[row, a], cost
        new_cash[b, 0] = cash[b, 0] - paid
    return new_cash, new_position


@_compiled
def mark(
    cash: Array,
    position: Array,
    rows: Array,
    closes: Array,
    live: Array,
    last_equity: Array,
    peak: Array,
    halted: Array,
) -> tuple[Array, Array, Array, Array, Array]:
    """The prices, `live`, equity, its peak and `halted` of each account at the close of `rows`."""
    price, tradable = np.empty_like(position), np.empty(position.shape, np.bool_)
    equity, peak, halted = cash.copy(), peak.copy(), halted.copy()
    for b, row in enumerate(rows):
        value = 0.0
        for a in range(position.shape[1]):
            price[b, a], tradable[b, a] = closes[row, a], live[row, a]
            value += position[b, a] * closes[row, a]
        equity[b, 0] += value
        peak[b, 0] = max(peak[b, 0], equity[b, 0])
        if equity[b, 0] <= RUINED * last_equity[b, 0]:
            halted[b, 0] = _RUIN
    return price, tradable, equity, peak, halted


@_compiled
def _largest_first(quantity: Array, room: float, price: Array, terms: Array, spare: Array) -> None:
    """Cut the buys in `quantity` to `room`, serving them from the most units down."""
    buys = 0
    for a in range(len(quantity)):
        spare[0, buys] = a
        buys += quantity[a] > 0
    if len(quantity) > _FEW:
        spare[1] = np.argsort(-quantity, kind="mergesort")
    else:  # counting the orders ahead of each has no branches to mispredict
        for index in range(buys):
            a, ahead = spare[0, index], 0
            for other in range(len(quantity)):
                tied = (quantity[other] == quantity[a]) & (other < a)
                ahead += (quantity[other] > quantity[a]) | tied
            spare[1, ahead] = a
    for index in range(buys):
        a = spare[1, index]
        each = price[a] * (1 + terms[_BUY, a])
        if terms[_LOT, a] * each > room:
            quantity[a] = 0.0
        elif quantity[a] * each > room:
            quantity[a] = _whole_lots(room / each * (1 - MARGIN), terms[_LOT, a])
        room -= quantity[a] * each


@_compiled
def _whole_lots(quantity: float, lot: float) -> float:
    rounded = np.trunc(quantity / lot * LOT_NUDGE) * lot
    return rounded if lot else quantity


@_compiled
def _blame(reason: float, before: float, after: float, limit: int) -> float:
    return reason if abs(after - before) <= _SAME * abs(before) else limit
