"""Accounts in several currencies, and contracts at their real size, against pandas."""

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
    files(currency="GBp")
    save((100 * YEN).to_frame("GBP"), "fx.csv")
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
