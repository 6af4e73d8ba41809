import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import bars_of
from trl_trading.data import Planted, split


def exchange_hours(days):
    times = pd.date_range("2021-01-04", periods=24 * days, freq="h")
    return times[(times.day_of_week < 5) & (times.hour >= 9) & (times.hour < 16)]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (pd.bdate_range("2021-01-04", periods=101), 252),
        (pd.date_range("2021-01-04", periods=101), 365),
        (pd.date_range("2021-01-04", periods=101, freq="h"), 8760),
        (pd.date_range("2021-01-04", periods=3000, freq="h").delete([5, 900]), 8760),
        (exchange_hours(30), 7 * 252),
        (pd.date_range("2021-01-04", periods=50, freq="W"), 52),
        (pd.date_range("2021-01-01", periods=50, freq="MS"), 12),
    ],
)
def test_the_bar_rate_comes_from_the_data(times, expected):
    assert bars_of(np.ones(len(times)), times=times).bars_per_year == expected


def test_periods_begin_at_60_and_80_percent_or_at_the_given_times():
    bars = bars_of(np.ones(100))
    assert [(p.start, p.stop) for p in split(bars)] == [(0, 60), (60, 80), (80, 100)]
    periods = split(bars, "2021-01-14", "2021-01-24")
    assert [(p.start, p.stop) for p in periods] == [(0, 10), (10, 20), (20, 100)]
    assert {p.fit for p in periods} == {range(10)}


@pytest.mark.parametrize("times", [("2021-02-01", "2021-01-20"), (None, "2030-01-01"), ("x", None)])
def test_impossible_periods_are_refused(times):
    with pytest.raises(tt.UserError, match="valid_start"):
        split(bars_of(np.ones(100)), *times)


@pytest.mark.parametrize("strength", [0.001, 0.0])
def test_the_planted_market_has_the_stated_law(strength):
    bars = Planted(bars=200_000, strength=strength).load()
    signal, close = bars.array("signal")[:, 0], bars.array("close")[:, 0]
    returns = close[1:] / close[:-1] - 1
    # The slope's standard error is 0.01 / sqrt(200,000) = 0.00002.
    assert np.polyfit(signal[:-1], returns, 1)[0] == pytest.approx(strength, abs=1e-4)
    assert np.corrcoef(signal[:-1], signal[1:])[0, 1] == pytest.approx(0.9, abs=0.005)
    assert (signal.std(), returns.std()) == pytest.approx((1, 0.01), rel=0.02)
    assert (bars.array("open")[1:, 0] == close[:-1]).all()
