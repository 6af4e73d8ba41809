"""An account's settings, and its orders."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.data import Bars
from trl_trading.errors import OptionError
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
# Above these, a number was probably meant as a percentage.
_PLAUSIBLE = {"cash_rate": 0.5, "loan_rate": 0.5, "borrow_rate": 1.0, "funding_rate": 0.01}
_PLAUSIBLE |= dict.fromkeys(("fee", "sell_fee", "spread"), 0.05)
_PLAUSIBLE |= {"short_rate": 0.5, "roll_cost": 0.2}
_PER_ASSET = ("fee", "sell_fee", "lot_size", "multiplier", "borrow_rate", "roll_cost")
_PER_BAR_TOO = ("spread", "funding_rate")
ORDER_KEYS = (keys.ORDER, keys.ORDER_REASON, keys.ORDER_STOP, keys.ORDER_TAKE)


@checked
@dataclass(frozen=True, kw_only=True)
class AccountConfig:
    """An account's cash, costs, limits and rates. All but `fee` are off by default.

    An option that takes a dict is per asset; its key "default" stands for the assets not named.
    A string names a column of `data.info`, or for a spread or a rate one of the data too. Rates are
    yearly, except for funding.
    `docs/market-model.md` says what each does.
    """

    cash: float = 100_000.0
    holdings: dict[str, float] | None = None
    fill: Literal["next_open", "close"] = "next_open"

    fee: Fraction | dict[str, Fraction] | Column = 0.001
    sell_fee: Fraction | dict[str, Fraction] | Column | None = None
    min_fee: NonNegative = 0.0
    spread: Fraction | dict[str, Fraction] | str = 0.0
    impact: NonNegative = 0.0
    max_volume_share: Share | None = None

    short: bool = False
    leverage: Positive = 1.0
    maintenance_margin: Fraction = 0.0
    futures: bool = False
    roll_cost: Fraction | dict[str, Fraction] | Column = 0.0
    lot_size: Positive | dict[str, Positive] | Column | None = None
    multiplier: Positive | dict[str, Positive] | Column = 1.0
    min_trade: NonNegative = 0.0
    no_trade_band: Fraction = 0.0

    cash_rate: Rate | Column = 0.0
    loan_rate: NonNegative | Column = 0.0
    short_rate: Rate | Column = 0.0
    borrow_rate: NonNegative | dict[str, NonNegative] | Column = 0.0
    funding_rate: float | dict[str, float] | str = 0.0
    funding_hours: Positive = 8.0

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
        if self.loan_rate and not self.on_margin and not self.funding_rate and self.cash >= 0:
            raise OptionError("loan_rate", " is paid on loans. Raise env.leverage, or drop it.")
        if self.funding_hours != 8 and not self.funding_rate:
            raise OptionError("funding_hours", " needs env.funding_rate. Set that, or drop it.")

    def on(self, bars: Bars) -> "AccountConfig":
        """Return these settings with each column of `bars.info` replaced by its values."""
        columns = {
            name: dict(zip(bars.assets, per_asset(name, value, bars), strict=True))
            for name in (*_PER_ASSET, *_PER_BAR_TOO)
            if isinstance(value := getattr(self, name), str)
            and (name in _PER_ASSET or (value in bars.info and value not in bars))
        }
        return replace(self, **columns) if columns else self  # type: ignore[arg-type]

    def warnings(self) -> list[str]:
        """A sentence for each rate or cost that is too large to be likely."""
        found = []
        for name, most in _PLAUSIBLE.items():
            given = getattr(self, name)
            values = given.values() if isinstance(given, dict) else [given]
            value = max((each for each in values if isinstance(each, float)), key=abs, default=0)
            if abs(value) >= most:
                found.append(
                    f"env.{name}={value:g} means {value:,.0%}. If {value:g}% was meant, write "
                    f"{value / 100:g}."
                )
        return found

    @property
    def on_margin(self) -> bool:
        """Whether the account can lose more than it has."""
        return self.short or self.leverage > 1


def info_column(option: str, name: str, bars: Bars) -> pd.Series:
    """Return the column of `bars.info` that an option names. Each priced asset needs a cell."""
    if name not in (info := bars.info):
        hint = suggest(name, info.columns) if info.shape[1] else "Give one, as in data.info=FILE."
        problem = (
            f"={name!r} is not valid: it is neither a number nor a column of data.info. {hint}"
        )
        if option.startswith("max_group"):
            problem = f" names no column of data.info. {hint}"
        raise OptionError(option, problem)
    if (lacking := info[name].isna() & np.asarray(bars.priced.any(0))).any():
        raise OptionError(
            option, f" needs the {name} of {lacking.idxmax()}, which data.info lacks. Add it."
        )
    return info[name].ffill().bfill()


def per_asset(
    option: str, value: float | dict[str, float] | str, bars: Bars, rest: float | None = None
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
        return [value] * len(assets)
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

    quantity: Tensor  # units; positive buys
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
