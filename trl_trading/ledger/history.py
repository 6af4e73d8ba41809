"""Moving accounts and targets between the arrays of a run and the kernel's working memory."""

from trl_trading.ledger import types
from trl_trading.ledger.jit import compiled, inlined
from trl_trading.ledger.lanes import (
    Floats,
    lane_numbers,
    minimum,
    put,
    take,
)
from trl_trading.ledger.numpy_lanes import WIDTH
from trl_trading.ledger.types import Account, Array, Assets


@compiled
def load_accounts(
    account: Account,
    assets: Assets,
    totals: Array,
    holdings: Array,
    first: int,
    stop: int,
    step: int,
) -> Floats:
    """Read the accounts from `first` on, at the close where `step` starts. Return their numbers."""
    account.number = number = minimum(first + lane_numbers(), stop - 1)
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
    if account.has_stops:
        for index, asset in enumerate(assets):
            asset.entry = take(holdings[types.ENTRY, step], number, index)
            asset.stop = take(holdings[types.STOP, step], number, index)
            asset.take = take(holdings[types.TAKE, step], number, index)
            asset.stopped_at = take(holdings[types.STOPPED_AT, step], number, index)
    return number


@compiled
def store_accounts(account: Account, assets: Assets, totals: Array, holdings: Array) -> None:
    number, step = account.number, account.step
    put(totals[types.CASH, step], number, 0, account.cash)
    put(totals[types.EQUITY, step], number, 0, account.equity)
    put(totals[types.PEAK, step], number, 0, account.peak)
    put(totals[types.HALTED, step], number, 0, account.halted)
    if account.record_reasons:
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
    if account.has_stops:
        for index, asset in enumerate(assets):
            put(holdings[types.ENTRY, step], number, index, asset.entry)
            put(holdings[types.STOP, step], number, index, asset.stop)
            put(holdings[types.TAKE, step], number, index, asset.take)
            put(holdings[types.STOPPED_AT, step], number, index, asset.stopped_at)


@compiled
def load_close(assets: Assets, prices: Array, tradable: Array, rows: Floats) -> None:
    for index, asset in enumerate(assets):
        asset.close = take(prices, rows, index)
    for index, asset in enumerate(assets):
        asset.tradable = take(tradable, rows, index)


@compiled
def limit_to_members(assets: Assets, members: Array, rows: Floats) -> None:
    if len(members):
        for index, asset in enumerate(assets):
            asset.tradable &= take(members, rows, index)


@compiled
def read_targets(
    account: Account, assets: Assets, values: Array, kinds: Array, reasons: Array, decision: int
) -> None:
    number = account.number
    for index, asset in enumerate(assets):
        asset.target, asset.kind = (
            take(values, number, index),
            _cell(kinds, decision, number, index),
        )
    if account.record_reasons:
        for index, asset in enumerate(assets):
            asset.reason = _cell(reasons, decision, number, index)


@compiled
def read_levels(assets: Assets, stops: Array, takes: Array, decision: int, number: Floats) -> None:
    for index, asset in enumerate(assets):
        asset.new_stop = _cell(stops, decision, number, index)
        asset.new_take = _cell(takes, decision, number, index)


@compiled
def read_limits(assets: Assets, limits: Array, decision: int, number: Floats) -> None:
    for index, asset in enumerate(assets):
        asset.limit = _cell(limits, decision, number, index)


@inlined
def _cell(table: Array, decision: int, number: Floats, index: int) -> Floats:
    return table[0, 0, 0] if table.size == 1 else take(table[decision], number, index)


@compiled
def add_to(table: Array, number: Floats, column: int, values: Floats) -> None:
    put(table, number, column, take(table, number, column) + values)
