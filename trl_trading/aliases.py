"""Released names that have since been replaced. They keep working, without a warning."""

import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

# By package: each released name, and its current name.
NAMES = {
    "trl_trading.envs": {"Broker": "AccountConfig", "Pieces": "SequentialEpisodes"},
    "trl_trading.losses": {
        "Recipe": "Algorithm",
        "Replayer": "OffPolicyLearner",
        "Term": "AuxiliaryLoss",
        "TermLoss": "AuxiliaryLossModule",
    },
}
# These are both argument names and attribute names.
ARGUMENTS = {"broker": "account", "recipe": "algorithm"}


def install(namespace: dict[str, Any]) -> None:
    """Add the released names to a package's `globals()`, and to the methods of its classes."""
    for cls in filter(inspect.isclass, [namespace[name] for name in namespace["__all__"]]):
        for name, method in list(vars(cls).items()):
            if not inspect.isfunction(method):
                continue
            parameters = inspect.signature(method).parameters
            for old, new in ARGUMENTS.items():
                if new in parameters:
                    setattr(cls, name, _taking_released_names(method))
                    if name == "__init__":
                        setattr(cls, old, property(attrgetter(new)))
    for old, new in NAMES[namespace["__name__"]].items():
        namespace[old] = namespace[new]
        namespace["__all__"].append(old)


def renamed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments under their current names."""
    return {ARGUMENTS.get(name, name): value for name, value in arguments.items()}


def _taking_released_names(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **renamed(kwargs))

    return wrapper
