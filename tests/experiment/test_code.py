"""A result never comes from other code than the run was trained with."""

import importlib
import sys
from pathlib import Path

import pytest

import trl_trading as tt
from tests.helpers import TINY
from trl_trading.experiment.code import code_digests, refuse_edits

HELPERS = "def squash(values):\n    return values.tanh()\n"
MINE = '''
import edited_helpers
from trl_trading.losses import Pathwise
from trl_trading.policies import MLP

SIZE = 0.25
UNUSED = 1


def scaled(values):
    return values * SIZE


def rule(bars):
    """A quarter of each."""
    return scaled(bars["close"] * 0 + 1)


class Base(MLP):
    def forward(self, *inputs):
        return edited_helpers.squash(super().forward(*inputs))


class Net(Base):
    pass


class Loss(Pathwise):
    def utility(self, rewards, returns):
        return 100 * returns.mean()
'''


@pytest.fixture
def write(cli, tmp_path, monkeypatch):
    def modules(old="", new=""):
        for name, text in ("edited", MINE), ("edited_helpers", HELPERS):
            Path(f"{name}.py").write_text(text.replace(old, new) if old else text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("edited")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield modules
    for name in "edited", "edited_helpers":
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("part", "old", "new", "counts"),
    [
        ("rule", "* 0 + 1", "* 0 + 0.5", True),
        ("rule", "values * SIZE", "values / SIZE", True),
        ("rule", "SIZE = 0.25", "SIZE = 0.125", True),
        ("Net", "squash(super", "squash(-super", True),
        ("Net", "values.tanh()", "values.sigmoid()", True),
        ("rule", "UNUSED = 1", "UNUSED = 22", False),
        ("rule", "A quarter of each.", "Equal weights.", False),
        ("rule", "* 0 + 1)", "*0+1)  # of equity", False),
        ("Net", "100 * returns", "returns", False),
    ],
)
def test_an_edit_counts_if_the_part_uses_what_was_edited(write, part, old, new, counts):
    trained = code_digests([getattr(write(), part)])
    now = [getattr(write(old, new), part)]
    if counts:
        with pytest.raises(tt.UserError, match=rf"edited\.{part}, or code that it uses"):
            refuse_edits(trained, now)
    else:
        refuse_edits(trained, now)


@pytest.mark.slow
def test_a_sweep_is_not_repeated_and_a_run_not_traded_with_edited_code(cli, write):
    write()
    parts = ("loss=pathwise", "loss._target_=edited.Loss", "policy._target_=edited.Net")
    sweep = ("train", "-m", *TINY[:5], "policy.hidden=[8]", *parts, "seed=0", "out=sweep")
    cli(*sweep)
    (run,) = (file.parent for file in Path("sweep").glob("*/run.json"))
    write("100 * returns", "-returns")
    assert "edited.Loss, or code" in cli(*sweep, status=2)
    tt.backtest(run)  # the loss has no part in that
    write("values.tanh()", "-values.tanh()")
    assert "edited.Net, or code" in cli("backtest", f"run={run}", status=2)
    with pytest.raises(tt.UserError, match=r"edited\.Net, or code"):
        tt.load_policy(run)


@pytest.mark.slow
def test_a_walk_forward_of_an_edited_rule_is_refused(cli, write):
    write()
    command = ("walkforward", "data=noise", "data.bars=100", "strategy=edited.rule", "out=walk")
    cli(*command)
    write("SIZE = 0.25", "SIZE = 0.5")
    for words in command, ("backtest", "run=walk"), ("orders", "run=walk"):
        assert "edited.rule, or code" in cli(*words, status=2)
