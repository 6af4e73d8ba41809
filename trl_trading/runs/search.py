"""Judging a search on one market: choosing its best config on validation, and testing that."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd

from trl_trading.envs.account import SETTINGS
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.comparison import Comparison, Ranking, compare_returns, ranked
from trl_trading.evaluation.result import AGENT, DOUBT, verdict_on
from trl_trading.experiment import migrations
from trl_trading.experiment.build import make_account
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.instantiate import find_class
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.result_folder import read_costs, write_result
from trl_trading.experiment.run_folder import read_folds
from trl_trading.reporting.comparisons import BestConfig, comparison_report, ranking_report
from trl_trading.reporting.pages import backtest_report
from trl_trading.reporting.report import Report
from trl_trading.runs.sweeps import FinishedRun
from trl_trading.runs.trials import MarketRuns, Trial, at_common_times
from trl_trading.stats.verdict import Caveats
from trl_trading.tasks.base import Task
from trl_trading.tasks.trading.folds import load_fold_policies
from trl_trading.tasks.trading.task import backtest_run


class Pages(NamedTuple):
    """The `folder` of a market's files, and the `stage` in which they are being written."""

    folder: Path
    stage: Path


def judge(
    market: MarketRuns,
    title: str,
    failed: Sequence[str],
    pages: Pages,
    overrides: list[str],
    test_all: bool,
) -> tuple[Comparison | Ranking, Report, dict[str, FinishedRun]]:
    """Return the outcome, its report, and the runs with the folders of any new tests.

    Args:
        overrides: settings to test again with, into `pages`.
        test_all: test every config again, and not the best alone.
    """
    trials = {name: run for name, run in market.runs.items() if isinstance(run, Trial)}
    if not trials:
        if overrides:
            raise UserError(
                f"{overrides[0]} needs runs on a trading env. Use `backtest` on one run."
            )
        return (*_rank(market, title, pages), market.runs)
    trials = at_common_times(trials)
    valid = {name: trial.excess(*trial.valid) for name, trial in trials.items()}
    _check_alike(trials, valid)
    _check_costs(trials)
    verdicts: dict[str, str] = {}

    def retest(name: str) -> Trial:
        if overrides:
            experiment, out = (
                Experiment.open(trials[name].folder, overrides),
                pages.stage / "test" / name,
            )
            report = backtest_report(f"Back-test of {name}", result := _backtest(experiment))
            write_result(result, out, experiment.config, report)
            trials[name] = replace(trials[name], test=out)
        return trials[name]

    def test(name: str) -> tuple[pd.DataFrame, Caveats]:
        trial = retest(name)
        excess, caveats = trial.excess(trial.test), Caveats.of(verdict := trial.verdict)
        if verdict is None or migrations.needs_backtest(trial.test):
            excess, caveats = _with_doubts(trial, excess, caveats)
            verdict = verdict_on(excess, trial.bars_per_year(trial.test), caveats)
        verdicts[name] = verdict.verdict
        return excess, caveats

    one, configs = next(iter(trials.values())), market.configs
    per_year, tested = one.bars_per_year(one.valid[0]), one.bars_per_year(one.test)
    groups = {label: [n for n in configs if configs[n] == label] for label in configs.values()}
    found = compare_returns(groups, valid, test, per_year, len(failed), tested)
    for name in trials.keys() - verdicts.keys() if test_all else ():
        retest(name)
    picked = {name: trials[name] for name in found.seeds.index}
    best = next(iter(picked.values()))
    found = replace(
        found,
        runs=found.runs.assign(speed=[_speed(trials[name]) for name in found.runs["run"]]),
        unfinished=failed,
        best_run=best.folder,
        test_metrics=_test_metrics(picked, verdicts),
    )
    links = {name: _link(trial.folder, pages.folder) for name, trial in trials.items()}
    retested = {name: _link(picked[name].test, pages.stage) for name in picked if overrides}
    chosen = BestConfig(
        {name: trial.equity(trial.test) for name, trial in picked.items()},
        [pd.read_csv(each.parent / "curve.csv") for t in picked.values() for each in t.valid],
        read_costs(best.test),
        overrides,
        links | retested,
        read_folds(best.folder),
    )
    return found, comparison_report(title, found, chosen, links), dict(trials)


def _rank(market: MarketRuns, title: str, pages: Pages) -> tuple[Ranking, Report]:
    figures = pd.DataFrame([run.figures() for run in market.runs.values()])
    scores = figures.get("valid_mean_return", figures["valid_score"])
    runs = pd.DataFrame({"run": list(market.runs), "config": list(market.configs.values())})
    runs = ranked(runs.assign(score=scores), "score")
    picked = [market.runs[name] for name in runs["run"][runs["rank"] == 1]]
    task = find_class(picked[0].config.task, "task", Task)
    found = Ranking(runs, picked[0].folder, task.joint_verdict([run.test for run in picked]))
    links = {name: _link(run.folder, pages.folder) for name, run in market.runs.items()}
    return found, ranking_report(title, found, links)


def _link(result: Path, start: Path) -> str:
    """Return the URL of the report in the folder `result`, from a page in the folder `start`."""
    return quote(Path(os.path.relpath(result.resolve(), start.resolve()), "report.html").as_posix())


def _backtest(experiment: Experiment) -> Result:
    with experiment.isolated():
        return backtest_run(experiment)


def _with_doubts(
    trial: Trial, excess: pd.DataFrame, stored: Caveats
) -> tuple[pd.DataFrame, Caveats]:
    """Back-test again for the doubts and the audit that a stored result lacks."""
    try:
        again = _backtest(Experiment.open(trial.folder))
    except UserError as error:
        unchecked = f"{trial.folder} was not checked for look-ahead or bad data. {error}"
        return excess, stored | Caveats((unchecked,))
    doubts = trial.resampled(again.excess.filter(regex=f"^{DOUBT}"), trial.test)
    return excess.join(doubts).fillna(0.0), again.caveats


def _speed(trial: Trial) -> float:
    """Return the lowest `Policy.speed` among the policies that traded."""
    policies = [SavedPolicy.open(trial.folder)]
    if trial.test == trial.folder:
        policies = [saved for fold in load_fold_policies(trial.folder) for saved in fold.members]
    return min((speed for saved in policies for speed in saved.speeds), default=1.0)


def _test_metrics(picked: dict[str, Trial], verdicts: dict[str, str]) -> pd.DataFrame:
    """Collect the test metrics and the verdict of each seed, their mean, and the baselines."""
    table = pd.DataFrame({name: t.metrics[AGENT] for name, t in picked.items()}, dtype=float).T
    if len(table) > 1:
        table.loc["mean of the seeds"] = table.mean()
    first = next(iter(picked.values()))
    rows = {k: row for k, row in first.metrics.items() if k not in (AGENT, "bars_per_year")}
    return pd.concat([table, pd.DataFrame(rows, dtype=float).T]).assign(
        verdict=pd.Series(verdicts),
        returns=(returns := len(first.equity(first.test)) - 1),
        years=returns / first.bars_per_year(first.test),
    )


def _check_alike(trials: dict[str, Trial], valid: dict[str, pd.DataFrame]) -> None:
    (first, one), *others = trials.items()
    times = one.equity(one.test).index
    for name, other in others:
        if not valid[name].index.equals(valid[first].index):
            differ = "validation periods"
        elif not other.equity(other.test).index.equals(times):
            differ = "test periods"
        else:
            continue
        walks = ", or give walk-forwards one valid_bars=" if other.test == other.folder else ""
        raise UserError(
            f"{first} and {name} have different {differ}, so their figures cannot be compared. "
            f"Put runs with the same periods into a folder of their own{walks}."
        )


def _check_costs(trials: dict[str, Trial]) -> None:
    """Refuse a ranking that the lowest costs would win. A cost counts only where it is paid."""
    (first, usual), *others = ((name, _costs(trial)) for name, trial in trials.items())
    setters = dict.fromkeys(usual, first)
    for name, costs in others:
        for key, value in costs.items():
            setter = setters.setdefault(key, name)
            if value != usual.setdefault(key, value):
                raise UserError(
                    f"{setter} and {name} differ in env.{key}, so the ranking would favour the "
                    "cheaper one. Name runs with the same costs, as in 'runs=[a,b]'. To test the "
                    f"best of those at another cost, give env.{key}= to compare."
                )


def _costs(trial: Trial) -> dict[str, Any]:
    """Return the costs and the rates that a run's account can pay, with their defaults."""
    config = trial.config
    settings = make_account(config).market_settings()
    if any(map(config.data.get, ("info", "fields", "series"))):  # null may then mean a column
        return settings
    return {key: SETTINGS[key].usual if value is None else value for key, value in settings.items()}
