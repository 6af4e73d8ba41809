"""From a file of parent orders and today's bars, to the next child orders."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from tensordict import TensorDictBase

from trl_trading import keys
from trl_trading.data import Bars, Period
from trl_trading.data.calendar import in_session
from trl_trading.data.sessions import MIN_HISTORY, Sessions, clock_zone, local_starts
from trl_trading.envs.execution import window
from trl_trading.errors import UserError
from trl_trading.evaluation.runner import play, start_episode
from trl_trading.experiment.data import make_bars
from trl_trading.live import timing
from trl_trading.live.brokers.exports import read_parents
from trl_trading.live.checks import Allowed
from trl_trading.policies.agent import as_agent
from trl_trading.tasks.execution import ExecutionTask

_LONGEST_GAP = pd.Timedelta(days=10)  # from the run's own bars to today's


def child_orders(task: ExecutionTask, path: Path, allowed: Allowed) -> pd.DataFrame:
    """Return what to trade of each parent order, in the bar after the newest."""
    env, bars = task.config.env, _checked(_with_history(task), task, allowed)
    listed = read_parents(path, bars)
    bars, session, slot = _to_the_close(bars, env["history"])
    sessions, assets = (
        Sessions(bars, env["history"]),
        pd.Index(bars.assets).get_indexer(pd.Index(listed["asset"])),
    )
    if (unknown := ~(sessions.daily_volume[session, assets] > 0)).any():
        raise UserError(
            f"The volume curve of {listed['asset'][unknown].iloc[0]} needs {MIN_HISTORY} whole "
            "sessions before today's. Give data.path with the earlier bars too."
        )
    lacking = listed["asset"][~bars.priced[sessions.known[session, slot], assets]]
    if slot and len(lacking) and not allowed.partial:
        raise UserError(
            f"The newest bar lacks {lacking.iloc[0]}. Complete the data, or add allow_partial=true."
        )
    times = listed[["start", "deadline"]].to_numpy()
    try:
        spans = [window(sessions, a or env["start"], b or env["deadline"]) for a, b in times]
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    first, last = np.array(spans)[..., session].T
    real = 1.0 if bars.adjustment is None else bars.adjustment[-1, assets]
    left = (listed["quantity"] - listed["done"]).to_numpy()
    problems = {
        "ends before it starts. Correct it": last < first,
        "is past its deadline, and unfinished. Give it a later one": (last < slot) & (left > 0),
        "is more than a day's mean volume. Correct it, or spread it over several days": (
            listed["quantity"].to_numpy() > real * sessions.daily_volume[session, assets]
        ),
    }
    for problem, is_bad in problems.items():
        if is_bad.any():
            raise UserError(
                f"In {path}, the order for {listed['asset'][is_bad].iloc[0]} {problem}."
            )
    columns = {
        "session": session,
        "asset": assets,
        "first": first,
        "last": np.minimum(last, sessions.closes[session]),
    }
    parents = pd.DataFrame(columns).assign(
        side=listed["side"].to_numpy(), quantity=listed["quantity"].to_numpy() / real
    )
    shares = _next_shares(
        task, bars, parents, slot, (listed["done"] / listed["quantity"]).to_numpy()
    )
    size = shares * listed["quantity"].to_numpy()
    if cap := env["max_volume_share"]:
        size = np.minimum(size, cap * sessions.expected_volume[session, slot, assets] * real)
    is_whole = (listed[["quantity", "done"]] % 1 == 0).all(axis="columns") & (
        listed["quantity"] >= 10
    )
    size = np.where(is_whole, size.round(), size).clip(0, left)
    size = np.where(slot >= parents["last"], left, size * (slot >= first))
    starts, side = pd.DatetimeIndex(sessions.starts[session]), parents["side"].to_numpy()
    zone = clock_zone(bars) or bars.zone or ""
    table = {
        "decided_at": bars.label(int(sessions.known[session, slot])),
        "asset": listed["asset"].to_numpy(),
        "quantity": side * size + 0.0,
        "left_after": side * (left - size) + 0.0,
        "trade_from": f"{starts[slot]:%Y-%m-%d %H:%M} {zone}".strip(),
        "deadline": (starts[parents["last"]] + bars.bar_size).strftime("%H:%M"),
    }
    return pd.DataFrame(table)


def _next_shares(
    task: ExecutionTask, bars: Bars, parents: pd.DataFrame, slot: int, done: np.ndarray
) -> np.ndarray:
    """Replay the session with what is `done` spread as volume was, and ask the policy at `slot`."""
    experiment, period = task.experiment, Period("newest", 0, len(bars), range(len(bars)))
    base = task.base_env("test", bars=bars, period=period, parents=parents, max_volume_share=None)
    env = task.transformed(base, experiment.restored_transforms())
    agent, now = (
        experiment.saved.agent(env, experiment.untrained),
        slot - parents["first"].to_numpy(),
    )
    so_far = base.by_order(base.sessions.volume) * (np.arange(base.max_steps) < now[:, None])
    past = so_far / so_far.sum(1, keepdims=True).clip(min=1e-300) * done[:, None]
    wanted = np.zeros(len(parents))

    def replayed(step: TensorDictBase) -> TensorDictBase:
        index = int(step["step"][0])
        step = agent(step)
        asked = base.wanted(env.transform.inv(step.copy()))[:, 0].numpy(force=True)
        wanted[now == index] = asked[now == index]
        return step.set(keys.ORDER, step["left"].new_tensor(past[:, index, None]))

    acting = as_agent(replayed)
    play(
        env,
        acting,
        start_episode(env, acting),
        int(now.max().clip(-1, base.max_steps - 1)) + 1,
        lambda _: None,
    )
    return wanted


def _with_history(task: ExecutionTask) -> Bars:
    """Put the run's own bars before a file that has only the latest ones, if the two meet."""
    bars, config = task.bars, task.experiment.saved.config
    if bars.times.normalize().nunique() <= task.config.env["history"]:
        with suppress(UserError):
            own = make_bars(replace(config, data=config.data | {"end": None}))
            own = own.head(int(own.times.searchsorted(bars.times[0]))).with_assets(bars.assets)
            if len(own) and bars.times[0] - own.times[-1] < _LONGEST_GAP and own.zone == bars.zone:
                fields = {
                    n: np.vstack([own.array(n), bars.array(n)]) for n in bars.fields if n in own
                }
                return bars.replace(times=own.times.append(bars.times), fields=fields)
    return bars


def _checked(bars: Bars, task: ExecutionTask, allowed: Allowed) -> Bars:
    if bars.bar_size >= pd.Timedelta(days=1):
        raise UserError("Child orders are for bars shorter than a day. Use a run on those.")
    age = (
        pd.Timestamp.now("UTC").tz_localize(None)
        - timing.closed_in_utc(bars, task.config.data.get("timezone"))[-1]
    )
    if age < pd.Timedelta(0) and not allowed.partial:
        raise UserError(
            f"The bar at {bars.label(-1)} is unfinished, so its volume is too low. Leave it out "
            "or, if the data's times are not in UTC, set data.timezone."
        )
    if (stale := timing.staleness(bars, age)) and not allowed.stale:
        raise UserError(f"{stale} Add newer bars, set data.timezone, or add allow_stale=true.")
    return bars


def _to_the_close(bars: Bars, history: int) -> tuple[Bars, int, int]:
    """Add the rest of the session, or else the next one. Return the next bar's place too.

    The new bars repeat the last. No observation reads them.
    """
    sessions, count, newest = Sessions(bars, history), len(bars), local_starts(bars)[-1]
    days = pd.DatetimeIndex(sessions.starts[:, 0]).day_of_week
    for shift in range(_LONGEST_GAP.days + 5):
        ahead = pd.DatetimeIndex(sessions.starts[-1]) + pd.Timedelta(days=shift)
        ahead = ahead[ahead > newest]
        times = bars.times[-1] + (ahead - newest)
        times -= local_starts(bars.with_times(bars.times.append(times)))[count:] - ahead  # DST
        longer = bars.with_times(bars.times.append(times))
        names = [bars.calendars.get(asset) for asset in bars.assets]
        is_open = np.stack([in_session(name, longer)[count:] for name in names], 1)
        if is_open.any() and (days[-1] + shift) % 7 in days:
            break
    fields = {
        name: np.vstack([bars.array(name), np.where(is_open, bars[name].ffill().iloc[-1], np.nan)])
        for name in bars.fields
    }
    return (
        longer.with_fields(fields),
        len(sessions.rows) - (shift == 0),
        sessions.slots - len(ahead),
    )
