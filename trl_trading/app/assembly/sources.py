"""The bars and the periods that a config describes. Nothing here imports torch."""

from dataclasses import dataclass

import pandas as pd

from trl_trading.app.config import targets
from trl_trading.app.config.compose import Config
from trl_trading.data import Bars, Periods, load_bars, split
from trl_trading.data.grid import on_grid
from trl_trading.data.source import Source
from trl_trading.errors import UserError
from trl_trading.options import checked


@checked
@dataclass(frozen=True)
class DataUse:
    """The keys that every `data` option has."""

    valid_start: str | None = None
    test_start: str | None = None
    index: str | None = None
    features: tuple[str, ...] = ()


def is_gym(config: Config) -> bool:
    return config.env.get("_target_") == "trl_trading.envs.Gym"


def make_source(config: Config) -> Source:
    if is_gym(config):
        raise UserError(
            "This works on a market, not on env=gym. Use a trading env, or a run on one."
        )
    node = dict(config.data)
    targets.take(node, DataUse)
    return targets.build(node, "data", Source)


def make_bars(config: Config, given: Bars | pd.DataFrame | None = None) -> Bars:
    source = make_source(config)
    with targets.under("data"):
        bars = source.load() if given is None else source.instead(given)
    if not isinstance(every := config.env.get("decide_every"), str):
        return bars
    with targets.under("env"):
        return on_grid(bars, every)


def data_use(config: Config) -> DataUse:
    with targets.under("data"):
        return DataUse(**targets.take(dict(config.data), DataUse))


def make_periods(config: Config, bars: Bars) -> Periods:
    use = data_use(config)
    with targets.under("data"):
        return split(bars, use.valid_start, use.test_start)


def make_index(config: Config) -> Bars | None:
    if (path := data_use(config).index) is None:
        return None
    try:
        return load_bars(path, stamp=config.data.get("stamp"), bar=config.data.get("bar"))
    except UserError as error:
        raise UserError(f"data.index: {error} Or do without it: data.index=null.") from error
