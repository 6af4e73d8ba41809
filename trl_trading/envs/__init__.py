"""The trading env and the small parts that it is made of."""

from trl_trading.envs.account import AccountConfig, Orders
from trl_trading.envs.episodes import RandomEpisodes, SequentialEpisodes
from trl_trading.envs.execution import ExecutionEnv
from trl_trading.envs.gymnasium import Gym
from trl_trading.envs.rules import FlattenAt, MaxDrawdown, MaxTurbulence, ProfitTarget, Session
from trl_trading.envs.schemes import (
    ActionScheme,
    Brackets,
    Positions,
    Risk,
    Shares,
    Signals,
    Weights,
)
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import derive
from trl_trading.ledger import State

__all__ = [
    "AccountConfig",
    "ActionScheme",
    "Brackets",
    "ExecutionEnv",
    "FlattenAt",
    "Gym",
    "MaxDrawdown",
    "MaxTurbulence",
    "Orders",
    "Positions",
    "ProfitTarget",
    "RandomEpisodes",
    "Risk",
    "SequentialEpisodes",
    "Session",
    "Shares",
    "Signals",
    "State",
    "TradingEnv",
    "Weights",
    "derive",
]
