"""The ordinary figures of an equity curve. One that is undefined is None."""

import math

import numpy as np

# Returns that vary by less than this are constant but for rounding.
FLAT = 1e-12
FEWEST_RETURNS = 30  # that are tested
FEWEST_YEARS = 0.5  # whose return is shown as a yearly one


def simple_returns(equity: np.ndarray) -> np.ndarray:
    """Returns along the last axis. A ruined account loses 100% once, and then nothing."""
    before, after = equity[..., :-1], np.maximum(equity[..., 1:], 0)
    return np.divide(after, before, out=np.ones_like(after), where=before > 0) - 1


def drawdown(equity: np.ndarray) -> np.ndarray:
    """The fraction lost since the highest value so far."""
    return 1 - equity / np.maximum.accumulate(equity)


def sharpe(excess: np.ndarray, bars_per_year: float) -> float | None:
    """The yearly Sharpe ratio of per-bar returns above the cash rate."""
    if excess.size < 2 or (deviation := excess.std(ddof=1)) < FLAT:
        return None
    return float(excess.mean() / deviation * math.sqrt(bars_per_year))


def regress(excess: np.ndarray, market: np.ndarray) -> tuple[float, float]:
    """Alpha per bar and beta, by least squares. Against a flat market, beta is 0."""
    centred = market - market.mean()
    beta = centred @ excess / (centred @ centred) if market.std() > FLAT else 0.0
    return float(excess.mean() - beta * market.mean()), float(beta)


def summarize(
    equity: np.ndarray,
    bars_per_year: float,
    *,
    cash_returns: np.ndarray | float = 0.0,
    market: np.ndarray | None = None,
    gross: np.ndarray | float = 0.0,
    traded: np.ndarray | float = 0.0,
    costs: float = 0.0,
) -> dict[str, float | None]:
    """The figures of `metrics.json` for one account.

    Args:
        equity: `[bars]`, the value at each close, from the starting value.
        cash_returns: `[bars - 1]`, what cash earned from each close to the next.
        market: `[bars]`, the value of buy-and-hold.
        gross: `[bars]`, the value of long and short positions together.
        traded: `[bars - 1]`, the value bought and sold from each close to the next.
        costs: all trading costs, in the account's currency.
    """
    if len(equity) == 1:
        flat = summarize(equity.repeat(2), bars_per_year)
        return dict.fromkeys(flat) | {"total_return": 0.0, "max_drawdown": 0.0, "costs": 0.0}
    returns = simple_returns(equity)
    excess, years = returns - cash_returns, len(returns) / bars_per_year
    growth, fall = equity[-1] / equity[0], drawdown(equity).max()
    solvent = np.where(equity > 0, equity, np.inf)
    downside = np.sqrt((excess.clip(max=0) ** 2).mean())
    alpha = beta = None
    if market is not None and len(returns) > 2:
        alpha, beta = regress(excess, simple_returns(market) - cash_returns)
    with np.errstate(over="ignore"):
        annual = np.maximum(growth, 0) ** (1 / years) - 1
        figures = {
            "total_return": growth - 1,
            "annual_return": annual,
            "volatility": returns.std(ddof=1) * bars_per_year**0.5 if len(returns) > 1 else None,
            "sharpe": sharpe(excess, bars_per_year),
            "sortino": excess.mean() / downside * bars_per_year**0.5 if downside > FLAT else None,
            "max_drawdown": fall,
            "calmar": annual / fall if fall > FLAT else None,
            "alpha": alpha and alpha * bars_per_year,
            "beta": beta,
            "exposure": (gross / solvent)[1:].mean(),
            "turnover": (traded / solvent[:-1]).sum() / years,
            "costs": costs,
        }
    return {name: defined(value) for name, value in figures.items()}


def defined(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
