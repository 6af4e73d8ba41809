"""A record of what happened to each account, kept only when asked for."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trl_trading.envs.market import Market
from trl_trading.envs.state import State
from trl_trading.ledger import Fill, Reason


class Journal:
    """Every close and every order of accounts that share one clock."""

    def __init__(self, market: Market, state: State) -> None:
        self._market = market
        self._first = int(state.bar[0])
        self._equity = [state.equity]
        self._position = [state.position]
        self._orders: list[tuple[Tensor, ...]] = []
        self.last_reasons: Tensor | None = None  # of the latest decision's fills

    def mark(self, state: State) -> None:
        self._equity.append(state.equity)
        self._position.append(state.position)

    def trade(self, bar: Tensor, asked: Tensor, fill: Fill) -> None:
        reason = torch.as_tensor(fill.reason, device=asked.device).expand_as(asked)
        step = len(self._equity) - 1
        when = torch.stack([bar, torch.full_like(bar, step)], -1)
        self._orders.append((when, asked, fill.quantity, fill.price, fill.cost, reason))

    @property
    def rows(self) -> slice:
        """The bars that were recorded."""
        return slice(self._first, self._first + len(self._equity))

    def equity(self) -> np.ndarray:
        """`[account, bar]`: the value at each close."""
        return torch.cat(self._equity, -1).numpy(force=True)

    def weights(self, account: int) -> np.ndarray:
        """`[bar, asset]`: each position as a fraction of equity; 0 once the account is ruined."""
        value = torch.stack(self._position)[:, account] * self._market.close[self.rows]
        equity = self.equity()[account, :, None]
        return value.numpy(force=True) / np.where(equity > 0, equity, np.inf)

    def orders(self, account: int) -> pd.DataFrame:
        """A row per order, filled or not, with sells before buys at each fill.

        `step` counts from 0 the move between two closes that the order belongs to, and `value`
        is the money that it traded.
        """
        market = self._market
        empty = [np.zeros((0, 2), dtype=int)] * 6
        when, asked, quantity, price, cost, reason = [
            torch.stack(part)[:, account].numpy(force=True)
            for part in zip(*self._orders, strict=True)
        ] or empty
        event, asset = np.nonzero((quantity != 0) | ((asked != 0) & (reason != Reason.ORDER)))
        order = np.lexsort((asset, quantity[event, asset] > 0, event))
        event, asset = at = event[order], asset[order]
        names = {int(each): each.name.lower() for each in Reason}
        return pd.DataFrame(
            {
                "time": market.bars.times[when[event, 0]],
                "asset": pd.Series(np.array(market.bars.assets, dtype=object)[asset], dtype="str"),
                "quantity": quantity[at],
                "price": price[at] / market.multiplier[asset],
                "cost": cost[at],
                "reason": pd.Series(reason[at]).map(names).astype("str"),
                "ordered": asked[at],
                "step": when[event, 1],
                "value": np.abs(quantity[at] * price[at]),
            }
        )
