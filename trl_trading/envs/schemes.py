"""Action schemes: what an action looks like, and how it becomes orders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torchrl.data import Bounded, Categorical, TensorSpec

from trl_trading.envs.account import AccountConfig, Orders, State, per_asset
from trl_trading.envs.market import Market
from trl_trading.errors import OptionError, UserError
from trl_trading.ledger import Reason
from trl_trading.ledger.types import surely_all
from trl_trading.options import Count, Positive, checked

Distances = Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], Field(min_length=1)]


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

    @abstractmethod
    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        """Check the options against the account, and return one account's action spec, `[A]`."""

    @abstractmethod
    def orders(self, action: Tensor, state: State) -> Orders:
        """Size the orders for `action` (`[B, A]`) from what is known at `state`'s close."""

    def explain(self, action: Tensor, state: State) -> Tensor | None:
        """`[B, A]` `Reason`s for the orders that the scheme itself cut; asked in back-tests."""
        return None

    def imitate(self, quantity: Tensor, state: State, spec: TensorSpec) -> Tensor:
        """The action that comes nearest to ordering `quantity`, for learning from a baseline."""
        if not isinstance(spec, Categorical):
            raise UserError(f"{type(self).__name__} has no `imitate`, so no baseline can teach it.")
        blank = torch.zeros_like(quantity, dtype=torch.int64)
        offers = [self.orders(blank + choice, state).quantity for choice in range(spec.n)]
        return (torch.stack(offers) - quantity).abs().argmin(0)

    def typical_size(self) -> float | None:
        """How large one entry of a continuous action usually is, if well below its bound."""
        return None


@checked
@dataclass
class Weights(ActionScheme):
    """The action is each asset's target fraction of equity; the rest is cash.

    Weights are clipped to `max_weight`, then scaled down together if their absolute sum is above
    `max_gross`. Both default to the account's leverage.
    """

    max_weight: Positive | dict[str, Positive] | None = None
    max_gross: Positive | None = None
    differentiable = True

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        assets = market.bars.assets
        self._gross = self.max_gross or account.leverage
        limits = per_asset("max_weight", self.max_weight or self._gross, assets, self._gross)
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
        self._can_exceed, self._in_lots = sum(limits) > self._gross, account.lot_size is not None
        return Bounded(low.float(), high.float(), dtype=torch.float32)

    def orders(self, action: Tensor, state: State) -> Orders:
        if self._in_lots:  # or a float32 weight of 0.29 would buy one lot too few
            action = _on_grid(action, 1_000_000) / 1_000_000
        return Orders(state.orders_for(self._limited(action, state)))

    def explain(self, action: Tensor, state: State) -> Tensor:
        cut = (self._limited(action, state) - action).abs() > 1e-6
        why = torch.where((action < 0) & (self._low == 0), Reason.NO_SHORT, Reason.WEIGHT_LIMIT)
        return why * cut

    def imitate(self, quantity: Tensor, state: State, spec: TensorSpec) -> Tensor:
        wanted = state._replace(position=state.position + quantity)
        return wanted.weights.clamp(self._low, self._high)

    def typical_size(self) -> float:
        return self._gross / (len(self._high) + 1)

    def _limited(self, action: Tensor, state: State) -> Tensor:
        weights = action.double().clamp(self._low, self._high)
        free: Tensor | float = self._gross
        if not surely_all(state.tradable):
            weights = weights * state.tradable
            stuck = (state.weights.abs() * ~state.tradable).sum(-1, keepdim=True)
            free = (self._gross - stuck).clamp_min(1e-12)
        elif not self._can_exceed:
            return weights
        # Not `maximum`: at a tie it halves the gradient.
        gross = weights.abs().sum(-1, keepdim=True)
        return weights * (free / torch.where(gross > free, gross, free))


@checked
@dataclass
class Shares(ActionScheme):
    """FinRL's orders: an action `a` from -1 to 1 trades `trunc(a * max_shares)` whole shares."""

    max_shares: Count = 100
    whole_shares = True

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        return Bounded(-1.0, 1.0, (len(market.bars.assets),), dtype=torch.float32)

    def orders(self, action: Tensor, state: State) -> Orders:
        return Orders(_on_grid(action.clamp(-1, 1), self.max_shares).trunc_())

    def imitate(self, quantity: Tensor, state: State, spec: TensorSpec) -> Tensor:
        return (quantity / self.max_shares).clamp(-1, 1)


@checked
@dataclass
class Positions(ActionScheme):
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

    def orders(self, action: Tensor, state: State) -> Orders:
        return Orders(state.orders_for(self._levels[action] * _equal_share(state)))


@checked
@dataclass
class Signals(ActionScheme):
    """The action is 0 to hold, 1 to buy a stake, 2 to sell one or 3 to close, per asset.

    A position grows to at most `max_stakes` stakes. `stake` is in units of the asset; by default
    it is sized at each decision so that `max_stakes` of them use the asset's whole allowance.
    """

    stake: Positive | dict[str, Positive] | None = None
    max_stakes: Count = 4

    def prepare(self, market: Market, account: AccountConfig) -> TensorSpec:
        assets = market.bars.assets
        self._leverage = account.leverage
        self._units = None
        if self.stake is not None:
            self._units = market.tensor(per_asset("stake", self.stake, assets)).double()
        return Categorical(4, (len(assets),))

    def orders(self, action: Tensor, state: State) -> Orders:
        stake = self._units
        if stake is None:
            allowance = self._leverage * _equal_share(state) * state.equity.clamp_min(0)
            stake = allowance / state.price / self.max_stakes
        most, held = stake * self.max_stakes, state.position
        buy = torch.minimum(stake, (most - held).clamp_min(0))
        sell = torch.minimum(stake, (most + held).clamp_min(0))
        return Orders(buy * (action == 1) - sell * (action == 2) - held * (action == 3))


@checked
@dataclass
class Brackets(ActionScheme):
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
                "Use data with one, or env=positions."
            )
        sides = (1.0, -1.0) if account.short else (1.0,)
        entries = [(s, stop, take) for s in sides for stop in self.stops for take in self.takes]
        self._choices = market.tensor([(0.0, 0.0, 0.0)] * 2 + entries)
        self._exposure = self.size * account.leverage
        return Categorical(len(self._choices), (len(market.bars.assets),))

    def orders(self, action: Tensor, state: State) -> Orders:
        side, stop, take = self._choices[action].unbind(-1)
        acts = (action == 1) | ((side != 0) & (side * state.position <= 0))
        quantity = state.orders_for(side * self._exposure * _equal_share(state))
        return Orders(quantity * acts, stop=stop, take=take)


def _on_grid(action: Tensor, steps: int) -> Tensor:
    """`action * steps` in float64, and whole where float32 cannot tell the action from that.

    So 0.29 of 100 is 29, where floating point says 28.999...
    """
    scaled = action.double() * steps
    whole = scaled.round()
    return torch.where((whole / steps).float() == action.float(), whole, scaled)


def _equal_share(state: State) -> Tensor:
    return 1 / state.tradable.sum(-1, keepdim=True).clamp_min(1).double()
