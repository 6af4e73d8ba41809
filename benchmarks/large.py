"""Long and wide markets through the commands, less their imports.

python -m benchmarks.large
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
MINUTES, TRAINED = 500_000, 3_000
TIMED = """
import resource, sys, time
import trl_trading.commands.backtest, trl_trading.commands.train
from trl_trading.cli.main import main
started = time.perf_counter()
assert main(sys.argv[1:]) == 0
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


def write_market(path, times, assets, volatility):
    rng = np.random.default_rng(0)
    moves = rng.normal(0, volatility, (len(times), assets + 1))
    close = 50 * np.exp((moves[:, 1:] + moves[:, :1] / 2).cumsum(0))
    opening = np.vstack([close[:1], close[:-1]])
    high, low = np.maximum(opening, close) * 1.0001, np.minimum(opening, close) * 0.9999
    prices = {"open": opening, "high": high, "low": low, "close": close}
    names = np.tile([f"S{each}" for each in range(assets)], len(times))
    table = {"time": times.repeat(assets), "asset": names, "volume": 1e6}
    pd.DataFrame(table | {name: each.ravel() for name, each in prices.items()}).to_parquet(path)
    return f"data.path={path}"


def command(*arguments):
    """Its seconds, and its peak memory in GB."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    line = [sys.executable, "-c", TIMED, *arguments]
    said = subprocess.run(line, cwd=ROOT, env=env, check=True, stdout=subprocess.PIPE, text=True)
    return tuple(map(float, said.stdout.splitlines()[-1].split()))


def measure(folder, bars):
    times = pd.date_range("2020-01-01", periods=TRAINED + bars, freq="min")
    minutes = write_market(folder / "minutes.parquet", times, 1, 3e-4)
    weights = np.random.default_rng(0).random(bars).round(3)
    actions, run = folder / "actions.csv", folder / "run"
    pd.DataFrame({"time": times[TRAINED:], "S0": weights}).to_csv(actions, index=False)
    short = write_market(folder / "short.parquet", times[: TRAINED + 500], 1, 3e-4)
    periods = f"data.valid_start={times[TRAINED - 500]}", f"data.test_start={times[TRAINED]}"
    command("train", short, *periods, "env.fee=1e-6", "frames=4096", f"out={run}")
    replay = ("backtest", f"actions={actions}", minutes, "env.fee=1e-6", f"out={folder}/a")
    replayed, _ = command(*replay)
    stepped, _ = command("backtest", f"run={run}", minutes, f"out={folder}/b")
    wide = write_market(folder / "wide.parquet", pd.bdate_range("2000", periods=5040), 500, 0.015)
    smallest = ("frames=1", "collector.frames_per_batch=256")
    seconds, peak = command("train", wide, *smallest, f"out={folder}/c")
    learning = json.loads((folder / "c" / "run.json").read_text())["train_seconds"]
    return bars / replayed, bars / stepped, seconds - learning, peak


def main():
    with TemporaryDirectory() as scratch:
        found = measure(Path(scratch), MINUTES)
    names = (
        "minute bars a second, an actions file",
        "minute bars a second, a policy",
        "seconds of `train` on 500 assets over 20 years, without the learning",
        "its peak memory in GB",
    )
    for name, figure in zip(names, found, strict=True):
        print(f"| {name} | {figure:,.5g} |")


if __name__ == "__main__":
    main()
