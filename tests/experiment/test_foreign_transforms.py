"""TorchRL's own transforms, named in a config."""

from pathlib import Path

import pytest

from tests.helpers import TINY


def added(name, options):
    settings = [f"_target_=torchrl.envs.{name}", *options.split()]
    return [f"+transforms.it.{setting}" for setting in settings]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CatFrames", "in_keys=[account] N=3 dim=-1"),
        ("VecNormV2", "in_keys=[account] reduce_batch_dims=true decay=1.0"),
        ("ObservationNorm", "in_keys=[equity] out_keys=[wealth] loc=0 scale=0.00001"),
        ("RewardScaling", "loc=0 scale=0.5"),
        ("StepCounter", "max_steps=10"),
    ],
)
@pytest.mark.filterwarnings("ignore:Support of VecNormV2")
@pytest.mark.slow_variants
def test_they_train_and_reload(cli, name, options):
    cli("train", *TINY, "data.bars=200", "frames=512", *added(name, options), "out=run")
    cli("backtest", "run=run", "out=again")
    assert Path("again/equity.csv").read_text() == Path("run/test/equity.csv").read_text()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ObservationNorm", "in_keys=[equity] loc=0 scale=2", "would overwrite 'equity'"),
        ("ObservationNorm", "in_keys=[account]", "ObservationNorm fails on this env"),
        ("ObservationNorm", "in_keys=[acount] loc=0 scale=2", "acount"),
        ("VecNormV2", "in_keys=[account]", "reduce_batch_dims=true"),
        ("DoubleToFloat", "", "would overwrite 'cash'"),
        ("FrameSkipTransform", "frame_skip=3", "env.decide_every=3"),
    ],
)
def test_one_that_cannot_work_is_refused(cli, name, options, message):
    assert message in cli("train", *TINY, *added(name, options), status=2)
