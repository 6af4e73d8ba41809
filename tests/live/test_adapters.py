"""The adapters alone: where their requests go, what they do with keys, and the fakes' fidelity."""

import gzip
import json
import logging
import re
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest
import requests
from openapi_schema_validator import OAS30Validator, oas30_format_checker

import trl_trading as tt
from tests.helpers import SHARED, needs_shared
from tests.live.fakes.alpaca import FakeAlpaca
from tests.live.fakes.binance import FakeBinance
from tests.live.fakes.venue import KEY, SECRET
from tests.live.faults import injected, once
from trl_trading.live.brokers import AccountSetup, Alpaca, Ccxt, Order, OrderRejected

NOW = pd.Timestamp("2021-01-01")


def setup(*assets):
    return AccountSetup(Path("live.db"), assets, dict.fromkeys(assets, 1.0), False, 0.0, {})


def order(name, asset, quantity, known=None):
    return Order(name, asset, quantity, False, NOW, known)


@pytest.fixture
def connected(server, broker_keys):
    def connect(kind, venue, **options):
        server.venue, broker = venue, kind(url=server.url, **options)
        venue.prices |= {"A": 100.0, "B": 50.0, "C": 10.0}
        broker.connect(setup(*"ABC"))
        return broker

    return connect


@needs_shared
def test_the_alpaca_fakes_replies_and_our_orders_fit_the_openapi_description(connected):
    venue = FakeAlpaca(fee=0.001, margin=2)
    broker, bodies, submit = connected(Alpaca, venue), [], venue._submit
    venue._submit = lambda body: bodies.append(body) or submit(body)
    venue.now += pd.Timedelta(hours=1)
    outcomes = [(1, "filled"), (1, "filled"), (0.5, "expired"), (0, "rejected"), (0.5, "open")]
    for number, outcome in enumerate(outcomes):
        venue.outcomes = lambda _, outcome=outcome: outcome
        asset, quantity = ("B", -3) if number == 1 else ("A", 2.5)
        last = order(
            f"n{number}", asset, quantity, broker.submit(order(f"n{number}", asset, quantity)).id
        )
    broker.cancel(last)
    broker.cancel(last)
    for kind in "deposit", "dividend", "interest", "merger":
        venue.pay(kind, 5, "A" if kind in ("dividend", "merger") else None)
    venue.split("A", 2)
    assert broker.find_order(last).status == "canceled" and broker.clock().is_open
    assert broker.balance().positions == {"A": 10, "B": -3}
    assert len(list(broker.activities(NOW))) == 4 + 4 + 4  # fills, their fees, and all but a merger
    assert broker.round_quantity("C", -2.5, 10, 0) == -2

    spec = json.loads(gzip.decompress((SHARED / "alpaca" / "trading-api.json.gz").read_bytes()))

    def errors(value, described):
        schema = described["content"]["application/json"]["schema"]
        schema = schema | {"components": spec["components"]}
        found = OAS30Validator(schema, format_checker=oas30_format_checker).iter_errors(value)
        return [f"{each.json_path}: {each.message}" for each in found]

    seen = set()
    for method, path, status, reply in venue.replies:
        path = re.sub(r"orders/.*", "orders/{order_id}", path)
        path = re.sub(r"assets/.*", "assets/{symbol_or_asset_id}", path)
        described = spec["paths"][path][method.lower()]["responses"][str(status)]
        assert "content" not in described or errors(reply, described) == [], path
        seen.add((method, path))
    assert len(seen) == 8
    for body in bodies:
        assert errors(body, spec["paths"]["/v2/orders"]["post"]["requestBody"]) == []
    account = spec["paths"]["/v2/account"]["get"]["responses"]["200"]
    assert errors(venue._account() | {"cash": 5}, account)  # the check can fail


def test_the_alpaca_fake_enforces_alpacas_rules(connected):
    venue = FakeAlpaca(5000, margin=2, whole=["C"])
    broker, venue.positions["A"], venue.is_open = connected(Alpaca, venue), 10, False
    broker.submit(order("sale", "A", -4))
    for asset, quantity, message in [
        ("A", -7, "insufficient qty"),  # it would cross zero
        ("A", 1, "wash trade"),
        ("B", -0.5, "cannot be sold short"),
        ("C", 0.5, "not fractionable"),
        ("B", 0.01, "cost basis"),
        ("B", 221, "buying power"),  # 2 * 6,000 - 1,000 buys 220, and the open sale frees none
        ("B", -214, "buying power"),  # 214 * 50 * 1.03 = 11,021
    ]:
        with pytest.raises(OrderRejected, match=message):
            broker.submit(order("refused", asset, quantity))
    with pytest.raises(Exception, match="must be unique") as raised:
        broker.submit(order("sale", "B", 1))
    assert not isinstance(raised.value, OrderRejected)
    assert len(venue.orders) == 1 and broker.find_order(order("refused", "A", 1)) is None


def test_the_binance_fake_fills_a_reused_id_again_and_sizes_follow_the_market(connected):
    venue, symbols = FakeBinance(step="0.01", least=5), {name: f"{name}USDT" for name in "ABC"}
    broker = connected(Ccxt, venue, symbols=symbols)
    for _ in range(2):
        assert broker.submit(order("same", "A", 1)).status == "filled"
    assert venue.positions["A"] == 2
    assert [broker.round_quantity("C", q, 10, 0) for q in (1.239, 0.49, 0.001)] == [1.23, 0, 0]
    with pytest.raises(OrderRejected, match="NOTIONAL"):
        broker.submit(order("small", "C", 0.49))


@pytest.mark.parametrize(
    ("kind", "asset", "sandbox", "live"),
    [
        (Alpaca, "A", "paper-api.alpaca.markets", "api.alpaca.markets"),
        (Ccxt, "A/USDT", "testnet.binance.vision", "api.binance.com"),
        (Ccxt, "A/USDT:USDT", "demo-fapi.binance.com", "fapi.binance.com"),
    ],
)
def test_real_money_needs_live(broker_keys, monkeypatch, kind, asset, sandbox, live):
    class Stopped(BaseException):
        """Nothing leaves this process."""

    def send(session, request, **options):
        raise Stopped(urlsplit(request.url).hostname)

    monkeypatch.setattr(requests.Session, "send", send)
    for broker, host in (kind(), sandbox), (kind(live=True), live):
        with pytest.raises(Stopped, match=f"^{host}$"):
            broker.connect(setup(asset))
            broker.balance()
    with pytest.raises(tt.UserError, match="trades real money"):
        kind(url=f"https://{live}")
    with pytest.raises(tt.UserError, match="plain address"):
        kind(url="http://me:password@127.0.0.1")


@pytest.mark.parametrize("venue", [FakeAlpaca, pytest.param(FakeBinance, marks=pytest.mark.slow)])
def test_keys_reach_no_file_log_or_message(desk, monkeypatch, caplog, tmp_path, venue):
    desk = desk("given_long", venue(), day0=[0.5, 0.2, 0])
    caplog.set_level(logging.DEBUG)
    refusal = desk.venue.refusal_for_funds()
    refusal.args = (*refusal.args[:2], f"{refusal.args[2]} {KEY} {SECRET}")
    desk.venue.refusal_for_funds = lambda: refusal
    desk.venue.outcomes = lambda order: (0, "refused") if order.symbol == "B" else (1, "filled")
    with injected(desk.venue, once("504 after")):
        said = [desk.send("out=live")]
    assert "*** ***" in said[0]
    said.append(desk.send(f"broker.api_key={KEY}", status=2))
    for name in "APCA_API_KEY_ID", "BINANCE_API_KEY":
        monkeypatch.setenv(name, f"{KEY}X")  # the fakes repeat a wrong key in their reply
    said.append(desk.send(status=2) + caplog.text)
    assert "would put a key in the config" in said[1] and "refused the keys" in said[2]
    files = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert {"live.db", "report.html"} <= {each.name for each in files}
    for text in (*said, *(each.read_text("latin-1") for each in files)):
        assert KEY not in text and SECRET not in text
    for name in "APCA_API_KEY_ID", "BINANCE_API_KEY":
        monkeypatch.delenv(name)
    assert "The broker's keys are missing. Export" in desk.send(status=2)
