"""What a trade costs."""

import torch
from torch import Tensor

from trl_trading.ledger.types import Quote, Terms


def trading_cost(quantity: Tensor, quote: Quote, terms: Terms) -> Tensor:
    """`[B, A]`: commission, half the spread and market impact. Never negative."""
    size = quantity.abs()
    value = size * quote.price
    if terms.sell_fee is None:
        cost = value * terms.buy_fee
    else:
        cost = value * torch.where(quantity > 0, terms.buy_fee, terms.sell_fee)
    if terms.min_fee:
        cost = torch.where(size > 0, cost.clamp_min(terms.min_fee), 0.0)
    if quote.spread is not None:
        cost = cost + value * quote.spread / 2
    if terms.impact and quote.volume is not None:
        # A trade forced through a bar with no volume is charged as if it were all of it.
        volume = torch.where(quote.volume > 0, quote.volume, size.detach().clamp_min(1e-12))
        cost = cost + terms.impact * quote.price * size**1.5 / volume.sqrt()
    return cost


def is_proportional(terms: Terms) -> bool:
    """Whether half the trade costs exactly half as much."""
    return not (terms.min_fee or terms.impact)
