"""Tasks. A task owns all that is particular to one kind of problem."""

from trl_trading.tasks.base import Task
from trl_trading.tasks.execution import ExecutionTask
from trl_trading.tasks.generic import GenericTask
from trl_trading.tasks.trading.references import RunStrategy
from trl_trading.tasks.trading.task import TradingTask

__all__ = ["ExecutionTask", "GenericTask", "RunStrategy", "Task", "TradingTask"]
