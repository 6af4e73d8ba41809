"""What universes and constraints cost: with more assets, and when they are switched off.

python -m benchmarks.books [COMMIT]
"""

import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

import trl_trading as tt
from benchmarks import work
from benchmarks.large import ROOT, checkout, write_market
from benchmarks.scale import interleaved

LIMITS = (
    *("env.short=true", "env.leverage=2", "env.max_net=0.1", "env.max_beta=0.1"),
    "env.max_group.sector=0.02",
)
# Run in a commit's own tree. For each line of input, it gives a rate of steps.
STEPPER = """
import sys, torch, trl_trading as tt
from benchmarks import work
torch.set_num_threads(1)
env = tt.make_env(tt.compose(*getattr(work, sys.argv[1])))
for _ in sys.stdin:
    print(work.steps_of(env, 252), flush=True)
"""


def index_market(folder, assets):
    """Ten sectors, and a third each of assets that stay members, that join and that leave."""
    times, names = pd.bdate_range("2010", periods=1500), [f"S{each}" for each in range(assets)]
    path = write_market(folder / f"{assets}.parquet", times, assets, 0.015)
    number = pd.Series(np.arange(assets), pd.Index(names, name="asset"))
    change = pd.Series(np.random.default_rng(0).choice(times, assets), number.index)
    table = {"start": change.where(number % 3 == 1), "end": change.where(number % 3 == 2)}
    pd.DataFrame(table).assign(sector=number % 10).to_csv(file := folder / f"{assets}.csv")
    return path, f"data.universe={file}", f"data.info={file}"


def by_assets(folder, counts=(40, 160, 640, 2560)):
    envs = [tt.make_env(tt.compose(*index_market(folder, count), *LIMITS)) for count in counts]
    rates = interleaved(*(partial(work.steps_of, env, 20) for env in envs), repeats=5)
    for count, env, rate in zip(counts, envs, rates, strict=True):
        step = 1000 * env.num_envs / rate
        print(f"{count} assets: {step:.2f} ms a step, {1000 * step / count:.1f} µs an asset")


def switched_off(earlier, market, pairs=60):
    """The median ratio of a plain account's time for a step to that in the tree `earlier`."""

    def rate(process):
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    line = [sys.executable, "-c", STEPPER, market]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ExitStack() as stack:
        old, new = (
            stack.enter_context(subprocess.Popen(line, cwd=tree, env=env, **pipes))
            for tree in (earlier, ROOT)
        )
        return median([rate(old) / rate(new) for _ in range(pairs + 1)][1:])


def main(commit="081fb96"):
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        by_assets(Path(scratch))
        earlier = checkout(commit, Path(scratch, "tree"))
        for market in "ONE_ASSET", "THIRTY":
            print(f"{market}: a step takes {switched_off(earlier, market):.3f} times {commit}'s")


if __name__ == "__main__":
    main(*sys.argv[1:])
