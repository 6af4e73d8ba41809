"""The policy: an agent made of networks, and how those are assembled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase

from trl_trading import keys
from trl_trading.envs.schemes import TargetScheme
from trl_trading.envs.transformed import trading_env
from trl_trading.ledger import Targets
from trl_trading.policies.agent import Agent
from trl_trading.policies.closed_loop import closed_loop_actions
from trl_trading.policies.encoders import MLP, Encoder
from trl_trading.policies.heads import Head
from trl_trading.policies.open_loop import OpenLoop
from trl_trading.policies.recurrent import Recurrent
from trl_trading.policies.specs import Specs
from trl_trading.utils.limits import require_memory

EncoderFactory = Callable[[Specs], Encoder]
_BYTES_PER_WEIGHT = 24  # with its gradient, Adam's two moments, and the copies for validation
_OF_THE_ACTOR = (
    *("get_dist", "get_dist_params", "build_dist_from_params", "spec"),
    *("dist_params_keys", "dist_sample_keys", "log_prob_key", "log_prob_keys"),
)


class Policy(TensorDictModule, Agent):
    """Writes the action. It explores only under `set_exploration_type(ExplorationType.RANDOM)`.

    A recurrent policy keeps its state in the TensorDict, so pass on each step's own.

    Attributes:
        speed: the share of the way from the account's weights to its own that an action goes, which
            is known as partial adjustment. An account with no position goes the whole way. At 0,
            the policy holds cash.
        leverage: the account's, by which `AccountState` divides the weights.
    """

    speed, leverage = 1.0, 1.0

    def __init__(self, actor: Head, rnn: Recurrent | None) -> None:
        in_keys, out_keys = list(actor.in_keys), list(actor.out_keys)
        if rnn is not None:
            in_keys = [*rnn.specs.observations, keys.IS_INIT, keys.RNN_STATE, *in_keys[1:]]
            out_keys += [keys.RNN_STATE, keys.PREVIOUS_RNN_STATE]
        super().__init__(torch.nn.Identity(), in_keys, out_keys)
        self.actor, self.memory = actor, rnn  # stored state dicts call it "memory"

    @property
    def rnn(self) -> Recurrent | None:
        """The recurrent encoder that the actor reads, if there is one."""
        return self.memory

    @property
    def specs(self) -> Specs:
        return self.actor.specs if self.rnn is None else self.rnn.specs

    def __getattr__(self, name: str) -> Any:
        """A feed-forward policy can stand in for its actor in TorchRL's losses."""
        if (
            name in _OF_THE_ACTOR
            and self._modules.get("memory") is None
            and "actor" in self._modules
        ):
            return getattr(self.actor, name)
        return super().__getattr__(name)

    @property
    def is_asset_agnostic(self) -> bool:
        """Whether it can trade other assets than it was trained on."""
        return self.actor.encoder.per_asset

    @property
    def state_size(self) -> int:
        """The length of its memory; 0 for a feed-forward policy."""
        return 0 if self.rnn is None else self.rnn.state_size

    @property
    def networks(self) -> list["Policy"]:
        """An ensemble's members, or else this policy alone."""
        return [self]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.rnn is None:
            tensordict = self.actor(tensordict)
        else:
            tensordict.set(keys.FEATURES, self.rnn(tensordict))
            tensordict = self.actor(tensordict).exclude(keys.FEATURES, inplace=True)
        return tensordict if self.speed == 1 else self._slowed(tensordict)

    def plan(self, env: EnvBase, bar: Tensor) -> Targets | None:
        base, account = trading_env(env), trading_env(env).account
        # A network's last digit differs between a batch and one bar. With orders that are rounded,
        # it could change a trade, and `paper` must agree with a back-test.
        rounds = account.lot_size or account.min_trade or account.no_trade_band or account.min_fee
        if not rounds and base.scheme.differentiable and (ahead := OpenLoop.of(self, env)):
            actions: Tensor | None = ahead.actions(bar)
        else:
            actions = closed_loop_actions(self, env, len(bar), self.state_size)
        if actions is None or not actions.isfinite().all():
            return None  # the steps find and name the cause
        assert isinstance(base.scheme, TargetScheme)
        return base.scheme.targets(actions, base.market.tradable[bar], bar)

    def description(self) -> dict[str, Any]:
        speeds = [network.speed for network in self.networks]
        return {"speeds": speeds if min(speeds) < 1 else []}

    def _slowed(self, tensordict: TensorDictBase) -> TensorDictBase:
        target = tensordict.get(keys.ACTION)
        if not self.speed:
            return tensordict.set(keys.ACTION, target * 0)
        held = tensordict.get(keys.ACCOUNT)[..., 0] * self.leverage
        is_empty = held.abs().sum(-1, keepdim=True) == 0
        low, high = self.actor.bounds.limits
        action = (held + self.speed * (target - held)).clamp(low, high)
        action = torch.where(is_empty, target, action)
        return tensordict.set(keys.ACTION, action * tensordict.get(keys.TRADABLE))


class Networks:
    """Hands out the encoders that a loss's heads need.

    Each head gets a feed-forward encoder of its own. A recurrent one is instead shared, as
    `rnn`, and each head gets a dense layer over its features: no loss has to know about time.
    """

    def __init__(self, specs: Specs, encoder: EncoderFactory = MLP) -> None:
        self.specs, self._factory = specs, encoder
        _check_memory(specs, encoder)
        first = encoder(specs)
        self.rnn = first if isinstance(first, Recurrent) else None

    def encoder(self, with_action: bool = False) -> Encoder:
        """A new encoder; `with_action` makes the action one more observation."""
        specs, rnn = self.specs, self.rnn
        seen = dict(specs.observations)
        if rnn is not None:
            seen = {keys.FEATURES: (rnn.width,)}
        if with_action:
            seen[keys.ACTION] = (specs.actions, 1)
        if rnn is None:
            return self._factory(specs.seeing(seen))
        return MLP(specs.seeing(seen), rnn.hidden[-1:], rnn.activation)

    def policy(self, actor: Head) -> Policy:
        return Policy(actor, self.rnn)


def _check_memory(specs: Specs, encoder: EncoderFactory) -> None:
    """Count the weights on the meta device, where they take no memory."""
    count = 0
    # A user's encoder may not work there, and any real error shows when it is built.
    with suppress(Exception), torch.device("meta"):
        count = sum(weight.numel() for weight in encoder(specs).parameters())
    what = f"Training a network of {count:,} weights"
    require_memory(count * _BYTES_PER_WEIGHT, what, "Lower policy.hidden, or what it sees.")


class Ensemble(Policy):
    """The mean of its members' continuous actions. Their memories lie side by side in its own."""

    def __init__(self, members: Sequence[Policy]) -> None:
        members = [network for each in members for network in each.networks]
        remembers = members[0].state_size > 0
        out_keys = [keys.ACTION, keys.RNN_STATE] if remembers else [keys.ACTION]
        TensorDictModule.__init__(self, torch.nn.Identity(), members[0].in_keys, out_keys)
        self.members = torch.nn.ModuleList(members)
        self._specs, self._is_asset_agnostic = members[0].specs, members[0].is_asset_agnostic
        self._sizes = [member.state_size for member in members]

    @property
    def specs(self) -> Specs:
        return self._specs

    @property
    def is_asset_agnostic(self) -> bool:
        return self._is_asset_agnostic

    @property
    def state_size(self) -> int:
        return sum(self._sizes)

    @property
    def networks(self) -> list[Policy]:
        return [each for each in self.members if isinstance(each, Policy)]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        rnn, acted = tensordict.get(keys.RNN_STATE, None), []
        for index, member in enumerate(self.members):
            own = tensordict.copy()
            if rnn is not None:
                own.set(keys.RNN_STATE, rnn.split(self._sizes, -1)[index])
            acted.append(member(own))
        if self.state_size:
            tensordict.set(
                keys.RNN_STATE, torch.cat([each.get(keys.RNN_STATE) for each in acted], -1)
            )
        return tensordict.set(keys.ACTION, torch.stack([a.get(keys.ACTION) for a in acted]).mean(0))
