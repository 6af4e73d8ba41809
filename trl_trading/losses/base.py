"""What every algorithm is made of: its settings, its learner, and any auxiliary losses."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

from trl_trading import keys
from trl_trading.collectors.base import CollectorConfig
from trl_trading.envs import TradingEnv
from trl_trading.envs.transformed import unwrap
from trl_trading.errors import OptionError, UserError
from trl_trading.policies import MLP, Networks, Policy, Specs
from trl_trading.policies.agent import Agent, AgentLike, TrainingRecord, as_agent
from trl_trading.policies.heads import Head
from trl_trading.policies.policy import EncoderFactory
from trl_trading.policies.recurrent import Recurrent
from trl_trading.policies.specs import Key
from trl_trading.utils.options import NonNegative, Positive, checked

log = logging.getLogger(__name__)
Metrics = dict[str, Tensor]


@dataclass(frozen=True)
class Teacher:
    """An agent to learn from.

    Attributes:
        act: writes the action into a TensorDict of the training env, and returns it.
        bars: the rows that it has actions for, if not all.
    """

    act: AgentLike
    bars: range | None = None

    @cached_property
    def agent(self) -> Agent:
        return as_agent(self.act)

    def actions(self, steps: TensorDictBase) -> Tensor:
        """What it would have done at each of these steps, of any batch shape."""
        action = self.agent.decide(steps.exclude("next").reshape(-1)).get(keys.ACTION)
        taken = steps.get(keys.ACTION)
        return action.to(taken.dtype).reshape(taken.shape)


def require_teacher(teacher: Teacher | str | None, key: str) -> Teacher:
    """The teacher itself. The app turns a config's text into one before it builds a learner."""
    if not isinstance(teacher, Teacher):
        raise UserError(
            f"{key} is needed: an actions file, a run folder, or a baseline's name. "
            "In Python, pass a Teacher."
        )
    return teacher


class AuxiliaryLossModule(LossModule):
    """Maps encoded `[transitions]` to a TensorDict with a "loss"."""

    learner: "Learner"

    def __init__(self, learner: "Learner") -> None:
        super().__init__()
        self.__dict__["learner"] = learner  # not a submodule: it holds this one

    @property
    def actor(self) -> Head:
        return self.learner.policy.actor

    def label(self, rollout: TensorDictBase) -> dict[str, Tensor]:
        """Entries to add to newly collected steps, for `forward` to read later."""
        return {}

    def observe_batch(self, batch: TensorDictBase) -> None:
        """Called with each batch before it is encoded."""

    def features(self, tensordict: TensorDictBase) -> Tensor:
        """`[transitions, width]`: the actor's representation, which auxiliary tasks shape."""
        return self.actor.pooled(self.actor.encoder(tensordict), tensordict)


@checked
@dataclass(frozen=True, kw_only=True)
class AuxiliaryLoss(ABC):
    """Subclass this and write `build`. The term's loss is added times `weight`."""

    weight: Positive = 1.0

    @abstractmethod
    def build(self, learner: "Learner") -> AuxiliaryLossModule: ...


@checked
@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """An algorithm's settings. It asks for the heads that it needs, and gives a `Learner`.

    Subclass `OnPolicy`, `OffPolicy`, `Offline` or `Pathwise`, for the batches that you want.

    Attributes:
        lr: the learning rate.
        optimizer: any of torch's optimisers, with its options. In Python, a class or a `partial`.
        max_grad_norm: a longer gradient is cut to this length.
        schedule: "linear" takes the learning rate down to zero over the run's frames.
        sparsity: how steady an input's gradient must be for the networks to keep using it. Most
            inputs of a market are noise, and fitting them costs both accuracy and fees.
        terms: added to the loss, by name.
        default_frames: the budget when none is given.
        actions: the kinds of action that it works with.
    """

    default_frames: ClassVar[int] = 1_000_000
    actions: ClassVar[tuple[str, ...]] = ("continuous", "discrete")

    lr: Positive = 1e-3
    schedule: Literal["linear", "constant"] = "linear"
    max_grad_norm: Positive = 1.0
    sparsity: NonNegative = 0.15
    terms: dict[str, AuxiliaryLoss] = field(default_factory=dict)
    optimizer: Callable[..., torch.optim.Optimizer] = field(default=torch.optim.Adam, repr=False)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def build(self, networks: Networks) -> "Learner":
        """Make the heads and the loss module, on the CPU."""

    def batches(self, env: EnvBase, learner: Any, collector: CollectorConfig) -> Any:
        """Return the `BatchSource` that `learner` trains on."""
        raise UserError(
            f"{type(self).__name__} has no source of batches. Subclass OnPolicy, OffPolicy, "
            "Offline or Pathwise, or write `batches`."
        )

    def wrap(self, loss: LossModule, actor: TensorDictModuleBase) -> "Learner":
        """Make a learner of a user's own loss module and actor, with this training loop."""
        raise UserError(f"{type(self).__name__} cannot train a loss module. Give PPO() or SAC().")

    def _refuse_loss_settings(self, loop: type["Algorithm"]) -> None:
        """Refuse the settings beyond those of `loop`, which a user's loss module would ignore."""
        of_loop = {each.name for each in fields(loop)} - {"terms"}
        for each in fields(self):
            default = each.default_factory() if callable(each.default_factory) else each.default
            if each.name not in of_loop and getattr(self, each.name) != default:
                problem = " is a setting of our own loss. Give it to your loss module instead."
                raise OptionError(each.name, problem)

    def learner(self, env: EnvBase, encoder: EncoderFactory = MLP) -> "Learner":
        """A new learner for `env`, on its device. Its first weights come from torch's seed."""
        self.check(env)
        learner = self.build(Networks(Specs.of(env), encoder))
        for name, term in self.terms.items():
            learner.terms[name] = term.build(learner)
        if self.sparsity and not input_weights(learner.policy):
            log.warning(
                f"loss.sparsity={self.sparsity:g} has no effect on this network, which has no "
                "nn.Linear named `inlet`. Give its first layer that name, or set loss.sparsity=0."
            )
        if isinstance(base := unwrap(env), TradingEnv):
            learner.policy.record = self._record(base)
        return learner.to_device(env.device or "cpu")

    def _record(self, env: TradingEnv) -> TrainingRecord:
        """A student has seen what its teachers have."""
        record = TrainingRecord.until(env.bars, env.period.stop)
        for value in (v for part in (self, *self.terms.values()) for v in vars(part).values()):
            if isinstance(value, Teacher):
                record |= value.agent.seen or TrainingRecord()
        return record

    def budget(self, env: EnvBase) -> int:
        """Return the frames to train for when none are given."""
        return self.default_frames

    def check(self, env: EnvBase) -> None:
        """Raise a `UserError` if this algorithm cannot work on `env`."""
        self._require(env, *self.actions)

    def _require(self, env: EnvBase, *kinds: str) -> None:
        kind = "discrete" if Specs.of(env).discrete else "continuous"
        if kind not in kinds:
            schemes = (
                "weights or env=shares" if kind == "discrete" else "positions, signals or brackets"
            )
            raise UserError(
                f"loss={self.name} needs {kinds[0]} actions, but this env's are {kind}. "
                f"Use env={schemes}, or a loss that takes both kinds, such as ppo or sac."
            )

    def utility(self, rewards: Tensor, returns: Tensor) -> Tensor:
        """How good `[accounts, steps]` rewards and simple returns are, for choosing a policy."""
        return rewards.mean()


class Learner(nn.Module):
    """Takes a step down the sum of the loss module's outputs whose names start with "loss".

    Of an output with a value for each sample, it takes the mean.

    Attributes:
        policy: one of ours, or any `TensorDictModule` that writes the action.
        is_recurrent: whether its batches must be `[sequences, time]`.
        transition_keys: the entries of a step that an update reads; None for all.
        figures: about the latest rollout, for the learning curve.
        follows_schedule: false once a callback has set the learning rate.
        compiles_loss: whether `torch.compile` can take its loss as one graph.
    """

    optimizer: torch.optim.Optimizer
    compiles_loss, follows_schedule = False, True

    def __init__(self, algorithm: Algorithm, policy: Any, loss: LossModule) -> None:
        super().__init__()
        self.algorithm, self.policy, self.loss = algorithm, policy, loss
        self.terms: Any = nn.ModuleDict()  # of `AuxiliaryLossModule`
        self.updates, self.progress = 0, 0.0
        self.is_recurrent, self._critic_scale = self.rnn is not None, 1.0
        self.figures: Metrics = {}
        self.transition_keys: list[Key] | None = None
        if isinstance(policy, Policy):
            seen = [*policy.specs.observations, keys.TRADABLE, keys.BAR]
            after = [*seen, keys.REWARD, keys.DONE, keys.TERMINATED]
            self.transition_keys = [*seen, keys.ACTION, keys.IS_INIT, keys.PREVIOUS_RNN_STATE]
            self.transition_keys += [unravel_key(("next", key)) for key in after]

    @property
    def rnn(self) -> Recurrent | None:
        """The recurrent encoder that our heads share, if there is one."""
        return self.policy.rnn if isinstance(self.policy, Policy) else None

    def _set_critic_coeff(self, coefficient: float | None) -> None:
        if coefficient is None:
            return
        if isinstance(own := getattr(self.loss, "critic_coeff", None), Tensor):
            own.fill_(coefficient)
        else:
            self._critic_scale = coefficient

    def to_device(self, device: torch.device | str) -> "Learner":
        """Move to `device`, and make the optimiser."""
        self.to(device)
        for loss in self.modules():  # TorchRL keeps its functional networks out of `modules`
            for network in vars(loss).values() if isinstance(loss, LossModule) else ():
                if isinstance(network, nn.Module):
                    _move_buffers(network, device)
        self._weights = self.optimized()
        moved = set(self._weights)
        self._inputs = [weight for weight in input_weights(self) if weight in moved]
        self.optimizer = _make_optimizer(self.algorithm.optimizer, self._weights, self.algorithm.lr)
        return self

    def optimized(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def set_progress(self, done: float) -> None:
        """Set the schedules for the fraction of the budget that is spent."""
        self.progress = done
        if self.algorithm.schedule == "linear" and self.follows_schedule:
            for group in self.optimizer.param_groups:
                group["lr"] = self.algorithm.lr * (1 - done)

    def update(self, batch: TensorDictBase) -> Metrics:
        """One step on a batch: `[transitions]`, or `[sequences, time]` for a recurrent policy."""
        for term in self.terms.values():
            term.observe_batch(batch)
        batch = self.encode(batch)
        metrics = self.losses(batch) | self.term_losses(batch)
        self.optimizer_step(metrics)
        return metrics

    def labels(self, rollout: TensorDictBase) -> dict[str, Tensor]:
        """What the terms want stored with newly collected steps."""
        labels = {k: v for term in self.terms.values() for k, v in term.label(rollout).items()}
        if self.transition_keys is not None:
            self.transition_keys += [key for key in labels if key not in self.transition_keys]
        return labels

    def term_losses(self, batch: TensorDictBase) -> Metrics:
        weights = {name: term.weight for name, term in self.algorithm.terms.items()}
        return {
            f"loss_term_{name}": weight * _reduced(self.terms[name](batch)["loss"])
            for name, weight in weights.items()
        }

    def encode(self, batch: TensorDictBase) -> TensorDictBase:
        """Transitions that feed-forward heads can read."""
        if self.rnn is None:
            return batch
        self.rnn.unroll(batch)
        return batch.reshape(-1)

    def losses(self, batch: TensorDictBase) -> Metrics:
        outputs = self.loss(batch).items()
        metrics = {
            name: _reduced(value)
            for name, value in outputs
            if isinstance(value, Tensor) and (value.numel() == 1 or name.startswith("loss"))
        }
        if self._critic_scale != 1:
            name = "loss_value" if "loss_value" in metrics else "loss_critic"
            if name not in metrics:
                raise UserError(
                    "loss.critic_coeff weighs loss_critic, which this loss lacks. Drop it."
                )
            metrics[name] = metrics[name] * self._critic_scale
        return metrics

    def optimizer_step(self, metrics: Metrics, accumulate: bool = False) -> None:
        """Step down the losses in `metrics`, and add the gradient's norm to it."""
        losses = {name: value for name, value in metrics.items() if name.startswith("loss")}
        if not any(each.requires_grad for each in losses.values()):
            raise UserError(
                f"Nothing can be learnt from {type(self.loss).__name__}: no output whose name "
                f"starts with 'loss' has a gradient. It gave {', '.join(metrics) or 'nothing'}."
            )
        for weight in () if accumulate else self._weights:
            weight.grad = None
        self.backward(losses)
        norm = nn.utils.clip_grad_norm_(self._weights, self.algorithm.max_grad_norm, foreach=True)
        require_finite(losses | {"gradient": norm})
        metrics["grad_norm"] = norm
        self.optimizer.step()
        if self.algorithm.sparsity:
            stepped = (weight for weight in self._inputs if weight.grad is not None)
            group_lasso_step(
                stepped, self.algorithm.sparsity * self.optimizer.param_groups[0]["lr"]
            )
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


def _make_optimizer(make: Any, weights: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
    kind, options = (make.func, make.keywords) if isinstance(make, partial) else (make, {})
    if "lr" in options:
        raise UserError("loss.optimizer.lr has no effect. Set loss.lr instead.")
    if kind in (torch.optim.LBFGS, torch.optim.SparseAdam):
        raise UserError(
            f"{kind.__name__} cannot step on one dense gradient. Use another optimiser."
        )
    fuses = kind in (torch.optim.Adam, torch.optim.AdamW) and not {"fused", "foreach"} & {*options}
    try:
        return make(weights, lr=lr, **({"fused": True} if fuses else {}))
    except (TypeError, ValueError) as error:
        raise UserError(f"loss.optimizer cannot be made: {error}. Check its options.") from error


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    return 1 - (target - value).var(correction=0) / target.var(correction=0).clamp_min(1e-12)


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


def input_weights(module: nn.Module) -> list[nn.Parameter]:
    """Return the weights of the layers that read the observations."""
    found = [weight for name, weight in module.named_parameters() if name.endswith("inlet.weight")]
    linear = (m for m in module.modules() if isinstance(m, Head) and m.encoder.is_linear)
    return found + [head.readout.weight for head in linear if hasattr(head, "readout")]


@torch.no_grad()
def group_lasso_step(weights: Iterable[Tensor], step: float | Tensor) -> None:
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
