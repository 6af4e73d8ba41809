import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import trl_trading as tt
from tests.cli.compiled import assert_compiling_changes_no_result
from tests.cli.interrupt import stopped_run
from tests.helpers import random_frame
from tests.losses.parts import LOSSES, POLICIES, SCHEMES, settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_account_adds_up_the_same_on_both_devices(scheme):
    costs = "spread=0.001 impact=0.1 min_fee=1 max_volume_share=0.2 cash_rate=0.03 borrow_rate=0.1"
    margin = "short=true leverage=3 maintenance_margin=0.2 episode_bars=20 num_envs=8"
    chosen = [f"env={scheme}", *(f"env.{each}" for each in f"{costs} {margin}".split())]
    bars = random_frame(bars=200, holes=True)
    cpu, gpu = (tt.make_env(tt.compose(*chosen, f"device={d}"), bars=bars) for d in ("cpu", "cuda"))
    expected = cpu.rollout(50, break_when_any_done=False)
    actions = iter(expected["action"].cuda().unbind(1))
    got = gpu.rollout(50, lambda step: step.set("action", next(actions)), break_when_any_done=False)
    for key, value in expected["next"].items():
        assert got["next", key].is_cuda
        assert_close(got["next", key].cpu(), value, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("index", "loss"), list(enumerate(LOSSES)))
def test_a_run_moves_between_devices(tmp_path, index, loss):
    chosen = (*settings(loss), f"policy={list(POLICIES)[index % len(POLICIES)]}")
    for first, second in ("cuda", "cpu"), ("cpu", "cuda"):
        folder = stopped_run(tmp_path / first, *chosen, f"device={first}")
        run = tt.resume(folder, f"device={second}", quiet=True)
        assert run.info["finished"] and run.info["frames"] >= 512
        saved = pd.read_csv(folder / "test" / "equity.csv")["agent"].tolist()
        again = tt.backtest(run, f"device={first}").equity["agent"].tolist()
        assert again == pytest.approx(saved, rel=1e-4)


@pytest.mark.parametrize(
    "extra", ["loss=ppo", "loss=sac loss.n_steps=3 loss.priority=0.6", "loss=pathwise"]
)
def test_a_resumed_run_is_exact_on_a_gpu(tmp_path, extra):
    chosen = (*settings(extra.split()[0][5:]), *extra.split()[1:], "device=cuda")
    whole = tt.train(tt.compose(*chosen, f"out={tmp_path}/whole"), quiet=True)
    resumed = tt.resume(stopped_run(tmp_path / "cut", *chosen), quiet=True)
    assert resumed.info["final_weights"] == whole.info["final_weights"]


@pytest.mark.parametrize(
    "extra",
    [
        "collector=sync",
        "collector=async",
        "+transforms.stop._target_=trl_trading.transforms.StopLoss",
        "+transforms.peak._target_=tests.evaluation.leaky.honest",
        "policy=lstm policy.feedback=true +loss.terms.v._target_=trl_trading.losses.ValueReplay",
    ],
)
def test_other_parts_train_on_a_gpu(cli, extra):
    cli("train", *settings("ppo"), *extra.split(), "device=cuda", "out=run")
    assert tt.Run("run").info["finished"]


def test_a_gymnasium_env_trains_on_a_gpu(cli):
    cli("train", "env=gym", "env.id=Pendulum-v1", "frames=512", "validate_every=512", "device=cuda")


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # raised and hidden within torch
@pytest.mark.parametrize("loss", ["ppo", "pathwise"])
def test_compiling_changes_no_result(tmp_path, loss):
    assert_compiling_changes_no_result(tmp_path, *settings(loss), "device=cuda")
