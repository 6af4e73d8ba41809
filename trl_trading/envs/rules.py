"""Risk rules, which overrule the policy on every bar."""

import datetime as dt
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from torch import Tensor

from trl_trading.data import Bars, clock
from trl_trading.data.indicators import turbulence
from trl_trading.envs.broker import Broker
from trl_trading.envs.state import State
from trl_trading.errors import OptionError
from trl_trading.ledger import Reason
from trl_trading.options import ClockTime, Positive, Share, checked

_REACHED = 1e-12  # equity that misses a threshold by this fraction of itself has reached it


class Schedule(NamedTuple):
    """When a rule wants no position: `[time, asset]` or `[time, 1]` bool arrays."""

    after_decision: np.ndarray | None = None  # the order from this close is replaced by an exit
    at_open: np.ndarray | None = None  # what is held is closed at this open
    at_close: np.ndarray | None = None  # what is held is closed at this close


class Rule:
    """A rule depends on the market, through `schedule`, or on the account, through `ends`."""

    reason: ClassVar[Reason]

    def schedule(self, bars: Bars, broker: Broker) -> Schedule:
        return Schedule()

    def ends(self, state: State) -> Tensor | None:
        """`[B, 1]` bool: the accounts that stop trading for good at this close."""
        return None


@checked
@dataclass(frozen=True)
class MaxDrawdown(Rule):
    """End once equity at a close is this fraction below its peak."""

    max_drawdown: Share
    reason = Reason.DRAWDOWN

    def ends(self, state: State) -> Tensor:
        return state.equity <= state.peak * (1 - self.max_drawdown + _REACHED)

    def progress(self, state: State) -> Tensor:
        return (1 - state.equity / state.peak) / self.max_drawdown


@checked
@dataclass(frozen=True)
class ProfitTarget(Rule):
    """End once equity at a close is this fraction above where it started."""

    profit_target: Positive
    reason = Reason.PROFIT_TARGET

    def ends(self, state: State) -> Tensor:
        return state.equity - state.initial >= state.initial * (self.profit_target - _REACHED)

    def progress(self, state: State) -> Tensor:
        return (state.equity / state.initial - 1) / self.profit_target


@checked
@dataclass(frozen=True)
class MaxTurbulence(Rule):
    """Close everything and open nothing while turbulence is at or above a threshold."""

    max_turbulence: Positive
    turbulence_bars: Annotated[int, Field(ge=2)] = 252
    reason = Reason.TURBULENCE

    def schedule(self, bars: Bars, broker: Broker) -> Schedule:
        if len(bars) <= self.turbulence_bars + 1:
            raise OptionError(
                "max_turbulence",
                f" compares each bar with the {self.turbulence_bars} before it, but the data has "
                f"{len(bars)}. Lower env.turbulence_bars.",
            )
        level = turbulence(bars, self.turbulence_bars)
        return Schedule(after_decision=(level >= self.max_turbulence)[:, None])


@checked
@dataclass(frozen=True)
class FlattenAt(Rule):
    """Hold nothing across a clock time, given as "16:00" on the data's own clock.

    Positions are closed at the last close that the clock puts at or before it. If that bar never
    comes, as on a half day, nobody could have known: they are closed at the next open.
    """

    flatten_at: ClockTime
    reason = Reason.DAY_END

    def schedule(self, bars: Bars, broker: Broker) -> Schedule:
        if bars.bar_size >= clock.DAY:
            raise OptionError("flatten_at", " needs bars shorter than a day. Drop it.")
        since = bars.closed_at - offset(self.flatten_at) - pd.Timedelta(microseconds=1)
        day = since.normalize()
        last_of_day = np.asarray((since + bars.bar_size).normalize() > day)[:, None]
        number = np.asarray((day - day[0]).days, dtype=float)[:, None]
        previous = pd.DataFrame(np.where(bars.priced, number, np.nan)).ffill().shift().to_numpy()
        return Schedule(
            after_decision=last_of_day if broker.fill == "close" else None,
            at_open=previous < number,
            at_close=last_of_day,
        )


def offset(clock_time: str) -> pd.Timedelta:
    """A clock time as the time since midnight."""
    time = dt.time.fromisoformat(clock_time)
    return pd.Timedelta(hours=time.hour, minutes=time.minute)
