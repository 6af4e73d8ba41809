"""Any `TensorDictModule` as a policy that can be stored, traded and exported."""

import copy
import inspect
import logging
import math
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, TensorDictPrimer

from trl_trading import keys
from trl_trading.envs.transformed import pipeline
from trl_trading.errors import UserError
from trl_trading.policies.agent import as_agent
from trl_trading.policies.graph import Graph, trace
from trl_trading.policies.policy import Policy
from trl_trading.policies.specs import Key, Shape, Specs, tupled

log = logging.getLogger(__name__)
_EXAMPLES = 7  # accounts to trace on


@dataclass(frozen=True)
class ModuleDescription:
    """What a policy folder says of a user's module, beside its weights.

    Attributes:
        inputs: each entry of the env that it reads, with one account's shape and its dtype.
        states: each recurrent state: the entry it is read from, that it is written to, its shape.
        graph: the traced operations, or else
        rebuild: the import path of a function that builds the module.
    """

    inputs: tuple[tuple[Key, Shape, str], ...]
    states: tuple[tuple[Key, Key, Shape], ...]
    graph: dict[str, Any] | None = None
    rebuild: str | None = None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "ModuleDescription":
        return cls(
            tupled(saved["inputs"]), tupled(saved["states"]), saved["graph"], saved["rebuild"]
        )

    @property
    def in_keys(self) -> list[Key]:
        return [key for key, *_ in (*self.inputs, *self.states)]

    @property
    def out_keys(self) -> list[Key]:
        return [keys.ACTION, *(written for _, written, _ in self.states)]


class ModulePolicy(Policy):
    """A user's module behind our interface. Its recurrent states lie side by side in ours."""

    def __init__(self, module: nn.Module, description: ModuleDescription, specs: Specs) -> None:
        in_keys = [key for key, *_ in description.inputs]
        state = [keys.RNN_STATE] if description.states else []
        TensorDictModule.__init__(self, nn.Identity(), [*in_keys, *state], [keys.ACTION, *state])
        self.network, self.layout, self._specs = module, description, specs
        self._sizes = [math.prod(shape) for *_, shape in description.states]

    @classmethod
    def load(
        cls, description: ModuleDescription, specs: Specs, weights: Mapping[str, Tensor]
    ) -> "ModulePolicy":
        own = {name.removeprefix("network."): value for name, value in weights.items()}
        if description.graph is not None:
            return cls(Graph(description.graph, own), description, specs)
        module = _rebuilt(str(description.rebuild))
        module.load_state_dict(own)
        return cls(module, description, specs)

    @property
    def rnn(self) -> None:
        return None

    @property
    def specs(self) -> Specs:
        return self._specs

    @property
    def is_asset_agnostic(self) -> bool:
        return False

    @property
    def state_size(self) -> int:
        return sum(self._sizes)

    def description(self) -> dict[str, Any]:
        return {"module": vars(self.layout)}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        description = self.layout
        values = [tensordict.get(key) for key, *_ in description.inputs]
        if self._sizes:
            starts, state = tensordict.get(keys.IS_INIT), tensordict.get(keys.RNN_STATE, None)
            state = torch.zeros_like(starts, dtype=torch.float32) if state is None else state
            parts = (state * ~starts).expand(-1, self.state_size).split(self._sizes, -1)
            values += [p.reshape(-1, *s[2]) for p, s in zip(parts, description.states, strict=True)]
        is_graph = isinstance(self.network, Graph)
        action, *states = (self.network if is_graph else _Function(self.network, description))(
            *values
        )
        if states:
            tensordict.set(keys.RNN_STATE, torch.cat([each.flatten(1) for each in states], -1))
        return tensordict.set(keys.ACTION, action.reshape(-1, *self.specs.action_shape))


class _Traceable(TensorDict):
    """A TensorDict that keeps a symbolic batch size in `reshape`, which TorchRL's RNNs call."""

    def reshape(self, *shape: Any) -> Any:
        sizes = tuple(shape[0]) if isinstance(shape[0], Sequence) else shape
        if sizes == (-1,):
            sizes = (math.prod(self.shape),)
        entries = self.items(True, True)
        return _Traceable({k: v.reshape(*sizes, *v.shape[self.ndim :]) for k, v in entries}, sizes)

    def unsqueeze(self, dim: int) -> Any:
        at = dim % (self.ndim + 1)
        return self.reshape(*self.shape[:at], 1, *self.shape[at:])


class _Function(nn.Module):
    """A `TensorDictModule` as a function of tensors."""

    def __init__(self, module: nn.Module, description: ModuleDescription) -> None:
        super().__init__()
        self.module, self._keys = module, (description.in_keys, description.out_keys)

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        kind = _Traceable if torch.compiler.is_compiling() else TensorDict
        step = kind(batch_size=values[0].shape[:1])
        for key, value in zip(self._keys[0], values, strict=True):
            step.set(key, value)
        step = self.module(step)
        return tuple(step.get(key) for key in self._keys[1])


def as_policy(
    module: TensorDictModuleBase, env: EnvBase, rebuild: Callable[[], nn.Module] | str | None
) -> ModulePolicy:
    """Trace `module` on `env`'s entries, or keep its weights for the function that rebuilds it."""
    step, specs = env.reset(), Specs.of(env)
    if any(map(is_lazy, module.state_dict().values())):
        raise UserError("The module has lazy layers that have never run. Save it after training.")
    known = {k: v.clone() for k, v in module.state_dict().items() if isinstance(v, Tensor)}
    try:
        acted = as_agent(module).decide(step.clone())
    except (KeyError, RuntimeError, TypeError) as error:
        lacking = [key for key in module.in_keys if step.get(key, None) is None]
        reason = f"it has no {lacking[0]!r}" if lacking else str(error).strip().splitlines()[0]
        raise UserError(
            f"The module cannot act on this env: {reason.rstrip('.')}. Give the env that it was "
            "trained on, with all its transforms."
        ) from error
    if acted.get(keys.ACTION, None) is None:
        raise UserError("The module writes no 'action'. Give the actor, or add that out_key.")
    if changed := [k for k, v in known.items() if not torch.equal(v, module.state_dict()[k])]:
        raise UserError(
            f"The module changes its {changed[0]!r} as it acts, which a paper account could not "
            "keep. Hold its state in the TensorDict, as TorchRL's LSTMModule does."
        )
    description = _describe(module, env, step, acted)
    if rebuild is not None:
        path = _import_path(rebuild)
        try:
            return ModulePolicy.load(replace(description, rebuild=path), specs, known)
        except RuntimeError as error:
            raise UserError(
                f"The module that {path} builds does not take these weights. "
                "Make it build the same network."
            ) from error
    examples = [step.get(key)[:1].cpu() for key, *_ in description.inputs]
    examples += [torch.zeros(1, *shape) for *_, shape in description.states]
    examples = [each.expand(_EXAMPLES, *each.shape[1:]).clone() for each in examples]
    function = _Function(copy.deepcopy(module).cpu(), description)
    try:
        with as_agent(function).evaluating():
            graph = trace(function, examples)
    except Exception as error:  # torch reports a branch on values in many ways
        reason = str(error).strip().splitlines()[0][:200].rstrip(".")
        raise UserError(
            f"This module cannot be traced: {reason}. Pass rebuild=, a function without arguments "
            "in a module of yours that builds it again."
        ) from error
    return ModulePolicy(graph, replace(description, graph=graph.description), specs)


def _describe(
    module: TensorDictModuleBase, env: EnvBase, step: TensorDictBase, acted: TensorDictBase
) -> ModuleDescription:
    primers = (each for each in pipeline(env) if isinstance(each, TensorDictPrimer))
    primed = {key for each in primers for key in each.primers.keys(True, True)}
    inputs, states = [], []
    for key in dict.fromkeys(map(unravel_key, module.in_keys)):
        later, value = unravel_key(("next", key)), step.get(key, None)
        is_given = value is not None and key not in primed
        if acted.get(later, None) is not None or (key in module.out_keys and not is_given):
            written = key if acted.get(later, None) is None else later
            if (state := acted.get(written, None)) is not None:
                states.append((key, written, tuple(state.shape[1:])))
        elif is_given:
            inputs.append((key, tuple(value.shape[1:]), str(value.dtype).removeprefix("torch.")))
    if not inputs:
        raise UserError("The module reads nothing that the env gives. Check its in_keys.")
    return ModuleDescription(tuple(inputs), tuple(states))


def _import_path(rebuild: Callable[[], nn.Module] | str) -> str:
    if not isinstance(rebuild, str):
        if not inspect.isfunction(rebuild) or "<" in rebuild.__qualname__:
            raise UserError("rebuild should be a function that is defined at the top of a module.")
        rebuild = f"{rebuild.__module__}.{rebuild.__qualname__}"
    if rebuild.startswith("__main__"):
        log.warning(
            f"{rebuild} is defined in this script, so no other process can load the run. Move it "
            "to a module, and import it from there."
        )
    return rebuild


def _rebuilt(path: str) -> nn.Module:
    """Call the user's function. A stored path can call nothing of Python's own library."""
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {path}, which rebuilds this policy: {error}. Put its module in the "
            "working folder or on PYTHONPATH."
        ) from error
    is_own = (
        inspect.isfunction(function)
        and function.__module__.partition(".")[0] not in sys.stdlib_module_names
    )
    if not (is_own and isinstance(module := function(), TensorDictModuleBase)):
        raise UserError(f"{path} should be a function of yours that returns a TensorDictModule.")
    return module
