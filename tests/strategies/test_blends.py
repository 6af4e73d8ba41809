"""Constant weights, and several strategies and runs as one book."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import random_frame
from tests.live.common import SMALL, assert_same, scramble
from trl_trading.strategies import Blend, Fixed

TABLE = random_frame(bars=150)
TIMES = TABLE["time"][:150].dt.date.tolist()
DATA = ("data.path=p.csv", f"data.test_start={TIMES[120]}")
SIXTY_FORTY = ("strategy=fixed", "strategy.weights={A:0.6,B:0.4}")


@pytest.fixture(autouse=True)
def prices(cli):
    TABLE.to_csv("p.csv", index=False)


def test_fixed_weights_go_back_on_the_accounts_schedule(cli):
    cli(
        "backtest",
        *SIXTY_FORTY,
        *DATA,
        "env.fee=0",
        "env.fill=close",
        "env.decide_every=10",
        "out=o",
    )
    close = TABLE.pivot(index="time", columns="asset", values="close").iloc[[120, 130, 140, 149]]
    growth = (close / close.shift()).dropna() @ [0.6, 0.4, 0]
    assert tt.load_result("o").equity["agent"].iloc[-1] == pytest.approx(1e5 * growth.prod())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("strategy=fixed", "needs weights"),
        ("strategy=fixed strategy.weights={A:60,B:40}", "Write fractions"),
        ("strategy=fixed strategy.weights={A:-0.5}", "env.short=true"),
        ("strategy=fixed strategy.weights={SPY:1}", "SPY"),
        ("strategy=blend strategy.parts=[trnd]", "trend"),
        ("strategy=blend strategy.parts=[trend,momentum] strategy.weights=[1]", "each of the 2"),
    ],
)
def test_doubtful_weights_are_refused(cli, words, said):
    assert said in cli("backtest", *DATA, *words.split(), status=2)


def test_the_parts_orders_net():
    class Later(tt.strategies.Strategy):
        def weights(self, bars):
            return (bars["close"] * 0 + [-0.2, 0.0, 0.8])[5:]

    blend = Blend([Fixed({"A": 0.6, "B": 0.4}), Later()], [0.25, 0.75])
    weights = blend.weights(tt.load_bars(TABLE))
    assert weights[:5].isna().all(axis=None)
    assert weights.iloc[5].tolist() == pytest.approx([0, 0.1, 0.6])


def test_a_blend_of_one_run_is_that_run_and_knows_what_it_has_seen(cli):
    cli("train", *DATA, *SMALL.split(), "env.fill=close", "out=part")
    alone = tt.backtest(scramble(Path("part")))
    blend = ("strategy=blend", "strategy.parts=[part]", "env.fill=close", DATA[0])
    cli("backtest", *blend, DATA[1], "out=same")
    pd.testing.assert_series_equal(
        tt.load_result("same").equity["agent"], alone.equity["agent"], rtol=1e-4
    )
    cli("backtest", *blend, f"data.test_start={TIMES[60]}", "out=early")
    assert tt.load_result("early").equity.index[0].date() == TIMES[120]


@pytest.mark.slow
def test_a_stored_blend_is_a_baseline_trades_on_paper_and_notices_a_changed_part(cli):
    cli("train", *DATA, *SMALL.split(), "out=policy")
    scramble(Path("policy"))
    cli("train", *SIXTY_FORTY, *DATA, "out=mix")
    cli("train", "strategy=blend", "strategy.parts=[mix,policy,momentum]", *DATA, "out=book")
    for row in 120, 121, 135, 149:
        TABLE[TABLE["time"].dt.date <= TIMES[row]].to_csv("so_far.csv", index=False)
        cli("paper", "run=book", "account=paper.db", "data.path=so_far.csv", "out=paper")
    assert_same("paper", own := tt.backtest("book"))
    beside = tt.backtest("policy", "baselines=[book]").equity["book"]
    assert beside.tolist() == pytest.approx(own.equity["agent"].tolist())
    shutil.rmtree("mix")
    cli("train", "strategy=fixed", "strategy.weights={C:1}", *DATA, "out=mix")
    assert "has changed since that blend" in cli("backtest", "run=book", status=2)
