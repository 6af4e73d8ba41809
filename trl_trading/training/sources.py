"""Where a learner's batches come from."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.finite import check_finite
from trl_trading.losses import Learner
from trl_trading.losses.on_policy import ActorCritic
from trl_trading.training import sizes
from trl_trading.training.collectors import Collection


class Source(ABC):
    """Gives batches a round at a time.

    Attributes:
        frames: how many a round takes from the budget.
        reward: the mean reward of a step in the latest round.
    """

    frames: int
    reward: float = math.nan

    @abstractmethod
    def round(self) -> Iterator[TensorDictBase]:
        """The batches of one round. The learner updates on each before the next is made."""

    def snapshot(self) -> dict[str, Any]:
        return {}

    def restore(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Go on from a `snapshot`."""

    def close(self) -> None:  # noqa: B027
        """Release what the source holds."""


class Collected(Source):
    """A source that a collector feeds."""

    def __init__(self, env: EnvBase, learner: Learner, collection: Collection, usual: int) -> None:
        self.env, self.learner, self.steps = env, learner, collection.steps(env, usual)
        self.frames = self.steps * env.batch_size.numel()
        remedy = "Lower collector.frames_per_batch, loss.batch_size or env.num_envs."
        sizes.check_batch(env, self.frames, remedy)
        sizes.check_update(learner, min(self.frames, getattr(learner.recipe, "batch_size", 1)))
        self.stream = collection.open(env, learner.policy, self.steps)

    def collect(self) -> TensorDictBase:
        rollout = self.stream.next()
        check_finite(rollout, self.env)
        self.reward = float(rollout.get(("next", keys.REWARD)).mean())
        return rollout.update(self.learner.labels(rollout))

    def snapshot(self) -> dict[str, Any]:
        return {"stream": self.stream.snapshot()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.stream.restore(saved["stream"])

    def close(self) -> None:
        self.stream.close()


class Rollouts(Collected):
    """Shuffled minibatches of the newest rollout; whole sequences for a recurrent policy."""

    learner: ActorCritic

    def __init__(self, env: EnvBase, learner: ActorCritic, collection: Collection) -> None:
        recipe = learner.recipe
        usual = recipe.usual_steps if learner.policy.memory is None else max(recipe.usual_steps, 16)
        fills_a_batch = math.ceil(recipe.batch_size / env.batch_size.numel())
        super().__init__(env, learner, collection, max(usual, fills_a_batch))

    def round(self) -> Iterator[TensorDictBase]:
        recipe = self.learner.recipe
        data = self.learner.prepare(self.collect(), self.stream.lagging)
        if self.learner.policy.memory is None:
            data = data.reshape(-1)
        count = min(math.ceil(self.frames / recipe.batch_size), len(data))
        for _ in range(recipe.epochs):
            for rows in torch.randperm(len(data)).to(self.env.device).tensor_split(count):
                yield take(data, rows)


def take(data: TensorDictBase, rows: torch.Tensor) -> TensorDictBase:
    """`data[rows]`, several times faster."""
    rows = rows.to(data.device or rows.device)
    return data._fast_apply(
        lambda value: value.index_select(0, rows),
        batch_size=torch.Size([len(rows), *data.batch_size[1:]]),
    )
