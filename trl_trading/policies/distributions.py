"""Distributions over actions, in which untradable assets count for nothing."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, register_kl

from trl_trading.policies.specs import Specs

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
_Size = torch.Size | list[int] | tuple[int, ...]


class Bounds(nn.Module):
    """Maps an unbounded draw to an action: `middle + radius * tanh(offset + gain * draw)`.

    A draw of 0 gives `center`, and a draw of 1 about `width` more. Those are the middle and half
    of the range, unless the specs give a typical size: thirty weights start near a thirtieth each.

    Args:
        reach: above 1, the curve overshoots the bounds and is clipped to them, so that a policy
            can be exactly flat or fully invested. It then has no density.
    """

    low: Tensor
    high: Tensor
    middle: Tensor
    radius: Tensor
    center: Tensor
    width: Tensor
    offset: Tensor
    gain: Tensor

    def __init__(self, specs: Specs, reach: float = 1.0) -> None:
        super().__init__()
        self.shape = specs.action_shape
        low, high = (torch.tensor(b, dtype=torch.float32) for b in (specs.low, specs.high))
        middle, radius = (high + low) / 2, (high - low) / 2
        center, width = middle, radius
        if specs.typical is not None:
            center = middle.clamp_max(specs.typical)
            width = radius.clamp_max(2 * specs.typical)
        radius = radius * reach
        offset = ((center - middle) / radius).atanh()
        gain = width / (radius * (1 - offset.tanh() ** 2))
        values = (low, high, middle, radius, center, width, offset, gain)
        names = ("low", "high", "middle", "radius", "center", "width", "offset", "gain")
        for name, value in zip(names, values, strict=True):
            self.register_buffer(name, value, persistent=False)

    @property
    def limits(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest action, in the action's own shape."""
        return self.low.view(self.shape), self.high.view(self.shape)

    def curve(self, draw: Tensor) -> Tensor:
        return torch.addcmul(self.middle, self.radius, self._inner(draw).tanh())

    def squash(self, draw: Tensor) -> Tensor:
        return self.curve(draw).clamp(self.low, self.high)

    def unsquash(self, action: Tensor) -> Tensor:
        """The draw behind an action. One on a bound counts as just inside it."""
        unit = ((action - self.middle) / self.radius).clamp(-0.999, 0.999)
        return (unit.atanh() - self.offset) / self.gain

    def log_slope(self, draw: Tensor) -> Tensor:
        """The log of `squash`'s slope, in units of `width`."""
        inner = self._inner(draw)
        log_2cosh = nn.functional.softplus(inner, beta=2).mul(2) - inner
        return (4 * self.radius * self.gain / self.width).log().sub(log_2cosh, alpha=2)

    def _inner(self, draw: Tensor) -> Tensor:
        return torch.addcmul(self.offset, self.gain, draw)


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values * mask


class _Distribution(Distribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}

    @property
    def deterministic_sample(self) -> Tensor:
        """What TorchRL takes in place of a sample, when it does not explore."""
        return self.mode


class MaskedNormal(_Distribution):
    """Independent normal draws along the last axis."""

    has_rsample = True

    def __init__(self, loc: Tensor, log_scale: Tensor, mask: Tensor | None) -> None:
        self.loc, self.log_scale, self.mask = loc, log_scale, mask
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def mode(self) -> Tensor:
        return self.loc

    def rsample(self, sample_shape: _Size = ()) -> Tensor:
        noise = torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape))
        return torch.addcmul(self.loc, self.log_scale.exp(), noise)

    def log_prob(self, value: Tensor) -> Tensor:
        score = (value - self.loc) * (-self.log_scale).exp()
        each = torch.addcmul(-_LOG_ROOT_TAU - self.log_scale, score, score, value=-0.5)
        return masked(each, self.mask).sum(-1)

    def entropy(self) -> Tensor:
        each = (self.log_scale + (0.5 + _LOG_ROOT_TAU)).expand_as(self.loc)
        return masked(each, self.mask).sum(-1)

    def kl(self, other: "MaskedNormal") -> Tensor:
        """The Kullback-Leibler divergence of `other` from this."""
        log_ratio = self.log_scale - other.log_scale
        shift = (self.loc - other.loc) * (-other.log_scale).exp()
        return masked(((2 * log_ratio).exp() + shift**2 - 1) / 2 - log_ratio, self.mask).sum(-1)


class TanhNormal(_Distribution):
    """The actions that `draws` stand for, with densities per `Bounds.width`."""

    has_rsample = True

    def __init__(self, draws: MaskedNormal, bounds: Bounds) -> None:
        self.draws, self.bounds = draws, bounds
        super().__init__(draws.batch_shape, draws.event_shape, validate_args=False)

    @property
    def mode(self) -> Tensor:
        return masked(self.bounds.squash(self.draws.mode), self.draws.mask)

    def kl(self, other: "TanhNormal") -> Tensor:
        """The Kullback-Leibler divergence of `other` from this, which squashing leaves alone."""
        return self.draws.kl(other.draws)

    def rsample(self, sample_shape: _Size = ()) -> Tensor:
        return self.rsample_and_log_prob(sample_shape)[0]

    def rsample_and_log_prob(self, sample_shape: _Size = ()) -> tuple[Tensor, Tensor]:
        loc, log_scale, mask = self.draws.loc, self.draws.log_scale, self.draws.mask
        noise = torch.randn_like(loc.expand(*sample_shape, *loc.shape))
        draw = torch.addcmul(loc, log_scale.exp(), noise)
        surprise = torch.addcmul(self.bounds.log_slope(draw) + log_scale, noise, noise, value=0.5)
        log_prob = masked(-_LOG_ROOT_TAU - surprise, mask).sum(-1)
        return masked(self.bounds.squash(draw), mask), log_prob

    def log_prob(self, value: Tensor) -> Tensor:
        if len(shape := self.bounds.shape) > 1 and value.shape[-len(shape) :] == shape:
            value = value.flatten(-len(shape))
        draw = self.bounds.unsquash(value)
        slope = masked(self.bounds.log_slope(draw), self.draws.mask).sum(-1)
        return self.draws.log_prob(draw) - slope


class MaskedCategorical(_Distribution):
    """Independent choices, from `[*batch, entries, options]` logits. A masked entry picks 0."""

    def __init__(self, logits: Tensor, mask: Tensor | None) -> None:
        if mask is not None:
            others = torch.arange(logits.shape[-1], device=logits.device) > 0
            logits = logits.masked_fill(~mask.unsqueeze(-1) & others, -1e4)
        self.logits, self.mask = logits.log_softmax(-1), mask
        super().__init__(logits.shape[:-2], logits.shape[-2:-1], validate_args=False)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, sample_shape: _Size = ()) -> Tensor:
        # Gumbel's trick, since `multinomial` would raise on a NaN before its source is named.
        logits = self.logits.expand(*sample_shape, *self.logits.shape)
        return (logits - (-torch.rand_like(logits).clamp_min(1e-20).log()).log()).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        chosen = self.logits.gather(-1, value.reshape(*self.logits.shape[:-1], 1))
        return masked(chosen.squeeze(-1), self.mask).sum(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits).sum((-1, -2))

    def kl(self, other: "MaskedCategorical") -> Tensor:
        """The Kullback-Leibler divergence of `other` from this."""
        return (self.probs * (self.logits - other.logits)).sum((-1, -2))


for _kind in MaskedNormal, TanhNormal, MaskedCategorical:
    register_kl(_kind, _kind)(_kind.kl)
