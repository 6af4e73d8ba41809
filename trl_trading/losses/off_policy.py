"""Learning from a replay buffer: the base classes, DDPG, TD3 and NAF."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import (
    CrossQLoss,
    DDPGLoss,
    DiscreteSACLoss,
    LossModule,
    SACLoss,
    SoftUpdate,
    TD3Loss,
)

from trl_trading import keys
from trl_trading.internals import has_value_estimator
from trl_trading.losses.base import Algorithm, Learner, Metrics
from trl_trading.options import Count, NonNegative, Positive, Share, Unit, checked
from trl_trading.policies import Networks, Policy
from trl_trading.policies.heads import DeterministicActor, NoiseKind, QuadraticQ, QValue, by_entry


@checked
@dataclass(frozen=True, kw_only=True)
class OffPolicy(Algorithm):
    """Updates on samples from a replay buffer.

    Attributes:
        gamma: the discount.
        batch_size: the most transitions in one update.
        buffer_size: the transitions that are kept.
        epochs: how many times a transition is sampled, on average.
        n_steps: the rewards that are summed before a value is bootstrapped.
        tau: how far a target network moves towards its source at each update.
        priority: sample in proportion to the last error to this power; 0 is uniform.
    """

    default_frames = 500_000

    gamma: Unit = 0.9
    batch_size: Count = 1024
    epochs: Positive = 4.0
    buffer_size: Count = 500_000
    n_steps: Count = 1
    tau: Share = 0.02
    priority: Unit = 0.0


class OffPolicyLearner(Learner):
    """A learner with target networks, which reports each transition's error for its priority.

    Attributes:
        errors: of the latest batch, one per transition or sequence.
    """

    algorithm: OffPolicy
    errors: Tensor

    def __init__(self, algorithm: OffPolicy, policy: Any, loss: LossModule) -> None:
        super().__init__(algorithm, policy, loss)
        has_own = not isinstance(policy, Policy) and has_value_estimator(loss)
        if loss.default_value_estimator is not None and not has_own:
            loss.make_value_estimator(gamma=algorithm.gamma)

    def to_device(self, device: torch.device | str) -> "OffPolicyLearner":
        super().to_device(device)
        has_targets = any(name.startswith("target_") for name, _ in self.loss.named_children())
        self._updater = SoftUpdate(self.loss, tau=self.algorithm.tau) if has_targets else None
        return self

    def update(self, batch: TensorDictBase) -> Metrics:
        metrics = super().update(batch)
        self.errors = self.errors.reshape(len(batch), -1).mean(-1)
        self.update_targets()
        return metrics

    def update_targets(self) -> None:
        """Move each target network a fraction `tau` of the way to its source."""
        if self._updater is not None:
            self._updater.step()

    def encode(self, batch: TensorDictBase) -> TensorDictBase:
        if self.rnn is None:
            return batch
        # Here, and not when they are stored, since the later steps' features are needed.
        self.rnn.unroll(batch)
        return n_step(batch, self.algorithm.n_steps, self.algorithm.gamma).reshape(-1)

    def losses(self, batch: TensorDictBase) -> Metrics:
        is_branched = isinstance(self.policy, Policy) and self.policy.specs.discrete
        batch = by_entry(batch, self.policy.specs) if is_branched else batch.copy()
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            metrics = super().losses(batch)
        errors = batch.get("td_error", torch.ones(len(batch))).detach()
        # SAC's losses report the error's size, and the others its square.
        is_size = isinstance(self.loss, SACLoss | DiscreteSACLoss | CrossQLoss)
        self.errors = errors if is_size else errors.sqrt()
        return metrics

    def backward(self, losses: Metrics) -> None:
        if self.rnn is None or "loss_actor" not in losses:
            return super().backward(losses)
        # The shared memory must not learn to make the critic's values look high.
        shared = set(self.rnn.parameters())
        own = [weight for weight in self._weights if weight not in shared]
        losses["loss_actor"].backward(inputs=own, retain_graph=True)
        return super().backward({k: v for k, v in losses.items() if k != "loss_actor"})


@checked
@dataclass(frozen=True, kw_only=True)
class _DeterministicPolicy(OffPolicy):
    """A deterministic policy, which explores with noise.

    Attributes:
        noise: the deviation of exploration, in units of the action's width.
        noise_kind: whether that noise is independent, or correlated in time (Ornstein-Uhlenbeck).
    """

    actions = ("continuous",)

    noise: Positive = 0.7
    noise_kind: NoiseKind = "normal"

    def heads(self, networks: Networks) -> tuple[DeterministicActor, QValue]:
        actor = DeterministicActor(networks.encoder(), self.noise, self.noise_kind)
        return actor, QValue(networks.encoder(with_action=True))


class DDPG(_DeterministicPolicy):
    """Deep deterministic policy gradient."""

    def build(self, networks: Networks) -> Learner:
        actor, critic = self.heads(networks)
        if networks.rnn is None:
            loss = DDPGLoss(actor, critic, delay_actor=True)
        else:  # the same loss, but DDPGLoss would cut the gradient to the memory
            loss = _td3_loss(actor, critic, critics=1, smoothing=0.0)
        return OffPolicyLearner(self, networks.policy(actor), loss)


@checked
@dataclass(frozen=True, kw_only=True)
class TD3(_DeterministicPolicy):
    """DDPG with twin critics and a delayed actor.

    Attributes:
        smoothing: the noise on the target's action.
        actor_every: updates of the critics for each of the actor.
    """

    smoothing: NonNegative = 0.2
    actor_every: Count = 2

    def build(self, networks: Networks) -> Learner:
        actor, critic = self.heads(networks)
        loss = _td3_loss(actor, critic, critics=2, smoothing=self.smoothing)
        return _TD3Learner(self, networks.policy(actor), loss)


def _td3_loss(actor: DeterministicActor, critic: QValue, critics: int, smoothing: float) -> TD3Loss:
    bounds = actor.bounds
    noise = smoothing * float(bounds.width.mean())
    return TD3Loss(
        actor,
        critic,
        bounds=bounds.limits,
        num_qvalue_nets=critics,
        policy_noise=noise,
        noise_clip=2.5 * noise,
        loss_function="l2",
    )


class _TD3Learner(OffPolicyLearner):
    algorithm: TD3

    def losses(self, batch: TensorDictBase) -> Metrics:
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            critics, details = self.loss.value_loss(batch)
            self.errors = details["td_error"].detach().amax(0).sqrt()
            if self.updates % self.algorithm.actor_every:
                return {"loss_qvalue": critics}
            return {"loss_qvalue": critics, "loss_actor": self.loss.actor_loss(batch)[0]}


@checked
@dataclass(frozen=True, kw_only=True)
class NAF(_DeterministicPolicy):
    """Normalised advantage functions: Q-learning with a parabola in each entry of the action."""

    lr: Positive = 2e-3
    sparsity: NonNegative = 0.1

    def build(self, networks: Networks) -> Learner:
        head = QuadraticQ(networks.encoder(), self.noise, self.noise_kind)
        return OffPolicyLearner(self, networks.policy(head), NAFLoss(head, self.gamma))


class NAFLoss(LossModule):
    """The squared error of `Q(s, a)` against the reward plus the target network's `V(s')`."""

    def __init__(self, network: QuadraticQ, gamma: float) -> None:
        super().__init__()
        self.convert_to_functional(network, "network", create_target_params=True)
        self.discount = gamma

    network: QuadraticQ
    network_params: TensorDictBase
    target_network_params: TensorDictBase

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        after = batch.get("next")
        with torch.no_grad(), self._using(self.target_network_params):
            later = self.network.values(after) * ~after.get(keys.TERMINATED)
        with self._using(self.network_params):
            value = self.network.values(batch, batch.get(keys.ACTION))
        target = after.get(keys.REWARD) + self.discount ** batch.get(keys.STEPS, 1) * later
        errors = (value - target).squeeze(-1) ** 2
        batch.set("td_error", errors.detach())
        return TensorDict(loss=(errors * batch.get(keys.PRIORITY_WEIGHT, 1.0)).mean())

    def _using(self, params: TensorDictBase) -> Any:
        return params.to_module(self.network, preserve_module_state=False)


def n_step(steps: TensorDictBase, n: int, gamma: float) -> TensorDictBase:
    """Make each of `[accounts, time]` steps reach up to `n` ahead, with the discounted reward.

    A transition stops short at the end of its episode, or of the batch. Its "next" is that of its
    last step, `terminated` included, which TorchRL's `MultiStep` leaves in place.
    """
    if n == 1:
        return steps
    after = steps.get("next")
    reward, done = after.get(keys.REWARD)[..., 0], after.get(keys.DONE)[..., 0]
    accounts, length = done.shape
    first = torch.arange(length, device=done.device).expand_as(done)
    last, total = first, reward
    for ahead in range(1, n):
        goes_on = ~done.gather(1, last) & (last < length - 1)
        last = last + goes_on
        total = total + gamma**ahead * reward.gather(1, last) * goes_on
    rows = torch.arange(accounts, device=done.device).unsqueeze(1)
    reached = after[rows, last].set(keys.REWARD, total.unsqueeze(-1))
    return steps.copy().set("next", reached).set(keys.STEPS, (last - first + 1).unsqueeze(-1))
