"""A strategy that trades a supervised model's forecasts of returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import Bars, indicators
from trl_trading.errors import OptionError, UserError
from trl_trading.strategies.base import Strategy
from trl_trading.strategies.rules import equal_volatility
from trl_trading.transforms import Indicators, MarketFeature, ReturnWindow
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, Positive, checked

_CLIP = 5.0  # standard deviations, of features and of labels
_FULL_POSITION = 2.0  # standard deviations of the forecasts


@checked
class Forecast(Strategy):
    """EnsembleTrainer one regressor for all assets, and holds each in proportion to its forecast.

    Args:
        model: any scikit-learn regressor; by default a ridge regression.
        horizon: the forecast horizon in bars, from the next fill. Positions are smoothed over the
            same span.
        neutral: predict and hold each asset relative to the others.
        position_volatility: the annual volatility of a full position, which a forecast of two
            standard deviations gives.
        features: the market features that it reads. A config gives it those of `transforms`.
    """

    def __init__(
        self,
        model: Any = None,
        horizon: Count = 5,
        neutral: bool = False,
        position_volatility: Positive = 0.2,
        features: Sequence[MarketFeature] | None = None,
    ) -> None:
        if model is not None and not (hasattr(model, "fit") and hasattr(model, "predict")):
            raise OptionError("model", " should be a regressor, with `fit` and `predict`.")
        self.model, self.horizon, self.neutral = model, horizon, neutral
        self.position_volatility = position_volatility
        self.features = [ReturnWindow(), Indicators()] if features is None else list(features)
        if not self.features:
            raise UserError("A forecast needs a market feature. Keep one among the transforms.")

    def fit(self, bars: Bars) -> None:
        if self.model is None:
            from sklearn.linear_model import Ridge  # slow to import

            self.model = Ridge()
        inputs, labels = self.inputs(bars), self._targets(bars)
        if not (rows := np.isfinite(labels) & bars.priced & bars.members).any():
            raise UserError(
                f"The {len(bars)} training bars hold no return over strategy.horizon="
                f"{self.horizon} with a volatility before it. Use more bars, or lower it."
            )
        sample = pd.DataFrame(inputs[rows])
        self._mean, self._deviation = sample.mean().to_numpy(), sample.std().to_numpy()
        scaled = self._scaled(inputs[rows])
        self.model.fit(scaled, labels[rows])
        self._size = _FULL_POSITION * np.sqrt(np.mean(self.model.predict(scaled) ** 2)) or np.inf

    def weights(self, bars: Bars) -> pd.DataFrame:
        return self.weights_from(self.inputs(bars), bars)

    def inputs(self, bars: Bars) -> np.ndarray:
        """Return `[time, asset, input]`: the features side by side, each with its window."""
        tables = [each.table(bars) for each in self.features]
        width = sum(
            t.shape[-1] * (f.window or 1) for f, t in zip(self.features, tables, strict=True)
        )
        require_memory(
            24 * width * bars.priced.size, "The forecast's inputs", "Use fewer features."
        )
        parts = []
        for feature, table in zip(self.features, tables, strict=True):
            table = table if table.ndim == 3 else table[:, None].repeat(len(bars.assets), 1)
            lags = (feature.window or 1) - 1
            padded = np.pad(table, [(lags, 0), (0, 0), (0, 0)], constant_values=np.nan)
            parts += [padded[lag : lag + len(bars)] for lag in range(lags + 1)]
        inputs = np.concatenate(parts, -1)
        return _less_mean(inputs, bars) if self.neutral else inputs

    def labels(self, bars: Bars) -> list[str]:
        """Name each of the `inputs`. The bars of a window share a name."""
        names = ((each.labels(each.table(bars).shape[-1]), each.window) for each in self.features)
        return [label for own, window in names for label in own * (window or 1)]

    def weights_from(self, inputs: np.ndarray, bars: Bars, first: int = 0) -> pd.DataFrame:
        """Return the weights that these inputs give, from the row `first` on."""
        forecasts, rows = np.full(bars.priced.shape, np.nan), bars.priced & bars.members
        rows[:first] = False
        forecasts[rows] = np.ravel(self.model.predict(self._scaled(inputs[rows]))) / self._size
        signal = pd.DataFrame(forecasts.clip(-1, 1), bars.times, list(bars.assets))
        signal = signal.ewm(span=self.horizon, ignore_na=True).mean()
        weights = equal_volatility(signal, bars, self.position_volatility)
        if self.neutral:
            is_held = weights != 0
            weights -= is_held.mul(weights.where(is_held).mean(axis="columns").fillna(0), axis=0)
        return weights

    def _targets(self, bars: Bars) -> np.ndarray:
        """Return later returns in units of volatility. One that ends after `bars` is NaN."""
        fills = bars["open" if "open" in bars else "close"].shift(-1)
        later = (fills.shift(-self.horizon) / fills - 1).to_numpy()
        scale = indicators.volatility(bars) * (self.horizon / bars.bars_per_year) ** 0.5
        labels = (later / scale).clip(-_CLIP, _CLIP)
        return _less_mean(labels[..., None], bars)[..., 0] if self.neutral else labels

    def _scaled(self, inputs: np.ndarray) -> np.ndarray:
        deviation = np.where(self._deviation > 1e-12, self._deviation, np.inf)
        return np.nan_to_num(((inputs - self._mean) / deviation).clip(-_CLIP, _CLIP))


def _less_mean(values: np.ndarray, bars: Bars) -> np.ndarray:
    """Subtract from `[time, asset, feature]` values their mean over the members."""
    counts = np.isfinite(values) & bars.members[..., None]
    total = np.where(counts, values, 0).sum(1, keepdims=True)
    return values - total / counts.sum(1, keepdims=True).clip(min=1)
