"""Building the baselines, the benchmarks and the index that a config names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from trl_trading.data import Bars
from trl_trading.data.readers.series import factor_returns, read_factors
from trl_trading.envs import TradingEnv
from trl_trading.envs.account import RATES
from trl_trading.envs.blotter import TrackRecord
from trl_trading.errors import UserError
from trl_trading.evaluation.baselines import INDEX, aligned_index
from trl_trading.evaluation.references import References, Rerun
from trl_trading.evaluation.result import AGENT
from trl_trading.experiment.build import (
    SHIPPED,
    is_strategy_name,
    make_account,
    strategy_node,
)
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_index
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.policy_folder import SavedPolicy, aligned_bars
from trl_trading.experiment.run_folder import WALKFORWARD_FILE
from trl_trading.policies.agent import TrainingRecord
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import Strategy
from trl_trading.tasks.trading.folds import (
    FoldPolicy,
    in_fractions,
    load_fold_policies,
    stitch_folds,
)
from trl_trading.utils.options import checked, suggest


def make_references(experiment: Experiment) -> References:
    config = experiment.config

    def account(name: str, key: str) -> Strategy | Rerun:
        if is_strategy_name(name):
            return experiment.make_strategy(strategy_node(name), key)
        if not (folder := Path(name).expanduser()).is_dir() or name in (AGENT, INDEX):
            kinds = "a run folder or a file of returns" if key == "benchmark" else "or a run folder"
            raise UserError(
                f"{key} has {name!r}, but should name a strategy, a function such as mine.rule, "
                f"{kinds}. {suggest(name, SHIPPED)}"
            )
        return partial(_rerun, name, _run_policies(folder), config)

    files = [name for name in config.benchmark if Path(name).expanduser().is_file()]
    baselines = config.baselines
    return References(
        None if baselines is None else {name: account(name, "baselines") for name in baselines},
        {name: account(name, "benchmark") for name in config.benchmark if name not in files},
        {name: read_factors(name) for name in files},
        make_index(config),
    )


def check_references(references: References, bars: Bars, rows: slice) -> None:
    """Refuse, before any training, an index or factors that do not cover these rows."""
    if references.index is not None:
        aligned_index(references.index, bars, rows)
    for path, returns in references.factors.items():
        factor_returns(returns, bars, rows, path)


def _run_policies(folder: Path) -> list[FoldPolicy]:
    if (folder / WALKFORWARD_FILE).is_file():
        return load_fold_policies(folder)
    return [FoldPolicy("", [SavedPolicy.open(folder)])]


@checked
class RunStrategy(Strategy):
    """The target weights of a run or a walk-forward, as a part of a blend.

    The run trades fractions in an account of its own, from the first bar that it has not seen.
    """

    def __init__(self, run: str | Path) -> None:
        self._policies = _run_policies(Path(run).expanduser())
        saved = self._policies[0].members[0]
        if "cash" not in saved.config.env:
            raise UserError(f"{run} does not trade a portfolio, so it has no weights. Drop it.")
        record = saved.strategy().record if saved.config.strategy else saved.record
        self.record = record or TrainingRecord()
        if self._policies[0].start:
            self.record |= TrainingRecord(saved.market["test_start"], self.record.data_seed)

    def digest(self) -> str:
        return "".join(saved.digest for fold in self._policies for saved in fold.members)

    def weights(self, bars: Bars) -> pd.DataFrame:
        saved, seen = self._policies[0].members[0], self.record.end_on(bars)
        first = 0 if seen is None else int(bars.times.searchsorted(pd.Timestamp(seen)))
        # One more bar, on which nothing is decided, lets the last decision fill.
        first, rows = min(first, len(bars) - 1), np.arange(len(bars) + 1).clip(max=len(bars) - 1)
        longer = bars.with_times(bars.times.append(bars.times[-1:] + bars.bar_size))
        longer = longer.with_fields({name: bars.array(name)[rows] for name in bars.fields})
        at_close = {"fill": "close", "order_type": "market", "limit_offset": 0.0, "holdings": None}
        node = saved.config.env | at_close | {"maker_fee": None, "tick_size": None}
        experiment = Experiment(replace(saved.config, env=node)).replace(
            bars=aligned_bars(longer, saved)
        )
        env = stitch_folds(self._policies, in_fractions(experiment), first)
        assert env.blotter is not None
        track, units, assets = env.blotter.track(), env.blotter.positions(), list(env.bars.assets)
        times = env.bars.times[track.rows]
        orders = track.orders[track.orders["time"] == times[track.orders["step"]]]
        cells = orders["step"], pd.Index(assets).get_indexer(pd.Index(orders["asset"]))
        np.add.at(units := units.copy(), cells, orders["quantity"])
        equity = np.where(track.equity > 0, track.equity, np.inf)[:, None]
        weights = pd.DataFrame(units * env.market.tables.close[track.rows] / equity, times, assets)
        row, due = track.rows.start, np.zeros(len(env.bars), bool)
        while row < len(bars):
            due[row], row = True, env.schedule.next_after(row)
        return weights[due[track.rows]].loc[: bars.times[-1]].filter(bars.assets)


def _rerun(
    name: str, policies: Sequence[FoldPolicy], config: Config, env: TradingEnv, rows: slice
) -> tuple[TrackRecord, Caveats]:
    """Trade another run with its own scheme and limits, at the costs of `config`."""
    saved, first = policies[0].members[0], env.bars.times[rows.start]
    own, settings = make_account(saved.config), make_account(config).market_settings()
    shared = {key: settings[key] for key in own.market_settings() if key in settings}
    node = saved.config.env | shared | {key: config.env[key] for key in ("cash", "check_rates")}
    has_series = any(isinstance(node[key], str) for key in RATES)
    node["rate_unit"] = (config.env["rate_unit"] or own.rate_unit) if has_series else None
    bars = aligned_bars(env.bars.head(rows.stop), saved)
    experiment = Experiment(replace(saved.config, env=node)).replace(bars=bars)
    traded = stitch_folds(policies, experiment, rows.start)
    if traded.blotter is None or (track := traded.blotter.track()).rows != rows:
        raise UserError(
            f"The baseline {name} cannot start at {env.bars.label(rows.start)}. Drop it."
        )
    seen = saved.record.end_on(env.bars)
    if seen is not None and first < type(first)(seen):
        return track, Caveats((f"The baseline {name} was trained on these bars, up to {seen}.",))
    return track, Caveats()
