"""The ordinary figures of an equity curve. One that is undefined is None."""

import math

import numpy as np

# Returns that vary by less than this are constant but for rounding.
_FLAT = 1e-12


def simple_returns(equity: np.ndarray) -> np.ndarray:
    """Returns along the last axis. A ruined account loses 100% once, and then nothing."""
    before, after = equity[..., :-1], np.maximum(equity[..., 1:], 0)
    return np.divide(after, before, out=np.ones_like(after), where=before > 0) - 1


def drawdown(equity: np.ndarray) -> np.ndarray:
    """The fraction lost since the highest value so far."""
    return 1 - equity / np.maximum.accumulate(equity)


def sharpe(excess: np.ndarray, bars_per_year: float) -> float | None:
    """The yearly Sharpe ratio of per-bar returns above the cash rate."""
    if excess.size < 2 or (deviation := excess.std(ddof=1)) < _FLAT:
        return None
    return float(excess.mean() / deviation * math.sqrt(bars_per_year))


def summarize(
    equity: np.ndarray,
    bars_per_year: float,
    *,
    cash_returns: np.ndarray | float = 0.0,
    traded: np.ndarray | float = 0.0,
    costs: float = 0.0,
) -> dict[str, float | None]:
    """The figures of `metrics.json` for one account.

    Args:
        equity: `[bars]`, the value at each close, from the starting value.
        cash_returns: `[bars - 1]`, what cash earned from each close to the next.
        traded: `[bars - 1]`, the value bought and sold from each close to the next.
        costs: all trading costs, in the account's currency.
    """
    returns = simple_returns(equity)
    years = len(returns) / bars_per_year
    growth = equity[-1] / equity[0]
    before = np.where(equity[:-1] > 0, equity[:-1], np.inf)
    with np.errstate(over="ignore"):
        figures = {
            "total_return": growth - 1,
            "annual_return": np.maximum(growth, 0) ** (1 / years) - 1,
            "volatility": returns.std(ddof=1) * bars_per_year**0.5 if len(returns) > 1 else None,
            "sharpe": sharpe(returns - cash_returns, bars_per_year),
            "max_drawdown": drawdown(equity).max(),
            "turnover": (traded / before).sum() / years,
            "costs": costs,
        }
    return {
        name: float(value) if value is not None and math.isfinite(value) else None
        for name, value in figures.items()
    }
