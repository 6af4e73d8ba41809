"""From a config node to the part that it names."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeVar

from trl_trading.errors import OptionError, UserError
from trl_trading.options import suggest

Part = TypeVar("Part")


def find(node: Mapping[str, Any], key: str, kind: type[Part]) -> type[Part]:
    """The class that `node["_target_"]` names. It must be a `kind`: a config calls nothing else."""
    if not isinstance(target := node.get("_target_"), str):
        raise UserError(f"{key} names no class. Add +{key}._target_=my_module.MyClass.")
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {key}._target_={target}: {error}. Check the name, and that its module "
            "is in the working folder or on PYTHONPATH."
        ) from error
    if not (inspect.isclass(found) and issubclass(found, kind)) or inspect.isabstract(found):
        decorate = " Put @market_feature on a function." * (kind.__name__ == "Transform")
        raise UserError(
            f"{key}._target_={target} is not a complete subclass of {kind.__name__}, so it is not "
            f"called. Name one that is.{decorate}"
        )
    return found


def options(node: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name != "_target_"}


def is_unused(node: Mapping[str, Any]) -> bool:
    return node == {"_target_": "trl_trading.transforms.Columns", "names": []}


def take(node: dict[str, Any], part: Any) -> dict[str, Any]:
    """Remove and return the keys that are `part`'s."""
    return {f.name: node.pop(f.name) for f in fields(part) if f.name in node}


def build(node: Mapping[str, Any], key: str, kind: type[Part], *args: Any) -> Part:
    """Construct the part that `node`, found at `key` in the config, describes."""
    cls, given = find(node, key, kind), options(node)
    signature = inspect.signature(cls)
    names = list(signature.parameters)[len(args) :]
    with under(key):
        try:
            signature.bind(*args, **given)
        except TypeError as error:
            for name in given.keys() - set(names):
                raise OptionError(name, f" is not an option. {suggest(name, names)}") from None
            raise UserError(f"{key} is {error}. Add it with +{key}.NAME=VALUE.") from None
        return cls(*args, **given)


@contextmanager
def under(key: str) -> Iterator[None]:
    """Give an option's error its full name in the config."""
    try:
        yield
    except OptionError as error:
        raise UserError(f"{key}.{error}") from error
