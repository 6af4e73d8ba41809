import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from omegaconf import OmegaConf

import trl_trading as tt
from benchmarks import planted
from tests.helpers import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_composing_modules(tmp_path):
    assert (
        "buy_and_hold" in python(EXAMPLES / "compose_modules.py", cwd=tmp_path, fresh=True).stdout
    )


@pytest.mark.slow
def test_a_custom_transform_from_a_script(tmp_path):
    done = python(EXAMPLES / "custom_transform.py", cwd=tmp_path)
    assert done.stderr == ""
    assert '"below_peak"' in next(tmp_path.glob("runs/*/policy/policy.json")).read_text()


@pytest.mark.slow
def test_a_custom_transform_from_a_config_folder(tmp_path):
    command = ("-m", "trl_trading")
    options = ("--config-dir", "conf", "transforms=mine", "frames=4096", f"out={tmp_path}/run")
    assert python(*command, "train", *options, cwd=EXAMPLES).stderr == ""
    assert OmegaConf.load(tmp_path / "run" / "config.yaml").transforms.peak.length == 20
    elsewhere = python(*command, "backtest", "run=run", cwd=tmp_path, check=False)
    assert elsewhere.returncode == 2 and "Cannot import transforms.peak" in elsewhere.stderr


def shell(script, cwd):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONWARNINGS": "error"}
    done = subprocess.run(
        ["sh", EXAMPLES / script], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.slow
def test_a_sweep(tmp_path):
    shell("sweep.sh", tmp_path)
    runs = sorted(path.parent.name for path in tmp_path.glob("runs/windows/*/report.html"))
    assert runs == [f"transforms.window.size-{w}_seed-{s}" for w in (16, 4) for s in (0, 1)]


@pytest.mark.slow
def test_a_custom_loss(tmp_path):
    assert python(EXAMPLES / "custom_loss.py", cwd=tmp_path).stderr == ""
    assert len(list(tmp_path.glob("runs/*_robustppo_mlp/report.html"))) == 1


@pytest.mark.slow
def test_stable_baselines_learns_the_planted_market(tmp_path):
    assert "An edge: " in python(EXAMPLES / "stable_baselines.py", cwd=tmp_path).stdout


@pytest.mark.slow
def test_the_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    stderr = "".join(output["text"] for output in outputs if output.get("name") == "stderr")
    # tqdm and Ray, which TorchRL imports where they are installed, ask for Jupyter's widgets.
    assert not [s for s in stderr.splitlines() if "ipywidgets" not in s and "autonotebook" not in s]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert (tmp_path / "runs" / "tour" / "report.html").exists()


@pytest.mark.parametrize("name", ["torchrl_ppo.py", "hydra_app/app.py", "stateful_parts.py"])
def test_an_example_is_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 80


@pytest.mark.slow
def test_a_plain_torchrl_script_learns_the_planted_market(tmp_path):
    ignoring = "-W", "ignore::DeprecationWarning"  # TorchRL's, about its own classes
    said = python(*ignoring, EXAMPLES / "torchrl_ppo.py", cwd=tmp_path).stdout
    assert "An edge: " in said and "target_weight" in said
    run = tt.Run(tmp_path / "runs" / "torchrl_ppo")
    assert planted.score(run.policy, tt.make_env(run)) > 0.8


@pytest.mark.slow
def test_a_hydra_application_sweeps_our_groups_and_its_own_key(tmp_path):
    swept = ("-m", "loss=ppo,a2c", "patience=0,50", "frames=8192", "hydra.sweep.dir=sweep")
    python(EXAMPLES / "hydra_app" / "app.py", *swept, "data.bars=1000", cwd=tmp_path)
    runs = [tt.Run(tmp_path / "sweep" / str(job) / "run").info for job in range(4)]
    assert [each["loss"] for each in runs] == ["ppo", "ppo", "a2c", "a2c"]
    assert runs[0]["frames"] < 8192 <= runs[1]["frames"]
    assert tt.compare(tmp_path / "sweep").trials >= 2


@pytest.mark.slow
def test_stateful_parts_trade_on_paper_as_in_the_back_test(tmp_path):
    said = python(EXAMPLES / "stateful_parts.py", cwd=tmp_path).stdout
    assert repr(tt.load_result(tmp_path / "runs" / "stateful")) in said


@pytest.mark.slow
def test_a_rule_a_model_and_a_policy_are_compared_in_one_table(tmp_path):
    said = shell("rule_model_policy.sh", tmp_path)
    configs = {"strategy=own_rule.breakout", "strategy=HistGradientBoostingRegressor", "loss=ppo"}
    assert all(each in said for each in configs)
    found = tt.compare(tmp_path / "runs" / "contest")
    assert found.trials == 3 and found.runs["config"][0] in configs


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda file: file.stem)
def test_a_benchmark_imports_only_what_exists(file):
    assert import_module(f"benchmarks.{file.stem}").__file__ == str(file)
