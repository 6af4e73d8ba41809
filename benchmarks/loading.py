"""Loading large files, beside `pandas.read_csv` with date parsing. Each load is a new process.

python -m benchmarks.loading
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

TIMED = """
import sys, time, pandas as pd
from trl_trading.data import load_bars
started = time.perf_counter()
load_bars(sys.argv[1]) if sys.argv[2] == "ours" else pd.read_csv(sys.argv[1], parse_dates=["time"])
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - started, int(peak.split()[1]) / 1e6)
"""


def write(path, bars, assets, freq):
    rng = np.random.default_rng(0)
    close = (100 * np.exp(rng.normal(0, 3e-4, (bars, assets)).cumsum(0))).round(4).ravel()
    table = {"time": pd.date_range("2004-01-01", periods=bars, freq=freq).repeat(assets)}
    if assets > 1:
        table["ticker"] = np.tile([f"S{index}" for index in range(assets)], bars)
    table |= dict.fromkeys(("open", "high", "low", "close"), close)
    pd.DataFrame(table | {"volume": rng.integers(1, 9999, len(close))}).to_csv(path, index=False)


def timed(path, who):
    return [*map(float, subprocess.check_output([sys.executable, "-c", TIMED, path, who]).split())]


if __name__ == "__main__":
    files = {
        "1 million minute bars": (1_000_000, 1, "min"),
        "5 million minute bars": (5_000_000, 1, "min"),
        "500 assets, 20 years of days": (5040, 500, "B"),
    }
    print("| file | seconds | `read_csv` | ratio | peak GB |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in files.items():
            write(path := Path(folder) / "bars.csv", *shape)
            rounds = [timed(path, "ours") + timed(path, "pandas") for _ in range(3)]
            ours, peak, theirs, _ = map(median, zip(*rounds, strict=True))
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f} | {peak:.2f} |")
