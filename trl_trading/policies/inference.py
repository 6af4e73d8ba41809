"""Asking an agent for its action outside training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torchrl.envs import ExplorationType, set_exploration_type

from trl_trading.policies.record import TrainingRecord

Agent = Callable[[TensorDictBase], TensorDictBase]


class Deterministic:
    """An agent in eval mode, with no exploration and no gradient. Its networks keep their mode.

    The agent may be a function that calls networks. They are found as it first calls them.
    """

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._networks = dict.fromkeys(agent.modules() if isinstance(agent, nn.Module) else ())

    def __call__(self, step: TensorDictBase) -> TensorDictBase:
        mode = set_exploration_type(ExplorationType.DETERMINISTIC)
        with torch.no_grad(), mode, self._in_eval_mode():
            return self.agent(step)

    @property
    def record(self) -> TrainingRecord | None:
        """Of all the networks that have acted so far; None if none of them has one."""
        found = [getattr(each, "record", None) for each in self._networks]
        records = [each for each in found if isinstance(each, TrainingRecord)]
        return reduce(or_, records) if records else None

    @property
    def has_weights(self) -> bool:
        return any(True for each in self._networks for _ in each.parameters(recurse=False))

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        training = [each for each in self._networks if each.training]

        def notice(module: nn.Module, _: object) -> None:
            if module not in self._networks:
                self._networks.update(dict.fromkeys(module.modules()))
                training.extend(each for each in module.modules() if each.training)
                module.eval()

        for each in training:
            if each.training:  # its parent's `eval` has not reached it
                each.eval()
        is_module = isinstance(self.agent, nn.Module)
        hook = None if is_module else register_module_forward_pre_hook(notice)
        try:
            yield
        finally:
            if hook is not None:
                hook.remove()
            for each in training:
                each.training = True
