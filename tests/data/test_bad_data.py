"""Bad vendor data never becomes profit. The prices in `tests/cases` are made up."""

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import ROOT, SHARED, bars_of, frame, needs_shared, random_frame, trade
from trl_trading.data.quality import find_suspects
from trl_trading.evaluation import evaluate
from trl_trading.experiment import migrations
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_bars
from trl_trading.live.brokers.exports import read_holdings

CASES = ROOT / "tests" / "cases"


def load(name, **options):
    return tt.load_bars(CASES / name, **options)


def replayed(cli, name, *overrides, data=None):
    """What it says, and the final equity of 1,000."""
    files = (f"data.path={data or CASES / f'{name}.csv'}", f"actions={CASES / name}.actions.csv")
    said = cli("backtest", *files, "env.cash=1000", "env.fee=0", *overrides, "out=result")
    return said, pd.read_csv("result/equity.csv")["agent"].iloc[-1]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("pence", [], 1000),
        ("pence", ["data.drop_suspects=false"], 100_000),
        ("pence", ["data.drop_suspects=true"], 1000),
        ("reverse_split", [], 1000),
        ("suspended", [], 1000),
        ("stock_with_coin", [], 800),
    ],
)
def test_only_what_is_called_real_makes_a_profit(cli, name, overrides, expected):
    assert replayed(cli, name, *overrides)[1] == pytest.approx(expected)


def split_at(row, ratio, seed=0):
    table = random_frame(seed, bars=100, assets=1, volatility=0.01).assign(volume=1000.0)
    table.loc[row:, ["open", "high", "low", "close"]] *= ratio
    table.loc[row:, "volume"] /= ratio
    return table.assign(adj_close=table["close"])


@pytest.mark.parametrize("ratio", [1 / 35, 1 / 2, 2 / 3, 1.7, 3, 13, 20])
def test_a_missed_split_is_refused_whatever_its_ratio_and_can_be_dropped(ratio):
    table = split_at(50, ratio)
    with pytest.raises(tt.UserError, match=r"A \(.* at 2021-02-23\)"):
        tt.load_bars(table)
    close = tt.load_bars(table, drop_suspects=True)["close"]["A"]
    assert np.isnan(close.iloc[50]) and close.dropna().pct_change().abs().max() < 0.05


def test_a_splits_column_changes_nothing_where_the_prices_are_adjusted_already(caplog):
    table = split_at(50, 1).assign(splits=[2.0 * (row == 50) for row in range(100)])
    assert tt.load_bars(table)["close"]["A"].tolist() == table["close"].tolist()
    assert not caplog.text


def test_a_crash_with_heavy_trading_or_of_the_whole_market_is_not_suspect():
    news = split_at(50, 0.45)
    news.loc[50, "volume"] = 20_000
    market = random_frame(bars=100, assets=4, volatility=0.01).drop(columns="volume")
    market.loc[market["time"] >= "2021-02-23", ["open", "high", "low", "close"]] *= 0.5
    assert [find_suspects(tt.load_bars(each)) for each in (news, market)] == [[], []]


def test_a_bad_open_is_never_filled_at():
    table = split_at(0, 1)
    table.loc[50, ["open", "low"]] /= 10
    bars = tt.load_bars(table)
    assert np.isnan(bars.array("open")[50, 0]) and bars.priced.all()
    assert trade(bars, [0.0] * 49 + [1.0]).trades["price"].tolist() == [table["close"][50]]


def test_an_edge_that_rests_on_suspect_bars_is_none(cli):
    # A quote that is 40% too low every 25 bars, and an account that buys just those.
    close = 100 * np.random.default_rng(0).normal(1, 0.005, 500).cumprod()
    is_glitch = np.arange(500) % 25 == 12
    table = frame(close * (1 - 0.4 * is_glitch))
    assert trade(tt.load_bars(table), is_glitch[1:] * 1.0).metrics["total_return"]["agent"] == 0
    result = trade(tt.load_bars(table, drop_suspects=False), is_glitch[1:] * 1.0)
    assert result.metrics["total_return"]["agent"] > 500  # 40% of equity, 20 times
    assert result.verdict.verdict == "no_evidence" and "rests on suspect" in result.verdict.sentence


def test_a_file_without_any_volume_still_trades():
    assert len(trade(bars_of([10, 10, 11], volume=[0, 0, 0]), [1.0]).trades) == 1


def test_a_stock_beside_a_coin_outlasts_a_long_weekend_of_short_bars_but_not_a_delisting():
    times = pd.date_range("2024-05-20", "2024-06-12", freq="30min")
    is_open = times.hour.isin(range(14, 20)) & (times.day_of_week < 5) & (times < "2024-05-30")
    is_open &= times.normalize() != "2024-05-27"
    stock = np.where(is_open, np.where(times < "2024-05-28", 50, 40), np.nan)
    bars = bars_of({"COIN": np.full(len(times), 100), "STOCK": stock}, times=times)
    trades = trade(bars, [None] * 30 + [[0, 1]], decide_every=1).trades
    assert trades[["price", "reason"]].to_numpy().tolist() == [[50, "order"], [40, "delisted"]]


def test_epochs_in_two_units():
    expected = pd.date_range("2024-12-31 22:00", periods=4, freq="h")
    assert load("mixed_epochs.csv").times.tolist() == expected.tolist()


def test_crsp():
    assert load("crsp_one_stock.csv").array("close")[-1].tolist() == [20.80]
    panel = load("crsp_panel.csv")
    assert panel.assets == ("99901", "99902") and panel["close"]["99901"].tolist() == [
        20,
        19.75,
        20,
    ]


@pytest.mark.parametrize("dropped", [["PERMNO"], ["PERMNO", "TICKER"]])
def test_columns_that_are_not_all_prices_are_not_taken_for_assets(dropped):
    table = pd.read_csv(CASES / "crsp_one_stock.csv").drop(columns=dropped)
    with pytest.raises(tt.UserError, match="no close column"):
        tt.load_bars(table.rename(columns={"PRC": "PX", "VOL": "TRD"}))


def test_a_period_is_annualised_by_its_own_bars():
    days = pd.date_range("2020-01-01", "2021-12-31")
    days = days[(days.year == 2020) | (days.day_of_week < 5)]
    bars = bars_of(np.ones(len(days)), times=days)
    config = tt.compose(
        "data.valid_start=2020-07-01", "data.test_start=2021-01-01", "~transforms.indicators"
    )

    def idle(step):
        return step.set("action", 0 * step["position"])

    periods = (tt.make_env(config, name, bars=bars) for name in ("valid", "test"))
    assert [evaluate(idle, env).bars_per_year for env in periods] == [365, 252]


def test_a_live_row_is_merged_into_its_bar():
    last = load("live_row.csv").to_frame().iloc[-1]
    assert last.tolist() == [pd.Timestamp("2024-06-03"), "live_row", 54, 57, 53, 56, 510_000]


def test_names_that_differ_in_case_are_one_asset_unless_they_overlap():
    assert load("ticker_case.csv")["close"].to_dict("list") == {"AAA": [10.0, 10.2, 10.1]}
    assert bars_of({"BCpC": [1, 2], "BCPC": [3, 4]}).assets == ("BCPC", "BCpC")


def test_zero_opens_are_missing(caplog):
    assert load("zero_open.csv")["open"].iloc[:, 0].isna().tolist() == [True] * 3 + [False] * 2
    assert caplog.messages == ["Zero is read as missing in 3 of the opens."]


def test_only_the_selected_rows_are_checked():
    assert len(load("negative_oil.csv", start="2020-04-21")) == 3
    assert tt.load_bars(frame({"A": [1, 2], "B": [-1, "?"]}), assets=["A"]).assets == ("A",)
    with pytest.raises(tt.UserError, match="is -30"):
        load("negative_oil.csv")


@pytest.mark.parametrize("name", ["returns_daily.csv", "returns_monthly.csv"])
def test_returns_load_once_they_are_called_that(name):
    with pytest.raises(tt.UserError, match=r"data\.values"):
        load(name)
    food = load(name, values="percent")["close"]["Food"]
    assert food.tolist() == pytest.approx([101.2, 101.2 * 0.995, 101.2 * 0.995 * 1.0075])


def test_returns_in_a_long_file_and_in_the_wrong_unit():
    close = load("crsp_panel.csv", values="returns")["close"]
    assert close["99902"].dropna().tolist() == pytest.approx([101, 100])
    with pytest.raises(tt.UserError, match=r"data\.values=percent"):
        load("returns_monthly.csv", values="returns")


def test_json_candles(tmp_path):
    bars = load("candles.json")
    assert bars.bar_size == pd.Timedelta("5min")
    assert bars.to_frame().iloc[-1, 2:].tolist() == [10.2, 10.2, 10.0, 10.05, 120.25]
    bars.to_frame().to_json(tmp_path / "records.json", orient="records", date_format="iso")
    assert tt.load_bars(tmp_path / "records.json").fingerprint() == bars.fingerprint()
    (tmp_path / "other.json").write_text('{"result": {"a": [1]}}')
    with pytest.raises(tt.UserError, match="list of candles"):
        tt.load_bars(tmp_path / "other.json")


def test_holdings_in_full_width_digits():
    held = read_holdings(CASES / "holdings_fullwidth.csv", bars_of({"AAPL": [1, 2]}), short=False)
    assert held == (1000, {"AAPL": 12})


@pytest.mark.parametrize("shape", ["wide", "long"])
def test_a_field_for_each_file(cli, shape):
    table = random_frame(bars=30)
    table[["time", "asset", "close"]].to_csv("close.csv", index=False)
    for name in "open", "extra":
        long = table[["time", "asset", name]].set_index(["time", "asset"])
        (long if shape == "long" else long[name].unstack()).to_csv(f"{name}.csv")
    fields = ("data.fields.open=open.csv", "data.fields.extra=extra.csv")
    cli("data", "data.path=close.csv", *fields, "out=whole.parquet")
    found, expected = tt.load_bars("whole.parquet"), tt.load_bars(table)
    for name in "open", "extra":
        pd.testing.assert_frame_equal(found[name], expected[name])


def test_funding_is_charged_before_it_is_paid_and_shown_after(tmp_path):
    # 1% is paid at 16:00 for the eight hours before: 10 on a holding of 1,000.
    paid = pd.DataFrame(
        {"A": [0, 0.01, 0]}, pd.date_range("2021-01-04 08:00", periods=3, freq="8h")
    )
    paid.to_csv(tmp_path / "paid.csv", index_label="time")
    bars = tt.load_bars(frame([100] * 30, freq="h"), fields={"funding": tmp_path / "paid.csv"})
    equity = trade(bars, [], cash=0, holdings={"A": 10}, funding_rate="funding").equity["agent"]
    by_close = equity.set_axis(bars.closed_at)
    closes = ["2021-01-04 08:00", "2021-01-04 16:00", "2021-01-05 06:00"]
    assert by_close[closes].tolist() == pytest.approx([1000, 990, 990])
    assert not (bars.array("funding")[bars.closed_at < "2021-01-04 16:00"] > 0).any()


@needs_shared
def test_the_dow_30_has_no_suspect_bar():
    assert find_suspects(tt.load_bars(SHARED / "full" / "dow30.csv.gz")) == []


@pytest.mark.slow
@needs_shared
def test_the_sp_500_loads_from_its_two_files():
    close, opening = (SHARED / f"markets/sp500_pit_2013_2018_{n}.csv.gz" for n in ("close", "open"))
    bars = tt.load_bars(close, fields={"open": opening}, drop_suspects=False)
    expected = pd.read_csv(opening, index_col="date", parse_dates=True).dropna(axis=1, how="all")
    assert np.nansum(bars.array("open")) == pytest.approx(expected.sum().sum())


@pytest.mark.slow
@needs_shared
def test_the_funding_of_perpetuals_is_the_sum_of_their_payments():
    prices, rates = (SHARED / f"markets/crypto_binance_{n}.csv.gz" for n in ("perp_1h", "funding"))
    bars = tt.load_bars(
        prices, start="2021-01-31 23:00", end="2021-02-28", fields={"funding": rates}
    )
    units = 1 / bars["close"].iloc[0]
    terms = {"cash": 10, "holdings": units.to_dict(), "funding_rate": "funding"}
    equity = trade(bars, [], **terms).equity["agent"]
    values = (bars["close"] * units).set_axis(bars.closed_at)
    paid = 10 + values.iloc[-1].sum() - equity.iloc[-1]
    funding = pd.read_csv(rates, index_col="date", parse_dates=True).loc["2021-02-01 08:00":]
    # Each hour pays an eighth of the next payment's rate, on the value at its start.
    hourly = funding.reindex(values.index[1:], method="bfill") / 8
    assert paid == pytest.approx((hourly * values.shift()).sum().sum(), rel=1e-6)
    assert paid == pytest.approx((funding * values).sum().sum(), rel=0.02)


def test_a_value_under_no_heading_is_refused_in_holdings(tmp_path):
    (tmp_path / "held.csv").write_text("asset,quantity,\nA,1,200\ncash,10,000\n")
    with pytest.raises(tt.UserError, match="under no heading"):
        read_holdings(tmp_path / "held.csv", bars_of([1, 2]), short=False)


def test_a_stored_config_without_the_key_reads_its_data_unrepaired():
    config = Config.of(tt.compose(f"data.path={CASES / 'live_row.csv'}", "~data.repair"))
    stored = Config(**migrations.config({k: v for k, v in vars(config).items() if k != "task"}))
    assert [len(make_bars(each)) for each in (config, stored)] == [5, 6]


def test_a_live_row_on_the_last_bars_own_day():
    times = [*pd.date_range("2021-01-04", periods=5), pd.Timestamp("2021-01-08 21:30")]
    bars = bars_of([10, 10, 10, 10, 10, 11], times=times)
    assert bars["close"]["A"].to_dict() == dict(zip(times[:5], [10, 10, 10, 10, 11], strict=True))


@pytest.mark.parametrize(
    ("given", "row", "move", "left"), [(0.5, 51, 0.6, 0.6), (1.1, 50, 1 / 1.1, 1)]
)
def test_a_splits_column_repairs_only_the_move_that_it_names(given, row, move, left):
    table = split_at(row, move).assign(splits=[given * (each == 50) for each in range(100)])
    close = tt.load_bars(table, drop_suspects=False)["close"]["A"]
    assert close.iloc[row] / close.iloc[row - 1] == pytest.approx(left, abs=0.03)


def test_dropping_a_jump_is_a_note_and_spares_a_real_collapse(caplog):
    table = split_at(50, 0.15)
    assert tt.load_bars(table, drop_suspects=True).warnings == ()
    assert "Taken for splits, by data.drop_suspects: A (-85% at 2021-02-23)" in caplog.text
    table.loc[50, "volume"] = 200_000
    assert tt.load_bars(table, drop_suspects=True)["close"]["A"].pct_change().min() < -0.8


def test_a_glitch_in_all_assets_at_once_is_suspect():
    table = random_frame(bars=100, assets=2, volatility=0.01)[["time", "asset", "close"]]
    table.loc[table["time"] == "2021-02-23", "close"] *= 0.6
    assert np.flatnonzero(~tt.load_bars(table).priced.any(1)).tolist() == [50]


def test_a_halt_may_repeat_the_whole_bar_before():
    bars = bars_of([10, 10, 10, 11], open=[9.9, 9.9, 9.9, 11], volume=[5, 0, 0, 5])
    assert trade(bars, [1.0, 1.0]).trades.empty


def test_prices_are_not_taken_for_returns():
    with pytest.raises(tt.UserError, match=r"drop data\.values=returns"):
        load("pence.csv", values="returns")


def test_funding_follows_a_change_of_its_interval(tmp_path):
    # Three payments of 0.1% on 1,000, after 8, 4 and 4 hours, and then one of nothing.
    times = pd.Timestamp("2021-01-04") + pd.to_timedelta([1, 9, 13, 17, 21], "h")
    pd.DataFrame({"time": times, "A": [0, 1e-3, 1e-3, 1e-3, 0]}).to_csv(
        tmp_path / "f.csv", index=False
    )
    bars = tt.load_bars(frame([100] * 24, freq="h"), fields={"funding": tmp_path / "f.csv"})
    equity = trade(bars, [], cash=0, holdings={"A": 10}, funding_rate="funding").equity["agent"]
    assert equity.iloc[-1] == pytest.approx(997)
