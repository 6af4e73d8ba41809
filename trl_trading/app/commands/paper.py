"""`paper`: advancing a paper account over the bars that it has not seen."""

import os
from dataclasses import replace
from pathlib import Path

import pandas as pd

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly import sources
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import folders
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.app.work import backtesting, desks, review
from trl_trading.data import Bars
from trl_trading.data.periods import row_at
from trl_trading.errors import UserError
from trl_trading.evaluation import result
from trl_trading.evaluation.backtest import result_from
from trl_trading.live import store
from trl_trading.live.desk import Desk
from trl_trading.live.paper import RESTATED, Update, recorded

_OWNER = ".account"  # in a result folder: whose it is, so that this account may write it again


def command(config: Config, run: str | None, account: str | None, start: str | None) -> None:
    saved = desks.open_policy(run)
    if account is None:
        raise UserError("Name the account's file, as in account=paper.db.")
    path = Path(account).expanduser()
    folder = None if config.out is None else _folder(config, path)
    if (head := store.read(path)[0]) is not None:
        saved = desks.policy_of(saved, head, path)
    index = None if folder is None else sources.make_index(config)
    with isolated(config.seed, config.threads):
        while True:
            try:
                update = _advance(saved, config, path, start)
                break
            except store.Overtaken:
                continue
        update.warn()
        count = update.new_bars
        did = f"took {count:,} new bar{'s' * (count != 1)}" if count else "has no new bar"
        console.say(f"{path} {'is a new account, and ' * (update.head is None)}{did}.")
        desks.show_orders(update.desk, config)
        if folder is not None:
            _write_result(saved, update.desk, config, path, folder, index)


def _advance(saved: SavedPolicy, config: Config, path: Path, start: str | None) -> Update:
    head, tables = store.read(path, *RESTATED)
    if head is None:
        bars = desks.make_bars(saved, config)
        row = len(bars) - 1 if start is None else row_at(bars, start, "start")
        if row == len(bars):
            raise UserError(f"start={start} is after the newest bar, {bars.label(-1)}. Lower it.")
        update = Update(desks.make_desk(saved, config, bars, row), None, {})
        terms = {"assets": bars.assets, "start": start, "first": bars.label(row)}
        update.save(path, desks.terms(saved, config) | terms)
        return update
    first = head.terms["first"]
    if start not in (None, head.terms["start"], first):
        raise UserError(f"{path} started at {first}. Leave start= out, or name a new account.")
    desk = desks.resumed_desk(saved, config, path, head)
    if config.out is not None and pd.Timestamp(first) not in desk.base.bars.times:
        raise UserError(f"The baselines of out= need the bars from {first}. Use data with those.")
    update = Update(desk, head, tables)
    update.save(path, head.terms)
    return update


def _folder(config: Config, account: Path) -> Path:
    owner = folders.named(config) / _OWNER
    if owner.is_file() and (owner.parent / owner.read_text(encoding="utf-8")).resolve() == (
        account.resolve()
    ):
        return owner.parent
    return folders.choose(config, "", (*result.FILES, _OWNER))


def _write_result(
    saved: SavedPolicy, desk: Desk, config: Config, path: Path, folder: Path, index: Bars | None
) -> None:
    with storage.locked(folder, wait=True):
        storage.finish_move(folder)
        _folder(config, path)  # another account may have been quicker
        _, tables = store.read(path, "equity", "positions", "fills")
        if tables["equity"]["time"].iloc[-1] > desk.base.bars.times[-1]:
            return  # a call with newer data has overtaken this one
        storage.write_text(folder / _OWNER, os.path.relpath(path.resolve(), folder.resolve()))
        track, positions = recorded(tables, desk.base)
        outcome = result_from(desk.base, track, positions, saved.record, index)
        caveats = review.before_judging(saved, config, desk.base.bars)
        outcome = replace(outcome, caveats=outcome.caveats | caveats)
        own = result.FILES if result.own_files(folder) else ()
        backtesting.write(outcome, folder, config, "Paper account", own)
    if len(outcome.equity) > 1:
        console.result("Since its start", outcome)
    console.say(f"\nWrote {folder}. Open {folder / 'report.html'}.")
