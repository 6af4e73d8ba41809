"""From orders to fills."""

import torch
from torch import Tensor

from trl_trading.ledger.costs import is_proportional, trading_cost
from trl_trading.ledger.rationing import ration, whole_lots
from trl_trading.ledger.types import Account, Fill, Quote, Reason, Terms

# An order for less than this fraction of equity is rounding noise, not a wish to trade.
DUST = 1e-10
# An order that is exactly at a minimum must not fall below it by rounding, even in float32.
_AT_LEAST = 1 + 1e-7


class _Order:
    """An order on its way through the limits, which remembers the last one to cut it."""

    def __init__(self, quantity: Tensor, reason: Tensor | None) -> None:
        self.quantity, self.reason = quantity, reason

    def cut(self, quantity: Tensor, why: Reason) -> None:
        if self.reason is not None:
            changed = ~torch.isclose(quantity, self.quantity, rtol=1e-9, atol=0)
            self.reason = self.reason.masked_fill(changed, why)
        self.quantity = quantity

    def drop(self, where: Tensor, why: Reason) -> None:
        self.cut(self.quantity.masked_fill(where, 0.0), why)


def execute(
    account: Account, quantity: Tensor, quote: Quote, terms: Terms, reason: Tensor | None = None
) -> Fill:
    """Fill as much of each order as the market and the account allow.

    What reduces a position goes first. What adds to one is then cut so that gross exposure stays
    within `terms.leverage` times equity after costs; without leverage or shorts, that is to the
    cash in hand.

    Args:
        quantity: `[B, A]` units to trade.
        reason: `[B, A]`, why each order was placed. If given, the fill says which limit cut it.
    """
    position, price = account.position, quote.price
    worth = account.cash + (position * price).sum(-1, keepdim=True)
    noise = (quantity.abs() * price < DUST * worth) & (quantity != -position)
    # Dust is dropped from the value alone: the gradient at "no trade" is still wanted.
    order = _Order(quantity - quantity.detach() * noise, reason)
    order.drop(~quote.live, Reason.NO_PRICE)
    if not terms.short:
        order.cut(order.quantity.clamp_min(-position), Reason.NO_SHORT)
    _fit_market(order, position, quote, terms)
    _drop_small(order, position, worth, quote, terms)
    _fit_account(order, account, worth, quote, terms)
    if terms.min_trade:
        # Only additions can be dropped now: the cash from sales is already spent.
        adds = order.quantity * position >= 0
        small = order.quantity.abs() * price * _AT_LEAST < terms.min_trade
        order.drop(adds & small, Reason.MIN_TRADE)
    return Fill(order.quantity, price, trading_cost(order.quantity, quote, terms), order.reason)


def close_out(
    account: Account, where: Tensor, quote: Quote, terms: Terms, why: Tensor | Reason
) -> Fill:
    """Close the live positions marked by `where`, whole, at the usual costs."""
    quantity = torch.where(where & quote.live, -account.position, 0.0)
    return Fill(quantity, quote.price, trading_cost(quantity, quote, terms), why)


def within_volume(quantity: Tensor, quote: Quote, terms: Terms) -> Tensor:
    """`quantity`, cut to the share of the bar's volume that one fill may take."""
    if quote.volume is None:
        return quantity
    if terms.max_volume_share is None:
        return quantity.masked_fill(quote.volume <= 0, 0.0)
    most = whole_lots(quote.volume * terms.max_volume_share, terms.lot)
    return quantity.clamp(-most, most)


def _fit_market(order: _Order, position: Tensor, quote: Quote, terms: Terms) -> None:
    if terms.lot is not None:
        # An odd lot can always be closed.
        closes = order.quantity == -position
        rounded = torch.where(closes, order.quantity, whole_lots(order.quantity, terms.lot))
        order.cut(rounded, Reason.LOT_SIZE)
    if quote.volume is not None:
        order.cut(within_volume(order.quantity, quote, terms), Reason.VOLUME)


def _drop_small(order: _Order, position: Tensor, worth: Tensor, quote: Quote, terms: Terms) -> None:
    if terms.min_trade or terms.no_trade_band:
        value = order.quantity.abs() * quote.price * _AT_LEAST
        stays = order.quantity != -position
        order.drop(stays & (value < terms.min_trade), Reason.MIN_TRADE)
        order.drop(stays & (value < terms.no_trade_band * worth), Reason.NO_TRADE_BAND)
    if not is_proportional(terms) or quote.spread is not None:
        # Such a sale would take cash out of an account that may have none.
        sold = torch.minimum(-order.quantity, position).clamp_min(0)
        losing = trading_cost(-sold, quote, terms) > sold * quote.price
        order.drop(losing, Reason.MIN_TRADE)


def _fit_account(
    order: _Order, account: Account, worth: Tensor, quote: Quote, terms: Terms
) -> None:
    position, price, linear = account.position, quote.price, is_proportional(terms)
    if terms.short:
        closing = order.quantity.clamp((-position).clamp_max(0), (-position).clamp_min(0))
        opening = order.quantity - closing
        if terms.leverage <= 1:
            paid_for = _within_cash(closing, account.cash, quote, terms)
            opening = opening.masked_fill(paid_for != closing, 0.0)
            closing = paid_for
    else:
        closing = order.quantity.clamp_max(0)
        opening = order.quantity - closing
    closing_cost = trading_cost(closing, quote, terms)
    taken = torch.add((position + closing).abs() * price, closing_cost, alpha=terms.leverage)
    room = terms.leverage * worth - taken.sum(-1, keepdim=True)

    def need(part: Tensor) -> Tensor:
        if linear:
            cost = trading_cost(part, quote, terms)
        else:
            cost = trading_cost(closing + part, quote, terms) - closing_cost
        return torch.add(part.abs() * price, cost, alpha=terms.leverage)

    # What is left after an earlier cut is rounding noise too.
    room = room.masked_fill(room < DUST * worth, 0.0)
    why = Reason.LEVERAGE if terms.short or terms.leverage != 1 else Reason.CASH
    rationed = closing + ration(opening, room, need, terms, linear)
    order.cut(rationed, why)


def _within_cash(closing: Tensor, cash: Tensor, quote: Quote, terms: Terms) -> Tensor:
    """Cut the covering of shorts to the cash there is after sales: no leverage, no loan."""

    def outlay(part: Tensor) -> Tensor:
        return part * quote.price + trading_cost(part, quote, terms)

    sales = closing.clamp_max(0)
    room = cash - outlay(sales).sum(-1, keepdim=True)
    return sales + ration(closing - sales, room, outlay, terms, is_proportional(terms))
