"""The risk model, and the whole lots that track a portfolio under it."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import account, bars_of, random_bars, steps, trade
from trl_trading.data import Slow
from trl_trading.data.risk import Correlations, decorrelated
from trl_trading.transforms import Columns, RiskModel, TrackingLots

MARKET = Slow(bars=3000, num_assets=6, correlation=0.0, groups=2, within_groups=0.7)
SAME_GROUP = np.add.outer(range(6), range(6)) % 2 == 0


def test_it_finds_the_correlations_and_shrinks_them():
    found = Correlations(MARKET.load(), shrinkage=0.5, age=1000).at(2999)
    assert found == pytest.approx(np.where(np.eye(6), 1, 0.35 * SAME_GROUP), abs=0.05)


def test_assets_that_move_together_count_as_fewer_bets():
    # Three assets with a correlation of 1, shrunk to 0.5, each get 1 / (1 + 2 * 0.5) of a bet.
    one, other = np.random.default_rng(0).normal(0, 0.01, (2, 6000)).cumsum(1)
    bars = bars_of({name: np.exp(other if name == "D" else one) for name in "ABCD"})
    sizes = decorrelated(np.ones((6000, 4)), bars, 0.5, age=3000)[-1]
    assert sizes / sizes[3] == pytest.approx([0.5, 0.5, 0.5, 1], abs=0.03)


@pytest.mark.parametrize("rows", [70, 88, 89, 200])
def test_later_bars_change_nothing(rows):
    bars = random_bars(bars=300, holes=True)
    whole, early = (decorrelated(b.array("extra"), b, 0.6) for b in (bars, bars.head(rows)))
    np.testing.assert_allclose(early, whole[:rows])


def test_a_policy_sees_what_a_strategy_gets():
    bars = random_bars(bars=100)
    seen = steps(account(bars, Columns(["extra"]), RiskModel(0.3, 20)), [0.0] * 99)[
        "next", "columns"
    ]
    expected = decorrelated(bars.array("extra"), bars, 0.3, 20)[-1]
    assert seen[-1].flatten().tolist() == pytest.approx(expected, rel=1e-5)


def twins(prices, rows=400):
    """Assets that nearly move as one, and end at these prices."""
    moves = np.random.default_rng(0).normal(
        0, [0.01] + [0.001] * len(prices), (rows, 1 + len(prices))
    )
    paths = (moves[:, :1] + moves[:, 1:]).cumsum(0)
    paths[-3:] = paths[-4]
    return bars_of(dict(zip("ABC", (np.exp(paths - paths[-1]) * prices).T, strict=False)))


def test_a_lot_that_is_too_large_is_made_up_for_by_its_twin():
    # 300 of A is under half a lot. With a correlation of 0.75, B takes 225 of it: 4 lots of 50.
    bars, actions = twins([1000, 50]), [None] * 397 + [[0.3, 0.3]]
    assert trade(bars, actions, lot_size=1).trades["quantity"].tolist() == [6]
    tracked = trade(bars, actions, TrackingLots(), lot_size=1).trades
    assert tracked["asset"].tolist() == ["B"] and tracked["quantity"][0] in (10, 11)


def test_no_other_lots_track_better():
    prices, target = np.array([310, 140, 95]), np.array([0.4, 0.25, 0.2])
    result = trade(twins(prices), [None] * 397 + [target.tolist()], TrackingLots(), lot_size=1)
    found = result.trades.set_index("asset")["quantity"].reindex(list("ABC"), fill_value=0)

    def variance(lots):
        miss = np.array(lots) * prices / 1000 - target
        return miss @ (0.75 + 0.25 * np.eye(3)) @ miss

    assert tuple(found) == min(product(range(4), range(8), range(11)), key=variance)


def test_a_result_in_lots_says_what_the_capital_can_hold(cli):
    twins([900, 50, 20], 200).to_frame().to_csv("p.csv", index=False)
    words = ["backtest", "strategy=equal_weight", "data.path=p.csv", "env.cash=1000"]
    said = cli(*words, "env.lot_size=1", "env.rounding=tracking", "out=lots")
    cli(*words, "env.lot_size=0", "out=fractions")
    both = pd.concat([tt.load_result(o).equity["agent"] for o in ("lots", "fractions")], axis=1)
    expected = both.pct_change().corr().iloc[0, 1]
    found = tt.load_result("lots").metrics.loc["agent", "fractional_correlation"]
    assert found == pytest.approx(expected) and "Too large to hold on most bars: A." in said
    assert "Set env.lot_size=1" in cli(*words, "env.rounding=tracking", status=2)


def test_it_nearly_reaches_the_optimum_of_the_correlated_market():
    # Each of three groups of ten has the eigenvalues 7.3, once, and 0.3, nine times.
    market = Slow(bars=6000, correlation=0.01, groups=3, within_groups=0.7)
    optimum, alone = 0.01 * (261 * np.array([3 * (1 / 7.3 + 9 / 0.3), 30])) ** 0.5
    bars = market.load()
    signal, moves = bars.array("signal"), bars["close"].pct_change().shift(-1) / market.volatilities

    def sharpe(risks):  # with the expected profit, since the real one is mostly noise
        profit, expected = ((risks * each)[600:-1].sum(axis=1) for each in (moves, 0.01 * signal))
        return expected.mean() / profit.std() * 261**0.5

    assert sharpe(signal) == pytest.approx(alone, rel=0.1)
    assert 0.9 * optimum < sharpe(np.nan_to_num(decorrelated(signal, bars, 0.6))) < 1.02 * optimum
