"""Returns and carry in units of volatility, which compare across assets and decades."""

from typing import Annotated

import numpy as np
from pydantic import Field

from trl_trading.data import Bars, indicators
from trl_trading.errors import OptionError
from trl_trading.transforms.features import MarketFeature, Several, Spans, Values
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, Positive, checked
from trl_trading.utils.parts import pure

_CARRY = "carry"
_HOLIDAY_BARS = 5  # an asset stays in the cross-section for that many bars without a price


@pure
@checked
class ScaledReturns(MarketFeature):
    """Each asset's log return over each of `horizons` bars, divided by its volatility over as many.

    Args:
        volatility_bars: the span of the exponential average that estimates volatility.
        carry: a column with the yearly return of holding an asset, such as a roll yield. It is
            shown over the yearly volatility. The default is left out if the data lacks it.
        relative: also show each feature less its mean over the universe.
        clip: the largest size of a feature.
        spans: show an exponential average over each of these numbers of bars.
    """

    standardized = False

    def __init__(
        self,
        horizons: Annotated[tuple[Count, ...], Field(min_length=1)] = (1, 5, 21, 63, 126, 252),
        volatility_bars: Several = 60,
        carry: str | None = _CARRY,
        relative: bool = True,
        clip: Positive = 3.0,
        spans: Spans | None = None,
        name: str = "scaled_returns",
    ) -> None:
        super().__init__(name, spans=spans)
        self.horizons, self.volatility_bars, self.carry = horizons, volatility_bars, carry
        self.relative, self.clip = relative, clip
        self.lookback = max(*horizons, volatility_bars) + 1

    def labels(self, count: int) -> list[str]:
        own = [*(f"return_{each}" for each in self.horizons), str(self.carry)]
        own = own[: count // (1 + self.relative)]
        return [*own, *(f"relative_{each}" for each in own)][:count]

    def compute(self, bars: Bars) -> Values:
        if self.carry not in (None, _CARRY) and self.carry not in bars:
            raise OptionError(
                "carry", f"={self.carry} is not in the data. Add data.fields.{self.carry}=FILE."
            )
        size = 32 * bars.priced.size * (len(self.horizons) + 1) * (1 + self.relative)
        require_memory(size, f"The feature {self.name!r}", "Use fewer horizons, assets or bars.")
        log_price = bars["close"].ffill().apply(np.log)
        yearly = indicators.volatility(bars, self.volatility_bars)
        own = [
            log_price.diff(horizon).to_numpy() / (yearly * (horizon / bars.bars_per_year) ** 0.5)
            for horizon in self.horizons
        ]
        if self.carry is not None and self.carry in bars:
            own.append(bars[self.carry].ffill().to_numpy() / yearly)
        own = [each.clip(-self.clip, self.clip) for each in own]
        if self.relative:
            is_listed = bars["close"].ffill(limit=_HOLIDAY_BARS).notna().to_numpy() & bars.members
            own += [each - _mean(each, is_listed & ~np.isnan(each)) for each in own]
        return np.stack(own, -1)


def _mean(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    total = values.sum(1, keepdims=True, where=counted)
    return total / counted.sum(1, keepdims=True).clip(min=1)
