"""The reverse of `build`: the config that builds an env again."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torchrl.envs
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.envs import CatTensors, EnvBase, TensorDictPrimer, TimeMaxPool

from trl_trading.envs import RandomEpisodes, TradingEnv
from trl_trading.envs.transformed import pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.experiment.build import CONSTRAINT_KEYS
from trl_trading.experiment.config import Config, Node
from trl_trading.transforms import Columns
from trl_trading.utils.parts import is_builtin

log = logging.getLogger(__name__)
_MISSING = object()
_KEPT_OTHERWISE: dict[tuple[type, str], Callable[[Any], Any]] = {
    (CatTensors, "out_key"): lambda part: part.out_keys[0],
    (TimeMaxPool, "T"): lambda part: part.buffer_size,
}


def describe_env(env: EnvBase, start: Config) -> Config:
    """Return `start` with the `env` and `transforms` that build `env`, in whatever way it was made.

    A `TensorDictPrimer` is left out, because a saved policy starts its own states.
    """
    transforms = [each for each in pipeline(env) if not isinstance(each, TensorDictPrimer)]
    nodes: dict[str, Node | None] = {}
    for transform in transforms:
        name, node = vars(transform).get("_config") or (
            type(transform).__name__.lower(),
            node_of(transform),
        )
        nodes[name if name not in nodes else f"{name}_{len(nodes)}"] = node
    shown = [name for each in transforms if isinstance(each, Columns) for name in each.names]
    data = start.data | {"features": [name for name in start.data["features"] if name in shown]}
    return replace(start, data=data, env=_env_node(trading_env(env), start.env), transforms=nodes)


def _env_node(env: TradingEnv, start: Node) -> Node:
    if own := [rule for rule in env.rules if not is_builtin(rule)]:
        raise UserError(f"A config cannot name the rule {type(own[0]).__name__}. Use an overlay.")
    scheme = node_of(env.scheme)
    parts: list[Any] = [
        env.stated_account,
        *env.rules,
        *([env.episodes] if isinstance(env.episodes, RandomEpisodes) else []),
    ]
    stated = {
        k: v for part in parts for k, v in asdict(part).items() if v is not None or k != "timezone"
    }
    kept = start if start["_target_"] == scheme["_target_"] else dict.fromkeys(start)
    if not is_builtin(env):
        scheme = scheme | {"scheme": scheme["_target_"]} | node_of(env, env.own_arguments)
    return (
        kept
        | dict.fromkeys((*CONSTRAINT_KEYS, "volatility_bars"))  # they are among the transforms now
        | _plain(stated | {"num_envs": env.num_envs, "decide_every": env.decision_interval})
        | scheme
    )


def node_of(part: Any, arguments: Node | None = None) -> Node:
    """Return the node that constructs `part`: its class, and the arguments that it was given."""
    kind = type(part)
    target = f"{kind.__module__}.{kind.__qualname__}"
    if is_builtin(part):
        target = f"{'.'.join(kind.__module__.split('.')[:2])}.{kind.__name__}"
    elif getattr(torchrl.envs, kind.__name__, None) is kind:  # its own module is private
        target = f"torchrl.envs.{kind.__name__}"
    if "<locals>" in target:
        raise UserError(
            f"{kind.__name__} is defined within a function, so no run can import it. Move it out."
        )
    if kind.__module__ == "__main__":
        log.warning(
            f"{kind.__name__} is defined in this script, so no other process can load the run. "
            "Move it to a module, and import it from there."
        )
    if arguments is None:
        is_recorded = "_arguments" in vars(part)
        arguments = _recorded_arguments(part) if is_recorded else _inferred_arguments(part)
    node = {"_target_": target}
    for name, value in arguments.items():
        try:
            node[name] = _plain(value)
        except TypeError as error:
            raise UserError(
                f"A config cannot hold the {error} that {kind.__name__} has as {name}. Give it "
                "numbers, text or lists of those, and keep tensors in buffers."
            ) from None
    return node


def _recorded_arguments(part: Any) -> dict[str, Any]:
    args, kwargs = part._arguments
    names = list(inspect.signature(type(part).__init__).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


def _inferred_arguments(part: Any) -> dict[str, Any]:
    """Read each argument from the attribute of its name, where TorchRL's transforms keep them."""
    found = {}
    for name, parameter in list(inspect.signature(type(part).__init__).parameters.items())[1:]:
        value = getattr(part, name, getattr(part, f"_{name}", _MISSING))
        if read := _KEPT_OTHERWISE.get((type(part), name)):
            value = read(part)
        if parameter.kind is parameter.VAR_POSITIONAL and value is not _MISSING:
            raise UserError(
                f"A config cannot hold the unnamed arguments of {type(part).__name__}. Leave it "
                "out, or subclass it with named ones."
            )
        if isinstance(value, Tensor):
            value = _MISSING if is_lazy(value) else value.tolist()
        is_optional = parameter.default is not parameter.empty
        if value is _MISSING or callable(value) or (is_optional and value is parameter.default):
            continue
        if is_optional and value == [] and name.endswith("_inv"):
            continue
        try:
            found[name] = _plain(value)
        except TypeError:
            if not is_optional:
                found[name] = value
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if not isinstance(value, int | float | str | None):
        raise TypeError(type(value).__name__)
    return value
