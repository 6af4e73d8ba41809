"""The blotter: every close and every order of an episode, recorded on request."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.envs.market import Market
from trl_trading.ledger import History, Reason, State, types

_PACK_EVERY = 256  # an array takes far more memory than its few numbers, so they are joined
_NAMES = np.array(
    [{int(r): r.name.lower() for r in Reason}.get(n, "") for n in range(max(Reason) + 1)]
)
ACCRUALS = ("interest", "borrow", "funding", "roll")


@dataclass(frozen=True)
class TrackRecord:
    """One account over `rows` of the bars.

    Attributes:
        equity: `[bar]`, at each close.
        gross: `[bar]`, the value of its long and short positions together.
        net: `[bar]`, the value of its long positions less that of its short ones.
        accruals: `[step, 4]`, what it gained by each of `ACCRUALS`; NaN where that is not known.
        orders: a row for each, filled or not, with sells before buys at each fill. `step` counts
            from 0 the move between two closes that it belongs to, and `value` is what it traded.
            They are in units at adjusted prices, and include the dividends that were paid in cash.
    """

    rows: slice
    equity: np.ndarray
    gross: np.ndarray
    net: np.ndarray
    accruals: np.ndarray
    orders: pd.DataFrame

    @cached_property
    def placed(self) -> pd.DataFrame:
        """The `orders` without the dividends."""
        return self.orders[self.orders["reason"] != Reason.DIVIDEND.name.lower()]

    def real_orders(self, market: Market) -> pd.DataFrame:
        """Return the `placed` orders in real shares at real prices, as a user sees them."""
        orders, bars = self.placed, market.bars
        if bars.adjustment is None and bars.exchange_rate is None:
            return orders
        rows = bars.times.searchsorted(orders["time"], "right") - 1
        cells = rows, pd.Index(bars.assets).get_indexer(pd.Index(orders["asset"]))
        factor = market.adjustment[cells]
        real = {name: orders[name] * factor for name in ("quantity", "ordered")}
        real["price"] = bars.quoted(orders["price"] / factor, cells)
        return orders.assign(**{name: without_noise(each) for name, each in real.items()})


class Blotter:
    """Every close and every order of accounts that share one clock."""

    def __init__(self, market: Market, state: State) -> None:
        self._market, self._first, self._steps = market, int(state.bar[0]), 0
        equity, position, price = (
            each.numpy(force=True) for each in (state.equity, state.position, state.price)
        )
        totals = np.zeros((1, types.TOTALS, len(equity)))
        totals[0, types.EQUITY], totals[0, types.GROSS] = equity[:, 0], abs(position * price).sum(1)
        totals[0, types.NET] = (position * price).sum(1)
        # Each part has the totals by close, the first account's positions, and the fills.
        self._parts = [(totals, position[:1].copy(), np.empty((0, len(types.FILL_COLUMNS))))]
        self._packed = self._latest = 0

    def add(self, history: History) -> None:
        """Append a recorded run that starts at the latest close."""
        totals, holdings, fills = history.arrays.totals, history.arrays.holdings, history.fills
        fills[:, types.IN_STEP] += self._steps
        self._latest = totals.shape[1] - 1
        self._steps += self._latest
        self._parts.append(
            (totals[:, 1:, :, 0].swapaxes(0, 1), holdings[types.POSITION, 1:, 0], fills)
        )
        if len(self._parts) - self._packed >= _PACK_EVERY:
            self._pack(self._packed)

    def settle(self, state: State) -> None:
        """Bring the latest close to `state`, which a subclass of the env may have changed.

        What it took is a cost of that step's fills or, if there were none, interest.
        """
        totals, positions, fills = self._parts[-1]
        taken = totals[-1, types.EQUITY] - state.equity.numpy(force=True)[:, 0]
        if not (self._steps and taken.any()):
            return
        totals[-1, types.EQUITY] = state.equity.numpy(force=True)[:, 0]
        positions[-1] = state.position[0].numpy(force=True)
        account = fills[:, types.OF_ACCOUNT].astype(int)
        values = np.abs(fills[:, types.QUANTITY] * fills[:, types.PRICE])
        values *= fills[:, types.IN_STEP] >= self._steps - self._latest
        traded = np.bincount(account, values, len(taken))
        fills[:, types.COST] += taken[account] * values / traded[account].clip(min=1e-300)
        totals[-1, types.INTEREST] -= taken * (traded == 0)

    def positions(self) -> np.ndarray:
        """Return the first account's `[bar, asset]` positions, in units."""
        return self._pack(0)[1]

    def track(self, account: int = 0) -> TrackRecord:
        totals, _, fills = self._pack(0)
        if totals.shape[2] > 1:
            fills = fills[fills[:, types.OF_ACCOUNT] == account]
        books = (totals[:, row, account].copy() for row in (types.EQUITY, types.GROSS, types.NET))
        equity, gross, net = books
        accruals = totals[1:, types.INTEREST :, account].copy()
        rows = slice(self._first, self._first + len(totals))
        return TrackRecord(rows, equity, gross, net, accruals, order_table(self._market, fills))

    def _pack(self, first: int) -> tuple[np.ndarray, ...]:
        if len(self._parts) - first > 1:
            joined = map(np.concatenate, zip(*self._parts[first:], strict=True))
            self._parts[first:] = [tuple(joined)]  # type: ignore[list-item]
        self._packed = len(self._parts)
        return self._parts[-1]


def order_table(market: Market, fills: np.ndarray) -> pd.DataFrame:
    """Return rows of the ledger's log as the `orders` of a `TrackRecord`."""
    asset, bar, step, reason = fills[:, types.OF_ASSET : types.ORDERED].T.astype(
        np.int64, order="C"
    )
    ordered, quantity, price, cost = np.ascontiguousarray(fills[:, types.ORDERED :].T)
    unpriced = np.flatnonzero(reason == Reason.NO_PRICE)
    reason[unpriced[market.bars.priced[bar[unpriced], asset[unpriced]]]] = Reason.VOLUME  # a halt
    orders = {
        "time": market.bars.times[bar],
        "asset": pd.array(market.bars.assets, dtype="str").take(asset),
        "quantity": quantity,
        "price": price / market.multiplier[asset],
        "cost": cost,
        "reason": reason_names(reason),
        "ordered": ordered,
        "step": step,
        "value": np.abs(quantity * price),
    }
    return pd.DataFrame(orders, copy=False)


def without_noise(values: Any) -> Any:
    """Undo the rounding errors of adjusting, so that 999 shares are not 998.9999999999999."""
    short = np.round(values, 6)
    return np.where(np.abs(values - short) <= 1e-12 * np.abs(values), short, values)


def reason_names(reasons: np.ndarray) -> pd.api.extensions.ExtensionArray:
    return pd.array(_NAMES, dtype="str").take(reasons)
