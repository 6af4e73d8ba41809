"""From targets to orders, and from orders to fills and their costs.

These are compiled functions on one `ACCOUNT` and its array of `ASSET`, whose values hold several
accounts side by side. They set an asset's `asked` and `reason`, and then its `filled`,
`fill_price`, `cost` and `fill_reason`. The kernel books those.
"""

from typing import Any, TypeAlias

import numpy as np

from trl_trading.ledger.jit import compiled, expanded, inlined
from trl_trading.ledger.lanes import WIDTH, Floats, Mask, any_of, lane, sqrt, trunc, where
from trl_trading.ledger.types import Kind, Reason

Account: TypeAlias = Any  # a record of `types.ACCOUNT`
Asset: TypeAlias = Any  # a record of `types.ASSET`
Assets: TypeAlias = Any  # an array of those
# An order for less than this fraction of equity is rounding noise, not a wish to trade.
DUST = 1e-10
LEAST_GROSS = 1e-12
# A cut order stops this fraction short, so that rounding cannot overdraw the account.
_SHORTFALL = 1e-12
# An order that is exactly at a minimum must not fall below it by rounding, even in float32.
_AT_LEAST = 1 + 1e-7
_LOT_NUDGE = 1 + 1e-11  # keeps 0.3 / 0.1 from counting as two lots
_SAME = 1e-9  # an order that changes by less than this fraction was not cut
_REFINEMENTS, _BISECTIONS = 6, 7


@inlined
def trading_cost(account: Account, asset: Asset, quantity: Floats, price: Floats) -> Floats:
    """Return the commission, half the spread and the market impact. Never negative."""
    value, fee = abs(quantity) * price, where(quantity > 0, asset.buy_fee, asset.sell_fee)
    if not account.nonlinear:
        return value * (fee + asset.half_spread)
    commission = where(quantity != 0, max(value * fee, account.min_fee), 0.0)
    return commission + value * (asset.half_spread + impact(account, asset, quantity))


@inlined
def impact(account: Account, asset: Asset, quantity: Floats) -> Floats:
    """Return market impact as a fraction of value. On no volume, a trade counts as all of it."""
    return account.impact * where(asset.volume > 0, sqrt(abs(quantity) / asset.volume), 1.0)


@inlined
def whole_lots(asset: Asset, quantity: Floats) -> Floats:
    """Round towards zero."""
    if not asset.lot:
        return quantity
    return trunc(quantity / asset.lot_units * _LOT_NUDGE) * asset.lot_units


@inlined
def _nearest_lots(asset: Asset, quantity: Floats) -> Floats:
    """Round to the nearest lot, and a half towards zero. Close a position whose target is none."""
    half = asset.lot_units * (0.5 - _SAME)
    rounded = whole_lots(asset, quantity + sign(quantity) * half)
    is_none = min(abs(asset.position + quantity), abs(asset.position + rounded) / _SAME) < half
    return where(is_none & (quantity * asset.position < 0), -asset.position, rounded)


@inlined
def within_volume(account: Account, asset: Asset, quantity: Floats) -> Floats:
    """Cut `quantity` to the share of the bar's volume that one fill may take."""
    most = where(asset.volume > 0, whole_lots(asset, asset.volume * account.max_volume_share), 0.0)
    return min(max(quantity, -most), most)


@compiled
def size_orders(account: Account, assets: Assets, bounds: np.ndarray) -> None:
    """Turn each asset's `target` and `kind` into an order, at the deciding close."""
    account.scale = 1.0
    if account.max_gross < np.inf:
        _limit_weights(account, assets, bounds)
    for asset in assets:
        weight = asset.weight * account.scale if account.max_gross < np.inf else asset.target
        units = weight * account.equity / asset.close
        asked = where(is_rebalanced(asset, weight), units - asset.position, 0.0)
        if account.stakes:
            most, side = abs(where(asset.kind == Kind.STAKE, units, weight)), sign(weight)
            stake = min(max(most - side * asset.position, 0.0), most / account.stakes)
            asked = where(asset.kind >= Kind.STAKE, side * stake, asked)
        asset.asked = where(asset.kind == Kind.UNITS, weight, asked)


@inlined
def sign(value: Floats) -> Floats:
    return where(value > 0, 1.0, where(value < 0, -1.0, 0.0))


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
        clipped = min(max(asset.target, bounds[0, index]), bounds[1, index])
        asset.weight = where(trades, clipped, clipped * 0.0)  # a NaN stays
        gross += abs(asset.weight)
        stuck += where(trades, 0.0, abs(asset.position) * asset.close)
    held = where(account.equity > 0, stuck / account.equity, 0.0)
    account.free_gross = free = max(account.max_gross - held, LEAST_GROSS)
    account.scale = where(gross > free * (1 + 1e-12), free / gross, 1.0)
    for index in range(len(assets) if account.explains else 0):
        asset = assets[index]
        is_cut = (abs(asset.weight * account.scale - asset.target) > 1e-6) & (
            asset.kind != Kind.HOLD
        )
        why = where(
            (asset.target < 0) & (bounds[0, index] == 0), Reason.NO_SHORT, Reason.WEIGHT_LIMIT
        )
        asset.reason = where(is_cut, why, asset.reason)


@expanded
def execute(account: Account, assets: Assets) -> None:
    """Fill as much of each order at its `price` as the market and the account allow.

    What reduces a position, its `base`, goes first. What adds to one, `wanted`, is then cut so that
    gross exposure stays within the leverage times equity after costs. Without leverage or shorts,
    that limit is the cash in hand.
    """
    worth, leverage = account.cash, account.leverage
    for asset in assets:
        worth += asset.position * asset.price
    for asset in assets:
        _apply_limits(account, asset, worth)
        asset.base = closing_part(asset)
        asset.wanted = asset.allowed - asset.base
    if covers_from_cash(account):
        _cover_within_cash(account, assets)
    buying_power = _buying_power(account, assets, worth)
    if account.has_lots and not account.largest_first:
        _ration_lots(account, assets, worth, buying_power)
        share = 1.0
    else:
        share = _ration(account, assets, buying_power, leverage)
    account.open_share = share
    limit = Reason.LEVERAGE if account.short or leverage != 1 else Reason.CASH
    for asset in assets:
        _cut(account, asset, asset.base + whole_lots(asset, asset.wanted * share), limit)
        if account.min_trade:
            drops = adds_too_little(account, asset, asset.filled)
            _cut(account, asset, where(drops, 0.0, asset.filled), Reason.MIN_TRADE)
        asset.fill_price = asset.price
        asset.cost = trading_cost(account, asset, asset.filled, asset.price)


@inlined
def _buying_power(account: Account, assets: Assets, worth: Floats) -> Floats:
    """Return the gross exposure that may be added once each asset's `base` has filled."""
    left = account.leverage * worth
    for asset in assets:
        cost = trading_cost(account, asset, asset.base, asset.price)
        left -= abs(asset.position + asset.base) * asset.price + account.leverage * cost
    # What is left after an earlier cut is rounding noise too.
    return where(left < DUST * worth, 0.0, left)


@inlined
def covers_from_cash(account: Account) -> bool:
    """Whether buying back a short needs cash in hand, because the account can take no loan."""
    return account.short and account.leverage <= 1 and not account.futures


@inlined
def closing_part(asset: Asset) -> Floats:
    """Return the part of the allowed order that reduces the position."""
    return min(max(asset.allowed, min(-asset.position, 0.0)), max(-asset.position, 0.0))


@inlined
def adds_too_little(account: Account, asset: Asset, quantity: Floats) -> Mask:
    """Whether a cut has left an addition below `min_trade`. A sale's cash is already spent."""
    is_small = abs(quantity) * asset.price * _AT_LEAST < account.min_trade
    return is_small & (quantity * asset.position >= 0)


@inlined
def _cut(account: Account, asset: Asset, quantity: Floats, why: Reason) -> None:
    """Replace the quantity to fill, and remember the last limit that changed it."""
    if account.explains:
        differs = abs(quantity - asset.filled) > _SAME * abs(asset.filled)
        asset.fill_reason = where(differs, why, asset.fill_reason)
    asset.filled = quantity


@expanded
def _apply_limits(account: Account, asset: Asset, worth: Floats) -> None:
    """Set `allowed`: the order after the limits that concern its asset alone.

    Closing a whole position is exempt from the lot size and the minimums.
    """
    whole = -asset.position
    is_dust = (abs(asset.asked) * asset.price < DUST * worth) & (asset.asked != whole)
    asset.filled = where(is_dust, 0.0, asset.asked)
    if account.explains:
        asset.fill_reason = asset.reason
    _cut(account, asset, where(asset.live, asset.filled, 0.0), Reason.NO_PRICE)
    if not account.short:
        _cut(account, asset, max(asset.filled, whole), Reason.NO_SHORT)
    if asset.lot:
        _cut(account, asset, _nearest_lots(asset, asset.filled), Reason.LOT_SIZE)
    if account.limits_size:
        _cut(account, asset, within_volume(account, asset, asset.filled), Reason.VOLUME)
        value = where(asset.filled == whole, np.inf, abs(asset.filled) * asset.price * _AT_LEAST)
        _cut(account, asset, where(value < account.min_trade, 0.0, asset.filled), Reason.MIN_TRADE)
        in_band = value < account.no_trade_band * worth
        _cut(account, asset, where(in_band, 0.0, asset.filled), Reason.NO_TRADE_BAND)
        # A sale that costs more than it brings takes cash from an account that may have none.
        sold = max(min(-asset.filled, asset.position), 0.0)
        loses = trading_cost(account, asset, -sold, asset.price) > sold * asset.price
        _cut(account, asset, where(loses, 0.0, asset.filled), Reason.MIN_TRADE)
    asset.allowed = asset.filled


@expanded
def _cover_within_cash(account: Account, assets: Assets) -> None:
    """Cut the covering of shorts to the cash there is after sales: no leverage, no loan."""
    cash = account.cash
    for asset in assets:
        asset.base, asset.wanted = min(asset.base, 0.0), max(asset.base, 0.0)
        cash -= asset.base * asset.price + trading_cost(account, asset, asset.base, asset.price)
    account.cover_share = _ration(account, assets, cash, 1.0)
    for asset in assets:
        closing = closing_part(asset)
        asset.base += whole_lots(asset, asset.wanted * account.cover_share)
        asset.wanted = where(asset.base == closing, asset.allowed - closing, 0.0)


@inlined
def _margin_required(account: Account, asset: Asset, quantity: Floats, leverage: float) -> Floats:
    """Return the buying power that `quantity` takes up, on top of the asset's `base`."""
    if account.nonlinear:
        cost = trading_cost(account, asset, asset.base + quantity, asset.price)
        cost -= trading_cost(account, asset, asset.base, asset.price)
    else:
        cost = trading_cost(account, asset, quantity, asset.price)
    return abs(quantity) * asset.price + leverage * cost


@compiled
def _ration(account: Account, assets: Assets, buying_power: Floats, leverage: float) -> Floats:
    """Return the share of every `wanted` that the buying power allows.

    With `largest_first`, each is instead cut in place, and the share is 1.
    """
    share = _affordable_share(account, assets, buying_power, leverage)
    if account.largest_first and any_of(share < 1):
        for asset in assets:
            asset.wanted = whole_lots(asset, asset.wanted)
            asset.unserved = abs(asset.wanted) / asset.lot_units * asset.lot  # in real shares
        _ration_by_priority(account, assets, buying_power, leverage, share == 1)
        return 1.0
    return share


@compiled
def _ration_lots(account: Account, assets: Assets, worth: Floats, buying_power: Floats) -> None:
    """Move the lots of each `wanted` that the account can afford into `base`.

    The lots that were asked for in full are cut pro rata. What buying power is then left buys one
    more lot of each order, starting with the order that lacks the most lots.
    """
    leverage = account.leverage
    all_fit = _affordable_share(account, assets, buying_power, leverage) == 1
    if not any_of(~all_fit):
        return
    for asset in assets:
        asset.unserved = whole_lots(asset, asset.wanted)
        in_full = whole_lots(asset, asset.asked - asset.base)
        is_rounded_up = ~all_fit & (abs(in_full) < abs(asset.unserved))
        asset.wanted = where(is_rounded_up, in_full, asset.wanted)
    share = _affordable_share(account, assets, buying_power, leverage)
    for asset in assets:
        taken = whole_lots(asset, asset.wanted * share)
        asset.base += taken
        is_short_of = abs(taken) < abs(asset.unserved)
        asset.wanted = where(is_short_of, sign(asset.unserved) * asset.lot_units, 0.0)
        asset.unserved = where(is_short_of, abs(asset.asked - asset.base) / asset.lot_units, 0.0)
    _ration_by_priority(account, assets, _buying_power(account, assets, worth), leverage, all_fit)


@compiled
def _affordable_share(
    account: Account, assets: Assets, buying_power: Floats, leverage: float
) -> Floats:
    """Return the largest share of every `wanted`, from 0 to 1, that fits the buying power."""
    required = 0.0
    for asset in assets:
        required += _margin_required(account, asset, asset.wanted, leverage)
    share, is_possible = buying_power / required, buying_power > 0
    if account.nonlinear and any_of(required > buying_power):
        # Chords lie above a convex cost, so every step along one stays affordable.
        share = _SHORTFALL  # just above zero, where minimum fees already apply
        for refinement in range(_REFINEMENTS):
            used = 0.0
            for asset in assets:
                used += _margin_required(account, asset, asset.wanted * share, leverage)
            is_possible &= (used < buying_power) | (refinement > 0)
            step = (buying_power - used) / (required - used)
            share += (1 - share) * min(max(step, 0.0), 1 - _SHORTFALL)
    return where(required <= buying_power, 1.0, where(is_possible, share * (1 - _SHORTFALL), 0.0))


@compiled
def _ration_by_priority(
    account: Account, assets: Assets, buying_power: Floats, leverage: float, all_fit: Mask
) -> None:
    """Fill from the highest `unserved` down. An order may still fit after another was cut."""
    low = high = 0.0
    for asset in assets:
        asset.required = _margin_required(account, asset, asset.wanted, leverage)
        high = max(asset.unserved, high)
    # All the orders above some size fit together, and need no turn of their own.
    high = where(all_fit, 0.0, high)
    for _ in range(_BISECTIONS):
        middle, above = (low + high) * 0.5, 0.0
        for asset in assets:
            above += where(asset.unserved > middle, asset.required, 0.0)
        fits = above <= buying_power
        low, high = where(fits, low, middle), where(fits, middle, high)
    for asset in assets:
        buying_power -= where(asset.unserved > high, asset.required, 0.0)
        asset.unserved = where(asset.unserved > high, 0.0, asset.unserved)
        one_lot = sign(asset.wanted) * asset.lot_units
        asset.required = _margin_required(account, asset, one_lot, leverage)
    while True:
        largest = chosen = 0.0
        for index, asset in enumerate(assets):
            size = where(asset.required <= buying_power, asset.unserved, 0.0)  # if one lot fits
            chosen, largest = where(size > largest, index, chosen), max(size, largest)
        if not any_of(largest > 0):
            break
        available = buying_power
        for number in range(WIDTH):
            if lane(largest, number) == 0:
                continue
            index = int(lane(chosen, number))
            asset = assets[index]
            is_served = (chosen == index) & (largest > 0) & (asset.unserved > 0)
            share = _affordable_share(account, assets[index : index + 1], available, leverage)
            taken = whole_lots(asset, asset.wanted * share)
            buying_power -= where(is_served, _margin_required(account, asset, taken, leverage), 0.0)
            asset.wanted = where(is_served, taken, asset.wanted)
            asset.unserved = where(is_served, 0.0, asset.unserved)
    for asset in assets:
        asset.wanted = where(asset.unserved > 0, 0.0, asset.wanted)
