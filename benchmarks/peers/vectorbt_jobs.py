"""vectorbt, in its own environment: a job per line in, a figure out."""

import json
import sys
import time

import numpy as np
import pandas as pd
import vectorbt as vbt

BARS, ASSETS = 3000, 30


def weights_bars():
    """Rebalances on every bar, and gives the account's value and its orders."""
    rng, times = np.random.default_rng(0), pd.date_range("2010-01-01", periods=BARS)
    close = pd.DataFrame(100 * np.exp(rng.normal(0, 0.01, (BARS, ASSETS)).cumsum(0)), times)
    weights = rng.dirichlet(np.ones(ASSETS), BARS)
    started = time.perf_counter()
    portfolio = vbt.Portfolio.from_orders(
        close,
        weights,
        size_type="targetpercent",
        fees=0.001,
        init_cash=1e6,
        cash_sharing=True,
        call_seq="auto",
    )
    portfolio.value(), portfolio.order_records
    return BARS / (time.perf_counter() - started)


if __name__ == "__main__":
    for _ in sys.stdin:
        print(json.dumps(weights_bars()), flush=True)
