"""Learning from recorded experience alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase
from torchrl.objectives import BCLoss, DiscreteIQLLoss, IQLLoss, LossModule

from trl_trading import keys
from trl_trading.collectors.base import CollectorConfig
from trl_trading.losses.base import Algorithm, Learner, Teacher
from trl_trading.losses.batches import (
    SEQUENCE,
    BatchSource,
    check_batch_size,
    check_update_size,
    record_demonstrations,
    refuse_collector,
)
from trl_trading.losses.off_policy import OffPolicyLearner
from trl_trading.policies import Networks, StochasticActor, Value
from trl_trading.policies.distributions import MaskedNormal
from trl_trading.policies.heads import ActionValues, PerEntry, QValue
from trl_trading.utils.options import Count, Fraction, Positive, Share, Unit, checked

_UPDATES_PER_ROUND = 8


@checked
@dataclass(frozen=True, kw_only=True)
class Offline(Algorithm):
    """Updates on a teacher's episodes in the training period.

    It takes no steps of its own, so `frames` counts the transitions that it samples.

    Attributes:
        demonstrations: the teacher: an actions file, a run folder or a baseline's name.
        demonstration_frames: the teacher's steps that are recorded.
        batch_size: the most transitions in one update.
    """

    demonstrations: Teacher | str | None = None
    demonstration_frames: Count = 100_000
    batch_size: Count = 1024
    lr: Positive = 3e-3

    def batches(self, env: EnvBase, learner: Any, collector: CollectorConfig) -> BatchSource:
        refuse_collector(learner, collector)
        return DemonstrationBatches(env, learner, self)

    def wrap(self, loss: LossModule, actor: TensorDictModuleBase) -> Learner:
        self._refuse_loss_settings(Offline)
        return Learner(self, actor, loss)


class DemonstrationBatches(BatchSource):
    """Samples a teacher's episodes."""

    def __init__(self, env: EnvBase, learner: Learner, algorithm: Offline) -> None:
        super().__init__(env, learner)
        length = SEQUENCE if learner.is_recurrent else 1
        check_batch_size(env, algorithm.batch_size, "Lower loss.batch_size.")
        check_update_size(learner, algorithm.batch_size)
        self._buffer = record_demonstrations(env, learner, length)
        self._count = math.ceil(algorithm.batch_size / length)
        self.frames = _UPDATES_PER_ROUND * self._count * length

    def round(self) -> Iterator[TensorDictBase]:
        for _ in range(_UPDATES_PER_ROUND):
            yield self._buffer.sample(self._count)


class BC(Offline):
    """Behavioural cloning: the squared error of a continuous action, or cross-entropy."""

    def build(self, networks: Networks) -> Learner:
        actor = StochasticActor(networks.encoder())
        loss = _BCLoss(_Prediction(actor), loss_function=actor.imitation_error)
        if networks.specs.acts_per_asset:
            loss.loss_mask_key = keys.TRADABLE
        return Learner(self, networks.policy(actor), loss)


class _BCLoss(BCLoss):
    target_actor_network_params: TensorDictBase  # TorchRL warns that its own class lacks this
    actor_network_params: TensorDictBase
    actor_network: TensorDictModuleBase


class _Prediction(TensorDictModuleBase):
    def __init__(self, actor: StochasticActor) -> None:
        super().__init__()
        self.actor, self.in_keys, self.out_keys = actor, actor.in_keys, [keys.ACTION]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set(keys.ACTION, self.actor.predict(tensordict))

    def get_dist(self, tensordict: TensorDictBase) -> MaskedNormal:
        """Of the action. A deviation that depended on the state would excuse the rare switches."""
        actor = self.actor
        log_scale = actor.log_scale + actor.bounds.width.log()
        return MaskedNormal(actor.predict(tensordict), log_scale, actor.mask(tensordict))


@checked
@dataclass(frozen=True, kw_only=True)
class IQL(Offline):
    """Implicit Q-learning: cloning that favours the better of the demonstrated actions.

    Attributes:
        gamma: the discount.
        tau: how far a target network moves towards its source at each update.
        expectile: of the action values that a state's value is fitted to.
        inverse_temperature: how strongly an advantage raises an action's weight.
    """

    gamma: Unit = 0.9
    tau: Share = 0.02
    expectile: Fraction = 0.7
    inverse_temperature: Positive = 3.0
    n_steps = 1

    def build(self, networks: Networks) -> Learner:
        value = Value(networks.encoder())
        options = {
            "expectile": self.expectile,
            "temperature": self.inverse_temperature,
            "loss_function": "l2",
        }
        actor = StochasticActor(networks.encoder())
        if networks.specs.discrete:
            heads = map(PerEntry, (actor, ActionValues(networks.encoder(), dueling=True), value))
            loss = DiscreteIQLLoss(*heads, action_space="categorical", **options)
            loss.set_keys(state_action_value=keys.ACTION_VALUE)
        else:
            critic = QValue(networks.encoder(with_action=True))
            loss = IQLLoss(_Prediction(actor), critic, value, **options)
        return OffPolicyLearner(self, networks.policy(actor), loss)  # type: ignore[arg-type]
