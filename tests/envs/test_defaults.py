"""What the user supplied takes effect, and anything else gets a cautious default or is refused."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import TINY, bars_of, frame, random_frame
from trl_trading.envs import AccountConfig
from trl_trading.envs.account import SETTINGS

YEAR = frame([10.0, 10.0], times=pd.to_datetime(["2021-01-04", "2022-01-04"]))


def holding(weight):
    def rule(bars):
        return bars["close"][:1] * 0 + weight

    return rule


def gain(weight, *overrides, table=YEAR):
    """What an account of 100,000 gains by holding this weight from the first close, at no fee."""
    cfg = ("env.fee=0", "env.fill=close", "audit=false", "baselines=[]", *overrides)
    return tt.backtest(holding(weight), *cfg, bars=table).equity["agent"].iloc[-1] - 100_000


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("weight", "more", "expected"),
    [
        (3, [], -10_000),  # 5% of a loan of 200,000
        (3, ["env.cash_rate=0.02"], -7_000),  # 3.5%
        (3, ["env.cash_rate=0"], -3_000),
        (3, ["env.cash_rate=rf", "data.series=rf.csv"], -11_000),  # 4% and 1.5%
        (3, ["env.loan_rate=0"], 0),
        (3, ["env.futures=true"], 0),
        (-2, ["env.short=true"], -1_000),  # 0.5% of 200,000
        (-2, ["env.short=true", "env.borrow_rate=0"], 0),
        (-2, ["env.short=true", "env.futures=true"], 0),
    ],
)
def test_loans_and_shorts_cost_something(weight, more, expected):
    Path("rf.csv").write_text("date,rf\n2020-01-04,0.04\n2021-01-04,0.04\n2022-01-04,0.04\n")
    assert gain(weight, "env.leverage=3", *more) == pytest.approx(expected, abs=1e-6)


def test_the_default_rates_are_stated_in_the_shell(cli):
    YEAR.to_csv("p.csv", index=False)
    said = cli("backtest", "strategy=buy_and_hold", "data.path=p.csv", "env.short=true")
    assert "borrow fees of 0.5% a year" in said and "loans cost 5% a year" in said


@pytest.mark.parametrize(
    ("column", "value", "more", "in_force"),
    [
        ("multiplier", 50, [], {"multiplier": 50}),
        ("Contract Size", 50, [], {"multiplier": 50}),
        ("lot_size", 100, [], {"lot_size": 100}),
        ("cost_bp", 3, [], {"fee": 0.0003}),
        ("spread_bps", 4, [], {"spread": 0.0004}),
        ("borrow_rate", 0.1, ["env.short=true"], {"borrow_rate": 0.1}),
        ("roll_cost", 0.01, ["env.futures=true"], {"roll_cost": 0.01}),
    ],
)
def test_a_column_with_the_obvious_name_takes_effect(column, value, more, in_force):
    Path("info.csv").write_text(f"asset,{column}\nA,{value}\n")
    ((key, expected),) = in_force.items()

    def account(*typed):
        cfg = tt.compose("data.info=info.csv", *more, *typed)
        return tt.make_env(cfg, bars=random_frame(assets=1, bars=200)).base_env.account

    assert getattr(account(), key) == {"A": pytest.approx(expected)}
    assert getattr(account(f"env.{key}=0.02"), key) == 0.02


def test_orders_count_contracts_at_the_supplied_multiplier(cli):
    # 500,000 buys 2.5 contracts of 4,000 times 50.
    frame([4000.0] * 30).to_csv("p.csv", index=False)
    Path("info.csv").write_text("asset,multiplier\nA,50\n")
    terms = ("data.info=info.csv", "env.futures=true", "env.lot_size=1", "env.cash=500000")
    cli("train", "strategy=buy_and_hold", "data.path=p.csv", *terms, "out=run")
    said = cli("orders", "run=run", "out=o")
    assert pd.read_csv("o/orders.csv")["quantity"].tolist() == [2]
    assert "at the next close" in said  # the data has no opens


@pytest.mark.parametrize("more", [[], ["preset=crypto", "env=weights", "env.leverage=1"]])
def test_a_supplied_funding_file_is_charged(more):
    # Two payments of 0.2% fall due on a position of 50,000.
    times = pd.date_range("2021-01-04", periods=17, freq="h")
    paid = pd.DataFrame({"time": times[0] + pd.to_timedelta([0, 8, 16, 24], "h"), "A": 0.002})
    paid.to_csv("funding.csv", index=False)
    typed = (*more, "data.fields.funding=funding.csv", "env.cash=100000")
    assert gain(0.5, *typed, table=frame([10.0] * 17, times=times)) == pytest.approx(-200)


def test_funding_that_starts_late_is_refused():
    table = frame([10.0] * 30)
    table[["time"]][20:].assign(A=0.001).to_csv("funding.csv", index=False)
    with pytest.raises(tt.UserError, match=r"no value for A up to 2021-01-2\d.*data\.start"):
        gain(0.5, "data.fields.funding=funding.csv", table=table)


def test_a_borrow_fee_can_change_over_time():
    # A short of 100,000 pays 1 for each day at 0.365%, and 10 for each at 3.65%.
    table = frame([10.0] * 4, borrow_rate=[0.00365, 0.0365, 0.0365, 0.0])
    assert gain(-1, "env.short=true", "env.loan_rate=0", table=table) == pytest.approx(-21)


@pytest.mark.parametrize(("spread", "charged"), [(0.0024, -60), (12, 0), (0.02, 0)])
def test_a_price_files_spread_is_charged_only_if_it_is_a_fraction(spread, charged):
    assert gain(0.5, table=frame([10.0] * 3, spread=[spread] * 3)) == pytest.approx(charged)


@pytest.mark.parametrize(
    ("name", "rate", "more", "expected"),
    [
        ("DTB3", 0.25, [], "env.rate_unit=percent"),
        ("DTB3", 0.05, [], "env.rate_unit=percent"),
        ("bills", 0.25, [], "env.rate_unit=percent"),
        ("bills", 0.0001, [], "daily rate"),
        ("DTB3", 0.25, ["env.rate_unit=percent"], 250),
        ("DTB3", 0.25, ["env.rate_unit=fraction"], 25_000),
        ("DTB3", 5.25, [], 5_250),
        ("tbill", 0.0525, [], 5_250),
        ("bills", 0.05, [], 5_000),
    ],
)
def test_a_series_of_rates_has_its_unit_settled_or_asked_for(name, rate, more, expected):
    YEAR[["time"]].assign(**{name: rate}).to_csv("rates.csv", index=False)
    typed = ("data.series=rates.csv", f"env.cash_rate={name}", *more)
    if isinstance(expected, str):
        with pytest.raises(tt.UserError, match=expected):
            gain(0, *typed)
    else:
        assert gain(0, *typed) == pytest.approx(expected)


@pytest.mark.parametrize("typed", ["env.cash_rate=5", "env.fee=0.1", "env.funding_rate=0.01"])
def test_a_number_that_looks_like_a_percentage_is_refused(cli, typed):
    YEAR.to_csv("p.csv", index=False)
    command = ("backtest", "strategy=cash", "data.path=p.csv", typed)
    assert "env.check_rates=false" in cli(*command, status=2)
    cli(*command, "env.check_rates=false")


def test_a_unit_without_a_series_is_refused():
    with pytest.raises(tt.UserError, match=r"env\.rate_unit is that of a series"):
        gain(0, "env.cash_rate=0.05", "env.rate_unit=percent")


@pytest.mark.parametrize(
    ("more", "is_refused"),
    [([], True), (["env.futures=true", "env.lot_size=1"], True), (["env.futures=true"], False)],
)
def test_two_currencies_are_refused_but_for_fractional_futures(more, is_refused):
    Path("info.csv").write_text("asset,currency\nA,USD\nB,JPY\n")
    typed, table = ("data.info=info.csv", *more), frame({"A": [10, 11], "B": [900, 900]})
    if is_refused:
        with pytest.raises(tt.UserError, match=r"A is in USD and B is in JPY.*data\.assets"):
            gain(0.5, *typed, table=table)
        typed += ("data.assets=[A]",)
    assert gain(0.5, *typed, table=table) == pytest.approx(5000)


def test_no_orders_are_given_in_two_currencies(cli):
    table = frame({"A": [10.0] * 30, "B": [900.0] * 30})
    table.assign(currency=["USD"] * 30 + ["JPY"] * 30).to_csv("p.csv", index=False)
    cli("train", "strategy=equal_weight", "data.path=p.csv", "env.futures=true", "out=run")
    assert "data.fx=FILE" in cli("orders", "run=run", status=2)


def test_the_default_keeps_the_policy_that_was_trained(tiny_run):
    assert tt.compose().selection == "best" and tiny_run.info["speeds"] == [1.0]


def test_a_run_as_a_baseline_pays_every_cost_of_the_agent(cli):
    own_limits = {"cash", "holdings", "short", "leverage", "maintenance_margin", "futures"}
    own_limits |= {"lot_size", "multiplier", "min_trade", "no_trade_band", "check_rates"}
    own_limits |= {"order_type", "limit_offset", "tick_size", "currency"}  # the bars have the last
    assert {each.name for each in fields(AccountConfig)} == own_limits | {
        name for name, its in SETTINGS.items() if its.is_market
    }
    table = frame({"A": [10.0] * 40, "B": [10.0] * 34 + [np.nan] * 6})
    table.to_csv("p.csv", index=False)
    cli("train", "strategy=buy_and_hold", "data.path=p.csv", "out=run")
    costs = ("env.funding_rate=0.001", "env.funding_hours=1", "env.delist_haircut=0.5")
    equity = tt.backtest("run", "baselines=[run]", *costs, "env.delist_after=3").equity
    assert equity["run"].tolist() == pytest.approx(equity["agent"].tolist())
    assert equity["agent"].iloc[-1] < 75_000


@pytest.mark.parametrize(
    "typed", ["members=1000000000", "env.decide_every=1000000000M", "env.max_gap=99999999999d"]
)
def test_an_absurd_size_is_refused(cli, typed):
    assert typed.partition("=")[0] in cli("train", *TINY, typed, status=2)


@pytest.mark.parametrize("calendar", [None, "XSAU"])
def test_a_market_that_opens_on_sunday_decides_on_thursday(calendar):
    times = pd.bdate_range("2024-01-07", periods=20, freq="C", weekmask="Sun Mon Tue Wed Thu")
    table = frame(10.0 + np.arange(20), times=times)
    typed = ("env.decide_every=1w", f"data.calendar={calendar or 'null'}", "audit=false")
    trades = tt.backtest(lambda bars: bars["close"] * 0 + 0.45, *typed, bars=table).trades
    assert trades["time"].dt.day_name().tolist() == ["Monday", "Sunday", "Sunday", "Sunday"]


def test_a_new_monthly_account_trades_at_once_and_only_once(cli):
    table = frame(10.0 + np.arange(30), start="2021-01-04", freq="B")  # to 12 February
    table[:26].to_csv("p.csv", index=False)
    cli("train", "strategy=equal_weight", "data.path=p.csv", "env.decide_every=1M", "out=run")
    assert tt.orders("run")["target_weight"].tolist() == [1]
    Path("held.csv").write_text("asset,quantity\nA,5\ncash,1000\n")
    assert tt.orders("run", "holdings=held.csv", allow_stale=True)["quantity"].tolist() == [0]
    for rows in 26, 27, 28, 30:
        table[:rows].to_csv("p.csv", index=False)
        account = tt.paper("run", "paper.db")
        assert bool(account.orders["quantity"].any()) == (rows == 26)
    assert account.result.trades["time"].tolist() == [table["time"][26]]


@pytest.mark.parametrize("every", ["1M", "1"])
def test_weights_at_a_months_end_without_a_bar_are_traded_after_its_last_bar(every):
    def monthly(bars):  # 31 January and 28 February 2021 are Sundays
        return bars["close"].resample("ME").last() * 0 + 0.45

    table = frame(10.0 + np.arange(50), start="2021-01-04", freq="B")
    result = tt.backtest(monthly, f"env.decide_every={every}", bars=table)
    assert result.trades["time"].astype(str).tolist() == ["2021-02-01", "2021-03-01"]
    assert result.verdict.withheld is None


def test_weights_on_a_holiday_wait_for_the_next_bar():
    def dated(bars):
        return pd.DataFrame({"A": [0.0, 0.5]}, pd.to_datetime(["2021-01-04", "2021-01-06"]))

    table = frame([10.0] * 5, freq="B").drop(index=2)
    trades = tt.backtest(dated, "audit=false", bars=table).trades
    assert trades["time"].astype(str).tolist() == ["2021-01-08"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ([], "at its limit of env.leverage=1"),
        (["env.leverage=9", "env.max_weight=0.3"], "env.max_weight"),
        (["env.leverage=9"], None),
    ],
)
def test_a_volatility_target_is_met_or_explained(more, said):
    typed = ("env.target_volatility=0.15", "env.fee=0", "audit=false", "out=o", *more)
    table = random_frame(bars=400, volatility=0.005, freq="B")  # 5% a year in equal weights
    result = tt.backtest(lambda bars: bars["close"] * 0 + 0.1, *typed, bars=table)
    notes = [
        each
        for each in json.loads(Path("o/verdict.json").read_text())["warnings"]
        if "vola" in each
    ]
    if said:
        assert len(notes) == 1 and said in notes[0]
    else:
        assert not notes and result.metrics["volatility"]["agent"] == pytest.approx(0.15, rel=0.1)


def test_a_volatility_target_says_that_a_rule_trades_too_seldom():
    moves = np.random.default_rng(0).normal(0, np.repeat([0.004, 0.012], 100))
    bars = bars_of(100 * np.exp(moves.cumsum()), freq="B")
    typed = ("env.target_volatility=0.05", "audit=false")
    result = tt.backtest(lambda bars: bars["close"][60:61] * 0 + 0.1, *typed, bars=bars)
    assert "scaled only when it trades" in str(result.verdict)
