"""Copying a part with all its state."""

import copy
from collections.abc import Iterable
from multiprocessing.synchronize import SemLock
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer
from torch.overrides import TorchFunctionMode
from torchrl.envs import EnvBase

from trl_trading.data import Bars
from trl_trading.envs.market import Market

Part = TypeVar("Part")


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` copy the non-leaf tensors that `loss=pathwise` leaves, by detaching them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def deep_copy(part: Part, shared: Iterable[object] = ()) -> Part:
    """Deep-copy `part`, sharing only `shared`, the env, its data and uncopyable attributes.

    An open file and a lock are examples of uncopyable attributes.
    """
    memo: dict[int, Any] = {id(each): each for each in shared}
    owners = list(part.modules()) if isinstance(part, nn.Module) else [part]
    for owner in owners:
        for value in [*vars(owner).values(), *vars(owner).get("_buffers", {}).values()]:
            if isinstance(value, EnvBase | Bars | Market | SemLock):
                memo[id(value)] = value
            elif isinstance(value, UninitializedBuffer):
                like: dict[str, Any] = {"device": value.device, "dtype": value.dtype}
                memo[id(value)] = UninitializedBuffer(**like)
    clone = copy.copy(part)
    memo[id(part)] = clone
    with _Detaching():
        for value in (v for owner in owners for n, v in vars(owner).items() if n != "_modules"):
            try:
                copy.deepcopy(value, memo)
            except (TypeError, RuntimeError):
                memo[id(value)] = value
        vars(clone).update(copy.deepcopy(vars(part), memo))
    return clone
