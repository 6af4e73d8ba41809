import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import trl_trading as tt
from tests.app.interrupt import stopped_run
from tests.helpers import python
from tests.losses.parts import settings

SMALL = [each for each in settings("ppo") if each != "loss=ppo"]
SWEEP = ("train", "-m", *SMALL, "loss=ppo,sac", "seed=0,1")
NAMES = [f"loss-{loss}_seed-{seed}" for loss in ("ppo", "sac") for seed in (0, 1)]


def weights(folder):
    return {
        run.parent.name: json.loads(run.read_text())["final_weights"]
        for run in Path(folder).glob("*/run.json")
    }


@pytest.fixture(scope="module")
def one_by_one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for name in NAMES:
        chosen = name.replace("-", "=").split("_")
        tt.train(tt.compose(*SMALL, *chosen, f"out={folder / name}"), quiet=True)
    return folder


def test_a_sweep_skips_what_is_finished_and_resumes_what_is_not(cli, one_by_one):
    shutil.copytree(one_by_one / NAMES[0], Path("sweep", NAMES[0]))
    finished = Path("sweep", NAMES[0], "report.html")
    before = finished.stat().st_mtime_ns
    stopped_run(Path("sweep", NAMES[3]), *SMALL, "loss=sac", "seed=1")
    said = cli(*SWEEP, "out=sweep")
    assert weights("sweep") == weights(one_by_one) and finished.stat().st_mtime_ns == before
    for name in NAMES:
        valid, test = (
            json.loads(Path("sweep", name, period, "metrics.json").read_text())["agent"]["sharpe"]
            for period in ("valid", "test")
        )
        assert f"{valid:.4g}" in said and f"{test:.4g}" not in said
    changed = cli(*SWEEP, "env.fee=0", "out=sweep", status=2)
    assert changed.count("env.fee was 0.001") == 4


def test_a_sweep_that_varies_nothing_can_be_compared(cli):
    cli("train", "-m", *SMALL, "out=sweep")
    assert list(weights("sweep")) == ["run"]
    assert "The test period of" in cli("compare", "runs=sweep")


def test_a_failed_run_stops_no_other(cli):
    said = cli("train", "-m", *SMALL, "loss=dqn,ppo", "out=sweep", status=2)
    assert "loss-dqn failed: loss=dqn needs discrete actions" in said
    assert list(weights("sweep")) == ["loss-ppo"]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_gives_the_same_runs(tmp_path, one_by_one, launcher):
    quiet = ("-W", "ignore")  # the plugins' own deprecations
    python(*quiet, "-m", "trl_trading", *SWEEP, f"hydra/launcher={launcher}", "out=s", cwd=tmp_path)
    assert weights(tmp_path / "s") == weights(one_by_one)


@pytest.mark.slow
def test_the_slurm_config_asks_for_a_runs_threads(cli):
    said = cli("train", "-m", "hydra/launcher=slurm", "--cfg", "hydra")
    assert "SlurmLauncher" in said and "cpus_per_task: ${threads}" in said


# Ray probes outside addresses as it starts, so it gets a network with nothing but loopback. The
# namespace of processes takes its daemons along when the script ends.
ISOLATED = ("unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-ec")
CLUSTER = """
import os, subprocess, sys
from ray.cluster_utils import Cluster

node = {"object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
head = {"num_cpus": 0, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=node | head)
cluster.add_node(num_cpus=2, **node)
sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"RAY_ADDRESS": cluster.address}))
"""


@pytest.mark.slow
def test_ray_on_two_nodes_gives_the_same_runs(tmp_path, one_by_one):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "ip link set lo up"]).returncode:
        pytest.skip("no network namespace can be made here")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    # The head has no CPU to give, so the runs can only be done by the second node.
    command = [
        "python",
        "-c",
        CLUSTER,
        "trl-trading",
        *SWEEP,
        "hydra/launcher=ray_cluster",
        "out=s",
    ]
    with tempfile.TemporaryDirectory() as sockets:  # their paths must be short
        environment = os.environ | {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": sockets,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # or the other tests would starve its workers
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        script = (
            f"ip link set lo up; ray get-auth-token --generate > /dev/null; {shlex.join(command)}"
        )
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([*ISOLATED, script], timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert weights(tmp_path / "s") == weights(one_by_one)


@pytest.mark.slow
def test_optuna_maximises_the_validation_score(tmp_path):
    import optuna

    storage = f"sqlite:///{tmp_path}/study.db"
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1")
    study = (f"hydra.sweeper.storage={storage}", "hydra.sweeper.study_name=s")
    command = ("train", "-m", *SMALL, *search, *study, "loss.lr=interval(0.001,0.1)", "out=s")
    python("-W", "ignore", "-m", "trl_trading", *command, cwd=tmp_path)
    scores = [tt.Run(run.parent).info["valid_score"] for run in tmp_path.glob("s/*/run.json")]
    found = optuna.load_study(study_name="s", storage=storage)
    assert sorted(trial.value for trial in found.trials) == sorted(scores)
    assert found.best_value == max(scores) and len(set(scores)) == 3
