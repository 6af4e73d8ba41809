"""Money: pure float64 functions over `[account, asset]` tensors, on any device."""

from trl_trading.ledger.book import RUINED, accrue, equity, settle
from trl_trading.ledger.costs import trading_cost
from trl_trading.ledger.execution import close_out, execute, within_volume
from trl_trading.ledger.exits import Range, Triggers, average_entry, bracket_triggers, margin_call
from trl_trading.ledger.types import Account, Fill, Quote, Reason, Terms

__all__ = [
    "RUINED",
    "Account",
    "Fill",
    "Quote",
    "Range",
    "Reason",
    "Terms",
    "Triggers",
    "accrue",
    "average_entry",
    "bracket_triggers",
    "close_out",
    "equity",
    "execute",
    "margin_call",
    "settle",
    "trading_cost",
    "within_volume",
]
