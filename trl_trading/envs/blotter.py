"""The blotter: every close and every order of an episode, recorded on request."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trl_trading.envs.account import State
from trl_trading.envs.market import Market
from trl_trading.ledger import Fill, Reason

_PACK_EVERY = (
    256  # a tensor takes far more memory than its few numbers, so they are packed this often
)


class TrackRecord(NamedTuple):
    """One account over `rows` of the bars.

    Attributes:
        equity: `[bar]`, at each close.
        gross: `[bar]`, the value of its long and short positions together.
        orders: a row for each, filled or not, with sells before buys at each fill. `step` counts
            from 0 the move between two closes that it belongs to, and `value` is what it traded.
    """

    rows: slice
    equity: np.ndarray
    gross: np.ndarray
    orders: pd.DataFrame


class Blotter:
    """Every close and every order of accounts that share one clock."""

    def __init__(self, market: Market, state: State) -> None:
        self._market, self._first, self._closes = market, int(state.bar[0]), 0
        self._marks: list[tuple[Tensor, ...]] = []
        self._fills: list[tuple[Tensor, ...]] = []
        self._steps: list[int] = []  # of each of those fills
        self._packed_marks: list[list[np.ndarray]] = []
        self._packed_fills = [np.zeros((0, 9))]
        self.last_reasons: Tensor | None = None  # of the latest decision's fills
        self.mark(state)

    def mark(self, state: State) -> None:
        if len(self._marks) >= _PACK_EVERY:
            self._pack()
        self._marks.append((state.equity, state.position, state.price))
        self._closes += 1

    def unmark(self) -> None:
        """Take back the latest close, so that its bar can be amended."""
        self._marks.pop()
        self._closes -= 1

    def trade(self, bar: Tensor, asked: Tensor, fill: Fill) -> None:
        reason = fill.reason
        if not isinstance(reason, Tensor):
            reason = torch.full_like(asked, reason or Reason.ORDER)
        self._fills.append((bar, asked, fill.quantity, fill.price, fill.cost, reason))
        self._steps.append(self._closes - 1)

    def decide(self, bar: Tensor, asked: Tensor, fill: Fill) -> None:
        """Note the fill of a decision's orders."""
        self.trade(bar, asked, fill)
        self.last_reasons = self._fills[-1][-1]

    def positions(self) -> np.ndarray:
        """`[bar, asset]`: the first account's, in units."""
        self._pack()
        return np.concatenate([part[2] for part in self._packed_marks])

    def track(self, account: int = 0) -> TrackRecord:
        self._pack()
        market, names = self._market, {int(each): each.name.lower() for each in Reason}
        equity, gross = (
            np.concatenate([part[i][:, account] for part in self._packed_marks]) for i in (0, 1)
        )
        rows = np.concatenate([part[part[:, 0] == account] for part in self._packed_fills]).T
        (asset, bar, step, reason), (asked, quantity, price, cost) = rows[1:5].astype(int), rows[5:]
        is_halt = (reason == Reason.NO_PRICE) & market.bars.priced[bar, asset]
        reason = np.where(is_halt, Reason.VOLUME, reason)
        orders = {
            "time": market.bars.times[bar],
            "asset": pd.Series(np.array(market.bars.assets, dtype=object)[asset], dtype="str"),
            "quantity": quantity,
            "price": price / market.multiplier[asset],
            "cost": cost,
            "reason": pd.Series(reason).map(names).astype("str"),
            "ordered": asked,
            "step": step,
            "value": np.abs(quantity * price),
        }
        return TrackRecord(
            slice(self._first, self._first + self._closes), equity, gross, pd.DataFrame(orders)
        )

    def _pack(self) -> None:
        if self._marks:
            equity, position, price = _stacked(self._marks)
            gross = np.abs(position * price).sum(-1)
            self._packed_marks.append([equity[..., 0], gross, position[:, 0].copy()])
        if self._fills:
            bar, asked, quantity, price, cost, reason = _stacked(self._fills)
            places = np.nonzero((quantity != 0) | ((asked != 0) & (reason != Reason.ORDER)))
            order = np.lexsort((places[2], quantity[places] > 0, places[0]))
            event, account, asset = at = tuple(index[order] for index in places)
            when = bar[event, account], np.array(self._steps)[event]
            self._steps.clear()
            values = (each[at] for each in (reason, asked, quantity, price, cost))
            self._packed_fills.append(np.stack([account, asset, *when, *values], 1))


def _stacked(entries: list[tuple[Tensor, ...]]) -> list[np.ndarray]:
    """Each field of the entries as one array. The list is emptied."""
    arrays = [torch.stack(field).numpy(force=True) for field in zip(*entries, strict=True)]
    entries.clear()
    return arrays
