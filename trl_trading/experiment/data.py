"""The bars and the periods that a config describes. Nothing here imports torch."""

from dataclasses import asdict, dataclass
from inspect import signature

import pandas as pd

from trl_trading.data import Bars, Periods, load_bars, split
from trl_trading.data.bars import DataSource
from trl_trading.data.calendar import fill_grid, is_calendar_interval
from trl_trading.data.currencies import in_currency
from trl_trading.data.load import Files
from trl_trading.errors import UserError
from trl_trading.experiment.config import Config
from trl_trading.experiment.instantiate import config_prefix, find_class, instantiate, pop_fields
from trl_trading.utils.options import Interval, checked
from trl_trading.utils.parts import is_builtin


@checked
@dataclass(frozen=True)
class DataOptions:
    """The keys that every `data` option has."""

    valid_start: str | None = None
    test_start: str | None = None
    index: str | None = None
    features: tuple[str, ...] = ()
    trusted: tuple[str, ...] = ()


@checked
@dataclass(frozen=True)
class _DecisionClock:
    """A duration for `env.decide_every`, which shapes the bars before an env can check it."""

    decide_every: Interval


def make_source(config: Config) -> DataSource:
    if not config.data:
        raise UserError(
            "This works on a market, not on env=gym. Use a trading env, or a run on one."
        )
    node = dict(config.data)
    pop_fields(node, DataOptions)
    if not is_builtin(kind := find_class(node, "data", DataSource)):
        # The keys of `data=file` come along when only `_target_` is given.
        usual, taken = asdict(Files()), signature(kind).parameters
        node = {k: v for k, v in node.items() if k in taken or k not in usual or v != usual[k]}
    return instantiate(node, "data", DataSource)


def _loaded(source: DataSource) -> Bars:
    if isinstance(bars := source.load(), pd.DataFrame):
        bars = load_bars(bars)
    if not isinstance(bars, Bars):
        raise UserError(f"{type(source).__name__}.load gives no bars. Return tt.load_bars(frame).")
    if source.is_synthetic and bars.seed is None:
        return bars.replace(seed=int(bars.fingerprint()[:8], 16))
    return bars


def make_bars(config: Config, given: Bars | pd.DataFrame | None = None) -> Bars:
    source = make_source(config)
    with config_prefix("data"):
        if given is None:
            bars = _loaded(source)
        elif isinstance(source, Files):
            bars = source.applied_to(given)
        else:
            bars = given if isinstance(given, Bars) else load_bars(given)
    if isinstance(currency := config.env.get("currency", False), str | None):
        bars = in_currency(bars, currency, config.env.get("futures") is True)
    if not isinstance(every := config.env.get("decide_every"), str):
        return bars
    with config_prefix("env"):
        every = _DecisionClock(every).decide_every
        return bars if is_calendar_interval(every) else fill_grid(bars, every)


def data_options(config: Config) -> DataOptions:
    with config_prefix("data"):
        return DataOptions(**pop_fields(dict(config.data), DataOptions))


def make_periods(config: Config, bars: Bars) -> Periods:
    use = data_options(config)
    with config_prefix("data"):
        return split(bars, use.valid_start, use.test_start)


def make_index(config: Config) -> Bars | None:
    if (path := data_options(config).index) is None:
        return None
    try:
        return load_bars(path, stamp=config.data.get("stamp"), bar=config.data.get("bar"))
    except UserError as error:
        raise UserError(f"data.index: {error} Or do without it: data.index=null.") from error
