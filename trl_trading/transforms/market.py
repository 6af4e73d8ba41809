"""The market features that ship."""

from itertools import pairwise
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from trl_trading.data import Bars, clock, indicators
from trl_trading.errors import UserError
from trl_trading.limits import require_memory
from trl_trading.options import Count, Duration, checked
from trl_trading.transforms.feature import MarketFeature, Values

Several = Annotated[int, Field(ge=2)]
Names = Annotated[tuple[str, ...], Field(min_length=1)]
_MOST_VALUES = 2**28


@checked
class ReturnWindow(MarketFeature):
    """Each asset's last `size` log returns, oldest first. Trading waits for that many."""

    def __init__(self, size: Count = 8, name: str = "returns") -> None:
        super().__init__(name, window=size)
        self.size = size

    def prepare(self) -> None:
        self.env.require_history(self.size, "transforms.window.size")
        super().prepare()

    def compute(self, bars: Bars) -> Values:
        return indicators.log_returns(bars)


@checked
class Indicators(MarketFeature):
    """Technical indicators by their `stockstats` names, and `volatility_N`.

    Args:
        scale_free: give the indicators in units of price as fractions of the close.
    """

    def __init__(
        self,
        names: Names = ("macd", "rsi_14", "close_60_sma", "volatility_20"),
        scale_free: bool = True,
        name: str = "indicators",
    ) -> None:
        super().__init__(name)
        self.lookback = max(map(indicators.lookback, names))
        self.names, self.scale_free = names, scale_free

    def compute(self, bars: Bars) -> Values:
        return np.stack([indicators.indicator(bars, n, self.scale_free) for n in self.names], -1)


@checked
class Columns(MarketFeature):
    """Columns of the data itself. An empty cell shows the last value before it."""

    def __init__(self, names: Names, window: Count | None = None, name: str = "columns") -> None:
        super().__init__(name, window)
        self.names = names

    def compute(self, bars: Bars) -> Values:
        return [bars[name].ffill() for name in self.names]


@checked
class Turbulence(MarketFeature):
    """How unusual the bar's returns are beside those of the `bars` before it."""

    def __init__(self, bars: Several = 252, name: str = "turbulence") -> None:
        super().__init__(name)
        self.bars, self.lookback = bars, bars + 2

    def compute(self, bars: Bars) -> Values:
        return indicators.turbulence(bars, self.bars)


@checked
class AverageGradients(MarketFeature):
    """BTGym's view: the log steps from the close through ever longer moving averages."""

    def __init__(
        self,
        lengths: Annotated[tuple[Several, ...], Field(min_length=1)] = (16, 32, 64, 128, 256),
        window: Count = 30,
        name: str = "gradients",
    ) -> None:
        super().__init__(name, window)
        self.lengths, self.lookback = lengths, max(lengths)

    def compute(self, bars: Bars) -> Values:
        averages = [indicators.indicator(bars, f"close_{length}_sma") for length in self.lengths]
        steps = pairwise([bars.array("close"), *averages])
        return np.stack([np.log(shorter / longer) for shorter, longer in steps], -1)


@checked
class Calendar(MarketFeature):
    """The time of day, the weekday and the time of year, each as a sine and a cosine."""

    standardized = False

    def __init__(self, name: str = "calendar") -> None:
        super().__init__(name)

    def compute(self, bars: Bars) -> Values:
        times = bars.times
        day = (times - times.normalize()) / clock.DAY
        turns = (day, (times.day_of_week + day) / 7, (times.day_of_year - 1 + day) / 366)
        return [pd.Series(f(2 * np.pi * turn), times) for turn in turns for f in (np.sin, np.cos)]


@checked
class Ranks(MarketFeature):
    """Each asset's rank, from -1 to 1, by its return over each of `horizons` bars."""

    standardized = False

    def __init__(
        self,
        horizons: Annotated[tuple[Count, ...], Field(min_length=1)] = (5, 20, 60),
        name: str = "ranks",
    ) -> None:
        super().__init__(name)
        self.horizons, self.lookback = horizons, max(horizons) + 1

    def compute(self, bars: Bars) -> Values:
        close = bars["close"]
        ranks = [(close / close.ffill().shift(h)).rank(axis="columns") for h in self.horizons]
        return [
            (2 * rank).sub(count + 1, axis=0).div((count - 1).clip(lower=1), axis=0)
            for rank in ranks
            for count in [rank.count(axis="columns")]
        ]


@checked
class Covariance(MarketFeature):
    """The covariance matrix of the last `bars` log returns. A missing return counts as zero."""

    pairwise = True

    def __init__(self, bars: Several = 60, name: str = "covariance") -> None:
        super().__init__(name)
        self.bars, self.lookback = bars, bars + 1

    def compute(self, bars: Bars) -> Values:
        if (values := bars.priced.size * len(bars.assets)) > _MOST_VALUES:
            raise UserError(
                f"Covariance would hold {values:,} numbers. Use fewer assets, or drop it."
            )
        returns = indicators.log_returns(bars).fillna(0.0).iloc[1:]
        rolling = returns.rolling(self.bars)
        rows = [rolling.cov(returns[asset]).reindex(bars.times) for asset in bars.assets]
        return np.stack(rows, -1)


@checked
class TimeFrame(MarketFeature):
    """The log returns of the last `size` coarser bars, newest first. One shows once it has closed.

    Args:
        bar: their length, such as "4h". They are counted from midnight, and weeks from Monday.
    """

    def __init__(self, bar: Duration, size: Count = 8, name: str | None = None) -> None:
        super().__init__(name or f"returns_{bar}")
        self.bar, self.size = clock.duration(bar), size

    def compute(self, bars: Bars) -> Values:
        if self.bar <= bars.bar_size or self.bar % bars.bar_size:
            raise UserError(
                f"TimeFrame's bar ({self.bar}) should be a multiple of the data's "
                f"({bars.bar_size}), and longer. Change it."
            )
        size = 40 * bars.priced.size * self.size
        require_memory(size, f"TimeFrame with size={self.size}", "Lower it.")
        self.lookback = self.size * (self.bar // bars.bar_size)
        monday = pd.Timestamp("1970-01-05")
        ends = monday + (bars.closed_at - monday).ceil(self.bar)
        coarse = bars["close"].groupby(ends).last()
        returns = (coarse / coarse.ffill().shift()).apply(np.log)
        lags = [
            returns.shift(lag).reindex(bars.closed_at, method="ffill") for lag in range(self.size)
        ]
        return np.stack(lags, -1)
