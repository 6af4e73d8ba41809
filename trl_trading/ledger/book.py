"""Valuing an account, and booking trades and interest."""

import torch
from torch import Tensor

from trl_trading.ledger.types import Account, Fill

# A liquidation at exactly zero leaves rounding noise of either sign, so an account is ruined once
# it has this fraction of its equity of the bar before.
RUINED = 1e-12


def equity(account: Account, price: Tensor) -> Tensor:
    """`[B, 1]`: cash plus positions at `price`."""
    return account.cash + (account.position * price).sum(-1, keepdim=True)


def settle(account: Account, fill: Fill) -> Account:
    """Book a fill, leaving the inputs unchanged."""
    paid = torch.addcmul(fill.cost, fill.quantity, fill.price).sum(-1, keepdim=True)
    return Account(account.cash - paid, account.position + fill.quantity)


def accrue(
    account: Account,
    price: Tensor,
    years: Tensor,
    *,
    cash_rate: float = 0.0,
    loan_rate: float = 0.0,
    borrow_rate: Tensor | None = None,
    funding_rate: Tensor | None = None,
) -> Account:
    """Book `years` (`[B, 1]`) of interest and fees, on positions valued at `price`.

    Args:
        cash_rate: earned in a year on the cash beyond what shorts are worth. It compounds.
        loan_rate: paid in a year on what cash falls short of that. It compounds.
        borrow_rate: `[A]`, paid in a year on the value of short positions.
        funding_rate: `[B, A]` or `[A]`, paid in a year by longs and received by shorts.
    """
    cash, value = account.cash, account.position * price
    owed = (-value).clamp_min(0)
    change = torch.zeros_like(cash)
    free = cash - owed.sum(-1, keepdim=True)
    if cash_rate:
        change = change + free.clamp_min(0) * ((1 + cash_rate) ** years - 1)
    if loan_rate:
        change = change + free.clamp_max(0) * ((1 + loan_rate) ** years - 1)
    if borrow_rate is not None:
        change = change - (owed * borrow_rate).sum(-1, keepdim=True) * years
    if funding_rate is not None:
        change = change - (value * funding_rate).sum(-1, keepdim=True) * years
    return Account(cash + change, account.position)
