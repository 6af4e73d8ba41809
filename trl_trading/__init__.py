"""Reinforcement learning on markets, with numbers that can be believed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trl_trading.errors import UserError

if TYPE_CHECKING:
    from trl_trading.app.api import (
        audit,
        backtest,
        compare,
        explain,
        export,
        inspect,
        orders,
        paper,
        resume,
        save_run,
        trade,
        train,
        walkforward,
    )
    from trl_trading.app.compose import compose
    from trl_trading.app.data_api import check_data, download
    from trl_trading.artifacts.restore import make_env
    from trl_trading.artifacts.result import load_result
    from trl_trading.artifacts.run import Run, load_policy
    from trl_trading.config.builders import make_learner
    from trl_trading.data import Bars, load_bars
    from trl_trading.evaluation.result import verdict

__all__ = [
    "Bars",
    "Run",
    "UserError",
    "audit",
    "backtest",
    "check_data",
    "compare",
    "compose",
    "download",
    "explain",
    "export",
    "inspect",
    "load_bars",
    "load_policy",
    "load_result",
    "make_env",
    "make_learner",
    "orders",
    "paper",
    "resume",
    "save_run",
    "trade",
    "train",
    "verdict",
    "walkforward",
]

# Importing torch takes seconds, so each name is loaded when it is first used.
_HOMES = {
    "Bars": "data",
    "Run": "artifacts.run",
    "audit": "app.api",
    "backtest": "app.api",
    "check_data": "app.data_api",
    "compare": "app.api",
    "compose": "app.compose",
    "download": "app.data_api",
    "explain": "app.api",
    "export": "app.api",
    "inspect": "app.api",
    "load_bars": "data",
    "load_policy": "artifacts.run",
    "load_result": "artifacts.result",
    "make_env": "artifacts.restore",
    "make_learner": "config.builders",
    "orders": "app.api",
    "paper": "app.api",
    "resume": "app.api",
    "save_run": "app.api",
    "trade": "app.api",
    "train": "app.api",
    "verdict": "evaluation.result",
    "walkforward": "app.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
