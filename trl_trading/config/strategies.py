"""Building the strategies that a config names."""

import inspect
import logging
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from torchrl.envs import Transform

from trl_trading.config.builders import make_transforms, named_transforms
from trl_trading.config.instantiate import built_options, config_prefix, find_class, find_target
from trl_trading.config.schema import CONF, Config, Node
from trl_trading.envs import ActionScheme, Risk, Weights
from trl_trading.errors import UserError
from trl_trading.strategies import Forecast, Strategy
from trl_trading.strategies.base import as_strategy
from trl_trading.transforms import MarketFeature
from trl_trading.transforms.overlays import Overlay

log = logging.getLogger(__name__)
SHIPPED = sorted(file.stem for file in (CONF / "strategy").glob("*.yaml") if file.stem != "none")

GIVEN = {"_target_": "the strategy that was passed in Python"}
_given: ContextVar[Strategy | None] = ContextVar("given", default=None)


@contextmanager
def passing(strategy: Strategy) -> Iterator[None]:
    """Let the node `GIVEN` stand for a strategy object, which no config can hold."""
    token = _given.set(strategy)
    try:
        yield
    finally:
        _given.reset(token)


def is_strategy_name(name: str) -> bool:
    """Whether `name` is a shipped strategy's, or an import path such as "mine.rule"."""
    parts = name.split(".")
    is_path = len(parts) > 1 and all(map(str.isidentifier, parts)) and not _is_table(name)
    return name in SHIPPED or (is_path and not Path(name).exists())


def _is_table(name: str) -> bool:
    return name.endswith((".csv", ".gz", ".zip", ".parquet", ".xlsx", ".tsv", ".txt"))


def strategy_node(name: str) -> Node:
    if name not in SHIPPED:
        return {"_target_": name}
    node: Any = OmegaConf.to_container(OmegaConf.load(CONF / "strategy" / f"{name}.yaml"))
    return node


def make_strategy(
    node: Node, config: Config, key: str = "strategy", passed: Sequence[Transform] = ()
) -> Strategy:
    """Build the strategy of `node`. A `Forecast` gets the config's market features."""
    if (given := _given.get()) is not None and node == GIVEN:
        return given
    found = find_target(node, key)
    is_class = inspect.isclass(found)
    is_marked = is_class and issubclass(found, Strategy)
    is_plain = inspect.isfunction(found) or (is_class and hasattr(found, "weights"))
    if not (
        is_marked or (is_plain and is_own(found))
    ):  # a stored config must not call just anything
        raise UserError(
            f"{key} names {node['_target_']}, which is not a strategy. Name a function or a class "
            "in your own file. From an installed package, name a function with @strategy or a "
            "subclass of Strategy."
        )
    with config_prefix(key):
        options = built_options(node, key, found)
        if (
            is_class
            and issubclass(found, Forecast)
            and "features" in inspect.signature(found).parameters
        ):
            pipeline = make_transforms(config, passed)
            options["features"] = [each for each in pipeline if isinstance(each, MarketFeature)]
        return as_strategy(found, **options)


def is_own(part: Any) -> bool:
    """Whether a function, a class or a module is from the user's own files, not from a library."""
    module = part.__name__ if inspect.ismodule(part) else part.__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    homes = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    if module.partition(".")[0] in {*sys.stdlib_module_names, "trl_trading"}:
        return False
    return file is None or not any(map(Path(file).is_relative_to, homes))


def strategy_label(node: Node) -> str:
    """Return the last part of `strategy_name`, in lower case, as the name of a folder."""
    return strategy_name(node).rpartition(".")[2].lower()


def strategy_name(node: Node) -> str:
    """Name `node` by the option that it comes from, a forecast's model, or its import path."""
    target, *parts = kinds = _kinds(node)
    if own := [name for name in SHIPPED if _kinds(strategy_node(name)) == kinds]:
        return own[0]
    is_forecast = target == strategy_node("ridge")["_target_"] and any(parts)
    return parts[0].rpartition(".")[2] if is_forecast else target


def _kinds(node: Node) -> list[Any]:
    return [node["_target_"], *(v.get("_target_") for v in node.values() if isinstance(v, dict))]


def named_strategies(config: Config, passed: Sequence[Transform] = ()) -> dict[str, Strategy]:
    """Build the config's strategy, and those among its baselines and benchmarks, by key."""
    found = {}
    for key in "baselines", "benchmark":
        for name in filter(is_strategy_name, getattr(config, key) or ()):
            found[f"{key} {name}"] = make_strategy(strategy_node(name), config, key, passed)
    if config.strategy:
        if not issubclass(find_class(config.env, "env", ActionScheme), Weights):
            raise UserError(
                "A strategy gives weights, which this env does not take. Use env=weights."
            )
        found["strategy"] = make_strategy(config.strategy, config, "strategy", passed)
    return found


def warn_of_idle_keys(config: Config, passed: Sequence[Transform] = ()) -> None:
    """Name the settings that no strategy reads. They pass, so that one file serves policies too."""
    rules, usual = (
        named_strategies(config, passed),
        OmegaConf.load(CONF / "transforms/default.yaml"),
    )
    defaults = {f"transforms.{k}": v for k, v in cast(Node, OmegaConf.to_container(usual)).items()}
    nodes = {f"transforms.{k}": v for k, v in (config.transforms or {}).items()}
    forecasts = any(isinstance(each, Forecast) for each in rules.values())
    idle = [
        "data.features" if key == "transforms.columns" else key
        for key, each in named_transforms(config, passed).items()
        if not (isinstance(each, Overlay) or (forecasts and isinstance(each, MarketFeature)))
        and (key not in nodes or nodes[key] != defaults.get(key))
        and (key != "transforms.columns" or "path" in config.data)  # a made market shows its signal
    ]
    if config.data.get("valid_start") and not rules["strategy"].learns:
        idle.append("data.valid_start")
    is_usual = config.env.get("volatility_bars") in (None, Risk().volatility_bars)
    if not (is_usual or config.env.get("target_volatility")):
        idle.append("env.volatility_bars")
    for key in idle:
        log.warning(f"{key} has no effect on {rules['strategy'].name}, and is ignored.")
