"""Forced exits: stops and takes, margin calls, the rules' closing orders, and delistings."""

import numpy as np

from trl_trading.ledger.booking import book, book_forced, tape
from trl_trading.ledger.costs import cost_rate, marginal_cost, sign, trading_cost
from trl_trading.ledger.jit import compiled, expanded, inlined
from trl_trading.ledger.lanes import (
    Floats,
    Mask,
    any_of,
    take,
    where,
)
from trl_trading.ledger.orders import within_volume
from trl_trading.ledger.types import Account, Array, Asset, Assets, Event, Reason, Recorders

_TOUCH = 1e-8  # a price this near to a level has reached it: 100 * 1.1 is above 110


@compiled
def exit_gapped(account: Account, assets: Assets, log: Recorders) -> None:
    """Fill the stops and takes that the open has gapped through, and cancel their orders."""
    for asset in assets:
        asset.exited = False
        _find_trigger(asset, asset.price, asset.price)
    _exit_triggered(account, assets, log)
    for asset in assets:
        _cancel(asset, asset.trigger != 0)


@inlined
def _cancel(asset: Asset, exited: Mask) -> None:
    """Drop an order that was sized for a position that has just gone."""
    asset.exited |= exited
    asset.order_qty = where(exited, asset.order_qty * 0.0, asset.order_qty)


@compiled
def _find_trigger(asset: Asset, worst: Floats, best: Floats) -> None:
    """Set whether a position reaches its stop-loss or its take-profit, and at what price.

    A gap through either level fills at the open. If the rest of the bar touches both, the stop
    wins. A negative `stop` has triggered before, and so does again at the open.
    """
    side, near = sign(asset.position), _TOUCH * asset.entry
    stop, profit = asset.entry * (1 - side * asset.stop), asset.entry * (1 + side * asset.take)
    is_held = (side != 0) & ~asset.exited
    has_stop, has_take = is_held & (asset.stop != 0), is_held & (asset.take > 0)
    gaps_stop = has_stop & ((asset.stop < 0) | (side * (asset.price - stop) <= near))
    gaps_take = has_take & ~gaps_stop & (side * (asset.price - profit) >= -near)
    stops = gaps_stop | (has_stop & ~gaps_take & (side * (worst - stop) <= near))
    takes = has_take & ~stops & (side * (best - profit) >= -near)
    asset.trigger = where(stops, Reason.STOP_LOSS, where(takes, Reason.TAKE_PROFIT, 0.0))
    at_level = (stops | takes) & ~(gaps_stop | gaps_take)
    asset.trigger_price = where(at_level, where(stops, stop, profit), asset.price)


@compiled
def _trigger_backward(asset: Asset, d_price: Floats) -> None:
    """Pass the derivative by `trigger_price` on, unless that is the open."""
    at_level = (asset.trigger != 0) & (asset.trigger_price != asset.price)
    asset.d_entry += where(at_level, d_price * asset.trigger_price / asset.entry, 0.0)
    d_distance = where(at_level, d_price * asset.entry * sign(asset.position), 0.0)
    asset.d_stop -= where(asset.trigger == Reason.STOP_LOSS, d_distance, 0.0)
    asset.d_take += where(asset.trigger == Reason.TAKE_PROFIT, d_distance, 0.0)


@compiled
def _exit_triggered(account: Account, assets: Assets, log: Recorders) -> None:
    """Close the triggered positions, as far as the volume cap allows."""
    triggered = False
    for asset in assets:
        triggered |= asset.trigger != 0
    if not any_of(triggered):
        return
    for asset in assets:
        whole = where((asset.trigger != 0) & asset.live, -asset.position, 0.0)
        _prepare(
            account, asset, within_volume(account, asset, whole), asset.trigger_price, asset.trigger
        )
    tape(account, assets, log, Event.BRACKET)
    for asset in assets:  # what the volume cap leaves goes on selling
        asset.stop = where(is_stopped(asset), -1.0, asset.stop)
        asset.stopped_at = where(is_stopped(asset), account.bar, asset.stopped_at)
    book(account, assets, log)


@inlined
def is_stopped(asset: Asset) -> Mask:
    return (asset.trigger == Reason.STOP_LOSS) & asset.live & (asset.position != 0)


@compiled
def cross_range(
    account: Account, assets: Assets, highs: Array, lows: Array, log: Recorders
) -> None:
    """Check margin, stops and takes from the open through the bar's range, worst price first."""
    bar = account.bar
    # A stop that the volume cap cuts leaves a position, so margin is then checked a second time.
    passes = 2 if account.has_stops and account.limits_size else 1
    for is_second in range(passes):
        for index, asset in enumerate(assets):
            is_long, high, low = asset.position > 0, take(highs, bar, index), take(lows, bar, index)
            asset.worst, asset.trigger = where(is_long, low, high), 0.0
            if account.has_stops and not is_second:
                best = where(is_long, high, low)
                if account.has_limits:  # the best price may have come before the order filled
                    best = where(asset.rested, asset.price, best)
                _find_trigger(asset, asset.worst, best)
                stops = asset.trigger == Reason.STOP_LOSS  # it leaves there, and falls no further
                asset.worst = where(stops, asset.trigger_price, asset.worst)
        if account.on_margin:
            _check_margin(account, assets, log)
        if account.has_stops:
            _exit_triggered(account, assets, log)


@expanded
def _check_margin(account: Account, assets: Assets, log: Recorders) -> None:
    """Liquidate where equity falls to the maintenance margin, or at the open if it is below.

    All prices move together, in a straight line from the open to `worst`.
    """
    before = after = account.cash
    for asset in assets:
        backing = asset.position - account.maintenance_margin * abs(asset.position)
        before, after = before + backing * asset.price, after + backing * asset.worst
    is_called = after <= 0
    if any_of(is_called):
        account.margin_before, account.margin_after = before, after
        way = where(is_called & (before > 0), before / (before - after), 0.0)
        for asset in assets:
            price = asset.price + way * (asset.worst - asset.price)
            quantity = where(is_called & asset.live, -asset.position, 0.0)
            _prepare(account, asset, quantity, price, Reason.LIQUIDATION)
        book_forced(account, assets, log, Event.LIQUIDATION)


@expanded
def _margin_call_backward(account: Account, assets: Assets) -> Floats:
    """Undo the search for the point of a liquidation. Return what that adds to `d_cash`."""
    before, after = account.margin_before, account.margin_after
    per_fall = where((before > 0) & (after <= 0), 1 / (before - after), 0.0)
    d_way = 0.0
    for asset in assets:
        d_way += asset.d_price * (asset.worst - asset.price) * per_fall * per_fall
    d_before, d_after = -d_way * after, d_way * before
    for asset in assets:
        slope = 1 - account.maintenance_margin * sign(asset.position)
        asset.d_position += slope * (d_before * asset.price + d_after * asset.worst)
        if account.has_stops:
            d_worst = asset.d_price * before * per_fall + d_after * slope * asset.position
            _trigger_backward(asset, where(asset.trigger == Reason.STOP_LOSS, d_worst, 0.0))
    return d_before + d_after


@compiled
def close_out(
    account: Account, assets: Assets, schedule: Array, moment: int, log: Recorders
) -> None:
    """Close the positions that a rule has a reason against, and cancel their orders."""
    bar = account.bar
    for index, asset in enumerate(assets):
        why = take(schedule, bar, moment * len(assets) + index)
        leaves = (why != 0) & asset.live & (asset.position != 0)
        _prepare(account, asset, where(leaves, -asset.position, 0.0), asset.price, why)
        _cancel(asset, leaves)
    book_forced(account, assets, log, Event.CLOSE_OUT)


@compiled
def delist(account: Account, assets: Assets, delisted: Array, log: Recorders) -> None:
    """Close delisted positions at their last price, for the usual costs and the haircut."""
    bar = account.bar
    for index, asset in enumerate(assets):
        is_gone = take(delisted, bar, index)
        asset.volume = where(is_gone, np.inf, asset.volume)  # so that it has no impact
        _prepare(account, asset, where(is_gone, -asset.position, 0.0), asset.price, Reason.DELISTED)
        asset.cost += abs(asset.filled) * asset.price * account.delist_haircut
    book_forced(account, assets, log, Event.DELISTING)


@compiled
def exit_at(account: Account, assets: Assets, prices: Array, log: Recorders) -> None:
    """Close the positions that have a price in this bar's `Targets.exits`."""
    for index, asset in enumerate(assets):
        price = take(prices, account.number, index)
        leaves = price > 0  # and so not NaN
        quantity = where(leaves & asset.live, -asset.position, 0.0)
        _prepare(account, asset, quantity, where(leaves, price, asset.price), Reason.STOP_LOSS)
        asset.pending &= ~leaves
    book_forced(account, assets, log, Event.CLOSE_OUT)


@inlined
def _prepare(account: Account, asset: Asset, quantity: Floats, price: Floats, why: Floats) -> None:
    """Set up a forced fill."""
    asset.filled, asset.fill_price, asset.fill_reason = quantity, price, why
    asset.cost = trading_cost(account, asset, quantity, price)


@compiled
def exit_backward(account: Account, assets: Assets, d_cash: Floats) -> Floats:
    """Undo forced fills. Like the other events, it returns the `d_cash` of before."""
    haircut = account.delist_haircut if account.event == Event.DELISTING else 0.0
    for asset in assets:
        quantity, price = asset.filled, asset.fill_price
        rate = cost_rate(account, asset, quantity, price, 1.0)
        asset.d_price = -d_cash * (quantity + abs(quantity) * rate)
        proceeds = price * (1 + haircut * sign(quantity)) + marginal_cost(
            account, asset, quantity, price
        )
        is_whole = (quantity == -asset.position) & (quantity != 0)  # or the volume cap has fixed it
        asset.d_position = where(is_whole, d_cash * proceeds, asset.d_position)
        if account.event == Event.BRACKET:
            asset.d_stop = where(is_stopped(asset), 0.0, asset.d_stop)
            _trigger_backward(asset, asset.d_price)
    if account.event == Event.LIQUIDATION:
        return d_cash + _margin_call_backward(account, assets)
    return d_cash
