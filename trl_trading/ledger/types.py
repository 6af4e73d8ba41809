"""What the ledger's functions take and return.

B is the number of accounts and A the number of assets. Every amount is float64, in the account's
currency. Quantities are in units of the asset and positive for a buy or a long position.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def can_look(tensor: Tensor) -> bool:
    """Whether reading its values is free: it neither waits for a GPU nor cuts a traced graph."""
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return tensor.is_cpu and not traced


def surely_all(flags: Tensor) -> bool:
    """True only if it is free to see that none of `flags` is zero."""
    return can_look(flags) and np.count_nonzero(flags.numpy()) == flags.numel()


def may_hold(flags: Tensor) -> bool:
    """False only if it is free to see that all of `flags` are zero."""
    return not can_look(flags) or bool(np.count_nonzero(flags.numpy()))


class Reason(IntEnum):
    """Why a fill is what it is. The trade log shows the name in lower case."""

    ORDER = 0  # filled as asked
    # The order was cut or dropped.
    NO_PRICE = 1
    NO_SHORT = 2
    CASH = 3
    LEVERAGE = 4
    VOLUME = 5
    LOT_SIZE = 6
    MIN_TRADE = 7
    NO_TRADE_BAND = 8
    WEIGHT_LIMIT = 9
    VOLATILITY_TARGET = 10
    TURNOVER_CAP = 11
    COOLDOWN = 12
    # The trade was forced.
    STOP_LOSS = 20
    TAKE_PROFIT = 21
    LIQUIDATION = 22
    DELISTED = 23
    DAY_END = 24
    TURBULENCE = 25
    DRAWDOWN = 26
    PROFIT_TARGET = 27
    RUIN = 28


class Account(NamedTuple):
    cash: Tensor  # [B, 1]; negative is a loan
    position: Tensor  # [B, A]


class Quote(NamedTuple):
    """The market at the moment of a fill."""

    price: Tensor  # [B, A], positive; the last known price where the asset is not live
    live: Tensor  # [B, A] bool
    volume: Tensor | None = None  # [B, A], units traded in the bar
    spread: Tensor | None = None  # [B, A] or [A], full spread as a fraction of price


class Terms(NamedTuple):
    """What trading costs and what the account may do. None and 0 switch a term off."""

    buy_fee: Tensor | float = 0.0  # [A], fraction of traded value
    sell_fee: Tensor | None = None  # [A]; None means the same as for buys
    min_fee: float = 0.0
    impact: float = 0.0  # cost, as a fraction of value, of taking a bar's whole volume
    max_volume_share: float | None = None
    short: bool = False
    leverage: float = 1.0
    lot: Tensor | None = None  # [A]
    min_trade: float = 0.0
    no_trade_band: float = 0.0  # fraction of equity
    largest_first: bool = False  # ration cash order by order, instead of pro rata


class Fill(NamedTuple):
    """Trades to book. Cash changes by `-(quantity * price + cost)`."""

    quantity: Tensor  # [B, A]
    price: Tensor  # [B, A]
    cost: Tensor  # [B, A], never negative
    reason: Tensor | Reason | None = None  # [B, A] int64
