"""Risk rules, which overrule the policy on every bar."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field
from torch import Tensor

from trl_trading.data import Bars
from trl_trading.data.indicators import turbulence
from trl_trading.envs.broker import Broker
from trl_trading.envs.state import State
from trl_trading.errors import OptionError
from trl_trading.ledger import Reason
from trl_trading.options import Positive, Share, checked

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
