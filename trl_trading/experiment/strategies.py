"""Building the strategies that a config names."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torchrl.envs import Transform

from trl_trading.errors import UserError
from trl_trading.experiment.build import make_transforms
from trl_trading.experiment.config import CONF, Config, Node
from trl_trading.experiment.instantiate import built_options, config_prefix, find_target
from trl_trading.strategies import Forecast, Strategy
from trl_trading.strategies.base import as_strategy
from trl_trading.transforms import MarketFeature
from trl_trading.utils.parts import is_local

SHIPPED = sorted(file.stem for file in (CONF / "strategy").glob("*.yaml") if file.stem != "none")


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
    found = find_target(node, key)
    is_class = inspect.isclass(found)
    is_marked = is_class and issubclass(found, Strategy)
    is_plain = inspect.isfunction(found) or (is_class and hasattr(found, "weights"))
    # A stored config must not call just anything.
    if not (is_marked or (is_plain and is_local(found))):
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
