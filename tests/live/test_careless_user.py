"""After each of a careless user's calls, the books equal the truth or trading has stopped."""

import random
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import random_frame
from tests.live.common import PRICES
from tests.live.desk import table
from trl_trading.envs.transformed import untrained_clones
from trl_trading.experiment.experiment import Experiment
from trl_trading.live import store, update
from trl_trading.live.account import LiveAccount
from trl_trading.live.brokers import Manual
from trl_trading.live.checks import Allowed, Limits
from trl_trading.live.connection import Connection
from trl_trading.live.executors.broker import BrokerExecutor

FIRST, DAYS, ASSETS = 29, 60, "AB"
ADJUSTED = random_frame(bars=FIRST + DAYS + 1, assets=2, volatility=0.01, freq="B")
TIMES = ADJUSTED["time"].unique()
LIMITS = Limits(
    max_order=None,
    max_turnover=2.1,
    max_loss=0.2,
    max_price_gap=0.1,
    cash_buffer=None,
    allow_margin=False,
)
SLIPS = ("late", "twice", "price", "more", "fewer", "side", "asset", "year")
RULE = """
import numpy as np

def rule(bars):  # every bar moves money from one asset to the other
    return bars["close"] * 0 + 0.45 + np.outer(np.sin(bars.times.day_of_year * 2.0), [0.2, -0.2])
"""


class Market:
    """Real prices with splits and dividends on random days, and a vendor's files of them."""

    def __init__(self, seed):
        chance, shape = random.Random(seed), (len(TIMES), len(ASSETS))
        self.splits, self.yields, self.restates = np.ones(shape), np.zeros(shape), seed % 2
        for column in range(len(ASSETS)):
            row, *paying = chance.sample(range(FIRST + 1, len(TIMES)), 3)
            self.splits[row, column] = chance.choice([2, 3, 4, 0.5])
            self.yields[paying, column] = 0.01
        fall = ((1 - self.yields) / self.splits).cumprod(0)
        self.real = {
            name: ADJUSTED[name].to_numpy().reshape(shape, order="F") * fall for name in PRICES
        }

    def file(self, row):
        split = self.splits[: row + 1].cumprod(0) / self.splits[: row + 1].prod(0)
        paid = (1 - self.yields[: row + 1]).prod(0) / (1 - self.yields[: row + 1]).cumprod(0)
        columns = {k: v[: row + 1] * (split if self.restates else 1) for k, v in self.real.items()}
        columns["adj_close"] = self.real["close"][: row + 1] * split * paid
        index = pd.MultiIndex.from_product([TIMES[: row + 1], [*ASSETS]], names=["time", "asset"])
        return pd.DataFrame({k: v.ravel() for k, v in columns.items()}, index).reset_index()


class User:
    """Places the orders, and types what happened into the file of fills."""

    def __init__(self, seed, market, seen):
        self.chance, self.market, self.seen = random.Random(seed), market, seen
        self.cash, self.held, self.equity = 100_000.0, np.zeros(len(ASSETS)), [100_000.0]
        self.truth, self.typed, self.placed = [], [], set()

    def live(self, row, orders):
        market, chance = self.market, self.chance
        for column, asset in enumerate(ASSETS):
            held, ratio = self.held[column], market.splits[row, column]
            if held and market.yields[row, column]:
                paid = round(
                    held * market.yields[row, column] * market.real["close"][row - 1, column], 2
                )
                self.happen(row, 9, asset, "dividend", 0, 0, paid, ["twice"])
            if held and ratio != 1:
                self.happen(
                    row, 9, asset, "split", held * (ratio - 1), 0, 0, ["late", "twice", "more"]
                )
        for order in (order for order in orders if order.id not in self.placed):
            self.placed.add(order.id)
            column = ASSETS.index(order.asset)
            if market.splits[row, column] != 1 or chance.random() < 0.03:
                continue  # it is never placed
            half = order.quantity // 2
            parts = chance.choice([[order.quantity]] * 6 + [[half, order.quantity - half], [half]])
            for hour, quantity in enumerate(filter(None, parts), 15):
                price = round(market.real["open"][row, column], 2)
                self.happen(row, hour, order.asset, "fill", quantity, price, 0, SLIPS)
        self.equity.append(self.cash + self.held @ market.real["close"][row])

    def happen(self, row, hour, asset, kind, quantity, price, amount, slips):
        time = TIMES[row] + pd.Timedelta(hours=hour, seconds=self.chance.randrange(60))
        fee = float(kind == "fill")
        self.cash += amount - quantity * price - fee
        self.held[ASSETS.index(asset)] += quantity
        true = {"time": time, "asset": asset, "quantity": quantity, "price": price, "fee": fee}
        self.truth.append(true := true | {"kind": kind, "amount": amount})
        slip = self.chance.choice(slips) if self.chance.random() < (0.1 if fee else 0.5) else None
        self.seen[slip] += 1
        mistyped = {
            "price": {"price": price * self.chance.choice([0.1, 10])},
            "more": {"quantity": quantity * 10},
            "fewer": {"quantity": quantity / 10},
            "side": {"quantity": -quantity},
            "asset": {"asset": self.chance.choice(["AA", "AB".replace(asset, "")])},
            "year": {"time": time + pd.DateOffset(years=self.chance.choice([-1, 1, 60]))},
        }
        self.typed += [true | mistyped.get(slip, {})] * {"late": 0, "twice": 2}.get(slip, 1)

    def save(self):
        if self.chance.random() < 0.2:
            self.chance.shuffle(self.typed)
        form, mark, comma = self.chance.choice(
            [("%F %T", ",", ".")] * 4 + [("%d/%m/%Y %H:%M", ";", ",")]
        )
        lines = [["time", "asset", "quantity", "price", "fee", "kind", "amount"]]
        for row in self.typed:
            cells = (str(cell).replace(".", comma) for cell in [*row.values()][1:])
            lines.append([row["time"].strftime(form), *cells])
        Path("a.fills.csv").write_text("".join(f"{mark.join(line)}\n" for line in lines))


def play(seed, market, call, seen):
    for file in Path().glob("a.*"):
        file.unlink()
    user, orders = User(seed, market, seen), call(FIRST).store.with_status("open")
    for row in range(FIRST + 1, len(TIMES)):
        user.live(row, orders)
        if user.chance.random() < 0.75 and row < len(TIMES) - 1:
            continue  # a missed call
        user.save()
        accept = False
        for _ in range(3):
            try:
                executor = call(row, accept)
                break
            except tt.UserError as error:
                said = str(error)
            seen["stop"] += 1
            assert len(pd.read_csv("a.orders.csv")) == len(user.placed), (seed, said)
            if Counter(map(str, user.typed)) != Counter(map(str, user.truth)):
                user.typed = list(user.truth)  # it says to correct the file
                user.save()
            else:
                assert "accept=true" in said and not accept, (seed, row, said)
                accept = True
        else:
            raise AssertionError((seed, row, said))
        orders, books = executor.store.with_status("open"), executor.books.balance
        found, expected = [books.cash, *books.positions.values()], [user.cash, *user.held]
        assert found == pytest.approx(expected), (seed, row)
    assert table("equity", "a.db")["equity"].tolist() == pytest.approx(user.equity), seed


@pytest.mark.parametrize("first", range(0, 200, 10))
@pytest.mark.thorough_variants
@pytest.mark.slow
def test_sixty_days_of_a_careless_user(cli, monkeypatch, first):
    market, seen = Market(first // 10), Counter()
    market.file(FIRST).to_csv("p.csv", index=False)
    Path("swinging.py").write_text(RULE)
    sys.modules.pop("swinging", None)
    cli(
        "train",
        "strategy=swinging.rule",
        "data.path=p.csv",
        "env.lot_size=1",
        "audit=false",
        "out=run",
    )
    experiment, build, built = Experiment.open("run"), update.market_env, {}
    bars = cache(lambda row: tt.load_bars(market.file(row)))

    def build_once(config, bars, period, transforms, episodes):  # a session steps a copy of it
        if (key := (period.start, period.stop)) not in built:
            built[key] = build(config, bars, period, untrained_clones(transforms), episodes)
        return built[key]

    monkeypatch.setattr(update, "market_env", build_once)

    def call(row, accept=False):
        """`trade send=true`, less its command line, its reading of the prices and its report."""
        path = Path("a.db")
        with store.locked(path), Connection(Manual(), path) as connection:
            executor = BrokerExecutor(path, connection, LIMITS, send=True, wait=0, accept=accept)
            LiveAccount(
                experiment.replace(bars=bars(row)), executor, path, Allowed(stale=True)
            ).advance()
        return executor

    for seed in range(first, first + 10):
        play(seed, market, call, seen)
    assert seen["stop"] > 20 and len(seen.keys() & SLIPS) > 5
