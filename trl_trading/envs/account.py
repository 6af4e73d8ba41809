"""An account's settings, and its orders."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.data.bars import CURRENCY
from trl_trading.data.readers.names import plain
from trl_trading.errors import OptionError, UserError
from trl_trading.ledger import Kind, Targets
from trl_trading.options import (
    Column,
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
# For each option that the data can supply: its default otherwise, and other names of its column.
_SUPPLIED: dict[str, tuple[float | None, tuple[str, ...]]] = {
    "fee": (0.001, ("commission", "cost")),
    "sell_fee": (None, ()),
    "spread": (0.0, ()),
    "roll_cost": (0.0, ()),
    "lot_size": (None, ("lot",)),
    "multiplier": (1.0, ("contractsize", "contractmultiplier", "pointvalue")),
    "funding_rate": (0.0, ("funding",)),
    "cash_rate": (None, ()),
    "loan_rate": (0.05, ()),
    "short_rate": (0.0, ()),
    "borrow_rate": (0.005, ("borrow", "borrowfee")),
}
# From these on, a number was probably meant as a percentage.
_PLAUSIBLE = dict.fromkeys(RATES, 0.5) | dict.fromkeys(("fee", "sell_fee", "spread"), 0.05)
_PLAUSIBLE |= {"borrow_rate": 1.0, "funding_rate": 0.01, "roll_cost": 0.2}
_PER_ASSET = ("fee", "sell_fee", "lot_size", "multiplier", "roll_cost")
_PER_BAR_TOO = ("spread", "funding_rate", "borrow_rate")
ORDER_KEYS = (keys.ORDER, keys.ORDER_REASON, keys.ORDER_STOP, keys.ORDER_TAKE)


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
    holdings: dict[str, float] | None = None
    fill: Literal["next_open", "close"] = "next_open"

    fee: Fraction | dict[str, Fraction] | Column | None = None
    sell_fee: Fraction | dict[str, Fraction] | Column | None = None
    min_fee: NonNegative = 0.0
    spread: Fraction | dict[str, Fraction] | str | None = None
    impact: NonNegative = 0.0
    max_volume_share: Share | None = None

    short: bool = False
    leverage: Positive = 1.0
    maintenance_margin: Fraction = 0.0
    futures: bool = False
    roll_cost: Fraction | dict[str, Fraction] | Column | None = None
    lot_size: NonNegative | dict[str, Positive] | Column | None = None
    multiplier: Positive | dict[str, Positive] | Column | None = None
    min_trade: NonNegative = 0.0
    no_trade_band: Fraction = 0.0

    cash_rate: Rate | Column | None = None
    loan_rate: NonNegative | Column | None = None
    short_rate: Rate | Column | None = None
    borrow_rate: NonNegative | dict[str, NonNegative] | Column | None = None
    funding_rate: float | dict[str, float] | str | None = None
    funding_hours: Positive = 8.0
    rate_unit: Literal["fraction", "percent"] | None = None
    check_rates: bool = True

    delist_after: Count = 20
    delist_haircut: Annotated[float, Field(ge=0, le=1)] = 0.0

    def __post_init__(self) -> None:
        if self.cash <= 0 and (self.futures or not self.holdings):
            raise OptionError("cash", f"={self.cash:g} is not valid: it should be above 0.")
        for name in "loan_rate", "short_rate", "borrow_rate":
            if getattr(self, name) and self.futures:
                raise OptionError(name, " has no effect: futures borrow nothing. Drop it.")
            if getattr(self, name) and name != "loan_rate" and not self.short:
                raise OptionError(name, " is paid on shorts. Set env.short=true, or drop it.")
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
        found = {name: getattr(self, name) for name in _SUPPLIED}
        for name, (default, _) in _SUPPLIED.items():
            if found[name] is None and self._pays(name, found):
                found[name] = _supplied_column(name, bars) or default
            elif found[name] is None:
                found[name] = 0.0
        if self.loan_rate is None and found["loan_rate"] == _SUPPLIED["loan_rate"][0]:
            if isinstance(cash := found["cash_rate"], str):
                found["loan_rate"] = None
            elif cash is not None:
                found["loan_rate"] = max(cash + LOAN_SPREAD, 0.0)
        for name in (*_PER_ASSET, *_PER_BAR_TOO):
            if isinstance(value := found[name], str) and (name in _PER_ASSET or value not in bars):
                found[name] = dict(zip(bars.assets, per_asset(name, value, bars), strict=True))
        found["cash_rate"] = found["cash_rate"] or 0.0
        settled = replace(self, **found)
        settled._check_in_force(bars)
        return settled

    def _pays(self, name: str, found: dict[str, Any]) -> bool:
        """Whether the option `name` applies to this account."""
        if name == "loan_rate":
            may_borrow = self.on_margin or self.cash < 0 or found["funding_rate"]
            return bool(may_borrow) and not self.futures
        if name in ("short_rate", "borrow_rate"):
            return self.short and not self.futures
        return self.futures or name != "roll_cost"

    def _check_in_force(self, bars: Bars) -> None:
        if self.loan_rate and not self._pays("loan_rate", vars(self)):
            raise OptionError("loan_rate", " is paid on loans. Raise env.leverage, or drop it.")
        if self.funding_hours != 8 and not self.funding_rate:
            raise OptionError("funding_hours", " needs env.funding_rate. Set that, or drop it.")
        if self.rate_unit and not any(isinstance(getattr(self, name), str) for name in RATES):
            problem = " is that of a series, as in env.cash_rate=NAME. Name one, or drop it."
            raise OptionError("rate_unit", problem)
        for name in _PLAUSIBLE:
            given = getattr(self, name)
            for value in given.values() if isinstance(given, dict) else [given]:
                if isinstance(value, float):
                    self.check_plausible(name, value)
        if not self.futures or self.lot_size or self.holdings:
            # Only fractional futures are safe: their returns hardly depend on the exchange rate.
            require_one_currency(bars)

    def check_plausible(self, option: str, value: float) -> None:
        """Refuse a cost or a rate so high that it was probably meant as a percentage."""
        if self.check_rates and abs(value) >= _PLAUSIBLE[option]:
            raise OptionError(
                option,
                f"={value:g} means {value:,.0%}. If {value:g}% was meant, write {value / 100:g}. "
                "If not, set env.check_rates=false.",
            )

    @property
    def on_margin(self) -> bool:
        """Whether the account can lose more than it has."""
        return self.short or self.leverage > 1


def require_one_currency(bars: Bars) -> None:
    """Refuse assets in several currencies, whose prices would be added up as they are."""
    if CURRENCY not in bars.info:
        return
    currencies = bars.info[CURRENCY].loc[np.asarray(bars.priced.any(0))].dropna()
    if len(firsts := currencies.drop_duplicates()) > 1:
        said = " and ".join(f"{asset} is in {code}" for asset, code in firsts[:2].items())
        alike = ",".join(currencies.index[currencies == currencies.mode()[0]])
        raise UserError(
            f"{said}, and the account does not convert currencies. Convert the prices and delete "
            f"the column {CURRENCY}, or keep one currency with 'data.assets=[{alike}]'."
        )


def _supplied_column(option: str, bars: Bars) -> str | None:
    """Find the field, the series or the column of `bars.info` that is named after `option`."""
    names = {plain(option), *_SUPPLIED[option][1]}
    fields = [] if option in _PER_ASSET else [name for name in bars.fields if plain(name) in names]
    if option == "spread":
        # A vendor's own column may be in points or in money. One from bids and asks is a fraction.
        fields = [n for n in fields if bars.unlagged(n) is not None or _is_fraction(bars.array(n))]
    facts = [
        name
        for name in (() if option in RATES else map(str, bars.info))
        if name != "cost" and plain(re.sub(r"(?i)_bps?$", "", name)) in names
    ]
    if len(found := fields or facts) > 1:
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
    if name not in (info := bars.info):
        hint = suggest(name, info.columns) if info.shape[1] else "Give one, as in data.info=FILE."
        problem = (
            f"={name!r} is not valid: it is neither a number nor a column of data.info. {hint}"
        )
        if option in _PER_BAR_TOO:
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

    A string names a column of `bars.info`, which is in basis points if its name ends in "_bp".
    """
    assets = bars.assets
    if isinstance(value, str):
        column = info_column(option, value, bars)
        numbers = pd.to_numeric(column, errors="coerce")
        unit = 1e-4 if value.lower().endswith(("_bp", "_bps")) else 1.0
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

    def targets(self) -> Targets:
        return Targets(self.quantity, Kind.UNITS, self.reason, self.stop, self.take)

    def write(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Put the orders into a step's input, where they take the place of its action."""
        for key, value in zip(ORDER_KEYS, self, strict=True):
            if value is not None:
                tensordict.set(key, value)
        return tensordict
