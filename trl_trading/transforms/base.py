"""What the transforms of a `TradingEnv` have in common."""

import json
import math
from abc import abstractmethod
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

from trl_trading import keys
from trl_trading.envs import TradingEnv
from trl_trading.envs.account import AccountConfig
from trl_trading.envs.checks import failure_of
from trl_trading.envs.trading import Needs
from trl_trading.envs.transformed import pipeline, trading_env, unwrap
from trl_trading.errors import UserError
from trl_trading.utils.limits import require_memory
from trl_trading.utils.parts import pure


@pure
class TradingTransform(Transform):
    """A transform that reads its `TradingEnv`, as `self.env`."""

    env: TradingEnv
    reads_only_bars = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__new__(cls)
        vars(made)["_arguments"] = args, kwargs  # for `save_run` to put into a config
        return made

    def env_needs(self) -> Needs:
        """Declare the history and the account state that this transform needs."""
        return Needs()

    def prepare(self) -> None:
        """Check the options against `self.env`, and compute what can be computed ahead."""

    def _market_env(self) -> TradingEnv:
        """Return the env, or for a part that reads only bars, one on the bars of any other env."""
        base = unwrap(self.container)
        if isinstance(base, TradingEnv) or not (
            self.reads_only_bars and keys.BAR in base.observation_spec
        ):
            try:
                return trading_env(self.container)
            except UserError as error:
                raise UserError(f"{type(self).__name__}: {error}") from None
        if "market_env" not in vars(base):
            fractions = AccountConfig(futures=True)  # which need no one currency
            vars(base)["market_env"] = TradingEnv(
                base.bars, period=base.period, account=fractions, device=base.device or "cpu"
            )
        return vars(base)["market_env"]

    def attach(self) -> None:
        env = self._market_env()
        if self.__dict__.get("env") is not env:
            # Not setattr, which would make the env a submodule and part of the state dict.
            self.__dict__["env"] = env
            # Submodules and weights that `prepare` makes anew go on from what they have learnt.
            learnt = {
                k: v for k, v in self.state_dict().items() if "." in k or k in self._parameters
            }
            learnt |= self.__dict__.pop("_saved_state", {})
            try:
                self.prepare()
            except AttributeError as error:  # which TorchRL would take for a missing spec
                del self.__dict__["env"]
                raise failure_of(self, error) from error
            now = self.state_dict()
            fitting = {k: v for k, v in learnt.items() if _is_like(v, now.get(k))}
            if fitting:
                self.load_state_dict(fitting, strict=False)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        self.attach()
        return super().transform_output_spec(output_spec)

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        self.attach()
        return super().transform_input_spec(input_spec)

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        self.attach()
        self.env.provide(self.env_needs())  # TorchRL's own `TransformedEnv` has not done so
        return tensordict

    def _declare(
        self, spec: Composite, key: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> Composite:
        if key in spec.keys():  # noqa: SIM118
            raise UserError(
                f"{type(self).__name__} would overwrite the entry {key!r}. Give it another `name`, "
                "or drop one of the two transforms."
            )
        self._require_room(key, shape)
        spec[key] = Unbounded((*spec.shape, *shape), dtype=dtype, device=spec.device)
        return spec

    def _require_room(self, key: str, shape: tuple[int, ...]) -> None:
        """A step holds an entry several times over, in float32."""
        accounts = self.env.num_envs
        what = f"The observation {key!r}, of shape {list(shape)} in each of {accounts:,} accounts,"
        require_memory(16 * accounts * math.prod(shape), what, "Lower its size, or env.num_envs.")


def _is_like(one: object, other: object) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return False
    return not (is_lazy(one) or is_lazy(other)) and one.shape == other.shape


@pure
class Observation(TradingTransform):
    """Adds one float32 entry, `name`, that the policy sees.

    One account's shape is `[features]` for the whole market, `[assets, features]` per asset, or
    `[assets, window, features]` per asset over time, oldest first.
    """

    def __init__(self, name: str) -> None:
        super().__init__(in_keys=[], out_keys=[name])
        self.name = name

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """One account's shape."""

    @abstractmethod
    def observe(self, tensordict: TensorDictBase) -> Tensor:
        """`[B, *shape]`, from what is known at the close that `tensordict` describes."""

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set(self.name, self.observe(next_tensordict))

    def _reset(self, tensordict: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        return self._call(fresh)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._declare(observation_spec, self.name, self.shape)


@pure
class Flatten(Observation):
    """Adds "observation": all that the policy sees so far, as one vector.

    It is the one entry that TorchRL's tutorials expect. Our networks then read it in place of its
    parts, so any later transform of it, such as `ObservationNorm`, reaches them too.

    Attributes:
        parts: one account's shape of each entry that it joins, in order.
    """

    def __init__(self, name: str = keys.OBSERVATION) -> None:
        super().__init__(name)
        self.parts: dict[Any, tuple[int, ...]] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(math.prod, self.parts.values())),)

    def get_extra_state(self) -> dict[str, Tensor]:
        """Return the parts, so that an export knows them without an env."""
        return {
            "parts": torch.tensor([*json.dumps([*self.parts.items()]).encode()], dtype=torch.uint8)
        }

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        pairs = json.loads(bytes(state["parts"].tolist()))
        self.parts = self.parts or {
            k if isinstance(k, str) else tuple(k): tuple(s) for k, s in pairs
        }

    def observe(self, tensordict: TensorDictBase) -> Tensor:
        if not self.parts:  # TorchRL may reset an env before it has read the specs
            _ = self.container.observation_spec
        values = ((tensordict.get(key), len(shape)) for key, shape in self.parts.items())
        return torch.cat([v.reshape(*v.shape[: v.ndim - n], -1).float() for v, n in values], -1)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        transforms, memory = pipeline(self.container), Composite(shape=observation_spec.shape)
        for each in transforms[: transforms.index(self)]:
            memory = each.transform_state_spec(memory)
        hidden = {*keys.LEDGER, *memory.keys(True, True)}
        self.parts = {
            key: tuple(spec.shape[1:])
            for key, spec in observation_spec.items(True, True)
            if key not in hidden and spec.dtype.is_floating_point
        }
        if not self.parts:
            raise UserError("Flatten finds nothing to join. Put it after the features.")
        return super().transform_observation_spec(observation_spec)
