"""TorchRL transforms for a `TradingEnv`: what the policy sees, rewards and risk overlays."""

from trl_trading.transforms.account import AccountHistory, AccountState
from trl_trading.transforms.base import Observation
from trl_trading.transforms.feature import MarketFeature, market_feature
from trl_trading.transforms.feedback import Feedback
from trl_trading.transforms.market import (
    AverageGradients,
    Calendar,
    Columns,
    Covariance,
    Indicators,
    Ranks,
    ReturnWindow,
    TimeFrame,
    Turbulence,
)
from trl_trading.transforms.normalize import Normalize
from trl_trading.transforms.overlays import Overlay, StopLoss, TurnoverCap, VolatilityTarget
from trl_trading.transforms.rewards import (
    DifferentialSharpe,
    DrawdownPenalty,
    ExcessReturn,
    LogReturn,
    LowCashPenalty,
    MeanVariance,
    Penalty,
    PotentialShaping,
    Profit,
    Reward,
    TurnoverPenalty,
)
from trl_trading.transforms.standardize import Standardize

__all__ = [
    "AccountHistory",
    "AccountState",
    "AverageGradients",
    "Calendar",
    "Columns",
    "Covariance",
    "DifferentialSharpe",
    "DrawdownPenalty",
    "ExcessReturn",
    "Feedback",
    "Indicators",
    "LogReturn",
    "LowCashPenalty",
    "MarketFeature",
    "MeanVariance",
    "Normalize",
    "Observation",
    "Overlay",
    "Penalty",
    "PotentialShaping",
    "Profit",
    "Ranks",
    "ReturnWindow",
    "Reward",
    "Standardize",
    "StopLoss",
    "TimeFrame",
    "Turbulence",
    "TurnoverCap",
    "TurnoverPenalty",
    "VolatilityTarget",
    "market_feature",
]
