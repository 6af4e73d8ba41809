import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import trl_trading as tt
from tests.cli.interrupt import stopped_run
from tests.helpers import python
from tests.losses.parts import settings
from trl_trading.utils.process import SignalHandler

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


@pytest.mark.slow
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
    assert changed.count("env.fee was null") == 4


@pytest.mark.slow
def test_a_sweep_that_varies_nothing_can_be_compared(cli):
    cli("train", "-m", *SMALL, "out=sweep")
    assert list(weights("sweep")) == ["run"]
    assert "The test period of" in cli("compare", "runs=sweep")


@pytest.mark.slow
def test_a_failed_run_stops_no_other(cli):
    said = cli("train", "-m", *SMALL, "loss=dqn,ppo", "out=sweep", status=2)
    assert "loss-dqn failed: loss=dqn needs discrete actions" in said
    assert list(weights("sweep")) == ["loss-ppo"]


@pytest.fixture
def scored(monkeypatch):
    """Runs that only write their figures: a score of ten times the seed. Seed 1 fails."""

    def run(config):
        if config.seed == 1:
            raise tt.UserError("Seed 1 is unlucky.")
        folder = Path(config.out)
        (folder / "valid").mkdir(parents=True, exist_ok=True)
        score = None if config.seed == 0 else 10 * config.seed
        (folder / "run.json").write_text(json.dumps({"valid_score": score}))
        (folder / "valid/metrics.json").write_text(json.dumps({"agent": {"sharpe": score}}))
        if config.seed == 9:
            for damaged in "seed-2/run.json", "seed-3/valid/metrics.json", ".outcomes/seed-4.job":
                (folder.parent / damaged).write_text('{"')

    monkeypatch.setattr(
        "trl_trading.commands.train.train_run", lambda given, _: (run(given.config), None)
    )


OPTUNA = ("hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1")


@pytest.mark.slow
def test_the_table_names_damaged_files_and_shows_the_other_runs(cli, scored):
    said = cli("train", "-m", "seed=0,2,3,4,9", "out=s", status=2)
    for damaged in "seed-2/run.json", "seed-3/valid/metrics.json", ".outcomes/seed-4.job":
        assert f"{Path('s', damaged)} is damaged" in said
    rows = [line.split() for line in said.splitlines() if line.strip().startswith("seed-")]
    assert rows == [["seed-9", "90", "90"], ["seed-0", "n/a", "n/a"]]


@pytest.mark.slow
def test_a_search_goes_on_after_trials_without_a_score(cli, scored):
    search = ("train", "-m", *OPTUNA, "hydra.sweeper.n_trials=6", "out=s")
    said = cli(*search, "seed=0,1,2", status=2)
    assert said.count("Running") == 6 and said.count("error:") == 1 and "unlucky" in said
    assert OmegaConf.load("s/optimization_results.yaml").best_value == 20
    for seeds in "1,5", "6,1":  # one of these ends on the failure
        said = cli(*search, "hydra/sweeper/sampler=grid", f"seed={seeds}", status=2)
        assert said.count("error:") == 1
    assert OmegaConf.load("s/optimization_results.yaml").best_value == 60


@pytest.mark.slow
def test_a_search_without_any_score_says_so(cli, scored):
    said = cli("train", "-m", *OPTUNA, "hydra.sweeper.n_trials=2", "seed=0,1", status=2)
    assert said.count("Running") == 2 and "No trial has a validation score" in said


@pytest.mark.parametrize(
    ("name", "text", "sweeper"),
    [
        ("multirun.yaml", "hydra: {job: {name: my_app}}", ()),
        ("multirun.yaml", "notes: [", ()),
        pytest.param(
            "optimization_results.yaml",
            "{name: optuna, best_value: 1}",
            OPTUNA,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_sweep_overwrites_no_file_of_someone_elses(cli, scored, name, text, sweeper):
    Path(name).write_text(text)
    assert f"{name} is not from" in cli("train", "-m", *sweeper, "seed=2,3", "out=.", status=2)
    assert {file.name: file.read_text() for file in Path().iterdir()} == {name: text}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.thorough_variants
def test_a_launcher_gives_the_same_runs(tmp_path, one_by_one, launcher):
    quiet = ("-W", "ignore")  # the plugins' own deprecations
    python(*quiet, "-m", "trl_trading", *SWEEP, f"hydra/launcher={launcher}", "out=s", cwd=tmp_path)
    assert weights(tmp_path / "s") == weights(one_by_one)


def launcher_of(cli, *arguments):
    return OmegaConf.create(cli(*arguments, "-m", "--cfg", "hydra")).hydra.launcher


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "cpus", "gpus"),
    [
        ("train threads=3", 3, None),
        ("train threads=2 collector=async collector.workers=4 device=cuda", 2 + 4, 1),
        ("walkforward jobs=3 collector=sync device=cuda:1", 3 * (1 + 2), 2),
        ("train device=cuda hydra.launcher.gres=gpu hydra.launcher.cpus_per_task=7", 7, None),
    ],
)
def test_slurm_is_asked_for_what_a_run_needs(cli, typed, cpus, gpus):
    slurm = launcher_of(cli, *typed.split(), "hydra/launcher=slurm")
    assert (slurm.cpus_per_task, slurm.gpus_per_node, slurm.max_num_timeout) == (cpus, gpus, 20)


@pytest.mark.slow
def test_ray_is_asked_for_what_a_run_needs(cli):
    ray = launcher_of(cli, "train", "collector=sync", "device=cuda", "hydra/launcher=ray_cluster")
    assert dict(ray.ray.remote) == {"num_cpus": 1 + 2, "num_gpus": 1}


@pytest.mark.slow
def test_joblib_shares_the_cores_by_the_most_demanding_run(cli, monkeypatch):
    asked = []

    def parallel(n_jobs, **_):
        asked.append(n_jobs)
        return lambda jobs: []

    monkeypatch.setattr("joblib.cpu_count", lambda: 60)
    monkeypatch.setattr(
        import_module("hydra_plugins.hydra_joblib_launcher._core"), "Parallel", parallel
    )
    cli("train", "-m", "threads=range(3,5)", "collector=single,sync", "hydra/launcher=joblib")
    assert asked == [60 // (4 + 2)]


@pytest.mark.slow
def test_submitit_keeps_its_signal_handlers():
    from submitit.core import job_environment

    theirs = job_environment.SignalHandler(None, None, None).bypass
    before = signal.signal(signal.SIGTERM, theirs)
    try:
        with SignalHandler("") as ours:
            assert signal.getsignal(signal.SIGTERM) == theirs
            assert signal.getsignal(signal.SIGINT).__self__ is ours
    finally:
        signal.signal(signal.SIGTERM, before)


# In its first process, a run gets what Slurm sends to a job that it ends, once it has a checkpoint.
PREEMPTED = """
import signal
from pathlib import Path
from trl_trading.losses import PPO
from trl_trading.training import Trainer

class Loss(PPO):
    pass

def rounds(trainer, plain=Trainer.rounds):
    with Path("starts").open("a") as starts:
        print(trainer.frames, file=starts)
    for row in plain(trainer):
        if not Path("signalled").exists() and list(Path("s/run/checkpoint").glob("*.pt")):
            Path("signalled").touch()
            signal.raise_signal(signal.SIGTERM)
            yield row
            signal.raise_signal(signal.SIGUSR2)
        else:
            yield row

Trainer.rounds = rounds
"""


@pytest.mark.slow
def test_a_job_that_submitit_requeues_goes_on_from_its_checkpoint(tmp_path, one_by_one):
    (tmp_path / "preempted.py").write_text(PREEMPTED)
    chosen = ("loss._target_=preempted.Loss", "checkpoint_every=1", "hydra/launcher=submitit_local")
    command = ("train", "-m", *SMALL, *chosen, "out=s")
    python("-W", "ignore", "-m", "trl_trading", *command, cwd=tmp_path)
    first, second = map(int, (tmp_path / "starts").read_text().split())
    assert first == 0 < second
    assert weights(tmp_path / "s") == {"run": weights(one_by_one)[NAMES[0]]}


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
