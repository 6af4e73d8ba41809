"""Rules and supervised models that give target weights, and go wherever a policy goes."""

from trl_trading.strategies.base import Strategy, strategy
from trl_trading.strategies.baselines import (
    BuyAndHold,
    Cash,
    EqualWeight,
    InverseVolatility,
    MinVariance,
    Momentum,
    RiskParity,
)
from trl_trading.strategies.blends import Blend, Fixed
from trl_trading.strategies.forecasts import Forecast
from trl_trading.strategies.rules import (
    carry,
    equal_volatility,
    long_short_momentum,
    olmar,
    pamr,
    trend,
    trend_carry,
)

__all__ = [
    "Blend",
    "BuyAndHold",
    "Cash",
    "EqualWeight",
    "Fixed",
    "Forecast",
    "InverseVolatility",
    "MinVariance",
    "Momentum",
    "RiskParity",
    "Strategy",
    "carry",
    "equal_volatility",
    "long_short_momentum",
    "olmar",
    "pamr",
    "strategy",
    "trend",
    "trend_carry",
]
