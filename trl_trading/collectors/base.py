"""Collecting rollouts, and the options of the config group `collector`.

TorchRL's collector cannot keep gradients or resume exactly, and its copies cost more than a step.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.collectors.workers import WorkerCollector
from trl_trading.envs import MaxDrawdown, ProfitTarget, TradingEnv
from trl_trading.envs.episodes import CalendarSchedule
from trl_trading.envs.gymnasium import action_recorders
from trl_trading.envs.schemes import TargetScheme
from trl_trading.envs.trading import simple_return
from trl_trading.envs.transformed import detach, pipeline, trading_env, unwrap
from trl_trading.errors import UserError
from trl_trading.policies import Policy
from trl_trading.policies.open_loop import OpenLoop
from trl_trading.transforms import (
    ExcessReturn,
    LogReturn,
    MarketFeature,
    MeanVariance,
    Normalize,
    Profit,
    Reward,
    RiskModel,
)
from trl_trading.utils.internals import statistics_without_gradients
from trl_trading.utils.limits import require_memory
from trl_trading.utils.options import Count, checked

log = logging.getLogger(__name__)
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
        self._env, self.agent, self._step, self._without = env, agent, env.reset(), without
        self._stacked: TensorDictBase | None = None
        self._steps = steps

    def collect(self) -> TensorDictBase:
        """Return the next `[accounts, steps]` rollout. The call after it overwrites its tensors."""
        step, taken = self._step, []
        unwanted = [*self._without, *(("next", name) for name in self._without)]
        with statistics_without_gradients(pipeline(self._env)):
            for _ in range(self._steps):
                done, step = self._env.step_and_maybe_reset(self.agent(step))
                done = done if done.ndim == 1 else done.reshape(-1)  # as from a `SerialEnv`
                taken.append(done.exclude(*unwanted) if unwanted else done)
        if torch.is_grad_enabled():
            self._step = step.detach()
            detach(self._env)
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
        episodes = [each.snapshot() for each in action_recorders(base)]
        return {"episodes": episodes, "step": step, "buffers": dict(base.named_buffers())}

    def restore(self, saved: dict[str, Any]) -> None:
        if isinstance(base := unwrap(self._env), TradingEnv):
            base.set_state(TensorDict(saved["env"]))
        else:
            for each, episode in zip(action_recorders(base), saved["episodes"], strict=True):
                each.restore(episode)
            for name, buffer in base.named_buffers():
                buffer.data = saved["buffers"][name].to(buffer.device)
        self._step = TensorDict(saved["step"], base.batch_size).to(base.device or "cpu")


class OpenLoopCollector(Collector):
    """Collects with gradients in one forward pass and one call of the ledger, between resets.

    Its rollouts hold the accounts' entries and the reward, but no observations.
    """

    def __init__(self, env: EnvBase, open_loop: OpenLoop, steps: int) -> None:
        super().__init__(env, open_loop.policy, steps)
        self._open_loop, self._base = open_loop, trading_env(env)
        self._rewards = [each for each in pipeline(env) if isinstance(each, Reward)]

    @classmethod
    def of(cls, env: EnvBase, policy: Policy, steps: int) -> "OpenLoopCollector | None":
        """Return None if a reward or a rule needs the steps one by one."""
        kinds = (MarketFeature, Normalize, RiskModel, LogReturn, Profit, ExcessReturn, MeanVariance)
        may_end = any(isinstance(r, MaxDrawdown | ProfitTarget) for r in trading_env(env).rules)
        is_regular = not isinstance(trading_env(env).schedule, CalendarSchedule)
        if may_end or not is_regular or not all(isinstance(each, kinds) for each in pipeline(env)):
            return None
        open_loop = OpenLoop.of(policy, env)
        return None if open_loop is None else cls(env, open_loop, steps)

    def collect(self) -> TensorDictBase:
        self._open_loop.policy, parts, left = self.agent, [], self._steps
        while left:
            parts.append(self._until_reset(left))
            left -= parts[-1].shape[1]
            self._step = self._step.update(self._base.observe({}))
            if (done := parts[-1].get(("next", keys.DONE))[:, -1]).any():
                self._step = self._env.reset(self._step.set(keys.RESET, done))
        self._step = self._step.detach()
        self._base.detach()
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _until_reset(self, steps: int) -> TensorDictBase:
        """Take that many steps, or fewer if an account ends or is ruined before."""
        base, every = self._base, self._base.decide_every
        start, steps = base.state, min(steps, math.ceil(base.bars_left / every))
        bar = start.bar + every * torch.arange(steps, device=base.device)[:, None]
        action = self._open_loop.actions(bar)
        assert isinstance(base.scheme, TargetScheme)
        targets = base.scheme.targets(action, base.market.tradable[bar], bar)
        history = base.run(targets, bars := min(steps * every, base.bars_left))
        if (ruin := history.first_halt()) is not None and math.ceil(ruin / every) < steps:
            base.adopt(start)
            return self._until_reset(math.ceil(ruin / every))
        closes = [*range(0, bars, every), bars]
        books = {keys.BAR: history.bar[closes], keys.EQUITY: history.equity[closes]}
        before = TensorDict({k: v[:-1] for k, v in books.items()}, bar.shape).flatten()
        after = TensorDict({k: v[1:] for k, v in books.items()}, bar.shape).flatten()
        after.set(keys.REWARD, simple_return(before.get(keys.EQUITY), after.get(keys.EQUITY)))
        for reward in self._rewards:
            after = reward._step(before, after)
        done = torch.zeros(*bar.shape, 1, dtype=torch.bool, device=base.device)
        done[-1] = (base.state.halted > 0) | (base.state.bar >= base.state.end)[:, None]
        taken = before.set("next", after).reshape(bar.shape).set(("next", keys.DONE), done)
        return taken.set(keys.ACTION, action).transpose(0, 1)


class ExternalCollector:
    """A TorchRL collector, or any other iterable of rollouts, whose state we cannot keep."""

    lagging, continuous = False, False

    def __init__(self, rollouts: Iterable[TensorDictBase]) -> None:
        self._rollouts = rollouts
        self._iterator: Iterator[TensorDictBase] | None = None

    def collect(self) -> TensorDictBase:
        """Return the next `[accounts, steps]` rollout. Raises `Exhausted` if there is none."""
        if self._iterator is None:
            self._iterator = iter(self._rollouts)
        elif hasattr(self._rollouts, "update_policy_weights_"):
            self._rollouts.update_policy_weights_()
        if (rollout := next(self._iterator, None)) is None:
            raise Exhausted
        if rollout.get(("collector", "mask"), None) is not None:
            raise UserError("The collector pads its rollouts with zeros. Leave out split_trajs.")
        rollout = rollout.reshape(-1, rollout.shape[-1]).exclude("collector").clone()
        rollout.names = None
        return rollout

    def close(self) -> None:
        """Do nothing: the collector is the user's to shut down."""

    def snapshot(self) -> dict[str, Any]:
        return {}

    def restore(self, saved: dict[str, Any]) -> None:
        log.warning(
            f"The state of {type(self._rollouts).__name__} is not in the checkpoint, so resuming "
            "is not exact: its accounts start new episodes."
        )


class Exhausted(Exception):
    """An `ExternalCollector` has no more rollouts."""


AnyCollector = Collector | WorkerCollector | ExternalCollector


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
    def open(self, env: EnvBase, policy: Policy, steps: int) -> AnyCollector: ...


@dataclass(frozen=True, kw_only=True)
class External(CollectorConfig):
    """Takes the rollouts of a collector that the user has made."""

    rollouts: Iterable[TensorDictBase]

    def steps(self, env: EnvBase, usual: int) -> int:
        frames = getattr(self.rollouts, "requested_frames_per_batch", None)
        return max(frames // env.batch_size.numel(), 1) if frames else usual

    def open(self, env: EnvBase, policy: Policy, steps: int) -> AnyCollector:
        return ExternalCollector(self.rollouts)


class Single(CollectorConfig):
    """Gathers experience in the training process."""

    def open(self, env: EnvBase, policy: Policy, steps: int) -> AnyCollector:
        return Collector(env, policy, steps)


@checked
@dataclass(frozen=True, kw_only=True)
class Sync(CollectorConfig):
    """`workers` processes share the accounts, and wait for fresh weights before each batch."""

    workers: Count = 2
    lagging = False

    def open(self, env: EnvBase, policy: Policy, steps: int) -> AnyCollector:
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
    stacked = TensorDict({}, [len(steps[0]), len(steps), *steps[0].shape[1:]], steps[0].device)
    for key in steps[0].keys():  # noqa: SIM118
        values = [step.get(key, None) for step in steps]
        old = None if spare is None else spare.get(key, None)
        if isinstance(values[0], TensorDictBase):
            stacked.set(key, _stack(values, old))
        elif all(value is not None for value in values):
            stacked.set(key, torch.stack(values, 1, out=old))
    return stacked
