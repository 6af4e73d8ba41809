"""The training loop, its sources of batches, and collectors."""

from trl_trading.training.collectors import Single
from trl_trading.training.loop import Trainer

__all__ = ["Single", "Trainer"]
