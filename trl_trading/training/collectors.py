"""Gathering experience."""

import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from trl_trading.envs import TradingEnv
from trl_trading.envs.gym import replayable
from trl_trading.envs.wrapping import unwrap
from trl_trading.errors import UserError
from trl_trading.options import Count, checked
from trl_trading.policies import Policy

with warnings.catch_warnings():
    # TorchRL warns about its own deprecated classes as it defines them.
    warnings.filterwarnings("ignore", ".*inherits from WeightUpdaterBase", DeprecationWarning)
    from torchrl import collectors as torchrl_collectors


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

    @abstractmethod
    def close(self) -> None: ...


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
    """TorchRL's `Collector`, in this process."""

    def open(self, env: EnvBase, policy: Policy, steps: int) -> Stream:
        return _InProcess(env, policy, steps)


class _InProcess(Stream):
    def __init__(self, env: EnvBase, policy: Policy, steps: int) -> None:
        self._env = env
        self._collector = torchrl_collectors.Collector(
            env,
            policy,
            frames_per_batch=steps * env.batch_size.numel(),
            trust_policy=True,
            use_buffers=True,
            track_traj_ids=False,
            auto_register_policy_transforms=False,
        )

    def next(self) -> TensorDictBase:
        # The tensors are reused by the next call, which saves copying them.
        rollout = self._collector.rollout().copy()
        rollout.names = None
        return rollout

    def snapshot(self) -> dict[str, Any]:
        step = self._collector._carrier.to_dict()
        if isinstance(base := unwrap(self._env), TradingEnv):
            return {"env": base.get_state().to_dict(), "step": step}
        return {"episodes": [each.snapshot() for each in replayable(base)], "step": step}

    def restore(self, saved: dict[str, Any]) -> None:
        if isinstance(base := unwrap(self._env), TradingEnv):
            base.set_state(TensorDict(saved["env"]))
        else:
            for each, episode in zip(replayable(base), saved["episodes"], strict=True):
                each.restore(episode)
        step = TensorDict(saved["step"], base.batch_size).to(base.device or "cpu")
        self._collector._carrier = step.clear_device_()

    def close(self) -> None:
        self._collector.shutdown(close_env=False)
