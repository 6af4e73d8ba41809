"""Scoring a policy against the best rule that knows the model of `data=slow`.

python -m benchmarks.slow [SETTING ...]
"""

import sys
import tempfile
from functools import cache
from statistics import mean

import numpy as np

import trl_trading as tt
from trl_trading.data import Period, Slow
from trl_trading.envs import SequentialEpisodes, derive
from trl_trading.evaluation.runner import trade_episode

FEE = 0.001
UNSEEN = Slow(seed=1000)
SEEDS = range(5)
_WARM_UP = 300


def sharpe(weights, signal):
    """The yearly net Sharpe ratio of `[bar, asset]` weights, with the returns' noise taken out."""
    risks = (weights * UNSEEN.volatilities)[_WARM_UP:]
    gains = (risks * UNSEEN.correlation * signal[_WARM_UP:]).sum(1)
    # Between two decisions, each weight drifts with its asset's price.
    moves = np.random.default_rng(0).normal(0, UNSEEN.volatilities, weights.shape)
    traded = np.abs(weights[1:] - (weights * (1 + moves))[:-1])[_WARM_UP - 1 :].sum(1)
    variance = (risks**2).sum(1).mean() + gains.var()
    return float((gains - FEE * traded).mean() / variance**0.5 * 261**0.5) if variance else 0.0


def band_rule(signal, width):
    """The mean-variance position with a no-trade band, the best form under proportional costs.

    The band grows with the cube root of an asset's cost in units of its volatility.
    """
    band, risks = width * np.cbrt(FEE / UNSEEN.volatilities), np.zeros_like(signal)
    for row in range(1, len(signal)):
        risks[row] = risks[row - 1].clip(signal[row] - band, signal[row] + band)
    return risks / UNSEEN.volatilities * 1e-4


@cache
def best_rule():
    """The unseen bars, and the Sharpe ratio on them of the band rule with the best width."""
    bars = UNSEEN.load()
    signal = bars.array("signal")
    return bars, max(sharpe(band_rule(signal, w), signal) for w in np.arange(0.25, 3.1, 0.25))


def score(policy, env):
    """The policy's Sharpe ratio over the best rule's, on a path that it has not seen."""
    bars, best = best_rule()
    whole = {"period": Period.whole(bars), "episodes": SequentialEpisodes()}
    env = derive(env, bars=bars, num_envs=1, record=True, **whole)
    trade_episode(env, policy)
    blotter, signal = env.base_env.blotter, bars.array("signal")
    track = blotter.track()
    # Each bar opens at the last close, so this is the weight that the next return applies to.
    values = blotter.positions()[1:] * bars.array("close")[track.rows][:-1]
    return sharpe(values / track.equity[:-1, None], signal[track.rows][:-1]) / best


def main(*settings):
    print(f"The best rule has a Sharpe ratio of {best_rule()[1]:.2f}.")
    scores = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            chosen = ("preset=systematic", "data=slow", f"seed={seed}", f"data.seed={seed}")
            run = tt.train(tt.compose(*chosen, *settings, f"out={folder}/run"), quiet=True)
            scores.append(score(run.policy, tt.make_env(run)))
        print(f"seed {seed}: {scores[-1]:.2f} of it", flush=True)
    print(f"mean: {mean(scores):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
