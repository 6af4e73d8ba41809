"""What a call on an account returns and writes: its orders, positions, result and report."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from trl_trading.envs import TradingEnv
from trl_trading.envs.blotter import TrackRecord
from trl_trading.evaluation.backtest import build_result
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import RESULT_FILES, Result, escape_formula, replaceable_files
from trl_trading.experiment.config import Config
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.result_folder import write_result
from trl_trading.experiment.run_folder import choose_folder, named_folder
from trl_trading.live.account import LiveAccount
from trl_trading.policies.agent import AgentKind, TrainingRecord
from trl_trading.reporting.report import Report
from trl_trading.tasks.trading.audit import audit_before_verdict
from trl_trading.tasks.trading.references import make_references
from trl_trading.utils import progress, storage

log = logging.getLogger(__name__)
_OWNER = ".account"  # in a result folder: the path of the account that may overwrite it
_ORDERS_FILE = "orders.csv"
_ORDERS_HEADER = re.compile(
    b"decided_at,asset,quantity,(target_weight,weight,held,price,cost|left_after),"
)


class Outcome(NamedTuple):
    """An account after a call. `result` is None unless the data covers all of its life."""

    orders: pd.DataFrame
    positions: pd.DataFrame
    result: Result | None
    report: Report


def result_references(experiment: Experiment, path: Path) -> References | None:
    """Check `out` before anything is traded. Return None if nobody would see the result."""
    if experiment.config.out is not None:
        result_folder(experiment.config, path)
    is_wanted = experiment.config.out is not None or not progress.is_shown()
    return make_references(experiment) if is_wanted else None


def conclude(account: LiveAccount, references: References | None = None) -> Outcome:
    """Describe the account. With `references`, add its result, and write that into any `out`."""
    executor, update, config, path = account.executor, account.update, account.config, account.path
    executor.warnings[:] = dict.fromkeys(executor.warnings)
    for warning in executor.warnings:
        log.warning(warning)
    orders, positions = executor.orders(update), _positions(update.env, *executor.positions(update))
    orders.attrs["notes"] = executor.notes
    result, files = None, {_ORDERS_FILE: orders, "positions.csv": positions}
    if references is not None and account.is_covered:
        result, more = executor.with_fills(_result(account, references))
        files |= more
    report = executor.report(Path(config.out or path or "").name, update, orders, result)
    if result is not None and config.out is not None and path is not None:
        with storage.locked(named_folder(config), wait=True):
            _write(config, path, result, report, files)
    return Outcome(orders, positions, result, report)


def orders_folder(config: Config) -> Path:
    """Choose the folder for `orders.csv`, and refuse one where a user's own file has that name."""
    folder = named_folder(config)
    _earlier_orders(folder)
    return folder


def write_orders(orders: pd.DataFrame, folder: Path) -> Path:
    """Write `orders.csv` into `folder`, and return its path."""
    orders = orders.assign(asset=orders["asset"].map(escape_formula))
    with storage.locked(folder), storage.staging(folder, _earlier_orders(folder)) as stage:
        orders.to_csv(stage / _ORDERS_FILE, index=False)
    return folder / _ORDERS_FILE


def _earlier_orders(folder: Path) -> list[str]:
    """List an earlier `orders.csv` of ours, which daily calls replace; refuse anyone else's."""
    if (folder / _ORDERS_FILE).is_file():
        with (folder / _ORDERS_FILE).open("rb") as file:
            if _ORDERS_HEADER.match(file.readline()):
                return [_ORDERS_FILE]
    storage.require_free(folder, [_ORDERS_FILE])
    return []


def result_folder(config: Config, account: Path) -> Path:
    """Return `config.out`, if it is free or holds this account's own earlier result."""
    folder = named_folder(config)
    if (folder / _OWNER).is_file():
        owner = folder / (folder / _OWNER).read_text(encoding="utf-8")
        if owner.resolve() == account.resolve():
            return folder
    return choose_folder(config, "", (*RESULT_FILES, _OWNER))


def _positions(
    env: TradingEnv, held: np.ndarray, prices: np.ndarray, equity: float
) -> pd.DataFrame:
    """Return the content of `positions.csv`, which `holdings=` reads."""
    values = held * prices * env.market.multiplier / env.bars.quoted(1.0, -1)
    columns = {"quantity": held, "price": prices, "value": values}
    table = pd.DataFrame(columns, list(env.bars.assets))[held != 0]
    cash = equity if env.account.futures else equity - table["value"].sum()
    table.loc["CASH" if "cash" in env.bars.assets else "cash"] = (cash, 1.0, cash)
    table["weight"] = table["value"] / equity if equity > 0 else 0.0
    return table.rename_axis("asset").reset_index()


def _result(account: LiveAccount, references: References) -> Result:
    experiment, metadata, update = account.experiment, account.metadata, account.update
    saved, (track, positions) = experiment.saved, account.executor.track(update)
    record = saved.record
    if metadata["earlier"]:
        record = TrainingRecord(metadata["trained_until"], warnings=tuple(metadata["warnings"]))
    env = _opening_alike(update.env, track, positions[0])
    result = build_result(env, track, positions, record, references)
    caveats = audit_before_verdict(experiment.replace(bars=env.bars), saved.warnings)
    kind: AgentKind = "strategy" if saved.config.strategy else "policy"
    return replace(result, caveats=result.caveats | caveats, agent_kind=kind)


def _opening_alike(env: TradingEnv, track: TrackRecord, units: np.ndarray) -> TradingEnv:
    """Return an env whose baselines open as the account did, whatever has split since."""
    market, row, account = env.market, track.rows.start, env.stated_account
    if not (units.any() or account.holdings) and np.isclose(track.equity[0], account.cash, 1e-12):
        return env
    units = units if account.short else units.clip(min=0)
    cash = track.equity[0] - (0 if account.futures else units @ market.tables.close[row])
    shares = zip(env.bars.assets, (units * market.adjustment[row]).tolist(), strict=True)
    holdings = {asset: held for asset, held in shares if held} or None
    alike = env.replace(account=replace(account, cash=float(cash), holdings=holdings))
    alike.provide(env.needs)
    return alike


def _write(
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
