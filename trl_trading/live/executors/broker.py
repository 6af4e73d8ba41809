"""The executor of a broker account: it books the broker's activities, and sends the orders."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.envs import Orders
from trl_trading.envs.account import per_asset
from trl_trading.envs.blotter import TrackRecord
from trl_trading.errors import UserError
from trl_trading.evaluation.result import Result
from trl_trading.experiment.build import make_account
from trl_trading.experiment.config import Config
from trl_trading.experiment.instantiate import config_prefix
from trl_trading.live.brokers import AccountSetup, Balance, Clock, Manual
from trl_trading.live.checks import Limits
from trl_trading.live.connection import Connection
from trl_trading.live.manual_fills import ManualReconciler
from trl_trading.live.order_manager import OrderManager, client_id
from trl_trading.live.reconcile import Discrepancy, Reconciler
from trl_trading.live.session import BrokerSession, Decision, Snapshot
from trl_trading.live.sizing import OrderSizer, order_sheet
from trl_trading.live.splits import TradedPrices
from trl_trading.live.store import TRANSFERS, UNFINISHED, UNSENT, AccountStore, OrderRecord, Rows
from trl_trading.live.track import BrokerHistory, Shortfall
from trl_trading.live.update import Executor, Tables, Update
from trl_trading.live.valuation import Valuation
from trl_trading.reporting.pages import broker_report
from trl_trading.reporting.report import Report
from trl_trading.utils.options import counted

_BOOKED = {"fill": "fill", "transfer": "transfer", "dividend": "dividend", "split": "split"}
_BOOKED |= {"fee": "fee", "interest": "interest payment", "funding": "funding payment"}
_BOOKED["accepted"] = "accepted difference"
_ORDER_COLUMNS = [
    "time",
    "id",
    "asset",
    "quantity",
    "status",
    "filled",
    "fill_price",
    "reason",
    "limit_price",
]


class BrokerExecutor(Executor):
    """One call on one broker account, whose lock the caller holds.

    Args:
        send: store the decision and send its orders. Otherwise the call is a dry run.
        wait: the seconds to wait for sales to fill.
        accept: accept the broker's figures after a difference.

    Attributes:
        planned: the orders of this call that are not stored yet.
    """

    session_class, tables, is_broker = BrokerSession, ("bars", "decisions", "equity"), True
    shortfall: Shortfall | None = None
    _prices: TradedPrices | None = None
    _stands_by = False

    def __init__(
        self,
        path: Path,
        connection: Connection,
        limits: Limits,
        send: bool,
        wait: float,
        accept: bool,
    ) -> None:
        super().__init__(send)
        self.connection, self.limits, self._wait, self._accept = connection, limits, wait, accept
        self.store, self.by_hand = AccountStore(path), not connection.broker.reports_fills
        self.manager = OrderManager(connection, self.store, give_up=accept)
        self.planned: list[OrderRecord] = []
        self._retracted: list[OrderRecord] = []

    def connect(self, config: Config, bars: Bars, is_new: bool) -> Clock:
        env, store = config.env, self.store
        if self._stands_by:
            return self.clock
        if store.facts.get("broker") == "Manual" and is_new and not store.orders:
            store.clear()  # its opening balance is the config's, which may have been corrected
        with config_prefix("env"):
            multipliers = per_asset("multiplier", make_account(config, bars).multiplier, bars, 1.0)
            holdings = per_asset("holdings", env["holdings"] or {}, bars, 0.0)
        setup = {"cash": env["cash"], "holdings": dict(zip(bars.assets, holdings, strict=True))}
        if env["futures"]:  # as if the contracts had been bought at the last close
            values = bars["close"].ffill().iloc[-1].fillna(0.0) * multipliers * holdings
            setup["cash"] -= float(values.sum())
        setup |= store.facts.get("setup", {})
        setup |= {"multipliers": dict(zip(bars.assets, multipliers, strict=True))}
        on_margin = env["short"] or env["leverage"] > 1
        return self._connect(setup | {"assets": list(bars.assets), "on_margin": on_margin})

    def retract(self, time: pd.Timestamp) -> bool:
        own = [order for order in self.store.orders if order.time == time]
        if any(order.status not in (*UNSENT, "skipped") for order in own):
            return False
        self._retracted = own
        self.store.orders = [order for order in self.store.orders if order.time != time]
        return True

    def reconcile(self, update: Update) -> None:
        env, head = update.env, update.head
        if env.needs.stops:
            raise UserError(
                "This policy has stop-losses or take-profits, which the broker's adapter cannot "
                "place. Trade one without env=brackets and StopLoss."
            )
        if env.ledger.market.schedule[:, len(update.bars.assets) :].any():
            raise UserError(
                "This policy exits at a set time, which the broker's adapter cannot do. Trade one "
                "without env.flatten_at and env.session."
            )
        if env.account.order_type == "limit" and not self.connection.broker.takes_limit_orders:
            raise UserError(
                "This policy has limit orders. Let the broker's adapter send each order's "
                "limit_price, and set its takes_limit_orders to True."
            )
        seen = (update.tables.get("bars"), head.last if head else None)
        self._prices = TradedPrices(update.bars, update.closed_at, *seen, env.account.futures)
        self.books.reconcile(self.manager.refresh, self._accept, self._prices)
        self.valuation = Valuation(
            env, self._prices, self.store.entries, update.tables, self.by_hand
        )
        update.require_prices(self.valuation.held[-1], -1)
        assert isinstance(update.session, BrokerSession)
        update.session.follow(*self.valuation.books_from(int(env.state.bar)))

    def begin(self, update: Update) -> None:
        cash, units, _ = map(update.env.market.tensor, self.valuation.books_from(update.first))
        update.session.open_with(cash[None, :1], units[:1])

    def resume(self, update: Update, snapshot: Snapshot) -> None:
        session, none = update.session, np.zeros(len(update.bars.assets))
        close = update.env.market.tables.close[int(update.env.state.bar)]
        ratios = close / snapshot.tensors["state/price"][0].numpy()
        ratios = np.where(np.abs(ratios - 1) > 1e-12, ratios, 1.0)
        if update.takes_over:
            return session.take_over(snapshot, ratios, none, none)
        session.restore(snapshot, ratios, none)
        if (restated := self.valuation.first_restated) is not None and restated <= snapshot.time:
            assert isinstance(session, BrokerSession)
            session.restate(self.valuation.highest_equity(snapshot.time))

    def split_doubts(self) -> list[str]:
        how = ". List it as a row of kind split, with the change in shares as its quantity"
        return [text + how * (self.by_hand and "are due" in text) for text in self.valuation.doubts]

    def plan(self, update: Update) -> list[str]:
        bars, buffer = update.bars, self.limits.cash_buffer if self.by_hand else 0.0
        self._update = update
        listed = np.array(bars.assets)[update.env.market.listed[-1]].tolist()
        self._quotes = self.connection.prices(listed)
        self._sizer = OrderSizer(update.env, self.connection, self._quotes, buffer)
        if update.new_bars and not self._stands_by:
            state, orders = self._decision(update)
            decision = (update.experiment.saved.digest, bars.times[-1], update.closed_at[-1])
            quantity = orders.quantity.numpy(force=True)[0]
            sheet = order_sheet(update.env, [(state, orders)]).reindex(columns=["limit_price"])
            limits = sheet["limit_price"].fillna(0.0).to_numpy()
            self.planned = self._sizer.plan(state, quantity, self.books.balance, decision, limits)
        return self._breaches(update)

    def has_unsent(self) -> bool:
        return bool(self.store.with_status(*UNSENT))

    def cancel_replaced(self, update: Update) -> bool:
        if replaced := self._replaced(update):
            self.manager.cancel(replaced, "a newer decision took its place")
        return bool(replaced)

    def rows(self, update: Update) -> list[Rows]:
        rows = self.valuation.rows()
        return [*rows, Rows("decisions", "0", self._decisions(update))] * bool(
            rows or update.takes_over
        )

    def write(self, db: sqlite3.Connection) -> None:
        counted = [entry for entry in self.store.entries if entry.id in self.valuation.bars_of]
        for entry in counted:
            entry.bar = self.valuation.bars_of[entry.id]
        self.store.write(db, *counted, *self.planned, without=self._retracted)
        self.store.orders += self.planned
        self.planned = []

    def execute(self) -> None:
        try:
            if self.has_unsent():
                wait, buffer = self._wait * self.clock.is_open, self.limits.cash_buffer or 0.0
                self.manager.send(self.books.balance, self._resize, wait, buffer)
                if not self.by_hand:
                    self._reconcile_or_warn()
        finally:
            self.books.publish()

    def stand_by(self, close_all: bool, last_closes: dict[str, float]) -> str | None:
        """Keep a halted account's books, cancel its orders, and on request close its positions.

        None of that needs the data or the policy, or stops at a limit or a difference.

        Returns:
            A sentence if `close_all` may have left something open.
        """
        self._stands_by = True
        self._connect(self.store.facts["setup"])
        is_reconciled = self._reconcile_or_warn(self._accept)
        working = [order for order in self.store.with_status(*UNFINISHED) if order.leg != "flatten"]
        # While a file of fills is in doubt, its orders must stay open for the rows to come.
        if working and self.stores and (is_reconciled or not self.by_hand):
            self.manager.cancel(working, "trading was halted")
            self._reconcile_or_warn(self._accept)
        self.planned = self._closing_orders(last_closes) if close_all else []
        if not self.stores:
            return None
        self.store.save(*self.planned)
        self.store.orders, self.planned = self.store.orders + self.planned, []
        self.execute()
        return self._left_open(is_reconciled) if close_all else None

    def orders(self, update: Update) -> pd.DataFrame:
        sheet = order_sheet(update.env, [self._decision(update)])
        current, sheet["held"] = self._current(update), self.valuation.held[-1]
        closing = current["id"].isin(
            [o.id for o in self.store.orders + self.planned if o.leg == "flatten"]
        )
        if closing.any():  # these take the place of the decision
            current, sheet = current[closing], sheet.assign(target_weight=0.0, cost=0.0, reason="")
        by_asset = current.groupby("asset")
        sums = by_asset[["quantity", "filled"]].sum().reindex(sheet["asset"], fill_value=0.0)
        status = by_asset["status"].last().reindex(sheet["asset"], fill_value="").astype("str")
        share = (sums["quantity"].to_numpy() / sheet["quantity"].replace(0, np.nan)).fillna(0.0)
        found = {name: sums[name].to_numpy() for name in ("quantity", "filled")}
        if "limit_price" in sheet:  # as the broker has it
            limits = by_asset["limit_price"].last().reindex(sheet["asset"]).to_numpy()
            found["limit_price"] = np.where(limits > 0, limits, np.nan)
        return sheet.assign(**found, cost=sheet["cost"] * share.abs(), status=status.array)

    def positions(self, update: Update) -> tuple[np.ndarray, np.ndarray, float]:
        balance, assets = self.books.balance, update.bars.assets
        held = np.array([balance.positions.get(asset, 0.0) for asset in assets])
        prices = np.array([self._sizer.prices.get(asset, np.nan) for asset in assets])
        return held, prices, self._sizer.equity(balance)

    def track(self, update: Update) -> tuple[TrackRecord, np.ndarray]:
        decisions = [update.tables.get("decisions"), self._decisions(update)]
        tables = self.valuation.tables | {"decisions": pd.concat(decisions)}
        self._history = BrokerHistory(update.env, tables, self.store, self.valuation.bars_of)
        return self._history.track()

    def with_fills(self, result: Result) -> tuple[Result, Tables]:
        history = self._history
        self.shortfall = shortfall = history.shortfall()
        files = {"fills.csv": shortfall.fills, "shortfall.csv": shortfall.equity.reset_index()}
        return replace(result, trades=history.trades(), unfilled=history.unfilled()), files

    def report(
        self, name: str, update: Update | None, orders: pd.DataFrame | None, result: Result | None
    ) -> Report:
        parts = (self._current(update), orders, result, self.shortfall)
        return broker_report(f"Broker account in {name}", self.notes, self.warnings, *parts)

    def describe_call(self) -> None:
        """Add the notes and the warnings about what this call has booked and sent."""
        broker, store, sent = self.connection.broker, self.store, self.manager.sent
        kind = "real money" if broker.live else "by hand" if self.by_hand else "paper or sandbox"
        self.notes.insert(0, f"{store.path} trades through {type(broker).__name__} ({kind}).")
        if booked := Counter(entry.kind for entry in self.books.booked if entry.kind in _BOOKED):
            self.notes.append(
                f"Booked {', '.join(counted(n, _BOOKED[k]) for k, n in booked.items())}."
            )
        if not self.stores:
            self.notes.append("Nothing was sent or canceled. To do that, add send=true.")
        elif sent and isinstance(broker, Manual):
            self.notes.append(f"Wrote {counted(len(sent), 'order')} into {broker.orders_file}.")
        else:
            self.notes.append(f"Sent {counted(len(sent), 'order')}.")
        if store.is_halted:
            self.notes.append("Trading is halted. To resume it, run this once with halt=false.")
        elif self.stores and (waiting := store.with_status("waiting")):
            self.notes.append(
                f"Waiting for sales or closing orders to fill: {counted(len(waiting), 'order')}. "
                "Run this again once the market is open."
            )
        failed = [o for o in self.manager.ended if o.status in ("rejected", "expired", "canceled")]
        failed = [order for order in failed if order.status == "rejected" or not order.limit_price]
        self.warnings += [
            f"The order for {order.quantity or order.wanted:+,.6g} of {order.asset} was "
            f"{order.status}, with {abs(order.filled):,.6g} filled: {order.reason}".rstrip(":. ")
            + "."
            for order in failed
        ]
        if failed and self.by_hand:
            self.warnings.append(
                "If more than that was filled, add those fills, and run this again."
            )
        if outside := ", ".join(sorted(self.books.outside)):
            self.warnings.append(
                f"The policy does not trade {outside}, so that money counts as a transfer."
            )

    def _connect(self, setup: dict[str, Any]) -> Clock:
        broker, facts, path = self.connection.broker, self.store.facts, self.store.path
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
        facts["allow_margin"] = facts.get("allow_margin") or self.limits.allow_margin
        facts["setup"], given = setup, AccountSetup(path, **setup, others=facts.get("others", ()))
        self.connection.connect(given)
        kind = ManualReconciler if isinstance(broker, Manual) else Reconciler
        self.clock, self.books = self.connection.clock(), kind(self.connection, self.store, given)
        return self.clock

    def _decision(self, update: Update) -> Decision:
        """Return the account and its orders now, also for a decision on a bar that was missed."""
        state, orders = update.session.decision()
        if update.new_bars and (latest := update.latest) and latest[0].bar != state.bar:
            target = latest[0].position + latest[1].quantity
            orders = Orders((target - state.position) * (latest[1].quantity != 0))
        return state, orders

    def _decisions(self, update: Update) -> pd.DataFrame:
        (state, orders), bars = self._decision(update), update.bars
        target = state._replace(position=state.position + orders.quantity).weights
        table = {
            "time": bars.times[-1],
            "asset": list(bars.assets),
            "quantity": orders.quantity[0].numpy(force=True) * update.env.market.adjustment[-1],
            "target_weight": target[0].numpy(force=True),
        }
        return pd.DataFrame(table)[: len(bars.assets) * bool(update.new_bars and update.latest)]

    def _current(self, update: Update | None) -> pd.DataFrame:
        """Return the orders of the newest bar, those under way, and those that have just ended."""
        newest = update.bars.times[-1] if update else None
        recent = {order.id for order in (*self.manager.sent, *self.manager.ended)}
        orders = [
            order
            for order in self.store.orders
            if order.time == newest
            or order.status in UNFINISHED
            or (not update and order.id in recent)
        ]
        return order_table(orders + [replace(order, status="not sent") for order in self.planned])

    def _replaced(self, update: Update) -> list[OrderRecord]:
        """Return the unfinished orders that a new decision, or a rule's exit, replaces."""
        assets, decides = {order.asset for order in self.planned}, update.new_bars and update.latest
        unconfirmed = {order.id for order in self.books.unconfirmed(update.bars.times[-1])}
        working = [o for o in self.store.with_status(*UNFINISHED) if o.id not in unconfirmed]
        has_lapsed = {o.id for o in working if o.limit_price and o.time < update.bars.times[-1]}
        return [o for o in working if decides or o.asset in assets or o.id in has_lapsed]

    def _breaches(self, update: Update) -> list[str]:
        """Check the limits, for a new bar or for unsent orders."""
        limits, sizer, balance = self.limits, self._sizer, self.books.balance
        replaced = {order.id for order in self._replaced(update)}
        unsent = self.planned + [o for o in self.store.with_status(*UNSENT) if o.id not in replaced]
        if not (unsent or update.new_bars):
            return []
        watched = {order.asset for order in unsent}
        if (unquoted := sorted(watched - self._quotes.keys())) and not self.by_hand:
            self.warnings.append(
                f"The broker gave no price to check for {', '.join(unquoted[:10])}."
            )
        watched |= {name for name, held in balance.positions.items() if held and update.new_bars}
        quotes = {name: price for name, price in self._quotes.items() if name in watched}
        return [
            *self._partly_filled(update, any(order.quantity for order in unsent)),
            *limits.price_gaps(sizer.closes, quotes),
            *limits.daily_loss(self._return_today(update), unsent),
            *self._size_breaches(balance, replaced),
            *self._margin_breaches(unsent),
        ]

    def _partly_filled(self, update: Update, has_orders: bool) -> list[str]:
        """Place no new order while a row may be missing from the file of fills."""
        if not (orders := self.books.unconfirmed(update.bars.times[-1])):
            return []
        named = ", ".join(
            f"{abs(o.filled):,.9g} of {abs(o.quantity):,.9g} {o.asset}" for o in orders
        )
        said = (
            f"Earlier orders are listed as partly filled: {named}. Correct the file of fills or, "
            "if the rest did not fill, run this once with accept=true."
        )
        self.warnings += [] if has_orders else [said]
        return [said] if has_orders else []

    def _size_breaches(self, balance: Balance, replaced: set[str]) -> list[str]:
        day, multipliers = self._update.bars.times[-1].normalize(), self.books.setup.multipliers
        today = [
            replace(order, status="canceled") if order.id in replaced else order
            for order in self.store.orders
            if order.leg != "flatten" and (order.time >= day or order.status in UNSENT)
        ]
        return self.limits.order_sizes(
            today + self.planned, multipliers, self._sizer.equity(balance)
        )

    def _margin_breaches(self, unsent: list[OrderRecord]) -> list[str]:
        """Real money is borrowed, or sold short, only once the user has allowed that."""
        is_real, opening = (
            self.connection.broker.live or self.by_hand,
            [o for o in unsent if o.leg == "open"],
        )
        if self.store.facts["allow_margin"] or not (
            is_real and opening and self.books.setup.on_margin
        ):
            return []
        held = dict(self.books.balance.positions)
        for order in unsent:
            held[order.asset] += order.quantity
        gross = sum(abs(self._sizer.value(asset, units)) for asset, units in held.items())
        equity, shorts = (
            self._sizer.equity(self.books.balance),
            [o for o in opening if o.quantity < 0],
        )
        if not shorts and gross <= 1.01 * equity:
            return []
        what = (
            f"sell {shorts[0].asset} short"
            if shorts
            else f"hold {gross:,.2f} on an equity of {equity:,.2f}"
        )
        return [
            f"These orders would {what}, with real money. To let this account borrow and sell "
            "short, run this once with allow_margin=true."
        ]

    def _return_today(self, update: Update) -> float:
        """Return the change from the last close before the newest bar's day until now."""
        table = self.valuation.tables["equity"]
        first = max(int(table["time"].searchsorted(update.bars.times[-1].normalize())), 1)
        paid_in = sum(
            each.amount + (self._sizer.value(each.asset, each.quantity) if each.quantity else 0.0)
            for each in self.store.entries
            if each.kind in TRANSFERS and not each.bar and each.id not in self.valuation.bars_of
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
        if breaches := self._size_breaches(balance, set()):
            raise UserError(f"The orders for new positions were not sent. {' '.join(breaches)}")

    def _closing_orders(self, prices: dict[str, float]) -> list[OrderRecord]:
        """Return an order to close each position that none is closing yet."""
        held, now, orders = self._uncovered(), self.clock.now, []
        with suppress(UserError):
            prices = prices | self.connection.prices(list(held))
        time = max((entry.bar for entry in self.store.entries if entry.bar), default=now)
        for asset, units in held.items():
            price, name = (
                prices.get(asset, 0.0),
                client_id("close all", now, asset, len(self.store.orders)),
            )
            position = self.books.balance.positions[asset]
            if size := self.connection.round_quantity(asset, -units, price or np.inf, position):
                orders.append(
                    OrderRecord(
                        name, time, now, asset, "flatten", -units, size, price, 0.0, "pending"
                    )
                )
        return orders

    def _uncovered(self) -> dict[str, float]:
        """Return what is held, less what the orders of `close_all` are still to close."""
        positions = self.books.balance.positions
        held = dict(positions)
        for order in self.store.with_status(*UNFINISHED):
            held[order.asset] += (order.quantity - order.filled) * (order.leg == "flatten")
        return {
            a: units
            for a, units in held.items()
            if units * positions[a] > 1e-12 * positions[a] ** 2
        }

    def _left_open(self, is_reconciled: bool) -> str | None:
        if self.by_hand and not is_reconciled:
            return f"The closing orders are for what the account seems to hold. {self.warnings[0]}"
        if not (left := self._uncovered()):
            return None
        named = ", ".join(f"{units:,.9g} of {asset}" for asset, units in left.items())
        reasons = [order.reason for order in self.manager.ended if order.status == "rejected"]
        why = (
            f"The broker said: {reasons[0].rstrip('.')}."
            if reasons
            else "It may be too little to trade."
        )
        return f"Still open: {named}. {why} Run this again, or close it at the broker."

    def _reconcile_or_warn(self, accept: bool = False) -> bool:
        try:
            self.books.reconcile(self.manager.refresh, accept, self._prices)
        except Discrepancy as error:
            self.warnings.append(str(error))
            return False
        return True


def order_table(orders: Sequence[OrderRecord]) -> pd.DataFrame:
    table = pd.DataFrame([vars(each) for each in orders], columns=_ORDER_COLUMNS)
    return table.astype(dict.fromkeys(("quantity", "filled", "fill_price", "limit_price"), float))
