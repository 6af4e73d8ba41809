"""A linear layer whose large products run through oneDNN on recent AMD processors.

torch's default there is MKL, which leaves their AVX-512 units idle and takes twice as long.
"""

from typing import Any

import torch
from torch import Tensor, nn

_CPU = torch.cpu.get_capabilities()
_PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and "AMD" in _CPU.get("cpu_name", "")
    and bool(_CPU.get("avx512_f"))
)
_MIN_PRODUCTS, _MIN_WIDTH = 2**21, 32  # below these, oneDNN's overhead outweighs its gain


def is_traced() -> bool:
    """Whether the code runs under `torch.compile`, an export, or a transform such as `vmap`."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            _PREFERS_ONEDNN
            and self.in_features >= _MIN_WIDTH
            and not is_traced()
            and input.numel() * self.out_features >= _MIN_PRODUCTS
            and input.is_cpu
            and input.dtype == self.weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
        ):
            rows = input.reshape(-1, self.in_features)
            return _Product.apply(rows, self.weight, self.bias).view(*input.shape[:-1], -1)
        return nn.functional.linear(input, self.weight, self.bias)


class _Product(torch.autograd.Function):
    """`left @ right.T + bias`. Its backward pass is differentiable too, as TRPO needs."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _Product.apply(gradient, right.T, None) if needed[0] else None,
            _Product.apply(gradient.T, left.T, None).contiguous() if needed[1] else None,
            gradient.sum(0) if needed[2] else None,
        )
