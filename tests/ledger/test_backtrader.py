"""Market orders and stops, against an independent back-tester."""

import backtrader as bt
import numpy as np
import pytest
import torch

from tests.helpers import account, random_bars
from trl_trading.envs import Orders
from trl_trading.envs.trading import Needs

CASH, FEE = 100_000, 0.002


def theirs(bars, decide):
    """The equity at each close, and `(bar, quantity, price)` of each fill."""
    equity, fills = [], []

    class Strategy(bt.Strategy):
        def next(self):
            equity.append(self.broker.getvalue())
            decide(self, len(self) - 1)

        def notify_order(self, order):
            if order.status == order.Completed:
                fills.append((len(self) - 1, order.executed.size, order.executed.price))

    cerebro = bt.Cerebro(stdstats=False)
    for _, table in bars.to_frame().groupby("asset"):
        cerebro.adddata(bt.feeds.PandasData(dataname=table.set_index("time")))
    cerebro.broker.setcash(CASH)
    cerebro.broker.setcommission(FEE)
    cerebro.addstrategy(Strategy)
    cerebro.run()
    return equity, sorted(fills)


def ours(bars, orders, stop=None, **terms):
    env = account(bars, cash=CASH, fee=FEE, short=True, **terms).base_env.replace(record=True)
    env.provide(Needs(stops=stop is not None))
    env.reset()
    for row in torch.tensor(orders[:-1, None], dtype=torch.float64):
        env.trade(Orders(row, stop=stop and torch.full_like(row, stop)))
    track = env.blotter.track()
    fills = track.orders.assign(bar=bars.times.get_indexer(track.orders["time"]))
    return track.equity, sorted(
        fills.query("quantity != 0")[["bar", "quantity", "price"]].itertuples(index=False)
    )


def assert_same(one, other):
    for mine, expected in zip(one, other, strict=True):
        np.testing.assert_allclose(mine, expected, rtol=1e-10)


def test_market_orders_long_and_short_fill_at_the_next_open():
    bars, orders = random_bars(bars=60), np.random.default_rng(0).integers(-20, 21, (60, 3))

    def decide(strategy, bar):
        for data, units in zip(strategy.datas, orders[bar].tolist(), strict=True):
            if units:
                (strategy.buy if units > 0 else strategy.sell)(data, size=abs(units))

    assert_same(ours(bars, orders), theirs(bars, decide))


def test_limit_orders_fill_at_their_limits_or_at_a_better_open():
    bars, orders = random_bars(bars=60), np.random.default_rng(1).integers(-20, 21, (60, 3))
    placed = []

    def decide(strategy, bar):
        while placed:
            strategy.cancel(placed.pop())
        for data, units in zip(strategy.datas, orders[bar].tolist(), strict=True):
            if units:
                limit = {
                    "exectype": bt.Order.Limit,
                    "price": data.close[0] * (1 - np.sign(units) * 0.004),
                }
                place = strategy.buy if units > 0 else strategy.sell
                placed.append(place(data, size=abs(units), **limit))

    _, fills = expected = theirs(bars, decide)
    assert_same(ours(bars, orders, order_type="limit", limit_offset=0.004), expected)
    at_open = sum(price in bars.array("open")[bar] for bar, _, price in fills)
    assert 20 < at_open < len(fills) - 20 < 130


@pytest.mark.parametrize("side", [1, -1])
def test_a_stop_fills_at_its_level_or_at_the_open_after_a_gap(side):
    kinds = set()
    for seed in range(40):
        bars, orders = random_bars(seed=seed, bars=30, assets=1, volatility=0.03), np.zeros((30, 1))
        orders[0] = 100 * side
        opens = bars["open"]["A"].to_numpy()
        level = opens[1] * (1 - side * 0.08)

        def decide(strategy, bar, level=level):
            enter, leave = (strategy.buy, strategy.sell)[::side]
            if bar == 0:
                enter(size=100)
                leave(size=100, exectype=bt.Order.Stop, price=level)

        _, fills = expected = theirs(bars, decide)
        assert_same(ours(bars, orders, stop=0.08), expected)
        kinds |= {"gap" if price == opens[bar] else "level" for bar, _, price in fills[1:]}
    assert kinds == {"gap", "level"}
