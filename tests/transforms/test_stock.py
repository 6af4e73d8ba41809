"""TorchRL's own transforms, from a config through training, saving and reloading."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import ExcludeTransform

import trl_trading as tt
from tests.helpers import TINY
from trl_trading.experiment.config import Config
from trl_trading.experiment.describe import describe_env, node_of
from trl_trading.losses import Pathwise

SMALL = (*TINY, "data.bars=200", "frames=256", "audit=false", "loss.lr=0.03")
FLAT = "+transforms.flat._target_=trl_trading.transforms.Flatten"
OBSERVED = "in_keys:[observation]"
WORKING = {
    "ActionDiscretizer": "num_intervals:3",
    "BinarizeReward": "",
    "CatFrames": f"N:2,dim:-1,{OBSERVED}",
    "CatTensors": "in_keys:[observation],out_key:joined,del_keys:false",
    "ClipTransform": f"{OBSERVED},low:-0.5,high:0.5",
    "Compose": f"transforms:[{{_target_:torchrl.envs.SignTransform,{OBSERVED}}}]",
    "FiniteTensorDictCheck": "",
    "FlattenObservation": "first_dim:-2,last_dim:-1,in_keys:[account],out_keys:[flat_account]",
    "InitTracker": "",
    "ObservationNorm": f"{OBSERVED},loc:0.5,scale:2.0",
    "PermuteTransform": "dims:[-1,-2],in_keys:[account],out_keys:[by_feature]",
    "RenameTransform": f"{OBSERVED},out_keys:[renamed],create_copy:true",
    "RewardClipping": "clamp_min:-0.1,clamp_max:0.1",
    "RewardScaling": "loc:0.0,scale:0.1",
    "RewardSum": "",
    "SignTransform": OBSERVED,
    "SqueezeTransform": "dim:-1,in_keys:[returns],out_keys:[squeezed]",
    "StepCounter": "max_steps:7",
    "TimeMaxPool": f"{OBSERVED},T:3",
    "UnsqueezeTransform": f"dim:-1,{OBSERVED}",
    "VecNormV2": f"{OBSERVED},reduce_batch_dims:true,decay:1.0",
}
REFUSED = {
    "DoubleToFloat": "",
    "FrameSkipTransform": "frame_skip:2",
    "VecNormV2": OBSERVED,
}


def node(name, options):
    return f"+transforms.it={{_target_:torchrl.envs.{name}{',' if options else ''}{options}}}"


@pytest.mark.filterwarnings("ignore:Support of VecNormV2")
@pytest.mark.parametrize("name", WORKING)
@pytest.mark.slow_variants
def test_a_reloaded_run_has_the_equity_of_its_training(tmp_path, name):
    config = tt.compose(*SMALL, FLAT, node(name, WORKING[name]), f"out={tmp_path}")
    trained = tt.load_result(tt.train(config, quiet=True))
    assert len(trained.trades)
    np.testing.assert_allclose(tt.backtest(tmp_path).equity, trained.equity, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Support of VecNormV2")
@pytest.mark.parametrize("name", WORKING)
def test_one_that_was_built_in_python_is_described_by_a_config_that_steps_alike(name):
    config = tt.compose(*SMALL, FLAT, node(name, WORKING[name]))
    for each in (plain := tt.make_env(config)).transform:
        vars(each).pop("_config", None)
    rollouts = []
    for each in config, describe_env(plain, Config.of(config)):
        torch.manual_seed(0)
        rollouts.append(tt.make_env(each).rollout(9, break_when_any_done=False).to_dict())
    assert_close(*rollouts)


@pytest.mark.parametrize("name", ["ActionDiscretizer", "BinarizeReward"])
def test_pathwise_refuses_one_that_leaves_no_gradient(name):
    env = tt.make_env(tt.compose(*SMALL, node(name, WORKING[name])))
    with pytest.raises(tt.UserError, match="whole numbers"):
        Pathwise().learner(env)


def test_unnamed_arguments_are_refused():
    with pytest.raises(tt.UserError, match="unnamed arguments of ExcludeTransform"):
        node_of(ExcludeTransform("returns"))


@pytest.mark.parametrize("name", REFUSED)
def test_one_that_cannot_work_is_refused_by_name(cli, name):
    assert name in cli("train", *SMALL, FLAT, node(name, REFUSED[name]), status=2)


def test_flatten_joins_what_the_policy_sees_and_no_memory_of_a_reward():
    reward = "transforms.reward._target_=trl_trading.transforms.DifferentialSharpe"
    step = tt.make_env(tt.compose(*SMALL, reward, FLAT)).reset()
    parts = [step[name].flatten(1) for name in ("returns", "indicators", "columns", "account")]
    np.testing.assert_array_equal(step["observation"], np.concatenate(parts, 1))
