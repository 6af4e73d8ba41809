"""What stops a doubtful order, through `orders`, `paper` and `trade` alike."""

import shutil
import sys
from pathlib import Path

import exchange_calendars
import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import ROOT, python, random_frame
from tests.live.common import PRICES
from tests.live.desk import table

slow = pytest.mark.slow
CASES = ROOT / "tests" / "cases"
TODAY = pd.Timestamp.now("UTC").tz_localize(None).normalize()
YESTERDAY = TODAY - pd.Timedelta(days=1)
COMMANDS = ["trade", pytest.param("orders", marks=slow), pytest.param("paper", marks=slow)]
RULES = """
def even(bars):
    return bars["close"] * 0 + 0.2

def signal(bars):
    return bars["signal"].clip(0, 0.2)

def levered(bars):
    return bars["close"] * 0 + 0.75

def short(bars):
    return bars["close"] * 0 - 0.1
"""


def market(end=YESTERDAY, times=None):
    """Four calm assets whose newest bar has just closed."""
    found = random_frame(bars=120, assets=4, volatility=0.005).drop(columns=["volume", "extra"])
    times = pd.date_range(end=end, periods=120) if times is None else times[-120:]
    return found.assign(time=[*times] * 4)


@pytest.fixture
def caller(cli, monkeypatch):
    """Trains a rule, and gives a function that runs one of the three commands on some prices."""
    monkeypatch.syspath_prepend(Path.cwd())

    def make(command, rule="even", *settings, prices=None):
        Path("checked.py").write_text(RULES)
        sys.modules.pop("checked", None)
        Path("held.csv").write_text("asset,quantity\ncash,50000\nA,1\n")
        (market() if prices is None else prices).to_csv("p.csv", index=False)
        strategy = rule if "." in rule or rule == "momentum" else f"checked.{rule}"
        cli("train", f"strategy={strategy}", "data.path=p.csv", "audit=false", *settings, "out=run")
        own = {"orders": ["holdings=held.csv"], "paper": ["account=a.db"]}
        words = own.get(command, ["account=a.db", "broker=manual", "send=true"])

        def call(prices=None, *more, status=0):
            if prices is not None:
                prices.to_csv("p.csv", index=False)
            before = sorted(Path().glob("*/orders.csv")), Path("a.orders.csv").exists()
            out = ["out=out"] * (not status)
            said = cli(command, "run=run", *words, *out, *more, status=status)
            if status:
                assert before == (
                    sorted(Path().glob("*/orders.csv")),
                    Path("a.orders.csv").exists(),
                )
            return said if status else pd.read_csv("out/orders.csv", index_col="asset")

        return call

    return make


def changed(prices, assets, factor, bars=1):
    is_hit = prices["asset"].isin([*assets]) & (prices["time"] >= prices["time"].unique()[-bars])
    return prices.assign(
        **{name: prices[name].mask(is_hit, prices[name] * factor) for name in PRICES}
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_suspect_and_incomplete_bars_stop_the_call(caller, command):
    call, good = caller(command), market()
    assert "B (-40%" in call(changed(good, "B", 0.6), status=2)
    for bars in 1, 3:  # a split that the file does not adjust for
        assert "data.drop_suspects=" in call(changed(good, "B", 0.25, bars), status=2)
    for assets in "CD", "D":
        said = call(changed(good, assets, float("nan")).dropna(), status=2)
        assert f"lacks {', '.join(assets)}" in said and "allow_partial=true" in said
    assert call(good)["quantity"].all()


@slow
@pytest.mark.parametrize("command", ["orders", "paper", "trade"])
@pytest.mark.parametrize(
    ("factor", "key"), [(0.6, "suspect"), (0.01, "suspect"), (None, "partial")]
)
def test_the_key_that_a_stop_names_lets_the_call_go_on(caller, command, factor, key):
    call, prices = caller(command), changed(market(), "B", factor or float("nan")).dropna()
    assert f"allow_{key}=true" in call(prices, status=2)
    assert call(prices, f"allow_{key}=true")["quantity"]["A"] > 0


@pytest.mark.parametrize("command", COMMANDS)
def test_stale_data_stops_real_orders_and_an_unfinished_bar_is_never_traded(caller, command):
    call = caller(command)
    if command == "orders":
        assert "is unfinished" in call(market(TODAY + pd.Timedelta(days=1)), status=2)
    if command != "paper":  # which may replay old bars
        assert "allow_stale=true" in call(market(TODAY - pd.Timedelta(days=9)), status=2)
    if command != "orders":
        assert pd.Timestamp(call(market(TODAY))["decided_at"].iloc[0]) < TODAY


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("where", ["file", pytest.param("column", marks=slow)])
def test_a_late_signal_stops_the_call(caller, command, where):
    prices = market().assign(signal=[0.1, 0.2, 0.15] * 160)
    late = prices["signal"].where(prices["time"] < prices["time"].max() - pd.Timedelta(days=1))
    if where == "file":
        prices[["time", "asset", "signal"]].to_csv("s.csv", index=False)
        call = caller(command, "signal", "data.fields.signal=s.csv")
        prices[["time", "asset"]].assign(signal=late).dropna().to_csv("s.csv", index=False)
    else:
        call = caller(command, "signal", prices=prices)
        prices.assign(signal=late).to_csv("p.csv", index=False)
    assert "signal has no new value from" in call(None, "allow_stale=true", status=2)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("rule", "whole", "short"),
    [("r04.above", "all", "last100"), pytest.param("momentum", "all2", "last100b", marks=slow)],
)
def test_a_short_history_is_refused_if_it_could_change_the_orders(
    caller, command, rule, whole, short
):
    shutil.copytree(CASES / "short_history", Path.cwd(), dirs_exist_ok=True)
    prices = pd.read_csv(f"{whole}.csv")
    call = caller(command, rule, prices=prices)
    Path("held.csv").write_text("asset,quantity\nAAA,1000\ncash,0\n")
    assert "Too short a history" in call(pd.read_csv(f"{short}.csv"), "allow_stale=true", status=2)
    call(prices[-300:], "allow_stale=true")


@slow
@pytest.mark.parametrize("command", ["orders", "paper", "trade"])
def test_edited_code_trades_only_after_a_take_over(caller, command):
    call = caller(command)
    call()
    Path("checked.py").write_text(RULES.replace("+ 0.2", "+ 0.125"))
    sys.modules.pop("checked")
    assert "has been edited" in (said := call(status=2))
    if command != "orders":
        assert "take_over=true" in said
        call(None, "take_over=true")
        call()
        assert "was edited after the run was trained" in Path("out/report.html").read_text()


@slow
@pytest.mark.parametrize("command", ["paper", "trade"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_decision_that_sent_nothing_is_made_again_on_repaired_data(caller, command, is_first):
    prices = market().assign(signal=0.0)
    call = caller(command, "signal", prices=prices)
    if not is_first:
        call(prices[prices["time"] < prices["time"].max()])
    assert not call(prices)["quantity"].any()
    repaired = prices.assign(signal=0.2 * (prices["time"] == prices["time"].max()))
    assert call(repaired)["target_weight"].tolist() == pytest.approx([0.2] * 4)
    assert table("decisions", "a.db")["time"].value_counts().tolist() == [4] * (2 - is_first)
    assert len(table("equity", "a.db")) == 2 - is_first
    if command == "trade":  # this one has sent its orders, so it stands
        call(repaired.assign(signal=repaired["signal"] / 2))
        assert len(pd.read_csv("a.orders.csv")) == 4


@slow
@pytest.mark.parametrize("command", ["orders", "paper", "trade"])
def test_a_week_ends_before_good_friday(caller, command):
    days = exchange_calendars.get_calendar("XNYS", "2023-01-01", "2024-03-28").sessions
    prices = market(times=days)
    call = caller(command, "even", "env.decide_every=1w", prices=prices)
    if command != "orders":
        call(prices[prices["time"] < "2024-03-28"], "allow_stale=true")
    more = ["accept=true"] * (command == "trade")
    assert call(prices, "allow_stale=true", *more)["quantity"].all()
    if command == "orders":
        weekdays = market(times=pd.bdate_range(end="2024-03-28", periods=120))
        assert "Set data.calendar" in call(weekdays, "allow_stale=true", status=2)


def test_turnover_is_limited_and_real_money_is_borrowed_only_once_that_is_allowed(caller):
    call = caller("trade", "levered", "env.leverage=3", "env.cash=50000")
    said = call(status=2)
    assert "max_turnover=2.1" in said and "allow_margin=true" in said
    call(None, "allow_margin=true", "send=false")
    assert "allow_margin" not in call(status=2)
    assert call(None, "max_turnover=3.1")["quantity"].all()


@slow
def test_a_short_sale_with_real_money_is_asked_for(caller):
    assert "would sell A short" in caller("trade", "short", "env.short=true")(status=2)


@slow
@pytest.mark.parametrize("vendor", ["restates", "has both prices"])
def test_a_split_after_a_purchase_stops_trading_until_it_is_listed(caller, vendor):
    prices = market()
    call, last = caller("trade", "even", "env.lot_size=1"), prices["time"].max()
    first = prices[prices["time"] < last - pd.Timedelta(days=1)]
    orders = call(first, "allow_stale=true")
    rows = [
        f"{last - pd.Timedelta(hours=9)},{a},{o.quantity},{o.price}," for a, o in orders.iterrows()
    ]
    before = (prices["asset"] == "A") & (prices["time"] < last)
    after = changed(prices, "A", 0.25, 120)
    if vendor == "has both prices":
        after = changed(prices, "A", 0.25).assign(adj_close=after["close"])
        assert (after["close"][before] == prices["close"][before]).all()

    def listing(*more):
        Path("a.fills.csv").write_text("\n".join(["time,asset,quantity,price,kind", *rows, *more]))

    due = 3 * orders["quantity"]["A"]
    for wrong in [], [f"{last},A,{due + 10},,split"]:
        listing(*wrong)
        assert f"where {due:+,.0f} shares are due" in call(after, status=2)
    listing(f"{last},A,{due},,split")
    call(after)
    closes = prices.pivot(index="time", columns="asset", values="close")[-2:]
    expected = 100_000 + (closes - orders["price"]) @ orders["quantity"]
    assert table("equity", "a.db")["equity"][1:].tolist() == pytest.approx(expected.tolist())


def test_a_dividend_that_was_appended_to_a_file_is_paid(cli):
    shutil.copytree(CASES / "appended_dividend", Path.cwd(), dirs_exist_ok=True)
    cli("train", "strategy=buy_and_hold", "data.path=day1.csv", "env.cash=7007", "out=run")
    for day in "123":
        result = tt.paper("run", "a.db", f"data.path=day{day}.csv").result
    assert result.equity["agent"].iloc[-1] == pytest.approx(7000)


@slow
def test_from_another_folder_it_says_what_to_set(caller, tmp_path):
    caller("paper")
    (tmp_path / "cron").mkdir()
    words = ("-m", "trl_trading", "paper", f"run={tmp_path}/run", "account=a.db")
    assert "set PYTHONPATH" in python(*words, cwd=tmp_path / "cron", check=False).stderr
