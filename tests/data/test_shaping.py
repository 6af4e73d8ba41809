"""Ticks, coarser bars, selections, series, and what `data` says."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import SHARED, frame, needs_shared, random_frame

OHLCV = ["open", "high", "low", "close", "volume"]
SECONDS = pd.Timestamp("2024-01-02 10:00") + pd.to_timedelta([5, 20, 20, 50, 185], "s")


@pytest.mark.parametrize("order", [1, -1])
def test_trades_become_bars_and_a_quiet_minute_does_not(order):
    trades = pd.DataFrame({"time": SECONDS, "price": [10, 12, 9, 11, 13], "size": [1, 2, 3, 4, 5]})
    bars = tt.load_bars(trades[::order], bar="1min").to_frame()
    assert bars["time"].dt.minute.tolist() == [0, 3]
    assert bars[OHLCV].to_numpy().tolist() == [[10, 12, 9, 11, 10], [13, 13, 13, 13, 5]]


def test_quotes_give_the_middle_and_the_spread():
    quotes = pd.DataFrame({"time": SECONDS[[0, 1, 4]], "bid": [99, 98, 9], "ask": [101, 102, 11]})
    bars = tt.load_bars(quotes, bar="1min").to_frame()
    assert bars[["close", "spread"]].to_numpy() == pytest.approx(np.array([[100, 0.03], [10, 0.2]]))


def test_coarser_bars_are_those_of_resample():
    table = random_frame(bars=300, assets=1, freq="h")
    table = table[table["time"].dt.day_of_week < 5]
    rules = dict(zip(OHLCV, ["first", "max", "min", "last", "sum"], strict=True))
    expected = table.resample("4h", on="time").agg(rules).dropna()
    got = tt.load_bars(table, bar="4h").to_frame().set_index("time")[OHLCV]
    pd.testing.assert_frame_equal(got, expected, check_dtype=False, check_freq=False)
    ended = tt.load_bars(
        table.assign(time=table["time"] + pd.Timedelta("1h")), bar="4h", stamp="end"
    )
    assert list(ended.closed_at) == list(expected.index + pd.Timedelta("4h"))
    assert ended.array("close")[:, 0].tolist() == expected["close"].tolist()
    with pytest.raises(tt.UserError, match="not a multiple"):
        tt.load_bars(table, bar="90min")


def test_assets_and_dates_select():
    bars = tt.load_bars(random_frame(freq="h"), assets=["C"], start="2021-01-05", end="2021-01-06")
    assert (bars.assets, len(bars), bars.label(-1)) == (("C",), 48, "2021-01-06 23:00:00")


@pytest.mark.parametrize(("zone", "first_seen"), [(None, 23), ("UTC", 28)])
def test_a_daily_close_reaches_hourly_bars_after_its_day(tmp_path, zone, first_seen):
    (tmp_path / "vix.csv").write_text("Date,Open,Close\n2021-01-04,1,20\n2021-01-05,1,30\n")
    hours = pd.date_range("2021-01-04", periods=60, freq="h", tz=zone)
    table = frame([1.0] * 60, times=hours)
    seen = tt.load_bars(table, series=tmp_path / "vix.csv").array("vix")[:, 0]
    # The bar from 23:00 closes with the day; on a clock in UTC, New York's ends five hours later.
    assert np.nan_to_num(seen).tolist() == [0] * first_seen + [20] * 24 + [30] * (36 - first_seen)


def test_an_adjusted_close_beside_raw_prices_is_used_alone(caplog):
    table = random_frame()
    bars = tt.load_bars(table.assign(close=table["close"] * 0.8))
    assert not {"open", "high", "low"} & set(bars.fields) and "only closes" in caplog.text


def test_a_raw_split_is_named():
    with pytest.raises(tt.UserError, match=r"stays there: X \(-50% at 2021-01-06\)\. "):
        tt.load_bars(frame({"X": [100, 101, 50.7, 51], "Y": [100, 101, 58, 59]}))


def test_a_panel_too_large_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=8e9))
    times = pd.date_range("2024-01-02", periods=100_000, freq="s")
    ticks = pd.DataFrame({"time": times, "symbol": np.arange(100_000) % 5000, "price": 1.0})
    with pytest.raises(tt.UserError, match=r"4\.0 GB.* data\.bar=1h"):
        tt.load_bars(ticks)


def test_the_data_command(cli):
    table = random_frame(holes=True)
    table.loc[130:141, OHLCV[:4]] = table.loc[130, "close"]
    table.loc[200, OHLCV[:4]] *= 11
    table.to_csv("p (1).csv", index=False)
    said = cli("data", "data.path=p (1).csv", "out=clean.parquet")
    for fact in (
        "close from 'close'",
        "Assets: A, B, C.",
        "120 bars of 3 assets, 2021-01-04 to 2021-05-03",
        "Bar size: 1d; 365 bars per year",
        "Listed late: C (2021-02-03)",
        "Gaps: A (4 bars), B (1 bar)",
        "% at 2021-03-25)",
        "Stale prices: B (11 bars to 2021-01-25)",
    ):
        assert fact in said
    assert tt.load_bars("clean.parquet").fingerprint() == tt.load_bars("p (1).csv").fingerprint()
    assert "a new file" in cli("data", "out=clean.parquet", status=2)
    assert "no effect" in cli("data", "env.fee=0", status=2)


@needs_shared
def test_the_bitcoin_files_volume_is_in_coins():
    bars = tt.load_bars(next((SHARED / "full").glob("btc*")))
    assert 10 < np.nanmedian(bars.array("volume")) < 1e5


@pytest.mark.parametrize(
    ("freq", "options"),
    [("W-FRI", {"stamp": "end"}), ("W-FRI", {}), ("ME", {}), ("B", {"bar": "7d"})],
)
def test_a_long_bar_sees_no_series_from_after_its_last_day(tmp_path, caplog, freq, options):
    days = pd.date_range("2009-12-01", "2011-12-31")
    pd.DataFrame({"time": days, "day": range(len(days))}).to_csv(tmp_path / "s.csv", index=False)
    times = pd.date_range("2010-01-04", "2010-12-31", freq=freq)
    table = frame([1.0] * len(times), times=times)
    bars = tt.load_bars(table, series=str(tmp_path / "s.csv"), **options)
    last_days = times[times.day_of_week == 4] if freq == "B" else times
    assert days[bars.array("day")[:, 0].astype(int)].tolist() == last_days.tolist()
    assert ("data.stamp=end" in caplog.text) == (not options)
