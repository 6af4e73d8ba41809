"""Reinforcement learning on markets, with numbers that can be believed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trl_trading.errors import UserError

if TYPE_CHECKING:
    from trl_trading.app.api import backtest, resume, train
    from trl_trading.app.compose import compose
    from trl_trading.artifacts.run import Run, load_policy
    from trl_trading.config.builders import make_env
    from trl_trading.data import Bars, load_bars
    from trl_trading.evaluation.result import verdict

__all__ = [
    "Bars",
    "Run",
    "UserError",
    "backtest",
    "compose",
    "load_bars",
    "load_policy",
    "make_env",
    "resume",
    "train",
    "verdict",
]

# Importing torch takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "Bars": "data",
    "Run": "artifacts.run",
    "backtest": "app.api",
    "compose": "app.compose",
    "load_bars": "data",
    "load_policy": "artifacts.run",
    "make_env": "config.builders",
    "resume": "app.api",
    "train": "app.api",
    "verdict": "evaluation.result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
