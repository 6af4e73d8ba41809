"""Exposure limits and volatility scaling, on paper and against a plain projection."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck

import trl_trading as tt
from tests import own_parts
from tests.helpers import account, bars_of, fills, frame, random_bars, steps, trade, with_desk_data
from trl_trading.envs import Risk, Shares, Weights
from trl_trading.transforms import ExposureLimits, TurnoverCap, VolatilityScaling
from trl_trading.transforms.projection import project

SECTORS = pd.DataFrame({"sector": list("xxyy")}, list("ABCD"))
FLAT = bars_of(dict.fromkeys("ABCD", [10.0] * 4)).replace(info=SECTORS)


def dykstra(wanted, loadings, limits, low, high, gross):
    """Project on each set in turn, with Dykstra's corrections, until nothing moves."""

    def slab(row, limit):
        return lambda x: x - row * (row @ x - np.clip(row @ x, -limit, limit)) / (row @ row or 1)

    def ball(x):
        sizes = np.sort(abs(x))[::-1]
        cut = max(((sizes.cumsum() - gross) / np.arange(1, len(x) + 1)).max(), 0)
        return np.sign(x) * (abs(x) - cut).clip(min=0)

    sets = [*map(slab, loadings, limits), ball, lambda x: x.clip(low, high)]
    x, corrections = wanted, np.zeros((len(sets), len(wanted)))
    while True:
        before = corrections.copy()
        for index, nearest in enumerate(sets):
            x, moved = nearest(x + corrections[index]), x + corrections[index]
            corrections[index] = moved - x
        if abs(corrections - before).max() < 1e-9:
            return x


def problem(seed, assets=6):
    rng = np.random.default_rng(seed)
    groups = np.eye(2)[np.arange(assets) % 2].T
    loadings = np.vstack([rng.normal(1, 0.7, assets), np.ones(assets), groups])
    bounds = np.outer([-1, 1], np.full(assets, rng.choice([0.15, 1])))
    limits, gross = rng.choice([0, 0.1, 0.3, 9], 4), rng.choice([0.5, 3])
    return rng.normal(0, 0.3, assets), loadings, limits, bounds, gross


@given(st.integers(0, 10_000))
def test_the_projection_is_the_nearest_allowed_book(seed):
    wanted, loadings, limits, bounds, gross = problem(seed)
    tensors = (torch.tensor(each)[None] for each in (wanted, wanted < 9, loadings))
    found = project(*tensors, limits, bounds, gross).weights[0]
    np.testing.assert_allclose(found, dykstra(wanted, loadings, limits, *bounds, gross), atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_gradients_pass_through_the_projection(seed):
    wanted, loadings, *rest = problem(seed)
    wanted[0] /= 20
    movable, rows = torch.arange(6)[None] > 0, torch.tensor(loadings)[None]
    inputs = torch.tensor(wanted)[None].requires_grad_()
    assert gradcheck(lambda w: project(w, movable, rows, *rest).weights, inputs, atol=1e-4)


@pytest.mark.parametrize(
    ("scheme", "action"),
    [
        (Weights(), [0.4, 0, 0.1, -0.1]),
        (own_parts.Averaged(), [0.4, 0, 0.1, -0.1]),
        (Shares(max_shares=100), [0.4, 0, 0.1, -0.1]),
    ],
)
def test_a_sector_is_hedged_and_the_other_is_left_alone(scheme, action):
    # Sector x is 0.4 long and may be 0.1, so each of its two stocks gives up 0.15.
    limits = ExposureLimits(max_group={"sector": 0.1})
    result = trade(FLAT, [action], limits, scheme=scheme, short=True, lot_size=0.01)
    found = result.trades.set_index("asset").sort_index()
    assert found["quantity"].tolist() == pytest.approx([25, -15, 10, -10], abs=0.011)
    assert found["reason"].tolist()[2:] == ["order", "order"]
    assert set(found["reason"][:2]) <= {"max_group", "lot_size"}


def test_a_position_that_cannot_be_traded_counts_and_is_hedged_by_the_others():
    bars = bars_of({"A": [10, 10, np.nan, np.nan], "B": [10] * 4, "C": [10] * 4})
    result = trade(bars, [[0.3, -0.3, 0], None, [0, 0, 0]], ExposureLimits(0), short=True)
    assert result.weights.iloc[-1].tolist() == pytest.approx([0.3, -0.15, -0.15])
    assert result.trades["reason"].tolist() == ["order", "order", "max_net", "max_net"]


def test_a_limit_that_cannot_be_met_is_approached():
    bars = bars_of({"A": [10, np.nan, np.nan], "B": [10] * 3})
    options = {"holdings": {"A": 50}, "cash": 500, "scheme": Weights(max_weight=0.2)}
    result = trade(bars, [None, [0, 0.1]], ExposureLimits(0), short=True, **options)
    assert result.weights.iloc[-1].tolist() == pytest.approx([0.5, -0.2])


def test_an_actions_file_is_limited_on_its_rows_and_trades_on_no_other(cli):
    frame({"A": [10, 10, 12, 15], "B": [10] * 4}).to_csv("prices.csv", index=False)
    Path("mine.csv").write_text("time,A,B\n2021-01-04,0.6,0.2\n")
    typed = ("actions=mine.csv", "data.path=prices.csv", "env.cash=1000", "env.fee=0")
    cli("backtest", *typed, "env.short=true", "env.max_net=0", "out=o")
    assert fills(tt.load_result("o")) == [(1, -20, 10, "max_net"), (1, 20, 10, "max_net")]


@pytest.mark.parametrize("scheme", [Weights(), Risk(volatility_bars=5)])
def test_limits_hold_after_other_overlays_on_every_decision(scheme):
    bars = with_desk_data(random_bars(bars=80, assets=6), universe=False)
    limits = ExposureLimits(0.05, 0.02, {"sector": 0.1}, beta_bars=30)
    overlays = limits, TurnoverCap(0.5), VolatilityScaling(0.1)
    env = account(bars, *overlays, scheme=scheme, short=True, leverage=3, fill="close")
    after = steps(env, np.random.default_rng(0).uniform(-1, 1, (79, 6)).tolist())
    close, returns = bars["close"], bars["close"].pct_change()
    weights = (after["next", "position"] / after["equity"]).numpy() * close[:-1]
    market = returns.mean(axis=1)
    betas = returns.rolling(30, 20).cov(market).div(market.rolling(30, 20).var(), axis=0).fillna(1)
    exposures = weights.sum(axis=1), (weights * betas).sum(axis=1), weights.iloc[:, ::2].sum(axis=1)
    assert [each.abs().max() for each in exposures] == pytest.approx([0.05, 0.02, 0.1])


@pytest.mark.parametrize(("leverage", "weight"), [(5, 2.0), (1.5, 1.5)])
def test_the_book_is_scaled_up_to_its_volatility_within_the_leverage(leverage, weight):
    # The price moves by 1% on each of 365 days a year. Twice that volatility takes a weight of 2.
    bars = bars_of(100 * np.cumprod([1, *[1.01, 0.99] * 12]))
    scaling = VolatilityScaling(0.02 * 365**0.5)
    after = steps(account(bars, scaling, leverage=leverage, fill="close"), [0.1] * 22)
    found = (after["next", "position"] / after["equity"])[:, 0].numpy() * bars["close"]["A"][:22]
    assert found.tolist() == pytest.approx([0.1] * 20 + [weight] * 2)


@pytest.mark.slow
def test_pathwise_learns_through_the_constraints():
    typed = "data=planted data.num_assets=4 data.bars=3000 data.strength=0.005 loss=pathwise"
    limits = "env.short=true env.max_net=0 env.target_volatility=0.3 env.num_envs=16 env.fee=0"
    config = tt.compose(*typed.split(), *limits.split(), "policy=eiie", "loss.horizon=4")
    torch.manual_seed(0)
    env = tt.make_env(config)
    policy = tt.training.Trainer(tt.make_learner(config, env), env, frames=3000).run()
    result = tt.evaluation.evaluate(policy, env, tt.data.split(env.bars).test)
    assert result.verdict.verdict == "edge" and abs(result.metrics["net_exposure"]["agent"]) < 0.01
