"""The kernel: it takes accounts through each bar's events in order, forwards or backwards.

It moves `lanes.WIDTH` accounts at a time through one `ACCOUNT` record and an array of `ASSET`.
Where fewer are left, the last fills the spare lanes too. Each event's module has its forward and
its backward code, and `docs/market-model.md` states its rules.

The backward pass runs each bar again with a tape, and reads that in reverse, with every branch
fixed. A name that starts with `d_` is the derivative of the loss by that quantity. Rounding to
lots, and stakes, pass no gradient.

It counts units at adjusted prices, so that a split is no event. It sizes the targets itself, since
sizing depends on the account.
"""

from trl_trading.ledger import types
from trl_trading.ledger.booking import copy_assets, tape
from trl_trading.ledger.exits import (
    close_out,
    cross_range,
    delist,
    exit_at,
    exit_backward,
    exit_gapped,
)
from trl_trading.ledger.financing import accrual_backward, accrue, load_rates, pay_dividends
from trl_trading.ledger.history import (
    add_to,
    limit_to_members,
    load_accounts,
    load_close,
    read_levels,
    read_limits,
    read_targets,
    store_accounts,
)
from trl_trading.ledger.jit import compiled, entry_point, expanded, inlined
from trl_trading.ledger.lanes import (
    Floats,
    maximum,
    put,
    take,
    where,
)
from trl_trading.ledger.limits import fill_resting, place_limits
from trl_trading.ledger.numpy_lanes import WIDTH
from trl_trading.ledger.orders import trade, trade_backward
from trl_trading.ledger.sizing import (
    decision_backward,
    overrule,
    protect_holdings,
    size_backward,
    size_orders,
    size_pending,
)
from trl_trading.ledger.types import (
    Account,
    Array,
    Assets,
    Event,
    GradientArrays,
    HistoryArrays,
    MarketTables,
    Reason,
    Recorders,
    TargetArrays,
)

# A liquidation at exactly zero leaves rounding noise of either sign, so an account is ruined once
# it has this fraction of its equity of the bar before.
_RUINED = 1e-12
_REACHED = 1e-12  # equity that misses a rule's threshold by this fraction has reached it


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
    account = accounts[0]
    account.max_gross, account.stakes = targets.max_gross, targets.stakes
    account.record_reasons = targets.retry or len(log.fills)
    account.fills = account.events = 0
    for first in range(numbers[0], numbers[1], WIDTH):
        number = load_accounts(
            account, assets, history.totals, history.holdings, first, numbers[1], steps[0]
        )
        account.bar = take(history.bar, number, 0) + steps[0]
        if steps[0]:
            load_close(assets, market.close, market.live, account.bar)
            limit_to_members(assets, market.members, account.bar)
        else:
            load_close(assets, history.price, history.tradable, number)
        for step in range(*steps):
            row, account.traded, account.costs = account.bar, 0.0, 0.0
            account.interest = account.borrow = account.funding = account.roll = 0.0

            # The decision, which the rules may overrule.
            decision = step // targets.every
            decides = step == decision * targets.every
            if decides:
                read_targets(
                    account, assets, targets.value[decision], targets.kind, targets.reason, decision
                )
                if account.has_stops:
                    read_levels(assets, targets.stop, targets.take, decision, number)
                if account.has_limits:
                    read_limits(assets, targets.limit, decision, number)
            if targets.retry:
                size_pending(account, assets, targets.reopen)
            elif decides:
                size_orders(account, assets, targets.bounds)
            has_orders = overrule(account, assets, market.schedule, decides)
            tape(account, assets, log, Event.DECISION)
            if account.has_stops:
                protect_holdings(assets)

            # The time that the market is shut, and then the bar from its open.
            for is_open in range(2):
                if not (is_open or account.fills_at_close or len(market.accrual)):
                    continue
                account.bar = bar = row + is_open
                if is_open and len(market.payout):
                    pay_dividends(account, assets, market.payout, log)
                if len(market.lots):
                    for index, asset in enumerate(assets):
                        asset.lot_units = take(market.lots, bar, index)
                for index, asset in enumerate(assets):
                    asset.price = take(market.open, bar, index) if is_open else asset.close
                if is_open or account.fills_at_close:
                    for index, asset in enumerate(assets):
                        asset.live = take(market.live, bar, index)
                if len(market.volume):
                    for index, asset in enumerate(assets):
                        asset.volume = take(market.volume, bar, index)
                if len(market.spread):
                    for index, asset in enumerate(assets):
                        asset.half_spread = take(market.spread, bar, index) * 0.5
                if len(market.funding):
                    for index, asset in enumerate(assets):
                        asset.funding = take(market.funding, row, index)
                if len(market.borrow):
                    for index, asset in enumerate(assets):
                        asset.borrow = take(market.borrow, row, index)
                if is_open and account.has_stops:
                    exit_gapped(account, assets, log)
                if is_open and len(market.schedule):
                    close_out(account, assets, market.schedule, types.AT_OPEN, log)
                if is_open and account.has_limits:
                    place_limits(account, assets, market.ticks, market.high, market.low)
                if has_orders and account.fills_at_close != is_open:
                    trade(account, assets, log)
                if len(market.accrual) and load_rates(
                    account, market.accrual, row + 1, types.RATES * is_open
                ):
                    accrue(account, assets, log)
            if account.has_limits:
                fill_resting(account, assets, market.high, market.low, log)
            if account.has_stops or account.on_margin:
                cross_range(account, assets, market.high, market.low, log)

            # The close.
            for index, asset in enumerate(assets):
                asset.price = asset.close = take(market.close, row + 1, index)
                asset.tradable = asset.live
            limit_to_members(assets, market.members, row + 1)
            if len(market.schedule):
                close_out(account, assets, market.schedule, types.AT_CLOSE, log)
            if len(market.delisted):
                delist(account, assets, market.delisted, log)
            if len(targets.exits):
                exit_at(account, assets, targets.exits[step], log)
            _mark(account, assets)
            if not len(log.accounts):
                store_accounts(account, assets, history.totals, history.holdings)
        if not len(log.accounts):
            for index, asset in enumerate(assets):
                put(history.last_price, number, index, asset.close)
                put(history.last_tradable, number, index, asset.tradable)
    return account.fills


@entry_point("the ledger's backward pass")
def run_backward(
    accounts: Array,
    assets: Assets,
    market: MarketTables,
    targets: TargetArrays,
    history: HistoryArrays,
    recorded: Recorders,
    out: GradientArrays,
    numbers: tuple[int, int],
) -> bool:
    """Return whether the tape had room for the events of every bar."""
    account, every, (d_totals, d_holdings, d_targets) = accounts[0], targets.every, out
    for first in range(numbers[0], numbers[1], WIDTH):
        block = first, min(first + WIDTH, numbers[1])
        for step in range(history.totals.shape[1] - 2, -1, -1):
            run(accounts, assets, market, targets, history, recorded, block, (step, step + 1))
            if account.events > len(recorded.accounts):
                return False
            d_cash = _mark_backward(
                account, assets, recorded.accounts[0].peak, d_totals, d_holdings
            )
            for event in range(account.events - 1, -1, -1):
                then = recorded.accounts[event]
                copy_assets(then, recorded.assets[event], assets)
                if then.event == Event.TRADE:
                    d_cash = trade_backward(then, assets, d_cash)
                elif then.event == Event.ACCRUAL:
                    d_cash = accrual_backward(then, assets, d_cash)
                elif then.event != Event.DECISION:
                    d_cash = exit_backward(then, assets, d_cash)
            add_to(d_totals[types.CASH, step], account.number, 0, d_cash)
            decision_backward(recorded.accounts[0], assets, every, d_totals, d_holdings, d_targets)
    return True


@inlined
def _mark(account: Account, assets: Assets) -> None:
    """Value the account at the close, and end it on ruin, a drawdown or a profit target."""
    net = gross = 0.0
    for asset in assets:
        value = asset.position * asset.close
        net, gross = net + value, gross + abs(value)
    equity = account.cash + net
    account.peak = maximum(account.peak, equity)
    has_fallen = equity <= account.peak * (1 - account.max_drawdown + _REACHED)
    has_risen = equity - account.initial >= account.initial * (account.profit_target - _REACHED)
    why = where(has_fallen, Reason.DRAWDOWN, where(has_risen, Reason.PROFIT_TARGET, 0.0))
    why = where(account.halted != 0, account.halted, why)
    account.halted = where(equity <= _RUINED * account.equity, Reason.RUIN, why)
    account.equity, account.gross, account.net = equity, gross, net
    account.step += 1


@compiled
def _mark_backward(
    account: Account, assets: Assets, peak: Floats, d_totals: Array, d_holdings: Array
) -> Floats:
    """Read the derivatives at the close, and undo its valuation. Return `d_cash`.

    Args:
        peak: as it was before that close.
    """
    number, close, is_peak = account.number, account.step, account.equity > peak
    d_peak = take(d_totals[types.PEAK, close], number, 0)
    d_equity = take(d_totals[types.EQUITY, close], number, 0) + where(is_peak, d_peak, 0.0)
    add_to(d_totals[types.PEAK, close - 1], number, 0, where(is_peak, 0.0, d_peak))
    d_positions = d_holdings[types.POSITION, close]
    for index, asset in enumerate(assets):
        asset.d_position, asset.d_order = (
            take(d_positions, number, index) + d_equity * asset.close,
            0.0,
        )
        if account.has_stops:
            asset.d_entry = take(d_holdings[types.ENTRY, close], number, index)
            asset.d_stop = take(d_holdings[types.STOP, close], number, index)
            asset.d_take = take(d_holdings[types.TAKE, close], number, index)
            asset.d_new_stop = asset.d_new_take = 0.0
    return take(d_totals[types.CASH, close], number, 0) + d_equity


@entry_point("the ledger's order sizes")
def size(
    accounts: Array, assets: Assets, targets: TargetArrays, history: HistoryArrays, out: Array
) -> None:
    """Write the quantity and the reason of each order into `out`, `[2, B, A]`."""
    for first in range(0, len(history.bar), WIDTH):
        number = size_first(accounts[0], assets, targets, history, first)
        for index, asset in enumerate(assets):
            put(out[0], number, index, asset.order_qty)
            put(out[1], number, index, asset.reason)


@entry_point("the backward pass of order sizes")
def size_gradient(
    accounts: Array,
    assets: Assets,
    targets: TargetArrays,
    history: HistoryArrays,
    d_quantity: Array,
    out: GradientArrays,
) -> None:
    for first in range(0, len(history.bar), WIDTH):
        number = size_first(accounts[0], assets, targets, history, first)
        for index, asset in enumerate(assets):
            asset.d_position, asset.d_order = 0.0, take(d_quantity, number, index)
        put(out.totals[types.EQUITY, 0], number, 0, size_backward(accounts[0], assets))
        for index, asset in enumerate(assets):
            put(out.holdings[types.POSITION, 0], number, index, asset.d_position)
            put(out.targets[types.D_VALUE, 0], number, index, asset.d_target)


@expanded
def size_first(
    account: Account, assets: Assets, targets: TargetArrays, history: HistoryArrays, first: int
) -> Floats:
    """Size the first decision of the accounts from `first` on. Return their numbers."""
    account.max_gross, account.stakes, account.record_reasons = (
        targets.max_gross,
        targets.stakes,
        True,
    )
    number = load_accounts(
        account, assets, history.totals, history.holdings, first, len(history.bar), 0
    )
    load_close(assets, history.price, history.tradable, number)
    read_targets(account, assets, targets.value[0], targets.kind, targets.reason, 0)
    size_orders(account, assets, targets.bounds)
    return number
