"""The market model: all that happens to an account from one close to the next, in order.

`docs/market-model.md` states the rules. The functions are compiled, and work on one `ACCOUNT` and
its array of `ASSET` at a time. Each event prepares its fills in the assets, and `_book` books them.
"""

import numpy as np

from trl_trading.ledger import types
from trl_trading.ledger.execution import (
    Account,
    Asset,
    Assets,
    execute,
    limit_weights,
    size_order,
    trading_cost,
    within_volume,
)
from trl_trading.ledger.jit import compiled, entry_point, expanded, inlined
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
_TOUCH = 1e-8  # a price this near to a level has reached it: 100 * 1.1 is above 110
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

    Returns the number of fills, which may be more than the log could hold.
    """
    opens, highs, lows, closes, live, volume, spread, funding, delisted, schedule, accrual = market
    values, kinds, reasons, stops, takes, exits, every, retry, reopen = targets
    bars, prices, tradable, totals, holdings = history
    account = accounts[0]
    account.has_stops = len(holdings) > 1
    for number in range(*numbers):
        account.number, account.step, account.bar = number, steps[0], bars[number] + steps[0]
        _load(account, assets, totals, holdings)
        if steps[0]:
            _load_close(assets, closes[account.bar], live[account.bar])
        else:
            _load_close(assets, prices[0, number], tradable[0, number])
        for step in range(*steps):
            row, coming = account.bar, account.bar + 1
            account.traded = account.costs = 0.0

            # The decision, which the rules may overrule.
            has_orders = every == 1 or step % every == 0
            if has_orders:
                at = step if every == 1 else step // every, number
                _read_targets(
                    assets, values[at], kinds[_within(kinds, at)], reasons[_within(reasons, at)]
                )
                if account.has_stops:
                    _read_levels(assets, stops[_within(stops, at)], takes[_within(takes, at)])
            if retry:
                _size_pending(account, assets, reopen)
            else:
                _size_orders(account, assets, has_orders)
            if account.halted or len(schedule):
                has_orders |= _overrule(account, assets, schedule, row)
            _tape(account, assets, log, Event.DECISION.value)
            if account.has_stops:
                _protect(assets)

            # The time that the market is shut, and then the bar from its open.
            for is_open in range(0 if account.fills_at_close or len(accrual) else 1, 2):
                account.bar = row + is_open
                for index, asset in enumerate(assets):
                    asset.price = opens[coming, index] if is_open else asset.close
                    asset.live = live[account.bar, index]
                for index in range(len(assets) if len(volume) else 0):
                    assets[index].volume = volume[account.bar, index]
                for index in range(len(assets) if len(spread) else 0):
                    asset, half = assets[index], spread[account.bar, index] / 2
                    asset.buy_rate, asset.sell_rate = asset.buy_fee + half, asset.sell_fee + half
                for index in range(len(assets) if len(funding) else 0):
                    assets[index].funding = funding[row, index]
                if is_open and account.has_stops:
                    _exit_gapped(account, assets, log)
                if is_open and len(schedule):
                    _close_out(account, assets, schedule[coming, _AT_OPEN], log)
                if has_orders and account.fills_at_close != is_open:
                    _trade(account, assets, log)
                if len(accrual):
                    _accrue(account, assets, accrual[coming, is_open], log)
            if account.has_stops or account.on_margin:
                _cross_range(account, assets, highs[coming], lows[coming], log)

            # The close.
            _load_close(assets, closes[coming], live[coming])
            if len(schedule):
                _close_out(account, assets, schedule[coming, _AT_CLOSE], log)
            if len(delisted):
                _delist(account, assets, delisted[coming], log)
            if len(exits):
                _exit_at(account, assets, exits[step, number], log)
            _mark(account, assets)
            if not len(log.accounts):
                _store(account, assets, totals, holdings)
        for index in range(0 if len(log.accounts) else len(assets)):
            asset = assets[index]
            prices[1, number, index], tradable[1, number, index] = asset.close, asset.tradable
    return account.fills


@entry_point("the ledger's order sizes")
def size(
    accounts: Array, assets: Assets, targets: TargetArrays, history: HistoryArrays, out: Array
) -> None:
    """Write the quantity and the reason of each order into `out`, `[2, B, A]`."""
    for number in range(len(history.bar)):
        size_first(accounts[0], assets, targets, history, number)
        for index, asset in enumerate(assets):
            out[0, number, index], out[1, number, index] = asset.asked, asset.reason


@expanded
def size_first(
    account: Account, assets: Assets, targets: TargetArrays, history: HistoryArrays, number: int
) -> None:
    """Size one account's first decision, also in assets that are not tradable."""
    account.number, at = number, (0, number)
    _load(account, assets, history.totals, history.holdings)
    _load_close(assets, history.price[at], history.tradable[at])
    kinds, reasons = targets.kind, targets.reason
    _read_targets(
        assets, targets.value[at], kinds[_within(kinds, at)], reasons[_within(reasons, at)]
    )
    if account.max_gross < np.inf:
        limit_weights(account, assets)
    for asset in assets:
        size_order(account, asset)


@inlined
def _size_orders(account: Account, assets: Assets, decides: bool) -> None:
    if decides and account.max_gross < np.inf:
        limit_weights(account, assets)
    for asset in assets:
        if decides:
            size_order(account, asset)
        else:
            asset.asked = asset.new_stop = asset.new_take = 0.0
            asset.reason = Reason.ORDER.value
        asset.forced = asset.exited = False
        if not asset.tradable:
            asset.asked *= 0.0  # a NaN stays


@compiled
def _overrule(account: Account, assets: Assets, schedule: Array, row: int) -> bool:
    """Replace the orders by exits where the account must hold nothing. Return whether any is."""
    overruled = False
    for index, asset in enumerate(assets):
        if why := account.halted or schedule[row, _AFTER_DECISION, index]:
            asset.asked = -asset.position if asset.tradable else 0.0
            asset.reason, asset.forced, overruled = why, True, True
    return overruled


@inlined
def _protect(assets: Assets) -> None:
    """Give the orders' stops and takes to positions that have none, such as starting holdings."""
    for asset in assets:
        asset.stop = asset.new_stop if asset.stop == 0 else asset.stop
        asset.take = asset.new_take if asset.take == 0 else asset.take


@compiled
def _size_pending(account: Account, assets: Assets, reopen: bool) -> None:
    """Order what is still missing from the value that each asset's latest weight stood for."""
    for asset in assets:
        if account.step == 0:
            asset.wanted_value, asset.pending = 0.0, False
        if reopen and asset.position == 0 and asset.wanted_value != 0:
            asset.pending = True
        if asset.kind != Kind.HOLD:
            asset.wanted_value, asset.pending = asset.target * account.equity, True
        orders = asset.pending and asset.tradable
        asset.asked = asset.wanted_value / asset.close - asset.position if orders else 0.0


@compiled
def _trade(account: Account, assets: Assets, log: Recorders) -> None:
    """Fill the orders, and keep each position's average entry price, stop and take."""
    execute(account, assets)
    _tape(account, assets, log, Event.TRADE.value)
    for index in range(len(assets) if account.has_stops or account.explains else 0):
        asset = assets[index]
        if asset.pending:
            is_cut = asset.fill_reason in (Reason.VOLUME.value, Reason.NO_PRICE.value)
            asset.pending = is_cut or not asset.tradable
        if account.has_stops:
            before, after = asset.position, asset.position + asset.filled
            if before * after <= 0:
                asset.entry = asset.price
            elif before * asset.filled > 0:
                asset.entry = (before * asset.entry + asset.filled * asset.price) / after
            if asset.filled * after > 0:
                asset.stop, asset.take = asset.new_stop, asset.new_take
    _book(account, assets, log)


@compiled
def _accrue(account: Account, assets: Assets, rates: Array, log: Recorders) -> None:
    """Book interest, borrow fees and funding. Cash that backs a short earns nothing."""
    account.years, account.cash_interest, account.loan_interest = rates[0], rates[1], rates[2]
    if account.years == 0:
        return
    _tape(account, assets, log, Event.ACCRUAL.value)
    free, borrow, funding = account.cash, 0.0, 0.0
    for asset in assets:
        value = asset.position * asset.price
        owed = max(-value, 0.0)
        free, borrow = free - owed, borrow + owed * asset.borrow_rate
        funding += value * asset.funding
    interest = free * (account.cash_interest if free > 0 else account.loan_interest)
    account.cash += interest - (borrow + funding) * account.years


@compiled
def _exit_gapped(account: Account, assets: Assets, log: Recorders) -> None:
    """Fill the stops and takes that the open has gapped through, and cancel their orders."""
    for asset in assets:
        _find_trigger(asset, asset.price, asset.price)
    _exit_triggered(account, assets, log)
    for asset in assets:
        if asset.trigger:
            asset.exited, asset.asked = True, asset.asked * 0.0


@inlined
def _find_trigger(asset: Asset, worst: float, best: float) -> None:
    """Set whether a position reaches its stop-loss or its take-profit, and at what price.

    A gap through either level fills at the open. If the rest of the bar touches both, the stop
    wins. A negative `stop` has triggered before, and so does again at the open.
    """
    asset.trigger, asset.trigger_price = 0, asset.price
    if asset.position == 0 or asset.exited:
        return
    side, near = 1.0 if asset.position > 0 else -1.0, _TOUCH * asset.entry
    stop, take = asset.entry * (1 - side * asset.stop), asset.entry * (1 + side * asset.take)
    if asset.stop < 0 or (asset.stop > 0 and side * (asset.price - stop) <= near):
        asset.trigger = Reason.STOP_LOSS.value
    elif asset.take > 0 and side * (asset.price - take) >= -near:
        asset.trigger = Reason.TAKE_PROFIT.value
    elif asset.stop > 0 and side * (worst - stop) <= near:
        asset.trigger, asset.trigger_price = Reason.STOP_LOSS.value, stop
    elif asset.take > 0 and side * (best - take) >= -near:
        asset.trigger, asset.trigger_price = Reason.TAKE_PROFIT.value, take


@compiled
def _exit_triggered(account: Account, assets: Assets, log: Recorders) -> None:
    """Close the triggered positions, as far as the volume cap allows."""
    triggered = False
    for asset in assets:
        leaves = asset.trigger != 0 and asset.live and asset.position != 0
        quantity = within_volume(account, asset, -asset.position) if leaves else 0.0
        _prepare(account, asset, quantity, asset.trigger_price, asset.trigger)
        triggered |= leaves
    if not triggered:
        return
    _tape(account, assets, log, Event.BRACKET.value)
    for asset in assets:
        if is_stopped(asset):  # what the volume cap leaves goes on selling
            asset.stop, asset.stopped_at = -1.0, account.bar
    _book(account, assets, log)


@inlined
def is_stopped(asset: Asset) -> bool:
    return asset.trigger == Reason.STOP_LOSS and asset.live and asset.position != 0


@compiled
def _cross_range(account: Account, assets: Assets, high: Array, low: Array, log: Recorders) -> None:
    """Check margin, stops and takes from the open through the bar's range, worst price first."""
    for index, asset in enumerate(assets):
        is_long, highest, lowest = asset.position > 0, high[index], low[index]
        asset.worst = lowest if is_long else highest
        if account.has_stops:
            _find_trigger(asset, asset.worst, highest if is_long else lowest)
            if asset.trigger == Reason.STOP_LOSS:  # it leaves there, and falls no further
                asset.worst = asset.trigger_price
    if account.on_margin:
        _check_margin(account, assets, log)
    if not account.has_stops:
        return
    _exit_triggered(account, assets, log)
    if account.on_margin and assets[0].volume < np.inf:  # a stop may have filled in part
        for index, asset in enumerate(assets):
            asset.worst, asset.trigger = low[index] if asset.position > 0 else high[index], 0
        _check_margin(account, assets, log)


@compiled
def _check_margin(account: Account, assets: Assets, log: Recorders) -> None:
    """Liquidate where equity falls to the maintenance margin, or at the open if it is below.

    All prices move together, in a straight line from the open to `worst`.
    """
    before = after = account.cash
    for asset in assets:
        backing = asset.position - account.maintenance_margin * abs(asset.position)
        before, after = before + backing * asset.price, after + backing * asset.worst
    if not after <= 0:
        return
    account.margin_before, account.margin_after = before, after
    way = before / (before - after) if before > 0 else 0.0
    for asset in assets:
        price = asset.price + way * (asset.worst - asset.price)
        quantity = -asset.position if asset.live else 0.0
        _prepare(account, asset, quantity, price, Reason.LIQUIDATION.value)
    _tape(account, assets, log, Event.LIQUIDATION.value)
    _book(account, assets, log)


@compiled
def _close_out(account: Account, assets: Assets, reasons: Array, log: Recorders) -> None:
    """Close the positions that a rule has a reason against, and cancel their orders."""
    closed = False
    for index, asset in enumerate(assets):
        leaves = reasons[index] != 0 and asset.live and asset.position != 0
        _prepare(account, asset, -asset.position if leaves else 0.0, asset.price, reasons[index])
        if leaves:
            asset.exited, asset.asked, closed = True, asset.asked * 0.0, True
    if closed:
        _tape(account, assets, log, Event.CLOSE_OUT.value)
        _book(account, assets, log)


@compiled
def _delist(account: Account, assets: Assets, delisted: Array, log: Recorders) -> None:
    """Close delisted positions at their last price, for the usual costs and the haircut."""
    closed = False
    for index, asset in enumerate(assets):
        closed |= delisted[index] & (asset.position != 0)
    if not closed:
        return
    for index, asset in enumerate(assets):
        quantity = -asset.position if delisted[index] else 0.0
        asset.volume = np.inf if delisted[index] else asset.volume  # so that it has no impact
        _prepare(account, asset, quantity, asset.price, Reason.DELISTED.value)
        asset.cost += abs(quantity) * asset.price * account.delist_haircut
    _tape(account, assets, log, Event.DELISTING.value)
    _book(account, assets, log)


@compiled
def _exit_at(account: Account, assets: Assets, prices: Array, log: Recorders) -> None:
    """Close the positions that have an exit price in `Targets.exits`."""
    for index, asset in enumerate(assets):
        leaves = not np.isnan(prices[index])
        quantity = -asset.position if leaves and asset.live else 0.0
        price = prices[index] if leaves else asset.price
        _prepare(account, asset, quantity, price, Reason.STOP_LOSS.value)
        asset.pending &= not leaves
    _tape(account, assets, log, Event.CLOSE_OUT.value)
    _book(account, assets, log)


@inlined
def _mark(account: Account, assets: Assets) -> None:
    """Value the account at the close, and end it on ruin, a drawdown or a profit target."""
    net = gross = 0.0
    for asset in assets:
        value = asset.position * asset.close
        net, gross = net + value, gross + abs(value)
    equity = account.cash + net
    account.peak = equity if equity > account.peak else account.peak
    if equity <= _RUINED * account.equity:
        account.halted = Reason.RUIN.value
    elif not account.halted:
        if equity <= account.peak * (1 - account.max_drawdown + _REACHED):
            account.halted = Reason.DRAWDOWN.value
        elif equity - account.initial >= account.initial * (account.profit_target - _REACHED):
            account.halted = Reason.PROFIT_TARGET.value
    account.equity, account.gross = equity, gross
    account.step += 1


@inlined
def _prepare(account: Account, asset: Asset, quantity: float, price: float, why: int) -> None:
    """Set up a forced fill."""
    asset.filled, asset.fill_price, asset.fill_reason = quantity, price, why
    asset.cost = trading_cost(account, asset, quantity, price)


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
    if len(log.fills):
        _log(account, assets, log.fills)


@expanded
def _log(account: Account, assets: Assets, fills: Array) -> None:
    """Add a row for each fill and each dropped order, with sales before purchases."""
    for buys in range(2):
        for index, asset in enumerate(assets):
            asked = asset.asked if account.event == Event.TRADE else asset.filled
            is_news = asset.filled != 0 or (asked != 0 and asset.fill_reason != Reason.ORDER)
            if account.previews:
                is_news = account.event == Event.TRADE
            if not is_news or (asset.filled > 0) != buys:
                continue
            if account.fills < len(fills):
                row = fills[account.fills]
                row[0], row[1], row[2], row[3] = account.number, index, account.bar, account.step
                row[4], row[5], row[6] = asset.fill_reason, asked, asset.filled
                row[7], row[8] = asset.fill_price, asset.cost
            account.fills += 1


@inlined
def _tape(account: Account, assets: Assets, log: Recorders, event: int) -> None:
    """Name the event that is about to be booked, and copy the account for a backward pass."""
    account.event = event
    if len(log.accounts):
        _copy(account, assets, log.accounts, log.assets)


@compiled
def _copy(account: Account, assets: Assets, accounts: Array, copies: Array) -> None:
    accounts[account.events] = account
    for index in range(len(assets)):
        copies[account.events, index] = assets[index]
    account.events += 1


@inlined
def _load_close(assets: Assets, prices: Array, tradable: Array) -> None:
    for index, asset in enumerate(assets):
        asset.price = asset.close = prices[index]
        asset.tradable = tradable[index]


@inlined
def _read_targets(assets: Assets, values: Array, kinds: Array, reasons: Array) -> None:
    for index, asset in enumerate(assets):
        asset.target, asset.kind, asset.reason = values[index], kinds[index], reasons[index]


@inlined
def _read_levels(assets: Assets, stops: Array, takes: Array) -> None:
    for index, asset in enumerate(assets):
        asset.new_stop, asset.new_take = stops[index], takes[index]


@inlined
def _within(table: Array, at: tuple[int, int]) -> tuple[int, int]:
    """Return the index that broadcasts a constant, `[1, 1, A]`."""
    return min(at[0], table.shape[0] - 1), min(at[1], table.shape[1] - 1)


@inlined
def _load(account: Account, assets: Assets, totals: Array, holdings: Array) -> None:
    """Read the account at the close from which its `step` starts."""
    number, step = account.number, account.step
    account.cash, account.peak = totals[types.CASH, step, number], totals[types.PEAK, step, number]
    account.equity = totals[types.EQUITY, step, number]
    account.initial = totals[types.INITIAL, 0, number]
    account.halted = totals[types.HALTED, step, number]
    for index, asset in enumerate(assets):
        asset.position = holdings[types.POSITION, step, number, index]
    for index in range(len(assets) if account.has_stops else 0):
        asset = assets[index]
        asset.entry = holdings[types.ENTRY, step, number, index]
        asset.stop = holdings[types.STOP, step, number, index]
        asset.take = holdings[types.TAKE, step, number, index]
        asset.stopped_at = holdings[types.STOPPED_AT, step, number, index]


@inlined
def _store(account: Account, assets: Assets, totals: Array, holdings: Array) -> None:
    number, step = account.number, account.step
    totals[types.CASH, step, number], totals[types.PEAK, step, number] = account.cash, account.peak
    totals[types.EQUITY, step, number] = account.equity
    totals[types.HALTED, step, number] = account.halted
    totals[types.GROSS, step, number] = account.gross
    totals[types.TRADED, step, number] = account.traded
    totals[types.COSTS, step, number] = account.costs
    for index, asset in enumerate(assets):
        holdings[types.POSITION, step, number, index] = asset.position
    for index in range(len(assets) if account.has_stops else 0):
        asset = assets[index]
        holdings[types.ENTRY, step, number, index] = asset.entry
        holdings[types.STOP, step, number, index] = asset.stop
        holdings[types.TAKE, step, number, index] = asset.take
        holdings[types.STOPPED_AT, step, number, index] = asset.stopped_at
