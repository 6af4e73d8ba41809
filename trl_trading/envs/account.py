"""An account's settings, and its orders."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.errors import OptionError
from trl_trading.ledger import Kind, Targets
from trl_trading.options import Count, Fraction, NonNegative, Positive, Share, checked, suggest

Rate = Annotated[float, Field(gt=-1)]
# Above these, a number was probably meant as a percentage.
_PLAUSIBLE = {"cash_rate": 0.5, "loan_rate": 0.5, "borrow_rate": 1.0, "funding_rate": 0.01}
_PLAUSIBLE |= dict.fromkeys(("fee", "sell_fee", "spread"), 0.05)
ORDER_KEYS = (keys.ORDER, keys.ORDER_REASON, keys.ORDER_STOP, keys.ORDER_TAKE)


@checked
@dataclass(frozen=True, kw_only=True)
class AccountConfig:
    """An account's cash, costs, limits and rates. All but `fee` are off by default.

    An option that takes a dict is per asset; its key "default" stands for the assets not named.
    One that takes a string reads that column of the data. Rates are yearly, except for funding.
    `docs/market-model.md` says what each does.
    """

    cash: float = 100_000.0
    holdings: dict[str, float] | None = None
    fill: Literal["next_open", "close"] = "next_open"

    fee: Fraction | dict[str, Fraction] = 0.001
    sell_fee: Fraction | dict[str, Fraction] | None = None
    min_fee: NonNegative = 0.0
    spread: Fraction | dict[str, Fraction] | str = 0.0
    impact: NonNegative = 0.0
    max_volume_share: Share | None = None

    short: bool = False
    leverage: Positive = 1.0
    maintenance_margin: Fraction = 0.0
    lot_size: Positive | dict[str, Positive] | None = None
    multiplier: Positive | dict[str, Positive] = 1.0
    min_trade: NonNegative = 0.0
    no_trade_band: Fraction = 0.0

    cash_rate: Rate = 0.0
    loan_rate: NonNegative = 0.0
    borrow_rate: NonNegative | dict[str, NonNegative] = 0.0
    funding_rate: float | dict[str, float] | str = 0.0
    funding_hours: Positive = 8.0

    delist_after: Count = 20
    delist_haircut: Annotated[float, Field(ge=0, le=1)] = 0.0

    def __post_init__(self) -> None:
        if self.cash <= 0 and not self.holdings:
            raise OptionError("cash", f"={self.cash:g} is not valid: it should be above 0.")
        if self.borrow_rate and not self.short:
            raise OptionError("borrow_rate", " is paid on shorts. Set env.short=true, or drop it.")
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


def per_asset(
    option: str, value: float | dict[str, float], assets: Sequence[str], rest: float | None = None
) -> list[float]:
    """One number per asset. `rest` stands in where a dict has no "default"."""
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
