"""Our calls to the private parts of TensorDict and TorchRL, for which they have no public way.

The hooks that TorchRL documents for subclasses, such as `_step`, are called where they are needed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor


def unchecked_tensordict(
    entries: dict[str, Any], shape: torch.Size, device: torch.device | None
) -> TensorDict:
    """Wrap entries whose shapes are known to fit, without the checks that take most of the time."""
    return TensorDict._new_unsafe(entries, shape, device, nested=False)


def entries_of(tensordict: TensorDictBase) -> dict[str, Any]:
    """Return the dict behind a plain `TensorDict`. Setting an item of it skips the checks."""
    return tensordict._tensordict


def select_rows(data: TensorDictBase, rows: Tensor) -> TensorDictBase:
    """Return `data[rows]`, several times faster."""
    rows = rows.to(data.device or rows.device)
    shape = torch.Size([len(rows), *data.batch_size[1:]])
    return data._fast_apply(lambda value: value.index_select(0, rows), batch_size=shape)


def has_value_estimator(loss: Any) -> bool:
    """Whether a loss has one already. Reading `value_estimator` would make the default one."""
    return loss._value_estimator is not None


@contextmanager
def statistics_without_gradients(transforms: Iterable[Any]) -> Iterator[None]:
    """Keep `VecNormV2`'s updates out of the graph. They are in place, which autograd refuses."""
    running = [each for each in transforms if hasattr(each, "_stateful_update")]
    for each in running:
        each._stateful_update = torch.no_grad()(each._stateful_update)
    try:
        yield
    finally:
        for each in running:
            del each._stateful_update
