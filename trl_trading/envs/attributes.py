"""Saving the state that user-defined parts keep in plain attributes, outside any state dict."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from trl_trading.envs.trading import TradingEnv
from trl_trading.envs.transformed import pipeline, unwrap
from trl_trading.utils.parts import is_user_defined

_MAX_VALUES = 1_000_000  # a larger array is taken for market data, not state
_FRAMEWORK = {*vars(nn.Module()), "_container", "_parent", "env", "_arguments", "_config"}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}


class AttributeState:
    """Saves the attributes of user-defined transforms, schemes and envs.

    Construct it before the env's first reset.

    Numbers, text, arrays, tensors, random generators, and containers and objects of those are kept
    as JSON. An attribute that never changes is left out, since it may be a table of other bars.
    """

    def __init__(self, env: EnvBase) -> None:
        _ = env.observation_spec  # makes the transforms compute their tables
        base = unwrap(env)
        parts = [*pipeline(env), *([base.scheme] if isinstance(base, TradingEnv) else []), base]
        self._parts = {
            str(number): part for number, part in enumerate(parts) if is_user_defined(part)
        }
        self._first = dict(self._encoded())

    def dumps(self) -> str:
        """Serialise the attributes that have changed since construction, as JSON."""
        return json.dumps({k: text for k, text in self._encoded() if self._first.get(k) != text})

    def loads(self, text: str) -> None:
        owners = dict(self._owners())
        for path, value in json.loads(text).items():
            owner, _, name = path.rpartition("/")
            if owner in owners:
                held, new = vars(owners[owner]).get(name), _decode(json.loads(value))
                if isinstance(held, dict) and isinstance(new, dict):  # it may be a defaultdict
                    held.clear()
                    for key, item in new.items():
                        held[key] = item
                else:
                    vars(owners[owner])[name] = new

    def _encoded(self) -> Iterator[tuple[str, str]]:
        for path, owner in self._owners():
            for name in (
                vars(owner).keys() - _FRAMEWORK - getattr(owner, "framework_attributes", set())
            ):
                with suppress(TypeError):
                    yield f"{path}/{name}", json.dumps(_encode(vars(owner)[name]))

    def _owners(self) -> Iterator[tuple[str, Any]]:
        """Yield each part, and every user-defined object nested in it, with its path."""
        pending, seen = list(self._parts.items()), set()
        for path, owner in pending:
            if id(owner) not in seen:
                seen.add(id(owner))
                yield path, owner
                inner = vars(owner) | vars(owner).get("_modules", {})
                pending += [
                    (f"{path}/{name}", each)
                    for name, each in inner.items()
                    if name not in vars(owner).get("framework_attributes", ())
                    and hasattr(each, "__dict__")
                    and is_user_defined(each)
                    and not isinstance(each, type)
                ]


def _encode(value: Any) -> Any:
    """Encode a value for JSON. Raise `TypeError` if it is unsupported or too large."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.numel() <= _MAX_VALUES:
        return ["tensor", _encode(value.numpy(force=True)), str(value.device)]
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MAX_VALUES:
        if value.dtype.kind in "biuf":
            return ["array", value.tolist(), value.dtype.name, value.shape]
    elif type(value) in (list, tuple, set, deque):
        return [type(value).__name__, [*map(_encode, value)], getattr(value, "maxlen", None)]
    elif isinstance(value, pd.Timestamp):
        return ["time", value.isoformat()]
    elif isinstance(value, dict):
        return ["dict", [*map(_encode, value.items())]]
    elif isinstance(value, torch.Generator):
        return ["torch_generator", value.get_state().tolist(), str(value.device)]
    elif isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return ["numpy_generator", value.bit_generator.state]
    raise TypeError(type(value))


def _decode(encoded: Any) -> Any:
    match encoded:
        case ["tensor", array, device]:
            return torch.tensor(
                _decode(array), device=device if torch.cuda.is_available() else None
            )
        case ["array", values, dtype, shape]:
            return np.array(values, dtype).reshape(shape)[()]
        case ["deque", items, longest]:
            return deque(map(_decode, items), longest)
        case ["time", text]:
            return pd.Timestamp(text)
        case ["dict", items]:
            return dict(map(_decode, items))
        case ["torch_generator", state, device]:
            return torch.Generator(device).set_state(torch.tensor(state, dtype=torch.uint8))
        case ["numpy_generator", state]:
            generator = np.random.default_rng()
            generator.bit_generator.state = state
            return generator
        case [kind, items, _]:
            return _SEQUENCES[kind](map(_decode, items))
    return encoded
