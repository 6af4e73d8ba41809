"""What every encoder is, and the pieces that several share."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_trading import keys
from trl_trading.options import Count, checked
from trl_trading.policies.specs import Key, Specs

Widths = Annotated[tuple[Count, ...], Field(min_length=1)]
Activation = Literal["tanh", "relu", "silu"]


def _tanh(values: Tensor) -> Tensor:
    """`torch.tanh` to within rounding, and several times faster on a CPU."""
    return torch.rsub((values * 2).sigmoid_(), -1, alpha=-2)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": _tanh,
    "relu": torch.relu,
    "silu": nn.functional.silu,
}


class Encoder(nn.Module):
    """From observations to features. Subclass it, set `width` and write `forward`.

    `loss.sparsity` applies to the inputs of each `nn.Linear` that is named `inlet`.

    Attributes:
        per_asset: `forward` returns `[*batch, assets, width]` instead of `[*batch, width]`, and no
            weight belongs to one asset, so the policy can trade any universe.
    """

    per_asset: ClassVar[bool] = False
    width: int

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self.specs = specs

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def gathered(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`tensordict` with the work done that several calls on it would repeat."""
        return tensordict

    def size(self, names: Iterable[Key] | None = None) -> int:
        """How many numbers `flat` gives."""
        shapes = self.specs.observations
        return sum(math.prod(shapes[name]) for name in (shapes if names is None else names))

    def flat(self, tensordict: TensorDictBase, names: Iterable[Key] | None = None) -> Tensor:
        """`[*batch, size]`: these observations, or all, side by side in float32."""
        shapes, parts = self.specs.observations, []
        for name in shapes if names is None else names:
            value = tensordict.get(name)
            batch = value.shape[: value.ndim - len(shapes[name])]
            parts.append(value.reshape(*batch, -1).float())
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class Dense(nn.Module):
    """Linear layers, each followed by the activation."""

    def __init__(self, inputs: int, widths: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.inlet, self.activation = nn.Linear(inputs, widths[0]), _ACTIVATIONS[activation]
        self.rest = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, values: Tensor) -> Tensor:
        for layer in (self.inlet, *self.rest):
            values = self.activation(layer(values))
        return values


@checked
class MLP(Encoder):
    """Dense layers over all observations."""

    def __init__(
        self, specs: Specs, hidden: Widths = (64, 64), activation: Activation = "relu"
    ) -> None:
        super().__init__(specs)
        self.layers, self.width = Dense(self.size(), hidden, activation), hidden[-1]

    def gathered(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.copy().set(keys.FLAT, self.flat(tensordict))

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        flat = tensordict.get(keys.FLAT, None)
        return self.layers(self.flat(tensordict) if flat is None else flat)
