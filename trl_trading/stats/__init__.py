"""Statistics of return series."""

from trl_trading.stats.metrics import (
    drawdown,
    regress,
    round_trips,
    sharpe,
    simple_returns,
    summarize,
)

__all__ = ["drawdown", "regress", "round_trips", "sharpe", "simple_returns", "summarize"]
