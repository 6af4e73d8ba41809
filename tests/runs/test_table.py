"""A sweep as a table: `load_runs`, and `compare` over several markets."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import TINY
from trl_trading.evaluation.table import across_markets, sweep_table


def test_intervals_and_corrected_differences_are_as_worked_by_hand():
    tests = {"a": [1.0, 2.0, 3.0], "b": [0.0, 0.0, 0.0], "c": [0.9, 1.0, 3.2]}
    rows = [
        {"market": "m", "config": config, "seed": seed, "chosen": config == "a"}
        | {"valid_sharpe": 0.0, "test_sharpe": value}
        for config, values in tests.items()
        for seed, value in enumerate(values)
    ]
    table = sweep_table(pd.DataFrame(rows), "sharpe").set_index("config")
    half = 4.302653 / 3**0.5  # Student's 97.5% point with two degrees of freedom
    assert table.loc["a", ["test_sharpe_low", "test_sharpe_high"]].tolist() == pytest.approx(
        [2 - half, 2 + half]
    )
    assert table["difference"].tolist() == pytest.approx([np.nan, -2, -0.3], nan_ok=True)
    # With two degrees of freedom, p = 1 - |t| / sqrt(t^2 + 2). Holm doubles the smaller.
    small, large = (1 - (t2 / (t2 + 2)) ** 0.5 for t2 in (12, 0.09 / 0.13))
    assert table["p_value"][1:].tolist() == pytest.approx([2 * small, large])


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    runs = pd.DataFrame({"market": [*"mmnn"], "config": "a", "test_sharpe": [0, 1, 2, 90]})
    assert across_markets(runs, "sharpe")["iqm"]["a"] == 1.5


@pytest.mark.slow
def test_losses_by_markets_by_seeds(cli):
    small = [word for word in TINY if not word.startswith(("data=", "collector"))]
    cli("train", "-m", "loss=a2c,pathwise", "data=planted,noise", "seed=0,1", *small, "out=s")
    runs = tt.load_runs("s")
    assert runs.groupby(["loss", "data"])["seed"].apply(sorted).tolist() == [[0, 1]] * 4
    stored = json.loads(Path(runs["path"][0], "test", "metrics.json").read_text())["agent"]
    assert runs["test_expected_shortfall"][0] == stored["expected_shortfall"]

    plain = tt.compare("s")
    assert plain.table["test_sharpe"].notna().tolist() == plain.table["chosen"].tolist()
    cli("compare", "runs=s", "all_configs=true", "out=c")
    table = pd.read_csv("c/table.csv").set_index(["market", "config"]).sort_index()
    means = runs.groupby(["data", "loss"])[["valid_sharpe", "test_sharpe"]].mean()
    assert table["test_sharpe"].tolist() == pytest.approx(means["test_sharpe"].tolist())
    for data in "planted", "noise":
        alone = tt.compare(list(runs["path"][runs["data"] == data]))
        assert alone.runs["config"][0] == f"loss={means['valid_sharpe'][data].idxmax()}"
        assert plain.markets[f"data={data}"].verdict == alone.verdict
    assert Path("c/markets/2/report.html").exists() and len(pd.read_csv("c/curves.csv"))
