"""`trade` through the real clients: it follows the back-test, and sends in the right order."""

from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.live.desk import CLOSES, FIRST, OPENS, TIMES, placed, table
from tests.live.fakes.alpaca import FakeAlpaca
from tests.live.fakes.binance import FakeBinance, FakePerpetuals

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("policy", "venue", "bars"),
    [
        ("long", FakeBinance(fee=0.001), 3),
        pytest.param("memory", FakeAlpaca(fee=0.001), 60, marks=slow),
        pytest.param("short", FakeAlpaca(fee=0.001, margin=2), 4, marks=slow),
        pytest.param("tracking", FakeAlpaca(fee=0.001), 4, marks=slow),
        pytest.param("futures", FakePerpetuals(fee=0.001), 4, marks=slow),
        pytest.param("weekly", FakeAlpaca(fee=0.001), 7, marks=slow),
    ],
)
def test_fills_as_the_simulators_give_the_equity_of_the_back_test(desk, policy, venue, bars):
    desk = desk(policy, venue)
    for _ in range(bars):
        desk.day()
    found, expected = desk.account(), tt.backtest(desk.run)
    equity = expected.equity["agent"][: bars + 1].tolist()
    assert found.result.equity["agent"].tolist() == pytest.approx(equity, rel=1e-8)
    assert found.shortfall.equity["paper"].tolist() == pytest.approx(equity, rel=1e-8)
    assert desk.venue.equity == pytest.approx(equity[-1], rel=1e-8)
    assert len(set(equity)) > 3 and not desk.venue.refusals
    costs = expected.trades["cost"][expected.trades["time"] <= TIMES[FIRST + bars]].sum()
    assert found.result.metrics["costs"]["agent"] == pytest.approx(costs, rel=1e-6)


def units(asset, money, day=0):
    return money / CLOSES[asset].iloc[FIRST + day]


def test_nothing_is_sent_unasked_and_a_second_call_sends_nothing(desk):
    desk = desk("given_long", day0=[0.5, 0, 0.2])
    assert "add send=true" in desk.look("out=live")
    assert {method for method, _ in desk.venue.requests} == {"GET"}
    shown = pd.read_csv("live/orders.csv")
    assert shown["status"].fillna("").tolist() == ["not sent", "", "not sent"]
    assert "Sent 2 orders" in desk.send() and "Sent 0 orders" in desk.send()
    assert placed(desk.venue) == [("A", units("A", 50_000)), ("C", units("C", 20_000))]
    assert shown["quantity"][[0, 2]].tolist() == [each.quantity for each in desk.venue.orders]


def test_a_purchase_waits_for_the_sale_that_pays_for_it(desk):
    desk = desk("given_long", FakeAlpaca(0), day0=[0, 0.9, 0])
    desk.venue.positions["A"] = 1000
    worth = desk.venue.equity
    assert "Run this again once the market is open" in desk.send()
    assert placed(desk.venue) == [("A", -1000)]
    desk.day()
    assert placed(desk.venue) == [("A", -1000), ("B", units("B", 0.9 * worth))]
    assert not desk.venue.refusals


@slow
def test_on_margin_a_purchase_queues_behind_the_sale_but_a_reversal_waits(desk):
    desk = desk("given", FakeAlpaca(80_000, margin=2), day0=[-0.3, 0.5, 0])
    desk.venue.positions["A"] = 400.5
    worth = desk.venue.equity
    desk.send()
    assert placed(desk.venue) == [("A", -400.5), ("B", units("B", 0.5 * worth))]
    desk.day()
    assert placed(desk.venue)[2:] == [("A", -int(units("A", 0.3 * worth)))]  # in whole shares
    assert not desk.venue.refusals


@slow
def test_a_position_that_does_not_close_is_not_reversed(desk):
    desk = desk("given", FakeAlpaca(margin=2), day0=[-0.3, 0, 0])
    desk.venue.positions["A"], desk.venue.outcomes = 400, lambda order: (0.25, "expired")
    said = desk.day(prints=True)
    assert "was expired, with 100 filled" in said and "the old position did not close" in said
    assert placed(desk.venue) == [("A", -400)]
    desk.assert_books_equal_the_brokers()


@slow
def test_a_new_decision_cancels_what_is_left_of_the_last(desk):
    desk = desk("given_long", FakeAlpaca(), day0=[0.5, 0, 0], day1=[0, 0.2, 0])
    desk.venue.outcomes = lambda order: (0.4, "open") if order.number == 1 else (1.0, "filled")
    desk.day()
    desk.look()
    assert desk.venue.orders[0].status == "open"
    assert "a newer decision took its place" in desk.send()
    assert desk.venue.orders[0].status == "canceled" and not desk.venue.refusals
    assert placed(desk.venue)[1] == ("A", -0.4 * units("A", 50_000))


@slow
def test_rejected_orders_are_told_and_not_sent_again(desk):
    desk = desk("given_long", day0=[0.5, 0.2, 0])
    desk.venue.outcomes = lambda order: (0, "refused") if order.symbol == "A" else (1, "filled")
    assert "of A was rejected, with 0 filled: insufficient buying power" in desk.send()
    desk.day()
    found = desk.account()
    assert len(desk.venue.refusals) == 1 and found.log["status"].tolist() == ["rejected", "filled"]
    assert found.result.unfilled[["asset", "reason"]].to_numpy().tolist() == [["A", "rejected"]]


@slow
def test_an_unfinished_bar_is_left_out(desk):
    desk = desk("given_long", day0=[0.5, 0, 0], day1=[0, 0.5, 0])
    desk.close(FIRST + 1)
    desk.venue.now, desk.venue.is_open = TIMES[FIRST + 1] + pd.Timedelta(hours=18), True
    assert f"The bar at {TIMES[FIRST + 1].date()} is unfinished" in desk.send()
    assert placed(desk.venue) == [("A", units("A", 50_000))]
    desk.venue.is_open = False  # as on a half day
    assert "unfinished, so" not in desk.send() and len(table("equity")) == 2


@slow
def test_bars_that_were_missed_are_booked_and_only_the_newest_is_traded(desk):
    desk = desk("given_long", FakeAlpaca(), day0=[0.5, 0, 0], day1=[0, 0.5, 0], day3=[0, 0, 0.1])
    desk.send()
    desk.open()
    desk.close(FIRST + 3)
    desk.send()
    held = units("A", 50_000)
    path = 100_000 + held * (CLOSES["A"][FIRST + 1 : FIRST + 4] - OPENS["A"].iloc[FIRST + 1])
    assert table("equity")["equity"].tolist() == pytest.approx([100_000, *path])
    assert placed(desk.venue)[1:] == [("A", -held), ("C", units("C", 0.1 * path.iloc[-1], 3))]


@slow
def test_a_missed_decision_is_sent_until_the_next_is_due(desk):
    desk = desk("given_long", FakeAlpaca(), day0=[0, 0, 0], day3=[0.5, 0, 0])
    desk.send("env.decide_every=3")
    desk.close(FIRST + 4)
    desk.send()
    assert placed(desk.venue) == [("A", units("A", 50_000, 3))]
    desk.close(FIRST + 5)
    assert "Sent 0 orders" in desk.send() and desk.venue.orders[0].status == "open"


@slow
def test_a_rule_that_ends_the_account_closes_its_positions(desk):
    desk = desk("given_long", FakeAlpaca(), day0=[0.5, 0, 0])
    desk.venue.slippage = 0.1
    desk.day("env.max_drawdown=0.02")
    assert "A rule or ruin has ended it" in desk.send("max_loss=0.01")
    assert placed(desk.venue) == [("A", units("A", 50_000)), ("A", -units("A", 50_000))]


@slow
def test_the_report_gives_slippage_costs_and_the_difference_in_equity(desk):
    # It buys at 20 bp above the open and pays 5 bp, where the run assumes the open and 10 bp.
    desk = desk("given_long", FakeAlpaca(fee=0.0005), day0=[0.5, 0, 0])
    desk.venue.slippage, value = 0.002, units("A", 50_000) * OPENS["A"].iloc[FIRST + 1]
    desk.day()
    said = desk.look("out=live")
    fill = pd.read_csv("live/fills.csv").iloc[0]
    expected = [0.002, 0.002 * value, 0.0005 * 1.002 * value, 0.001 * value]
    assert fill[["slippage", "slippage_cost", "fee", "assumed_cost"]].tolist() == pytest.approx(
        expected
    )
    behind = (0.002 + 0.0005 * 1.002 - 0.001) * value
    assert pd.read_csv("live/shortfall.csv")["difference"].tolist() == pytest.approx([0, -behind])
    page = Path("live/report.html").read_text()
    for text in f"{-behind:,.2f}", f"(25.0 bp), where {0.001 * value:,.2f} (10.0 bp) was assumed":
        assert text in said and text in page
    positions = pd.read_csv("live/positions.csv", index_col="asset")["quantity"]
    assert positions.to_dict() == pytest.approx({"A": units("A", 50_000), "cash": desk.venue.cash})
    assert tt.load_result("live").trades["price"][0] == pytest.approx(fill["price"])
