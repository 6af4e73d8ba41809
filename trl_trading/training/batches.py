"""Where a learner's batches come from: a source for each family of algorithms."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading import keys
from trl_trading.envs import derive
from trl_trading.envs.checks import check_finite
from trl_trading.envs.transformed import trading_env
from trl_trading.errors import UserError
from trl_trading.internals import select_rows
from trl_trading.limits import require_memory
from trl_trading.losses import DQfD, Learner, Offline
from trl_trading.losses.base import require_teacher
from trl_trading.losses.off_policy import OffPolicyLearner, n_step
from trl_trading.losses.on_policy import OnPolicyLearner
from trl_trading.losses.pathwise import PathwiseLearner
from trl_trading.losses.torchrl import RolloutLearner
from trl_trading.training.collectors import (
    AnyCollector,
    Collector,
    CollectorConfig,
    OpenLoopCollector,
    Single,
)
from trl_trading.training.replay_buffer import ReplayBuffer, gatherable_features
from trl_trading.transforms import MarketFeature

_SEQUENCE = 16  # steps in a stored item, for a recurrent policy
_UPDATES_PER_ROUND = 8
_FIRST_CORRECTION = 0.4  # of the bias of priorities; it grows to 1 over the run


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
        _check_batch_size(env, self.frames, remedy)
        _check_update_size(learner, min(self.frames, getattr(learner.algorithm, "batch_size", 1)))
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


class RolloutBatches(BatchSource):
    """Shuffled minibatches of the newest rollout; whole sequences for a recurrent policy."""

    learner: OnPolicyLearner | RolloutLearner
    collector: AnyCollector

    def __init__(
        self, env: EnvBase, learner: OnPolicyLearner | RolloutLearner, config: CollectorConfig
    ) -> None:
        algorithm = learner.algorithm
        usual = max(algorithm.default_steps, _SEQUENCE * learner.is_recurrent)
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


class ReplayBatches(BatchSource):
    """Collects a little, stores it, and samples."""

    learner: OffPolicyLearner
    collector: AnyCollector

    def __init__(self, env: EnvBase, learner: OffPolicyLearner, config: CollectorConfig) -> None:
        algorithm, accounts = learner.algorithm, env.batch_size.numel()
        self._sequences = learner.is_recurrent
        enough = math.ceil(algorithm.batch_size / algorithm.epochs / accounts)
        usual = _SEQUENCE if self._sequences else max(enough, algorithm.n_steps, 4)
        length = config.steps(env, usual) if self._sequences else 1
        self._count = math.ceil(algorithm.batch_size / length)
        self._shown = 0
        _check_batch_size(env, algorithm.batch_size, "Lower loss.batch_size.")
        _check_buffer_size(env, gatherable_features(env), algorithm.buffer_size, "loss.buffer_size")
        if isinstance(algorithm, DQfD):
            self._demonstrations = record_demonstrations(env, learner, algorithm, length)
            self._shown = math.ceil(self._count * algorithm.demonstration_share)
        self._buffer = ReplayBuffer(
            env, math.ceil(algorithm.buffer_size / length), algorithm.priority
        )
        self._unfinished: TensorDictBase | None = None  # the last steps, which lack later rewards
        self._credit = 0.0  # updates that are due
        super().__init__(env, learner)
        self.collector = self._open(config, usual)

    def round(self) -> Iterator[TensorDictBase]:
        learner, algorithm = self.learner, self.learner.algorithm
        if isinstance(algorithm, DQfD):
            while learner.updates < algorithm.pretrain_updates:
                yield self._marked(self._demonstrations.sample(self._count), True)
        self._store(_trimmed(self._explore(), learner))
        self._credit += self.frames * algorithm.epochs / algorithm.batch_size
        correction = _FIRST_CORRECTION + (1 - _FIRST_CORRECTION) * learner.progress
        own = max(self._count - self._shown, 1)
        while self._credit >= 1 and len(self._buffer):
            self._credit -= 1
            batch = self._buffer.sample(own, correction)
            if self._shown:
                shown = self._marked(self._demonstrations.sample(self._shown), True)
                batch = torch.cat(
                    [self._marked(batch, False).select(*shown.keys(True, True)), shown]
                )
            yield batch
            self._buffer.reprioritize(learner.errors[:own])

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

    @staticmethod
    def _marked(batch: TensorDictBase, shown: bool) -> TensorDictBase:
        flag = torch.full_like(batch.get(("next", keys.DONE)), shown)
        weight = batch.get(keys.PRIORITY_WEIGHT, torch.ones_like(flag[..., 0], dtype=torch.float32))
        return batch.set(keys.IS_DEMONSTRATION, flag).set(keys.PRIORITY_WEIGHT, weight)


class DemonstrationBatches(BatchSource):
    """Samples a teacher's episodes."""

    def __init__(self, env: EnvBase, learner: Learner, algorithm: Offline) -> None:
        super().__init__(env, learner)
        length = _SEQUENCE if learner.is_recurrent else 1
        _check_batch_size(env, algorithm.batch_size, "Lower loss.batch_size.")
        _check_update_size(learner, algorithm.batch_size)
        self._buffer = record_demonstrations(env, learner, algorithm, length)
        self._count = math.ceil(algorithm.batch_size / length)
        self.frames = _UPDATES_PER_ROUND * self._count * length

    def round(self) -> Iterator[TensorDictBase]:
        for _ in range(_UPDATES_PER_ROUND):
            yield self._buffer.sample(self._count)


def record_demonstrations(
    env: EnvBase, learner: Learner, algorithm: Offline | DQfD, length: int
) -> ReplayBuffer:
    """Run the algorithm's teacher on `env`, and store its steps in items of `length`."""
    teacher = require_teacher(algorithm.demonstrations, "loss.demonstrations")
    _check_buffer_size(
        env, gatherable_features(env), algorithm.demonstration_frames, "loss.demonstration_frames"
    )
    if teacher.bars is not None:
        period = replace(trading_env(env).period, start=teacher.bars.start, stop=teacher.bars.stop)
        env = derive(env, period=period, seed=int(torch.randint(2**31, ())))
    accounts, chunk = env.batch_size.numel(), max(length, _SEQUENCE)
    chunks = math.ceil(algorithm.demonstration_frames / accounts / chunk)
    buffer = ReplayBuffer(env, chunks * accounts * chunk // length)
    collector, dtype = Collector(env, teacher.agent, chunk), env.action_spec.dtype
    for _ in range(chunks):
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            steps = collector.collect().exclude(keys.RNN_STATE, keys.PREVIOUS_RNN_STATE)
        steps.set(keys.ACTION, steps.get(keys.ACTION).to(dtype))
        check_finite(steps, env)
        steps = _trimmed(steps.update(learner.labels(steps)), learner)
        if (recurrent := learner.rnn) is not None:
            blank = torch.zeros(*steps.shape, recurrent.state_size, device=env.device)
            buffer.add(steps.set(keys.PREVIOUS_RNN_STATE, blank).reshape(-1, length))
        else:
            ahead = (
                n_step(steps, algorithm.n_steps, algorithm.gamma)
                if isinstance(algorithm, DQfD)
                else steps
            )
            buffer.add(ahead.reshape(-1))
    return buffer


def _trimmed(steps: TensorDictBase, learner: Learner) -> TensorDictBase:
    read = learner.transition_keys
    return steps.clone() if read is None else steps.select(*read, strict=False)


class PathwiseBatches(BatchSource):
    """One batch a round: the next `horizon` steps of every account, cut off from those before."""

    collector: Collector

    def __init__(self, env: EnvBase, learner: PathwiseLearner) -> None:
        super().__init__(env, learner)
        self.frames = learner.algorithm.horizon * env.batch_size.numel()
        unread = (
            [] if len(learner.terms) else [feature.name for feature in gatherable_features(env)]
        )
        _check_batch_size(env, self.frames, "Lower loss.horizon or env.num_envs.")
        _check_update_size(learner, self.frames)
        policy, horizon = learner.policy, learner.algorithm.horizon
        ahead = None if len(learner.terms) else OpenLoopCollector.of(env, policy, horizon)
        self.collector = ahead or Collector(env, policy, horizon, unread)

    def round(self) -> Iterator[TensorDictBase]:
        steps = self.collector.collect()
        check_finite(steps.detach(), self.env)
        self.reward = steps.get(("next", keys.REWARD)).mean().item()
        yield steps

    def snapshot(self) -> dict[str, Any]:
        return self.collector.snapshot()

    def restore(self, saved: dict[str, Any]) -> None:
        self.collector.restore(saved)


def make_batch_source(env: EnvBase, learner: Learner, config: CollectorConfig) -> BatchSource:
    algorithm = learner.algorithm
    uncollected = isinstance(algorithm, Offline) or isinstance(learner, PathwiseLearner)
    if uncollected and config != Single():
        raise UserError(
            f"loss={algorithm.name} uses no collector, so collector settings would have no effect. "
            "Leave them out."
        )
    if isinstance(algorithm, Offline):
        return DemonstrationBatches(env, learner, algorithm)
    if isinstance(learner, PathwiseLearner):
        return PathwiseBatches(env, learner)
    if isinstance(learner, OffPolicyLearner):
        return ReplayBatches(env, learner, config)
    if isinstance(learner, OnPolicyLearner | RolloutLearner):
        return RolloutBatches(env, learner, config)
    raise UserError(
        f"{type(algorithm).__name__} has no source of batches. Subclass OnPolicy, Offline or "
        "Pathwise, or subclass OffPolicy and build an OffPolicyLearner."
    )


def _check_batch_size(env: EnvBase, frames: int, remedy: str) -> None:
    """A frame has two observations, and is copied once as the batch is stacked."""
    require_memory(frames * 3 * _step_bytes(env), f"A batch of {frames:,} frames", remedy)


def _check_update_size(learner: Learner, frames: int) -> None:
    """Each layer keeps its output for the backward pass, which has as many gradients."""
    units = sum(len(weight) for weight in learner.policy.parameters() if weight.ndim > 1)
    what = f"An update of {units:,} units on {frames:,} frames"
    require_memory(frames * units * 8, what, "Lower policy.hidden, or the size of a batch.")


def _check_buffer_size(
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
