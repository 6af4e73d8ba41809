"""Sources that sample stored experience: the learner's own, or a teacher's."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading import keys
from trl_trading.envs import derive
from trl_trading.envs.finite import check_finite
from trl_trading.envs.wrapping import trading_env
from trl_trading.losses import DQfD, Learner, Offline
from trl_trading.losses.off_policy import Replayer
from trl_trading.losses.returns import n_step
from trl_trading.losses.teachers import required
from trl_trading.training import sizes
from trl_trading.training.collectors import Collection
from trl_trading.training.replay import Memory, by_bar
from trl_trading.training.sources import Collected, Source
from trl_trading.training.stepping import Stepper

_SEQUENCE = 16  # steps in a stored item, for a recurrent policy
_UPDATES_PER_ROUND = 8
_FIRST_CORRECTION = 0.4  # of the bias of priorities; it grows to 1 over the run


class Replay(Collected):
    """Collects a little, stores it, and samples."""

    learner: Replayer

    def __init__(self, env: EnvBase, learner: Replayer, collection: Collection) -> None:
        recipe, accounts = learner.recipe, env.batch_size.numel()
        self._sequences = learner.policy.memory is not None
        enough = math.ceil(recipe.batch_size / recipe.epochs / accounts)
        usual = _SEQUENCE if self._sequences else max(enough, recipe.n_steps, 4)
        length = collection.steps(env, usual) if self._sequences else 1
        self._count = math.ceil(recipe.batch_size / length)
        self._shown = 0
        sizes.check_batch(env, recipe.batch_size, "Lower loss.batch_size.")
        sizes.check_buffer(env, by_bar(env), recipe.buffer_size, "loss.buffer_size")
        if isinstance(recipe, DQfD):
            self._demonstrations = demonstrate(env, learner, recipe, length)
            self._shown = math.ceil(self._count * recipe.demonstration_share)
        self._memory = Memory(env, math.ceil(recipe.buffer_size / length), recipe.priority)
        self._unfinished: TensorDictBase | None = None  # the last steps, which lack later rewards
        self._credit = 0.0  # updates that are due
        super().__init__(env, learner, collection, usual)

    def round(self) -> Iterator[TensorDictBase]:
        learner, recipe = self.learner, self.learner.recipe
        if isinstance(recipe, DQfD):
            while learner.updates < recipe.pretrain_updates:
                yield self._marked(self._demonstrations.sample(self._count), True)
        self._store(_trimmed(self.collect(), learner))
        self._credit += self.frames * recipe.epochs / recipe.batch_size
        correction = _FIRST_CORRECTION + (1 - _FIRST_CORRECTION) * learner.progress
        own = max(self._count - self._shown, 1)
        while self._credit >= 1 and len(self._memory):
            self._credit -= 1
            batch = self._memory.sample(own, correction)
            if self._shown:
                shown = self._marked(self._demonstrations.sample(self._shown), True)
                batch = torch.cat(
                    [self._marked(batch, False).select(*shown.keys(True, True)), shown]
                )
            yield batch
            self._memory.reprioritize(learner.errors[:own])

    def snapshot(self) -> dict[str, Any]:
        saved = super().snapshot() | {"memory": self._memory.snapshot(), "credit": self._credit}
        if (steps := self._unfinished) is not None:
            saved["unfinished"] = (steps.to_dict(), list(steps.shape))
        return saved

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._memory.restore(saved["memory"])
        self._credit = saved["credit"]
        if "unfinished" in saved and saved["stream"]:  # workers start new episodes instead
            self._unfinished = TensorDict(*saved["unfinished"]).to(self.env.device).clear_device_()

    def _store(self, steps: TensorDictBase) -> None:
        recipe = self.learner.recipe
        if self._sequences:
            return self._memory.add(steps)
        if self._unfinished is not None:
            steps = torch.cat([self._unfinished, steps], 1)
        ready = steps.shape[1]
        if recipe.n_steps > 1 and self.stream.continuous:
            ready = max(ready - recipe.n_steps + 1, 0)
            self._unfinished = steps[:, ready:].clone()
        if ready:
            self._memory.add(n_step(steps, recipe.n_steps, recipe.gamma)[:, :ready].reshape(-1))

    @staticmethod
    def _marked(batch: TensorDictBase, shown: bool) -> TensorDictBase:
        flag = torch.full_like(batch.get(("next", keys.DONE)), shown)
        weight = batch.get(keys.PRIORITY_WEIGHT, torch.ones_like(flag[..., 0], dtype=torch.float32))
        return batch.set(keys.IS_DEMONSTRATION, flag).set(keys.PRIORITY_WEIGHT, weight)


class Demonstrations(Source):
    """Samples a teacher's episodes."""

    def __init__(self, env: EnvBase, learner: Learner, recipe: Offline) -> None:
        length = 1 if learner.policy.memory is None else _SEQUENCE
        sizes.check_batch(env, recipe.batch_size, "Lower loss.batch_size.")
        sizes.check_update(learner, recipe.batch_size)
        self._memory = demonstrate(env, learner, recipe, length)
        self._count = math.ceil(recipe.batch_size / length)
        self.frames = _UPDATES_PER_ROUND * self._count * length

    def round(self) -> Iterator[TensorDictBase]:
        for _ in range(_UPDATES_PER_ROUND):
            yield self._memory.sample(self._count)


def demonstrate(env: EnvBase, learner: Learner, recipe: Offline | DQfD, length: int) -> Memory:
    """Run the recipe's teacher on `env`, and store its steps in items of `length`."""
    teacher = required(recipe.demonstrations, "loss.demonstrations")
    sizes.check_buffer(env, by_bar(env), recipe.demonstration_frames, "loss.demonstration_frames")
    if teacher.bars is not None:
        period = replace(trading_env(env).period, start=teacher.bars.start, stop=teacher.bars.stop)
        env = derive(env, period=period, seed=int(torch.randint(2**31, ())))
    accounts, chunk = env.batch_size.numel(), max(length, _SEQUENCE)
    chunks = math.ceil(recipe.demonstration_frames / accounts / chunk)
    memory = Memory(env, chunks * accounts * chunk // length)
    stepper, dtype = Stepper(env, teacher.agent), env.action_spec.dtype
    for _ in range(chunks):
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            steps = stepper.take(chunk).exclude(keys.MEMORY, keys.MEMORY_BEFORE)
        steps.set(keys.ACTION, steps.get(keys.ACTION).to(dtype))
        check_finite(steps, env)
        steps = _trimmed(steps.update(learner.labels(steps)), learner)
        if (recurrent := learner.policy.memory) is not None:
            blank = torch.zeros(*steps.shape, recurrent.state_size, device=env.device)
            memory.add(steps.set(keys.MEMORY_BEFORE, blank).reshape(-1, length))
        else:
            ahead = (
                n_step(steps, recipe.n_steps, recipe.gamma) if isinstance(recipe, DQfD) else steps
            )
            memory.add(ahead.reshape(-1))
    return memory


def _trimmed(steps: TensorDictBase, learner: Learner) -> TensorDictBase:
    return steps.select(*learner.transition_keys, strict=False)
