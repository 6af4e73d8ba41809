"""Technical indicators, as the `stockstats` package defines them. Each looks only backwards."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data.bars import Bars
from trl_trading.errors import OptionError

_MIN_RETURNS = 20
_LEAST_VOLATILITY = 0.001  # a stale price must not ask for an endless position


class _Prices(NamedTuple):
    close: pd.DataFrame
    high: pd.DataFrame
    low: pd.DataFrame


def log_returns(bars: Bars) -> pd.DataFrame:
    """Return log returns since each asset's previous price; NaN where either price is missing."""
    close = bars["close"]
    return (close / close.ffill().shift()).apply(np.log)


def member_returns(bars: Bars) -> pd.DataFrame:
    """Return simple returns, with NaN for assets that were outside the universe before the bar."""
    was_member = np.vstack([bars.members[:1], bars.members[:-1]])
    return log_returns(bars).apply(np.expm1).where(was_member)


def volatility(bars: Bars, span: int = 60) -> np.ndarray:
    """Return `[time, asset]` yearly volatility, from an exponential average of squared returns.

    It skips an asset's gaps, and is NaN until the asset has 20 returns, or `span` if that is less.
    """
    squares = log_returns(bars).apply(np.expm1) ** 2
    mean = squares.ewm(span=span, min_periods=min(span, _MIN_RETURNS), ignore_na=True).mean()
    return np.sqrt(mean.to_numpy() * bars.bars_per_year).clip(min=_LEAST_VOLATILITY)


def risk_units(bars: Bars, span: int = 60) -> np.ndarray:
    """Return the `[time, asset]` weights that give each equal share of equity a volatility of 1.

    The shares are among the investable assets that have a volatility. The others get 0.
    """
    inverse = np.nan_to_num(1 / volatility(bars, span)) * bars.investable
    return inverse / (inverse > 0).sum(1, keepdims=True).clip(min=1)


def exponential_averages(values: np.ndarray, spans: Sequence[int]) -> np.ndarray:
    """Smooth `[time, asset, feature]` values into `[time, asset, span, feature]`, in float32.

    Each average starts from 0, and stays as it is on a bar whose value is NaN.
    """
    rates = 2 / (np.array(spans, np.float32)[:, None] + 1)
    steps = np.nan_to_num(values.astype(np.float32))[:, :, None], ~np.isnan(values)[:, :, None]
    averages = np.empty((*values.shape[:2], len(spans), values.shape[2]), np.float32)
    last = np.zeros_like(averages[0])
    for row, value, is_known in zip(averages, *steps, strict=True):
        last = np.add(last, (value - last) * (rates * is_known), out=row)
    return averages


def month_starts(bars: Bars) -> np.ndarray:
    """Return `[time]` bool: the bars that are in another month than the bar before."""
    months = bars.times.year * 12 + bars.times.month
    return np.diff(months, prepend=months[0]) != 0


def beta(bars: Bars, length: int = 252) -> np.ndarray:
    """Return `[time, asset]` betas to the equal-weight universe, over the last `length` bars.

    An asset with fewer than 20 returns among those has a beta of 1.
    """
    returns = log_returns(bars).apply(np.expm1)
    market = (returns * 0).add(member_returns(bars).mean(axis="columns"), axis="index")
    fewest = min(length, _MIN_RETURNS)
    covariance = returns.rolling(length, min_periods=fewest).cov(market)
    variance = market.rolling(length, min_periods=fewest).var()
    return (covariance / variance.where(variance > 1e-20)).fillna(1.0).to_numpy()


def indicator(bars: Bars, name: str, scale_free: bool = False) -> np.ndarray:
    """Compute an indicator as `[time, asset]`, on each asset's own bars, skipping its gaps.

    With `scale_free`, an indicator in units of price becomes a fraction of the close.
    """
    compute, length, unit = _parse(name)
    order = None if bars.priced.all() else np.argsort(~bars.priced, axis=0, kind="stable")
    close = bars.array("close")
    high = np.fmax(bars.array("high"), close) if "high" in bars else close
    low = np.fmin(bars.array("low"), close) if "low" in bars else close
    packed = (p if order is None else np.take_along_axis(p, order, 0) for p in (close, high, low))
    prices = _Prices(*(pd.DataFrame(each, copy=False) for each in packed))
    values = compute(prices, length)
    if scale_free and unit != "none":
        values = values / prices.close - (unit == "level")
    if order is None:
        return np.array(values, order="C")
    result = np.empty_like(close)
    np.put_along_axis(result, order, values.to_numpy(), 0)
    return np.where(bars.priced, result, np.nan)


def lookback(name: str) -> int:
    """Return the length of the longest average in an indicator."""
    return {"macd": 26, "boll_ub": 20, "boll_lb": 20}.get(name) or _parse(name)[1]


def turbulence(bars: Bars, length: int = 252) -> np.ndarray:
    """Return `[time]` turbulence: the squared Mahalanobis distance of each bar's returns.

    The distance is from the previous `length` returns, and is NaN until there are that many.
    An asset is included once it has returns on half of those bars.
    """
    returns = member_returns(bars).to_numpy()
    return _distances(returns.tobytes(), len(bars.assets), length).copy()


@lru_cache(maxsize=1)  # a rule and a feature both need it, for each candidate of a fold
def _distances(content: bytes, assets: int, length: int) -> np.ndarray:
    returns = np.frombuffer(content).reshape(-1, assets)
    result = np.full(len(returns), np.nan)
    if len(returns) <= length + 1:
        return result
    windows = np.lib.stride_tricks.sliding_window_view(returns[1:], length + 1, axis=0)
    chunk = max(2**22 // windows[0].size, 1)
    for start in range(0, len(windows), chunk):
        window = windows[start : start + chunk]  # [chunk, asset, length + 1]
        known = ~np.isnan(window[..., :-1])
        count = known.sum(-1, keepdims=True).clip(min=1)
        mean = np.nansum(window[..., :-1], -1, keepdims=True) / count
        counts = (2 * count >= length) & ~np.isnan(window[..., -1:])
        deviation = np.nan_to_num(window - mean) * counts
        past = deviation[..., :-1] / np.sqrt((count - 1).clip(min=1))
        today = deviation[..., -1:]
        inverse = np.linalg.pinv(past @ past.mT, rcond=1e-12, hermitian=True)
        result[length + 1 + start :][:chunk] = (today.mT @ inverse @ today)[:, 0, 0]
    return result


def _sma(p: _Prices, length: int) -> pd.DataFrame:
    return p.close.rolling(length, min_periods=1).mean()


def _smoothed(values: pd.DataFrame, length: int) -> pd.DataFrame:
    return values.fillna(0.0).ewm(alpha=1 / length).mean()


def _macd(p: _Prices, _: int) -> pd.DataFrame:
    return p.close.ewm(span=12).mean() - p.close.ewm(span=26).mean()


def _band(p: _Prices, deviations: int) -> pd.DataFrame:
    return _sma(p, 20) + deviations * p.close.rolling(20, min_periods=1).std()


def _rsi(p: _Prices, length: int) -> pd.DataFrame:
    change = p.close.diff()
    return (100 * _smoothed(change.clip(lower=0), length) / _smoothed(change.abs(), length)).fillna(
        50.0
    )


def _cci(p: _Prices, length: int) -> pd.DataFrame:
    typical = (p.close + p.high + p.low) / 3
    mean = typical.rolling(length).mean()
    spread = sum(((typical.shift(lag) - mean).abs() for lag in range(length)), mean * 0) / length
    return ((typical - mean) / (0.015 * spread)).mask(spread < 1e-12 * mean, 0.0)


def _dx(p: _Prices, length: int) -> pd.DataFrame:
    rise, fall = p.high.diff(), -p.low.diff()
    up = _smoothed(rise.where((rise > fall) & (rise > 0), 0.0), length)
    down = _smoothed(fall.where((fall > rise) & (fall > 0), 0.0), length)
    return (100 * (up - down).abs() / (up + down)).fillna(0.0)


def _atr(p: _Prices, length: int) -> pd.DataFrame:
    before = p.close.shift().fillna(p.close)
    return _smoothed(p.high.clip(lower=before) - p.low.clip(upper=before), length)


def _volatility(p: _Prices, length: int) -> pd.DataFrame:
    return p.close.apply(np.log).diff().rolling(length, min_periods=2).std()


_Compute = Callable[[_Prices, int], pd.DataFrame]

# By name: the function, and whether its unit is a price "level", a price "distance" or "none".
_INDICATORS: dict[str, tuple[_Compute, str]] = {
    "macd": (_macd, "distance"),
    "boll_ub": (lambda p, _: _band(p, 2), "level"),
    "boll_lb": (lambda p, _: _band(p, -2), "level"),
    "rsi_N": (_rsi, "none"),
    "cci_N": (_cci, "none"),
    "dx_N": (_dx, "none"),
    "close_N_sma": (_sma, "level"),
    "atr_N": (_atr, "distance"),
    "volatility_N": (_volatility, "none"),
}


def _parse(name: str) -> tuple[_Compute, int, str]:
    for pattern, (compute, unit) in _INDICATORS.items():
        if match := re.fullmatch(pattern.replace("N", r"([2-9]|[1-9]\d+)"), name):
            return compute, int(match[1]) if match.groups() else 0, unit
    raise OptionError(
        "names",
        f" has the unknown indicator {name!r}. Choose from {', '.join(_INDICATORS)}, "
        "where N is a number of bars from 2 up.",
    )
