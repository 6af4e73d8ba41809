"""What the features that are switched off cost: the default env beside one that lacks them.

python -m benchmarks.switched_off
"""

from statistics import median
from unittest.mock import patch

import torch

from benchmarks.speed import DEFAULT_ENV, env_steps
from trl_trading import ledger
from trl_trading.envs.simulator import Simulator


def bare(self, state, orders, journal):
    """A bar with fills at the open and a mark at the close, and nothing else."""
    market, bar = self.market, state.bar + 1
    quote = market.quote(bar, market.open.index_select(0, bar))
    fill = ledger.execute(state.account, orders.quantity * state.tradable, quote, self.terms)
    account, price = ledger.settle(state.account, fill), market.close.index_select(0, bar)
    equity = ledger.equity(account, price)
    return state._replace(
        bar=bar, price=price, tradable=quote.live, equity=equity, **account._asdict()
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    ratios = []
    for _ in range(21):
        whole = env_steps(*DEFAULT_ENV)
        with patch.object(Simulator, "advance", bare):
            ratios.append(env_steps(*DEFAULT_ENV) / whole)
    print(f"The default env takes {median(ratios) - 1:.1%} longer than the bare one.")
