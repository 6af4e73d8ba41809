"""Orders for the newest bar, and paper accounts."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from trl_trading import keys, storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.restore import limit_assets, match_assets, restore_on_period
from trl_trading.artifacts.run import choose_folder, named_folder
from trl_trading.config.data import make_bars
from trl_trading.config.schema import Config, run_identity
from trl_trading.data import Bars, Period, clock
from trl_trading.data.periods import row_at
from trl_trading.envs import derive
from trl_trading.envs.copying import is_builtin
from trl_trading.envs.episodes import OpenEndedEpisode
from trl_trading.envs.rules import MaxDrawdown, ProfitTarget
from trl_trading.envs.schedule import CalendarSchedule
from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.backtest import build_result
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import RESULT_FILES, Result, escape_formula, replaceable_files
from trl_trading.live import store
from trl_trading.live.checks import (
    check_history,
    warn_if_out_of_range,
    warn_if_stale,
    warn_of_empty_columns,
)
from trl_trading.live.holdings import read_holdings
from trl_trading.live.paper import RESTATED, PaperUpdate, recorded_track
from trl_trading.live.session import TradingSession
from trl_trading.live.store import AccountHeader
from trl_trading.options import counted
from trl_trading.policies.policy import Policy
from trl_trading.process import isolated
from trl_trading.reporting.pages import account_report
from trl_trading.reporting.report import Report
from trl_trading.reporting.sections import orders_section
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.transforms.account import AccountHistory, Feedback
from trl_trading.transforms.features import MarketFeature
from trl_trading.workflows.audit import audit_before_verdict
from trl_trading.workflows.backtest import agent_kind, write_result
from trl_trading.workflows.references import make_references

log = logging.getLogger(__name__)
_ORDERS_FILE = "orders.csv"
_ORDERS_HEADER = b"decided_at,asset,quantity,target_weight,weight,held,price,cost,"
_OWNER = ".account"  # in a result folder: the path of the account that may overwrite it


class OrderTicket(NamedTuple):
    """The orders for after the newest bar.

    Attributes:
        orders: the content of `orders.csv`.
        fills: when they are meant to fill, such as "at the next open".
        notes: sentences about the account that the orders are for.
        warnings: doubts about the data, which were logged too.
    """

    orders: pd.DataFrame
    fills: str
    notes: list[str]
    warnings: Sequence[str] = ()

    def report(self, config: Config, result: Result | None = None) -> Report:
        """Describe these orders, and the account's `result` so far."""
        orders = orders_section(self.orders, self.fills, self.notes)
        title = f"Paper account in {Path(str(config.out)).name}"
        return account_report(title, [orders], self.warnings, result, agent_kind(config))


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
    saved: SavedPolicy, config: Config, holdings: Path | None = None, account: Path | None = None
) -> OrderTicket:
    """Decide on the newest bar, for given holdings, a paper account or a new account."""
    if holdings and account:
        raise UserError("An account has its own holdings. Give holdings= or account=, not both.")
    with isolated(config.seed, config.threads):
        if account is None:
            return _orders_for_holdings(saved, config, holdings)
        return _orders_for_account(saved, config, account)


def orders_folder(config: Config) -> Path:
    """Choose the folder for `orders.csv`, and refuse one where a user's own file has that name."""
    folder = named_folder(config) if config.out else choose_folder(config, "orders")
    _earlier_orders(folder)
    return folder


def write_orders(ticket: OrderTicket, folder: Path) -> Path:
    """Write `orders.csv` into `folder`, and return its path."""
    orders = ticket.orders.assign(asset=ticket.orders["asset"].map(escape_formula))
    with storage.locked(folder), storage.staging(folder, _earlier_orders(folder)) as stage:
        orders.to_csv(stage / _ORDERS_FILE, index=False)
    return folder / _ORDERS_FILE


def advance_paper_account(
    saved: SavedPolicy, config: Config, path: Path, start: str | None = None, judged: bool = False
) -> tuple[OrderTicket, Result | None]:
    """Trade a paper account over its new bars. With `config.out`, also write its result.

    Args:
        judged: return the result also without `config.out`.
    """
    if config.out is not None:
        _result_folder(config, path)
    if (head := store.read(path)[0]) is not None:
        saved = _account_policy(saved, head, path)
    references = make_references(config) if judged or config.out is not None else References()
    with isolated(config.seed, config.threads):
        update = None
        while update is None:
            with suppress(store.ConcurrentUpdate):
                update = _advance(saved, config, path, start)
        restated = update.warn()
        did = f"took {counted(update.new_bars, 'new bar')}" if update.new_bars else "has no new bar"
        note = f"{path} {did}." if update.head else f"{path} is a new account, and {did}."
        ticket = _ticket(update.session, config, [note])
        ticket = ticket._replace(warnings=[*restated, *ticket.warnings])
        if config.out is None:
            if not judged:
                return ticket, None
            return ticket, _account_result(saved, update.session.base, config, path, references)
        base = update.session.base
        return ticket, _write_account_result(saved, base, config, path, references, ticket)


def _account_policy(saved: SavedPolicy, head: AccountHeader, path: Path) -> SavedPolicy:
    """Return the run's policy or, if the run has trained further, the account's original one."""
    if head.terms["policy"] == saved.digest or not (earlier := saved.earlier(head.terms["policy"])):
        return saved
    log.warning(
        f"The run has trained on since {path} began, and the account keeps the policy that it "
        "began with. To trade the newer one, start a new account."
    )
    return earlier


def _account_bars(saved: SavedPolicy, config: Config, head: AccountHeader | None = None) -> Bars:
    """Load the bars, limited to the policy's assets or to an account's."""
    bars = match_assets(make_bars(config), saved)
    return bars if head is None else limit_assets(bars, head.terms["assets"], "The account")


def _new_session(saved: SavedPolicy, config: Config, bars: Bars, row: int) -> TradingSession:
    """Build a trading session at `row`, for an account that has yet to begin or be restored."""
    period = Period("newest", row, len(bars), range(row))
    policy, env = restore_on_period(saved, config, bars, period, OpenEndedEpisode())
    if (due := trading_env(env).schedule.first_from(row)) != row:
        raise UserError(
            f"With env.decide_every={config.env['decide_every']}, nothing is decided at the close "
            f"of the bar at {bars.label(row)}. Ask again when such a bar as {bars.label(due)} is "
            "the newest, or start a paper account there with start=."
        )
    if isinstance(policy, StrategyAgent) and (policy.first is None or policy.first > row):
        raise UserError(
            f"Too short a history: {policy.strategy.name} gives no weight up to {bars.label(row)}. "
            "Use data that starts earlier."
        )
    check_history(env, row, pd.Timestamp(saved.market.get("start", bars.times[0])))
    return TradingSession(derive(env, num_envs=1, record=True), policy)


def _resumed_session(
    saved: SavedPolicy, config: Config, path: Path, head: AccountHeader
) -> TradingSession:
    """Build a session at an account's last decision, refusing changed policy or settings."""
    before, now = head.terms, _account_terms(saved, config)
    anew = "start a new account, with env.cash= and env.holdings= to carry on from this one"
    if before["policy"] != now["policy"]:
        raise UserError(f"{path} is traded by another policy. Give its own run, or {anew}.")
    for key in sorted(before["identity"].keys() & now["identity"].keys()):
        if (was := before["identity"][key]) != now["identity"][key]:
            raise UserError(f"{path} has {key}={was} for good. Leave that as it is, or {anew}.")
    bars, last = _account_bars(saved, config, head), clock.label(head.last)
    if bars.times[-1] < head.last:
        raise UserError(
            f"The data ends at {bars.label(-1)}, but {path} has seen {last}. Use newer data."
        )
    if head.snapshot.time not in bars.times:
        decided = clock.label(head.snapshot.time)
        raise UserError(
            f"The data lacks the bar at {decided}, where {path} last decided. Use data with it."
        )
    return _new_session(saved, config, bars, int(bars.times.searchsorted(head.snapshot.time)))


def _account_terms(saved: SavedPolicy, config: Config) -> dict[str, Any]:
    """Return what is fixed for an account's life, in the form that JSON reads back."""
    settings = run_identity(config, None, []).items()
    return {
        "policy": saved.digest,
        "settings": {"env": config.env, "transforms": config.transforms},
        "identity": {
            k: v for k, v in settings if k.startswith(("env.", "transforms.", "the transforms"))
        },
    }


def _ticket(session: TradingSession, config: Config, notes: list[str]) -> OrderTicket:
    """Collect the session's orders for after the newest bar, and log any warning about the data."""
    base, orders = session.base, session.orders()
    now = pd.Timestamp.now("UTC").tz_localize(None)
    warnings = [
        *warn_if_stale(base.bars, now, config.data.get("timezone") or config.env.get("timezone")),
        *warn_of_empty_columns(session.env),
        *warn_if_out_of_range(session.env, session.step),
    ]
    for warning in base.account.warnings():  # a result's verdict has these too
        log.warning(warning)
    state = base.state
    notes.append(
        f"At the close of {base.bars.close_label(-1)} the account is worth "
        f"{state.equity.item():,.2f}, with {state.cash.item():z,.2f} in cash."
    )
    if isinstance(base.schedule, CalendarSchedule) and not session.places_orders:
        period = "month" if str(base.decision_interval).endswith("M") else "week"
        every = f"env.decide_every={base.decision_interval}"
        notes.append(f"With {every}, the policy next decides on the last bar of a {period}.")
    elif not session.decides:
        wait = base.decide_every - int(state.bar - session.step[keys.BAR])
        notes.append(f"The policy next decides in {counted(wait, 'bar')}.")
    if state.halted.item():
        notes.append("A rule or ruin has ended it, so it only closes what it holds.")
    if len(idle := orders["asset"][(orders["reason"] == "no_price") & orders["price"].notna()]):
        notes.append(f"No price on that bar, so untradable: {', '.join(idle)}.")
    fills = "at that close" if base.account.fill == "close" else "at the next open"
    return OrderTicket(orders, fills, notes, warnings)


def _earlier_orders(folder: Path) -> list[str]:
    """List an earlier `orders.csv` of ours, which daily calls replace; refuse anyone else's."""
    if (folder / _ORDERS_FILE).is_file():
        with (folder / _ORDERS_FILE).open("rb") as file:
            if file.read(len(_ORDERS_HEADER)) == _ORDERS_HEADER:
                return [_ORDERS_FILE]
    storage.require_free(folder, [_ORDERS_FILE])
    return []


def _orders_for_holdings(saved: SavedPolicy, config: Config, holdings: Path | None) -> OrderTicket:
    bars, notes = _account_bars(saved, config), []
    if holdings is not None:
        cash, held = read_holdings(holdings, bars, config.env["short"])
        config = replace(config, env=config.env | {"cash": cash, "holdings": held or None})
    session = _new_session(saved, config, bars, len(bars) - 1)
    session.begin()
    if holdings is None:
        notes.append("With no holdings= or account=, these are the first orders of a new account.")
    elif assumed := _assumptions(session):
        notes.append(
            f"A holdings file has no memory, so it is assumed that {'; that '.join(assumed)}. "
            "With account=, a paper account gives all of that exactly."
        )
    return _ticket(session, config, notes)


def _orders_for_account(saved: SavedPolicy, config: Config, path: Path) -> OrderTicket:
    head, tables = store.read(path, *RESTATED)
    if head is None:
        raise UserError(f"There is no paper account at {path}. Start one with `paper`.")
    saved = _account_policy(saved, head, path)
    update = PaperUpdate(_resumed_session(saved, config, path, head), head, tables)
    update.warn()
    behind = "The account is behind the data. These orders follow what `paper` will record."
    return _ticket(update.session, config, [behind] if update.new_bars else [])


def _assumptions(session: TradingSession) -> list[str]:
    """List what the policy or the rules need to know that a holdings file does not say."""
    base, transforms, agent = session.base, pipeline(session.env), session.agent
    external = [t for t in transforms if not is_builtin(t) and not isinstance(t, MarketFeature)]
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


def _advance(saved: SavedPolicy, config: Config, path: Path, start: str | None) -> PaperUpdate:
    head, tables = store.read(path, *RESTATED)
    if head is None:
        bars = _account_bars(saved, config)
        row = len(bars) - 1 if start is None else row_at(bars, start, "start")
        if row == len(bars):
            raise UserError(f"start={start} is after the newest bar, {bars.label(-1)}. Lower it.")
        update = PaperUpdate(_new_session(saved, config, bars, row), None, {})
        terms = {"assets": bars.assets, "start": start, "first": bars.label(row)}
        update.save(path, _account_terms(saved, config) | terms)
        return update
    first = head.terms["first"]
    if start not in (None, head.terms["start"], first):
        raise UserError(f"{path} started at {first}. Leave start= out, or name a new account.")
    session = _resumed_session(saved, config, path, head)
    if config.out is not None and pd.Timestamp(first) not in session.base.bars.times:
        raise UserError(f"The baselines of out= need the bars from {first}. Use data with those.")
    update = PaperUpdate(session, head, tables)
    update.save(path, head.terms)
    return update


def _result_folder(config: Config, account: Path) -> Path:
    """Return `config.out`, if it is free or holds this account's own earlier result."""
    folder = named_folder(config)
    if (folder / _OWNER).is_file():
        owner = folder / (folder / _OWNER).read_text(encoding="utf-8")
        if owner.resolve() == account.resolve():
            return folder
    return choose_folder(config, "", (*RESULT_FILES, _OWNER))


def _account_result(
    saved: SavedPolicy, env: TradingEnv, config: Config, path: Path, references: References
) -> Result | None:
    """Return the account's result so far; None if its life does not lie within the env's bars."""
    _, tables = store.read(path, "equity", "positions", "fills")
    times = tables["equity"]["time"]
    if times.iloc[-1] > env.bars.times[-1] or times.iloc[0] < env.bars.times[0]:
        return None
    result = build_result(env, *recorded_track(tables, env), saved.record, references)
    return replace(result, caveats=result.caveats | audit_before_verdict(saved, config, env.bars))


def _write_account_result(
    saved: SavedPolicy,
    env: TradingEnv,
    config: Config,
    path: Path,
    references: References,
    ticket: OrderTicket,
) -> Result | None:
    """Write the account's result so far, unless a call with newer data has overtaken this one."""
    with storage.locked(folder := named_folder(config), wait=True):
        storage.finish_move(folder)
        _result_folder(config, path)  # another account may have written first
        if (result := _account_result(saved, env, config, path, references)) is None:
            return None
        storage.write_text(folder / _OWNER, os.path.relpath(path.resolve(), folder.resolve()))
        own = RESULT_FILES if replaceable_files(folder) else ()
        write_result(result, folder, config, ticket.report(config, result), own)
    return result
