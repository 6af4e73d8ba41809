"""Explaining a saved policy or strategy."""

from collections.abc import Sequence
from pathlib import Path

from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.provenance import provenance
from trl_trading.artifacts.restore import match_assets, restore_on_period
from trl_trading.config.data import make_bars, make_periods
from trl_trading.config.schema import Config
from trl_trading.data import Period
from trl_trading.data.periods import row_at
from trl_trading.envs import SequentialEpisodes
from trl_trading.errors import UserError
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.evaluation.explanation import Explanation, explain
from trl_trading.options import suggest
from trl_trading.process import isolated
from trl_trading.reporting.pages import explanation_report
from trl_trading.reporting.report import Report
from trl_trading.workflows.references import make_references

FILES = ("explain.json", "report.html")
_PERIODS = ("train", "valid", "test")
_REPEATS = 5


def explain_run(
    saved: SavedPolicy, config: Config, period: str = "valid", passed: Sequence[Transform] = ()
) -> Explanation:
    """Explain the policy on one of the periods of its training."""
    if period not in _PERIODS:
        raise UserError(f"period={period} is not a period. {suggest(str(period), _PERIODS)}")
    bars = match_assets(make_bars(config), saved)
    test = row_at(bars, saved.market["test_start"], "test_start")
    valid = (
        row_at(bars, start, "valid_start") if (start := saved.market.get("valid_start")) else None
    )
    if valid is None:  # format 1 did not record it
        valid = make_periods(config, bars).valid.start
    edges, index = (0, valid, test, len(bars)), _PERIODS.index(period)
    if edges[index + 1] - edges[index] < 3:
        raise UserError(
            f"The data has no bars in this run's {period} period. Choose another period=."
        )
    chosen = Period(period, edges[index], edges[index + 1], range(valid))
    with isolated(config.seed, config.threads):
        agent, env = restore_on_period(saved, config, bars, chosen, SequentialEpisodes(), passed)
        result = backtest_agent(agent, env, chosen, make_references(config, passed), judged=False)
        return explain(agent, env, chosen, result, _REPEATS)


def write_explanation(found: Explanation, folder: Path, config: Config, run: Path) -> Report:
    with storage.staging(folder) as stage:
        storage.write_json(stage / "explain.json", found.to_json())
        report = explanation_report(f"Why {run.name} trades", found)
        report.write(stage / "report.html", provenance(config, None))
    return report
