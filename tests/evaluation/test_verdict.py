import json

import numpy as np
import pytest

import trl_trading as tt
from benchmarks.calibration import FLAWS, MARKETS, verdicts
from tests.helpers import account, bars_of, random_bars, scripted, trade
from trl_trading.evaluation import comparison, evaluate
from trl_trading.reporting.pages import backtest_report
from trl_trading.reporting.sentences import result_sentences, stress_sentences
from trl_trading.stats.significance import alpha_test

RETURNS = np.random.default_rng(0).normal(0, 0.01, 300)


def market(drift=0.0):
    return bars_of(100 * np.cumprod([1, *(1 + drift + RETURNS)]))


@pytest.mark.slow
@pytest.mark.parametrize(("errors", "least", "most"), [(0, 0, 0.07), (3, 0.8, 1)])
@pytest.mark.parametrize(
    "make_market",
    [pytest.param(m, marks=[pytest.mark.thorough] * (n > 0)) for n, m in enumerate(MARKETS)],
)
def test_the_verdict_on_a_sweep_is_calibrated(monkeypatch, make_market, errors, least, most):
    # These take most of the time, and the verdict does not rest on them.
    monkeypatch.setattr(comparison, "spa_test", lambda gains: None)
    monkeypatch.setattr(comparison, "pbo", lambda returns: None)
    assert least <= verdicts(errors, make_market, sweeps=200)["edge"] / 200 <= most


@pytest.mark.slow
@pytest.mark.parametrize("add_flaw", FLAWS)
@pytest.mark.thorough_variants
def test_a_rule_that_exploits_a_flaw_of_the_prices_seldom_gets_an_edge(add_flaw):
    assert verdicts(0, add_flaw, sweeps=100)["edge"] <= 7


@pytest.mark.parametrize(
    ("drift", "weight", "terms"),
    [
        (0.0, 0.0, {"cash_rate": 0.05}),
        (-0.004, 0.0, {}),
        (-0.004, 0.1, {}),
        (0.004, 2.0, {"leverage": 2}),
        (0.004, 2.0, {"leverage": 2, "cash_rate": 0.05}),
    ],
)
def test_neither_cash_nor_leverage_is_an_edge(drift, weight, terms):
    result = trade(market(drift), [weight] * 300, **terms)
    assert result.equity["agent"].iloc[-1] > result.equity["buy_and_hold"].iloc[-1]
    assert tt.verdict(result).verdict == "no_evidence"
    assert ("in disguise" if weight else "never traded") in " ".join(result_sentences(result))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("weight", "rate"), [(2.0, 0.0), (2.0, 0.05), (0.5, 0.0)])
def test_a_fixed_holding_of_buy_and_hold_is_neither_better_nor_worse(seed, weight, rate):
    bars = random_bars(seed=seed, bars=200, volatility=0.01)
    result = trade(bars, [weight / 3], leverage=2, fee=0.001, cash_rate=rate, loan_rate=rate)
    assert "just as a holding of buy-and-hold" in str(tt.verdict(result))


@pytest.mark.parametrize("seed", range(4))
def test_nor_is_a_leverage_that_is_kept_up_at_the_next_open(seed):
    bars = random_bars(seed=seed, bars=200, assets=1, volatility=0.005)
    free, paid = (
        trade(bars, [2.0] * 199, leverage=3, cash_rate=0.05, loan_rate=rate) for rate in (0, 0.05)
    )
    for result in free, paid:
        assert "just as a holding of buy-and-hold" in str(result.verdict)
        assert result.metrics["alpha"]["agent"] == pytest.approx(result.verdict.edge)
        assert result.stress["extra_fee"] is None
    late = paid.stress["edge_one_bar_later"]
    assert free.stress["edge_one_bar_later"] == pytest.approx(late, abs=0.002)


@pytest.mark.slow
def test_buying_more_the_lower_the_price_is_seldom_taken_for_an_edge():
    # On a random walk, a plain test of alpha finds an edge in this over a third of the time.
    found = 0
    for returns in np.random.default_rng(0).normal(0, 0.01, (100, 500)):
        exposure = 0.5 - np.append(0, returns.cumsum()[:-1])
        found += alpha_test(exposure * returns, returns, 252).verdict == "edge"
    assert found <= 7


@pytest.mark.parametrize(("sign", "expected"), [(1, "edge"), (-1, "worse")])
def test_knowing_the_next_return_is_told_from_luck(sign, expected):
    result = trade(market(), (sign * RETURNS > 0).astype(float), fill="close")
    # Half of each absolute return, whose mean is 0.01 * sqrt(2 / pi).
    assert result.verdict.edge == pytest.approx(sign * 365 * 0.00399, rel=0.1)
    assert result.verdict.verdict == expected
    assert result.stress["random"]["beaten"] == (19 if sign > 0 else 0)


def test_it_says_how_much_more_data_it_would_take():
    # Four years that show one standard error need (1.645 + 0.842)^2 times as long: 24.7 years.
    own, index = np.random.default_rng(0).normal(0, 0.01, (2, 1008))
    found = alpha_test(own - own.mean() + 0.01 / 1008**0.5, index - index.mean(), 252)
    assert found.verdict == "no_evidence" and found.years_needed == pytest.approx(24.7, rel=0.2)
    assert f"about {found.years_needed - 4:.0f} years of further data" in str(found)


@pytest.mark.parametrize(
    ("close", "weight"),
    [([1.0] * 40, 0), ([1.0] * 40, 1), ([100, 100, *[250] * 40], -1), ([1, 2, 3], 1), ([1, 2], 1)],
    ids=["cash", "flat", "ruined", "three bars", "two bars"],
)
def test_odd_accounts_have_defined_figures_and_a_report(tmp_path, close, weight):
    result = trade(bars_of(close), [weight], short=True, fee=0.001)
    result.save(tmp_path)
    for name in "metrics", "verdict", "stress":
        json.loads((tmp_path / f"{name}.json").read_text(), parse_constant=pytest.fail)
    assert result.verdict.verdict != "edge"
    assert "n/a" not in " ".join([*result_sentences(result), *stress_sentences(result)])
    backtest_report("Odd", result).write(tmp_path / "report.html")


def test_a_period_that_the_policy_was_chosen_on_has_no_verdict():
    env = account(market())
    with pytest.raises(tt.UserError, match="selected on this period"):
        tt.verdict(evaluate(scripted(env, [1.0]), env, judged=False))
