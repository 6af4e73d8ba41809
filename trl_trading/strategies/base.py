"""What a strategy is, and how its weights are read."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trl_trading.data import Bars, clock
from trl_trading.data.calendar import next_closes
from trl_trading.envs import AccountConfig
from trl_trading.errors import OptionError, UserError
from trl_trading.policies.agent import TrainingRecord
from trl_trading.utils.options import checked, suggest
from trl_trading.utils.parts import is_builtin


class Allocation(NamedTuple):
    """A strategy's `[time, asset]` weights.

    Attributes:
        latest: the newest target so far, or NaN.
        is_new: whether that target was given on this bar.
    """

    latest: np.ndarray
    is_new: np.ndarray


class Strategy:
    """Subclass this and write `weights` and maybe `fit`, or put `@strategy` on a function.

    Attributes:
        record: what it has learnt from other than through `fit`.
    """

    record = TrainingRecord()

    def check(self, account: AccountConfig) -> None:
        """Refuse an account that cannot hold its weights."""

    def parts(self) -> Sequence["Strategy"]:
        """List the strategies that it is made of, which are audited one by one."""
        return [self]

    def digest(self) -> str:
        """Identify what its weights depend on, apart from its config and the bars."""
        return ""

    def fit(self, bars: Bars) -> None:
        """Learn from the training period. It runs again whenever a saved run is loaded."""

    def weights(self, bars: Bars) -> pd.DataFrame:
        """Return target fractions of equity: a row for each time, and a column for each asset.

        Each row may use its own bar and earlier ones. A missing row, or NaN, places no order.
        """
        raise UserError(f"{self.name} has no `weights`. Write that method.")

    @property
    def source(self) -> Any:
        """The function or the class that the strategy's author wrote."""
        return type(self)

    @property
    def name(self) -> str:
        return self.source.__name__

    @property
    def is_user_defined(self) -> bool:
        return not is_builtin(self.source)

    @property
    def learns(self) -> bool:
        return type(self).fit is not Strategy.fit

    def fitted(self, bars: Bars) -> "Strategy":
        """Return a copy that has learnt from `bars`."""
        if not self.learns:
            return self
        if len(bars) < 2:
            raise UserError(f"{self.name} needs earlier bars to be fitted on. Set data.test_start.")
        (learner := copy.deepcopy(self)).fit(bars)
        return learner

    def allocation(self, bars: Bars, first: int = 0) -> Allocation:
        """Compute the weights for an account that starts on the row `first`."""
        # On a copy, so that what one call remembers of later bars cannot reach the next.
        values = _aligned(copy.deepcopy(self).weights(bars), bars, self.name)
        return Allocation(pd.DataFrame(values).ffill().to_numpy(), ~np.isnan(values))


def _aligned(weights: Any, bars: Bars, name: str) -> np.ndarray:
    form = "Return a DataFrame like bars['close']."
    if isinstance(weights, pd.Series) and len(bars.assets) == 1:
        weights = weights.to_frame(bars.assets[0])
    if isinstance(weights, np.ndarray) and weights.shape == bars.priced.shape:
        weights = pd.DataFrame(weights, bars.times, list(bars.assets))
    if not isinstance(weights, pd.DataFrame):
        raise UserError(f"{name} gives {type(weights).__name__} instead of weights. {form}")
    if unknown := [str(each) for each in weights.columns if each not in bars.assets]:
        hint = suggest(unknown[0], bars.assets)
        raise UserError(f"{name} gives weights for {unknown[0]!r}, which is not an asset. {hint}")
    if not weights.index.is_unique or (len(weights) and weights.index.dtype.kind != "M"):
        raise UserError(f"The weights of {name} should have one row for each time. {form}")
    if weights.index.tz is not None:  # type: ignore[attr-defined]
        raise UserError(f"The weights of {name} have a time zone, which the bars lack. {form}")
    if not weights.index.isin(bars.times).all():
        weights = _on_bars(weights, bars)
    try:
        values = weights.reindex(bars.times, columns=list(bars.assets)).to_numpy(float)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} should give one number per asset: {error}. {form}") from error
    if np.isinf(values).any():
        time, asset = np.argwhere(np.isinf(values))[0]
        where = f"{bars.assets[asset]} at {bars.label(time)}"
        raise UserError(f"{name} gives an infinite weight for {where}. Make it finite, or NaN.")
    return values


def _on_bars(weights: pd.DataFrame, bars: Bars) -> pd.DataFrame:
    """Move the rows that have no bar, such as a month's last day on a Sunday, to bars.

    The end of a week or a month goes to the bar before, if no other was expected in between. Any
    other time goes to the next bar.
    """
    weights = weights.sort_index()
    times = pd.DatetimeIndex(weights.index)
    rows = bars.times.searchsorted(times)
    is_period_end = (times == times.normalize()) & (times.is_month_end | (times.day_of_week >= 4))
    is_last = next_closes(bars)[(rows - 1).clip(min=0)] > times + clock.DAY
    rows = rows - (is_period_end & is_last & ~times.isin(bars.times) & (rows > 0))
    return weights[rows < len(bars)].groupby(bars.times[rows[rows < len(bars)]]).last()


def strategy(function: Callable[..., Any]) -> type[Strategy]:
    """Turn `function(bars, **options)` into a `Strategy` class that takes those options."""
    if not (parameters := inspect.signature(function).parameters):
        raise UserError(f"{function.__name__} takes no argument. Give it `bars` as its first.")
    bars, *options = parameters.values()

    class Rule(Strategy):
        _function = staticmethod(function)

        def __init__(self, *args: Any, **given: Any) -> None:
            self._args, self._given = args, given

        @property
        def source(self) -> Any:
            return function

        def weights(self, bars: Bars) -> pd.DataFrame:
            return function(bars, *self._args, **self._given)

    # The constructor takes the function's options, so that a config is checked against them.
    own = inspect.Parameter("self", bars.kind)
    Rule.__init__.__signature__ = inspect.Signature([own, *options])  # type: ignore[attr-defined]
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(Rule, attribute, getattr(function, attribute, None) or "rule")
    if not is_builtin(function):
        return Rule
    Rule.__init__.__annotations__ = {each.name: each.annotation for each in options}
    return checked(Rule)


class _Adapter(Strategy):
    """An object with `weights`, and maybe `fit`, that does not extend `Strategy`."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    @property
    def source(self) -> Any:
        return type(self.inner)

    @property
    def learns(self) -> bool:
        return hasattr(self.inner, "fit")

    def fit(self, bars: Bars) -> None:
        self.inner.fit(bars)

    def weights(self, bars: Bars) -> pd.DataFrame:
        return self.inner.weights(bars)


def as_strategy(given: Any, **options: Any) -> Strategy:
    """Make a strategy of a function, of a class with `weights`, or of such an object."""
    maker = strategy(given) if inspect.isfunction(given) else given
    if not callable(getattr(maker, "weights", None)):
        raise UserError(f"{given!r} is not a strategy. Give a function, or a class with `weights`.")
    if inspect.isclass(maker):
        signature = inspect.signature(maker)
        try:
            signature.bind(**options)
        except TypeError as error:
            if unknown := [name for name in options if name not in signature.parameters]:
                hint = suggest(unknown[0], signature.parameters)
                raise OptionError(unknown[0], f" is not an option. {hint}") from None
            raise UserError(f"{maker.__name__} is {error}. Give it a value.") from None
        maker = maker(**options)
    return maker if isinstance(maker, Strategy) else _Adapter(maker)
