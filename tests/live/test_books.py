"""The broker is the truth: dividends, splits, transfers, trades by hand, and differences."""

import pandas as pd
import pytest

import trl_trading as tt
from tests.live.common import PRICES
from tests.live.desk import CLOSES, FIRST, TABLE, TIMES, table
from tests.live.fakes.alpaca import FakeAlpaca
from tests.live.fakes.binance import FakeBinance, FakePerpetuals

slow = pytest.mark.slow
A = CLOSES["A"].to_numpy()[FIRST:]


@pytest.fixture
def holder(desk):
    """An account of 1,000 A and 50,000 in cash, after its first bar. Its policy leaves it so."""

    def make(venue=None, *more, **weights):
        venue = venue or FakeAlpaca(50_000)
        venue.positions["A"] = 1000
        made = desk(
            "given_long", venue, day0=[1000 * A[0] / (50_000 + 1000 * A[0]), 0, 0], **weights
        )
        made.send(*more)
        assert not venue.orders
        made.open()
        return made

    return make


def equity(desk):
    desk.close(desk.row + 1)
    return desk.account("send=true").result.equity["agent"].tolist()


def test_a_dividend_is_a_profit_and_a_deposit_is_not(holder):
    desk = holder()
    desk.venue.pay("dividend", 300, "A")
    desk.venue.pay("interest", 20)
    desk.venue.pay("deposit", 1_000_000)
    first = [50_000 + 1000 * A[0], 50_320 + 1000 * A[1]]
    assert equity(desk) == pytest.approx(first)
    growth = (1_050_320 + 1000 * A[2]) / (1_050_320 + 1000 * A[1])
    assert equity(desk) == pytest.approx([*first, first[1] * growth])
    assert table("equity")[["transfers", "interest"]].sum().tolist() == [1_000_000, 20]


@slow
def test_a_withdrawal_is_no_drawdown_and_no_loss_of_the_day(holder):
    desk = holder(None, "env.max_drawdown=0.1", day1=[0.5, 0.2, 0])
    desk.venue.pay("deposit", -40_000)
    desk.close(FIRST + 1)
    assert "has ended it" not in desk.send("max_loss=0.1")
    desk.day("max_loss=0.1")
    worth = 10_000 + 1000 * A[1]
    assert desk.venue.positions["A"] == pytest.approx(0.5 * worth / A[1])


@slow
def test_the_policy_sees_no_return_in_a_deposit(desk):
    # An account that is doubled after its first bar must trade twice the back-test's units.
    desk = desk("memory")
    desk.day()
    for asset in "ABC":
        desk.venue.record(
            "transfer in", symbol=asset, amount=0.0, quantity=desk.venue.positions[asset]
        )
        desk.venue.positions[asset] *= 2
    desk.venue.pay("deposit", desk.venue.cash)
    desk.day()
    desk.day()
    trades = tt.backtest(desk.run).trades
    expected = 2 * trades[trades["time"] <= TIMES[FIRST + 3]].groupby("asset")["quantity"].sum()
    assert pd.Series(desk.venue.positions)[expected.index].tolist() == pytest.approx(
        expected.tolist(), abs=1e-3
    )


@slow
def test_trades_by_hand_are_booked_and_other_assets_are_left_alone(holder):
    desk = holder()
    venue, bought = desk.venue, desk.venue.prices["A"]
    venue.prices["Z"] = 10.0
    for _ in range(120):  # more than a page of activities
        venue.by_hand("A", 1)
    venue.by_hand("Z", 500)
    venue.pay("dividend", 40, "Z")
    assert equity(desk)[1] == pytest.approx(50_000 - 120 * bought + 1120 * A[1])
    assert table("equity")["transfers"].tolist() == [0, -4960]
    assert set(desk.account().result.trades["reason"]) == {"by_hand"}
    desk.open()
    desk.send("close_all=true")
    assert {name: held for name, held in venue.positions.items() if held} == {"Z": 500}


@slow
@pytest.mark.parametrize("missed", [0, 2])
def test_a_split_leaves_the_value_right(holder, missed):
    desk, row = holder(), FIRST + 1 + missed
    split = TABLE.copy()
    split.loc[split["asset"] == "A", PRICES] /= 4
    desk.close(row, split)
    desk.venue.prices["A"] /= 4
    assert "divided by 4, but the broker shows no split" in desk.send(status=2)
    desk.venue.now -= pd.Timedelta(hours=12)
    desk.venue.split("A", 4)
    desk.venue.prices["A"], desk.venue.now = A[1 + missed] / 4, TIMES[row] + pd.Timedelta(hours=22)
    found = desk.account("send=true")
    expected = (50_000 + 1000 * A[: 2 + missed]).tolist()
    assert found.result.equity["agent"].tolist() == pytest.approx(expected)
    assert found.shortfall.equity["paper"].tolist() == pytest.approx(expected)
    assert table("positions")["quantity"].tolist() == [1000] * (1 + missed) + [4000]
    assert found.result.weights["A"].tolist() == pytest.approx(1000 * A[: 2 + missed] / expected)


@slow
def test_a_split_that_the_data_does_not_show_yet_stops_trading(holder):
    desk = holder(day1=[0.2, 0, 0])
    desk.close(FIRST + 1)
    desk.venue.split("A", 4)
    assert "A has split in the account since" in desk.send(status=2)
    assert not desk.venue.orders


@pytest.mark.parametrize("what", ["cash", pytest.param("A", marks=slow)])
def test_a_difference_that_nothing_explains_stops_trading_until_it_is_accepted(holder, what):
    desk = holder(day1=[0.2, 0, 0])
    desk.close(FIRST + 1)
    if what == "cash":
        desk.venue.cash -= 25
    else:
        desk.venue.positions["A"] += 7
        desk.venue.pay("merger", 0, "A")
    said = desk.send(status=2)
    found = "49,975.00 in cash, where 50,000.00" if what == "cash" else "1,007 of A, where 1,000"
    assert f"{found} was expected" in said and "accept=true" in said and not desk.venue.orders
    result = desk.account("send=true", "accept=true").result
    assert result.equity["agent"].iloc[1] == pytest.approx(50_000 + 1000 * A[1])
    assert len(desk.venue.orders) == 1
    desk.assert_books_equal_the_brokers()


@slow
def test_fills_and_fees_that_are_listed_late_are_booked_once(desk):
    desk = desk("given_long", day0=[0.5, 0, 0])
    desk.venue.missing = ("/v2/account/activities",)
    desk.day()
    desk.assert_books_equal_the_brokers()
    desk.venue.missing = ()
    trades, (fill, _) = desk.account("send=true").result.trades, desk.venue.activities
    assert trades[["quantity", "price", "cost"]].to_numpy().tolist() == [
        pytest.approx([fill.quantity, fill.price, fill.fee])
    ]
    desk.assert_books_equal_the_brokers()


@slow
@pytest.mark.parametrize("missing", [(), ("/api/v3/myTrades", "/api/v3/ticker/24hr")])
def test_spot_fees_in_coins_and_transfers(desk, missing):
    desk = desk("given_long", FakeBinance(fee=0.001, fee_in_coin=True), day0=[0.5, 0, 0])
    desk.venue.missing = missing
    said = desk.day(prints=True)
    assert ("gave no price to check for A" in said) == bool(missing)
    desk.venue.pay("deposit", 700)
    desk.venue.pay("deposit", -200)
    found, fill = desk.account("send=true"), desk.venue.activities[0]
    assert found.result.equity["agent"].iloc[1] == pytest.approx(desk.venue.equity - 500)
    assert found.result.trades["cost"].tolist() == pytest.approx([fill.fee * fill.price])
    desk.assert_books_equal_the_brokers()


@slow
def test_funding_of_perpetuals_is_booked_also_after_weeks(desk):
    desk = desk("given", FakePerpetuals(fee=0.001), day0=[-0.5, 0, 0])
    desk.day()
    desk.close(FIRST + 12)
    desk.venue.pay("funding", -12.5, "A")
    desk.venue.pay("deposit", 700)
    desk.venue.is_open = True
    desk.venue.by_hand("B", 3)
    found = desk.account("send=true")
    assert found.result.metrics["funding"]["agent"] == pytest.approx(-12.5, rel=0.01)
    assert found.result.equity["agent"].iloc[-1] == pytest.approx(desk.venue.equity - 700)
    desk.venue.side = "SHORT"
    assert "hedge mode" in desk.send(status=2)


@slow
def test_an_order_that_the_broker_has_lost_stops_trading_until_it_is_accepted(desk):
    desk = desk("given_long", day0=[0.5, 0, 0])
    desk.send()
    desk.venue.orders.clear()
    assert "but no longer knows it" in desk.send(status=2)
    desk.send("accept=true")
    assert table("orders")["status"].tolist() == ["canceled"] and not desk.venue.orders
