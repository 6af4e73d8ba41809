"""Getting from one transformed env to another."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torchrl.envs import CatFrames, Compose, EnvBase, TimeMaxPool, Transform, TransformedEnv

from trl_trading.envs.copying import deep_copy
from trl_trading.envs.lean import LeanEnv
from trl_trading.envs.trading import TradingEnv
from trl_trading.errors import UserError

_LIBRARIES = ("trl_trading", "torchrl", "torch", "tensordict", "numpy", "pandas")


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


def derive(env: EnvBase, **changes: Any) -> LeanEnv:
    """`env` with other `TradingEnv` arguments, such as another period, and the same transforms.

    Fitted statistics are shared with `env`, and transforms that learn as they go are frozen.
    """
    return rewrap(env, trading_env(env).replace(**changes))


def rewrap(env: EnvBase, base: EnvBase) -> LeanEnv:
    """`base` under copies of `env`'s transforms as they are now."""
    return LeanEnv(base, Compose(*map(frozen, pipeline(env))))


def is_shipped(part: object) -> bool:
    return type(part).__module__.startswith("trl_trading.")


def is_own(part: object) -> bool:
    """Whether its class is the user's: not ours, nor Python's, nor of a library that we use."""
    package = type(part).__module__.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def frozen(transform: Transform) -> Transform:
    """A copy for another env. Nothing that it does reaches the original's statistics or memory.

    Ours keep their memory in the TensorDict, so their copies share all their tables.
    """
    if is_shipped(transform):
        return transform.clone()
    if hasattr(transform, "frozen_copy") and getattr(transform, "initialized", True):
        return transform.frozen_copy().clone()
    clone = transform.clone()
    if isinstance(clone, CatFrames | TimeMaxPool):  # their frames are per account
        for name, buffer in clone.named_buffers(recurse=False):
            like: dict[str, Any] = {"device": buffer.device, "dtype": buffer.dtype}
            clone._buffers[name] = UninitializedBuffer(**like)
    shared = getattr(clone, "_shared_by_copies", ())
    return deep_copy(clone, [vars(clone).get(name) for name in shared])


def independent(transform: Transform) -> Transform:
    """A copy that shares nothing with the original, once it is put on an env of its own."""
    return deep_copy(frozen(transform))


def untrained(transforms: Iterable[Transform]) -> tuple[Transform, ...]:
    """Copies of transforms as a user passed them, which training the originals leaves alone."""

    def copied(transform: Transform) -> Transform:
        is_free = vars(transform).get("_container") is None
        return deep_copy(transform.clone()) if is_free else frozen(transform)

    return tuple(copied(each) if isinstance(each, Transform) else each for each in transforms)


def load_state(transform: nn.Module, state: Mapping[str, Any]) -> None:
    """`load_state_dict`, also for buffers that the transform makes only once it is on an env."""
    with warnings.catch_warnings(action="ignore"):  # VecNorm's, that it has no statistics yet
        own = transform.state_dict(keep_vars=True)
    state = {key: v for key, v in state.items() if not is_lazy(v)}
    modules, buffers = dict(transform.named_modules()), dict(transform.named_buffers())
    for key, value in state.items():
        path, _, name = key.rpartition(".")
        if not isinstance(value, Tensor) or not name.isidentifier() or "_extra_state" in key:
            continue
        if path not in modules:  # `TradingTransform.attach` gives it to the module that it makes
            vars(transform).setdefault("_saved_state", {})[key] = value
        elif key not in own or (
            key in buffers and not is_lazy(own[key]) and own[key].shape != value.shape
        ):
            vars(modules[path]).pop(name, None)
            modules[path]._buffers[name] = value.clone()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "VecNorm wasn't initialized")
        transform.load_state_dict(state, strict=False)
