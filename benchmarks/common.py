"""What the benchmarks share."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import trl_trading as tt
from trl_trading.experiment.build import make_device
from trl_trading.experiment.config import Config
from trl_trading.experiment.experiment import Experiment
from trl_trading.runs.training import TrainingJob
from trl_trading.tasks.base import make_task
from trl_trading.utils.process import isolated

ROOT = Path(__file__).parents[1]


@contextmanager
def peers(name="finrl"):
    """A function that runs a job of `peers/NAME_jobs.py`, where `make bench` installed its peer."""
    script = ROOT / "benchmarks" / "peers" / f"{name}_jobs.py"
    command = [ROOT / ".bench" / name / "bin" / "python", script]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=one_thread, **pipes) as process:

        def ask(name, **arguments):
            print(json.dumps([name, arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@contextmanager
def job(*overrides):
    """What `train` builds, to be run without back-tests or a folder."""
    config = Config.of(tt.compose(*overrides))
    with isolated(config.seed, config.threads, make_device(config.device)):
        yield TrainingJob(make_task(Experiment(config).configured(out="unwritten")))
