"""Interest, borrow fees, funding, the cost of rolling, and dividends."""

from trl_trading.ledger import types
from trl_trading.ledger.booking import book_forced, tape
from trl_trading.ledger.costs import sign
from trl_trading.ledger.jit import compiled, inlined
from trl_trading.ledger.lanes import (
    Floats,
    any_of,
    maximum,
    minimum,
    take,
    where,
)
from trl_trading.ledger.types import Account, Array, Assets, Event, Reason, Recorders


@inlined
def load_rates(account: Account, accrual: Array, rows: Floats, column: int) -> bool:
    """Read the rates for a stretch of time, and return whether any time passes."""
    account.years = take(accrual, rows, column + types.YEARS)
    account.cash_interest = take(accrual, rows, column + types.ON_CASH)
    account.loan_interest = take(accrual, rows, column + types.ON_LOAN)
    account.short_interest = take(accrual, rows, column + types.ON_SHORT)
    return any_of(account.years != 0)


@compiled
def accrue(account: Account, assets: Assets, log: Recorders) -> None:
    """Book interest, borrow fees, funding and the cost of rolling."""
    tape(account, assets, log, Event.ACCRUAL)
    owed = borrow = funding = roll = 0.0
    for asset in assets:
        value = asset.position * asset.price
        owed, borrow = owed + maximum(-value, 0.0), borrow + maximum(-value, 0.0) * asset.borrow
        funding, roll = funding + value * asset.funding, roll + abs(value) * asset.roll_cost
    free = free_cash(account, assets)
    interest = free * where(free > 0, account.cash_interest, account.loan_interest)
    interest += owed * account.short_interest
    account.cash += interest - (borrow + funding + roll) * account.years
    account.interest += interest
    account.borrow -= borrow * account.years
    account.funding -= funding * account.years
    account.roll -= roll * account.years


@inlined
def free_cash(account: Account, assets: Assets) -> Floats:
    """Return the cash that backs no short sale. With futures, that is all of the collateral."""
    free = account.cash
    for asset in assets:
        value = asset.position * asset.price
        free += value if account.futures else minimum(value, 0.0)
    return free


@compiled
def accrual_backward(account: Account, assets: Assets, d_cash: Floats) -> Floats:
    rate = where(free_cash(account, assets) > 0, account.cash_interest, account.loan_interest)
    for asset in assets:
        is_short = asset.position < 0
        earned = rate if account.futures else where(is_short, rate, 0.0)
        earned += where(is_short, asset.borrow * account.years - account.short_interest, 0.0)
        paid = (asset.funding + sign(asset.position) * asset.roll_cost) * account.years
        asset.d_position += d_cash * asset.price * (earned - paid)
    return d_cash * (1 + rate)


@compiled
def pay_dividends(account: Account, assets: Assets, payout: Array, log: Recorders) -> None:
    """Turn the dividend that an adjusted price would reinvest into cash, at the last close.

    Positions and orders then stand for as many real shares as they did before.
    """
    for index, asset in enumerate(assets):
        share = take(payout, account.bar, index)
        asset.filled, asset.fill_price = -asset.position * share, asset.close
        asset.cost, asset.fill_reason = 0.0, Reason.DIVIDEND.value
        asset.order_qty -= asset.order_qty * share
    book_forced(account, assets, log, Event.DIVIDEND)
