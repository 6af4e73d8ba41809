"""How often `compare` finds an edge in simulated sweeps, with and without one.

python -m benchmarks.calibration
"""

from collections import Counter

import numpy as np
import pandas as pd

from trl_trading.evaluation.comparison import compare_returns
from trl_trading.evaluation.result import BENCHMARK
from trl_trading.stats import simple_returns
from trl_trading.stats.metrics import market_benchmarks
from trl_trading.stats.verdict import Caveats

BARS, CONFIGS, SEEDS, ASSETS = 1000, 10, 3, 10
VOLATILITY, OWN = 0.01, 0.004
TIMES = pd.bdate_range("2020-01-01", periods=BARS + 1)


def shocks(rng, columns):
    """GARCH(1, 1) of unit variance, with Student's t of 5 degrees."""
    draws = rng.standard_t(5, (2 * BARS, columns)) * (3 / 5) ** 0.5
    variance = np.ones(columns)
    for row in draws:
        row *= variance**0.5
        variance = 0.02 + 0.08 * row**2 + 0.9 * variance
    return draws


def one_asset(rng):
    """The returns that the runs ride, and those that they are measured against."""
    market = 0.0004 + VOLATILITY * shocks(rng, 1)[:, 0]
    return market, pd.DataFrame({"buy_and_hold": market})


def late_listings(rng):
    """Half of the assets list at random times within the period."""
    return listing(rng, np.append([0] * 5, rng.integers(1, BARS, 5)))


def narrow_benchmark(rng):
    """Buy-and-hold has one asset, and the other nine list on the third bar."""
    return listing(rng, np.append(0, [2] * 9))


def listing(rng, first_bars):
    """Rising assets with a common factor. The runs ride equal parts of those that are listed."""
    common, *own = shocks(rng, 1 + ASSETS).T
    returns = 0.0008 + VOLATILITY * (0.5 * common + np.array(own)).T
    listed = np.arange(BARS + 1)[:, None] >= first_bars
    ridden, benchmarks = [], []
    for period in returns[:BARS], returns[BARS:]:
        prices = pd.DataFrame(np.vstack([np.ones(ASSETS), 1 + period]).cumprod(0), TIMES)
        values = market_benchmarks(prices, listed)
        values.insert(0, "buy_and_hold", prices.loc[:, listed[0]].mean(axis="columns"))
        benchmarks.append(pd.DataFrame(simple_returns(values.to_numpy().T).T, columns=[*values]))
        ridden.append((period * listed[:-1]).sum(1) / listed[:-1].sum(1))
    return np.concatenate(ridden), pd.concat(benchmarks, ignore_index=True)


def several_benchmarks(rng):
    """The runs ride the market, a trend rule on it, and three correlated factors with premiums."""
    own = shocks(rng, 4)
    market, factors = 0.0004 + VOLATILITY * own[:, 0], own[:, 1:] + 0.5 * own.sum(1)[:, None]
    trend = market * np.sign(pd.Series(market).rolling(60).sum().shift().fillna(0))
    table = pd.DataFrame(0.0005 + 0.3 * VOLATILITY * factors).assign(buy_and_hold=market, t=trend)
    chosen = table.add_prefix(BENCHMARK)
    return table.to_numpy() @ rng.uniform(0, 1, 5), table[["buy_and_hold"]].join(chosen)


MARKETS = (one_asset, late_listings, narrow_benchmark, several_benchmarks)


def sweep(seed, errors, make_market):
    """The verdict on strategies that ride a rising market, with an edge of so many errors."""
    rng = np.random.default_rng(seed)
    market, benchmarks = make_market(rng)
    edge = errors * OWN / (BARS * SEEDS) ** 0.5
    runs = {
        str(run): pd.DataFrame(
            np.column_stack([rng.uniform(0, 1.5) * market + OWN * own + edge, benchmarks]),
            columns=["agent", *benchmarks],
        )
        for run, own in enumerate(shocks(rng, CONFIGS * SEEDS).T)
    }
    configs = {str(config): list(runs)[config::CONFIGS] for config in range(CONFIGS)}
    valid = {name: run[:BARS] for name, run in runs.items()}
    return compare_returns(
        configs, valid, lambda name: (runs[name][BARS:], Caveats()), 252
    ).verdict.verdict


def verdicts(errors, make_market=one_asset, sweeps=300):
    return Counter(sweep(seed, errors, make_market) for seed in range(sweeps))


if __name__ == "__main__":
    for market in MARKETS:
        for errors in 0, 3:
            found = dict(verdicts(errors, market))
            print(f"{market.__name__}, an edge of {errors} standard errors: {found}", flush=True)
