"""Well-known rules. Each is a function of the bars, to copy and change."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from trl_trading.data import Bars, indicators
from trl_trading.data.risk import decorrelated
from trl_trading.errors import OptionError
from trl_trading.strategies.base import strategy
from trl_trading.transforms import ScaledReturns
from trl_trading.utils.options import Count, Natural, NonNegative, Positive, Share, validated


def equal_volatility(
    signal: pd.DataFrame,
    bars: Bars,
    position_volatility: float = 0.1,
    volatility_bars: int = 60,
    shrinkage: float | None = None,
) -> pd.DataFrame:
    """Turn signals from -1 to 1 into weights, in units of each asset's volatility.

    With a `shrinkage`, the signals first pass through the risk model. `position_volatility` is
    then about that of the whole book.
    """
    if shrinkage is not None:
        signal = signal.reindex(bars.times, columns=list(bars.assets))
        values = decorrelated(
            signal.to_numpy(float), bars, validated("shrinkage", Share, shrinkage)
        )
        signal = pd.DataFrame(values, signal.index, signal.columns)
    units = indicators.risk_units(bars, volatility_bars)
    weights = signal.where(units > 0) * units * position_volatility
    return weights.fillna(0.0).where(weights.notna().any(axis="columns").cummax(), axis="index")


@strategy
def trend(bars: Bars, length: Count = 252, position_volatility: Positive = 0.1) -> pd.DataFrame:
    """Long what has risen over `length` bars and short what has fallen, at equal volatility."""
    gain = bars["close"].ffill().pct_change(length)
    return equal_volatility(gain.apply(np.sign), bars, position_volatility)


@strategy
def carry(
    bars: Bars, column: str = "carry", length: Count = 21, position_volatility: Positive = 0.1
) -> pd.DataFrame:
    """Long what has had a positive mean carry, and short the rest, each at equal volatility."""
    if column not in bars:
        raise OptionError("column", f"={column} is not in the data. Add data.fields.{column}=FILE.")
    mean = bars[column].rolling(length, min_periods=1).mean()
    return equal_volatility(mean.apply(np.sign), bars, position_volatility)


@strategy
def trend_carry(
    bars: Bars, shrinkage: Share = 0.6, position_volatility: Positive = 0.1
) -> pd.DataFrame:
    """Half trend and half carry, in risk units and under the risk model. Without carry, all trend.

    Trend is the mean of the returns over 63, 126 and 252 bars, and carry the mean over 63 bars.
    """
    scaled = ScaledReturns((63, 126, 252), relative=False, clip=2.0, carry_bars=63)
    values = np.asarray(scaled.compute(bars))
    signal = values[..., :3].mean(-1)
    if "carry" in bars:
        signal = (signal + np.nan_to_num(values[..., 3])) / 2
    smooth = pd.DataFrame(signal, bars.times, list(bars.assets)).ewm(span=10).mean()
    return equal_volatility(smooth, bars, position_volatility, shrinkage=shrinkage)


@strategy
def long_short_momentum(bars: Bars, length: Count = 252, skip: Natural = 21) -> pd.DataFrame:
    """Each month, long the third that rose most and short the third that rose least.

    The last `skip` of the `length` bars are left out, since recent moves tend to reverse.
    """
    if skip >= length:
        raise OptionError("skip", f"={skip} should be below the length, {length}. Lower it.")
    close = bars["close"].ffill()
    gain = (close.shift(skip) / close.shift(length)).where(bars.investable)
    rank, count = gain.rank(axis="columns", method="first"), gain.count(axis="columns")
    third = (count // 3).clip(lower=1)
    side = 1.0 * rank.gt(count - third, axis="index") - rank.le(third, axis="index")
    return side.div(2 * third, axis="index")[indicators.month_starts(bars) & (count > 1)]


@strategy
def pamr(bars: Bars, epsilon: NonNegative = 0.5) -> pd.DataFrame:
    """Passive-aggressive mean reversion (Li, Zhao, Hoi and Gopalkrishnan, 2012).

    It moves as little as it must for the last bar's gross return to have been at most `epsilon`.
    """
    relatives = 1 + bars["close"].ffill().pct_change().fillna(0.0)
    return _online(bars, relatives, lambda gross: min(epsilon - gross, 0))


@strategy
def olmar(
    bars: Bars, window: Annotated[int, Field(ge=2)] = 5, epsilon: Positive = 10.0
) -> pd.DataFrame:
    """Online moving average reversion (Li and Hoi, 2012).

    It moves as little as it must for a gross return of `epsilon`, if prices go back to their means.
    """
    close = bars["close"].ffill()
    relatives = (close.rolling(window, min_periods=1).mean() / close).fillna(1.0)
    return _online(bars, relatives, lambda gross: max(epsilon - gross, 0))


def _online(bars: Bars, relatives: pd.DataFrame, gap: Callable[[float], float]) -> pd.DataFrame:
    """From equal weights, move on each bar to change the return on `relatives` by its `gap`."""
    weights, held = np.zeros(bars.priced.shape), np.zeros(len(bars.assets))
    for row, (moves, own) in enumerate(zip(relatives.to_numpy(), bars.investable, strict=True)):
        if own.any():
            spread = moves[own] - moves[own].mean()
            step = gap(held @ moves) / size if (size := spread @ spread) > 1e-24 else 0.0
            weights[row, own] = _onto_simplex(held[own] + step * spread)
        held = weights[row]
    return pd.DataFrame(weights, bars.times, list(bars.assets))


def _onto_simplex(values: np.ndarray) -> np.ndarray:
    """Return the nearest weights that are not negative and add up to 1."""
    excess = (np.sort(values)[::-1].cumsum() - 1) / np.arange(1, len(values) + 1)
    return (values - excess.max()).clip(min=0)
