"""What a user waits for besides training, in CPU seconds, beside the other side in one run.

python -m benchmarks.waiting
"""

import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common import ROOT

RELEASED = "f7bccf0"
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
RISK_PARITY = """
import time
from trl_trading.data import Slow
from trl_trading.strategies import RiskParity
bars = Slow(bars=1000, num_assets=500).load()
close = bars.array("close")
bars = bars.with_fields({"close": close * close[:, :1] ** 1.5})  # a common factor
RiskParity().weights(bars.head(60))
started = time.process_time()
RiskParity().weights(bars)
print(time.process_time() - started)
"""


def python(folder, *words):
    line = [sys.executable, *words]
    return subprocess.run(line, cwd=folder, env=ONE_THREAD, capture_output=True, text=True)


def seconds(folder, *words, status=0):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    assert (done := python(folder, *words)).returncode == status, done.stderr
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main():
    with TemporaryDirectory() as folder:
        command = partial(seconds, folder, "-m", "trl_trading")
        command("train", "data.start=2011-01-01", "frames=4096", "out=run")
        (old := Path(folder, "old")).mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=old, check=True)
        work = {
            "`import torchrl.envs`": partial(seconds, folder, "-c", "import torchrl.envs"),
            "`orders` on a small file": partial(command, "orders", "run=run"),
            "`data` on a small file": partial(command, "data", "data.start=2011-01-01"),
            "refusing a mistyped key": partial(command, "train", "env.fe=0.1", status=2),
            "`risk_parity` in release 0.1": lambda: float(python(old, "-c", RISK_PARITY).stdout),
            "`risk_parity` on 500 assets": lambda: float(python(ROOT, "-c", RISK_PARITY).stdout),
        }
        rounds = [[job() for job in work.values()] for _ in range(4)][1:]  # the first warms up
    found = list(map(median, zip(*rounds, strict=True)))
    print("| work | CPU seconds | ratio |\n" + "| --- " * 3 + "|")
    for number, name in enumerate(work):
        print(f"| {name} | {found[number]:.2f} | {found[number] / found[4 * (number > 3)]:.2f} |")


if __name__ == "__main__":
    main()
