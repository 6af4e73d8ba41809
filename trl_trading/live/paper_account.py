"""Orders for the newest bar, and paper accounts."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from trl_trading.data.periods import row_at
from trl_trading.envs.rules import MaxDrawdown, ProfitTarget
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import pipeline
from trl_trading.errors import UserError
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import Result, escape_formula
from trl_trading.experiment.config import Config
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.run_folder import named_folder
from trl_trading.live import store
from trl_trading.live.account import (
    OrderTicket,
    account_bars,
    account_policy,
    account_result,
    first_metadata,
    is_take_over,
    make_ticket,
    new_session,
    positions_table,
    read_account,
    result_folder,
    resumed_session,
    taken_over,
    write_account,
)
from trl_trading.live.holdings import read_holdings
from trl_trading.live.paper import RESTATED, PaperUpdate, recorded_track
from trl_trading.live.session import TradingSession
from trl_trading.policies.policy import Policy
from trl_trading.tasks.trading.references import make_references
from trl_trading.transforms.account import AccountHistory, Feedback
from trl_trading.transforms.features import MarketFeature
from trl_trading.utils import storage
from trl_trading.utils.options import counted
from trl_trading.utils.parts import is_pure

log = logging.getLogger(__name__)
_ORDERS_FILE = "orders.csv"
_ORDERS_HEADER = b"decided_at,asset,quantity,target_weight,weight,held,price,cost,"


class PaperAccount(NamedTuple):
    """A paper account after its newest bar.

    Attributes:
        orders: what it will trade next, as in `orders.csv`.
        result: since its start; None unless the data covers all of its life.
    """

    orders: pd.DataFrame
    result: Result | None

    def __repr__(self) -> str:
        return f"PaperAccount({len(self.orders)} orders, {self.result!r})"


def next_orders(
    experiment: Experiment, holdings: Path | None = None, account: Path | None = None
) -> OrderTicket:
    """Decide on the newest bar, for given holdings, a paper account or a new account."""
    if holdings and account:
        raise UserError("An account has its own holdings. Give holdings= or account=, not both.")
    with experiment.isolated():
        if account is None:
            return _orders_for_holdings(experiment, holdings)
        return _orders_for_account(experiment, account)


def orders_folder(config: Config) -> Path:
    """Choose the folder for `orders.csv`, and refuse one where a user's own file has that name."""
    folder = named_folder(config)
    _earlier_orders(folder)
    return folder


def write_orders(ticket: OrderTicket, folder: Path) -> Path:
    """Write `orders.csv` into `folder`, and return its path."""
    orders = ticket.orders.assign(asset=ticket.orders["asset"].map(escape_formula))
    with storage.locked(folder), storage.staging(folder, _earlier_orders(folder)) as stage:
        orders.to_csv(stage / _ORDERS_FILE, index=False)
    return folder / _ORDERS_FILE


def advance_paper_account(
    experiment: Experiment,
    path: Path,
    start: str | None = None,
    judged: bool = False,
    take_over: bool = False,
) -> tuple[OrderTicket, Result | None]:
    """Trade a paper account over its new bars. With `config.out`, also write its result.

    Args:
        judged: return the result also without `config.out`.
        take_over: allow a policy or settings that are new to the account.
    """
    config = experiment.config
    if config.out is not None:
        result_folder(config, path)
    _refuse_broker_account(path)
    if (head := read_account(path, experiment.saved)[0]) is not None and not take_over:
        experiment = account_policy(experiment, head, path)
    references = make_references(experiment) if judged or config.out is not None else References()
    with experiment.isolated():
        update = None
        while update is None:
            with suppress(store.ConcurrentUpdate):
                update, notes = _advance(experiment, path, start, take_over)
        restated = update.warn()
        did = f"took {counted(update.new_bars, 'new bar')}" if update.new_bars else "has no new bar"
        note = f"{path} {did}." if update.head else f"{path} is a new account, and {did}."
        ticket = make_ticket(update.session, config, [note, *notes])
        ticket = ticket._replace(warnings=[*restated, *ticket.warnings])
        base = update.session.base
        if config.out is None:
            return ticket, _paper_result(experiment, base, path, references) if judged else None
        with storage.locked(named_folder(config), wait=True):
            # There is none if a call with newer data has overtaken this one.
            if (result := _paper_result(experiment, base, path, references)) is not None:
                sheet, equity = ticket.orders.set_index("asset"), base.state.equity.item()
                books = (sheet["held"], sheet["price"], base.market.multiplier, equity)
                positions = positions_table(*books, base.account.futures)
                tables = {_ORDERS_FILE: ticket.orders, "positions.csv": positions}
                write_account(config, path, result, ticket.report(config, result), tables)
        return ticket, result


def _refuse_broker_account(path: Path) -> None:
    if store.broker_facts(path):
        raise UserError(f"{path} is a broker account. Use `trade`, which sends nothing unasked.")


def _earlier_orders(folder: Path) -> list[str]:
    """List an earlier `orders.csv` of ours, which daily calls replace; refuse anyone else's."""
    if (folder / _ORDERS_FILE).is_file():
        with (folder / _ORDERS_FILE).open("rb") as file:
            if file.read(len(_ORDERS_HEADER)) == _ORDERS_HEADER:
                return [_ORDERS_FILE]
    storage.require_free(folder, [_ORDERS_FILE])
    return []


def _orders_for_holdings(experiment: Experiment, holdings: Path | None) -> OrderTicket:
    config, bars, notes = experiment.config, account_bars(experiment), []
    if holdings is not None:
        cash, held = read_holdings(holdings, bars, config.env["short"])
        config = replace(config, env=config.env | {"cash": cash, "holdings": held or None})
        experiment = experiment.replace(config=config)
    session = new_session(experiment, bars, len(bars) - 1, TradingSession)
    session.base.starts_new = holdings is None or not config.env["holdings"]
    session.begin()
    if holdings is None:
        notes.append("With no holdings= or account=, these are the first orders of a new account.")
    elif assumed := _assumptions(session):
        notes.append(
            f"A holdings file has no memory, so it is assumed that {'; that '.join(assumed)}. "
            "With account=, a paper account gives all of that exactly."
        )
    return make_ticket(session, config, notes)


def _orders_for_account(experiment: Experiment, path: Path) -> OrderTicket:
    _refuse_broker_account(path)
    head, tables = read_account(path, experiment.saved, *RESTATED)
    if head is None:
        raise UserError(f"There is no paper account at {path}. Start one with `paper`.")
    experiment = account_policy(experiment, head, path)
    is_take_over(experiment, path, head, allowed=False)
    bars = account_bars(experiment, head)
    session = resumed_session(experiment, path, head, bars, TradingSession)
    update = PaperUpdate(session, head, tables)
    update.warn()
    behind = "The account is behind the data. These orders follow what `paper` will record."
    return make_ticket(update.session, experiment.config, [behind] if update.new_bars else [])


def _assumptions(session: TradingSession) -> list[str]:
    """List what the policy or the rules need to know that a holdings file does not say."""
    base, transforms, agent = session.base, pipeline(session.env), session.agent
    external = [t for t in transforms if not is_pure(t) and not isinstance(t, MarketFeature)]
    assumptions = {
        "the recurrent state is zero": isinstance(agent, Policy) and agent.state_size,
        "positions were entered at the newest close, with no stop set": base.needs.stops,
        "the account has had no drawdown and no profit": any(
            isinstance(rule, MaxDrawdown | ProfitTarget) for rule in base.rules
        ),
        "the account has no history": any(
            isinstance(each, AccountHistory | Feedback) for each in transforms
        ),
        "the newest bar is one to decide on": base.schedule.multiple > 1,
        **{f"{type(each).__name__} starts afresh": True for each in external},
    }
    return [text for text, applies in assumptions.items() if applies]


def _advance(
    experiment: Experiment, path: Path, start: str | None, may_take_over: bool
) -> tuple[PaperUpdate, list[str]]:
    """Trade and save the account. Return that update, and any sentence about a take-over."""
    head, tables = read_account(
        path, experiment.saved, *RESTATED, *(["decisions"] if may_take_over else [])
    )
    if head is None:
        bars = account_bars(experiment)
        row = len(bars) - 1 if start is None else row_at(bars, start, "start")
        if row == len(bars):
            raise UserError(f"start={start} is after the newest bar, {bars.label(-1)}. Lower it.")
        update = PaperUpdate(new_session(experiment, bars, row, TradingSession), None, {})
        update.save(path, first_metadata(experiment, bars, row, start))
        return update, []
    first = head.metadata["first"]
    if start not in (None, head.metadata["start"], first):
        raise UserError(f"{path} started at {first}. Leave start= out, or name a new account.")
    takes_over = is_take_over(experiment, path, head, may_take_over)
    bars = account_bars(experiment, head, takes_over)
    session = resumed_session(experiment, path, head, bars, TradingSession, takes_over)
    if experiment.config.out is not None and pd.Timestamp(first) not in session.base.bars.times:
        raise UserError(f"The baselines of out= need the bars from {first}. Use data with those.")
    update = PaperUpdate(session, head, tables, takes_over)
    metadata, said = head.metadata, ""
    if takes_over:
        metadata, said = taken_over(experiment, head, bars)
    update.save(path, metadata)
    return update, [said] if said else []


def _paper_result(
    experiment: Experiment, env: TradingEnv, path: Path, references: References
) -> Result | None:
    """Return the account's result so far; None if its life does not lie within the env's bars."""
    head, tables = read_account(path, experiment.saved, "equity", "positions", "fills")
    times = tables["equity"]["time"]
    if head is None or times.iloc[-1] > env.bars.times[-1] or times.iloc[0] < env.bars.times[0]:
        return None
    return account_result(experiment, env, head.metadata, recorded_track(tables, env), references)
