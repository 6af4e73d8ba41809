"""The one training loop."""

import copy
import hashlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import EnvBase, TransformedEnv

from trl_trading.losses import Learner
from trl_trading.options import Count, checked
from trl_trading.policies import Policy
from trl_trading.training import randomness
from trl_trading.training.collectors import Collection, Single
from trl_trading.training.compiling import compile_parts
from trl_trading.training.supply import open_source

Row = dict[str, float]
_VALIDATIONS = 20
_PROGRESS = ("frames", "seconds", "curve", "best")


@checked
class Trainer:
    """Trains `learner` on `env`, and keeps the policy that does best under `validate`.

    Args:
        frames: the budget, in steps of all accounts. It is rounded up to whole batches.
        validate: gives figures for a policy, among them a "score". Without it the last is kept.
        validate_every: frames between validations; by default a twentieth of the budget.
        compile: run the ledger and the loss through `torch.compile`, as CUDA graphs on a GPU.

    Attributes:
        curve: a row of figures for each validation.
        seconds: spent on collection and updates, without validation.
    """

    def __init__(
        self,
        learner: Learner,
        env: EnvBase,
        *,
        frames: Count | None = None,
        collector: Collection | None = None,
        validate: Callable[[Policy], Row] | None = None,
        validate_every: Count | None = None,
        compile: bool = False,
    ) -> None:
        self.learner, self.env, self.validate = learner, env, validate
        self._device = env.device or torch.device("cpu")
        self.budget = frames or learner.recipe.usual_frames
        self.every = validate_every or math.ceil(self.budget / _VALIDATIONS)
        collector = collector or Single()
        if compile:
            compile_parts(learner, env, collector)
        self.source = open_source(env, learner, collector)
        self.frames, self.seconds = 0, 0.0
        self.curve: list[Row] = []
        self.best: dict[str, Any] = {}

    def run(self) -> Policy:
        """Spend the budget, and return the policy that is kept."""
        try:
            for _ in self.rounds():
                pass
        finally:
            self.source.close()
        return self.kept()

    def rounds(self) -> Iterator[Row | None]:
        """Train a round at a time. Each gives the curve's new row, if it ended in a validation."""
        while self.frames < self.budget:
            started, before = time.perf_counter(), self.frames
            self.learner.set_progress(before / self.budget)
            metrics: dict[str, Tensor] = {}
            with torch.enable_grad():
                for batch in self.source.round():
                    metrics |= self.learner.update(batch)
            self.frames += self.source.frames
            self.seconds += time.perf_counter() - started
            due = self.frames // self.every > before // self.every or self.frames >= self.budget
            yield self._validate(metrics) if due else None

    def kept(self) -> Policy:
        """A copy of the best policy so far."""
        policy = copy.deepcopy(self.learner.policy)
        if self.best:
            policy.load_state_dict(self.best["policy"])
        return policy

    def snapshot(self) -> dict[str, Any]:
        """All that is needed to go on exactly, between two rounds. Tensors are not copied."""
        return {
            **{name: getattr(self, name) for name in _PROGRESS},
            "learner": self.learner.snapshot(),
            "source": self.source.snapshot(),
            "transforms": self.env.state_dict() if isinstance(self.env, TransformedEnv) else {},
            "generators": randomness.get_state(self._device),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from the `snapshot` of a trainer that was built the same way, on any device."""
        for name in _PROGRESS:
            setattr(self, name, saved[name])
        self.learner.restore(saved["learner"])
        if saved["transforms"]:
            self.env.load_state_dict(saved["transforms"])
        self.source.restore(saved["source"])
        randomness.set_state(saved["generators"], self._device)

    def weights_hash(self) -> str:
        """A hash of every network as it is now."""
        digest = hashlib.sha256()
        for name, value in sorted(self.learner.state_dict().items()):
            if isinstance(value, Tensor):
                digest.update(name.encode() + value.numpy(force=True).tobytes())
        return digest.hexdigest()

    def _validate(self, metrics: dict[str, Tensor]) -> Row:
        row = {"frames": self.frames, "seconds": self.seconds, "train_reward": self.source.reward}
        if self.validate is not None:
            generators = randomness.get_state(self._device)  # how often must not matter
            figures = self.validate(self.learner.policy)
            randomness.set_state(generators, self._device)
            row |= {f"valid_{name}": value for name, value in figures.items()}
            if not self.best or figures["score"] > self.best["score"]:
                self.best = {
                    "score": figures["score"],
                    "frames": self.frames,
                    "policy": copy.deepcopy(self.learner.policy.state_dict()),
                }
        self.curve.append(row | {name: value.item() for name, value in metrics.items()})
        return self.curve[-1]
