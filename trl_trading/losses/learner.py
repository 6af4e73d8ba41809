"""A loss module with its optimiser, and the recipe that builds one."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

from trl_trading import keys
from trl_trading.envs import TradingEnv
from trl_trading.envs.wrapping import unwrap
from trl_trading.errors import UserError
from trl_trading.losses.teachers import Teacher
from trl_trading.losses.terms import Term
from trl_trading.options import NonNegative, Positive, checked
from trl_trading.policies import MLP, Networks, Policy, Specs
from trl_trading.policies.networks import EncoderFactory
from trl_trading.policies.record import TrainingRecord

log = logging.getLogger(__name__)
Metrics = dict[str, Tensor]


@checked
@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """An algorithm's settings. It asks for the heads that it needs, and gives a `Learner`.

    Subclass the recipe for the source of batches that you want, and write `build`.

    Attributes:
        lr: Adam's learning rate.
        max_grad_norm: a longer gradient is cut to this length.
        schedule: "linear" takes the learning rate down to zero over the run's frames.
        sparsity: how steady an input's gradient must be for the networks to keep using it. Most
            inputs of a market are noise, and fitting them costs both accuracy and fees.
        terms: added to the loss, by name.
        usual_frames: the budget when none is given.
        actions: the kinds of action that it works with.
    """

    usual_frames: ClassVar[int] = 1_000_000
    actions: ClassVar[tuple[str, ...]] = ("continuous", "discrete")

    lr: Positive = 1e-3
    schedule: Literal["linear", "constant"] = "linear"
    max_grad_norm: Positive = 1.0
    sparsity: NonNegative = 0.15
    terms: dict[str, Term] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def build(self, networks: Networks) -> "Learner":
        """Make the heads and the loss module, on the CPU."""

    def learner(self, env: EnvBase, encoder: EncoderFactory = MLP) -> "Learner":
        """A new learner for `env`, on its device. Its first weights come from torch's seed."""
        self.check(env)
        learner = self.build(Networks(Specs.of(env), encoder))
        for name, term in self.terms.items():
            learner.terms[name] = term.build(learner)
        if self.sparsity and not inlets(learner.policy):
            log.warning(
                f"loss.sparsity={self.sparsity:g} has no effect on this network, which has no "
                "nn.Linear named `inlet`. Give its first layer that name, or set loss.sparsity=0."
            )
        if isinstance(base := unwrap(env), TradingEnv):
            learner.policy.record = self._record(base)
        return learner.place(env.device or "cpu")

    def _record(self, env: TradingEnv) -> TrainingRecord:
        """A student has seen what its teachers have."""
        record = TrainingRecord.until(env.bars, env.period.stop)
        for value in (v for part in (self, *self.terms.values()) for v in vars(part).values()):
            if isinstance(value, Teacher):
                record |= value.agent.record or TrainingRecord()
        return record

    def check(self, env: EnvBase) -> None:
        """Raise a `UserError` if this algorithm cannot work on `env`."""
        kind = "discrete" if Specs.of(env).discrete else "continuous"
        if kind not in self.actions:
            schemes = (
                "weights or env=shares" if kind == "discrete" else "positions, signals or brackets"
            )
            raise UserError(
                f"loss={self.name} needs {self.actions[0]} actions, but this env's are {kind}. "
                f"Use env={schemes}, or a loss that takes both kinds, such as ppo or sac."
            )

    def utility(self, rewards: Tensor, returns: Tensor) -> Tensor:
        """How good `[accounts, steps]` rewards and simple returns are, for choosing a policy."""
        return rewards.mean()


class Learner(nn.Module):
    """Takes a step down the sum of the loss module's outputs whose names start with "loss".

    Of an output with a value for each sample, it takes the mean.
    """

    def __init__(self, recipe: Recipe, policy: Policy, loss: LossModule) -> None:
        super().__init__()
        self.recipe, self.policy, self.loss = recipe, policy, loss
        self.terms: Any = nn.ModuleDict()  # of `TermLoss`
        self.updates, self.progress = 0, 0.0
        seen = [*policy.specs.observations, keys.TRADABLE, keys.BAR]
        after = [*seen, keys.REWARD, keys.DONE, keys.TERMINATED]
        # The entries of a step that an update reads.
        self.transition_keys = [*seen, keys.ACTION, keys.IS_INIT, keys.MEMORY_BEFORE]
        self.transition_keys += [unravel_key(("next", key)) for key in after]

    def place(self, device: torch.device | str) -> "Learner":
        """Move to `device`, and make the optimiser."""
        self.to(device)
        for loss in self.modules():  # TorchRL keeps its functional networks out of `modules`
            for network in vars(loss).values() if isinstance(loss, LossModule) else ():
                if isinstance(network, nn.Module):
                    _move_buffers(network, device)
        self._weights = self.optimized()
        moved = set(self._weights)
        self._inputs = [weight for weight in inlets(self) if weight in moved]
        self.optimizer = torch.optim.Adam(self._weights, lr=self.recipe.lr, fused=True)
        return self

    def optimized(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def set_progress(self, done: float) -> None:
        """Set the schedules for the fraction of the budget that is spent."""
        self.progress = done
        if self.recipe.schedule == "linear":
            for group in self.optimizer.param_groups:
                group["lr"] = self.recipe.lr * (1 - done)

    def update(self, batch: TensorDictBase) -> Metrics:
        """One step on a batch: `[transitions]`, or `[sequences, time]` for a recurrent policy."""
        for term in self.terms.values():
            term.witness(batch)
        batch = self.encode(batch)
        metrics = self.losses(batch) | self.term_losses(batch)
        self.descend(metrics)
        return metrics

    def labels(self, rollout: TensorDictBase) -> dict[str, Tensor]:
        """What the terms want stored with newly collected steps."""
        labels = {k: v for term in self.terms.values() for k, v in term.label(rollout).items()}
        self.transition_keys += [key for key in labels if key not in self.transition_keys]
        return labels

    def term_losses(self, batch: TensorDictBase) -> Metrics:
        weights = {name: term.weight for name, term in self.recipe.terms.items()}
        return {
            f"loss_term_{name}": weight * _reduced(self.terms[name](batch)["loss"])
            for name, weight in weights.items()
        }

    def encode(self, batch: TensorDictBase) -> TensorDictBase:
        """Transitions that feed-forward heads can read."""
        if self.policy.memory is None:
            return batch
        self.policy.memory.unroll(batch)
        return batch.reshape(-1)

    def losses(self, batch: TensorDictBase) -> Metrics:
        outputs = self.loss(batch).items()
        return {n: _reduced(v) for n, v in outputs if v.numel() == 1 or n.startswith("loss")}

    def descend(self, metrics: Metrics) -> None:
        losses = {name: value for name, value in metrics.items() if name.startswith("loss")}
        if not any(each.requires_grad for each in losses.values()):
            raise UserError(
                f"Nothing can be learnt from {type(self.loss).__name__}: no output whose name "
                f"starts with 'loss' has a gradient. It gave {', '.join(metrics) or 'nothing'}."
            )
        for weight in self._weights:
            weight.grad = None
        self.backward(losses)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        require_finite(losses | {"gradient": norm})
        if (excess := (norm.item() + 1e-6) / self.recipe.max_grad_norm) > 1:
            torch._foreach_div_(gradients, excess)
        self.optimizer.step()
        if self.recipe.sparsity:
            stepped = (weight for weight in self._inputs if weight.grad is not None)
            shrink_inputs(stepped, self.recipe.sparsity * self.optimizer.param_groups[0]["lr"])
        self.updates += 1

    def backward(self, losses: Metrics) -> None:
        torch.autograd.backward([each for each in losses.values() if each.requires_grad])

    def snapshot(self) -> dict[str, Any]:
        """All that changes in training."""
        optimizer = self.optimizer.state_dict()
        return {"networks": self.state_dict(), "optimizer": optimizer, "updates": self.updates}

    def restore(self, saved: dict[str, Any]) -> None:
        self.load_state_dict(saved["networks"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.updates = saved["updates"]


def _reduced(value: Tensor) -> Tensor:
    if not value.ndim:
        return value
    return value.sum() if value.numel() == 1 else value.mean()


def _move_buffers(network: nn.Module, device: torch.device | str) -> None:
    """Its weights, and the buffers that are swapped in with them, are only placeholders."""
    for part in network.modules():
        for name, buffer in part.named_buffers(recurse=False):
            if not buffer.is_meta:
                part._buffers[name] = buffer.to(device)


def inlets(module: nn.Module) -> list[nn.Parameter]:
    return [weight for name, weight in module.named_parameters() if name.endswith("inlet.weight")]


@torch.no_grad()
def shrink_inputs(weights: Iterable[Tensor], step: float | Tensor) -> None:
    """The group lasso's proximal step, with each input's outgoing weights as a group."""
    for weight in weights:
        inverse_size = (weight * weight).mean(-2, keepdim=True).rsqrt_().clamp_max_(1e12)
        weight.addcmul_(weight, inverse_size.mul_(step).clamp_max_(1), value=-1)


def require_finite(values: Metrics) -> None:
    for name, value in values.items():
        if not math.isfinite(number := value.item()):
            raise UserError(
                f"Training stopped because {name!r} is {number}. No weight was changed by it. "
                "Lower loss.lr or transforms.reward.scale."
            )
