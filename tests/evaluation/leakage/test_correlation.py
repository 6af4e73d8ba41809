"""Columns are held against later returns: by rank, by asset, by subset and at every horizon."""

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import SHARED, needs_shared
from trl_trading.data import Bars
from trl_trading.data.synthetic import Planted
from trl_trading.experiment.config import Config
from trl_trading.experiment.experiment import Experiment
from trl_trading.tasks.trading.audit import audit_findings

CONFIG = Config.of(tt.compose("data.features=[tip]"))
TIMES = pd.bdate_range("2015-01-01", periods=900)
RNG = np.random.default_rng(0)
# Thirty assets with fat tails and a common factor.
MOVES = 0.01 * (RNG.standard_t(4, (900, 30)) + RNG.standard_t(4, (900, 1)))
WIDE = pd.DataFrame(100 * np.exp(MOVES.cumsum(0)), TIMES, [f"S{i}" for i in range(30)])
CLOSE = WIDE.iloc[:, :2]
NOISE = pd.DataFrame(RNG.normal(0, 0.02, WIDE.shape), TIMES, WIDE.columns)


def found(tip, close=CLOSE):
    fields = {"close": close.to_numpy(), "tip": np.broadcast_to(tip, close.shape)}
    return audit_findings(
        Experiment(CONFIG).replace(bars=Bars(close.index, close.columns, fields)), 0
    )


def forward(bars, close=CLOSE):
    return close.shift(-bars) / close - 1


def only(rows, values, rest=NOISE.iloc[:, :2]):
    return np.where(np.asarray(rows)[:, None], values, rest)


def centred(bars):
    return CLOSE.rolling(bars, center=True).mean()


ROW = np.arange(900)
LEAKS = {
    "one outlier": (only(ROW != 7, forward(1), -999), "+1.00 with the next bar's return"),
    "many outliers": (only(ROW % 3 > 0, forward(1), -999), "the next bar's return"),
    "stretched": (np.exp(300 * forward(1)), "+1.00 with the next bar's return"),
    "fridays": (only(TIMES.day_of_week == 4, forward(1)), "on Fridays it has"),
    "month ends": (only(TIMES.is_month_end, forward(1)), "on the last bar of each month"),
    "the last fifth": (only(ROW >= 720, forward(1)), f"to {TIMES[-1].date()} it has"),
    "among a filler": (only(RNG.random(900) < 0.05, forward(1), 0), "a value of its own"),
    "40 bars": (forward(40), "+1.00 with the return over the next 40 bars"),
    "200 bars": (forward(200), "the return 200 bars ahead"),
    "5 bars on fridays": (only(TIMES.day_of_week == 4, -forward(5)), "-1.00 with the return over"),
    "the fifth bar": (forward(1).shift(-4), "+1.00 with the return 5 bars ahead"),
    "a later week": (forward(5).shift(-2), "+1.00 with the return from 3 to 7 bars ahead"),
    "a later close": (CLOSE.shift(-10), "its ratio to the close"),
    "a rescaled close": (np.log(CLOSE.shift(-1)) - 4.6, "+1.00 with the next bar's return"),
    "a centred mean": (centred(21), "the return over the next 10 bars"),
    "a gap to a centred mean": (centred(11) / CLOSE - 1, "the return over the next 5 bars"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_found_and_described(name):
    tip, words = LEAKS[name]
    (finding,) = found(tip)
    assert finding.kind == "leak" and finding.message.startswith("The column 'tip' leaks")
    assert words in finding.message


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (forward(1, WIDE)["S17"], "for S17 it has"),
        (forward(20, WIDE)["S17"], "for S17 it has a correlation of +1.00 with the return over"),
        (forward(1, WIDE)["S17"].where(TIMES.day_of_week == 2, NOISE["S17"]), "S17 on Wednesdays"),
    ],
)
def test_a_leak_in_one_asset_of_thirty_is_found(values, words):
    (finding,) = found(NOISE.assign(S17=values), WIDE)
    assert finding.kind == "leak" and words in finding.message


def test_a_blurred_forward_return_gets_a_note():
    # Noise as large as the return leaves a correlation of 1 / sqrt(2).
    (finding,) = found(forward(10) + NOISE.iloc[:, :2] / 0.02 * forward(10).std())
    assert finding.kind == "note" and "the return over the next" in finding.message


HONEST = {
    "noise": NOISE.iloc[:, :2],
    "a random walk": NOISE.iloc[:, :2].cumsum(),
    "a constant": 1.0,
    "nothing": np.nan,
    "the last return": CLOSE.pct_change(),
    "momentum": CLOSE.pct_change(60),
    "a moving average": CLOSE.rolling(50).mean(),
    "volume": np.exp(20 * NOISE.iloc[:, :2]) * (1 + 100 * CLOSE.pct_change().abs()),
    "a rare flag": (CLOSE.pct_change().abs() > 0.06) * 1.0,
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_column_passes(name):
    assert found(HONEST[name]) == []


def test_a_yield_may_predict_the_cash_fund_that_earns_it():
    rate = 0.03 + NOISE["S0"].cumsum() / 100
    close = WIDE.iloc[:, :8].assign(bills=100 * (1 + rate.shift(fill_value=0) / 252).cumprod())
    assert found(rate.to_numpy()[:, None], close) == []


def test_a_planted_signal_passes_as_a_column_of_a_file():
    bars = Planted(bars=20_000).load()
    assert found(bars["signal"], bars["close"]) == []


@needs_shared
def test_the_carry_of_real_futures_passes():
    close, carry = (
        pd.read_csv(SHARED / "markets" / f"{name}.csv.gz", index_col=0, parse_dates=True)
        for name in ("futures", "futures_carry")
    )
    assert found(carry.reindex_like(close), close) == []
