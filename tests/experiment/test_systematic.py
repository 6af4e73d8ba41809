"""The parts of `preset=systematic` on paper, and the preset on markets with known answers."""

import numpy as np
import pandas as pd
import pytest
import torch

import trl_trading as tt
from benchmarks import slow
from benchmarks.common import job
from tests.helpers import account, bars_of, frame, random_frame, steps
from trl_trading import losses
from trl_trading.data import Slow
from trl_trading.losses.pathwise import PathwiseLoss
from trl_trading.policies import SharedMLP, Specs
from trl_trading.transforms import Columns, ScaledReturns

PRESET = ("preset=systematic", "members=1", "refit=false")


def test_spans_are_exponential_averages():
    table = random_frame(bars=30, assets=1)
    seen = steps(account(tt.load_bars(table), Columns(["extra"], spans=[1, 5])), [0.0] * 29)
    from_zero = pd.concat([pd.Series([0.0]), table["extra"]])
    expected = [from_zero.ewm(span=span, adjust=False).mean().iloc[-1] for span in (1, 5)]
    assert seen["next", "columns"][-1].flatten().tolist() == pytest.approx(expected, rel=1e-5)


def test_scaled_returns_are_alike_for_a_calm_asset_and_a_wild_one():
    moves = np.random.default_rng(0).normal(0, 1e-4, 300).cumsum()
    bars = bars_of({"calm": np.exp(moves * 10), "wild": 500 * np.exp(moves * 40)})
    calm, wild = ScaledReturns(relative=False).compute(bars)[-1]
    assert calm == pytest.approx(wild, rel=0.01) and abs(calm).max() > 0.5


def test_only_members_of_the_universe_count_in_the_cross_section():
    bars = tt.load_bars(random_frame(bars=30))
    bars = bars.with_fields({"universe_member": np.tile([1.0, 1.0, 0.0], (30, 1))})
    own, relative = ScaledReturns([1], 5).compute(bars)[-1].T
    assert relative == pytest.approx(own - own[:2].mean())


def test_a_shared_policy_weighs_the_spans_as_it_has_learnt():
    env = account(tt.load_bars(random_frame(assets=2)), Columns(["extra"], spans=[1, 4]))
    encoder = SharedMLP(Specs.of(env), hidden=())
    step = env.reset().set("columns", torch.tensor([1.0, 3, 10, 30]).view(1, 2, 2, 1))
    assert encoder(step).flatten().tolist() == [2, 20]
    torch.nn.init.constant_(encoder.speeds[0][1:], 10)
    assert encoder(step).flatten().tolist() == pytest.approx([3, 30])


def test_the_worst_window_has_its_weight():
    # Each account has a deviation of 1, so their Sharpe ratios are 2 and 0. Together: 1 over √2.
    returns = torch.tensor([[1.0, 3.0], [-1.0, 1.0]])
    utility = losses.Pathwise(objective="sharpe", worst_window=0.25).utility(None, returns)
    assert utility.item() == pytest.approx(0.75 / 2**0.5)


@pytest.mark.parametrize(("size", "miss"), [(0.01, 0), (0.01 * np.e, 1), (0.01 / np.e**2, 2)])
def test_the_volatility_penalty_is_the_squared_log_of_the_miss(size, miss):
    env = account(bars_of([10] * 400), Columns(["close"]))
    loss = losses.Pathwise(objective="sharpe", volatility=0.01 * 365.25**0.5).learner(env).loss
    assert isinstance(loss, PathwiseLoss)
    batch = steps(env, [0.0] * 2)[None]
    batch["next", "equity"] = 1000 * (1 + size * torch.tensor([[[1.0], [-1.0]]]).double())
    assert loss(batch)["loss_volatility"].item() == pytest.approx(0.02 * miss**2, abs=1e-4)


def test_the_slow_market_has_its_persistence_and_correlation():
    source = Slow(bars=5000, correlation=0.05, persistence=0.95)
    bars = source.load()
    signal, returns = bars.array("signal"), bars["close"].pct_change().to_numpy()
    for values, expected in (signal, 0.95), (returns / source.volatilities, 0.05):
        found = np.corrcoef(signal[:-1].ravel(), values[1:].ravel())[0, 1]
        assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_it_comes_close_to_the_best_rule_on_the_slow_market():
    with job(*PRESET, "data=slow") as run:
        assert slow.score(run.trainer.run(), run.trainer.env) > 0.8


def panel(kind, bars=2500, assets=12):
    """Closes with holidays and a late listing, whose returns follow from their own past."""
    rng = np.random.default_rng(0)
    returns = rng.normal(size=(bars, assets))
    for row in range(100, bars):
        week = returns[row - 5 : row].sum(0)
        returns[row] += {
            "trend": 0.006 * returns[row - 100 : row].sum(0),
            "reversal": -0.08 * (week - week.mean()),
            "noise": 0,
        }[kind]
    close = 100 * np.cumprod(1 + returns * np.geomspace(0.005, 0.02, assets), 0)
    close[rng.random(close.shape) < 0.02] = close[: bars // 2, 0] = np.nan
    return frame({f"A{index}": each for index, each in enumerate(close.T)}, freq="B")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trend", "reversal", "noise"])
def test_untouched_it_finds_slow_trend_and_fast_reversal_and_nothing_in_noise(tmp_path, kind):
    config = tt.compose(*PRESET, "data.test_start=2027-06-01", "env.fee=0.0002", f"out={tmp_path}")
    run = tt.train(config, bars=panel(kind), quiet=True)
    verdict = tt.verdict(tt.load_result(run.path / "test"))
    assert (verdict.verdict == "edge") == (kind != "noise"), verdict
