"""What the bars know besides their prices: the market's zone, real prices and currencies."""

import pickle

import numpy as np
import pandas as pd
import pytest

from trl_trading.data import Files, load_bars
from trl_trading.errors import UserError

DAYS = pd.bdate_range("2024-01-01", periods=4)


def quoted(**currencies):
    rows = [(day, asset, 10.0, code) for asset, code in currencies.items() for day in DAYS]
    return pd.DataFrame(rows, columns=["date", "symbol", "close", "Ccy"])


def test_the_market_zone_survives_copies():
    hours = pd.DataFrame({"close": 10.0}, pd.date_range("2024-01-02 09:30", periods=6, freq="h"))
    bars = load_bars(hours, timezone="Asia/Tokyo")
    copies = [
        bars.head(2),
        pickle.loads(pickle.dumps(bars)),
        Files(end="2024-01-03").applied_to(bars),
        Files(timezone="Asia/Tokyo").applied_to(load_bars(hours)),
    ]
    assert [copy.market_zone for copy in copies] == ["Asia/Tokyo"] * 4
    assert load_bars(hours).market_zone is None


def test_the_adjustment_is_filled_through_gaps_and_before_a_listing():
    rows = [(DAYS[1], "A", 10, 8), (DAYS[3], "A", 10, 9), *((day, "B", 5, None) for day in DAYS)]
    frame = pd.DataFrame(rows, columns=["date", "symbol", "close", "adj close"])
    np.testing.assert_allclose(load_bars(frame).adjustment, [[0.8, 1]] * 3 + [[0.9, 1]])
    assert load_bars(frame.assign(**{"adj close": frame["close"]})).adjustment is None


def test_currencies_are_kept_only_if_they_differ():
    assert list(load_bars(quoted(A="GBp", B="gbp")).info["currency"]) == ["GBp", "GBP"]
    assert load_bars(quoted(A="USD", B="usd ")).info.empty
    assert load_bars(quoted(A="USD", B="JPY"), assets=["A"]).info.empty


def test_the_currencies_of_the_prices_and_of_the_info_are_merged(tmp_path):
    (info := tmp_path / "info.csv").write_text("asset,sector,CURRENCY\nA,x,\nC,y,EUR\n")
    bars = load_bars(quoted(A="USD", B="JPY", C=None), info=info)
    assert list(bars.info["currency"]) == ["USD", "JPY", "EUR"]
    assert list(bars.info) == ["sector", "currency"]
    with pytest.raises(UserError, match="has C in EUR, but its prices are in JPY"):
        load_bars(quoted(A="USD", C="JPY"), info=info)
