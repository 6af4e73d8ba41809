"""An account's track record from its tables, and a broker account's implementation shortfall."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from trl_trading.envs import TradingEnv
from trl_trading.envs.blotter import ACCRUALS, TrackRecord
from trl_trading.envs.simulator import open_accounts
from trl_trading.ledger import Kind, Targets, types
from trl_trading.live.store import AccountStore, Booking
from trl_trading.live.valuation import growth_by_transfers

_FILL_COLUMNS = ["time", "bar", "asset", "quantity", "price", "fee", "order"]


def recorded_track(
    tables: dict[str, pd.DataFrame], env: TradingEnv
) -> tuple[TrackRecord, np.ndarray]:
    """Return an account's whole life on the clock of `env`, and its `[bar, asset]` positions."""
    bars = env.bars
    equity = tables["equity"].set_index("time")
    rows = slice(*bars.times.slice_locs(equity.index[0], equity.index[-1]))
    times, fills = bars.times[rows], tables["fills"]
    held = tables["positions"].pivot(index="time", columns="asset", values="quantity")
    held = held.reindex(equity.index, columns=list(bars.assets)).fillna(0.0)
    # The vendor may have added or dropped bars since.
    steps = np.searchsorted(times, equity.index[fills["step"].to_numpy(int)], "right") - 1
    fills = fills.assign(step=steps.clip(0, len(times) - 2))
    accruals = equity[list(ACCRUALS)]
    if not len(env.market.tables.accrual):  # none can have accrued, even where none was recorded
        accruals = accruals.fillna(0.0)
    accrued = accruals.cumsum(skipna=False)
    equity, held, accrued = (t.reindex(times, method="ffill") for t in (equity, held, accrued))
    net = (held.to_numpy() * env.market.tables.close[rows]).sum(1)
    books = (equity["equity"].to_numpy(), equity["gross"].to_numpy(), net)
    return TrackRecord(rows, *books, np.diff(accrued, axis=0), fills), held.to_numpy()


@dataclass(frozen=True)
class Shortfall:
    """A real account beside a paper one that took the same decisions.

    Attributes:
        fills: a row for each real fill, with the `paper_price` that the simulator fills at, the
            `slippage` from that as a fraction and the `slippage_cost` in money, and the
            `assumed_cost`. Those are NaN for a trade by hand, and until the fill's bar is known.
        equity: at each close, `real` without the effect of transfers, `paper`, and `difference`.
    """

    fills: pd.DataFrame
    equity: pd.DataFrame


class BrokerHistory:
    """All that a broker account has recorded, on the clock of `env`.

    Args:
        tables: the account's, in real units at real prices.
        bars_of: by id, the bar of each entry that is counted in this call.

    Attributes:
        fills: the real fills, each with its share of the fees that were charged apart.
    """

    def __init__(
        self,
        env: TradingEnv,
        tables: Mapping[str, pd.DataFrame],
        store: AccountStore,
        bars_of: Mapping[str, pd.Timestamp],
    ) -> None:
        self.env, self._tables = env, tables
        self._orders = {each.id: each for each in store.orders}
        self._equity = equity = tables["equity"].set_index("time")
        growth = growth_by_transfers(equity["equity"].to_numpy(), equity["transfers"].to_numpy())
        self._scale = pd.Series(1 / growth.cumprod(), equity.index)
        self._prices = tables["bars"].set_index(["time", "asset"]).sort_index()
        self._multipliers = pd.Series(env.market.multiplier, list(env.bars.assets))
        self.fills = self._real_fills(store.entries, bars_of)

    @property
    def time_weighted(self) -> pd.Series:
        """The equity at each close, had no money been paid in or out since the start."""
        return self._equity["equity"] * self._scale

    def trades(self) -> pd.DataFrame:
        """Return the fills up to the newest close, with the columns of `trades.csv`."""
        fills = self.fills[self.fills["bar"] > self._equity.index[0]].sort_values(
            "bar", kind="stable"
        )
        reason = pd.array(np.where(fills["order"] == "", "by_hand", "order"), dtype="str")
        table = fills.assign(time=fills["bar"], cost=fills["fee"], reason=reason)
        return table[["time", "asset", "quantity", "price", "cost", "reason"]].reset_index(
            drop=True
        )

    def track(self) -> tuple[TrackRecord, np.ndarray]:
        """Return the track record and the `[bar, asset]` positions, scaled like `time_weighted`."""
        equity, held, fills = self._equity, self._tables["positions"], self.trades()
        money = equity[["equity", "gross", *ACCRUALS]].mul(self._scale, axis="index")
        units = held["quantity"] * self._factor(held) * self._scale[held["time"]].to_numpy()
        step, factor = equity.index.searchsorted(fills["time"]) - 1, self._factor(fills)
        scale = self._scale.to_numpy()[step]
        quantity = fills["quantity"] * scale * factor
        fills = fills.assign(
            value=self._value(fills) * scale,
            price=fills["price"] / factor,
            cost=fills["cost"] * scale,
            quantity=quantity,
            ordered=quantity,
            step=step,
        )
        tables = {"equity": money.reset_index(), "positions": held.assign(quantity=units)}
        return recorded_track(tables | {"fills": fills}, self.env)

    def unfilled(self) -> pd.DataFrame:
        """Return the orders that ended with nothing filled, with the columns of `unfilled.csv`."""
        ended = ("canceled", "expired", "rejected", "skipped")
        orders = [
            each for each in self._orders.values() if each.status in ended and not each.filled
        ]
        rows = [(each.time, each.asset, each.wanted, each.status) for each in orders]
        table = pd.DataFrame(rows, columns=["time", "asset", "ordered", "reason"])
        return table.astype({"time": "datetime64[us]", "ordered": float})

    def shortfall(self) -> Shortfall:
        fills, times = self.fills, self._equity.index
        orders = [self._orders.get(each) for each in fills["order"]]
        name = "close" if self.env.account.fill == "close" else "open"
        decided = [order.time if order and order.leg != "flatten" else None for order in orders]
        rows = times.get_indexer(pd.DatetimeIndex(decided))
        filled = np.where(rows < 0, len(times), rows + (name == "open"))
        places = [pd.Series(times).reindex(filled), fills["asset"]]
        paper = self._prices[name].reindex(pd.MultiIndex.from_arrays(places)).to_numpy()
        value = self._value(fills)
        slippage = np.sign(fills["quantity"]) * (fills["price"] / paper - 1)
        rates = np.array([np.nan if each is None else each.cost_rate for each in orders])
        fills = fills.drop(columns="bar").assign(
            value=value,
            paper_price=paper,
            slippage=slippage,
            slippage_cost=slippage * value * paper / fills["price"],
            assumed_cost=rates * value * paper / fills["price"],
        )
        equity = pd.DataFrame({"real": self.time_weighted})
        equity["paper"] = self._paper_equity().reindex(times, method="ffill")
        return Shortfall(fills, equity.assign(difference=equity["real"] - equity["paper"]))

    def _paper_equity(self) -> pd.Series:
        """Start the ledger from the account's first balance, and trade to the same weights."""
        env, (track, positions) = self.env, self.track()
        market, first = env.market, track.rows.start
        state = open_accounts(market, env.account, market.tensor([first]), 0, False)
        position, equity = market.tensor(positions[:1]), market.tensor(track.equity[:1, None])
        cash = equity - (position * state.price).sum(-1, keepdim=True)
        state = state._replace(
            cash=cash, position=position, equity=equity, initial=equity, peak=equity
        )
        decisions = self._tables["decisions"]
        ordered = decisions[decisions["quantity"] != 0]
        weights = ordered.pivot(index="time", columns="asset", values="target_weight")
        weights = weights.reindex(index=env.bars.times[track.rows], columns=list(env.bars.assets))
        path = [track.equity[:1]]
        rows = sorted({0, *np.flatnonzero(weights.notna().any(axis="columns")), len(weights) - 1})
        for row, end in pairwise(rows):
            units = state.orders_for(market.tensor(weights.to_numpy(float)[None, row]))
            units = units.nan_to_num()
            state, history = env.ledger.run(state, Targets(units, Kind.UNITS), end - row, end - row)
            path.append(history.arrays.totals[types.EQUITY, 1:, 0, 0])
        return pd.Series(np.concatenate(path), weights.index)

    def _real_fills(
        self, entries: Sequence[Booking], bars_of: Mapping[str, pd.Timestamp]
    ) -> pd.DataFrame:
        ours = {each.broker_id: each.id for each in self._orders.values() if each.broker_id}
        rows, fees = [], []
        for each in entries:
            if each.kind == "fill":
                bar, order = bars_of.get(each.id) or each.bar, ours.get(each.order_id, "")
                rows.append(
                    (each.time, bar, each.asset, each.quantity, each.price, each.fee, order)
                )
            elif each.kind == "fee" and rows:
                fees.append((each, len(rows)))
        fills = pd.DataFrame(rows, columns=_FILL_COLUMNS)
        kinds = dict.fromkeys(("time", "bar"), "datetime64[us]") | {"asset": "str", "order": "str"}
        fills = fills.astype(dict.fromkeys(_FILL_COLUMNS, "float64") | kinds)
        value, cost = self._value(fills).to_numpy(), fills["fee"].to_numpy(copy=True)
        bars = fills["bar"].fillna(pd.Timestamp.max.floor("D")).to_numpy()
        assets, orders = fills["asset"].to_numpy(), fills["order"].to_numpy()
        for fee, count in fees:  # each goes to its order's fills, or to the latest bar's
            own = np.flatnonzero(orders[:count] == ours.get(fee.order_id))
            own = own if len(own) else np.flatnonzero(bars[:count] == bars[count - 1])
            coins = np.flatnonzero(assets[:count] == fee.asset)
            paid = -fee.amount - (
                fee.quantity * fills["price"].iloc[coins[-1]] if len(coins) else 0
            )
            cost[own] += paid * value[own] / (value[own].sum() or 1.0)
        return fills.assign(fee=cost)

    def _value(self, fills: pd.DataFrame) -> pd.Series:
        multiplier = self._multipliers.reindex(fills["asset"], fill_value=1.0).to_numpy()
        return (fills["quantity"] * fills["price"]).abs() * multiplier

    def _factor(self, rows: pd.DataFrame) -> np.ndarray:
        """Return for each `time` and `asset` the real close over today's adjusted one."""
        bars, market = self.env.bars, self.env.market
        real = self._prices["close"].reindex(pd.MultiIndex.from_frame(rows[["time", "asset"]]))
        row = bars.times.searchsorted(rows["time"], "right") - 1
        column = pd.Index(bars.assets).get_indexer(pd.Index(rows["asset"]))
        adjusted = market.tables.close[row, column] / market.multiplier[column]
        return np.nan_to_num(real.to_numpy() / adjusted, nan=1.0)
