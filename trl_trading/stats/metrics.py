"""The standard metrics of an equity curve. An undefined metric is None."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import pandas as pd

# Returns that vary by less than this are constant but for rounding.
EPSILON = 1e-12
MIN_RETURNS = 30  # the fewest returns that are tested
MIN_YEARS = 0.5  # the shortest period whose return is shown annualised
MONTHLY, AT_LISTINGS = "all_listed_monthly", "all_listed"


def simple_returns(equity: np.ndarray) -> np.ndarray:
    """Compute returns along the last axis. A ruined account returns -100% once, and then 0."""
    before, after = equity[..., :-1], np.maximum(equity[..., 1:], 0)
    return np.divide(after, before, out=np.ones_like(after), where=before > 0) - 1


def drawdown(equity: np.ndarray) -> np.ndarray:
    """Return the fraction lost since the highest value so far."""
    return 1 - equity / np.maximum.accumulate(equity)


def sharpe(excess: np.ndarray, bars_per_year: float) -> float | None:
    """Return the annualised Sharpe ratio of per-bar returns above the cash rate."""
    if excess.size < 2 or (deviation := excess.std(ddof=1)) < EPSILON:
        return None
    return float(excess.mean() / deviation * math.sqrt(bars_per_year))


def regress(excess: np.ndarray, market: np.ndarray) -> tuple[float, float]:
    """Estimate alpha per bar and beta, by least squares. Against a flat market, beta is 0."""
    centred = market - market.mean()
    beta = centred @ excess / (centred @ centred) if market.std() > EPSILON else 0.0
    return float(excess.mean() - beta * market.mean()), float(beta)


def exposures(excess: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Estimate the betas to `[time, factor]` returns, by least squares. A flat factor gets 0."""
    centred = (factors - factors.mean(0)) * (factors.std(0) > EPSILON)
    return np.linalg.lstsq(centred, excess - excess.mean(), rcond=1e-6)[0]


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
    """Compute the metrics of `metrics.json` for one account.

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
            "sortino": excess.mean() / downside * bars_per_year**0.5
            if downside > EPSILON
            else None,
            "max_drawdown": fall,
            "expected_shortfall": expected_shortfall(returns),
            "calmar": annual / fall if fall > EPSILON else None,
            "alpha": alpha and alpha * bars_per_year,
            "beta": beta,
            "exposure": (gross / solvent)[1:].mean(),
            "turnover": (traded / solvent[:-1]).sum() / years,
            "costs": costs,
        }
    return {name: finite_or_none(value) for name, value in figures.items()}


def expected_shortfall(returns: np.ndarray, share: float = 0.05) -> float | None:
    """Return the mean loss of the worst `share` of the returns; None if that is less than one."""
    if (count := share * len(returns)) < 1:
        return None
    weights = (count - np.arange(len(returns))).clip(0, 1)  # the last counts in part
    return float(-np.sort(returns) @ weights / count) + 0.0


def finite_or_none(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def round_trips(fills: Mapping[str, np.ndarray]) -> dict[str, float | None]:
    """Summarise round trips, which run from flat in an asset back to flat, or to a reversal.

    Args:
        fills: `asset` as a number, `step`, `quantity`, `value` (unsigned) and `cost`, in order of
            time. Every position must start from nothing and end in nothing.
    """
    rows = np.flatnonzero(fills["quantity"])
    rows = rows[np.argsort(fills["asset"][rows], kind="stable")]
    asset, step, quantity, value, cost = (
        fills[name][rows] for name in ("asset", "step", "quantity", "value", "cost")
    )
    by_asset = np.split(quantity, np.flatnonzero(np.diff(asset)) + 1)
    before = np.concatenate([own.cumsum() for own in by_asset]) - quantity
    # The share of each fill that closes a position, rounded to remove floating-point residue.
    closing = (-before / quantity).clip(0, 1).round(9)
    flat = np.abs(before + closing * quantity) <= 1e-8 * np.abs(quantity)
    starts = flat & (closing < 1)
    opened = np.cumsum(starts)
    flow, count = -np.sign(quantity) * value - cost, int(starts.sum()) + 1
    profit = np.bincount(opened - starts, closing * flow, count)[1:]
    profit = profit + np.bincount(opened, (1 - closing) * flow, count)[1:]
    ends = np.zeros(count)
    ends[(opened - starts)[closing > 0]] = step[closing > 0]  # the last of each trip's stays
    bars = ends[1:] - step[starts]
    won, lost = profit[profit > 0].sum(), -profit[profit < 0].sum()
    return {
        "round_trips": len(profit),
        "win_rate": float((profit > 0).mean()) if len(profit) else None,
        "mean_profit": float(profit.mean()) if len(profit) else None,
        "profit_factor": float(won / lost) if lost else None,
        "mean_bars_held": float(bars.mean()) if len(profit) else None,
    }


def market_benchmarks(
    values: pd.DataFrame, listed: np.ndarray, leaves: np.ndarray | bool = False
) -> pd.DataFrame:
    """Compute equal-weight benchmarks of all listed assets, by time, from a value of 1.

    The column `MONTHLY` rebalances each month, and when an asset lists. If any asset lists after
    the first bar, there is also `AT_LISTINGS`, which rebalances only at listings.

    Args:
        values: `[time, asset]`, what holding a unit has been worth.
        listed: `[time, asset]` bool, whether the asset can be held from that close on.
        leaves: `[time]` bool, whether an asset leaves the universe, which counts as a listing does.
    """
    times = pd.DatetimeIndex(values.index)
    lists = np.append(True, (listed[1:] & ~listed[:-1]).any(1)) | leaves
    new_month = np.diff(times.year * 12 + times.month, prepend=0) != 0
    due = {MONTHLY: lists | new_month} | ({AT_LISTINGS: lists} if lists[1:-1].any() else {})
    return pd.DataFrame(
        {k: _equal_parts(values.to_numpy(), listed, v) for k, v in due.items()}, times
    )


def _equal_parts(values: np.ndarray, listed: np.ndarray, rebalances: np.ndarray) -> np.ndarray:
    curve = np.ones(len(values))
    for start, stop in pairwise([*np.flatnonzero(rebalances), len(values) - 1]):
        held = values[start : stop + 1, listed[start]]
        curve[start : stop + 1] = curve[start] * ((held / held[0]).mean(1) if held.size else 1)
    return curve
