"""Collecting rollouts, and the options of the config group `collector`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from trl_trading.envs import TradingEnv
from trl_trading.envs.gymnasium import action_recorders
from trl_trading.envs.transformed import pipeline, trading_env, unwrap
from trl_trading.errors import UserError
from trl_trading.limits import require_memory
from trl_trading.options import Count, checked
from trl_trading.policies import Policy
from trl_trading.training.workers import WorkerCollector

_BYTES_PER_WORKER = 250_000_000  # a lower bound for Python with torch and TorchRL imported


class Collector:
    """Steps an env as TorchRL's `Collector` does, with fewer copies, and keeps any gradients.

    Args:
        steps: of each account in one rollout.
        without: observations to leave out of the rollouts.

    Attributes:
        lagging: whether the rollouts come from an older policy than the learner's.
        continuous: whether each rollout goes on with the accounts of the one before.
    """

    lagging, continuous = False, True

    def __init__(
        self,
        env: EnvBase,
        agent: Callable[[TensorDictBase], TensorDictBase],
        steps: int,
        without: Sequence[str] = (),
    ) -> None:
        self._env, self._agent, self._step, self._without = env, agent, env.reset(), without
        self._stacked: TensorDictBase | None = None

        self._steps = steps

    def collect(self) -> TensorDictBase:
        """Return the next `[accounts, steps]` rollout. The call after it overwrites its tensors."""
        step, taken = self._step, []
        unwanted = [*self._without, *(("next", name) for name in self._without)]
        for _ in range(self._steps):
            done, step = self._env.step_and_maybe_reset(self._agent(step))
            taken.append(done.exclude(*unwanted) if unwanted else done)
        if torch.is_grad_enabled():
            self._step = step.detach()
            trading_env(self._env).detach()
            return TensorDict.stack(taken, 1)
        # Fresh memory costs more than the copy does.
        self._step, self._stacked = step, _stack(taken, self._stacked)
        return self._stacked.copy()

    def close(self) -> None:
        """Do nothing: only a `WorkerCollector` holds anything to release."""

    def snapshot(self) -> dict[str, Any]:
        step = self._step.to_dict()
        if isinstance(base := unwrap(self._env), TradingEnv):
            return {"env": base.get_state().to_dict(), "step": step}
        return {"episodes": [each.snapshot() for each in action_recorders(base)], "step": step}

    def restore(self, saved: dict[str, Any]) -> None:
        if isinstance(base := unwrap(self._env), TradingEnv):
            base.set_state(TensorDict(saved["env"]))
        else:
            for each, episode in zip(action_recorders(base), saved["episodes"], strict=True):
                each.restore(episode)
        self._step = TensorDict(saved["step"], base.batch_size).to(base.device or "cpu")


@checked
@dataclass(frozen=True, kw_only=True)
class CollectorConfig(ABC):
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
    def open(self, env: EnvBase, policy: Policy, steps: int) -> Collector | WorkerCollector: ...


class Single(CollectorConfig):
    """Gathers experience in the training process."""

    def open(self, env: EnvBase, policy: Policy, steps: int) -> Collector | WorkerCollector:
        return Collector(env, policy, steps)


@checked
@dataclass(frozen=True, kw_only=True)
class Sync(CollectorConfig):
    """`workers` processes share the accounts, and wait for fresh weights before each batch."""

    workers: Count = 2
    lagging = False

    def open(self, env: EnvBase, policy: Policy, steps: int) -> Collector | WorkerCollector:
        size = self.workers * _BYTES_PER_WORKER
        require_memory(size, f"collector.workers={self.workers} processes", "Lower it.")
        if (accounts := env.batch_size.numel()) % self.workers:
            raise UserError(
                f"env.num_envs={accounts} cannot be shared evenly among "
                f"collector.workers={self.workers}. Make it a multiple."
            )
        for transform in pipeline(env):
            if hasattr(transform, "frozen_copy"):
                raise UserError(
                    f"{type(transform).__name__} learns as it goes, and each worker would learn "
                    "alone. Use collector=single."
                )
        return WorkerCollector(env, policy, steps, self.workers, self.lagging)


class Async(Sync):
    """The workers go on while the learner updates, so what they bring is from older weights."""

    lagging = True


def _stack(steps: list[TensorDictBase], spare: TensorDictBase | None) -> TensorDictBase:
    """Along time, into the tensors of `spare`. Entries that not every step has are left out."""
    stacked = TensorDict({}, [len(steps[0]), len(steps)], steps[0].device)
    for key in steps[0].keys():  # noqa: SIM118
        values = [step.get(key, None) for step in steps]
        old = None if spare is None else spare.get(key, None)
        if isinstance(values[0], TensorDictBase):
            stacked.set(key, _stack(values, old))
        elif all(value is not None for value in values):
            stacked.set(key, torch.stack(values, 1, out=old))
    return stacked
