"""What a fill costs: the commission, half the spread and the market impact."""

from trl_trading.ledger.jit import inlined
from trl_trading.ledger.lanes import (
    Floats,
    maximum,
    sqrt,
    where,
)
from trl_trading.ledger.types import Account, Asset


@inlined
def sign(value: Floats) -> Floats:
    return where(value > 0, 1.0, where(value < 0, -1.0, 0.0))


@inlined
def trading_cost(account: Account, asset: Asset, quantity: Floats, price: Floats) -> Floats:
    """Return the commission, half the spread and the market impact. Never negative."""
    value, fee = abs(quantity) * price, where(quantity > 0, asset.buy_fee, asset.sell_fee)
    if not account.nonlinear:
        return value * (fee + asset.half_spread)
    commission = where(quantity != 0, maximum(value * fee, account.min_fee), 0.0)
    return commission + value * (asset.half_spread + impact(account, asset, quantity))


@inlined
def impact(account: Account, asset: Asset, quantity: Floats) -> Floats:
    """Return market impact as a fraction of value. On no volume, a trade counts as all of it."""
    return account.impact * where(asset.volume > 0, sqrt(abs(quantity) / asset.volume), 1.0)


@inlined
def cost_rate(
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
def marginal_cost(account: Account, asset: Asset, quantity: Floats, price: Floats) -> Floats:
    return sign(quantity) * price * cost_rate(account, asset, quantity, price, 1.5)
