import json
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torchrl.envs import ExplorationType, set_exploration_type

import trl_trading as tt
from tests.cli.interrupt import started, wait_for
from tests.helpers import random_frame
from trl_trading.cli.main import main

TABLE = random_frame(bars=300, holes=True)
SMALL = ("env.num_envs=8", "frames=256", "collector.frames_per_batch=128", "policy.hidden=[8]")
# The test period is the last 60 bars, so folds start on rows 240, 260 and 280.
WALK = ("walkforward", *SMALL, "validate_every=256", "test_bars=20", "audit=false")
BOTH = (*WALK, "candidates=[ppo,a2c]")


def read(folder, name):
    return pd.read_csv(Path(folder, f"{name}.csv"), index_col=0)


def weights(folder):
    tensors = load_file(Path(folder, "policy", "weights.safetensors"))
    return np.concatenate([tensors[key].flatten().numpy() for key in sorted(tensors)])


def acted(policy, step):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return policy(step.clone())["action"]


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    TABLE.to_csv(path := tmp_path_factory.mktemp("data") / "prices.csv", index=False)
    return f"data.path={path}"


@pytest.fixture(scope="module")
def walked(tmp_path_factory, prices):
    out = tmp_path_factory.mktemp("walks") / "walked"
    assert main([*BOTH, prices, f"out={out}"]) == 0
    return out


def test_the_windows_follow_each_other_with_gaps(walked):
    rows = {str(time.date()): row for row, time in enumerate(TABLE["time"][:300])}
    folds = read(walked, "folds")[["valid_start", "valid_end", "test_start"]].map(rows.get)
    expected = [[215, 234, 240], [235, 254, 260], [255, 274, 280], [280, 299, -1]]
    assert folds.fillna(-1).to_numpy().tolist() == expected


def test_each_fold_trades_its_best_and_the_last_is_the_folders_policy(walked):
    folds = read(walked, "folds")
    best = folds.filter(like="valid_sharpe").fillna(0).idxmax(axis="columns")
    assert ("valid_sharpe_" + folds["chosen"]).tolist() == best.tolist()
    assert (weights(walked) == weights(walked / "folds" / "004" / folds["chosen"][4])).all()


def test_one_account_runs_through_all_folds_and_pays_for_each_handover(walked):
    trades, close = read(walked, "trades"), TABLE.groupby("asset")["close"].last()
    assert trades["cost"].tolist() == pytest.approx(
        (0.001 * trades["quantity"].abs() * trades["price"]).tolist()
    )
    profit = trades["quantity"] * (trades["asset"].map(close) - trades["price"]) - trades["cost"]
    equity = read(walked, "equity")["agent"]
    assert len(equity) == 60 and equity.iloc[-1] == pytest.approx(equity.iloc[0] + profit.sum())


def test_a_fold_trades_as_a_back_test_of_its_policy_does(walked):
    policy = walked / "folds" / "001" / read(walked, "folds")["chosen"][1]
    alone = tt.backtest(policy, f"data.test_start={TABLE['time'][240].date()}").equity["agent"]
    assert read(walked, "equity")["agent"][:21].tolist() == pytest.approx(alone[:21].tolist())


@pytest.mark.slow
def test_later_bars_change_nothing_before_them(cli, walked):
    altered, later = TABLE.copy(), TABLE["time"] > TABLE["time"][262]
    factor = np.random.default_rng(1).uniform(0.9, 1.1, (later.sum(), 1))
    altered.loc[later, ["open", "high", "low", "close"]] *= factor
    altered.to_csv("altered.csv", index=False)
    cli(*BOTH, "data.path=altered.csv", "out=altered")
    for name, same in ("equity", 23), ("weights", 23), ("folds", 1):
        one, other = read(walked, name), read("altered", name)
        assert one[:same].equals(other[:same]) and not one[: same + 1].equals(other[: same + 1])
    assert (weights(walked / "folds/002/ppo") == weights("altered/folds/002/ppo")).all()


@pytest.mark.slow
def test_parallel_folds_that_are_killed_resume_to_the_same_result(cli, walked, prices, tmp_path):
    with started(tmp_path, *BOTH, prices, "jobs=2", "out=cut") as process:
        wait_for(Path("cut/folds/002/ppo/config.yaml").exists, process)
        os.killpg(process.pid, signal.SIGKILL)
    assert not Path("cut/equity.csv").exists()
    cli("resume", "run=cut")
    assert read("cut", "equity").equals(read(walked, "equity"))


def test_a_finished_walk_is_left_alone_and_a_changed_one_refused(cli, walked, prices):
    assert "is finished" in cli(*BOTH, prices, f"out={walked}")
    assert "gap was 5" in cli(*BOTH, prices, "gap=3", f"out={walked}", status=2)
    assert "has no test period" in cli("backtest", f"run={walked / 'policy'}", status=2)


@pytest.mark.slow
def test_a_warm_start_goes_on_from_the_fold_before_on_a_rolling_window(cli, prices):
    rolling = (*WALK, prices, "test_bars=30", "train_bars=130", "loss.lr=0.0001")
    cli(*rolling, "out=cold")
    cli(*rolling, "warm_start=true", "out=warm")
    starts = pd.to_datetime(read("warm", "folds")["train_start"])
    assert (starts[2] - starts[1]).days == 30
    assert (weights("cold/folds/001/ppo") == weights("warm/folds/001/ppo")).all()
    assert (weights("cold/folds/002/ppo") != weights("warm/folds/002/ppo")).any()


@pytest.mark.slow
def test_an_average_takes_the_mean_of_the_candidates_actions(cli, prices):
    cli(*WALK, prices, "test_bars=60", "candidates=[ppo,td3]", "ensemble=average", "out=mean")
    step = tt.make_env(tt.compose(*SMALL, prices)).reset()
    mean, one, other = (
        acted(tt.load_policy(Path("mean", home)), step)
        for home in ("", "folds/002/ppo", "folds/002/td3")
    )
    assert mean.numpy() == pytest.approx((one + other).numpy() / 2, abs=1e-6)
    assert (one != other).any()


def test_compare_chooses_among_walks_before_their_test_period(cli, walked):
    cli("compare", f"runs={walked.parent}", "out=found")
    found = json.loads(Path("found/compare.json").read_text())
    first = read(walked, "folds").filter(like="valid_sharpe").loc[1].max()
    assert found["validation"][0]["sharpe"] == pytest.approx(first)
    own = json.loads((walked / "verdict.json").read_text())
    assert found["p_value"] == pytest.approx(own["p_value"], abs=1e-4)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("ensemble=average", "needs several"),
        ("candidates=[ppo,ppo]", "different losses"),
        ("candidates=[ppo,dqn]", "needs discrete actions"),
        ("candidates=[ppo,a2c] ensemble=average env=positions", "no average"),
        ("train_bars=5000", "too few"),
        ("warm_start=true jobs=2", "at most jobs=1"),
        ("env.decide_every=3", "multiple of env.decide_every"),
        ("data.valid_start=2021-05-01", "no effect"),
        ("gap=-1", "gap"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(cli, prices, typed, message):
    assert message in cli(*WALK, prices, *typed.split(), "out=bad", status=2)
    assert not Path("bad").exists()


@pytest.mark.slow
def test_each_candidate_takes_the_keys_that_it_has(cli, prices):
    typed = ("loss.demonstrations=equal_weight", "loss.clip=0.1", "loss.lr=0.002")
    walk = [each for each in WALK if not each.startswith("collector")]
    cli(*walk, prices, "test_bars=60", "candidates=[ppo,bc]", *typed, "out=both")
    ppo, bc = json.loads(Path("both/walkforward.json").read_text())["settings"][
        "candidates"
    ].values()
    assert (ppo["clip"], ppo["lr"], bc["lr"]) == (0.1, 0.002, 0.002) and "clip" not in bc
    assert "None of the candidates has loss.tau" in cli(*BOTH, prices, "loss.tau=0.1", status=2)


def test_a_teacher_that_knows_later_bars_is_refused(cli, walked, prices):
    teacher = ("loss=bc", f"loss.demonstrations={walked}")
    walk = [each for each in WALK if not each.startswith("collector")]
    assert "trained on bars up to 2021-10-31" in cli(*walk, prices, *teacher, status=2)


def test_a_fold_is_not_called_damaged_or_changed(cli, walked):
    assert "is one fold" in cli("compare", f"runs={walked / 'folds'}", status=2)
    assert "has changed" not in cli("backtest", f"run={walked / 'folds/001/ppo'}")


def test_a_back_test_of_a_walk_trades_each_folds_policy_again(walked):
    whole = read(walked, "equity")["agent"].tolist()
    assert tt.backtest(walked).equity["agent"].tolist() == pytest.approx(whole)
    shorter = tt.backtest(walked, f"data.end={TABLE['time'][269].date()}")
    assert shorter.equity["agent"].tolist() == pytest.approx(whole[:30])
    trades = tt.backtest(walked, "env.spread=0.002").trades
    value = trades["quantity"].abs() * trades["price"]
    assert trades["cost"].tolist() == pytest.approx((0.002 * value).tolist())


def test_a_back_test_of_a_walk_starts_and_ends_with_the_policy_of_that_time(walked):
    start = f"data.test_start={TABLE['time'][265].date()}"
    second = walked / "folds" / "002" / read(walked, "folds")["chosen"][2]
    one, other = (tt.backtest(run, start).equity["agent"].tolist() for run in (walked, second))
    assert one[:16] == pytest.approx(other[:16]) and one[16] != pytest.approx(other[16], rel=1e-9)

    later = TABLE[TABLE["time"] > TABLE["time"][289]]
    longer = pd.concat([TABLE, later.assign(time=later["time"] + pd.Timedelta(days=10))])
    start = f"data.test_start={longer['time'].max().date() - pd.Timedelta(days=9)}"
    one, other = (tt.backtest(run, start, bars=longer) for run in (walked, walked / "policy"))
    assert len(one.equity) == 10 and one.equity.equals(other.equity)
    early = tt.backtest(walked, f"data.test_start={TABLE['time'][200].date()}")
    assert "not out of sample" in early.verdict.sentence


@pytest.mark.slow
def test_compare_trades_the_pick_again_under_other_terms(cli, walked):
    said = cli("compare", f"runs={walked.parent}", "env.fill=close", "env.fee=0.01", "out=found")
    alone = tt.backtest(walked, "env.fill=close", "env.fee=0.01")
    found = json.loads(Path("found/compare.json").read_text())
    assert found["edge"] == pytest.approx(alone.verdict.edge, abs=1e-6)
    assert found["edge"] < json.loads((walked / "verdict.json").read_text())["edge"]
    assert found["overrides"] == ["env.fill=close", "env.fee=0.01"] and "with env.fill" in said
    runs = f"runs={walked.parent}"
    assert "has no effect" in cli("compare", runs, "env.num_envs=2", status=2)
    cli("compare", "-m", runs, "env.fee=0,0.01", "out=fees")
    assert len(list(Path("fees").glob("env.fee-*/compare.json"))) == 2
    assert "Did you mean" in cli("compare", runs, "env.fea=0", "out=none", status=2)
    assert not Path("none").exists()


def test_only_a_walk_forward_resumes_with_jobs(cli, walked, tiny_run):
    assert "is finished" in cli("resume", f"run={walked}", "jobs=2")
    assert "jobs=0 is not valid" in cli("resume", f"run={walked}", "jobs=0", status=2)
    assert "only on a walk-forward" in cli("resume", f"run={tiny_run.path}", "jobs=2", status=2)
