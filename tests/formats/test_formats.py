"""Runs that earlier releases wrote, less their reports. Never rewrite them: add a folder."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import torch

import trl_trading as tt

KEPT = sorted(file.parent for file in Path(__file__).parent.glob("v1/*/run.json"))
KEPT.append(Path(__file__).parent / "v3" / "lots")


@pytest.fixture(params=KEPT, ids=lambda path: f"{path.parent.name}/{path.name}")
def run(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "run")


def test_a_kept_policy_trades_as_it_did(run):
    saved = pd.read_csv(run / "test" / "equity.csv")["agent"]
    for path in run, run / "policy":
        assert tt.backtest(path).equity["agent"].tolist() == pytest.approx(saved.tolist(), rel=1e-6)
    assert saved.nunique() > 10


def test_a_kept_checkpoint_resumes(run):
    before = pd.read_csv(run / "curve.csv")
    assert tt.resume(run, "frames=256", quiet=True).info["frames"] == 256
    after = pd.read_csv(run / "curve.csv")[: len(before)]
    pd.testing.assert_frame_equal(after[before.columns], before)


@pytest.mark.parametrize(
    ("name", "command"),
    [("run.json", "backtest"), ("policy/policy.json", "backtest"), ("checkpoint/*", "resume")],
)
def test_a_newer_format_is_refused_by_name(cli, name, command):
    file = max(Path(shutil.copytree(KEPT[0], "run")).glob(name))
    if file.suffix == ".pt":
        torch.save({"format": 99}, file)
    else:
        file.write_text(json.dumps({"format": 99}))
    assert f"{file} has format 99" in cli(command, "run=run", status=2)


@pytest.mark.parametrize("kept", sorted(Path(__file__).parent.glob("v*/walk")))
def test_a_kept_walk_forward_compares_and_trades_as_it_did(cli, kept):
    walk = Path(shutil.copytree(kept, "walk"))
    cli("compare", "runs=walk", "out=found")
    info = json.loads((walk / "walkforward.json").read_text())
    (walk / "walkforward.json").write_text(json.dumps(info | {"finished": False}))
    cli("resume", "run=walk")
    now, saved = (pd.read_csv(each / "equity.csv")["agent"].tolist() for each in (walk, kept))
    assert now == pytest.approx(saved, rel=1e-6) and len(set(saved)) > 10


@pytest.mark.parametrize("name", ["v1/ppo_lstm", "v2/ridge", "v3/lots"])
def test_a_kept_paper_account_goes_on_as_the_back_test_does(cli, name):
    # It traded the first half of this run's test period.
    run = Path(__file__).parent / name
    shutil.copy(run.parent / "paper.db", "paper.db")
    end = ["data.end=2010-06-25"] * (name == "v3/lots")
    assert "took 12 new bars" in cli("paper", f"run={run}", "account=paper.db", "out=paper", *end)
    now, saved = (
        pd.read_csv(each / "equity.csv")["agent"] for each in (Path("paper"), run / "test")
    )
    assert now.tolist() == pytest.approx(saved.tolist(), rel=1e-6)
    now, saved = (
        json.loads((each / "metrics.json").read_text())["agent"]
        for each in (Path("paper"), run / "test")
    )
    for line in "costs", "interest", "borrow":
        assert now[line] == pytest.approx(saved.get(line, 0), rel=1e-5)


def contents(account):
    with closing(sqlite3.connect(account)) as db:
        names = [
            name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type='table'")
        ]
        tables = {name: pd.read_sql_query(f"SELECT * FROM {name}", db) for name in names}
        return db.execute("PRAGMA user_version").fetchone()[0], tables


def test_a_paper_account_of_format_1_is_migrated_whole(cli):
    kept = Path(__file__).parent / "v1"
    version, before = contents(shutil.copy(kept / "paper.db", "paper.db"))
    cli("paper", f"run={kept / 'ppo_lstm'}", "account=paper.db")
    migrated, after = contents("paper.db")
    assert (version, migrated) == (1, 3)
    old, new = (json.loads(each.pop("account")["terms"][0]) for each in (before, after))
    assert old["policy"] == new["policy"] and old["identity"].items() <= new["identity"].items()
    for name, rows in before.items():
        if name != "adjustments":  # it has none
            assert 10 < len(rows) < len(after[name])
            pd.testing.assert_frame_equal(after[name][rows.columns][: len(rows)], rows)
    assert after["equity"]["interest"].isna().tolist() == [True] * 12 + [False] * 12


def test_a_kept_strategy_is_fitted_again_and_trades_as_it_did(tmp_path, caplog):
    run = shutil.copytree(Path(__file__).parent / "v2" / "ridge", tmp_path / "run")
    test_a_kept_policy_trades_as_it_did(run)
    assert "Fitted again" not in caplog.text


def test_a_kept_module_of_the_users_trades_as_it_did(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "v2" / "module", tmp_path / "run")
    assert json.loads((run / "policy" / "policy.json").read_text())["format"] == 2
    test_a_kept_policy_trades_as_it_did(run)


@pytest.mark.parametrize("name", ["ensemble", "slowed"])
def test_a_kept_ensemble_or_slowed_policy_trades_as_it_did(tmp_path, name):
    run = shutil.copytree(Path(__file__).parent / "v2" / name, tmp_path / "run")
    test_a_kept_policy_trades_as_it_did(run)


@pytest.mark.skipif(pd.__version__.startswith("3.0."), reason="it reads the last bits otherwise")
def test_a_kept_checkpoint_of_an_ensembles_last_fit_resumes(tmp_path):
    kept = Path(__file__).parent / "v2" / "ensemble"
    run = shutil.copytree(kept, tmp_path / "run", ignore=shutil.ignore_patterns("test", "valid"))
    info = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(info | {"finished": False}))
    tt.resume(run, quiet=True)
    now, saved = (pd.read_csv(each / "test" / "equity.csv")["agent"] for each in (run, kept))
    assert now.tolist() == pytest.approx(saved.tolist(), rel=1e-6)


def test_a_kept_broker_account_goes_on(cli):
    # It opened with 10,000 on 2010-07-06. Then it bought 10 AAPL for 1,001, and got 500 more.
    kept = Path(__file__).parent / "v2"
    for file in kept.glob("broker.*"):
        shutil.copy(file, file.name)
    with Path("broker.fills.csv").open("a") as fills:
        fills.write("2010-07-09 15:00,AAPL,-10,260,1,,\n")
    keys = "account=broker.db broker=manual allow_stale=true send=true env.cash=10000"
    words = ("trade", f"run={kept / 'ensemble'}", "data.end=2010-07-09", *keys.split())
    assert "no fill is listed for the orders of 2010-07-08" in cli(*words, status=2)
    cli(*words, "accept=true")
    expected = [10_000, 9_499 + 10 * 258.665, 9_499 + 10 * 258.09, 9_499 + 2_600 - 1]
    assert contents("broker.db")[1]["equity"]["equity"].tolist() == pytest.approx(expected)
    orders = pd.read_csv("broker.orders.csv")
    assert orders["status"][8:12].tolist() == ["filled", *["canceled"] * 3]


def test_a_kept_account_at_bybit_goes_on_by_hand(cli):
    kept = Path(__file__).parent / "v2"
    with closing(sqlite3.connect(shutil.copy(kept / "broker.db", "broker.db"))) as db, db:
        db.execute("""UPDATE broker SET value = '"Ccxt bybit"' WHERE name = 'broker'""")
    keys = "account=broker.db broker=manual allow_stale=true accept=true data.end=2010-07-09"
    positions = tt.trade(kept / "ensemble", "broker.db", *keys.split()[1:]).positions
    assert positions["quantity"].tolist() == [10, 9_499]


@pytest.mark.parametrize("name", ["execution", "gym"])
def test_a_kept_run_of_another_task_scores_as_it_did(cli, name):
    kept = Path(__file__).parent / "v3" / name
    cli("backtest", f"run={shutil.copytree(kept, 'run')}", "out=again")
    now, saved = (
        json.loads((f / "metrics.json").read_text()) for f in (Path("again"), kept / "test")
    )
    assert now["agent"] == pytest.approx(saved["agent"], rel=1e-4)


def test_a_kept_broker_account_of_format_3_goes_on(cli):
    # It opened with 10,000 on 2010-07-06, and bought 19 AAPL at 250.49 for a fee of 1.
    kept = Path(__file__).parent / "v3"
    for file in kept.glob("broker.*"):
        shutil.copy(file, file.name)
    keys = "account=broker.db broker=manual allow_stale=true send=true data.end=2010-07-08"
    cli("trade", f"run={kept / 'fixed'}", *keys.split())
    cash = 10_000 - 19 * 250.49 - 1
    expected = [10_000, cash + 19 * 258.665, cash + 19 * 258.09]
    assert contents("broker.db")[1]["equity"]["equity"].tolist() == pytest.approx(expected)
