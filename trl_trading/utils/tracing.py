"""Tracing a function of fixed tensors into a straight list of torch calls.

`torch.export` takes a second to trace, which is longer than most back-tests, and its operations
cost more to call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Calls that give Python a value which is the same whatever a tensor holds.
_OF_THE_FORM = {"shape", "ndim", "dtype", "device", "is_cpu", "requires_grad", "is_nested"}
_OF_THE_FORM |= {"numel", "dim", "size", "__len__", "is_floating_point", "__setitem__"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div"}


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    is_in_place: bool


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.has_read_values = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        is_in_place = name.startswith(("__i", "__set")) or name.endswith("_") != name.endswith("__")
        is_in_place |= "out" in kwargs or bool(kwargs.get("inplace"))
        if not _tensors(result):
            self.has_read_values |= name not in _OF_THE_FORM and bool(_tensors(args))
        if name in _ARITHMETIC and type(args[-1]) in (int, float) and len(args) == 2:
            # Converting a number to the tensor's type takes longer than a small operation.
            args = (args[0], torch.tensor(args[1], dtype=result.dtype))
        if is_in_place or (_tensors(result) and not (args and result is args[0])):
            self.calls.append(_Call(func, args, kwargs, result, is_in_place))
        return result


def trace(function: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]] | None:
    """Return a function that makes the same torch calls, and nothing else that `function` does.

    Its inputs are the tensors that `function` read, so change those in place between calls.
    Return None if Python read a tensor's values, since it might take another branch next time.
    """
    with _Recorder() as recorder:
        outputs = function()
    if recorder.has_read_values:
        return None
    needed, calls = set(map(id, outputs)), list[_Call]()
    for call in reversed(recorder.calls):
        if call.is_in_place or needed.intersection(map(id, _tensors(call.result))):
            needed.update(map(id, _tensors([call.args, *call.kwargs.values()])))
            calls.insert(0, call)
    constants: dict[str, Any] = {}
    variables: dict[int, str] = {}

    def source(value: Any) -> str:
        if type(value) in (list, tuple) and _tensors(value):
            items = "".join(f"{source(item)}, " for item in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if id(value) not in variables:
            constants[f"c{id(value)}"] = value
        return variables.get(id(value), f"c{id(value)}")

    lines = ["def traced():"]
    for number, call in enumerate(calls):
        named = (f"{key}={source(value)}" for key, value in call.kwargs.items())
        arguments = ", ".join([*map(source, call.args), *named])
        lines.append(f"v{number} = {source(call.function)}({arguments})")
        for index, result in enumerate(_tensors(call.result)):
            variables[id(result)] = f"v{number}" + f"[{index}]" * (result is not call.result)
    exec("\n ".join([*lines, f"return {source(outputs)}"]), constants)  # it holds only our names
    return constants["traced"]


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
