"""Action schemes: what an action looks like, and how it becomes orders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeGuard

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec

from trl_trading.data import Bars
from trl_trading.data.indicators import risk_units
from trl_trading.envs.account import AccountConfig, Orders, per_asset
from trl_trading.envs.market import Market
from trl_trading.errors import OptionError, UserError
from trl_trading.ledger import Kind, State, Targets, size_orders
from trl_trading.utils.options import ColumnName, Count, Positive, checked
from trl_trading.utils.parts import overrides, pure

Distances = Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(min_length=1)]


@pure
class ActionScheme(ABC):
    """Subclass this for a new way to trade. Each env works on a copy of its own.

    Attributes:
        differentiable: gradients pass from the orders to the action.
        whole_shares: orders are whole units, and cash goes to the largest first.
        brackets: orders can carry a stop-loss and a take-profit.
    """

    differentiable: ClassVar[bool] = False
    whole_shares: ClassVar[bool] = False
    brackets: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        vars(made)["_arguments"] = args, kwargs  # for `save_run` to put into a config
        return made

    @abstractmethod
    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        """Check the options against the account, and return one account's action spec."""

    @abstractmethod
    def orders(self, action: Tensor, state: State) -> Orders:
        """Size the orders for a batch of actions, from what is known at `state`'s close."""

    def explain(self, action: Tensor, state: State) -> Tensor | None:
        """`[B, A]` `Reason`s for the orders that the scheme itself cut; asked in back-tests."""
        return None

    def imitate(self, quantity: Tensor, state: State, spec: TensorSpec) -> Tensor:
        """The action that comes nearest to ordering `quantity`, for learning from a baseline."""
        if not isinstance(spec, Categorical) or spec.shape[1:] != quantity.shape[1:]:
            raise UserError(f"{type(self).__name__} has no `imitate`, so no baseline can teach it.")
        blank = torch.zeros_like(quantity, dtype=torch.int64)
        offers = [self.orders(blank + choice, state).quantity for choice in range(spec.n)]
        return (torch.stack(offers) - quantity).abs().argmin(0)

    def weight_limits(self, account: AccountConfig, assets: int) -> tuple[np.ndarray, float]:
        """Return `[2, A]`, each asset's lowest and highest weight, and the most gross exposure."""
        most = np.full(assets, account.leverage)
        return np.stack([-most if account.short else 0 * most, most]), account.leverage

    def typical_size(self) -> float | None:
        """How large one entry of a continuous action usually is, if well below its bound."""
        return None


@pure
class TargetScheme(ActionScheme):
    """A scheme whose actions stand for `Targets`, which the ledger sizes.

    Its decisions do not depend on the account, so a back-test can hand them all over at once.
    """

    @abstractmethod
    def targets(self, action: Tensor, tradable: Tensor, bar: Tensor) -> Targets:
        """Return what `action` asks for at the `[..., B]` rows. The others are `[..., B, A]`."""

    def orders(self, action: Tensor, state: State) -> Orders:
        targets = self.targets(action, state.tradable, state.bar)
        return Orders(
            size_orders(targets, state)[0], None, targets.stop, targets.take, targets.limit
        )


def gives_targets(scheme: ActionScheme) -> TypeGuard[TargetScheme]:
    """Whether the ledger may size the scheme's targets itself, and skip no code of the user's."""
    return isinstance(scheme, TargetScheme) and not overrides(scheme, "orders", "explain")


@pure
@checked
@dataclass
class Weights(TargetScheme):
    """The action is each asset's target fraction of equity; the rest is cash.

    Weights are clipped to `max_weight`, then scaled down together if their absolute sum is above
    `max_gross`. Both default to the account's leverage.
    """

    max_weight: Positive | dict[str, Positive] | ColumnName | None = None
    max_gross: Positive | None = None
    differentiable = True

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        self._gross = self.max_gross or account.leverage
        limits = per_asset("max_weight", self.max_weight or self._gross, market.bars, self._gross)
        for option, value in ("max_gross", self._gross), ("max_weight", max(limits)):
            if value > account.leverage:
                raise OptionError(
                    option,
                    f"={value:g} is more than env.leverage={account.leverage:g} allows. "
                    "Lower it, or raise the leverage.",
                )
        high = torch.tensor([min(limit, self._gross) for limit in limits], dtype=torch.float64)
        low = -high if account.short else torch.zeros_like(high)
        self._low, self._high = low.to(market.device), high.to(market.device)
        self._bounds, self._in_lots = np.stack([low, high]), bool(account.lot_size)
        return Bounded(low.float(), high.float(), dtype=torch.float32)

    def targets(self, action: Tensor, tradable: Tensor, bar: Tensor) -> Targets:
        if self._in_lots:  # or a float32 weight of 0.29 would buy one lot too few
            action = _on_grid(action, 1_000_000) / 1_000_000
        return Targets(action, bounds=self._bounds, max_gross=self._gross)

    def explain(self, action: Tensor, state: State) -> Tensor:
        return size_orders(self.targets(action, state.tradable, state.bar), state)[1]

    def imitate(self, quantity: Tensor, state: State, spec: TensorSpec) -> Tensor:
        wanted = state._replace(position=state.position + quantity)
        return wanted.weights.clamp(self._low, self._high)

    def weight_limits(self, account: AccountConfig, assets: int) -> tuple[np.ndarray, float]:
        return self._bounds, self._gross

    def typical_size(self) -> float | None:
        return self._gross / (len(self._high) + 1)


@pure
@checked
@dataclass
class Risk(Weights):
    """The action, from -1 to 1, is a position in units of the asset's own trailing volatility.

    An action `a` asks for the weight `a * position_volatility / volatility / assets`, where
    `assets` counts those that can be held and have a volatility. The limits of `Weights` apply.

    Attributes:
        position_volatility: the yearly volatility that an action of 1 gives an asset's equal share
            of equity.
        volatility_bars: the span of the exponential average that estimates volatility.
    """

    position_volatility: Positive = 0.2
    volatility_bars: Annotated[int, Field(ge=2)] = 60

    @property
    def lookback(self) -> int:
        return self.volatility_bars + 1

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        super().prepare(market, account)
        self._unit = self.position_volatility * market.cached(risk_units, self.volatility_bars)
        self._least = -1.0 if account.short else 0.0
        return Bounded(self._least, 1.0, (len(market.bars.assets),), dtype=torch.float32)

    def targets(self, action: Tensor, tradable: Tensor, bar: Tensor) -> Targets:
        return super().targets(action.clamp(-1, 1) * self._unit[bar], tradable, bar)

    def imitate(self, quantity: Tensor, state: State, spec: TensorSpec) -> Tensor:
        unit = self._unit[state.bar]
        weights = super().imitate(quantity, state, spec)
        return (weights / unit.where(unit > 0, torch.inf)).clamp(self._least, 1)

    def typical_size(self) -> float | None:
        return None


@pure
@checked
@dataclass
class Shares(TargetScheme):
    """FinRL's orders: an action `a` from -1 to 1 trades `trunc(a * max_shares)` whole shares."""

    max_shares: Count = 100
    whole_shares = True

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        self._share = _units_per_share(market)
        return Bounded(-1.0, 1.0, (len(market.bars.assets),), dtype=torch.float32)

    def targets(self, action: Tensor, tradable: Tensor, bar: Tensor) -> Targets:
        shares = _on_grid(action.clamp(-1, 1), self.max_shares).trunc_()
        return Targets(shares if self._share is None else shares * self._share[bar], Kind.UNITS)

    def imitate(self, quantity: Tensor, state: State, spec: TensorSpec) -> Tensor:
        shares = quantity if self._share is None else quantity / self._share[state.bar]
        return (shares / self.max_shares).clamp(-1, 1)


@pure
@checked
@dataclass
class Positions(TargetScheme):
    """The action picks one of `levels` per asset, as a fraction of that asset's allowance.

    The allowance is an equal share of equity times leverage. The levels default to flat and long,
    and short too where the account allows it.
    """

    levels: (
        Annotated[tuple[Annotated[float, Field(ge=-1, le=1)], ...], Field(min_length=2)] | None
    ) = None

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        levels = self.levels or ((-1.0, 0.0, 1.0) if account.short else (0.0, 1.0))
        if (min(levels) < 0) != account.short:
            raise OptionError(
                "levels",
                f"={list(levels)} does not go with env.short={str(account.short).lower()}. "
                "Have a negative level exactly when shorts are allowed.",
            )
        self._levels = market.tensor(levels).double() * account.leverage
        return Categorical(len(levels), (len(market.bars.assets),))

    def targets(self, action: Tensor, tradable: Tensor, bar: Tensor) -> Targets:
        return Targets(self._levels[action] * _equal_share(tradable))


@pure
@checked
@dataclass
class Signals(TargetScheme):
    """The action is 0 to hold, 1 to buy a stake, 2 to sell one or 3 to close, per asset.

    A position grows to at most `max_stakes` stakes. `stake` is in real shares; by default
    it is sized at each decision so that `max_stakes` of them use the asset's whole allowance.
    """

    stake: Positive | dict[str, Positive] | ColumnName | None = None
    max_stakes: Count = 4

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        assets = market.bars.assets
        self._leverage = account.leverage
        self._units, self._share = None, _units_per_share(market)
        if self.stake is not None:
            self._units = market.tensor(per_asset("stake", self.stake, market.bars)).double()
        stake = Kind.STAKE if self.stake is None else Kind.UNIT_STAKE
        self._kinds = market.tensor(np.array([Kind.HOLD, stake, stake, Kind.WEIGHT], np.int8))
        self._sides = market.tensor([0.0, 1.0, -1.0, 0.0])
        return Categorical(4, (len(assets),))

    def targets(self, action: Tensor, tradable: Tensor, bar: Tensor) -> Targets:
        if self._units is None:
            most = self._leverage * _equal_share(tradable)
        else:
            most = self._units * self.max_stakes * (1 if self._share is None else self._share[bar])
        choice = action.long()
        return Targets(self._sides[choice] * most, self._kinds[choice], stakes=self.max_stakes)


@pure
@checked
@dataclass
class Brackets(TargetScheme):
    """The action is 0 to hold, 1 to close, or an entry with a stop-loss and a take-profit.

    Entries count from 2 through every take for every stop, long and then short. One uses `size`
    of the asset's allowance, reverses an opposite position, and leaves a like one as it is. Stops
    and takes are fractions of the price at which the entry fills.
    """

    stops: Distances = (0.01, 0.03)
    takes: Distances = (0.02, 0.06)
    size: Annotated[float, Field(gt=0, le=1)] = 1.0
    brackets = True

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        lacking = [name for name in ("open", "high", "low") if name not in market.bars]
        if lacking or market.has_opens.mean() < 0.5:
            what = f"no {lacking[0]} column" if lacking else "an asset with no open"
            raise UserError(
                f"env=brackets triggers within a bar, but the data has {what}. "
                "Add the missing prices, or use env=positions."
            )
        sides = (1.0, -1.0) if account.short else (1.0,)
        entries = [(s, stop, take) for s in sides for stop in self.stops for take in self.takes]
        self._choices = market.tensor([(0.0, 0.0, 0.0)] * 2 + entries)
        self._kinds = market.tensor([Kind.HOLD, Kind.WEIGHT] + [Kind.ENTRY] * len(entries)).to(
            torch.int8
        )
        self._exposure = self.size * account.leverage
        return Categorical(len(self._choices), (len(market.bars.assets),))

    def targets(self, action: Tensor, tradable: Tensor, bar: Tensor) -> Targets:
        side, stop, take = self._choices[action].unbind(-1)
        weights = side * self._exposure * _equal_share(tradable)
        return Targets(weights, self._kinds[action], stop=stop, take=take)


def _on_grid(action: Tensor, steps: int) -> Tensor:
    """`action * steps` in float64, and whole where float32 cannot tell the action from that.

    So 0.29 of 100 is 29, where floating point says 28.999...
    """
    scaled = action.double() * steps
    whole = scaled.round()
    return torch.where((whole / steps).float() == action.float(), whole, scaled)


def _units_per_share(market: Market) -> Tensor | None:
    """`[time, asset]`: the ledger's units in one real share; None if they are the same."""
    return None if market.bars.adjustment is None else market.cached(_inverse_adjustment)


def _inverse_adjustment(bars: Bars) -> np.ndarray:
    assert bars.adjustment is not None
    return 1 / bars.adjustment


def _equal_share(tradable: Tensor) -> Tensor:
    return tradable.sum(-1, keepdim=True, dtype=torch.float64).clamp_min_(1).reciprocal_()
