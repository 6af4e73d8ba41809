"""Putting encoders and heads together."""

from collections.abc import Callable
from contextlib import suppress

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule

from trl_trading import keys
from trl_trading.limits import require_memory
from trl_trading.policies.encoder import MLP, Encoder
from trl_trading.policies.heads import Head
from trl_trading.policies.record import TrainingRecord
from trl_trading.policies.recurrent import Recurrent
from trl_trading.policies.specs import Specs

EncoderFactory = Callable[[Specs], Encoder]
_BYTES_PER_WEIGHT = 24  # with its gradient, Adam's two moments, and the copies for validation


class Policy(TensorDictModule):
    """Writes the action. It explores only under `set_exploration_type(ExplorationType.RANDOM)`.

    A recurrent policy keeps its state in the TensorDict, so pass on each step's own.
    """

    record: TrainingRecord | None = None  # a trainer sets it, and a policy folder stores it

    def __init__(self, actor: Head, memory: Recurrent | None) -> None:
        in_keys, out_keys = list(actor.in_keys), list(actor.out_keys)
        if memory is not None:
            in_keys = [*memory.specs.observations, keys.IS_INIT, keys.MEMORY, *in_keys[1:]]
            out_keys += [keys.MEMORY, keys.MEMORY_BEFORE]
        super().__init__(torch.nn.Identity(), in_keys, out_keys)
        self.actor, self.memory = actor, memory

    @property
    def specs(self) -> Specs:
        return self.actor.specs if self.memory is None else self.memory.specs

    @property
    def any_universe(self) -> bool:
        """Whether it can trade other assets than it was trained on."""
        return self.actor.encoder.per_asset

    @property
    def state_size(self) -> int:
        """The length of its memory; 0 for a feed-forward policy."""
        return 0 if self.memory is None else self.memory.state_size

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.memory is None:
            return self.actor(tensordict)
        tensordict.set(keys.FEATURES, self.memory(tensordict))
        return self.actor(tensordict).exclude(keys.FEATURES, inplace=True)


class Networks:
    """Hands out the encoders that a loss's heads need.

    Each head gets a feed-forward encoder of its own. A recurrent one is instead shared, as
    `memory`, and each head gets a dense layer over its features: no loss has to know about time.
    """

    def __init__(self, specs: Specs, encoder: EncoderFactory) -> None:
        self.specs, self._factory = specs, encoder
        _require_room(specs, encoder)
        first = encoder(specs)
        self.memory = first if isinstance(first, Recurrent) else None

    def encoder(self, with_action: bool = False) -> Encoder:
        """A new encoder; `with_action` makes the action one more observation."""
        specs, memory = self.specs, self.memory
        seen = dict(specs.observations)
        if memory is not None:
            seen = {keys.FEATURES: (memory.width,)}
        if with_action:
            seen[keys.ACTION] = (specs.actions, 1)
        if memory is None:
            return self._factory(specs.seeing(seen))
        return MLP(specs.seeing(seen), memory.hidden[-1:], memory.activation)

    def policy(self, actor: Head) -> Policy:
        return Policy(actor, self.memory)


def _require_room(specs: Specs, encoder: EncoderFactory) -> None:
    """Count the weights on the meta device, where they take no memory."""
    count = 0
    # A user's encoder may not work there, and any real error shows when it is built.
    with suppress(Exception), torch.device("meta"):
        count = sum(weight.numel() for weight in encoder(specs).parameters())
    what = f"Training a network of {count:,} weights"
    require_memory(count * _BYTES_PER_WEIGHT, what, "Lower policy.hidden, or what it sees.")
