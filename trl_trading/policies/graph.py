"""A traced network as plain data: a list of ATen operations, which runs no code of its author's.

`torch.export.save` would hold pickles, and expressions that its loader evaluates.
"""

import io
import operator
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator, OpOverload

from trl_trading.errors import UserError

_ON_SIZES = {
    f.__name__: f
    for f in (
        operator.getitem,
        operator.add,
        operator.sub,
        operator.mul,
        operator.floordiv,
        operator.neg,
    )
}
_FORBIDDEN = ("from_file", "save", "_print")
_CHECKS = ("_assert", "sym_constrain_range")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def trace(module: nn.Module, examples: Sequence[Tensor]) -> "Graph":
    """Trace a function of tensors that gives a tuple of them. Their first axis stays free."""
    free = (tuple({0: torch.export.Dim.DYNAMIC} for _ in examples),)
    # When it fails, torch prints all that it has traced so far.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        program = torch.export.export(module, tuple(examples), dynamic_shapes=free)
        if any(isinstance(n.target, HigherOrderOperator) for n in program.graph.nodes):
            program = program.run_decompositions({})  # which inlines a block under `no_grad`
    stored, specs = program.state_dict | program.constants, program.graph_signature.input_specs
    tensors = {each.arg.name: stored[each.target] for each in specs if each.target is not None}
    graph = program.graph
    nodes = [
        n
        for n in graph.nodes
        if n.op == "call_function" and not any(c in str(n.target) for c in _CHECKS)
    ]
    read, needed = set(graph.output_node().all_input_nodes), []
    for node in reversed(nodes):
        if node in read or node.is_impure():
            read.update(node.all_input_nodes)
            needed.append(node)
    description = {
        "inputs": [each.arg.name for each in specs if each.target is None],
        "operations": [
            [
                node.name,
                _name(node.target),
                _encoded(node.args),
                {k: _encoded(v) for k, v in node.kwargs.items()},
            ]
            for node in reversed(needed)
        ],
        "outputs": _encoded(graph.output_node().args[0]),
    }
    names = {node.name for node in read}
    return Graph(description, {k: v.detach().clone() for k, v in tensors.items() if k in names})


class Graph(nn.Module):
    """Runs a traced description on `tensors`, its weights and constants by name."""

    def __init__(self, description: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.description = description
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        for _, name, *_ in description["operations"]:
            _operation(name)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values: dict[str, Any] = dict(zip(self.description["inputs"], inputs, strict=True))
        values |= {name: getattr(self, name) for name in self._buffers}

        def decoded(value: Any) -> Any:
            match value:
                case list():
                    return [decoded(each) for each in value]
                case {"value": name}:
                    return values[name]
                case {"float": text}:
                    return float(text)
                case {"device": _}:
                    return inputs[0].device
                case {"torch": name} if isinstance(getattr(torch, name), _CONSTANTS):
                    return getattr(torch, name)
            return value

        for result, name, arguments, options in self.description["operations"]:
            values[result] = _operation(name)(
                *decoded(arguments), **{k: decoded(v) for k, v in options.items()}
            )
        return tuple(decoded(self.description["outputs"]))


def _name(target: Any) -> str:
    if target in _ON_SIZES.values():
        return target.__name__
    if not str(target).startswith("aten."):
        raise UserError(f"it calls {target}, which is not one of torch's basic operations")
    return str(target)


def _operation(name: str) -> Any:
    if name in _ON_SIZES:
        return _ON_SIZES[name]
    namespace, function, overload = name.split(".")
    found = getattr(getattr(torch.ops.aten, function), overload)
    if namespace != "aten" or function in _FORBIDDEN or not isinstance(found, OpOverload):
        raise ValueError(f"{name} is not an operation on tensors")
    return found


def _encoded(value: Any) -> Any:
    if isinstance(value, torch.fx.Node):
        return {"value": value.name}
    if isinstance(value, list | tuple):
        return [_encoded(each) for each in value]
    if isinstance(value, float):  # JSON has no infinity
        return {"float": repr(value)}
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if not isinstance(value, int | str | None):
        raise UserError(f"an operation takes a {type(value).__name__}")
    return value
