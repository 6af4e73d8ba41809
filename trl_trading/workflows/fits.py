"""The fits of one run: one for each of `members`, and with `refit` their second fits."""

import copy
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from torchrl.envs import Compose, EnvBase

from trl_trading.config.builders import make_algorithm, make_device, make_encoder
from trl_trading.config.instantiate import instantiate
from trl_trading.config.schema import Config
from trl_trading.envs.transformed import TransformedTradingEnv, pipeline, trading_env
from trl_trading.errors import UserError
from trl_trading.losses import Student
from trl_trading.policies import Policy
from trl_trading.policies.policy import Ensemble
from trl_trading.process import isolated, seed_everything
from trl_trading.training import Trainer
from trl_trading.training.callbacks import Row
from trl_trading.training.collectors import CollectorConfig
from trl_trading.workflows.selection import choose_selection, trading_speed
from trl_trading.workflows.tasks import GymTask, MarketTask, find_teacher, load_starting_weights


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


class Fits:
    """Runs the fits in turn. The members' come first, and then their refits.

    Attributes:
        trainer: that of the current fit.
        earlier: the fits before it.
        validated: how many fits come before the refits. If validation chooses nothing, one is
            enough to give the validation figures.
        selection: the config's, or the rule that suits the run if that is None.
    """

    def __init__(
        self, config: Config, task: MarketTask | GymTask, callbacks: Sequence[Any] = ()
    ) -> None:
        self._config, self._task, self._callbacks = config, task, callbacks
        self._keeps_last = config.selection in ("last", "profitable")
        self.validated = 1 if config.refit and self._keeps_last else config.members
        self.count = self.validated + config.members * config.refit
        self.earlier: list[Fit] = []
        if self.count > 1 and isinstance(task, GymTask):
            raise UserError("members and refit work on a market, not on env=gym. Leave them out.")
        self._start(task.env)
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
            assert isinstance(task, MarketTask)
            member = len(self.earlier) - self.validated * self.is_refit
            seed = (config.seed * config.members + member) % 2**63
            stop = (task.periods.valid if self.is_refit else task.periods.train).stop
            base = trading_env(env).replace(
                seed=seed, period=replace(task.periods.train, stop=stop)
            )
            env = TransformedTradingEnv(base, Compose(*(each.clone() for each in pipeline(env))))
            seed_everything(seed, make_device(config.device))
        unseen = task.market.get("test_start")
        algorithm = make_algorithm(config, lambda name: find_teacher(name, config, env, unseen))
        learner = algorithm.learner(env, make_encoder(config))
        load_starting_weights(config, learner.policy)
        self.selection = choose_selection(config.selection, env, algorithm)
        self.trainer = Trainer(
            learner,
            env,
            frames=config.frames,
            collector=instantiate(config.collector, "collector", CollectorConfig),
            validate=None if self.is_refit else task.validation(algorithm, env),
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
        """Of all the fits so far."""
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
        trainer, config = self.trainer, self._config
        policy, best = trainer.best_policy(), trainer.best
        if self.is_refit and self.selection == "significant":
            speed = self._original.speed
        else:
            with isolated(config.seed, config.threads, make_device(config.device)):
                speed = trading_speed(self.selection, policy, trainer.env, trainer.validate)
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
        if earlier := saved.get("fits"):
            self.trainer.source.close()
            self.earlier = [Fit(**each) for each in earlier]
            self._start(self.trainer.env)
        self.trainer.restore(saved["trainer"])
