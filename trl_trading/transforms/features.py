"""Features of the market alone: computed once for the whole panel, then gathered by bar."""

import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from trl_trading import keys
from trl_trading.data import Bars, clock, indicators
from trl_trading.envs.trading import Needs
from trl_trading.envs.transformed import pipeline, unwrap
from trl_trading.errors import OptionError, UserError
from trl_trading.transforms.base import Observation
from trl_trading.transforms.normalize import Normalize
from trl_trading.transforms.risk_model import RiskModel
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, Duration, checked, suggest
from trl_trading.utils.parts import pure

Values = pd.DataFrame | pd.Series | np.ndarray | Sequence[pd.DataFrame] | Sequence[pd.Series]
Several = Annotated[int, Field(ge=2)]
Names = Annotated[tuple[str, ...], Field(min_length=1)]
Spans = Annotated[tuple[Count, ...], Field(min_length=1)]
_MAX_VALUES = 2**28


@pure
@checked
class MarketFeature(Observation):
    """Subclass this and write `compute`, or put `@market_feature` on a function.

    Args:
        window: show this many bars of the feature, instead of the newest alone.
        spans: in place of a window, show an exponential average over each of these numbers of
            bars. A span of 1 is the newest value.

    Attributes:
        standardized: whether `Normalize` rescales it.
        pairwise: whether its last axis runs over the assets too.
        lookback: the bars that one value needs. `orders` refuses a shorter history.
    """

    standardized: ClassVar[bool] = True
    pairwise: ClassVar[bool] = False
    lookback, reads_only_bars = 1, True
    _of_one_asset = False
    _shared_by_copies = ("_table", "_source", "_members")
    _table: Tensor
    _starts: Tensor | None  # the row of the table where each asset's windows begin

    def __init__(
        self, name: str, window: Count | None = None, *, spans: Spans | None = None
    ) -> None:
        super().__init__(name)
        if window and spans:
            raise OptionError("spans", " takes the place of a window. Set only one of the two.")
        self.window, self.spans = window, spans
        self._source: tuple[object, object] = (None, None)

    def compute(self, bars: Bars) -> Values:
        """The feature on every bar, from that bar and earlier ones. NaN stands for unknown.

        Return a DataFrame like `bars["close"]` for a number per asset, a Series for one number
        for the whole market, a list of either for several, or an array `[time, asset, feature]`.
        """
        raise NotImplementedError

    def table(self, bars: Bars) -> np.ndarray:
        """Return `[time, asset, feature]` values, or `[time, feature]` for the whole market."""
        return self._as_array(self.compute(bars), bars)

    def labels(self, count: int) -> list[str]:
        """Name each of its `count` features."""
        if len(own := getattr(self, "names", ())) == count:
            return list(own)
        suffixes = getattr(self, "horizons", None) or range(count)
        return [self.name] if count == 1 else [f"{self.name}_{each}" for each in suffixes]

    def prepare(self) -> None:
        env = self.env
        others = pipeline(self.container)
        scaler = next((t for t in others if isinstance(t, Normalize) and self.standardized), None)
        statistics = None if scaler is None else scaler.statistics
        self._members = env.market.members
        self._of_one_asset = keys.ASSET in unwrap(self.container).observation_spec
        # A clone for another period of the same bars shares the table.
        shared = self._source[0] is env.bars and self._source[1] is statistics
        if shared and self._table.device == env.device:
            return
        if self.window is not None:
            self._require_room(self.name, (len(env.bars.assets), self.window, 1))
        values = self.table(env.bars)
        if self.window is not None:
            self._require_room(self.name, (values.shape[1], self.window, values.shape[2]))
        if scaler is not None:
            fit, members = env.period.fit, env.bars.members
            values = scaler.standardize(self.name, values, fit, self.pairwise, members)
        for model in (each for each in others if isinstance(each, RiskModel)):
            if values.ndim == 3 and not self.pairwise:
                values = model.apply_to(values, env.bars)
        self.known = ~np.isnan(values).reshape(len(values), -1).all(1)  # by bar
        self._lay_out(values, env.device)
        self._features, self._source = values.shape[1:], (env.bars, statistics)

    @property
    def shape(self) -> tuple[int, ...]:
        if (length := self.window or len(self.spans or ())) == 0:
            return self._features
        return (self._features[0], length, self._features[1])

    def observe(self, tensordict: TensorDictBase) -> Tensor:
        values = self.gather(tensordict.get(keys.BAR))
        if self._of_one_asset and len(self._features) > 1:
            return values[torch.arange(len(values)), tensordict.get(keys.ASSET)]
        return values

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        has_assets = self._of_one_asset and len(self._features) > 1
        return self._declare(observation_spec, self.name, self.shape[has_assets:])

    def gather(self, bar: Tensor) -> Tensor:
        """`[*bar.shape, *shape]`: the feature at each of these rows; 0 outside the universe."""
        if self.window is None and bar.ndim == 1:
            values = self._table.index_select(0, bar)
        else:
            rows = bar if self._starts is None else bar.unsqueeze(-1) + self._starts
            values = self._table.index_select(0, rows.flatten()).view(*bar.shape, *self.shape)
        if self._members is None or len(self._features) < 2:
            return values
        members = self._members[bar]  # or the policy would see which assets are going to join
        if self.pairwise:
            values = values * members.unsqueeze(-2)
        return values.mul_(members.view(*members.shape, *[1] * (values.ndim - members.ndim)))

    def _lay_out(self, values: np.ndarray, device: torch.device) -> None:
        if self.spans is None:
            table = np.nan_to_num(values).astype(np.float32, order="C")
        else:
            size = 4 * values.size * len(self.spans)
            require_memory(size, f"The feature {self.name!r}", "Give it fewer spans.")
            table = indicators.exponential_averages(values, self.spans)
        if self.window is None:
            self._table, self._starts = torch.from_numpy(table).to(device), None
            return
        table = np.pad(table.swapaxes(0, 1), [(0, 0), (self.window - 1, 0), (0, 0)])
        assets, length, features = table.shape
        # Overlapping views, each one asset's window in one contiguous run.
        whole = torch.from_numpy(table.ravel()).to(device)
        self._table = whole.unfold(0, self.window * features, features)
        self._starts = torch.arange(assets, device=device) * length if assets > 1 else None

    def _as_array(self, values: Values, bars: Bars) -> np.ndarray:
        """`[time, asset, feature]`, or `[time, feature]` for the whole market."""
        assets = len(bars.assets)
        parts = values if isinstance(values, list | tuple) else [values]
        arrays = [self._aligned(part, bars) for part in parts]
        if len({array.ndim for array in arrays}) > 1 or self.window or self.spans:
            arrays = [a if a.ndim == 3 else np.repeat(a[:, None], assets, 1) for a in arrays]
        array = np.concatenate(arrays, -1)
        if (infinite := np.abs(array) > np.finfo(np.float32).max).any():
            time, asset = np.argwhere(infinite)[0][:2]
            whose = f" for {bars.assets[asset]}" if array.ndim == 3 else ""
            raise UserError(
                f"The feature {self.name!r} is infinite{whose} at {bars.label(time)}. "
                "Make it finite there, or NaN if it is unknown."
            )
        return np.where(bars.priced[..., None], array, np.nan) if array.ndim == 3 else array

    def _aligned(self, part: Any, bars: Bars) -> np.ndarray:
        if isinstance(part, pd.DataFrame | pd.Series) and isinstance(part.index, pd.DatetimeIndex):
            part = part.reindex(bars.times)
        if isinstance(part, pd.DataFrame) and set(part.columns) == set(bars.assets):
            part = part[list(bars.assets)]
        array = np.asarray(part, dtype=np.float64)
        if array.shape == (len(bars),):
            return array[:, None]
        if array.shape[:2] == bars.priced.shape and array.ndim <= 3:
            return array.reshape(*bars.priced.shape, -1)
        raise UserError(
            f"The feature {self.name!r} has shape {array.shape}, but there are {len(bars)} bars "
            f"of {len(bars.assets)} assets. Return a DataFrame like bars['close'], a Series with "
            "its index, or a list of them."
        )


def market_feature(function: Callable[..., Values]) -> type[MarketFeature]:
    """Turn `function(bars, **options)` into a transform class that takes those options.

    The class also takes `name`, `window` and `spans`, unless the function does. See
    `MarketFeature.compute` for what to return.
    """
    parameters = list(inspect.signature(function).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]

    class Feature(MarketFeature):
        _function = function

        def __init__(self, **options: Any) -> None:
            ours = {"name", "window", "spans"} & options.keys() - {*names}
            own = {key: options.pop(key) for key in ours}
            super().__init__(**{"name": function.__name__, **own})
            if unknown := [name for name in options if name not in names]:
                raise OptionError(unknown[0], f" is not an option. {suggest(unknown[0], names)}")
            for parameter in parameters:
                if parameter.default is parameter.empty and parameter.name not in options:
                    raise OptionError(parameter.name, " is required. Give it a value.")
            self.options = options

        def compute(self, bars: Bars) -> Values:
            return function(bars, **self.options)

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(Feature, attribute, getattr(function, attribute))
    return Feature


@pure
@checked
class ReturnWindow(MarketFeature):
    """Each asset's last `size` log returns, oldest first. Trading waits for that many."""

    def __init__(self, size: Count = 8, name: str = "returns") -> None:
        super().__init__(name, window=size)
        self.size = size

    def env_needs(self) -> Needs:
        return Needs(self.size, "transforms.window.size")

    def compute(self, bars: Bars) -> Values:
        return indicators.log_returns(bars)


@pure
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


@pure
@checked
class Columns(MarketFeature):
    """Columns of the data itself. An empty cell shows the last value before it."""

    def __init__(
        self,
        names: Names,
        window: Count | None = None,
        name: str = "columns",
        *,
        spans: Spans | None = None,
    ) -> None:
        super().__init__(name, window, spans=spans)
        self.names = names

    def compute(self, bars: Bars) -> Values:
        return [bars[name].ffill() for name in self.names]


@pure
@checked
class Turbulence(MarketFeature):
    """How unusual the bar's returns are beside those of the `bars` before it."""

    def __init__(self, bars: Several = 252, name: str = "turbulence") -> None:
        super().__init__(name)
        self.bars, self.lookback = bars, bars + 2

    def compute(self, bars: Bars) -> Values:
        return indicators.turbulence(bars, self.bars)


@pure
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


@pure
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


@pure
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
        gains = ((close / close.ffill().shift(h)).where(bars.members) for h in self.horizons)
        ranks = [gain.rank(axis="columns") for gain in gains]
        return [
            (2 * rank).sub(count + 1, axis=0).div((count - 1).clip(lower=1), axis=0)
            for rank in ranks
            for count in [rank.count(axis="columns")]
        ]


@pure
@checked
class Covariance(MarketFeature):
    """The covariance matrix of the last `bars` log returns. A missing return counts as zero."""

    pairwise = True

    def __init__(self, bars: Several = 60, name: str = "covariance") -> None:
        super().__init__(name)
        self.bars, self.lookback = bars, bars + 1

    def compute(self, bars: Bars) -> Values:
        if (values := bars.priced.size * len(bars.assets)) > _MAX_VALUES:
            raise UserError(
                f"Covariance would hold {values:,} numbers. Use fewer assets, or drop it."
            )
        returns = indicators.log_returns(bars).fillna(0.0).iloc[1:]
        rolling = returns.rolling(self.bars)
        rows = [rolling.cov(returns[asset]).reindex(bars.times) for asset in bars.assets]
        return np.stack(rows, -1)


@pure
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
