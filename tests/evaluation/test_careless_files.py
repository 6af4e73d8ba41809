"""Files whose zone, unit or hindsight would give a wrong figure."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import frame

DAYS = pd.date_range("2021-01-04", periods=366)


def replay(weights, *overrides, prices=None):
    table = frame([100.0] * len(DAYS)) if prices is None else prices
    table.to_csv("p.csv", index=False)
    if not isinstance(weights, pd.DataFrame):
        weights = pd.DataFrame({"A": [weights]}, DAYS[:1])
    weights.rename_axis("time").to_csv("a.csv")
    return tt.backtest(None, "data.path=p.csv", "baselines=[]", *overrides, actions="a.csv")


def walk(assets, bars=760, seed=0):
    moves = np.random.default_rng(seed).normal(0, 0.01, (bars, assets))
    times = pd.bdate_range("2020-01-01", periods=bars, name="time")
    return pd.DataFrame(100 * np.exp(moves.cumsum(0)), times).add_prefix("S")


@pytest.fixture(autouse=True)
def in_a_folder(cli):
    pass


def test_actions_are_in_the_zone_of_the_prices():
    prices = frame(np.arange(100.0, 148), freq="h")
    action = pd.DataFrame({"A": [0.5]}, [pd.Timestamp("2021-01-04 10:00")])
    result = replay(action, "data.timezone=America/New_York", prices=prices)
    assert result.trades["price"].tolist() == [111]  # the close of the bar after 10:00
    prices["time"] = prices["time"].dt.tz_localize("America/New_York")
    with pytest.raises(tt.UserError, match=r"name their zone with data.timezone"):
        replay(action, prices=prices)


@pytest.mark.parametrize("assets", [1, 4, 30])
@pytest.mark.parametrize("ahead", [True, False])
def test_monthly_actions_that_know_the_coming_month_are_suspected(assets, ahead):
    close = walk(assets)
    returns = close.groupby(close.index.to_period("M")).head(1).pct_change().shift(-ahead).dropna()
    weights = np.sign(returns) if assets == 1 else returns.rank(axis=1, ascending=False).eq(1) * 1.0
    verdict = replay(
        weights, "env.short=true", prices=close.reset_index().melt("time", None, "asset", "close")
    ).verdict
    assert ("may hold look-ahead" in str(verdict)) == ahead and verdict.verdict != "edge"


def test_interpolated_prices_give_no_edge():
    close = walk(3)
    close.where(
        pd.Series(close.index.day_of_week == 4, close.index), axis=0
    ).interpolate().dropna().to_csv("p.csv")
    result = tt.backtest(
        lambda bars: np.sign(bars["close"].diff()) / 3, "data.path=p.csv", "env.short=true"
    )
    assert result.metrics["sharpe"]["agent"] > 3
    assert result.verdict.verdict == "no_evidence" and "interpolated" in result.verdict.sentence


@pytest.mark.parametrize(("name", "value"), [("cash_rate_bp", 25), ("Cash rate (%)", 0.25)])
def test_a_series_whose_name_states_its_unit_is_paid_in_that_unit(name, value):
    pd.Series(value, DAYS.shift(-3).union(DAYS).rename("date"), name=name).to_csv("r.csv")
    assert replay(0.0, "data.series=r.csv").equity["agent"].iloc[-1] == pytest.approx(
        100_250, abs=1
    )


def test_a_low_benchmark_rate_is_not_taken_for_a_fraction():
    pd.Series(0.0512, DAYS.shift(-3).union(DAYS).rename("date"), name="SONIA").to_csv("r.csv")
    with pytest.raises(tt.UserError, match=r"env.rate_unit=percent"):
        replay(0.0, "data.series=r.csv", "env.cash_rate=SONIA")


@pytest.mark.parametrize(("name", "value"), [("Fee (%)", 0.02), ("fee%", 0.02), ("fee_bps", 2)])
def test_a_fee_whose_heading_states_its_unit_is_paid_in_that_unit(name, value):
    Path("i.csv").write_text(f"symbol,{name}\nA,{value}\n")
    assert replay(0.5, "data.info=i.csv").trades["cost"].tolist() == pytest.approx([10])


def test_a_multiplier_among_the_prices_sizes_the_contracts():
    prices = frame([100.0] * 9, multiplier=[50] * 9)
    result = replay(0.5, "env.futures=true", "env.lot_size=1", prices=prices)
    assert result.trades["quantity"].tolist() == [10]


def test_funding_by_date_needs_its_period():
    pd.Series(0.0003, DAYS.shift(-3).union(DAYS).rename("date"), name="A").to_csv("f.csv")
    keys = ("env.fee=0", "env.fill=close", "data.fields.funding=f.csv")
    with pytest.raises(tt.UserError, match=r"env.funding_hours is needed"):
        replay(0.5, *keys)
    paid = replay(0.5, *keys, "env.funding_hours=24").metrics["funding"]["agent"]
    assert paid == pytest.approx(-50_000 * 0.0003 * 365)


def test_funding_with_a_hole_is_refused():
    times = pd.date_range(DAYS[0], DAYS[-1], freq="8h", name="time").delete(slice(30, 300))
    pd.Series(0.0001, times, name="A").to_csv("f.csv")
    with pytest.raises(tt.UserError, match="no rate for A in the 90 days"):
        replay(0.5, "data.fields.funding=f.csv")


def test_weights_in_percent_are_refused():
    with pytest.raises(tt.UserError, match=r"0.2 for 20%"):
        replay(20.0)


@pytest.mark.parametrize("inside", [False, True])
def test_an_edit_of_an_imported_setting_is_refused(cli, monkeypatch, inside):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    imports = "from settings28 import WEIGHTS\n"
    rule = (
        f"def rule(bars):\n    {imports * inside}\n    return bars['close'] * 0 + WEIGHTS['all']\n"
    )
    Path("rule28.py").write_text(imports * (not inside) + rule)
    walk(2, 200).to_csv("p.csv")
    for weight, command, status in (0.3, "train", 0), (0.05, "backtest", 2):
        Path("settings28.py").write_text(f"WEIGHTS = {{'all': {weight}}}\n")
        for name in "rule28", "settings28":
            monkeypatch.delitem(sys.modules, name, raising=False)
        words = ["run=r"] if status else ["strategy=rule28.rule", "data.path=p.csv", "out=r"]
        said = cli(command, *words, status=status)
    assert "has been edited" in said
