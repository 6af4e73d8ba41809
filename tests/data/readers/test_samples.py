"""Real files from many vendors."""

import json

import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import SHARED, needs_shared

LAYOUTS = SHARED / "layouts"
EXPECTED = json.loads((LAYOUTS / "expected.json").read_text()) if LAYOUTS.is_dir() else {}
# These are labelled in UTC, but a daily bar keeps its local date.
LOCAL = {"dukascopy_local.csv": "3h", "yfinance_history_offsets.csv": "0h"}
pytestmark = needs_shared


@pytest.mark.parametrize("name", EXPECTED)
def test_a_sample_gives_its_values(name):
    expected, options = EXPECTED[name], {}
    if "AMBIGUOUS" in expected["note"]:
        with pytest.raises(tt.UserError, match=r"day and month .* data.date_format=%d.%m.%Y"):
            tt.load_bars(LAYOUTS / name)
        options = {"date_format": "%d.%m.%Y"}
    bars = tt.load_bars(LAYOUTS / name, adjust=False, **options)
    span = pd.DatetimeIndex([expected["first"], expected["last"]])
    if name in LOCAL:
        span = (span + pd.Timedelta(LOCAL[name])).normalize()
    assert (len(bars.assets), len(bars)) == (expected["assets"], expected["bars"])
    assert list(bars.times[[0, -1]]) == list(span)
    assert bars.array("close")[-1, 0] == pytest.approx(expected["last_close"], rel=1e-9)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("cryptodatadownload", "volume", 61.25),
        ("bitstamp_kaggle", "volume", 0.45558087),
        ("investing_com", "volume", 65_590),
        ("akshare", "low", 114.93),
        ("binance_klines", "volume", 8160.5),
        ("polygon", "open", 131.16),
        ("nse_india", "volume", 16_582_634),
        ("ticks_bid_ask", "spread", 0.014 / 86.725),
    ],
)
def test_the_last_bars_other_fields(name, field, value):
    assert tt.load_bars(LAYOUTS / f"{name}.csv").array(field)[-1, 0] == pytest.approx(value)


def test_finrls_own_file_is_read_by_its_closes(caplog):
    bars = tt.load_bars(LAYOUTS / "finrl_panel.csv")
    assert "open" not in bars and "macd" in bars and "only closes are used" in caplog.text


def test_an_index_trains_as_it_is(cli):
    assert "Note" not in cli("train", f"data.path={SHARED}/full/dji.csv.gz", "frames=4096")
