"""The `trade` command."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from trl_trading.commands._command import announce, command
from trl_trading.errors import UserError
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import Result
from trl_trading.experiment.compose import compose_from, primary
from trl_trading.experiment.config import resolved
from trl_trading.experiment.experiment import PathLike
from trl_trading.experiment.instantiate import instantiate
from trl_trading.experiment.key_sets import JUDGING, SAVED
from trl_trading.experiment.overrides import key_of
from trl_trading.experiment.run_folder import named_folder
from trl_trading.live import store
from trl_trading.live.account import LiveAccount
from trl_trading.live.brokers import Broker
from trl_trading.live.checks import Allowed, Limits
from trl_trading.live.connection import SECRET_NAME, Connection
from trl_trading.live.executors.broker import BrokerExecutor, order_table
from trl_trading.live.metadata import open_experiment
from trl_trading.live.outputs import Outcome, conclude, result_references
from trl_trading.live.track import Shortfall
from trl_trading.utils import progress
from trl_trading.utils.options import Fraction, NonNegative, Positive, Share, counted

log = logging.getLogger(__name__)
# The command in a report must not trade for whoever copies it.
_ACTIONS = ("send", "halt", "close_all", "accept", "take_over", "allow_margin")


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


@command(SAVED | JUDGING | {"broker"}, not_repeated=_ACTIONS)
def trade(
    run: PathLike,
    account: PathLike,
    *overrides: str,
    broker: Broker | str | None = None,
    send: bool = False,
    wait: NonNegative = 10.0,
    max_order: Positive | None = None,
    max_turnover: Positive | None = 2.1,
    max_loss: Share | None = 0.2,
    max_price_gap: Positive | None = 0.1,
    cash_buffer: Fraction | None = None,
    allow_margin: bool = False,
    allow_stale: bool = False,
    allow_partial: bool = False,
    allow_suspect: bool = False,
    accept: bool = False,
    take_over: bool = False,
    halt: bool | None = None,
    close_all: bool = False,
) -> BrokerAccount:
    """Reconcile with a broker, decide on the newest bar, and with send=true send the orders.

    Args:
        run: the folder of a run, a walk-forward or a policy.
        account: the account's file, such as live.db.
        broker: alpaca, ccxt, manual or a class of your own; in Python, also an adapter.
        send: send the orders. Without it, the call is a dry run.
        wait: the seconds to wait for sales to fill while the market is open.
        max_order: the most that one order may be worth.
        max_turnover: the most that a day's orders may be worth, as a multiple of equity.
        max_loss: after this loss in a day, no order may add to a position.
        max_price_gap: the most that the broker's price may differ from the last close.
        cash_buffer: the fraction of the buying power to leave unused; by default none, but with
            broker=manual enough for a higher open.
        allow_margin: from now on, let the account borrow real money and sell short.
        allow_stale: decide although the newest bar is stale.
        allow_partial: decide although the newest bar is incomplete, or a signal is late.
        allow_suspect: decide although a new bar is suspect.
        accept: accept the broker's figures after a difference, or your file of fills as it is.
        take_over: let a policy or settings that are new to the account take over.
        halt: true halts trading, until a call has false.
        close_all: with send=true, halt and close every position.

    Examples:
        trade run=runs/first account=alpaca.db broker=alpaca data.path=prices.csv
        trade run=runs/first account=alpaca.db broker=alpaca send=true max_order=50000
    """
    limits = Limits(**{k: v for k, v in locals().items() if k in Limits.__annotations__})
    path, allowed = Path(account).expanduser(), Allowed(allow_stale, allow_partial, allow_suspect)
    own, left_open = [word for word in overrides if key_of(word).startswith("broker.")], None
    _set_halt(path, halt, close_all, send)
    try:
        experiment = open_experiment(run, [w for w in overrides if w not in own], path, take_over)
        adapter, references = make_broker(broker, own), result_references(experiment, path)
        with store.locked(path), experiment.isolated(), Connection(adapter, path) as connection:
            executor = BrokerExecutor(path, connection, limits, send, wait, accept)
            live = LiveAccount(experiment, executor, path, allowed, take_over)
            if close_all or executor.store.is_halted:
                seen = live.tables.get("bars", pd.DataFrame(columns=["asset", "close"]))
                closes = dict(zip(seen["asset"], seen["close"], strict=True))
                left_open = executor.stand_by(close_all, closes)
                outcome = _halted_outcome(live, executor, references)
            else:
                live.advance(covering=experiment.config.out is not None)
                if not live.update.new_bars:
                    executor.notes.append("There is no new bar, so there is no new decision.")
                executor.describe_call()
                outcome = conclude(live, references)
    except UserError as error:
        if halt or (close_all and send):
            raise UserError(f"Trading is halted, but the rest was not done. {error}") from None
        raise
    progress.show(outcome.report)
    if outcome.result is not None and experiment.config.out is not None:
        announce(None, named_folder(experiment.config))
    if left_open:
        raise UserError(f"Trading is halted. {left_open}")
    sent = order_table(executor.store.orders)
    return BrokerAccount(
        outcome.orders, outcome.positions, sent, outcome.result, executor.shortfall
    )


def _set_halt(path: Path, halt: bool | None, close_all: bool, send: bool) -> None:
    """Record a halt first of all, so that it holds whatever else fails."""
    if close_all and halt is False:
        raise UserError("close_all=true also halts trading, so halt=false cannot go with it.")
    is_known = bool(store.broker_facts(path))
    if (halt or close_all) and not is_known:
        raise UserError(f"There is no broker account at {path} to halt. Check the path.")
    if halt or (close_all and send):
        store.set_halted(path, True)
    elif halt is False and is_known:
        store.set_halted(path, False)


def _halted_outcome(
    live: LiveAccount, executor: BrokerExecutor, references: References | None
) -> Outcome:
    """Describe a halted account, with its result if the data and the policy allow that."""
    executor.describe_call()
    try:
        live.review()
    except UserError as error:
        if str(error) not in executor.warnings:
            executor.warnings.append(f"There is no report on the account. {error}")
        for warning in executor.warnings:
            log.warning(warning)
        report = executor.report(executor.store.path.name, None, None, None)
        return Outcome(pd.DataFrame(), pd.DataFrame(), None, report)
    return conclude(live, references)


def make_broker(given: Broker | str | None, overrides: Sequence[str]) -> Broker:
    if isinstance(given, Broker):
        if overrides:
            raise UserError("An adapter takes the place of all broker overrides. Leave them out.")
        return given
    if given is None:
        raise UserError("Say where orders go, with broker=alpaca, broker=ccxt or broker=manual.")
    node = resolved(compose_from(primary({}, "broker"), [f"broker={given}", *overrides]))["broker"]
    if secret := next(filter(SECRET_NAME.search, node), None):
        raise UserError(f"broker.{secret} would put a key in the config. Export it instead.")
    return instantiate(node, "broker", Broker)
