"""`compare`: ranking a sweep's runs, and whether the best is more than luck."""

import csv
import json
import logging
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import folders
from trl_trading.app.stored.runs import provenance, saved_config
from trl_trading.app.work.trials import Trial, at_common_times, find_trials
from trl_trading.errors import UserError
from trl_trading.evaluation import charts, summary
from trl_trading.evaluation.comparison import Comparison, compare
from trl_trading.evaluation.report import Report
from trl_trading.evaluation.result import AGENT, MARKET
from trl_trading.evaluation.rivals import INDEX
from trl_trading.stats.verdict import Caveats

log = logging.getLogger(__name__)
_COSTS = (
    *("fee", "sell_fee", "min_fee", "spread", "impact", "fill", "max_volume_share"),
    *("cash_rate", "loan_rate", "borrow_rate", "funding_rate"),
)
_SHOWN_CONFIGS = 20


def command(config: Config, runs: str | None, terms: list[str]) -> None:
    """`terms` are overrides under which the pick trades its test period again."""
    if not runs:
        raise UserError("Say which runs to compare, with runs=DIR.")
    is_list = runs.startswith("[") and runs.endswith("]") and not Path(runs).exists()
    names = next(csv.reader([runs[1:-1]], skipinitialspace=True)) if is_list else []
    roots = [Path(name).expanduser() for name in names or [runs]]
    written = ("compare.json", "test")
    with folders.output(config, "compare", written) as folder, storage.staging(folder) as stage:
        _compare(roots, terms, stage)
    console.say(f"Wrote {folder}. Open {folder / 'report.html'}.")


def _compare(roots: list[Path], terms: list[str], folder: Path) -> None:
    trials, failed = find_trials(roots)
    trials = at_common_times(trials)
    homes = {name: trial.folder for name, trial in trials.items()}
    valid = {name: trial.excess(*trial.valid) for name, trial in trials.items()}
    _check_alike(trials, valid)

    def test(name: str) -> tuple[pd.DataFrame, Caveats]:
        if terms:
            trials[name] = trials[name].retested(terms, folder / "test" / name)
        return trials[name].excess(trials[name].test), trials[name].caveats()

    one = next(iter(trials.values()))
    per_year, tested = one.bars_per_year(one.valid[0]), one.bars_per_year(one.test)
    found = compare(_configs(trials), valid, test, per_year, len(failed), tested)
    changed = f" with {' '.join(terms)}" if terms else ""
    picked = {name: trials[name] for name in found.seeds.index}
    title = f"The runs in {', '.join(root.name for root in roots)}{changed}"
    _write_report(folder / "report.html", title, found, picked)
    storage.write_json(folder / "compare.json", _content(found, failed) | {"overrides": terms})
    console.say("Validation Sharpe ratios, over each config's seeds:")
    console.table(_ranking(found).head(_SHOWN_CONFIGS))
    if failed:
        console.say(f"Unfinished or damaged, but counted as trials: {', '.join(failed)}.")
    console.say("\n".join(_search(found)))
    console.say(f"\nThe test period of {found.runs['config'][0]}{changed}:")
    console.table(_seeds(picked))
    best = shlex.quote(f"run={homes[found.runs['run'][0]]}")
    console.say(f"\n{found.verdict}\n\nThe pick's best run on validation, for `orders`: {best}")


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
        walks = ", or give walk-forwards one valid_bars=" * (other.test == other.folder)
        raise UserError(
            f"{first} and {name} have different {differ}, so their figures cannot be compared. "
            f"Put runs on the same data and periods into a folder of their own{walks}."
        )


def _configs(trials: dict[str, Trial]) -> dict[str, list[str]]:
    """The runs of each config, which is named by what sets it apart."""
    table = pd.DataFrame(
        {name: {k: _text(v) for k, v in t.settings.items()} for name, t in trials.items()}
    ).T
    varied = table.loc[:, table.nunique(dropna=False) > 1]
    for key in varied.columns.intersection([f"env.{name}" for name in _COSTS]):
        log.warning(f"The runs differ in {key}, which favours those with the kindest market.")
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, row in varied.fillna("").iterrows():
        groups.setdefault(tuple(row), []).append(str(name))
    # Of the keys that vary, as few as tell the configs apart, with the choices of a part first.
    keys: list[str] = []
    for key in sorted(varied.columns, key=lambda key: not key.endswith("_target_")):
        before = len(varied[keys].drop_duplicates()) if keys else 1
        keys += [key] * (len(varied[[*keys, key]].drop_duplicates()) > before)

    def label(run: str) -> str:
        values = varied[keys].T[run].dropna().to_dict()
        return " ".join(f"{str(k).removesuffix('._target_')}={v}" for k, v in values.items())

    return {label(names[0]) or "the one config": names for names in groups.values()}


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.rpartition(".")[2].lower() if value.startswith("trl_trading.") else value
    return json.dumps(value, separators=(",", ":"))


def _ranking(found: Comparison) -> pd.DataFrame:
    table = found.runs.groupby("config", sort=False)["sharpe"].agg(["count", "mean", "min", "max"])
    names = {"mean": "Mean", "min": "Least", "max": "Most"}
    styles = {name: (heading, "{:z.2f}") for name, heading in names.items()}
    return summary.formatted(table, {"count": ("Seeds", "{:.0f}"), **styles})


def _seeds(picked: dict[str, Trial]) -> pd.DataFrame:
    """The test figures of each seed, their mean, and the baselines."""
    table = pd.DataFrame({name: t.metrics[AGENT] for name, t in picked.items()}, dtype=float).T
    if len(table) > 1:
        table.loc["mean of the seeds"] = table.mean()
    first = next(iter(picked.values()))
    others = first.metrics
    years = (len(first.equity(first.test)) - 1) / first.bars_per_year(first.test)
    rows = {name: row for name, row in others.items() if name not in (AGENT, "bars_per_year")}
    table = pd.concat([table, pd.DataFrame(rows, dtype=float).T])
    columns = summary.fitting(summary.MAIN | {"alpha": summary.MORE["alpha"]}, years)
    shown = summary.formatted(table, columns)
    verdicts = pd.Series({name: trial.verdict for name, trial in picked.items()})
    return shown.assign(Verdict=verdicts).fillna("")


def _search(found: Comparison) -> list[str]:
    def chance(value: float | None) -> str:
        return summary.show(value, "{:.2f}")

    return [
        f"The best run of the pick has a validation Sharpe ratio of {found.runs['sharpe'][0]:.2f}; "
        f"the best of {found.trials} by luck alone would have about {found.best_by_luck:.2f}.",
        f"Deflated Sharpe ratio (the chance that it is really above that): "
        f"{chance(found.deflated_sharpe)}.",
        "Hansen's p-value (how often luck gives some run such an edge): "
        f"{chance(found.spa_p_value)}.",
        f"Probability of overfitting (that the best on half of the validation period is below the "
        f"median on the rest): {chance(found.overfitting)}.",
    ]


def _content(found: Comparison, failed: list[str]) -> dict[str, Any]:
    return {
        "trials": found.trials,
        "best": found.runs["run"][0],
        "best_config": found.runs["config"][0],
        **asdict(found.verdict),
        "deflated_sharpe": found.deflated_sharpe,
        "best_by_luck": found.best_by_luck,
        "spa_p_value": found.spa_p_value,
        "overfitting_probability": found.overfitting,
        "seeds": found.seeds.to_dict("index"),
        "validation": found.runs.to_dict("records"),
        "unfinished": failed,
    }


def _write_report(path: Path, title: str, found: Comparison, picked: dict[str, Trial]) -> None:
    report, best = Report(title), next(iter(picked.values()))
    report.verdict(found.verdict)
    report.text(
        f"That is one test of {found.runs['config'][0]}, which was picked on validation alone, "
        f"averaged over {len(picked)} seed{'s' * (len(picked) > 1)}. Each run's own report has its "
        "weights, trades, costs and stress."
    )
    curves = pd.DataFrame({name: t.equity(t.test)[AGENT] for name, t in picked.items()})
    markets = best.equity(best.test).filter([MARKET, INDEX])
    report.chart(charts.seeds(curves, markets))
    report.table(_seeds(picked))
    mean = curves.mean(axis="columns")
    report.course(pd.DataFrame({"mean": mean, MARKET: markets[MARKET]}))
    report.heading("The search, on validation")
    report.text(*_search(found))
    report.chart(charts.trials(found.runs))
    report.table(_ranking(found))
    report.heading("Learning curves of the pick")
    files = [folder.parent / "curve.csv" for trial in picked.values() for folder in trial.valid]
    report.chart(charts.learning([pd.read_csv(file) for file in files]))
    report.write(path, provenance(saved_config(best.folder), best.data_hash))
