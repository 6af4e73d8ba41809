"""Instantiating the class that a config node names in `_target_`.

It must be a subclass of the expected base class, so that a saved config can call nothing else.
"""

import difflib
import inspect
import logging
import pkgutil
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial
from types import MethodType
from typing import Any, TypeVar, cast

from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import suggest
from trl_trading.utils.parts import LIBRARIES, is_builtin

Part = TypeVar("Part")
log = logging.getLogger(__name__)
_INSTRUCTIONS = ("_target_", "_partial_", "_recursive_")


def find_target(node: Mapping[str, Any], key: str) -> Any:
    """Import what `node["_target_"]` names, without calling it."""
    if not isinstance(target := node.get("_target_"), str):
        raise UserError(f"{key} names no class. Add +{key}._target_=my_module.MyClass.")
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {key}._target_={target}: {error}. Check the name. If its module is not "
            "in the working folder, as under cron, set PYTHONPATH to the folder that has it."
        ) from error


def find_class(node: Mapping[str, Any], key: str, kind: type[Part]) -> type[Part]:
    """Import the class in `node["_target_"]`.

    The class must be a subclass of `kind`, so that a config can call nothing else.
    """
    found, target = find_target(node, key), node["_target_"]
    if not (inspect.isclass(found) and issubclass(found, kind)) or inspect.isabstract(found):
        decorate = " Put @market_feature on a function." if kind.__name__ == "Transform" else ""
        raise UserError(
            f"{key}._target_={target} is not a complete subclass of {kind.__name__}, so it is not "
            f"called. Name one that is.{decorate}"
        )
    _warn_of_misspelt_methods(cast(Any, found))
    return found


def _shipped_base(cls: type) -> type | None:
    """Return the nearest built-in base of a user's class; None if it is built in or has none."""
    base = next((each for each in cls.__mro__ if is_builtin(each)), cls)
    return None if base is cls else base


@cache
def _warn_of_misspelt_methods(cls: Any) -> None:
    if (base := _shipped_base(cls)) is None:
        return
    kept = [name for name in dir(base) if inspect.isfunction(getattr(cls, name, None))]
    kept = [name for name in kept if getattr(cls, name) is getattr(base, name)]
    for name, value in vars(cls).items():
        if inspect.isfunction(value) and name[0] != "_" and not hasattr(base, name):
            for near in difflib.get_close_matches(name, kept, n=1, cutoff=0.85):
                log.warning(f"{cls.__name__}.{name} overrides nothing. Did you mean {near!r}?")


def node_options(node: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node.items() if name not in _INSTRUCTIONS}


def built_options(node: Mapping[str, Any], key: str, owner: type) -> dict[str, Any]:
    """Return the options of `node`, with each nested `_target_` instantiated."""

    def built(value: Any, where: str) -> Any:
        if isinstance(value, list):
            items = [built(each, f"{where}.{index}") for index, each in enumerate(value)]
            return (
                [tuple(i) if isinstance(i, list) else i for i in items]
                if "keys" in where.rpartition(".")[2]
                else items
            )
        if not isinstance(value, dict):
            return value
        if "_target_" not in value:
            return {name: built(each, f"{where}.{name}") for name, each in value.items()}
        cls = _nested_class(value, where, owner)
        if value.get("_partial_") or _is_torchs(cls, "Optimizer"):
            return partial(cls, **built_options(value, where, cls))
        return instantiate(value, where, cls)

    if node.get("_recursive_") is False:
        return node_options(node)
    return {name: built(value, f"{key}.{name}") for name, value in node_options(node).items()}


def _nested_class(node: Mapping[str, Any], key: str, owner: type) -> type:
    """Find a class that an option may hold. A stored config must not call just anything."""
    cls, package = find_target(node, key), owner.__module__.partition(".")[0]
    if key == "loss.optimizer" and not _is_torchs(cls, "Optimizer"):
        raise UserError(f"{key}._target_={node['_target_']} is not a torch Optimizer. Name one.")
    is_own = inspect.isclass(cls) and cls.__module__.partition(".")[0] == package not in LIBRARIES
    is_estimator = any(each.__module__ == "sklearn.base" for each in getattr(cls, "__mro__", ()))
    if not (is_own or is_estimator or _is_torchs(cls, "Module", "Optimizer", "TensorSpec")):
        raise UserError(
            f"{key}._target_={node['_target_']} is not called. Within a part, a config can name a "
            "torch module or optimiser, a TorchRL spec, a scikit-learn estimator, or a "
            "class of that part's own package."
        )
    return cls


def _is_torchs(cls: Any, *bases: str) -> bool:
    """Whether `cls` extends one of these classes, which this module does not import."""
    homes = ("torch", "torchrl")
    found = getattr(cls, "__mro__", ())
    return any(c.__name__ in bases and c.__module__.partition(".")[0] in homes for c in found)


def is_unused(node: Mapping[str, Any]) -> bool:
    return node.get("_target_") == "trl_trading.transforms.Columns" and (
        node.get("names") == [] and node.keys() <= {"_target_", "names", "spans"}
    )


def pop_fields(node: dict[str, Any], part: Any) -> dict[str, Any]:
    """Remove the keys that are fields of the dataclass `part` from `node`, and return them."""
    return {f.name: node.pop(f.name) for f in fields(part) if f.name in node}


def instantiate(node: Mapping[str, Any], key: str, kind: type[Part], *args: Any) -> Part:
    """Construct the part that `node`, found at `key` in the config, describes."""
    cls = find_class(node, key, kind)
    given, signature = built_options(node, key, cls), _signature(cls)
    names = list(signature.parameters)[len(args) :]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if not (takes_any or is_builtin(cls)):
        # Drop null keys left over from the option whose `_target_` the user replaced.
        given = {name: v for name, v in given.items() if v is not None or name in names}
    with config_prefix(key):
        try:
            signature.bind(*args, **given)
        except TypeError as error:
            if unknown := [name for name in given if name not in names and not takes_any]:
                hint = suggest(unknown[0], names)
                if unknown[0] in inspect.get_annotations(cls) and is_dataclass(cls):
                    hint = f"Put @dataclass(frozen=True, kw_only=True) on {cls.__name__}."
                elif key in ("loss", "policy") and (base := _shipped_base(cls)):
                    drop = shlex.join(f"~{key}.{name}" for name in unknown)
                    hint += (
                        f" {cls.__name__} extends {base.__name__}, but gets the keys of the {key}= "
                        f"that is chosen. Choose one of its kind, or add {drop}."
                    )
                raise OptionError(unknown[0], f" is not an option. {hint}") from None
            raise UserError(f"{key} is {error}. Add it with +{key}.NAME=VALUE.") from None
        return cls(*args, **given)


def _signature(cls: Any) -> inspect.Signature:
    """Return the constructor's signature, which `inspect` would take from a `__new__`."""
    if cls.__init__ is object.__init__:
        return inspect.Signature()
    return inspect.signature(MethodType(cls.__init__, cls))


@contextmanager
def config_prefix(key: str) -> Iterator[None]:
    """Prefix the option in an `OptionError` with `key`, to give its full name in the config."""
    try:
        yield
    except OptionError as error:
        raise UserError(f"{key}.{error}") from error
