"""Statistics of return series."""

from trl_trading.stats.metrics import drawdown, sharpe, simple_returns, summarize

__all__ = ["drawdown", "sharpe", "simple_returns", "summarize"]
