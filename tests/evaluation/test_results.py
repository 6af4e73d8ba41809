import json

import numpy as np
import pandas as pd
import pytest
from torchrl.envs import StepCounter

import trl_trading as tt
from tests.helpers import account, bars_of, fills, replay_actions, scripted, trade
from trl_trading.data import Period
from trl_trading.envs import MaxDrawdown, Shares, Weights
from trl_trading.evaluation import Validation
from trl_trading.transforms import LogReturn

NAN = np.nan


def test_the_baselines_on_paper():
    # Both buy 50 of A and B at 10. On 1 February, equal weight splits its 1,500 three ways.
    close = {"A": [10, 10, 20, 20, 20], "B": [10, 10, 10, 10, 10], "C": [NAN, 5, 5, 5, 10]}
    equity = trade(bars_of(close, start="2021-01-30"), []).equity
    assert equity.columns.tolist()[:3] == ["agent", "buy_and_hold", "equal_weight"]
    assert equity["buy_and_hold"].tolist() == pytest.approx([1000, 1000, 1500, 1500, 1500])
    assert equity["equal_weight"].tolist() == pytest.approx([1000, 1000, 1500, 1500, 2000])


def test_baselines_pay_the_same_costs_but_follow_none_of_the_agents_rules():
    bars = bars_of([10, 10, 5, 5, 20])
    result = trade(bars, [1.0], fee=0.01, spread=0.02, rules=[MaxDrawdown(0.1)], no_trade_band=0.5)
    assert result.equity["buy_and_hold"].iloc[:3].tolist() == result.equity["agent"][:3].tolist()
    assert result.equity["buy_and_hold"].iloc[-1] == pytest.approx(2000 / 1.02)


def test_buy_and_hold_keeps_buying_while_the_volume_cap_cuts_it():
    bars = bars_of([10] * 5 + [20], volume=[400] * 6)
    assert trade(bars, [], max_volume_share=0.1).equity["buy_and_hold"].iloc[-1] == 2000


def test_a_replay_starts_at_its_first_row_and_skips_what_is_not_given(tmp_path):
    path = tmp_path / "actions.csv"
    path.write_text("time,B,A\n2021-01-05,0.2,0.5\n2021-01-07,,0\n")
    result = replay_actions(path, account(bars_of({"A": [10] * 6, "B": [20, 20, 20, 40, 40, 40]})))
    assert result.equity.index[0] == pd.Timestamp("2021-01-05")
    assert fills(result) == [(1, 50, 10, "order"), (1, 10, 20, "order"), (3, -50, 10, "order")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,Z\n2021-01-04,1\n", "'Z', which is not an asset"),
        ("time,A\n2030-01-04,1\n", "line 2.*has no bar"),
        ("time,A\n2021-01-04,1\n2021-01-04,0\n", "line 3.*earlier row"),
        ("time,A\n2021-01-04,25\n", "from -1 to 1"),
        ("time,A\n2021-01-06,1\n", "starts on the last bar"),
        ("A\n1\n", "no header with a time column"),
    ],
)
def test_a_bad_actions_file_is_refused(tmp_path, text, message):
    (tmp_path / "actions.csv").write_text(text)
    with pytest.raises(tt.UserError, match=message):
        replay_actions(tmp_path / "actions.csv", account(bars_of([1, 1, 1]), scheme=Shares()))


def test_an_agent_in_cash_has_defined_figures(tmp_path):
    trade(bars_of(np.arange(1.0, 31)), []).save(tmp_path)
    agent = json.loads((tmp_path / "metrics.json").read_text())["agent"]
    assert (agent["total_return"], agent["max_drawdown"], agent["sharpe"]) == (0, 0, None)
    assert (tmp_path / "trades.csv").read_text() == "time,asset,quantity,price,cost,reason\n"


def test_asset_names_stay_text_in_a_spreadsheet(tmp_path):
    result = trade(bars_of({"=1+1": [1, 1], "<img src=x>": [1, 1]}), [0.5])
    result.save(tmp_path)
    assert set(pd.read_csv(tmp_path / "trades.csv")["asset"]) == {"'=1+1", "<img src=x>"}
    assert "'=1+1" in pd.read_csv(tmp_path / "weights.csv")


def test_buy_and_hold_buys_an_asset_whose_first_fill_lapsed():
    bars = bars_of({"A": [10, NAN, 10, 10, 20], "B": [10] * 5})
    assert trade(bars, []).equity["buy_and_hold"].iloc[-1] == pytest.approx(1500)


def test_a_replay_counts_what_it_leaves_alone_against_the_gross_limit(tmp_path):
    (tmp_path / "a.csv").write_text("time,A,B\n2021-01-04,,0.4\n2021-01-05,0.5,\n")
    env = account(bars_of({"A": [1] * 3, "B": [1] * 3}), scheme=Weights(max_gross=0.5))
    assert replay_actions(tmp_path / "a.csv", env).weights.iloc[-1].tolist() == pytest.approx(
        [0.1, 0.4]
    )


def test_validation_runs_on_when_a_transform_truncates():
    bars = bars_of(1.01 ** np.arange(30))
    env = account(bars, LogReturn(1), StepCounter(max_steps=5), fill="close")
    score = Validation(env, Period.whole(bars))(scripted(env, [1.0] * 29))["score"]
    assert score == pytest.approx(np.log(1.01))
