"""The tests' short cut through Hydra gives the configs that Hydra does."""

import hydra
import pytest
from omegaconf import OmegaConf

import trl_trading as tt
from tests import composing
from tests.helpers import TINY
from trl_trading.experiment.experiment import Experiment


@pytest.mark.parametrize(
    "overrides",
    [
        " ".join(TINY),
        "env.fee=0.002 preset=finrl loss.lr=0.1 loss=sac ~loss.tau",
        "env=gym env.id=Pendulum-v1 +transforms.s._target_=trl_trading.transforms.Standardize",
        "transforms.window=null +transforms.it={_target_:a.B,n:[1]} seed=1 seed=2",
    ],
)
def test_a_remembered_config_is_the_one_that_hydra_composes(monkeypatch, overrides):
    tt.compose(*overrides.split(), "frames=7").seed = 99  # neither may reach the next call
    remembered = OmegaConf.to_yaml(tt.compose(*overrides.split()))
    monkeypatch.setattr(hydra, "compose", composing.plain_compose)
    assert remembered == OmegaConf.to_yaml(tt.compose(*overrides.split()))


def test_so_is_that_of_a_saved_run(monkeypatch, tiny_run):
    Experiment.open(tiny_run.path, ["env.cash=5"])
    remembered = Experiment.open(tiny_run.path, ["env.fee=0"]).config
    monkeypatch.setattr(hydra, "compose", composing.plain_compose)
    assert remembered == Experiment.open(tiny_run.path, ["env.fee=0"]).config
