"""The bars as tensors that the ledger can trade on."""

import logging
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trl_trading.data import Bars, clock
from trl_trading.data.bars import MEMBER, YEARLY
from trl_trading.data.quality import QualityIssue
from trl_trading.envs.account import LOAN_SPREAD, RATES, AccountConfig, per_asset, unit_in
from trl_trading.errors import OptionError
from trl_trading.ledger.types import MarketTables, Reason
from trl_trading.utils.options import suggest

log = logging.getLogger(__name__)
_LEAST_YEARLY_RATE, _HIGH_RATE = 0.001, 0.12
# The names of benchmark rates and of vendors' series, which are published in percent.
_IN_PERCENT = re.compile(
    r"(?i)DTB\w+|DGS\w+|TB\dMS|DFF|EFFR|FEDFUNDS|\^?(IRX|FVX|TNX)"
    r"|\w*(SOFR|SONIA|ESTR|EONIA|IBOR|TONAR?|SARON|CORRA)\w*"
)
_LONGEST_CLOSURE = np.timedelta64(11, "D")  # China's exchanges shut that long for the New Year


class Market:
    """`[time, asset]` float64 tables on one device. Prices and volume are per contract.

    Where an asset has no price, every table of prices holds its last close, or 1 before it lists;
    `live` is False there, so nothing trades at those. If an asset lacks an open, all of that
    bar happens at its close for every asset: a sale at one's close cannot pay for another's open.

    Attributes:
        tradable: where an asset is `live`, and in the universe.
        listed: `[time, asset]` bool array, true from an asset's first price on.
        investable: the same, less the assets that are delisted or outside the universe.
        known_bars: the bars, in whose universe a delisted asset is no longer a member.
        adjustment: `[time, asset]` array, the real shares that one unit stands for.
        rates: the yearly `cash_rate`, `loan_rate` and `short_rate` up to each close, by time.
        tables: the same tables as arrays, for the ledger.
        constants: by name, the `[asset]` values of those that do not change over time.
    """

    open: Tensor
    high: Tensor
    low: Tensor
    close: Tensor
    live: Tensor
    volume: Tensor | None
    spread: Tensor | None
    funding: Tensor | None
    borrow: Tensor | None
    delisted: Tensor | None
    members: Tensor | None

    def __init__(self, bars: Bars, account: AccountConfig, device: torch.device) -> None:
        self.bars, self.device = bars, device
        self.multiplier = np.array(per_asset("multiplier", account.multiplier, bars, 1.0))
        close = bars["close"].ffill().fillna(1.0).to_numpy()
        lacks_open = np.isnan(bars.array("open")) if "open" in bars else True
        self.has_opens = ~(bars.priced & lacks_open).any(1, keepdims=True)
        factor = bars.adjustment
        self.adjustment = np.broadcast_to(1.0, bars.priced.shape) if factor is None else factor
        self.rates = {name: self._rate(name, account) for name in RATES}
        elapsed = np.append(0.0, clock.years_between(bars.times))
        self.pays_interest = bool(self.rates["cash_rate"].any())
        self._log_cash = self.tensor((np.log1p(self.rates["cash_rate"]) * elapsed).cumsum())
        self.listed = np.maximum.accumulate(bars.priced)
        delisted = _delisted(bars, account.delist_after)
        self.revived = (delisted[:-1] & bars.priced[1:]).any(0)  # by asset; for a note alone
        members = None if bars.members.all() else bars.members
        self.known_bars = bars
        if delisted.any():
            self.known_bars = bars.with_fields({MEMBER: bars.members & ~delisted})
        self.investable = self.known_bars.investable
        self._cache: dict[Any, Any] = {}
        found = {
            **self._prices(close),
            "live": bars.priced & ~_halted(bars),
            "volume": self._volume(account),
            "spread": self._series("spread", account, low=0.0, high=1.0),
            "funding": self._funding(account),
            "borrow": self._series("borrow_rate", account, low=0.0, high=math.inf),
            "delisted": delisted if delisted.any() else None,
            "members": members,
        }
        tables, self.constants = {}, {}
        for name, values in found.items():
            kind = bool if name in ("delisted", "members") else float
            tables[name] = np.empty((0, len(bars.assets)), kind)
            if values is not None and values.ndim == 1:
                self.constants[name] = values
            elif values is not None:
                values = tables[name] = np.require(values, requirements=["C", "W"])
            # The arrays own the memory, which a tensor gives up when it is sent to a worker.
            tensor = None if values is None else torch.from_numpy(values).to(device)
            setattr(self, name, None if tensor is None else tensor.expand(len(bars), -1))
        self.tradable = self.live if self.members is None else self.live & self.members
        schedule = np.zeros((0 if members is None else len(bars), 3 * len(bars.assets)), np.int8)
        if members is not None:
            schedule[:, : len(bars.assets)][~members] = Reason.UNIVERSE
        accrual = self._accrual(account, elapsed)
        for name in "lots", "payout", "ticks":  # see `make_ledger`
            tables[name] = np.empty((0, len(bars.assets)))
        self.tables = MarketTables(**tables, schedule=schedule, accrual=accrual)

    def tensor(self, values: object) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def cash_return(self, start: Tensor, end: Tensor) -> Tensor:
        """What cash earns from the close of each row in `start` to that of its row in `end`."""
        return (self._log_cash[end] - self._log_cash[start]).expm1()

    def interest(self, name: str, rows: slice) -> np.ndarray:
        """Return what 1 earns at one of the `rates`, from each close of `rows` to the next."""
        return (1 + self.rates[name][rows][1:]) ** clock.years_between(self.bars.times[rows]) - 1

    def cached(self, compute: Callable[..., np.ndarray], *options: Any) -> Tensor:
        """Return `compute(bars, *options)` as a tensor, which all envs on this market share."""
        if (key := (compute, *options)) not in self._cache:
            self._cache[key] = self.tensor(compute(self.known_bars, *options))
        return self._cache[key]

    def _rate(self, option: str, account: AccountConfig) -> np.ndarray:
        """Return the yearly rate from each previous close, of a number or of a series."""
        bars, value = self.bars, getattr(account, option)
        if value is None:
            return (self._rate("cash_rate", account) + LOAN_SPREAD).clip(min=0)
        if not isinstance(value, str):
            return np.full(len(bars), value)
        if value not in bars:
            hint = suggest(value, bars.fields)
            raise OptionError(option, f"={value} is not a number or a column of the data. {hint}")
        unlagged = bars.unlagged(value)
        table = bars[value] if unlagged is None else pd.DataFrame(unlagged)
        if (table.max(axis="columns") > table.min(axis="columns")).any():
            raise OptionError(option, f"={value} differs between assets. Give it in data.series.")
        rates = table.max(axis="columns").ffill().to_numpy()
        if unlagged is not None:
            rates = _until_next_close(rates[:, None], bars)[:, 0]
        if unit := unit_in(value):
            rates = rates * unit
        elif (account.rate_unit or _rate_unit(option, value, bars.array(value))) == "percent":
            rates = rates / 100
        if (bad := ~(np.abs(rates) < 1)).any():
            found, time = rates[bad.argmax()], bars.label(int(bad.argmax()))
            problem = (
                f"has no value at {time}. Give it earlier values, or set data.start"
                if np.isnan(found)
                else f"is {found:,.0%} a year at {time}. Correct that series, or env.rate_unit"
            )
            raise OptionError(option, f"={value} {problem}.")
        return np.append(0.0, rates[:-1])

    def _prices(self, close: np.ndarray) -> dict[str, np.ndarray]:
        """Return the open, high, low and close of one contract."""
        bars = self.bars
        prices = dict.fromkeys(("open", "high", "low"), scaled := close * self.multiplier)
        if self.has_opens.any() and "open" in bars:
            has_open = bars.priced & self.has_opens
            opening = np.where(has_open, bars.array("open"), close)
            prices["open"] = opening * self.multiplier
            for name, extreme in ("high", np.fmax), ("low", np.fmin):
                given = np.where(has_open, bars.array(name), close) if name in bars else close
                prices[name] = extreme(given, extreme(opening, close)) * self.multiplier
        return prices | {"close": scaled}

    def _accrual(self, account: AccountConfig, elapsed: np.ndarray) -> np.ndarray:
        """Return the `accrual` of `MarketTables`, given the years since each previous close."""
        rates = [self.rates[name][:, None] for name in RATES]
        has_fees = account.borrow_rate or account.funding_rate or account.roll_cost
        if not (has_fees or np.any(rates)):
            return np.empty((0, 8))
        during = np.minimum(elapsed, self.bars.bar_size / clock.YEAR) * self.has_opens[:, 0]
        years = np.stack([elapsed - during, during], 1)
        return np.stack([years, *((1 + rate) ** years - 1 for rate in rates)], 2).reshape(-1, 8)

    def _volume(self, account: AccountConfig) -> np.ndarray | None:
        if not (account.impact or account.max_volume_share):
            return None
        bars = self.bars
        volume = bars.array("volume") if "volume" in bars else np.zeros(bars.priced.shape)
        if (lacking := ~(volume > 0).any(0) & bars.priced.any(0)).any():
            raise OptionError(
                "impact" if account.impact else "max_volume_share",
                f" needs volume, and the data has none for {bars.assets[lacking.argmax()]}. "
                "Add a volume column, or drop this cost and use env.spread.",
            )
        return np.nan_to_num(volume).clip(min=0) / self.multiplier

    def _funding(self, account: AccountConfig) -> np.ndarray | None:
        """Return the yearly rate from each close to the next."""
        name = account.funding_rate
        rates = self._series("funding_rate", account, low=-1.0, high=1.0)
        if (paid := self.bars.unlagged(f"{name}{YEARLY}")) is None:
            values = self.bars.unlagged(str(name))
            if not account.funding_hours and values is not None and self.bars.bar_size >= clock.DAY:
                raise OptionError(
                    "funding_hours",
                    f" is needed, since the file of {name} does not show how often it is paid. "
                    "Set it to 24 for a day's sum, or to 8 for the rate of each payment.",
                )
            per_year = clock.YEAR / pd.Timedelta(hours=account.funding_hours or 8)
            return None if rates is None else rates * per_year
        if account.funding_hours not in (None, 8):
            raise OptionError(
                "funding_hours", f" has no effect: the times of {name} give it. Drop it."
            )
        paid = _until_next_close(pd.DataFrame(paid).ffill().to_numpy(), self.bars)
        return np.nan_to_num(paid) * (unit_in(str(name)) or 1.0)

    def _series(
        self, option: str, account: AccountConfig, *, low: float, high: float
    ) -> np.ndarray | None:
        """Return an option by asset, or by time too if it names a column. None if it is off."""
        bars, value = self.bars, getattr(account, option)
        if not isinstance(value, str):
            return np.array(per_asset(option, value, bars), dtype=float) if value else None
        values = bars[value].ffill().to_numpy()
        if (unlagged := bars.unlagged(value)) is not None:
            values = pd.DataFrame(unlagged).ffill().to_numpy()
            if option == "funding_rate":
                values = _funding_throughout(_until_next_close(values, bars), account, bars)
        values = values * (unit_in(value) or 1.0)
        known = np.abs(values[bars.priced & ~np.isnan(values)])
        if len(known) and np.median(known) < high:
            account.check_plausible(option, float(np.median(known)))
        if (bad := bars.priced & ~((values >= low) & (values < high))).any():
            time, asset = np.argwhere(bad)[0]
            if np.isnan(values[time, asset]):
                raise OptionError(
                    option,
                    f"={value} has no value for {bars.assets[asset]} at {bars.label(time)}. Give "
                    "it earlier values, or start later with data.start.",
                )
            raise OptionError(
                option,
                f"={value} should be a fraction from {low:g} to {high:g}, but is "
                f"{values[time, asset]:g} for {bars.assets[asset]} at {bars.label(time)}. "
                "Correct that column.",
            )
        return np.nan_to_num(values)


def _delisted(bars: Bars, after: int) -> np.ndarray:
    """`[time, asset]`: assets that have had no price for `after` bars."""
    if bars.priced.all():
        return ~bars.priced
    rows = np.arange(len(bars))[:, None]
    last_priced = np.maximum.accumulate(np.where(bars.priced, rows, -1))
    delisted = (last_priced >= 0) & (rows - last_priced >= after)
    if delisted.any() and bars.bar_size < clock.DAY:
        delisted &= ~_shut(bars, last_priced)
        delisted = np.maximum.accumulate(np.where(delisted, rows, -1)) > last_priced
    return delisted


def _halted(bars: Bars) -> np.ndarray:
    """`[time, asset]`: bars that repeat the last close with no volume, in assets that have some."""
    if "volume" not in bars or not (halted := bars.array("volume") == 0).any():
        return np.zeros(bars.priced.shape, dtype=bool)
    last = bars["close"].ffill().shift().to_numpy()
    is_stale = np.abs(bars.array("close") - last) <= 1e-9 * last
    return halted & is_stale & (bars.array("volume") > 0).any(0)


def _shut(bars: Bars, last_priced: np.ndarray) -> np.ndarray:
    """`[time, asset]`: gaps that may be no more than the hours and holidays of an asset's market.

    An asset keeps its own hours if, within the last week, others have had a bar at a time of day at
    which it never had one, or on a Saturday when it never had.
    """
    times, priced = bars.times, pd.DataFrame(bars.priced)
    known = priced.groupby(np.asarray(times - times.normalize())).cummax().to_numpy()
    is_saturday = (times.day_of_week == 5)[:, None]
    known = known & (np.maximum.accumulate(bars.priced & is_saturday) | ~is_saturday)
    latest = np.maximum.accumulate(
        np.where(~known & (last_priced >= 0), np.arange(len(bars))[:, None], -1)
    )
    stamps = times.to_numpy()
    own_hours = (latest >= 0) & (stamps[:, None] - stamps[latest] <= np.timedelta64(7, "D"))
    return own_hours & (stamps[:, None] - stamps[last_priced] <= _LONGEST_CLOSURE)


def _rate_unit(option: str, name: str, values: np.ndarray) -> str:
    """Tell whether a series of yearly rates is in percent, and refuse one that could be either."""
    values = np.unique(np.abs(values[~np.isnan(values)]))
    if (peak := values.max(initial=0.0)) >= 1:
        return "percent"
    # Low rates in percent, such as 0.03 and 0.11, have few decimals.
    is_coarse = len(values) >= 8 and np.allclose(values, values.round(2), 0, 1e-9)
    if peak >= _HIGH_RATE or (peak and (is_coarse or _IN_PERCENT.fullmatch(name))):
        raise OptionError(
            option,
            f"={name} reaches {peak:g}, which could be {peak:g}% or {100 * peak:g}% a year. Set "
            "env.rate_unit=percent for the first, or env.rate_unit=fraction for the second.",
        )
    if 0 < peak < _LEAST_YEARLY_RATE:
        raise OptionError(
            option,
            f"={name} never exceeds {peak:.3%}, as a daily rate would not. Make it a yearly rate "
            "or, if it is one, set env.rate_unit=fraction.",
        )
    return "fraction"


def _funding_throughout(rates: np.ndarray, account: AccountConfig, bars: Bars) -> np.ndarray:
    """Refuse funding that starts days after an asset's prices. An asset without any pays none."""
    unknown, name = np.isnan(rates) & bars.priced, str(account.funding_rate)
    is_unfunded = np.isnan(rates).all(0)
    for asset in np.flatnonzero(unknown.any(0) & ~is_unfunded) if account.check_rates else ():
        first, last = np.flatnonzero(unknown[:, asset])[[0, -1]]
        if bars.times[last] - bars.times[first] > clock.DAY:
            raise OptionError(
                "funding_rate",
                f"={name} has no value for {bars.assets[asset]} up to {bars.label(last)}. Start "
                "later with data.start or, if none was paid before, set env.check_rates=false.",
            )
    if (is_unfunded := is_unfunded & bars.priced.any(0)).any():
        _note_no_funding(name, tuple(np.array(bars.assets)[is_unfunded]))
    return np.nan_to_num(rates)


@cache
def _note_no_funding(field: str, assets: tuple[str, ...]) -> None:
    log.warning(str(QualityIssue(f"Not in {field!r}, and so charged no funding", list(assets))))


def _until_next_close(rates: np.ndarray, bars: Bars) -> np.ndarray:
    """From the rate during each bar to the mean from its close to the next. A gap has the last."""
    share = np.minimum(bars.bar_size / clock.YEAR / clock.years_between(bars.times), 1)[:, None]
    before, during = rates[:-1], rates[1:]
    mean = during + (1 - share) * np.nan_to_num(before - during)
    return np.concatenate([mean, rates[-1:]])
