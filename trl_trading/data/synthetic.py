"""Seeded markets whose best policy is known."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from trl_trading.data.bars import Bars, DataSource
from trl_trading.errors import OptionError
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, Fraction, Natural, Positive, checked

_PERSISTENCE = 0.9
_BYTES_PER_PRICE = 200  # including the env's tables
_MAX_BARS = 50_000_000  # hours from 2000 to before the year 9999
_MAX_DAYS, _WEEKDAYS = 70_000, 261


@checked
@dataclass(frozen=True)
class Planted(DataSource):
    """Hourly bars whose next return is `strength * signal + volatility * noise`.

    The `signal` column is an AR(1) series with unit variance and persistence 0.9, known at each
    bar's close. With `strength=0` nothing can be predicted. Each bar opens at the last close.
    """

    bars: Count = 160_000
    num_assets: Count = 1
    strength: Fraction = 0.001
    volatility: Positive = 0.01
    seed: Natural = 0

    def load(self) -> Bars:
        _check_size(self.bars, self.num_assets)
        shocks, noise = np.random.default_rng(self.seed).normal(
            size=(2, self.bars, self.num_assets)
        )
        signal = _autoregressive(shocks, _PERSISTENCE)
        returns = self.volatility * noise
        returns[1:] += self.strength * signal[:-1]
        return hourly_bars(returns, signal).replace(seed=self.seed, zone="UTC")


@checked
@dataclass(frozen=True)
class Delayed(DataSource):
    """Hourly bars whose `signal` shows 1 or -1 once, and moves the price `delay` bars later.

    The signal is 0 in between, so only a policy that remembers it can profit.
    """

    bars: Count = 40_000
    delay: Count = 4
    strength: Fraction = 0.01
    volatility: Positive = 0.005
    seed: Natural = 0

    def load(self) -> Bars:
        _check_size(self.bars, 1)
        if self.delay >= self.bars:
            raise OptionError("delay", f"={self.delay} is more than the bars. Lower it.")
        rng = np.random.default_rng(self.seed)
        shown = np.arange(self.bars)[:, None] % (self.delay + 2) == 0
        signal = rng.choice([-1.0, 1.0], (self.bars, 1)) * shown
        returns = rng.normal(0, self.volatility, signal.shape)
        returns[self.delay :] += self.strength * signal[: -self.delay]
        return hourly_bars(returns, signal).replace(seed=self.seed, zone="UTC")


@checked
@dataclass(frozen=True)
class Slow(DataSource):
    """Daily bars of assets, each with a slow and weak `signal` that works alike in all.

    An asset's next return is its volatility times `correlation * signal + noise`. The yearly
    volatilities run from 10% to 40%. Each bar opens at the last close.

    Attributes:
        correlation: about that of the signal with the next return.
        persistence: the signal's correlation with its last value. It has unit variance.
        groups: the number of groups that the assets are dealt into, in turn.
        within_groups: the correlation of the noise between two assets of one group. The best
            position in risk units is the inverse of the correlation matrix times the signals.
    """

    bars: Annotated[int, Field(ge=1, le=_MAX_DAYS)] = 10_000
    num_assets: Count = 30
    correlation: Fraction = 0.015
    persistence: Fraction = 0.99
    seed: Natural = 0
    groups: Count = 1
    within_groups: Fraction = 0.0

    def __post_init__(self) -> None:
        if self.groups > 1 and not self.within_groups:
            raise OptionError("groups", " needs data.within_groups. Set that, or drop it.")

    @property
    def volatilities(self) -> np.ndarray:
        """Each asset's, for one bar."""
        return np.geomspace(0.1, 0.4, self.num_assets) / _WEEKDAYS**0.5

    def load(self) -> Bars:
        _check_size(self.bars, self.num_assets)
        shocks, noise = np.random.default_rng(self.seed).normal(
            size=(2, self.bars, self.num_assets)
        )
        signal = _autoregressive(shocks, self.persistence)
        if share := self.within_groups:
            common = np.random.default_rng([self.seed, 1]).normal(size=(self.bars, self.groups))
            noise *= (1 - share) ** 0.5
            noise += share**0.5 * common[:, np.arange(self.num_assets) % self.groups]
        noise[1:] += self.correlation * signal[:-1]
        times = pd.bdate_range("1980-01-01", periods=self.bars)
        return _bars(times, noise * self.volatilities, signal).replace(seed=self.seed)


def _autoregressive(shocks: np.ndarray, persistence: float) -> np.ndarray:
    """Turn standard normal shocks into an AR(1) series with unit variance."""
    shocks[1:] *= np.sqrt(1 - persistence**2)
    return np.array(list(accumulate(shocks, lambda last, new: persistence * last + new)))


def _check_size(bars: int, assets: int) -> None:
    market = f"A market of {bars:,} bars and {assets:,} asset{'s' if assets > 1 else ''}"
    require_memory(bars * assets * _BYTES_PER_PRICE, market, "Lower data.bars or data.num_assets.")
    if bars > _MAX_BARS:
        raise OptionError("bars", f"={bars} is above the limit of {_MAX_BARS:,}. Lower it.")


def random_walk(market: str) -> pd.DataFrame:
    """Generate a random walk: two weeks of "fx" minutes, or a year of "crypto" hours."""
    if market == "fx":
        times = pd.date_range("2024-01-01", "2024-01-12 23:59", freq="min")
        times, first, volatility = times[times.day_of_week < 5], 1.1, 0.0001
    else:
        times = pd.date_range("2023-01-01", "2023-12-31 23:00", freq="h")
        first, volatility = 20_000.0, 0.006
    moves = np.random.default_rng(0).normal(0, volatility / 2, (len(times), 4))
    path = first * np.cumprod(1 + moves).reshape(moves.shape)
    path = np.column_stack([np.append(first, path[:-1, -1]), path])
    prices = {"open": path[:, 0], "high": path.max(1), "low": path.min(1), "close": path[:, -1]}
    return pd.DataFrame({"time": times, "asset": f"RANDOM_{market.upper()}", **prices})


def intraday(days: int = 120, assets: int = 8, seed: int = 0) -> pd.DataFrame:
    """Generate random walks in half-hour bars, whose volume has a U-shape and lasting surprises."""
    rng, slots = np.random.default_rng(seed), 13
    starts = pd.bdate_range("2024-01-02 09:30", periods=days, normalize=False)
    times = (starts.to_numpy()[:, None] + np.arange(slots) * np.timedelta64(30, "m")).ravel()
    shape = np.tile(1 + 2 * np.linspace(-1, 1, slots) ** 2, days)[:, None]
    activity = shape * np.exp(0.5 * _autoregressive(rng.normal(size=(len(times), assets)), 0.8))
    moves = rng.normal(size=(len(times), 4, assets)) * 0.0015 * np.sqrt(activity)[:, None]
    path = 100 * np.cumprod(1 + moves.reshape(-1, assets), 0).reshape(moves.shape)
    path = np.concatenate([np.vstack([np.full(assets, 100.0), path[:-1, -1]])[:, None], path], 1)
    volume = (1e5 * activity * rng.lognormal(0, 0.15, activity.shape)).round()
    fields = {"open": path[:, 0], "high": path.max(1), "low": path.min(1), "close": path[:, -1]}
    names = [f"RANDOM_{number}" for number in range(assets)]
    return Bars(pd.DatetimeIndex(times), names, fields | {"volume": volume}).to_frame()


def hourly_bars(returns: np.ndarray, signal: np.ndarray) -> Bars:
    return _bars(pd.date_range("2000-01-01", periods=len(returns), freq="h"), returns, signal)


def _bars(times: pd.DatetimeIndex, returns: np.ndarray, signal: np.ndarray) -> Bars:
    """Build bars with these `[time, asset]` simple returns, from a price of 100."""
    close = 100 * np.cumprod(np.maximum(1 + returns, 0.01), axis=0)
    opening = np.vstack([np.full_like(close[:1], 100), close[:-1]])
    high, low = np.maximum(opening, close), np.minimum(opening, close)
    digits = len(str(close.shape[1] - 1))
    assets = [f"S{index:0{digits}}" for index in range(close.shape[1])]
    fields = {"open": opening, "high": high, "low": low, "close": close, "signal": signal}
    return Bars(times, assets, fields)
