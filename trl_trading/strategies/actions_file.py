"""An agent that replays a file of actions."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.data.clock import are_dates, in_utc
from trl_trading.data.readers.files import ReadOptions, find_files
from trl_trading.data.readers.names import role
from trl_trading.data.readers.tables import read_tables
from trl_trading.data.readers.values import read_numbers, read_times
from trl_trading.envs.schemes import TargetScheme, Weights
from trl_trading.envs.trading import TradingEnv
from trl_trading.errors import UserError
from trl_trading.ledger import Targets
from trl_trading.policies.agent import Agent, TrainingRecord
from trl_trading.policies.open_loop import can_run_ahead
from trl_trading.utils.options import suggest

log = logging.getLogger(__name__)


class ActionsFile(Agent):
    """A policy that replays a table: a `time` column, then a column per asset.

    A bar without a row trades nothing. Nor does an empty cell, or an asset without a column.

    Attributes:
        first: the bar of the earliest row.
        last: of the latest.
    """

    kind = "actions"
    env: TradingEnv

    def __init__(self, path: str | Path, env: TradingEnv) -> None:
        super().__init__()
        if env.action_spec.shape[1:] != (len(env.bars.assets),):
            raise UserError(
                f"An actions file has a column for each asset, which does not fit the action of "
                f"{type(env.scheme).__name__}. Use env=weights."
            )
        tables = [each for file in find_files(path) for each in read_tables(file, ReadOptions())]
        if len(tables) > 1:
            raise UserError(f"{path} names {len(tables)} tables. Give the one with the actions.")
        table = replace(tables[0], frame=tables[0].frame.dropna(how="all"))
        filled = [label for label in table.frame if label != "column_1"]
        filled = [c for c in filled if not str(c).startswith("column_") or table.frame[c].count()]
        bars, (time, *labels) = env.bars, filled or [""]
        if table.frame.empty or not labels or role(time) != "time":
            raise UserError(f"{path} should have a 'time' column, a column per asset, and rows.")
        times, is_utc = read_times(
            table, [time], ReadOptions(), bars.times, not are_dates(bars.times)
        )
        if not (is_utc or bars.zone is None or bars.seed is not None or are_dates(bars.times)):
            # The bars are in another zone than the one that they were written in.
            local = bars.market_zone or (bars.zone if bars.zone != "UTC" else None)
            if local is None:
                raise UserError(
                    f"The prices' times have a time zone, and those of {path} have none. Add their "
                    "offsets, or name their zone with data.timezone, which may be UTC."
                )
            moved = pd.Series(in_utc(pd.DatetimeIndex(times), local), times.index)
            # Times that are bars' only as they stand were taken from a result or from `bars.times`.
            if bars.zone == "UTC" and (
                moved.isin(bars.times).all() or not times.isin(bars.times).all()
            ):
                times = moved
        if is_utc and bars.zone is not None:
            times = times.dt.tz_localize("UTC").dt.tz_convert(bars.zone).dt.tz_localize(None)
        rows = bars.times.get_indexer(pd.DatetimeIndex(times))
        for bad, problem in (rows < 0, "has no bar"), (times.duplicated(), "has an earlier row"):
            if bad.any():
                line = times.index[int(np.argmax(bad))]
                raise UserError(f"In {table.place(line)}, {times[line]} {problem}. Correct it.")
        values = np.full(bars.priced.shape, np.nan)
        for label in labels:
            if (asset := str(label).strip().removeprefix("'")) not in bars.assets:
                hint = suggest(asset, bars.assets)
                raise UserError(f"{path} has a column {asset!r}, which is not an asset. {hint}")
            values[rows, bars.assets.index(asset)] = read_numbers(table, label)
        if rows.min() == len(bars) - 1:
            raise UserError(
                f"{path} starts on the last bar, so nothing can fill. Start it earlier."
            )
        self.__dict__["env"] = env  # not a submodule
        self.record, self.first, self.last = TrainingRecord(), int(rows.min()), int(rows.max())
        self.given = env.market.tensor(~np.isnan(values))
        self.actions = _checked(env.market.tensor(np.nan_to_num(values)), env, str(path))

    def plan(self, env: EnvBase, bar: Tensor) -> Targets | None:
        if not (can_run_ahead(env) and isinstance(scheme := self.env.scheme, TargetScheme)):
            return None
        targets = scheme.targets(self.actions[bar], self.env.market.tradable[bar], bar)
        return targets._replace(kind=self.given[bar].to(torch.int8) * targets.kind)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the action for each account's bar, and the orders that it stands for."""
        env, bar = self.env, tensordict.get(keys.BAR)
        given, action, state = self.given[bar], self.actions[bar], env.state_in(tensordict)
        if not given.all():
            stay = env.scheme.imitate(torch.zeros_like(state.position), state, env.action_spec)
            action = torch.where(given, action, stay)
        if isinstance(env.scheme, Weights):  # what is not traded counts against the gross limit
            state = state._replace(tradable=state.tradable & given)
        orders = env.scheme.orders(action, state)
        reason = env.scheme.explain(action * given, state)
        orders = orders._replace(quantity=orders.quantity * given, reason=reason)
        return orders.write(tensordict.set(keys.ACTION, action).set(keys.NO_ORDER, ~given))


def _checked(actions: torch.Tensor, env: TradingEnv, path: str) -> torch.Tensor:
    spec = env.action_spec
    if spec.dtype.is_floating_point:
        low, high = spec.low[0], spec.high[0]
        bad = (actions < low - 1e-6) | (actions > high + 1e-6)
    else:
        low, high = torch.zeros_like(actions[0]), torch.full_like(actions[0], spec.n - 1)
        bad = (actions < low) | (actions > high) | (actions != actions.round())
    if bad.any():
        bar, asset = bad.nonzero()[0].tolist()
        kind = "a number" if spec.dtype.is_floating_point else "a whole number"
        problem = (
            f"In {path}, the action for {env.bars.assets[asset]} at {env.bars.label(bar)} is "
            f"{actions[bar, asset]:g}, but this env takes {kind} from {low[asset]:g} to "
            f"{high[asset]:g}."
        )
        if not isinstance(env.scheme, Weights):
            raise UserError(f"{problem} Correct it, or choose the env= that the file is for.")
        if (actions.abs().sum(1) >= 10 * env.account.leverage).any():
            raise UserError(f"{problem} Write weights as fractions, such as 0.2 for 20%.")
        log.warning(f"{problem} Such weights are cut; see env.short and env.leverage.")
    return actions if spec.dtype.is_floating_point else actions.long()
