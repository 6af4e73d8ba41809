"""TorchRL's `TransformedEnv` with a shorter way through a step."""

from functools import cached_property
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Compose, Transform, TransformedEnv

from trl_trading import keys
from trl_trading.envs.trading import TradingEnv


class _Way(NamedTuple):
    base: TradingEnv
    forward: list[Transform]
    inverse: list[Transform]
    form: tuple[torch.Size, torch.device]  # of the TensorDicts that can take it


class LeanEnv(TransformedEnv):
    """Leaves out the checks and copies that a `TradingEnv` with our transforms never needs.

    A transform says with `lean` that it writes flat entries of the declared shapes and ends no
    episode, and with `inverts` whether it has an `_inv_call`. With any other in the pipeline,
    this is a `TransformedEnv` and no more.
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
        return tensordict._set_str("next", after, inplace=False, validated=True)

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
        return done, self.maybe_reset(following) if way.base.may_be_done() else following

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
        if not all(getattr(each, "lean", False) for each in pipeline):
            return None
        inverse = [each for each in pipeline if each.inverts][::-1]
        return _Way(base, list(pipeline), inverse, (base.batch_size, base.device))
