"""Faults that users have met in other toolkits. Most are tested beside the part that they touch."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trl_trading as tt
from tests.helpers import TINY, account, bars_of, fills, frame, python, trade
from trl_trading.collectors.workers import torchrl_collectors


def test_a_late_listing_runs_from_the_first_day_and_is_not_traded_before_it():
    bars = bars_of({"A": [1.0] * 100, "B": [np.nan] * 40 + [10.0] * 60})
    result = trade(bars, [[0, 0.5]] * 99)
    assert len(result.equity) == 100 and bars["close"]["B"][:40].isna().all()
    assert fills(result) == [(41, 50, 10, "order")]


def test_one_missing_day_is_reported_and_has_no_fill(cli):
    frame({"A": np.arange(100.0, 150), "B": np.arange(200.0, 250)}).drop(69).to_csv("gap.csv")
    assert "Gaps: B (1 bar)" in cli("data", "data.path=gap.csv")
    bars = tt.load_bars("gap.csv")
    assert bars["close"].iloc[20].tolist() == [120, 220]
    trades = trade(bars, [[0.4, 0.1], [0.1, 0.4]] * 24).trades
    assert trades.loc[trades["time"] == bars.times[19], "asset"].tolist() == ["A"]


def test_five_minute_bars_may_come_newest_first(tmp_path):
    table = frame(100 + np.arange(300.0), freq="5min")
    table[::-1].to_csv(tmp_path / "reversed.csv", index=False)
    result = trade(tt.load_bars(tmp_path / "reversed.csv"), [0.5], fill="close")
    assert result.equity["agent"].tolist() == pytest.approx((1000 + 5 * np.arange(300)).tolist())


def test_yahoos_columns_are_found_by_name_in_both_layouts(tmp_path):
    days = [f"2024-01-0{day}" for day in range(1, 6)]
    old = ["Date,Open,High,Low,Close,Adj Close,Volume", *(f"{d},10,13,9,12,12,700" for d in days)]
    new = ["Price,Close,High,Low,Open,Volume", "Ticker,X,X,X,X,X", "Date,,,,,"]
    for lines in old, [*new, *(f"{day},12,13,9,10,700" for day in days)]:
        (tmp_path / "X.csv").write_text("\n".join(lines))
        rows = tt.load_bars(tmp_path / "X.csv").to_frame()
        found = rows[["asset", "open", "high", "low", "close", "volume"]].to_numpy().tolist()
        assert found == [["X", 10, 13, 9, 12, 700]] * 5


def test_a_close_of_zero_is_refused_and_a_missing_one_is_untradable():
    def with_seventh(value):
        return bars_of({"A": [5.0] * 20, "B": np.where(np.arange(20) == 6, value, 5.0)})

    with pytest.raises(tt.UserError, match="close of B at 2021-01-10 is 0"):
        with_seventh(0.0)
    steps = account(with_seventh(np.nan)).rollout(19)[0]
    assert (~steps["tradable"]).nonzero().tolist() == [[6, 1]]
    assert steps["next", "equity"].isfinite().all()


def test_collected_batches_keep_the_truncation_flag():
    env = tt.make_env(tt.compose(*TINY, "env.num_envs=1", "env.episode_bars=10"))
    collector = torchrl_collectors.Collector(
        env, env.rand_action, frames_per_batch=32, total_frames=32, trust_policy=True
    )
    (batch,) = collector
    assert batch["next", "truncated"].flatten().nonzero().flatten().tolist() == [9, 19, 29]


@pytest.mark.parametrize(("freq", "rate"), [("B", 252), ("h", 8760)])
def test_the_sharpe_ratio_is_scaled_by_the_datas_own_year(freq, rate):
    returns = np.random.default_rng(0).normal(0.001, 0.01, 100)
    result = trade(bars_of(np.cumprod([100, *(1 + returns)]), freq=freq), [1.0], fill="close")
    expected = returns.mean() / returns.std(ddof=1) * rate**0.5
    assert result.metrics["sharpe"]["agent"] == pytest.approx(expected)
    assert result.metrics_json()["bars_per_year"] == rate


class Work(TorchDispatchMode):
    """Counts the numbers that torch writes."""

    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        made = function(*args, **(kwargs or {}))
        if isinstance(made, torch.Tensor) and not function.is_view:
            self.numbers += made.numel()
        return made


def test_a_step_does_the_same_work_on_a_hundred_times_the_bars():
    def work(bars):
        env = tt.make_env(tt.compose("data=planted", f"data.bars={bars}", "env.short=true"))
        step = env.reset()
        with Work() as counted:
            for _ in range(20):
                step = env.step_and_maybe_reset(env.rand_action(step))[1]
        return counted.numbers

    assert work(200_000) == work(2000) > 0


@pytest.mark.slow
def test_500_steps_go_on_to_1000_in_a_new_process(cli):
    small = (*TINY, "env.num_envs=10", "collector.frames_per_batch=100", "loss.schedule=constant")
    cli("train", *small, "frames=500", "out=cut")
    python("-m", "trl_trading", "resume", "run=cut", "frames=1000")
    cli("train", *small, "frames=1000", "out=whole")
    cut, whole = (tt.Run(name).info for name in ("cut", "whole"))
    assert (cut["frames"], cut["final_weights"]) == (1000, whole["final_weights"])
