"""Markets keep their own hours."""

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.data.test_bad_data import CASES, replayed
from tests.helpers import frame, trade
from trl_trading.envs import FlattenAt, RandomEpisodes, Session

NEW_YORK = "America/New_York"


def hours(*days, first="09:30", count=7):
    return pd.DatetimeIndex(
        [t for day in days for t in pd.date_range(f"{day} {first}", periods=count, freq="h")]
    )


def fill_times(bars, rule, **terms):
    """Of an account that always wants to be invested, as "day hour:minute" and the side."""
    trades = trade(bars, [1.0] * len(bars), rules=[rule], **terms).trades
    return [f"{t.time:%d %H:%M}{'+' if t.quantity > 0 else '-'}" for t in trades.itertuples()]


def flat(times, **options):
    return tt.load_bars(frame([100] * len(times), times=times, open=[100] * len(times)), **options)


@pytest.mark.parametrize("more", [[], ["env.fill=close"], ["data.calendar=XNYS"]])
def test_a_short_last_bar_is_not_held_overnight(cli, more):
    assert replayed(cli, "short_last_bar", "env.flatten_at=16:00", *more)[1] == 1000


@pytest.mark.parametrize(("more", "expected"), [([], 1000), (["env.timezone=UTC"], 1100)])
def test_flatten_at_goes_by_the_markets_clock_unless_given_another(cli, more, expected):
    zone = f"data.timezone={NEW_YORK}"
    _, equity = replayed(cli, "dst_new_york", zone, "env.flatten_at=16:00", *more)
    assert equity == pytest.approx(expected)


@pytest.mark.parametrize(
    "known",
    [{"timezone": NEW_YORK}, {"calendar": "XNYS"}, {"timezone": "UTC", "calendar": "XNYS"}, {}],
)
def test_a_session_is_on_the_markets_clock_or_is_refused(known):
    # From 09:30 to 16:00 in New York is from 14:30 to 21:00 in UTC, in winter.
    bars = flat(
        pd.date_range("2021-01-04 08:00", "2021-01-04 23:00", freq="30min", tz="UTC"), **known
    )
    if not known:
        with pytest.raises(tt.UserError, match=r"session is a time of day.*Set env\.timezone"):
            trade(bars, [1.0], rules=[Session("09:30-16:00")])
        return
    trades = trade(bars, [1.0] * len(bars), rules=[Session("09:30-16:00")]).trades
    first = "15:00" if "calendar" in known else "14:30"  # which drops the bars before the open
    assert trades["time"].dt.strftime("%H:%M").tolist() == [first, "20:30"]


def test_one_action_a_day_keeps_its_time_of_day(cli):
    replayed(cli, "one_action_a_day", data=CASES / "dst_new_york.csv")
    times = pd.to_datetime(pd.read_csv("result/trades.csv")["time"], utc=True)
    assert times.dt.tz_convert(NEW_YORK).dt.hour.tolist() == [14] * 4


def test_a_calendar_knows_a_half_day_and_a_holiday(caplog):
    # New York closed at 13:00 on 3 July 2024, and was shut on the 4th.
    bars = flat(hours("2024-07-03", "2024-07-04", "2024-07-05"), calendar="XNYS")
    assert "10 of 21 bars lie outside" in caplog.text
    assert fill_times(bars, FlattenAt("16:00")) == [
        "03 10:30+",
        "03 12:30-",
        "05 09:30+",
        "05 15:30-",
    ]


def test_each_asset_can_have_its_own_calendar():
    times = pd.date_range("2024-07-05", periods=48, freq="h", tz="UTC")
    table = frame({"COIN": [1] * 48, "STOCK": [1] * 48}, times=times)
    bars = tt.load_bars(table, calendar={"STOCK": "XNYS"})
    # Friday's session is from 13:30 to 20:00 in UTC.
    assert bars.priced[:, 0].all() and np.flatnonzero(bars.priced[:, 1]).tolist() == [
        *range(13, 20)
    ]


@pytest.mark.parametrize(
    ("session", "expected"),
    [
        (
            "09:30-16:00",
            ["08 15:00+", "08 20:00-", "09 15:00+", "09 20:00-", "10 14:00+", "10 19:00-"],
        ),
        (
            "22:00-02:00",
            ["08 03:00+", "08 06:00-", "09 03:00+", "09 06:00-", "10 03:00+", "10 05:00-"],
        ),
    ],
)
def test_a_session_follows_summer_time(session, expected):
    # New York went from five hours behind UTC to four at 07:00 UTC on 10 March 2024.
    # So the bar from 01:00 there closed at 03:00, after the second session.
    bars = flat(pd.date_range("2024-03-08", periods=72, freq="h", tz="UTC"))
    assert fill_times(bars, Session(session, NEW_YORK)) == expected


def test_episodes_start_by_that_clock_too():
    bars = flat(pd.date_range("2024-03-08", periods=96, freq="h", tz="UTC"))
    episodes = RandomEpisodes(2, start_days=["mon"], start_at="09:00", timezone=NEW_YORK)
    assert [*bars.times[episodes.plan(bars, 0, 95, 1).starts]] == [pd.Timestamp("2024-03-11 13:00")]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("data.calendar=XNYZ", "Did you mean"),
        ("env.timezone=UTC", "Set one of those"),
        ("env.timezone=Mars env.flatten_at=16:00", "env.timezone=Mars is not a time zone"),
        ("env.session=9-16", "like 09:30-16:00"),
        ("env.session=01:00-02:00", "holds no whole bar"),
    ],
)
def test_what_cannot_work_is_refused(cli, typed, message):
    files = (f"data.path={CASES}/short_last_bar.csv", f"actions={CASES}/short_last_bar.actions.csv")
    assert message in cli("backtest", *files, *typed.split(), status=2)


def test_a_day_is_made_of_its_sessions_bars_and_a_lunch_break_is_left_out():
    times = pd.date_range("2024-07-08", periods=48, freq="h", tz="UTC")
    table = frame(list(range(100, 148)), times=times)
    # New York's last hour starts at 19:00 in UTC. Tokyo rests from 02:30 to 03:30.
    assert tt.load_bars(table, calendar="XNYS", bar="1d")["close"]["A"].tolist() == [119, 143]
    halves = frame([1] * 12, times=pd.date_range("2024-07-08", periods=12, freq="30min", tz="UTC"))
    assert len(tt.load_bars(halves, calendar="XTKS")) == 10
