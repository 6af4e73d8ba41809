"""The one training loop. It also chooses the policy, by validation score."""

import copy
import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase, TransformedEnv

from trl_trading.envs.attributes import AttributeState
from trl_trading.envs.trading import TradingEnv, watching_resets
from trl_trading.envs.transformed import load_state, unwrap
from trl_trading.errors import UserError
from trl_trading.losses import Learner
from trl_trading.losses.on_policy import OnPolicyLearner
from trl_trading.options import Count, checked
from trl_trading.policies import Policy
from trl_trading.policies.policy import TrainingRecord
from trl_trading.process import get_rng_state, set_rng_state
from trl_trading.training.batches import make_batch_source
from trl_trading.training.collectors import Collector, CollectorConfig, Single

log = logging.getLogger(__name__)
Row = dict[str, float]
_VALIDATIONS = 20
_PROGRESS = ("frames", "seconds", "curve", "best")


@checked
class Trainer:
    """Trains `learner` on `env`, and keeps the policy that does best under `validate`.

    Args:
        frames: the budget, in steps of all accounts. It is rounded up to whole batches.
        validate: gives figures for a copy of the policy in eval mode, among them a "score". The
            policy with the best finite score is kept; without any, the last.
        validate_every: frames between validations; by default a twentieth of the budget.
        compile: run the loss, or else the policy that collects, through `torch.compile`.

    Attributes:
        curve: a row of figures for each validation.
        seconds: spent on collector and updates, without validation.
    """

    def __init__(
        self,
        learner: Learner,
        env: EnvBase,
        *,
        frames: Count | None = None,
        collector: CollectorConfig | None = None,
        validate: Callable[[Policy], Row] | None = None,
        validate_every: Count | None = None,
        compile: bool = False,
    ) -> None:
        self.learner, self.env, self.validate = learner, env, validate
        self._device = env.device or torch.device("cpu")
        self.budget = frames or learner.algorithm.default_frames
        self.every = validate_every or math.ceil(self.budget / _VALIDATIONS)
        collector = collector or Single()
        self._attributes, self._untrained = AttributeState(env), _hash(learner.policy)
        self.source = make_batch_source(env, learner, collector)
        if compile:
            self._compile()
        if (collector.frames_per_batch or 0) > self.budget:
            log.warning(
                f"collector.frames_per_batch={collector.frames_per_batch} is more than "
                f"frames={self.budget}, so the run takes one whole batch. Lower it, or raise "
                "frames."
            )
        if isinstance(base := unwrap(env), TradingEnv):
            self._note_seen([base])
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
        return self.best_policy()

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

    def best_policy(self) -> Policy:
        """A copy of the best policy so far, in eval mode."""
        policy = copy.deepcopy(self.learner.policy).eval()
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
            "attributes": self._attributes.dumps(),
            "generators": get_rng_state(self._device),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Go on from the `snapshot` of a trainer that was built the same way, on any device."""
        for name in _PROGRESS:
            setattr(self, name, saved[name])
        self.learner.restore(saved["learner"])
        if saved["transforms"]:
            load_state(self.env.transform, saved["transforms"])
        self._attributes.loads(saved.get("attributes", "{}"))
        self.source.restore(saved["source"])
        set_rng_state(saved["generators"], self._device)

    def weights_hash(self) -> str:
        """A hash of every network as it is now."""
        return _hash(self.learner)

    def _validate(self, metrics: dict[str, Tensor]) -> Row:
        row = {"frames": self.frames, "seconds": self.seconds, "train_reward": self.source.reward}
        if self.validate is not None:
            generators = get_rng_state(self._device)  # how often must not matter
            with watching_resets() as seen:
                figures = self.validate(copy.deepcopy(self.learner.policy).eval())
            set_rng_state(generators, self._device)
            self._note_seen(seen)
            row |= {f"valid_{name}": value for name, value in figures.items()}
            score, best = figures["score"], self.best.get("score", math.nan)
            if not math.isfinite(best) or best < score < math.inf:
                self.best = {
                    "score": score,
                    "frames": self.frames,
                    "policy": copy.deepcopy(self.learner.policy.state_dict()),
                }
        is_over = self.frames >= self.budget
        if is_over and self.learner.updates and _hash(self.learner.policy) == self._untrained:
            log.warning(
                "Training has not changed the policy. Check that an output of the loss whose name "
                "starts with 'loss' depends on the actor."
            )
        self.curve.append(row | {name: value.item() for name, value in metrics.items()})
        return self.curve[-1]

    def _compile(self) -> None:
        """Compile a plain actor-critic's loss, or else the policy that collects.

        The other losses swap their weights in and out or differentiate twice, which no graph holds.
        """
        learner, collector, on_gpu = (
            self.learner,
            self.source.collector,
            self._device.type == "cuda",
        )
        if type(learner) is not OnPolicyLearner and not isinstance(collector, Collector):
            raise UserError(
                f"compile=true has nothing to speed up with loss={learner.algorithm.name} and this "
                "collector. Leave it out."
            )
        if not on_gpu:
            _require_compiler()
        if type(learner) is OnPolicyLearner:
            learner.loss.compile(mode="reduce-overhead" if on_gpu else None)  # as CUDA graphs
        elif isinstance(collector, Collector):
            collector.agent = torch.compile(collector.agent)

    def _note_seen(self, envs: list[TradingEnv]) -> None:
        policy = self.learner.policy
        for env in envs:
            seen = TrainingRecord.until(env.bars, env.period.stop)
            policy.record = seen if policy.record is None else policy.record | seen


def _hash(networks: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(networks.state_dict().items()):
        if isinstance(value, Tensor):
            digest.update(name.encode() + value.numpy(force=True).tobytes())
    return digest.hexdigest()


def _require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise UserError(
            "compile=true needs a C++ compiler, and torch finds none. Install one, or leave it out."
        ) from error
