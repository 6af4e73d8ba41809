"""Building the strategies that a config names."""

import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torchrl.envs import Transform

from trl_trading.config.builders import make_transforms
from trl_trading.config.instantiate import built_options, config_prefix, find_class, find_target
from trl_trading.config.schema import CONF, Config, Node
from trl_trading.envs import ActionScheme, Weights
from trl_trading.errors import UserError
from trl_trading.strategies import Forecast, Strategy
from trl_trading.strategies.base import as_strategy
from trl_trading.transforms import MarketFeature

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
    is_plain = (inspect.isfunction(found) or (is_class and hasattr(found, "weights"))) and _is_own(
        found
    )
    if not (is_marked or is_plain):  # a stored config must not call just anything
        raise UserError(
            f"{key} names {node['_target_']}, which is no strategy. Name a function or a class of "
            "your own, or in an installed package one with @strategy or that extends Strategy."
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


def _is_own(part: Any) -> bool:
    """Whether a function or a class is from the user's own files, and not from a library."""
    file = getattr(sys.modules.get(part.__module__), "__file__", None)
    homes = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    if part.__module__.partition(".")[0] in {*sys.stdlib_module_names, "trl_trading"}:
        return False
    return file is None or not any(map(Path(file).is_relative_to, homes))


def strategy_label(node: Node) -> str:
    """Return the name of the option that `node` comes from, or else of its function or class."""
    own = (name for name in SHIPPED if _kinds(strategy_node(name)) == _kinds(node))
    return next(own, node["_target_"].rpartition(".")[2].lower())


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
