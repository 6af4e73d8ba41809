"""Trading the policies of a walk-forward's folds in one account."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torchrl.envs import Compose

from trl_trading.data import Period
from trl_trading.envs import SequentialEpisodes, TradingEnv
from trl_trading.envs.checks import validate_transforms
from trl_trading.envs.transformed import TransformedTradingEnv, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.backtest import result_of
from trl_trading.evaluation.lots import beside_fractions
from trl_trading.evaluation.references import References
from trl_trading.evaluation.runner import trade_episode
from trl_trading.experiment.build import market_env
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.run_folder import FOLDS_FILE, fold_folder
from trl_trading.policies.agent import TrainingRecord
from trl_trading.policies.policy import Ensemble
from trl_trading.utils import storage


class FoldPolicy(NamedTuple):
    """A fold's chosen policies, whose mean action trades from `start` until the next fold."""

    start: str
    members: list[SavedPolicy]

    def on(self, base: TradingEnv, experiment: Experiment) -> tuple[Any, TransformedTradingEnv]:
        """Restore the fold's agent, and wrap `base` in the transforms fitted for that fold."""
        transforms = experiment.replace(saved=self.members[0]).restored_transforms()
        validate_transforms(base, transforms)
        env = TransformedTradingEnv(base, Compose(*transforms).to(base.device))
        agents: list[Any] = [saved.agent(env, experiment.untrained) for saved in self.members]
        return Ensemble(agents) if len(agents) > 1 else agents[0], env


def load_fold_policies(folder: Path) -> list[FoldPolicy]:
    """Load each fold's chosen policies from `folder`. The last fold starts after the data ends."""
    if not (folder / FOLDS_FILE).is_file():
        raise UserError(f"The walk-forward in {folder} is not finished. Resume it.")
    fold_policies = []
    with storage.reading(folder / FOLDS_FILE):
        rows = pd.read_csv(folder / FOLDS_FILE, dtype=str, na_filter=False)[
            ["test_start", "chosen"]
        ]
        if rows["test_start"].iloc[-1] or not rows["chosen"].iloc[-1]:
            raise ValueError("it lacks the last fold")
    for number, (start, chosen) in enumerate(rows.to_numpy()):
        members = [
            SavedPolicy.open(fold_folder(folder, number, name)) for name in chosen.split("+")
        ]
        fold_policies.append(FoldPolicy(start or members[0].market["test_start"], members))
    return fold_policies


def in_fractions(experiment: Experiment) -> Experiment:
    return experiment.configured(env=experiment.config.env | {"lot_size": 0, "rounding": "nearest"})


def stitched_result(
    folds: Sequence[FoldPolicy],
    experiment: Experiment,
    row: int,
    references: References,
    warnings: Sequence[str] = (),
) -> tuple[Result, TradingEnv]:
    """Trade the folds from `row` on. Return the result, with all their warnings, and its env.

    Each fold trades only after the bars that it has seen, so only the first can trade in sample.
    """
    env = stitch_folds(folds, experiment, row)
    members = [saved for fold in folds for saved in fold.members]
    warnings = (*(text for saved in members for text in saved.warnings), *warnings)
    first = members[0]
    chosen = TrainingRecord(first.market["test_start"], first.record.data_seed, warnings)
    result = result_of(env, first.record | chosen, references)
    result = beside_fractions(
        result, env, lambda: stitch_folds(folds, in_fractions(experiment), row)
    )
    is_strategy = all(saved.config.strategy for saved in members)
    return replace(result, agent_kind="strategy" if is_strategy else "policy"), env


def stitch_folds(
    fold_policies: Sequence[FoldPolicy], experiment: Experiment, first: int
) -> TradingEnv:
    """Trade one account from row `first` to the last, switching policy at each fold.

    Returns the env, whose blotter holds the whole track record.
    """
    config, bars = experiment.config, experiment.bars
    period = Period("test", first, len(bars), range(first))
    base = trading_env(market_env(config, bars, period, (), SequentialEpisodes()))
    base = base.replace(num_envs=1, record=True)
    base.carries_over = True
    handovers = bars.times.searchsorted(
        pd.DatetimeIndex([fold_policy.start for fold_policy in fold_policies[1:]])
    )
    last, before = len(bars) - 1, None
    for fold_policy, stop in zip(
        fold_policies, [*handovers.clip(max=last).tolist(), last], strict=True
    ):
        if stop > (first if base.blotter is None else int(base.state.bar)):
            policy, env = fold_policy.on(base, experiment)
            env.reset()  # the first row is known once the transforms have asked for their history
            rule = fold_policy.members[0].config.strategy
            if rule and before is not None and (rule != before or policy.strategy.learns):
                policy.attach(env)
                policy.take_over(int(base.state.bar))
            before = rule
            trade_episode(env, policy, stop - int(base.state.bar))
    return base
