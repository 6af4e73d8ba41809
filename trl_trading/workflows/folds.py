"""The folds of a walk-forward: where they lie, and stitching them into one account."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pandas as pd
from pydantic import Field
from torchrl.envs import Compose, Transform

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.restore import agent_on, restored_transforms
from trl_trading.artifacts.run import FOLDS_FILE, fold_folder
from trl_trading.config.builders import market_env
from trl_trading.config.schema import Config, Node
from trl_trading.data import Bars, Period
from trl_trading.envs import SequentialEpisodes, TradingEnv
from trl_trading.envs.checks import validate_transforms
from trl_trading.envs.transformed import TransformedTradingEnv, trading_env
from trl_trading.errors import OptionError, UserError
from trl_trading.evaluation.runner import trade_episode
from trl_trading.options import Count, Natural, checked
from trl_trading.policies.policy import Ensemble, TrainingRecord

_DEFAULT_FOLDS = 4


class Fold(NamedTuple):
    """One fold's periods. `trades` is the rows on which its policy decides; empty for the last."""

    train: Period
    valid: Period
    trades: range


@checked
@dataclass(frozen=True, kw_only=True)
class WalkForwardConfig:
    """The settings of a walk-forward, which `docs/judging.md` explains. Lengths are in bars."""

    candidates: Annotated[dict[str, Node], Field(min_length=1)]
    ensemble: Literal["best", "average"]
    train_bars: Annotated[int, Field(ge=2)] | None
    valid_bars: Annotated[int, Field(ge=2)] | None
    test_bars: Count | None
    gap: Natural
    warm_start: bool
    jobs: Count

    def __post_init__(self) -> None:
        if self.ensemble == "average" and len(self.candidates) < 2:
            raise OptionError("ensemble", "=average needs several, as in 'candidates=[ppo,a2c]'.")
        if self.warm_start and self.jobs > len(self.candidates):
            raise UserError(
                "With warm_start, each fold waits for the one before, so only candidates can "
                f"train in parallel. Use at most jobs={len(self.candidates)}."
            )

    def folds(self, bars: Bars, first: int, decide_every: int) -> list[Fold]:
        """Plan the folds that trade from row `first` to the end, and a last one for future bars."""
        last = len(bars) - 1
        usual = min((last - first) / _DEFAULT_FOLDS, bars.bars_per_year)
        length = self.test_bars or decide_every * math.ceil(usual / decide_every)
        if length % decide_every:
            raise OptionError("test_bars", f"={length} should be a multiple of env.decide_every.")
        trades = [range(row, min(row + length, last)) for row in range(first, last, length)]
        ends = [each.start - self.gap for each in trades]
        folds = []
        for end, rows in zip([*ends, len(bars)], [*trades, range(0)], strict=True):
            middle = end - (self.valid_bars or max(length, 2))
            stop = middle - self.gap
            start = 0 if self.train_bars is None else stop - self.train_bars
            if start < 0 or stop < 2:
                raise UserError(
                    f"The {first} bars before {bars.label(first)} are too few for the first fold's "
                    f"windows and gaps. Raise data.test_start, or lower {self._lengths()}."
                )
            fit = range(start, stop)
            folds.append(
                Fold(Period("train", start, stop, fit), Period("valid", middle, end, fit), rows)
            )
        return folds

    def _lengths(self) -> str:
        validation = "valid_bars" if self.valid_bars else "test_bars"
        return f"train_bars or {validation}" if self.train_bars else validation


class FoldPolicy(NamedTuple):
    """A fold's chosen policies, whose mean action trades from `start` until the next fold."""

    start: str
    members: list[SavedPolicy]

    def on(
        self, base: TradingEnv, config: Config, passed: Sequence[Transform] = ()
    ) -> tuple[Any, TransformedTradingEnv]:
        """Restore the fold's policy, and wrap `base` in the transforms fitted for that fold."""
        transforms = restored_transforms(self.members[0], config, passed)
        validate_transforms(base, transforms)
        env = TransformedTradingEnv(base, Compose(*transforms).to(base.device))
        each = [agent_on(saved, env, passed) for saved in self.members]
        return (Ensemble(each) if len(each) > 1 else each[0]).to(base.device), env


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


def combined_record(fold_policies: Sequence[FoldPolicy]) -> TrainingRecord:
    """Return the first fold's training record, with the warnings of every fold.

    Each fold trades only after the bars that it has seen, so only the first fold can be made to
    trade in sample.
    """
    warnings = (
        each
        for fold_policy in fold_policies
        for saved in fold_policy.members
        for each in saved.record.warnings
    )
    first = fold_policies[0].members[0]
    chosen = TrainingRecord(first.market["test_start"], first.record.data_seed)  # on validation
    return first.record | chosen | TrainingRecord(warnings=tuple(warnings))


def stitch_folds(
    fold_policies: Sequence[FoldPolicy],
    config: Config,
    bars: Bars,
    first: int,
    passed: Sequence[Transform] = (),
) -> TradingEnv:
    """Trade one account from row `first` to the last, switching policy at each fold.

    Returns the env, whose blotter holds the whole track record.
    """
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
            policy, env = fold_policy.on(base, config, passed)
            env.reset()  # the first row is known once the transforms have asked for their history
            rule = fold_policy.members[0].config.strategy
            if rule and before is not None and (rule != before or policy.strategy.learns):
                policy.take_over(int(base.state.bar))
            before = rule
            trade_episode(env, policy, stop - int(base.state.bar))
    return base
