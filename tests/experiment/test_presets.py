"""Every preset runs, and its settings reach what they are meant for and nothing else."""

import json
import re
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf

import trl_trading as tt
from tests.cli.interrupt import stopped_run
from tests.helpers import SHARED, needs_shared, python, random_frame
from trl_trading.data.synthetic import random_walk
from trl_trading.envs import SequentialEpisodes, derive
from trl_trading.evaluation.runner import run_episode
from trl_trading.experiment.config import CONF

BRIEF = ("env.num_envs=4", "frames=64", "validate_every=64", "policy.hidden=[8]")
BATCH = ("loss.batch_size=32", "collector.frames_per_batch=32")
SHORT = {
    "finrl": (*BATCH, "data.start=2010-06-01"),
    "portfolio": ("data.start=2012-01-01",),
    "btgym_unreal": (*BATCH, "data.end=2024-01-01 14:59"),
    "tradzqai": (*BATCH, "data.start=2024-01-01 15:00", "data.end=2024-01-01 17:19"),
    "sac_distill": (*BATCH, "data.start=2012-01-01"),
    "crypto": (*BATCH, "data.end=2023-01-15"),
    "systematic": ("data.start=2010-06-01", "loss.horizon=16", "members=2"),
}
REAL = {
    "finrl": ("dow30", "data.start=2021-01-01"),
    "portfolio": ("dow30", "data.start=2022-01-01"),
    "btgym_unreal": ("eurusd_m1", "data.end=2017-03-01 14:59"),
    "tradzqai": ("eurusd_m1", "data.start=2017-03-01 15:00", "data.end=2017-03-01 17:19"),
    "sac_distill": ("dow30", "data.start=2022-01-01"),
    "crypto": ("btcusd_1h", "data.end=2017-07-15"),
}


def brief(preset, *more):
    return (f"preset={preset}", *BRIEF, *SHORT[preset], *more)


def trained(cli, *chosen):
    said = cli("train", *chosen, "out=run")
    assert "Note:" not in said and "WARNING" not in said
    assert np.isfinite(pd.read_csv("run/test/equity.csv")["agent"]).all()
    return tt.Run("run")


def test_each_preset_is_tested_and_has_its_page():
    presets = {file.stem for file in (CONF / "preset").glob("*.yaml")}
    assert presets == {*SHORT, "finrl_ensemble", "humanoid", "execution"}
    page = (CONF.parent / "docs" / "presets.md").read_text(encoding="utf-8")
    assert all(re.search(rf"(?m)^\| \[?`{name}`", page) for name in presets)


@pytest.mark.parametrize("preset", SHORT)
@pytest.mark.slow_variants
def test_a_preset_trains_on_bundled_data(cli, preset):
    assert trained(cli, *brief(preset)).info["finished"]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("preset", REAL)
def test_a_preset_trains_on_its_own_fields_file(cli, preset):
    name, *span = REAL[preset]
    path = SHARED / "full" / f"{name}.csv.gz"
    cli("train", *brief(preset), f"data.path={path}", *span, "out=run")
    assert tt.Run("run").info["finished"]


@pytest.mark.parametrize(
    ("preset", "group", "option"),
    [
        *(("finrl", "loss", loss) for loss in ("ppo", "a2c", "td3", "sac")),
        ("tradzqai", "loss", "dqn"),
        ("btgym_unreal", "loss", "dqn"),
        ("btgym_unreal", "policy", "gru"),
        ("btgym_unreal", "data", "planted"),
        ("portfolio", "loss", "ppo"),
    ],
)
def test_settings_for_one_option_never_leak_into_another(preset, group, option):
    chosen = f"{group}={option}"
    assert tt.compose(f"preset={preset}", chosen)[group] == tt.compose(chosen)[group]


def test_finrl_has_its_settings_and_typed_ones_win():
    cfg = tt.compose("preset=finrl", "env.fee=0.002")
    assert (cfg.loss.batch_size, cfg.loss.buffer_size, cfg.loss.lr) == (256, 50_000, 5e-4)
    assert (cfg.frames, cfg.env.max_shares, cfg.env.cash, cfg.env.fee) == (1e4, 1e4, 1e6, 0.002)
    assert tt.compose("preset=finrl", "loss=ppo").frames is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "chosen"),
    [
        *(("finrl", f"loss={loss}") for loss in ("a2c", "ppo", "td3", "sac")),
        *(("tradzqai", f"loss={loss}") for loss in ("trpo", "reinforce", "dqn")),
        ("tradzqai", "loss=dqfd loss.demonstration_frames=64 loss.pretrain_updates=1"),
        *(("tradzqai", f"loss={loss} env=weights") for loss in ("naf", "ddpg")),
    ],
)
def test_another_loss_trains_saves_and_evaluates(cli, preset, chosen):
    run = trained(cli, *brief(preset, *chosen.split()))
    saved = pd.read_csv("run/test/equity.csv")["agent"].tolist()
    assert tt.backtest(run).equity["agent"].tolist() == pytest.approx(saved)


def test_finrls_processed_file_gives_its_own_indicator_columns(tmp_path):
    table = random_frame(bars=500).rename(columns={"time": "date", "asset": "tic"})
    table.rename(columns={"extra": "rsi_30"}).assign(macd=1.5).to_csv(tmp_path / "processed.csv")
    chosen = ("data.features=[macd,rsi_30]", "transforms.indicators=null")
    cfg = tt.compose("preset=finrl", f"data.path={tmp_path}/processed.csv", *chosen)
    assert tt.make_env(cfg).reset()["columns"].shape == (64, 3, 2)


@pytest.mark.slow
def test_the_ensemble_walks_forward_and_each_loss_has_its_own_settings(cli):
    assert "is for `walkforward`" in cli("train", "preset=finrl_ensemble", status=2)
    span = ("data.start=2011-01-01", "data.test_start=2013-01-01", "collector.frames_per_batch=64")
    cli("walkforward", "preset=finrl_ensemble", *BRIEF, *span, "loss.tau=0.5", "out=walk")
    settings = json.loads(Path("walk/walkforward.json").read_text())["settings"]
    assert (settings["test_bars"], settings["valid_bars"]) == (63, 63)
    ppo, a2c, ddpg = settings["candidates"].values()
    assert (ddpg["buffer_size"], ddpg["tau"]) == (50_000, 0.5)
    assert ppo == {**tt.compose("loss=ppo").loss, "lr": 0.005, "epochs": 4}
    assert a2c == {**tt.compose("loss=a2c").loss, "lr": 0.005, "batch_size": 512}


@needs_shared
@pytest.mark.slow
def test_the_ensembles_ppo_and_a2c_do_not_sit_in_cash(cli):
    span = ("data.test_start=2015-07-08", "data.end=2015-08-31", "candidates=[ppo,a2c]")
    dow = f"data.path={SHARED}/full/dow30.csv.gz"
    cli("walkforward", "preset=finrl_ensemble", dow, *span, "validate_every=20000", "out=walk")
    for loss in "ppo", "a2c":  # the plain settings reach 0.05 on five times the frames
        metrics = json.loads(Path(f"walk/folds/001/{loss}/valid/metrics.json").read_text())
        assert metrics["agent"]["exposure"] > 0.1


@pytest.mark.parametrize("loss", ["ppo", pytest.param("a2c", marks=pytest.mark.slow)])
def test_all_eight_sets_of_auxiliary_tasks_train(loss):
    from benchmarks.common import job

    tasks = ("reward", "value", "control")
    for kept in product((False, True), repeat=3):
        off = [f"loss.terms.{task}=null" for task, on in zip(tasks, kept, strict=True) if not on]
        with job(*brief("btgym_unreal", f"loss={loss}", "env.decide_every=2", *off)) as built:
            built.trainer.validate = None
            built.trainer.run()
        row = built.trainer.curve[-1]
        assert [f"loss_term_{task}" in row for task in tasks] == list(kept)
        assert np.isfinite(list(row.values())).all()


def decision_times(*chosen, bars=None):
    env = tt.make_env(tt.compose("preset=btgym_unreal", *chosen), bars=bars)
    env = derive(env, num_envs=1, episodes=SequentialEpisodes())
    rows = [int(step["bar"]) for step in run_episode(env, lambda step: env.rand_action(step))]
    return env.bars.closed_at[rows]


def test_each_of_btgyms_three_lengths_takes_effect(cli):
    lengths = ("transforms.gradients.window=30", "transforms.history.size=20")
    said = cli("inspect", "preset=btgym_unreal", "data.end=2024-01-01 09:59")
    assert "[1, 128, 5]" in said and "[1, 100, 2]" in said and "reward" in said
    trained(cli, *brief("btgym_unreal", *lengths, "env.decide_every=10"))
    saved = OmegaConf.load("run/config.yaml")
    shown = (saved.transforms.gradients.window, saved.transforms.history.size)
    assert (*shown, saved.env.decide_every) == (30, 20, 10)
    seen = tt.Run("run").policy.specs.observations
    assert (seen["gradients"], seen["history"]) == ((1, 30, 5), (1, 20, 2))
    times = decision_times("data.end=2024-01-01 02:00", "env.decide_every=10")
    assert set(times.diff()[1:]) == {pd.Timedelta("10min")}


def with_missing_minutes(hours):
    return random_walk("fx").head(60 * hours).drop(index=[0, 1, 2, 70, 71, 130, 200])


def test_a_duration_decides_on_the_hour_whatever_minutes_are_missing():
    times = decision_times(bars=with_missing_minutes(10))
    assert list(times) == list(pd.date_range("2024-01-01 01:00", periods=5, freq="h"))
    env = tt.make_env(tt.compose("preset=btgym_unreal"), bars=with_missing_minutes(10))
    assert (env.bars.closed_at[env.reset()["bar"].numpy()].minute == 0).all()


@pytest.mark.slow
def test_orders_and_paper_accounts_keep_to_the_hour(cli):
    table = with_missing_minutes(15)
    table.to_csv("fx.csv", index=False)
    table[:-10].to_csv("early.csv", index=False)
    cli("train", *brief("btgym_unreal"), "data.path=fx.csv", "out=run")
    assert "14:59" in cli("orders", "run=run", "out=orders")
    assert "nothing is decided" in cli("orders", "run=run", "data.path=early.csv", status=2)
    account = ("paper", "run=run", "account=paper.db")
    cli(*account, "data.path=early.csv", "start=2024-01-01 12:59")
    cli(*account, "out=paper")
    paper, tested = (pd.read_csv(f"{each}/equity.csv")["agent"] for each in ("paper", "run/test"))
    assert paper.tolist() == pytest.approx(tested.tolist())


@pytest.mark.slow
def test_standardize_is_saved_and_exported_with_the_policy(cli):
    added = "+transforms.s._target_=trl_trading.transforms.Standardize"
    chosen = ("env=gym", "env.id=Pendulum-v1", "env.num_envs=2", "frames=256", added)
    cli("train", *chosen, "out=run")
    cli("export", "run=run", "out=out")
    env = tt.make_env(tt.compose(*chosen))
    raw = env.base_env.reset()
    (action,) = torch.export.load("out/policy.pt2").module()(raw["observation"])
    expected = tt.load_policy("run")(env.transform[1](raw))["action"]
    assert action.flatten().tolist() == pytest.approx(expected.flatten().tolist(), abs=1e-6)


def test_a_duration_that_the_bars_cannot_keep_is_refused(cli):
    assert "whole number of bars of 1d" in cli("train", "env.decide_every=1h", status=2)
    assert "does not divide a day" in cli("train", "env.decide_every=5d", status=2)
    random_walk("fx").query("time.dt.hour < 16").to_csv("shut.csv", index=False)
    assert "lacks many" in cli("train", "data.path=shut.csv", "env.decide_every=1d", status=2)


@pytest.mark.slow
def test_one_sweep_judges_minutes_and_hours_at_the_same_decision_times(cli):
    with_missing_minutes(30).assign(asset="FX").to_csv("fx.csv", index=False)
    short = ("transforms.gradients.lengths=[2,4]", "transforms.gradients.window=4", *BATCH)
    held = "env.holdings={FX:1000}"  # so brief a training may never trade
    chosen = ("preset=btgym_unreal", "data.path=fx.csv", held, *BRIEF, *short)
    cli("train", "-m", *chosen, "data.bar=1min,1h", "out=sweep")
    assert "judged at 12 decisions" in cli("compare", "runs=sweep", "out=compared")
    found = json.loads(Path("compared/compare.json").read_text())["validation"]
    sharpes = {row["run"]: row["sharpe"] for row in found}
    equity = pd.read_csv("sweep/data.bar-1min/valid/equity.csv", index_col=0, parse_dates=True)
    hourly = equity["agent"][equity.index.minute == 59].pct_change().dropna()
    expected = hourly.mean() / hourly.std() * 8760**0.5
    assert abs(expected) > 1
    assert sharpes["data.bar-1min"] == pytest.approx(expected, rel=1e-3)
    cli("train", *chosen, "env.decide_every=7", "out=sweep/other")
    assert "decide at different times" in cli("compare", "runs=sweep", status=2)


def test_tradzqai_trades_ticks_and_holds_nothing_overnight(cli):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-02 16:30") + pd.to_timedelta(
        rng.integers(1, 20, 200).cumsum(), "s"
    )
    bid = 1.1 + rng.normal(0, 2e-5, 200).cumsum()
    pd.DataFrame({"timestamp": times, "bid": bid, "ask": bid + 1e-4}).to_csv("t.csv", index=False)
    cli("train", "preset=tradzqai", "data.path=t.csv", *BRIEF, *BATCH, "out=run")
    assert tt.Run("run").info["finished"]
    env = derive(tt.make_env(tt.compose(*brief("tradzqai")), "test"), num_envs=1, record=True)
    for _ in run_episode(env, lambda step: step.set("action", torch.ones(1, 1, dtype=torch.int64))):
        pass
    orders = env.blotter.track().orders
    assert orders.query("reason == 'day_end'")["time"].dt.strftime("%H:%M").tolist() == ["16:59"]
    assert env.blotter.positions().max() == 5


@pytest.mark.slow
def test_the_student_follows_the_policy_is_saved_and_resumes_exactly(tmp_path):
    market = ("data=planted", "data.bars=600", "data.strength=0.003", "env.num_envs=16")
    sizes = ("frames=4096", "validate_every=4096", "checkpoint_every=1024", "loss.batch_size=128")
    chosen = ("preset=sac_distill", *market, *sizes, "policy.hidden=[32]", "loss.lr=0.01")
    whole = tt.train(tt.compose(*chosen, f"out={tmp_path}/whole"), quiet=True)
    resumed = tt.resume(stopped_run(tmp_path / "cut", *chosen), quiet=True)
    assert resumed.info["final_weights"] == whole.info["final_weights"]
    student = tt.load_policy(whole.path / "student")
    assert sum(map(torch.numel, student.parameters())) < sum(
        map(torch.numel, whole.policy.parameters())
    )
    taught, own = (tt.backtest(each).weights.iloc[:, 0] for each in (whole.path / "student", whole))
    assert taught.corr(own) > 0.8


def test_standardize_gives_a_gymnasium_env_unit_observations_and_refuses_a_market(cli):
    added = "+transforms.s._target_=trl_trading.transforms.Standardize"
    env = tt.make_env(tt.compose("env=gym", "env.id=Pendulum-v1", "env.num_envs=4", added))
    assert env.rollout(200)["observation"].std((0, 1)).tolist() == pytest.approx([1] * 3, abs=0.6)
    assert "use Normalize" in cli("train", added, status=2)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mujoco"), reason="the extra is not installed")
def test_the_humanoid_trains_on_workers_and_is_filmed_without_a_warning(tmp_path):
    sizes = ("frames=512", "validate_every=512", "collector.frames_per_batch=256", "env.num_envs=2")
    known = "-Wignore:Creating:DeprecationWarning"  # TorchRL's own, as a worker imports it
    command = ("-m", "trl_trading", "train", "preset=humanoid", *sizes, "out=run")
    done = python(known, *command, cwd=tmp_path, check=False)
    if "needs EGL" in done.stderr:
        pytest.skip("there is no EGL to draw with")
    assert (done.returncode, done.stderr) == (0, "") and "WARNING" not in done.stdout
    assert (tmp_path / "run" / "test" / "video.mp4").stat().st_size > 10_000
    assert list((tmp_path / "run" / "tensorboard").glob("events*"))
