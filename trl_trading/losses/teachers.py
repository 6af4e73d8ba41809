"""What an algorithm can learn from, other than rewards."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from trl_trading import keys
from trl_trading.errors import UserError


@dataclass(frozen=True)
class Teacher:
    """An agent to learn from.

    Attributes:
        act: writes the action into a TensorDict of the training env, and returns it.
        bars: the rows that it has actions for, if not all.
    """

    act: Callable[[TensorDictBase], TensorDictBase]
    bars: range | None = None

    @torch.no_grad()
    def actions(self, steps: TensorDictBase) -> Tensor:
        """What it would have done at each of these steps, of any batch shape."""
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            action = self.act(steps.exclude("next").reshape(-1)).get(keys.ACTION)
        taken = steps.get(keys.ACTION)
        return action.to(taken.dtype).reshape(taken.shape)


def required(teacher: Teacher | str | None, key: str) -> Teacher:
    """The teacher itself. The app turns a config's text into one before it builds a learner."""
    if not isinstance(teacher, Teacher):
        raise UserError(
            f"{key} is needed: an actions file, a run folder, or a baseline's name. "
            "In Python, pass a Teacher."
        )
    return teacher
