"""A decision is made once, however the account is previewed, stored and taken up again."""

import shutil
import struct
from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import bars_of
from tests.live.common import (
    FIRST,
    SMALL,
    START,
    TABLE,
    TIMES,
    assert_same,
    records,
    scramble,
    upto,
)
from trl_trading.live import timing


def train(cli, *overrides):
    TABLE.to_csv("prices.csv", index=False)
    periods = ("data.path=prices.csv", f"data.test_start={TIMES[FIRST].date()}")
    cli("train", *SMALL.split(), *periods, *overrides, "out=run")
    return scramble(Path("run"))


@pytest.mark.parametrize(
    "part",
    [
        "+transforms.it._target_=tests.own_parts.EverySecondByKey",
        "+transforms.it._target_=tests.own_parts.EverySecondByBuffer",
        "env._target_=tests.own_parts.Averaged",
    ],
)
@pytest.mark.slow_variants
def test_a_part_that_counts_trades_on_paper_as_in_a_back_test(cli, part):
    run = train(cli, part)
    for row in FIRST, FIRST + 1, FIRST + 4:
        cli("paper", "run=run", "account=paper.db", START, upto(row))
    cli("orders", "run=run", "account=paper.db", upto(FIRST + 5))
    cli("paper", "run=run", "account=paper.db", "out=paper")
    assert_same("paper", tt.backtest(run))


@pytest.mark.slow
def test_an_account_goes_on_with_its_policy_after_the_run_has_trained_on(cli):
    before = tt.backtest(train(cli))
    cli("paper", "run=run", "account=paper.db", START, upto(FIRST + 3))
    cli("resume", "run=run", "frames=256")
    assert "keeps the policy" in cli("paper", "run=run", "account=paper.db", "out=paper")
    assert_same("paper", before)
    assert not tt.backtest("run").equity.equals(before.equity)


def test_the_state_of_an_account_has_a_checksum(cli, tiny_run):
    shutil.copytree(tiny_run.path, "run")
    cli("paper", "run=run", "account=paper.db")
    (decisions,) = records("paper.db", "decisions")
    content = Path("paper.db").read_bytes()
    cash = struct.pack("<d", 100_000)
    assert len(decisions) and cash in content
    Path("paper.db").write_bytes(content.replace(cash, bytes(8)))
    assert "checksum" in cli("paper", "run=run", "account=paper.db", status=2)


def test_the_close_of_an_hourly_bar_is_named_by_its_end(cli, tiny_run):
    # 400 hours from the start of 2000: the last starts at 15:00 on 17 January.
    assert "At the close of 2000-01-17 16:00:00" in cli("orders", f"run={tiny_run.path}")


ALL_HOURS = pd.date_range(end="2026-03-11 12:00", periods=2000, freq="h")  # to a Wednesday
SESSIONS = ALL_HOURS[(ALL_HOURS.day_of_week < 5) & ALL_HOURS.hour.isin(range(9, 16))]
DAYS = pd.bdate_range(end="2026-03-06", periods=100)  # to a Friday


@pytest.mark.parametrize(
    ("times", "now", "expected"),
    [
        (ALL_HOURS, "2026-03-11 12:58", "unfinished"),
        (ALL_HOURS, "2026-03-11 13:05", ""),
        (ALL_HOURS, "2026-03-12 09:00", "is 20 hours old"),
        (SESSIONS, "2026-03-11 16:30", "stale"),
        (SESSIONS[SESSIONS < "2026-03-07"], "2026-03-09 08:00", ""),
        (DAYS, "2026-03-06 19:00", "unfinished"),  # 14:00 in New York
        (DAYS, "2026-03-06 21:30", ""),
        (DAYS, "2026-03-09 12:00", ""),
        (DAYS, "2026-03-11 12:00", "stale"),
    ],
)
def test_unfinished_and_stale_go_by_the_bars_own_clock(times, now, expected):
    bars = bars_of([1.0] * len(times), times=times)
    age = pd.Timestamp(now) - timing.closed_in_utc(bars, None)[-1]
    found = "unfinished" if age < pd.Timedelta(0) else timing.staleness(bars, age) or ""
    assert expected in found and bool(expected) == bool(found)
