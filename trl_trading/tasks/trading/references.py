"""Building the baselines, the benchmarks and the index that a config names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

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
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import Strategy
from trl_trading.tasks.trading.folds import FoldPolicy, load_fold_policies, stitch_folds
from trl_trading.utils.options import suggest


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
        if (folder / WALKFORWARD_FILE).is_file():
            return partial(_rerun, name, load_fold_policies(folder), config)
        return partial(_rerun, name, [FoldPolicy("", [SavedPolicy.open(folder)])], config)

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
