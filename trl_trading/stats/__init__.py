"""Statistics of return series."""

from trl_trading.stats.metrics import drawdown, regress, sharpe, simple_returns, summarize
from trl_trading.stats.trades import round_trips

__all__ = ["drawdown", "regress", "round_trips", "sharpe", "simple_returns", "summarize"]
