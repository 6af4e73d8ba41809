"""The `compare` command."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import pandas as pd

from trl_trading.commands._command import announce, command, parsed
from trl_trading.envs.account import SETTINGS
from trl_trading.errors import UserError
from trl_trading.evaluation import Result
from trl_trading.evaluation.comparison import Comparison, compare_returns
from trl_trading.evaluation.result import AGENT, DOUBT, verdict_on
from trl_trading.experiment import migrations
from trl_trading.experiment.build import make_account, strategy_name
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.key_sets import JUDGING, SAVED
from trl_trading.experiment.overrides import key_of
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.experiment.result_folder import provenance, read_costs, write_result
from trl_trading.experiment.run_folder import optional_output, read_folds, saved_config
from trl_trading.reporting.pages import BestConfig, backtest_report, comparison_report
from trl_trading.reporting.report import Report
from trl_trading.runs.trials import Trial, at_common_times, find_trials
from trl_trading.stats.verdict import Caveats
from trl_trading.tasks.trading.folds import load_fold_policies
from trl_trading.tasks.trading.task import backtest_run
from trl_trading.utils import storage


@command(SAVED - {"preset", "device", "threads"} | JUDGING | {"data.test_start"}, writes=True)
def compare(runs: PathLike | Sequence[PathLike], *overrides: str) -> Comparison:
    """Rank a sweep's runs on validation, and test the best config once.

    Overrides such as `env.fee=0.002` apply to that test. In Python, only "out=..." keeps the files.

    Args:
        runs: the folder of a sweep, or a list of folders.

    Examples:
        compare runs=runs/sweep
        compare runs=runs/sweep env.spread=0.0005
    """
    listed = parsed(runs, [Sequence[str]]) if isinstance(runs, str) else runs
    roots = [
        Path(n).expanduser()
        for n in ([listed] if isinstance(listed, str | os.PathLike) else listed)
    ]
    config = Experiment.compose(None, [word for word in overrides if key_of(word) == "out"]).config
    with (
        optional_output(config, ("compare.json", "test")) as folder,
        TemporaryDirectory() as scratch,
    ):
        retest = [word for word in overrides if key_of(word) != "out"]
        found, report = _compare(roots, folder or Path(scratch), retest)
    if folder is not None:
        announce(report, folder)
    return found


def _compare(
    roots: Sequence[Path], folder: Path, overrides: list[str]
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
            if overrides:
                experiment, out = Experiment.open(trial.folder, overrides), stage / "test" / name
                report = backtest_report(f"Back-test of {name}", result := _backtest(experiment))
                write_result(result, out, experiment.config, report)
                trial = trials[name] = replace(trial, test=out)
            excess, caveats = trial.excess(trial.test), Caveats.of(verdict := trial.verdict)
            if verdict is None or migrations.needs_backtest(trial.test):
                excess, caveats = _with_doubts(trial, excess, caveats)
                verdict = verdict_on(excess, trial.bars_per_year(trial.test), caveats)
            verdicts[name] = verdict.verdict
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
        links = {name: _link(trial.folder, folder) for name, trial in trials.items()}
        retested = {name: _link(picked[name].test, stage) for name in picked if overrides}
        chosen = BestConfig(
            {name: trial.equity(trial.test) for name, trial in picked.items()},
            [pd.read_csv(each.parent / "curve.csv") for t in picked.values() for each in t.valid],
            read_costs(best.test),
            overrides,
            links | retested,
            read_folds(best.folder),
        )
        title = f"The runs in {', '.join(root.name for root in roots)}"
        title += f" with {' '.join(overrides)}" if overrides else ""
        report = comparison_report(title, found, chosen, links)
        config = Experiment.open(best.folder, overrides).config
        report.write(stage / "report.html", provenance(config, best.data_hash))
        storage.write_json(stage / "compare.json", found.to_json() | {"overrides": overrides})
    return found, report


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
    settings = make_account(config).market_settings()
    if any(map(config.data.get, ("info", "fields", "series"))):  # null may then mean a column
        return settings
    return {key: SETTINGS[key].usual if value is None else value for key, value in settings.items()}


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
