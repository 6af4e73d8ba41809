import json
import random
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.cli.interrupt import started
from tests.helpers import python
from tests.live.common import (
    FIRST,
    KINDS,
    PRICES,
    SMALL,
    START,
    STOP,
    TABLE,
    TIMES,
    WHOLE,
    assert_same,
    records,
    upto,
)
from trl_trading.live import store

ACCOUNT = "account=paper.db"


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=[pytest.mark.slow] * (k not in ("lstm", "neutral"))) for k in KINDS],
)
@pytest.mark.slow_variants
def test_one_bar_at_a_time_is_the_back_test(cli, runs, kind):
    for row in range(FIRST, 100):
        cli("paper", f"run={runs(kind)}", ACCOUNT, upto(row), *["out=paper"] * (row in (FIRST, 99)))
    assert_same("paper", tt.backtest(runs(kind)))
    cli("paper", f"run={runs(kind)}", "account=once.db", START)
    for one, other in zip(
        *(records(f, *store.TABLES) for f in ("paper.db", "once.db")), strict=True
    ):
        pd.testing.assert_frame_equal(one, other, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "mlp"])
@pytest.mark.thorough_variants
def test_so_it_is_with_a_new_process_each_time(cli, runs, kind):
    for row in FIRST, 94, 99:
        python("-m", "trl_trading", "paper", f"run={runs(kind)}", ACCOUNT, upto(row), "out=paper")
    assert_same("paper", tt.backtest(runs(kind)))


def test_a_new_account_starts_at_the_newest_bar_and_a_second_call_changes_nothing(cli, run):
    assert "Sharpe" not in cli("paper", run, ACCOUNT, "env.cash=5000", "out=paper")
    assert "One bar, " in Path("paper/report.html").read_text()
    assert pd.read_csv("paper/equity.csv")["agent"].tolist() == [5000]
    assert json.loads(Path("paper/metrics.json").read_text())["agent"]["sharpe"] is None
    before = Path("paper.db").read_bytes()
    assert "no new bar" in cli("paper", run, ACCOUNT, "out=paper")
    assert Path("paper.db").read_bytes() == before


def test_an_account_keeps_the_terms_it_began_with(cli, runs, run):
    cli("paper", run, ACCOUNT, upto(FIRST), "env.fee=0.01")
    assert "has env.fee=0.01" in cli("paper", run, ACCOUNT, "env.fee=0.001", status=2)
    cli("paper", run, ACCOUNT, "out=paper")
    assert_same("paper", tt.backtest(runs("mlp"), "env.fee=0.01"))


@pytest.mark.parametrize("kind", ["mlp", "lstm"])
@pytest.mark.parametrize("factor", [0.25, 0.995])
@pytest.mark.slow_variants
def test_a_split_or_a_dividend_leaves_the_value_right(cli, runs, kind, factor):
    # Until bar 94 the vendor showed A at its old prices; now all of its history is rescaled.
    old = TABLE.copy()
    old.loc[old["asset"] == "A", PRICES] /= factor
    old["volume"] = old["volume"] * (old["asset"] == "A").map({True: factor, False: 1})
    paper = ("paper", f"run={runs(kind)}", ACCOUNT, START)
    cli(*paper, upto(94, old))
    assert (records("paper.db", "positions")[0]["asset"] == "A").any()
    said = cli(*paper, "out=paper")
    assert f"A was re-adjusted by a factor of {factor}," in said and "Past bars" not in said
    assert_same("paper", tt.backtest(runs(kind)))
    assert "re-adjusted" not in cli(*paper)


@pytest.mark.parametrize("late", [1, 3])
def test_a_split_that_is_adjusted_late_gives_the_units_that_were_due(cli, run, late):
    # A splits in four on bar 92, which the vendor first shows as a fall.
    raw, before = TABLE.copy(), (TABLE["asset"] == "A") & (TABLE["time"] < TIMES[92])
    raw.loc[before, PRICES] *= 4
    assert "data.drop_suspects=" in cli(
        "paper", run, ACCOUNT, START, upto(91 + late, raw), status=2
    )
    cli("paper", run, ACCOUNT, START, upto(91 + late, raw), "data.drop_suspects=false")
    equity, positions = records("paper.db", "equity", "positions")
    held = positions.set_index(["asset", "time"])["quantity"]["A", str(TIMES[91])]
    assert "Past bars" not in cli("paper", run, ACCOUNT, upto(91 + late))
    close = TABLE[TABLE["asset"] == "A"].set_index("time")["close"][TIMES[92 : 92 + late]]
    gained = records("paper.db", "equity")[0]["equity"] - equity["equity"]
    assert held > 0 and gained.tolist() == pytest.approx([0] * 4 + (3 * held * close).tolist())
    cli("paper", run, ACCOUNT, "out=paper")
    assert pd.read_csv("paper/equity.csv")["agent"].pct_change().abs().max() < 0.1


def test_a_held_asset_that_has_left_the_file_is_refused(cli, run):
    cli("paper", run, ACCOUNT, START, upto(91))
    without = upto(92, TABLE[TABLE["asset"] != "A"])
    assert "holds A, for which the data has no price" in cli(
        "paper", run, ACCOUNT, without, status=2
    )


def test_another_assets_file_is_refused_and_a_runs_own_end_is_not_kept(cli):
    for name in "AB":
        WHOLE[WHOLE["asset"] == name].to_csv(f"{name}.csv", index=False)
    cli("train", *SMALL.split(), "data.path=A.csv", "data.end=2021-04-01", "out=one")
    assert "close of 2021-04-13" in cli("paper", "run=one", ACCOUNT)
    assert "another asset's" in cli("paper", "run=one", ACCOUNT, "data.path=B.csv", status=2)


def test_a_line_that_adds_an_overlay_can_run_every_day(cli, runs, run):
    for row in 93, 99:
        cli("paper", run, ACCOUNT, START, upto(row), *STOP.split(), "out=paper")
    assert_same("paper", tt.backtest(runs("mlp"), *STOP.split()))


@pytest.mark.parametrize("change", ["corrected", "dropped"])
def test_other_changes_to_past_bars_are_told_once_and_undo_nothing(cli, run, change):
    cli("paper", run, ACCOUNT, START, upto(94))
    before = records("paper.db", "fills", "equity")
    changed = TABLE[TABLE["time"] != TIMES[91]] if change == "dropped" else TABLE.copy()
    if change == "corrected":
        changed.loc[(changed["asset"] == "B") & (changed["time"] == TIMES[94]), "close"] *= 1.001
    said = cli("paper", run, ACCOUNT, upto(97, changed), "out=paper")
    assert "Past bars have changed" in said and "re-adjusted" not in said
    for was, now in zip(before, records("paper.db", "fills", "equity"), strict=True):
        assert now[: len(was)].equals(was) and len(now) > len(was)
    assert "Past bars" not in cli("paper", run, ACCOUNT, upto(98, changed))


def test_a_file_may_lose_its_oldest_bars(cli, runs):
    paper = ("paper", f"run={runs('lstm')}", ACCOUNT, START)
    cli(*paper, upto(93))
    cli(*paper, upto(99, TABLE[TABLE["time"] > TIMES[2]]), "out=paper")
    expected = tt.backtest(runs("lstm"))
    assert pd.read_csv("paper/trades.csv")["reason"].equals(expected.trades["reason"])
    # Exponential averages remember a little of the bars that have gone.
    equity = pd.read_csv("paper/equity.csv")["agent"].tolist()
    assert equity == pytest.approx(expected.equity["agent"].tolist(), rel=1e-4)


@pytest.mark.slow
def test_kills_and_calls_at_once_leave_the_same_account(cli, runs, tmp_path):
    paper, moments = ("paper", f"run={runs('lstm')}", ACCOUNT, START), random.Random(0)
    blotter, cut_short = Path("paper.db-journal"), 0
    for row in range(FIRST, 98):
        began = time.time()
        with started(tmp_path, *paper, upto(row)) as process:
            if row % 3 == 0:
                time.sleep(moments.uniform(0, 5))
            else:  # within its transaction
                while process.poll() is None and not _written(blotter, began):
                    pass
                time.sleep(moments.choice([0, 0, 0.001]))
            process.kill()
        cut_short += _written(blotter, began)
    assert cut_short
    with started(tmp_path, *paper) as one, started(tmp_path, *paper, "out=paper") as other:
        assert (one.wait(), other.wait()) == (0, 0)
    assert_same("paper", tt.backtest(runs("lstm")))


def _written(path, since):
    try:
        return path.stat().st_mtime > since
    except FileNotFoundError:
        return False


@pytest.mark.slow
def test_what_does_not_fit_an_account_is_refused_and_changes_nothing(cli, runs, run):
    cli("paper", run, ACCOUNT, START, upto(94))
    before = Path("paper.db").read_bytes()
    cases = {
        "traded by another policy": (f"run={runs('eiie')}",),
        "has seen 2021-04-08": (run, upto(93, name="older.csv")),
        "lacks the bar at 2021-04-08": (run, upto(99, TABLE[TABLE["time"] != TIMES[94]])),
        "started at 2021-04-02": (run, "start=2021-04-05"),
        "already holds": (run, f"out={runs('mlp')}"),
        "no effect": (run, "loss.lr=1"),
    }
    for message, typed in cases.items():
        assert message in cli("paper", ACCOUNT, *typed, status=2)
    assert Path("paper.db").read_bytes() == before
    assert "after the newest bar" in cli("paper", run, "account=new.db", "start=2030", status=2)
    assert not Path("new.db").exists()


def test_other_files_and_newer_formats_are_refused(cli, run):
    upto(99, name="text.db")
    cli("paper", run, ACCOUNT)
    for name, statement in ("paper", "PRAGMA user_version = 99"), ("other", "CREATE TABLE t (a)"):
        with closing(sqlite3.connect(f"{name}.db")) as db:
            db.execute(statement)
    cases = {"text": "not a database", "paper": "has format 99", "other": "another program's"}
    for name, message in cases.items():
        assert message in cli("paper", run, f"account={name}.db", status=2)
