"""Resident memory through a run of ten times the default length, checkpoints included.

python -m benchmarks.memory [OVERRIDE ...]
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train = ["train", "frames=10000000", *sys.argv[1:], f"out={folder}"]
        process = psutil.Popen(
            [sys.executable, "-m", "trl_trading", *train], stdout=subprocess.DEVNULL
        )
        sizes = []
        while process.poll() is None:
            sizes.append(process.memory_info().rss / 1e6)
            time.sleep(0.5)
    tenths = (f"{np.median(part):.0f}" for part in np.array_split(sizes, 10))
    print(f"MB in each tenth of the run: {', '.join(tenths)}")
    sys.exit(process.returncode)
