"""Spikes, jumps, filled prices and mixed bar sizes are made gaps or refused."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import SHARED, frame, needs_shared
from trl_trading.data import Files
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_bars
from trl_trading.experiment.run_folder import keep_bars

DAYS = pd.bdate_range("2021-01-04", periods=300)
SPLIT = [10, 10, 10, 40, 40, 44, 44]  # a 1:4 reverse split, and then a gain of 10%


def walks(assets=3, times=DAYS, seed=0):
    moves = np.random.default_rng(seed).normal(0, 0.01, (len(times), assets))
    return pd.DataFrame(
        100 * np.exp(moves.cumsum(0)), times.rename("time"), list("ABCDEF")[:assets]
    )


def held(cli, *overrides, status=0):
    """What buy-and-hold makes of 100 on p.csv, or the refusal."""
    terms = ("strategy=buy_and_hold", "data.path=p.csv", "env.fee=0", "env.cash=100")
    said = cli("backtest", *terms, *overrides, "out=r", status=status)
    return said if status else pd.read_csv("r/equity.csv")["agent"].iloc[-1]


@pytest.mark.parametrize("name", ["AAA", "BRK.B", "BTC/USDT", "^GSPC", "EURUSD=X", "7203", "茅台"])
def test_either_answer_to_a_jump_can_be_pasted_into_a_shell(cli, name):
    frame({name: SPLIT}).to_csv("p.csv", index=False)
    said = cli("data", "data.path=p.csv", "out=clean.parquet", status=2)
    assert f"{name} (+300% at 2021-01-07)" in said
    for answer, first in zip(re.findall("'data.drop_suspects=.*?'", said), (40, 10), strict=True):
        cli("data", "data.path=p.csv", *shlex.split(answer), f"out={first}.parquet")
        assert pd.read_parquet(f"{first}.parquet")["close"].iloc[0] == pytest.approx(first)


@pytest.mark.parametrize(("answer", "equity"), [("true", 110), ("{A:false}", 440)])
def test_a_jump_stops_a_backtest_until_it_is_explained(cli, answer, equity):
    frame(SPLIT).to_csv("p.csv", index=False)
    assert "A (+300% at 2021-01-07)" in cli("data", "data.path=p.csv")
    assert "data.drop_suspects" in held(cli, status=2)
    assert held(cli, f"data.drop_suspects={answer}") == pytest.approx(equity)


def test_answers_go_by_asset_and_only_the_selection_counts():
    table = frame({"A": SPLIT, "B": SPLIT, "C": [5] * 7})
    bars = tt.load_bars(table, drop_suspects={"A": False, "default": True})
    assert bars.array("close")[0].tolist() == pytest.approx([10, 40, 5])
    assert bars.adjustment[0].tolist() == pytest.approx([1, 4, 1])
    with pytest.raises(tt.UserError, match=r"there: B \(.*\{A:false,B:true\}"):
        tt.load_bars(table, drop_suspects={"A": False})
    with pytest.raises(tt.UserError, match="names 'D', which the data lacks"):
        tt.load_bars(table, drop_suspects={"D": False})
    assert len(tt.load_bars(table, assets=["C"], drop_suspects={"A": True})) == 7
    assert len(tt.load_bars(table, start="2021-01-07")) == 4


def test_data_from_python_is_screened_unless_it_was_loaded_as_real():
    table = frame(SPLIT)
    for given in table, tt.load_bars(table, adjust=False):
        with pytest.raises(tt.UserError, match=r"data\.drop_suspects"):
            make_bars(Config.of(tt.compose()), given)
    real = tt.load_bars(table, drop_suspects=False)
    for source in Files(), Files(end="2022"):
        assert source.applied_to(real)["close"]["A"].tolist() == SPLIT


def test_a_jump_on_the_newest_bar_is_refused_as_such():
    with pytest.raises(tt.UserError, match="on the newest bar") as refusal:
        tt.load_bars(frame(SPLIT[:4]))
    assert refusal.value.is_newest and refusal.value.bars["close"]["A"].tolist() == SPLIT[:4]


@pytest.mark.parametrize("answer", [None, True, False])
def test_bars_with_a_spike_reload_unchanged_from_a_run(tmp_path, answer):
    table = walks(1).rename(columns={"A": "close"}).assign(extra=1.0)
    table.iloc[100, 0] *= 3
    bars = Files().applied_to(tt.load_bars(table, drop_suspects=answer))
    assert bars.priced[:, 0].tolist() == [answer is False or row != 100 for row in range(300)]
    config = keep_bars(Config.of(tt.compose()), bars, tmp_path, tmp_path)
    assert make_bars(config).fingerprint() == bars.fingerprint()


@pytest.mark.parametrize(
    "is_empty",
    [
        DAYS.day_of_week != 4,
        DAYS.day_of_week >= 3,
        ~DAYS.is_month_end & (DAYS < "2021-07-01") & (DAYS.day_of_week != 0),
        (DAYS > "2021-05-01") & (DAYS < "2021-06-01"),
        DAYS > "2021-10-01",
    ],
    ids=["weekly", "three days a week", "weekly at first", "halted", "dead"],
)
def test_forward_filled_prices_load_as_empty_cells_do(is_empty):
    table = walks().round(2)
    table["C"] = table["C"].round(4).mask(is_empty) * np.linspace(1, 1.1, 300)
    filled = tt.load_bars(table.ffill())
    assert filled.fingerprint() == tt.load_bars(table).fingerprint()
    assert re.match(r"Stale prices that were forward-filled.*: C \(", tt.check_data(filled)[0])
    assert tt.load_bars(table.ffill(), repair=False).priced[10:].all()


def test_a_monthly_price_in_three_years_of_days_is_found():
    table = walks(times=pd.bdate_range("2021-01-01", periods=750))
    table["C"] = table["C"].where(table.index.day == 1)
    assert tt.load_bars(table.ffill()).fingerprint() == tt.load_bars(table).fingerprint()


def test_prices_that_rest_on_a_tick_or_never_move_stay(cli):
    table = walks(4).assign(A=lambda t: (t["A"] / 4).round(), B=100.0)
    assert (table["A"].diff() == 0).mean() > 0.7 and tt.load_bars(table).priced.all()
    table.assign(C=table["C"].where(DAYS.day_of_week == 0).ffill()).to_csv("p.csv")
    assert "read as gaps: C (240 bars)." in cli("data", "data.path=p.csv")


def hours(days):
    return pd.DatetimeIndex([day + pd.Timedelta(hours=h) for day in days for h in range(15, 24)])


def test_days_and_then_hours_are_refused_until_they_are_all_days(cli):
    times = (DAYS[:252] + pd.Timedelta(hours=23)).append(hours(DAYS[252:]))
    growth = 1.1 ** (DAYS.searchsorted(times.normalize()) / 252)
    frame(100 * growth, times=times).to_csv("p.csv", index=False)
    assert "data.bar=1d" in held(cli, status=2)
    assert "data.bar=1d" in held(cli, "data.bar=1h", status=2)
    assert held(cli, "data.bar=1d") == pytest.approx(100 * 1.1 ** (298 / 252))
    assert tt.load_bars("p.csv", bar="1d").bars_per_year == 252


@pytest.mark.parametrize("zone", [None, "America/New_York"])
@pytest.mark.parametrize(
    ("short", "long", "bar"),
    [
        (hours(DAYS[:40]), DAYS[:40], "1d"),
        (DAYS, DAYS[::5], "1w"),
        (hours(DAYS[:9]).union(hours(DAYS[:9]) + pd.Timedelta("30min")), hours(DAYS[:9]), "1h"),
    ],
)
def test_files_with_bars_of_two_sizes_are_refused_with_the_longer(tmp_path, short, long, bar, zone):
    for name, times in ("A", short), ("B", long):
        frame({name: [10] * len(times)}, times=times).to_csv(tmp_path / f"{name}.csv", index=False)
    with pytest.raises(tt.UserError, match=f"data.bar={bar}"):
        tt.load_bars(tmp_path, timezone=zone)
    bars = tt.load_bars(tmp_path, bar=bar, timezone=zone)
    assert len(bars) == len(long) and bars.priced.all()


def test_a_daily_asset_among_hourly_ones_is_refused_but_a_thinly_traded_one_is_not():
    table = walks(times=pd.date_range("2021-01-04", periods=2000, freq="h"))
    with pytest.raises(tt.UserError, match=r"C has bars of 1d .* data\.bar=1d"):
        tt.load_bars(table.assign(C=table["C"].where(table.index.hour == 0)))
    is_traded = np.random.default_rng(0).random(2000) < 0.3
    assert len(tt.load_bars(table.assign(C=table["C"].where(is_traded)))) == 2000


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    "name", ["full/dow30", "full/eurusd_m1", "markets/futures", "markets/olps_nyse_o"]
)
def test_real_markets_stay_as_they_are(name):
    path = SHARED / f"{name}.csv.gz"
    raw = tt.load_bars(path, drop_suspects=False, repair=False)
    assert tt.load_bars(path).fingerprint() == raw.fingerprint()
