"""Where stops, take-profits and margin calls trigger within a bar.

A bar does not say in which order its high and low came, so the worse comes first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trl_trading.ledger.types import Account

# A price this near to a level has reached it: in floating point, 100 * 1.1 is above 110.
TOUCH = 1e-8


class Range(NamedTuple):
    """The prices a bar passed through after its open, each `[B, A]`."""

    open: Tensor
    high: Tensor
    low: Tensor

    def against(self, position: Tensor) -> Tensor:
        """The worst price for each position."""
        return torch.where(position > 0, self.low, self.high)


class Triggers(NamedTuple):
    stopped: Tensor  # [B, A] bool
    taken: Tensor  # [B, A] bool
    price: Tensor  # [B, A], where either is True


def bracket_triggers(
    position: Tensor, entry: Tensor, stop: Tensor, take: Tensor, bar: Range
) -> Triggers:
    """Which positions reach their stop-loss or take-profit, and at what price.

    A gap through either level fills at the open. Otherwise, if the bar touches both, the stop
    wins. `stop` and `take` are fractions of the `entry` price, and 0 where there is none. A
    negative `stop` has triggered already, and so does again at the open.
    """
    side = position.sign()
    stop_price, take_price = entry * (1 - side * stop), entry * (1 + side * take)
    has_stop, has_take = (stop != 0) & (side != 0), (take > 0) & (side != 0)
    near = TOUCH * entry
    gapped_stop = has_stop & ((stop < 0) | (side * (bar.open - stop_price) <= near))
    gapped_take = has_take & ~gapped_stop & (side * (bar.open - take_price) >= -near)
    touched = has_stop & ~gapped_take & (side * (bar.against(position) - stop_price) <= near)
    stopped = gapped_stop | touched
    taken = has_take & ~stopped & (side * (bar.against(-position) - take_price) >= -near)
    price = torch.where(
        stopped,
        torch.where(gapped_stop, bar.open, stop_price),
        torch.where(taken & ~gapped_take, take_price, bar.open),
    )
    return Triggers(stopped, taken, price)


def margin_call(
    account: Account, start: Tensor, worst: Tensor, maintenance: float
) -> tuple[Tensor, Tensor]:
    """Whether equity falls to `maintenance` times gross exposure, and the prices when it does.

    All prices move together, in a straight line from `start` to `worst`.

    Returns:
        `[B, 1]` bool, and `[B, A]` prices: `start` for an account that is already below.
    """
    backing = account.position - maintenance * account.position.abs()
    before = account.cash + (backing * start).sum(-1, keepdim=True)
    after = account.cash + (backing * worst).sum(-1, keepdim=True)
    crosses = (before > 0) & (after <= 0)
    way = torch.where(crosses, before, 0.0) / torch.where(crosses, before - after, 1.0)
    return after <= 0, start + way * (worst - start)


def average_entry(entry: Tensor, position: Tensor, quantity: Tensor, price: Tensor) -> Tensor:
    """The average price paid for what is held after trading `quantity` from `position`."""
    after = position + quantity
    adds = position * quantity > 0
    blended = (position * entry + quantity * price) / torch.where(adds, after, 1.0)
    return torch.where(position * after <= 0, price, torch.where(adds, blended, entry))
