"""A replay buffer that stores the time and the account, not the market.

TorchRL's prioritised sampler needs an extension that does not load on torch 2.13, and its
`MultiStep` leaves `terminated` on the wrong step. So both are written here.
"""

import logging
from typing import Any

import torch
import torchrl.data
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import LazyTensorStorage, RandomSampler
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs import TradingEnv
from trl_trading.envs.transformed import pipeline, unwrap
from trl_trading.transforms import MarketFeature
from trl_trading.utils.parts import is_pure, overrides

logging.getLogger("torchrl").addFilter(lambda record: "LazyTensorStorage" not in str(record.msg))


def gatherable_features(env: EnvBase) -> list[MarketFeature]:
    """The features that can be gathered again from a step's bar, and so need no storing."""
    transforms = pipeline(env)
    return [
        feature
        for index, feature in enumerate(transforms)
        # A later transform of the user's may change the entry.
        if isinstance(feature, MarketFeature)
        and isinstance(unwrap(env), TradingEnv)
        and not overrides(feature, "observe", "_call", "_step", "_reset")
        and all(is_pure(t) or isinstance(t, MarketFeature) for t in transforms[index + 1 :])
    ]


class ReplayBuffer:
    """The last `capacity` items: transitions, or sequences of them.

    Market features are left out, and gathered again by bar when a sample is drawn.

    Args:
        priority: sample in proportion to each item's error to this power; 0 is uniform.
    """

    def __init__(self, env: EnvBase, capacity: int, priority: float = 0.0) -> None:
        self._features = gatherable_features(env)
        self._sampler = _PrioritizedSampler(capacity, priority) if priority else None
        self._buffer = torchrl.data.ReplayBuffer(
            storage=LazyTensorStorage(capacity, device=env.device or "cpu"),
            sampler=self._sampler or RandomSampler(),
        )
        self._sampled = torch.zeros(0, dtype=torch.int64)

    def __len__(self) -> int:
        return len(self._buffer)

    def add(self, items: TensorDictBase) -> None:
        names = [feature.name for feature in self._features]
        newest = items[-self._buffer.storage.max_size :]
        self._buffer.extend(newest.exclude(*names, *(("next", name) for name in names)))

    def sample(self, count: int, correction: float = 1.0) -> TensorDictBase:
        """`correction`, from 0 to 1, is how fully the weights undo the bias of priorities."""
        batch, info = self._buffer.sample(count, return_info=True)
        self._sampled = info["index"]
        for part in batch, batch.get("next"):
            for feature in self._features:
                part.set(feature.name, feature.gather(part.get(keys.BAR)))
        if self._sampler is not None:
            weight = info[keys.PRIORITY_WEIGHT] ** correction
            spread = weight.view(-1, *[1] * (batch.ndim - 1)).expand(batch.shape)
            batch.set(keys.PRIORITY_WEIGHT, spread.to(batch.device))
        return batch

    def reprioritize(self, errors: Tensor) -> None:
        """Give the latest sample's items the priorities for these errors."""
        if self._sampler is not None:
            self._sampler.update_priority(self._sampled, errors)

    def snapshot(self) -> dict[str, Any]:
        if not len(self):
            return {}
        items = self._buffer.storage[: len(self)].clone()
        saved = {"items": items.to_dict(), "shape": list(items.shape)}
        return saved | {"writer": self._buffer.writer.state_dict(), **self._priorities()}

    def restore(self, saved: dict[str, Any]) -> None:
        if saved:
            self._buffer.extend(TensorDict(saved["items"], saved["shape"]))
            self._buffer.writer.load_state_dict(saved["writer"])
            if self._sampler is not None:
                self._sampler.load_state_dict(saved)

    def _priorities(self) -> dict[str, Any]:
        return {} if self._sampler is None else self._sampler.state_dict()


class _PrioritizedSampler(RandomSampler):
    """Proportional priorities in plain torch; TorchRL's own need an extension that may not load."""

    def __init__(self, capacity: int, power: float) -> None:
        super().__init__()
        self._power, self._highest = power, 1.0
        self._priorities = torch.zeros(capacity, dtype=torch.float64)

    def sample(self, storage: LazyTensorStorage, batch_size: int) -> tuple[Tensor, dict[str, Any]]:
        bounds = self._priorities[: len(storage)].cumsum(0)
        draws = torch.rand(batch_size, dtype=torch.float64) * bounds[-1]
        index = torch.searchsorted(bounds, draws).clamp_max(len(storage) - 1)
        chosen = self._priorities[index]
        return index, {keys.PRIORITY_WEIGHT: (chosen.min() / chosen).float()}

    def extend(self, index: Tensor) -> None:
        self._priorities[index.cpu()] = self._highest

    def update_priority(self, index: Tensor, priority: Tensor, **_: Any) -> None:
        values = (priority.cpu().double() + 1e-6) ** self._power
        self._priorities.scatter_reduce_(0, index.cpu(), values, "amax", include_self=False)
        self._highest = max(self._highest, float(values.max()))

    def state_dict(self) -> dict[str, Any]:
        return {"priorities": self._priorities, "highest": self._highest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._priorities, self._highest = state_dict["priorities"].clone(), state_dict["highest"]
