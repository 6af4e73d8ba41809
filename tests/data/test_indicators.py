import numpy as np
import pandas as pd
import pytest
from stockstats import wrap

import trl_trading as tt
from tests.helpers import bars_of, random_frame
from trl_trading.data.indicators import indicator, turbulence

NAMES = ["macd", "boll_ub", "boll_lb", "rsi_30", "cci_30", "dx_30", "close_30_sma", "close_60_sma"]


@pytest.mark.parametrize("name", [*NAMES, "atr_14"])
def test_indicators_agree_with_stockstats_on_each_assets_own_bars(name):
    table = random_frame(bars=200, holes=True)
    bars = tt.load_bars(table)
    ours = pd.DataFrame(indicator(bars, name), bars.times, bars.assets)
    for asset, rows in table.dropna().groupby("asset"):
        theirs = wrap(rows[["open", "high", "low", "close", "volume"]].reset_index(drop=True))[name]
        first = 29 if name == "cci_30" else 1  # they say 0 before there are enough bars; we, NaN
        assert ours[asset][rows["time"]][first:].tolist() == pytest.approx(theirs[first:].tolist())


def test_volatility_is_the_deviation_of_log_returns():
    # Log returns of 0.1 and -0.1 have a sample deviation of sqrt(0.02).
    bars = bars_of(np.exp([0, 0.1, 0]))
    assert indicator(bars, "volatility_2")[-1, 0] == pytest.approx(0.02**0.5)


@pytest.mark.parametrize("name", NAMES)
def test_scale_free_indicators_ignore_the_price_level(name):
    table = random_frame()
    dearer = table.assign(**{c: table[c] * 1000 for c in ("open", "high", "low", "close")})
    a, b = (indicator(tt.load_bars(each), name, scale_free=True) for each in (table, dearer))
    np.testing.assert_allclose(a, b, atol=1e-8)


def test_turbulence_is_the_squared_mahalanobis_distance():
    bars = tt.load_bars(random_frame(bars=60))
    returns = bars["close"].pct_change()
    expected = [np.nan] * 21
    for row in range(21, 60):
        past = returns.iloc[row - 20 : row]
        deviation = returns.iloc[row] - past.mean()
        expected.append(deviation @ np.linalg.solve(past.cov(), deviation))
    np.testing.assert_allclose(turbulence(bars, 20), expected)
