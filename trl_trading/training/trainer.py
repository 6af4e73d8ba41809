"""The one training loop, and its callbacks. It also chooses the policy, by validation score."""

import copy
import hashlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from pydantic import InstanceOf
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule
from torchrl.objectives import LossModule

from trl_trading.collectors.base import Collector, CollectorConfig, Exhausted, External, Single
from trl_trading.collectors.workers import WorkerCollector
from trl_trading.envs.attributes import AttributeState
from trl_trading.envs.trading import TradingEnv, watching_resets
from trl_trading.envs.transformed import load_state, pipeline, set_training, unwrap
from trl_trading.errors import UserError
from trl_trading.losses import Algorithm, Learner
from trl_trading.losses.torchrl import learner_for
from trl_trading.policies import Policy
from trl_trading.policies.agent import TrainingRecord
from trl_trading.training.changes import Changes
from trl_trading.utils.options import Count, checked
from trl_trading.utils.process import get_rng_state, set_rng_state

Row = dict[str, float]
log = logging.getLogger(__name__)
_VALIDATIONS = 20
_PROGRESS = ("frames", "seconds", "curve", "best")
_EXPLORATION = (AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule)


class Callback:
    """Subclass this and write any of its methods. Each may call `trainer.stop()`.

    What it changes in the env or a transform holds in training alone.
    """

    def on_start(self, trainer: Any) -> None:
        """Called before the first round, also of a resumed run."""

    def on_round(self, trainer: Any, figures: Row) -> None:
        """Called after each round, with the means of its losses and other figures."""

    def on_validation(self, trainer: Any, row: Row) -> None:
        """Called with each new row of the learning curve."""

    def on_end(self, trainer: Any) -> None:
        """Called once the budget is spent, or training has been stopped by a callback."""


class FunctionCallback(Callback):
    """A plain `function(trainer, row)`, which is called at each validation."""

    def __init__(self, function: Callable[[Any, Row], object]) -> None:
        self.function = function

    def on_validation(self, trainer: Any, row: Row) -> None:
        self.function(trainer, row)


@checked
class Trainer:
    """Trains `learner` on `env`, and keeps the policy that does best under `validate`.

    Args:
        learner: from `Algorithm.learner`, or any TorchRL `LossModule`.
        actor: with a `LossModule`, the `TensorDictModule` that it trains, which writes the action.
            TorchRL's exploration modules in it are annealed by a step for each frame.
        algorithm: with a `LossModule`, the settings of the loop, such as `PPO(lr=3e-4, epochs=4)`
            for fresh rollouts or `SAC(batch_size=256)` for a replay buffer.
        frames: the budget, in steps of all accounts. It is rounded up to whole batches.
        collector: one of ours, or any iterable of rollouts, such as TorchRL's `Collector` on `env`.
            Training also ends when that does.
        callbacks: each a `Callback`, or a `function(trainer, row)` for each validation.
        validate: gives figures for a copy of the policy in eval mode, among them a "score". The
            policy with the best finite score is kept; without any, the last.
        validate_every: frames between validations; by default a twentieth of the budget.
        compile: run the loss, or else the policy that collects, through `torch.compile`.

    Attributes:
        curve: a row of figures for each validation.
        seconds: spent on collector and updates, without validation.
        keeps_last: keep the last policy, whatever its score.
    """

    keeps_last = False

    def __init__(
        self,
        learner: InstanceOf[Learner] | InstanceOf[LossModule],
        env: EnvBase,
        *,
        frames: Count | None = None,
        collector: InstanceOf[CollectorConfig] | InstanceOf[Iterable] | None = None,
        validate: Callable[[Policy], Row] | None = None,
        validate_every: Count | None = None,
        compile: bool = False,
        actor: TensorDictModuleBase | None = None,
        algorithm: Any = None,
        callbacks: Sequence[Callback | Callable[["Trainer", Row], object]] = (),
    ) -> None:
        self._device = env.device or torch.device("cpu")
        learner = _as_learner(learner, actor, algorithm)
        if not hasattr(learner, "optimizer"):
            learner.to_device(self._device)
        self.learner, self.env, self.validate = learner, env, validate
        self._callbacks = [c if isinstance(c, Callback) else FunctionCallback(c) for c in callbacks]
        total = getattr(collector, "total_frames", math.inf)
        self.budget = frames or (
            int(total) if 0 < total < math.inf else learner.algorithm.budget(env)
        )
        self.every = validate_every or math.ceil(self.budget / _VALIDATIONS)
        if not isinstance(collector, CollectorConfig):
            collector = Single() if collector is None else External(rollouts=collector)
        self._attributes, self._untrained = AttributeState(env), _hash(learner.policy)
        self.source = learner.algorithm.batches(set_training(env, True), learner, collector)
        self._changes = Changes(env, not isinstance(self.source.collector, WorkerCollector))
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

    def __repr__(self) -> str:
        loss = type(self.learner.loss).__name__
        return f"Trainer({loss}, {self.frames:,} of {self.budget:,} frames)"

    def run(self) -> Policy:
        """Spend the budget, and return the policy that is kept."""
        self.refuse_untrained_transforms()
        try:
            for _ in self.rounds():
                pass
        finally:
            self.source.close()
        return self.best_policy()

    def refuse_untrained_transforms(self) -> None:
        """Refuse a transform with weights that the optimiser does not have."""
        trained = {
            weight for group in self.learner.optimizer.param_groups for weight in group["params"]
        }
        for transform in pipeline(self.env):
            if any(each.requires_grad and each not in trained for each in transform.parameters()):
                raise UserError(
                    f"{type(transform).__name__} has weights, but nothing trains a transform. Put "
                    "them in an Encoder, and name that as policy._target_. If they are meant to "
                    "stay as they are, call requires_grad_(False) on them."
                )

    def rounds(self) -> Iterator[Row | None]:
        """Train a round at a time. Each gives the curve's new row, if it ended in a validation."""
        set_training(self.env, True)
        self._notify("on_start")
        metrics: dict[str, list[Tensor]] = {}
        while self.frames < self.budget:
            started, before = time.perf_counter(), self.frames
            self.learner.set_progress(before / self.budget)
            try:
                metrics = self._round()
            except Exhausted:
                self.stop()
            else:
                self.frames += self.source.frames
                self._anneal(before)
                self.seconds += time.perf_counter() - started
                if self._callbacks:
                    self._notify("on_round", self._figures(metrics))
            is_due = self.frames // self.every > before // self.every or self.frames >= self.budget
            is_new = not self.curve or self.curve[-1]["frames"] < self.frames
            yield self._validate(self._figures(metrics)) if is_due and is_new else None
        self._notify("on_end")
        self._changes.undo()

    def stop(self) -> None:
        """End training after this round, as if the budget were spent."""
        self.budget = self.frames

    def _round(self) -> dict[str, list[Tensor]]:
        metrics = defaultdict(list)
        with torch.enable_grad():
            for batch in self.source.round():
                for name, value in self.learner.update(batch).items():
                    metrics[name].append(value.detach().clone())
        return {name: [value] for name, value in self.learner.figures.items()} | metrics

    def _anneal(self, before: int) -> None:
        for each in self.learner.policy.modules():
            if isinstance(each, _EXPLORATION):  # a step is slow, also once it has no effect
                each.step(min(self.frames, int(each.annealing_num_steps)) - before)

    def _figures(self, metrics: dict[str, list[Tensor]]) -> Row:
        """Return the round's means, and its learning rate."""
        means = {
            name: torch.stack(values).double().mean().item() for name, values in metrics.items()
        }
        return means | {"lr": float(self.learner.optimizer.param_groups[0]["lr"])}

    def _notify(self, event: str, *figures: Row) -> None:
        for callback in self._callbacks:
            generators = get_rng_state(self._device)  # watching must not change the run
            groups = self.learner.optimizer.param_groups
            rates = [float(group["lr"]) for group in groups]
            with self._changes.watching():
                getattr(callback, event)(self, *map(dict, figures))
            if rates != [float(group["lr"]) for group in groups]:
                self.learner.follows_schedule = False
            set_rng_state(generators, self._device)

    def best_policy(self) -> Policy:
        """A copy of the best policy so far, in eval mode."""
        policy = copy.deepcopy(self.learner.policy).eval()
        if self.best:
            policy.load_state_dict(self.best["policy"])
        return policy

    def snapshot(self) -> dict[str, Any]:
        """All that is needed to go on exactly, between two rounds. Tensors are not copied."""
        with self._changes.undone():
            return self._snapshot()

    def _snapshot(self) -> dict[str, Any]:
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
        self._attributes.loads(saved["attributes"])
        self.source.restore(saved["source"])
        set_rng_state(saved["generators"], self._device)

    def weights_hash(self) -> str:
        """A hash of every network as it is now."""
        return _hash(self.learner)

    def _validate(self, means: Row) -> Row:
        row = {"frames": self.frames, "seconds": self.seconds, "train_reward": self.source.reward}
        if self.validate is not None:
            generators = get_rng_state(self._device)  # how often must not matter
            with watching_resets() as seen, self._changes.undone():
                given = self.validate(copy.deepcopy(self.learner.policy).eval())
            figures = {name: float(value) for name, value in given.items()}  # no NumPy scalars
            set_rng_state(generators, self._device)
            self._note_seen(seen)
            row |= {f"valid_{name}": value for name, value in figures.items()}
            score, best = figures["score"], self.best.get("score", math.nan)
            if self.keeps_last or not math.isfinite(best) or best < score < math.inf:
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
        self.curve.append(row | means)
        self._notify("on_validation", self.curve[-1])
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
        if not learner.compiles_loss and not isinstance(collector, Collector):
            raise UserError(
                f"compile=true has nothing to speed up with loss={learner.algorithm.name} and this "
                "collector. Leave it out."
            )
        if not on_gpu:
            _require_compiler()
        if learner.compiles_loss:
            learner.loss.compile(mode="reduce-overhead" if on_gpu else None)  # as CUDA graphs
        elif isinstance(collector, Collector):
            collector.agent = torch.compile(collector.agent)

    def _note_seen(self, envs: list[TradingEnv]) -> None:
        policy = self.learner.policy
        for env in envs:
            seen = TrainingRecord.until(env.bars, env.period.stop)
            policy.record = (getattr(policy, "record", None) or TrainingRecord()) | seen


def _as_learner(given: Any, actor: TensorDictModuleBase | None, algorithm: Any) -> Learner:
    if isinstance(given, LossModule):
        if actor is None:
            raise UserError("Say which network of the loss module acts, with actor=.")
        if not isinstance(algorithm, Algorithm | None):
            raise UserError("algorithm should give the loop's settings, as PPO() or SAC() do.")
        return learner_for(given, actor, algorithm)
    if actor is not None or algorithm is not None:
        raise UserError("A Learner has its own actor and algorithm. Leave those arguments out.")
    if type(given) is Learner and not isinstance(given.policy, Policy):
        return learner_for(given.loss, given.policy, given.algorithm)
    return given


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
