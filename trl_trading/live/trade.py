"""`trade`: reconcile with a broker, decide on the newest finished bar, and send the orders."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from trl_trading.errors import UserError
from trl_trading.evaluation.result import Result
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.run_folder import named_folder
from trl_trading.live import account as accounts
from trl_trading.live import journal, store
from trl_trading.live.brokers import Broker
from trl_trading.live.checks import logged
from trl_trading.live.connection import Connection
from trl_trading.live.limits import Limits
from trl_trading.live.shortfall import AccountHistory, Shortfall
from trl_trading.live.trader import Trader
from trl_trading.reporting.pages import broker_report
from trl_trading.reporting.report import Report
from trl_trading.tasks.trading.references import make_references
from trl_trading.utils import storage
from trl_trading.utils.options import counted

log = logging.getLogger(__name__)
_BOOKED = {"fill": "fill", "transfer": "transfer", "dividend": "dividend", "split": "split"}
_BOOKED |= {"fee": "fee", "interest": "interest payment", "funding": "funding payment"}
_BOOKED["accepted"] = "accepted difference"
_ORDER_COLUMNS = ["time", "id", "asset", "quantity", "status", "filled", "fill_price", "reason"]


class TradeOptions(NamedTuple):
    """The keys of `trade` that are not limits. `docs/brokers.md` says what each does."""

    send: bool
    wait: float
    halt: bool | None
    close_all: bool
    accept: bool
    take_over: bool


class BrokerAccount(NamedTuple):
    """A broker account after one call. A halted account that has no data to read has only `log`.

    Attributes:
        orders, positions: as in `orders.csv` and `positions.csv`.
        log: every order that the account has recorded, with its status.
        result, shortfall: since its start; None unless the data covers all of its life.
    """

    orders: pd.DataFrame
    positions: pd.DataFrame
    log: pd.DataFrame
    result: Result | None
    shortfall: Shortfall | None

    def __repr__(self) -> str:
        return f"BrokerAccount({counted(len(self.log), 'order')} so far, {self.result!r})"


def trade_account(
    experiment: Experiment,
    path: Path,
    broker: Broker,
    options: TradeOptions,
    limits: Limits,
    judged: bool = False,
) -> tuple[BrokerAccount, Report]:
    """Make one `trade` call. With `config.out`, also write the account's result.

    Args:
        judged: return the result also without `config.out`.
    """
    config = experiment.config
    if config.out is not None:
        accounts.result_folder(config, path)
    references = make_references(experiment) if judged or config.out is not None else None
    with (
        journal.locked(path),
        experiment.isolated(),
        Connection(broker, path) as connection,
    ):
        trader = Trader(experiment, path, connection, limits, options.take_over, options.accept)
        if options.close_all or trader.journal.is_halted:
            trader.stand_by(options.send, options.close_all)
        else:
            trader.trade(options.send, options.wait)
        return _outcome(trader, options, references)


def set_switches(path: Path, options: TradeOptions) -> None:
    """Record a halt first of all, so that it holds whatever else fails."""
    if options.close_all and options.halt is False:
        raise UserError("close_all=true also halts trading, so halt=false cannot go with it.")
    is_known = bool(store.broker_facts(path))
    if (options.halt or options.close_all) and not is_known:
        raise UserError(f"There is no broker account at {path} to halt. Check the path.")
    if options.halt or (options.close_all and options.send):
        journal.set_halted(path, True)
    elif options.halt is False and is_known:
        journal.set_halted(path, False)


def _outcome(
    trader: Trader, options: TradeOptions, references: Any
) -> tuple[BrokerAccount, Report]:
    config, path, update = trader.config, trader.journal.path, trader.update
    notes, warnings = _notes(trader, options), logged([*trader.warnings, *_failures(trader)])
    title = f"Broker account in {Path(config.out or path).name}"
    current, everything = _order_table(trader.current_orders()), _order_table(trader.journal.orders)
    if update is None:
        account = BrokerAccount(pd.DataFrame(), pd.DataFrame(), everything, None, None)
        return account, broker_report(title, notes, warnings, current)
    env = update.env
    ticket = accounts.make_ticket(update.session, config, notes, trader.clock.now)
    orders, positions = trader.order_sheet(current), trader.positions()
    orders.attrs["notes"] = notes
    result = shortfall = None
    if references is not None and update.tables["equity"]["time"].iloc[0] >= env.bars.times[0]:
        history = AccountHistory(env, update.tables, trader.journal, update.bars_of)
        track = history.track()
        result = accounts.account_result(trader.experiment, env, trader.metadata, track, references)
        result = replace(result, trades=history.trades(), unfilled=history.unfilled())
        shortfall = history.shortfall()
    elif config.out is not None:
        raise UserError(
            f"The orders are dealt with, but the baselines of out= need the bars from "
            f"{trader.metadata['first']}. Use data with those."
        )
    warnings += ticket.warnings
    report = broker_report(title, notes, warnings, current, orders, result, shortfall)
    if config.out is not None and result is not None and shortfall is not None:
        tables = {"orders.csv": orders, "positions.csv": positions, "fills.csv": shortfall.fills}
        tables["shortfall.csv"] = shortfall.equity.reset_index()
        with storage.locked(named_folder(config), wait=True):
            accounts.write_account(config, path, result, report, tables)
    return BrokerAccount(orders, positions, everything, result, shortfall), report


def _notes(trader: Trader, options: TradeOptions) -> list[str]:
    broker, records = trader.connection.broker, trader.journal
    kind = (
        "real money" if broker.live else "paper or sandbox" if broker.reports_fills else "by hand"
    )
    notes = [f"{records.path} trades through {type(broker).__name__} ({kind}).", *trader.notes]
    booked = Counter(each.kind for each in trader.books.booked if each.kind in _BOOKED)
    if booked:
        notes.append(f"Booked {', '.join(counted(n, _BOOKED[k]) for k, n in booked.items())}.")
    if not options.send:
        notes.append("Nothing was sent or canceled. To do that, add send=true.")
    elif trader.manager.sent and (file := getattr(broker, "orders_file", None)):
        notes.append(f"Wrote {counted(len(trader.manager.sent), 'order')} into {file}.")
    else:
        notes.append(f"Sent {counted(len(trader.manager.sent), 'order')}.")
    if records.is_halted:
        notes.append("Trading is halted. To resume it, run this once with halt=false.")
    elif options.send and (waiting := records.with_status("waiting")):
        notes.append(
            f"Waiting for sales or closing orders to fill: {counted(len(waiting), 'order')}. Run "
            "this again once the market is open."
        )
    return notes


def _failures(trader: Trader) -> list[str]:
    """Describe the orders that this call saw end unfilled, and money of other assets."""
    found = [
        f"The order for {each.quantity or each.wanted:+,.6g} of {each.asset} was {each.status}, "
        f"with {abs(each.filled):,.6g} filled{f': {each.reason}' if each.reason else ''}."
        for each in trader.manager.ended
        if each.status in ("rejected", "expired", "canceled")
    ]
    if found and not trader.connection.broker.reports_fills:
        found.append("If more than that was filled, place no new order: add those fills first.")
    if outside := ", ".join(sorted(trader.books.outside)):
        found.append(f"The policy does not trade {outside}, so that money counts as a transfer.")
    return found


def _order_table(orders: Sequence[journal.OrderRecord]) -> pd.DataFrame:
    table = pd.DataFrame([vars(each) for each in orders], columns=_ORDER_COLUMNS)
    return table.astype(dict.fromkeys(("quantity", "filled", "fill_price"), float))
