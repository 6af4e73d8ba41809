"""What universes and constraints cost, by the number of assets.

python -m benchmarks.books
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

import trl_trading as tt
from benchmarks import work
from benchmarks.large import write_market
from benchmarks.scale import interleaved

LIMITS = (
    *("env.short=true", "env.leverage=2", "env.max_net=0.1", "env.max_beta=0.1"),
    "env.max_group.sector=0.02",
)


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


if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        by_assets(Path(scratch))
