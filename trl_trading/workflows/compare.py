"""Ranking a sweep's runs on validation, and testing whether the best is more than luck."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.provenance import provenance
from trl_trading.artifacts.run import read_folds, saved_config
from trl_trading.artifacts.trials import Trial, at_common_times, find_trials
from trl_trading.config.schema import COST_KEYS, Config
from trl_trading.config.strategies import strategy_name
from trl_trading.errors import UserError
from trl_trading.evaluation.comparison import Comparison, compare_returns
from trl_trading.evaluation.result import AGENT, DOUBT, verdict_on
from trl_trading.reporting.pages import BestConfig, comparison_report
from trl_trading.reporting.report import Report
from trl_trading.stats.verdict import Caveats
from trl_trading.workflows.backtest import backtest_run, write_result
from trl_trading.workflows.folds import load_fold_policies

FILES = ("compare.json", "test")
_DEFAULT_COSTS = {"fee": 0.001} | dict.fromkeys(
    ("spread", "roll_cost", "funding_rate", "cash_rate", "short_rate"), 0.0
)


class Retest(NamedTuple):
    """Other settings for the best config's test period.

    Attributes:
        overrides: the settings as they were typed, for the report.
        config_of: gives a run folder's config with those settings.
    """

    overrides: Sequence[str]
    config_of: Callable[[Path], Config]

    def __str__(self) -> str:
        return f" with {' '.join(self.overrides)}"


def compare_runs(
    roots: Sequence[Path], folder: Path, retest: Retest | None = None
) -> tuple[Comparison, Report]:
    """Compare the runs under `roots`, and write the result into `folder` atomically."""
    with storage.staging(folder) as stage:
        trials, unfinished = find_trials(roots)
        trials = at_common_times(trials)
        valid = {name: trial.excess(*trial.valid) for name, trial in trials.items()}
        _check_alike(trials, valid)
        _check_costs(trials)

        verdicts: dict[str, str] = {}

        def test(name: str) -> tuple[pd.DataFrame, Caveats]:
            trial = trials[name]
            if retest is not None:
                trial = trials[name] = _retested(trial, retest, stage / "test" / name)
            if trial.has_doubts:
                verdicts[name] = trial.verdict
                return trial.excess(trial.test), trial.caveats or Caveats()
            excess, caveats = _with_doubts(trial)
            verdicts[name] = verdict_on(excess, trial.bars_per_year(trial.test), caveats).verdict
            return excess, caveats

        one = next(iter(trials.values()))
        per_year, tested = one.bars_per_year(one.valid[0]), one.bars_per_year(one.test)
        found = compare_returns(_configs(trials), valid, test, per_year, len(unfinished), tested)
        picked = {name: trials[name] for name in found.seeds.index}
        best = next(iter(picked.values()))
        found = replace(
            found,
            runs=found.runs.assign(speed=[_speed(trials[name]) for name in found.runs["run"]]),
            unfinished=unfinished,
            best_run=best.folder,
            test_metrics=_test_metrics(picked, verdicts),
        )
        overrides = [] if retest is None else list(retest.overrides)
        links = {name: _link(trial.folder, folder) for name, trial in trials.items()}
        retested = {name: _link(picked[name].test, stage) for name in picked if retest}
        costs = best.test / "costs.txt"  # which format 1 lacks
        chosen = BestConfig(
            {name: trial.equity(trial.test) for name, trial in picked.items()},
            [pd.read_csv(each.parent / "curve.csv") for t in picked.values() for each in t.valid],
            costs.read_text(encoding="utf-8").strip() if costs.is_file() else "",
            overrides,
            links | retested,
            read_folds(best.folder),
        )
        title = f"The runs in {', '.join(root.name for root in roots)}{retest or ''}"
        report = comparison_report(title, found, chosen, links)
        config = (retest.config_of if retest else saved_config)(best.folder)
        report.write(stage / "report.html", provenance(config, best.data_hash))
        storage.write_json(stage / "compare.json", found.to_json() | {"overrides": overrides})
    return found, report


def _link(result: Path, start: Path) -> str:
    """Return the URL of the report in the folder `result`, from a page in the folder `start`."""
    return quote(Path(os.path.relpath(result.resolve(), start.resolve()), "report.html").as_posix())


def _retested(trial: Trial, retest: Retest, out: Path) -> Trial:
    """Trade the trial's test period again under other settings, with the result in `out`."""
    config = retest.config_of(trial.folder)
    write_result(backtest_run(trial.folder, config), out, config)
    return replace(trial, test=out)


def _with_doubts(trial: Trial) -> tuple[pd.DataFrame, Caveats]:
    """Back-test again for the doubts and the audit that a stored result lacks."""
    excess, stored = trial.excess(trial.test), trial.caveats
    try:
        again = backtest_run(trial.folder, saved_config(trial.folder))
    except UserError as error:
        unchecked = f"{trial.folder} was not checked for look-ahead or bad data. {error}"
        return excess, (stored or Caveats()) | Caveats((unchecked,))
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
        if not other.has_data_of(one):
            differ = "data"
        elif not valid[name].index.equals(valid[first].index):
            differ = "validation periods"
        elif not other.equity(other.test).index.equals(times):
            differ = "test periods"
        else:
            continue
        walks = ", or give walk-forwards one valid_bars=" if other.test == other.folder else ""
        raise UserError(
            f"{first} and {name} have different {differ}, so their figures cannot be compared. "
            f"Put runs on the same data and periods into a folder of their own{walks}."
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
    config = saved_config(trial.folder)
    env, idle = config.env, {"rate_unit", "delist_after"}
    if env["futures"] or not env["short"]:
        idle |= {"borrow_rate", "short_rate"}
    if env["futures"] or not (env["short"] or env["leverage"] > 1):
        idle.add("loan_rate")
    if not env["futures"]:
        idle.add("roll_cost")
    # Beside a file of costs, null means its column.
    defaults = {} if any(map(config.data.get, ("info", "fields", "series"))) else _DEFAULT_COSTS
    return {
        k: defaults.get(k) if env.get(k) is None else env[k] for k in COST_KEYS if k not in idle
    }


def _configs(trials: dict[str, Trial]) -> dict[str, list[str]]:
    """Group the runs by config, and name each config by the settings that set it apart."""
    table = pd.DataFrame({name: _described(trial) for name, trial in trials.items()}).T
    varied = table.loc[:, table.nunique(dropna=False) > 1]
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, row in varied.fillna("").iterrows():
        groups.setdefault(tuple(row), []).append(str(name))
    # Use the fewest varying keys that tell the configs apart, trying `_target_` keys first.
    keys: list[str] = []
    for key in sorted(
        varied.columns, key=lambda key: (not key.endswith("_target_"), key[:4] != "loss")
    ):
        before = len(varied[keys].drop_duplicates()) if keys else 1
        if len(varied[[*keys, key]].drop_duplicates()) > before:
            keys.append(key)

    def label(run: str) -> str:
        values = varied[keys].T[run].dropna().to_dict()
        if not values:  # it is alone, or lacks the others' keys, as a policy does beside strategies
            own = table.T[run].dropna()
            values = own.filter(["strategy._target_", "loss._target_", "policy.module"]).to_dict()
        said = " ".join(f"{str(k).removesuffix('._target_')}={v}" for k, v in values.items())
        return said or run

    return {label(names[0]): names for names in groups.values()}


def _described(trial: Trial) -> dict[str, str]:
    settings = {key: _text(value) for key, value in trial.settings.items()}
    if node := saved_config(trial.folder).strategy:
        settings["strategy._target_"] = strategy_name(node)
    return settings


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.rpartition(".")[2].lower() if value.startswith("trl_trading.") else value
    return json.dumps(value, separators=(",", ":"))
