"""The auxiliary losses that ship. Each can be added to any algorithm."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_trading import keys
from trl_trading.errors import UserError
from trl_trading.losses.base import AuxiliaryLoss, AuxiliaryLossModule, Teacher, require_teacher
from trl_trading.policies import MLP, Policy, StochasticActor
from trl_trading.policies.distributions import masked
from trl_trading.policies.encoders import Widths
from trl_trading.utils.options import Count, Unit, checked

if TYPE_CHECKING:
    from trl_trading.losses.base import Learner


@checked
@dataclass(frozen=True, kw_only=True)
class Imitation(AuxiliaryLoss):
    """Do as `teacher` would in the states that the learner visits. With a policy, it distils."""

    teacher: Teacher | str

    def build(self, learner: "Learner") -> AuxiliaryLossModule:
        return _ImitationLoss(learner, require_teacher(self.teacher, "teacher"))


class _ImitationLoss(AuxiliaryLossModule):
    def __init__(self, learner: "Learner", teacher: Teacher) -> None:
        super().__init__(learner)
        if getattr(teacher.act, "rnn", None) is not None:
            raise UserError(
                "A recurrent teacher cannot be asked about another policy's steps. Use a "
                "feed-forward one, or learn from its own episodes with loss.demonstrations."
            )
        self.teacher, self.key = teacher, f"teacher_action_{len(learner.terms)}"

    def label(self, rollout: TensorDictBase) -> dict[str, Tensor]:
        return {self.key: self.teacher.actions(rollout)}

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        errors = self.actor.imitation_error(self.actor.predict(batch), batch.get(self.key))
        errors = masked(errors, self.actor.mask(batch))
        if (known := self.teacher.bars) is not None:
            bar = batch.get(keys.BAR).unsqueeze(-1)
            errors = errors * ((bar >= known.start) & (bar < known.stop))
        return TensorDict(loss=errors.mean())


@checked
@dataclass(frozen=True, kw_only=True)
class Student(AuxiliaryLoss):
    """Train a second, dense network of `hidden` to act as the learner's policy does.

    The policy itself is not changed by it. A run saves it as the policy folder `student`.
    """

    hidden: Widths = (16,)

    def build(self, learner: "Learner") -> AuxiliaryLossModule:
        if any(isinstance(each, StudentLoss) for each in learner.terms.values()):
            raise UserError("A run has one Student. Drop the other.")
        return StudentLoss(learner, self.hidden)


class StudentLoss(AuxiliaryLossModule):
    def __init__(self, learner: "Learner", hidden: tuple[int, ...]) -> None:
        super().__init__(learner)
        self.hidden = hidden
        self.policy = Policy(StochasticActor(MLP(learner.policy.specs, hidden)), None)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        student = self.policy.actor
        with torch.no_grad():
            wanted = self.actor.predict(batch)
        action = wanted.argmax(-1) if student.specs.discrete else wanted
        errors = student.imitation_error(student.predict(batch), action)
        return TensorDict(loss=masked(errors, student.mask(batch)).mean())


class RewardPrediction(AuxiliaryLoss):
    """UNREAL's first task: tell whether the coming reward is negative, zero or positive."""

    def build(self, learner: "Learner") -> AuxiliaryLossModule:
        return _RewardPredictionLoss(learner)


class _RewardPredictionLoss(AuxiliaryLossModule):
    def __init__(self, learner: "Learner") -> None:
        super().__init__(learner)
        self.readout = nn.Linear(self.actor.encoder.width, 3)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        kind = batch.get(("next", keys.REWARD)).sign().long().squeeze(-1) + 1
        # Weighting the kinds equally does what UNREAL's skewed sampling does.
        weight = 1 / nn.functional.one_hot(kind, 3).sum(0).clamp_min(1)
        logits = self.readout(self.features(batch))
        return TensorDict(loss=nn.functional.cross_entropy(logits, kind, weight))


@checked
@dataclass(frozen=True, kw_only=True)
class ValueReplay(AuxiliaryLoss):
    """UNREAL's second task: fit the critic again on one of the last `batches`, with new targets."""

    batches: Count = 16

    def build(self, learner: "Learner") -> AuxiliaryLossModule:
        if not hasattr(learner, "critic"):
            raise UserError(
                f"ValueReplay needs an on-policy critic, which loss={learner.algorithm.name} "
                "lacks. Use loss=ppo, a2c or reinforce, or drop the term."
            )
        return _ValueReplayLoss(learner, self.batches)


class _ValueReplayLoss(AuxiliaryLossModule):
    def __init__(self, learner: "Learner", batches: int) -> None:
        super().__init__(learner)
        self.recent: deque[TensorDictBase] = deque(maxlen=batches)

    def observe_batch(self, batch: TensorDictBase) -> None:
        self.recent.append(batch.copy())

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        learner: Any = self.learner
        old = self.recent[int(torch.randint(len(self.recent), ()))]
        old = learner.encode(old.to(batch.get(("next", keys.REWARD)).device).copy())
        after = old.get("next")
        with torch.no_grad():
            later = learner.critic(after).get(keys.VALUE) * ~after.get(keys.TERMINATED)
        target = after.get(keys.REWARD) + learner.algorithm.gamma * later
        return TensorDict(loss=nn.functional.mse_loss(learner.critic(old).get(keys.VALUE), target))

    def get_extra_state(self) -> list[tuple[dict[str, Any], list[int]]]:
        return [(batch.to_dict(), list(batch.shape)) for batch in self.recent]

    def set_extra_state(self, state: list[tuple[dict[str, Any], list[int]]]) -> None:
        self.recent.clear()
        self.recent.extend(TensorDict(*each) for each in state)


@checked
@dataclass(frozen=True, kw_only=True)
class FeatureControl(AuxiliaryLoss):
    """UNREAL's third task: learn how much each action will change each of the actor's features.

    Discrete actions are valued by Q-learning, and continuous ones under the current policy.
    """

    gamma: Unit = 0.9

    def build(self, learner: "Learner") -> AuxiliaryLossModule:
        return _FeatureControlLoss(learner, self.gamma)


class _FeatureControlLoss(AuxiliaryLossModule):
    def __init__(self, learner: "Learner", gamma: float) -> None:
        super().__init__(learner)
        specs, width = self.actor.specs, self.actor.encoder.width
        self.discount, self._shape = gamma, (specs.actions, specs.choices, width)
        if specs.choices is None:
            layers = nn.Linear(width + specs.actions, width), nn.ReLU(), nn.Linear(width, width)
            self.readout: nn.Module = nn.Sequential(*layers)
        else:
            self.readout = nn.Linear(width, specs.actions * specs.choices * width)

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        features, after = self.features(batch), batch.get("next")
        with torch.no_grad():
            following = self.features(after)
            action = None if self.actor.specs.discrete else self.actor.predict(after)
            later = self._values(following, action) * ~after.get(keys.TERMINATED)
            # Bounded, or the features could grow without end to earn it.
            change = (following.tanh() - features.tanh()).abs()
            target = (1 - self.discount) * change + self.discount * later
        values = self._values(features, batch.get(keys.ACTION).reshape(len(batch), -1))
        return TensorDict(loss=nn.functional.mse_loss(values, target))

    def _values(self, features: Tensor, action: Tensor | None) -> Tensor:
        """`[transitions, width]`; without an action, each feature's best."""
        if action is not None and action.is_floating_point():
            return self.readout(torch.cat([features, action.float()], -1))
        values = self.readout(features).unflatten(-1, self._shape)
        if action is None:
            return values.amax(-2).mean(-2)
        return values.take_along_dim(action[..., None, None], -2).squeeze(-2).mean(-2)
