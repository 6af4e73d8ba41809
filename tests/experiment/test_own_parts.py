"""A mistake in a user's own file is named, and never passes in silence."""

import sys
from pathlib import Path

import pytest

from tests.helpers import TINY

MINE = """
from trl_trading.losses import Pathwise
from trl_trading.transforms import Observation, market_feature

@market_feature
def change(bars):
    return bars["close"].pct_change(2)

class Fall(Observation):
    shape = (1,)
    def __init__(self):
        super().__init__("fall")
    def observe(self, tensordict):
        return (self.env.state.equity / self.env.state.peak).float()

class Tail(Pathwise):
    def utility(self, rewards, returns):
        return returns.clamp_max(0).mean()

class Doubled(Pathwise):
    def utility(self, rewards, returns):
        return 2 * super().utility(rewards, returns)

class Vector(Pathwise):
    def utility(self, rewards, returns):
        return returns.mean(1)

class Detached(Pathwise):
    def utility(self, rewards, returns):
        return returns.detach().numpy().mean()

class Misspelt(Pathwise):
    def utilty(self, rewards, returns):
        return returns.mean()
"""
PATHWISE = ("data=noise", "data.bars=200", "env.num_envs=4", "frames=64", "loss=pathwise")


@pytest.fixture
def write(cli):
    def module(text):
        Path("own_parts.py").write_text(text)
        sys.modules.pop("own_parts", None)
        sys.path_importer_cache.clear()

    module(MINE)
    yield module
    sys.modules.pop("own_parts", None)


@pytest.mark.slow
def test_a_transform_that_is_edited_after_training_is_refused(cli, write):
    named = (f"+transforms.{n}._target_=own_parts.{n}" for n in ("change", "Fall"))
    cli("train", *TINY, *named, "audit=false", "out=run")
    write(f"# The rest of the file does not count.{MINE}")
    assert "edited" not in cli("backtest", "run=run")
    write(MINE.replace("pct_change(2)", "pct_change(2).shift(-1)"))
    assert "own_parts.change, or code" in cli("backtest", "run=run", status=2)
    write(MINE.replace("state.peak)", "state.peak - 1)"))
    said = cli("orders", "run=run", status=2)
    assert "own_parts.Fall, or code" in said and "own_parts.change" not in said


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ("Vector", "Vector.utility must return one number"),
        ("Detached", "Detached.utility must return one number"),
        ("Tail loss.objective=sharpe", "takes the place of loss.objective"),
    ],
)
def test_a_utility_that_cannot_work_is_refused_at_once(cli, write, chosen, message):
    words = f"loss._target_=own_parts.{chosen} out=run".split()
    assert message in cli("train", *PATHWISE, *words, status=2)
    assert not Path("run").exists()


def test_a_utility_may_build_on_the_objective(cli, write):
    said = cli("train", *PATHWISE, "loss._target_=own_parts.Doubled", "loss.objective=sharpe")
    assert "overrides nothing" not in said


def test_a_misspelt_method_is_named(cli, write):
    said = cli("train", *PATHWISE, "loss._target_=own_parts.Misspelt")
    assert "Misspelt.utilty overrides nothing. Did you mean 'utility'?" in said


def test_a_loss_under_another_ones_keys_is_told_its_kind(cli, write):
    assert "Tail extends Pathwise" in cli("train", "loss._target_=own_parts.Tail", status=2)
