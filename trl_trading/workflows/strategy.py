"""Making a run folder of a strategy, as training does of a policy."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from torchrl.envs import Transform

from trl_trading import progress, stats, storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.provenance import provenance
from trl_trading.artifacts.run import RUN_FORMAT, library_versions, with_absolute_paths
from trl_trading.artifacts.strategy import fit_strategy, write_strategy
from trl_trading.config.builders import market_env, overlays_of
from trl_trading.config.schema import Config
from trl_trading.config.strategies import make_strategy, strategy_label
from trl_trading.data import Bars, Period, Periods
from trl_trading.envs import SequentialEpisodes
from trl_trading.envs.transformed import trading_env
from trl_trading.evaluation.backtest import backtest_agent
from trl_trading.evaluation.explanation import explain
from trl_trading.evaluation.references import References
from trl_trading.evaluation.result import AGENT
from trl_trading.policies import Specs
from trl_trading.reporting.pages import training_report
from trl_trading.reporting.report import Report
from trl_trading.reporting.sentences import describe_market
from trl_trading.strategies.agents import StrategyAgent
from trl_trading.workflows.tasks import describe_periods


def without_network(config: Config) -> Config:
    """Return a strategy's config without the keys that only training a network reads."""
    return replace(config, loss={}, policy={}, frames=None)


def write_strategy_run(
    config: Config,
    folder: Path,
    bars: Bars,
    periods: Periods,
    warnings: Sequence[str],
    references: References,
    passed: Sequence[Transform] = (),
) -> Report | None:
    """Fit the config's strategy, back-test it, and write the run. The caller locks the folder."""
    config = with_absolute_paths(replace(without_network(config), out=str(folder)))
    strategy = make_strategy(config.strategy, config, passed=passed)
    env = market_env(config, bars, periods.valid, overlays_of(config, passed), SequentialEpisodes())
    base, count = trading_env(env), len(bars.assets)
    progress.say(describe_market(base.market))
    training = base.market.known_bars.head(periods.train.stop)
    training = training.with_times(training.times[periods.train.start :])
    fitted = fit_strategy(strategy, training, config.seed)
    saved = SavedPolicy(
        folder / "policy",
        config,
        Specs({}, (count,), assets=count),
        describe_periods(bars, periods) | {"is_fitted": fitted.learns},
        [type(each).__name__ for each in passed],
        warnings=[*dict.fromkeys([*warnings, *bars.warnings])],
    )

    def backtest(period: Period) -> Any:
        agent = StrategyAgent(fitted, base.replace(period=period), saved.record)
        return backtest_agent(agent, env, period, references, judged=period.name == "test")

    results = {each.name: backtest(each) for each in periods[1:] if each.start < each.stop}
    valid = results["valid"]
    score = stats.sharpe(valid.excess[AGENT].to_numpy(), valid.bars_per_year)
    curve = pd.DataFrame({"frames": [0], "valid_score": [score]})
    storage.write_text(folder / "config.yaml", config.to_yaml())
    saved = write_strategy(saved, fitted, training)
    storage.write_text(folder / "curve.csv", curve.to_csv(index=False))
    for name, result in results.items():
        result.save(folder / name)
    report = None
    if "test" in results:
        title = f"{strategy_label(config.strategy)} in {folder.name}"
        explained = explain(StrategyAgent(fitted, base, saved.record), env, periods.valid, valid, 1)
        report = training_report(title, valid, results["test"], curve, None, explained)
        facts = provenance(config, bars.fingerprint(), None if passed else "train")
        report.write(folder / "report.html", facts)
    info = {"format": RUN_FORMAT, "finished": True, "loss": None, "frames": 0, "valid_score": score}
    info |= {"warnings": saved.warnings, "data_hash": bars.fingerprint()}  # type: ignore[dict-item]
    storage.write_json(folder / "run.json", info | {"versions": library_versions()})
    return report
