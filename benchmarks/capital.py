"""How closely whole lots follow a walk-forward of futures, at a capital that stays the same.

python -m benchmarks.capital RUN [OVERRIDE ...]

A back-test compounds, so that a small account soon is a large one. Here each bar's profit is
withdrawn, and each loss is made up.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from trl_trading.envs import TradingEnv
from trl_trading.experiment.experiment import Experiment
from trl_trading.tasks.trading.folds import load_fold_policies, stitch_folds


def returns(run, *overrides):
    found, trade = [], TradingEnv.trade

    def trade_and_withdraw(env, orders):
        state = trade(env, orders)
        found.append(float(state.equity) / env.account.cash - 1)
        env.adopt(state._replace(cash=state.initial, equity=state.initial))
        return env.state

    experiment, folds = Experiment.open(run, overrides), load_fold_policies(Path(run))
    first = int(experiment.bars.times.searchsorted(pd.Timestamp(folds[0].start)))
    with patch.object(TradingEnv, "trade", trade_and_withdraw):
        stitch_folds(folds, experiment, first)
    return np.array(found)


def main(run, *overrides):
    torch.set_num_threads(1)
    books = {"fractions": returns(run, *overrides, "env.lot_size=0")}
    for cash in 250_000, 100_000:
        lots = ("env.lot_size=1", "env.rounding=tracking", f"env.cash={cash}")
        books[f"{cash:,}"] = returns(run, *overrides, *lots)
    print("| capital | correlation | Sharpe ratio | volatility |")
    for name, own in books.items():
        correlation, risk = np.corrcoef(own, books["fractions"])[0, 1], own.std() * 252**0.5
        print(f"| {name} | {correlation:.3f} | {own.mean() * 252 / risk:.2f} | {risk:.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
