import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

import trl_trading as tt
from benchmarks import planted
from benchmarks.common import ROOT, job
from tests.cli.interrupt import started, wait_for
from tests.losses.parts import market, settings, trainer
from trl_trading.training import Async, Sync
from trl_trading.utils.process import exit_with_parent

slow = pytest.mark.slow


@pytest.mark.parametrize("collector", [Sync, pytest.param(Async, marks=slow)])
@pytest.mark.slow
def test_workers_have_their_own_seeds_fresh_weights_and_one_panel(collector):
    env = market(num_envs=16)
    training = trainer(env, collector=collector(workers=2))
    collector, actor = training.source.collector, training.learner.policy.actor
    try:
        first = collector.collect()
        assert first.shape == (16, 16) and not first["bar"][:8].equal(first["bar"][8:])
        noise = first["draw"] - actor.get_dist(first).loc
        assert not torch.allclose(noise[:8], noise[8:], atol=0.1)
        with torch.no_grad():
            actor.readout.bias.fill_(50)
        for _ in range(6 if collector.lagging else 1):
            draws = collector.collect()["draw"]
        assert draws.min() > 40
        theirs = collector._collector.create_env_fn
        tables = [(e.base_env.market.close, e.transform[0]._table) for e in theirs]
        assert all(
            a.is_shared() and a.data_ptr() == b.data_ptr() for a, b in zip(*tables, strict=True)
        )
    finally:
        collector.close()
    assert not torch.multiprocessing.active_children()


def test_v_trace_scales_the_advantage_by_the_clipped_ratio():
    # One terminal step with a reward of 1 and a value of 0. The learner is half, once and twice as
    # likely to take it as the worker was, so the targets are 1/2, 1 and, clipped, 1.
    env = market(num_envs=3)
    learner = trainer(env, "a2c").learner
    torch.nn.init.zeros_(learner.critic.readout.weight)
    torch.nn.init.zeros_(learner.critic.readout.bias)
    with torch.no_grad():
        steps = env.rollout(1, learner.policy)
    ends = torch.ones(3, 1, 1, dtype=torch.bool)
    steps["next"].update(TensorDict(reward=ends.float(), done=ends, terminated=ends))
    steps["log_prob"] -= torch.tensor([[0.5], [1], [2]]).log()
    prepared = learner.prepare(steps, True)
    assert_close(prepared["value_target"].flatten(), torch.tensor([0.5, 1, 1]))
    # Their deviation is 1 / sqrt(18). Each did better than its value, so none may turn negative.
    assert_close(prepared["advantage"].flatten(), torch.tensor([0.5, 1, 1]) * 18**0.5)


@slow
@pytest.mark.parametrize(
    "chosen",
    [
        "loss=a2c collector=async",
        "loss=ppo collector=async policy=gru",
        "loss=ppo collector=sync",
        "loss=td3 collector=async loss.n_steps=2",
        "loss=dqn collector=sync env=positions",
    ],
)
@pytest.mark.thorough_variants
def test_it_learns_from_workers(chosen):
    strong = ("data=planted", "data.bars=20000", "data.strength=0.01", "env.short=true")
    with job(
        *strong,
        *chosen.split(),
        "audit=false",
        "loss.lr=0.005",
        "frames=200000",
        "validate_every=200000",
    ) as run:
        assert planted.score(run.trainer.run(), run.trainer.env, 0.01, 0.1, bars=2000) > 0.75


@slow
def test_sync_workers_repeat_and_take_a_gymnasium_env(cli):
    gym = ("env=gym", "env.id=CartPole-v1", "frames=512", "validate_every=512", "collector=sync")
    for out in "ab":
        cli("train", *gym, f"out={out}")
    assert tt.Run("a").info["final_weights"] == tt.Run("b").info["final_weights"]


@pytest.mark.parametrize(
    ("collector", "victim"),
    [
        pytest.param("sync", "worker", marks=slow),
        pytest.param("async", "worker", marks=slow),
        pytest.param("sync", "parent", marks=slow),
        pytest.param("async", "parent", marks=slow),
        pytest.param("async", "ctrl-c", marks=slow),
    ],
)
@pytest.mark.thorough_variants
def test_no_process_is_left_behind(tmp_path, collector, victim):
    endless = (*settings("ppo"), "frames=100000000", f"collector={collector}", "out=run")
    with started(tmp_path, "train", *endless) as process:
        wait_for((tmp_path / "run" / "curve.csv").exists, process)
        family = psutil.Process(process.pid).children(recursive=True)
        workers = [each for each in family if "spawn_main" in " ".join(each.cmdline())]
        assert len(workers) == 2
        if victim == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            (workers[0] if victim == "worker" else process).kill()
        said = process.communicate(timeout=120)[1]
    deadline = time.monotonic() + 30
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    if victim != "parent":
        assert process.returncode == (2 if victim == "worker" else 130)
        assert ("worker died" in said) == (victim == "worker")
        assert said.endswith("trl-trading resume run=run\n") and said.count("\n") == 1, said
    if victim == "worker":
        frames = tt.Run(tmp_path / "run").info["frames"] + 64
        assert tt.resume(tmp_path / "run", f"frames={frames}", quiet=True).info["finished"]


@slow
def test_a_script_that_keeps_its_trainer_still_exits():
    script = """
import gc
from tests.losses.parts import market, trainer
from trl_trading.training import Async
gc.disable()
kept = trainer(market(num_envs=16), collector=Async(workers=2))
kept.run()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=180)


def test_a_worker_ends_where_getppid_outlives_the_parent(monkeypatch):
    """As on Windows."""
    ended = threading.Event()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as parent:
        monkeypatch.setattr(os, "getppid", lambda: parent.pid)
        monkeypatch.setattr(os, "_exit", lambda status: ended.set())
        exit_with_parent(parent.pid)
        was_early = ended.wait(0.3)
        parent.kill()
    has_ended = ended.wait(10)
    assert has_ended and not was_early


def test_accounts_are_shared_evenly(cli):
    assert "shared evenly" in cli("train", "collector=sync", "collector.workers=3", status=2)
    assert not list(Path().iterdir())
