"""Brokers: small adapters behind one interface. `docs/live.md` says how to write one."""

from trl_trading.live.brokers.alpaca import Alpaca
from trl_trading.live.brokers.base import (
    AccountSetup,
    Activity,
    Balance,
    Broker,
    Clock,
    Order,
    OrderRejected,
    OrderStatus,
)
from trl_trading.live.brokers.ccxt import Ccxt
from trl_trading.live.brokers.manual import Manual

__all__ = [
    "AccountSetup",
    "Activity",
    "Alpaca",
    "Balance",
    "Broker",
    "Ccxt",
    "Clock",
    "Manual",
    "Order",
    "OrderRejected",
    "OrderStatus",
]
