"""The fits of one run: one for each of `members`, and with `refit` their second fits."""

import copy
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from torchrl.envs import EnvBase

from trl_trading.collectors.base import CollectorConfig
from trl_trading.errors import UserError
from trl_trading.experiment.build import make_algorithm, make_device, make_encoder
from trl_trading.experiment.config import Config
from trl_trading.experiment.instantiate import instantiate
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.losses import Student
from trl_trading.policies import Policy
from trl_trading.policies.agent import TrainingRecord
from trl_trading.policies.policy import Ensemble
from trl_trading.tasks.base import Task
from trl_trading.training import Trainer
from trl_trading.training.trainer import Row
from trl_trading.utils.process import seed_everything


@dataclass(frozen=True)
class Fit:
    """A finished fit. A refit has no `score` and no `curve`, since nothing validates it."""

    weights: dict[str, Any]
    speed: float
    kept_at: int
    score: float
    curve: list[Row]
    frames: int
    seconds: float


class EnsembleTrainer:
    """Runs the fits in turn. The members' come first, and then their refits.

    Attributes:
        trainer: that of the current fit.
        earlier: the fits before it.
        validated: how many fits come before the refits. If validation chooses nothing, one is
            enough to give the validation figures.
        selection: the config's, or the rule that suits the run if that is None.
    """

    def __init__(self, task: Task, callbacks: Sequence[Any] = ()) -> None:
        self._config = config = task.config
        self._task, self._callbacks = task, callbacks
        self._keeps_last = config.selection in ("last", "profitable")
        self.validated = 1 if config.refit and self._keeps_last else config.members
        self.count = self.validated + config.members * config.refit
        self.earlier: list[Fit] = []
        env = task.training_env()
        if self.count > 1:
            task.member_env(env, config.seed, False)  # which may refuse
        self._start(env)
        learner = self.trainer.learner
        self.budget = self.trainer.budget
        if config.members > 1 and learner.policy.specs.discrete:
            raise UserError(
                f"members={config.members} averages actions, and discrete ones have no average. "
                "Use members=1, or env=weights, risk or shares."
            )
        terms = learner.algorithm.terms.values()
        if self.count > 1 and any(isinstance(each, Student) for each in terms):
            raise UserError("A Student copies a single fit. Use members=1 and refit=false.")

    def _start(self, env: EnvBase) -> None:
        """Build the next fit's trainer. Its transforms go on from those of `env`."""
        config, task = self._config, self._task
        if self.earlier or config.members > 1:
            member = len(self.earlier) - self.validated * self.is_refit
            seed = (config.seed * config.members + member) % 2**63
            env = task.member_env(env, seed, self.is_refit)
            seed_everything(seed, make_device(config.device))
        algorithm = make_algorithm(config, lambda name: task.teacher(name, env))
        learner = algorithm.learner(env, make_encoder(config))
        if (start := task.starting_policy()) is not None:
            _load_weights(learner.policy, start, str(config.init))
        self.selection = task.selection(env, algorithm)
        self.trainer = Trainer(
            learner,
            env,
            frames=config.frames,
            collector=instantiate(config.collector, "collector", CollectorConfig),
            validate=None if self.is_refit else task.validation(env, algorithm),
            validate_every=config.validate_every,
            compile=config.compile,
            callbacks=() if self.is_refit else self._callbacks,
        )
        self.trainer.keeps_last = self._keeps_last

    @property
    def is_refit(self) -> bool:
        return len(self.earlier) >= self.validated

    @property
    def _original(self) -> Fit:
        """The validated fit that the current refit repeats."""
        return self.earlier[len(self.earlier) % self.validated]

    @property
    def frames(self) -> int:
        """The frames that all members have trained on so far."""
        return sum(each.frames for each in self.earlier) + self.trainer.frames

    @property
    def curve(self) -> list[Row]:
        """The members' learning curves, one after another, with frames counted over them all."""
        curves = [*(each.curve for each in self.earlier), self.trainer.curve]
        if self.validated == 1:
            return curves[0]
        rows: list[Row] = []
        for member, curve in enumerate(curves[: self.validated], 1):
            before = rows[-1] if rows else {"frames": 0, "seconds": 0.0}
            totals = [
                {key: before[key] + row[key] for key in ("frames", "seconds")} for row in curve
            ]
            rows += [a | b | {"member": member} for a, b in zip(curve, totals, strict=True)]
        return rows

    def rounds(self) -> Generator[Row | None, None, None]:
        """Train the current fit a round at a time. A refit ends where its member was kept."""
        trainer = self.trainer
        last = self._original.kept_at if self.is_refit else math.inf
        with closing(trainer.source):
            if trainer.frames < last:
                for row in trainer.rounds():
                    if trainer.frames >= last:
                        trainer.stop()
                    yield None if self.is_refit else row

    def finish(self) -> Fit:
        """Apply the selection rule to the current fit."""
        trainer = self.trainer
        policy, best = trainer.best_policy(), trainer.best
        if self.is_refit and self.selection == "significant":
            speed = self._original.speed
        else:
            with self._task.experiment.isolated():
                speed = self._task.speed(self.selection, policy, trainer.env, trainer.validate)
        kept_at, score = best.get("frames", trainer.frames), best.get("score", math.nan)
        curve = [] if self.is_refit else trainer.curve
        return Fit(
            policy.state_dict(), speed, kept_at, score, curve, trainer.frames, trainer.seconds
        )

    def start_next(self, finished: Fit) -> None:
        self.earlier.append(finished)
        self._start(self.trainer.env)

    def policy(self, fits: Sequence[Fit]) -> Policy:
        """Return the policy of one fit, or the ensemble of several."""
        policies = []
        for fit in fits:
            policies.append(policy := copy.deepcopy(self.trainer.learner.policy).eval())
            policy.load_state_dict(fit.weights)
            policy.speed = fit.speed
        return policies[0] if len(policies) == 1 else Ensemble(policies)

    def snapshot(self) -> dict[str, Any]:
        return {"trainer": self.trainer.snapshot(), "fits": [vars(each) for each in self.earlier]}

    def restore(self, saved: dict[str, Any]) -> None:
        if earlier := saved["fits"]:
            self.trainer.source.close()
            self.earlier = [Fit(**each) for each in earlier]
            self._start(self.trainer.env)
        self.trainer.restore(saved["trainer"])


def _load_weights(policy: Policy, start: SavedPolicy, name: str) -> None:
    """Give `policy` the weights of `init`, and its warnings."""
    weights = start.policy().state_dict()
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(
            f"The network of init={name} does not fit this one: "
            f"{str(error).splitlines()[-1].strip()} Keep its policy, transforms and kind of loss. "
            "For another number of assets, it must be policy=eiie or policy=attention."
        ) from error
    if policy.record is not None:
        policy.record |= TrainingRecord(warnings=start.record.warnings)


def describe_selection(config: Config, speeds: Sequence[float], kept_at: int | None) -> str:
    """Say which policy was kept, and why it does not trade at full speed, if it does not."""
    said = f"Kept the mean of {len(speeds)} policies"
    if kept_at is not None:
        said = f"Kept the policy from {kept_at:,} frames"
    said += ", fitted again with the validation period." if config.refit else "."
    if not (slowed := [each for each in speeds if each < 1]):
        return said
    who = "It" if len(speeds) == 1 else f"Each of {len(slowed)} of them"
    if not slowed[0]:
        return (
            f"{said} {who} holds cash, since it made no significant profit after costs even on the "
            "bars that it was fitted on. selection=last trades it anyway."
        )
    return (
        f"{said} {who} moves only {100 * slowed[0]:.2g}% of the way to its target at each "
        "decision, since faster trading did not do significantly better on validation. "
        "selection=best trades at full speed."
    )
