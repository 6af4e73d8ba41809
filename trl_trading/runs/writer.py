"""The one writer of run folders, for a trained policy, a strategy and a user's module alike."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from torchrl.envs import EnvBase

from trl_trading.evaluation.leakage.probe import leaves
from trl_trading.experiment.code import code_digests, config_parts
from trl_trading.experiment.config import Config
from trl_trading.experiment.policy_folder import BEFORE_REFIT, EARLIER_POLICIES, SavedPolicy
from trl_trading.experiment.result_folder import provenance
from trl_trading.experiment.run_folder import (
    OWN_BARS,
    OWN_INFO,
    library_versions,
    with_absolute_paths,
)
from trl_trading.policies import Specs
from trl_trading.policies.agent import Agent, TrainingRecord
from trl_trading.reporting.pages import training_section
from trl_trading.reporting.report import Report
from trl_trading.tasks.base import Task
from trl_trading.utils import storage
from trl_trading.utils.storage import FORMAT

_POLICIES = ("student", BEFORE_REFIT, EARLIER_POLICIES)
_LOGS = ("curve.csv", "tensorboard", "wandb.json")
RUN_FILES = ("valid", "test", *_POLICIES, OWN_BARS, OWN_INFO, *_LOGS)


class RunWriter:
    """Writes the run of a task into `config.out`, whose lock the caller holds.

    Attributes:
        folder: where it writes. For a run that appears whole or not at all, that is a stage.
    """

    def __init__(self, task: Task, config: Config) -> None:
        self.task, self.config = task, with_absolute_paths(config)
        self.folder, self.warnings = Path(str(config.out)), [*task.warnings]
        # Taken now, since the user may edit a file while the run trains.
        passed = (leaf for each in task.experiment.transforms for leaf in leaves(each))
        self._code = code_digests([*config_parts(config), *map(type, passed)])

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Make all that is written within the context appear at once."""
        home, own = self.folder, (*RUN_FILES, "config.yaml", "policy", "report.html")
        with storage.staging(home, own) as self.folder:
            yield
        self.folder = home

    def keep_data(self) -> None:
        self.config = self.task.keep_data(self.config, self.folder, Path(str(self.config.out)))

    def write_config(self) -> None:
        storage.write_text(self.folder / "config.yaml", self.config.to_yaml())

    def write_agent(
        self, agent: Agent, env: EnvBase, specs: Specs, folder: Path | None = None, members: int = 1
    ) -> SavedPolicy:
        """Write a policy folder, by default the run's own, and open it."""
        self.warnings = [
            *dict.fromkeys([*self.warnings, *(agent.seen or TrainingRecord()).warnings])
        ]
        losses = [self.config.loss] * members if members > 1 else []
        about = (self.task.description, self.task.experiment.extra_transforms, losses, self._code)
        saved = SavedPolicy(
            folder or self.folder / "policy", self.config, specs, *about, self.warnings
        )
        return saved.write(agent, env)

    def reloaded(self, saved: SavedPolicy, env: EnvBase) -> tuple[Agent, EnvBase]:
        """Load an agent and its env as a later command will, with only what `saved` holds."""
        experiment = self.task.experiment.replace(saved=saved)
        # Our own parts have no other state, and their tables are ready.
        if experiment.own_parts() or saved.module or self.task.trains_on_fractions:
            split = "valid" if saved.config.strategy else "train"
            env = self.task.make_env(split, experiment.restored_transforms())
        return saved.agent(env, experiment.untrained), env

    def evaluate(self, **agents: tuple[Agent, EnvBase]) -> dict[str, Any]:
        """Evaluate each of the task's splits, on the agent and the env that are given for it."""
        return {split: self.task.evaluate(*agents[split], split) for split in self.task.splits}

    def write_curve(self, curve: pd.DataFrame) -> None:
        storage.write_text(self.folder / "curve.csv", curve.to_csv(index=False))

    def write_results(
        self,
        label: str,
        outcomes: dict[str, Any],
        curve: pd.DataFrame,
        selection: str | None = None,
        kept_at: int | None = None,
    ) -> Report | None:
        """Write the curve, the outcomes and, if there is a test, the report.

        Args:
            selection: says which policy was kept.
            kept_at: the frames to mark on the curve.
        """
        self.write_curve(curve)
        for split, outcome in outcomes.items():
            outcome.save(self.folder / split)
        if "test" not in outcomes:
            return None
        title = f"{label} in {Path(str(self.config.out)).name}"
        training = training_section(curve, selection, kept_at)
        report = self.task.report(title, outcomes["valid"], outcomes["test"], training)
        has_command = (
            self.config.loss or self.config.strategy
        ) and not self.task.experiment.extra_transforms
        facts = provenance(self.config, self.task.data_hash, "train" if has_command else None)
        report.write(self.folder / "report.html", facts)
        return report

    def write_info(self, finished: bool, frames: int, score: float | None, **more: Any) -> None:
        """Write `run.json`, which marks a run as finished, and so comes last."""
        score = score if score is not None and math.isfinite(score) else None
        info: dict[str, Any] = {
            "format": FORMAT,
            "finished": finished,
            "frames": frames,
            "valid_score": score,
        }
        info |= {"loss": None, "speeds": [], **more, "warnings": self.warnings, "code": self._code}
        info |= {"data_hash": self.task.data_hash, "versions": library_versions()}
        storage.write_json(self.folder / "run.json", info)
