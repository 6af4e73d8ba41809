"""Bringing an account's policy from its last decision to the newest bar, and who fills orders."""

import sqlite3
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from trl_trading.data import Bars, Period, clock
from trl_trading.data.currencies import require_one_currency
from trl_trading.envs import TradingEnv, derive
from trl_trading.envs.blotter import TrackRecord
from trl_trading.envs.episodes import OpenEndedEpisode
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.result import Result
from trl_trading.experiment.build import market_env
from trl_trading.experiment.config import Config
from trl_trading.experiment.experiment import Experiment
from trl_trading.live.brokers.base import Clock
from trl_trading.live.checks import check_history
from trl_trading.live.session import Decision, Snapshot, TradingSession
from trl_trading.live.sizing import order_sheet
from trl_trading.live.store import AccountHeader, Rows
from trl_trading.reporting.report import Report

Tables = dict[str, pd.DataFrame]


@dataclass
class Update:
    """Trades an account up to the newest bar, in memory. `LiveAccount` stores the outcome.

    Attributes:
        head, tables: the account as it was stored; None and empty for a new one.
        closed_at: when each of the bars closed, in UTC.
        first: the row on which a new account starts.
        takes_over: whether the policy is new to the account.
        decisions: those that were made in this update.
        latest: the last of them that places orders, which takes the place of any earlier orders.
        snapshot: the account after its last decision.
    """

    experiment: Experiment
    path: Path | None
    head: AccountHeader | None
    tables: Tables
    bars: Bars
    closed_at: pd.DatetimeIndex
    first: int
    takes_over: bool
    decisions: list[Decision] = field(init=False)
    latest: Decision | None = field(init=False)
    snapshot: Snapshot = field(init=False)
    session: TradingSession = field(init=False)

    @property
    def env(self) -> TradingEnv:
        return self.session.base

    @property
    def first_new(self) -> int:
        """The first row that the account has not seen."""
        return (
            int(self.bars.times.searchsorted(self.head.last, "right")) if self.head else self.first
        )

    @property
    def new_bars(self) -> int:
        return len(self.bars) - self.first_new

    def prepare(self, kind: type[TradingSession]) -> None:
        """Build the session at the account's last decision. This refuses what cannot trade."""
        experiment, head, bars = self.experiment, self.head, self.bars
        row = self.first if head is None else self._decided_row(head)
        require_one_currency(bars)  # even for fractional futures, or the quantities would be wrong
        if kind is not TradingSession and bars.exchange_rate is not None:
            raise UserError(
                "`trade` keeps its books in one currency. For assets in several, use "
                "`orders holdings=FILE`, or `paper`."
            )
        period, saved = Period("newest", row, len(bars), range(row)), experiment.saved
        transforms = experiment.restored_transforms()
        env = market_env(experiment.config, bars, period, transforms, OpenEndedEpisode())
        agent = saved.agent(env)
        agent.attach(env)
        for start in (row, len(bars) - 1) if self.takes_over else (row,):
            _require_due(trading_env(env), experiment.config, start)
        check_history(env, agent, row, pd.Timestamp(saved.market["start"] or bars.times[0]))
        self.session = kind(derive(env, num_envs=1, record=True), agent)
        if head is not None and head.metadata["handover"] and not self.takes_over:
            handover = int(bars.times.searchsorted(pd.Timestamp(head.metadata["handover"])))
            if handover < len(bars):
                agent.take_over(handover)

    def run(self, executor: "Executor") -> None:
        session, head = self.session, self.head
        self.decisions, self.latest = [], None
        if head is None:
            executor.begin(self)
        else:
            snapshot = head.snapshot.on_assets(head.metadata["assets"], self.bars.assets)
            executor.resume(self, snapshot)
        if head is None or self.takes_over:
            self._note_decision()
        self.snapshot = session.snapshot()
        for is_last in session.advance():
            self._note_decision()
            if is_last:
                self.snapshot = session.snapshot()

    def require_prices(self, held: np.ndarray, row: int) -> None:
        if (unpriced := (held != 0) & ~self.env.market.listed[row]).any():
            name = self.bars.assets[unpriced.argmax()]
            raise UserError(f"The account holds {name}, for which the data has no price. Add it.")

    def _note_decision(self) -> None:
        self.decisions.append(self.session.decision())
        self.latest = self.decisions[-1] if self.session.places_orders else self.latest

    def _decided_row(self, head: AccountHeader) -> int:
        bars, path = self.bars, self.path
        if bars.times[-1] < head.last:
            last = clock.label(head.last)
            raise UserError(
                f"The data ends at {bars.label(-1)}, but {path} has seen {last}. Use newer data."
            )
        if head.snapshot.time not in bars.times:
            decided = clock.label(head.snapshot.time)
            raise UserError(
                f"The data lacks the bar at {decided}, where {path} last decided. Use data with it."
            )
        return int(bars.times.searchsorted(head.snapshot.time))


def _require_due(env: TradingEnv, config: Config, row: int) -> None:
    if (due := env.schedule.first_from(row)) != row:
        raise UserError(
            f"With env.decide_every={config.env['decide_every']}, nothing is decided at the close "
            f"of the bar at {env.bars.label(row)}. Ask again when such a bar as "
            f"{env.bars.label(due)} is the newest, or start a paper account there with start=."
        )


class Executor(ABC):
    """Fills an account's orders. `LiveAccount` calls its methods in the order that they have here.

    Attributes:
        tables: those of the account's that it needs.
        is_broker: whether the orders leave this process, so that a decision cannot be made twice.
        stores: whether the call stores its decision. Otherwise it only shows it.
        notes, warnings: sentences about the call.
    """

    session_class: ClassVar[type[TradingSession]] = TradingSession
    tables: ClassVar[tuple[str, ...]]
    is_broker: ClassVar[bool] = False

    def __init__(self, stores: bool) -> None:
        self.stores = stores
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def connect(self, config: Config, bars: Bars, is_new: bool) -> Clock:
        """Return the time now."""
        return Clock(pd.Timestamp.now("UTC").tz_localize(None))

    def retract(self, time: pd.Timestamp) -> bool:
        """Forget the decision on this bar, unless it has sent an order. Return whether it did."""
        return True

    def reconcile(self, update: Update) -> None:  # noqa: B027
        """Book what has happened since the previous call."""

    @abstractmethod
    def begin(self, update: Update) -> None:
        """Make a new account's first decision."""

    @abstractmethod
    def resume(self, update: Update, snapshot: Snapshot) -> None:
        """Give the session the stored account, after any split or dividend since."""

    def split_doubts(self) -> list[str]:
        """Say where the account and the data disagree about a split."""
        return []

    def plan(self, update: Update) -> list[str]:
        """Turn the decision into orders, and return a sentence for each limit that they breach."""
        return []

    def has_unsent(self) -> bool:
        return False

    def cancel_replaced(self, update: Update) -> bool:
        """Cancel the orders that the decision replaces. Return whether there were any."""
        return False

    @abstractmethod
    def rows(self, update: Update) -> list[Rows]:
        """Return the rows to store; none if the account is as it was."""

    def write(self, db: sqlite3.Connection) -> None:  # noqa: B027
        """Add to the transaction that stores the decision."""

    def execute(self) -> None:  # noqa: B027
        """Send the orders that are stored and not yet sent."""

    def orders(self, update: Update) -> pd.DataFrame:
        """Return the content of `orders.csv`."""
        return order_sheet(update.env, [update.session.decision()])

    @abstractmethod
    def positions(self, update: Update) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the `[asset]` real shares and prices, and the equity."""

    @abstractmethod
    def track(self, update: Update) -> tuple[TrackRecord, np.ndarray]:
        """Return the account's whole life, and its `[bar, asset]` positions."""

    def with_fills(self, result: Result) -> tuple[Result, Tables]:
        """Return the result with the fills as they really were, and further files by name."""
        return result, {}

    @abstractmethod
    def report(
        self, name: str, update: Update, orders: pd.DataFrame, result: Result | None
    ) -> Report:
        """Describe the account, which has this name."""
