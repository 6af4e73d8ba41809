"""The folds of a walk-forward: where they lie, and training one."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from trl_trading import storage
from trl_trading.app.assembly import parts
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config, Node
from trl_trading.app.stored import runs
from trl_trading.app.work.job import Job
from trl_trading.app.work.tasks import MarketTask
from trl_trading.data import Bars, Period, Periods
from trl_trading.errors import OptionError, UserError
from trl_trading.options import Count, Natural, checked
from trl_trading.training.checkpoints import Checkpoints

FILE, FORMAT, TABLE = "walkforward.json", 1, "folds.csv"
_USUAL_FOLDS = 4


class Fold(NamedTuple):
    """`trades` has the rows on which its policy decides. The last fold has none."""

    train: Period
    valid: Period
    trades: range


@checked
@dataclass(frozen=True, kw_only=True)
class Walk:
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
                f"train side by side. Use at most jobs={len(self.candidates)}."
            )

    def folds(self, bars: Bars, first: int, decide_every: int) -> list[Fold]:
        """Folds that trade from row `first` to the end, and then the one for the bars to come."""
        last = len(bars) - 1
        usual = min((last - first) / _USUAL_FOLDS, bars.bars_per_year)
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
        names = [
            *["train_bars"] * bool(self.train_bars),
            "valid_bars" if self.valid_bars else "test_bars",
        ]
        return " or ".join(names)


def read_info(folder: Path) -> dict[str, Any]:
    """The content of a walk-forward's `FILE`."""
    required = ("finished", "settings", "identity", "first_choice", "data_hash")
    return storage.read_json(folder / FILE, FORMAT, required)


def home(folder: Path, number: int, candidate: str) -> Path:
    """The run folder of a candidate in the fold `number`, which counts from 0."""
    return folder / "folds" / f"{number + 1:03}" / candidate


def make_job(config: Config, bars: Bars, warnings: list[str], fold: Fold, folder: Path) -> Job:
    """A run that is given no bar after the fold's validation."""
    end = fold.valid.stop
    periods = Periods(fold.train, fold.valid, Period("test", end, end, fold.train.fit))
    return Job(config, folder, MarketTask(config, bars.head(end), periods, warnings))


def is_finished(folder: Path) -> bool:
    return (folder / "run.json").is_file() and runs.Run(folder).info["finished"]


def train_fold(
    config: Config, bars: Bars, warnings: list[str], fold: Fold, folder: Path, after: Path | None
) -> None:
    """Train one candidate, or go on with it. `after` is a finished fold to take weights from."""
    device = parts.make_device(config.device)
    with storage.locked(folder), isolated(config.seed, config.threads, device):
        job = make_job(config, bars, warnings, fold, folder)
        learner = job.trainer.learner
        if after is not None:
            if (earlier := Checkpoints(after / "networks").load()) is None:
                raise UserError(f"{after} has lost its networks. Delete it, and run this again.")
            learner.load_state_dict(earlier["networks"])
        job.restore()
        # Hundreds of replay buffers would fill the disk, so only the networks are kept.
        job.run(
            lambda: Checkpoints(folder / "networks").save(0, {"networks": learner.state_dict()})
        )
        shutil.rmtree(folder / "checkpoint")
