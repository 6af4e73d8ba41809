"""What training, resuming and run folders know of a problem."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from torchrl.envs import EnvBase, Transform, TransformedEnv

from trl_trading.envs.transformed import unwrap
from trl_trading.errors import UserError
from trl_trading.evaluation.leakage.audit import Finding
from trl_trading.experiment.config import Config, Selection
from trl_trading.experiment.experiment import Data, Experiment, PathLike
from trl_trading.experiment.instantiate import instantiate
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.losses import Algorithm
from trl_trading.losses.base import Teacher
from trl_trading.policies import Policy, Specs
from trl_trading.policies.agent import Agent
from trl_trading.reporting.report import Report
from trl_trading.stats.verdict import Verdict
from trl_trading.utils.options import suggest

SPLITS = ("train", "valid", "test")
Validate = Callable[[Policy], dict[str, float]]


class Outcome(Protocol):
    """What an agent did on one split."""

    def save(self, folder: Path) -> None: ...


class Task(ABC):
    """Builds an experiment's envs, and validates, tests and reports on its agent.

    Attributes:
        warnings: doubts from `check`, which are stored with the agent.
        splits: those on which a run is evaluated.
        data_hash: identifies the data, so that a run is never resumed on other data.
        description: what a policy folder stores about the problem.
        trains_on_fractions: whether `training_env` lacks the lots of the env that is tested.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.config = experiment, experiment.config
        self.warnings: tuple[str, ...] = ()

    @abstractmethod
    def make_env(self, split: str, transforms: Sequence[Transform]) -> EnvBase:
        """Build the batched env of "train", "valid" or "test", under these transforms."""

    @abstractmethod
    def validation(self, env: EnvBase, algorithm: Algorithm) -> Validate:
        """Return what scores a policy that is training on `env`. It gives at least a "score"."""

    @abstractmethod
    def evaluate(self, agent: Agent, env: EnvBase, split: str) -> Outcome:
        """Run the agent on one of `splits`, with the transforms of `env`."""

    @abstractmethod
    def report(self, title: str, valid: Any, test: Any, training: Any) -> Report:
        """Describe a run by its outcomes and its training. A back-test has only `test`."""

    @property
    def splits(self) -> tuple[str, ...]:
        return SPLITS[1:]

    @property
    def trains_on_fractions(self) -> bool:
        return False

    @property
    def data_hash(self) -> str | None:
        return None

    @property
    def description(self) -> dict[str, Any]:
        return {}

    @classmethod
    def joint_verdict(cls, tests: Sequence[Path]) -> Verdict | None:
        """Judge the saved test outcomes of one config's seeds together, for `compare`."""
        return None

    def check(self, earlier: Sequence[str] = ()) -> None:
        """Refuse what cannot work, before any training. `earlier` are a resumed run's warnings."""
        self.warnings = tuple(earlier)

    def audit(self) -> list[Finding]:
        """Check for look-ahead, for the `audit` command."""
        raise UserError(
            "This env cannot be audited, since nothing says what it may know, and when."
        )

    def describe(self, env: EnvBase) -> str:
        """Say what is being trained on."""
        return f"Env: {env.batch_size.numel()} copies of {type(unwrap(env)).__name__}."

    def keep_data(self, config: Config, stage: Path, folder: Path) -> Config:
        """Write data from Python into `stage`, and return a config that reads it in `folder`."""
        return config

    def training_env(self) -> EnvBase:
        """Build the env to train on, with the statistics of any `init`."""
        transforms = self.experiment.acting_transforms(originals=True)
        if (start := self.starting_policy()) is not None:
            start.restore(transforms)
        return self.make_env("train", transforms)

    def member_env(self, env: EnvBase, seed: int, is_refit: bool) -> EnvBase:
        """Return `env` for another member of an ensemble, or with the validation data too."""
        raise UserError("members and refit work on a trading env alone. Leave them out.")

    def starting_policy(self) -> SavedPolicy | None:
        """Open the policy that `init` names."""
        if self.config.init is None:
            return None
        saved = SavedPolicy.open(self.config.init)
        if saved.module is not None or saved.members or saved.config.strategy:
            raise UserError(
                f"init={self.config.init} is an ensemble, a strategy or from save_run, and not one "
                "of our networks. Learn from it with loss=bc and loss.demonstrations= instead."
            )
        return saved

    def teacher(self, name: str, env: EnvBase) -> Teacher:
        """Load the teacher that `loss.demonstrations` names. By default, it is a run folder."""
        saved, specs = SavedPolicy.open(name), Specs.of(env)
        known = {k: v for k, v in specs.observations.items() if k in saved.specs.observations}
        return Teacher(saved.policy_for(specs.seeing(known)).to(env.device))

    def selection(self, env: EnvBase, algorithm: Algorithm) -> Selection:
        """Return the config's rule of selection, refusing one that cannot work here."""
        if self.config.selection not in (None, "best", "last"):
            raise UserError(
                f"selection={self.config.selection} needs env=weights. Use selection=best."
            )
        return self.config.selection or "best"

    def speed(self, selection: Selection, policy: Policy, env: EnvBase, validate: Any) -> float:
        """Return the `Policy.speed` that `selection` allows a policy that was trained on `env`."""
        return 1.0


def make_task(experiment: Experiment) -> Task:
    return instantiate(experiment.config.task, "task", Task, experiment)


def make_env(
    cfg: Mapping[Any, Any] | PathLike,
    split: str = "train",
    *,
    bars: Data = None,
    transforms: Sequence[Transform] = (),
) -> TransformedEnv:
    """Build the env of a config or of a run, with `env.num_envs` accounts.

    On "train" accounts start at random; on "valid" and "test" each runs through the whole period.
    Statistics are those that the run has saved, or else are fitted on the training period.

    Args:
        bars: data to use instead of the config's.
        transforms: appended to the config's.
    """
    return env_of(Experiment.of(cfg, (), bars, transforms), split)


def env_of(experiment: Experiment, split: str) -> EnvBase:
    if split not in SPLITS:
        raise UserError(f"split={split!r} is not a period. {suggest(split, SPLITS)}")
    if experiment.run is None:
        return make_task(experiment).make_env(split, experiment.acting_transforms(originals=True))
    return make_task(experiment).make_env(split, experiment.restored_transforms())
