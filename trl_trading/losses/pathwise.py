"""Gradients through the ledger."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

from trl_trading import keys
from trl_trading.collectors.base import Collector, CollectorConfig, OpenLoopCollector
from trl_trading.collectors.replay_buffer import gatherable_features
from trl_trading.envs import TradingEnv
from trl_trading.envs.checks import check_finite
from trl_trading.envs.copying import deep_copy
from trl_trading.envs.market import Market
from trl_trading.envs.transformed import unwrap
from trl_trading.errors import OptionError, UserError
from trl_trading.losses.base import Algorithm, Learner, Metrics
from trl_trading.losses.batches import (
    BatchSource,
    check_batch_size,
    check_update_size,
    refuse_collector,
)
from trl_trading.policies import MLP, Networks
from trl_trading.policies.heads import DeterministicActor
from trl_trading.policies.policy import EncoderFactory
from trl_trading.transforms.rewards import excess_return, growth
from trl_trading.utils.options import Count, Positive, checked
from trl_trading.utils.process import seeded

Utility = Callable[[Tensor, Tensor], Tensor]
# Of the squared log of volatility over its target. It is about the noise in a batch's Sharpe ratio.
_VOLATILITY_WEIGHT = 0.02
_TRIAL_STEPS = 300
_EPISODES = 300  # the default budget of updates, if each takes whole episodes


@checked
@dataclass(frozen=True, kw_only=True)
class Pathwise(Algorithm):
    """Back-propagates a utility through the ledger, or through any differentiable env.

    Attributes:
        horizon: the steps that a gradient reaches back; null is a whole episode, in an env that has
            `max_steps`.
        objective: "reward" is the mean of the pipeline's reward, by default log growth. The others
            are of the accounts' simple returns, and leave the reward out. For "sharpe", those are
            the returns above the cash rate.
        risk_aversion: for "mean_variance", which is `mean - risk_aversion / 2 * variance`.
        worst_window: for "sharpe", the weight from 0 to 1 of the lowest Sharpe ratio of one
            account over the horizon. The rest of the weight is on that of all accounts together.
        volatility: for "sharpe", which is the same for any size of position: the yearly volatility
            that a small penalty draws the policy towards.
    """

    default_frames = 500_000

    lr: Positive = 5e-3
    horizon: Count | None = 16
    objective: Literal["reward", "log_growth", "sharpe", "mean_variance"] = "reward"
    risk_aversion: Positive | None = None
    worst_window: Annotated[float, Field(ge=0, le=1)] = 0.0
    volatility: Positive | None = None

    def __post_init__(self) -> None:
        if self.volatility and self.objective != "sharpe":
            raise OptionError(
                "volatility", " goes with loss.objective=sharpe. Set that, or drop it."
            )
        if self.worst_window and (self.objective != "sharpe" or self.horizon == 1):
            raise OptionError(
                "worst_window", " needs loss.objective=sharpe, and a loss.horizon of 2 or more."
            )
        if (self.risk_aversion is None) == (self.objective == "mean_variance"):
            raise OptionError(
                "risk_aversion", " goes with loss.objective=mean_variance. Set both, or neither."
            )

    def learner(self, env: EnvBase, encoder: EncoderFactory = MLP) -> Learner:
        learner = super().learner(env, encoder)
        if isinstance(learner.loss, PathwiseLoss) and isinstance(base := unwrap(env), TradingEnv):
            learner.loss.market = base.market
            if self.volatility:
                steps_per_year = base.bars.bars_per_year / base.decide_every
                learner.loss.variance = self.volatility**2 / steps_per_year
        return learner

    def steps(self, env: EnvBase) -> int:
        """Return the steps of each account in one update."""
        if steps := self.horizon or getattr(unwrap(env), "max_steps", None):
            return steps
        raise OptionError("horizon", "=null needs an env that has `max_steps`. Give a number.")

    def budget(self, env: EnvBase) -> int:
        episodes = _EPISODES * env.batch_size.numel() * self.steps(env)
        return self.default_frames if self.horizon else episodes

    def check(self, env: EnvBase) -> None:
        base = unwrap(env)
        is_market = isinstance(base, TradingEnv)
        if not (base.scheme.differentiable if is_market else _is_differentiable(base)):
            raise UserError(
                "loss=pathwise needs a gradient from the action to the reward, and this env has "
                "none. Use env=weights, or a loss such as ppo or sac."
            )
        if not is_market and (self.volatility or self.objective == "log_growth"):
            raise UserError("loss.volatility and log_growth need a trading env. Leave them out.")
        for name, spec in ("actions", env.action_spec), ("rewards", env.reward_spec):
            if not spec.dtype.is_floating_point:
                raise UserError(
                    f"loss=pathwise needs a gradient, but a transform makes the {name} whole "
                    "numbers. Remove it, or use a loss such as ppo or sac."
                )
        if is_market and base.account.order_type == "limit":
            raise UserError(
                "loss=pathwise needs a gradient, and whether a limit order fills has none. Use a "
                "loss such as ppo, or set env.order_type=limit in the back-test alone."
            )
        if is_market and base.account.lot_size:
            raise UserError(
                "loss=pathwise needs a gradient, which rounding to env.lot_size removes. Train "
                "on an env with env.lot_size=0, as `train` does by itself."
            )
        if type(self).utility is not Pathwise.utility:
            self._check_own_utility(env)

    def _check_own_utility(self, env: EnvBase) -> None:
        shape, name = (env.batch_size.numel(), self.steps(env)), f"{type(self).__name__}.utility"
        wave = torch.arange(1, 1 + shape[0] * shape[1], dtype=torch.float64, device=env.device)
        with torch.enable_grad():
            returns = 0.01 * wave.sin().view(shape).requires_grad_()
            rewards = 50 * returns.float()
            value = self.utility(rewards, returns)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise UserError(
                f"{name} must return one number that has a gradient. Compute it from its "
                "arguments with torch alone, and end with .mean()."
            )
        if self.objective != "reward":
            unset: Any = {"risk_aversion": None, "worst_window": 0.0, "volatility": None}
            plain = replace(self, objective="reward", **unset)
            if plain.utility(rewards, returns).equal(value):
                raise UserError(f"{name} takes the place of loss.objective. Leave that key out.")

    def build(self, networks: Networks) -> Learner:
        actor = DeterministicActor(networks.encoder(), reach=1.1)
        return PathwiseLearner(self, networks.policy(actor), PathwiseLoss(self.utility))

    def batches(self, env: EnvBase, learner: Any, collector: CollectorConfig) -> BatchSource:
        refuse_collector(learner, collector)
        return PathwiseBatches(env, learner)

    def utility(self, rewards: Tensor, returns: Tensor) -> Tensor:
        """Return the objective to maximise. Growth and mean-variance are in percent per step."""
        if self.objective == "reward":
            return rewards.mean()
        if self.objective == "log_growth":
            return 100 * returns.log1p().mean()
        if self.risk_aversion is not None:
            return 100 * (returns.mean() - self.risk_aversion / 2 * returns.var(correction=0))
        if not self.worst_window:
            return _sharpe(returns)
        return _sharpe(returns).lerp(_sharpe(returns, -1).min(), self.worst_window)


def _is_differentiable(env: EnvBase) -> bool:
    """Try an episode of a copy of the env, whose reward may come only at its end."""
    if not env.action_spec.dtype.is_floating_point:
        return False
    with seeded(0, env.device), torch.enable_grad():
        trial = (
            env.settings.make(0, env.device or "cpu")
            if hasattr(env, "settings")
            else deep_copy(env)
        )
        step = trial.reset()
        for _ in range(_TRIAL_STEPS):
            step[keys.ACTION] = trial.action_spec.rand().requires_grad_()
            try:
                taken, step = trial.step_and_maybe_reset(step)
            except RuntimeError as error:
                if "numpy()" not in str(error):
                    raise
                return False
            if taken["next", keys.REWARD].requires_grad or taken["next", keys.DONE].all():
                break
    return taken["next", keys.REWARD].requires_grad


def _sharpe(returns: Tensor, dim: int | None = None) -> Tensor:
    return returns.mean(dim) / (returns.var(dim, correction=0) + 1e-12).sqrt()


def wants_excess_returns(utility: Utility) -> bool:
    """Whether `utility` is an algorithm's Sharpe ratio, in which interest must not count."""
    algorithm = getattr(utility, "__self__", None)
    return isinstance(algorithm, Pathwise) and algorithm.objective == "sharpe"


class PathwiseLoss(LossModule):
    """Minus the utility of `[accounts, time]` steps that still carry their gradients."""

    def __init__(self, utility: Utility) -> None:
        super().__init__()
        self.utility = utility
        self.market: Market | None = None  # whose cash rate counts
        self.variance: float | None = None  # of one step's return, to aim for

    def forward(self, steps: TensorDictBase) -> TensorDictBase:
        after = steps.get("next")
        if self.market is not None and wants_excess_returns(self.utility):
            returns = excess_return(self.market, steps, after)
        else:  # in an env that is no market, the rewards stand for the returns
            returns = after.get(keys.REWARD) if self.market is None else growth(steps, after) - 1
        utility = self.utility(after.get(keys.REWARD)[..., 0], returns[..., 0])
        losses = TensorDict(loss_utility=-utility.float())
        if self.variance is not None:
            miss = (returns.square().mean() / self.variance + 1e-6).log() / 2
            losses["loss_volatility"] = _VOLATILITY_WEIGHT * miss.square().float()
        return losses


class PathwiseLearner(Learner):
    algorithm: Pathwise

    def update(self, batch: TensorDictBase) -> Metrics:
        metrics = self.losses(batch)
        if len(self.terms):
            steps = batch.detach()
            steps.update(self.labels(steps))
            metrics |= self.term_losses(self.encode(steps).reshape(-1))
        self.optimizer_step(metrics)
        return metrics


class PathwiseBatches(BatchSource):
    """One batch a round: the next `horizon` steps of every account, cut off from those before."""

    collector: Collector

    def __init__(self, env: EnvBase, learner: PathwiseLearner) -> None:
        super().__init__(env, learner)
        self.frames = (horizon := learner.algorithm.steps(env)) * env.batch_size.numel()
        unread = (
            [] if len(learner.terms) else [feature.name for feature in gatherable_features(env)]
        )
        check_batch_size(env, self.frames, "Lower loss.horizon or env.num_envs.")
        check_update_size(learner, self.frames)
        is_plain = isinstance(unwrap(env), TradingEnv) and not len(learner.terms)
        policy = learner.policy
        ahead = OpenLoopCollector.of(env, policy, horizon) if is_plain else None
        self.collector = ahead or Collector(env, policy, horizon, unread)

    def round(self) -> Iterator[TensorDictBase]:
        steps = self.collector.collect()
        check_finite(steps.detach(), self.env)
        self.reward = steps.get(("next", keys.REWARD)).mean().item()
        yield steps

    def snapshot(self) -> dict[str, Any]:
        return self.collector.snapshot()

    def restore(self, saved: dict[str, Any]) -> None:
        self.collector.restore(saved)
