"""TorchRL transforms for a `TradingEnv`: what the policy sees, rewards and risk overlays."""

from trl_trading.transforms.account import AccountHistory, AccountState, Feedback
from trl_trading.transforms.base import Flatten, Observation
from trl_trading.transforms.features import (
    AverageGradients,
    Calendar,
    Columns,
    Covariance,
    Indicators,
    MarketFeature,
    Ranks,
    ReturnWindow,
    TimeFrame,
    Turbulence,
    market_feature,
)
from trl_trading.transforms.normalize import Normalize, Standardize
from trl_trading.transforms.overlays import (
    ExposureLimits,
    Overlay,
    StopLoss,
    TurnoverCap,
    VolatilityScaling,
    VolatilityTarget,
)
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
from trl_trading.transforms.risk_model import RiskModel
from trl_trading.transforms.scaled_returns import ScaledReturns
from trl_trading.transforms.tracking import TrackingLots
from trl_trading.utils.parts import pure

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
    "ExposureLimits",
    "Feedback",
    "Flatten",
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
    "RiskModel",
    "ScaledReturns",
    "Standardize",
    "StopLoss",
    "TimeFrame",
    "TrackingLots",
    "Turbulence",
    "TurnoverCap",
    "TurnoverPenalty",
    "VolatilityScaling",
    "VolatilityTarget",
    "market_feature",
    "pure",
]
