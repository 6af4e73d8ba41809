"""Heads: an encoder, and a last layer shaped by the action spec."""

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.envs.utils import exploration_type

from trl_trading import keys
from trl_trading.ledger.types import surely_all
from trl_trading.policies.distributions import Bounds, Choices, Gaussian, masked
from trl_trading.policies.encoder import Encoder


def exploring() -> bool:
    return bool(exploration_type() == ExplorationType.RANDOM)


class Head(TensorDictModuleBase):
    """Reads the encoder's observations and, on a market, the mask of tradable assets."""

    def __init__(self, encoder: Encoder, out_keys: list[str]) -> None:
        super().__init__()
        self.encoder, self.specs = encoder, encoder.specs
        self._masks = self.specs.assets is not None
        self.in_keys = [*self.specs.observations, *[keys.TRADABLE] * self._masks]
        self.out_keys = out_keys

    def mask(self, tensordict: TensorDictBase) -> Tensor | None:
        """None if it would mask nothing."""
        mask = tensordict.get(keys.TRADABLE) if self._masks else None
        return None if mask is None or surely_all(mask) else mask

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

    def mismatch(self, prediction: Tensor, action: Tensor) -> Tensor:
        """`[*batch, entries]`: how far what `predict` gave is from `action`."""
        if self.specs.discrete:
            chosen = action.reshape(*prediction.shape[:-1], 1)
            return -prediction.log_softmax(-1).gather(-1, chosen).squeeze(-1)
        return ((prediction - action.reshape(prediction.shape)) / self.bounds.width) ** 2

    def set_action(self, tensordict: TensorDictBase, action: Tensor) -> TensorDictBase:
        """Write `action` (`[*batch, entries]`), with 0 for assets that cannot be traded."""
        action = masked(action, self.mask(tensordict))
        return tensordict.set(keys.ACTION, action if self.specs.action_shape else action[..., 0])


class Readout(nn.Linear):
    """`outputs` numbers for each entry of the action: `[*batch, entries, outputs]`."""

    def __init__(self, encoder: Encoder, outputs: int) -> None:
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


class StochasticActor(Head):
    """Samples while exploring, and otherwise takes the likeliest action.

    `get_dist` is the distribution of the draw: for a continuous action, the Gaussian before it is
    squashed into the bounds. Ratios of probabilities are the same there, and the entropy is exact.
    """

    # TorchRL's losses read these.
    dist_sample_keys, log_prob_keys = (keys.DRAW,), (keys.LOG_PROB,)

    def __init__(self, encoder: Encoder, deviation: float = 1.0) -> None:
        super().__init__(encoder, [keys.ACTION, keys.DRAW, keys.LOG_PROB])
        self.readout = Readout(encoder, self.specs.choices or 1)
        if not self.specs.discrete:
            self.bounds = Bounds(self.specs, reach=1.2)
            entries = 1 if encoder.per_asset else self.specs.actions
            self.log_scale = nn.Parameter(torch.full((entries,), deviation).log())

    def get_dist(self, tensordict: TensorDictBase) -> Gaussian | Choices:
        outputs, mask = self.readout(self.encoder(tensordict)), self.mask(tensordict)
        if self.specs.discrete:
            return Choices(outputs, mask)
        # A copy, so that a distribution that is kept does not move with the weights.
        return Gaussian(outputs.squeeze(-1), self.log_scale.clone(), mask)

    def predict(self, tensordict: TensorDictBase) -> Tensor:
        dist = self.get_dist(tensordict)
        if isinstance(dist, Choices):
            return dist.logits
        # An action that is clipped at the wrong bound must still have a gradient.
        action, smooth = self.bounds.squash(dist.mode), self.bounds.curve(dist.mode)
        return smooth + (action - smooth).detach()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        dist = self.get_dist(tensordict)
        draw = dist.sample() if exploring() else dist.mode
        tensordict.set(keys.DRAW, draw).set(keys.LOG_PROB, dist.log_prob(draw))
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
