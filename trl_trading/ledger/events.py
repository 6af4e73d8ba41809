"""What can happen to an account within a bar: trades, interest, stops, margin calls and exits.

Each event prepares its fills in the assets, and `_book` books them. `kernel.run` puts the events in
order, and `docs/market-model.md` states their rules.
"""

import numpy as np

from trl_trading.ledger.execution import (
    Account,
    Asset,
    Assets,
    execute,
    sign,
    trading_cost,
    within_volume,
)
from trl_trading.ledger.jit import compiled, expanded, inlined
from trl_trading.ledger.lanes import Floats, Mask, any_of, lane, take, where
from trl_trading.ledger.types import Event, Reason, Recorders

_TOUCH = 1e-8  # a price this near to a level has reached it: 100 * 1.1 is above 110
Array = np.ndarray


@compiled
def trade(account: Account, assets: Assets, log: Recorders) -> None:
    """Fill the orders, and keep each position's average entry price, stop and take."""
    execute(account, assets)
    tape(account, assets, log, Event.TRADE)
    for index in range(len(assets) if account.has_stops else 0):
        asset = assets[index]
        grows = asset.filled * (asset.position + asset.filled) > 0
        asset.entry = entry_after(asset)
        asset.stop = where(grows, asset.new_stop, asset.stop)
        asset.take = where(grows, asset.new_take, asset.take)
    for index in range(len(assets) if account.explains else 0):
        asset = assets[index]
        is_cut = (asset.fill_reason == Reason.VOLUME) | (asset.fill_reason == Reason.NO_PRICE)
        asset.pending &= is_cut | ~asset.tradable
    _book(account, assets, log)


@inlined
def entry_after(asset: Asset) -> Floats:
    """Return the average price paid for what is held once the order has filled."""
    before, after = asset.position, asset.position + asset.filled
    blended = (before * asset.entry + asset.filled * asset.price) / after
    kept = where(before * asset.filled > 0, blended, asset.entry)
    return where(before * after <= 0, asset.price, kept)


@compiled
def accrue(account: Account, assets: Assets, log: Recorders) -> None:
    """Book interest, borrow fees, funding and the cost of rolling."""
    tape(account, assets, log, Event.ACCRUAL)
    owed = borrow = funding = roll = 0.0
    for asset in assets:
        value = asset.position * asset.price
        owed, borrow = owed + max(-value, 0.0), borrow + max(-value, 0.0) * asset.borrow
        funding, roll = funding + value * asset.funding, roll + abs(value) * asset.roll_cost
    free = free_cash(account, assets)
    interest = free * where(free > 0, account.cash_interest, account.loan_interest)
    interest += owed * account.short_interest
    account.cash += interest - (borrow + funding + roll) * account.years
    account.interest += interest
    account.borrow -= borrow * account.years
    account.funding -= funding * account.years
    account.roll -= roll * account.years


@inlined
def free_cash(account: Account, assets: Assets) -> Floats:
    """Return the cash that backs no short sale. With futures, that is all of the collateral."""
    free = account.cash
    for asset in assets:
        value = asset.position * asset.price
        free += value if account.futures else min(value, 0.0)
    return free


@compiled
def pay_dividends(account: Account, assets: Assets, payout: Array, log: Recorders) -> None:
    """Turn the dividend that an adjusted price would reinvest into cash, at the last close.

    Positions and orders then stand for as many real shares as they did before.
    """
    for index, asset in enumerate(assets):
        share = take(payout, account.bar, index)
        asset.filled, asset.fill_price = -asset.position * share, asset.close
        asset.cost, asset.fill_reason = 0.0, Reason.DIVIDEND.value
        asset.asked -= asset.asked * share
    _force(account, assets, log, Event.DIVIDEND)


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
    asset.asked = where(exited, asset.asked * 0.0, asset.asked)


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
    _book(account, assets, log)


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
    for is_second in range(2 if account.has_stops and account.limits_size else 1):
        for index, asset in enumerate(assets):
            is_long, high, low = asset.position > 0, take(highs, bar, index), take(lows, bar, index)
            asset.worst, asset.trigger = where(is_long, low, high), 0.0
            if account.has_stops and not is_second:
                _find_trigger(asset, asset.worst, where(is_long, high, low))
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
        _force(account, assets, log, Event.LIQUIDATION)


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
    _force(account, assets, log, Event.CLOSE_OUT)


@compiled
def delist(account: Account, assets: Assets, delisted: Array, log: Recorders) -> None:
    """Close delisted positions at their last price, for the usual costs and the haircut."""
    bar = account.bar
    for index, asset in enumerate(assets):
        is_gone = take(delisted, bar, index)
        asset.volume = where(is_gone, np.inf, asset.volume)  # so that it has no impact
        _prepare(account, asset, where(is_gone, -asset.position, 0.0), asset.price, Reason.DELISTED)
        asset.cost += abs(asset.filled) * asset.price * account.delist_haircut
    _force(account, assets, log, Event.DELISTING)


@compiled
def exit_at(account: Account, assets: Assets, prices: Array, log: Recorders) -> None:
    """Close the positions that have a price in this bar's `Targets.exits`."""
    for index, asset in enumerate(assets):
        price = take(prices, account.number, index)
        leaves = price > 0  # and so not NaN
        quantity = where(leaves & asset.live, -asset.position, 0.0)
        _prepare(account, asset, quantity, where(leaves, price, asset.price), Reason.STOP_LOSS)
        asset.pending &= ~leaves
    _force(account, assets, log, Event.CLOSE_OUT)


@inlined
def _prepare(account: Account, asset: Asset, quantity: Floats, price: Floats, why: Floats) -> None:
    """Set up a forced fill."""
    asset.filled, asset.fill_price, asset.fill_reason = quantity, price, why
    asset.cost = trading_cost(account, asset, quantity, price)


@compiled
def _force(account: Account, assets: Assets, log: Recorders, event: Event) -> None:
    """Book the forced fills, if there are any."""
    fills = False
    for asset in assets:
        fills |= asset.filled != 0
    if any_of(fills):
        tape(account, assets, log, event)
        _book(account, assets, log)


@compiled
def _book(account: Account, assets: Assets, log: Recorders) -> None:
    """Book the fills: cash changes by `-(quantity * price + cost)`."""
    paid = traded = costs = 0.0
    for asset in assets:
        value = asset.filled * asset.fill_price
        paid, traded, costs = paid + (value + asset.cost), traded + abs(value), costs + asset.cost
        asset.position += asset.filled
    account.cash -= paid
    account.traded += traded
    account.costs += costs
    for number in range(account.count if len(log.fills) else 0):
        _log(account, assets, log.fills, number)


@expanded
def _log(account: Account, assets: Assets, fills: Array, number: int) -> None:
    """Add a row for each fill and each dropped order of one lane, with sales before purchases."""
    is_trade = account.event == Event.TRADE
    for buys in range(2):
        for index, asset in enumerate(assets):
            filled, why = lane(asset.filled, number), lane(asset.fill_reason, number)
            asked = lane(asset.asked, number) if is_trade else filled
            is_news = is_trade if account.previews else filled != 0 or (asked != 0 and why != 0)
            if not is_news or (filled > 0) != buys:
                continue
            if account.fills < len(fills):
                row = fills[account.fills]
                row[0], row[1] = lane(account.number, number), index
                row[2], row[3], row[4] = lane(account.bar, number), account.step, why
                row[5], row[6] = asked, filled
                row[7], row[8] = lane(asset.fill_price, number), lane(asset.cost, number)
            account.fills += 1


@inlined
def tape(account: Account, assets: Assets, log: Recorders, event: Event) -> None:
    """Name the event that is about to be booked, and keep what a backward pass needs of it."""
    account.event = event.value
    if account.events < len(log.accounts):
        log.accounts[account.events] = account
        copy_assets(account, assets, log.assets[account.events])
    account.events += 1


@compiled
def copy_assets(account: Account, sources: Assets, copies: Assets) -> None:
    """Copy the fields that the account's event reads, and that a later event may change."""
    for index, source in enumerate(sources):
        copy = copies[index]
        copy.position, copy.price = source.position, source.price
        if account.event == Event.ACCRUAL:
            continue
        if account.has_stops:
            copy.entry, copy.stop, copy.take = source.entry, source.stop, source.take
            copy.trigger, copy.trigger_price = source.trigger, source.trigger_price
        if account.event == Event.DECISION:
            copy.close, copy.tradable = source.close, source.tradable
            continue
        copy.live, copy.volume, copy.half_spread = source.live, source.volume, source.half_spread
        copy.asked, copy.exited, copy.filled = source.asked, source.exited, source.filled
        if account.event != Event.TRADE:
            copy.fill_price, copy.worst = source.fill_price, source.worst
