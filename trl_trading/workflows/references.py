"""Building the baselines, the benchmarks and the index that a config names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchrl.envs import Transform

from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.restore import match_assets
from trl_trading.artifacts.run import WALKFORWARD_FILE
from trl_trading.config.data import make_index
from trl_trading.config.schema import COST_KEYS, Config
from trl_trading.config.strategies import SHIPPED, is_strategy_name, make_strategy, strategy_node
from trl_trading.data import Bars
from trl_trading.data.readers.factors import factor_returns, read_factors
from trl_trading.envs import TradingEnv
from trl_trading.envs.account import RATES
from trl_trading.envs.blotter import TrackRecord
from trl_trading.errors import UserError
from trl_trading.evaluation.baselines import INDEX, aligned_index
from trl_trading.evaluation.references import References, Rerun
from trl_trading.evaluation.result import AGENT
from trl_trading.options import suggest
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import Strategy
from trl_trading.workflows.folds import FoldPolicy, load_fold_policies, stitch_folds


def make_references(config: Config, passed: Sequence[Transform] = ()) -> References:
    def account(name: str, key: str) -> Strategy | Rerun:
        if is_strategy_name(name):
            return make_strategy(strategy_node(name), config, key, passed)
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
    own = saved.config.env
    shared = {key: config.env[key] for key in ("cash", "check_rates", *COST_KEYS)}
    if not own["short"] or own["futures"]:
        shared |= {"short_rate": None, "borrow_rate": None}
    if not own["futures"] or not config.env["futures"]:
        shared |= {"roll_cost": own["roll_cost"]}
    if own["futures"] or not (own["short"] or own["leverage"] > 1):
        shared |= {"loan_rate": None}
    if not any(isinstance(shared[name], str) for name in RATES):
        shared |= {"rate_unit": None}
    bars = match_assets(env.bars.head(rows.stop), saved)
    traded = stitch_folds(policies, replace(saved.config, env=own | shared), bars, rows.start)
    if traded.blotter is None or (track := traded.blotter.track()).rows != rows:
        raise UserError(
            f"The baseline {name} cannot start at {env.bars.label(rows.start)}. Drop it."
        )
    seen = saved.record.end_on(env.bars)
    if seen is not None and first < type(first)(seen):
        return track, Caveats((f"The baseline {name} was trained on these bars, up to {seen}.",))
    return track, Caveats()
