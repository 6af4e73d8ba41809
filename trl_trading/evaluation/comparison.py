"""Picking among many runs on validation, and testing that pick once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trl_trading import stats
from trl_trading.evaluation.result import AGENT, benchmark_returns, verdict_on
from trl_trading.stats.metrics import exposures
from trl_trading.stats.significance import (
    expected_max_sharpe,
    pbo,
    probabilistic_sharpe,
    spa_test,
)
from trl_trading.stats.verdict import Caveats, Verdict


@dataclass(frozen=True, repr=False)
class Comparison:
    """The outcome of comparing runs. Sharpe ratios and edges are annualised.

    Attributes:
        runs: the `run`, `config`, `rank` and validation `sharpe` of each, from the best down.
            `compare` adds its `speed`, which is below 1 if the selection slowed its trading.
        seeds: the `sharpe` ratio and the `edge` in the test period, of each run of the best config.
        best_by_luck: the validation Sharpe ratio that the search alone would be expected to find.
        pbo: the probability of back-test overfitting.
        unfinished: the names of the runs that count as trials, but left no result.
        best_run: the folder of the best config's best run on validation.
        test_metrics: a row for each of the best config's seeds, their mean, and each baseline.
        table: the content of `table.csv`.
    """

    runs: pd.DataFrame
    seeds: pd.DataFrame
    trials: int
    best_by_luck: float
    deflated_sharpe: float | None
    spa_p_value: float | None
    pbo: float | None
    verdict: Verdict
    unfinished: Sequence[str] = ()
    best_run: Path | None = None
    test_metrics: pd.DataFrame = field(default_factory=pd.DataFrame)
    table: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __repr__(self) -> str:
        best = self.runs["config"][0]
        return f"Comparison({self.trials} trials, best {best}: {self.verdict.verdict})"

    def to_json(self) -> dict[str, Any]:
        """Return the content of `compare.json`."""
        return {
            "trials": self.trials,
            "best": self.runs["run"][0],
            "best_config": self.runs["config"][0],
            **asdict(self.verdict),
            "deflated_sharpe": self.deflated_sharpe,
            "best_by_luck": self.best_by_luck,
            "spa_p_value": self.spa_p_value,
            "overfitting_probability": self.pbo,
            "seeds": self.seeds.to_dict("index"),
            "validation": self.runs.to_dict("records"),
            "unfinished": list(self.unfinished),
        }


@dataclass(frozen=True, repr=False)
class Ranking:
    """The outcome of comparing runs on an env that has no equity, by their mean return.

    Attributes:
        runs: the `run`, `config`, `rank` and validation `score` of each, from the best down.
        verdict: that of the best config, if its task gives one.
    """

    runs: pd.DataFrame
    best_run: Path
    verdict: Verdict | None
    table: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __repr__(self) -> str:
        return f"Ranking({len(self.runs)} runs, best {self.runs['config'][0]})"

    def to_json(self) -> dict[str, Any]:
        best = {"best": self.runs["run"][0], "best_config": self.runs["config"][0]}
        verdict = asdict(self.verdict) if self.verdict else {}
        runs = self.runs.astype(object).where(self.runs.notna(), None).to_dict("records")
        return {"trials": len(self.runs), **best, **verdict, "validation": runs}


@dataclass(frozen=True, repr=False)
class Comparisons:
    """The outcome of comparing runs on several markets.

    Attributes:
        markets: each market's own comparison and verdict, by name.
        table: the content of `table.csv`.
        across_markets: by config, the interquartile mean `iqm`, from `low` to `high`.
    """

    markets: Mapping[str, Comparison | Ranking]
    table: pd.DataFrame
    across_markets: pd.DataFrame

    def __repr__(self) -> str:
        return f"Comparisons({dict(self.markets)})"


def ranked(runs: pd.DataFrame, by: str) -> pd.DataFrame:
    """Add the `rank` of each run's config by its mean of `by`, and sort from the best down."""
    means = runs.groupby("config")[by].mean()
    ranks = means.rank(method="first", ascending=False, na_option="bottom")
    runs = runs.assign(rank=runs["config"].map(ranks).astype(int))
    return runs.sort_values(["rank", by], ascending=[True, False], ignore_index=True)


def compare_returns(
    configs: Mapping[str, Sequence[str]],
    valid: Mapping[str, pd.DataFrame],
    test: Callable[[str], tuple[pd.DataFrame, Caveats]],
    bars_per_year: float,
    failed: int = 0,
    test_bars_per_year: float | None = None,
) -> Comparison:
    """Pick the config with the best mean validation Sharpe ratio, and judge its mean test return.

    Args:
        configs: the names of each config's runs.
        valid: each run's `Result.excess` in the validation period.
        test: gives a run's test `Result.excess` and caveats; called only for the best config.
        failed: runs that left no result, but count as trials.
        test_bars_per_year: the test period's value, if it differs from `bars_per_year`.
    """

    tested = test_bars_per_year or bars_per_year

    def sharpe(excess: pd.DataFrame, per_year: float = bars_per_year) -> float:
        return stats.sharpe(excess[AGENT].to_numpy(), per_year) or 0.0

    rows = [(run, config, sharpe(valid[run])) for config, runs in configs.items() for run in runs]
    runs = ranked(pd.DataFrame(rows, columns=["run", "config", "sharpe"]), "sharpe")

    trials = len(runs) + failed
    luck = expected_max_sharpe(trials, float(np.var(runs["sharpe"], ddof=int(len(runs) > 1))))
    best = valid[runs["run"][0]][AGENT].to_numpy()
    picked = {run: test(run) for run in runs["run"][runs["rank"] == 1]}
    # A seed has no column for a doubt from which it earned nothing.
    mean = pd.concat(excess for excess, _ in picked.values()).fillna(0.0).groupby(level=0).mean()
    caveats = reduce(or_, (each for _, each in picked.values()))
    seeds = {
        run: {"sharpe": sharpe(excess, tested), "edge": _edges(excess).mean() * tested}
        for run, (excess, _) in picked.items()
    }
    return Comparison(
        runs=runs,
        seeds=pd.DataFrame.from_dict(seeds, orient="index"),
        trials=trials,
        best_by_luck=luck,
        deflated_sharpe=probabilistic_sharpe(best, luck / bars_per_year**0.5),
        spa_p_value=spa_test(np.stack([*map(_edges, valid.values())], 1)),
        pbo=pbo(np.stack([each[AGENT] for each in valid.values()], 1)),
        verdict=verdict_on(mean, tested, caveats),
    )


def _edges(excess: pd.DataFrame) -> np.ndarray:
    own, benchmarks = excess[AGENT].to_numpy(), benchmark_returns(excess).to_numpy()
    return own - benchmarks @ exposures(own, benchmarks)
