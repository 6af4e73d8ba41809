"""Whatever goes wrong, no order is placed twice, none is lost, and the books equal the broker's."""

import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import pytest

import trl_trading as tt
from tests.cli.interrupt import started
from tests.live.desk import CLOSES, FIRST, placed, table
from tests.live.fakes.alpaca import FakeAlpaca
from tests.live.fakes.binance import FakeBinance, FakePerpetuals
from tests.live.faults import FAULTS, KILLS, LATE, Killed, injected, once
from tests.live.own_broker import Bare
from trl_trading.envs.transformed import untrained_clones
from trl_trading.experiment.compose import compose_from, primary
from trl_trading.experiment.config import resolved
from trl_trading.experiment.experiment import Experiment
from trl_trading.experiment.instantiate import instantiate
from trl_trading.live import store, update
from trl_trading.live.account import LiveAccount
from trl_trading.live.brokers import Broker
from trl_trading.live.checks import Limits
from trl_trading.live.connection import Connection
from trl_trading.live.executors.broker import BrokerExecutor

slow = pytest.mark.slow
HALF_IN_A = [("A", 50_000 / CLOSES["A"].iloc[FIRST])]
NO_LIMITS = dict.fromkeys(("max_order", "max_turnover", "max_loss", "max_price_gap"))
NO_LIMITS = Limits(**NO_LIMITS, cash_buffer=0, allow_margin=False)
OUTCOMES = [(1.0, "filled")] * 10 + [(0.4, "open")] * 3
OUTCOMES += [(0.4, "expired"), (0.0, "rejected"), (0.0, "refused")]


class Schedule:
    """One seeded life of an account. Faults that no earlier schedule has had come first."""

    def __init__(self, seed, desk, seen):
        self.random, self.desk, self.venue, self.seen = random.Random(seed), desk, desk.venue, seen
        self.outcomes, self.faults_left = {}, 0
        self.venue.outcomes = self.outcome

    def outcome(self, order):
        leg = (self.desk.row, order.symbol, order.quantity * self.venue.positions[order.symbol] < 0)
        if leg not in self.outcomes:
            unseen = [each for each in OUTCOMES if not self.seen[each[1]]]
            self.outcomes[leg] = self.random.choice(unseen or OUTCOMES)
            self.seen[self.outcomes[leg][1]] += 1
        order.leg = leg
        return self.outcomes[leg]

    def fault(self, chance, choices):
        if not self.faults_left or self.random.random() > chance:
            return None
        self.faults_left -= 1
        unseen = [each for each in choices if not self.seen[each]]
        self.seen[fault := self.random.choice(unseen or choices)] += 1
        return fault

    def of_request(self, method, path):
        if method == "POST":
            return self.fault(0.4, (*FAULTS, *KILLS, *LATE))
        return self.fault(0.15 if "order" in path else 0.02, (*FAULTS, *KILLS))

    def trade(self, call):
        """Call until a call ends well. Then open the market, and do so again while orders wait."""

        def succeeds():
            with suppress(Killed, tt.UserError):
                return call()

        self.faults_left, self.venue.is_open = 5, self.random.random() < 0.7
        with injected(self.venue, self.of_request, lambda: self.fault(0.04, KILLS)):
            for _ in range(12):
                self.seen["at once"] += (at_once := self.random.random() < 0.15)
                with ThreadPoolExecutor() as pool:
                    calls = [pool.submit(succeeds) for _ in range(1 + at_once)]
                if any(traders := [each.result() for each in calls]):
                    if not all(each.store.with_status("waiting") for each in traders if each):
                        self.venue.sleep(60)  # for any order that is still on its way
                        return
                    self.venue.open()
        call()  # which raises what has stopped the others
        raise AssertionError("The orders were never all sent.")

    def check(self, weights, held, equity):
        """Compare the broker's orders with those that the weights stand for."""
        row, wanted = self.desk.row, {}
        for asset, weight in zip("ABC", weights, strict=True):
            change = weight * equity / CLOSES[asset].iloc[row] - held[asset]
            closing = min(max(change, min(-held[asset], 0)), max(-held[asset], 0))
            wanted |= {(row, asset, True): closing, (row, asset, False): change - closing}
        wanted = {leg: quantity for leg, quantity in wanted.items() if abs(quantity) > 1e-6}
        orders = [each for each in self.venue.orders if each.leg[0] == row]
        assert max(Counter(each.leg for each in orders).values(), default=1) == 1, "twice"
        found = {each.leg: each for each in orders}
        assert found.keys() <= wanted.keys()
        failed = ("expired", "rejected", "refused")
        is_short = any(self.outcomes[leg][1] in failed for leg in wanted if leg[2])
        for leg, quantity in wanted.items():
            if is_short and not leg[2]:  # the money for it may be missing
                assert leg not in found or 0 < found[leg].quantity / quantity < 1 + 1e-6
            elif self.outcomes[leg][1] != "refused":
                whole = 1 if isinstance(self.venue, FakeAlpaca) and self.venue.margin > 1 else 1e-6
                assert found[leg].quantity == pytest.approx(quantity, abs=whole), "lost"


@slow
@pytest.mark.parametrize(
    ("kind", "seeds"),
    [
        ("cash", range(70)),
        ("margin", range(70, 130)),
        ("spot", range(130, 180)),
        ("perpetual", range(180, 200)),
    ],
)
@pytest.mark.thorough_variants
def test_seeded_schedules_of_faults(desk, server, monkeypatch, kind, seeds):
    new_venue = {
        "cash": lambda: FakeAlpaca(10_000, fee=0.001),
        "margin": lambda: FakeAlpaca(60_000, fee=0.001, margin=2),
        "spot": lambda: FakeBinance(10_000, fee=0.001),
        "perpetual": lambda: FakePerpetuals(60_000, fee=0.001),
    }[kind]
    shorts = kind in ("margin", "perpetual")
    days = [[-0.2, 0.1, 0.5], [0.3, 0.3, 0.1]] if shorts else [[0.1, 0.4, 0.4], [0.6, 0.0, 0.3]]
    desk = desk("given" if shorts else "given_long", new_venue(), day0=days[0], day1=days[1])
    experiment, seen = Experiment.open(desk.run, ["data.path=so_far.parquet"]), Counter()
    build, built = update.market_env, {}
    bars = cache(lambda row: Experiment(experiment.config, run=experiment.run).bars)
    monkeypatch.setattr(experiment, "restored_transforms", cache(experiment.restored_transforms))
    node = resolved(compose_from(primary({}, "broker"), list(desk.broker)))["broker"]

    def build_once(config, bars, period, transforms, episodes):  # a session steps a copy of it
        if (key := (period.start, period.stop)) not in built:
            built[key] = build(config, bars, period, untrained_clones(transforms), episodes)
        return built[key]

    monkeypatch.setattr(update, "market_env", build_once)

    def call():
        """`trade send=true`, less its command line, its reading of the data and its report."""
        path = Path("live.db")
        with store.locked(path), Connection(instantiate(node, "broker", Broker), path) as link:
            executor = BrokerExecutor(path, link, NO_LIMITS, send=True, wait=0.2, accept=False)
            LiveAccount(experiment.replace(bars=bars(desk.row)), executor, path, None).advance()
            return executor

    for seed in seeds:
        Path("live.db").unlink(missing_ok=True)
        desk.venue = server.venue = venue = new_venue()
        venue.positions |= {"A": 1200.0, "B": -300.0 if shorts else 200.0}
        if kind == "perpetual":
            venue.entries |= {"A": 50.0, "B": 40.0}
        schedule = Schedule(seed, desk, seen)
        for day, weights in enumerate(days[: 1 + (seed % 5 == 0)]):
            desk.close(FIRST + day)
            held, equity = {name: venue.positions[name] for name in "ABC"}, venue.equity
            schedule.trade(call)
            schedule.check(weights, held, equity)
        assert set(venue.refusals) <= {venue.refusal_for_funds().args[2]}, seed
        recorded = table("orders").set_index("broker_id")
        assert sorted(recorded["id"].drop("", errors="ignore")) == sorted(
            o.client_id for o in venue.orders
        )
        assert not recorded["status"].isin(["pending", "sending"]).any()
        if seed % 5 == 0:
            venue.open()
            call()
        with suppress(AssertionError):  # a call that was killed may have left its fills unbooked
            desk.assert_books_equal_the_brokers()
            continue
        call()
        desk.assert_books_equal_the_brokers()
    happened = {*FAULTS, *KILLS, *LATE, "at once", "open", "expired", "rejected", "refused"}
    assert happened <= {name for name, count in seen.items() if count}


@pytest.mark.parametrize("venue", [FakeAlpaca, FakeBinance])
def test_an_order_is_posted_once_after_a_504(desk, venue):
    desk = desk("given_long", venue(), day0=[0.5, 0, 0])
    desk.open()
    with injected(desk.venue, once("504 after")):
        assert "Sent 1 order." in desk.send()
    assert placed(desk.venue) == HALF_IN_A
    methods = [method for method, _ in desk.venue.requests]
    assert (
        methods.count("POST") == 1 and "order" in desk.venue.requests[methods.index("POST") + 1][1]
    )


@slow
@pytest.mark.parametrize("venue", [FakeAlpaca, FakeBinance])
def test_a_silent_broker_is_timed_out(desk, venue):
    desk, release = desk("given_long", venue(), day0=[0.5, 0, 0]), threading.Event()
    desk.open()
    desk.venue.lock = nullcontext()  # so that the look-up is answered meanwhile
    desk.venue.before_reply = lambda method, path: method == "POST" and release.wait(60)
    desk.send("broker.timeout=1")
    release.set()
    assert placed(desk.venue) == HALF_IN_A and table("orders")["status"].tolist() == ["filled"]


@slow
def test_an_older_copy_of_the_file_sends_nothing_again(desk):
    desk = desk("given_long", day0=[0.5, 0, 0])
    desk.look()
    shutil.copy("live.db", "copy.db")
    desk.send()
    shutil.copy("copy.db", "live.db")
    assert "Sent 0 orders" in desk.send()
    assert placed(desk.venue) == HALF_IN_A and table("orders")["status"].tolist() == ["open"]


@slow
def test_a_process_that_is_killed_and_two_at_once(desk, tmp_path):
    desk = desk("long", FakeBinance(fee=0.001))
    words = ("trade", f"run={desk.run}", "account=live.db", *desk.words("send=true"))
    desk.open()
    with started(tmp_path, *words) as process:
        desk.venue.before_reply = lambda method, path: method == "POST" and process.kill()
        assert process.wait() == -9
    assert table("orders")["status"][0] == "sending" and len(desk.venue.orders) == 1
    desk.venue.before_reply = lambda method, path: None
    with started(tmp_path, *words) as one, started(tmp_path, *words) as other:
        assert (one.wait(), other.wait()) == (0, 0)
    trades = tt.backtest(desk.run).trades
    trades = trades[trades["time"] == trades["time"][0]]
    assert placed(desk.venue) == list(zip(trades["asset"], trades["quantity"], strict=True))
    desk.assert_books_equal_the_brokers()


@pytest.mark.parametrize(
    ("moment", "error"),
    [
        ("after", KeyError),
        pytest.param("before", OSError, marks=slow),
        pytest.param("after", Killed, marks=slow),
    ],
)
def test_a_users_own_broker_has_the_same_guarantees(desk, monkeypatch, moment, error):
    desk, left = desk("given_long", day0=[0.5, 0, 0]), [error]
    desk.broker = ("broker=tests.live.own_broker.Bare", "broker.note=hello", "allow_stale=true")

    def fault(now):
        if now == moment and left:
            raise left.pop()

    monkeypatch.setattr(Bare, "venue", desk.venue)
    monkeypatch.setattr(Bare, "fault", staticmethod(fault))
    desk.open()
    with suppress(Killed):
        desk.send()
    desk.send()
    assert placed(desk.venue) == HALF_IN_A and not left
    desk.assert_books_equal_the_brokers()


@slow
def test_a_users_broker_that_hangs_is_left_and_blocks_a_second_try(desk):
    desk, broker, release = desk("given_long", day0=[0.5, 0, 0]), Bare(), threading.Event()
    broker.venue, broker.timeout, ended = desk.venue, 0.3, threading.Event()
    broker.fault = lambda moment: release.wait(60) if moment == "before" else ended.set()
    words = (desk.run, "live.db", "data.path=so_far.parquet", "allow_stale=true", "send=true")
    for message in "did not take the order for A within 0.9 seconds", "has still not returned":
        with pytest.raises(tt.UserError, match=message):
            tt.trade(*words, broker=broker)
    release.set()
    assert ended.wait(10)
    assert tt.trade(*words, broker=broker).log["status"].tolist() == ["open"]
    assert placed(desk.venue) == HALF_IN_A
