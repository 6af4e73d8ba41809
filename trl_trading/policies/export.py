"""A policy as a plain function of tensors, in files that need nothing of this package."""

import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.envs import (
    ExplorationType,
    InitTracker,
    ObservationNorm,
    Transform,
    set_exploration_type,
)

from trl_trading import keys
from trl_trading.errors import UserError
from trl_trading.policies import Policy
from trl_trading.policies.module import ModulePolicy
from trl_trading.policies.specs import Key
from trl_trading.transforms import Columns, Flatten, Indicators, Normalize, Standardize
from trl_trading.transforms.normalize import Scaler
from trl_trading.utils import storage

FORMAT = 1
EXPORT_FILES = ("policy.pt2", "policy.onnx", "export.json")
_MEANINGS = {
    keys.TRADABLE: "whether each asset has a price on this bar",
    keys.RNN_STATE: "zeros on the first bar, and then the last call's next_memory",
    "next_memory": "the memory to give to the next call",
    keys.ACTION: "what the env's action scheme turns into orders",
}


class ExportedPolicy(nn.Module):
    """The deterministic policy, from raw observations.

    Attributes:
        inputs: an example of each, by name.
        sources: the transform that writes each.
        scaled: the names of those that are normalised inside.
    """

    def __init__(self, policy: Policy, transforms: Sequence[Transform]) -> None:
        super().__init__()
        specs = policy.specs
        if isinstance(policy, ModulePolicy):
            entries = {k: (s, getattr(torch, dtype)) for k, s, dtype in policy.layout.inputs}
        else:
            entries = {key: (shape, torch.float32) for key, shape in specs.observations.items()}
        transforms = [each for each in transforms if not isinstance(each, InitTracker)]
        # A `Flatten` runs inside, so that its parts can be given raw, unless it feeds a transform
        # that cannot.
        joins = (t for t in transforms if isinstance(t, Flatten) and t.name in entries)
        self._joins = [t for t in joins if all(map(_is_scaler, _rewriting(t.name, transforms)))]
        for join in self._joins:
            del entries[join.name]
            entries |= {key: (shape, torch.float32) for key, shape in join.parts.items()}
        for key in keys.TRADABLE, keys.IS_INIT:
            entries.pop(key, None)
        self.policy, self._keys = policy, list(entries)
        self.inputs = {_name(k): torch.zeros(2, *s, dtype=kind) for k, (s, kind) in entries.items()}
        self.scalers = nn.ModuleList(_scalers(key, transforms) for key in self._keys)
        self.join_scalers = nn.ModuleList(_scalers(t.name, transforms) for t in self._joins)
        self.scaled = {n for n, s in zip(self.inputs, self.scalers, strict=True) if len(s)}  # type: ignore[arg-type]
        self.sources = {_name(key): each for each in transforms for key in each.out_keys or ()}
        self.outputs = [keys.ACTION]
        if specs.assets is not None and keys.TRADABLE in policy.in_keys:
            self.inputs[keys.TRADABLE] = torch.ones(2, specs.assets, dtype=torch.bool)
        if policy.state_size:
            self.inputs[keys.RNN_STATE] = torch.zeros(2, policy.state_size)
            self.outputs.append("next_memory")

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, values, strict=True))
        step = TensorDict({k: given[k] for k in (keys.TRADABLE, keys.RNN_STATE) if k in given})
        for key, scaler in zip(self._keys, self.scalers, strict=True):
            value = scaler(given[_name(key)])
            step.set(
                key, value.masked_fill(value.isnan(), 0.0) if _name(key) in self.scaled else value
            )
        for join, scaler in zip(self._joins, self.join_scalers, strict=True):
            step.set(join.name, scaler(join.observe(step)))
        if keys.RNN_STATE in given:
            step.set(keys.IS_INIT, torch.zeros_like(given[keys.RNN_STATE][:, :1], dtype=torch.bool))
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            step = self.policy(step)
        return tuple(step.get(key) for key in (keys.ACTION, keys.RNN_STATE)[: len(self.outputs)])


def export_policy(plain: ExportedPolicy, folder: Path, described: dict[str, Any]) -> None:
    """Write `FILES`. The batch axis of every input and output is free."""
    examples, batch = tuple(plain.inputs.values()), torch.export.Dim.DYNAMIC
    shapes = (tuple({0: batch} for _ in examples),)
    noisy = logging.getLogger("torch.onnx")
    level, archive = noisy.level, io.BytesIO()
    try:
        noisy.setLevel(logging.ERROR)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.export.export(plain.eval(), examples, dynamic_shapes=shapes)
            for node in program.graph.nodes:  # it would show the paths of this installation
                node.meta.pop("stack_trace", None)
            torch.export.save(program, archive)
            names: Any = {"input_names": list(plain.inputs), "output_names": plain.outputs}
            model = torch.onnx.export(program, verbose=False, **names)
    except RuntimeError as error:
        raise UserError(
            f"This network cannot be exported: {str(error).strip().splitlines()[0]} Its forward "
            "must be plain tensor operations that do not branch on values."
        ) from error
    finally:
        noisy.setLevel(level)
    assert model is not None
    (folder / "policy.pt2").write_bytes(archive.getvalue())
    model.save(folder / "policy.onnx")
    with torch.no_grad():
        outputs = dict(zip(plain.outputs, plain(*examples), strict=True))
    inputs = [
        _describe(name, value, plain.sources.get(name))
        | {"normalised_inside": name in plain.scaled}
        for name, value in plain.inputs.items()
    ]
    content = {"inputs": inputs, "outputs": [_describe(*pair) for pair in outputs.items()]}
    storage.write_json(folder / "export.json", {"format": FORMAT, **content, **described})


def _describe(name: str, value: Tensor, source: Transform | None = None) -> dict[str, Any]:
    kind = str(value.dtype).removeprefix("torch.")
    described = {"name": name, "shape": ["batch", *value.shape[1:]], "dtype": kind}
    if source is None:
        return described | {"meaning": _MEANINGS.get(name, "the env's observation")}
    meaning = " ".join((type(source).__doc__ or "").partition("Args:")[0].split()[:80])
    named = {"features": source.names} if isinstance(source, Columns | Indicators) else {}
    return described | {"transform": type(source).__name__, "meaning": meaning, **named}


def _name(key: Key) -> str:
    return key if isinstance(key, str) else ".".join(key)


def _rewriting(key: Key, transforms: Sequence[Transform]) -> list[Transform]:
    return [t for t in transforms if key in (t.in_keys or ()) and key in (t.out_keys or ())]


def _is_scaler(each: Transform) -> bool:
    return isinstance(each, ObservationNorm | Standardize) or hasattr(each, "to_observation_norm")


def _scalers(key: Key, transforms: Sequence[Transform]) -> nn.Sequential:
    """The scalers that an observation ends with. Any other transform of it must come outside."""
    found: list[nn.Module] = [
        Scaler(each.statistics[key].float(), each.clip)
        for each in transforms
        if isinstance(each, Normalize) and isinstance(key, str) and key in each.statistics
    ]
    for each in _rewriting(key, transforms):
        if hasattr(each, "to_observation_norm"):  # one for each of its keys
            norms = each.to_observation_norm()
            each = norms if isinstance(norms, ObservationNorm) else norms[each.in_keys.index(key)]
        if isinstance(each, ObservationNorm):
            loc, scale = each.loc, each.scale
            pair = (loc, scale) if each.standard_normal else (-loc / scale, 1 / scale)
            found.append(Scaler(torch.stack(torch.broadcast_tensors(*pair)).float()))
        elif isinstance(each, Standardize):
            found.append(Scaler(each.statistics[str(key)].float(), each.clip))
        elif type(each).__name__ != "DoubleToFloat":
            found.clear()
    return nn.Sequential(*found)
