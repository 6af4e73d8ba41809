"""Booking fills, logging them, and the tape that the backward pass reads."""

from trl_trading.ledger import types
from trl_trading.ledger.jit import compiled, expanded, inlined
from trl_trading.ledger.lanes import (
    any_of,
    lane,
)
from trl_trading.ledger.types import Account, Array, Assets, Event, Recorders


@compiled
def book_forced(account: Account, assets: Assets, log: Recorders, event: Event) -> None:
    """Book the forced fills, if there are any."""
    fills = False
    for asset in assets:
        fills |= asset.filled != 0
    if any_of(fills):
        tape(account, assets, log, event)
        book(account, assets, log)


@compiled
def book(account: Account, assets: Assets, log: Recorders) -> None:
    """Book the fills: cash changes by `-(quantity * price + cost)`."""
    paid = traded = costs = 0.0
    for asset in assets:
        value = asset.filled * asset.fill_price
        paid, traded, costs = paid + (value + asset.cost), traded + abs(value), costs + asset.cost
        asset.position += asset.filled
    account.cash -= paid
    account.traded += traded
    account.costs += costs
    if len(log.fills):
        for number in range(account.count):
            _log(account, assets, log.fills, number)


@expanded
def _log(account: Account, assets: Assets, fills: Array, number: int) -> None:
    """Add a row for each fill and each dropped order of one lane, with sales before purchases."""
    is_trade = account.event == Event.TRADE
    for buys in range(2):
        for index, asset in enumerate(assets):
            filled, why = lane(asset.filled, number), lane(asset.fill_reason, number)
            requested = lane(asset.order_qty, number) if is_trade else filled
            is_news = is_trade if account.dry_run else filled != 0 or (requested != 0 and why != 0)
            if not is_news or (filled > 0) != buys:
                continue
            if account.fills < len(fills):
                row = fills[account.fills]
                row[types.OF_ACCOUNT], row[types.OF_ASSET] = lane(account.number, number), index
                row[types.AT_BAR], row[types.IN_STEP] = lane(account.bar, number), account.step
                row[types.REASON], row[types.ORDERED], row[types.QUANTITY] = why, requested, filled
                row[types.PRICE] = lane(asset.fill_price, number)
                row[types.COST] = lane(asset.cost, number)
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
        copy.order_qty, copy.exited, copy.filled = source.order_qty, source.exited, source.filled
        if account.event != Event.TRADE:
            copy.fill_price, copy.worst = source.fill_price, source.worst
