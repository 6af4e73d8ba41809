"""The risk model, as a part of a pipeline."""

import numpy as np

from trl_trading.data import Bars
from trl_trading.data.risk import decorrelated
from trl_trading.transforms.base import TradingTransform
from trl_trading.utils.options import Count, Share, checked
from trl_trading.utils.parts import pure


@pure
@checked
class RiskModel(TradingTransform):
    """Multiplies each feature of the assets by the inverse of their shrunk correlation matrix.

    For a linear policy with `env=risk`, that is the same as doing so to its positions. Like
    `Normalize`, and after it, it acts on each `MarketFeature` as its table is built.

    Args:
        shrinkage: the share by which correlations are moved towards zero.
        age: the mean age of the returns that they are estimated from, in bars.
    """

    reads_only_bars = True

    def __init__(self, shrinkage: Share = 0.6, age: Count = 300) -> None:
        super().__init__()
        self.shrinkage, self.age, self.lookback = shrinkage, age, 2 * age

    def apply_to(self, values: np.ndarray, bars: Bars) -> np.ndarray:
        """Return what the policy sees of a feature's `[time, asset, feature]` values."""
        return decorrelated(values, bars, self.shrinkage, self.age)
