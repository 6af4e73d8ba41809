"""The kernel's backward pass, with every branch fixed as the forward pass took it.

Each bar is run again with a tape, which is then read backwards. A name that starts with `d_` is the
derivative of the loss by that quantity. Rounding to lots, and stakes, pass no gradient.
"""

from typing import Any, NamedTuple

import numpy as np

from trl_trading.ledger import types
from trl_trading.ledger.execution import (
    DUST,
    LEAST_GROSS,
    Account,
    Asset,
    Assets,
    adds_too_little,
    closing_part,
    impact,
)
from trl_trading.ledger.jit import compiled, entry_point, expanded, inlined
from trl_trading.ledger.kernel import is_stopped, run, size_first
from trl_trading.ledger.types import (
    Event,
    HistoryArrays,
    Kind,
    MarketTables,
    Reason,
    Recorders,
    TargetArrays,
    record_type,
)

Array = np.ndarray
ADJOINT = record_type("position entry stop take asked new_stop new_take target base wanted price")


class GradientArrays(NamedTuple):
    """Derivatives by a history and its targets.

    They come with those by the later closes, and leave with those by the first close.
    """

    totals: Array  # [3, closes, B]: cash, equity and peak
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
    d_assets: Array,
    out: GradientArrays,
    numbers: tuple[int, int],
) -> None:
    account, every = accounts[0], targets.every
    for number in range(*numbers):
        for step in range(history.totals.shape[1] - 2, -1, -1):
            account.events = 0
            run(
                accounts,
                assets,
                market,
                targets,
                history,
                tape,
                (number, number + 1),
                (step, step + 1),
            )
            _read_adjoints(account, d_assets, out, step + 1)
            d_cash = _mark_backward(account, assets, tape.accounts[0].peak, d_assets, out, step)
            for event in range(account.events - 1, 0, -1):
                d_cash = _event_backward(tape.accounts[event], tape.assets[event], d_cash, d_assets)
            out.totals[types.CASH, step, number] += d_cash
            _decision_backward(tape.accounts[0], tape.assets[0], every, d_assets, out)


@entry_point("the backward pass of order sizes")
def size_backward(
    accounts: Array,
    assets: Assets,
    targets: TargetArrays,
    history: HistoryArrays,
    d_assets: Array,
    d_quantity: Array,
    out: GradientArrays,
) -> None:
    account = accounts[0]
    for number in range(len(history.bar)):
        size_first(account, assets, targets, history, number)
        for index, d in enumerate(d_assets):
            d.position, d.asked = 0.0, d_quantity[number, index]
        out.totals[types.EQUITY, 0, number] = _size_backward(account, assets, d_assets)
        for index, d in enumerate(d_assets):
            out.holdings[types.POSITION, 0, number, index] = d.position
            out.targets[0, 0, number, index] = d.target


@inlined
def _read_adjoints(account: Account, d_assets: Array, out: GradientArrays, close: int) -> None:
    for index, d in enumerate(d_assets):
        d.position = out.holdings[types.POSITION, close, account.number, index]
        d.asked = d.new_stop = d.new_take = 0.0
        if account.has_stops:
            d.entry = out.holdings[types.ENTRY, close, account.number, index]
            d.stop = out.holdings[types.STOP, close, account.number, index]
            d.take = out.holdings[types.TAKE, close, account.number, index]


@inlined
def _mark_backward(
    account: Account, assets: Assets, peak: float, d_assets: Array, out: GradientArrays, step: int
) -> float:
    """Undo the valuation at the close, given the `peak` before it. Return `d_cash`."""
    number = account.number
    d_equity = out.totals[types.EQUITY, step + 1, number]
    d_peak = out.totals[types.PEAK, step + 1, number]
    if account.equity > peak:
        d_equity += d_peak
    else:
        out.totals[types.PEAK, step, number] += d_peak
    for index, d in enumerate(d_assets):
        d.position += d_equity * assets[index].close
    return out.totals[types.CASH, step + 1, number] + d_equity


@expanded
def _event_backward(account: Account, assets: Assets, d_cash: float, d_assets: Array) -> float:
    """Undo one event, given the account just before it. Return the `d_cash` of then."""
    if account.event == Event.TRADE:
        return _trade_backward(account, assets, d_cash, d_assets)
    if account.event == Event.ACCRUAL:
        return _accrual_backward(account, assets, d_cash, d_assets)
    haircut = account.delist_haircut if account.event == Event.DELISTING else 0.0
    for index, d in enumerate(d_assets):
        asset = assets[index]
        quantity, price = asset.filled, asset.fill_price
        by_quantity, by_price = _cost_slopes(account, asset, quantity, price)
        d.price = -d_cash * (quantity + by_price)
        if quantity == -asset.position and quantity != 0:  # or else the volume cap has fixed it
            d.position = d_cash * (price * (1 + haircut * _sign(quantity)) + by_quantity)
        if account.event == Event.BRACKET:
            d.stop = 0.0 if is_stopped(asset) else d.stop
            _trigger_backward(asset, d, d.price)
    if account.event == Event.LIQUIDATION and account.margin_before > 0:
        return d_cash + _margin_call_backward(account, assets, d_assets)
    return d_cash


@inlined
def _sign(value: float) -> float:
    return (1.0 if value > 0 else 0.0) - (1.0 if value < 0 else 0.0)


@inlined
def _cost_slopes(
    account: Account, asset: Asset, quantity: float, price: float
) -> tuple[float, float]:
    """Return the derivatives of `trading_cost` by the quantity and by the price."""
    fee = asset.buy_fee if quantity > 0 else asset.sell_fee
    marginal = average = asset.buy_rate if quantity > 0 else asset.sell_rate
    if account.nonlinear:
        fixed = fee if abs(quantity) * price * fee < account.min_fee else 0.0
        rate = impact(account, asset, quantity)
        marginal += rate * (1.5 if asset.volume > 0 else 1.0) - fixed
        average += rate - fixed
    return _sign(quantity) * price * marginal, abs(quantity) * average


@inlined
def _trigger_backward(asset: Asset, d: Any, d_price: float) -> None:
    """Pass the derivative by `trigger_price` on, unless that is the open."""
    if asset.trigger and asset.trigger_price != asset.price:
        d.entry += d_price * asset.trigger_price / asset.entry
        d_distance = d_price * asset.entry * _sign(asset.position)
        if asset.trigger == Reason.STOP_LOSS:
            d.stop -= d_distance
        else:
            d.take += d_distance


@compiled
def _margin_call_backward(account: Account, assets: Assets, d_assets: Array) -> float:
    """Undo the search for the point of a liquidation. Return what that adds to `d_cash`."""
    before, after = account.margin_before, account.margin_after
    d_way = 0.0
    for index, d in enumerate(d_assets):
        d_way += d.price * (assets[index].worst - assets[index].price)
    d_way /= (before - after) ** 2
    d_before, d_after = -d_way * after, d_way * before
    for index, d in enumerate(d_assets):
        asset = assets[index]
        slope = 1 - account.maintenance_margin * _sign(asset.position)
        d.position += slope * (d_before * asset.price + d_after * asset.worst)
        if asset.trigger == Reason.STOP_LOSS:
            d_worst = d.price * before / (before - after) + d_after * slope * asset.position
            _trigger_backward(asset, d, d_worst)
    return d_before + d_after


@inlined
def _accrual_backward(account: Account, assets: Assets, d_cash: float, d_assets: Array) -> float:
    free = account.cash
    for asset in assets:
        free -= max(-asset.position * asset.price, 0.0)
    rate = account.cash_interest if free > 0 else account.loan_interest
    for index, d in enumerate(d_assets):
        asset = assets[index]
        on_short = rate + asset.borrow_rate * account.years if asset.position < 0 else 0.0
        d.position += d_cash * asset.price * (on_short - asset.funding * account.years)
    return d_cash * (1 + rate)


@expanded
def _trade_backward(account: Account, assets: Assets, d_cash: float, d_assets: Array) -> float:
    """Undo `execute` and the booking. A fill is `base + open_share * wanted`.

    Where buying power binds, the share is the root of "margin required = buying power", and its
    derivatives follow from the implicit function theorem.
    """
    share, leverage = account.open_share, account.leverage
    d_share = by_share = 0.0
    for index, d in enumerate(d_assets):
        asset = assets[index]
        opens = 0.0 if asset.lot else asset.wanted
        quantity = asset.base + share * opens
        slope = _cost_slopes(account, asset, quantity, asset.price)[0]
        d_filled = d.position - d_cash * (asset.price + slope)
        if account.has_stops:
            d_filled += _entry_backward(asset, d)
        if account.min_trade and adds_too_little(account, asset, quantity):
            d_filled = 0.0
        d.base, d.price = d_filled, leverage * slope
        d_share += d_filled * opens
        by_share += abs(opens) * asset.price + d.price * opens
    shadow_price = d_share / by_share if 0 < share < 1 and by_share > 0 else 0.0
    for index, d in enumerate(d_assets):
        asset = assets[index]
        exposure = _sign(asset.position + asset.base) * asset.price
        d_wanted = share * (d.base - shadow_price * (_sign(asset.wanted) * asset.price + d.price))
        d.wanted = 0.0 if (asset.lot != 0) | (asset.wanted == 0) else d_wanted
        d.base -= shadow_price * (exposure + d.price)
        d.position += shadow_price * (leverage * asset.price - exposure)
    d_cash += shadow_price * leverage
    if account.short and leverage <= 1:
        d_cash += _cover_backward(account, assets, d_assets)
    for index, d in enumerate(d_assets):
        _limits_backward(account, assets[index], d)
    return d_cash


@inlined
def _entry_backward(asset: Asset, d: Any) -> float:
    """Undo the new entry price, stop and take. Return what that adds to `d_filled`."""
    before, after, d_filled = asset.position, asset.position + asset.filled, 0.0
    if asset.filled * after > 0:
        d.new_stop, d.new_take, d.stop, d.take = d.stop, d.take, 0.0, 0.0
    if before * after <= 0:
        d.entry = 0.0
    elif before * asset.filled > 0:
        entry = (before * asset.entry + asset.filled * asset.price) / after
        d.position += d.entry * (asset.entry - entry) / after
        d_filled = d.entry * (asset.price - entry) / after
        d.entry *= before / after
    return d_filled


@compiled
def _cover_backward(account: Account, assets: Assets, d_assets: Array) -> float:
    """Undo the cut of covering purchases to the cash. Return what that adds to `d_cash`."""
    share, d_share, by_share = account.cover_share, 0.0, 0.0
    for index, d in enumerate(d_assets):
        asset = assets[index]
        covers = 0.0 if asset.lot else max(closing_part(asset), 0.0)
        d.price = asset.price + _cost_slopes(account, asset, asset.base, asset.price)[0]
        d_share, by_share = d_share + d.base * covers, by_share + d.price * covers
    shadow_price = d_share / by_share if 0 < share < 1 and by_share > 0 else 0.0
    for index, d in enumerate(d_assets):
        asset = assets[index]
        d.base -= shadow_price * d.price
        if closing_part(asset) > 0:
            d.base *= 0.0 if asset.lot else share
    return shadow_price


@inlined
def _limits_backward(account: Account, asset: Asset, d: Any) -> None:
    """Undo the split into a closing and an opening part, and the limits on one asset."""
    closing, whole = closing_part(asset), -asset.position
    only_closes = closing == asset.allowed
    d_allowed = d.base if only_closes else d.wanted
    d.position -= d.base - d.wanted if (not only_closes) & (closing != 0) else 0.0
    # Dust is dropped from the value alone: the gradient at "no trade" is still wanted.
    is_dust = abs(asset.asked) * asset.price < DUST * account.equity
    is_smooth = not (asset.lot or account.min_trade or account.no_trade_band)
    if not asset.live or (asset.lot and asset.allowed != whole):
        return
    if asset.allowed == asset.asked or (is_dust and is_smooth):
        d.asked = d_allowed
    elif asset.allowed == whole and not account.short and asset.asked < whole:
        d.position -= d_allowed
    if asset.exited:
        d.asked = 0.0


@inlined
def _decision_backward(
    account: Account, assets: Assets, every: int, d_assets: Array, out: GradientArrays
) -> None:
    """Undo the rules and the sizing of the orders, and add the derivatives to `out`."""
    number, step = account.number, account.step
    for index, d in enumerate(d_assets):
        asset = assets[index]
        d.asked = d.asked if asset.tradable else 0.0
        if asset.forced:
            d.position, d.asked = d.position - d.asked, 0.0
        if account.has_stops and asset.stop == 0:
            d.new_stop, d.stop = d.new_stop + d.stop, 0.0
        if account.has_stops and asset.take == 0:
            d.new_take, d.take = d.new_take + d.take, 0.0
    if step % every == 0:
        decision = step // every
        out.totals[types.EQUITY, step, number] += _size_backward(account, assets, d_assets)
        for index, d in enumerate(d_assets):
            out.targets[0, decision, number, index] = d.target
            if account.has_stops:
                out.targets[1, decision, number, index] = d.new_stop
                out.targets[2, decision, number, index] = d.new_take
    for index, d in enumerate(d_assets):
        out.holdings[types.POSITION, step, number, index] += d.position
        if account.has_stops:
            out.holdings[types.ENTRY, step, number, index] += d.entry
            out.holdings[types.STOP, step, number, index] += d.stop
            out.holdings[types.TAKE, step, number, index] += d.take


@inlined
def _size_backward(account: Account, assets: Assets, d_assets: Array) -> float:
    """Undo the sizing: from each `d.asked` to its `d.target`. Return `d_equity`."""
    is_limited, equity = account.max_gross < np.inf, account.equity
    scale, d_equity, d_scale = account.scale if is_limited else 1.0, 0.0, 0.0
    for index, d in enumerate(d_assets):
        asset = assets[index]
        weight = asset.weight if is_limited else asset.target
        d.target = d.asked if asset.kind == Kind.UNITS else 0.0
        if asset.kind == Kind.WEIGHT or (asset.kind == Kind.ENTRY and weight * asset.position <= 0):
            d_value = d.asked / asset.close
            d.target, d.position = d_value * equity * scale, d.position - d.asked
            d_equity += d_value * weight * scale
            d_scale += d_value * weight * equity
    if not is_limited:
        return d_equity
    d_free = d_scale * scale / account.free_gross if scale < 1 else 0.0
    d_stuck = -d_free / equity if equity > 0 and account.free_gross > LEAST_GROSS else 0.0
    for index, d in enumerate(d_assets):
        asset = assets[index]
        if asset.tradable and asset.kind != Kind.HOLD:
            d_weight = d.target - d_free * scale * _sign(asset.weight)
            d.target = d_weight if asset.weight == asset.target else 0.0
        else:
            d.target = 0.0
            if d_stuck:
                d.position += d_stuck * _sign(asset.position) * asset.close
                d_equity -= d_stuck * abs(asset.position) * asset.close / equity
    return d_equity
