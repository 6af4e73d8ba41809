"""What every source of batches shares. Each family of algorithms has its own, beside its loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading import keys
from trl_trading.collectors.base import (
    AnyCollector,
    Collector,
    CollectorConfig,
    Single,
)
from trl_trading.collectors.replay_buffer import ReplayBuffer, gatherable_features
from trl_trading.envs import derive
from trl_trading.envs.checks import check_finite
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.losses.base import Learner, require_teacher
from trl_trading.transforms import MarketFeature
from trl_trading.utils.limits import require_memory

SEQUENCE = 16  # steps in a stored item, for a recurrent policy


class BatchSource(ABC):
    """Gives batches a round at a time.

    Attributes:
        frames: how many a round takes from the budget.
        reward: the mean reward of a step in the latest round.
    """

    frames: int
    reward: float = math.nan
    collector: AnyCollector | None = None

    def __init__(self, env: EnvBase, learner: Learner) -> None:
        self.env, self.learner = env, learner

    @abstractmethod
    def round(self) -> Iterator[TensorDictBase]:
        """The batches of one round. The learner updates on each before the next is made."""

    def snapshot(self) -> dict[str, Any]:
        return {} if self.collector is None else {"stream": self.collector.snapshot()}

    def restore(self, saved: dict[str, Any]) -> None:
        if self.collector is not None:
            self.collector.restore(saved["stream"])

    def close(self) -> None:
        if self.collector is not None:
            self.collector.close()

    def _open(self, config: CollectorConfig, default_steps: int) -> AnyCollector:
        """Make the collector, once its rollouts are known to fit in memory."""
        env, learner = self.env, self.learner
        steps = config.steps(env, default_steps)
        self.frames = steps * env.batch_size.numel()
        remedy = "Lower collector.frames_per_batch, loss.batch_size or env.num_envs."
        check_batch_size(env, self.frames, remedy)
        check_update_size(learner, min(self.frames, getattr(learner.algorithm, "batch_size", 1)))
        return config.open(env, learner.policy, steps)

    def _explore(self) -> TensorDictBase:
        """Collect a rollout with exploration, and add what the auxiliary losses store with it."""
        assert self.collector is not None
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
            rollout = self.collector.collect()
        self.frames = rollout.numel()
        check_finite(rollout, self.env)
        if not (reward := rollout.get(("next", keys.REWARD))).is_floating_point():
            rollout.set(("next", keys.REWARD), reward := reward.float())
        self.reward = float(reward.mean())
        return rollout.update(self.learner.labels(rollout))


def record_demonstrations(
    env: EnvBase, learner: Learner, length: int, n_steps: int | None = None
) -> ReplayBuffer:
    """Run the algorithm's teacher on `env`, and store its steps in items of `length`."""
    algorithm: Any = learner.algorithm
    teacher = require_teacher(algorithm.demonstrations, "loss.demonstrations")
    check_buffer_size(
        env, gatherable_features(env), algorithm.demonstration_frames, "loss.demonstration_frames"
    )
    if teacher.bars is not None:
        period = replace(trading_env(env).period, start=teacher.bars.start, stop=teacher.bars.stop)
        env = derive(env, period=period, seed=int(torch.randint(2**31, ())))
    accounts, chunk = env.batch_size.numel(), max(length, SEQUENCE)
    chunks = math.ceil(algorithm.demonstration_frames / accounts / chunk)
    buffer = ReplayBuffer(env, chunks * accounts * chunk // length)
    collector, dtype = Collector(env, teacher.agent.decide, chunk), env.action_spec.dtype
    for _ in range(chunks):
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            steps = collector.collect().exclude(keys.RNN_STATE, keys.PREVIOUS_RNN_STATE)
        steps.set(keys.ACTION, steps.get(keys.ACTION).to(dtype))
        check_finite(steps, env)
        steps = trimmed(steps.update(learner.labels(steps)), learner)
        if (recurrent := learner.rnn) is not None:
            blank = torch.zeros(*steps.shape, recurrent.state_size, device=env.device)
            buffer.add(steps.set(keys.PREVIOUS_RNN_STATE, blank).reshape(-1, length))
        else:
            ahead = n_step(steps, n_steps, algorithm.gamma) if n_steps else steps
            buffer.add(ahead.reshape(-1))
    return buffer


def trimmed(steps: TensorDictBase, learner: Learner) -> TensorDictBase:
    read = learner.transition_keys
    return steps.clone() if read is None else steps.select(*read, strict=False)


def check_batch_size(env: EnvBase, frames: int, remedy: str) -> None:
    """A frame has two observations, and is copied once as the batch is stacked."""
    require_memory(frames * 3 * _step_bytes(env), f"A batch of {frames:,} frames", remedy)


def check_update_size(learner: Learner, frames: int) -> None:
    """Each layer keeps its output for the backward pass, which has as many gradients."""
    units = sum(len(weight) for weight in learner.policy.parameters() if weight.ndim > 1)
    what = f"An update of {units:,} units on {frames:,} frames"
    require_memory(frames * units * 8, what, "Lower policy.hidden, or the size of a batch.")


def check_buffer_size(
    env: EnvBase, gathered: Sequence[MarketFeature], frames: int, key: str
) -> None:
    """A replay buffer stores neither the ledger's entries nor the features that are `gathered`."""
    unstored = {keys.CASH, keys.EQUITY, keys.POSITION, *(each.name for each in gathered)}
    require_memory(frames * 2 * _step_bytes(env, unstored), f"{key}={frames}", "Lower it.")


def _step_bytes(env: EnvBase, without: Collection[str] = ()) -> float:
    """Of one account's observation."""
    specs = (spec for key, spec in env.observation_spec.items(True, True) if key not in without)
    total = sum(spec.shape.numel() * spec.dtype.itemsize for spec in specs if spec.dtype)
    return float(total / env.batch_size.numel())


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


def refuse_collector(learner: Learner, config: CollectorConfig) -> None:
    if config != Single():
        raise UserError(
            f"loss={learner.algorithm.name} uses no collector, so collector settings would have no "
            "effect. Leave them out."
        )
