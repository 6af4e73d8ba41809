"""An agent is whatever acts: a network, a user's module, a strategy or a file of actions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Literal

import pandas as pd
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from trl_trading.data import Bars, clock
from trl_trading.ledger import Targets

AgentLike = Callable[[TensorDictBase], TensorDictBase]
AgentKind = Literal["policy", "strategy", "actions"]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingRecord:
    """What an agent has learnt from. No result on the same bars gets a verdict.

    Attributes:
        end: the first time that was used neither to fit the policy nor to choose it.
        data_seed: of the synthetic market that it learnt on; None for any other.
        warnings: doubts about its training, which every result of it repeats.
    """

    end: str | None = None
    data_seed: int | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def until(cls, bars: Bars, row: int) -> "TrainingRecord":
        """Return the record of learning from the bars before `row`."""
        end = bars.label(row) if row < len(bars) else clock.label(bars.times[-1] + bars.bar_size)
        return cls(end, bars.seed, bars.warnings)

    def __or__(self, other: "TrainingRecord") -> "TrainingRecord":
        """Return the record of learning from both."""
        dated = [each for each in (self, other) if each.end is not None]
        seeds = {each.data_seed for each in dated}
        return TrainingRecord(
            max((str(each.end) for each in dated), key=pd.Timestamp, default=None),
            seeds.pop() if len(seeds) == 1 else None,
            tuple(dict.fromkeys(self.warnings + other.warnings)),
        )

    def end_on(self, bars: Bars) -> str | None:
        """Return `end`, unless `bars` are another synthetic market than the one that it saw."""
        seeds = {self.data_seed, bars.seed}
        return None if len(seeds) == 2 and None not in seeds else self.end


class Agent(nn.Module):
    """Its `forward` writes an action, or orders, into a step.

    Attributes:
        kind: what a report calls it.
        record: what it has learnt from; None if that is unknown.
    """

    kind: AgentKind = "policy"
    record: TrainingRecord | None = None

    def attach(self, env: EnvBase) -> None:
        """Prepare to act in `env`. This is called before each episode."""

    def take_over(self, row: int) -> None:
        """Note that the positions at this row of the bars are another agent's."""

    def plan(self, env: EnvBase, bar: Tensor) -> Targets | None:
        """Return the targets at these `[decision, B]` rows, if it can tell without a step."""
        return None

    def warnings(self, env: EnvBase) -> tuple[str, ...]:
        """Say what a result of this agent in `env` leaves out."""
        return ()

    def description(self) -> dict[str, Any]:
        """Return its own entries of `policy.json`."""
        return {}

    def tensors(self, node: dict[str, Any]) -> dict[str, Tensors]:
        """Return the files of its policy folder, by name. "weights" identifies the agent.

        Args:
            node: the config of its strategy, if it is one.
        """
        return {"weights": self.state_dict()}

    def parts(self) -> Iterable[nn.Module]:
        """List the modules that act for it."""
        return self.modules()

    @property
    def seen(self) -> TrainingRecord | None:
        """The records of all its parts together; None if none of them has one."""
        found = [getattr(part, "record", None) for part in self.parts()]
        records = [record for record in found if isinstance(record, TrainingRecord)]
        return reduce(or_, records) if records else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Act in eval mode, with no exploration and no gradient. The modes are then restored."""
        self.__dict__["_training"] = training = [part for part in self.parts() if part.training]
        for part in training:
            if part.training:  # its parent's `eval` has not reached it
                part.eval()
        try:
            with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
                yield
        finally:
            for part in self.__dict__.pop("_training", training):
                part.training = True

    def decide(self, step: TensorDictBase) -> TensorDictBase:
        """Take one deterministic decision."""
        with self.evaluating():
            return self(step)


class FunctionAgent(Agent):
    """Any module, or a function. The networks that a function calls are found as it calls them."""

    def __init__(self, function: AgentLike) -> None:
        super().__init__()
        self.__dict__["function"] = function  # not a submodule, whose mode would follow this one's
        self._parts = dict.fromkeys(function.modules() if isinstance(function, nn.Module) else ())

    def parts(self) -> Iterable[nn.Module]:
        return self._parts

    def forward(self, step: TensorDictBase) -> TensorDictBase:
        if isinstance(function := self.__dict__["function"], nn.Module):
            return function(step)
        with register_module_forward_pre_hook(self._notice):
            return function(step)

    def _notice(self, module: nn.Module, _: object) -> None:
        if module not in self._parts:
            self._parts.update(dict.fromkeys(module.modules()))
            self.__dict__["_training"].extend(part for part in module.modules() if part.training)
            module.eval()


def as_agent(given: AgentLike) -> Agent:
    return given if isinstance(given, Agent) else FunctionAgent(given)
