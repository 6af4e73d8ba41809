"""What the tasks that read bars share: the bars, their periods, and what identifies them."""

from functools import cached_property
from pathlib import Path
from typing import Any

from trl_trading.data import Bars, Period, Periods
from trl_trading.data.periods import row_at
from trl_trading.errors import UserError
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import data_options, make_periods
from trl_trading.experiment.instantiate import config_prefix
from trl_trading.experiment.policy_folder import aligned_bars
from trl_trading.experiment.run_folder import keep_bars
from trl_trading.policies.agent import TrainingRecord
from trl_trading.tasks.base import Task


class MarketTask(Task):
    """A saved run keeps its periods and its assets, whatever the data is now.

    A walk-forward sets the `periods` of each fold itself.

    Attributes:
        reads_bars: false if the env turns out to need none.
        takes_any_assets: whether a saved policy works on other assets than its own.
    """

    reads_bars, takes_any_assets = True, False

    @cached_property
    def bars(self) -> Bars:
        experiment = self.experiment
        if experiment.run is None:
            return experiment.bars
        return aligned_bars(experiment.bars, experiment.saved, self.takes_any_assets)

    @cached_property
    def periods(self) -> Periods:
        return make_periods(self.config, self.bars)

    @cached_property
    def data_hash(self) -> str | None:
        return self.bars.fingerprint() if self.reads_bars else None

    @property
    def description(self) -> dict[str, Any]:
        if not self.reads_bars:
            return {}
        bars = self.bars
        valid, test = (TrainingRecord.until(bars, each.start).end for each in self.periods[1:])
        sizes = {"assets": bars.assets, "bar_seconds": bars.bar_size.total_seconds()}
        starts = {"start": bars.label(0), "valid_start": valid, "test_start": test}
        rule = self.experiment.strategies().get("strategy") if self.config.strategy else None
        return sizes | starts | {"seed": bars.seed, "is_fitted": rule is None or rule.learns}

    def period(self, split: str) -> Period:
        if self.experiment.run is None:
            return getattr(self.periods, split)
        market, bars = self.experiment.saved.market, self.bars
        if split == "test":
            return self.test_period(market["test_start"])
        valid, test = (row_at(bars, market[key], key) for key in ("valid_start", "test_start"))
        start, stop = (0, valid) if split == "train" else (valid, test)
        return Period(split, start, stop, range(valid))

    def test_period(self, usual: str) -> Period:
        """Return the bars from `data.test_start` on or, if that is unset, from the time `usual`."""
        start, bars = data_options(self.config).test_start or usual, self.bars
        with config_prefix("data"):
            row = row_at(bars, start, "test_start")
        if row > len(bars) - 2:
            raise UserError(
                f"The data ends at {bars.label(-1)}, so it has no test period: that starts at "
                f"{start}, after the policy's training and validation bars. Use later data."
            )
        return Period("test", row, len(bars), range(row))

    def keep_data(self, config: Config, stage: Path, folder: Path) -> Config:
        is_given = self.experiment.given_bars is not None
        return keep_bars(config, self.bars, stage, folder) if is_given else config
