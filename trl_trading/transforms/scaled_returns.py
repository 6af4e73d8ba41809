"""Returns and carry in units of volatility, which compare across assets and decades."""

from typing import Annotated

import numpy as np
from pydantic import Field

from trl_trading.data import Bars, indicators
from trl_trading.data.risk import HOLIDAY_BARS
from trl_trading.errors import OptionError
from trl_trading.transforms.features import MarketFeature, Several, Spans, Values
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, Positive, checked
from trl_trading.utils.parts import pure

_CARRY = "carry"


@pure
@checked
class ScaledReturns(MarketFeature):
    """Each asset's log return over each of `horizons` bars, divided by its volatility over as many.

    Args:
        volatility_bars: the span of the exponential average that estimates volatility.
        carry: a column with the yearly return of holding an asset, such as a roll yield. It is
            shown over the yearly volatility. The default is left out if the data lacks it.
        carry_bars: the bars that carry is averaged over.
        constant: also show a 1, which a risk model turns into the least risky long book.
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
        *,
        carry_bars: Count = 1,
        constant: bool = False,
    ) -> None:
        super().__init__(name, spans=spans)
        self.horizons, self.volatility_bars, self.carry = horizons, volatility_bars, carry
        self.relative, self.clip = relative, clip
        self.carry_bars, self.constant = carry_bars, constant
        self.lookback = max(*horizons, volatility_bars, carry_bars) + 1

    def labels(self, count: int) -> list[str]:
        own = [*(f"return_{each}" for each in self.horizons), str(self.carry)]
        count -= self.constant
        own = own[: count // (1 + self.relative)]
        return [*own, *(f"relative_{each}" for each in own)][:count] + ["constant"] * self.constant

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
            carry = bars[self.carry].ffill()
            mean = carry.rolling(self.carry_bars, 1).mean() if self.carry_bars > 1 else carry
            own.append(mean.to_numpy() / yearly)
        own = [each.clip(-self.clip, self.clip) for each in own]
        if self.relative:
            is_listed = bars["close"].ffill(limit=HOLIDAY_BARS).notna().to_numpy() & bars.members
            own += [each - _mean(each, is_listed & ~np.isnan(each)) for each in own]
        return np.stack(own + [0 * yearly + 1] * self.constant, -1)


def _mean(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    total = values.sum(1, keepdims=True, where=counted)
    return total / counted.sum(1, keepdims=True).clip(min=1)
