"""A market of weekdays, policies for it, and a fake broker that moves through its bars."""

import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import random_frame
from tests.live.common import SMALL, scramble
from trl_trading.utils import progress
from trl_trading.utils.progress import Display

TABLE = random_frame(seed=1, bars=150, freq="B")
TIMES = TABLE["time"][:150].tolist()
FIRST = 88  # of the test period
OPENS, CLOSES = (TABLE.pivot(index="time", columns="asset", values=v) for v in ("open", "close"))
HISTORY = "+transforms.history._target_=trl_trading.transforms.AccountHistory"
POLICIES = {
    "long": "",
    "other": "policy.hidden=[6]",
    # Alpaca refuses a purchase of under a dollar.
    "memory": f"policy=lstm policy.feedback=true {HISTORY} env.max_drawdown=0.9 env.min_trade=2",
    "short": "env.short=true env.leverage=1.5 env.lot_size=1 env.loan_rate=0 env.borrow_rate=0",
    "tracking": "env.lot_size=50 env.rounding=tracking",
    "futures": "env.short=true env.leverage=2 env.futures=true",
    "weekly": "strategy=momentum env.decide_every=1w",
    "given": "strategy=tests.live.desk.given env.short=true",
    "given_long": "strategy=tests.live.desk.given",
}
WEIGHTS = {}  # by row, for the strategy `given`; the tests set them


def given(bars):
    weights = bars["close"] * float("nan")
    weights.iloc[0] = 0.0
    for row, values in WEIGHTS.items():
        weights.iloc[row : row + 1] = values
    return weights


@cache
def trained(kind, home):
    TABLE.to_csv(home / "prices.csv", index=False)
    periods = f"data.path={home}/prices.csv data.test_start={TIMES[FIRST].date()}"
    is_rule = "strategy" in POLICIES[kind]
    chosen = f"{'audit=false' if is_rule else SMALL} {periods} {POLICIES[kind]} out={home / kind}"
    run = tt.train(tt.compose(*chosen.split()), quiet=True).path
    return run if is_rule else scramble(run)


class Desk:
    """Runs `trade` against `venue`, whose prices and clock follow the bars."""

    def __init__(self, cli, server, run, venue):
        self.cli, self.run, self.venue, self.table = cli, run, venue, TABLE
        server.venue, self.broker = venue, (*venue.arguments, f"broker.url={server.url}")
        self.close(FIRST)

    def close(self, row, table=None):
        """Move to the evening of a bar, and download it."""
        self.row, venue, table = row, self.venue, self.table if table is None else table
        table[table["time"] <= TIMES[row]].to_parquet("so_far.parquet", index=False)
        venue.prices |= CLOSES.iloc[row].add_suffix(venue.suffix).to_dict()
        venue.now, venue.is_open = TIMES[row] + pd.Timedelta(hours=22), False

    def open(self):
        """Move to the open of the next bar, which fills the orders that are waiting."""
        self.venue.prices |= OPENS.iloc[self.row + 1].add_suffix(self.venue.suffix).to_dict()
        self.venue.now = TIMES[self.row + 1] + pd.Timedelta(hours=14.5)
        self.venue.open()

    def words(self, *more):
        return (*self.broker, "data.path=so_far.parquet", *more)

    def look(self, *more, status=0):
        return self.cli(
            "trade", f"run={self.run}", "account=live.db", *self.words(*more), status=status
        )

    def send(self, *more, status=0):
        return self.look("send=true", *more, status=status)

    def account(self, *more):
        return tt.trade(self.run, "live.db", *self.words(*more))

    def call(self, *more):
        """`send`, less the printing, the report and the result."""
        with progress.showing(Display()):
            self.account("send=true", *more)

    def day(self, *more, prints=False):
        """Trade after the next open, and move on to that bar's close."""
        self.open()
        said = (self.send if prints else self.call)(*more)
        self.close(self.row + 1)
        return said

    def assert_books_equal_the_brokers(self):
        entries = table("activities")
        held = entries.groupby("asset")["quantity"].sum().reindex(list("ABC"), fill_value=0.0)
        assert entries["amount"].sum() == pytest.approx(self.venue.cash, abs=1e-6)
        assert held.tolist() == pytest.approx(
            [self.venue.positions[a + self.venue.suffix] for a in "ABC"], abs=1e-8
        )


def table(name, account="live.db"):
    with closing(sqlite3.connect(Path(account))) as db:
        return pd.read_sql_query(f"SELECT * FROM {name} ORDER BY rowid", db)


def placed(venue):
    """The symbol and the quantity of each order that the broker has taken."""
    return [(each.symbol, pytest.approx(each.quantity, abs=1e-7)) for each in venue.orders]
