"""Reinforcement learning on markets, with numbers that can be believed."""

from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

from trl_trading.errors import UserError as UserError

if TYPE_CHECKING:
    from trl_trading.commands.audit import audit as audit
    from trl_trading.commands.backtest import backtest as backtest
    from trl_trading.commands.compare import compare as compare
    from trl_trading.commands.data import check_data as check_data
    from trl_trading.commands.download import download as download
    from trl_trading.commands.explain import explain as explain
    from trl_trading.commands.export import export as export
    from trl_trading.commands.inspect import inspect as inspect
    from trl_trading.commands.orders import orders as orders
    from trl_trading.commands.paper import paper as paper
    from trl_trading.commands.resume import resume as resume
    from trl_trading.commands.trade import trade as trade
    from trl_trading.commands.train import train as train
    from trl_trading.commands.walkforward import walkforward as walkforward
    from trl_trading.data import Bars as Bars
    from trl_trading.data import load_bars as load_bars
    from trl_trading.evaluation.result import verdict as verdict
    from trl_trading.experiment.build import make_learner as make_learner
    from trl_trading.experiment.compose import compose as compose
    from trl_trading.experiment.result_folder import load_result as load_result
    from trl_trading.experiment.run_folder import Run as Run
    from trl_trading.experiment.run_folder import load_policy as load_policy
    from trl_trading.runs.script import save_run as save_run
    from trl_trading.runs.sweeps import load_runs as load_runs
    from trl_trading.tasks.base import make_env as make_env

# Importing torch takes seconds, so each name is loaded when it is first used.
_HOMES = {
    module.name: f"commands.{module.name}"
    for module in iter_modules([f"{__path__[0]}/commands"])
    if module.name not in ("_command", "data")
} | {
    "Bars": "data",
    "Run": "experiment.run_folder",
    "check_data": "commands.data",
    "compose": "experiment.compose",
    "load_bars": "data",
    "load_policy": "experiment.run_folder",
    "load_result": "experiment.result_folder",
    "load_runs": "runs.sweeps",
    "make_env": "tasks.base",
    "make_learner": "experiment.build",
    "save_run": "runs.script",
    "verdict": "evaluation.result",
}
__all__ = sorted(["UserError", *_HOMES])


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
