"""From targets to orders, at the deciding close. This sets an asset's `order_qty` and `reason`."""

import numpy as np

from trl_trading.ledger import types
from trl_trading.ledger.costs import sign
from trl_trading.ledger.history import add_to
from trl_trading.ledger.jit import compiled, expanded, inlined
from trl_trading.ledger.lanes import (
    Floats,
    Mask,
    any_of,
    maximum,
    minimum,
    put,
    take,
    where,
)
from trl_trading.ledger.types import Account, Array, Asset, Assets, Kind, Reason

LEAST_GROSS = 1e-12


@compiled
def size_orders(account: Account, assets: Assets, bounds: np.ndarray) -> None:
    """Turn each asset's `target` and `kind` into an order, at the deciding close."""
    account.scale = 1.0
    if account.max_gross < np.inf:
        _limit_weights(account, assets, bounds)
    for asset in assets:
        weight = asset.weight * account.scale if account.max_gross < np.inf else asset.target
        units = weight * account.equity / asset.close
        requested = where(is_rebalanced(asset, weight), units - asset.position, 0.0)
        if account.stakes:
            most, side = abs(where(asset.kind == Kind.STAKE, units, weight)), sign(weight)
            stake = minimum(maximum(most - side * asset.position, 0.0), most / account.stakes)
            requested = where(asset.kind >= Kind.STAKE, side * stake, requested)
        asset.order_qty = where(asset.kind == Kind.UNITS, weight, requested)


@inlined
def is_rebalanced(asset: Asset, weight: Floats) -> Mask:
    enters = (asset.kind == Kind.ENTRY) & (weight * asset.position <= 0)
    return (asset.kind == Kind.WEIGHT) | enters


@expanded
def _limit_weights(account: Account, assets: Assets, bounds: np.ndarray) -> None:
    """Clip each `target` to its `weight`, and find the `scale` that fits the gross limit."""
    gross = stuck = 0.0
    for index, asset in enumerate(assets):
        trades = asset.tradable & (asset.kind != Kind.HOLD)
        clipped = minimum(maximum(asset.target, bounds[0, index]), bounds[1, index])
        asset.weight = where(trades, clipped, clipped * 0.0)  # a NaN stays
        gross += abs(asset.weight)
        stuck += where(trades, 0.0, abs(asset.position) * asset.close)
    held = where(account.equity > 0, stuck / account.equity, 0.0)
    account.free_gross = free = maximum(account.max_gross - held, LEAST_GROSS)
    account.scale = where(gross > free * (1 + 1e-12), free / gross, 1.0)
    if account.record_reasons:
        for index, asset in enumerate(assets):
            is_cut = (abs(asset.weight * account.scale - asset.target) > 1e-6) & (
                asset.kind != Kind.HOLD
            )
            why = where(
                (asset.target < 0) & (bounds[0, index] == 0), Reason.NO_SHORT, Reason.WEIGHT_LIMIT
            )
            asset.reason = where(is_cut, why, asset.reason)


@compiled
def size_backward(account: Account, assets: Assets) -> Floats:
    """Undo `size_orders`: set each `d_target` from its `d_order`. Return `d_equity`."""
    is_limited, equity, scale = account.max_gross < np.inf, account.equity, account.scale
    d_invested = 0.0  # by equity times scale
    for asset in assets:
        weight = asset.weight if is_limited else asset.target
        d_units = where(is_rebalanced(asset, weight), asset.d_order, 0.0)
        d_value = d_units / asset.close
        asset.d_target = where(asset.kind == Kind.UNITS, asset.d_order, d_value * equity * scale)
        asset.d_position -= d_units
        d_invested += d_value * weight
    d_equity = d_invested * scale
    if not is_limited:
        return d_equity
    d_free = where(scale < 1, d_invested * equity * scale / account.free_gross, 0.0)
    d_held = where((equity > 0) & (account.free_gross > LEAST_GROSS), -d_free / equity, 0.0)
    stuck = 0.0
    for asset in assets:
        trades = asset.tradable & (asset.kind != Kind.HOLD)
        d_weight = asset.d_target - d_free * scale * sign(asset.weight)
        asset.d_target = where(trades & (asset.weight == asset.target), d_weight, 0.0)
        asset.d_position += where(trades, 0.0, d_held * sign(asset.position) * asset.close)
        stuck += where(trades, 0.0, abs(asset.position) * asset.close)
    return d_equity - where(equity > 0, d_held * stuck / equity, 0.0)


@compiled
def size_pending(account: Account, assets: Assets, reopen: bool) -> None:
    """Order what is still missing from the value that each asset's latest weight stood for."""
    for asset in assets:
        if account.step == 0:
            asset.pending_value, asset.pending = 0.0, False
        is_new = asset.kind != Kind.HOLD
        asset.pending |= is_new | ((asset.position == 0) & (asset.pending_value != 0) & reopen)
        asset.pending_value = where(is_new, asset.target * account.equity, asset.pending_value)
        asset.order_qty = where(
            asset.pending, asset.pending_value / asset.close - asset.position, 0.0
        )


@compiled
def overrule(account: Account, assets: Assets, schedule: Array, decides: bool) -> bool:
    """Replace the orders by exits where nothing may be held. Return whether there are orders."""
    overruled, bar = False, account.bar
    for index, asset in enumerate(assets):
        if not decides:
            asset.order_qty = asset.reason = asset.new_stop = asset.new_take = 0.0
        why, asset.takes_orders = account.halted, asset.tradable
        if len(schedule):
            due = take(schedule, bar, types.AFTER_DECISION * len(assets) + index)
            why = where(why != 0, why, due)
            asset.takes_orders |= due == Reason.UNIVERSE  # a former member can always be closed
        asset.forced, asset.exited = why != 0, False
        requested = where(asset.forced, -asset.position, asset.order_qty)
        asset.order_qty = where(asset.takes_orders, requested, requested * 0.0)  # a NaN stays
        if account.record_reasons:
            asset.reason = where(asset.forced, why, asset.reason)
        overruled |= asset.forced
    return decides or any_of(overruled)


@inlined
def protect_holdings(assets: Assets) -> None:
    """Give the orders' stops and takes to positions that have none, such as starting holdings."""
    for asset in assets:
        asset.stop = where(asset.stop == 0, asset.new_stop, asset.stop)
        asset.take = where(asset.take == 0, asset.new_take, asset.take)


@compiled
def decision_backward(
    account: Account,
    assets: Assets,
    every: int,
    d_totals: Array,
    d_holdings: Array,
    d_targets: Array,
) -> None:
    """Undo the rules and the sizing of the orders, and write the derivatives at that close."""
    number, step, decision = account.number, account.step, account.step // every
    for asset in assets:
        asset.d_position -= where(asset.forced & asset.takes_orders, asset.d_order, 0.0)
        asset.d_order = where(asset.tradable & ~asset.forced, asset.d_order, 0.0)
    decides = step == decision * every
    if decides:
        add_to(d_totals[types.EQUITY, step], number, 0, size_backward(account, assets))
        d_values = d_targets[types.D_VALUE, decision]
        for index, asset in enumerate(assets):
            put(d_values, number, index, asset.d_target)
    d_positions = d_holdings[types.POSITION, step]
    for index, asset in enumerate(assets):
        put(d_positions, number, index, take(d_positions, number, index) + asset.d_position)
    if account.has_stops:
        for index, asset in enumerate(assets):
            no_stop, no_take = asset.stop == 0, asset.take == 0
            add_to(d_holdings[types.ENTRY, step], number, index, asset.d_entry)
            add_to(d_holdings[types.STOP, step], number, index, where(no_stop, 0.0, asset.d_stop))
            add_to(d_holdings[types.TAKE, step], number, index, where(no_take, 0.0, asset.d_take))
            if decides:
                add_to(
                    d_targets[types.D_STOP, decision],
                    number,
                    index,
                    asset.d_new_stop + where(no_stop, asset.d_stop, 0.0),
                )
                add_to(
                    d_targets[types.D_TAKE, decision],
                    number,
                    index,
                    asset.d_new_take + where(no_take, asset.d_take, 0.0),
                )
