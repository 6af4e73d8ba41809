"""Collecting in other processes, with TorchRL's multi-process collectors."""

import copy
import logging
import os
import signal
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv
from torchrl.weight_update import SharedMemWeightSyncScheme

from trl_trading.envs import TradingEnv, derive
from trl_trading.envs.transformed import frozen_clone, pipeline, set_training, unwrap
from trl_trading.errors import UserError
from trl_trading.policies import Policy
from trl_trading.utils.process import exit_with_parent

with warnings.catch_warnings():
    # TorchRL warns about its own deprecated classes as it defines them.
    warnings.filterwarnings("ignore", ".*inherits from WeightUpdaterBase", DeprecationWarning)
    from torchrl import collectors as torchrl_collectors


log = logging.getLogger(__name__)


class WorkerError(UserError):
    """A worker is gone. The learner is as it was after its last update."""


class WorkerCollector:
    """Workers run on the CPU. They start with the first batch, on seeds drawn from torch's."""

    def __init__(self, env: EnvBase, policy: Policy, steps: int, count: int, lagging: bool) -> None:
        self.lagging, self.continuous = lagging, not lagging
        self._env, self._policy, self._steps, self._count = env, policy, steps, count
        self._collector: Any = None
        self._sharing: Any = None

    def collect(self) -> TensorDictBase:
        try:
            if self._collector is None:
                self._start()
            self._theirs.load_state_dict(self._policy.state_dict())
            batches = [next(self._batches) for _ in range(self._count if self.lagging else 1)]
        except (RuntimeError, ValueError, EOFError, OSError) as error:
            raise WorkerError(
                "A collector worker died. Check the memory left and any traceback above; a script "
                "must call train under `if __name__ == '__main__':`."
            ) from error
        rollout = TensorDict.cat(batches).to(self._env.device).clear_device_()
        rollout.names = None
        return rollout.exclude("collector")

    def snapshot(self) -> dict[str, Any]:
        """Return nothing: the workers of a resumed run start new episodes."""
        return {}

    def restore(self, saved: dict[str, Any]) -> None:
        log.warning("Resuming with workers is not exact: their accounts start new episodes.")

    def close(self) -> None:
        if self._collector is not None:
            threads = torch.get_num_threads()
            # They hold nothing of value, and asking them to stop hangs if one is dead already.
            for process in self._collector.procs:
                with suppress(ValueError):  # TorchRL has closed it
                    process.kill()
                    process.join()
            with suppress(Exception):
                self._collector.shutdown(timeout=1)
            self._collector = None
            torch.set_num_threads(threads)
        if self._sharing is not None:  # also after a failed start
            self._sharing.shutdown()  # left to its finaliser, it can hang the interpreter's exit
            self._sharing = None

    def _start(self) -> None:
        accounts = self._env.batch_size.numel() // self._count
        seeds = torch.randint(2**31, (self._count,)).tolist()
        self._theirs = copy.deepcopy(self._policy).cpu().requires_grad_(False)
        # Workers read `_theirs` in place. The other way waits minutes for one that is dead.
        self._sharing = SharedMemWeightSyncScheme(atomic=False)
        options = {
            "frames_per_batch": accounts * self._steps * (1 if self.lagging else self._count),
            "num_threads": torch.get_num_threads(),
            "trust_policy": True,
            "weight_sync_schemes": {"policy": self._sharing},
            "auto_register_policy_transforms": False,
        }
        envs = _worker_envs(self._env, accounts, seeds)
        if self.lagging:
            self._collector = torchrl_collectors.MultiAsyncCollector(envs, self._theirs, **options)
        else:
            sync = torchrl_collectors.MultiSyncCollector
            self._collector = sync(envs, self._theirs, cat_results=0, use_buffers=True, **options)
        self._collector.set_seed(seeds[0])
        self._batches = iter(self._collector)


def _worker_envs(env: EnvBase, accounts: int, seeds: list[int]) -> list[Any]:
    base = unwrap(env)
    if not isinstance(base, TradingEnv):
        transforms = [frozen_clone(each) for each in pipeline(env)]
        if (settings := getattr(base, "settings", None)) is None:
            raise UserError("Workers cannot make copies of this env. Use collector=single.")
        settings = replace(settings, num_envs=accounts)
        return [partial(_other_env, settings, seed, transforms, _Guard()) for seed in seeds]
    # Sent as they are, their tensors go through shared memory: there is one panel for all.
    base.bars.share_memory()
    first = derive(env, device="cpu", num_envs=accounts).to("cpu")
    _ = first.observation_spec
    envs = [derive(first, seed=seed) for seed in seeds]
    for each in envs:
        _ = set_training(each, True).observation_spec
        each.base_env.guard = _Guard()
    return envs


def _other_env(settings: Any, seed: int, transforms: list[Transform], guard: object) -> EnvBase:
    env = TransformedEnv(settings.make(seed), Compose(*map(frozen_clone, transforms)))
    return set_training(env, True)


class _Guard:
    """On arriving in a worker, ties its life to the parent's."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_arrival, (os.getpid(),)


def _on_arrival(parent: int) -> _Guard:
    if os.getpid() != parent:
        # These often go to the whole process group. The parent needs one more batch to save.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
        exit_with_parent(parent)
    return _Guard()
