"""From orders to fills. This sets an asset's `filled`, `fill_price`, `cost` and `fill_reason`."""

import numpy as np

from trl_trading.ledger.booking import book, tape
from trl_trading.ledger.buying_power import (
    DUST,
    allocate_buying_power,
    allocate_lots,
    shadow_price_of,
    spare_buying_power,
    whole_lots,
)
from trl_trading.ledger.costs import marginal_cost, sign, trading_cost
from trl_trading.ledger.jit import compiled, expanded, inlined
from trl_trading.ledger.lanes import (
    Floats,
    Mask,
    maximum,
    minimum,
    where,
)
from trl_trading.ledger.types import Account, Asset, Assets, Event, Reason, Recorders

# An order that is exactly at a minimum must not fall below it by rounding, even in float32.
_AT_LEAST = 1 + 1e-7
_SAME = 1e-9  # an order that changes by less than this fraction was not cut


@compiled
def trade(account: Account, assets: Assets, log: Recorders) -> None:
    """Fill the orders, and keep each position's average entry price, stop and take."""
    execute(account, assets)
    tape(account, assets, log, Event.TRADE)
    if account.has_stops:
        for asset in assets:
            grows = asset.filled * (asset.position + asset.filled) > 0
            asset.entry = entry_after(asset)
            asset.stop = where(grows, asset.new_stop, asset.stop)
            asset.take = where(grows, asset.new_take, asset.take)
    if account.record_reasons:
        for asset in assets:
            is_cut = (asset.fill_reason == Reason.VOLUME) | (asset.fill_reason == Reason.NO_PRICE)
            asset.pending &= is_cut | ~asset.tradable
    book(account, assets, log)


@expanded
def execute(account: Account, assets: Assets) -> None:
    """Fill as much of each order at its `price` as the market and the account allow.

    What reduces a position, its `settled_qty`, goes first. What adds to one, its `opening_qty`, is
    then cut so that gross exposure stays within the leverage times equity after costs. Without
    leverage or shorts, that limit is the cash in hand.
    """
    worth, leverage = account.cash, account.leverage
    for asset in assets:
        worth += asset.position * asset.price
    for asset in assets:
        _apply_limits(account, asset, worth)
        asset.settled_qty = closing_part(asset)
        asset.opening_qty = asset.capped_qty - asset.settled_qty
    if covers_from_cash(account):
        _cover_within_cash(account, assets)
    buying_power = spare_buying_power(account, assets, worth)
    if account.has_lots and not account.largest_first:
        allocate_lots(account, assets, worth, buying_power)
        share = 1.0
    else:
        share = allocate_buying_power(account, assets, buying_power, leverage)
    account.open_share = share
    limit = Reason.LEVERAGE if account.short or leverage != 1 else Reason.CASH
    for asset in assets:
        _cut(
            account, asset, asset.settled_qty + whole_lots(asset, asset.opening_qty * share), limit
        )
        if account.min_trade:
            drops = adds_too_little(account, asset, asset.filled)
            _cut(account, asset, where(drops, 0.0, asset.filled), Reason.MIN_TRADE)
        asset.fill_price = asset.price
        asset.cost = trading_cost(account, asset, asset.filled, asset.price)


@compiled
def trade_backward(account: Account, assets: Assets, d_cash: Floats) -> Floats:
    """Undo `execute` and the booking. A fill is `settled_qty + open_share * opening_qty`.

    Where buying power binds, the share is the root of "margin required = buying power", and its
    derivatives follow from the implicit function theorem.
    """
    share, leverage = account.open_share, account.leverage
    d_share = by_share = 0.0
    for asset in assets:
        quantity = asset.filled if asset.lot else asset.settled_qty + share * asset.opening_qty
        cost = marginal_cost(account, asset, quantity, asset.price)
        d_filled = asset.d_position - d_cash * (asset.price + cost)
        if account.has_stops:
            d_filled += _entry_backward(asset)
        if account.min_trade:
            d_filled = where(adds_too_little(account, asset, quantity), 0.0, d_filled)
        asset.d_settled, asset.marginal_cost = d_filled, cost
        if not asset.lot:
            d_share += d_filled * asset.opening_qty
            by_share += abs(asset.opening_qty) * asset.price + leverage * cost * asset.opening_qty
    shadow_price = shadow_price_of(share, d_share, by_share)
    for asset in assets:
        exposure = sign(asset.position + asset.settled_qty) * asset.price
        d_opening = asset.d_settled - shadow_price * (
            sign(asset.opening_qty) * asset.price + leverage * asset.marginal_cost
        )
        asset.d_opening = where((asset.opening_qty == 0) | (asset.lot != 0), 0.0, share * d_opening)
        asset.d_settled -= shadow_price * (exposure + leverage * asset.marginal_cost)
        asset.d_position += shadow_price * (leverage * asset.price - exposure)
    d_cash += shadow_price * leverage
    if covers_from_cash(account):
        d_cash += _cover_backward(account, assets)
    for asset in assets:
        _limits_backward(account, asset)
    return d_cash


@inlined
def entry_after(asset: Asset) -> Floats:
    """Return the average price paid for what is held once the order has filled."""
    before, after = asset.position, asset.position + asset.filled
    blended = (before * asset.entry + asset.filled * asset.price) / after
    kept = where(before * asset.filled > 0, blended, asset.entry)
    return where(before * after <= 0, asset.price, kept)


@expanded
def _entry_backward(asset: Asset) -> Floats:
    """Undo the new entry price, stop and take. Return what that adds to `d_filled`."""
    before, after = asset.position, asset.position + asset.filled
    grows, adds = asset.filled * after > 0, before * asset.filled > 0
    asset.d_new_stop, asset.d_stop = (
        where(grows, asset.d_stop, 0.0),
        where(grows, 0.0, asset.d_stop),
    )
    asset.d_new_take, asset.d_take = (
        where(grows, asset.d_take, 0.0),
        where(grows, 0.0, asset.d_take),
    )
    entry, d_paid = entry_after(asset), where(adds, asset.d_entry / after, 0.0)
    asset.d_position += d_paid * (asset.entry - entry)
    asset.d_entry = where(adds, d_paid * before, where(before * after <= 0, 0.0, asset.d_entry))
    return d_paid * (asset.price - entry)


@expanded
def _apply_limits(account: Account, asset: Asset, worth: Floats) -> None:
    """Set `capped_qty`: the order after the limits that concern its asset alone.

    Closing a whole position is exempt from the lot size and the minimums.
    """
    whole = -asset.position
    is_dust = (abs(asset.order_qty) * asset.price < DUST * worth) & (asset.order_qty != whole)
    asset.filled = where(is_dust, 0.0, asset.order_qty)
    if account.record_reasons:
        asset.fill_reason = asset.reason
    _cut(account, asset, where(asset.live, asset.filled, 0.0), Reason.NO_PRICE)
    if account.has_limits:
        _cut(
            account,
            asset,
            where(asset.unreached & asset.live, 0.0, asset.filled),
            Reason.LIMIT_PRICE,
        )
    if not account.short:
        _cut(account, asset, maximum(asset.filled, whole), Reason.NO_SHORT)
    if asset.lot:
        _cut(account, asset, _nearest_lots(asset, asset.filled), Reason.LOT_SIZE)
    if account.limits_size:
        _cut(account, asset, within_volume(account, asset, asset.filled), Reason.VOLUME)
        value = where(asset.filled == whole, np.inf, abs(asset.filled) * asset.price * _AT_LEAST)
        _cut(account, asset, where(value < account.min_trade, 0.0, asset.filled), Reason.MIN_TRADE)
        in_band = value < account.no_trade_band * worth
        _cut(account, asset, where(in_band, 0.0, asset.filled), Reason.NO_TRADE_BAND)
        # A sale that costs more than it brings takes cash from an account that may have none.
        sold = maximum(minimum(-asset.filled, asset.position), 0.0)
        loses = trading_cost(account, asset, -sold, asset.price) > sold * asset.price
        _cut(account, asset, where(loses, 0.0, asset.filled), Reason.MIN_TRADE)
    asset.capped_qty = asset.filled


@expanded
def _limits_backward(account: Account, asset: Asset) -> None:
    """Undo the split into a closing and an opening part, and the limits on one asset."""
    closing, whole = closing_part(asset), -asset.position
    only_closes = closing == asset.capped_qty
    d_capped = where(only_closes, asset.d_settled, asset.d_opening)
    asset.d_position -= where(~only_closes & (closing != 0), asset.d_settled - asset.d_opening, 0.0)
    # Dust is dropped from the value alone: the gradient at "no trade" is still wanted.
    is_dust = abs(asset.order_qty) * asset.price < DUST * account.equity
    keeps_dust = not (asset.lot or account.min_trade or account.no_trade_band)
    is_smooth = asset.live & ((asset.capped_qty == whole) | (asset.lot == 0))
    is_uncut = (asset.capped_qty == asset.order_qty) | (is_dust & keeps_dust)
    sells_all = (
        ~is_uncut & (asset.capped_qty == whole) & (asset.order_qty < whole) & (not account.short)
    )
    asset.d_order = where(is_smooth & is_uncut & ~asset.exited, d_capped, 0.0)
    asset.d_position -= where(is_smooth & sells_all, d_capped, 0.0)


@expanded
def _cover_within_cash(account: Account, assets: Assets) -> None:
    """Cut the covering of shorts to the cash there is after sales: no leverage, no loan."""
    cash = account.cash
    for asset in assets:
        asset.settled_qty, asset.opening_qty = (
            minimum(asset.settled_qty, 0.0),
            maximum(asset.settled_qty, 0.0),
        )
        cash -= asset.settled_qty * asset.price + trading_cost(
            account, asset, asset.settled_qty, asset.price
        )
    account.cover_share = allocate_buying_power(account, assets, cash, 1.0)
    for asset in assets:
        closing = closing_part(asset)
        asset.settled_qty += whole_lots(asset, asset.opening_qty * account.cover_share)
        asset.opening_qty = where(asset.settled_qty == closing, asset.capped_qty - closing, 0.0)


@expanded
def _cover_backward(account: Account, assets: Assets) -> Floats:
    """Undo the cut of covering purchases to the cash. Return what that adds to `d_cash`."""
    share, d_share, by_share = account.cover_share, 0.0, 0.0
    for asset in assets:
        covers = where(asset.lot != 0, 0.0, maximum(closing_part(asset), 0.0))
        asset.marginal_cost = marginal_cost(account, asset, asset.settled_qty, asset.price)
        d_share += asset.d_settled * covers
        by_share += (asset.price + asset.marginal_cost) * covers
    shadow_price = shadow_price_of(share, d_share, by_share)
    for asset in assets:
        passed = where(closing_part(asset) > 0, where(asset.lot != 0, 0.0, share), 1.0)
        asset.d_settled = passed * (
            asset.d_settled - shadow_price * (asset.price + asset.marginal_cost)
        )
    return shadow_price


@inlined
def covers_from_cash(account: Account) -> bool:
    """Whether buying back a short needs cash in hand, because the account can take no loan."""
    return account.short and account.leverage <= 1 and not account.futures


@inlined
def closing_part(asset: Asset) -> Floats:
    """Return the part of the allowed order that reduces the position."""
    return minimum(
        maximum(asset.capped_qty, minimum(-asset.position, 0.0)), maximum(-asset.position, 0.0)
    )


@inlined
def adds_too_little(account: Account, asset: Asset, quantity: Floats) -> Mask:
    """Whether a cut has left an addition below `min_trade`. A sale's cash is already spent."""
    is_small = abs(quantity) * asset.price * _AT_LEAST < account.min_trade
    return is_small & (quantity * asset.position >= 0)


@inlined
def _cut(account: Account, asset: Asset, quantity: Floats, why: Reason) -> None:
    """Replace the quantity to fill, and remember the last limit that changed it."""
    if account.record_reasons:
        differs = abs(quantity - asset.filled) > _SAME * abs(asset.filled)
        asset.fill_reason = where(differs, why, asset.fill_reason)
    asset.filled = quantity


@inlined
def _nearest_lots(asset: Asset, quantity: Floats) -> Floats:
    """Round to the nearest lot, and a half towards zero. Close a position whose target is none."""
    half = asset.lot_units * (0.5 - _SAME)
    rounded = whole_lots(asset, quantity + sign(quantity) * half)
    is_none = minimum(abs(asset.position + quantity), abs(asset.position + rounded) / _SAME) < half
    return where(is_none & (quantity * asset.position < 0), -asset.position, rounded)


@inlined
def within_volume(account: Account, asset: Asset, quantity: Floats) -> Floats:
    """Cut `quantity` to the share of the bar's volume that one fill may take."""
    most = where(asset.volume > 0, whole_lots(asset, asset.volume * account.max_volume_share), 0.0)
    return minimum(maximum(quantity, -most), most)
