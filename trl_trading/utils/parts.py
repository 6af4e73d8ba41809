"""What a part declares about itself, and where its code comes from.

How a part is run depends only on what it declares and overrides. Its origin decides only how far it
is trusted: whether it is audited, whether a config may name it, and whether its code is hashed.
"""

import inspect
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)
LIBRARIES = ("trl_trading", "torch", "torchrl", "tensordict", "numpy", "pandas", "sklearn")


def pure(cls: _Class) -> _Class:
    """Declare that a transform or an action scheme is a pure function of the step.

    It keeps any memory in the TensorDict, writes only the entries that it declares, and ends no
    episode. It may then be copied cheaply, and skipped where nothing reads its entries. A subclass
    does not inherit the declaration.
    """
    cls._is_pure = True  # type: ignore[attr-defined]
    return cls


def is_pure(part: object) -> bool:
    return "_is_pure" in vars(type(part))


def overrides(part: object, *methods: str) -> bool:
    """Whether one of these methods comes from a subclass of the part's nearest `pure` class."""
    for owner in (part, *type(part).__mro__):
        if "_is_pure" in vars(owner):
            return False
        if not vars(owner).keys().isdisjoint(methods):
            return True
    return False


def is_builtin(definition: Any) -> bool:
    """Whether a class, a function or an object comes with this package, whose tests audit it."""
    return _package(definition) == "trl_trading"


def is_user_defined(definition: Any) -> bool:
    """Whether a class, a function or an object is from outside Python and `LIBRARIES`."""
    return _package(definition) not in (*LIBRARIES, *sys.stdlib_module_names)


def is_local(definition: Any) -> bool:
    """Whether a class, a function or a module is from the user's files, and not installed."""
    file = getattr(sys.modules.get(_module(definition)), "__file__", None)
    return is_user_defined(definition) and not (file and _is_installed(file))


@cache
def _is_installed(file: str) -> bool:
    homes = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return any(map(Path(file).is_relative_to, homes))


def _module(definition: Any) -> str:
    if inspect.ismodule(definition):
        return definition.__name__
    is_object = not (inspect.isclass(definition) or inspect.isfunction(definition))
    return (type(definition) if is_object else definition).__module__


def _package(definition: Any) -> str:
    return _module(definition).partition(".")[0]
