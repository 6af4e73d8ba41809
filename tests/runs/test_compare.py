import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.cli.interrupt import stopped_run
from tests.helpers import TINY, random_frame
from trl_trading.cli.main import main

TABLE = random_frame(bars=300)
SMALL = (*TINY[3:], "frames=256", "audit=false")
GRID = ("-m", "seed=0,1", "loss.lr=0.001,0.05")


def compared(cli, runs):
    cli("compare", f"runs={runs}", f"out={(out := Path(runs).name)}_found")
    return json.loads(Path(f"{out}_found", "compare.json").read_text())


def figure(run, period, name):
    return json.loads((run / period / "metrics.json").read_text())["agent"][name]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    home = tmp_path_factory.mktemp("compare")
    TABLE.to_csv(home / "prices.csv", index=False)
    assert main(["train", *GRID, *SMALL, f"data.path={home}/prices.csv", f"out={home}/sweep"]) == 0
    return home / "sweep"


def test_it_picks_a_config_on_validation_and_tests_the_mean_of_its_seeds(cli, sweep):
    found = compared(cli, sweep)
    configs = [sorted(sweep.glob(f"*lr-{rate}*")) for rate in (0.001, 0.05)]
    pick = max(configs, key=lambda runs: sum(figure(run, "valid", "sharpe") for run in runs))
    assert found["best"] == max(pick, key=lambda run: figure(run, "valid", "sharpe")).name
    assert found["trials"] == 4 and set(found["seeds"]) == {run.name for run in pick}
    assert found["edge"] == pytest.approx(np.mean([figure(run, "test", "alpha") for run in pick]))
    for name in "p_value", "deflated_sharpe", "spa_p_value", "overfitting_probability":
        assert 0 <= found[name] <= 1


@pytest.mark.slow
def test_another_test_period_changes_the_verdicts_figures_but_not_the_pick(cli, sweep):
    altered, test = TABLE.copy(), TABLE["time"] >= TABLE["time"][240]
    factor = np.random.default_rng(1).uniform(0.9, 1.1, (test.sum(), 1))
    altered.loc[test, ["open", "high", "low", "close"]] *= factor
    altered.to_csv("altered.csv", index=False)
    cli("train", *GRID, *SMALL, "data.path=altered.csv", "out=altered")
    one, other = compared(cli, sweep), compared(cli, "altered")
    for key in "best", "validation", "deflated_sharpe", "spa_p_value", "overfitting_probability":
        assert one[key] == other[key]
    assert one["p_value"] != other["p_value"]


def test_an_unfinished_run_counts_as_a_trial(cli, sweep):
    shutil.copytree(sweep, "more")
    stopped_run(Path("more", "cut"), *TINY)
    found = compared(cli, "more")
    assert (found["trials"], found["unfinished"]) == (5, ["cut"])
    assert found["best_by_luck"] > compared(cli, sweep)["best_by_luck"]


@pytest.mark.slow
def test_runs_on_other_periods_are_refused_and_other_data_is_another_market(cli, sweep):
    shutil.copytree(sweep, "mixed")
    small = (*SMALL, f"data.path={sweep.parent}/prices.csv")
    cli("train", *small, "data.assets=[A,B]", "out=mixed/other")
    assert sorted(each.trials for each in tt.compare("mixed").markets.values()) == [1, 4]
    cli("train", *small, "data.valid_start=2021-06-01", "out=mixed/later")
    assert "have different validation periods," in cli("compare", "runs=mixed", status=2)


def test_it_names_a_run_to_trade_only_with_an_edge(cli, sweep):
    said = " ".join(cli("compare", f"runs={sweep}").split())
    assert "run to trade" not in said and f"is {sweep / compared(cli, sweep)['best']}." in said
    market = ("data=planted", "data.bars=600", "data.strength=0.01", "env.short=true")
    cli(
        "train",
        *market,
        "strategy=carry",
        "strategy.column=signal",
        "strategy.length=1",
        "out=rule",
    )
    assert f"orders run={Path('rule')}\n" in cli("compare", "runs=rule")


def test_runs_with_other_costs_are_refused_unless_they_cannot_pay_them(cli, sweep):
    shutil.copytree(sweep, "mixed")
    rule = ("train", f"data.path={sweep.parent}/prices.csv", "strategy=cash")
    cli(*rule, "env.short=true", "env.borrow_rate=0.02", "env.fee=0.001", "out=mixed/short")
    assert compared(cli, "mixed")["trials"] == 5
    cli(*rule, "env.fee=0", "out=mixed/free")
    assert "differ in env.fee" in cli("compare", "runs=mixed", status=2)


def test_a_slowed_run_shows_its_speed(cli, sweep):
    assert "Slowed" not in cli("compare", f"runs={sweep}")
    kept = Path(__file__).parents[1] / "formats" / "v2" / "slowed"
    speed = min(json.loads((kept / "run.json").read_text())["speeds"])
    said = cli("compare", f"runs={kept}", "out=found")
    assert speed < 1 and "Slowed to" in said and f"{speed:.3g}" in said
    assert json.loads(Path("found/compare.json").read_text())["validation"][0]["speed"] == speed
    assert "Slowed to" in Path("found/report.html").read_text()


@pytest.mark.slow
def test_a_sweeps_table_shows_which_runs_were_slowed(cli):
    # Nothing pays a fee of 2% on noise, so `profitable` holds cash.
    grid = ("-m", "selection=best,profitable", "env.fee=0.02", "data.strength=0")
    rows = cli("train", *grid, *TINY, "frames=256", "out=sweep").split("Validation figures")[1]
    speeds = {row.split()[0]: row.split()[-1] for row in rows.splitlines() if "selection-" in row}
    assert speeds == {"selection-best": "1", "selection-profitable": "0"}


def test_a_folder_without_runs_is_refused(cli):
    assert "no finished run under" in cli("compare", "runs=.", status=2)


def test_a_run_ends_with_the_verdict_of_its_back_test(cli):
    said = " ".join(cli("train", *TINY, "out=run").split())
    assert str(tt.verdict(tt.backtest("run"))) in said
    assert not Path("run/valid/verdict.json").exists()
    assert pd.read_csv("run/test/equity.csv").columns[2] == "buy_and_hold"


@pytest.mark.slow
@pytest.mark.parametrize("market", ["noise", "planted"])
def test_a_real_sweep_finds_an_edge_only_where_there_is_one(cli, market):
    grid = ("loss=pathwise,ppo", "seed=0,1", "frames=100000", "env.short=true", "data.bars=25000")
    cli("train", "-m", f"data={market}", *grid, "out=sweep")
    assert (compared(cli, "sweep")["verdict"] == "edge") == (market == "planted")


def test_a_back_test_on_bars_that_the_policy_has_seen_is_no_evidence(tiny_run):
    earlier = "data.test_start=2000-01-05"
    assert "not out of sample" in str(tt.verdict(tt.backtest(tiny_run, earlier)))
    assert tt.verdict(tt.backtest(tiny_run, earlier, "data.seed=1")).p_value is not None


def test_a_copy_of_a_run_counts_once(cli, sweep):
    shutil.copytree(next(Path(shutil.copytree(sweep, "twice")).glob("seed*")), "twice/z_copy")
    assert compared(cli, "twice") == compared(cli, sweep)
