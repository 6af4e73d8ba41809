"""Futures, risk units, schedules, universes and financing, each worked on paper."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import trl_trading as tt
from tests.helpers import (
    ROOT,
    SHARED,
    account,
    bars_of,
    fills,
    frame,
    needs_shared,
    random_bars,
    random_frame,
    steps,
    trade,
    values,
    with_desk_data,
)
from trl_trading import transforms as T
from trl_trading.data import split
from trl_trading.data.calendar import period_ends
from trl_trading.envs import AccountConfig, RandomEpisodes, Risk, TradingEnv
from trl_trading.envs.transformed import TransformedTradingEnv
from trl_trading.evaluation.leakage.audit import audit

MARKETS = SHARED / "markets"


def test_futures_are_settled_daily_and_only_the_collateral_earns_interest():
    # 3 contracts of 50 units at 20 are worth 3,000, on a collateral of 1,000. In each year the
    # collateral earns 10%. The price gains 2 (300), and then loses 1 (150).
    bars = bars_of([20, 22, 21], freq="365D")
    terms = {"futures": True, "leverage": 5, "multiplier": 50, "lot_size": 1, "fill": "close"}
    after = steps(account(bars, cash_rate=0.1, **terms), [3.4, None])["next"]
    assert after["position"].flatten().tolist() == [3, 3]
    assert after["cash"].flatten().tolist() == pytest.approx([1400, 1400 + 140 - 150])
    result = trade(bars, [3.4], cash_rate=0.1, **terms)
    assert result.excess["agent"].tolist() == pytest.approx([0.3, -150 / 1400])
    assert result.excess["all_listed_monthly"].tolist() == pytest.approx([0.11, -0.05], abs=1e-9)


def test_each_line_of_financing_has_its_own_figure():
    # Long 600 and short 400 for a year. Free cash is 400 and earns 10%, the proceeds earn 5%, the
    # borrow fee is 2%, and funding is 3% a year on the net 200. Fees are 1% of 1,000.
    bars = bars_of({"A": [10, 11], "B": [10, 10]}, freq="365D")
    rates = {"cash_rate": 0.1, "short_rate": 0.05, "borrow_rate": 0.02, "funding_rate": 0.03}
    terms = {"short": True, "leverage": 2, "fill": "close", "funding_hours": 24 * 365, "fee": 0.01}
    own = trade(bars, [[0.6, -0.4]], **rates, **terms).metrics.T["agent"]
    expected = {"interest": 39 + 20, "borrow": -8, "funding": -6, "costs": 10, "price_gain": 60}
    expected |= {"gross_return": 0.06, "total_return": 0.095, "net_exposure": 260 / 1095}
    assert own[list(expected)].to_dict() == pytest.approx(expected)


def test_a_rebate_above_the_cash_rate_is_no_edge():
    bars = bars_of({"A": [10] * 3, "B": [10] * 3}, freq="365D")
    result = trade(bars, [[0.5, -0.5]], short=True, short_rate=0.1, fill="close")
    assert values(result) == [1000, 1050, 1100] and (result.excess["agent"].abs() < 0.003).all()


def test_a_cash_rate_from_a_series_applies_to_its_own_period(tmp_path):
    prices = frame([10] * 4)
    prices[["time"]].assign(rf=[0.1, 0.2, 0.3, 0.4]).to_csv(tmp_path / "rf.csv", index=False)
    bars = tt.load_bars(prices, series=tmp_path / "rf.csv")
    result = trade(bars, [0], cash_rate="rf", rate_unit="fraction")
    assert values(result) == (1000 * np.cumprod([1, 1.2, 1.3, 1.4]) ** (1 / 365)).tolist()
    assert result.excess["agent"].abs().max() < 1e-15
    result.save(tmp_path / "out")
    pd.testing.assert_frame_equal(tt.load_result(tmp_path / "out").excess, result.excess)


def test_every_result_states_the_fee_that_was_not_typed(cli):
    frame([10, 11, 12]).to_csv("prices.csv", index=False)
    Path("mine.csv").write_text("time,A\n2021-01-04,0.5\n")
    said = cli("backtest", "actions=mine.csv", "data.path=prices.csv", "env.spread=0.002", "out=o")
    stated = (
        "a fee of 0.1% on each side (env.fee), a spread of 0.2% (env.spread). Cash earns nothing"
    )
    for text in said, Path("o/costs.txt").read_text(), Path("o/report.html").read_text():
        assert stated in text


def test_trades_within_a_bar_are_not_claimed_of_a_single_fill(cli):
    frame(np.linspace(10, 12, 60)).to_csv("prices.csv", index=False)
    Path("mine.csv").write_text("time,A\n2021-01-04,0\n2021-03-03,0.5\n")
    said = cli("backtest", "actions=mine.csv", "data.path=prices.csv")
    assert "after 1 fill" in said and "within a bar" not in said


def decided(times, every, **options):
    bars = tt.load_bars(frame([10.0] * len(times), times=times), **options)
    due = period_ends(bars, every)
    for rows in range(20, len(bars), 7):  # no later row has a say
        assert (period_ends(bars.head(rows), every) == due[:rows]).all()
    return [str(time).removesuffix(" 00:00:00")[5:] for time in bars.times[due]]


@pytest.mark.slow
def test_a_period_ends_on_its_last_weekday_or_session():
    # In 2021, 2 April and 31 May were holidays, and 31 July was a Saturday.
    days = pd.bdate_range("2021-03-01", "2021-07-30").drop(["2021-04-02", "2021-05-31"])
    assert decided(days, "1M") == ["03-31", "04-30", "06-01", "06-30", "07-30"]
    assert decided(days, "1M", calendar="XNYS") == ["03-31", "04-30", "05-28", "06-30", "07-30"]
    assert decided(days, "3M") == ["03-31", "06-30"]
    assert decided(days, "1w")[3:6] == ["03-26", "04-05", "04-09"]
    assert decided(days, "1w", calendar="XNYS")[3:6] == ["03-26", "04-01", "04-09"]


def test_a_market_that_never_shuts_decides_on_sundays_and_last_days():
    assert decided(pd.date_range("2021-06-06", "2021-08-02"), "1M") == ["06-30", "07-31"]
    hours = pd.date_range("2021-06-05", "2021-06-22", freq="h")
    assert decided(hours, "1w")[-2:] == ["06-13 23:00:00", "06-20 23:00:00"]


def test_an_account_decides_on_its_first_bar_and_then_at_the_ends_of_months():
    bars = bars_of([10.0] * 45, start="2021-01-27", freq="B")  # row 2 is 29 January
    result = trade(bars, [0.9, 0.5, 0.2], decide_every="1M")
    assert fills(result) == [(1, 90, 10, "order"), (3, -40, 10, "order"), (23, -30, 10, "order")]


def test_accounts_in_months_of_other_lengths_step_as_they_would_alone():
    terms = AccountConfig(short=True, cash_rate=0.05)
    episodes = RandomEpisodes(episode_bars=100)
    base = TradingEnv(
        random_bars(bars=400, freq="B"), account=terms, episodes=episodes, decide_every="1M"
    )
    weights = torch.tensor([0.3, -0.2, 0.4], dtype=torch.float64, requires_grad=True)

    def outcome(env, start=None):
        env = TransformedTradingEnv(env, T.AccountHistory(30))
        step = env.reset()
        if start is not None:
            env.base_env.adopt(start)
        start = env.base_env.state
        for _ in range(3):
            step = env.step_mdp(env.step(step.set("action", weights.expand(len(step), 3))))
        return start, step

    start, together = outcome(base.replace(num_envs=6))
    assert len(set((together["bar"] - start.bar).tolist())) > 1
    for index in range(6):
        _, alone = outcome(base.replace(), start.map(lambda each, i=index: each[i : i + 1]))
        for key in "bar", "equity", "history":
            torch.testing.assert_close(alone[key][0], together[key][index])
        found = (s["equity"][i].sum() for s, i in ((alone, 0), (together, index)))
        torch.testing.assert_close(
            *(torch.autograd.grad(f, weights, retain_graph=True) for f in found)
        )


@pytest.fixture
def members(tmp_path):
    """B joins on row 2, and A's spell ends on row 3. D is never a member."""
    spells = "A,2020-01-01,2021-01-07\nB,2021-01-06,\nC,2020-01-01,\nGONE,2001-01-01,2002-01-01\n"
    (tmp_path / "spells.csv").write_text(f"ticker,start_date,end_date\n{spells}")
    close = {"A": [10] * 6, "B": [8, 9, 10, 10, 10, 10], "C": [20, 10, 10, 10, 10, 10]}
    table = frame(close | {"D": 2.0 ** np.arange(6)})
    return tt.load_bars(table, universe=tmp_path / "spells.csv", drop_suspects=False)


def test_only_members_are_opened_and_one_that_leaves_is_sold_at_the_next_fill(members):
    result = trade(members, [[0.5, 0.5, 0, 0.5]] * 2 + [[0.5, 0.2, 0, 0]])
    assert result.trades["asset"].tolist() == ["A", "B", "A"]
    assert fills(result) == [(1, 50, 10, "order"), (3, 20, 10, "order"), (4, -50, 10, "universe")]


def test_a_holding_outside_the_universe_is_closed(members):
    assert fills(trade(members, [], holdings={"D": 3})) == [(1, -3, 2, "universe")]


def test_ranks_scaling_and_baselines_count_members_and_a_joiner_brings_its_history(members):
    env = account(members, T.ReturnWindow(2), T.Ranks((1,)))
    first = env.reset()
    assert first["tradable"][0].tolist() == [True, True, True, False]
    assert first["returns"][0, 1, :, 0].tolist() == pytest.approx(np.log([9 / 8, 10 / 9]))
    assert (
        first["ranks"][0, :, 0].tolist() == [-0.5, 1, -0.5, 0] and not first["returns"][0, 3].any()
    )
    scaler = T.Normalize()
    account(members, T.ReturnWindow(1), scaler).reset()
    mean = (np.log(0.5) + np.log(10 / 9)) / 11  # A has 2 returns as a member, B has 4 and C has 5
    assert scaler.statistics["returns"][0].item() == pytest.approx(mean)
    held = trade(members, [], fill="close")
    assert held.equity["buy_and_hold"].iloc[-1] == held.equity["equal_weight"].iloc[-1] == 750
    assert held.benchmarks.iloc[-1].tolist() == [0.75, 0.75]


def test_the_new_parts_pass_the_audit():
    bars = with_desk_data(random_bars(bars=200, holes=True, freq="B"))
    terms = AccountConfig(futures=True, short=True, leverage=3, cash_rate=0.02, roll_cost=0.01)
    env = TradingEnv(bars, split(bars).train, scheme=Risk(), account=terms, decide_every="1w")

    def pipeline():
        limits = T.ExposureLimits(0.1, 0.1, {"sector": 0.05})
        return {"limits": limits, "ranks": T.Ranks(), "scale": T.VolatilityScaling()}

    assert audit(env, pipeline, 3) == []


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("env.fee=cost", "neither a number nor a column of data.info. Did you mean 'cost_bp'?"),
        ("env.fee=size", "env.fee=size is 50.0 for A, but should be a fraction"),
        ("env.multiplier=sector", "is x for A, but should be a positive number"),
        ("env.max_group.region=0.1", "needs the region of B"),
        ("env.max_net=0", "env.short=true"),
        ("env.fee=-1", "greater than or equal to 0"),
        ("env.beta_bars=20", "goes with max_beta"),
        ("env.volatility_bars=20", "goes with env=risk"),
        ("env.roll_cost=0.01", "env.futures=true"),
        ("env.futures=true env.short=true env.borrow_rate=0.01", "futures borrow nothing"),
        ("env.short_rate=0.01", "env.short=true"),
        ("env.cash_rate=extra", "differs between assets"),
        ("data.universe=info.csv", "columns asset, start and end"),
        ("data.info=prices.csv", "two rows for A"),
    ],
)
def test_bad_terms_are_refused(cli, typed, message):
    random_frame(assets=2).to_csv("prices.csv", index=False)
    Path("info.csv").write_text("asset,sector,cost_bp,size,region\nA,x,5,50,EU\nB,y,7,1,\n")
    typed = ("data.path=prices.csv", "data.info=info.csv", *typed.split())
    assert message in cli("train", *typed, status=2)


def test_a_run_keeps_the_info_and_the_universe_of_bars_that_were_passed(tmp_path):
    bars = with_desk_data(random_bars(bars=150))
    typed = "frames=64 env.num_envs=4 env.max_group.sector=0.1 policy.hidden=[4] loss.batch_size=64"
    run = tt.train(tt.compose(*typed.split(), f"out={tmp_path}"), bars=bars, quiet=True)
    again = tt.backtest(run.path)
    np.testing.assert_allclose(again.equity, tt.load_result(run).equity)
    assert {"universe", "max_group"} <= set(again.trades["reason"]) and not again.verdict.warnings


@pytest.mark.slow
@needs_shared
def test_one_preset_trains_walks_and_orders_a_monthly_sector_neutral_book(cli):
    path = SHARED / "full" / "dow30.csv.gz"
    sectors = pd.Series(np.arange(30) % 5, tt.load_bars(path).assets, name="sector")
    sectors.rename_axis("asset").to_csv("sectors.csv")
    book = ("--config-dir", ROOT / "examples" / "conf", "preset=neutral")
    data = (f"data.path={path}", "data.info=sectors.csv", "data.end=2023-04-28", "frames=2048")
    cli("train", *book, *data, "out=run")
    cli("walkforward", *book, *data, "out=walk")
    for folder in "run", "walk":
        trades = tt.load_result(folder).trades
        later = trades["time"][trades["time"] > trades["time"].min()]  # than the first decision
        assert (later.dt.day <= 5).all() and later.nunique() > 30
        cli("orders", *book, f"run={folder}", "data.end=2023-04-28", f"out={folder}/orders")
        targets = pd.read_csv(f"{folder}/orders/orders.csv", index_col="asset")["target_weight"]
        assert targets.groupby(sectors).sum().abs().max() < 1e-9 < targets.abs().min()
    assert "Orders, to fill" in cli("orders", "run=run")  # on 5 May, as a new account would


@pytest.mark.slow
@needs_shared
def test_equal_volatility_trend_agrees_with_pandas(cli):
    close = pd.read_csv(MARKETS / "futures.csv.gz", index_col=0, parse_dates=True)
    costs = pd.read_csv(MARKETS / "futures_assets.csv", index_col=0)["cost_bp"] / 1e4
    returns = close.ffill().pct_change().where(close.notna())
    deviation = (returns**2).ewm(span=60, min_periods=20, ignore_na=True).mean() ** 0.5
    sign = np.sign(close.ffill().pct_change(252))
    sign["2000":].rename_axis("time").to_csv("trend.csv")
    weights = (0.2 * sign / (deviation * 252**0.5)).div(deviation.count(axis=1), axis=0)
    # An order needs a price on the deciding close and on the next, and earns from then on.
    held = weights.where(close.notna()).shift().where(close.notna()).ffill().fillna(0)
    net = (held.shift() * returns - held.diff().abs() * costs).sum(axis=1)["2000":]
    data = (f"data.path={MARKETS}/futures.csv.gz", f"data.info={MARKETS}/futures_assets.csv")
    terms = "env=risk env.futures=true env.short=true env.leverage=20 env.delist_after=9999"
    cli("backtest", "actions=trend.csv", *data, *terms.split(), "env.fee=cost_bp", "out=trend")
    found = json.loads(Path("trend/metrics.json").read_text())["agent"]["sharpe"]
    assert found == pytest.approx(net.mean() / net.std() * 252**0.5, abs=0.02)
