"""Rewards. A `Reward` replaces the env's own; a `Penalty` or shaping after it changes that."""

from abc import abstractmethod
from functools import reduce
from operator import or_
from typing import Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from trl_trading import keys
from trl_trading.data.indicators import log_returns, member_returns
from trl_trading.envs.market import Market
from trl_trading.envs.trading import Needs
from trl_trading.envs.transformed import pipeline
from trl_trading.errors import UserError
from trl_trading.ledger.types import equity_divisor
from trl_trading.transforms.base import TradingTransform
from trl_trading.utils.options import NonNegative, Positive, Share, Unit, checked, suggest
from trl_trading.utils.parts import is_pure, pure

# Ruin counts as keeping this fraction of equity, so that its logarithm is finite.
_RUIN = 1e-4


def growth(before: TensorDictBase, after: TensorDictBase) -> Tensor:
    """`[B, 1]`: equity after a step over equity before it; 1 for an account already ruined."""
    start, end = before.get(keys.EQUITY), after.get(keys.EQUITY)
    return (end / equity_divisor(start)).masked_fill(start <= 0, 1.0).clamp_min(_RUIN)


def excess_return(market: Market, before: TensorDictBase, after: TensorDictBase) -> Tensor:
    """`[B, 1]`: a step's simple return, less what cash earns in it."""
    gain = growth(before, after) - 1
    if not market.pays_interest:
        return gain
    return gain - market.cash_return(before.get(keys.BAR), after.get(keys.BAR)).unsqueeze(-1)


def _complete_done(transform: TradingTransform, after: TensorDictBase) -> None:
    """A user's own may end an episode by any of the three flags, but only "done" causes a reset."""
    if not is_pure(transform):
        flags = (after.get(k).reshape(-1, 1) for k in (keys.DONE, keys.TERMINATED, keys.TRUNCATED))
        after.set(keys.DONE, reduce(or_, flags))


@pure
@checked
class Reward(TradingTransform):
    """Subclass this and write `reward`. Learning works best on rewards of about 1."""

    def __init__(self, scale: Positive = 100.0) -> None:
        super().__init__()
        self.scale = scale

    @abstractmethod
    def reward(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        """`[B, 1]`: the reward for the step from `before` to `after`, which `scale` multiplies."""

    def prepare(self) -> None:
        transforms = pipeline(self.container)
        for earlier in transforms[: transforms.index(self)]:
            if isinstance(earlier, Reward | Penalty | PotentialShaping):
                raise UserError(
                    f"{type(self).__name__} would discard the reward of {type(earlier).__name__}, "
                    "which comes before it. Swap the reward with transforms.reward._target_=..., "
                    "and keep penalties after it."
                )

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        reward = (self.scale * self.reward(tensordict, next_tensordict)).float()
        _complete_done(self, next_tensordict)
        return next_tensordict.set(keys.REWARD, reward if reward.ndim == 2 else reward[:, None])


@pure
class LogReturn(Reward):
    """The log return on equity. An episode's rewards add up to its log growth, times `scale`."""

    def reward(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        return growth(before, after).log()


@pure
class Profit(Reward):
    """The change in equity, in the account's currency."""

    def reward(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        return after.get(keys.EQUITY) - before.get(keys.EQUITY)


@pure
@checked
class ExcessReturn(Reward):
    """The log return above that of `asset`, or by default of all assets equally, without costs."""

    def __init__(self, scale: Positive = 100.0, asset: str | None = None) -> None:
        super().__init__(scale)
        self.asset = asset

    def prepare(self) -> None:
        super().prepare()
        bars = self.env.bars
        if self.asset is not None and self.asset not in bars.assets:
            hint = suggest(self.asset, bars.assets)
            raise UserError(f"ExcessReturn's asset {self.asset!r} is not in the data. {hint}")
        returns = member_returns(bars)
        if self.asset:
            returns = log_returns(bars)[[self.asset]].apply(np.expm1)
        baseline = returns.mean(axis="columns").fillna(0.0)
        self._level = self.env.market.tensor(np.log1p(baseline.to_numpy()).cumsum()[:, None])

    def reward(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        baseline = self._level[after.get(keys.BAR)] - self._level[before.get(keys.BAR)]
        return growth(before, after).log() - baseline


@pure
@checked
class MeanVariance(Reward):
    """`r - risk_aversion / 2 * r**2`, for the step's simple return `r`."""

    def __init__(self, scale: Positive = 100.0, risk_aversion: NonNegative = 1.0) -> None:
        super().__init__(scale)
        self.risk_aversion = risk_aversion

    def reward(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        gain = growth(before, after) - 1
        return gain - self.risk_aversion / 2 * gain**2


@pure
class _Remembers(TradingTransform):
    """Carries `[B, width]` numbers from step to step, in an entry that the policy does not see."""

    key: str
    width: int

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._declare(observation_spec, self.key, (self.width,), torch.float64)

    def transform_state_spec(self, state_spec: Composite) -> Composite:
        return self._declare(state_spec, self.key, (self.width,), torch.float64)


@pure
@checked
class DifferentialSharpe(Reward, _Remembers):
    """Moody and Saffell's reward: how much the return above cash moves a running Sharpe ratio.

    Args:
        rate: the weight of each new return in the running moments.
        deviation: the deviation of a step's return that is assumed at an episode's start.
    """

    key, width = "sharpe_moments", 2

    def __init__(
        self, scale: Positive = 1.0, rate: Share = 0.01, deviation: Positive = 0.01
    ) -> None:
        super().__init__(scale)
        self.rate, self.deviation = rate, deviation

    def reward(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        gain, moments = excess_return(self.env.market, before, after), before.get(self.key)
        news = torch.cat([gain, gain**2], -1) - moments
        after.set(self.key, moments + self.rate * news)
        (mean, square), (new_mean, new_square) = moments.split(1, -1), news.split(1, -1)
        # Without a floor, the first trade after a long stay in cash would earn or lose millions.
        variance = (square - mean**2).clamp_min((self.deviation / 10) ** 2)
        return (square * new_mean - mean * new_square / 2) / variance**1.5

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        zero = torch.zeros_like(fresh.get(keys.EQUITY))
        return fresh.set(self.key, torch.cat([zero, zero + self.deviation**2], -1))


@pure
@checked
class Penalty(TradingTransform):
    """Subclass this and write `penalty`. The reward loses `weight` times it."""

    def __init__(self, weight: Positive = 1.0) -> None:
        super().__init__()
        self.weight = weight

    @abstractmethod
    def penalty(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        """`[B, 1]`, for the step from `before` to `after`."""

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        cost = self.weight * self.penalty(tensordict, next_tensordict).reshape(-1, 1)
        _complete_done(self, next_tensordict)
        return next_tensordict.set(keys.REWARD, next_tensordict.get(keys.REWARD) - cost.float())


@pure
class DrawdownPenalty(Penalty):
    """The fraction by which equity is below its peak."""

    def penalty(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        state = self.env.state
        return (1 - state.equity / state.peak).clamp_max(1)


@pure
class TurnoverPenalty(Penalty):
    """The value of the step's net change of positions, as a fraction of equity before it."""

    def penalty(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        change = after.get(keys.POSITION) - before.get(keys.POSITION)
        value = (change.abs() * self.env.market.close[before.get(keys.BAR)]).sum(-1, keepdim=True)
        return value / equity_divisor(before.get(keys.EQUITY))


@pure
@checked
class LowCashPenalty(Penalty):
    """How far cash is below `min_cash`, both as fractions of equity."""

    def __init__(self, weight: Positive = 1.0, min_cash: Unit = 0.1) -> None:
        super().__init__(weight)
        self.min_cash = min_cash

    def penalty(self, before: TensorDictBase, after: TensorDictBase) -> Tensor:
        cash = 1 - self.env.state.weights.sum(-1, keepdim=True)
        return (self.min_cash - cash).clamp(0, 1 + self.env.account.leverage)


@pure
@checked
class PotentialShaping(_Remembers):
    """Adds `gamma * potential(after) - potential(before)`, with 0 for a terminated account.

    That leaves the best policy unchanged, provided `gamma` is the loss's own.

    Args:
        of: the potential is `weight` times the unrealised profit or the gross exposure, as a
            fraction of equity. Override `potential` for another.
    """

    key, width = "potential", 1

    def __init__(
        self,
        gamma: Unit,
        weight: float = 1.0,
        of: Literal["open_profit", "exposure"] = "open_profit",
    ) -> None:
        super().__init__()
        self.gamma, self.weight, self.of = gamma, weight, of

    def env_needs(self) -> Needs:
        return Needs(stops=self.of == "open_profit")  # entry prices are kept along with stops

    def potential(self) -> Tensor:
        """`[B, 1]`, of `self.env.state`."""
        state = self.env.state
        if self.of == "exposure" or state.entry is None:
            return state.weights.abs().sum(-1, keepdim=True)
        return (state.weights * (1 - state.entry / state.price)).sum(-1, keepdim=True)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        after = self.weight * self.potential() * ~next_tensordict.get(keys.TERMINATED)
        shaping = self.gamma * after - tensordict.get(self.key)
        next_tensordict.set(keys.REWARD, next_tensordict.get(keys.REWARD) + shaping.float())
        return next_tensordict.set(self.key, after)

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        return fresh.set(self.key, self.weight * self.potential())
