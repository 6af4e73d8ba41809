"""Lots, holdings and fills are in real shares at real prices, and go to the nearest lot."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trl_trading as tt
from tests.helpers import bars_of, fills, frame, random_frame, trade, values
from trl_trading.envs import Shares, Signals
from trl_trading.strategies import EqualWeight

CLOSE = [10.0, 10.0, 10.0, 11.0, 11.0, 11.0]
REVERSE_SPLIT = frame(CLOSE, adj_close=np.multiply(CLOSE, 1100))  # of 1:1,100, after these bars


def test_lots_are_counted_at_the_real_price(cli):
    # 999 shares at 10 cost 9,990 and a fee of 9.99, and are then worth 10,989.
    REVERSE_SPLIT.to_csv("prices.csv", index=False)
    Path("a.csv").write_text("time,A\n2021-01-04,1\n")
    terms = ("data.path=prices.csv", "env.cash=10000", "env.lot_size=1")
    cli("backtest", "actions=a.csv", *terms, "out=o")
    for result in tt.load_result("o"), tt.backtest(lambda bars: bars["close"][:1] / 11000, *terms):
        assert result.trades[["quantity", "price"]].to_numpy().tolist() == [[999, 10]]
        assert result.equity["agent"].iloc[-1] == pytest.approx(10989.01)
        assert result.prices.empty or result.prices["A"].tolist() == CLOSE


@pytest.mark.parametrize(
    ("options", "action", "bought"),
    [({"scheme": Shares(50)}, 0.5, 25), ({"scheme": Signals(stake=7)}, 1, 7), ({}, 0.25, 25)],
)
def test_every_scheme_orders_real_shares(options, action, bought):
    result = trade(tt.load_bars(REVERSE_SPLIT), [action], **options)
    assert fills(result) == [(1, bought, 10, "order")]


def test_holdings_are_real_shares():
    result = trade(tt.load_bars(REVERSE_SPLIT), [None, 0.0], holdings={"A": 30})
    assert values(result) == [1300] * 6 and fills(result) == [(2, -30, 10, "order")]


def test_a_split_multiplies_whole_shares_and_a_dividend_is_paid_in_cash():
    # 33 shares at 30 become 99 at 10, then pay 1 each, and rise from 9 to 18.
    close, adjusted = [30, 30, 10, 9, 18, 18], [9, 9, 9, 9, 18, 18]
    bars = tt.load_bars(frame(close, adj_close=adjusted), drop_suspects=False)
    result = trade(bars, [1.0, None, None, None, 0.0], lot_size=1)
    assert fills(result) == [(1, 33, 30, "lot_size"), (5, -99, 18, "order")]
    assert values(result) == [1000, 1000, 1000, 1000, 10 + 99 + 99 * 18, 1891]
    own = result.metrics.T["agent"]
    assert (own["round_trips"], own["mean_profit"]) == (1, pytest.approx(891))
    assert result.profits["long"].sum() == pytest.approx(891)


@given(st.integers(0, 1000), st.sampled_from(["next_open", "close"]))
def test_every_fill_is_whole_and_adds_up_to_the_position(seed, fill):
    rng, table = np.random.default_rng(seed), random_frame(seed, bars=30, assets=3)
    dividends = 1 + rng.choice([0, 0, 0.03], 90) + rng.normal(0, 1e-5, 90)  # with rounding noise
    table["adj_close"] = table["close"] * pd.Series(dividends).groupby(table["asset"]).cumprod()
    actions = [*rng.dirichlet([1] * 3, 27).tolist(), [0.0] * 3]
    trades = trade(tt.load_bars(table), actions, lot_size=1, fee=0.001, fill=fill).trades
    assert (trades["quantity"] % 1 == 0).all() and not trades.groupby("asset")[
        "quantity"
    ].sum().any()
    real = table.set_index(["time", "asset"])["open" if fill == "next_open" else "close"]
    assert trades["price"].tolist() == pytest.approx(
        real[list(zip(trades["time"], trades["asset"], strict=True))].tolist()
    )


@pytest.mark.parametrize(
    ("held", "target", "order"),
    [
        (1, 0.01, -1),
        (1, 0.51, 0),
        (0, 0.51, 1),
        (0, 0.5, 0),
        (0, 0.49, 0),
        (1, -0.6, -2),
        (0, 1.6, 2),
    ],
)
def test_a_position_goes_to_the_nearest_lot(held, target, order):
    # One contract is worth all of the equity.
    terms = {"futures": True, "short": True, "leverage": 2, "holdings": {"A": held}}
    result = trade(bars_of([1000.0] * 3), [target], lot_size=1, **terms)
    assert result.trades["quantity"].sum() == order


def test_a_lot_that_the_account_cannot_afford_takes_nothing_from_the_others():
    # The targets are 0.6 of A, 32.4 of B and 31.6 of C. One A would cost 600 of the 1,000.
    bars = bars_of({"A": [600.0] * 3, "B": [10.0] * 3, "C": [10.0] * 3})
    result = trade(bars, [[0.36, 0.324, 0.316]], lot_size=1)
    assert dict(result.trades[["asset", "quantity"]].to_numpy()) == {"B": 32, "C": 32}


def test_cash_that_a_cut_leaves_goes_to_the_order_that_lacks_most():
    # With a fee of 1%, 5 of each would cost 1,010. Cut pro rata they are 4 each, and one more fits.
    bars = bars_of({"A": [100.0] * 3, "B": [99.0] * 3})
    result = trade(bars, [[0.5, 0.5]], lot_size=1, fee=0.01)
    assert dict(result.trades[["asset", "quantity"]].to_numpy()) == {"A": 4, "B": 5}


@pytest.mark.parametrize("size", ["env.lot_size=1", "env.min_trade=600"])
def test_benchmarks_are_fractional_however_small_the_account(size):
    table = frame({"A": [4000, 4000, 4400], "B": [10, 10, 10]})
    terms = ("env.cash=1000", "env.fee=0", "baselines=[]", size)
    result = tt.backtest(EqualWeight(), *terms, "benchmark=[buy_and_hold,equal_weight]", bars=table)
    last = result.equity.iloc[-1]
    assert last["agent"] == 1000
    assert last[["buy_and_hold", "equal_weight"]].tolist() == pytest.approx([1050, 1050])
