"""The accounts at a bar's close, and what they ask for next."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.ledger import Account

ORDER_KEYS = (keys.ORDER, keys.ORDER_REASON, keys.ORDER_STOP, keys.ORDER_TAKE)


def solvent(equity: Tensor) -> Tensor:
    """`equity` to divide by: infinite for a ruined account."""
    return torch.threshold(equity, 0, torch.inf)


class State(NamedTuple):
    """B accounts with A assets, at the close of `bar`. Money is float64."""

    bar: Tensor  # [B] int64
    end: Tensor  # [B] int64, the episode's last bar
    cash: Tensor  # [B, 1]
    position: Tensor  # [B, A], units
    price: Tensor  # [B, A], the last known close
    tradable: Tensor  # [B, A] bool
    equity: Tensor  # [B, 1]
    initial: Tensor  # [B, 1], equity at the episode's start
    peak: Tensor  # [B, 1], the highest equity at a close
    halted: Tensor  # [B, 1] int64, the `Reason` that the account ended for, or 0
    # Kept only when orders can carry a stop-loss or a take-profit. All are [B, A].
    entry: Tensor | None = None  # the average price paid
    stop: Tensor | None = None  # fraction of the entry price, or 0
    take: Tensor | None = None
    stopped_at: Tensor | None = None  # int64, the bar of the last stop-loss, or -1

    @property
    def account(self) -> Account:
        return Account(self.cash, self.position)

    @property
    def weights(self) -> Tensor:
        """`[B, A]`: each position as a fraction of equity; 0 for a ruined account."""
        return self.position * self.price / solvent(self.equity)

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        return State(*(None if each is None else function(each) for each in self))  # type: ignore[arg-type]

    def orders_for(self, weights: Tensor) -> Tensor:
        """`[B, A]`: the units that bring the positions to `weights`, at this close."""
        return weights * self.equity / self.price - self.position


class Orders(NamedTuple):
    """What accounts ask for at a close. All are `[B, A]`."""

    quantity: Tensor  # units; positive buys
    reason: Tensor | None = None  # int64 `Reason`, for the trade log
    stop: Tensor | None = None  # for the position that the order opens or adds to
    take: Tensor | None = None

    def write(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Put the orders into a step's input, where they take the place of its action."""
        for key, value in zip(ORDER_KEYS, self, strict=True):
            if value is not None:
                tensordict.set(key, value)
        return tensordict
