"""What the ledger takes and returns.

B is the number of accounts and A the number of assets. Every amount is float64, in the account's
currency. Quantities are in units of the asset at adjusted prices, and positive for a buy or a long
position.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from trl_trading.ledger.lanes import record_dtype


class Reason(IntEnum):
    """Why a fill is what it is. The trade log shows the name in lower case."""

    ORDER = 0  # filled as asked
    # The order was cut or dropped.
    NO_PRICE = 1
    NO_SHORT = 2
    CASH = 3
    LEVERAGE = 4
    VOLUME = 5
    LOT_SIZE = 6
    MIN_TRADE = 7
    NO_TRADE_BAND = 8
    WEIGHT_LIMIT = 9
    VOLATILITY_TARGET = 10
    TURNOVER_CAP = 11
    COOLDOWN = 12
    MAX_NET = 13
    MAX_BETA = 14
    MAX_GROUP = 15
    LIMIT_PRICE = 16  # the price did not trade through it
    # The trade was forced.
    STOP_LOSS = 20
    TAKE_PROFIT = 21
    LIQUIDATION = 22
    DELISTED = 23
    DAY_END = 24
    TURBULENCE = 25
    DRAWDOWN = 26
    PROFIT_TARGET = 27
    RUIN = 28
    UNIVERSE = 29
    DIVIDEND = 30  # no trade: units become cash, so that the real shares stay whole


class Kind(IntEnum):
    """How the value of a target becomes an order."""

    HOLD = 0  # no order
    UNITS = 1  # trade that many units
    WEIGHT = 2  # trade to that fraction of equity
    ENTRY = 3  # the same, unless the position is already on that side
    STAKE = 4  # trade one stake towards that fraction of equity, and never away from it
    UNIT_STAKE = 5  # the same, towards that many units


def equity_divisor(equity: Tensor) -> Tensor:
    """Return `equity` to divide by: infinite for a ruined account."""
    return torch.threshold(equity, 0, torch.inf)


class State(NamedTuple):
    """B accounts with A assets, at the close of `bar`. Money is float64."""

    bar: Tensor  # [B] int64
    end: Tensor  # [B] int64, the episode's last bar
    cash: Tensor  # [B, 1]; negative is a loan. With futures it is the collateral, and so the equity
    position: Tensor  # [B, A], units
    price: Tensor  # [B, A], the last known close
    tradable: Tensor  # [B, A] bool: it has a price, and is in the universe
    equity: Tensor  # [B, 1]
    initial: Tensor  # [B, 1], equity at the episode's start
    peak: Tensor  # [B, 1], the highest equity at a close
    halted: Tensor  # [B, 1] int64, the `Reason` that the account ended for, or 0
    # Kept only when orders can carry a stop-loss or a take-profit. All are [B, A].
    entry: Tensor | None = None  # the average price paid
    stop: Tensor | None = None  # fraction of the entry price; 0 for none, -1 once triggered
    take: Tensor | None = None
    stopped_at: Tensor | None = None  # int64, the bar of the last stop-loss, or -1

    @property
    def levels(self) -> tuple[Tensor | None, ...]:
        """The fields of stops and takes that carry a gradient."""
        return self.entry, self.stop, self.take

    @property
    def weights(self) -> Tensor:
        """`[B, A]`: each position as a fraction of equity; 0 for a ruined account."""
        return self.position * self.price / equity_divisor(self.equity)

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        return State(*(None if each is None else function(each) for each in self))  # type: ignore[arg-type]

    def orders_for(self, weights: Tensor) -> Tensor:
        """`[B, A]`: the units that bring the positions to `weights`, at this close."""
        return weights * self.equity / self.price - self.position


class Targets(NamedTuple):
    """What accounts ask for, before it is sized from their equity and positions.

    The tensors are `[B, A]` for one decision, or `[decisions, B, A]` for several.

    Attributes:
        kind: a `Kind`, or one for each value.
        reason: why each order is placed, as a `Reason`.
        stop, take: for the position that an order opens or adds to, as fractions of its price.
        bounds: `[2, A]`, the lowest and the highest weight. Weights are clipped to them, and then
            scaled down together to `max_gross`, less what is held in assets that do not trade.
        stakes: the number of stakes in a whole position, for the kinds that trade one.
        retry: place a weight again after a gap or the volume cap has cut it, until it is reached.
        reopen: with `retry`, also buy back a position that a rule has closed.
        exits: `[bars, B, A]`, prices at which positions are closed within a bar; NaN for none.
        limit: each limit order's price; 0 for the one that the account's offset gives.
    """

    value: Tensor
    kind: Tensor | Kind = Kind.WEIGHT
    reason: Tensor | None = None
    stop: Tensor | None = None
    take: Tensor | None = None
    bounds: np.ndarray | None = None
    max_gross: float = math.inf
    stakes: int = 0
    retry: bool = False
    reopen: bool = False
    exits: Tensor | None = None
    limit: Tensor | None = None

    def where(self, placed: Tensor) -> "Targets":
        """Return these targets, with no order where `placed` is false."""
        stop, take = (each if each is None else each * placed for each in (self.stop, self.take))
        return self._replace(kind=placed.to(torch.int8) * self.kind, stop=stop, take=take)

    def of_accounts(self, chosen: Tensor, shape: torch.Size) -> "Targets":
        """Return one decision's targets for some of the accounts. `shape` is `[B, A]`."""
        tensors = {k: v for k, v in self._asdict().items() if isinstance(v, Tensor)}
        return self._replace(**{k: v.expand(shape)[chosen] for k, v in tensors.items()})  # type: ignore[arg-type]


class MarketTables(NamedTuple):
    """C-contiguous `[time, asset]` arrays. One that has no rows is switched off."""

    open: np.ndarray
    high: np.ndarray
    low: np.ndarray
    close: np.ndarray
    live: np.ndarray  # bool, whether the asset can be traded
    volume: np.ndarray  # units
    spread: np.ndarray  # the full spread, as a fraction of the price
    funding: np.ndarray  # the yearly rate from this close to the next
    borrow: np.ndarray  # the yearly fee on shorts from this close to the next
    lots: np.ndarray  # the units in a lot, where adjustments make that differ from `lot`
    ticks: np.ndarray  # the step between two limit prices
    payout: np.ndarray  # the fraction of a position that is paid in cash before this bar's open
    delisted: np.ndarray  # bool
    members: np.ndarray  # bool, whether the asset is in the universe
    # [time, 3 * asset] int8: the `Reason` for which a rule wants no position after this bar's
    # decision, at its open and at its close; or 0.
    schedule: np.ndarray
    # [time, 2 * 4]: for the time before the bar's open, and for the bar itself, the years, and the
    # interest on 1 of cash, of a loan and of a short sale's proceeds.
    accrual: np.ndarray


class TargetArrays(NamedTuple):
    """`Targets` for the kernel: `[decisions, B, A]` arrays, or `[1, 1, 1]` for a constant."""

    value: np.ndarray
    kind: np.ndarray
    reason: np.ndarray
    stop: np.ndarray
    take: np.ndarray
    limit: np.ndarray
    exits: np.ndarray
    bounds: np.ndarray
    max_gross: float
    stakes: int
    every: int  # bars from one decision to the next
    retry: bool
    reopen: bool


class HistoryArrays(NamedTuple):
    """Accounts at consecutive closes. The kernel reads the first close, and writes the others."""

    bar: np.ndarray  # [B, 1], of the first close
    price: np.ndarray  # [B, A], at the first close
    tradable: np.ndarray  # [B, A]
    last_price: np.ndarray  # [B, A], at the last close
    last_tradable: np.ndarray  # [B, A]
    totals: np.ndarray  # [row, closes, B, 1]
    holdings: np.ndarray  # [row, closes, B, A]


# The rows of `totals`. Those from GROSS on are written only if the run is recorded or retries, and
# not for its first close. Those from TRADED on are sums since the close before.
CASH, EQUITY, PEAK, INITIAL, HALTED, GROSS, NET, TRADED, COSTS = range(9)
INTEREST, BORROW, FUNDING, ROLL = range(9, TOTALS := 13)  # each as a gain; a charge is negative
# The rows of `holdings`. Those from ENTRY on are there only if the accounts can have stops.
POSITION, ENTRY, STOP, TAKE, STOPPED_AT = range(5)
# The columns of the log of fills. `step` counts the moves from one close to the next.
FILL_COLUMNS = ("account", "asset", "bar", "step", "reason", "ordered", "quantity", "price", "cost")
OF_ACCOUNT, OF_ASSET, AT_BAR, IN_STEP, REASON, ORDERED, QUANTITY, PRICE, COST = range(9)
# The columns of `MarketTables.accrual` for one stretch of time, and the blocks of its `schedule`.
YEARS, ON_CASH, ON_LOAN, ON_SHORT = range(RATES := 4)
AFTER_DECISION, AT_OPEN, AT_CLOSE = range(3)
D_VALUE, D_STOP, D_TAKE = range(3)  # the rows of `GradientArrays.targets`


class GradientArrays(NamedTuple):
    """Derivatives by a history and its targets.

    They come with those by the later closes, and leave with those by the first close.
    """

    totals: np.ndarray  # [3, closes, B, 1]: cash, equity and peak
    holdings: np.ndarray  # [1 or 4, closes, B, A]: position, entry, stop and take
    targets: np.ndarray  # [1 or 3, decisions, B, A]: value, stop and take


class Event(IntEnum):
    """What can change an account within a bar."""

    DECISION = 0
    TRADE = 1
    ACCRUAL = 2
    BRACKET = 3  # a stop-loss or a take-profit
    LIQUIDATION = 4
    CLOSE_OUT = 5
    DELISTING = 6
    DIVIDEND = 7


MAX_EVENTS = 16  # the length of the tape, which holds one bar


class Recorders(NamedTuple):
    """Where the kernel notes what happens. An array that has no rows is switched off."""

    fills: np.ndarray  # [fill, column]
    # The tape for the backward pass: the account and its assets just before each event of a bar.
    accounts: np.ndarray  # [event] of ACCOUNT
    assets: np.ndarray  # [event, A] of ASSET


# The kernel's working memory. Only `floats` and `masks` differ from lane to lane.
ACCOUNT = record_dtype(
    floats="""
        number bar halted cash equity peak initial gross net traded costs
        years cash_interest loan_interest short_interest interest borrow funding roll
        scale free_gross cover_share open_share margin_before margin_after
    """,
    float64="""
        min_fee impact max_volume_share leverage maintenance_margin min_trade no_trade_band
        delist_haircut max_drawdown profit_target max_gross limit_offset
    """,
    int64="count step stakes event events fills",
    bool="""
        short on_margin futures largest_first fills_at_close nonlinear limits_size
        has_stops has_lots record_reasons dry_run has_limits
    """,
)
ASSET = record_dtype(
    floats="""
        position entry stop take stopped_at
        close price volume half_spread funding borrow lot_units worst trigger trigger_price
        target kind reason new_stop new_take weight pending_value order_qty
        capped_qty settled_qty opening_qty whole_qty priority order_margin lot_margin
        limit resting_qty taker_spread
        filled fill_price fill_reason cost marginal_cost
        d_position d_entry d_stop d_take d_new_stop d_new_take
        d_target d_order d_settled d_opening d_price
    """,
    masks="tradable live forced takes_orders exited pending unreached rested",
    float64="buy_fee sell_fee maker_buy_fee maker_sell_fee lot roll_cost",
)


Account: TypeAlias = Any  # a record of `ACCOUNT`
Asset: TypeAlias = Any  # a record of `ASSET`
Assets: TypeAlias = Any  # an array of those
Array: TypeAlias = np.ndarray
