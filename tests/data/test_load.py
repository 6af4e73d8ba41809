import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import frame, random_frame


def written(tmp_path, text, name="prices.csv"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def test_every_container_gives_the_same_bars(tmp_path):
    table = random_frame(holes=True)
    expected = table.dropna().sort_values(["time", "asset"]).reset_index(drop=True)
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_csv(tmp_path / "a.csv.gz")
    table.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "each").mkdir()
    for asset, rows in table.groupby("asset"):
        rows.drop(columns="asset").to_csv(tmp_path / "each" / f"{asset}.csv", index=False)
    files = [tmp_path / name for name in ("a.csv", "a.csv.gz", "a.parquet", "each", "each/*.csv")]
    for source in [*files, table, table.set_index(["time", "asset"]), table[::-1]]:
        loaded = tt.load_bars(source).to_frame()
        pd.testing.assert_frame_equal(loaded, expected, check_like=True, check_dtype=False)


def test_an_adjusted_close_of_an_unknown_name_is_used_or_refused(tmp_path, caplog):
    rows = "\n2020-01-02,100,96,50\n2020-01-03,101,99,51\n"
    known = tt.load_bars(written(tmp_path, f"Date,Close,Day Low,Adjusted Price{rows}"))
    assert known["low"]["prices"].iloc[0] == 48 and not caplog.text
    path = written(tmp_path, f"Date,Close,Bottom,Last (adj.){rows}")
    with pytest.raises(tt.UserError, match=r"'Last \(adj.\)' may be an adjusted close"):
        tt.load_bars(path)
    assert tt.load_bars(path, adjust=False)["close"]["prices"].tolist() == [100, 101]
    other = tt.load_bars(written(tmp_path, path.read_text().replace(",51", ",50.5")))
    assert other["close"]["prices"].tolist() == [50, 50.5]
    with pytest.raises(tt.UserError, match=r"data\.columns\.low=NAME"):
        other["low"]


def test_prices_and_volume_go_on_the_scale_of_the_adjusted_close(tmp_path):
    # A two-for-one split: the first bar's prices halve and its volume doubles.
    path = written(
        tmp_path,
        "Date,Open,High,Low,Close,Adj Close,Volume\n"
        "2020-01-02,98,104,96,100,50,10\n2020-01-03,50,52,49,51,51,30\n",
    )
    fields = ["open", "high", "low", "close", "volume"]
    assert tt.load_bars(path).to_frame()[fields].to_numpy().tolist() == [
        [49, 52, 48, 50, 20],
        [50, 52, 49, 51, 30],
    ]
    assert tt.load_bars(path, adjust=False)["close"]["prices"].tolist() == [100, 51]


def test_a_late_listing_and_a_gap_stay_empty():
    table = frame({"A": np.arange(1.0, 101), "B": np.arange(1.0, 101)})
    bars = tt.load_bars(table.drop([*range(100, 140), 160]))
    assert len(bars) == 100
    assert np.flatnonzero(bars["close"]["B"].isna()).tolist() == [*range(40), 60]


def test_the_sample_has_late_listings_and_no_split_left_in_it():
    bars = tt.load_bars()
    assert bars.assets == ("AAPL", "FB", "GOOG", "IBM", "MSFT")
    assert bars["close"]["FB"].first_valid_index() == pd.Timestamp("2012-05-18")
    raw = tt.load_bars(adjust=False)
    assert raw["close"]["AAPL"].pct_change()["2005-02-28"] < -0.49
    assert abs(bars["close"]["AAPL"].pct_change()["2005-02-28"]) < 0.02


def test_asset_names_stay_as_written(tmp_path):
    path = written(tmp_path, "date,tic,close\n2020-01-02,000001,1\n2020-01-02,NA,2\n")
    assert tt.load_bars(path).assets == ("000001", "NA")


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ("2020-01-02 00:00:00+09:00", "2020-01-02"),
        ("2020-01-02 09:30:00-05:00", "2020-01-02 14:30"),
        ("20200102", "2020-01-02"),
    ],
)
def test_daily_bars_keep_their_date_and_others_become_utc(tmp_path, time, expected):
    bars = tt.load_bars(written(tmp_path, f"date,close\n{time},1\n"))
    assert bars.times[0] == pd.Timestamp(expected)


def test_bars_cannot_be_changed():
    bars = tt.load_bars(frame([1.0, 2.0]))
    close = bars["close"]
    close.iloc[0, 0] = 9.0
    assert bars["close"].iloc[0, 0] == 1.0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,open\n2020-01-02,1\n", "no close column"),
        ("day_number,close\n1,1\n", "no time column"),
        ("date,close\n2020-01-02,1\n2020-01-03,0\n", "line 3, the close of prices at 2020-01-03"),
        ("date,tic,low,close\n\n2020-01-02,X,-1,2\n", "line 3, the low of X at 2020-01-02 is -1"),
        ("date,close\n2020-01-02,abc\n", "line 2, column 'close' holds 'abc'"),
        ("date,close\n2020-01-02,inf\n", "not a finite number"),
        ("date,close\nsoon,1\n", "line 2, column 'date' holds 'soon'"),
        ("date,close\n2020-01-02,1\n2020-01-02,2\n", "line 3, a second row"),
        ("date,close,Close\n2020-01-02,1,2\n", "could be the close"),
        ("date,close,adj_close\n2020-01-02,1,1\n2020-01-03,1,\n", "no adjusted close"),
        ("date,close\n", "no row with a close"),
        ("", "Cannot read"),
    ],
)
def test_bad_files_are_refused_with_the_place(tmp_path, text, message):
    with pytest.raises(tt.UserError, match=message):
        tt.load_bars(written(tmp_path, text))
