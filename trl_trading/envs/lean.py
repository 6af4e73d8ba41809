"""TorchRL's `TransformedEnv` with a shorter way through a step."""

from functools import cached_property
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Compose, Transform, TransformedEnv

from trl_trading import keys
from trl_trading.envs.trading import TradingEnv

_LIBRARIES = ("trl_trading", "torchrl", "torch")
_HOOKS = ("_step", "_call", "inv", "_inv_call", "_apply_transform", "_inv_apply_transform")


class _Way(NamedTuple):
    base: TradingEnv
    forward: list[Transform]
    inverse: list[Transform]
    form: tuple[torch.Size, torch.device]  # of the TensorDicts that can take it
    runs_own_code: bool  # which may end an episode


def overrides(part: object, *methods: str) -> bool:
    """Whether any of these methods of `part` is the user's own."""
    homes = (getattr(getattr(part, name, None), "__module__", "torch") for name in methods)
    return any(str(home).partition(".")[0] not in _LIBRARIES for home in homes)


class LeanEnv(TransformedEnv):
    """Leaves out the checks and copies that a `TradingEnv` with our transforms never needs.

    Our transforms say with `lean` that they write flat entries of the declared shapes, and with
    `inverts` whether they have an `_inv_call`. With any other in the pipeline, or a subclass that
    overrides one of TorchRL's hooks, this is a `TransformedEnv` and no more.
    """

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        way = self._short_way(tensordict)
        if way is None or not tensordict._tensordict.keys().isdisjoint(("next", "_step")):
            return super().step(tensordict)
        given = tensordict
        for transform in way.inverse:
            given = transform._inv_call(given.copy())
        after = way.base._step(given)
        for transform in way.forward:
            after = transform._step(given, after)
        if way.runs_own_code:
            after = self._step_proc_data(after)
        return tensordict._set_str("next", after, inplace=False, validated=True)

    def decide(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The first half of a step: run the overlays and the scheme, and add their orders."""
        decided = self.transform.inv(tensordict.copy())
        return self.base_env.orders(decided).write(decided)

    def execute(self, tensordict: TensorDictBase, decided: TensorDictBase) -> TensorDictBase:
        """The second half: fill the orders that `decide` gave for `tensordict`, and add "next"."""
        after = self.base_env._step(decided)
        for preset in (each.get("next") for each in (decided, tensordict) if "next" in each):
            after.update(preset.exclude(*after.keys(True, True)))
        after = self.transform._step(decided.copy(), after)
        return tensordict.copy().set("next", self._step_proc_data(after))

    def step_mdp(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._short_way(tensordict) is None:
            return super().step_mdp(tensordict)
        entries = dict(tensordict._tensordict)
        entries.update(entries.pop("next")._tensordict)
        del entries[keys.REWARD]
        return TensorDict._new_unsafe(entries, tensordict.shape, tensordict.device, nested=False)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        if (way := self._short_way(tensordict)) is None:
            return super().step_and_maybe_reset(tensordict)
        following = self.step_mdp(done := self.step(tensordict))
        may_be_done = way.runs_own_code or way.base.may_be_done()
        return done, self.maybe_reset(following) if may_be_done else following

    def empty_cache(self) -> None:
        self.__dict__.pop("_way", None)
        super().empty_cache()

    def _short_way(self, tensordict: TensorDictBase) -> _Way | None:
        way = self._way if type(tensordict) is TensorDict else None
        return way if way and (tensordict.shape, tensordict.device) == way.form else None

    @cached_property
    def _way(self) -> _Way | None:
        base, pipeline = self.base_env, self.transform
        if not (isinstance(base, TradingEnv) and isinstance(pipeline, Compose)):
            return None
        if not all(getattr(t, "lean", False) and not overrides(t, *_HOOKS) for t in pipeline):
            return None
        inverse = [each for each in pipeline if each.inverts][::-1]
        own = any(overrides(t, "observe", "reward", "penalty") for t in pipeline)
        return _Way(base, list(pipeline), inverse, (base.batch_size, base.device), own)
