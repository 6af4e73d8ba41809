"""Limit orders, which last one bar. They have no backward pass, since a fill has no gradient."""

from trl_trading.ledger.costs import sign
from trl_trading.ledger.jit import compiled, inlined
from trl_trading.ledger.lanes import any_of, take, trunc, where
from trl_trading.ledger.orders import trade
from trl_trading.ledger.types import Account, Array, Assets, Recorders

THROUGH = 1e-9  # a price must pass a limit by this fraction, or it has only touched it


@compiled
def place_limits(account: Account, assets: Assets, ticks: Array, highs: Array, lows: Array) -> None:
    """At the open, set aside the orders that will fill within the bar, as `resting_qty`.

    The others stay. Those that the open is beyond, and forced exits, fill as market orders do.
    """
    for index, asset in enumerate(assets):
        side = sign(asset.order_qty)
        limit = where(asset.limit > 0, asset.limit, asset.close * (1 - side * account.limit_offset))
        if len(ticks):  # to the passive side
            tick = take(ticks, account.bar - 1, index)
            limit = tick * trunc(limit / tick + where(side > 0, 1e-6, 1 - 1e-6))
        best = where(side > 0, take(lows, account.bar, index), take(highs, account.bar, index))
        waits = (side != 0) & ~asset.forced & (side * (limit - asset.price) <= THROUGH * limit)
        asset.rested = waits & asset.live & (side * (limit - best) > THROUGH * limit)
        asset.limit, asset.unreached = limit, waits & ~asset.rested
        asset.resting_qty = where(asset.rested, asset.order_qty, 0.0)
        asset.order_qty = where(asset.rested, 0.0, asset.order_qty)


@compiled
def fill_resting(
    account: Account, assets: Assets, highs: Array, lows: Array, log: Recorders
) -> None:
    """Fill the resting orders at their limits, for the maker fee alone.

    A bar does not show what came first in it. So what adds to positions goes before the sales that
    could pay for it, and a stop-loss goes before an order that would have closed its position.
    """
    impact, nonlinear, any_rests = account.impact, account.nonlinear, False
    for index, asset in enumerate(assets):
        if account.has_stops:
            side = sign(asset.position)
            worst = where(side > 0, take(lows, account.bar, index), take(highs, account.bar, index))
            stops = (asset.stop != 0) & (
                side * (worst - asset.entry * (1 - side * asset.stop)) <= 0
            )
            asset.rested &= ~(stops & (asset.resting_qty * side < 0))
        asset.resting_qty = where(asset.rested, asset.resting_qty, 0.0)
        asset.price, asset.unreached = where(asset.rested, asset.limit, asset.price), False
        any_rests |= asset.rested
    if not any_of(any_rests):
        return
    account.impact, account.nonlinear = 0.0, account.min_fee > 0
    for asset in assets:
        asset.taker_spread, asset.half_spread = asset.half_spread, 0.0
    _swap_fees(assets)
    for reduces in range(2):
        for asset in assets:
            is_due = (asset.resting_qty * asset.position >= 0) | (reduces > 0)
            asset.order_qty = where(is_due, asset.resting_qty, 0.0)
            asset.resting_qty -= asset.order_qty
        trade(account, assets, log)
    _swap_fees(assets)
    account.impact, account.nonlinear = impact, nonlinear
    for asset in assets:
        asset.half_spread = asset.taker_spread


@inlined
def _swap_fees(assets: Assets) -> None:
    for asset in assets:
        asset.buy_fee, asset.maker_buy_fee = asset.maker_buy_fee, asset.buy_fee
        asset.sell_fee, asset.maker_sell_fee = asset.maker_sell_fee, asset.sell_fee
