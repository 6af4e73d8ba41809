"""From targets to orders, and from orders to fills and their costs.

These are compiled functions on one `ACCOUNT` and its array of `ASSET`. They set an asset's `asked`
and `reason`, and then its `filled`, `fill_price`, `cost` and `fill_reason`. The kernel books those.
"""

from typing import Any, TypeAlias

import numpy as np

from trl_trading.ledger.jit import compiled, expanded, inlined
from trl_trading.ledger.types import Kind, Reason

Account: TypeAlias = Any  # a record of `types.ACCOUNT`
Asset: TypeAlias = Any  # a record of `types.ASSET`
Assets: TypeAlias = Any  # an array of those
# An order for less than this fraction of equity is rounding noise, not a wish to trade.
DUST = 1e-10
# A cut order stops this fraction short, so that rounding cannot overdraw the account.
_SHORTFALL = 1e-12
# An order that is exactly at a minimum must not fall below it by rounding, even in float32.
_AT_LEAST = 1 + 1e-7
_LOT_NUDGE = 1 + 1e-11  # keeps 0.3 / 0.1 from counting as two lots
_SAME = 1e-9  # an order that changes by less than this fraction was not cut
_REFINEMENTS = 6
_FEW = 32  # orders
LEAST_GROSS = 1e-12


@inlined
def clip(value: float, low: float, high: float) -> float:
    """Clip `value`, and let a NaN through."""
    value = low if value < low else value
    return high if value > high else value


@inlined
def trading_cost(account: Account, asset: Asset, quantity: float, price: float) -> float:
    """Return the commission, half the spread and the market impact. Never negative."""
    cost = max(quantity * asset.buy_rate, -quantity * asset.sell_rate) * price
    return cost + _nonlinear_cost(account, asset, quantity, price) if account.nonlinear else cost


@compiled
def _nonlinear_cost(account: Account, asset: Asset, quantity: float, price: float) -> float:
    """Return market impact, and what the minimum fee adds to the commission."""
    value = abs(quantity) * price
    commission = value * (asset.buy_fee if quantity > 0 else asset.sell_fee)
    top_up = max(account.min_fee - commission, 0.0) if quantity else 0.0
    return top_up + value * impact(account, asset, quantity)


@inlined
def impact(account: Account, asset: Asset, quantity: float) -> float:
    """Return market impact as a fraction of value. On no volume, a trade counts as all of it."""
    return account.impact * (np.sqrt(abs(quantity) / asset.volume) if asset.volume > 0 else 1.0)


@inlined
def whole_lots(asset: Asset, quantity: float) -> float:
    """Round towards zero."""
    return np.trunc(quantity / asset.lot * _LOT_NUDGE) * asset.lot if asset.lot else quantity


@inlined
def within_volume(account: Account, asset: Asset, quantity: float) -> float:
    """Cut `quantity` to the share of the bar's volume that one fill may take."""
    most = whole_lots(asset, asset.volume * account.max_volume_share) if asset.volume > 0 else 0.0
    return clip(quantity, -most, most)


@inlined
def limit_weights(account: Account, assets: Assets) -> None:
    """Clip each `target` to its `weight`, and find the `scale` that fits the gross limit."""
    gross = stuck = 0.0
    for asset in assets:
        if asset.tradable and asset.kind != Kind.HOLD:
            asset.weight = clip(asset.target, asset.low, asset.high)
            gross += abs(asset.weight)
        else:
            asset.weight = asset.target * 0.0
            stuck += abs(asset.position) * asset.close
    held = stuck / account.equity if stuck and account.equity > 0 else 0.0
    account.free_gross = max(account.max_gross - held, LEAST_GROSS)
    account.scale = account.free_gross / gross if gross > account.free_gross * (1 + 1e-12) else 1.0


@inlined
def size_order(account: Account, asset: Asset) -> None:
    """Turn an asset's `target` and `kind` into an order, at the deciding close."""
    weight = asset.target
    if account.max_gross < np.inf:
        weight = asset.weight * account.scale
        if account.explains and asset.kind != Kind.HOLD and abs(weight - asset.target) > 1e-6:
            no_short = asset.target < 0 and asset.low == 0
            asset.reason = Reason.NO_SHORT.value if no_short else Reason.WEIGHT_LIMIT.value
    if asset.kind == Kind.UNITS:
        asset.asked = weight
    elif asset.kind == Kind.WEIGHT or (asset.kind == Kind.ENTRY and weight * asset.position <= 0):
        asset.asked = weight * account.equity / asset.close - asset.position
    elif asset.kind >= Kind.STAKE:
        most = abs(weight * account.equity / asset.close if asset.kind == Kind.STAKE else weight)
        side = 1.0 if weight > 0 else -1.0
        asset.asked = side * clip(most - side * asset.position, 0.0, most / account.stakes)
    else:
        asset.asked = 0.0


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
    _apply_limits(account, assets, worth)
    used = required = 0.0
    for asset in assets:
        asset.allowed = asset.filled
        asset.base = closing_part(asset)
        asset.wanted = asset.allowed - asset.base
        used += _margin_used(account, asset, leverage)
        required += _margin_required(account, asset, asset.wanted, leverage)
    account.cover_share = 1.0
    if account.short and leverage <= 1:
        used, required = _cover_within_cash(account, assets)
    buying_power = leverage * worth - used
    # What is left after an earlier cut is rounding noise too.
    buying_power = 0.0 if buying_power < DUST * worth else buying_power
    share = (
        1.0
        if required <= buying_power
        else _ration(account, assets, buying_power, leverage, required)
    )
    account.open_share = share
    limit = Reason.LEVERAGE.value if account.short or leverage != 1 else Reason.CASH.value
    if account.has_lots and (account.short or share < 1):
        for asset in assets:
            asset.wanted = whole_lots(asset, asset.wanted * share)
        share = 1.0
    for asset in assets:
        _cut(account, asset, asset.base + asset.wanted * share, limit)
        if account.min_trade and adds_too_little(account, asset, asset.filled):
            _cut(account, asset, 0.0, Reason.MIN_TRADE.value)
        asset.fill_price = asset.price
        asset.cost = trading_cost(account, asset, asset.filled, asset.price)


@inlined
def closing_part(asset: Asset) -> float:
    """Return the part of the allowed order that reduces the position."""
    whole = -asset.position
    return clip(asset.allowed, min(whole, 0.0), max(whole, 0.0))


@inlined
def adds_too_little(account: Account, asset: Asset, quantity: float) -> bool:
    """Whether a cut has left an addition below `min_trade`. A sale's cash is already spent."""
    is_small = abs(quantity) * asset.price * _AT_LEAST < account.min_trade
    return is_small and quantity * asset.position >= 0


@inlined
def _cut(account: Account, asset: Asset, quantity: float, why: int) -> None:
    """Replace the quantity to fill, and remember the last limit that changed it."""
    if account.explains and _differs(quantity, asset.filled):
        asset.fill_reason = why
    asset.filled = quantity


@inlined
def _differs(quantity: float, before: float) -> bool:
    return abs(quantity - before) > _SAME * abs(before)


@expanded
def _apply_limits(account: Account, assets: Assets, worth: float) -> None:
    """Set `filled` to each order after the limits that concern its asset alone.

    Closing a whole position is exempt from the lot size and the minimums. The loops are kept
    short, because a processor then works on more assets at once.
    """
    floor = -np.inf if account.short else np.inf
    for asset in assets:
        whole, asked = -asset.position, asset.asked
        is_dust = (abs(asked) * asset.price < DUST * worth) & (asked != whole)
        quantity = 0.0 if is_dust else asked
        priced = quantity if asset.live else 0.0
        asset.filled = clip(priced, min(whole, floor), np.inf)
        if account.explains:
            reason = Reason.NO_PRICE.value if _differs(priced, quantity) else asset.reason
            asset.fill_reason = Reason.NO_SHORT.value if _differs(asset.filled, priced) else reason
    if account.has_lots:
        for asset in assets:
            rounded, is_whole = whole_lots(asset, asset.filled), asset.filled == -asset.position
            _cut(account, asset, asset.filled if is_whole else rounded, Reason.LOT_SIZE.value)
    if account.limits_size:
        for asset in assets:
            _limit_size(account, asset, worth)


@expanded
def _limit_size(account: Account, asset: Asset, worth: float) -> None:
    """Cut an order that is too large for the market, and drop one that is too small."""
    _cut(account, asset, within_volume(account, asset, asset.filled), Reason.VOLUME.value)
    if asset.filled != -asset.position:
        value = abs(asset.filled) * asset.price * _AT_LEAST
        if value < account.min_trade:
            _cut(account, asset, 0.0, Reason.MIN_TRADE.value)
        if value < account.no_trade_band * worth:
            _cut(account, asset, 0.0, Reason.NO_TRADE_BAND.value)
    # A sale that costs more than it brings takes cash from an account that may have none.
    sold = max(min(-asset.filled, asset.position), 0.0)
    if trading_cost(account, asset, -sold, asset.price) > sold * asset.price:
        _cut(account, asset, 0.0, Reason.MIN_TRADE.value)


@expanded
def _cover_within_cash(account: Account, assets: Assets) -> tuple[float, float]:
    """Cut the covering of shorts to the cash there is after sales: no leverage, no loan.

    Returns the margin that is then used, and the margin that the rest of the orders require.
    """
    cash, required = account.cash, 0.0
    for asset in assets:
        asset.base, asset.wanted = min(asset.base, 0.0), max(asset.base, 0.0)
        cash -= asset.base * asset.price + trading_cost(account, asset, asset.base, asset.price)
        required += _margin_required(account, asset, asset.wanted, 1.0)
    if required > cash:
        account.cover_share = _ration(account, assets, cash, 1.0, required)
    used = required = 0.0
    for asset in assets:
        closing = closing_part(asset)
        asset.base += whole_lots(asset, asset.wanted * account.cover_share)
        asset.wanted = asset.allowed - closing if asset.base == closing else 0.0
        used += _margin_used(account, asset, account.leverage)
        required += _margin_required(account, asset, asset.wanted, account.leverage)
    return used, required


@inlined
def _margin_used(account: Account, asset: Asset, leverage: float) -> float:
    """Return the buying power that the position takes up, once its `base` has filled."""
    cost = trading_cost(account, asset, asset.base, asset.price)
    return abs(asset.position + asset.base) * asset.price + leverage * cost


@inlined
def _margin_required(account: Account, asset: Asset, quantity: float, leverage: float) -> float:
    """Return the buying power that `quantity` takes up, on top of the asset's `base`."""
    if account.nonlinear:
        cost = trading_cost(account, asset, asset.base + quantity, asset.price)
        cost -= trading_cost(account, asset, asset.base, asset.price)
    else:
        cost = trading_cost(account, asset, quantity, asset.price)
    return abs(quantity) * asset.price + leverage * cost


@compiled
def _ration(
    account: Account, assets: Assets, buying_power: float, leverage: float, required: float
) -> float:
    """Return the share of every `wanted` that the buying power allows.

    With `largest_first`, each is instead cut in place, from the most units down, and the share is
    1. A small order may then still fit after a large one was cut.
    """
    if not account.largest_first:
        return _affordable_share(account, assets, buying_power, leverage, required)
    count = 0
    for index, asset in enumerate(assets):
        assets[count].rank, assets[count].rank_size = index, abs(asset.wanted)
        count += asset.wanted != 0
    _sort_by_size(assets[:count])
    for place in assets[:count]:
        asset = assets[place.sorted]
        required = _margin_required(account, asset, asset.wanted, leverage)
        if required <= buying_power and not account.short:  # a long-only purchase is in lots
            buying_power -= required
        elif (
            _margin_required(account, asset, asset.lot, leverage) > buying_power
            and asset.wanted > 0
        ):
            asset.wanted = 0.0
        else:
            if required > buying_power:
                alone = assets[place.sorted : place.sorted + 1]
                asset.wanted *= _affordable_share(account, alone, buying_power, leverage, required)
            asset.wanted = whole_lots(asset, asset.wanted)
            buying_power -= _margin_required(account, asset, asset.wanted, leverage)
    return 1.0


@inlined
def _affordable_share(
    account: Account, assets: Assets, buying_power: float, leverage: float, required: float
) -> float:
    """Return the largest share of every `wanted` that fits, where all of them together do not."""
    if not buying_power > 0:
        return 0.0
    if not account.nonlinear:
        return buying_power / required * (1 - _SHORTFALL)
    # Chords lie above a convex cost, so every step along one stays affordable.
    share = _SHORTFALL  # just above zero, where minimum fees already apply
    for refinement in range(_REFINEMENTS):
        used = 0.0
        for asset in assets:
            used += _margin_required(account, asset, asset.wanted * share, leverage)
        if refinement == 0 and used >= buying_power:
            return 0.0
        share += (1 - share) * clip((buying_power - used) / (required - used), 0.0, 1 - _SHORTFALL)
    return share * (1 - _SHORTFALL)


@expanded
def _sort_by_size(places: Assets) -> None:
    """Set each place's `sorted` to the `rank` with the next largest size; ties keep their order.

    Numba's sorts would allocate, and for a few orders, counting has no branches to mispredict.
    """
    if len(places) <= _FEW:
        for place in places:
            place.ahead = 0
        for index, place in enumerate(places):
            size, ahead = place.rank_size, place.ahead
            for later in places[index + 1 :]:
                is_larger = later.rank_size > size
                ahead += is_larger
                later.ahead += not is_larger
            places[ahead].sorted = place.rank
        return
    for place in places:
        place.sorted = place.rank
    gap = len(places)
    while gap > 1:  # Shell sort
        gap = max(gap * 4 // 9, 1)
        for start in range(gap, len(places)):
            index, size, at = places[start].sorted, places[start].rank_size, start
            while at >= gap and (-size, index) < (
                -places[at - gap].rank_size,
                places[at - gap].sorted,
            ):
                places[at].sorted, places[at].rank_size = (
                    places[at - gap].sorted,
                    places[at - gap].rank_size,
                )
                at -= gap
            places[at].sorted, places[at].rank_size = index, size
