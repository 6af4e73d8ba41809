"""Scoring a policy against the known optimum of the planted market."""

import numpy as np
import pandas as pd
import torch

from trl_trading.data import Period, Planted
from trl_trading.envs import SequentialEpisodes, derive
from trl_trading.evaluation.runner import run_episode

FEE = 0.001
UNSEEN_SEED = 1000


def band_rule(signal, threshold):
    """Long above the threshold, short below its negative, and otherwise as before."""
    held, positions = np.zeros(len(signal)), []
    for now in signal.T:
        held = np.where(np.abs(now) > threshold, np.sign(now), held)
        positions.append(held)
    return np.stack(positions, 1)


def expected_return(positions, signal, strength):
    """The mean net return of `[account, bar]` positions, with each return's noise taken out."""
    traded = np.abs(np.diff(positions, axis=1, prepend=0))
    return float((positions * strength * signal - FEE * traded).mean())


def score(policy, env, strength=0.001, threshold=0.44, bars=50_000):
    """The policy's expected net return over the best band rule's, on a path it has not seen.

    0.44 is the best threshold, by dynamic programming, for the default strength and fee.
    """
    unseen = Planted(bars=bars, strength=strength, seed=UNSEEN_SEED).load()
    accounts = bars // 500
    env = derive(
        env,
        bars=unseen,
        period=Period.whole(unseen),
        episodes=SequentialEpisodes(accounts),
        num_envs=accounts,
    )
    steps = torch.stack(list(run_episode(env, policy)), 1).cpu()
    rows = steps["bar"].numpy()
    # Each bar opens at the last close, so this is the weight that the bar's return applies to.
    held = steps["next", "position"][..., 0].numpy() * unseen.array("close")[rows, 0]
    positions = held / steps["equity"][..., 0].numpy()
    signal = unseen.array("signal")[rows, 0]
    best = expected_return(band_rule(signal, threshold), signal, strength)
    return expected_return(positions, signal, strength) / best


def write_demonstrations(path, bars, threshold=0.44, discrete=False):
    """An actions file of the band rule, for `env=weights` or for `env=positions`."""
    positions = band_rule(bars.array("signal").T, threshold).T
    pd.DataFrame(positions + discrete, bars.times, bars.assets).to_csv(path)
    return path
