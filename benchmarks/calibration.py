"""How often `compare` finds an edge in simulated sweeps, with and without one.

python -m benchmarks.calibration
"""

from collections import Counter

import numpy as np
import pandas as pd

from trl_trading.evaluation.comparison import compare

BARS, CONFIGS, SEEDS = 1000, 10, 3
VOLATILITY, OWN = 0.01, 0.004


def shocks(rng, columns):
    """GARCH(1, 1) of unit variance, with Student's t of 5 degrees."""
    draws = rng.standard_t(5, (2 * BARS, columns)) * (3 / 5) ** 0.5
    variance = np.ones(columns)
    for row in draws:
        row *= variance**0.5
        variance = 0.02 + 0.08 * row**2 + 0.9 * variance
    return draws


def sweep(seed, errors):
    """The verdict on strategies that ride a rising market, with an edge of so many errors."""
    rng = np.random.default_rng(seed)
    market, *own = shocks(rng, 1 + CONFIGS * SEEDS).T
    market = 0.0004 + VOLATILITY * market
    edge = errors * OWN / (BARS * SEEDS) ** 0.5
    runs = {
        str(run): pd.DataFrame(
            {"agent": rng.uniform(0, 1.5) * market + OWN * each + edge, "buy_and_hold": market}
        )
        for run, each in enumerate(own)
    }
    configs = {str(config): list(runs)[config::CONFIGS] for config in range(CONFIGS)}
    valid = {name: run[:BARS] for name, run in runs.items()}
    return compare(configs, valid, lambda name: runs[name][BARS:], 252).verdict.verdict


def verdicts(errors, sweeps=500):
    return Counter(sweep(seed, errors) for seed in range(sweeps))


if __name__ == "__main__":
    for errors in 0, 3:
        print(f"An edge of {errors} standard errors: {dict(verdicts(errors))}")
