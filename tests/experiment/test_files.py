"""No command loses a file: ours are written whole and checked, and the user's are left alone."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock

import trl_trading as tt
from tests.helpers import TINY, bars_of, random_frame, trade
from trl_trading.reporting.report import Report
from trl_trading.utils import storage


def files(folder):
    return sorted(each.name for each in Path(folder).iterdir() if each.name != ".lock")


@pytest.fixture
def run(tiny_run, tmp_path):
    return Path(shutil.copytree(tiny_run.path, tmp_path / "sweep" / "0"))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("walkforward", "trades.csv"),
        ("walkforward", "folds.csv"),
        ("train", "wandb.json"),
        ("backtest run=RUN", "benchmarks.csv"),
        ("inspect", "steps.csv"),
        ("orders run=RUN", "orders.csv"),
        ("paper run=RUN account=paper.db", "weights.csv"),
        ("export run=RUN", "policy.onnx"),
        ("compare runs=RUN", "compare.json"),
    ],
)
def test_a_file_of_the_users_is_never_overwritten(cli, tiny_run, command, name):
    Path("project").mkdir()
    Path("project", name).write_text("mine")
    words = [word.replace("RUN", str(tiny_run.path)) for word in command.split()]
    assert f"already holds {name}" in cli(*words, "out=project", status=2)
    assert files("project") == [name] and Path("project", name).read_text() == "mine"


@pytest.mark.parametrize("path", ["prices", "prices/*.csv"])
def test_results_are_not_written_among_the_price_files(cli, path):
    Path("prices").mkdir()
    random_frame().to_csv("prices/all.csv", index=False)
    assert "would be read as prices" in cli("inspect", f"data.path={path}", "out=prices", status=2)


def test_a_saved_result_replaces_an_earlier_one_and_nothing_else(tmp_path):
    first, second = (trade(bars_of([1, 2, close]), [1.0]) for close in (3, 4))
    first.save(tmp_path / "ours")
    second.save(tmp_path / "ours")
    assert (tmp_path / "ours" / "equity.csv").read_text() == second.equity.to_csv()
    (tmp_path / "trades.csv").write_text("mine")
    with pytest.raises(tt.UserError, match=r"already holds trades\.csv"):
        first.save(tmp_path)
    assert files(tmp_path) == ["ours", "trades.csv"]


def test_a_back_test_that_fails_halfway_leaves_nothing_in_the_way(cli, tiny_run, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Report, "write", lambda *_: 1 / 0)
        tt.backtest(tiny_run, "out=result")
    assert not Path("result").exists()
    cli("backtest", f"run={tiny_run.path}", "out=result")


def test_a_folder_that_is_being_written_is_refused(cli, tiny_run):
    Path("result").mkdir()
    with FileLock("result/.lock"):
        said = cli("backtest", f"run={tiny_run.path}", "out=result", status=2)
    assert "Another process is writing" in said


def test_a_move_that_was_cut_short_is_finished(tmp_path, monkeypatch):
    replace = Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda old, new: replace(old, new) if old.name != "b" else 1 / 0
    )
    with pytest.raises(ZeroDivisionError), storage.staging(tmp_path) as stage:
        for name in "ab":
            (stage / name).write_text(name)
    monkeypatch.undo()
    with storage.locked(tmp_path):
        assert files(tmp_path) == ["a", "b"]


def test_a_walk_forward_goes_on_after_a_kill_within_a_strategys_result(cli, monkeypatch):
    replace = Path.replace
    command = ("walkforward", "data=noise", "data.bars=100", "strategy=equal_weight", "out=walk")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(
            Path,
            "replace",
            lambda old, new: 1 / 0 if old.name == "metrics.json" else replace(old, new),
        )
        tt.walkforward(tt.compose(*command[1:]), quiet=True)
    assert Path("walk/walkforward.json").exists() and not list(Path("walk").rglob("run.json"))
    cli(*command)


@pytest.mark.parametrize("name", ["weights", "transforms"])
def test_tensors_that_have_changed_on_the_disk_are_refused(cli, run, name):
    file = run / "policy" / f"{name}.safetensors"
    file.write_bytes(file.read_bytes()[:-16] + bytes(16))
    said = cli("orders", f"run={run}", status=2)
    assert str(file) in said and "checksum" in said


@pytest.mark.parametrize(
    ("name", "content"),
    [("policy/policy.json", '{"format": 1}'), ("config.yaml", ""), ("run.json", '{"format": 1}')],
)
def test_a_damaged_file_of_a_run_is_named(cli, run, name, content):
    (run / name).write_text(content)
    assert f"{run / name} is damaged" in cli("backtest", f"run={run}", status=2)


@pytest.mark.parametrize(
    "name", ["1/valid/equity.csv", "1/test/metrics.json", "1/test/weights.csv", ".outcomes/1.job"]
)
def test_compare_goes_on_without_a_damaged_run(cli, run, name):
    if name.startswith("1"):
        config = Path(shutil.copytree(run, run.with_name("1")), "config.yaml")
        config.write_text(config.read_text().replace("\nseed: 0", "\nseed: 1"))
    file = run.parent / name
    file.parent.mkdir(exist_ok=True)
    lines = file.read_text().splitlines(keepends=True) if file.exists() else ['{"err', "or"]
    file.write_text("".join(lines[: len(lines) // 2]))
    assert f"{name} is damaged" in cli("compare", "runs=sweep", "out=found")
    found = json.loads(Path("found/compare.json").read_text())
    assert (found["trials"], found["unfinished"], found["best"]) == (2, ["1"], "0")


def test_compare_takes_a_list_of_runs(cli, run):
    cli("train", *TINY, "seed=1", "out=other")
    cli("compare", "runs=[sweep/0,other]", "out=found")
    assert set(json.loads(Path("found/compare.json").read_text())["seeds"]) == {"sweep/0", "other"}


def test_assets_named_cash_and_time(cli):
    table = random_frame(assets=2).replace({"asset": {"A": "cash", "B": "time"}})
    table.to_csv("prices.csv", index=False)
    small = ("env.num_envs=4", "frames=64", "collector.frames_per_batch=64", "policy.hidden=[8]")
    cli("train", "data.path=prices.csv", *small, "out=run")
    assert [*pd.read_csv("run/test/weights.csv")] == ["time", "cash", "'time"]
    Path("held.csv").write_text("asset,quantity\ncash,7\n")
    assert "CASH,1000" in cli("orders", "run=run", "holdings=held.csv", status=2)
    Path("held.csv").write_text("asset,quantity\ncash,7\nCASH,1000\n")
    cli("orders", "run=run", "holdings=held.csv", "allow_stale=true", "out=today")
    assert pd.read_csv("today/orders.csv")["held"].tolist() == [7, 0]
