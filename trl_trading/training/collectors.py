"""Gathering experience."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading.errors import UserError
from trl_trading.options import Count, checked
from trl_trading.policies import Policy
from trl_trading.training.stepping import Stepper


class Stream(ABC):
    """Rollouts without end.

    Attributes:
        lagging: whether they come from an older policy than the learner's.
        continuous: whether each goes on with the accounts of the one before.
    """

    lagging, continuous = False, True

    @abstractmethod
    def next(self) -> TensorDictBase:
        """`[accounts, time]` steps."""

    def snapshot(self) -> dict[str, Any]:
        return {}

    def restore(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Go on from a `snapshot`."""

    def close(self) -> None:  # noqa: B027
        """Release what the stream holds."""


@checked
@dataclass(frozen=True, kw_only=True)
class Collection(ABC):
    """How experience is gathered.

    Attributes:
        frames_per_batch: steps of all accounts between updates; by default, what suits the loss.
    """

    frames_per_batch: Count | None = None

    def steps(self, env: EnvBase, usual: int) -> int:
        """The steps of each account in a batch."""
        if self.frames_per_batch is None:
            return usual
        steps, rest = divmod(self.frames_per_batch, accounts := env.batch_size.numel())
        if rest:
            raise UserError(
                f"collector.frames_per_batch={self.frames_per_batch} is not a whole number of "
                f"steps for env.num_envs={accounts}. Make it a multiple of {accounts}."
            )
        return steps

    @abstractmethod
    def open(self, env: EnvBase, policy: Policy, steps: int) -> Stream: ...


class Single(Collection):
    """Gathers experience in the training process."""

    def open(self, env: EnvBase, policy: Policy, steps: int) -> Stream:
        return _InProcess(env, policy, steps)


class _InProcess(Stream):
    def __init__(self, env: EnvBase, policy: Policy, steps: int) -> None:
        self._stepper, self._steps = Stepper(env, policy), steps

    def next(self) -> TensorDictBase:
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            return self._stepper.take(self._steps)

    def snapshot(self) -> dict[str, Any]:
        return self._stepper.snapshot()

    def restore(self, saved: dict[str, Any]) -> None:
        self._stepper.restore(saved)
