"""Working a parent order: the env's arithmetic, its baselines, the verdict, and child orders."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torchrl.envs import check_env_specs

import trl_trading as tt
from tests.helpers import SHARED, bars_of, needs_shared
from trl_trading.data import Period
from trl_trading.data.synthetic import intraday
from trl_trading.envs import ExecutionEnv
from trl_trading.evaluation.execution import (
    baseline_schedules,
    execution_verdict,
    following,
    work_orders,
)
from trl_trading.transforms import market_feature

slow = pytest.mark.slow
QUICK = ("preset=execution", "frames=4096", "env.num_envs=64", "validate_every=4096")
FREE = {"spread": 0.0, "impact": 0.0}
# Almgren and Chriss: a million shares at $50, where 5 million trade a day.
THEIRS = {
    "size": 0.2,
    "deadline": 5,
    "benchmark": "arrival",
    "spread": 0.125 / 50,
    "impact_exponent": 1.0,
}
THEIRS |= {"impact": 2.5e-6 * 5e6 / 50, "lasting_impact": 2.5e-7 * 5e6 / 50}
DOLLARS = 5e7 / 1e4  # in a bp of the order
TABLE = {
    0: ([800_000, 600_000, 400_000, 200_000], 662_500, 1_040_673),
    1e-6: ([541_956, 289_854, 147_897, 62_142], 911_227, 603_431),
    2e-6: ([428_599, 182_933, 76_296, 27_643], 1_140_715, 449_368),
}


def days(last, volume, count=6, **fields):
    """Hourly sessions at 100 with a volume of 100, 100 and 200. The last has these bars."""
    times = (pd.bdate_range("2024-03-04", periods=count) + pd.Timedelta(hours=10)).to_numpy()
    times = (times[:, None] + np.arange(3) * np.timedelta64(1, "h")).ravel()
    flat, usual = [100.0] * (3 * count - 3), [100, 100, 200] * (count - 1)
    fields = {name: flat + values for name, values in fields.items()}
    return bars_of(flat + last, times=times, volume=usual + volume, **fields)


def worked(bars, left=None, **options):
    """The figures of the purchase and the sale, on a schedule or else on the volume curve."""
    env = ExecutionEnv(bars, Period("test", 0, len(bars), range(0)), size=0.25, **FREE | options)
    agent = lambda step: step.set("action", torch.zeros(len(step), 1))  # noqa: E731
    return work_orders(
        env, agent if left is None else following(np.tile(left, (len(env.parents), 1)))
    )


def test_slippage_against_the_days_vwap_and_the_arrival_price():
    bars = days([100, 102, 104], [200, 100, 100])
    orders, traded = worked(bars)
    assert traded[0].tolist() == pytest.approx([0.25, 0.25, 0.5], abs=1e-3)
    orders, _ = worked(bars, [1, 0.75, 0.5])
    assert orders["slippage_bp"].tolist() == pytest.approx([1e4 / 101.5, -1e4 / 101.5])
    assert worked(bars, [1, 0.75, 0.5], benchmark="arrival")[0]["slippage_bp"][0] == pytest.approx(
        250
    )


@pytest.mark.parametrize(
    ("fields", "price"),
    [
        ({}, 102),
        ({"high": [100, 106, 100], "low": [100, 101, 100]}, 103),
        ({"high": [100, 106, 100], "low": [100, 101, 100], "vwap": [100, 105, 100]}, 105),
    ],
)
def test_a_fill_is_at_the_bars_vwap_or_else_its_typical_price(fields, price):
    orders, _ = worked(days([100, 102, 100], [1, 1, 1], **fields), [1, 1, 0], benchmark="arrival")
    assert orders["slippage_bp"][0] == pytest.approx(100 * (price - 100))


@pytest.mark.parametrize(
    ("options", "cost", "impact"),
    [
        ({"spread": 0.002, "fee": 0.0005}, 15, 0),
        # Half of 100 units goes into a volume of 200, and half into one of 50.
        ({"impact": 0.01}, 75, 75),
        ({"impact": 0.01, "impact_exponent": 1.0}, 62.5, 62.5),
        # The first half is an eighth of a day's volume. The second pays its move, two bars later.
        ({"lasting_impact": 0.08}, 50, 50),
        ({"lasting_impact": 0.08, "impact_decay": 0.5}, 12.5, 12.5),
    ],
)
def test_costs_are_as_worked_by_hand(options, cost, impact):
    orders, _ = worked(days([100] * 3, [200, 100, 50]), [1, 0.5, 0.5], **options)
    assert orders["slippage_bp"].tolist() == pytest.approx([cost] * 2)
    assert orders["impact_bp"].tolist() == pytest.approx([impact] * 2)


@pytest.mark.parametrize(
    ("options", "last", "expected"),
    [
        ({"max_volume_share": 0.1}, [100] * 3, [0.2, 0.1, 0.7]),
        ({}, [100, np.nan, 100], [0.5, 0, 0.5]),
        ({"deadline": "12:00"}, [100] * 3, [0.5, 0.5]),
        ({"start": "11:00"}, [100] * 3, [0.5, 0.5]),
    ],
)
def test_what_is_left_is_traded_at_the_deadline(options, last, expected):
    left = [1, 0.5, 0.25][: len(expected)]
    assert worked(days(last, [200, 100, 50]), left, **options)[1][0].tolist() == pytest.approx(
        expected
    )


def test_a_half_day_ends_early_whatever_trades_after_it_and_summer_time_moves_nothing():
    table = intraday(days=70, assets=3)
    is_shut = table["time"].between("2024-03-20 13:00", "2024-03-20 16:00")
    table = table[~is_shut | ((table["asset"] == "RANDOM_0") & (table["time"].dt.hour == 14))]
    in_utc = table.assign(
        time=table["time"].dt.tz_localize("America/New_York").dt.tz_convert("UTC")
    )
    (orders, traded), (same, _) = (worked(tt.load_bars(each)) for each in (table, in_utc))
    assert ((traded > 0).sum(1) == np.where(orders["day"] == "2024-03-20", 7, 13)).all()
    pd.testing.assert_frame_equal(orders, same)


def test_it_is_a_torchrl_env_whose_gradient_is_that_of_its_rewards():
    env = tt.make_env(tt.compose(*QUICK, "env.lasting_impact=0.1", "env.impact_decay=0.2"))
    check_env_specs(env)

    def total(action):
        env.set_seed(1)
        steps = env.rollout(
            13, lambda step: step.set("action", action.expand(64, 1)), trust_policy=True
        )
        return steps["next", "reward"].sum()

    action = torch.tensor(0.1, requires_grad=True)
    total(action).backward()
    assert action.grad.item() == pytest.approx(
        (total(action + 0.002) - total(action - 0.002)).item() / 0.004, 0.01
    )


def their_market(blocks):
    """Weeks that each start at $50, and then move by every mix of $0.95 up and down in turn."""
    signs = 1 - 2 * (np.arange(blocks)[:, None] >> np.arange(4) & 1)
    prices = 50 + 0.95 * np.pad(signs, [(0, 0), (1, 0)]).cumsum(1).ravel()
    return bars_of(prices, open=prices, volume=[5e6] * len(prices), freq="B")


@pytest.mark.parametrize("aversion", TABLE)
def test_almgren_and_chrisss_schedules_cost_what_they_say(aversion):
    held, cost, deviation = TABLE[aversion]
    bars = their_market(48)
    env = ExecutionEnv(
        bars, Period("test", 160, 240, range(0)), risk_aversion=aversion * DOLLARS, **THEIRS
    )
    orders, _ = work_orders(env, following(np.tile([1e6, *held], (32, 1)) / 1e6))
    assert DOLLARS * orders["slippage_bp"].mean() == pytest.approx(cost, 1e-5)
    assert DOLLARS * orders["before_costs_bp"].std(ddof=0) == pytest.approx(deviation, 1e-5)
    assert DOLLARS * -orders["reward"].mean() == pytest.approx(cost + aversion * deviation**2, 1e-5)
    env.volatility[:] = 190  # in place of its estimate
    assert (1e6 * baseline_schedules(env)["almgren_chriss"][0, 1:]).tolist() == pytest.approx(
        held, abs=1
    )


@slow
@pytest.mark.parametrize(
    ("words", "slack"), [("loss=pathwise", 0.01), ("loss=ppo frames=200000", 0.05)]
)
def test_the_optimal_schedule_is_learnt(tmp_path, words, slack):
    signs = np.random.default_rng(0).choice([-0.95, 0.95], (4000, 4))
    prices = 50 + np.pad(signs, [(0, 0), (1, 0)]).cumsum(1).ravel()
    bars = bars_of(prices, open=prices, volume=[5e6] * len(prices), freq="B")
    own = [
        f"env.{key}={value}" for key, value in (THEIRS | {"risk_aversion": 1e-6 * DOLLARS}).items()
    ]
    run = tt.train(
        tt.compose("env=execution", *own, *words.split(), f"out={tmp_path}/run"),
        bars=bars,
        quiet=True,
    )
    # Its expected cost and variance, on the market in which each path is equally frequent.
    env = ExecutionEnv(
        their_market(48), Period("test", 160, 240, range(0)), risk_aversion=1e-6 * DOLLARS, **THEIRS
    )
    objective = DOLLARS * -work_orders(env, run.policy)[0]["reward"].mean()
    assert objective == pytest.approx(911_227 + 1e-6 * 603_431**2, slack)


@pytest.mark.slow
def test_the_verdict_is_calibrated_and_never_rests_on_the_model_of_impact():
    def share_of_edges(saving, modelled=0.0):
        rng, verdicts = np.random.default_rng(0), []
        for _ in range(200):
            prices = np.abs(rng.standard_t(4, (2, 60)) * rng.lognormal(2, 0.5, 60)) * [
                [1 - saving],
                [1],
            ]
            table = {"day": np.tile(np.arange(60), 2), "agent": np.repeat(["agent", "vwap"], 60)}
            losses = {
                "price_loss_bp": prices.ravel(),
                "loss_bp": (prices + np.array([[0], [modelled]])).ravel(),
            }
            verdicts.append(execution_verdict(pd.DataFrame(table | losses)).verdict)
        return np.mean(np.array(verdicts) == "edge")

    assert max(share_of_edges(0.0), share_of_edges(0.0, modelled=20.0)) <= 0.07
    assert share_of_edges(0.5) >= 0.8


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("execution") / "run"
    return tt.train(tt.compose("preset=execution", "frames=200000", f"out={out}"), quiet=True)


@slow
def test_the_preset_needs_no_file_and_works_on_other_symbols(run, cli):
    found = json.loads(Path(run, "test", "metrics.json").read_text())
    assert {"agent", "twap", "vwap"} <= found.keys() and found["agent"]["orders"] == 2 * 8 * 24
    assert found["agent"]["tracking_error_bp"] < 0.9 * found["vwap"]["tracking_error_bp"]
    intraday(assets=2, seed=1).replace({"RANDOM_0": "X", "RANDOM_1": "Y"}).to_csv(
        "p.csv", index=False
    )
    cli("backtest", f"run={run.path}", "data.path=p.csv", "env.size=0.04", "out=other")
    assert set(pd.read_csv("other/parent_orders.csv")["asset"]) == {"X", "Y"}


@slow
def test_timing_the_price_of_a_random_walk_is_no_edge(cli):
    cli(
        "train",
        "-m",
        "preset=execution",
        "env.benchmark=arrival",
        "frames=200000",
        "seed=0,1",
        "out=s",
    )
    assert tt.compare("s").verdict.verdict != "edge"


@slow
@needs_shared
def test_the_preset_tracks_real_stocks_better_than_the_static_curve(cli):
    file = SHARED / "intraday" / "us_stocks_5min.csv.gz"
    cli(
        "train",
        "preset=execution",
        f"data.path={file}",
        "data.test_start=2025-11-12",
        "frames=2000000",
        "out=run",
    )
    own, curve, twap = map(
        json.loads(Path("run/test/metrics.json").read_text()).get, ("agent", "vwap", "twap")
    )
    assert [each["tracking_error_bp"] for each in (curve, twap)] == pytest.approx(
        [13.9, 18.0], 0.03
    )
    assert own["tracking_error_bp"] < 0.95 * curve["tracking_error_bp"]
    assert own["impact_bp"] < 1.02 * curve["impact_bp"]


@market_feature
def share_of_the_day(bars):
    volume = bars["volume"]
    return volume / volume.groupby(volume.index.date).transform("sum")


class Knowing(ExecutionEnv):
    def _observe(self, parent, step, entries):
        seen = super()._observe(parent, step, entries)
        seen["observation"][:, 0] = self._table["market"][parent, step][:, 0]
        return seen


@slow
def test_the_audit_finds_what_knows_the_rest_of_the_day(cli):
    assert "No look-ahead" in cli("audit", "preset=execution", "env.benchmark=arrival")
    assert "leaks" in cli(
        "train", *QUICK, f"+transforms.x._target_={__name__}.share_of_the_day", status=2
    )
    assert "'observation' leaks" in cli(
        "train", *QUICK, f"env._target_={__name__}.Knowing", status=2
    )


@slow
@pytest.mark.parametrize("words", ["loss=ppo policy=gru", "loss=sac", "loss=a2c collector=sync"])
def test_it_takes_our_features_policies_and_losses(cli, words):
    window = "+transforms.w._target_=trl_trading.transforms.ReturnWindow"
    cli("train", *QUICK, window, *words.split(), "out=run")
    stored = json.loads(Path("run/test/metrics.json").read_text())["agent"]
    assert tt.backtest("run").metrics.loc["agent"].to_dict() == pytest.approx(stored)


@slow
def test_child_orders_repeat_the_back_test_bar_by_bar(run, cli):
    table, result = intraday(), tt.backtest(run)
    order = len(result.env.parents) - 1  # the sale of the last asset, on the last day
    size, done = result.env.parents["quantity"][order], 0.0
    for step, end in enumerate(table["time"].unique()[-14:-1]):
        # The first file ends with the day before. Later ones have today's bars alone.
        table[table["time"].between(end.normalize(), end)].to_csv("today.csv", index=False)
        Path("parents.csv").write_text(
            f"Symbol,Side,Quantity,Filled\nRANDOM_7,SELL,{size},{done}\n"
        )
        (child,) = tt.orders(run, "data.path=today.csv", parents="parents.csv", allow_stale=True)[
            "quantity"
        ]
        assert -child / size == pytest.approx(result.fills["agent"][order, step], abs=1e-5)
        done -= child
    assert done == pytest.approx(size)


@slow
@pytest.mark.parametrize(
    ("row", "words", "message"),
    [
        ("RANDOM_1,buy,1000,0,", "", "stale"),
        ("NONE,buy,1000,0,", "allow_stale=true", "which the data lacks"),
        ("RANDOM_1,,1000,0,", "allow_stale=true", "needs a side"),
        ("RANDOM_1,buy,1000,1001,", "allow_stale=true", "more than the whole order"),
        ("RANDOM_1,buy,1000,0,20:00", "allow_stale=true", "outside the session"),
        ("RANDOM_1,buy,1e12,0,", "allow_stale=true", "more than a day's mean volume"),
    ],
)
def test_doubtful_parent_orders_are_refused(run, cli, row, words, message):
    Path("p.csv").write_text(f"asset,side,quantity,done,deadline\n{row}\n")
    assert message in cli("orders", f"run={run.path}", "parents=p.csv", *words.split(), status=2)


@slow
def test_child_orders_know_the_clock_the_calendar_and_the_deadline(run, cli):
    table = intraday(days=240, assets=2)  # the day after Thanksgiving is a half day
    table["time"] = table["time"].dt.tz_localize("America/New_York").dt.tz_convert("UTC")
    table[table["time"] < "2024-11-29 17:30Z"].to_csv("p.csv", index=False)
    words = ("orders", f"run={run.path}", "parents=o.csv", "data.path=p.csv", "allow_stale=true")

    def orders(columns, cells, *more, status=2):
        Path("o.csv").write_text(
            f"asset,side,quantity,done,{columns}\nRANDOM_1,buy,900,200,{cells}"
        )
        return cli(*words, *more, status=status)

    assert "no effect" in orders("limit", "50")
    assert "data.timezone" in orders("deadline", "15:00")
    assert "past its deadline" in orders("due", "11:00", "data.timezone=America/New_York")
    orders("note", "", "data.calendar=XNYS", "out=last", status=0)
    last = pd.read_csv("last/orders.csv").iloc[0]
    assert (last["quantity"], last["deadline"]) == (700, "13:00")


@slow
def test_a_run_resumes(cli):
    cli("train", *QUICK, "out=run")
    assert "8,192" in cli("resume", "run=run", "frames=8192")
