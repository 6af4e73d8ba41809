"""The real libraries, with only their requests replaced."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from trl_trading.data import vendors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::yfinance")]
NEW_YORK = "America/New_York"


@pytest.fixture
def clock(monkeypatch):
    state = SimpleNamespace(now=None, slept=[])
    monkeypatch.setattr(vendors, "now", lambda: pd.Timestamp(state.now, tz="UTC"))
    monkeypatch.setattr(vendors.time, "sleep", state.slept.append)
    return state


@pytest.fixture
def yahoo(monkeypatch, clock, tmp_path):
    """Yahoo's chart service. `prices` has (close, adjusted close) by New York time, per symbol."""
    yfinance = pytest.importorskip("yfinance")
    yfinance.set_tz_cache_location(str(tmp_path / "cache"))
    service = SimpleNamespace(prices={}, failures=[], spans=[], kind="EQUITY")

    def get(self, url, params=None, timeout=None):
        if "chart" in url and "period1" in params and service.failures:
            raise service.failures.pop()
        if (symbol := url.rpartition("/")[2]) not in service.prices:
            body = {"chart": {"result": None, "error": {"description": "No data found"}}}
        else:
            body = {"chart": {"result": [chart(symbol, params)], "error": None}}
        return SimpleNamespace(
            text=json.dumps(body), json=lambda: body, status_code=200, raise_for_status=lambda: None
        )

    def chart(symbol, params):
        def seconds(time):
            return int(pd.Timestamp(time, tz=NEW_YORK).timestamp())

        first, last = params.get("period1", 0), params.get("period2", 2**33)
        service.spans.append((last - first) / 86400 if "period1" in params else 0)
        rows = {seconds(time): pair for time, pair in service.prices[symbol].items()}
        rows = {time: pair for time, pair in rows.items() if first <= time < last}
        close, adjusted = ([pair[i] for pair in rows.values()] for i in (0, 1))
        day = clock.now[:10]
        hours = {"start": seconds(f"{day} 09:30"), "end": seconds(f"{day} 16:00")}
        session = {**hours, "timezone": "EST", "gmtoffset": -18000}
        meta = {
            "instrumentType": service.kind,
            "exchangeTimezoneName": NEW_YORK,
            "currency": "USD",
            "validRanges": ["1d"],
            "priceHint": 2,
            "currentTradingPeriod": {name: dict(session) for name in ("pre", "regular", "post")},
        }
        if params["interval"] != "1d":
            days = sorted({time[:10] for time in service.prices[symbol]})
            meta["tradingPeriods"] = [
                [session | {"start": seconds(f"{d} 09:30"), "end": seconds(f"{d} 16:00")}]
                for d in days
            ]
        quote = dict.fromkeys(("open", "high", "low", "close"), close)
        quote["volume"] = [6000 / price for price in close]
        indicators = {"quote": [quote if rows else {}], "adjclose": [{"adjclose": adjusted}]}
        return {"meta": meta, "timestamp": list(rows), "indicators": indicators}

    for method in "get", "cache_get":
        monkeypatch.setattr(yfinance.data.YfData, method, get)
    return service


def days(count, close, adjusted):
    dates = pd.bdate_range("2024-01-02", periods=count)
    return {f"{day:%Y-%m-%d} 09:30": (close, adjusted) for day in dates}


def test_a_day_counts_once_its_session_is_over(cli, yahoo, clock):
    yahoo.prices, clock.now = {"^GSPC": days(3, 100, 100)}, "2024-01-04 18:00"
    said = cli("download", "data.assets=[^GSPC,GONE]", "out=p.csv")
    assert "yahoo returned nothing for GONE" in said and "2024-01-02 to 2024-01-03" in said
    clock.now = "2024-01-04 21:30"
    assert "Added 1 rows" in cli("download", "out=p.csv")
    assert "Added 0 rows" in cli("download", "out=p.csv")


@pytest.mark.parametrize("out", ["p.csv", "p.parquet"])
def test_old_rows_follow_a_split_and_a_dividend(cli, yahoo, clock, out):
    yahoo.prices, clock.now = {"A": days(30, 100, 100)}, "2024-02-13 02:00"
    cli("download", "data.assets=[A]", "data.start=2024-01-03", f"out={out}")
    # Two for one, and a dividend of 2%. The vendor has also corrected one of the old bars.
    yahoo.prices, clock.now = {"A": days(35, 50, 49)}, "2024-02-20 22:00"
    yahoo.prices["A"]["2024-01-30 09:30"] = (60, 58.8)
    cli("download", f"out={out}")
    raw = tt.load_bars(out, adjust=False).to_frame().set_index("time").drop("2024-01-30")
    assert len(raw) == 33
    assert np.allclose(raw[["open", "close", "adj_close", "volume"]], [50, 50, 49, 120])


def test_minutes_come_a_week_at_a_time(cli, yahoo, clock):
    times = [f"2024-01-{day} 10:0{minute}" for day in (10, 18, 30) for minute in range(3)]
    yahoo.prices, clock.now = {"A": dict.fromkeys(times, (30, 30))}, "2024-01-30 15:02:30"
    yahoo.kind = "CRYPTOCURRENCY"
    cli("download", "data.assets=[A]", "data.bar=1min", "out=p.csv")
    bars = tt.load_bars("p.csv")
    assert list(bars.times) == list(pd.DatetimeIndex(times[:-1]) + pd.Timedelta("5h"))
    assert max(yahoo.spans) <= 7 and bars.array("volume")[0, 0] == pytest.approx(200 / 30)
    yahoo.prices["A"]["2024-04-01 10:00"], clock.now = (30, 30), "2024-04-02 12:00"
    assert "could go unseen" in cli("download", "out=p.csv", status=2)
    assert "has 1min" in cli("download", "out=p.csv", "data.bar=1h", status=2)


def test_a_rate_limit_is_waited_out_and_a_failure_changes_nothing(cli, yahoo, clock, tmp_path):
    from yfinance.exceptions import YFRateLimitError

    yahoo.prices, clock.now = {"A": days(3, 100, 100)}, "2024-01-05 02:00"
    yahoo.failures = [YFRateLimitError(), YFRateLimitError()]
    cli("download", "data.assets=[A]", "out=p.csv")
    assert clock.slept == [2, 8]
    before, yahoo.failures = (tmp_path / "p.csv").read_bytes(), [ConnectionError("down")] * 9
    assert "ConnectionError: down" in cli("download", "out=p.csv", status=2)
    assert (tmp_path / "p.csv").read_bytes() == before


@pytest.fixture
def exchange(monkeypatch, clock):
    """An exchange that lists BTC/USDT on 2024-01-20, and answers for 150 hours at a time."""
    ccxt = pytest.importorskip("ccxt")
    failures = [ccxt.RateLimitExceeded("slow down")]

    def fetch_ohlcv(self, symbol, timeframe, since):
        assert self.enableRateLimit and timeframe == "1h"
        if symbol != "BTC/USDT":
            raise ccxt.BadSymbol(symbol)
        if failures:
            raise failures.pop()
        hours = pd.date_range("2024-01-20", clock.now, freq="h").as_unit("ms").astype("int64")
        within = [(n, time) for n, time in enumerate(hours, 1) if 0 <= time - since < 150 * 36e5]
        return [[time, n, n, n, n, 1.0] for n, time in within]

    monkeypatch.setattr(ccxt.binance, "fetch_ohlcv", fetch_ohlcv)


def test_an_exchange_is_paged_from_before_the_listing(cli, exchange, clock):
    clock.now = "2024-02-09 00:30"
    asked = ("vendor=binance", "data.assets=[BTC/USDT,NO/USDT]", "data.bar=1h", "out=b.csv")
    assert "nothing for NO/USDT" in cli("download", *asked, "data.start=2024-01-01")
    assert tt.load_bars("b.csv").array("close")[:, 0].tolist() == list(range(1, 20 * 24 + 1))
    clock.now = "2024-02-10 00:00"
    assert "Added 24 rows" in cli("download", "vendor=binance", "out=b.csv")
    assert "left alone" in cli("download", "out=b.csv", status=2)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("data.assets=[A]", "out=prices.csv"),
        ("out=p.csv", "Say what to download"),
        ("out=p.csv vendor=binanse", "Did you mean 'binance'"),
        ("out=p.csv data.bar=3h", "data.bar=3h is not offered by Yahoo"),
        ("out=p.csv env.fee=0", "no effect"),
        ("out=p.csv vendor=binance data.assets=[X] data.bar=1h", "nothing for X"),
    ],
)
def test_what_cannot_work_is_refused(cli, yahoo, exchange, clock, typed, message):
    clock.now = "2024-02-09"
    assert message in cli("download", *typed.split(), status=2)
