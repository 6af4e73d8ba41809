"""What paper and broker accounts share: their metadata, their sessions and their result folder."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from trl_trading import keys
from trl_trading.data import Bars, Period, clock
from trl_trading.envs import TradingEnv, derive
from trl_trading.envs.account import require_one_currency
from trl_trading.envs.blotter import TrackRecord
from trl_trading.envs.episodes import CalendarSchedule, OpenEndedEpisode, RegularSchedule
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.backtest import build_result
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import RESULT_FILES, Result, escape_formula, replaceable_files
from trl_trading.experiment import migrations
from trl_trading.experiment.build import market_env
from trl_trading.experiment.config import Config, changed_keys, run_identity
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.policy_folder import SavedPolicy, aligned_bars, limit_assets
from trl_trading.experiment.result_folder import write_result
from trl_trading.experiment.run_folder import choose_folder, named_folder
from trl_trading.live import store
from trl_trading.live.checks import (
    check_history,
    warn_if_out_of_range,
    warn_if_stale,
    warn_of_empty_columns,
)
from trl_trading.live.session import TradingSession
from trl_trading.live.store import AccountHeader
from trl_trading.policies.agent import AgentKind, TrainingRecord
from trl_trading.reporting.pages import account_report
from trl_trading.reporting.report import Report
from trl_trading.reporting.sections import orders_section
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.tasks.trading.audit import audit_before_verdict
from trl_trading.utils import storage
from trl_trading.utils.options import counted
from trl_trading.utils.storage import FORMAT

Session = TypeVar("Session", bound=TradingSession)
log = logging.getLogger(__name__)
_OWNER = ".account"  # in a result folder: the path of the account that may overwrite it
_FIXED = ("env.futures", "env.multiplier")  # these say what the account's numbers mean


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
        return account_report(title, [orders], self.warnings, result)


def open_experiment(
    run: PathLike, overrides: Sequence[str], account: Path | None, takes_over: bool = False
) -> Experiment:
    """Open a run with all of its data, and the `env` and `transforms` that an account stores.

    A new policy that takes over brings its own instead.
    """

    def for_account(config: Config) -> Config:
        config = replace(config, data=config.data | ({"end": None} if "end" in config.data else {}))
        saved = SavedPolicy.open(os.fspath(run))
        if account is None or (head := read_account(account, saved)[0]) is None:
            return config
        is_new = takes_over and saved.digest != head.metadata["policy"]
        return config if is_new else replace(config, **head.metadata["settings"])

    if account is not None:  # which may already store the transforms that were added earlier
        overrides = [f"+{word}" if word.startswith("+transforms.") else word for word in overrides]
    return Experiment.open(run, overrides, upgrade=for_account)


def read_account(
    path: Path, saved: SavedPolicy, *tables: str
) -> tuple[AccountHeader | None, dict[str, pd.DataFrame]]:
    """Read an account's header, in today's format, and these tables."""
    head, found = store.read(path, *tables)
    if head is not None:
        own = saved.earlier(head.metadata["policy"]) or saved
        metadata = migrations.account(head.metadata, own.config.data, own.digest, own.record)
        head = replace(head, metadata=metadata)
    return head, found


def account_policy(experiment: Experiment, head: AccountHeader, path: Path) -> Experiment:
    """Keep the policy that the account has, if the run has trained further."""
    saved, digest = experiment.saved, head.metadata["policy"]
    if digest == saved.digest or not (earlier := saved.earlier(digest)):
        return experiment
    log.warning(
        f"The run has trained on since {path} began, and the account keeps the policy that it "
        "began with. To trade the newer one, run this once with take_over=true."
    )
    return experiment.replace(saved=earlier)


def account_bars(
    experiment: Experiment, head: AccountHeader | None = None, takes_over: bool = False
) -> Bars:
    """Load the bars, limited to the policy's assets or to an account's."""
    bars = aligned_bars(experiment.bars, experiment.saved)
    if head is None:
        return bars
    assets = head.metadata["assets"]
    if not takes_over or len(assets) == len(bars.assets) == 1:
        return limit_assets(bars, assets, "The account")
    if lacking := [asset for asset in assets if asset not in bars.assets]:
        raise UserError(
            f"The new policy does not trade {', '.join(lacking)}, as the account does. Train it on "
            "all of the account's assets, or start a new account."
        )
    return bars


def account_metadata(experiment: Experiment) -> dict[str, Any]:
    """Return what only a take-over changes, in the form that JSON reads back."""
    config = experiment.config
    settings = run_identity(config, None, []).items()
    return {
        "policy": experiment.saved.digest,
        "settings": {"env": config.env, "transforms": config.transforms},
        "identity": {
            k: v for k, v in settings if k.startswith(("env.", "transforms.", "the transforms"))
        },
    }


def first_metadata(
    experiment: Experiment, bars: Bars, row: int, start: str | None = None
) -> dict[str, Any]:
    """Return the metadata of an account that starts at `row`."""
    first: dict[str, Any] = {"assets": bars.assets, "start": start, "first": bars.label(row)}
    record = experiment.saved.record
    first |= {"trained_until": record.end_on(bars), "warnings": record.warnings}
    first |= {"format": FORMAT, "earlier": [], "handover": None}
    return account_metadata(experiment) | first


def is_take_over(experiment: Experiment, path: Path, head: AccountHeader, allowed: bool) -> bool:
    """Return whether the policy or its settings are new to the account. Refuse that unasked."""
    before, now = head.metadata, account_metadata(experiment)
    changed = changed_keys(before["identity"], now["identity"])
    if fixed := [key for key in changed if key in _FIXED]:
        was = before["identity"][fixed[0]]
        raise UserError(f"{path} has {fixed[0]}={was} for good. Keep that, or start a new account.")
    remedy = "run this once with take_over=true"
    if before["policy"] != now["policy"] and not allowed:
        raise UserError(f"{path} is traded by another policy. Give its own run, or {remedy}.")
    if changed and not allowed:
        was = before["identity"][changed[0]]
        raise UserError(f"{path} has {changed[0]}={was}. Leave that as it is, or {remedy}.")
    return bool(changed) or before["policy"] != now["policy"]


def taken_over(
    experiment: Experiment, head: AccountHeader, bars: Bars, decides: bool = True
) -> tuple[dict[str, Any], str]:
    """Return an account's metadata after a take-over at the newest bar, and a sentence about it.

    Args:
        decides: false if the old policy's decision on that bar stands.
    """
    before, now = head.metadata, account_metadata(experiment)
    metadata = before | now | {"assets": bars.assets}
    # The returns so far stay in the account's result, and so do the doubts about them.
    record = experiment.saved.record
    metadata["warnings"] = [*dict.fromkeys([*before["warnings"], *record.warnings])]
    metadata["handover"] = str(bars.times[-1] + pd.Timedelta(0 if decides else 1, "us"))
    metadata["earlier"] = [*before["earlier"], [before["policy"], bars.label(-1)]]
    # The account's past stays out of sample if the new policy has seen none of the bars it trades.
    end, unseen = record.end_on(bars), bars.times[-1] + bars.bar_size
    if end is not None and pd.Timestamp(end) > unseen:
        metadata["trained_until"] = end
    said = f"The policy takes over {'at' if decides else 'after'} {bars.label(-1)}"
    changes = [
        f"{key} from {before['identity'][key]} to {now['identity'][key]}"
        for key in changed_keys(before["identity"], now["identity"])
        if key not in ("env.cash", "env.holdings")
    ]
    return metadata, f"{said}, and changes {'; '.join(changes)}." if changes else f"{said}."


def new_session(experiment: Experiment, bars: Bars, row: int, kind: type[Session]) -> Session:
    """Build a trading session at `row`, for an account that has yet to begin or be restored."""
    require_one_currency(bars)  # even for fractional futures, or the quantities would be wrong
    period = Period("newest", row, len(bars), range(row))
    config, saved = experiment.config, experiment.saved
    env = market_env(config, bars, period, experiment.restored_transforms(), OpenEndedEpisode())
    policy = saved.agent(env)
    policy.attach(env)
    _require_due(trading_env(env).schedule, config, bars, row)
    if isinstance(policy, StrategyAgent) and (policy.first is None or policy.first > row):
        raise UserError(
            f"Too short a history: {policy.strategy.name} gives no weight up to {bars.label(row)}. "
            "Use data that starts earlier."
        )
    check_history(env, row, pd.Timestamp(saved.market["start"] or bars.times[0]))
    return kind(derive(env, num_envs=1, record=True), policy)


def _require_due(schedule: RegularSchedule, config: Config, bars: Bars, row: int) -> None:
    if (due := schedule.first_from(row)) != row:
        raise UserError(
            f"With env.decide_every={config.env['decide_every']}, nothing is decided at the close "
            f"of the bar at {bars.label(row)}. Ask again when such a bar as {bars.label(due)} is "
            "the newest, or start a paper account there with start=."
        )


def resumed_session(
    experiment: Experiment,
    path: Path,
    head: AccountHeader,
    bars: Bars,
    kind: type[Session],
    takes_over: bool = False,
) -> Session:
    """Build a session at an account's last decision."""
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
    row = int(bars.times.searchsorted(head.snapshot.time))
    session = new_session(experiment, bars, row, kind)
    if takes_over:
        _require_due(session.base.schedule, experiment.config, bars, len(bars) - 1)
    elif head.metadata["handover"]:
        handover = int(bars.times.searchsorted(pd.Timestamp(head.metadata["handover"])))
        if handover < len(bars):
            session.agent.take_over(handover)
    return session


def data_timezone(config: Config) -> str | None:
    return config.data.get("timezone") or config.env.get("timezone")


def make_ticket(
    session: TradingSession, config: Config, notes: list[str], now: pd.Timestamp | None = None
) -> OrderTicket:
    """Collect the session's orders for after the newest bar, and log any warning about the data.

    Args:
        now: in UTC; by default this machine's time.
    """
    base, orders = session.base, session.orders()
    now = now or pd.Timestamp.now("UTC").tz_localize(None)
    warnings = [
        *warn_if_stale(base.bars, now, data_timezone(config)),
        *warn_of_empty_columns(session.env),
        *warn_if_out_of_range(session.env, session.step),
    ]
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
    fills = "at the next open" if base.market.has_opens[-1] else "at the next close"
    if base.account.fill == "close":
        fills = "at that close"
    orders.attrs["notes"] = notes
    return OrderTicket(orders, fills, notes, warnings)


def positions_table(
    held: pd.Series, prices: pd.Series, multipliers: np.ndarray, equity: float, futures: bool
) -> pd.DataFrame:
    """Return the content of `positions.csv`, which `holdings=` reads. All are by asset."""
    table = pd.DataFrame({"quantity": held, "price": prices, "value": held * prices * multipliers})
    table = table[held != 0]
    cash = equity if futures else equity - table["value"].sum()
    table.loc["CASH" if "cash" in held.index else "cash"] = (cash, 1.0, cash)
    table["weight"] = table["value"] / equity if equity > 0 else 0.0
    return table.rename_axis("asset").reset_index()


def result_folder(config: Config, account: Path) -> Path:
    """Return `config.out`, if it is free or holds this account's own earlier result."""
    folder = named_folder(config)
    if (folder / _OWNER).is_file():
        owner = folder / (folder / _OWNER).read_text(encoding="utf-8")
        if owner.resolve() == account.resolve():
            return folder
    return choose_folder(config, "", (*RESULT_FILES, _OWNER))


def account_result(
    experiment: Experiment,
    env: TradingEnv,
    metadata: dict[str, Any],
    track: tuple[TrackRecord, np.ndarray],
    references: References,
) -> Result:
    """Return the result of an account's track record and positions."""
    saved = experiment.saved
    record = saved.record
    if metadata["earlier"]:
        record = TrainingRecord(metadata["trained_until"], warnings=tuple(metadata["warnings"]))
    result = build_result(env, *track, record, references)
    caveats = audit_before_verdict(experiment.replace(bars=env.bars), saved.warnings)
    kind: AgentKind = "strategy" if saved.config.strategy else "policy"
    return replace(result, caveats=result.caveats | caveats, agent_kind=kind)


def write_account(
    config: Config, path: Path, result: Result, report: Report, tables: dict[str, pd.DataFrame]
) -> None:
    """Write an account's result, and `tables` by file name. The caller holds the folder's lock."""
    folder = result_folder(config, path)  # another account may have written first
    storage.write_text(folder / _OWNER, os.path.relpath(path.resolve(), folder.resolve()))
    write_result(result, folder, config, report, RESULT_FILES if replaceable_files(folder) else ())
    for name, table in tables.items():
        file, heading = folder / name, ",".join(table.columns[:8]).encode()
        if file.exists() and not file.read_bytes().startswith(heading):
            log.warning(f"{file} is not a file of ours, so it is left as it is. Move it away.")
            continue
        if "asset" in table:
            table = table.assign(asset=table["asset"].map(escape_formula))
        storage.write_text(file, table.to_csv(index=False, lineterminator="\n"))
