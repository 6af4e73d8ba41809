"""Cutting the orders that add to positions, to what the account can afford."""

from trl_trading.ledger.costs import sign, trading_cost
from trl_trading.ledger.jit import compiled, inlined
from trl_trading.ledger.lanes import (
    Floats,
    Mask,
    any_of,
    lane,
    maximum,
    minimum,
    trunc,
    where,
)
from trl_trading.ledger.numpy_lanes import WIDTH
from trl_trading.ledger.types import Account, Asset, Assets

# An order for less than this fraction of equity is rounding noise, not a wish to trade.
DUST = 1e-10
# A cut order stops this fraction short, so that rounding cannot overdraw the account.
_SHORTFALL = 1e-12
_LOT_NUDGE = 1 + 1e-11  # keeps 0.3 / 0.1 from counting as two lots
_REFINEMENTS, _BISECTIONS = 6, 7


@inlined
def whole_lots(asset: Asset, quantity: Floats) -> Floats:
    """Round towards zero."""
    if not asset.lot:
        return quantity
    return trunc(quantity / asset.lot_units * _LOT_NUDGE) * asset.lot_units


@inlined
def spare_buying_power(account: Account, assets: Assets, worth: Floats) -> Floats:
    """Return the gross exposure that may be added once each asset's `settled_qty` has filled."""
    left = account.leverage * worth
    for asset in assets:
        cost = trading_cost(account, asset, asset.settled_qty, asset.price)
        left -= abs(asset.position + asset.settled_qty) * asset.price + account.leverage * cost
    # What is left after an earlier cut is rounding noise too.
    return where(left < DUST * worth, 0.0, left)


@inlined
def _margin_required(account: Account, asset: Asset, quantity: Floats, leverage: float) -> Floats:
    """Return the buying power that `quantity` takes up, on top of the asset's `settled_qty`."""
    if account.nonlinear:
        cost = trading_cost(account, asset, asset.settled_qty + quantity, asset.price)
        cost -= trading_cost(account, asset, asset.settled_qty, asset.price)
    else:
        cost = trading_cost(account, asset, quantity, asset.price)
    return abs(quantity) * asset.price + leverage * cost


@compiled
def allocate_buying_power(
    account: Account, assets: Assets, buying_power: Floats, leverage: float
) -> Floats:
    """Return the share of every `opening_qty` that the buying power allows.

    With `largest_first`, each is instead cut in place, and the share is 1.
    """
    share = _affordable_share(account, assets, buying_power, leverage)
    if account.largest_first and any_of(share < 1):
        for asset in assets:
            asset.opening_qty = whole_lots(asset, asset.opening_qty)
            asset.priority = abs(asset.opening_qty) / asset.lot_units * asset.lot  # in real shares
        _allocate_by_priority(account, assets, buying_power, leverage, share == 1)
        return 1.0
    return share


@compiled
def allocate_lots(account: Account, assets: Assets, worth: Floats, buying_power: Floats) -> None:
    """Move the lots of each `opening_qty` that the account can afford into `settled_qty`.

    The lots that were asked for in full are cut pro rata. What buying power is then left buys one
    more lot of each order, starting with the order that lacks the most lots.
    """
    leverage = account.leverage
    all_fit = _affordable_share(account, assets, buying_power, leverage) == 1
    if not any_of(~all_fit):
        return
    for asset in assets:
        asset.whole_qty = whole_lots(asset, asset.opening_qty)
        in_full = whole_lots(asset, asset.order_qty - asset.settled_qty)
        is_rounded_up = ~all_fit & (abs(in_full) < abs(asset.whole_qty))
        asset.opening_qty = where(is_rounded_up, in_full, asset.opening_qty)
    share = _affordable_share(account, assets, buying_power, leverage)
    for asset in assets:
        taken = whole_lots(asset, asset.opening_qty * share)
        asset.settled_qty += taken
        is_short_of = abs(taken) < abs(asset.whole_qty)
        asset.opening_qty = where(is_short_of, sign(asset.whole_qty) * asset.lot_units, 0.0)
        asset.priority = where(
            is_short_of, abs(asset.order_qty - asset.settled_qty) / asset.lot_units, 0.0
        )
    _allocate_by_priority(
        account, assets, spare_buying_power(account, assets, worth), leverage, all_fit
    )


@compiled
def _affordable_share(
    account: Account, assets: Assets, buying_power: Floats, leverage: float
) -> Floats:
    """Return the largest share of every `opening_qty`, from 0 to 1, that fits the buying power."""
    required = 0.0
    for asset in assets:
        required += _margin_required(account, asset, asset.opening_qty, leverage)
    share, is_possible = buying_power / required, buying_power > 0
    if account.nonlinear and any_of(required > buying_power):
        # Chords lie above a convex cost, so every step along one stays affordable.
        share = _SHORTFALL  # just above zero, where minimum fees already apply
        for refinement in range(_REFINEMENTS):
            used = 0.0
            for asset in assets:
                used += _margin_required(account, asset, asset.opening_qty * share, leverage)
            is_possible &= (used < buying_power) | (refinement > 0)
            step = (buying_power - used) / (required - used)
            share += (1 - share) * minimum(maximum(step, 0.0), 1 - _SHORTFALL)
    return where(required <= buying_power, 1.0, where(is_possible, share * (1 - _SHORTFALL), 0.0))


@compiled
def _allocate_by_priority(
    account: Account, assets: Assets, buying_power: Floats, leverage: float, all_fit: Mask
) -> None:
    """Fill from the highest `priority` down. An order may still fit after another was cut."""
    low = high = 0.0
    for asset in assets:
        asset.order_margin = _margin_required(account, asset, asset.opening_qty, leverage)
        high = maximum(asset.priority, high)
    # All the orders above some size fit together, and need no turn of their own.
    high = where(all_fit, 0.0, high)
    for _ in range(_BISECTIONS):
        middle, above = (low + high) * 0.5, 0.0
        for asset in assets:
            above += where(asset.priority > middle, asset.order_margin, 0.0)
        fits = above <= buying_power
        low, high = where(fits, low, middle), where(fits, middle, high)
    for asset in assets:
        buying_power -= where(asset.priority > high, asset.order_margin, 0.0)
        asset.priority = where(asset.priority > high, 0.0, asset.priority)
        one_lot = sign(asset.opening_qty) * asset.lot_units
        asset.lot_margin = _margin_required(account, asset, one_lot, leverage)
    while True:
        largest = chosen = 0.0
        for index, asset in enumerate(assets):
            size = where(asset.lot_margin <= buying_power, asset.priority, 0.0)  # if one lot fits
            chosen, largest = where(size > largest, index, chosen), maximum(size, largest)
        if not any_of(largest > 0):
            break
        available = buying_power
        for number in range(WIDTH):
            if lane(largest, number) == 0:
                continue
            index = int(lane(chosen, number))
            asset = assets[index]
            is_served = (chosen == index) & (largest > 0) & (asset.priority > 0)
            share = _affordable_share(account, assets[index : index + 1], available, leverage)
            taken = whole_lots(asset, asset.opening_qty * share)
            buying_power -= where(is_served, _margin_required(account, asset, taken, leverage), 0.0)
            asset.opening_qty = where(is_served, taken, asset.opening_qty)
            asset.priority = where(is_served, 0.0, asset.priority)
    for asset in assets:
        asset.opening_qty = where(asset.priority > 0, 0.0, asset.opening_qty)


@inlined
def shadow_price_of(share: Floats, d_share: Floats, by_share: Floats) -> Floats:
    """Return the derivative by one more unit of the limit that has cut the orders to `share`."""
    return where((share > 0) & (share < 1) & (by_share > 0), d_share / by_share, 0.0)
