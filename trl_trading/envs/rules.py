"""Risk and session rules, which overrule the policy on every bar."""

import datetime as dt
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from torch import Tensor

from trl_trading.data import Bars, clock
from trl_trading.data.calendar import closing_times, market_zone
from trl_trading.data.indicators import turbulence
from trl_trading.envs.account import AccountConfig
from trl_trading.errors import OptionError
from trl_trading.ledger import Reason, State
from trl_trading.utils.options import ClockTime, Positive, Share, checked

_TIME = r"([01]\d|2[0-3]):[0-5]\d"
_INSTANT = pd.Timedelta(microseconds=1)


class Schedule(NamedTuple):
    """When a rule wants no position: `[time, asset]` or `[time, 1]` bool arrays."""

    after_decision: np.ndarray | None = None  # the order from this close is replaced by an exit
    at_open: np.ndarray | None = None  # what is held is closed at this open
    at_close: np.ndarray | None = None  # what is held is closed at this close


class Rule:
    """A rule depends on the market, through `schedule`, or on the account, through `ends`.

    `MaxDrawdown` and `ProfitTarget` need no `ends`, because the ledger applies them.
    """

    reason: ClassVar[Reason]

    def schedule(self, bars: Bars, account: AccountConfig) -> Schedule:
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

    def progress(self, state: State) -> Tensor:
        return (1 - state.equity / state.peak) / self.max_drawdown


@checked
@dataclass(frozen=True)
class ProfitTarget(Rule):
    """End once equity at a close is this fraction above where it started."""

    profit_target: Positive
    reason = Reason.PROFIT_TARGET

    def progress(self, state: State) -> Tensor:
        return (state.equity / state.initial - 1) / self.profit_target


@checked
@dataclass(frozen=True)
class MaxTurbulence(Rule):
    """Close everything and open nothing while turbulence is at or above a threshold."""

    max_turbulence: Positive
    turbulence_bars: Annotated[int, Field(ge=2)] = 252
    reason = Reason.TURBULENCE

    def schedule(self, bars: Bars, account: AccountConfig) -> Schedule:
        if len(bars) <= self.turbulence_bars + 1:
            raise OptionError(
                "max_turbulence",
                f" compares each bar with the {self.turbulence_bars} before it, but the data has "
                f"{len(bars)}. Lower env.turbulence_bars.",
            )
        level = turbulence(bars, self.turbulence_bars)
        return Schedule(after_decision=(level >= self.max_turbulence)[:, None])


class _Times(NamedTuple):
    """Of each bar, on the rule's clock: its start, its close, and the next bar's expected close."""

    start: pd.DatetimeIndex
    close: pd.DatetimeIndex
    next_close: pd.DatetimeIndex


class _ClockRule(Rule):
    reason = Reason.DAY_END
    timezone: str | None

    def _by_calendar(self, bars: Bars, account: AccountConfig, option: str) -> Schedule:
        if bars.bar_size >= clock.DAY:
            raise OptionError(option, " needs bars shorter than a day. Drop it.")
        names = np.array([bars.calendars.get(asset) for asset in bars.assets], dtype=object)
        flags = np.zeros((3, *bars.priced.shape), dtype=bool)
        for name in set(names):
            own = (bars.closed_at - bars.bar_size, *closing_times(bars, name))
            zone = self.timezone or clock_zone(bars, {name}, option)
            times = _Times(*(bars.local(each, zone) for each in own))
            columns = names == name
            for flag, when in zip(
                flags, self._flags(times, bars.priced[:, columns], account), strict=True
            ):
                flag[:, columns] = when
        return Schedule(*flags)

    def _flags(self, times: _Times, priced: np.ndarray, account: AccountConfig) -> list[np.ndarray]:
        raise NotImplementedError


@checked
@dataclass(frozen=True)
class FlattenAt(_ClockRule):
    """Hold nothing across a clock time, such as "16:00", in `timezone` or on the market's clock.

    Positions are closed at the last close that is due at or before that time. If that bar never
    comes, as on a half day without `data.calendar`, they are closed at the next open.
    """

    flatten_at: ClockTime
    timezone: str | None = None

    def schedule(self, bars: Bars, account: AccountConfig) -> Schedule:
        return self._by_calendar(bars, account, "flatten_at")

    def _flags(self, times: _Times, priced: np.ndarray, account: AccountConfig) -> list[np.ndarray]:
        return _flat_across(since_midnight(self.flatten_at), times, priced, account)


@checked
@dataclass(frozen=True)
class Session(_ClockRule):
    """Hold and trade only on bars that lie within some hours of the day, such as "09:30-16:00"."""

    session: Annotated[str, Field(pattern=f"^{_TIME}-{_TIME}$")]
    timezone: str | None = None

    def schedule(self, bars: Bars, account: AccountConfig) -> Schedule:
        return self._by_calendar(bars, account, "session")

    def _flags(self, times: _Times, priced: np.ndarray, account: AccountConfig) -> list[np.ndarray]:
        opens, ends = map(since_midnight, self.session.split("-"))
        since = times.start - opens
        elapsed = since - since.normalize() + (times.close - times.start)
        outside = np.asarray(elapsed > ((ends - opens) % clock.DAY or clock.DAY))
        if outside.all():
            problem = f"={self.session} holds no whole bar. Widen it, or check env.timezone."
            raise OptionError("session", problem)
        blocked, at_open, at_close = _flat_across(ends, times, priced, account)
        blocked = blocked | _of_next_bar(outside, times)
        if account.fill == "close":
            blocked = blocked | outside[:, None]
        return [blocked, at_open, at_close | outside[:, None]]


def clock_zone(bars: Bars, calendars: Collection[str | None], option: str) -> str | None:
    """Return the zone in which the time of day `option` is meant; None for the bars' own."""
    zone = market_zone(bars, calendars)
    if zone is None and bars.zone == "UTC" and bars.seed is None:
        raise OptionError(
            option,
            " is a time of day, but the data does not say where its market is. Set env.timezone, "
            "such as America/New_York or UTC.",
        )
    return zone


def since_midnight(clock_time: str) -> pd.Timedelta:
    """A clock time as the time since midnight."""
    time = dt.time.fromisoformat(clock_time)
    return pd.Timedelta(hours=time.hour, minutes=time.minute)


def _flat_across(
    time: pd.Timedelta, times: _Times, priced: np.ndarray, account: AccountConfig
) -> list[np.ndarray]:
    """The fields of a `Schedule`. A day here runs from one such `time` to the next."""
    began = (times.start - time).normalize()
    day, next_day = ((each - time - _INSTANT).normalize() for each in times[1:])
    # Nothing is held on a bar that spans the time, as the one from 15:30 to 16:30 spans 16:00.
    spans = np.asarray(began < day)
    last = (np.asarray(next_day > day) | spans)[:, None]
    number = np.asarray((day - day[0]).days, dtype=float)[:, None]
    previous = pd.DataFrame(np.where(priced, number, np.nan)).ffill().shift().to_numpy()
    blocked = _of_next_bar(spans, times)
    return [blocked | last if account.fill == "close" else blocked, previous < number, last]


def _of_next_bar(flags: np.ndarray, times: _Times) -> np.ndarray:
    """`[time, 1]`: the flag of the bar on which an order would fill, where it is then cancelled.

    After the newest bar, that is taken to be as it was after the same time of day before.
    """
    of_day = times.start - times.start.normalize()
    earlier = np.flatnonzero(of_day[:-1] == of_day[-1])
    return np.append(flags[1:], flags[earlier[-1] + 1] if len(earlier) else False)[:, None]
