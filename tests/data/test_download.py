"""The real libraries, with only their requests replaced."""

import json
from contextlib import nullcontext
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from trl_trading.data import vendors
from trl_trading.data.download import download
from trl_trading.data.readers.files import ReadOptions

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::yfinance")]
NEW_YORK = "America/New_York"


def yahoo_error(description):
    return {"chart": {"result": None, "error": {"description": description}}}


UNKNOWN = yahoo_error("No data found, symbol may be delisted")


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
    yfinance.cache.get_tz_cache().store("A", None)  # it outlives the test that filled it
    service = SimpleNamespace(prices={}, spans=[], kind="EQUITY", quoted_at=None, opens={})
    # Replies by the number of the request for prices, and replies to look-ups of the time zone.
    service.failures, service.zone_failures, service.asked, service.answered_at = {}, [], 0, None

    def get(self, url, params=None, timeout=None):
        body = None
        if "period1" in params:
            service.asked += 1
            body = service.failures.get(service.asked)
        elif params.get("range") == "1d" and service.zone_failures:
            body = service.zone_failures.pop()
        if isinstance(body, BaseException):
            raise body
        if body is None and (symbol := url.rpartition("/")[2]) in service.prices:
            body = {"chart": {"result": [chart(symbol, params)], "error": None}}
        if "period1" in params:
            clock.now = service.answered_at or clock.now
        text = body if isinstance(body, str) else json.dumps(body or UNKNOWN)
        return SimpleNamespace(
            text=text, json=lambda: json.loads(text), status_code=200, raise_for_status=lambda: None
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
            "regularMarketTime": int(pd.Timestamp(service.quoted_at or clock.now).timestamp()),
            "currentTradingPeriod": {name: dict(session) for name in ("pre", "regular", "post")},
        }
        if params["interval"] != "1d":
            days = sorted({time[:10] for time in service.prices[symbol]})
            meta["tradingPeriods"] = [
                [session | {"start": seconds(f"{d} 09:30"), "end": seconds(f"{d} 16:00")}]
                for d in days
            ]
        quote = dict.fromkeys(("open", "high", "low", "close"), close)
        for name in "open", "high", "low":
            quote[name] = [service.opens.get(n, price) for n, price in enumerate(close)]
        quote["volume"] = [6000 / price for price in close]
        indicators = {"quote": [quote if rows else {}], "adjclose": [{"adjclose": adjusted}]}
        if params["interval"] != "1d":
            del indicators["adjclose"]
        return {"meta": meta, "timestamp": list(rows), "indicators": indicators}

    monkeypatch.setattr(yfinance.data.YfData, "get", get)  # its cache of replies stays in use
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
    yahoo.failures = {1: YFRateLimitError(), 2: YFRateLimitError()}
    cli("download", "data.assets=[A]", "out=p.csv")
    assert clock.slept == [2, 8]
    before = (tmp_path / "p.csv").read_bytes()
    yahoo.failures = dict.fromkeys(range(99), ConnectionError("down"))
    assert "ConnectionError: down" in cli("download", "out=p.csv", status=2)
    assert (tmp_path / "p.csv").read_bytes() == before


def notes(caplog):
    return [each.getMessage() for each in caplog.records if each.name.startswith("trl_trading")]


def closes(path):
    return tt.load_bars(path, drop_suspects=False).array("close")[:, 0].tolist()


def daily(pairs):
    return dict(zip(days(len(pairs), 0, 0), pairs, strict=True))


@pytest.mark.parametrize("out", ["p.csv", "p.parquet"])
def test_zero_opens_highs_and_lows_are_left_empty(cli, yahoo, clock, caplog, out):
    yahoo.prices, clock.now, yahoo.opens = {"A": days(4, 100, 90)}, "2024-01-05 22:00", {1: 0, 2: 0}
    cli("download", "data.assets=[A]", f"out={out}")
    assert len(notes(caplog)) == 1 and "not above zero for A" in notes(caplog)[0]
    table = pd.read_csv(out) if out == "p.csv" else pd.read_parquet(out)
    assert table[["open", "high", "low"]].isna().sum(axis=1).tolist() == [0, 3, 3, 0]
    assert closes(out) == [90] * 4


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        # The first good bar's factor is 0.5, so the closes before it are halved.
        ([(100, -3), (110, -2), (120, 60), (120, 60)], [50, 55, 60, 60]),
        ([(100, 90), (110, 0), (120, 108), (130, None)], [90, 99, 108, 117]),
        ([(100, -1), (110, -1), (120, -1), (130, 0)], [100, 110, 120, 130]),
        # Through zero: 0.1 to 9 is no gain. The dividend of 10 on the last day stays.
        ([(100, -1), (100, 0.1), (100, 9), (90, 9)], [9, 9, 9, 9]),
    ],
)
def test_a_bad_adjusted_close_fakes_no_jump(cli, yahoo, clock, caplog, pairs, expected):
    yahoo.prices, clock.now = {"A": daily(pairs)}, "2024-01-05 22:00"
    cli("download", "data.assets=[A]", "out=p.csv")
    assert len(notes(caplog)) == 1 and "not above zero for A" in notes(caplog)[0]
    assert closes("p.csv") == pytest.approx(expected)
    cli("download", "out=p.csv")
    assert closes("p.csv") == pytest.approx(expected)


def test_bad_prices_already_in_the_file_are_repaired(cli, yahoo, clock, tmp_path):
    yahoo.prices, clock.now = {"A": days(20, 100, 90)}, "2024-01-29 22:00"
    cli("download", "data.assets=[A]", "out=p.csv")
    table = pd.read_csv("p.csv")
    table.loc[0, ["open", "adj_close"]] = 0, -5
    table.to_csv("p.csv", index=False)
    assert "not above zero for A" in cli("download", "out=p.csv")
    assert closes("p.csv") == pytest.approx([90] * 20)


MINUTES = ("download", "data.assets=[A]", "data.bar=1min", "out=p.csv")


@pytest.fixture
def month(yahoo, clock):
    """Three minutes on each of 20 weekdays, which take five requests. Gives their closes."""
    dates = pd.bdate_range("2024-01-03", "2024-01-30")
    times = [f"{day:%Y-%m-%d} 10:0{minute}" for day in dates for minute in range(3)]
    yahoo.prices = {"A": {time: (price, price) for price, time in enumerate(times, 100)}}
    clock.now = "2024-01-31 03:00"
    return list(range(100, 160))


@pytest.mark.parametrize(
    "body",
    [
        yahoo_error("Internal Server Error"),
        UNKNOWN,
        {"finance": {"result": None, "error": {"description": "Invalid Crumb"}}},
        {"status_code": 500},
        "<html>Bad Gateway</html>",
        "<html>Will be right back</html>",
    ],
)
def test_an_error_on_one_page_is_asked_again(cli, yahoo, clock, caplog, month, body):
    yahoo.failures = {3: body}
    cli(*MINUTES)
    assert closes("p.csv") == month and clock.slept == [2] and not notes(caplog)


@pytest.mark.parametrize("body", [yahoo_error("Internal Server Error"), {"finance": {}}])
def test_an_error_in_the_zone_is_no_unknown_symbol(cli, yahoo, clock, month, body):
    yahoo.zone_failures = [body]
    cli(*MINUTES)
    assert closes("p.csv") == month and clock.slept == [2]


def test_a_lasting_error_keeps_the_earlier_pages(cli, yahoo, month):
    yahoo.failures = dict.fromkeys(range(3, 8), yahoo_error("Internal Server Error"))
    said = cli(*MINUTES, status=2)
    # Two weeks from the night before January 2: nine weekdays from January 3 on.
    assert "Internal Server Error" in said and "27 new rows" in said
    assert closes("p.csv") == month[:27]
    cli(*MINUTES)
    assert closes("p.csv") == month


def test_weeks_without_bars_are_noted_and_not_asked_again(cli, yahoo, clock, month):
    yahoo.prices["A"] = {t: p for t, p in yahoo.prices["A"].items() if not "09" <= t[8:10] <= "16"}
    yahoo.failures = {5: yahoo_error("Data doesn't exist for startDate = 1, endDate = 2")}
    said = cli(*MINUTES, "data.start=2023-06-01")
    assert "gaps in A (between 2024-01-08 15:02:00 and 2024-01-17 15:00:00)" in said
    assert "starts later than asked for A (at 2024-01-03 15:00:00)" in said and not clock.slept


def test_symbols_not_reached_get_their_whole_history(cli, yahoo, clock, tmp_path):
    whole = days(20, 100, 100)
    yahoo.prices = {"NEW": dict(list(whole.items())[15:]), "OLD": whole}
    clock.now, yahoo.failures = "2024-01-29 22:00", {2: KeyboardInterrupt()}
    asked = ("download", "data.assets=[NEW,OLD]", "out=p.csv")
    assert "5 new rows" in cli(*asked, status=130)
    assert "Added 20 rows" in cli(*asked)
    assert not list(tmp_path.glob("*.unfinished"))


def test_an_earlier_start_adds_older_bars_on_the_same_scale(cli, yahoo, clock):
    yahoo.prices, clock.now = {"A": days(40, 100, 100)}, "2024-02-26 22:00"
    cli("download", "data.assets=[A]", "data.start=2024-01-16", "out=p.csv")
    yahoo.prices = {"A": days(40, 50, 49)}
    assert "Added 10 rows" in cli("download", "data.start=2024-01-01", "out=p.csv")
    assert closes("p.csv") == pytest.approx([49] * 40)


def test_a_minute_that_ends_during_the_request_is_dropped(cli, yahoo, clock):
    yahoo.prices = {"A": {f"2024-01-30 10:0{minute}": (30, 30) for minute in range(4)}}
    clock.now, yahoo.answered_at = "2024-01-30 15:03:59", "2024-01-30 15:04:01"
    yahoo.quoted_at = yahoo.answered_at
    assert "Added 3 rows" in cli(*MINUTES, "data.start=2024-01-30")


@pytest.mark.parametrize(
    ("now", "quoted_at", "rows"),
    [
        ("2024-01-04 21:05", "2024-01-04 20:50", 2),  # the session ends at 21:00 in UTC
        ("2024-01-04 21:20", "2024-01-04 21:00", 3),
        ("2024-01-05 06:00", "2024-01-04 20:50", 3),  # nothing traded in the last ten minutes
    ],
)
def test_a_day_waits_for_delayed_quotes(cli, yahoo, clock, now, quoted_at, rows):
    yahoo.prices, clock.now, yahoo.quoted_at = {"A": days(3, 100, 100)}, now, quoted_at
    assert f"Added {rows} rows" in cli("download", "data.assets=[A]", "out=p.csv")


def test_minutes_are_not_stored_as_adjusted(cli, month):
    cli(*MINUTES)
    table = pd.read_csv("p.csv")
    assert list(table) == ["time", "asset", "open", "high", "low", "close", "volume"]
    table.assign(adj_close=table["close"])[:30].to_csv("released.csv", index=False)
    assert "Added 30 rows" in cli("download", "out=released.csv")
    pd.testing.assert_frame_equal(pd.read_csv("released.csv"), table)
    # An adjustment that says something is kept: the first day is worth half.
    halved = table["close"].where(table.index > 2, table["close"] / 2)
    table.assign(adj_close=halved)[:30].to_csv("own.csv", index=False)
    cli("download", "out=own.csv")
    assert closes("own.csv") == pytest.approx([50, 50.5, 51, *month[3:]])


@pytest.fixture
def exchange(monkeypatch, clock):
    """Binance and Kraken over HTTP. Both list two pairs, whose nth bar has the price n.

    `windowed` makes Binance look only one page ahead, as Coinbase and OKX do.
    """
    ccxt, requests = pytest.importorskip("ccxt"), pytest.importorskip("requests")
    service = SimpleNamespace(listed="2024-01-20", delisted=None, closed=None, windowed=False)
    service.failures, service.asked, service.answered_at = {}, [], None

    def markets(self, params=None):
        spot = {"quote": "USDT", "type": "spot", "spot": True, "contract": False}
        pairs = [{"id": f"{b}USDT", "symbol": f"{b}/USDT", "base": b} for b in ("BTC", "ETH")]
        return [self.safe_market_structure(spot | pair) for pair in pairs]

    def candles(interval):
        """Milliseconds and price. The last one is unfinished."""
        last = service.delisted or clock.now
        times = pd.date_range(pd.Timestamp(service.listed).floor(interval), last, freq=interval)
        prices = pd.Series(range(1, len(times) + 1), times)
        if service.closed:
            prices = prices[(times < service.closed[0]) | (times + interval > service.closed[1])]
        return list(zip(prices.index.as_unit("ms").astype("int64"), prices, strict=True))

    def binance(query):
        interval = pd.Timedelta(query["interval"].replace("d", "D"))
        first, limit = int(query["startTime"]), int(query["limit"])
        last = first + limit * interval.total_seconds() * 1000 if service.windowed else np.inf
        rows = [[t, *[str(n)] * 4, "1"] for t, n in candles(interval) if first <= t < last]
        return rows[:limit]

    def kraken(query):
        newest = candles(pd.Timedelta(minutes=int(query["interval"])))[-720:]
        rows = [[t // 1000, *[str(n)] * 5, "1", 1] for t, n in newest]
        return {"error": [], "result": {query["pair"]: rows, "last": rows[-1][0]}}

    def request(self, method, url, **options):
        service.asked.append(query := dict(parse_qsl(urlsplit(url).query)))
        if isinstance(failure := service.failures.get(len(service.asked)), BaseException):
            raise failure
        reply = requests.Response()
        reply.status_code, body = failure or (200, (kraken if "pair" in query else binance)(query))
        reply.reason, reply.url, reply._content = "", url, json.dumps(body).encode()
        clock.now = service.answered_at or clock.now
        return reply

    monkeypatch.setattr(requests.Session, "request", request)
    for each in ccxt.binance, ccxt.kraken:
        monkeypatch.setattr(each, "fetch_markets", markets)
        monkeypatch.setattr(each, "fetch_currencies", lambda self, params=None: {})
        monkeypatch.setattr(each, "throttle", lambda self, cost=None: None)
    return service


BINANCE = ("download", "vendor=binance", "data.assets=[BTC/USDT]", "data.bar=1h", "out=b.csv")
KRAKEN = ("download", "vendor=kraken", "data.assets=[BTC/USDT]", "data.bar=1h", "out=k.csv")


def count(last, first=1):
    return list(range(first, last + 1))


@pytest.mark.parametrize("windowed", [False, True])
def test_an_exchange_is_paged_from_before_the_listing(cli, exchange, clock, windowed):
    clock.now, exchange.windowed = "2024-02-09 00:30", windowed
    said = cli(*BINANCE, "data.assets=[BTC/USDT,NO/USDT]", "data.start=2023-01-01")
    assert "nothing for NO/USDT" in said and "later than asked for BTC/USDT (at 2024-01-20)" in said
    assert closes("b.csv") == count(20 * 24)
    clock.now = "2024-02-10 00:00"
    assert "Added 24 rows" in cli("download", "vendor=binance", "out=b.csv")
    assert "left alone" in cli("download", "out=b.csv", status=2)


@pytest.mark.parametrize("start", [["data.start=2024-01-20"], []])
def test_krakens_short_history_is_noted(cli, exchange, clock, start):
    # 60 days are 1,440 hours. The newest 720 bars are the unfinished 1,441st, back to the 722nd.
    clock.now = "2024-03-20 00:30"
    assert "later than asked for BTC/USDT (at 2024-02-19 01:00:00)" in cli(*KRAKEN, *start)
    assert closes("k.csv") == count(1440, first=722)
    clock.now = "2024-03-21 00:30"
    assert "Added 24 rows" in cli(*KRAKEN, *start)


@pytest.mark.parametrize("start", [["data.start=2024-01-01"], []])
def test_an_extension_that_would_leave_a_gap_is_refused(cli, exchange, clock, tmp_path, start):
    clock.now = "2024-01-25"
    cli(*KRAKEN)
    before, clock.now = (tmp_path / "k.csv").read_bytes(), "2024-04-26"
    said = cli(*KRAKEN, *start, status=2)
    assert "there would be a gap" in said and "Download into a new file" in said
    assert (tmp_path / "k.csv").read_bytes() == before


def test_a_refused_symbol_does_not_hold_up_the_others(cli, exchange, clock):
    clock.now = "2024-01-25"
    cli(*KRAKEN)
    clock.now = "2024-04-26"
    assert "of BTC/USDT do not overlap" in cli(*KRAKEN, "data.assets=[ETH/USDT]", status=2)
    rows = pd.read_csv("k.csv")["asset"].value_counts().to_dict()
    assert rows == {"BTC/USDT": 5 * 24, "ETH/USDT": 719}


@pytest.mark.parametrize("windowed", [False, True])
def test_a_gap_is_crossed_and_noted(cli, exchange, clock, caplog, windowed):
    clock.now, exchange.windowed = "2024-05-01", windowed
    exchange.closed = "2024-01-22", "2024-04-29 06:00"
    cli(*BINANCE, "data.start=2024-01-20")
    assert "gaps in BTC/USDT (between 2024-01-21 23:00:00 and 2024-04-29 06:00:00)" in caplog.text
    assert len(pd.read_csv("b.csv")) == 48 + 42


def test_an_hour_that_ends_during_the_request_is_dropped(cli, exchange, clock):
    clock.now, exchange.answered_at = "2024-01-20 05:59:59", "2024-01-20 06:00:01"
    said = cli(*BINANCE, "data.start=2024-01-20")
    assert closes("b.csv") == count(5) and "than asked" not in said


@pytest.mark.parametrize(
    ("status", "code"), [(500, -1000), (500, -1001), (500, -1006), (503, -1008), (429, -1003)]
)
def test_binances_passing_errors_are_waited_out(cli, exchange, clock, status, code):
    clock.now, exchange.failures = "2024-03-20", {2: (status, {"code": code, "msg": "Sorry."})}
    cli(*BINANCE, "data.start=2024-01-20")
    assert clock.slept == [2] and closes("b.csv") == count(1440)


def test_a_restricted_location_is_not_asked_again(cli, exchange, clock, tmp_path):
    body = {"code": 0, "msg": "Service unavailable from a restricted location."}
    clock.now, exchange.failures = "2024-03-20", {1: (451, body)}
    said = cli(*BINANCE, status=2)
    assert "does not serve your location" in said and "Nothing was written" in said
    assert len(exchange.asked) == 1 and not clock.slept and not (tmp_path / "b.csv").exists()


@pytest.mark.parametrize(
    ("failure", "status"),
    [((500, {"code": -1000, "msg": "Sorry."}), 2), (KeyboardInterrupt(), 130)],
)
def test_the_same_command_goes_on_after_a_failure(cli, exchange, clock, failure, status):
    clock.now, exchange.failures = "2024-05-19", dict.fromkeys(range(3, 8), failure)  # 2,880 hours
    asked = (*BINANCE, "data.assets=[BTC/USDT,ETH/USDT]", "data.start=2024-01-01")
    assert "2,000 new rows are in b.csv" in cli(*asked, status=status)
    assert closes("b.csv") == count(2000)
    exchange.failures, exchange.asked = {}, []
    assert "Added 3,760 rows" in cli(*asked)
    assert tt.load_bars("b.csv", drop_suspects=False).array("close").T.tolist() == [count(2880)] * 2
    # One request looks for older bars, and one fetches the rest.
    assert [query["symbol"] for query in exchange.asked].count("BTCUSDT") == 2


def test_older_bars_that_do_not_reach_the_file_are_not_written(cli, exchange, clock, tmp_path):
    clock.now, exchange.failures = "2024-05-19", {3: KeyboardInterrupt()}
    cli(*BINANCE, "data.start=2024-05-01")
    before = (tmp_path / "b.csv").read_bytes()
    assert "Nothing was written" in cli(*BINANCE, "data.start=2024-01-20", status=130)
    assert (tmp_path / "b.csv").read_bytes() == before
    cli(*BINANCE, "data.start=2024-01-20")
    assert closes("b.csv") == count(2880)


@pytest.mark.parametrize("windowed", [False, True])
def test_a_pair_delisted_a_year_ago_takes_few_requests(cli, exchange, clock, windowed):
    clock.now, exchange.delisted, exchange.windowed = "2025-01-21", "2024-01-21 02:59", windowed
    said = cli(*BINANCE, "data.bar=1min", "data.start=2024-01-20")
    assert "ends earlier than asked for BTC/USDT (at 2024-01-21 02:59:00)" in said
    assert closes("b.csv") == count(27 * 60)
    # Two pages, 13 steps of 100 minutes to the day's end, and a year of days in five requests.
    assert len(exchange.asked) == 2 + 13 + 5
    assert {query["limit"] for query in exchange.asked} == {"1000"}


def test_progress_is_reported_and_drawn(cli, exchange, clock, tmp_path, monkeypatch):
    clock.now, seen = "2024-04-12 07:00", []  # 2,000 hours with the unfinished one: two pages
    how = ReadOptions(assets=("BTC/USDT", "ETH/USDT"), bar="1h", start="2024-01-20")
    download(tmp_path / "p.csv", "binance", how, nullcontext(lambda *each: seen.append(each)))
    assert [symbol for symbol, _ in seen] == ["BTC/USDT"] * 3 + ["ETH/USDT"] * 3
    assert [done for _, done in seen] == [0, 0.25, 0.5, 0.5, 0.75, 1]
    assert "Downloading" not in cli(*BINANCE)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "Downloading BTC/USDT" in cli(*BINANCE)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("data.assets=[A]", "needs out="),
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
