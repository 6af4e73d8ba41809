"""Costs, limits and interest, each case worked on paper. Accounts start with 1,000."""

import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import account, bars_of, fills, frame, trade, values
from trl_trading.envs import AccountConfig, Shares

FLAT = bars_of([10] * 4, volume=[400] * 4, quoted=[0.5, 0.02, 0.04, 0.5])


@pytest.mark.parametrize(
    ("terms", "buy", "sell"),
    [
        ({"fee": 0.01}, 1, 1),
        ({"fee": {"A": 0.01}, "sell_fee": 0.03}, 1, 3),
        ({"fee": 0.01, "min_fee": 2.5}, 2.5, 2.5),
        ({"spread": 0.02}, 1, 1),
        ({"spread": "quoted"}, 1, 2),
        ({"impact": 0.1}, 100 * 0.1 * (10 / 400) ** 0.5, 100 * 0.1 * (10 / 400) ** 0.5),
    ],
)
def test_the_cost_of_buying_and_selling_100_worth(terms, buy, sell):
    result = trade(FLAT, [0.1, 0.0], **terms)
    assert result.trades["cost"].tolist() == pytest.approx([buy, sell])
    assert result.equity["agent"].iloc[-1] == pytest.approx(1000 - buy - sell)


def test_going_all_in_leaves_exactly_the_minimum_fee():
    assert fills(trade(FLAT, [1.0], fee=0.001, min_fee=5)) == [(1, 99.5, 10, "cash")]


def test_a_sale_that_costs_more_than_it_brings_is_not_made():
    result = trade(FLAT, [0.0], holdings={"A": 0.1}, min_fee=5)
    assert result.trades.empty and result.unfilled["reason"].tolist() == ["min_trade"]


def test_a_fill_takes_at_most_its_share_of_the_filling_bars_volume():
    bars = bars_of([10] * 3, volume=[9999, 200, 0])
    result = trade(bars, [1.0, 1.0], max_volume_share=0.1)
    assert fills(result) == [(1, 20, 10, "volume")]
    assert result.unfilled["reason"].tolist() == ["volume"]


@pytest.mark.parametrize("option", ["impact", "max_volume_share"])
@pytest.mark.parametrize("fields", [{}, {"volume": [0, 0]}])
def test_a_cost_that_needs_volume_is_refused_without_it(option, fields):
    with pytest.raises(tt.UserError, match=f"{option} needs volume"):
        account(bars_of([1, 1], **fields), **{option: 0.1})


def test_lots_round_down_and_a_multiplier_scales_a_contract():
    assert fills(trade(FLAT, [0.57], lot_size=25)) == [(1, 50, 10, "lot_size")]
    result = trade(bars_of([10, 10, 11]), [1.0], scheme=Shares(max_shares=1), multiplier=50)
    assert fills(result) == [(1, 1, 10, "order")]
    assert values(result) == [1000, 1000, 1050]


def test_a_nudge_costs_a_cent_or_nothing_under_a_minimum_trade_or_a_band():
    start = {"cash": 500, "holdings": {"A": 50}, "fee": 0.01}
    assert trade(FLAT, [0.501], **start).trades["cost"].tolist() == pytest.approx([0.01])
    for name, size in ("min_trade", 5), ("no_trade_band", 0.005):
        result = trade(FLAT, [0.501, 0.51], **start, **{name: size})
        assert result.unfilled["reason"].tolist() == [name]
        assert fills(result) == [(2, 1, 10, "order")]


def test_leverage_multiplies_the_move_and_is_limited_after_costs():
    assert values(trade(bars_of([10, 10, 11]), [3.0], leverage=3)) == [1000, 1000, 1300]
    # x = 3 * (1000 - 0.01 x)
    assert fills(trade(FLAT, [3.0], leverage=3, fee=0.01)) == [(1, 300 / 1.03, 10, "leverage")]


def test_a_margin_call_closes_within_the_bar_though_the_price_comes_back():
    # 50 shares on a loan of 4,000: equity 50 p - 4000 meets 10% of 50 p at p = 4000 / 45.
    bars = bars_of([100] * 3, open=[100] * 3, high=[100] * 3, low=[100, 100, 85])
    result = trade(bars, [5.0], leverage=5, maintenance_margin=0.1)
    assert fills(result)[1] == (2, -50, 4000 / 45, "liquidation")
    assert values(result) == [1000, 1000, 50 * 4000 / 45 - 4000]


def test_without_a_maintenance_margin_an_account_still_cannot_go_through_zero():
    bars = bars_of([100] * 4, open=[100] * 4, high=[100] * 4, low=[100, 100, 70, 100])
    result = trade(bars, [5.0] * 3, leverage=5)
    assert fills(result)[1:] == [(2, -50, 80, "liquidation")]
    assert values(result) == [1000, 1000, 0, 0]


def test_a_gap_through_the_margin_fills_at_the_open_and_leaves_a_debt():
    result = trade(bars_of([100, 100, 99], open=[100, 100, 70]), [5.0], leverage=5)
    assert fills(result)[1] == (2, -50, 70, "liquidation")
    assert values(result) == [1000, 1000, -500]


def test_cash_earns_its_rate_over_a_calendar_year_of_weekdays():
    times = pd.bdate_range("2021-01-04", "2022-01-04")
    result = trade(bars_of([1] * len(times), times=times), [], cash_rate=0.05)
    assert result.equity["agent"].iloc[-1] == pytest.approx(1050)
    assert result.metrics_json()["agent"]["sharpe"] is None


@pytest.mark.parametrize(
    ("weight", "terms", "change"),
    [
        (3.0, {"leverage": 3, "loan_rate": 0.1}, -2000 * (1.1 ** (3 / 365) - 1)),
        (-3.0, {"short": True, "leverage": 3, "loan_rate": 0.1}, 0),
        (-1.0, {"short": True, "borrow_rate": 0.365}, -3),
        (-1.0, {"short": True, "cash_rate": 0.1}, 1000 * (1.1 ** (3 / 365) - 1)),
        (1.0, {"funding_rate": 0.0001}, -0.9),
        (-1.0, {"short": True, "funding_rate": "paid", "funding_hours": 24}, 6),
    ],
)
def test_charges_run_through_the_weekend(weight, terms, change):
    times = pd.bdate_range("2021-01-08", periods=2)
    bars = bars_of([10, 10], times=times, paid=[0.002, 0.5])
    assert values(trade(bars, [weight], fill="close", **terms)) == [1000, 1000 + change]


def test_a_short_opened_on_monday_does_not_pay_for_the_weekend():
    bars = bars_of([10] * 3, open=[10] * 3, times=pd.bdate_range("2021-01-08", periods=3))
    assert values(trade(bars, [-1.0], short=True, borrow_rate=0.365)) == [1000, 999, 998]


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ({"borrow_rate": 0.1}, "borrow_rate.*env.short"),
        ({"loan_rate": 0.1}, "loan_rate.*env.leverage"),
        ({"maintenance_margin": 0.1}, "maintenance_margin.*env.leverage"),
        ({"maintenance_margin": 0.2, "leverage": 5}, "maintenance_margin.*env.leverage"),
        ({"funding_hours": 1}, "funding_hours.*env.funding_rate"),
        ({"holdings": {"A": -1}}, "holdings.*env.short"),
        ({"fee": -0.01}, "fee=-0.01"),
        ({"cash": float("nan")}, "cash=nan"),
    ],
)
def test_terms_that_cannot_work_are_refused_by_name(terms, named):
    with pytest.raises(tt.UserError, match=named):
        AccountConfig(**terms).on(bars_of([10, 10]))


def test_the_proceeds_of_a_short_do_not_repay_a_loan():
    bars = bars_of({"A": [10, 10], "B": [10, 10]}, freq="365D")
    result = trade(bars, [[2.0, -1.0]], fill="close", short=True, leverage=3, loan_rate=0.1)
    assert values(result) == [1000, 900]


def test_a_series_is_charged_for_its_own_period(tmp_path):
    # The rate of 1% stands from 08:00 to 16:00, so 1,000 held throughout pays 10 by 16:00.
    times = pd.date_range("2021-01-04", periods=4, freq="8h")
    pd.DataFrame({"time": times, "funding": [0, 0.01, 0, 0]}).to_csv(
        tmp_path / "f.csv", index=False
    )
    bars = tt.load_bars(frame([100] * 4, times=times), series=str(tmp_path / "f.csv"))
    result = trade(bars, [], cash=0, holdings={"A": 10}, funding_rate="funding")
    assert bars.closed_at[1].hour == 16
    assert result.equity["agent"].tolist() == pytest.approx([1000, 990, 990, 990], abs=0.1)
