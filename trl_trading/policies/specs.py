"""What a network must know of an env."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torchrl.data import Bounded, Categorical, MultiCategorical, TensorSpec
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from trl_trading import keys
from trl_trading.envs import TradingEnv
from trl_trading.envs.transformed import pipeline, unwrap
from trl_trading.errors import UserError
from trl_trading.transforms import Flatten

Key = str | tuple[str, ...]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Specs:
    """An env's shapes for one account. Heads see an action as a vector of `actions` entries.

    Attributes:
        observations: the entries that the policy sees.
        choices: the options of each entry of a discrete action; None if it is continuous.
        low, high: the bounds of each entry of a continuous action.
        typical: the usual size of such an entry, if that is well below its bound.
        assets: their number, on a market.
        pairwise: the observations with more than one axis over the assets.
    """

    observations: dict[Key, Shape]
    action_shape: Shape
    choices: int | None = None
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    typical: float | None = None
    assets: int | None = None
    pairwise: tuple[str, ...] = ()

    @classmethod
    def of(cls, env: EnvBase) -> "Specs":
        """The policy sees each floating-point observation, except an account's raw entries."""
        base, batch_dims, parts = unwrap(env), len(env.batch_size), pipeline(env)
        hidden = set(env.state_spec.keys(True, True))
        if isinstance(base, SerialEnv | ParallelEnv) and set(keys.LEDGER) <= set(
            base.observation_spec
        ):
            one = base.create_env_fn[0](**base.create_env_kwargs[0])  # it is asked for no step
            _ = one.observation_spec
            base, parts = unwrap(one), [*pipeline(one), *parts]
        market: dict[str, Any] = {}
        if isinstance(base, TradingEnv):
            hidden |= {
                *keys.LEDGER,
                *(key for t in parts if isinstance(t, Flatten) for key in t.parts),
            }
            market = {
                "assets": len(base.bars.assets),
                "typical": base.scheme.typical_size(),
                "pairwise": tuple(t.name for t in parts if getattr(t, "pairwise", False)),
            }
        else:  # a stateless env shows its state, but a transform's memory is its own
            hidden -= set(base.state_spec.keys(True, True))
            hidden |= set(getattr(base, "hidden_keys", ()))
        observations = {
            key: tuple(spec.shape[batch_dims:])
            for key, spec in env.observation_spec.items(True, True)
            if key not in hidden and spec.dtype.is_floating_point
        }
        if not observations:
            raise UserError(
                "The policy would see nothing: there is no floating-point observation. "
                "Keep at least one transform that adds one, such as transforms.window."
            )
        return cls(observations, **_action(env.action_spec, batch_dims), **market)

    @property
    def actions(self) -> int:
        return math.prod(self.action_shape)

    @property
    def acts_per_asset(self) -> bool:
        """Whether the action has one entry for each asset, and no other."""
        return self.action_shape == (self.assets,)

    @property
    def action_spec(self) -> TensorSpec:
        """One account's."""
        if self.choices is not None:
            return Categorical(self.choices, self.action_shape)
        low, high = (torch.tensor(each).view(self.action_shape) for each in (self.low, self.high))
        return Bounded(low, high, self.action_shape)

    @property
    def discrete(self) -> bool:
        return self.choices is not None

    def per_asset(self, key: Key) -> bool:
        shape = self.observations[key]
        return len(shape) > 1 and shape[0] == self.assets

    def sequences(self) -> Iterator[Key]:
        """The observations of shape `[assets, window, features]`."""
        return (k for k, s in self.observations.items() if len(s) == 3 and self.per_asset(k))

    def seeing(self, observations: dict[Key, Shape]) -> "Specs":
        return replace(self, observations=observations)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"observations": list(self.observations.items())}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Specs":
        fields = {name: tupled(value) for name, value in saved.items()}
        return cls(dict(fields.pop("observations")), **fields)


def tupled(value: Any) -> Any:
    """Turn the lists that JSON gives back into tuples, at any depth."""
    return tuple(map(tupled, value)) if isinstance(value, list | tuple) else value


def _action(spec: Any, batch_dims: int) -> dict[str, Any]:
    shape = tuple(spec.shape[batch_dims:])
    first = (0,) * batch_dims
    if isinstance(spec, MultiCategorical):
        if len(counts := spec.nvec.unique()) == 1:
            return {"action_shape": shape, "choices": int(counts)}
    elif isinstance(spec, Categorical):
        return {"action_shape": shape, "choices": int(spec.n)}
    elif isinstance(spec, Bounded) and spec.dtype.is_floating_point:
        low, high = (b.expand(spec.shape)[first].reshape(-1) for b in (spec.low, spec.high))
        if torch.isfinite(high - low).all():
            return {"action_shape": shape, "low": tuple(low.tolist()), "high": tuple(high.tolist())}
    raise UserError(
        f"No head fits an {keys.ACTION} of kind {type(spec).__name__} and shape {list(shape)}. It "
        "should be Bounded or Categorical, with as many options for each of several choices."
    )
