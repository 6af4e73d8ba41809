"""A bar of plain accounts on the CPU, through the ledger's fused loops."""

import numpy as np
import torch
from torch import Tensor

from trl_trading.envs.account import Orders, State
from trl_trading.envs.blotter import Blotter
from trl_trading.envs.market import Market
from trl_trading.ledger import Fill, Terms
from trl_trading.ledger.fused import mark, trade

_UNRECORDED = np.empty((0, 0, 0))
_CHANGING = ("bar", "cash", "position", "price", "tradable", "equity", "peak", "halted")


class PlainBar:
    """What `Simulator.advance` does when nothing but a fill and a close happens in a bar."""

    def __init__(self, market: Market, terms: Terms, at_close: bool) -> None:
        self._market, self._at_close, self._largest_first = market, at_close, terms.largest_first
        sell_fee = terms.buy_fee if terms.sell_fee is None else terms.sell_fee
        rows = (terms.buy_fee, sell_fee, 0.0 if terms.lot is None else terms.lot)
        self._terms = np.stack(np.broadcast_arrays(*map(np.asarray, rows)))
        # The state that it last made, and its arrays: it is usually the next to come in.
        self._last: tuple[State | None, tuple[np.ndarray, ...]] = (None, ())

    def __call__(self, state: State, orders: Orders | None, blotter: Blotter | None) -> State:
        market, (last, arrays) = self._market, self._last
        if state is not last:
            given = (state.bar, state.cash, state.position, state.equity, state.peak, state.halted)
            arrays = tuple(map(_array, given))
        bar, cash, position, *before = arrays
        coming, live = bar + 1, market.live.numpy()
        if orders is not None:
            rows, prices = (bar, market.close) if self._at_close else (coming, market.open)
            record = _UNRECORDED
            if blotter is not None and orders.reason is not None:
                record = np.empty((4, *position.shape))
                record[0] = orders.reason.numpy()
            quantity, quotes = _array(orders.quantity), (rows, prices.numpy(), live)
            cash, position = trade(
                cash, position, quantity, *quotes, self._terms, self._largest_first, record
            )
            if blotter is not None:
                reason, filled, price, cost = map(torch.from_numpy, record)
                fill = Fill(filled, price, cost, reason)
                blotter.decide(torch.from_numpy(rows), orders.quantity, fill)
        marked = mark(cash, position, coming, market.close.numpy(), live, *before)
        new = map(torch.from_numpy, (coming, cash, position, *marked))
        state = state._replace(**dict(zip(_CHANGING, new, strict=True)))
        self._last = (state, (coming, cash, position, *marked[2:]))
        return state


def _array(tensor: Tensor) -> np.ndarray:
    """Always in one layout, since each other would be compiled anew."""
    return np.ascontiguousarray(tensor.numpy())
