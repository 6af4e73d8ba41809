"""What `explain` finds, on markets and agents whose answers are known."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr

import trl_trading as tt
from tests import own_parts
from tests.helpers import account, bars_of, trade
from trl_trading import losses
from trl_trading import transforms as T
from trl_trading.data import Period, Planted
from trl_trading.evaluation import evaluate
from trl_trading.evaluation.costs import profit_by_group
from trl_trading.evaluation.explanation import policy_effects, rank_correlations

DECOYS = ("first", "second", "third")


def with_decoys(bars):
    others = (Planted(len(bars), len(bars.assets), seed=seed).load() for seed in (11, 12, 13))
    return bars.with_fields({n: b.array("signal") for n, b in zip(DECOYS, others, strict=True)})


def test_profit_is_split_by_asset_and_side():
    # A: long 50 from 10 to 12, then short 20 from 12 to 15. Fees are 1% of 500 and of 840.
    bars = bars_of({"A": [10, 12, 15], "B": [10, 10, 10]})
    result = trade(bars, [[0.5, 0], [-240 / 1095, 0]], short=True, fill="close", fee=0.01)
    assert result.profits.loc["A"].tolist() == pytest.approx([100, -60, 13.4])
    info = pd.DataFrame({"sector": ["x", "y"], "fee": [1.0, 2.0]}, ["A", "B"])
    assert {k: v["long"].to_dict() for k, v in profit_by_group(result.profits, info).items()} == {
        "sector": {"x": pytest.approx(100), "y": 0}
    }


def test_a_known_rule_has_its_own_importance_and_curve():
    bars = with_decoys(Planted(2000, 2, strength=0.003).load())
    seen = T.Columns(("first", "signal")), own_parts.PerAccount(), T.Normalize(), T.Flatten()
    env = account(bars, *seen, short=True, fill="close")

    def agent(step):  # a tenth of the standardised signal, up to 0.1
        signal = step["observation"][:, [1, 3]]
        return step.set("action", 0.1 * signal.clamp(-1, 1))

    found = policy_effects(agent, env, Period.whole(bars), 2)
    assert {name for name, each in found.items() if each.position < 1e-12} == {"first", "smoothed"}
    draws = 0.1 * np.random.default_rng(0).normal(size=(2, 100_000)).clip(-1, 1)
    assert found["signal"].position == pytest.approx(
        2 * np.abs(np.diff(draws, axis=0)).mean(), rel=0.1
    )
    # Two assets, times 0.1 * 0.003 * E[s clip(s)], on 8,760 bars a year.
    assert found["signal"].profit == pytest.approx(2 * 0.0003 * 0.683 * 8760, rel=0.2)
    assert found["signal"].slopes.tolist() == [1] * 90 and not found["first"].slopes.any()
    curve = found["signal"].curve
    np.testing.assert_allclose(curve["weight"], 0.1 * curve["value"].clip(-1, 1), atol=0.012)


def test_a_slowed_policy_is_explained_from_the_positions_that_it_held():
    bars = Planted(1300, 2).load()
    env = account(bars, T.Columns(("signal",)), T.AccountState(), short=True, fill="close")
    policy = losses.PPO().learner(env).policy
    policy.actor.readout.weight.data *= 100
    policy.speed = 0.001
    held = evaluate(policy, env).weights
    found = policy_effects(policy, env, Period.whole(bars), 2, held)
    assert list(found) == ["signal"]
    later = found["signal"].curve["weight"]
    assert later.between(held.min(axis=None), held.max(axis=None)).all()
    # In 126 decisions, it can move each weight by at most 0.126 of its range.
    assert 0 < found["signal"].position < 0.126


def test_a_runs_report_and_explain_give_the_same_figures(cli, tiny_run):
    cli("explain", f"run={tiny_run.path}", "out=why")
    own, other = (
        re.search(r"(?s)>Change in weights.*?</table>", Path(folder, "report.html").read_text())[0]
        for folder in (tiny_run.path, "why")
    )
    assert other.startswith(own.removesuffix("</table>")) and ">account<" not in own


def test_rank_correlations_are_spearmans_and_stop_at_the_periods_end():
    bars = Planted(600, strength=0.005).load()
    found = rank_correlations([T.Columns(("signal",))], bars, Period("valid", 100, 400, range(100)))
    close, signal = bars.array("close")[:, 0], bars.array("signal")[:, 0]
    expected = spearmanr(signal[100:395], close[105:400] / close[100:395]).statistic
    assert found.loc["signal", 5] == pytest.approx(expected, abs=1e-3) and expected > 0.4


@pytest.mark.parametrize("learner", ["strategy=ridge", "loss=pathwise frames=200000"])
@pytest.mark.slow
def test_the_true_signal_ranks_far_above_three_decoys(cli, learner):
    is_quick = "ridge" in learner
    bars = with_decoys(
        Planted(6000 if is_quick else 60_000, strength=0.001 + 0.003 * is_quick).load()
    )
    typed = ("data=planted", "env.short=true", f"data.features=[signal,{','.join(DECOYS)}]")
    torch.manual_seed(0)
    tt.train(tt.compose(*typed, *learner.split(), "baselines=[]", "out=run"), bars=bars, quiet=True)
    assert "validation period" in cli("explain", "run=run", "out=why")
    found = json.loads(Path("why/explain.json").read_text())
    importance, curve = found["importance"], pd.DataFrame(found["curves"]["signal"])
    assert importance.pop("signal") > 3 * max(importance.values()) and set(DECOYS) < set(importance)
    weight = curve["weight"]  # which is flat at the limit of 100%, apart from one bar's price move
    assert weight.diff().min() > -0.01 and -1.01 < weight.iloc[0] < 0 < weight.iloc[-1] < 1.01
    assert is_quick or (weight.iloc[0] < -0.5 and weight.iloc[-1] > 0.5)
    assert pd.Timestamp(found["end"]) < tt.load_result("run").equity.index[0]
    said = r"It buys when <code>signal</code> is high: that held in (\d+) of (\d+) trials"
    held, trials = map(int, re.search(said, Path("run/report.html").read_text()).groups())
    assert held == trials if is_quick else held > 0.9 * trials


def test_the_test_period_is_explained_on_request(tiny_run):
    found, result = tt.explain(tiny_run, "period=test"), tt.load_result(tiny_run)
    net = found.profits[["long", "short"]].sum(axis=None) - found.profits["costs"].sum()
    assert net == pytest.approx(result.equity["agent"].iloc[-1] - 100_000)
    assert found.exposures["buy_and_hold"] == pytest.approx(result.metrics["beta"]["agent"])
    with pytest.raises(tt.UserError, match="'train', 'valid' or 'test'"):
        tt.explain(tiny_run, "period=validation")


def test_dates_are_no_groups():
    info = pd.DataFrame({"sector": [*"aabb"], "end": ["2021-01-04"] * 2 + ["2022-01-04"] * 2})
    assert list(profit_by_group(pd.DataFrame({"long": [1, 2, 3, 4]}), info)) == ["sector"]
