"""Risk overlays. They change the orders that an action stands for, so they fit every scheme.

As with all of TorchRL's inverse transforms, the last in the pipeline acts first.
"""

from abc import abstractmethod
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor

from trl_trading.data.indicators import log_returns
from trl_trading.envs import Orders, State
from trl_trading.envs.trading import Needs
from trl_trading.ledger import Reason
from trl_trading.transforms.base import TradingTransform
from trl_trading.utils.options import Natural, Positive, checked
from trl_trading.utils.parts import pure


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
