"""Learning from a replay buffer: the base classes, DDPG, TD3 and NAF."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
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
from trl_trading.collectors.base import AnyCollector, CollectorConfig
from trl_trading.collectors.replay_buffer import ReplayBuffer, gatherable_features
from trl_trading.errors import UserError
from trl_trading.losses.base import Algorithm, Learner, Metrics
from trl_trading.losses.batches import (
    SEQUENCE,
    BatchSource,
    check_batch_size,
    check_buffer_size,
    n_step,
    trimmed,
)
from trl_trading.policies import Networks, Policy
from trl_trading.policies.heads import DeterministicActor, NoiseKind, QuadraticQ, QValue, by_entry
from trl_trading.utils.internals import has_value_estimator
from trl_trading.utils.options import Count, NonNegative, Positive, Share, Unit, checked

_FIRST_CORRECTION = 0.4  # of the bias of priorities; it grows to 1 over the run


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

    def batches(self, env: EnvBase, learner: Any, collector: CollectorConfig) -> BatchSource:
        if not isinstance(learner, OffPolicyLearner):
            raise UserError(f"{type(self).__name__}.build should return an OffPolicyLearner.")
        return ReplayBatches(env, learner, collector)

    def wrap(self, loss: LossModule, actor: TensorDictModuleBase) -> Learner:
        self._refuse_loss_settings(OffPolicy)
        return OffPolicyLearner(self, actor, loss)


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


class ReplayBatches(BatchSource):
    """Collects a little, stores it, and samples."""

    learner: OffPolicyLearner
    collector: AnyCollector

    def __init__(self, env: EnvBase, learner: OffPolicyLearner, config: CollectorConfig) -> None:
        algorithm, accounts = learner.algorithm, env.batch_size.numel()
        self._sequences = learner.is_recurrent
        enough = math.ceil(algorithm.batch_size / algorithm.epochs / accounts)
        usual = SEQUENCE if self._sequences else max(enough, algorithm.n_steps, 4)
        length = config.steps(env, usual) if self._sequences else 1
        self._count = math.ceil(algorithm.batch_size / length)
        self._own = self._count  # how many of a batch's items come from the buffer
        check_batch_size(env, algorithm.batch_size, "Lower loss.batch_size.")
        check_buffer_size(env, gatherable_features(env), algorithm.buffer_size, "loss.buffer_size")
        super().__init__(env, learner)
        self._prepare(length)
        self._buffer = ReplayBuffer(
            env, math.ceil(algorithm.buffer_size / length), algorithm.priority
        )
        self._unfinished: TensorDictBase | None = None  # the last steps, which lack later rewards
        self._credit = 0.0  # updates that are due
        self.collector = self._open(config, usual)

    def round(self) -> Iterator[TensorDictBase]:
        learner, algorithm = self.learner, self.learner.algorithm
        self._store(trimmed(self._explore(), learner))
        self._credit += self.frames * algorithm.epochs / algorithm.batch_size
        correction = _FIRST_CORRECTION + (1 - _FIRST_CORRECTION) * learner.progress
        while self._credit >= 1 and len(self._buffer):
            self._credit -= 1
            yield self._sample(self._own, correction)
            self._buffer.reprioritize(learner.errors[: self._own])

    def snapshot(self) -> dict[str, Any]:
        saved = super().snapshot() | {"memory": self._buffer.snapshot(), "credit": self._credit}
        if (steps := self._unfinished) is not None:
            saved["unfinished"] = (steps.to_dict(), list(steps.shape))
        return saved

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._buffer.restore(saved["memory"])
        self._credit = saved["credit"]
        if "unfinished" in saved and saved["stream"]:  # workers start new episodes instead
            self._unfinished = TensorDict(*saved["unfinished"]).to(self.env.device).clear_device_()

    def _prepare(self, length: int) -> None:
        """Called before the collector resets the env. An item has `length` steps."""

    def _store(self, steps: TensorDictBase) -> None:
        algorithm = self.learner.algorithm
        if self._sequences:
            return self._buffer.add(steps)
        if self._unfinished is not None:
            steps = torch.cat([self._unfinished, steps], 1)
        ready = steps.shape[1]
        if algorithm.n_steps > 1 and self.collector.continuous:
            ready = max(ready - algorithm.n_steps + 1, 0)
            self._unfinished = steps[:, ready:].clone()
        if ready:
            self._buffer.add(
                n_step(steps, algorithm.n_steps, algorithm.gamma)[:, :ready].reshape(-1)
            )

    def _sample(self, count: int, correction: float) -> TensorDictBase:
        return self._buffer.sample(count, correction)
