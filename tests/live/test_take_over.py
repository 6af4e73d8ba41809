"""A retrained policy takes over an account, and its history stays."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import ROOT, random_frame
from tests.live.desk import FIRST, TIMES, table


def orders_for_the_same_holdings(run, positions):
    """What `orders` says for these positions, which is what a policy without memory must order."""
    positions[["asset", "quantity"]].to_csv("held.csv", index=False)
    found = tt.orders(run, "data.path=so_far.parquet", holdings="held.csv", allow_stale=True)
    return found["quantity"].tolist()


def test_doubts_about_a_policy_stay_with_its_returns(cli):
    prices = random_frame(bars=60)
    prices.to_csv("p.csv", index=False)
    Path("unchecked.py").write_text("def rule(bars):\n    return bars['close'] * 0 + 0.2\n")
    cli("train", "strategy=unchecked.rule", "data.path=p.csv", "audit=false", "out=first")
    cli("train", "strategy=equal_weight", "data.path=p.csv", "out=second")
    tt.paper("first", "paper.db", "start=2021-01-10")
    for more in ["take_over=true"], []:
        verdict = tt.paper("second", "paper.db", *more).result.verdict
        assert "Not checked for look-ahead, since audit=false: strategy (rule)" in str(verdict)


@pytest.mark.slow
def test_a_new_policy_takes_over_a_paper_account(desk, policies):
    desk, other = desk("long"), policies("other")
    words = ("account=paper.db", "data.path=so_far.parquet")
    desk.close(FIRST + 2)
    desk.cli("paper", f"run={desk.run}", *words, f"start={TIMES[FIRST].date()}")
    desk.close(FIRST + 4)
    assert "take_over=true" in desk.cli("paper", f"run={other}", *words, status=2)
    said = desk.cli("paper", f"run={other}", *words, "take_over=true", "out=paper")
    assert f"The policy takes over at {TIMES[FIRST + 4].date()}" in said
    equity = table("equity", "paper.db")["equity"].tolist()
    assert equity[:4] == pytest.approx(tt.backtest(desk.run).equity["agent"][:4].tolist())
    expected = orders_for_the_same_holdings(other, pd.read_csv("paper/positions.csv"))
    assert pd.read_csv("paper/orders.csv")["quantity"].tolist() == pytest.approx(expected)
    assert any(expected)
    desk.close(FIRST + 5)
    assert "another policy" in desk.cli("paper", f"run={desk.run}", *words, status=2)
    result = tt.paper(other, "paper.db", words[1]).result
    assert result.equity["agent"][:5].tolist() == pytest.approx(equity) and len(result.equity) == 6


@pytest.mark.slow
def test_a_new_policy_takes_over_a_broker_account_and_orders_no_bar_twice(desk, policies):
    desk = desk("long")
    desk.day()
    desk.send()
    sent, before, desk.run = len(desk.venue.orders), table("equity"), policies("other")
    assert "take_over=true" in desk.send(status=2)
    assert "takes over after" in desk.send("take_over=true")
    assert len(desk.venue.orders) == sent
    desk.day()
    expected = orders_for_the_same_holdings(desk.run, desk.account().positions)
    found = desk.account("send=true")
    assert found.orders["quantity"].tolist() == pytest.approx(expected, rel=1e-6) and any(expected)
    pd.testing.assert_frame_equal(table("equity")[:2], before)
    assert found.result.equity["agent"].iloc[-1] == pytest.approx(desk.venue.equity)


@pytest.mark.slow
def test_a_paper_account_of_format_1_is_taken_over_with_its_pending_orders(cli):
    kept = ROOT / "tests" / "formats" / "v1"
    run, path = kept / "ppo_lstm", Path(shutil.copy(kept / "paper.db", "paper.db"))
    said = cli("paper", f"run={run}", f"account={path}", "env.fee=0.001001", "take_over=true")
    assert "changes env.fee from 0.001 to 0.001001" in said
    saved = pd.read_csv(run / "test" / "equity.csv")["agent"]
    # The 13th close follows from the orders that the old policy had placed.
    assert table("equity", path)["equity"][:13].tolist() == pytest.approx(saved[:13].tolist())
