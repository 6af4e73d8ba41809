"""The steps of one `trade` call, in the order that keeps an account safe."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.envs.account import per_asset
from trl_trading.errors import UserError
from trl_trading.experiment.build import make_account
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.instantiate import config_prefix
from trl_trading.live import account as accounts
from trl_trading.live.books import TRANSFERS, Discrepancy, Reconciler
from trl_trading.live.broker_account import RECORDED, BrokerSession, BrokerUpdate
from trl_trading.live.brokers import AccountSetup, Balance
from trl_trading.live.checks import closed_in_utc, finished_bars
from trl_trading.live.connection import Connection
from trl_trading.live.execution import OrderManager, client_id
from trl_trading.live.journal import UNFINISHED, UNSENT, AccountStore, OrderRecord
from trl_trading.live.limits import Limits
from trl_trading.live.orders import order_sheet
from trl_trading.live.sizing import OrderSizer


class Trader:
    """One call on one account, whose lock the caller holds.

    Attributes:
        update: the account at the newest finished bar; None if it is halted and has no data.
        unrecorded: the orders that a call without `send` would have sent.
    """

    update: BrokerUpdate | None = None

    def __init__(
        self,
        experiment: Experiment,
        path: Path,
        connection: Connection,
        limits: Limits,
        may_take_over: bool,
        accept: bool,
    ) -> None:
        self.config, self.connection, self.limits, self.accept = (
            experiment.config,
            connection,
            limits,
            accept,
        )
        self.journal, self._may_take_over = AccountStore(path), may_take_over
        self.head, self._tables = accounts.read_account(path, experiment.saved, *RECORDED)
        if self.head and not self.journal.facts:
            raise UserError(f"{path} is a paper account. Use `paper`, or name a new file.")
        if self.head is not None and not may_take_over:
            experiment = accounts.account_policy(experiment, self.head, path)
        self.experiment = experiment
        self.manager = OrderManager(connection, self.journal, give_up=accept)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.unrecorded: list[OrderRecord] = []

    def trade(self, send: bool, wait: float) -> None:
        """Reconcile and decide. With `send`, record the decision and send its orders."""
        bars = self._load()
        self._connect(self._setup(bars))
        self._bars = finished_bars(bars, self.clock, self._timezone)
        session = self._session()  # which refuses an unfit policy before anything is written
        self.books.reconcile(self.manager.refresh, self.accept)
        update = self._decide(session)
        orders = self._plan(update)
        breaches = self._breaches(update, orders)
        if not send:
            self.unrecorded = orders
            self.warnings += [f"With send=true, this would stop the orders. {b}" for b in breaches]
            return
        self._refuse(breaches + self.limits.stale_data(self._bars, self.clock.now, self._timezone))
        if replaced := self._replaced(update, orders):
            self.manager.cancel(replaced, "a newer decision took its place")
            self.books.reconcile(self.manager.refresh, self.accept)
            update = self._decide(self._session())  # on what those orders have left
            orders = self._plan(update)
            self._refuse(self._breaches(update, orders))
        if update.new_bars or update.takes_over:
            update.save(self.journal, self.metadata, orders)
        if self.connection.broker.live and not (self.limits.max_order or self.limits.max_turnover):
            self.warnings.append("This is real money, with no max_order or max_turnover. Set them.")
        if self.journal.with_status(*UNSENT):
            wait = wait if self.clock.is_open else 0.0
            self.manager.send(self.books.balance, self._resize, wait, self.limits.cash_buffer)
            self._reconcile_or_warn()

    def stand_by(self, send: bool, close_all: bool) -> None:
        """Keep a halted account's books, cancel its orders, and on request close its positions.

        None of that needs the data or the policy, or stops at a limit or a difference.
        """
        self._connect(self.journal.facts["setup"])
        self.manager.refresh()
        working = [each for each in self.journal.with_status(*UNFINISHED) if each.leg != "flatten"]
        if send:
            self.manager.cancel(working, "trading was halted")
        self._reconcile_or_warn(self.accept)
        closing = self._closing_orders() if close_all else []
        if send:
            self.journal.save(*closing)
            self.journal.orders += closing
            if self.journal.with_status("pending"):
                self.manager.send(self.books.balance, self._resize, 0.0)
                self._reconcile_or_warn()
        else:
            self.unrecorded = closing
        try:
            self._bars = finished_bars(self._load(), self.clock, self._timezone)
            self._sizer = OrderSizer(self._decide(self._session()).env, self.connection, {})
        except UserError as error:
            self.update = None
            self.warnings.append(f"There is no report on the account. {error}")

    def current_orders(self) -> list[OrderRecord]:
        """Return the orders of the newest bar, those under way, and those that have just ended."""
        newest = self._bars.times[-1] if self.update else None
        recent = {each.id for each in (*self.manager.sent, *self.manager.ended) if not self.update}
        return [
            each
            for each in self.journal.orders
            if each.time == newest or each.status in UNFINISHED or each.id in recent
        ] + [replace(each, status="not sent") for each in self.unrecorded]

    def order_sheet(self, current: pd.DataFrame) -> pd.DataFrame:
        """Return the content of `orders.csv`, with the quantities of the `current` orders."""
        assert self.update is not None
        sheet = order_sheet(self.update.env, [self.update.decision()])
        by_asset = current.groupby("asset")
        sums = by_asset[["quantity", "filled"]].sum().reindex(sheet["asset"], fill_value=0.0)
        status = by_asset["status"].last().reindex(sheet["asset"], fill_value="").astype("str")
        share = (sums["quantity"].to_numpy() / sheet["quantity"].replace(0, np.nan)).fillna(0.0)
        found = {name: sums[name].to_numpy() for name in ("quantity", "filled")}
        return sheet.assign(**found, cost=sheet["cost"] * share.abs(), status=status.array)

    def positions(self) -> pd.DataFrame:
        """Return the broker's cash and positions, at its latest prices."""
        assert self.update is not None
        env, balance, assets = self.update.env, self.books.balance, list(self._bars.assets)
        held, prices = (
            pd.Series(each).reindex(assets) for each in (balance.positions, self._sizer.prices)
        )
        equity, multipliers = self._sizer.equity(balance), env.market.multiplier
        return accounts.positions_table(
            held.fillna(0.0), prices, multipliers, equity, env.account.futures
        )

    @property
    def _timezone(self) -> str | None:
        return accounts.data_timezone(self.config)

    def _load(self) -> Bars:
        experiment, head = self.experiment, self.head
        self._takes_over = head is not None and accounts.is_take_over(
            experiment, self.journal.path, head, self._may_take_over
        )
        return accounts.account_bars(experiment, head, self._takes_over)

    def _setup(self, bars: Bars) -> dict[str, Any]:
        env, journal = self.config.env, self.journal
        if journal.facts.get("broker") == "Manual" and not (self.head or journal.orders):
            journal.clear()  # its opening balance is the config's, which may have been corrected
        with config_prefix("env"):
            multiplier = make_account(self.config, bars).multiplier
            multipliers = per_asset("multiplier", multiplier, bars, 1.0)
            holdings = per_asset("holdings", env["holdings"] or {}, bars, 0.0)
        start = {"cash": env["cash"], "holdings": dict(zip(bars.assets, holdings, strict=True))}
        if env["futures"]:  # as if the contracts had been bought at the last close
            values = bars["close"].ffill().iloc[-1].fillna(0.0) * multipliers * holdings
            start["cash"] -= float(values.sum())
        return (
            start
            | journal.facts.get("setup", {})
            | {"multipliers": dict(zip(bars.assets, multipliers, strict=True))}
            | {"assets": list(bars.assets), "on_margin": env["short"] or env["leverage"] > 1}
        )

    def _connect(self, setup: dict[str, Any]) -> None:
        broker, facts, path = self.connection.broker, self.journal.facts, self.journal.path
        name = " ".join([type(broker).__name__, getattr(broker, "exchange", "")]).strip()
        if facts.setdefault("broker", name) != name:
            raise UserError(
                f"{path} trades through {facts['broker']}. Use that, or name a new file."
            )
        if facts.setdefault("live", broker.live) != broker.live:
            raise UserError(
                f"{path} has broker.live={str(facts['live']).lower()} for good. Give that, or name "
                "a new file."
            )
        facts["setup"], given = setup, AccountSetup(path, **setup)
        self.connection.connect(given)
        self.clock, self.books = (
            self.connection.clock(),
            Reconciler(self.connection, self.journal, given),
        )

    def _session(self) -> BrokerSession:
        experiment, bars, head = self.experiment, self._bars, self.head
        if head is None:
            session = accounts.new_session(experiment, bars, len(bars) - 1, BrokerSession)
        else:
            place = (self.journal.path, head, bars, BrokerSession, self._takes_over)
            session = accounts.resumed_session(experiment, *place)
        if session.base.needs.stops:
            raise UserError(
                "This policy has stop-losses or take-profits, which the broker's adapter cannot "
                "place. Trade one without env=brackets and StopLoss."
            )
        tables = session.base.ledger.market
        if tables.schedule[:, len(bars.assets) :].any():
            raise UserError(
                "This policy exits at a set time, which the broker's adapter cannot do. Trade one "
                "without env.flatten_at and env.session."
            )
        return session

    def _decide(self, session: BrokerSession) -> BrokerUpdate:
        bars, head, times = self._bars, self.head, dict[int, pd.Timestamp]()

        def close_time(row: int) -> pd.Timestamp:
            if row not in times:
                times[row] = closed_in_utc(bars.head(row + 1), self._timezone)
            return times[row]

        entries, self._closed_at = self.journal.entries, close_time(len(bars) - 1)
        update = BrokerUpdate(session, head, self._tables, entries, close_time, self._takes_over)
        self.update, self.notes = update, []
        if head is None:
            self.metadata = accounts.first_metadata(self.experiment, bars, len(bars) - 1)
            self.metadata["handover"] = str(bars.times[-1])
        elif self._takes_over:
            decides = bool(update.new_bars)
            self.metadata, said = accounts.taken_over(self.experiment, head, bars, decides)
            self.notes.append(said)
        else:
            self.metadata = head.metadata
        if not update.new_bars:
            self.notes.append("There is no new bar, so there is no new decision.")
        return update

    def _plan(self, update: BrokerUpdate) -> list[OrderRecord]:
        """Get the broker's prices, and return the orders of a new bar."""
        bars, balance = self._bars, self.books.balance
        listed = np.array(bars.assets)[update.env.market.listed[-1]].tolist()
        self._quotes = self.connection.prices(listed)
        self._sizer = OrderSizer(update.env, self.connection, self._quotes)
        if not update.new_bars:
            return []
        state, orders = update.decision()
        decision = (self.experiment.saved.digest, bars.times[-1], self._closed_at)
        return self._sizer.plan(state, orders.quantity.numpy(force=True)[0], balance, decision)

    def _replaced(self, update: BrokerUpdate, orders: list[OrderRecord]) -> list[OrderRecord]:
        """Return the unfinished orders that a new decision, or a rule's exit, replaces."""
        assets = {each.asset for each in orders}
        working = self.journal.with_status(*UNFINISHED)
        return [each for each in working if update.decides or each.asset in assets]

    def _breaches(self, update: BrokerUpdate, new: list[OrderRecord]) -> list[str]:
        """Check all limits but the data's age, for a new bar or for unsent orders."""
        limits, sizer, balance = self.limits, self._sizer, self.books.balance
        replaced = {each.id for each in self._replaced(update, new)}
        unsent = new + [
            each for each in self.journal.with_status(*UNSENT) if each.id not in replaced
        ]
        if not (unsent or update.new_bars):
            return []
        watched = {each.asset for each in unsent}
        if unquoted := sorted(watched - self._quotes.keys()):
            warning = f"The broker gave no price to check for {', '.join(unquoted[:10])}."
            if self.connection.broker.reports_fills and warning not in self.warnings:
                self.warnings.append(warning)
        watched |= {name for name, held in balance.positions.items() if held and update.new_bars}
        quotes = {name: price for name, price in self._quotes.items() if name in watched}
        return [
            *limits.suspect_data(self._bars, update.first_new, update.doubts),
            *limits.price_gaps(sizer.closes, quotes),
            *limits.daily_loss(self._return_today(update), unsent),
            *self._size_breaches(new, balance, replaced),
        ]

    def _size_breaches(
        self, new: list[OrderRecord], balance: Balance, replaced: set[str]
    ) -> list[str]:
        day, multipliers = self._bars.times[-1].normalize(), self.books.setup.multipliers
        today = [
            replace(each, status="canceled") if each.id in replaced else each
            for each in self.journal.orders
            if each.leg != "flatten" and (each.time >= day or each.status in UNSENT)
        ]
        return self.limits.order_sizes(today + new, multipliers, self._sizer.equity(balance))

    def _return_today(self, update: BrokerUpdate) -> float:
        """Return the change from the last close before the newest bar's day until now."""
        table = update.tables["equity"]
        first = max(int(table["time"].searchsorted(self._bars.times[-1].normalize())), 1)
        paid_in = sum(
            each.amount + (self._sizer.value(each.asset, each.quantity) if each.quantity else 0.0)
            for each in self.journal.entries
            if each.kind in TRANSFERS and not each.bar and each.id not in update.bars_of
            if not each.quantity or each.asset in self._sizer.closes
        )
        before = table["equity"].to_numpy()[first - 1 :]
        after = (table["equity"] - table["transfers"]).to_numpy()[first:]
        after = np.append(after, self._sizer.equity(self.books.balance) - paid_in)
        return float(np.prod(after / before)) - 1 if (before > 0).all() else 0.0

    def _resize(
        self, waiting: list[OrderRecord], balance: Balance, working: list[OrderRecord]
    ) -> None:
        self._sizer.resize(waiting, balance, working)
        if breaches := self._size_breaches([], balance, set()):
            raise UserError(f"The orders for new positions were not sent. {' '.join(breaches)}")

    def _closing_orders(self) -> list[OrderRecord]:
        """Return an order to close each position that none is closing yet."""
        journal, held, now = self.journal, self.books.balance.positions, self.clock.now
        closing = {each.asset for each in journal.with_status(*UNFINISHED) if each.leg == "flatten"}
        assets = [asset for asset, quantity in held.items() if quantity and asset not in closing]
        seen, prices = self._tables.get("bars"), dict[str, float]()
        if seen is not None:
            prices = dict(zip(seen["asset"], seen["close"], strict=True))
        with suppress(UserError):
            prices |= self.connection.prices(assets)
        orders, time = [], self.head.last if self.head else now
        for asset in assets:
            price, name = (
                prices.get(asset, 0.0),
                client_id("close all", now, asset, len(journal.orders)),
            )
            size = self.connection.round_quantity(asset, -held[asset], price or np.inf, held[asset])
            order = (name, time, now, asset, "flatten", -held[asset], size, price, 0.0, "pending")
            orders.append(OrderRecord(*order))  # type: ignore[arg-type]
            if not size:
                self.warnings.append(f"{held[asset]:,.9g} of {asset} is too little to trade.")
        return [each for each in orders if each.quantity]

    def _reconcile_or_warn(self, accept: bool = False) -> None:
        try:
            self.books.reconcile(self.manager.refresh, accept)
        except Discrepancy as error:
            if str(error) not in self.warnings:
                self.warnings.append(str(error))

    def _refuse(self, breaches: list[str]) -> None:
        if breaches:
            raise UserError(f"No order was sent. {' '.join(breaches)}")
