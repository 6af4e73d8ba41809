"""A stretch of steps of an env that goes on from one call to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from trl_trading.envs import TradingEnv
from trl_trading.envs.gym import replayable
from trl_trading.envs.wrapping import trading_env, unwrap


class Stepper:
    """Gives what TorchRL's `Collector` would, with fewer copies, and keeps any gradients.

    Args:
        without: observations to leave out of the result.
    """

    def __init__(
        self,
        env: EnvBase,
        agent: Callable[[TensorDictBase], TensorDictBase],
        without: Sequence[str] = (),
    ) -> None:
        self._env, self._agent, self._step, self._without = env, agent, env.reset(), without
        self._stacked: TensorDictBase | None = None

    def take(self, steps: int) -> TensorDictBase:
        """`[accounts, steps]`. The next call overwrites them, and passes no gradient to them."""
        step, taken = self._step, []
        unwanted = [*self._without, *(("next", name) for name in self._without)]
        for _ in range(steps):
            done, step = self._env.step_and_maybe_reset(self._agent(step))
            taken.append(done.exclude(*unwanted) if unwanted else done)
        if torch.is_grad_enabled():
            self._step = step.detach()
            trading_env(self._env).detach()
            return TensorDict.stack(taken, 1)
        # Fresh memory costs more than the copy does.
        self._step, self._stacked = step, _stack(taken, self._stacked)
        return self._stacked.copy()

    def snapshot(self) -> dict[str, Any]:
        step = self._step.to_dict()
        if isinstance(base := unwrap(self._env), TradingEnv):
            return {"env": base.get_state().to_dict(), "step": step}
        return {"episodes": [each.snapshot() for each in replayable(base)], "step": step}

    def restore(self, saved: dict[str, Any]) -> None:
        if isinstance(base := unwrap(self._env), TradingEnv):
            base.set_state(TensorDict(saved["env"]))
        else:
            for each, episode in zip(replayable(base), saved["episodes"], strict=True):
                each.restore(episode)
        self._step = TensorDict(saved["step"], base.batch_size).to(base.device or "cpu")


def _stack(steps: list[TensorDictBase], spare: TensorDictBase | None) -> TensorDictBase:
    """Along time, into the tensors of `spare`. Entries that not every step has are left out."""
    stacked = TensorDict({}, [len(steps[0]), len(steps)], steps[0].device)
    for key in steps[0].keys():  # noqa: SIM118
        values = [step.get(key, None) for step in steps]
        old = None if spare is None else spare.get(key, None)
        if isinstance(values[0], TensorDictBase):
            stacked.set(key, _stack(values, old))
        elif all(value is not None for value in values):
            stacked.set(key, torch.stack(values, 1, out=old))
    return stacked
