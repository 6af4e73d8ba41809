"""What an algorithm can learn from, other than rewards."""

from dataclasses import dataclass
from functools import cached_property

from tensordict import TensorDictBase
from torch import Tensor

from trl_trading import keys
from trl_trading.errors import UserError
from trl_trading.policies.inference import Agent, Deterministic


@dataclass(frozen=True)
class Teacher:
    """An agent to learn from.

    Attributes:
        act: writes the action into a TensorDict of the training env, and returns it.
        bars: the rows that it has actions for, if not all.
    """

    act: Agent
    bars: range | None = None

    @cached_property
    def agent(self) -> Deterministic:
        return Deterministic(self.act)

    def actions(self, steps: TensorDictBase) -> Tensor:
        """What it would have done at each of these steps, of any batch shape."""
        action = self.agent(steps.exclude("next").reshape(-1)).get(keys.ACTION)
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
