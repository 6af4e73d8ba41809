"""Limit orders, from a scheme to `orders`, `paper` and the brokers."""

import math
from pathlib import Path

import pandas as pd
import pytest
from torchrl.data import Bounded

import trl_trading as tt
from tests.helpers import TINY, bars_of, fills, random_frame, trade
from tests.live.desk import CLOSES, FIRST, TABLE, TIMES
from tests.live.fakes.alpaca import FakeAlpaca
from tests.live.fakes.binance import FakeBinance
from trl_trading.envs import ActionScheme, Orders

slow = pytest.mark.slow
LIMITS = ("env.order_type=limit", "env.limit_offset=0.2", "env.check_rates=false")
A = CLOSES["A"].iloc[FIRST]


class Bid(ActionScheme):
    """Bids for one unit, at the action times the close."""

    def prepare(self, market, account):
        return Bounded(0.0, 2.0, (1,))

    def orders(self, action, state):
        return Orders(action * 0 + 1, limit=action * state.price)


def test_a_scheme_sets_the_price_of_each_order():
    bars = bars_of([100] * 5, open=[100] * 5, high=[101] * 5, low=[95] * 5)
    result = trade(bars, [0.97, 0.95, 1.02], scheme=Bid(), order_type="limit")
    assert fills(result) == [(1, 1, 97, "order"), (3, 1, 100, "order")]
    assert result.unfilled["reason"].tolist() == ["limit_price"]
    with pytest.raises(tt.UserError, match="order_type=limit"):
        trade(bars, [0.97], scheme=Bid())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("env.order_type=limit loss=pathwise", "whether a limit order fills has none"),
        ("env.order_type=limit env.fill=close", "Drop env.fill=close"),
        ("env.maker_fee=0", "Set env.order_type=limit"),
    ],
)
def test_what_cannot_work_is_refused(cli, words, message):
    assert message in cli("train", *TINY[:3], *words.split(), status=2)


def test_closes_alone_cannot_show_a_fill():
    with pytest.raises(tt.UserError, match="needs each bar's open"):
        trade(bars_of([1, 2, 3]), [0.5], order_type="limit")


@slow
def test_a_paper_account_equals_its_back_test(cli):
    table = random_frame(bars=150)
    table.to_csv("all.csv", index=False)
    limits = ("env.order_type=limit", "env.limit_offset=0.005", "env.maker_fee=-0.0002")
    cli("train", "strategy=pamr", "data.path=all.csv", "env.tick_size=0.05", *limits, "out=run")
    expected = tt.load_result("run/test")
    for end in expected.equity.index[[0, 1, 9, -1]]:
        table[table["time"] <= end].to_csv("so_far.csv", index=False)
        account = tt.paper("run", "p.db", "data.path=so_far.csv")
    assert account.result.equity["agent"].tolist() == pytest.approx(
        expected.equity["agent"].tolist()
    )
    assert (expected.trades["cost"] < 0).any() and "limit_price" in set(expected.unfilled["reason"])
    for order in account.orders.query("quantity != 0").itertuples():
        rounded = (
            math.floor(order.price * 0.995 * 20)
            if order.quantity > 0
            else math.ceil(order.price * 1.005 * 20)
        )
        assert order.limit_price == pytest.approx(rounded / 20)


@slow
@pytest.mark.parametrize(("kind", "tick"), [(FakeAlpaca, 0.01), (FakeBinance, 0.5)])
def test_a_broker_gets_the_limit_at_its_tick_and_the_order_lasts_one_bar(desk, kind, tick):
    (venue := kind()).tick = str(tick)
    made = desk("given_long", venue, day0=[0.5, 0, 0])
    (limit,) = made.account("send=true", *LIMITS).orders["limit_price"].dropna()
    (order,) = venue.orders
    assert order.limit == limit == pytest.approx(math.floor(0.8 * A / tick) * tick)
    made.day()
    assert order.status == "open"
    made.call()
    assert order.status == "canceled" and not order.filled


@slow
@pytest.mark.parametrize("is_reached", [False, True])
def test_by_hand_a_fill_is_due_only_if_the_price_traded_through(desk, is_reached):
    made = desk("given_long", day0=[0.5, 0, 0])
    made.broker = (
        "broker=manual",
        "allow_stale=true",
        "allow_suspect=true",
        "env.tick_size=0.25",
        *LIMITS,
    )
    made.send()
    assert pd.read_csv("live.orders.csv")["limit_price"].tolist() == [math.floor(3.2 * A) / 4]
    is_next = (TABLE["time"] == TIMES[FIRST + 1]) & (TABLE["asset"] == "A") & is_reached
    made.close(FIRST + 1, TABLE.assign(low=TABLE["low"].mask(is_next, 0.79 * A)))
    assert ("no fill is listed" in made.send(status=2 * is_reached)) == is_reached
    assert ("expired" in Path("live.orders.csv").read_text()) != is_reached
