import shutil
from pathlib import Path

import pandas as pd
import pytest

import trl_trading as tt
from tests.live.common import FIRST, PRICES, START, TABLE, TIMES, records, upto

FREE = ("env.fee=0", "env.spread=0", "env.min_fee=0", "env.impact=0", "env.cash_rate=0")


def ordered(cli, *typed):
    is_real = any(word.startswith("holdings=") for word in typed)
    said = cli(
        "orders", *typed, *["allow_stale=true", "allow_partial=true"] * is_real, "out=orders"
    )
    return pd.read_csv("orders/orders.csv", index_col="asset"), said


def holding(**quantities):
    pd.Series(quantities, name="quantity").rename_axis("asset").to_csv("held.csv")
    return "holdings=held.csv"


@pytest.mark.parametrize(
    ("kind", "source"), [("lstm", "account"), ("mlp", "holdings"), ("lots", "account")]
)
@pytest.mark.slow_variants
def test_orders_are_what_the_back_test_does_next(cli, runs, kind, source):
    # Filled free at the deciding close, the back-test's trades are its orders.
    run, terms = f"run={runs(kind)}", (*FREE, "env.fill=close")
    expected = tt.backtest(runs(kind), *terms)
    trades = expected.trades[~expected.trades["reason"].isin(["stop_loss"])]
    for row in range(FIRST, 99):
        equity, price = (
            expected.equity["agent"][TIMES[row]],
            expected.prices.ffill().loc[TIMES[row]],
        )
        weights = expected.weights.loc[TIMES[row]]
        if source == "account":
            cli("paper", run, "account=a.db", START, upto(max(row - row % 2, FIRST)), *terms)
            given = "account=a.db"
        else:
            held = (weights * equity / price).dropna()
            given = holding(cash=equity * (1 - weights.sum()), **held)
        orders, _ = ordered(cli, run, upto(row), given, *terms)
        done = trades[trades["time"] == TIMES[row]].set_index("asset")["quantity"]
        done = done.reindex(orders.index, fill_value=0)
        assert orders["quantity"].tolist() == pytest.approx(done.tolist(), rel=1e-5, abs=1e-3)
        after = weights + (done * price / equity).fillna(0)
        assert orders["target_weight"].tolist() == pytest.approx(after.tolist(), abs=1e-5)
        assert set(orders["decided_at"]) == {str(TIMES[row].date())}


def test_orders_for_an_account_leave_it_alone(cli, run):
    cli("paper", run, "account=a.db", upto(93))
    before = Path("a.db").read_bytes()
    orders, said = ordered(cli, run, "account=a.db")
    assert Path("a.db").read_bytes() == before and "behind the data" in said
    cli("paper", run, "account=a.db")
    decided = records("a.db", "decisions")[0].tail(3)
    assert decided["quantity"].tolist() == pytest.approx(orders["quantity"].tolist())


def test_quantities_are_real_shares_at_real_prices(cli, run):
    usual, _ = ordered(cli, run, holding(cash=50_000, B=400))
    # The same adjusted prices, but a real share costs 4 times as much.
    raw = TABLE.assign(adj_close=TABLE["close"], volume=TABLE["volume"] / 4)
    raw[PRICES] *= 4
    real, _ = ordered(cli, run, upto(99, raw), holding(cash=50_000, B=100))
    for name, factor in ("quantity", 1 / 4), ("price", 4), ("target_weight", 1), ("cost", 1):
        assert real[name].tolist() == pytest.approx((usual[name] * factor).tolist(), rel=1e-5)
    lots, _ = ordered(cli, run, "data.path=so_far.csv", "env.lot_size=10")
    assert lots["quantity"].any() and not (lots["quantity"] % 10).any()


def test_estimated_costs_on_paper(cli, run):
    orders, _ = ordered(cli, run, "env.impact=0", "env.min_fee=0")
    value = orders["quantity"] * TABLE.groupby("asset")["close"].last()
    assert value.any() and orders["cost"].tolist() == pytest.approx((value * 0.002).tolist())


def test_a_policy_folder_stands_alone_and_matches_assets_by_name(cli, runs, run):
    usual, _ = ordered(cli, run)
    shutil.copytree(runs("mlp") / "policy", "copied")
    extra = TABLE[TABLE["asset"] == "A"].assign(asset="0")
    moved, said = ordered(cli, "run=copied", upto(99, pd.concat([TABLE[::-1], extra])))
    assert moved.equals(usual) and "does not know 0" in said
    fewer, said = ordered(cli, "run=copied", upto(99, TABLE[TABLE["asset"] != "B"]))
    assert "lacks B, which cannot be traded" in said and fewer["quantity"]["B"] == 0


def test_it_says_what_it_assumed(cli, runs, run):
    assert "assumed" not in ordered(cli, run, holding(cash=1000))[1]
    _, said = ordered(cli, f"run={runs('brackets')}", holding(cash=1000, A=1))
    assert all(each in said for each in ("recurrent state", "entered at", "no drawdown"))


def test_it_warns_of_stale_or_strange_data(cli, run):
    assert "stale: its newest bar, 2021-04-13" in ordered(cli, run)[1]
    fresh = TABLE[TABLE["time"] <= TIMES[91]].copy()
    fresh["time"] += pd.Timestamp.now().normalize() - TIMES[92]
    fresh.to_csv("fresh.csv", index=False)
    assert "The data is" not in ordered(cli, run, "data.path=fresh.csv")[1]
    fresh.loc[fresh.index[-1], PRICES] *= 1.3
    fresh.to_csv("fresh.csv", index=False)
    assert "far outside what the policy was trained on: returns of B" in cli(
        "orders", run, "data.path=fresh.csv"
    )


def test_sixty_bars_give_a_decision_on_the_last_and_fewer_are_refused(cli, run):
    orders, _ = ordered(cli, run, upto(99, TABLE[TABLE["time"] >= TIMES[40]]))
    assert set(orders["decided_at"]) == {"2021-04-13"}
    for first, message in (
        (41, "59 bars up to 2021-04-13. The feature 'indicators'"),
        (96, "needs 8"),
    ):
        assert message in cli(
            "orders", run, upto(99, TABLE[TABLE["time"] >= TIMES[first]]), status=2
        )


def test_other_bars_and_missing_features_are_refused(cli, run):
    weekly = TABLE[TABLE["time"].dt.day_of_week == 0]
    assert "same bar size" in cli("orders", run, upto(99, weekly), status=2)
    TABLE.to_csv("prices.csv", index=False)
    small = ("env.num_envs=4", "frames=64", "collector.frames_per_batch=64", "audit=false")
    cli("train", *small, "data.path=prices.csv", "data.features=[extra]", "out=seeing")
    blind = upto(99, TABLE.drop(columns="extra"))
    assert "no numeric column 'extra'" in cli("orders", "run=seeing", blind, status=2)
    stopped = TABLE.assign(extra=TABLE["extra"].where(TABLE["time"] < TIMES[90]))
    assert "extra has no new value from 2021-04-04 on" in cli(
        "orders", "run=seeing", upto(99, stopped)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("asset,quantity\ncash,1\nZ,1\n", "holds Z, for which the policy has no price"),
        ("asset,quantity\nA,1\n", "no row for cash"),
        ("asset,quantity\ncash,1000\nA,-1\n", "is short of A"),
        ("asset,quantity\ncash,1\nA,some\n", "'A,some' is not an asset and its units"),
        ("asset,quantity\ncash,25,000\n", "under no heading"),
        ("asset,quantity\ncash,1\nA,40%\n", "'A,40%' is not"),
        ("asset,quantity\ncash,1\nA,$5000\n", "'A,$5000' is not"),
        ("asset,quantity\ncash,0\n", "nothing to trade with"),
        ("cash,1\n", "no column of quantities"),
        ("", "held.csv"),
    ],
)
def test_bad_holdings_are_refused(cli, run, text, message):
    Path("held.csv").write_text(text)
    assert message in cli("orders", run, "holdings=held.csv", status=2)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffAsset;Quantity\r\nCash;50.000,50\r\nB;12,5\r\n;\r\n".encode(),
        "Mine, today\nName\tSymbol\tShares\nBee\tB\t10\nBee\tB\t2.5\n\tcash\t$50,000.50\n".encode(
            "utf-16"
        ),
        "xlsx",
    ],
)
def test_holdings_are_read_as_people_save_them(cli, run, content):
    usual, _ = ordered(cli, run, holding(cash=50_000.5, B=12.5))
    if content == "xlsx":
        pd.read_csv("held.csv").to_excel(name := "saved.xlsx", index=False)
    else:
        Path(name := "saved.csv").write_bytes(content)
    assert ordered(cli, run, f"holdings={name}")[0].equals(usual)


def test_a_walk_forward_folder_gives_orders(cli):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "v1" / "walk", "walk")
    from_folder, _ = ordered(cli, "run=walk")
    assert ordered(cli, "run=walk/folds/002/ppo")[0].equals(from_folder)
    assert not ordered(cli, "run=walk/folds/001/ppo")[0].equals(from_folder)
