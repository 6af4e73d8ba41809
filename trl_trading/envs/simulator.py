"""The simulated exchange: an account's settings and rules, as the ledger takes them."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_trading.envs.account import AccountConfig, per_asset
from trl_trading.envs.market import Market
from trl_trading.envs.rules import MaxDrawdown, ProfitTarget, Rule
from trl_trading.errors import OptionError
from trl_trading.ledger import Ledger, State, types

_LEAST_SPLIT = math.log(1.2)
_SPLIT_TOLERANCE = 0.02  # for rounded prices, and a dividend on the day of a split


def make_ledger(
    market: Market, account: AccountConfig, rules: Sequence[Rule], whole_shares: bool
) -> Ledger:
    """Build the ledger for these settings.

    Args:
        whole_shares: trade whole units, and ration cash from the largest order down.
    """
    drawdowns = (rule.max_drawdown for rule in rules if isinstance(rule, MaxDrawdown))
    targets = (rule.profit_target for rule in rules if isinstance(rule, ProfitTarget))
    # A setting reaches the kernel through the field of its name.
    settings = {
        name: getattr(account, name) for name in types.ACCOUNT.names or () if _is_setting(name)
    } | {
        "max_volume_share": account.max_volume_share or math.inf,
        "max_drawdown": min(drawdowns, default=math.inf),
        "profit_target": min(targets, default=math.inf),
        "fills_at_close": account.fill == "close",
        "largest_first": whole_shares,
        "has_limits": account.order_type == "limit",
    }
    options = {
        "buy_fee": ("fee", account.fee),
        "sell_fee": ("fee", account.fee)
        if account.sell_fee is None
        else ("sell_fee", account.sell_fee),
        "lot": ("lot_size", account.lot_size or float(whole_shares)),
    }
    for side in "buy_fee", "sell_fee":
        is_same = account.maker_fee is None
        options[f"maker_{side}"] = options[side] if is_same else ("maker_fee", account.maker_fee)
    shared = (name for name in types.ASSET.names or () if _is_setting(name))
    options = {name: (name, getattr(account, name)) for name in shared} | options
    asset_settings: dict[str, Any] = {
        name: per_asset(*each, market.bars) for name, each in options.items()
    }
    tables = market.tables._replace(schedule=_schedule(market, account, rules))
    if any(lot := asset_settings["lot"]) and market.bars.adjustment is not None:
        lots = np.ascontiguousarray(lot / market.adjustment)
        tables = tables._replace(lots=lots, payout=_payouts(market.adjustment, account.futures))
    if account.tick_size:
        ticks = per_asset("tick_size", account.tick_size, market.bars) * market.multiplier
        tables = tables._replace(ticks=np.ascontiguousarray(ticks * market.adjustment))
    constants = market.constants
    asset_settings["borrow"] = constants.get("borrow", 0)
    asset_settings["funding"] = constants.get("funding", 0)
    asset_settings["half_spread"] = constants.get("spread", 0) / 2
    return Ledger(tables, settings, asset_settings)


def _is_setting(name: str) -> bool:
    return name != "cash" and (name == "on_margin" or name in AccountConfig.__annotations__)


def _payouts(adjustment: np.ndarray, futures: bool) -> np.ndarray:
    """Return the fraction of a position that each change of the adjustment pays out in cash.

    A split pays nothing, since it changes the real shares instead. Futures roll, and never split.
    """
    growth = np.vstack([np.ones_like(adjustment[:1]), adjustment[1:] / adjustment[:-1]])
    split = np.ones_like(growth)
    for place in zip(
        *np.nonzero((abs(np.log(growth)) > _LEAST_SPLIT) & (not futures)), strict=True
    ):
        size = max(growth[place], 1 / growth[place])
        ratio = float(Fraction(size).limit_denominator(4))  # as in 2:1, 3:2 or 5:4
        if abs(size / ratio - 1) < _SPLIT_TOLERANCE:
            split[place] = ratio if growth[place] > 1 else 1 / ratio
        elif growth[place] < 1:  # no dividend is negative
            split[place] = growth[place]
    return np.ascontiguousarray(1 - split / growth)


def _schedule(market: Market, account: AccountConfig, rules: Sequence[Rule]) -> np.ndarray:
    """Merge the rules' schedules into one table of reasons, in which an earlier rule wins."""
    table = own = market.tables.schedule
    for rule in reversed(rules):
        for moment, due in enumerate(rule.schedule(market.bars, account)):
            if due is not None:
                if table is own:
                    table = np.zeros((len(market.bars), *table.shape[1:]), np.int8)
                np.copyto(np.hsplit(table, 3)[moment], int(rule.reason), where=due)
    return np.where(own != 0, own, table) if len(own) and table is not own else table


def starting_holdings(market: Market, account: AccountConfig) -> np.ndarray:
    """Return the `[asset]` real shares that an account starts with."""
    return np.array(per_asset("holdings", account.holdings or {}, market.bars, 0.0), float)


def open_accounts(
    market: Market, account: AccountConfig, bar: Tensor, bars: int, has_stops: bool
) -> State:
    """Return new accounts at the close of `bar` (`[B]`), for episodes of `bars`."""
    price, tradable = (each.index_select(0, bar) for each in (market.close, market.tradable))
    cash, position = torch.full_like(price[:, :1], account.cash), torch.zeros_like(price)
    equity = cash.clone()
    if account.holdings:
        real = market.adjustment[bar.numpy(force=True)]
        position += market.tensor(starting_holdings(market, account) / real)
        if not account.futures:
            equity += (position * price).sum(-1, keepdim=True)
        if (equity <= 0).any():
            raise OptionError("holdings", " and env.cash add up to zero or less. Add cash.")
    halted = torch.zeros_like(cash, dtype=torch.int64)
    state = State(bar, bar + bars, cash, position, price, tradable, equity, equity, equity, halted)
    if not has_stops:
        return state
    none, never = torch.zeros_like(price), torch.full_like(price, -1, dtype=torch.int64)
    return state._replace(entry=price, stop=none, take=none, stopped_at=never)
