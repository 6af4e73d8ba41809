"""The kernel's backward pass, with every branch fixed as the forward pass took it.

Each bar is run again with a tape, which is then read backwards. A name that starts with `d_` is the
derivative of the loss by that quantity. Rounding to lots, and stakes, pass no gradient.
"""

from typing import NamedTuple

import numpy as np

from trl_trading.ledger import types
from trl_trading.ledger.events import copy_assets, entry_after, free_cash, is_stopped
from trl_trading.ledger.execution import (
    DUST,
    LEAST_GROSS,
    Account,
    Asset,
    Assets,
    adds_too_little,
    closing_part,
    covers_from_cash,
    impact,
    is_rebalanced,
    sign,
)
from trl_trading.ledger.jit import compiled, entry_point, expanded, inlined
from trl_trading.ledger.kernel import run, size_first
from trl_trading.ledger.lanes import WIDTH, Floats, put, take, where
from trl_trading.ledger.types import (
    Event,
    HistoryArrays,
    Kind,
    MarketTables,
    Reason,
    Recorders,
    TargetArrays,
)

Array = np.ndarray


class GradientArrays(NamedTuple):
    """Derivatives by a history and its targets.

    They come with those by the later closes, and leave with those by the first close.
    """

    totals: Array  # [3, closes, B, 1]: cash, equity and peak
    holdings: Array  # [1 or 4, closes, B, A]: position, entry, stop and take
    targets: Array  # [1 or 3, decisions, B, A]: value, stop and take


@entry_point("the ledger's backward pass")
def run_backward(
    accounts: Array,
    assets: Assets,
    market: MarketTables,
    targets: TargetArrays,
    history: HistoryArrays,
    tape: Recorders,
    out: GradientArrays,
    numbers: tuple[int, int],
) -> bool:
    """Return whether the tape had room for the events of every bar."""
    account, every, (d_totals, d_holdings, d_targets) = accounts[0], targets.every, out
    for first in range(numbers[0], numbers[1], WIDTH):
        block = first, min(first + WIDTH, numbers[1])
        for step in range(history.totals.shape[1] - 2, -1, -1):
            run(accounts, assets, market, targets, history, tape, block, (step, step + 1))
            if account.events > len(tape.accounts):
                return False
            d_cash = _mark_backward(account, assets, tape.accounts[0].peak, d_totals, d_holdings)
            for event in range(account.events - 1, -1, -1):
                then = tape.accounts[event]
                copy_assets(then, tape.assets[event], assets)
                if then.event == Event.TRADE:
                    d_cash = _trade_backward(then, assets, d_cash)
                elif then.event == Event.ACCRUAL:
                    d_cash = _accrual_backward(then, assets, d_cash)
                elif then.event != Event.DECISION:
                    d_cash = _exit_backward(then, assets, d_cash)
            _add(d_totals[types.CASH, step], account.number, 0, d_cash)
            _decision_backward(tape.accounts[0], assets, every, d_totals, d_holdings, d_targets)
    return True


@entry_point("the backward pass of order sizes")
def size_backward(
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
            asset.d_position, asset.d_asked = 0.0, take(d_quantity, number, index)
        put(out.totals[types.EQUITY, 0], number, 0, _size_backward(accounts[0], assets))
        for index, asset in enumerate(assets):
            put(out.holdings[types.POSITION, 0], number, index, asset.d_position)
            put(out.targets[0, 0], number, index, asset.d_asked)


@compiled
def _add(table: Array, number: Floats, column: int, values: Floats) -> None:
    put(table, number, column, take(table, number, column) + values)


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
    _add(d_totals[types.PEAK, close - 1], number, 0, where(is_peak, 0.0, d_peak))
    d_positions = d_holdings[types.POSITION, close]
    for index, asset in enumerate(assets):
        asset.d_position, asset.d_asked = (
            take(d_positions, number, index) + d_equity * asset.close,
            0.0,
        )
        if account.has_stops:
            asset.d_entry = take(d_holdings[types.ENTRY, close], number, index)
            asset.d_stop = take(d_holdings[types.STOP, close], number, index)
            asset.d_take = take(d_holdings[types.TAKE, close], number, index)
            asset.d_new_stop = asset.d_new_take = 0.0
    return take(d_totals[types.CASH, close], number, 0) + d_equity


@inlined
def _cost_rate(
    account: Account, asset: Asset, quantity: Floats, price: Floats, power: float
) -> Floats:
    """Return the part of `trading_cost` that moves with a fill's value, as a fraction of it.

    Args:
        power: with which impact grows: 1 in the price, and 1.5 in the quantity.
    """
    fee = where(quantity > 0, asset.buy_fee, asset.sell_fee)
    if not account.nonlinear:
        return fee + asset.half_spread
    fee = where(abs(quantity) * price * fee < account.min_fee, 0.0, fee)
    growth = where(asset.volume > 0, power, 1.0)
    return fee + asset.half_spread + impact(account, asset, quantity) * growth


@inlined
def _marginal_cost(account: Account, asset: Asset, quantity: Floats, price: Floats) -> Floats:
    return sign(quantity) * price * _cost_rate(account, asset, quantity, price, 1.5)


@compiled
def _exit_backward(account: Account, assets: Assets, d_cash: Floats) -> Floats:
    """Undo forced fills. Like the other events, it returns the `d_cash` of before."""
    haircut = account.delist_haircut if account.event == Event.DELISTING else 0.0
    for asset in assets:
        quantity, price = asset.filled, asset.fill_price
        rate = _cost_rate(account, asset, quantity, price, 1.0)
        asset.d_price = -d_cash * (quantity + abs(quantity) * rate)
        proceeds = price * (1 + haircut * sign(quantity)) + _marginal_cost(
            account, asset, quantity, price
        )
        is_whole = (quantity == -asset.position) & (quantity != 0)  # or the volume cap has fixed it
        asset.d_position = where(is_whole, d_cash * proceeds, asset.d_position)
        if account.event == Event.BRACKET:
            asset.d_stop = where(is_stopped(asset), 0.0, asset.d_stop)
            _trigger_backward(asset, asset.d_price)
    if account.event == Event.LIQUIDATION:
        return d_cash + _margin_call_backward(account, assets)
    return d_cash


@compiled
def _trigger_backward(asset: Asset, d_price: Floats) -> None:
    """Pass the derivative by `trigger_price` on, unless that is the open."""
    at_level = (asset.trigger != 0) & (asset.trigger_price != asset.price)
    asset.d_entry += where(at_level, d_price * asset.trigger_price / asset.entry, 0.0)
    d_distance = where(at_level, d_price * asset.entry * sign(asset.position), 0.0)
    asset.d_stop -= where(asset.trigger == Reason.STOP_LOSS, d_distance, 0.0)
    asset.d_take += where(asset.trigger == Reason.TAKE_PROFIT, d_distance, 0.0)


@expanded
def _margin_call_backward(account: Account, assets: Assets) -> Floats:
    """Undo the search for the point of a liquidation. Return what that adds to `d_cash`."""
    before, after = account.margin_before, account.margin_after
    per_fall = where((before > 0) & (after <= 0), 1 / (before - after), 0.0)
    d_way = 0.0
    for asset in assets:
        d_way += asset.d_price * (asset.worst - asset.price) * per_fall * per_fall
    d_before, d_after = -d_way * after, d_way * before
    for asset in assets:
        slope = 1 - account.maintenance_margin * sign(asset.position)
        asset.d_position += slope * (d_before * asset.price + d_after * asset.worst)
        if account.has_stops:
            d_worst = asset.d_price * before * per_fall + d_after * slope * asset.position
            _trigger_backward(asset, where(asset.trigger == Reason.STOP_LOSS, d_worst, 0.0))
    return d_before + d_after


@compiled
def _accrual_backward(account: Account, assets: Assets, d_cash: Floats) -> Floats:
    rate = where(free_cash(account, assets) > 0, account.cash_interest, account.loan_interest)
    for asset in assets:
        is_short = asset.position < 0
        earned = rate if account.futures else where(is_short, rate, 0.0)
        earned += where(is_short, asset.borrow * account.years - account.short_interest, 0.0)
        paid = (asset.funding + sign(asset.position) * asset.roll_cost) * account.years
        asset.d_position += d_cash * asset.price * (earned - paid)
    return d_cash * (1 + rate)


@compiled
def _trade_backward(account: Account, assets: Assets, d_cash: Floats) -> Floats:
    """Undo `execute` and the booking. A fill is `base + open_share * wanted`.

    Where buying power binds, the share is the root of "margin required = buying power", and its
    derivatives follow from the implicit function theorem.
    """
    share, leverage = account.open_share, account.leverage
    d_share = by_share = 0.0
    for asset in assets:
        quantity = asset.filled if asset.lot else asset.base + share * asset.wanted
        cost = _marginal_cost(account, asset, quantity, asset.price)
        d_filled = asset.d_position - d_cash * (asset.price + cost)
        if account.has_stops:
            d_filled += _entry_backward(asset)
        if account.min_trade:
            d_filled = where(adds_too_little(account, asset, quantity), 0.0, d_filled)
        asset.d_base, asset.d_price = d_filled, leverage * cost
        if not asset.lot:
            d_share += d_filled * asset.wanted
            by_share += abs(asset.wanted) * asset.price + leverage * cost * asset.wanted
    shadow_price = _shadow_price(share, d_share, by_share)
    for asset in assets:
        exposure = sign(asset.position + asset.base) * asset.price
        d_wanted = asset.d_base - shadow_price * (sign(asset.wanted) * asset.price + asset.d_price)
        asset.d_wanted = where((asset.wanted == 0) | (asset.lot != 0), 0.0, share * d_wanted)
        asset.d_base -= shadow_price * (exposure + asset.d_price)
        asset.d_position += shadow_price * (leverage * asset.price - exposure)
    d_cash += shadow_price * leverage
    if covers_from_cash(account):
        d_cash += _cover_backward(account, assets)
    for asset in assets:
        _limits_backward(account, asset)
    return d_cash


@inlined
def _shadow_price(share: Floats, d_share: Floats, by_share: Floats) -> Floats:
    """Return the derivative by one more unit of the limit that has cut the orders to `share`."""
    return where((share > 0) & (share < 1) & (by_share > 0), d_share / by_share, 0.0)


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
def _cover_backward(account: Account, assets: Assets) -> Floats:
    """Undo the cut of covering purchases to the cash. Return what that adds to `d_cash`."""
    share, d_share, by_share = account.cover_share, 0.0, 0.0
    for asset in assets:
        covers = where(asset.lot != 0, 0.0, max(closing_part(asset), 0.0))
        asset.d_price = asset.price + _marginal_cost(account, asset, asset.base, asset.price)
        d_share, by_share = d_share + asset.d_base * covers, by_share + asset.d_price * covers
    shadow_price = _shadow_price(share, d_share, by_share)
    for asset in assets:
        passed = where(closing_part(asset) > 0, where(asset.lot != 0, 0.0, share), 1.0)
        asset.d_base = passed * (asset.d_base - shadow_price * asset.d_price)
    return shadow_price


@expanded
def _limits_backward(account: Account, asset: Asset) -> None:
    """Undo the split into a closing and an opening part, and the limits on one asset."""
    closing, whole = closing_part(asset), -asset.position
    only_closes = closing == asset.allowed
    d_allowed = where(only_closes, asset.d_base, asset.d_wanted)
    asset.d_position -= where(~only_closes & (closing != 0), asset.d_base - asset.d_wanted, 0.0)
    # Dust is dropped from the value alone: the gradient at "no trade" is still wanted.
    is_dust = abs(asset.asked) * asset.price < DUST * account.equity
    keeps_dust = not (asset.lot or account.min_trade or account.no_trade_band)
    is_smooth = asset.live & ((asset.allowed == whole) | (asset.lot == 0))
    is_uncut = (asset.allowed == asset.asked) | (is_dust & keeps_dust)
    sells_all = ~is_uncut & (asset.allowed == whole) & (asset.asked < whole) & (not account.short)
    asset.d_asked = where(is_smooth & is_uncut & ~asset.exited, d_allowed, 0.0)
    asset.d_position -= where(is_smooth & sells_all, d_allowed, 0.0)


@compiled
def _decision_backward(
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
        asset.d_position -= where(asset.forced & asset.takes_orders, asset.d_asked, 0.0)
        asset.d_asked = where(asset.tradable & ~asset.forced, asset.d_asked, 0.0)
    decides = step == decision * every
    if decides:
        _add(d_totals[types.EQUITY, step], number, 0, _size_backward(account, assets))
        d_values = d_targets[0, decision]
        for index, asset in enumerate(assets):
            put(d_values, number, index, asset.d_asked)
    d_positions = d_holdings[types.POSITION, step]
    for index, asset in enumerate(assets):
        put(d_positions, number, index, take(d_positions, number, index) + asset.d_position)
    for index in range(len(assets) if account.has_stops else 0):
        asset = assets[index]
        no_stop, no_take = asset.stop == 0, asset.take == 0
        _add(d_holdings[types.ENTRY, step], number, index, asset.d_entry)
        _add(d_holdings[types.STOP, step], number, index, where(no_stop, 0.0, asset.d_stop))
        _add(d_holdings[types.TAKE, step], number, index, where(no_take, 0.0, asset.d_take))
        if decides:
            _add(
                d_targets[1, decision],
                number,
                index,
                asset.d_new_stop + where(no_stop, asset.d_stop, 0.0),
            )
            _add(
                d_targets[2, decision],
                number,
                index,
                asset.d_new_take + where(no_take, asset.d_take, 0.0),
            )


@compiled
def _size_backward(account: Account, assets: Assets) -> Floats:
    """Undo `size_orders`: each `d_asked` becomes that of the target. Return `d_equity`."""
    is_limited, equity, scale = account.max_gross < np.inf, account.equity, account.scale
    d_invested = 0.0  # by equity times scale
    for asset in assets:
        weight = asset.weight if is_limited else asset.target
        d_units = where(is_rebalanced(asset, weight), asset.d_asked, 0.0)
        d_value = d_units / asset.close
        asset.d_asked = where(asset.kind == Kind.UNITS, asset.d_asked, d_value * equity * scale)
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
        d_weight = asset.d_asked - d_free * scale * sign(asset.weight)
        asset.d_asked = where(trades & (asset.weight == asset.target), d_weight, 0.0)
        asset.d_position += where(trades, 0.0, d_held * sign(asset.position) * asset.close)
        stuck += where(trades, 0.0, abs(asset.position) * asset.close)
    return d_equity - where(equity > 0, d_held * stuck / equity, 0.0)
