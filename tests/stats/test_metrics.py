import json

import numpy as np
import pytest

from trl_trading.stats import summarize


def test_steady_losses_score_badly():
    # Returns are -1/10, -1/9 and -1/8: mean -0.112037, deviation 0.012526.
    figures = summarize(np.array([1000.0, 900, 800, 700]), 252)
    assert figures["total_return"] == pytest.approx(-0.3)
    assert figures["max_drawdown"] == pytest.approx(0.3)
    assert figures["sharpe"] == pytest.approx(-0.112037 / 0.012526 * 252**0.5, rel=1e-4)
    assert figures["volatility"] == pytest.approx(0.012526 * 252**0.5, rel=1e-4)


def test_yearly_figures():
    # Two years of four bars: 21% in all is 10% a year. Trading all equity twice is once a year.
    equity = np.array([100.0, 100, 100, 100, 110, 110, 110, 110, 121])
    figures = summarize(equity, 4, traded=np.array([100.0, 0, 0, 0, 110, 0, 0, 0]))
    assert (figures["annual_return"], figures["turnover"]) == pytest.approx((0.1, 1))


@pytest.mark.parametrize("equity", [[5, 5, 5], [5, 6], [5, -1, -1], [5, 0, 0], [1, 1e9]])
def test_odd_curves_give_numbers_or_none(equity):
    json.dumps(summarize(np.array(equity, dtype=float), 525_600), allow_nan=False)


def test_cash_has_no_sharpe_ratio():
    figures = summarize(1.0001 ** np.arange(30), 252, cash_returns=0.0001)
    assert (figures["sharpe"], figures["max_drawdown"]) == (None, 0)
