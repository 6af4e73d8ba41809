"""The kernel: it reads accounts, takes them through each bar's events in order, and writes them.

It is compiled, and moves `lanes.WIDTH` accounts at a time through one `ACCOUNT` record and an array
of `ASSET`. Where fewer are left, the last fills the spare lanes too.
"""

import numpy as np

from trl_trading.ledger import events, types
from trl_trading.ledger.execution import Account, Assets, size_orders
from trl_trading.ledger.jit import compiled, entry_point, expanded, inlined
from trl_trading.ledger.lanes import WIDTH, Floats, any_of, lane_numbers, put, take, where
from trl_trading.ledger.types import (
    Event,
    HistoryArrays,
    Kind,
    MarketTables,
    Reason,
    Recorders,
    TargetArrays,
)

# A liquidation at exactly zero leaves rounding noise of either sign, so an account is ruined once
# it has this fraction of its equity of the bar before.
_RUINED = 1e-12
_REACHED = 1e-12  # equity that misses a rule's threshold by this fraction has reached it
_AFTER_DECISION, _AT_OPEN, _AT_CLOSE = range(3)
Array = np.ndarray


@entry_point("the ledger")
def run(
    accounts: Array,
    assets: Assets,
    market: MarketTables,
    targets: TargetArrays,
    history: HistoryArrays,
    log: Recorders,
    numbers: tuple[int, int],
    steps: tuple[int, int],
) -> int:
    """Move this range of accounts through this range of steps, and write each close to `history`.

    With a tape in `log`, it writes to that instead. Returns the number of fills, which may be more
    than `log` could hold.
    """
    opens, highs, lows, closes, live, volume, spread, funding = market[:8]
    borrow, lots, payout, delisted, members, schedule, accrual = market[8:]
    values, kinds, reasons, stops, takes, exits, bounds, max_gross, stakes, every, retry, reopen = (
        targets
    )
    bars, prices, tradable, last_prices, last_tradable, totals, holdings = history
    account = accounts[0]
    account.max_gross, account.stakes, account.explains = max_gross, stakes, retry or len(log.fills)
    account.fills = account.events = 0
    for first in range(numbers[0], numbers[1], WIDTH):
        number = _load(account, assets, totals, holdings, first, numbers[1], steps[0])
        account.bar = take(bars, number, 0) + steps[0]
        if steps[0]:
            _load_close(assets, closes, live, account.bar)
            _limit_to_members(assets, members, account.bar)
        else:
            _load_close(assets, prices, tradable, number)
        for step in range(*steps):
            row, account.traded, account.costs = account.bar, 0.0, 0.0
            account.interest = account.borrow = account.funding = account.roll = 0.0

            # The decision, which the rules may overrule.
            decision = step // every
            decides = step == decision * every
            if decides:
                _read_targets(account, assets, values[decision], kinds, reasons, decision)
                if account.has_stops:
                    _read_levels(assets, stops, takes, decision, number)
            if retry:
                _size_pending(account, assets, reopen)
            elif decides:
                size_orders(account, assets, bounds)
            has_orders = _overrule(account, assets, schedule, decides)
            events.tape(account, assets, log, Event.DECISION)
            if account.has_stops:
                _protect(assets)

            # The time that the market is shut, and then the bar from its open.
            for is_open in range(0 if account.fills_at_close or len(accrual) else 1, 2):
                account.bar = bar = row + is_open
                if is_open and len(payout):
                    events.pay_dividends(account, assets, payout, log)
                for index in range(len(assets) if len(lots) else 0):
                    assets[index].lot_units = take(lots, bar, index)
                for index, asset in enumerate(assets):
                    asset.price = take(opens, bar, index) if is_open else asset.close
                for index in range(len(assets) if is_open or account.fills_at_close else 0):
                    assets[index].live = take(live, bar, index)
                for index in range(len(assets) if len(volume) else 0):
                    assets[index].volume = take(volume, bar, index)
                for index in range(len(assets) if len(spread) else 0):
                    assets[index].half_spread = take(spread, bar, index) * 0.5
                for index in range(len(assets) if len(funding) else 0):
                    assets[index].funding = take(funding, row, index)
                for index in range(len(assets) if len(borrow) else 0):
                    assets[index].borrow = take(borrow, row, index)
                if is_open and account.has_stops:
                    events.exit_gapped(account, assets, log)
                if is_open and len(schedule):
                    events.close_out(account, assets, schedule, _AT_OPEN, log)
                if has_orders and account.fills_at_close != is_open:
                    events.trade(account, assets, log)
                if len(accrual) and _load_rates(account, accrual, row + 1, 4 * is_open):
                    events.accrue(account, assets, log)
            if account.has_stops or account.on_margin:
                events.cross_range(account, assets, highs, lows, log)

            # The close.
            for index, asset in enumerate(assets):
                asset.price = asset.close = take(closes, row + 1, index)
                asset.tradable = asset.live
            _limit_to_members(assets, members, row + 1)
            if len(schedule):
                events.close_out(account, assets, schedule, _AT_CLOSE, log)
            if len(delisted):
                events.delist(account, assets, delisted, log)
            if len(exits):
                events.exit_at(account, assets, exits[step], log)
            _mark(account, assets)
            if not len(log.accounts):
                _store(account, assets, totals, holdings)
        for index in range(0 if len(log.accounts) else len(assets)):
            put(last_prices, number, index, assets[index].close)
            put(last_tradable, number, index, assets[index].tradable)
    return account.fills


@entry_point("the ledger's order sizes")
def size(
    accounts: Array, assets: Assets, targets: TargetArrays, history: HistoryArrays, out: Array
) -> None:
    """Write the quantity and the reason of each order into `out`, `[2, B, A]`."""
    for first in range(0, len(history.bar), WIDTH):
        number = size_first(accounts[0], assets, targets, history, first)
        for index, asset in enumerate(assets):
            put(out[0], number, index, asset.asked)
            put(out[1], number, index, asset.reason)


@expanded
def size_first(
    account: Account, assets: Assets, targets: TargetArrays, history: HistoryArrays, first: int
) -> Floats:
    """Size the first decision of the accounts from `first` on. Return their numbers."""
    account.max_gross, account.stakes, account.explains = targets.max_gross, targets.stakes, True
    number = _load(account, assets, history.totals, history.holdings, first, len(history.bar), 0)
    _load_close(assets, history.price, history.tradable, number)
    _read_targets(account, assets, targets.value[0], targets.kind, targets.reason, 0)
    size_orders(account, assets, targets.bounds)
    return number


@compiled
def _size_pending(account: Account, assets: Assets, reopen: bool) -> None:
    """Order what is still missing from the value that each asset's latest weight stood for."""
    for asset in assets:
        if account.step == 0:
            asset.wanted_value, asset.pending = 0.0, False
        is_new = asset.kind != Kind.HOLD
        asset.pending |= is_new | ((asset.position == 0) & (asset.wanted_value != 0) & reopen)
        asset.wanted_value = where(is_new, asset.target * account.equity, asset.wanted_value)
        asset.asked = where(asset.pending, asset.wanted_value / asset.close - asset.position, 0.0)


@compiled
def _overrule(account: Account, assets: Assets, schedule: Array, decides: bool) -> bool:
    """Replace the orders by exits where nothing may be held. Return whether there are orders."""
    overruled, bar = False, account.bar
    for index, asset in enumerate(assets):
        if not decides:
            asset.asked = asset.reason = asset.new_stop = asset.new_take = 0.0
        why, asset.takes_orders = account.halted, asset.tradable
        if len(schedule):
            due = take(schedule, bar, _AFTER_DECISION * len(assets) + index)
            why = where(why != 0, why, due)
            asset.takes_orders |= due == Reason.UNIVERSE  # a former member can always be closed
        asset.forced, asset.exited = why != 0, False
        asked = where(asset.forced, -asset.position, asset.asked)
        asset.asked = where(asset.takes_orders, asked, asked * 0.0)  # a NaN stays
        if account.explains:
            asset.reason = where(asset.forced, why, asset.reason)
        overruled |= asset.forced
    return decides or any_of(overruled)


@inlined
def _protect(assets: Assets) -> None:
    """Give the orders' stops and takes to positions that have none, such as starting holdings."""
    for asset in assets:
        asset.stop = where(asset.stop == 0, asset.new_stop, asset.stop)
        asset.take = where(asset.take == 0, asset.new_take, asset.take)


@inlined
def _mark(account: Account, assets: Assets) -> None:
    """Value the account at the close, and end it on ruin, a drawdown or a profit target."""
    net = gross = 0.0
    for asset in assets:
        value = asset.position * asset.close
        net, gross = net + value, gross + abs(value)
    equity = account.cash + net
    account.peak = max(account.peak, equity)
    has_fallen = equity <= account.peak * (1 - account.max_drawdown + _REACHED)
    has_risen = equity - account.initial >= account.initial * (account.profit_target - _REACHED)
    why = where(has_fallen, Reason.DRAWDOWN, where(has_risen, Reason.PROFIT_TARGET, 0.0))
    why = where(account.halted != 0, account.halted, why)
    account.halted = where(equity <= _RUINED * account.equity, Reason.RUIN, why)
    account.equity, account.gross, account.net = equity, gross, net
    account.step += 1


@compiled
def _load_close(assets: Assets, prices: Array, tradable: Array, rows: Floats) -> None:
    for index, asset in enumerate(assets):
        asset.close = take(prices, rows, index)
    for index, asset in enumerate(assets):
        asset.tradable = take(tradable, rows, index)


@compiled
def _limit_to_members(assets: Assets, members: Array, rows: Floats) -> None:
    for index in range(len(assets) if len(members) else 0):
        assets[index].tradable &= take(members, rows, index)


@inlined
def _load_rates(account: Account, accrual: Array, rows: Floats, column: int) -> bool:
    """Read the rates for a stretch of time, and return whether any time passes."""
    account.years, account.cash_interest = (
        take(accrual, rows, column),
        take(accrual, rows, column + 1),
    )
    account.loan_interest = take(accrual, rows, column + 2)
    account.short_interest = take(accrual, rows, column + 3)
    return any_of(account.years != 0)


@compiled
def _read_targets(
    account: Account, assets: Assets, values: Array, kinds: Array, reasons: Array, decision: int
) -> None:
    number = account.number
    for index, asset in enumerate(assets):
        asset.target, asset.kind = (
            take(values, number, index),
            _cell(kinds, decision, number, index),
        )
    for index in range(len(assets) if account.explains else 0):
        assets[index].reason = _cell(reasons, decision, number, index)


@compiled
def _read_levels(assets: Assets, stops: Array, takes: Array, decision: int, number: Floats) -> None:
    for index, asset in enumerate(assets):
        asset.new_stop = _cell(stops, decision, number, index)
        asset.new_take = _cell(takes, decision, number, index)


@inlined
def _cell(table: Array, decision: int, number: Floats, index: int) -> Floats:
    return table[0, 0, 0] if table.size == 1 else take(table[decision], number, index)


@compiled
def _load(
    account: Account,
    assets: Assets,
    totals: Array,
    holdings: Array,
    first: int,
    stop: int,
    step: int,
) -> Floats:
    """Read the accounts from `first` on, at the close where `step` starts. Return their numbers."""
    account.number = number = min(first + lane_numbers(), stop - 1)
    account.count, account.step, account.has_stops = (
        min(WIDTH, stop - first),
        step,
        len(holdings) > 1,
    )
    account.cash = take(totals[types.CASH, step], number, 0)
    account.equity = take(totals[types.EQUITY, step], number, 0)
    account.peak = take(totals[types.PEAK, step], number, 0)
    account.initial = take(totals[types.INITIAL, 0], number, 0)
    account.halted = take(totals[types.HALTED, step], number, 0)
    positions = holdings[types.POSITION, step]
    for index, asset in enumerate(assets):
        asset.position = take(positions, number, index)
    for index in range(len(assets) if account.has_stops else 0):
        asset = assets[index]
        asset.entry = take(holdings[types.ENTRY, step], number, index)
        asset.stop = take(holdings[types.STOP, step], number, index)
        asset.take = take(holdings[types.TAKE, step], number, index)
        asset.stopped_at = take(holdings[types.STOPPED_AT, step], number, index)
    return number


@compiled
def _store(account: Account, assets: Assets, totals: Array, holdings: Array) -> None:
    number, step = account.number, account.step
    put(totals[types.CASH, step], number, 0, account.cash)
    put(totals[types.EQUITY, step], number, 0, account.equity)
    put(totals[types.PEAK, step], number, 0, account.peak)
    put(totals[types.HALTED, step], number, 0, account.halted)
    if account.explains:
        put(totals[types.GROSS, step], number, 0, account.gross)
        put(totals[types.TRADED, step], number, 0, account.traded)
        put(totals[types.COSTS, step], number, 0, account.costs)
        put(totals[types.NET, step], number, 0, account.net)
        put(totals[types.INTEREST, step], number, 0, account.interest)
        put(totals[types.BORROW, step], number, 0, account.borrow)
        put(totals[types.FUNDING, step], number, 0, account.funding)
        put(totals[types.ROLL, step], number, 0, account.roll)
    positions = holdings[types.POSITION, step]
    for index, asset in enumerate(assets):
        put(positions, number, index, asset.position)
    for index in range(len(assets) if account.has_stops else 0):
        asset = assets[index]
        put(holdings[types.ENTRY, step], number, index, asset.entry)
        put(holdings[types.STOP, step], number, index, asset.stop)
        put(holdings[types.TAKE, step], number, index, asset.take)
        put(holdings[types.STOPPED_AT, step], number, index, asset.stopped_at)
