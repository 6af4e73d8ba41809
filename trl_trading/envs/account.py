"""An account's settings, and its orders."""

# ruff: noqa: RUF009

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, cast

import numpy as np
import pandas as pd
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.data.currencies import require_one_currency
from trl_trading.data.readers.names import plain
from trl_trading.errors import OptionError
from trl_trading.ledger import Kind, Targets
from trl_trading.utils.options import (
    ColumnName,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Share,
    checked,
    suggest,
)

Rate = Annotated[float, Field(gt=-1)]
RATES = ("cash_rate", "loan_rate", "short_rate")
LOAN_SPREAD = 0.015  # what a loan costs above the cash rate, by default
_USUAL_LOAN_RATE = 0.05  # without a cash rate
_UNIT = re.compile(r"(?i)(?:[_ ([]+|(?=%))(bps?|pct|percent|%)[)\]]?$")
ORDER_KEYS = (keys.ORDER, keys.ORDER_REASON, keys.ORDER_STOP, keys.ORDER_TAKE, keys.ORDER_LIMIT)


class Setting(NamedTuple):
    """What the rest of the package knows of a field of `AccountConfig`.

    Attributes:
        says: how the list of costs in force states it, if it is listed there.
        is_market: whether the market sets it, so that accounts can be compared only if they agree.
        per_trade: whether slower trading would save it.
        supplied_by: what in the data can give it: a value by "asset", by "bar" too, or a "series".
        columns: other names of the column that gives it.
        usual: its value if it is None, and no column gives it.
        percent_from: from this value on, it was probably meant as a percentage.
        applies: whether it applies to an account.
    """

    says: str = ""
    is_market: bool = True
    per_trade: bool = False
    supplied_by: Literal["asset", "bar", "series"] | None = None
    columns: tuple[str, ...] = ()
    usual: float | None = 0.0
    percent_from: float = math.inf
    applies: Callable[["AccountConfig"], object] = lambda account: True


def _setting(default: Any = None, says: str = "", **more: Any) -> Any:
    return field(default=default, metadata={"setting": Setting(says, **more)})


_fee = partial(_setting, None, per_trade=True, supplied_by="asset", percent_from=0.05)
_rate = partial(_setting, None, supplied_by="series", percent_from=0.5)
_size = partial(_setting, None, is_market=False, supplied_by="asset")


def _sells_shares_short(account: "AccountConfig") -> bool:
    return account.short and not account.futures


def _has_limits(account: "AccountConfig") -> bool:
    return account.order_type == "limit"


def _may_borrow(account: "AccountConfig") -> bool:
    may_overdraw = account.on_margin or account.cash < 0 or account.funding_rate
    return bool(may_overdraw) and not account.futures


@checked
@dataclass(frozen=True, kw_only=True)
class AccountConfig:
    """An account's cash, costs, limits and rates.

    An option that takes a dict is per asset; its key "default" stands for the assets not named.
    A string names a column of `data.info`, or for a spread or a rate one of the data too. An option
    that is None takes the column of its own name, or else its default. Rates are yearly, except for
    funding. `docs/market-model.md` says what each does.
    """

    cash: float = 100_000.0
    currency: Annotated[str, Field(min_length=3, max_length=5)] | None = None
    holdings: dict[str, float] | None = None
    fill: Literal["next_open", "close"] = _setting("next_open")
    order_type: Literal["market", "limit"] = "market"
    limit_offset: Fraction = _setting(0.0, is_market=False, percent_from=0.2)
    maker_fee: Annotated[float, Field(gt=-1, lt=1)] | None = _setting(
        says="on resting orders a fee of {} instead",
        per_trade=True,
        usual=None,
        percent_from=0.05,
        applies=_has_limits,
    )
    tick_size: NonNegative | dict[str, Positive] | ColumnName | None = _size(
        columns=("tick", "mintick"), usual=None, applies=_has_limits
    )

    fee: Fraction | dict[str, Fraction] | ColumnName | None = _fee(
        "a fee of {} on each side", columns=("commission", "cost"), usual=0.001
    )
    sell_fee: Fraction | dict[str, Fraction] | ColumnName | None = _fee(
        "on sales a fee of {} instead", usual=None
    )
    min_fee: NonNegative = _setting(0.0, "a fee of at least {}", per_trade=True)
    spread: Fraction | dict[str, Fraction] | str | None = _fee("a spread of {}", supplied_by="bar")
    impact: NonNegative = _setting(0.0, "impact of {} at a bar's whole volume", per_trade=True)
    max_volume_share: Share | None = _setting()

    short: bool = False
    leverage: Positive = 1.0
    maintenance_margin: Fraction = 0.0
    futures: bool = False
    roll_cost: Fraction | dict[str, Fraction] | ColumnName | None = _setting(
        says="{} a year for rolling",
        supplied_by="asset",
        percent_from=0.2,
        applies=attrgetter("futures"),
    )
    lot_size: NonNegative | dict[str, Positive] | ColumnName | None = _size(
        columns=("lot",), usual=None
    )
    multiplier: Positive | dict[str, Positive] | ColumnName | None = _size(
        columns=("contractsize", "contractmultiplier", "pointvalue"), usual=1.0
    )
    min_trade: NonNegative = 0.0
    no_trade_band: Fraction = 0.0

    cash_rate: Rate | ColumnName | None = _rate()
    loan_rate: NonNegative | ColumnName | None = _rate(usual=None, applies=_may_borrow)
    short_rate: Rate | ColumnName | None = _rate(applies=_sells_shares_short)
    borrow_rate: NonNegative | dict[str, NonNegative] | ColumnName | None = _setting(
        says="borrow fees of {} a year",
        supplied_by="bar",
        columns=("borrow", "borrowfee"),
        usual=0.005,
        percent_from=0.2,
        applies=_sells_shares_short,
    )
    funding_rate: float | dict[str, float] | str | None = _setting(
        says="funding of {} a period",
        supplied_by="bar",
        columns=("funding", "fundingrates"),
        percent_from=0.01,
    )
    funding_hours: Positive | None = _setting(usual=8.0)
    rate_unit: Literal["fraction", "percent"] | None = _setting(
        applies=lambda account: any(isinstance(getattr(account, name), str) for name in RATES)
    )
    check_rates: bool = True

    delist_after: Count = _setting(20)
    delist_haircut: Annotated[float, Field(ge=0, le=1)] = _setting(0.0, "a loss of {} on delisting")

    def __post_init__(self) -> None:
        if self.cash <= 0 and (self.futures or not self.holdings):
            raise OptionError("cash", f"={self.cash:g} is not valid: it should be above 0.")
        for name in "loan_rate", "short_rate", "borrow_rate":
            if getattr(self, name) and self.futures:
                raise OptionError(name, " has no effect: futures borrow nothing. Drop it.")
            if getattr(self, name) and name != "loan_rate" and not self.short:
                raise OptionError(name, " is paid on shorts. Set env.short=true, or drop it.")
        given = {
            "limit_offset": self.limit_offset,
            "tick_size": self.tick_size,
            "maker_fee": self.maker_fee is not None,
        }
        if not _has_limits(self) and (name := next(filter(given.get, given), "")):
            raise OptionError(name, " is for limit orders. Set env.order_type=limit, or drop it.")
        if _has_limits(self) and self.fill == "close":
            raise OptionError(
                "order_type", "=limit rests during the next bar. Drop env.fill=close."
            )
        if self.roll_cost and not self.futures:
            raise OptionError("roll_cost", " is paid on futures. Set env.futures=true, or drop it.")
        if not self.short and min((self.holdings or {}).values(), default=0) < 0:
            raise OptionError("holdings", " has a short position. Set env.short=true.")
        if self.maintenance_margin and not self.on_margin:
            raise OptionError(
                "maintenance_margin",
                " applies to a margin account. Raise env.leverage, set env.short=true, or drop it.",
            )
        if self.maintenance_margin * self.leverage >= 1:
            raise OptionError(
                "maintenance_margin",
                f"={self.maintenance_margin:g} would liquidate a full position at "
                f"env.leverage={self.leverage:g} at once. Keep it below {1 / self.leverage:g}.",
            )

    def on(self, bars: Bars) -> "AccountConfig":
        """Return the settings in force on `bars`, with defaults and `bars.info` filled in.

        `loan_rate` stays None where it follows a series of cash rates.
        """
        found: dict[str, Any] = {}
        known = vars(self) | {"on_margin": self.on_margin}
        # A loan can come from funding, so its rate is settled last.
        for name in sorted(_SUPPLIED, key=lambda name: name == "loan_rate"):
            value, setting = getattr(self, name), SETTINGS[name]
            if value is None and not setting.applies(cast(Any, SimpleNamespace(**known | found))):
                value = 0.0
            elif value is None:
                value = _supplied_column(name, bars) or setting.usual
            is_fact = setting.supplied_by == "asset" or (
                setting.supplied_by == "bar" and value not in bars.fields
            )
            if isinstance(value, str) and is_fact:
                value = dict(zip(bars.assets, per_asset(name, value, bars), strict=True))
            found[name] = value
        if found["loan_rate"] is None and not isinstance(cash := found["cash_rate"], str):
            is_set = self.cash_rate is not None
            found["loan_rate"] = max(cash + LOAN_SPREAD, 0.0) if is_set else _USUAL_LOAN_RATE
        settled = replace(self, **found)
        settled._check_in_force(bars)
        return settled

    def market_settings(self) -> dict[str, Any]:
        """Return the settings that the market makes, of those that apply to this account."""
        settings = (name for name, its in SETTINGS.items() if its.is_market and its.applies(self))
        return {name: getattr(self, name) for name in settings}

    def _check_in_force(self, bars: Bars) -> None:
        if self.loan_rate and not _may_borrow(self):
            raise OptionError("loan_rate", " is paid on loans. Raise env.leverage, or drop it.")
        if _has_limits(self) and (lacking := [n for n in ("open", "high", "low") if n not in bars]):
            problem = (
                f"=limit needs each bar's {lacking[0]}, which the data lacks. Add it, or drop that."
            )
            raise OptionError("order_type", problem)
        if _has_limits(self) and bars.exchange_rate is not None:
            raise OptionError("order_type", "=limit works in one currency alone. Drop it.")
        if self.funding_hours not in (None, 8) and not self.funding_rate:
            raise OptionError("funding_hours", " needs env.funding_rate. Set that, or drop it.")
        if self.rate_unit and not SETTINGS["rate_unit"].applies(self):
            problem = " is that of a series, as in env.cash_rate=NAME. Name one, or drop it."
            raise OptionError("rate_unit", problem)
        for name in SETTINGS:
            given = getattr(self, name)
            for value in given.values() if isinstance(given, dict) else [given]:
                if isinstance(value, float):
                    self.check_plausible(name, value)
        if not self.futures or self.lot_size or self.holdings:
            # Only fractional futures are safe: their returns hardly depend on the exchange rate.
            require_one_currency(bars)

    def check_plausible(self, option: str, value: float) -> None:
        """Refuse a cost or a rate so high that it was probably meant as a percentage."""
        if self.check_rates and abs(value) >= SETTINGS[option].percent_from:
            raise OptionError(
                option,
                f"={value:g} means {value:,.0%}. If {value:g}% was meant, write {value / 100:g}. "
                "If not, set env.check_rates=false.",
            )

    @property
    def on_margin(self) -> bool:
        """Whether the account can lose more than it has."""
        return self.short or self.leverage > 1


SETTINGS: dict[str, Setting] = {
    each.name: each.metadata["setting"] for each in fields(AccountConfig) if each.metadata
}
_SUPPLIED = [name for name, setting in SETTINGS.items() if setting.supplied_by]


def unit_in(name: str) -> float | None:
    """Return the unit that a column's name states, as `cost_bp` and `Fee (%)` do."""
    found = _UNIT.search(name)
    return found and (1e-4 if found[1].lower().startswith("bp") else 0.01)


def _bare(name: str) -> str:
    return plain(_UNIT.sub("", name))


def _supplied_column(option: str, bars: Bars) -> str | None:
    """Find the field, the series or the column of `bars.info` that is named after `option`."""
    names = {plain(option), *SETTINGS[option].columns}
    series = [name for name in bars.fields if _bare(name) in names]
    if SETTINGS[option].supplied_by == "asset":  # such a field has one value for each asset
        series = [
            name for name in series if (bars[name].nunique() <= 1).all() and _bare(name) != "cost"
        ]
    if option == "spread":
        # A vendor's own column may be in points or in money. One from bids and asks is a fraction.
        series = [
            n
            for n in series
            if bars.unlagged(n) is not None or unit_in(n) or _is_fraction(bars.array(n))
        ]
    facts = [
        name
        for name in (() if option in RATES else map(str, bars.info))
        if name != "cost" and _bare(name) in names
    ]
    if len(found := series or facts) > 1:
        problem = f" could be the column {found[0]} or {found[1]}. Name one, or give a number."
        raise OptionError(option, problem)
    return found[0] if found else None


def _is_fraction(spreads: np.ndarray) -> bool:
    """Whether spreads are small, and too finely spaced to be points or ticks."""
    quoted = spreads[spreads > 0]
    return (
        bool(len(quoted)) and quoted.max() < 1 and not np.allclose(quoted, quoted.round(2), 0, 1e-9)
    )


def info_column(option: str, name: str, bars: Bars) -> pd.Series:
    """Return the column of `bars.info` that an option names. Each priced asset needs a cell."""
    if name not in (info := bars.info) and name in bars and (bars[name].nunique() == 1).all():
        return bars[name].max()
    if name not in info:
        hint = suggest(name, info.columns) if info.shape[1] else "Give one, as in data.info=FILE."
        problem = (
            f"={name!r} is not valid: it is neither a number nor a column of data.info. {hint}"
        )
        if option in SETTINGS and SETTINGS[option].supplied_by == "bar":
            hint = suggest(name, [*bars.fields, *info])
            problem = f"={name} is not a number or a column of the data. {hint}"
        if option.startswith("max_group"):
            problem = f" names no column of data.info. {hint}"
        raise OptionError(option, problem)
    if (lacking := info[name].isna() & np.asarray(bars.priced.any(0))).any():
        raise OptionError(
            option, f" needs the {name} of {lacking.idxmax()}, which data.info lacks. Add it."
        )
    return info[name].ffill().bfill()


def per_asset(
    option: str, value: float | dict[str, float] | str | None, bars: Bars, rest: float | None = None
) -> list[float]:
    """One number per asset. `rest` stands in where a dict has no "default".

    A string names a column of `bars.info`, whose name may state its unit; see `unit_in`.
    """
    assets = bars.assets
    if isinstance(value, str):
        column = info_column(option, value, bars)
        numbers = pd.to_numeric(column, errors="coerce")
        unit = unit_in(value) or 1.0
        is_cost = option.endswith(("fee", "spread", "cost"))
        if option != "funding_rate":
            numbers = numbers.where(numbers >= 0 if is_cost or "rate" in option else numbers > 0)
        if (bad := numbers.isna() | (is_cost & (numbers * unit >= 1))).any():
            wanted = "a fraction, or basis points in a column named like cost_bp"
            raise OptionError(
                option,
                f"={value} is {column[bad].iloc[0]} for {bad.idxmax()}, but should be "
                f"{wanted if is_cost else 'a positive number'}. Correct data.info.",
            )
        return (numbers.astype(float) * unit).tolist()
    if not isinstance(value, dict):
        return [value or 0.0] * len(assets)
    if unknown := [name for name in value if name not in (*assets, "default")]:
        name = unknown[0]
        raise OptionError(option, f" names {name!r}, which the data lacks. {suggest(name, assets)}")
    default = value.get("default", rest)
    if default is not None:
        return [value.get(asset, default) for asset in assets]
    if lacking := [asset for asset in assets if asset not in value]:
        raise OptionError(option, f" has no value for {lacking[0]!r}. Add it, or a 'default'.")
    return [value[asset] for asset in assets]


class Orders(NamedTuple):
    """What accounts ask for at a close. All are `[B, A]`."""

    quantity: Tensor  # units at adjusted prices, as in `State.position`; positive buys
    reason: Tensor | None = None  # int64 `Reason`, for the trade log
    stop: Tensor | None = None  # for the position that the order opens or adds to
    take: Tensor | None = None
    limit: Tensor | None = None  # a price like `State.price`; 0 for that of `limit_offset`

    def targets(self) -> Targets:
        return Targets(
            self.quantity, Kind.UNITS, self.reason, self.stop, self.take, limit=self.limit
        )

    def write(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Put the orders into a step's input, where they take the place of its action."""
        for key, value in zip(ORDER_KEYS, self, strict=True):
            if value is not None:
                tensordict.set(key, value)
        return tensordict
