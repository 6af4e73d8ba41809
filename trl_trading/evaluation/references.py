"""What an agent is measured against: baselines beside it, and benchmarks for its alpha."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import pandas as pd

from trl_trading import strategies
from trl_trading.data import Bars
from trl_trading.envs import AccountConfig, TradingEnv
from trl_trading.envs.blotter import TrackRecord
from trl_trading.evaluation.result import MARKET
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import Strategy

# Trades these rows of an env's bars at its costs, as another run does.
Rerun = Callable[[TradingEnv, slice], tuple[TrackRecord, Caveats]]
_ACROSS_ASSETS = ("equal_weight", "min_variance", "inverse_volatility", "long_short_momentum")


def default_baselines(account: AccountConfig) -> dict[str, Strategy]:
    long_only: dict[str, Strategy] = {
        MARKET: strategies.BuyAndHold(),
        "equal_weight": strategies.EqualWeight(),
        "cash": strategies.Cash(),
        "min_variance": strategies.MinVariance(),
        "inverse_volatility": strategies.InverseVolatility(),
        "momentum": strategies.Momentum(),
    }
    long_short = {
        "trend": strategies.trend(),
        "long_short_momentum": strategies.long_short_momentum(),
    }
    return long_only | long_short if account.short else long_only


@dataclass(frozen=True)
class References:
    """The accounts and the returns beside an agent's. Buy-and-hold is always a baseline.

    Attributes:
        baselines: by name; None for those that suit the account.
        benchmarks: the baselines that the verdict's alpha is measured against, by name.
        factors: tables of returns that it is measured against too, by file.
        index: the prices of one more baseline.
    """

    baselines: Mapping[str, Strategy | Rerun] | None = None
    benchmarks: Mapping[str, Strategy | Rerun] = field(default_factory=dict)
    factors: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    index: Bars | None = None

    def accounts(self, env: TradingEnv) -> dict[str, Strategy | Rerun]:
        chosen = default_baselines(env.account) if self.baselines is None else self.baselines
        if self.baselines is None and len(env.bars.assets) == 1:
            chosen = {name: each for name, each in chosen.items() if name not in _ACROSS_ASSETS}
        return {MARKET: strategies.BuyAndHold(), **chosen, **self.benchmarks}

    @property
    def is_plain(self) -> bool:
        """Whether buy-and-hold is the only benchmark."""
        return not self.factors and set(self.benchmarks) <= {MARKET}
