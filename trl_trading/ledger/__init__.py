"""Money: the one market model, as a compiled kernel with a backward pass."""

from trl_trading.ledger.tensors import History, Ledger, Stepper, size_orders
from trl_trading.ledger.types import Kind, Reason, State, Targets

__all__ = ["History", "Kind", "Ledger", "Reason", "State", "Stepper", "Targets", "size_orders"]
