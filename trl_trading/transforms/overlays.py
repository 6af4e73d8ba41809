"""Overlays, which change orders: limits on one asset's trading, and on the whole book.

As with all of TorchRL's inverse transforms, the last in the pipeline acts first.
"""

from abc import abstractmethod
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.data import Bars, indicators
from trl_trading.data.indicators import log_returns
from trl_trading.envs import Orders, State
from trl_trading.envs.account import info_column
from trl_trading.envs.trading import Needs
from trl_trading.errors import OptionError
from trl_trading.ledger import Reason
from trl_trading.transforms.base import TradingTransform
from trl_trading.transforms.projection import project
from trl_trading.utils.options import Natural, NonNegative, Positive, checked
from trl_trading.utils.parts import pure

Several = Annotated[int, Field(ge=2)]
_MIN_RETURNS = 20


@pure
class Overlay(TradingTransform):
    """Subclass this and write `adjust`."""

    @abstractmethod
    def adjust(self, orders: Orders, state: State) -> Orders:
        """The orders to place instead, from what is known at `state`'s close."""

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.adjust(self.env.orders(tensordict), self.env.state).write(tensordict)


def replaced(orders: Orders, where: Tensor, quantity: Tensor, why: Reason | Tensor) -> Orders:
    """Return the orders with this quantity and this reason, `where` that is true."""
    reason = torch.where(where, why, 0 if orders.reason is None else orders.reason)
    quantity = torch.where(where, quantity, orders.quantity)
    return orders._replace(quantity=quantity, reason=reason.expand_as(quantity))


@pure
@checked
class VolatilityTarget(Overlay):
    """Scale the wanted positions down to a yearly volatility of `target`; never up.

    The estimate is the volatility that those positions had over the last `bars` bars.
    """

    def __init__(self, target: Positive = 0.1, bars: Annotated[int, Field(ge=2)] = 20) -> None:
        super().__init__()
        self.target, self.bars = target, bars

    def env_needs(self) -> Needs:
        return Needs(self.bars, "VolatilityTarget's bars")

    def prepare(self) -> None:
        env = self.env
        self._require_room("returns", (self.bars, len(env.bars.assets)))
        self._returns = env.market.tensor(np.expm1(log_returns(env.bars).fillna(0.0).to_numpy()))
        self._lags = torch.arange(self.bars, device=env.device)
        self._variance = self.target**2 / env.bars.bars_per_year

    def adjust(self, orders: Orders, state: State) -> Orders:
        wanted = state.position + orders.quantity
        if not self.env.account.short:
            wanted = wanted.clamp_min(0)
        weights = state._replace(position=wanted).weights
        past = self._returns[state.bar[:, None] - self._lags] @ weights.unsqueeze(-1)
        excess = past.var(1) / self._variance
        scaled = wanted * excess.clamp_min(1).rsqrt() - state.position
        return replaced(orders, excess > 1, scaled, Reason.VOLATILITY_TARGET)


@pure
@checked
class TurnoverCap(Overlay):
    """Scale a decision's orders down so that together they trade at most `most` of equity."""

    def __init__(self, most: Positive = 0.1) -> None:
        super().__init__()
        self.most = most

    def adjust(self, orders: Orders, state: State) -> Orders:
        quantity = orders.quantity * state.tradable
        if not self.env.account.short:
            quantity = quantity.clamp_min(-state.position)
        excess = state._replace(position=quantity).weights.abs().sum(-1, keepdim=True) / self.most
        return replaced(orders, excess > 1, quantity / excess.clamp_min(1), Reason.TURNOVER_CAP)


@pure
@checked
class StopLoss(Overlay):
    """Give each position a stop at `distance` from its average price, which acts within the bar.

    Args:
        cooldown: the bars after a stop for which the asset takes no new position.
    """

    def __init__(
        self, distance: Annotated[float, Field(gt=0, lt=1)] = 0.05, cooldown: Natural = 5
    ) -> None:
        super().__init__()
        self.distance, self.cooldown = distance, cooldown

    def env_needs(self) -> Needs:
        return Needs(stops=True)

    def adjust(self, orders: Orders, state: State) -> Orders:
        assert state.stopped_at is not None
        stop = torch.full_like(orders.quantity, self.distance)
        if orders.stop is not None:
            stop = torch.where(orders.stop > 0, orders.stop.minimum(stop), stop)
        waits = (state.stopped_at >= 0) & (state.bar[:, None] - state.stopped_at < self.cooldown)
        return replaced(orders._replace(stop=stop), waits, -state.position, Reason.COOLDOWN)


@pure
class Constraint(Overlay):
    """An overlay on target weights. It leaves alone what cannot be traded or has no order.

    Attributes:
        lookback: the bars that its estimates need. `orders` refuses a shorter history.
    """

    lookback = 1

    def prepare(self) -> None:
        env = self.env
        self._bounds, self._gross = env.scheme.weight_limits(env.account, len(env.bars.assets))
        self._low, self._high = env.market.tensor(self._bounds)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        state = self.env.state
        if (idle := tensordict.get(keys.NO_ORDER, None)) is not None:
            state = state._replace(tradable=state.tradable & ~idle)
        return self.adjust(self.env.orders(tensordict), state).write(tensordict)

    def _wanted(self, orders: Orders, state: State) -> Tensor:
        """Return the weights after the orders, and after the sale of former members."""
        position = state.position + orders.quantity * state.tradable
        if not self.env.account.short:
            position = position.clamp_min(0)
        weights, members = state._replace(position=position).weights, self.env.market.members
        return weights if members is None else weights * members[state.bar]


@pure
@checked
class ExposureLimits(Constraint):
    """Move the target weights as little as possible, to meet limits on their exposures.

    Args:
        max_net: the most that long and short weights may differ by.
        max_beta: the most beta, of either sign, to the equal-weight universe.
        max_group: by column of `data.info`, the most net weight of each group in that column.
        beta_bars: the bars that betas are estimated from.
    """

    def __init__(
        self,
        max_net: NonNegative | None = None,
        max_beta: NonNegative | None = None,
        max_group: dict[str, NonNegative] | None = None,
        beta_bars: Several | None = None,
    ) -> None:
        super().__init__()
        self.max_net, self.max_beta, self.max_group = max_net, max_beta, max_group or {}
        if beta_bars and max_beta is None:
            raise OptionError("beta_bars", " goes with max_beta. Set that, or drop it.")
        if max_net is None and max_beta is None and not max_group:
            raise OptionError("max_net", ", max_beta or max_group is needed. Set one.")
        self.beta_bars = beta_bars or 252
        self.lookback = 1 if max_beta is None else self.beta_bars + 1

    def prepare(self) -> None:
        super().prepare()
        bars, market = self.env.bars, self.env.market
        rows: list[tuple[Reason, float, np.ndarray]] = []
        self._betas = None
        if self.max_beta is not None:  # its row is filled in on each bar
            rows.append((Reason.MAX_BETA, self.max_beta, np.zeros(len(bars.assets))))
            self._betas = market.cached(indicators.beta, self.beta_bars)
        if self.max_net is not None:
            rows.append((Reason.MAX_NET, self.max_net, np.ones(len(bars.assets))))
        for column, limit in self.max_group.items():
            groups = pd.get_dummies(info_column(f"max_group.{column}", column, bars))
            rows += [(Reason.MAX_GROUP, limit, each) for each in groups.to_numpy(float).T]
        reasons, limits, loadings = map(np.array, zip(*rows, strict=True))
        if not self.env.account.short and (zero := (limits == 0) & loadings.any(1)).any():
            name = Reason(reasons[zero.argmax()]).name.lower()
            raise OptionError(name, "=0 leaves a long-only account in cash. Set env.short=true.")
        self._limits = limits.astype(float)
        self._reasons, self._loadings = market.tensor(reasons), market.tensor(loadings[None])

    def adjust(self, orders: Orders, state: State) -> Orders:
        loadings, wanted = self._loadings, self._wanted(orders, state)
        if self._betas is not None:
            rest = loadings[:, 1:].expand(len(wanted), -1, -1)
            loadings = torch.cat([self._betas[state.bar].unsqueeze(1), rest], 1)
        weights, multipliers = project(
            wanted, state.tradable, loadings, self._limits, self._bounds, self._gross
        )
        # An asset's reason is the limit that pushes it most, or else the one that binds most.
        push = (multipliers.unsqueeze(-1) * (loadings.abs() + 1e-9)).abs().argmax(1)
        acts = state.tradable & multipliers.any(-1, keepdim=True)
        moved = acts & ((weights - wanted).abs() > 1e-9)
        why = torch.where(moved, self._reasons[push], 0 if orders.reason is None else orders.reason)
        return replaced(orders, acts, state.orders_for(weights), why)


@pure
@checked
class VolatilityScaling(Constraint):
    """Scale the target weights up or down to a yearly volatility, within the account's limits.

    The estimate is the volatility that those weights had over the last `volatility_bars`. Until
    there are 20 returns, the weights stay as they are.
    """

    def __init__(self, target_volatility: Positive = 0.1, volatility_bars: Several = 60) -> None:
        super().__init__()
        self.target_volatility, self.volatility_bars = target_volatility, volatility_bars
        self.lookback = volatility_bars + 1

    def env_needs(self) -> Needs:
        return Needs(volatility=self.target_volatility)

    def prepare(self) -> None:
        super().prepare()
        env = self.env
        self._require_room("returns", (self.volatility_bars, len(env.bars.assets)))
        self._returns = env.market.cached(_returns_or_zero)
        self._lags = torch.arange(self.volatility_bars, device=env.device)

    def adjust(self, orders: Orders, state: State) -> Orders:
        movable, wanted, held = state.tradable, self._wanted(orders, state), state.weights
        free, stuck = wanted * movable, wanted * ~movable
        rows = (state.bar[:, None] - self._lags).clamp_min(0)  # the first row has no return
        returns = self._returns[rows] @ torch.stack([free, held * movable, held], -1)
        count = (rows > 0).sum(-1, keepdim=True)
        variance = returns.square().sum(1) / count.clamp_min(1) * self.env.bars.bars_per_year
        own, held_free, held_all = (variance + 1e-30).split(1, -1)

        # Beside positions that cannot be traded, the others keep their share of the risk.
        idle = (stuck != 0).sum(-1, keepdim=True)
        by_count = 1 - idle / (idle + movable.sum(-1, keepdim=True)).clamp_min(1)
        share = torch.where((idle > 0) & (held_free > 1e-20), held_free / held_all, by_count)
        scale = self.target_volatility * ((share + 1e-30) / own).sqrt()

        room = (self._gross - stuck.abs().sum(-1, keepdim=True)).clamp_min(0)
        scale = scale.minimum(room / free.abs().sum(-1, keepdim=True).clamp_min(1e-30))
        weights = (free * scale).clamp(self._low, self._high)
        acts = movable & (count >= min(self.volatility_bars, _MIN_RETURNS)) & (own > 1e-20)
        return replaced(orders, acts, state.orders_for(weights), Reason.VOLATILITY_TARGET)


def _returns_or_zero(bars: Bars) -> np.ndarray:
    return np.expm1(indicators.log_returns(bars).fillna(0.0).to_numpy())
