"""The ways of Alpaca and Binance that an adapter must allow for, each against its fake."""

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import trl_trading as tt
from tests.live.desk import CLOSES, FIRST, table
from tests.live.fakes.alpaca import FakeAlpaca, FakeAlpacaCoins
from tests.live.fakes.binance import FakeBinance, FakePerpetuals
from tests.live.fakes.venue import Refusal
from trl_trading.live.brokers import Alpaca, Ccxt

slow = pytest.mark.slow
A = CLOSES["A"].to_numpy()[FIRST:]


def held(venue):
    return {name: units for name, units in venue.positions.items() if units}


@pytest.mark.parametrize("venue", [FakeAlpaca, FakeAlpacaCoins, FakeBinance])
@pytest.mark.slow_variants
def test_a_whole_account_is_invested_although_funds_are_checked_at_the_ask(desk, venue):
    desk = desk("given_long", venue(), day0=[1, 0, 0])
    desk.venue.ask = 1.0015
    desk.send()
    (order,) = desk.venue.orders
    assert 0.97 < order.quantity * A[0] / 100_000 < 1 / 1.0015


@pytest.mark.parametrize("kind", ["nine decimals", "coin cap", "largest size", "fees in a coin"])
@pytest.mark.slow_variants
def test_close_all_closes_all(desk, kind):
    venue = {"nine decimals": FakeAlpaca(), "coin cap": FakeAlpacaCoins()}.get(kind)
    desk = desk("given_long", venue or FakeBinance(fee=0.001), day0=[0, 0, 0])
    desk.open()
    venue = desk.venue
    if kind == "nine decimals":
        venue.exact["A"] = "99750123.456789129"
        venue.positions["A"] = float(venue.exact["A"])
    elif kind == "coin cap":
        venue.positions["A/USD"] = 12_345.678
    else:
        venue.positions |= {"A": 1000.0, "C": 10.0}
        vars(venue).update({"most": "300"} if kind == "largest size" else {"fee_coin": "C"})
    desk.look()
    desk.send("close_all=true")
    assert held(venue) == {}


@slow
def test_a_close_all_that_leaves_something_open_says_so(desk):
    desk = desk("given_long", FakeBinance(step="0.01"), day0=[0, 0, 0])
    desk.open()
    desk.venue.positions |= {"A": 10.0, "B": 5.0, "C": 0.001}
    desk.venue.outcomes = lambda order: (0, "refused") if order.symbol == "A" else (1, "filled")
    desk.look()
    assert "Still open: 10 of A, 0.001 of C" in desk.send("close_all=true", status=2)
    assert held(desk.venue) == {"A": 10, "C": 0.001}


@slow
def test_a_large_order_goes_in_parts_once(desk):
    desk = desk("given_long", FakeBinance(), day0=[0.5, 0, 0])
    desk.venue.most = "300"
    desk.day()
    desk.look()
    assert len(desk.venue.orders) > 2 and desk.venue.positions["A"] == pytest.approx(50_000 / A[0])


@slow
def test_the_fee_of_a_coin_sale_is_booked_once_before_and_after_it_is_listed(desk):
    desk = desk("given_long", FakeAlpacaCoins(0), day0=[0, 0, 0])
    desk.venue.positions["A/USD"] = 1000
    desk.day()
    desk.send()
    fee = desk.venue.unlisted
    desk.venue.end_day()
    desk.day()
    result = desk.account("send=true").result
    assert result.metrics["costs"]["agent"] == pytest.approx(fee) and fee > 100
    assert not table("equity")["transfers"].any()
    desk.assert_books_equal_the_brokers()


def test_alpaca_refuses_a_pair_that_is_not_in_dollars(desk):
    desk = desk("given_long", day0=[0.5, 0, 0])
    assert "pays for A/USDT with another coin" in desk.send("broker.symbols={A:A/USDT}", status=2)


@slow
def test_a_fee_in_a_coin_outside_the_policy_is_a_cost(desk):
    desk = desk("given_long", FakeBinance(fee=0.001), day0=[0.5, 0, 0])
    desk.venue.fee_coin, desk.venue.positions["D"], desk.venue.prices["D"] = "D", 10, 500.0
    desk.day()
    result, fill = desk.account("send=true").result, desk.venue.activities[0]
    assert result.trades["cost"].tolist() == pytest.approx([0.001 * fill.quantity * fill.price])
    desk.assert_books_equal_the_brokers()


@slow
def test_a_coin_outside_the_policy_may_be_bought_and_sold(desk):
    desk = desk("given_long", FakeBinance(), day0=[0, 0, 0])
    desk.send()
    for units, price in (100, 10.0), (-100, 12.0):
        desk.open()
        desk.venue.prices["D"] = price
        desk.venue.by_hand("D", units)
        desk.close(desk.row + 1)
        desk.send()
    assert table("equity")["transfers"].tolist() == [0, -1000, 1200]


@slow
def test_rebates_are_profits_and_a_liquidation_fee_is_a_loss(desk):
    desk = desk("given", FakePerpetuals(), day0=[0, 0, 0])
    desk.day()
    for kind, amount in {
        "COMMISSION_REBATE": 2,
        "REFERRAL_KICKBACK": 3,
        "INSURANCE_CLEAR": -50,
    }.items():
        desk.venue.pay(kind, amount, "A")
    assert desk.account("send=true").result.equity["agent"].tolist() == [100_000, 99_955]


@slow
def test_a_fast_clock_and_a_pem_key_work_at_binance(desk, monkeypatch):
    desk, key = desk("given_long", FakeBinance(), day0=[0.5, 0, 0]), Ed25519PrivateKey.generate()
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    monkeypatch.setenv(
        "BINANCE_SECRET", key.private_bytes(*form, serialization.NoEncryption()).decode()
    )
    desk.venue.behind, desk.venue.public_key = 30, key.public_key()
    assert "Sent 1 order" in desk.send("allow_stale=true")


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (Refusal(401, -2015, "Invalid API-key, IP, or permissions for action."), "Enable trading"),
        (Refusal(400, -4061, "Order's position side does not match user's setting."), "one-way"),
    ],
)
@slow
def test_a_setting_at_binance_gets_its_remedy_and_the_order_is_kept(desk, error, remedy):
    desk = desk("given", FakePerpetuals(), day0=[0.5, 0, 0])
    desk.venue.order_error = error
    assert remedy in desk.send(status=2)
    desk.venue.order_error = None
    assert "Sent 1 order" in desk.send()


@slow
def test_a_dividend_in_shares_is_booked(desk):
    desk = desk("given_long", FakeAlpaca(), day0=[0.5, 0, 0])
    desk.day("env.lot_size=1")
    desk.venue.positions["A"] += 20
    desk.venue.record("stock dividend", symbol="A", amount=0.0, quantity=20)
    desk.send()
    desk.assert_books_equal_the_brokers()
    assert not table("equity")["transfers"].any()


@pytest.mark.parametrize("host", ["api1.binance.com", "api-gcp.binance.com", "example.com"])
def test_only_a_known_sandbox_is_taken_for_one(host):
    for kind in Ccxt, Alpaca:
        with pytest.raises(tt.UserError, match=r"broker\.live=true"):
            kind(url=f"https://{host}")
    assert Ccxt(url=f"https://{host}", live=True).live and Ccxt(
        url="https://testnet.binance.vision"
    )


@pytest.mark.parametrize("exchange", ["bybit", "okx"])
def test_other_exchanges_are_pointed_to_manual(exchange):
    with pytest.raises(tt.UserError, match="Use broker=manual"):
        Ccxt(exchange)
