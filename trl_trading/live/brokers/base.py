"""The interface of a broker, and what passes through it.

Assets have the names of the data. Quantities are real shares, coins or contracts, and positive for
a purchase or a long position. A time without a zone is in UTC.
"""

import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import pandas as pd

from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import NonNegative, Positive, checked, suggest

ActivityKind = Literal["fill", "transfer", "dividend", "split", "fee", "interest", "funding"]


class OrderRejected(Exception):
    """The broker has refused an order for certain. Any other error leaves the order in doubt."""


@dataclass(frozen=True)
class AccountSetup:
    """What a broker is told of the account when it connects.

    Attributes:
        path: the account's file.
        multipliers: the units in one contract, for each asset of the policy.
        on_margin: whether the policy may sell short or borrow.
        cash, holdings: `env.cash` and `env.holdings`, as they were when the account began.
        others: the broker's names of what it held outside the policy at the previous call.
    """

    path: Path
    assets: Sequence[str]
    multipliers: Mapping[str, float]
    on_margin: bool
    cash: float
    holdings: Mapping[str, float]
    others: Sequence[str] = ()


@checked
@dataclass(frozen=True)
class Balance:
    """An account's cash and positions now.

    Attributes:
        cash: for a derivative, less the entry value of its position, as if that had been bought.
        buying_power: what new orders may cost now; None if it is not known.
        account_id: what tells this account from others at the broker.
    """

    cash: float
    positions: Mapping[str, float] = field(default_factory=dict)
    buying_power: float | None = None
    account_id: str = ""


@dataclass(frozen=True)
class Clock:
    """The broker's time, and whether its market is open. `next_open` may be left out."""

    now: pd.Timestamp
    is_open: bool = True
    next_open: pd.Timestamp | None = None


@dataclass(frozen=True)
class Order:
    """A market order, or a limit order.

    Attributes:
        client_id: 32 letters and digits, derived from the decision.
        reduce_only: whether it closes part or all of a position. No order crosses zero.
        decided_at: when the deciding bar closed.
        id: the broker's own id, once it is known.
        limit_price: a multiple of `Broker.tick_size`; None for a market order.
    """

    client_id: str
    asset: str
    quantity: float
    reduce_only: bool
    decided_at: pd.Timestamp
    id: str | None = None
    limit_price: float | None = None


@checked
@dataclass(frozen=True)
class OrderStatus:
    """What has become of an order. Every `status` but "open" is final.

    Attributes:
        id: the broker's own.
        filled: the quantity filled so far, without a sign.
        price: the average price of that quantity.
    """

    id: str
    status: Literal["open", "filled", "canceled", "expired", "rejected"]
    filled: NonNegative = 0.0
    price: NonNegative = 0.0


@checked
@dataclass(frozen=True)
class Activity:
    """A fill, or anything else that changed the cash or a position.

    Attributes:
        id: unique within the account, and the same each time that it is listed.
        quantity: the change in the position. For a split, 0 stands for whatever the balance shows.
        price, fee, order_id: of a fill. `order_id` is the broker's own id of its order.
        amount: the change in cash, for any kind but a fill.
    """

    id: str
    time: Any
    kind: ActivityKind
    asset: str = ""
    quantity: float = 0.0
    price: NonNegative = 0.0
    fee: float = 0.0
    amount: float = 0.0
    order_id: str = ""


@checked
class Broker(ABC):
    """Subclass this and write `balance`, `submit`, `find_order` and `cancel`.

    A method makes its requests once, and raises if they fail. Retries, records, sequencing and
    limits are not the adapter's job.

    Args:
        live: trade real money, in place of a paper or sandbox account.
        timeout: the seconds to wait for each reply.
        grace_period: the seconds within which an order may still arrive after a doubtful reply.
    """

    live, timeout, grace_period = False, 10.0, 10.0
    # False where the user writes the fills down later, so none can be waited for.
    reports_fills = True
    takes_limit_orders = False  # whether `submit` sends an order's `limit_price`
    # The buying power that a short sale and a purchase take, over their value.
    short_margin = purchase_margin = 1.0
    unlisted_fee = 0.0  # the most that a fill pays before that is listed, over its value

    def __init__(
        self, live: bool = False, timeout: Positive = 10.0, grace_period: NonNegative = 10.0
    ) -> None:
        self.live, self.timeout, self.grace_period = live, timeout, grace_period

    def connect(self, setup: AccountSetup) -> None:  # noqa: B027
        """Prepare for the other calls. Raise `UserError` if the broker cannot serve the account."""

    @abstractmethod
    def balance(self) -> Balance:
        """Return the cash and the positions. Assets outside the policy may be among them."""

    @abstractmethod
    def submit(self, order: Order) -> OrderStatus:
        """Send the order once, with its `client_id`. Raise `OrderRejected` if it is refused."""

    @abstractmethod
    def find_order(self, order: Order) -> OrderStatus | None:
        """Look the order up by its `client_id`. Return None only if the broker says it has none."""

    @abstractmethod
    def cancel(self, order: Order) -> None:
        """Ask for an open order to be canceled."""

    def activities(self, since: pd.Timestamp) -> Iterable[Activity]:
        """List the account's activities from `since` on. Earlier ones may be among them."""
        return ()

    def prices(self, assets: Sequence[str]) -> Mapping[str, float]:
        """Return the latest price of as many of the assets as the broker can."""
        return {}

    def clock(self) -> Clock:
        """Return the broker's time. By default it is this machine's, with the market open."""
        return Clock(pd.Timestamp.now("UTC"))

    def round_quantity(self, asset: str, quantity: float, price: float, position: float) -> float:
        """Round an order towards zero to a size that the broker takes, which may be 0."""
        return quantity

    def tick_size(self, asset: str, price: float) -> float:
        """Return the step between limit prices near `price`, or 0 if any price is taken."""
        return 0.0

    def max_quantity(self, asset: str, price: float) -> float:
        """Return the largest size of one order. A larger one is sent in parts."""
        return math.inf


def import_extra(module: str, extra: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return import_module(module)  # alpaca-py imports a deprecated part of websockets
    except ImportError:
        package = module.partition(".")[0]
        raise UserError(f"This needs {package}. Install trl-trading's extra [{extra}].") from None


def environment_keys(*names: str) -> list[str]:
    """Read keys from the environment, and refuse to go on without one."""
    # A PEM key has several lines, which an environment file gives as a backslash and an n.
    keys = [os.environ.get(name, "").replace("\\n", "\n").strip() for name in names]
    if not all(keys):
        raise UserError(f"The broker's keys are missing. Export {' and '.join(names)}.")
    for name, key in zip(names, keys, strict=True):
        text = "".join(key.splitlines()) if key.startswith("-----BEGIN") else key
        if not (text.isascii() and text.isprintable()):
            raise UserError(f"{name} holds characters that no key has. Copy the key again.")
    return keys


def checked_url(url: str | None, live: bool, sandboxes: Iterable[str]) -> str | None:
    """Refuse an address that holds a password, or that may lead to real money unasked."""
    if url is None:
        return None
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in url or parts.query:
        raise OptionError("url", " should be a plain address, such as https://example.com.")
    if not live and parts.hostname.rstrip(".") not in (*sandboxes, "localhost", "127.0.0.1", "::1"):
        raise OptionError(
            "url",
            f"={url} is no known sandbox, so it may be one that trades real money. Drop it, or add "
            "broker.live=true.",
        )
    return url.rstrip("/")


def broker_symbols(setup: AccountSetup, symbols: Mapping[str, str]) -> dict[str, str]:
    """Map each asset to the broker's symbol, for a broker that counts in single units."""
    if unknown := [name for name in symbols if name not in setup.assets]:
        hint = suggest(unknown[0], setup.assets)
        raise UserError(f"broker.symbols names {unknown[0]!r}, which the policy lacks. {hint}")
    if any(each != 1 for each in setup.multipliers.values()):
        raise UserError(
            "This broker counts in shares or coins, so env.multiplier must be 1. Use "
            "broker=manual, or a policy without it."
        )
    found = {asset: symbols.get(asset, asset) for asset in setup.assets}
    if len(set(found.values())) < len(found):
        raise UserError("broker.symbols gives two assets one symbol. Give each its own.")
    return found
