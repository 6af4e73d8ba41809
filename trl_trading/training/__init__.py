"""The training loop, its sources of batches, and collectors."""

from trl_trading.training.collectors import Single
from trl_trading.training.loggers import Logger, TensorBoard, WandB
from trl_trading.training.loop import Trainer
from trl_trading.training.workers import Async, Sync

__all__ = ["Async", "Logger", "Single", "Sync", "TensorBoard", "Trainer", "WandB"]
