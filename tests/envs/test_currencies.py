"""Accounts in several currencies, and contracts at their real size, against pandas."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt

TIMES = pd.bdate_range("2021-01-04", periods=80)
MOVES = np.random.default_rng(0).normal(0, 0.01, (80, 3)).cumsum(0)
PRICES = pd.DataFrame(np.exp(MOVES[:, :2]) * [4000, 28000], TIMES, ["ES", "NK"]).round(2)
YEN = pd.Series(0.009 * np.exp(MOVES[:, 2]), TIMES).round(7)
RATES = pd.DataFrame({"ES": 1.0, "NK": YEN})
FIRST, WEIGHTS = 40, pd.Series({"ES": 0.5, "NK": 0.4})
RULE = "strategy=fixed strategy.weights={ES:0.5,NK:0.4} env.fill=close env.cash=3000000"
FILES = f"data.path=p.csv data.info=info.csv data.test_start={TIMES[FIRST].date()} env.fee=0.0005"
COMMON = f"backtest {RULE} {FILES} env.lot_size=1 env.no_trade_band=0 out=out".split()


def save(table, name):
    table.to_csv(name, index_label="date")


def files(multipliers=(1, 1), prices=PRICES, currency="JPY"):
    save(prices, "p.csv"), save(YEN.to_frame("JPY"), "fx.csv")
    info = pd.DataFrame({"currency": ["USD", currency], "multiplier": multipliers}, ["ES", "NK"])
    info.to_csv("info.csv", index_label="asset")


def by_hand(sizes, profit):
    """Return the equity at each close, before its trades, and the contracts that were traded."""
    equity, held, track, trades = 3e6, 0 * WEIGHTS, [], []
    for row in range(FIRST, 79):
        track.append(equity)
        change = (WEIGHTS * equity / sizes.iloc[row]).round() - held
        held += change
        equity += held @ profit.iloc[row + 1] - 0.0005 * change.abs() @ sizes.iloc[row]
        trades += change[change != 0].tolist()
    return [*track, equity], trades


def assert_agrees(sizes, profit):
    (equity, trades), found = by_hand(sizes, profit), tt.load_result("out")
    quantities = found.trades.sort_values(["time", "asset"])["quantity"]
    assert quantities.tolist() == pytest.approx(trades) and len(trades) > 5
    assert found.equity["agent"].tolist() == pytest.approx(equity, abs=0.005)


def test_a_futures_profit_is_converted_and_its_notional_value_is_not_exposed(cli):
    files((5, 100))
    cli(*COMMON, "data.fx=fx.csv", "env.futures=true")
    assert_agrees(PRICES * [5, 100] * RATES, PRICES.diff() * [5, 100] * RATES)


@pytest.mark.parametrize("heading", ["JPY", "JPYUSD", "USD/JPY", "JPY=X"])
@pytest.mark.slow_variants
def test_a_share_is_worth_its_price_times_the_rate(cli, heading):
    files()
    save((YEN if heading in ("JPY", "JPYUSD") else 1 / YEN).to_frame(heading), "fx.csv")
    cli(*COMMON, "data.fx=fx.csv")
    assert_agrees(PRICES * RATES, (PRICES * RATES).diff())


def test_pence_are_hundredths_of_a_pound(cli):
    files(prices=PRICES / [1, 2], currency="GBp")
    save((200 * YEN).to_frame("GBP"), "fx.csv")
    cli(*COMMON, "data.fx=fx.csv")
    assert_agrees(PRICES * RATES, (PRICES * RATES).diff())


def test_back_adjusted_prices_below_zero_give_the_contracts_profit(cli):
    rolled = PRICES - [4100, 100]
    traded = PRICES + np.arange(80)[:, None] // 25 * [30, 200]  # each roll goes to a dearer one
    files((5, 100), rolled)
    save(traded, "traded.csv")
    assert "data.fields.unadjusted" in cli(*COMMON, "data.fx=fx.csv", "env.futures=true", status=2)
    cli(*COMMON, "data.fx=fx.csv", "env.futures=true", "data.fields.unadjusted=traded.csv")
    assert_agrees(traded * [5, 100] * RATES, rolled.diff() * [5, 100] * RATES)


@pytest.mark.parametrize(
    ("rates", "more", "said"),
    [
        (None, "", "ES is in USD and NK is in JPY. Give exchange rates with data.fx=FILE"),
        ((1 / YEN).to_frame("JPY"), "data.fx=fx.csv", "upside down. Head that column USDJPY"),
        (YEN.mask(TIMES[-1] == TIMES, YEN / 100).to_frame("JPY"), "data.fx=fx.csv", "factor of"),
        (YEN.to_frame("CHF"), "data.fx=fx.csv", "has none of the assets' currencies"),
        (YEN.to_frame("JPY")[:50], "data.fx=fx.csv", "JPY in fx.csv ends at"),
        (YEN.to_frame("JPY"), "data.fx=fx.csv env.currency=JPY", "ES is in USD, and the account"),
    ],
)
def test_doubtful_rates_are_refused(cli, rates, more, said):
    files()
    if rates is not None:
        save(rates, "fx.csv")
    assert said in cli(*COMMON, *more.split(), status=2)


def test_a_spike_in_a_rate_or_a_traded_price_is_a_gap(cli):
    files()
    is_spike = TIMES[60] == TIMES
    save(YEN.mask(is_spike, 100 * YEN).to_frame("JPY"), "fx.csv")
    save(PRICES.mul(np.where(is_spike, 0.01, 1), axis=0), "traded.csv")
    cli(*COMMON, "data.fx=fx.csv", "data.fields.unadjusted=traded.csv")
    values = PRICES * RATES.mask(RATES.eq(YEN.iloc[60])).ffill()
    assert_agrees(values, values.diff())


def test_pairs_give_the_rates_for_an_account_in_either_currency(cli):
    files()
    save((1 / YEN).to_frame("USDJPY"), "fx.csv")
    cli(*COMMON, "data.fx=fx.csv", "env.currency=JPY")
    values = (PRICES * RATES).div(YEN, axis=0)
    equity = tt.load_result("out").equity["agent"].tolist()
    assert equity == pytest.approx(by_hand(values, values.diff())[0], abs=0.005)


@pytest.mark.slow
def test_orders_refuse_foreign_cash_and_traded_prices_that_are_late(cli):
    files()
    save(PRICES, "traded.csv"), save(PRICES[:-2], "late.csv")
    cli("train", *COMMON[1:], "data.fx=fx.csv", "data.fields.unadjusted=traded.csv")
    words = ("orders", "run=out", "holdings=held.csv", "allow_stale=true")
    Path("held.csv").write_text("asset,quantity,currency\ncash,1000000,JPY\n")
    assert "has cash in JPY. Write it as one row, in USD" in cli(*words, status=2)
    Path("held.csv").write_text("asset,quantity,currency\ncash,9000,USD\n")
    said = cli(*words, "data.fields.unadjusted=late.csv", status=2)
    assert "data.fields.unadjusted has no new value" in said
    assert "9,000.00 in cash" in cli(*words)


@pytest.mark.slow
def test_a_broker_account_stops_until_a_roll_is_listed(cli):
    def trade(row, *fills, status=0):
        save(PRICES[["ES"]][: row + 1], "p.csv"), save(traded[: row + 1], "traded.csv")
        Path("a.fills.csv").write_text("\n".join(["time,asset,quantity,price,fee", *fills]))
        words = "trade run=r account=a.db broker=manual allow_stale=true send=true"
        return cli(*words.split(), status=status)

    traded = PRICES[["ES"]].mul(np.where(TIMES[72] <= TIMES, 1.02, 1), axis=0)
    save(PRICES[["ES"]], "p.csv"), save(traded, "traded.csv")
    rule = "strategy=fixed strategy.weights={ES:0.5} env.futures=true env.lot_size=1 out=r"
    cli("train", *rule.split(), "data.path=p.csv", "data.fields.unadjusted=traded.csv")
    trade(70)
    held, old = pd.read_csv("a.orders.csv")["quantity"][0], PRICES["ES"]
    first = f"{TIMES[71].date()},ES,{held},{old.iloc[71]},0"
    trade(71, first)
    assert "ES has rolled since" in trade(72, first, status=2)
    day, price = TIMES[72].date(), old.iloc[72]
    said = trade(72, first, f"{day},ES,{-held},{price},0", f"{day},ES,{held},{1.02 * price},0")
    assert f"is worth {1e5 + held * (price - old.iloc[71]):,.2f}" in said
