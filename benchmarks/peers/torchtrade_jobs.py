"""TorchTrade, in its own environment: a job per line in, a figure out."""

import json
import sys
import time
import warnings

import numpy as np
import pandas as pd
import torch
from torchtrade.envs.offline.vectorized_sequential import (
    VectorizedSequentialTradingEnv,
    VectorizedSequentialTradingEnvConfig,
)

BARS = 3400


def env_steps(accounts, steps=504):
    close = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, BARS).cumsum())
    prices = dict.fromkeys(("open", "high", "low", "close"), close)
    times = pd.date_range("2020-01-01", periods=BARS, freq="h")
    config = VectorizedSequentialTradingEnvConfig(
        num_envs=accounts,
        window_sizes=10,
        action_levels=[0, 0.5, 1],
        max_traj_length=252,
        transaction_fee=0.001,
    )
    bars = pd.DataFrame({"timestamp": times, **prices, "volume": 1000.0})
    env = VectorizedSequentialTradingEnv(bars, config)
    step, rng = env.reset(), np.random.default_rng(0)
    started = time.perf_counter()
    for _ in range(steps):
        step["action"] = torch.from_numpy(rng.integers(3, size=accounts))
        _, step = env.step_and_maybe_reset(step)
    return steps * accounts / (time.perf_counter() - started)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        print(json.dumps(env_steps(**json.loads(line)[1])), flush=True)
