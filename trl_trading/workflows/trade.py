"""`trade`: reconcile with a broker, decide on the newest finished bar, and send the orders."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.run import named_folder
from trl_trading.config.instantiate import instantiate, pop_fields
from trl_trading.config.schema import Config
from trl_trading.errors import UserError
from trl_trading.evaluation.result import Result
from trl_trading.live import journal, store
from trl_trading.live.brokers import Broker
from trl_trading.live.checks import logged
from trl_trading.live.connection import SECRET_NAME, Connection
from trl_trading.live.limits import Limits
from trl_trading.live.shortfall import AccountHistory, Shortfall
from trl_trading.options import NonNegative, checked, counted
from trl_trading.process import isolated
from trl_trading.reporting.broker import broker_report
from trl_trading.reporting.report import Report
from trl_trading.workflows import accounts
from trl_trading.workflows.backtest import agent_kind
from trl_trading.workflows.references import make_references
from trl_trading.workflows.trader import Trader

log = logging.getLogger(__name__)
_BOOKED = {"fill": "fill", "transfer": "transfer", "dividend": "dividend", "split": "split"}
_BOOKED |= {"fee": "fee", "interest": "interest payment", "funding": "funding payment"}
_BOOKED["accepted"] = "accepted difference"
_ORDER_COLUMNS = ["time", "id", "asset", "quantity", "status", "filled", "fill_price", "reason"]


@checked
@dataclass(frozen=True, kw_only=True)
class TradeOptions:
    """The keys of `trade` that are not limits. `docs/brokers.md` says what each does."""

    send: bool
    wait: NonNegative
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


def _make_broker(given: Broker | dict[str, Any] | None) -> Broker:
    if isinstance(given, Broker):
        return given
    if not given or "_target_" not in given:
        raise UserError("Say where orders go, with broker=alpaca, broker=ccxt or broker=manual.")
    if secret := next(filter(SECRET_NAME.search, given), None):
        raise UserError(f"broker.{secret} would put a key in the config. Export it instead.")
    return instantiate(given, "broker", Broker)


def trade_account(
    saved: SavedPolicy,
    config: Config,
    path: Path,
    settings: dict[str, Any],
    judged: bool = False,
) -> tuple[BrokerAccount, Report]:
    """Make one `trade` call. With `config.out`, also write the account's result.

    Args:
        settings: the `broker` or its config node, and the fields of `TradeOptions` and `Limits`.
        judged: return the result also without `config.out`.
    """
    settings = dict(settings)
    options = TradeOptions(**pop_fields(settings, TradeOptions))
    _set_switches(path, options)
    try:
        return _call(saved, config, path, options, settings, judged)
    except UserError as error:
        if options.halt or (options.close_all and options.send):
            raise UserError(f"Trading is halted, but the rest was not done. {error}") from None
        raise


def _call(
    saved: SavedPolicy,
    config: Config,
    path: Path,
    options: TradeOptions,
    settings: dict[str, Any],
    judged: bool,
) -> tuple[BrokerAccount, Report]:
    broker, limits = _make_broker(settings.pop("broker")), Limits(**settings)
    if config.out is not None:
        accounts.result_folder(config, path)
    references = make_references(config) if judged or config.out is not None else None
    with (
        journal.locked(path),
        isolated(config.seed, config.threads),
        Connection(broker, path) as link,
    ):
        trader = Trader(saved, config, path, link, limits, options.take_over, options.accept)
        if options.close_all or trader.journal.is_halted:
            trader.stand_by(options.send, options.close_all)
        else:
            trader.trade(options.send, options.wait)
        return _outcome(trader, options, references)


def _set_switches(path: Path, options: TradeOptions) -> None:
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
        result = accounts.account_result(trader.saved, config, env, trader.terms, track, references)
        result = replace(result, trades=history.trades(), unfilled=history.unfilled())
        shortfall = history.shortfall()
    elif config.out is not None:
        raise UserError(
            f"The orders are dealt with, but the baselines of out= need the bars from "
            f"{trader.terms['first']}. Use data with those."
        )
    warnings += ticket.warnings
    report = broker_report(
        title, notes, warnings, current, orders, result, shortfall, agent_kind(config)
    )
    if config.out is not None and result is not None and shortfall is not None:
        tables = {"orders.csv": orders, "positions.csv": positions, "fills.csv": shortfall.fills}
        tables["shortfall.csv"] = shortfall.equity.reset_index()
        with storage.locked(named_folder(config), wait=True):
            accounts.write_account(config, path, result, report, tables)
    return BrokerAccount(orders, positions, everything, result, shortfall), report


def _notes(trader: Trader, options: TradeOptions) -> list[str]:
    broker, records = trader.link.broker, trader.journal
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
    if found and not trader.link.broker.reports_fills:
        found.append("If more than that was filled, place no new order: add those fills first.")
    if outside := ", ".join(sorted(trader.books.outside)):
        found.append(f"The policy does not trade {outside}, so that money counts as a transfer.")
    return found


def _order_table(orders: Sequence[journal.OrderRecord]) -> pd.DataFrame:
    table = pd.DataFrame([vars(each) for each in orders], columns=_ORDER_COLUMNS)
    return table.astype(dict.fromkeys(("quantity", "filled", "fill_price"), float))
