"""Actors and critics: an encoder, and a last layer shaped by the action spec.

The actors have the methods of `ProbabilisticActor`, and do not extend it. Its nested modules would
rename the stored weights, and slow each step.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.overrides import has_torch_function
from torchrl.data import Composite
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.envs.utils import exploration_type
from torchrl.modules import BatchRenorm1d

from trl_trading import keys
from trl_trading.errors import UserError
from trl_trading.policies.distributions import (
    Bounds,
    MaskedCategorical,
    MaskedNormal,
    TanhNormal,
    masked,
)
from trl_trading.policies.encoders import Encoder
from trl_trading.policies.linear import is_traced
from trl_trading.policies.specs import Specs

NoiseKind = Literal["normal", "ou"]
_OU_PULL = 0.15
_LEAK = 0.02


def exploring() -> bool:
    return bool(exploration_type() == ExplorationType.RANDOM)


def _is_all_true(mask: Tensor) -> bool:
    """Return False, without looking, where a look would wait for a GPU or cut a traced graph."""
    is_seen = is_traced() or has_torch_function((mask,))
    return mask.is_cpu and not is_seen and np.count_nonzero(mask.numpy()) == mask.numel()


class Head(TensorDictModuleBase):
    """Reads the encoder's observations and, on a market, the mask of tradable assets."""

    def __init__(self, encoder: Encoder, out_keys: list[str]) -> None:
        super().__init__()
        self.encoder, self.specs = encoder, encoder.specs
        self._masks, on_market = self.specs.acts_per_asset, self.specs.assets is not None
        self.in_keys = [*self.specs.observations, *([keys.TRADABLE] if on_market else [])]
        self.out_keys = out_keys

    @property
    def spec(self) -> Composite:
        """Of an actor: one account's action, from which TorchRL's losses take defaults."""
        return Composite({keys.ACTION: self.specs.action_spec})

    def mask(self, tensordict: TensorDictBase) -> Tensor | None:
        """Return which assets are tradable, or None where that is known to mask nothing."""
        mask = tensordict.get(keys.TRADABLE) if self._masks else None
        return None if mask is None or _is_all_true(mask) else mask

    def pooled(self, features: Tensor, tensordict: TensorDictBase) -> Tensor:
        """`[*batch, width]`: a per-asset encoder's features averaged over the tradable assets."""
        if not self.encoder.per_asset:
            return features
        mask = tensordict.get(keys.TRADABLE).unsqueeze(-1)
        return (features * mask).sum(-2) / mask.sum(-2).clamp_min(1)

    def predict(self, tensordict: TensorDictBase) -> Tensor:
        """Of an actor: its likeliest continuous action, or logits for each discrete choice."""
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            acted = self(tensordict.select(*self.in_keys))
        if self.specs.discrete:
            return acted.get(keys.ACTION_VALUE)
        return acted.get(keys.ACTION).reshape(*tensordict.shape, -1)

    def imitation_error(self, prediction: Tensor, action: Tensor) -> Tensor:
        """`[*batch, entries]`: how far what `predict` gave is from `action`."""
        if self.specs.discrete:
            chosen = action.reshape(*prediction.shape[:-1], 1)
            return -prediction.log_softmax(-1).gather(-1, chosen).squeeze(-1)
        return ((prediction - action.reshape(prediction.shape)) / self.bounds.width) ** 2

    def set_action(self, tensordict: TensorDictBase, action: Tensor) -> TensorDictBase:
        """Write `action` (`[*batch, entries]`), with 0 for assets that cannot be traded."""
        action = masked(action, self.mask(tensordict))
        if len(shape := self.specs.action_shape) != 1:
            action = action.reshape(action.shape[:-1] + shape)
        return tensordict.set(keys.ACTION, action)


class Readout(nn.Linear):
    """`outputs` numbers for each entry of the action: `[*batch, entries, outputs]`."""

    def __init__(self, encoder: Encoder, outputs: int) -> None:
        if encoder.per_asset and not encoder.specs.acts_per_asset:
            raise UserError(
                f"{type(encoder).__name__} gives one output for each asset, but the action has "
                f"shape {list(encoder.specs.action_shape)}. Use policy=mlp, conv, lstm or gru."
            )
        entries = 1 if encoder.per_asset else encoder.specs.actions
        super().__init__(encoder.width, entries * outputs)
        self._split = None if encoder.per_asset else (entries, outputs)
        # An untrained policy is the same everywhere, so it does not trade on noise.
        with torch.no_grad():
            self.weight.mul_(0.1)
            self.bias.zero_()

    def forward(self, input: Tensor) -> Tensor:
        outputs = super().forward(input)
        return outputs if self._split is None else outputs.unflatten(-1, self._split)


class ProbabilisticHead(Head):
    """An actor with a distribution. It has the methods of TorchRL's `ProbabilisticActor`."""

    dist_sample_keys: tuple[str, ...]
    dist_params_keys: tuple[str, ...] = (keys.LOC, keys.LOG_SCALE)
    log_prob_keys = (keys.LOG_PROB,)
    log_prob_key = keys.LOG_PROB

    def __init__(self, encoder: Encoder, out_keys: list[str]) -> None:
        super().__init__(encoder, out_keys)
        if self.specs.discrete:
            self.dist_params_keys = (keys.LOGITS,)
        # `KLPENPPOLoss` looks for a module of this class, to learn which entries to keep.
        self.distribution_keys = ProbabilisticTensorDictModule(
            [*self.dist_params_keys], [*self.dist_sample_keys]
        )

    def get_dist(self, tensordict: TensorDictBase) -> Any:
        """Return the distribution at these steps."""
        return self._distribution(self._parameters_at(tensordict), self.mask(tensordict))

    def get_dist_params(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the distribution's parameters, as `dist_params_keys`."""
        for key, value in zip(self.dist_params_keys, self._parameters_at(tensordict), strict=True):
            tensordict.set(key, value)
        return tensordict

    def build_dist_from_params(self, tensordict: TensorDictBase) -> Any:
        """Return the distribution whose parameters these steps hold."""
        return self._distribution(
            [tensordict[k] for k in self.dist_params_keys], self.mask(tensordict)
        )

    def _parameters_at(self, tensordict: TensorDictBase) -> Sequence[Tensor]:
        raise NotImplementedError

    def _distribution(self, parameters: Sequence[Tensor], mask: Tensor | None) -> Any:
        raise NotImplementedError


class StochasticActor(ProbabilisticHead):
    """Samples while exploring, and otherwise takes the likeliest action.

    `get_dist` is the distribution of the draw: for a continuous action, the Gaussian before it is
    squashed into the bounds. Ratios of probabilities are the same there, and the entropy is exact.
    """

    dist_sample_keys = (keys.DRAW,)

    def __init__(self, encoder: Encoder, deviation: float = 1.0) -> None:
        super().__init__(encoder, [keys.ACTION, keys.DRAW, keys.LOG_PROB])
        self.readout = Readout(encoder, self.specs.choices or 1)
        self.out_keys = [*self.out_keys, *self.dist_params_keys]
        if not self.specs.discrete:
            self.bounds = Bounds(self.specs, reach=1.2)
            entries = 1 if encoder.per_asset else self.specs.actions
            self.log_scale = nn.Parameter(torch.full((entries,), deviation).log())

    def _parameters_at(self, tensordict: TensorDictBase) -> Sequence[Tensor]:
        outputs = self.readout(self.encoder(tensordict))
        # A copy, so that a distribution that is kept does not move with the weights.
        return (outputs,) if self.specs.discrete else (outputs.squeeze(-1), self.log_scale.clone())

    def _distribution(self, parameters: Sequence[Tensor], mask: Tensor | None) -> Any:
        return (MaskedCategorical if self.specs.discrete else MaskedNormal)(*parameters, mask)  # type: ignore[call-arg]

    def get_dist_params(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._write_parameters(tensordict, self.get_dist(tensordict))

    def _write_parameters(self, tensordict: TensorDictBase, dist: Any) -> TensorDictBase:
        if isinstance(dist, MaskedNormal):
            tensordict.set(keys.LOC, dist.loc).set(
                keys.LOG_SCALE, dist.log_scale.expand_as(dist.loc)
            )
        elif isinstance(dist, MaskedCategorical):
            tensordict.set(keys.LOGITS, dist.logits)
        return tensordict

    def predict(self, tensordict: TensorDictBase) -> Tensor:
        dist = self.get_dist(tensordict)
        if isinstance(dist, MaskedCategorical):
            return dist.logits
        # An action that is clipped at the wrong bound must still have a gradient.
        action, smooth = self.bounds.squash(dist.mode), self.bounds.curve(dist.mode)
        return smooth + (action - smooth).detach()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        dist = self.get_dist(tensordict)
        draw = dist.sample() if exploring() else dist.mode
        tensordict.set(keys.DRAW, draw).set(keys.LOG_PROB, dist.log_prob(draw))
        self._write_parameters(tensordict, dist)
        return self.set_action(
            tensordict, draw if self.specs.discrete else self.bounds.squash(draw)
        )


class Value(Head):
    """The value of a state."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder, [keys.VALUE])
        self.readout = nn.Linear(encoder.width, 1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        features = self.pooled(self.encoder(tensordict), tensordict)
        return tensordict.set(keys.VALUE, self.readout(features))


class TanhNormalActor(ProbabilisticHead):
    """A Gaussian whose deviation depends on the state, squashed into the bounds."""

    dist_sample_keys = (keys.ACTION,)

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder, [keys.ACTION])
        self.readout, self.bounds = Readout(encoder, 2), Bounds(self.specs)

    def _parameters_at(self, tensordict: TensorDictBase) -> Sequence[Tensor]:
        loc, spread = self.readout(self.encoder(tensordict)).unbind(-1)
        return loc, 3 * (spread / 3).tanh() - 0.5

    def _distribution(self, parameters: Sequence[Tensor], mask: Tensor | None) -> TanhNormal:
        return TanhNormal(MaskedNormal(parameters[0], parameters[1], mask), self.bounds)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        draws = self.get_dist(tensordict).draws
        draw = draws.sample() if exploring() else draws.mode
        return self.set_action(tensordict, self.bounds.squash(draw))


class DeterministicActor(Head):
    """One action for each state, plus noise while exploring.

    Args:
        noise: its deviation, in units of the action's width.
        kind: "ou" correlates it within an episode, as an Ornstein-Uhlenbeck process.
    """

    def __init__(
        self, encoder: Encoder, noise: float = 0.0, kind: NoiseKind = "normal", reach: float = 1.0
    ) -> None:
        super().__init__(encoder, [keys.ACTION, keys.NOISE] if kind == "ou" else [keys.ACTION])
        self.readout, self.bounds = Readout(encoder, 1), Bounds(self.specs, reach)
        self.noise, self.kind, self._overshoots = noise, kind, reach > 1

    def greedy(self, features: Tensor) -> Tensor:
        smooth = self.bounds.curve(self.readout(features).squeeze(-1))
        action = smooth.clamp(self.bounds.low, self.bounds.high)
        if not (self._overshoots and smooth.requires_grad):
            return action
        # Beyond a bound a little of the gradient still passes, or "all cash" would be a trap.
        return action + _LEAK * (smooth - smooth.detach()) * (smooth != action)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        action, bounds = self.greedy(self.encoder(tensordict)), self.bounds
        if self.noise and exploring():
            noise = torch.randn_like(action)
            if self.kind == "ou":
                last = tensordict.get(keys.NOISE, noise)
                drifted = (1 - _OU_PULL) * last + (1 - (1 - _OU_PULL) ** 2) ** 0.5 * noise
                noise = torch.where(tensordict.get(keys.IS_INIT), noise, drifted)
                tensordict.set(keys.NOISE, noise)
            action = (action + self.noise * bounds.width * noise).clamp(bounds.low, bounds.high)
        return self.set_action(tensordict, action)


class QValue(Head):
    """The value of a continuous action. Its encoder sees the action as one more observation.

    Args:
        encoder: from `Networks.encoder(with_action=True)`.
        quantiles: give that many quantiles of the value, as TQC needs.
        batch_norm: renormalise the features over each batch, as CrossQ needs.
    """

    def __init__(self, encoder: Encoder, quantiles: int = 1, batch_norm: bool = False) -> None:
        super().__init__(encoder, [keys.Q_VALUE])
        if keys.ACTION not in self.in_keys:
            raise UserError(
                "QValue's encoder must see the action. Use Networks.encoder(with_action=True)."
            )
        self.readout, self.bounds = nn.Linear(encoder.width, quantiles), Bounds(self.specs)
        # After a warm-up, TorchRL scales the correction by the number of warm-ups that have passed.
        self.norm = BatchRenorm1d(encoder.width, warmup_steps=0) if batch_norm else None

    def inputs(self, tensordict: TensorDictBase, action: Tensor) -> TensorDictBase:
        """What the encoder sees."""
        scaled = (action.reshape(*tensordict.shape, -1) - self.bounds.center) / self.bounds.width
        seen = tensordict.select(*self.in_keys, strict=False)
        seen.set(keys.ACTION, masked(scaled, self.mask(tensordict)).unsqueeze(-1))
        return self.encoder.with_flat_input(seen)

    def value(self, inputs: TensorDictBase) -> Tensor:
        features = self.pooled(self.encoder(inputs), inputs)
        return self.readout(features if self.norm is None else self.norm(features))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        inputs = self.inputs(tensordict, tensordict.get(keys.ACTION))
        return tensordict.set(keys.Q_VALUE, self.value(inputs))


class QuadraticQ(DeterministicActor):
    """NAF's action values: a state's value, less a parabola in each entry of the action."""

    def __init__(self, encoder: Encoder, noise: float, kind: NoiseKind) -> None:
        super().__init__(encoder, noise, kind)
        self.curvature, self.value = Readout(encoder, 1), nn.Linear(encoder.width, 1)

    def values(self, tensordict: TensorDictBase, action: Tensor | None = None) -> Tensor:
        """`[*batch, 1]`: the value of `action`, or of the best one."""
        features = self.encoder(tensordict)
        value = self.value(self.pooled(features, tensordict))
        if action is None:
            return value
        miss = (action.reshape(*tensordict.shape, -1) - self.greedy(features)) / self.bounds.width
        regret = nn.functional.softplus(self.curvature(features).squeeze(-1) - 2) * miss**2 / 2
        return value - masked(regret, self.mask(tensordict)).sum(-1, keepdim=True)


class ActionValues(Head):
    """A value for each choice of each entry. As an actor, it is greedy but for `epsilon`."""

    epsilon: Tensor

    def __init__(self, encoder: Encoder, dueling: bool = False) -> None:
        super().__init__(encoder, [keys.ACTION, keys.ACTION_VALUE])
        self.readout = Readout(encoder, self.specs.choices or 1)
        self.baseline = nn.Linear(encoder.width, 1) if dueling else None
        self.register_buffer("epsilon", torch.zeros(()))

    def values(self, tensordict: TensorDictBase) -> Tensor:
        """`[*batch, entries, choices]`. An untradable asset's choices are all worth the first."""
        features = self.encoder(tensordict)
        values = self.readout(features)
        if self.baseline is not None:
            baseline = self.baseline(self.pooled(features, tensordict)).unsqueeze(-1)
            values = values - values.mean(-1, keepdim=True) + baseline
        mask = self.mask(tensordict)
        return values if mask is None else torch.where(mask.unsqueeze(-1), values, values[..., :1])

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self.values(tensordict)
        action = values.argmax(-1)
        if exploring():
            wanders = torch.rand_like(values[..., 0]) < self.epsilon
            action = torch.where(wanders, torch.randint_like(action, values.shape[-1]), action)
        return self.set_action(tensordict.set(keys.ACTION_VALUE, values), action)


class PerEntry(TensorDictModuleBase):
    """A discrete head on `[transitions, entries]` batches, as made by `by_entry`.

    TorchRL's discrete losses take one choice per transition. Here each asset's choice counts as a
    transition of its own with the shared reward, as in branching Q-networks.
    """

    def __init__(self, head: ActionValues | StochasticActor | Value) -> None:
        super().__init__()
        self.head, self.in_keys = head, head.in_keys
        chosen = [keys.ACTION, keys.ACTION_VALUE, keys.CHOSEN_VALUE]
        self.out_keys = [keys.VALUE] if isinstance(head, Value) else chosen

    def get_dist(self, tensordict: TensorDictBase) -> Categorical:
        logits = self.head.predict(self._once(tensordict))
        return Categorical(logits=logits, validate_args=False)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if isinstance(self.head, Value):
            value = self.head(self._once(tensordict)).get(keys.VALUE)
            return tensordict.set(keys.VALUE, value.unsqueeze(1).expand(*tensordict.shape, 1))
        values = self.head.values(self._once(tensordict))
        tensordict.set(keys.ACTION_VALUE, values).set(keys.ACTION, values.argmax(-1))
        return tensordict.set(keys.CHOSEN_VALUE, values.amax(-1, keepdim=True))

    def _once(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.select(*self.in_keys)[:, 0]


def by_entry(batch: TensorDictBase, specs: Specs) -> TensorDictBase:
    """A view of `[transitions]` as `[transitions, entries]`, with untradable ones masked."""
    entries = specs.actions
    action = batch.get(keys.ACTION).reshape(len(batch), entries)
    spread = batch.exclude(keys.ACTION).unsqueeze(1).expand(len(batch), entries)
    if specs.acts_per_asset and (tradable := batch.get(keys.TRADABLE, None)) is not None:
        spread.set(("collector", "mask"), tradable)  # where TorchRL's losses look for a mask
    return spread.set(keys.ACTION, action)
