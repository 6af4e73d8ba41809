"""When and how orders fill, each case worked on paper. Accounts start with 1,000."""

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import (
    SHARED,
    account,
    bars_of,
    fills,
    needs_shared,
    replay_actions,
    trade,
    values,
)
from trl_trading.envs import Shares, Weights

NAN = np.nan


def test_an_order_is_sized_at_the_close_and_fills_at_the_next_open():
    # Half of 1,000 at 100 is 5 shares. They cost 110 each, so the gap earns nothing.
    result = trade(bars_of([100, 110], open=[100, 110]), [0.5])
    assert fills(result) == [(1, 5, 110, "order")]
    assert values(result) == [1000, 1000]


def test_without_opens_it_fills_at_the_next_close_and_with_fill_close_at_this_one():
    assert fills(trade(bars_of([100, 110]), [0.5])) == [(1, 5, 110, "order")]
    result = trade(bars_of([100, 110], open=[100, 105]), [0.5], fill="close")
    assert fills(result) == [(0, 5, 100, "order")]
    assert values(result) == [1000, 1050]


def test_going_all_in_leaves_room_for_the_fee():
    result = trade(bars_of([100, 100]), [1.0], fee=0.01)
    assert fills(result) == [(1, 1000 / 101, 100, "cash")]


@pytest.mark.parametrize("side", [1.0, -1.0])
def test_a_round_trip_at_a_flat_price_loses_two_fees(side):
    result = trade(bars_of([100] * 3), [side, 0.0], fee=0.005, short=True)
    assert result.equity["agent"].iloc[-1] == pytest.approx(1000 * 0.995 / 1.005)


def test_sells_go_first_and_pay_for_buys():
    result = trade(bars_of({"A": [10] * 3, "B": [20] * 3}), [[0, 1.0], [1.0, 0]])
    assert fills(result) == [(1, 50, 20, "order"), (2, -50, 20, "order"), (2, 100, 10, "order")]


def test_buys_are_cut_in_proportion_after_a_gap_up():
    # 50 of A and 25 of B now cost 1,250, so each is cut to four fifths.
    bars = bars_of({"A": [10, 15], "B": [20, 20]})
    assert fills(trade(bars, [[0.5, 0.5]])) == [(1, 40, 15, "cash"), (1, 20, 20, "cash")]


def test_a_short_gains_as_the_price_falls_and_needs_permission():
    bars = bars_of([100, 100, 80])
    assert values(trade(bars, [-1.0], short=True)) == [1000, 1000, 1200]
    assert trade(bars, [-1.0]).trades.empty


def test_weights_beyond_the_limits_are_cut():
    bars = bars_of({"A": [10, 10], "B": [10, 10]})
    assert [f[1] for f in fills(trade(bars, [[1.0, -1.0]], short=True))] == [-50, 50]
    limited = Weights(max_weight={"A": 0.2}, max_gross=0.6)
    # A is clipped to 0.2 and B to 0.6; together that is 0.8, so both shrink by a quarter.
    assert fills(trade(bars, [[0.9, 0.9]], scheme=limited)) == [
        (1, 15, 10, "weight_limit"),
        (1, 45, 10, "weight_limit"),
    ]


def test_nothing_trades_before_a_listing_or_in_a_gap():
    bars = bars_of({"A": [1] * 6, "B": [NAN, 10, 10, NAN, 12, 12]})
    result = trade(bars, [[0, 0.5], [0, 0.5], [0, 0], [0, 0]])
    # The sale decided on bar 2 lapses; in the gap B is marked at 10 and takes no order.
    assert fills(result) == [(2, 50, 10, "order")]
    assert result.unfilled["reason"].tolist() == ["no_price"]
    assert values(result) == [1000, 1000, 1000, 1000, 1100, 1100]


@pytest.mark.parametrize("side", [1, -1])
def test_a_delisted_position_is_closed_out_less_the_haircut(side):
    bars = bars_of({"A": [1] * 5, "B": [10, 10, NAN, NAN, NAN]})
    result = trade(bars, [[0, side * 0.5]], short=True, delist_after=2, delist_haircut=0.3)
    assert fills(result)[1] == (3, -side * 50, 10, "delisted")
    assert values(result) == [1000, 1000, 1000, 850, 850]


def test_shares_go_to_the_largest_order_first_and_a_smaller_may_still_fill():
    # 9 of A at 300 is cut to 3. Of the 100 left, B at 150 gets none and C gets both at 40.
    bars = bars_of({"A": [300] * 2, "B": [150] * 2, "C": [40] * 2})
    result = trade(bars, [[0.9, 0.5, 0.29]], scheme=Shares(max_shares=10))
    assert fills(result) == [(1, 3, 300, "cash"), (1, 2, 40, "order")]


def test_an_agent_that_always_buys_is_told_why_it_stopped():
    result = trade(bars_of([500] * 30), [1.0] * 29, scheme=Shares(max_shares=1))
    assert len(result.trades) == 2
    assert result.unfilled["reason"].tolist() == ["cash"] * 27


def test_given_holdings_are_there_from_the_start():
    assert values(trade(bars_of([10, 12]), [], holdings={"A": 50})) == [1500, 1600]


@needs_shared
def test_finrls_account_is_reproduced_on_every_day():
    folder = SHARED / "finrl_trace"
    bars = tt.load_bars(folder / "prices.csv")
    env = account(bars, scheme=Shares(max_shares=1000), cash=1e6, fee=0.001, fill="close")
    result = replay_actions(folder / "actions.csv", env)
    expected = pd.read_csv(folder / "expected.csv", index_col="time", parse_dates=True)
    assert result.equity["agent"].tolist() == pytest.approx(expected["value"].tolist(), abs=0.005)
    traded = result.trades.pivot(index="time", columns="asset", values="quantity")
    on_arrival = traded.reindex(expected.index).fillna(0).cumsum().shift(fill_value=0)
    assert (on_arrival == expected[list(bars.assets)]).all(axis=None)


def test_a_sale_at_one_assets_close_cannot_pay_for_anothers_open():
    bars = bars_of({"A": [100, 100], "B": [100, 200]}, open={"A": [NAN, NAN], "B": [100, 100]})
    result = trade(bars, [[0, 1.0]], cash=0, holdings={"A": 10})
    assert fills(result)[1] == (1, 5, 200, "cash")
