"""The training loop, and the collectors, callbacks and loggers that it takes."""

from trl_trading.collectors.base import Async, Single, Sync
from trl_trading.training.loggers import Logger, TensorBoard, WandB
from trl_trading.training.trainer import Callback, Trainer

__all__ = ["Async", "Callback", "Logger", "Single", "Sync", "TensorBoard", "Trainer", "WandB"]
