"""`broker=manual`: orders go into one file, and real fills come from another."""

from pathlib import Path

import pandas as pd
import pytest

from tests.live.desk import CLOSES, FIRST, TIMES, table

slow = pytest.mark.slow
A, DAY = CLOSES["A"].to_numpy()[FIRST:], [each.date() for each in TIMES[FIRST:]]
SHARES, PRICE = round(50_000 / A[0]), round(A[1], 2)


@pytest.fixture
def manual(desk):
    """An account of 100,000 that has ordered half of that in A, in whole shares."""
    made = desk("given_long", day0=[0.5, 0, 0], day2=[0, 0, 0])
    made.broker = ("broker=manual", "allow_stale=true", "env.lot_size=1")
    assert "Wrote 1 order into live.orders.csv" in made.send()
    return made


def write_fills(*rows, head="time,asset,quantity,price,fee,kind,amount"):
    Path("live.fills.csv").write_text("\n".join([head, *rows, ""]))


def test_orders_are_written_once_and_real_fills_are_booked(manual):
    manual.send()
    orders = pd.read_csv("live.orders.csv")
    assert orders[["asset", "quantity", "status"]].to_numpy().tolist() == [["A", SHARES, "open"]]
    write_fills(
        f"{DAY[1]} 14:31,A,{SHARES - 100},{PRICE},2,,",
        f"{DAY[1]} 14:40,a,100,{PRICE + 0.5},1,,",
        f"{DAY[1]} 15:00,,,,,deposit,5000",
        f"{DAY[1]} 15:00,A,,,,dividend,30",
    )
    manual.close(FIRST + 1)
    found = manual.account("send=true")
    paid = SHARES * PRICE + 50 + 3
    assert found.result.equity["agent"].tolist() == pytest.approx(
        [100_000, 100_030 - paid + SHARES * A[1]]
    )
    assert found.positions["quantity"].tolist() == pytest.approx([SHARES, 105_030 - paid])
    assert found.log["status"][0] == pd.read_csv("live.orders.csv")["status"][0] == "filled"


@slow
def test_other_assets_are_left_alone(manual):
    head = "Date,Symbol,Side,Qty,Price,Commission"
    write_fills(f"{DAY[1]},A,BUY,{SHARES},{PRICE},2", f"{DAY[1]},Z,BUY,10,7,0", head=head)
    assert "The policy does not trade Z" in manual.look()
    manual.close(FIRST + 1)
    assert manual.account("send=true").result.trades["price"].tolist() == [PRICE]
    assert table("equity")["transfers"].tolist() == [0, -70]


@slow
def test_an_order_with_no_fill_stops_trading_until_it_is_given_up(manual):
    manual.close(FIRST + 2)
    assert "no fill is listed" in manual.send(status=2)
    manual.send("accept=true")
    assert pd.read_csv("live.orders.csv")["status"].tolist() == ["canceled"]


@slow
def test_a_bad_file_of_fills_is_refused_by_line_and_column(manual):
    for row, message in [
        (f"{DAY[1]},A,5,,,,", "a fill needs a price above 0"),
        (f"{DAY[1]},A,five,51,,,", "five"),
        (f"{DAY[1]},,5,51,,,", "a quantity needs one"),
        (f"{DAY[1]},A,,,,gift,5", "none of buy, sell"),
    ]:
        write_fills(row)
        said = manual.send(status=2)
        assert message in said and "live.fills.csv" in said
    assert table("activities")["kind"].tolist() == ["opening"]


@slow
def test_close_all_takes_the_place_of_the_open_orders(manual):
    write_fills(bought := f"{DAY[1]} 14:31,A,{SHARES},{PRICE},0,,")
    manual.close(FIRST + 2)
    manual.send()
    sheet = manual.account("close_all=true", "send=true").orders
    assert sheet["quantity"].tolist() == [-SHARES, 0, 0]
    write_fills(bought, f"{DAY[3]} 14:31,A,{-SHARES},{round(A[2], 2)},0,,")
    assert manual.account("send=true").log["status"].tolist() == ["filled", "canceled", "filled"]


@slow
def test_the_deposit_that_funded_the_account_does_not_count_twice(manual):
    write_fills(f"{DAY[0] - pd.Timedelta(days=3)} 15:00,,,,,deposit,100000")
    assert "from before the account began" in manual.send(status=2)


@slow
def test_orders_that_have_lost_their_cash_are_not_left_open(manual):
    write_fills(f"{DAY[1]} 01:00,,,,,withdrawal,80000")
    assert "no longer pays for the open orders" in manual.send(status=2)
    assert manual.account("send=true", "accept=true").log["status"].tolist() == ["canceled"]


@slow
def test_another_run_of_the_same_rule_must_take_over(manual, cli):
    rule = ("strategy=equal_weight", "data.path=so_far.parquet", "audit=false")
    cli("train", *rule, "out=daily")
    cli("train", *rule, "env.fee=0.01", "out=dear")
    cli("paper", "run=daily", "account=p.db")
    assert "take_over=true" in cli("paper", "run=dear", "account=p.db", status=2)
    assert "env.fee from" in cli("paper", "run=dear", "account=p.db", "take_over=true")
