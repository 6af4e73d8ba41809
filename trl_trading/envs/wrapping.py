"""Getting from one transformed env to another."""

import copy
from typing import Any

from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torchrl.envs import CatFrames, Compose, EnvBase, Transform, TransformedEnv

from trl_trading.envs.lean import LeanEnv
from trl_trading.envs.trading import TradingEnv
from trl_trading.errors import UserError


def unwrap(env: EnvBase) -> EnvBase:
    """The env under any transforms."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def trading_env(env: EnvBase) -> TradingEnv:
    """The `TradingEnv` under any transforms."""
    if not isinstance(base := unwrap(env), TradingEnv):
        raise UserError(f"This works on a market, not on {type(base).__name__}. Use a trading env.")
    return base


def pipeline(env: EnvBase) -> list[Transform]:
    """The transforms of `env`, in order, out of any `Compose`."""

    def flatten(transform: Transform) -> list[Transform]:
        if isinstance(transform, Compose):
            return [leaf for child in transform for leaf in flatten(child)]
        return [transform]

    if not isinstance(env, TransformedEnv):
        return []
    return pipeline(env.base_env) + flatten(env.transform)


def derive(env: EnvBase, **changes: Any) -> TransformedEnv:
    """`env` with other `TradingEnv` arguments, such as another period, and the same transforms.

    Fitted statistics are shared with `env`, and transforms that learn as they go are frozen.
    """
    return rewrap(env, trading_env(env).replace(**changes))


def rewrap(env: EnvBase, base: EnvBase) -> TransformedEnv:
    """`base` under copies of `env`'s transforms as they are now."""
    return LeanEnv(base, Compose(*map(frozen, pipeline(env))))


def is_shipped(transform: Transform) -> bool:
    return type(transform).__module__.startswith("trl_trading.")


def frozen(transform: Transform) -> Transform:
    """A copy for another env, which leaves the original's statistics and memory alone."""
    if hasattr(transform, "frozen_copy") and getattr(transform, "initialized", True):
        return transform.frozen_copy().clone()
    clone = transform.clone()
    for name, buffer in clone.named_buffers(recurse=False):
        if is_lazy(buffer) or isinstance(clone, CatFrames):  # its frames are per account
            like: dict[str, Any] = {"device": buffer.device, "dtype": buffer.dtype}
            clone._buffers[name] = UninitializedBuffer(**like)
        else:
            clone._buffers[name] = buffer.clone()
    return clone


def independent(transform: Transform) -> Transform:
    """A copy that shares nothing with the original, once it is put on an env of its own."""
    clone = frozen(transform)
    made: dict[int, Any] = {}  # stands in for what torch cannot copy
    for value in [*clone.buffers(), *(v for part in clone.modules() for v in vars(part).values())]:
        if is_lazy(value) or isinstance(value, EnvBase):
            made[id(value)] = value
        elif isinstance(value, Tensor) and not value.is_leaf:  # left by `pathwise`
            made[id(value)] = value.detach().clone()
    return copy.deepcopy(clone, made)
