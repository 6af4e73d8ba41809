"""A strategy goes wherever a policy goes."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression

import trl_trading as tt
from tests.helpers import SHARED, account, bars_of, fills, needs_shared, random_bars, random_frame
from tests.strategies import own
from trl_trading import strategies as S
from trl_trading import transforms as T
from trl_trading.evaluation import evaluate
from trl_trading.experiment.build import SHIPPED

MARKETS = SHARED / "markets"
MINE = "tests.strategies.own"
TABLE = random_frame(bars=160, holes=True, freq="B").rename(columns={"extra": "carry"})
DATA = ("data.path=prices.csv", "env.short=true")
SMALL = ("frames=64", "env.num_envs=4", "loss.batch_size=64", "policy.hidden=[4]")


@pytest.fixture(autouse=True)
def prices(cli):
    TABLE.to_csv("prices.csv", index=False)


@needs_shared
@pytest.mark.parametrize(
    ("market", "wealth"),
    [
        pytest.param("nyse_o", (14.50, 27.08, 5.14e15), marks=pytest.mark.slow),
        pytest.param("tse", (1.613, 1.595, 264.9), marks=pytest.mark.slow),
        pytest.param("msci", (0.9064, 0.9268, 15.23), marks=pytest.mark.slow),
        ("djia", (0.7644, 0.8127, 0.680)),
    ],
)
def test_the_published_table_of_online_portfolio_selection(market, wealth):
    terms = (f"data.path={MARKETS}/olps_{market}.csv.gz", "env.fee=0", "env.fill=close")
    terms += ("env.cash=1", "audit=false", "baselines=[]", "data.drop_suspects=false")
    rules = S.BuyAndHold(), lambda bars: bars["close"] * 0 + 1 / len(bars.assets), S.pamr
    found = [tt.backtest(rule, *terms).equity["agent"].iloc[-1] for rule in rules]
    assert found == pytest.approx(wealth, rel=1e-3)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(("name", "sharpe"), [("trend", 0.87), ("carry", 0.91)])
def test_trend_and_carry_on_the_futures(cli, name, sharpe):
    data = f"data.path={MARKETS}/futures.csv.gz data.info={MARKETS}/futures_assets.csv"
    data += f" data.fields.carry={MARKETS}/futures_carry.csv.gz data.test_start=2000-01-01"
    terms = "env.short=true env.futures=true env.leverage=10 env.fee=cost_bp env.delist_after=40"
    cli("backtest", f"strategy={name}", *data.split(), *terms.split(), "out=o")
    assert tt.load_result("o").metrics["sharpe"]["agent"] == pytest.approx(sharpe, abs=0.1)


def test_the_rules_on_paper():
    # A rises by 2% a day, B by 1%, and C falls by 1%, on all 365 days of the year.
    days = np.arange(40)
    close = {"A": 1.02**days, "B": 1.01**days, "C": 0.99**days}
    bars = bars_of(close, carry={"A": [-1] * 40, "B": [1] * 40, "C": [0] * 40})
    unit = 0.1 / 3 / (0.01 * 365**0.5)
    assert S.trend(30).weights(bars).iloc[-1].tolist() == pytest.approx([unit / 2, unit, -unit])
    assert S.trend(30).weights(bars).count(axis=1).tolist() == [0] * 30 + [3] * 10
    assert S.carry().weights(bars).iloc[-1].tolist() == pytest.approx([-unit / 2, unit, 0])
    monthly = S.long_short_momentum(10, 2).weights(bars)
    assert monthly.T.to_dict("list") == {pd.Timestamp("2021-02-01"): [0.5, 0, -0.5]}
    # Prices of 1 and 1, then 2 and 1. OLMAR expects 0.75 and 1, and wants 0.9 where it has 0.875.
    two = bars_of({"A": [1, 2], "B": [1, 1]})
    assert S.olmar(2, 0.9).weights(two).iloc[1].tolist() == pytest.approx([0.4, 0.6])
    assert S.pamr(1.2).weights(two).iloc[1].tolist() == pytest.approx([0.2, 0.8])


def test_risk_parity_gives_each_asset_the_same_share_of_the_variance():
    returns = np.random.default_rng(0).normal(size=(200, 4)) @ np.triu(np.ones((4, 4))) / 100
    covariance = np.cov(returns.T, bias=True)
    covariance = 0.9 * covariance + 0.1 * np.diag(covariance.diagonal())
    sizes = S.RiskParity().sizes(returns)
    shares = sizes * (covariance @ sizes)
    assert shares / shares.sum() == pytest.approx([0.25] * 4)


def test_a_forecasts_labels_start_at_the_next_fill_and_end_within_the_training_bars():
    class Spy(LinearRegression):
        def fit(self, inputs, labels):
            self.labels = labels
            return super().fit(inputs, labels)

    # After 20 returns of 1%, the price moves by 2%, 3% and 4%. Only the first has a label.
    bars = bars_of(np.cumprod([1, *[1.01] * 20, 1.02, 1.03, 1.04]))
    fitted = S.Forecast(Spy(), horizon=2, features=[T.ReturnWindow(1)]).fitted(bars)
    assert fitted.model.labels.tolist() == [5.0]  # 7.12% over 1% * sqrt(2) is 5.03, and is clipped
    assert fitted.weights(bars).shape == (24, 1)


@pytest.mark.parametrize(
    "model",
    [
        "sklearn.linear_model.Ridge",
        "sklearn.tree.DecisionTreeRegressor +strategy.model.max_depth=2",
    ],
)
def test_a_forecast_finds_the_planted_signal(model):
    typed = "data=planted data.bars=3000 data.strength=0.004 env.short=true env.fee=0 baselines=[]"
    typed += f" strategy=ridge strategy.horizon=1 strategy.model._target_={model}"
    result = tt.backtest(tt.compose(*typed.split()))
    assert result.verdict.verdict == "edge" and len(result.equity) == 600


def test_a_rule_trades_from_its_first_weight_and_only_on_its_rows():
    bars = bars_of([10.0] * 8)
    rows = pd.DataFrame({"A": [0.5, np.nan, 0.2]}, bars.times[[2, 3, 5]])
    result = tt.backtest(lambda bars: rows, "env.fee=0", "env.cash=1000", "audit=false", bars=bars)
    assert fills(result) == [(1, 50, 10, "order"), (4, -30, 10, "order")]
    slower = evaluate(S.strategy(lambda bars: rows), account(bars, decide_every=3))
    assert fills(slower) == [(4, 50, 10, "order"), (7, -30, 10, "order")]


@pytest.mark.parametrize(
    "name",
    [
        *(f"{MINE}.{name}" for name in ("weekly", "Reverting", "plain", "Memorises")),
        *("ridge", "min_variance", "olmar", "carry"),
    ],
)
@pytest.mark.slow
def test_a_run_of_a_strategy_serves_every_command(cli, monkeypatch, name):
    cli("train", *DATA, f"strategy={name}", "env.max_net=0.2", "out=run")
    trained = tt.load_result("run")
    assert len(trained.trades) > 3 and not trained.verdict.warnings
    with monkeypatch.context() as patch:
        for loader in (torch, "load"), (pickle, "load"), (pickle, "loads"):
            patch.delattr(*loader)
        assert isinstance(tt.load_policy("run"), S.Strategy)
    np.testing.assert_allclose(tt.backtest("run/policy").equity, trained.equity)
    for time in trained.equity.index[[0, 7, 8, -1]]:
        TABLE[TABLE["time"] <= time].to_csv("so_far.csv", index=False)
        cli("paper", "run=run", "account=paper.db", "data.path=so_far.csv")
    paper = tt.paper("run", "paper.db")
    np.testing.assert_allclose(paper.result.equity["agent"], trained.equity["agent"])
    assert len(tt.orders("run")) == 3 and "finished" in cli("resume", "run=run")
    assert "no network" in cli("export", "run=run", status=2)


@pytest.mark.slow
def test_a_rule_as_a_baseline_is_the_same_account_as_it_is_as_the_agent():
    bars = random_bars(bars=80)
    result = tt.backtest(own.plain, "env.short=true", f"baselines=[{MINE}.plain]", bars=bars)
    assert list(result.equity) == ["agent", "buy_and_hold", f"{MINE}.plain"]
    np.testing.assert_allclose(result.equity["agent"], result.equity[f"{MINE}.plain"])


def test_another_run_is_a_baseline_at_these_costs(cli, tiny_run):
    market = ("data=planted", "data.bars=400", "data.num_assets=2", "env.fee=0.004")
    cli("train", *market, "strategy=cash", f"baselines=[{tiny_run.path}]", "out=run")
    beside = tt.load_result("run").equity[str(tiny_run.path)]
    np.testing.assert_allclose(beside, tt.backtest(tiny_run, "env.fee=0.004").equity["agent"])
    said = cli(
        "backtest",
        *market,
        "strategy=cash",
        "data.test_start=2000-01-05",
        f"benchmark={tiny_run.path}",
    )
    assert "was trained on these bars" in said


def test_the_default_baselines_suit_the_account(cli):
    assert "long_short_momentum" in cli("backtest", *DATA, "strategy=cash")
    said = cli("backtest", "data.path=prices.csv", "data.assets=[A]", "strategy=cash")
    assert not {"trend", "equal_weight", "min_variance", "inverse_volatility"} & {*said.split()}


@pytest.mark.parametrize("name", ["peeks", "peeks_by_gaps"])
def test_a_rule_that_sees_the_future_is_stopped(cli, name):
    assert f"strategy ({name}) leaks" in cli(
        "train", *DATA, f"+strategy._target_={MINE}.{name}", status=2
    )
    assert "see the future" in tt.backtest(getattr(own, name), *DATA).verdict.withheld
    assert "leaks" in cli("train", *DATA, f"baselines=[{MINE}.{name}]", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_the_shipped_strategies_pass_the_audit(name):
    bars = tt.load_bars(random_frame(bars=400, holes=True).rename(columns={"extra": "carry"}))
    needs = {"fixed": ["strategy.weights={A:0.5}"], "blend": ["strategy.parts=[trend,momentum]"]}
    config = tt.compose(f"strategy={name}", "env.short=true", *needs.get(name, []))
    assert tt.audit(config, bars=bars) == []


@pytest.mark.slow
def test_strategies_are_candidates_of_a_walk_forward_and_teachers(cli):
    candidates = f"candidates=[ppo,ridge,{MINE}.plain]"
    cli("walkforward", *DATA, *SMALL, candidates, "test_bars=20", "out=walk")
    folds = pd.read_csv("walk/folds.csv")
    assert folds.filter(like="valid_sharpe").notna().all(axis=None) and set(folds["chosen"]) - {
        "ppo"
    }
    np.testing.assert_allclose(tt.backtest("walk").equity, tt.load_result("walk").equity)
    assert len(tt.orders("walk")) == 3


@pytest.mark.slow
def test_a_strategy_takes_over_from_another_fold_with_its_latest_weights(cli):
    # The price rises for 70 days and then falls, so the folds go from holding it to cash.
    close = 100 * np.cumprod(np.where(np.arange(110) < 70, 1.01, 0.99) + np.resize([0, 0.002], 110))
    bars_of(close).to_frame().to_csv("peak.csv", index=False)
    typed = ("data.path=peak.csv", "data.test_start=2021-03-05", "test_bars=20", "gap=0")
    cli("walkforward", *typed, "candidates=[buy_and_hold,cash]", "out=walk")
    assert list(pd.read_csv("walk/folds.csv")["chosen"][:3]) == ["buy_and_hold", "cash", "cash"]
    held = tt.load_result("walk").weights["A"]
    assert (held.iloc[1:21] > 0.9).all() and (held.iloc[21:] == 0).all()
    cli("walkforward", *typed, "strategy=buy_and_hold", "out=held")
    assert len(tt.load_result("held").trades) == 1


def test_orders_for_holdings_have_the_weights_of_the_back_test(cli):
    cli("train", *DATA, "strategy=inverse_volatility", "env.decide_every=1M", "out=run")
    day = pd.Timestamp("2021-07-30")  # the month's last bar, with weights from its first
    TABLE[TABLE["time"] <= day].to_csv("so_far.csv", index=False)
    Path("held.csv").write_text("asset,quantity\ncash,100000\nA,1\n")
    found = tt.orders("run", "data.path=so_far.csv", "holdings=held.csv", allow_stale=True)
    monthly = S.InverseVolatility().weights(tt.load_bars("prices.csv")).loc["2021-07-01"]
    assert found["target_weight"].tolist() == pytest.approx(monthly.tolist(), abs=2e-3)


@pytest.mark.parametrize(
    "typed",
    [
        "transforms.window.size=4",
        "data.features=[carry]",
        "data.valid_start=2021-04-01",
        "env.volatility_bars=10 env=risk",
    ],
)
def test_a_key_that_a_rule_cannot_read_is_named(cli, typed):
    said = cli("backtest", *DATA, "strategy=cash", "baselines=[]", *typed.split())
    assert f"{typed.partition('=')[0].removesuffix('.size')} has no effect on Cash" in said


def test_a_forecast_reads_those_keys_and_can_teach(cli):
    typed = ("transforms.window.size=4", "data.features=[carry]", "data.valid_start=2021-05-03")
    assert "has no effect" not in cli("backtest", *DATA, "strategy=ridge", *typed)
    taught = ("loss=bc", "loss.demonstrations=ridge", "loss.demonstration_frames=64")
    assert "Kept the policy" in cli("train", *DATA, *SMALL, *taught)


@pytest.mark.slow
def test_a_sweep_mixes_policies_and_strategies(cli):
    sweep = ("train", "-m", *DATA, *SMALL, f"strategy=none,ridge,{MINE}.plain", "out=sweep")
    cli(*sweep)
    cli(*sweep)
    cli("compare", "runs=sweep", "out=found")
    rows = json.loads(Path("found/compare.json").read_text())["validation"]
    assert {row["config"] for row in rows} == {
        "loss=ppo",
        "strategy=ridge",
        f"strategy={MINE}.plain",
    }


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("train strategy=trend loss=sac", "loss has no effect on `train strategy=`"),
        ("train strategy=trnd", "Did you mean 'trend'?"),
        ("backtest strategy=trend strategy.length=0", "strategy.length=0 is not valid"),
        ("backtest strategy=trend", "no weight before the last of the 160 bars"),
        ("backtest strategy=trend env=positions", "env=weights"),
        ("backtest strategy=carry strategy.column=roll", "data.fields.roll=FILE"),
        ("backtest strategy=os.getcwd", "not a strategy"),
        ("backtest strategy=pandas.read_pickle", "not a strategy"),
        (f"backtest strategy={MINE}.plain +strategy.lenth=3", "Did you mean 'length'?"),
        (f"backtest strategy={MINE}.in_words", "one number per asset"),
        (f"backtest strategy={MINE}.blind", "takes no argument"),
        ("backtest strategy=cash baselines=[momentm]", "Did you mean 'momentum'?"),
        ("backtest strategy=cash benchmark=prices.csv", "second row"),
    ],
)
def test_mistakes_are_refused(cli, typed, message):
    assert message in cli(*typed.split(), *DATA, status=2)
