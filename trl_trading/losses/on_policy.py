"""Policy gradients on freshly collected rollouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import A2CLoss, ClipPPOLoss, LossModule, ReinforceLoss, ValueEstimators
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import vtrace_advantage_estimate

from trl_trading import keys
from trl_trading.collectors.base import AnyCollector, CollectorConfig
from trl_trading.losses.base import Algorithm, Learner, Metrics, explained_variance
from trl_trading.losses.batches import SEQUENCE, BatchSource
from trl_trading.policies import MLP, Networks, Policy, StochasticActor, Value
from trl_trading.utils.internals import has_value_estimator, select_rows
from trl_trading.utils.options import Count, NonNegative, Positive, Unit, checked

_CELLS = 2**17  # frames times assets in one pass of a per-asset network, which bounds its memory


@checked
@dataclass(frozen=True, kw_only=True)
class OnPolicy(Algorithm):
    """An actor and a critic, trained for `epochs` on each rollout.

    Attributes:
        gamma: the discount.
        epochs: passes over each rollout.
        batch_size: the most transitions in one update.
        lmbda: the decay of generalised advantage estimation.
        critic_coeff: the weight of the critic's loss; by default 0.5 for `ppo` and `a2c`, and 1.
    """

    default_steps = 16  # of each account in one rollout

    gamma: Unit = 0.9
    lr: Positive = 5e-4
    lmbda: Unit = 0.5
    batch_size: Count = 1024
    epochs: Count = 2
    critic_coeff: Positive | None = None

    def objective(self, actor: StochasticActor, critic: Value) -> LossModule:
        """The loss module. It gets the advantage and the value target with each batch."""
        raise NotImplementedError

    def build(self, networks: Networks) -> Learner:
        actor, critic = StochasticActor(networks.encoder()), Value(networks.encoder())
        return OnPolicyLearner(self, networks.policy(actor), self.objective(actor, critic), critic)

    def batches(self, env: EnvBase, learner: Any, collector: CollectorConfig) -> BatchSource:
        return RolloutBatches(env, learner, collector)

    def wrap(self, loss: LossModule, actor: TensorDictModuleBase) -> Learner:
        self._refuse_loss_settings(OnPolicy)
        return RolloutLearner(self, actor, loss)


def _frame_mean(loss: LossModule, takes_flat_input: bool = False) -> LossModule:
    """Declare that a loss is a mean over frames, and reads nothing else of the old policy.

    Args:
        takes_flat_input: whether it hands the networks the whole batch, and not only their inputs.
    """
    loss.is_frame_mean, loss.takes_flat_input = True, takes_flat_input
    return loss


class OnPolicyLearner(Learner):
    algorithm: OnPolicy
    compiles_loss = True

    def __init__(
        self, algorithm: OnPolicy, policy: Policy, loss: LossModule, critic: Value
    ) -> None:
        super().__init__(algorithm, policy, loss)
        self.critic, self._is_frame_mean = critic, getattr(loss, "is_frame_mean", False)
        self.gae = GAE(
            gamma=algorithm.gamma, lmbda=algorithm.lmbda, value_network=None, vectorized=False
        )
        wanted = {"action": keys.DRAW, "sample_log_prob": keys.LOG_PROB}
        if known := {k: v for k, v in wanted.items() if hasattr(loss.tensor_keys, k)}:
            loss.set_keys(**known)
        self._set_critic_coeff(algorithm.critic_coeff)

    @torch.no_grad()
    def prepare(self, rollout: TensorDictBase, lagging: bool) -> TensorDictBase:
        """Add advantages to `[accounts, time]` steps, and keep only what an update reads.

        `lagging` says that an older policy collected them, which V-trace corrects for.
        """
        if self.policy.rnn is not None:
            self.policy.rnn.unroll(rollout)
        self._value(rollout)
        if lagging:
            self._correct_lag(rollout)
        else:
            self.gae(rollout)
        actor, value, target = self.policy.actor, *map(rollout.get, (keys.VALUE, keys.VALUE_TARGET))
        self.figures = {
            "entropy": -rollout.get(keys.LOG_PROB).mean(),
            "explained_variance": explained_variance(value, target),
        }
        advantage = rollout.get(keys.ADVANTAGE)
        deviation = advantage.std(correction=0).clamp_min(1e-8)
        # A constant baseline is free of bias only on the draws of the policy that is updated.
        baseline = 0 if lagging else advantage.mean()
        rollout.set(keys.ADVANTAGE, (advantage - baseline) / deviation)
        learned = (keys.DRAW, keys.LOG_PROB, keys.ADVANTAGE, keys.VALUE_TARGET)
        read = [*((self.transition_keys or ()) if len(self.terms) else self.policy.in_keys)]
        if not self._is_frame_mean:
            read += [*actor.dist_params_keys, keys.VALUE]
        is_plain = type(actor.encoder).forward is MLP.forward and not self.is_recurrent
        if is_plain and not len(self.terms) and getattr(self.loss, "takes_flat_input", False):
            # The observations are joined once, and not in every update.
            rollout, read = actor.encoder.with_flat_input(rollout), [keys.FLAT, keys.TRADABLE]
        return rollout.select(*read, keys.PREVIOUS_RNN_STATE, *learned, strict=False)

    def update(self, batch: TensorDictBase) -> Metrics:
        """Accumulate the gradient of a large batch in parts, if the loss is a mean over frames."""
        if not self._is_frame_mean or len(self.terms) or len(parts := self._parts(batch)) == 1:
            return super().update(batch)
        self.optimizer.zero_grad()
        total: Metrics = {}
        for part in parts:
            own = {k: v * len(part) / len(batch) for k, v in self.losses(self.encode(part)).items()}
            total = {k: v + total[k].detach() for k, v in own.items()} if total else own
            if part is not parts[-1]:
                self.backward({k: v for k, v in own.items() if k.startswith("loss")})
        self.optimizer_step(total, accumulate=True)
        return total

    def _parts(self, batch: TensorDictBase) -> tuple[TensorDictBase, ...]:
        assets = self.policy.specs.assets if self.policy.actor.encoder.per_asset else 0
        count = 1 + batch.numel() * (assets or 0) // _CELLS
        return batch.chunk(count) if count > 1 else (batch,)

    def _value(self, rollout: TensorDictBase) -> None:
        """Within an episode, the value after one step is the value before the next."""
        after = rollout.get("next")
        values = torch.cat([self.critic(part).get(keys.VALUE) for part in self._parts(rollout)])
        later = rollout.set(keys.VALUE, values).get(keys.VALUE).roll(-1, 1)
        ends = after.get(keys.DONE)[..., 0].clone()
        ends[:, -1] = True
        last = ends.nonzero(as_tuple=True)
        later[last] = self.critic(after.select(*self.critic.in_keys)[last]).get(keys.VALUE)
        after.set(keys.VALUE, later)

    def _correct_lag(self, rollout: TensorDictBase) -> None:
        after = rollout.get("next")
        log_prob = self.policy.actor.get_dist(rollout).log_prob(rollout.get(keys.DRAW))
        advantage, target = vtrace_advantage_estimate(
            self.algorithm.gamma,
            log_prob.unsqueeze(-1),
            rollout.get(keys.LOG_PROB).unsqueeze(-1),
            rollout.get(keys.VALUE),
            after.get(keys.VALUE),
            after.get(keys.REWARD),
            after.get(keys.DONE),
            after.get(keys.TERMINATED),
            c_thresh=self.algorithm.lmbda,
        )
        # The advantage now carries the ratio between the policies, so no loss should again.
        rollout.set(keys.ADVANTAGE, advantage).set(keys.VALUE_TARGET, target)
        rollout.set(keys.LOG_PROB, log_prob)


class RolloutLearner(Learner):
    """Trains a user's actor on fresh rollouts, with the advantages of its loss's own estimator."""

    algorithm: OnPolicy

    def __init__(self, algorithm: OnPolicy, policy: TensorDictModuleBase, loss: LossModule) -> None:
        super().__init__(algorithm, policy, loss)
        parts = (
            part
            for each in vars(loss).values()
            if isinstance(each, nn.Module)
            for part in each.modules()
        )
        self.is_recurrent = any(
            hasattr(each, "recurrent_mode") for each in (*parts, *policy.modules())
        )
        if loss.default_value_estimator is not None and not has_value_estimator(loss):
            settings = {"gamma": algorithm.gamma, "lmbda": algorithm.lmbda}
            loss.make_value_estimator(
                ValueEstimators.GAE, **settings, deactivate_vmap=self.is_recurrent
            )
        self._set_critic_coeff(algorithm.critic_coeff)

    @torch.no_grad()
    def prepare(self, rollout: TensorDictBase, lagging: bool) -> TensorDictBase:
        loss = self.loss
        if loss.default_value_estimator is not None:
            functional = getattr(loss, "functional", False)
            weights = loss.critic_network_params.detach() if functional else None
            with set_recurrent_mode(self.is_recurrent):
                loss.value_estimator(rollout, params=weights)
            value, target = (
                rollout.get(k) for k in (loss.tensor_keys.value, loss.tensor_keys.value_target)
            )
            self.figures = {"explained_variance": explained_variance(value, target)}
        return rollout

    def losses(self, batch: TensorDictBase) -> Metrics:
        with set_recurrent_mode(self.is_recurrent):
            return super().losses(batch)


class RolloutBatches(BatchSource):
    """Shuffled minibatches of the newest rollout; whole sequences for a recurrent policy."""

    learner: OnPolicyLearner | RolloutLearner
    collector: AnyCollector

    def __init__(
        self, env: EnvBase, learner: OnPolicyLearner | RolloutLearner, config: CollectorConfig
    ) -> None:
        algorithm = learner.algorithm
        usual = max(algorithm.default_steps, SEQUENCE * learner.is_recurrent)
        fills_a_batch = math.ceil(algorithm.batch_size / env.batch_size.numel())
        super().__init__(env, learner)
        self.collector = self._open(config, max(usual, fills_a_batch))

    def round(self) -> Iterator[TensorDictBase]:
        algorithm = self.learner.algorithm
        data = self.learner.prepare(self._explore(), self.collector.lagging)
        if not self.learner.is_recurrent:
            data = data.reshape(-1)
        count = min(math.ceil(self.frames / algorithm.batch_size), len(data))
        for _ in range(algorithm.epochs):
            for rows in torch.randperm(len(data)).to(self.env.device).tensor_split(count):
                yield select_rows(data, rows)


@checked
@dataclass(frozen=True, kw_only=True)
class PPO(OnPolicy):
    """Proximal policy optimisation, with a clipped objective.

    Attributes:
        clip: how far an update may move an action's probability, as a fraction.
        entropy: the weight of the entropy bonus.
    """

    sparsity: NonNegative = 0.3  # at half of this it memorises a few years of daily bars
    clip: Positive = 0.2
    entropy: NonNegative = 0.0

    def objective(self, actor: StochasticActor, critic: Value) -> LossModule:
        loss = ClipPPOLoss(
            actor,
            critic,
            clip_epsilon=self.clip,
            entropy_bonus=self.entropy > 0,
            entropy_coeff=self.entropy,
            loss_critic_type="l2",
            critic_coeff=0.5,
            log_explained_variance=False,
            functional=False,
        )
        return _frame_mean(loss, takes_flat_input=True)


@checked
@dataclass(frozen=True, kw_only=True)
class A2C(OnPolicy):
    """Advantage actor-critic. With `collector=async` it is A3C with V-trace.

    Attributes:
        entropy: the weight of the entropy bonus.
    """

    default_steps = 8

    batch_size: Count = 2048
    epochs: Count = 1
    entropy: NonNegative = 0.0

    def objective(self, actor: StochasticActor, critic: Value) -> LossModule:
        loss = A2CLoss(
            actor,
            critic,
            entropy_bonus=self.entropy > 0,
            entropy_coeff=self.entropy,
            loss_critic_type="l2",
            critic_coeff=0.5,
            functional=False,
        )
        return _frame_mean(loss)


@checked
@dataclass(frozen=True, kw_only=True)
class Reinforce(OnPolicy):
    """The plain policy gradient on discounted returns, with a learned baseline."""

    lmbda: Unit = 1.0
    epochs: Count = 1

    def objective(self, actor: StochasticActor, critic: Value) -> LossModule:
        return _frame_mean(ReinforceLoss(actor, critic, loss_critic_type="l2", functional=False))
