"""Discrete schemes and risk rules, each case worked on paper. Accounts start with 1,000."""

import pandas as pd
import pytest
import torch

import trl_trading as tt
from tests.helpers import account, bars_of, fills, steps, trade, values
from trl_trading.envs import (
    Brackets,
    FlattenAt,
    MaxDrawdown,
    MaxTurbulence,
    Positions,
    ProfitTarget,
    Shares,
    Signals,
)
from trl_trading.transforms import StopLoss

HOLD, BUY, SELL, CLOSE = range(4)
LONG, SHORT = 2, 3


def test_a_level_is_a_fraction_of_an_equal_share_of_the_buying_power():
    bars = bars_of({"A": [10, 10], "B": [20, 20]})
    result = trade(bars, [[0, 2]], scheme=Positions((-1, 0, 0.5)), short=True, leverage=2)
    assert fills(result) == [(1, -100, 10, "order"), (1, 25, 20, "order")]


def test_stakes_add_up_to_a_maximum():
    actions = [BUY, BUY, BUY, HOLD, SELL, CLOSE, SELL, SELL, SELL]
    env = account(bars_of([10] * 10), scheme=Signals(stake=5, max_stakes=2), short=True)
    held = steps(env, actions)["next", "position"].flatten().tolist()
    assert held == [5, 10, 10, 10, 5, 0, -5, -10, -10]


def test_the_default_stake_shares_out_the_buying_power():
    result = trade(bars_of([10, 10]), [BUY], scheme=Signals(max_stakes=4), leverage=10)
    assert fills(result) == [(1, 250, 10, "order")]


@pytest.mark.parametrize(
    ("entry", "open_high_low", "exit_"),
    [
        (LONG, (100, 109, 96), None),
        (LONG, (100, 101, 95), (95, "stop_loss")),
        (LONG, (100, 112, 99), (110, "take_profit")),
        (LONG, (100, 112, 94), (95, "stop_loss")),
        (LONG, (90, 112, 90), (90, "stop_loss")),
        (LONG, (115, 115, 90), (115, "take_profit")),
        (SHORT, (100, 106, 89), (105, "stop_loss")),
        (SHORT, (100, 101, 89), (90, "take_profit")),
        (SHORT, (108, 108, 100), (108, "stop_loss")),
    ],
)
def test_a_bracket_of_5_and_10_percent_from_100(entry, open_high_low, exit_):
    fields = zip(("open", "high", "low"), open_high_low, strict=True)
    bars = bars_of([100] * 3, **{name: [100, 100, price] for name, price in fields})
    result = trade(bars, [entry, HOLD], scheme=Brackets([0.05], [0.1]), short=True)
    assert [fill[2:] for fill in fills(result)[1:]] == ([exit_] if exit_ else [])


def test_a_bracket_is_set_from_the_fill_and_can_trigger_on_that_bar():
    bars = bars_of([100, 80], open=[100, 80], high=[100, 81], low=[100, 75])
    result = trade(bars, [LONG], scheme=Brackets([0.05], [0.1]))
    assert fills(result) == [(1, 10, 80, "order"), (1, -10, 76, "stop_loss")]


def test_a_stop_that_comes_before_the_margin_call_prevents_it():
    bars = bars_of([100, 100], open=[100, 100], high=[100, 100], low=[100, 50])
    result = trade(bars, [LONG], scheme=Brackets([0.05], [0.1]), leverage=10)
    assert fills(result)[1] == (1, -100, 95, "stop_loss")


def test_stops_and_marks_run_between_decisions():
    prices = [100, 100, 102, 90, 90, 90]
    bars = bars_of(prices, open=[100, *prices[:-1]], high=prices, low=prices)
    result = trade(bars, [LONG, LONG], scheme=Brackets([0.05], [0.1]), decide_every=4)
    assert [(f[0], f[3]) for f in fills(result)] == [(1, "order"), (3, "stop_loss"), (5, "order")]
    assert values(result) == [1000, 1000, 1020, 950, 950, 950]


@pytest.mark.parametrize(
    ("rule", "prices", "reason"),
    [
        (MaxDrawdown(0.1), [10, 10, 12, 10.7, 10, 20], "drawdown"),
        (ProfitTarget(0.25), [10, 10, 12, 12.5, 10, 20], "profit_target"),
    ],
)
def test_an_account_that_ends_is_closed_at_the_next_fill_for_good(rule, prices, reason):
    result = trade(bars_of(prices), [1.0] * 5, rules=[rule])
    assert fills(result)[1:] == [(4, -100, 10, reason)]
    ended = steps(account(bars_of(prices), rules=[rule]), [1.0] * 5)["next", "terminated"]
    assert ended.flatten().tolist() == [False, False, True]


def test_turbulence_closes_everything_and_blocks_buys_while_it_lasts():
    # Returns of about 1% in size, then one of 20% on bar 6.
    prices = [100, 101, 100, 101, 100, 101, 121, 122, 121]
    result = trade(bars_of(prices), [1.0] * 8, rules=[MaxTurbulence(25, turbulence_bars=4)])
    held = (result.weights["A"] > 0).tolist()
    assert held == [False, *[True] * 6, False, True]
    assert "turbulence" in result.trades["reason"].tolist()


def hours(*stamps):
    times = pd.to_datetime([f"2021-01-{stamp}:00" for stamp in stamps])
    count = len(stamps)
    return bars_of(list(range(11, 11 + count)), open=list(range(10, 10 + count)), times=times)


@pytest.mark.parametrize("fill", ["next_open", "close"])
def test_positions_are_closed_at_the_days_last_close(fill):
    bars = hours("04 13", "04 14", "04 15", "05 09", "05 10")
    result = trade(bars, [0.5] * 4, rules=[FlattenAt("16:00")], fill=fill)
    assert result.weights["A"].iloc[2] == 0
    assert [(f[0], f[2]) for f in fills(result) if f[3] == "day_end"] == [(2, 13)]
    assert result.trades["time"].eq(bars.times[2]).sum() == (2 if fill == "next_open" else 1)


def test_a_day_that_ends_early_is_not_foreseen():
    result = trade(hours("04 11", "04 12", "05 09"), [0.5], rules=[FlattenAt("16:00")])
    assert fills(result)[1] == (2, -500 / 11, 12, "day_end")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": Brackets()}, "no open column"),
        ({"scheme": Positions((-1, 1))}, "levels.*env.short"),
        ({"rules": [FlattenAt("16:00")]}, "shorter than a day"),
        ({"rules": [MaxTurbulence(1)]}, "turbulence_bars"),
        ({"fee": {"Z": 0.1}}, "names 'Z'"),
        ({"spread": "sprad"}, "not a number or a column"),
    ],
)
def test_what_cannot_work_on_the_data_is_refused(options, message):
    with pytest.raises(tt.UserError, match=message):
        account(bars_of([1, 2, 3]), **options)


def test_a_stop_that_the_volume_cuts_goes_on_selling():
    fields = {"open": [100] * 4, "high": [100, 100, 100, 120], "low": [100, 100, 90, 100]}
    bars = bars_of([100] * 4, volume=[999, 999, 10, 999], **fields)
    result = trade(bars, [LONG], scheme=Brackets([0.05], [0.1]), max_volume_share=0.1)
    assert fills(result)[1:] == [(2, -1, 95, "stop_loss"), (3, -9, 100, "stop_loss")]


def test_a_starting_holding_is_stopped_too():
    bars = bars_of([100, 100, 50], open=[100, 100, 100], high=[100] * 3, low=[100, 100, 50])
    assert fills(trade(bars, [], StopLoss(0.05), holdings={"A": 10})) == [(2, -10, 95, "stop_loss")]


def test_a_stop_that_is_touched_exactly_fills():
    # In floating point, 100 * 1.1 is above 110.
    bars = bars_of([100] * 3, open=[100] * 3, high=[100, 100, 110], low=[100] * 3)
    assert fills(trade(bars, [-1.0], StopLoss(0.1), short=True))[1] == (2, 10, 110, "stop_loss")


def test_a_float32_action_gives_the_shares_that_it_names():
    env = account(bars_of([1, 1]), scheme=Shares(100), num_envs=101)
    step = env.reset().set("action", torch.arange(101).div(100)[:, None])
    assert env.step(step)["next", "position"].flatten().tolist() == list(range(101))
