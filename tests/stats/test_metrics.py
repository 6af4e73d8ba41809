import json

import empyrical
import numpy as np
import pandas as pd
import pytest

from trl_trading.stats import round_trips, summarize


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


@pytest.mark.parametrize("cash", [0.0, 0.0002])
def test_the_figures_agree_with_empyrical(cash):
    market, own = np.random.default_rng(0).standard_t(4, (2, 700)) * 0.01 + 0.0005
    returns = 0.6 * market + 0.5 * own
    equity, held = (100 * np.cumprod([1, *(1 + r)]) for r in (returns, market))
    alpha, beta = empyrical.alpha_beta(returns, market, cash, annualization=1)
    expected = {
        "total_return": empyrical.cum_returns_final(returns),
        "annual_return": empyrical.annual_return(returns),
        "volatility": empyrical.annual_volatility(returns),
        "sharpe": empyrical.sharpe_ratio(returns, cash),
        "sortino": empyrical.sortino_ratio(returns, cash),
        "max_drawdown": -empyrical.max_drawdown(returns),
        "calmar": empyrical.calmar_ratio(returns),
        "alpha": 252 * alpha,  # ours does not compound
        "beta": beta,
    }
    figures = summarize(equity, 252, cash_returns=cash, market=held)
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_round_trips_on_paper():
    # A: long 10 from 100 to 110, less costs of 1 and 2, makes 97. The same fill goes short 5, and
    # covering at 120 loses 50 and costs of 1 and 1. B: bought at 10 and 12, sold at 13, makes 4.
    rows = [
        ("A", 0, 10, 1000, 1),
        ("B", 1, 1, 10, 0),
        ("B", 2, 1, 12, 0),
        ("A", 3, -15, 1650, 3),
        ("A", 4, 5, 600, 1),
        ("B", 6, -2, 26, 0),
    ]
    fills = pd.DataFrame(rows, columns=["asset", "step", "quantity", "value", "cost"])
    fills["asset"] = pd.factorize(fills["asset"])[0]
    assert round_trips(
        {name: column.to_numpy() for name, column in fills.items()}
    ) == pytest.approx(
        {
            "round_trips": 3,
            "win_rate": 2 / 3,
            "mean_profit": (97 - 52 + 4) / 3,
            "profit_factor": 101 / 52,
            "mean_bars_held": (3 + 1 + 5) / 3,
        }
    )
