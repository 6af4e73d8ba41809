"""The task of working parent orders. It is a `GenericTask`, as a user's task would be."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torchrl.envs import EnvBase

from trl_trading.data import Bars
from trl_trading.envs import ExecutionEnv
from trl_trading.errors import UserError
from trl_trading.evaluation.execution import (
    ORDERS_FILE,
    ExecutionResult,
    baseline_schedules,
    execution_verdict,
    following,
    work_orders,
)
from trl_trading.evaluation.leakage.audit import Finding
from trl_trading.evaluation.leakage.perturbation import altered
from trl_trading.evaluation.result import AGENT
from trl_trading.experiment.compose import compose_node
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.result_folder import read_verdict
from trl_trading.losses import Algorithm
from trl_trading.policies import Specs
from trl_trading.policies.agent import Agent, AgentLike, TrainingRecord
from trl_trading.reporting.blocks import Section
from trl_trading.reporting.execution import execution_report
from trl_trading.reporting.report import Report
from trl_trading.stats.verdict import Caveats, Verdict
from trl_trading.tasks.base import Validate
from trl_trading.tasks.generic import GenericTask
from trl_trading.tasks.trading.audit import (
    audit_before_training,
    audit_before_verdict,
    audit_findings,
)
from trl_trading.utils import storage
from trl_trading.utils.options import counted

_CUTS = 4


class ExecutionTask(GenericTask):
    """Works a purchase and a sale of each asset in each session, beside the usual schedules."""

    takes_any_assets = True

    def baselines(self, env: EnvBase) -> Mapping[str, AgentLike]:
        assert isinstance(env, ExecutionEnv)
        return {name: following(left) for name, left in baseline_schedules(env).items()}

    def check(self, earlier: Sequence[str] = ()) -> None:
        super().check(earlier)
        self.warnings = audit_before_training(self._features_alone(), earlier)
        if self.config.audit and self.experiment.own_parts() and (leaks := self._leaks()):
            raise UserError(f"{leaks[0].message} To train anyway, set audit=false.")

    def audit(self) -> list[Finding]:
        return [*audit_findings(self._features_alone(), _CUTS), *self._leaks()]

    def _features_alone(self) -> Experiment:
        """Return a trading experiment with the market features, which have their own audit."""
        experiment, nodes = self.experiment, self.config.transforms or {}
        built = experiment.named_transforms()
        kept = {
            k: v
            for k, v in nodes.items()
            if getattr(built.get(f"transforms.{k}"), "reads_only_bars", False)
        }
        passed = [each for each in experiment.untrained if getattr(each, "reads_only_bars", False)]
        env = compose_node(None, ["env.futures=true"])["env"]
        return experiment.configured(env=env, transforms=kept).replace(
            bars=self.bars, untrained=passed
        )

    def _leaks(self) -> list[Finding]:
        """Alter the bars from within some sessions on, and compare the observations before."""
        base = self.base_env("valid")
        sessions = np.unique(base.parents["session"])
        for number, session in enumerate(
            sessions[np.linspace(0, len(sessions) - 1, _CUTS).astype(int)]
        ):
            parents = base.parents[base.parents["session"] == session]
            steps = 1 + (base.max_steps - 1) * number // _CUTS
            cut = int(base.sessions.known[session, parents["first"].iloc[0] + steps - 1])
            real, other = (
                self._seen(bars, parents, steps)
                for bars in (self.bars, altered(self.bars, cut, bool(number % 2)))
            )
            if leaking := [
                key for key in real if not real[key].allclose(other[key], 1e-5, 1e-6, True)
            ]:
                said = (
                    f"The observation {leaking[0]!r} leaks: up to {self.bars.label(cut)} it "
                    "changes when only later bars do."
                )
                return [Finding("leak", f"{said} Compute it from each bar and earlier ones.")]
        return []

    def _seen(self, bars: Bars, parents: pd.DataFrame, steps: int) -> dict[Any, torch.Tensor]:
        with self.experiment.isolated():
            base = self.base_env("valid", bars=bars, parents=parents)
            env = self.transformed(base, self.experiment.acting_transforms()).eval()
            taken = env.rollout(
                steps,
                lambda step: step.set("action", env.action_spec.zero()),
                trust_policy=True,
                break_when_any_done=False,
            )
        return {key: taken.get(key) for key in Specs.of(env).observations}

    def describe(self, env: EnvBase) -> str:
        base = env.base_env
        sessions = f"{len(base.sessions.rows):,} sessions of {base.sessions.slots} bars"
        assets = counted(len(self.bars.assets), "asset")
        price = "VWAP" if base.sessions.has_vwap else "typical price"
        made_up = " They are made up." * (
            self.config.data.get("path", "") is None or self.bars.seed is not None
        )
        return f"Data: {sessions} of {assets}.{made_up} Fills are at each bar's {price}."

    def validation(self, env: EnvBase, algorithm: Algorithm) -> Validate:
        if getattr(algorithm, "objective", None) in ("sharpe", "mean_variance"):
            raise UserError(
                "Execution has its own objective. Drop loss.objective, and set env.risk_aversion."
            )
        base = self.base_env("valid")

        def score(policy: AgentLike) -> dict[str, float]:
            orders, fills = work_orders(self.transformed(base, env), policy)
            mean = orders["reward"].mean()
            return {"score": mean, "reward": mean / fills.shape[1], "return": mean}

        return score

    def evaluate(self, agent: Agent, env: EnvBase, split: str) -> ExecutionResult:  # type: ignore[override]
        base = self.base_env(split)
        agents: dict[str, AgentLike] = {AGENT: agent, **self.baselines(base)}
        worked = {
            name: work_orders(self.transformed(base, env), its) for name, its in agents.items()
        }
        orders = pd.concat([table.assign(agent=name) for name, (table, _) in worked.items()])
        caveats = Caveats(
            (*self.warnings, *(agent.seen or TrainingRecord()).warnings, *self.bars.warnings)
        )
        if split != "test":
            caveats = Caveats(withheld="the policy was chosen on this period.")
        else:
            caveats |= audit_before_verdict(self._features_alone())
        return ExecutionResult(
            base, orders, {k: v[1] for k, v in worked.items()}, Caveats() | caveats
        )

    def report(self, title: str, valid: Any, test: Any, training: Section | None) -> Report:
        return execution_report(title, valid, test, training)

    @classmethod
    def joint_verdict(cls, tests: Sequence[Path]) -> Verdict:
        tables = []
        for folder in tests:
            with storage.reading(folder / ORDERS_FILE):
                tables.append(pd.read_csv(folder / ORDERS_FILE))
        caveats = reduce(or_, (Caveats.of(read_verdict(folder)) for folder in tests))
        return caveats.on(execution_verdict(pd.concat(tables)))
