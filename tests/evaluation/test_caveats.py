"""No edge on bars that a policy has seen, and none without skill."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torchrl.envs import Compose, TransformedEnv

import trl_trading as tt
from tests.helpers import TINY, account, bars_of, fills, random_bars, scripted, trade
from trl_trading import envs, losses
from trl_trading.data import Period, split
from trl_trading.evaluation import Validation, evaluate
from trl_trading.reporting.sections import result_headline
from trl_trading.reporting.sentences import stress_sentences
from trl_trading.reporting.tables import (
    EXTRA_COLUMNS,
    breakdown_table,
    format_value,
    metrics_table,
)
from trl_trading.stats.metrics import market_benchmarks
from trl_trading.training import Trainer
from trl_trading.transforms import Normalize, ReturnWindow, StopLoss

NOISE = np.random.default_rng(0).normal(0, 0.01, (2, 500))


def prices(returns):
    return 100 * np.cumprod([1, *(1 + returns)])


def is_withheld(result):
    verdict = result.verdict
    said = "not out of sample" in verdict.sentence
    return verdict.verdict == "no_evidence" and verdict.edge is None and said


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_saved_policy_has_a_verdict_only_after_the_bars_that_it_saw(tiny_run, wrapped):
    policy = tiny_run.policy
    agent = (lambda step: policy(step)) if wrapped else policy
    train, valid, test = (
        evaluate(agent, tt.make_env(tt.compose(*TINY), name)) for name in ("train", "valid", "test")
    )
    assert is_withheld(train) and is_withheld(valid) and not is_withheld(test)
    assert pd.Timestamp(test.verdict.seen_until) == test.equity.index[0]


def test_another_path_of_a_synthetic_market_is_unseen(tiny_run):
    result = evaluate(tiny_run.policy, tt.make_env(tt.compose(*TINY, "data.seed=5")))
    assert not is_withheld(result) and result.verdict.seen_until is None


def test_a_trainer_notes_the_bars_that_its_policy_was_chosen_on():
    env = tt.make_env(tt.compose(*TINY))
    periods, learner = split(env.bars), losses.Pathwise().learner(env)
    assert not is_withheld(evaluate(learner.policy, env, periods.valid))
    policy = Trainer(learner, env, frames=128, validate=Validation(env, periods.test)).run()
    assert is_withheld(evaluate(policy, env, periods.test))


def test_an_agent_from_elsewhere_has_no_verdict_on_the_env_that_it_has_traded():
    env = account(bars_of(prices(NOISE[0][:50])))
    assert not is_withheld(evaluate(scripted(env, [1.0]), env))
    env.rollout(3)
    assert is_withheld(evaluate(scripted(env, [1.0]), env))


def test_nor_has_a_network_on_a_training_period():
    env, layer = tt.make_env(tt.compose(*TINY)), torch.nn.Linear(1, 2)
    result = evaluate(lambda step: step.set("action", layer(step["cash"].float() * 0)), env)
    assert is_withheld(result)


def test_statistics_that_were_fitted_on_the_judged_bars_rule_out_an_edge():
    env = account(bars_of(prices(NOISE[0])), ReturnWindow(1), Normalize(), fill="close")
    verdict = evaluate(lambda step: step.set("action", foresight(step)), env).verdict
    assert verdict.p_value < 0.001 and verdict.verdict == "no_evidence"
    assert "Normalize was fitted" in verdict.withheld


def foresight(step):
    return torch.tensor(NOISE[0] > 0)[step["bar"]].float().view(1, 1)


@pytest.mark.parametrize(("returns", "shown"), [(29, False), (30, True)])
def test_a_sharpe_ratio_takes_thirty_returns(returns, shown):
    result = trade(bars_of(prices(NOISE[0][:returns])), [1.0])
    assert ("Sharpe ratio" in result_headline(result)[0].figures) == shown
    cells = [*metrics_table(result).cells, *metrics_table(result, EXTRA_COLUMNS).cells]
    assert [name in cells for name in ("Sharpe", "Volatility", "Sortino")] == [shown] * 3


def test_a_long_only_account_says_what_it_left_out_and_gives_no_advice():
    (warning,) = tt.backtest(tt.strategies.trend(length=5), bars=random_bars()).verdict.warnings
    assert "left out trend's short positions" in warning and "env.short" not in warning


def test_compare_gives_no_verdict_on_seen_bars(cli, tiny_run):
    cli("compare", f"runs={tiny_run.path}", "data.test_start=2000-01-05", "out=seen")
    content = json.loads(Path("seen/compare.json").read_text())
    assert content["edge"] is None and "not out of sample" in content["sentence"]


@pytest.mark.slow
def test_a_column_that_was_not_audited_is_a_warning_for_good(cli):
    table = random_bars(bars=200, assets=1).to_frame()
    table.to_csv("prices.csv", index=False)
    small = ("env.num_envs=4", "frames=64", "collector.frames_per_batch=64", "policy.hidden=[8]")
    cli("train", "data.path=prices.csv", "data.features=[extra]", *small, "audit=false", "out=run")
    cli("resume", "run=run", "frames=128")
    cli("backtest", "run=run/policy", "out=again")
    for folder in "run/test", "again":
        (warning,) = json.loads(Path(folder, "verdict.json").read_text())["warnings"]
        assert "Not checked for look-ahead" in warning and "'extra'" in warning


@pytest.mark.slow
def test_a_leak_in_data_that_comes_after_the_training_withholds_the_verdict(cli):
    table = random_bars(bars=300, assets=1).to_frame()
    table.to_csv("prices.csv", index=False)
    small = ("env.num_envs=4", "frames=64", "collector.frames_per_batch=64", "policy.hidden=[8]")
    cli("train", "data.path=prices.csv", "data.features=[extra]", *small, "out=run")
    assert tt.backtest("run").verdict.warnings == ()
    verdict = tt.backtest(
        "run", bars=table.assign(extra=table["close"].pct_change().shift(-1))
    ).verdict
    assert "can see the future" in verdict.sentence and "'extra'" in verdict.warnings[0]


def test_the_whole_market_takes_in_each_asset_as_it_lists():
    # A alone doubles to 2. Then half of that stays at 1, and half triples to 3.
    values = pd.DataFrame([[1, 9], [2, 1], [2, 3.0]], pd.date_range("2021-01-04", periods=3))
    listed = np.array([[True, False], [True, True], [True, True]])
    assert market_benchmarks(values, listed)["all_listed"].tolist() == [1, 2, 4]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow_variants
def test_holding_assets_that_list_late_is_no_edge(seed):
    close = 100 * (1 + np.random.default_rng(seed).normal(0.003, 0.01, (10, 250))).cumprod(1)
    close[1:, :2] = np.nan
    bars = bars_of(dict(zip("ABCDEFGHIJ", close, strict=True)))
    result = trade(bars, [None, None, 0.1], fee=0.001)
    assert result.metrics["alpha"]["agent"] > 0.5  # beyond buy-and-hold, which has only A
    assert result.verdict.verdict == "no_evidence" and "all listed assets" in str(result.verdict)


def late_alpha(result):
    return result.stress["edge_one_bar_later"]


def test_the_late_and_random_accounts_are_flat_overnight_too():
    # Prices move only overnight, so no account that obeys the rule can gain or lose.
    days = pd.bdate_range("2021-01-04", periods=12)
    times = [day + pd.Timedelta(hours=hour) for day in days for hour in range(12, 16)]
    close = np.repeat(prices(0.02 + NOISE[0][:11]), 4)
    bars = bars_of(close, times=times, open=close)
    result = trade(bars, [1.0] * 47, rules=[envs.FlattenAt("16:00")])
    assert late_alpha(result) == pytest.approx(0, abs=1e-9)
    random = result.stress["random"]["median"]
    assert random["total_return"] == pytest.approx(0, abs=1e-12) and random["exposure"] > 0.4


def test_the_late_account_is_stopped_with_the_agent():
    # Both buy at 100 and are stopped at 95, so they do the same. Left in, it would sell at 50.
    close = [100, 100, 100, 100, 50, *[50] * 35]
    bars = bars_of(close, open=[100, *close[:-1]], low=close, high=[100, *close[:-1]])
    result = trade(bars, [1.0], StopLoss(0.05))
    assert fills(result) == [(1, 10, 100, "order"), (4, -10, 95, "stop_loss")]
    assert late_alpha(result) == pytest.approx(result.metrics["alpha"]["agent"])


def test_weeks_of_data_show_no_yearly_return_and_promise_nothing():
    bars = bars_of(prices(NOISE[0][:144] / 5), freq="h")
    result = trade(bars, np.random.default_rng(0).integers(2, size=144).astype(float), fee=0.001)
    said = " ".join([str(result.verdict), *stress_sentences(result)])
    assert "in all" in said and "a year" not in said and "further data" not in said
    assert "Annual return" not in metrics_table(result).cells
    assert "Alpha a year" not in breakdown_table(result, result.stress["by_year"]).cells


def test_a_small_loss_is_not_shown_as_a_gain():
    shown = [format_value(value, "{:+z,.1%}") for value in (-0.0002, 0.0003, -1e-15, -0.012)]
    assert shown == ["-0.02%", "+0.03%", "+0.0%", "-1.2%"]


@pytest.mark.parametrize(("start", "stop"), [(0, 200), (-5, 50), (60, 50)])
def test_a_period_outside_the_bars_is_refused(start, stop):
    with pytest.raises(tt.UserError, match="there are 120 bars"):
        TransformedEnv(
            envs.TradingEnv(random_bars(), Period("x", start, stop, range(9))), Compose()
        )


@pytest.mark.slow
def test_a_leak_that_is_added_to_a_helper_after_the_training_is_found(cli, monkeypatch):
    cli("train", *TINY, "frames=256", "+transforms.it._target_=tests.own_parts.moves", "out=run")
    monkeypatch.setattr("tests.own_parts.LAG", -1)
    assert "can see the future" in tt.backtest("run").verdict.sentence
    assert "leaks" in cli("resume", "run=run", "frames=512", status=2)
