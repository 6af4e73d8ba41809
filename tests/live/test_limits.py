"""What stops `trade` before it sends: the limits, the two switches, and unfit policies."""

import pandas as pd
import pytest

from tests.live.common import PRICES, STOP
from tests.live.desk import CLOSES, FIRST, TABLE, TIMES, placed, table
from tests.live.fakes.alpaca import FakeAlpaca
from tests.live.fakes.binance import FakeBinance
from trl_trading.live import store

slow = pytest.mark.slow


def test_each_limit_stops_all_orders_and_loses_nothing(desk):
    desk = desk("given_long", day0=[0.5, 0, 0.2])
    venue, close = desk.venue, desk.venue.prices["C"]
    assert "The order for A is worth 50,000.00" in desk.send("max_order=49999", status=2)
    assert "Today's orders are worth 70,000.00" in desk.send("max_turnover=0.69", status=2)
    venue.prices["C"] *= 1.11
    assert "price of C" in (said := desk.send(status=2)) and "is 11.0% from" in said
    venue.prices["C"] = close
    venue.now += pd.Timedelta(days=7)
    assert "The data is stale" in desk.send(status=2)
    assert not venue.orders
    assert "Sent 2 orders" in desk.send("allow_stale=true", "max_order=50001", "max_turnover=0.71")


@slow
def test_a_bad_print_in_the_newest_bar_stops_the_orders(desk):
    desk, bad = desk("given_long", day0=[0.5, 0, 0]), TABLE.copy()
    bad.loc[(bad["asset"] == "B") & (bad["time"] == TIMES[FIRST]), PRICES] /= 100
    desk.close(FIRST, bad)
    assert "this would stop the orders. The data is suspect: B (-99%" in desk.look()
    assert "allow_suspect=true" in desk.send(status=2) and not desk.venue.orders
    assert "Sent 1 order" in desk.send("allow_suspect=true")


@slow
def test_the_days_loss_stops_purchases(desk):
    # Half of the account loses 30% on its fill.
    desk = desk("given_long", FakeAlpaca(), day0=[0.5, 0, 0], day1=[0.5, 0.1, 0])
    desk.venue.slippage = 0.3
    desk.day()
    lost = 1 - desk.venue.equity / 100_000
    assert f"has lost {lost:.1%} today" in desk.send("max_loss=0.1", status=2)
    assert 0.13 < lost < 0.17 and len(desk.venue.orders) == 1


@slow
def test_the_days_turnover_counts_what_has_filled_already(desk):
    desk = desk("given_long", FakeAlpaca(0), day0=[0, 0.9, 0])
    desk.venue.positions["A"] = 1000
    desk.send("max_turnover=2")
    desk.open()
    assert "max_turnover=1.5" in desk.send("max_turnover=1.5", status=2)
    assert placed(desk.venue) == [("A", -1000)]


@slow
def test_a_short_sale_leaves_room_for_alpacas_three_percent(desk):
    desk = desk("given", FakeAlpaca(margin=1.01), day0=[-1, 0, 0])
    desk.send("env.fee=0")
    assert placed(desk.venue) == [("A", -int(101_000 / 1.03 / CLOSES["A"].iloc[FIRST]))]


def test_a_halt_holds_until_it_is_lifted_and_close_all_needs_no_data(desk):
    desk = desk("given_long", day0=[0.5, 0, 0], day1=[0.5, 0.2, 0], day2=[0, 0, 0.1])
    desk.day()
    desk.send()
    said = desk.cli("trade", f"run={desk.run}", "account=live.db", "halt=true", status=2)
    assert said.count("Trading is halted, but") == 1
    desk.close(FIRST + 2)
    assert "Trading is halted" in desk.send()
    assert [each.status for each in desk.venue.orders] == ["filled", "canceled", "canceled"]
    desk.open()
    desk.venue.cash -= 25  # neither a difference nor a limit stands in its way
    desk.send("close_all=true", "data.path=gone.csv", "max_order=1")
    assert not any(desk.venue.positions.values())
    desk.send("halt=false", "accept=true")
    assert [name for name, held in desk.venue.positions.items() if held] == ["C"]


@slow
def test_a_halt_stops_a_call_that_is_sending(desk, tmp_path):
    desk = desk("given_long", day0=[0.3, 0.3, 0.3])
    path = tmp_path / "live.db"
    desk.venue.before_reply = lambda method, _: method == "POST" and store.set_halted(path, True)
    assert "Sent 1 order" in desk.send()
    assert table("orders")["status"].tolist() == ["open", "pending", "pending"]


@pytest.mark.parametrize(
    ("venue", "more", "message"),
    [
        (FakeAlpaca, STOP, "stop-losses or take-profits, which the broker's adapter"),
        (FakeBinance, "env.short=true", "A spot market cannot sell short"),
        (FakeAlpaca, "env.multiplier=50", "env.multiplier must be 1"),
        (FakeAlpaca, "broker.symbols={Z:Y}", "names 'Z', which the policy lacks"),
        (FakeBinance, "broker.symbols={A:Y}", "has no spot market 'Y'"),
        (FakeAlpaca, "send=maybe", "send='maybe' is not valid"),
        (FakeAlpaca, "halt=true", "no broker account at live.db to halt"),
    ],
)
def test_what_cannot_be_traded_is_refused_before_anything_is_written(
    desk, tmp_path, venue, more, message
):
    desk = desk("given_long", venue(), day0=[0.5, 0, 0])
    assert message in desk.send(*more.split(), status=2)
    assert not desk.venue.orders and not (tmp_path / "live.db").exists()


@slow
def test_an_account_stays_with_its_broker_and_its_kind(desk):
    desk = desk("given_long", day0=[0.5, 0, 0])
    desk.send()
    run = f"run={desk.run}"
    assert "has broker.live=false for good" in desk.send("broker.live=true", status=2)
    assert "through Alpaca" in desk.cli("trade", run, "account=live.db", "broker=manual", status=2)
    assert "is a broker account" in desk.cli("paper", run, "account=live.db", status=2)
    desk.cli("paper", run, "account=paper.db", "data.path=so_far.parquet")
    assert "is a paper account" in desk.send("account=paper.db", status=2)
    desk.venue.account_id = "another"
    assert "These keys are of another account" in desk.send(status=2)
