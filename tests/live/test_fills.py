"""Files of fills and of positions, as brokers export them and as people keep them."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.helpers import ROOT, bars_of
from trl_trading.data.readers.files import ReadOptions
from trl_trading.live.brokers import AccountSetup
from trl_trading.live.brokers.exports import read_activities, read_holdings

slow = pytest.mark.slow
CASES = ROOT / "tests" / "cases"
EXPORTS = CASES / "broker_exports"
MANUAL = ("broker=manual", "allow_stale=true", "send=true")
SETUP = AccountSetup(Path("a.db"), ["AAA"], {"AAA": 1.0}, False, 0.0, {})


def read(path):
    days = [pd.date_range("2024-03-01", "2024-03-12")]
    return sorted(read_activities(Path(path), SETUP, ReadOptions(), days), key=lambda a: a.time)


def cash_change(rows):
    return sum(row.amount - row.quantity * row.price - row.fee for row in rows)


@pytest.fixture
def case(cli, monkeypatch):
    """Trains a rule in a copy of a case, and gives a function that calls `trade` on a file."""

    def make(name, rule, first, *settings):
        shutil.copytree(CASES / name, Path.cwd(), dirs_exist_ok=True)
        monkeypatch.syspath_prepend(Path.cwd())
        sys.modules.pop(rule.partition(".")[0], None)
        cli("train", f"strategy={rule}", f"data.path={first}", "audit=false", "out=run")

        def call(prices, fills=None, *more, status=0):
            if fills:
                shutil.copy(fills, "a.fills.csv")
            words = (*MANUAL, f"data.path={prices}", *settings, *more)
            if status:
                return cli("trade", "run=run", "account=a.db", *words, status=status)
            return tt.trade("run", "a.db", *words)

        call(first)
        return call

    return make


def holds(account):
    return account.positions.set_index("asset")["quantity"].to_dict()


@pytest.mark.parametrize(
    ("broker", "cash"),
    [
        ("fidelity", -598),
        ("ibkr", -598),
        ("schwab", -595.5),
        ("trading212", -596),
        ("zerodha", -596),
    ],
)
def test_exports_of_trades_load_as_they_are(broker, cash):
    rows = read(EXPORTS / f"{broker}_trades.csv")
    fills = [(f"{row.time:%m-%d}", row.asset, row.quantity) for row in rows if row.kind == "fill"]
    assert fills == [("03-04", "AAA", 10), ("03-07", "AAA", -4)]
    assert cash_change(rows) == pytest.approx(cash)


@pytest.mark.parametrize("broker", ["fidelity", "schwab"])
def test_exports_of_positions_load_as_they_are(broker):
    found = read_holdings(EXPORTS / f"{broker}_positions.csv", bars_of({"AAA": [1, 2]}), False)
    assert found == (9402, {"AAA": 6})


@slow
@pytest.mark.parametrize("export", sorted(EXPORTS.glob("*_trades.csv")), ids=lambda file: file.stem)
def test_an_export_is_booked(case, export):
    prices = pd.read_csv(CASES / "fee_columns" / "day2.csv")
    prices.loc[prices["date"] > "2024-02-29", "AAA"] = 100.5
    prices[prices["date"] <= "2024-03-01"].to_csv("first.csv", index=False)
    prices.to_csv("later.csv", index=False)
    call = case("sale_as_purchase", "r01.nothing", "first.csv", "env.cash=10000")
    assert holds(call("later.csv", export))["AAA"] == 6


@pytest.mark.parametrize(
    ("name", "cash"), [("negative", -1005), ("two", -1005.25), ("named", -1005), ("cost", -1005)]
)
def test_every_fee_is_paid_and_nothing_else(name, cash):
    assert cash_change(read(CASES / "fee_columns" / f"{name}.csv")) == cash


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Date,Way,Symbol,Qty,Price\n2024-03-04,SLD,aaa,2,10", 20),
        ("Date,Action,Symbol,Qty,Price\n2024-03-04,YOU SOLD BEST BUY,AAA,2,10", 20),
        ("Date,Action,Symbol,Qty,Price\n2024-03-04,Buy to Cover,AAA,2,10", -20),
        ("Date;Time;Side;Symbol;Qty;Price;Fee\n04.03.2024;14:30;S;AAA;2;10,5;0,5", 20.5),
        ("Date,Side,Symbol,Qty,Price,Net Amount\n2024-03-04,Buy,AAA,100,10,(1002.50)", -1002.5),
        ("time,asset,quantity,price,cost\n2024-03-04,AAA,100,10,2", -1002),
        ("Date,Side,Symbol,Qty,Price,Tax,Total fees\n2024-03-04,Buy,AAA,2,10,1,3", -23),
        ("Date,Side,Symbol,Qty,Price,ID" + "\n2024-03-04,Buy,AAA,2,10,X1" * 2, -20),
        ("Date,Side,Symbol,Qty,Price,GST,STT\n2024-03-04,BUY_TO_OPEN,AAA,2,10,1,2", -23),
        ("Date,Type,Ticker,Qty,Price\n2024-03-04,SELL - MARKET,AAA,2,10", 20),
        ("Date,Symbol,Qty,Price,,Total\n2024-03-04,AAA,2,10,USD,-20\n,,,,,,Small print", -20),
        ("time,asset,quantity,price,kind,amount\n2024-03-04,,,,deposit,-500", -500),
        (
            "Date,Action,Symbol,Qty,Price,Amount\n2024-03-04,Buy,AAA,2,10,-20\n"
            "2024-03-05,Service Fee,,,,25",
            5,
        ),
        (
            "Trades,Header,Symbol,Date/Time,Quantity,T. Price\nTrades,Data,AAA,2024-03-04,2,10\n"
            "Deposits & Withdrawals,Header,Currency,Settle Date,Description,Amount\n"
            "Deposits & Withdrawals,Data,USD,2024-03-05,Wire,1000\n"
            "Deposits & Withdrawals,Data,Total,,,1000",
            980,
        ),
        ("Date,Action,Symbol,Qty,Price\n2024-03-04,Exchange,AAA,2,10", "which is none of buy"),
        ("Date,Side,Symbol,Qty,Price\n2024-03-04,Buy,AAA,-2,10", "but the row is a purchase"),
        ("Date,Side,Symbol,Qty,Price\n2024-03-04,,AAA,2,10", "nothing gives the side"),
        ("Date,Symbol,Qty,Price,Amount\n2024-03-04,AAA,2,10,19", "nothing gives the side"),
        ("Date,Side,Symbol,Qty,Price,Amount\n2024-03-04,Buy,AAA,2,1,-20", "the fees give 2.00"),
    ],
)
def test_a_side_is_read_or_refused_and_the_amount_must_agree(tmp_path, text, expected):
    (file := tmp_path / "fills.csv").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(tt.UserError, match=expected):
            read(file)
    else:
        assert cash_change(read(file)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("asset,quantity\nAAA,6\ncash,10\nAAA,6\ncash,10", "line 4 repeats another row"),
        ("Account Number,Symbol,Quantity\nX1,AAA,6\nX2,cash,10", "the accounts X1 and X2"),
    ],
)
def test_holdings_are_not_added_up_by_mistake(tmp_path, text, message):
    (file := tmp_path / "held.csv").write_text(text)
    with pytest.raises(tt.UserError, match=message):
        read_holdings(file, bars_of({"AAA": [1, 2]}), False)


def test_a_sale_is_a_sale(case):
    call = case(
        "sale_as_purchase", "r01.nothing", "day1.csv", "env.cash=8000", "+env.holdings.AAA=20"
    )
    account = call("day2.csv", "sold.csv")
    assert holds(account) == {"cash": 10_000} and account.log["quantity"].tolist() == [-20]


@pytest.fixture
def halves(case):
    return case("manual_fills", "rules.halves", "p01.csv", "env.cash=10000", "env.lot_size=1")


GOOD = {"AAA": 49, "BBB": 99, "cash": pytest.approx(10_000 - 49 * 100.1 - 99 * 50.05 - 2)}


def test_a_doubtful_row_stops_trading_and_is_named(halves):
    before = Path("a.orders.csv").read_text()
    assert "no fill is listed" in halves("p02.csv", status=2)
    for name, message in {
        "dup": "a.fills.csv, line 4 repeats another row",
        "typo_price": "line 2, AAA traded from 99.12 to 100 at that time, and not at 10.01",
        "wrong_year": "line 2 has a time in the future",
    }.items():
        assert message in halves("p02.csv", f"{name}.fills.csv", status=2)
    assert Path("a.orders.csv").read_text() == before
    assert holds(halves("p02.csv", "good.fills.csv")) == GOOD


@slow
def test_a_row_that_is_corrected_or_saved_again_replaces_itself(halves):
    wrong = halves("p02.csv", "typo_price.fills.csv", "accept=true", "max_turnover=9")
    assert wrong.result.equity["agent"].iloc[-1] > 14_000
    Path("a.orders.csv").write_text(Path("a.orders.csv").read_text().replace("open", "canceled"))
    expected = [10_000, 138.15 + 49 * 99.12 + 99 * 50.45, 138.15 + 49 * 99.01 + 99 * 50.51]
    for name in "good", "excel_seconds", "uk_dates":
        account = halves("p03.csv", f"{name}.fills.csv")
        assert holds(account) == GOOD and len(account.result.trades) == 2
        assert account.result.equity["agent"].tolist() == pytest.approx(expected)


@slow
def test_day_first_dates_load_and_so_does_an_orders_file_that_excel_saved(halves):
    orders = pd.read_csv("a.orders.csv", parse_dates=["decided_at"])
    form = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y %H:%M", "encoding": "utf-8-sig"}
    orders.to_csv("a.orders.csv", index=False, **form)
    assert holds(halves("p02.csv", "uk_dates.fills.csv")) == GOOD
    log = halves("p02.csv", None, "close_all=true").log
    assert log["quantity"][log["status"] == "open"].tolist() == [-49, -99]


@slow
@pytest.mark.parametrize("fills", ["dup.fills.csv", "rules.py"])
def test_close_all_writes_its_orders_whatever_the_file_of_fills_holds(halves, fills):
    if fills == "rules.py":
        halves("p02.csv", "good.fills.csv")
    assert "seems to hold" in halves("gone.csv", fills, "close_all=true", status=2)
    closing = pd.read_csv("a.orders.csv")["quantity"].tail(2).tolist()
    assert closing == pytest.approx([-49, -99], rel=0.03)


@slow
def test_an_export_may_leave_out_the_oldest_rows_but_no_others(halves):
    head, *rows = Path("good.fills.csv").read_text().splitlines()
    halves("p02.csv", "good.fills.csv")
    Path("a.fills.csv").write_text(f"{head}\n{rows[0]}\n")
    assert "+99 of BBB on 2026-12-02 was booked, but its row has gone" in halves(
        "p02.csv", status=2
    )
    Path("a.fills.csv").write_text(f"{head}\n2026-12-03 15:00,AAA,-9,99,0\n")
    assert holds(halves("p03.csv", None, "accept=true"))["AAA"] == 40


@slow
def test_a_partial_fill_is_booked_and_must_be_confirmed_before_the_next_order(halves):
    Path("some.csv").write_text(Path("good.fills.csv").read_text().replace(",49,", ",4,"))
    assert "partly filled: 4 of" in halves("p02.csv", "some.csv", status=2)
    assert holds(halves("p02.csv", None, "accept=true"))["AAA"] == 4


@slow
def test_rows_from_before_the_holdings_do_not_count_twice(case):
    call = case(
        "sale_as_purchase", "r01.nothing", "day1.csv", "env.cash=8000", "+env.holdings.AAA=20"
    )
    Path("all.csv").write_text(Path("sold.csv").read_text() + "2024-03-08,Buy,AAA,20,100\n")
    assert "set broker.start=2024-03-12" in call("day2.csv", "all.csv", status=2)
    assert holds(call("day2.csv", None, "broker.start=2024-03-12")) == {"cash": 10_000}
    assert holds(call("day2.csv")) == {"cash": 10_000}


@slow
def test_baselines_open_as_the_account_did_before_a_split(case):
    Path("keep.py").write_text("def rule(bars):\n    return bars['close'] * 0 + 0.2\n")
    call = case("split_baselines", "keep.rule", "day1.csv", "env.cash=8000", "+env.holdings.AAA=20")
    assert "where +60 shares are due" in call("day2.csv", status=2)
    equity = call("day2.csv", "split.csv").result.equity
    assert (equity.iloc[0] == 10_000).all() and equity["agent"].iloc[1] == 10_000


@slow
def test_orders_leave_room_for_a_higher_open(case):
    call = case("fee_columns", "buy_and_hold", "day1.csv", "env.cash=10000")
    (quantity,) = call("day1.csv").log["quantity"]
    assert 9000 < quantity * 102 * 1.001 <= 10_000
