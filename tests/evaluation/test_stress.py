"""Stress figures come from one back-test. Here each is checked by running what it predicts."""

import numpy as np
import pytest

from tests.helpers import bars_of, random_bars, trade
from trl_trading.envs import Brackets
from trl_trading.reporting.sentences import stress_sentences

RNG = np.random.default_rng(0)
RETURNS = RNG.normal(0, 0.002, 500)
ACTIONS = (RETURNS + RNG.normal(0, 0.004, 500) > 0) / 2
BARS = bars_of(100 * np.cumprod([1, *(1 + RETURNS)]), volume=[1e6] * 501)


def run(actions=ACTIONS, **terms):
    return trade(BARS, actions, fill="close", **terms)


def edge(result):
    return result.metrics["alpha"]["agent"]


@pytest.fixture(scope="module")
def found():
    return run(fee=0.0001)


def test_the_edge_vanishes_at_the_break_even_fee(found):
    assert abs(edge(run(fee=found.stress["break_even_fee"]))) < 0.01 * edge(found)


def test_one_bar_later_is_the_same_decisions_a_bar_later(found):
    late = edge(run([0.0, *ACTIONS], fee=0.0001))
    assert found.stress["edge_one_bar_later"] == pytest.approx(late, abs=0.01 * edge(found))


def test_impact_eats_the_edge_at_the_break_even_capital():
    small = run(impact=0.01)
    large = run(impact=0.01, cash=small.stress["break_even_capital"])
    assert abs(edge(large)) < 0.05 * edge(small)


def test_the_years_and_the_regimes_add_up(found):
    years, regimes = found.stress["by_year"], found.stress["by_volatility"]
    assert {year: row["bars"] for year, row in years.items()} == {"2021": 361, "2022": 139}
    growth = np.prod([1 + row["agent"] for row in years.values()])
    assert 1000 * growth == pytest.approx(found.equity["agent"].iloc[-1])
    assert [row["bars"] for row in regimes.values()] == [160, 160, 160]


def test_random_policies_match_the_agents_turnover_and_exposure(found):
    for name in "turnover", "exposure":
        own = found.metrics[name]["agent"]
        assert found.stress["random"]["median"][name] == pytest.approx(own, rel=0.03)


def test_trades_within_a_bar_are_not_said_to_be_matched():
    result = trade(random_bars(), [2] * 119, scheme=Brackets(stops=(0.001,), takes=(0.001,)))
    assert "no fair match" in stress_sentences(result)[0]
