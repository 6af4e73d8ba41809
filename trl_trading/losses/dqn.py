"""Q-learning on discrete actions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase
from torchrl.objectives import DQNLoss

from trl_trading import keys
from trl_trading.collectors.base import CollectorConfig
from trl_trading.losses.base import Learner, Metrics, Teacher
from trl_trading.losses.batches import BatchSource, record_demonstrations
from trl_trading.losses.off_policy import OffPolicy, OffPolicyLearner, ReplayBatches
from trl_trading.policies import Networks
from trl_trading.policies.heads import ActionValues, PerEntry
from trl_trading.utils.options import Count, Natural, NonNegative, Share, Unit, checked


@checked
@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """Deep Q-learning.

    Attributes:
        double: pick the next action with the learning network, and value it with the target.
        dueling: learn the state's value and each choice's advantage apart.
        epsilon: the chance of a random choice, in the end. It starts at 1.
        epsilon_decay: the fraction of the budget over which that chance falls.
    """

    actions = ("discrete",)

    double: bool = True
    dueling: bool = True
    epsilon: Unit = 0.2
    epsilon_decay: Unit = 0.2

    def build(self, networks: Networks) -> Learner:
        head = ActionValues(networks.encoder(), self.dueling)
        loss = DQNLoss(PerEntry(head), action_space="categorical", double_dqn=self.double)
        return _DQNLearner(self, networks.policy(head), loss)


@checked
@dataclass(frozen=True, kw_only=True)
class DQfD(DQN):
    """Deep Q-learning from demonstrations, which stay in the buffer for good.

    Attributes:
        demonstrations: the teacher: an actions file, a run folder or a baseline's name.
        demonstration_frames: the teacher's steps that are recorded.
        demonstration_share: of each batch.
        margin: by how much the demonstrated choice should be worth more than the others.
        pretrain_updates: on the demonstrations alone, before the first step of its own.
    """

    demonstrations: Teacher | str | None = None
    demonstration_frames: Count = 100_000
    demonstration_share: Share = 0.25
    margin: NonNegative = 0.1
    pretrain_updates: Natural = 200

    def batches(self, env: EnvBase, learner: Any, collector: CollectorConfig) -> BatchSource:
        return _MixedBatches(env, learner, collector)


class _MixedBatches(ReplayBatches):
    """Adds demonstrations to each batch, after some batches of demonstrations alone."""

    learner: Any

    def _prepare(self, length: int) -> None:
        algorithm = self.learner.algorithm
        self._teacher = record_demonstrations(self.env, self.learner, length, algorithm.n_steps)
        self._shown = math.ceil(self._count * algorithm.demonstration_share)
        self._own = max(self._count - self._shown, 1)

    def round(self) -> Iterator[TensorDictBase]:
        while self.learner.updates < self.learner.algorithm.pretrain_updates:
            yield _marked(self._teacher.sample(self._count), True)
        yield from super().round()

    def _sample(self, count: int, correction: float) -> TensorDictBase:
        own = _marked(super()._sample(count, correction), False)
        shown = _marked(self._teacher.sample(self._shown), True)
        return torch.cat([own.select(*shown.keys(True, True)), shown])


def _marked(batch: TensorDictBase, shown: bool) -> TensorDictBase:
    flag = torch.full_like(batch.get(("next", keys.DONE)), shown)
    weight = batch.get(keys.PRIORITY_WEIGHT, torch.ones_like(flag[..., 0], dtype=torch.float32))
    return batch.set(keys.IS_DEMONSTRATION, flag).set(keys.PRIORITY_WEIGHT, weight)


class _DQNLearner(OffPolicyLearner):
    algorithm: DQN

    def set_progress(self, done: float) -> None:
        super().set_progress(done)
        algorithm = self.algorithm
        left = max(1 - done / algorithm.epsilon_decay, 0) if algorithm.epsilon_decay else 0
        self.policy.actor.epsilon.fill_(algorithm.epsilon + (1 - algorithm.epsilon) * left)

    def losses(self, batch: TensorDictBase) -> Metrics:
        metrics = super().losses(batch)
        if isinstance(self.algorithm, DQfD):
            values = self.policy.actor.values(batch)
            shown = batch.get(keys.ACTION).reshape(*values.shape[:-1], 1)
            margins = torch.full_like(values, self.algorithm.margin).scatter(-1, shown, 0.0)
            excess = (values + margins).amax(-1) - values.gather(-1, shown).squeeze(-1)
            metrics["loss_margin"] = (excess * batch.get(keys.IS_DEMONSTRATION)).mean()
        return metrics
