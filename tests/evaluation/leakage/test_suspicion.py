"""The audit looks at what an order earns and at all that is read. Its suspicion stops an edge."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import account
from trl_trading.data import Bars
from trl_trading.evaluation import evaluate
from trl_trading.evaluation.leakage.correlation import check_leakage
from trl_trading.evaluation.leakage.findings import column_tables, strategy_findings
from trl_trading.strategies import Strategy, strategy

RNG = np.random.default_rng(0)
TIMES = pd.bdate_range("2015-01-01", periods=600, name="time")
NIGHT, DAY, NOISE = (pd.DataFrame(v, TIMES, [*"ABC"]) for v in RNG.normal(0, 0.01, (3, 600, 3)))
CLOSE = 100 * np.exp((NIGHT + DAY).cumsum())
MOVES = CLOSE.pct_change()
RULE = f"strategy={__name__}.follows"
TERMS = ("env.short=true", "env.fee=0", "baselines=[]")


def blurred(values, correlation=0.35):
    noise = NOISE / NOISE.std() * (1 - correlation**2) ** 0.5
    return (correlation * values / values.std() + noise).fillna(0.0)


def panel(close=CLOSE, **fields):
    fields = {name: each.to_numpy() for name, each in {"close": close, **fields}.items()}
    return Bars(close.index, close.columns, fields)


def follows(bars):
    return np.sign(bars["tip"]) / 3


@pytest.mark.parametrize(
    ("fill", "has_opens", "earned", "missed"),
    [
        ("next_open", False, MOVES.shift(-2), MOVES.shift(-1)),
        ("next_open", True, DAY.shift(-1), NIGHT.shift(-1)),
        ("next_open", True, DAY.shift(-1) + NIGHT.shift(-2), NIGHT.shift(-1)),
        ("close", True, MOVES.shift(-1), MOVES.shift(-2)),
    ],
)
def test_the_strict_limit_is_on_the_return_that_an_order_earns(fill, has_opens, earned, missed):
    opens = {"open": CLOSE / np.exp(DAY)} if has_opens else {}
    bars = panel(earned=blurred(earned, 0.29), missed=blurred(missed, 0.29), **opens)
    (note,) = check_leakage(bars, column_tables(bars, ["earned", "missed"]), fill)
    assert note.kind == "note" and "data.trusted=[earned]" in note.message


def test_picking_the_best_of_many_assets_is_found():
    moves = pd.DataFrame(np.random.default_rng(1).normal(0, 0.01, (200, 400)), TIMES[:200])
    best = moves.eq(moves.max(axis="columns"), axis="index").shift(-2, fill_value=False)
    bars = panel((1 + moves).cumprod().rename(columns=str), tip=best * 1.0)
    assert len(check_leakage(bars, column_tables(bars, ["tip"]), "next_open")) == 1


HINDSIGHT = {
    "winner": lambda gain, close: gain == gain.max(),
    "loser": lambda gain, close: gain.rank() == 1,
    "sign": lambda gain, close: gain > 1,
    "threshold": lambda gain, close: gain > 30,
    "calmest": lambda gain, close: close.pct_change().std().rank() == 1,
}


@pytest.mark.parametrize("name", HINDSIGHT)
@pytest.mark.slow_variants
def test_a_choice_made_with_hindsight_is_a_leak_however_clear_the_winner(name):
    # The assets end at about 1/400, 400 and 160,000 times their first price.
    trend = np.exp(np.outer(np.arange(600), [-0.01, 0.01, 0.02]))

    def rule(bars):
        close = bars["close"].ffill()
        return close * 0 + HINDSIGHT[name](close.iloc[-1] / close.iloc[0], close) / 3

    (found,) = strategy_findings(strategy(rule)(), account(panel(CLOSE * trend)).base_env, 0)
    assert found.kind == "leak"


def test_an_honest_lead_between_prices_keeps_its_edge_however_strong():
    close = CLOSE.assign(B=(1 + MOVES["A"].shift(2).fillna(0) + NOISE["B"]).cumprod())

    def rule(bars):
        return np.sign(bars["close"]["A"].pct_change()).to_frame("B") / 2

    verdict = tt.backtest(rule, *TERMS, bars=panel(close)).verdict
    assert (verdict.verdict, verdict.warnings) == ("edge", ())


class Follows(Strategy):
    def weights(self, bars):
        return follows(bars)


@pytest.mark.parametrize(
    ("correlation", "trusted", "expected"),
    [(0.35, [], "may hold look-ahead"), (0.35, ["tip"], None), (0.95, ["tip"], "see the future")],
)
@pytest.mark.slow_variants
def test_a_column_that_a_rule_reads_is_audited(correlation, trusted, expected):
    bars = panel(tip=blurred(MOVES.shift(-2), correlation), unread=MOVES.shift(-2))
    for result in (
        tt.backtest(follows, *TERMS, "audit=false", f"data.trusted={trusted}", bars=bars),
        evaluate(Follows(), account(bars, short=True), baselines={}, trusted=trusted),
    ):
        verdict = result.verdict
        assert (verdict.verdict == "edge") == (expected is None) == (not verdict.warnings)
        assert expected is None or expected in verdict.withheld
        assert "unread" not in str(verdict)


def test_so_is_one_that_a_built_in_rule_reads():
    bars = panel(tip=blurred(MOVES.shift(-2)))
    result = evaluate(tt.strategies.carry("tip", 1), account(bars, short=True), baselines={})
    assert "The column 'tip' may hold look-ahead" in result.verdict.withheld


@pytest.mark.parametrize(
    ("correlation", "trusted", "expected"),
    [(0.4, "", "no_evidence"), (0.4, "actions", "edge"), (1, "actions", "no_evidence")],
)
def test_an_actions_file_is_audited(cli, correlation, trusted, expected):
    CLOSE.to_csv("p.csv")
    (np.sign(blurred(MOVES.shift(-2), correlation)) / 3).to_csv("a.csv")
    cli(
        "backtest", "actions=a.csv", "data.path=p.csv", *TERMS, f"data.trusted=[{trusted}]", "out=o"
    )
    verdict = tt.load_result("o").verdict
    assert verdict.verdict == expected and ("actions file" in str(verdict)) == (expected != "edge")


def test_an_unknown_name_cannot_be_trusted(cli):
    assert "'singal'" in cli("train", "data=planted", "data.trusted=[singal]", status=2)


@pytest.mark.slow
def test_a_suspicion_follows_the_policy_until_the_user_vouches(cli):
    CLOSE.to_csv("p.csv")
    blurred(MOVES.shift(-2), 0.45).to_csv("tip.csv")
    data = ("data.path=p.csv", "data.fields.tip=tip.csv", RULE, *TERMS)
    cli("train", *data, "out=run")
    cli("walkforward", *data, "test_bars=60", "out=walk")
    for run in "run", "walk":
        for result in tt.load_result(run), tt.backtest(run):
            assert result.verdict.p_value < 0.01 and "data.trusted=[tip]" in result.verdict.withheld
        vouched = tt.backtest(run, "data.trusted=[tip]").verdict
        assert (vouched.verdict, vouched.warnings, vouched.trusted) == ("edge", (), ("tip",))
    for typed, expected in ((), "no_evidence"), (("data.trusted=[tip]",), "edge"):
        cli("compare", "runs=run", *typed, f"out={expected}")
        assert json.loads(Path(expected, "compare.json").read_text())["verdict"] == expected
    cli("train", *data, "audit=false", "data.features=[tip]", "out=unchecked")
    assert "Not checked for look-ahead" in tt.load_result("unchecked").verdict.withheld
