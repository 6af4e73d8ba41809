"""The trading env and the small parts that it is made of."""

from trl_trading.envs.broker import Broker
from trl_trading.envs.episodes import Pieces, RandomEpisodes
from trl_trading.envs.gym import Gym
from trl_trading.envs.hours import FlattenAt, Session
from trl_trading.envs.rules import MaxDrawdown, MaxTurbulence, ProfitTarget
from trl_trading.envs.schemes import ActionScheme, Brackets, Positions, Shares, Signals, Weights
from trl_trading.envs.state import Orders, State
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.wrapping import derive

__all__ = [
    "ActionScheme",
    "Brackets",
    "Broker",
    "FlattenAt",
    "Gym",
    "MaxDrawdown",
    "MaxTurbulence",
    "Orders",
    "Pieces",
    "Positions",
    "ProfitTarget",
    "RandomEpisodes",
    "Session",
    "Shares",
    "Signals",
    "State",
    "TradingEnv",
    "Weights",
    "derive",
]
