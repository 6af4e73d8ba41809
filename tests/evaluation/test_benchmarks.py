"""Alpha against several benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import bars_of
from trl_trading import strategies
from trl_trading.data.readers.series import factor_returns, read_factors
from trl_trading.stats.significance import alpha_test, bootstrap_estimates


def test_alpha_and_its_error_are_those_of_least_squares():
    rng = np.random.default_rng(0)
    factors = rng.normal(0.001, 0.01, (2000, 3))
    own = 0.0005 + factors @ [0.5, -1, 0] + rng.normal(0, 0.005, 2000)
    design = np.column_stack([np.ones(2000), factors])
    fit, squares, *_ = np.linalg.lstsq(design, own)
    error = (squares[0] / 1996 * np.linalg.inv(design.T @ design)[0, 0]) ** 0.5
    for columns in factors, np.column_stack([factors, factors[:, 0], np.zeros(2000)]):
        _, alpha = bootstrap_estimates(own, columns)
        assert alpha.value == pytest.approx(fit[0]) and error * 0.95 < alpha.error < error * 1.4
    found = alpha_test(own, factors[:, 0], 252, factors=dict(zip("abc", factors.T, strict=True)))
    assert list(found.exposures.values()) == pytest.approx(fit[1:])
    assert found.verdict == "edge" and "exposure to a, b and c" in found.sentence


@pytest.mark.parametrize(("share", "explains"), [(0.4, False), (0.9, True)])
def test_a_benchmark_explains_an_edge_only_if_it_takes_most_of_it(share, explains):
    # The edge is 2.3 standard errors, of which `share` is the factor's premium.
    draws = np.random.default_rng(0).normal(size=(2500, 3))
    market, factor, own = 0.5 * np.linalg.qr(draws - draws.mean(0))[0].T  # deviations of 0.01
    edge = 2.3 * 0.01 / 50
    factors = {"buy_and_hold": market, "value": factor + share * edge / 0.2}
    found = alpha_test(own + 0.2 * factor + edge, market, 252, factors=factors)
    assert found.verdict != "edge" and "buy-and-hold alone" in found.sentence
    assert ("mostly explained by its exposure to value" in found.sentence) == explains


@pytest.fixture(scope="module")
def trending():
    rng = np.random.default_rng(0)
    drift = 0.002 * rng.choice([-1, 1], (5, 6)).repeat(400, 0)
    close = np.cumprod(1 + drift + rng.normal(0, 0.01, drift.shape), 0)
    return bars_of(dict(zip("ABCDEF", close.T, strict=True)))


def imitation(bars):
    noise = np.sin(np.arange(len(bars))[:, None] / 9 * np.arange(1, 7))
    return strategies.trend().weights(bars) * (1 + 0.5 * noise)


@pytest.mark.slow
def test_an_imitation_of_trend_beats_buy_and_hold_and_not_trend(trending, tmp_path):
    terms = ("env.short=true", "env.fee=0", "audit=false", "baselines=[]")
    assert tt.backtest(imitation, *terms, bars=trending).verdict.verdict == "edge"
    both = ("benchmark=[buy_and_hold,trend]", f"out={tmp_path}")
    found = tt.backtest(imitation, *terms, *both, bars=trending).verdict
    assert found.verdict == "no_evidence" and found.exposures["trend"] == pytest.approx(1, abs=0.05)
    assert "buy-and-hold and trend" in found.sentence and "its exposure to trend." in found.sentence
    assert tt.load_result(tmp_path).verdict == found


@pytest.mark.slow
def test_a_file_of_factors_is_a_benchmark(trending, tmp_path):
    terms = ("env.short=true", "env.fee=0", "audit=false", "baselines=[trend]")
    trend = tt.backtest(imitation, *terms, bars=trending).equity["trend"].pct_change()
    trend.to_frame("TSMOM").assign(RF=0.0001).to_csv(file := tmp_path / "factors.csv")
    found = tt.backtest(imitation, *terms, f"benchmark={file}", bars=trending).verdict
    assert found.verdict == "no_evidence" and list(found.exposures) == ["TSMOM"]
    trend[:500].to_frame("TSMOM").to_csv(file)
    with pytest.raises(tt.UserError, match="ends at 2023-01-25"):
        tt.backtest(imitation, *terms, f"benchmark={file}", bars=trending)


def test_daily_factors_compound_over_longer_bars(tmp_path):
    days = pd.date_range("2021-01-04", periods=21, name="date")
    pd.Series([0.0] * 7 + [0.01, 0.01] + [0.0] * 11 + [0.05], days, name="f").to_csv(
        tmp_path / "f.csv"
    )
    weekly = bars_of([1, 1, 1], freq="7D")
    found = factor_returns(read_factors(str(tmp_path / "f.csv")), weekly, slice(0, 3), "f.csv")
    assert found["f"].tolist() == pytest.approx([0.0201, 0.05])
    Path(tmp_path / "f.csv").write_text("date,f\n2021-01-04,1.5\n2021-01-05,0.3\n")
    with pytest.raises(tt.UserError, match="not clearly all fractions or all percent"):
        read_factors(str(tmp_path / "f.csv"))
