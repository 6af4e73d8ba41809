"""Trust region policy optimisation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torchrl.objectives import LossModule

from trl_trading import keys
from trl_trading.errors import OptionError
from trl_trading.losses.base import (
    Learner,
    Metrics,
    group_lasso_step,
    input_weights,
    require_finite,
)
from trl_trading.losses.on_policy import OnPolicy, OnPolicyLearner
from trl_trading.policies import Networks, StochasticActor, Value
from trl_trading.utils.options import Count, Positive, checked

_CONJUGATE_STEPS = 10
_BACKTRACKS = 8
_CRITIC_STEPS = 8


@checked
@dataclass(frozen=True, kw_only=True)
class TRPO(OnPolicy):
    """Natural-gradient steps within a trust region.

    Attributes:
        lr: the critic's learning rate.
        max_kl: the most divergence of one step. It follows the schedule.
        damping: added to the Fisher matrix's diagonal.
    """

    default_steps = 32

    batch_size: Count = 8192
    epochs: Count = 1
    max_kl: Positive = 0.005
    damping: Positive = 0.3

    def __post_init__(self) -> None:
        if self.critic_coeff is not None:
            raise OptionError("critic_coeff", " has no effect: the critic steps alone. Drop it.")
        if self.terms:
            raise OptionError("terms", " cannot join loss=trpo's trust region. Use loss=ppo.")

    def build(self, networks: Networks) -> Learner:
        actor, critic = StochasticActor(networks.encoder()), Value(networks.encoder())
        return _TRPOLearner(self, networks.policy(actor), TRPOLoss(actor), critic)


class TRPOLoss(LossModule):
    """The surrogate objective, and the policy's divergence from an `anchor` distribution."""

    def __init__(self, actor: StochasticActor) -> None:
        super().__init__()
        self.actor = actor

    def forward(
        self, batch: TensorDictBase, anchor: torch.distributions.Distribution
    ) -> TensorDict:
        dist = self.actor.get_dist(batch)
        ratio = (dist.log_prob(batch.get(keys.DRAW)) - batch.get(keys.LOG_PROB)).exp()
        gain = ratio * batch.get(keys.ADVANTAGE).squeeze(-1)
        return TensorDict(loss_objective=-gain.mean(), kl=anchor.kl(dist).mean())  # type: ignore[attr-defined]


class _TRPOLearner(OnPolicyLearner):
    compiles_loss = False  # it differentiates twice
    algorithm: TRPO

    def optimized(self) -> list[nn.Parameter]:
        return list(self.critic.parameters())

    def update(self, batch: TensorDictBase) -> Metrics:
        with torch.no_grad():
            fixed = self.encode(batch.copy())
            anchor = self.policy.actor.get_dist(fixed)
        metrics = self._step_policy(lambda: self.loss(self.encode(batch.copy()), anchor))
        for part in fixed.chunk(min(_CRITIC_STEPS, len(fixed))):
            value = self.critic(part).get(keys.VALUE)
            fit = {"loss_critic": nn.functional.mse_loss(value, part.get(keys.VALUE_TARGET))}
            self.optimizer_step(fit)
        return metrics | fit

    def _step_policy(self, evaluate: Callable[[], TensorDict]) -> Metrics:
        weights, algorithm = list(self.policy.parameters()), self.algorithm
        limit = algorithm.max_kl * self.optimizer.param_groups[0]["lr"] / algorithm.lr

        def gradient(of: Tensor, graph: bool = False) -> Tensor:
            parts = torch.autograd.grad(of, weights, retain_graph=True, create_graph=graph)
            return torch.cat([part.reshape(-1) for part in parts])

        start = evaluate()
        ascent, slope = -gradient(start["loss_objective"]), gradient(start["kl"], graph=True)
        require_finite({"loss_objective": start["loss_objective"], "gradient": ascent.norm()})

        def curvature(vector: Tensor) -> Tensor:
            return gradient(slope @ vector) + algorithm.damping * vector

        direction = conjugate_gradient(curvature, ascent)
        step = direction * (2 * limit / (direction @ curvature(direction)).clamp_min(1e-20)).sqrt()
        lasso = algorithm.sparsity * step.square().mean().sqrt()  # the step's size stands for `lr`
        with torch.no_grad():
            origin = parameters_to_vector(weights)
            for share in [*(0.5**halvings for halvings in range(_BACKTRACKS)), 0.0]:
                moved = (origin + share * step).split([weight.numel() for weight in weights])
                for weight, values in zip(weights, moved, strict=True):
                    weight.copy_(values.view_as(weight))
                group_lasso_step(input_weights(self.policy), share * lasso)
                end = evaluate()
                if end["kl"] <= limit and end["loss_objective"] < start["loss_objective"]:
                    break
        return dict(end.items())


def conjugate_gradient(matrix: Callable[[Tensor], Tensor], target: Tensor) -> Tensor:
    """An approximate `x` with `matrix(x) = target`, for a positive definite matrix."""
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(_CONJUGATE_STEPS):
        if (size := residual @ residual) < 1e-16:
            break
        image = matrix(direction)
        stride = size / (direction @ image)
        solution, residual = solution + stride * direction, residual - stride * image
        direction = residual + (residual @ residual) / size * direction
    return solution
