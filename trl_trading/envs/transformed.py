"""A `TradingEnv` under transforms: its fast step, and copies of it for other periods."""

import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy
from torchrl.envs import (
    CatFrames,
    Compose,
    EnvBase,
    TensorDictPrimer,
    TimeMaxPool,
    Transform,
    TransformedEnv,
)

from trl_trading import keys
from trl_trading.envs.copying import deep_copy
from trl_trading.envs.trading import TradingEnv, given_start
from trl_trading.errors import UserError
from trl_trading.utils.internals import entries_of, unchecked_tensordict
from trl_trading.utils.parts import is_pure, is_user_defined, overrides

_HOOKS = ("_step", "_call", "inv", "_inv_call", "_apply_transform", "_inv_apply_transform")


class _FastPath(NamedTuple):
    base: TradingEnv
    forward: list[Transform]
    inverse: list[Transform]
    form: tuple[torch.Size, torch.device]  # of the TensorDicts that can take it
    runs_own_code: bool  # which may end an episode


def has_inverse(part: object) -> bool:
    """Return whether `part` is a transform that changes a step's input, as overlays do."""
    return isinstance(part, Transform) and type(part)._inv_call is not Transform._inv_call


def is_plain(transform: Transform) -> bool:
    """Return whether a transform extends a `pure` one, and overrides none of TorchRL's hooks."""
    return not overrides(transform, *_HOOKS)


class TransformedTradingEnv(TransformedEnv):
    """A `TransformedEnv` that meets its transforms' needs, and skips checks and copies in a step.

    Our transforms write flat entries of the declared shapes, so those are safe to skip. With any
    other transform, or a subclass that overrides one of TorchRL's hooks, it takes TorchRL's step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(base := unwrap(self), TradingEnv):
            for transform in pipeline(self):
                if hasattr(transform, "env_needs"):
                    base.provide(transform.env_needs())

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(TransformedTradingEnv.step)(self, tensordict)
        path = self._fast_path_for(tensordict)
        if path is None or not entries_of(tensordict).keys().isdisjoint(("next", "_step")):
            return super().step(tensordict)
        given = tensordict
        for transform in path.inverse:
            given = transform._inv_call(given.copy())
        after = path.base._step(given)
        for transform in path.forward:
            after = transform._step(given, after)
        if path.runs_own_code:
            after = self._step_proc_data(after)
        entries_of(tensordict)["next"] = after
        return tensordict

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if (start := given_start(tensordict)) is not None:  # TorchRL would not pass it on
            vars(unwrap(self))["given_start"] = start
        return super()._reset(tensordict, **kwargs)

    def decide(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The first half of a step: run the overlays and the scheme, and add their orders."""
        decided = self.base_env.as_stepped(self.transform.inv(tensordict.copy()))
        return self.base_env.orders(decided).write(decided)

    def execute(self, tensordict: TensorDictBase, decided: TensorDictBase) -> TensorDictBase:
        """The second half: fill the orders that `decide` gave for `tensordict`, and add "next"."""
        after = self.base_env._step(decided)
        for preset in (each.get("next") for each in (decided, tensordict) if "next" in each):
            after.update(preset.exclude(*after.keys(True, True)))
        after = self.transform._step(decided.copy(), after)
        return tensordict.copy().set("next", self._step_proc_data(after))

    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._fast_path_for(tensordict) is None:
            return super().step_mdp(tensordict)
        entries = dict(entries_of(tensordict))
        entries.update(entries_of(entries.pop("next")))
        del entries[keys.REWARD]
        return unchecked_tensordict(entries, tensordict.shape, tensordict.device)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        if (path := self._fast_path_for(tensordict)) is None:
            return super().step_and_maybe_reset(tensordict)
        following = self.step_mdp(done := self.step(tensordict))
        may_be_done = path.runs_own_code or path.base.may_be_done()
        return done, self.maybe_reset(following) if may_be_done else following

    def empty_cache(self) -> None:
        self.__dict__.pop("_fast_path", None)
        super().empty_cache()

    def _fast_path_for(self, tensordict: TensorDictBase) -> _FastPath | None:
        path = self._fast_path if type(tensordict) is TensorDict else None
        return path if path and (tensordict.shape, tensordict.device) == path.form else None

    @cached_property
    def _fast_path(self) -> _FastPath | None:
        base, pipeline = self.base_env, self.transform
        if not (isinstance(base, TradingEnv) and isinstance(pipeline, Compose)):
            return None
        if base.is_extended or not all(map(is_plain, pipeline)):
            return None
        inverse = [each for each in pipeline if has_inverse(each)][::-1]
        own = any(overrides(t, "observe", "reward", "penalty") for t in pipeline)
        return _FastPath(base, list(pipeline), inverse, (base.batch_size, base.device), own)


def unwrap(env: EnvBase) -> EnvBase:
    """The env under any transforms."""
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def trading_env(env: EnvBase) -> TradingEnv:
    """The `TradingEnv` under any transforms."""
    if not isinstance(base := unwrap(env), TradingEnv):
        raise UserError(f"This works on a market, not on {type(base).__name__}. Use a trading env.")
    return base


def pipeline(env: EnvBase) -> list[Transform]:
    """The transforms of `env`, in order, out of any `Compose`."""

    def flatten(transform: Transform) -> list[Transform]:
        if isinstance(transform, Compose):
            return [leaf for child in transform for leaf in flatten(child)]
        return [transform]

    if not isinstance(env, TransformedEnv):
        return []
    return pipeline(env.base_env) + flatten(env.transform)


def detach(env: EnvBase) -> None:
    """Cut the accounts, and the tensors that transforms keep, off from any gradient."""
    if isinstance(base := unwrap(env), TradingEnv):
        base.detach()
    parts = [*pipeline(env), *([base] if is_user_defined(base) else [])]
    for module in (module for part in parts for module in part.modules()):
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]:
            if isinstance(value, Tensor | TensorDictBase) and value.requires_grad:
                setattr(module, name, value.detach())


def set_training(env: EnvBase, mode: bool) -> EnvBase:
    """Set `training` on the env and on its transforms. TorchRL's `train` leaves the env out."""
    for part in (unwrap(env), *pipeline(env)):
        part.train(mode)
    return env


def derive(env: EnvBase, **changes: Any) -> TransformedTradingEnv:
    """`env` with other `TradingEnv` arguments, such as another period, and the same transforms.

    Fitted statistics are shared with `env`, and transforms that learn as they go are frozen.
    """
    return with_base_env(env, trading_env(env).replace(**changes))


def with_base_env(env: EnvBase, base: EnvBase) -> TransformedTradingEnv:
    """`base` under copies of `env`'s transforms as they are now."""
    return TransformedTradingEnv(base.eval(), Compose(*map(frozen_clone, pipeline(env))))


def frozen_clone(transform: Transform) -> Transform:
    """A copy for another env. Nothing that it does reaches the original's statistics or memory.

    A `pure` one keeps its memory in the TensorDict, so its copies share all its tables.
    """
    if is_pure(transform):
        return transform.clone()
    if hasattr(transform, "frozen_copy") and getattr(transform, "initialized", True):
        return transform.frozen_copy().clone()
    clone = transform.clone()
    if isinstance(clone, CatFrames | TimeMaxPool):  # their frames are per account
        for name, buffer in clone.named_buffers(recurse=False):
            like: dict[str, Any] = {"device": buffer.device, "dtype": buffer.dtype}
            clone._buffers[name] = UninitializedBuffer(**like)
    if isinstance(clone, TensorDictPrimer) and clone.primers.ndim:  # so are its specs
        clone.primers, clone.expand_specs = clone.primers[0].clone(), True
    shared = getattr(clone, "_shared_by_copies", ())
    return deep_copy(clone, [vars(clone).get(name) for name in shared])


def independent_clone(transform: Transform) -> Transform:
    """A copy that shares nothing with the original, once it is put on an env of its own."""
    return deep_copy(frozen_clone(transform))


def untrained_clones(transforms: Iterable[Transform]) -> tuple[Transform, ...]:
    """Copies of transforms as a user passed them, which training the originals leaves alone."""

    def copied(transform: Transform) -> Transform:
        is_free = vars(transform).get("_container") is None
        return deep_copy(transform.clone()) if is_free else frozen_clone(transform)

    return tuple(copied(each) if isinstance(each, Transform) else each for each in transforms)


def load_state(transform: nn.Module, state: Mapping[str, Any]) -> None:
    """`load_state_dict`, also for buffers that the transform makes only once it is on an env."""
    with warnings.catch_warnings(action="ignore"):  # VecNorm's, that it has no statistics yet
        own = transform.state_dict(keep_vars=True)
    state = {key: v for key, v in state.items() if not is_lazy(v)}
    modules, buffers = dict(transform.named_modules()), dict(transform.named_buffers())
    for key, value in state.items():
        path, _, name = key.rpartition(".")
        if not isinstance(value, Tensor) or not name.isidentifier() or "_extra_state" in key:
            continue
        if path not in modules:  # `TradingTransform.attach` gives it to the module that it makes
            vars(transform).setdefault("_saved_state", {})[key] = value
        elif key not in own or (
            key in buffers and not is_lazy(own[key]) and own[key].shape != value.shape
        ):
            vars(modules[path]).pop(name, None)
            modules[path]._buffers[name] = value.clone()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "VecNorm wasn't initialized")
        transform.load_state_dict(state, strict=False)
