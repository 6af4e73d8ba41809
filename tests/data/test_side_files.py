"""Files beside the prices take effect on the right assets and dates, or are refused."""

import re

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import SHARED, frame, needs_shared
from trl_trading.data.readers.series import factor_returns, read_factors

DAYS = pd.bdate_range("2021-01-04", periods=100, name="date")


def flat(*assets, times=DAYS, value=10.0):
    return pd.DataFrame(value, times, list(assets))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="side.csv"):
        (path := tmp_path / name).write_text(
            content if isinstance(content, str) else content.to_csv()
        )
        return str(path)

    return save


@pytest.mark.parametrize("name", ["BRK.B", "brk/b", "BRK B", "BRKB", "BRK/B US Equity"])
def test_every_side_file_finds_an_asset_under_another_spelling(saved, name):
    bars = tt.load_bars(
        flat("AAA", "BRK-B"),
        universe=saved(f"asset,start,end\nAAA,2020-01-01,\n{name},2021-01-06,\n", "u.csv"),
        info=saved(f"asset,cost\naaa,1\n{name},2\n", "i.csv"),
        fields={"carry": saved(flat("AAA").assign(**{name: 0.5}))},
    )
    assert bars.members[:4, 1].tolist() == [False, False, True, True]
    assert bars.info["cost"].tolist() == [1, 2]
    assert bars.array("carry")[-1].tolist() == [10, 0.5]


def test_a_share_class_in_the_universe_is_traded(cli, saved):
    # Half of the account is in a stock that gains 20%.
    flat("AAA").assign(**{"BRK-B": np.where(DAYS[50] > DAYS, 10, 12)}).to_csv("p.csv")
    universe = saved("asset,start,end\nAAA,2020-01-01,\nBRK.B,2020-01-01,\n")
    data = ("data.path=p.csv", f"data.universe={universe}")
    cli("backtest", "strategy=equal_weight", *data, "env.fee=0", "env.cash=100", "out=r")
    assert pd.read_csv("r/equity.csv")["agent"].iloc[-1] == pytest.approx(110)


@pytest.mark.parametrize("name", ["IBM.US", "NYSE:IBM"])
@pytest.mark.parametrize("key", ["info", "universe"])
def test_a_near_miss_is_refused_with_both_spellings(saved, key, name):
    path = saved(f"asset,start,end\nAAA,2020-01-01,\n{name},2020-01-01,\n")
    with pytest.raises(tt.UserError, match=f"has '{name}', .* 'IBM'"):
        tt.load_bars(flat("AAA", "IBM"), **{key: path})


def test_a_field_may_lack_an_asset_only_if_no_name_is_left_over(saved):
    prices = flat("AAA", "GOLD")
    with pytest.raises(tt.UserError, match=r"has 'GC', .* 'GOLD'.* with empty values"):
        tt.load_bars(prices, fields={"carry": saved(flat("AAA", "GC"))})
    for field in flat("AAA"), flat("AAA", "GC").assign(GOLD=np.nan):
        carry = tt.load_bars(prices, fields={"carry": saved(field)})["carry"]
        assert carry.count().tolist() == [100, 0]


@pytest.mark.parametrize("key", ["series", "fields.carry", "fields.open", "fields.unadjusted"])
def test_a_file_that_ends_early_is_refused_with_an_end_that_works(cli, saved, key):
    flat("AAA", "BBB").to_csv("p.csv")
    data = ("data.path=p.csv", f"data.{key}={saved(flat('AAA', 'BBB')[:50])}")
    said = cli("data", *data, status=2)
    assert "ends at 2021-03-12" in said and "data.end=2021-03-12." in said
    assert "50 bars" in cli("data", *data, "data.end=2021-03-12")


def test_late_starts_gaps_and_slow_series_are_kept(saved):
    field = flat("AAA", "BBB")
    field.iloc[:30, 0] = field.iloc[50:70, 1] = np.nan
    rate = flat("rate", times=DAYS[[0, 10, 60]], value=0.05)
    bars = tt.load_bars(
        flat("AAA", "BBB"), fields={"x": saved(field[:-2])}, series=saved(rate, "r.csv")
    )
    assert bars.array("x")[-1].tolist() == [10, 10] and bars.unlagged("rate")[-1, 0] == 0.05


def test_funding_that_ends_early_for_one_asset_is_refused(saved):
    hours = pd.date_range("2021-01-04", periods=120, freq="h", name="time")
    funding = flat("AAA", "BBB", times=hours[::8], value=1e-4)
    funding.iloc[7:, 1] = np.nan
    options = {"fields": {"funding": saved(funding)}}
    with pytest.raises(tt.UserError, match=r"ends at 2021-01-06 for BBB.* data\.end=2021-01-06"):
        tt.load_bars(flat("AAA", "BBB", times=hours), **options)
    assert (
        len(tt.load_bars(flat("AAA", "BBB", times=hours), end="2021-01-06 00:00", **options)) == 49
    )


def test_weeks_dated_by_their_ends_cannot_see_a_series_from_after_them(saved):
    weeks, series = flat("AAA", times=DAYS[4::5]), saved(pd.DataFrame({"day": range(100)}, DAYS))
    with pytest.raises(tt.UserError, match=r"data\.stamp=end"):
        tt.load_bars(weeks, series=series, stamp="start")
    assert tt.load_bars(weeks, series=series).array("day")[:2, 0].tolist() == [4, 9]


def test_labels_that_differ_in_case_or_spacing_are_one_group(saved):
    info = saved("asset,sector\nA,Real Estate\nB,REAL  ESTATE\nC,realestate\nD,Tech\nE,\n")
    sectors = tt.load_bars(flat(*"ABCDE"), info=info).info["sector"]
    assert sectors.fillna("").tolist() == ["Real Estate"] * 3 + ["Tech", ""]


def test_the_date_format_and_the_decimal_mark_reach_the_file_that_needs_them(cli, saved):
    flat("AAA", value=1.125).to_csv("p.csv")
    universe = saved("asset,start,end\nAAA,01/02/2021,01/03/2021\n", "u.csv")
    info = saved("asset\tcost\nAAA\t1,250\n")
    data = ("data.path=p.csv", f"data.universe={universe}")
    assert "data.date_format=%d/%m/%Y" in cli("data", *data, status=2)
    cli("data", *data, "data.date_format=%d/%m/%Y")
    bars = tt.load_bars("p.csv", universe=universe, info=info, date_format="%d/%m/%Y", decimal=",")
    assert list(bars.times[bars.members[:, 0]][[0, -1]].strftime("%m-%d")) == ["02-01", "02-26"]
    assert (bars.info["cost"].item(), bars.array("close")[0, 0]) == (1.25, 1.125)
    settled = saved("asset,start,end\nAAA,01/02/2021,\nZZZ,01/01/2020,25/03/2021\n")
    assert tt.load_bars("p.csv", universe=settled).members.argmax() == 20


def test_calm_assets_side_by_side_are_not_taken_for_a_bar():
    noise = np.random.default_rng(0).normal(0, 0.05, (100, 4))
    table = flat("A0", "A1", "A2", "A3") + noise + [90, 92, 88, 91]
    np.testing.assert_array_equal(tt.load_bars(table).array("close"), table)


def test_databento_prices_are_billionths(saved):
    text = (
        "ts_event,rtype,publisher_id,instrument_id,open,high,low,close,volume,symbol\n"
        "1609160400000000000,33,1,5,3720250000000,3721000000000,3720000000000,3720500000000,57,ES\n"
        "1609160460000000000,33,1,5,9223372036854775807,3722000000000,3720000000000,"
        "3721750000000,13,ES\n"
    )
    bars = tt.load_bars(saved(text))
    assert bars["close"]["ES"].tolist() == [3720.5, 3721.75] and bars["open"]["ES"].count() == 1
    pretty = re.sub(r",(37\d\d)(\d{9})", r",\1.\2", text).replace("9223372036854775807", "")
    assert tt.load_bars(saved(pretty)).fingerprint() == bars.fingerprint()


def test_the_unadjusted_field_gives_the_traded_prices(saved):
    traded = flat("AAA", value=40.0).mask((DAYS[50] <= DAYS)[:, None], 20.0).drop(DAYS[10])
    with pytest.raises(tt.UserError, match="has no price of BBB"):
        tt.load_bars(flat("AAA", "BBB"), fields={"unadjusted": saved(traded)})
    bars = tt.load_bars(flat("AAA", "BBB"), fields={"unadjusted": saved(traded.assign(BBB=10.0))})
    assert bars.adjustment[[0, 10, 50]].tolist() == [[0.25, 1], [0.25, 1], [0.5, 1]]
    assert (bars.array("close") == 10).all()


@pytest.mark.parametrize(
    ("close", "adjusted"),
    [([25] * 6, [20] * 6), ([100] * 3 + [25] * 3, [20] * 6), ([100] * 3 + [25] * 3, None)],
    ids=["yahoo", "raw and adjusted", "raw"],
)
def test_listed_splits_give_the_traded_prices_however_the_vendor_adjusts(close, adjusted):
    table = frame(close, **{"Stock Splits": [0, 0, 0, 4, 0, 0]})
    table = table.assign(adj_close=adjusted) if adjusted else table
    whole = tt.load_bars(table)
    for bars in whole, tt.load_bars(whole.to_stored_frame()), tt.load_bars(table, end="2021-01-05"):
        traded = (bars.array("close") / bars.adjustment)[:, 0]
        assert traded.tolist() == pytest.approx(([100] * 3 + [25] * 3)[: len(bars)])


FACTORS = pd.DataFrame(
    {"Mkt-RF": [0.01, -0.005] * 50, "SMB": [-0.002, 0.003] * 50, "RF": 0.0}, DAYS
)


def in_frenchs_layout(table, dates):
    rows = (100 * table).to_csv(date_format=dates, float_format="%8.2f", index_label="")
    return f"This file was created using the 202312 CRSP database.\nA note, too.\n\n{rows}\n"


def test_factors_load_as_fractions_and_in_percent(saved):
    french = in_frenchs_layout(FACTORS, "%Y%m%d") + "Copyright 2023 Kenneth R. French\n"
    for content in FACTORS, 100 * FACTORS, french:
        np.testing.assert_allclose(read_factors(saved(content)), FACTORS[["Mkt-RF", "SMB"]])
    for unclear in 15 * FACTORS, FACTORS * [100, 1, 1], FACTORS + 50:
        with pytest.raises(tt.UserError, match="percent sign"):
            read_factors(saved(unclear))


def test_monthly_factors_meet_the_bars_of_their_months(saved):
    months = FACTORS[:24].set_axis(pd.date_range("2021-01-01", periods=24, freq="MS"))
    years = " Annual Factors: January-December \n,Mkt-RF,SMB,RF\n  2021, 23.56, -3.89, 0.04\n"
    returns = read_factors(saved(in_frenchs_layout(months, "%Y%m") + years))
    bars = tt.load_bars(flat("AAA", times=pd.date_range("2021-01-01", periods=24, freq="BME")))
    found = factor_returns(returns, bars, slice(0, 24), "f.csv")
    np.testing.assert_allclose(found["Mkt-RF"], months["Mkt-RF"][1:])


def test_factors_may_lack_only_holidays(cli, saved):
    bars, rows = tt.load_bars(flat("AAA")), slice(0, 100)
    found = factor_returns(FACTORS.drop(DAYS[40]), bars, rows, "f.csv")["Mkt-RF"]
    assert found[DAYS[39:42]].tolist() == pytest.approx([-0.005, 0, -0.005])
    with pytest.raises(tt.UserError, match="lacks Mkt-RF for 6 bars, such as 2021-03-01"):
        factor_returns(FACTORS.drop(DAYS[40:46]), bars, rows, "f.csv")
    flat("AAA").to_csv("p.csv")
    command = ("backtest", "strategy=buy_and_hold", "data.path=p.csv")
    command += (f"benchmark=[{saved(FACTORS[:-1])}]",)
    said = cli(*command, status=2)
    assert "ends at 2021-05-20" in said and "data.end=2021-05-20." in said
    cli(*command, "data.end=2021-05-20")


@pytest.mark.slow
@needs_shared
def test_the_futures_load_with_their_carry_and_facts(caplog):
    path, carry = (SHARED / f"markets/{name}.csv.gz" for name in ("futures", "futures_carry"))
    bars = tt.load_bars(path, fields={"carry": carry}, info=SHARED / "markets/futures_assets.csv")
    assert (bars["carry"].count() > 0).all() and not caplog.text
