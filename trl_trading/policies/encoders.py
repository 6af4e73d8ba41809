"""Feed-forward encoders: from observations to features."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_trading import keys
from trl_trading.errors import OptionError, UserError
from trl_trading.policies.linear import Linear
from trl_trading.policies.specs import Key, Specs
from trl_trading.utils.options import Count, checked, suggest

Widths = Annotated[tuple[Count, ...], Field(min_length=1)]
# The name of one of torch's activations, such as "gelu" or "leaky_relu"; a module; or its class.
Activation = str | nn.Module | type[nn.Module]


_CRITIC_WIDTHS = (16,)
_SPEED_GAIN = 5.0  # Adam moves each weight at one rate, and a softmax's inputs have further to go


def _tanh(values: Tensor) -> Tensor:
    """`torch.tanh` to within rounding, and several times faster on a CPU."""
    return torch.rsub((values * 2).sigmoid_(), -1, alpha=-2)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": _tanh,
    "relu": torch.relu,
    "silu": nn.functional.silu,
}


def make_activation(activation: Activation) -> Callable[[Tensor], Tensor]:
    """Return the activation for one layer, which shares no weight with another."""
    if isinstance(activation, str):
        if activation in _ACTIVATIONS:
            return _ACTIVATIONS[activation]
        names = set(nn.modules.activation.__all__) - {"MultiheadAttention", "Threshold", "GLU"}
        known = {
            name.lower(): getattr(nn, name) for name in sorted(names) if "max" not in name.lower()
        }
        if (name := activation.lower().replace("_", "")) not in known:
            raise OptionError("activation", f"={activation} is not torch's. {suggest(name, known)}")
        activation = known[name]
    return activation() if isinstance(activation, type) else copy.deepcopy(activation)


class Encoder(nn.Module):
    """From observations to features. Subclass it, set `width` and write `forward`.

    `loss.sparsity` applies to the inputs of each `nn.Linear` that is named `inlet`.

    Attributes:
        per_asset: `forward` returns `[*batch, assets, width]` instead of `[*batch, width]`, and no
            weight belongs to one asset, so the policy can trade any universe.
    """

    per_asset: ClassVar[bool] = False
    is_linear = False  # if so, a head's last layer is also its first
    width: int

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self.specs = specs

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        raise NotImplementedError

    def with_flat_input(self, tensordict: TensorDictBase) -> TensorDictBase:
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
            axes = len(shapes[name])
            parts.append((value.flatten(-axes) if axes else value.unsqueeze(-1)).float())
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class Dense(nn.Module):
    """Linear layers, each followed by the activation."""

    def __init__(self, inputs: int, widths: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.inlet = Linear(inputs, widths[0])
        made = [make_activation(activation) for _ in widths]
        self.activations: Any = nn.ModuleList(made) if isinstance(made[0], nn.Module) else made  # type: ignore[arg-type]
        self.rest = nn.ModuleList(Linear(*pair) for pair in pairwise(widths))

    def forward(self, values: Tensor) -> Tensor:
        for layer, activation in zip((self.inlet, *self.rest), self.activations, strict=True):
            values = activation(layer(values))
        return values


@checked
class MLP(Encoder):
    """Dense layers over all observations."""

    def __init__(
        self, specs: Specs, hidden: Widths = (64, 64), activation: Activation = "relu"
    ) -> None:
        super().__init__(specs)
        self.layers, self.width = Dense(self.size(), hidden, activation), hidden[-1]

    def with_flat_input(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.copy().set(keys.FLAT, self.flat(tensordict))

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        flat = tensordict.get(keys.FLAT, None)
        return self.layers(self.flat(tensordict) if flat is None else flat)


class _Temporal(nn.Module):
    """Two convolutions along one window, the same for every asset. The second strides."""

    def __init__(self, window: int, features: int, channels: int, kernel: int) -> None:
        super().__init__()
        first = min(kernel, window)
        second = min(kernel, left := window - first + 1)
        self.inlet = nn.Linear(features * first, channels)
        self.outlet = nn.Linear(channels * second, channels)
        self._kernels, self.width = (first, second), channels * (left // second)

    def forward(self, windows: Tensor) -> Tensor:
        # Dense layers over unfolded windows: at these sizes, far faster than Conv1d on a CPU.
        first, second = self._kernels
        steps = self.inlet(windows.float().unfold(-2, first, 1).flatten(-2)).relu()
        newest = steps[..., steps.shape[-2] % second :, :]
        return self.outlet(newest.unflatten(-2, (-1, second)).flatten(-2)).relu().flatten(-2)


class _OverWindows(Encoder):
    def __init__(self, specs: Specs, channels: int, kernel: int) -> None:
        super().__init__(specs)
        self._windows = list(specs.sequences())
        self._others = [key for key in specs.observations if key not in self._windows]
        shapes = [specs.observations[key] for key in self._windows]
        self.temporal = nn.ModuleList(_Temporal(w, f, channels, kernel) for _, w, f in shapes)
        self._summary_width = sum(each.width for each in self.temporal)  # type: ignore[misc]

    def summaries(self, tensordict: TensorDictBase) -> list[Tensor]:
        """`[*batch, assets, width]` for each window."""
        pairs = zip(self._windows, self.temporal, strict=True)
        return [temporal(tensordict.get(key)) for key, temporal in pairs]


@checked
class Conv(_OverWindows):
    """Temporal convolutions over each window, then dense layers over all assets and the rest."""

    def __init__(
        self,
        specs: Specs,
        hidden: Widths = (64,),
        activation: Activation = "relu",
        channels: Count = 8,
        kernel: Count = 3,
    ) -> None:
        super().__init__(specs, channels, kernel)
        if not self._windows or specs.assets is None:
            raise UserError(
                "policy=conv needs a window over time, and this env shows none. "
                "Keep transforms.window, or use policy=mlp, lstm or gru."
            )
        inputs = specs.assets * self._summary_width + self.size(self._others)
        self.layers, self.width = Dense(inputs, hidden, activation), hidden[-1]

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        parts = [summary.flatten(-2) for summary in self.summaries(tensordict)]
        if self._others:
            parts.append(self.flat(tensordict, self._others))
        return self.layers(torch.cat(parts, -1))


def _check_per_asset(specs: Specs, name: str) -> None:
    if specs.assets is None:
        raise UserError(f"policy={name} needs a market's assets. Use policy=mlp, lstm or gru.")
    if specs.pairwise:
        raise UserError(
            f"policy={name} ignores the order of assets, which {specs.pairwise[0]!r} depends "
            "on. Drop that transform, or use policy=mlp or conv."
        )


@checked
class SharedMLP(Encoder):
    """One small network for all assets, which learns its trading speed.

    Of each input with `spans` or a window, it reads a weighted average whose weights it learns.
    More weight on the longer spans means slower trading. With no hidden layer it is linear, except
    in a critic of actions, which gets one layer.
    """

    per_asset = True

    def __init__(
        self, specs: Specs, hidden: tuple[Count, ...] = (16,), activation: Activation = "tanh"
    ) -> None:
        super().__init__(specs)
        _check_per_asset(specs, "shared")
        shapes = specs.observations
        self._averaged = list(specs.sequences())
        self._own = [k for k in shapes if specs.per_asset(k) and k not in self._averaged]
        self._common = [key for key in shapes if not specs.per_asset(key)]
        self.speeds = nn.ParameterList(torch.zeros(shapes[key][1]) for key in self._averaged)
        inputs = sum(shapes[key][2] for key in self._averaged) + self.size(self._common)
        inputs += self.size(self._own) // (specs.assets or 1)
        hidden = hidden or (_CRITIC_WIDTHS if keys.ACTION in shapes else ())
        self.layers = Dense(inputs, hidden, activation) if hidden else nn.Identity()
        self.width, self.is_linear = (inputs, *hidden)[-1], not hidden

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        shape = tensordict.get(keys.TRADABLE).shape
        parts = [
            _weighted_average(tensordict.get(key).float(), (_SPEED_GAIN * logits).softmax(0))
            for key, logits in zip(self._averaged, self.speeds, strict=True)
        ]
        parts += [tensordict.get(key).reshape(*shape, -1).float() for key in self._own]
        if self._common:
            parts.append(self.flat(tensordict, self._common).unsqueeze(-2).expand(*shape, -1))
        return self.layers(torch.cat(parts, -1) if len(parts) > 1 else parts[0])


def _weighted_average(values: Tensor, weights: Tensor) -> Tensor:
    """Average `[..., length, features]` over the length, as one dense product, which is fastest."""
    identity = torch.eye(values.shape[-1], device=values.device)
    return values.flatten(-2) @ (weights[:, None, None] * identity).flatten(0, 1)


@checked
class EIIE(_OverWindows):
    """One network for all assets, given each one's windows, features and current weight.

    The name is Jiang, Xu and Liang's: an ensemble of identical independent evaluators.
    """

    per_asset = True

    def __init__(
        self,
        specs: Specs,
        hidden: Widths = (32, 32),
        activation: Activation = "relu",
        channels: Count = 8,
        kernel: Count = 3,
    ) -> None:
        super().__init__(specs, channels, kernel)
        _check_per_asset(specs, type(self).__name__.lower())
        self._own = [key for key in self._others if specs.per_asset(key)]
        self._shared = [key for key in self._others if key not in self._own]
        inputs = self._summary_width + self.size(self._own) // (specs.assets or 1)
        self.layers = Dense(inputs + self.size(self._shared), hidden, activation)
        self.width = hidden[-1]

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        shape = tensordict.get(keys.TRADABLE).shape
        parts = self.summaries(tensordict)
        parts += [tensordict.get(key).reshape(*shape, -1).float() for key in self._own]
        if self._shared:
            parts.append(self.flat(tensordict, self._shared).unsqueeze(-2).expand(*shape, -1))
        return self.layers(torch.cat(parts, -1))


@checked
class Attention(EIIE):
    """EIIE's features for each asset, then self-attention across the tradable assets."""

    def __init__(
        self,
        specs: Specs,
        hidden: Widths = (32,),
        activation: Activation = "relu",
        channels: Count = 8,
        kernel: Count = 3,
        heads: Count = 2,
    ) -> None:
        super().__init__(specs, hidden, activation, channels, kernel)
        if self.width % heads:
            raise OptionError("heads", f"={heads} should divide the last of policy.hidden.")
        self.heads = heads
        self.project = nn.Linear(self.width, 3 * self.width)
        self.mix = nn.Linear(2 * self.width, self.width)

    def forward(self, tensordict: TensorDictBase) -> Tensor:
        tokens = super().forward(tensordict)
        projected = self.project(tokens).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(-2, -3) for part in projected.unbind(-3))
        # Written out, because the fused kernels have no second derivative, which TRPO takes.
        scores = query @ key.mT / key.shape[-1] ** 0.5
        absent = ~tensordict.get(keys.TRADABLE)[..., None, None, :]
        context = scores.masked_fill(absent, -1e9).softmax(-1) @ value
        return (
            tokens + self.mix(torch.cat([tokens, context.transpose(-2, -3).flatten(-2)], -1)).relu()
        )
