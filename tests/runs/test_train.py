import json
import logging
import shutil
from importlib.metadata import version

import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from tensordict.nn import TensorDictModule

import trl_trading as tt
from tests.evaluation import leaky
from tests.helpers import SHARED, TINY, needs_shared, python, random_frame
from tests.losses.parts import settings
from trl_trading import keys
from trl_trading.experiment.config import Config
from trl_trading.experiment.data import make_bars
from trl_trading.transforms import Observation

ON_A_FILE = [each for each in TINY if not each.startswith("data")]


def train(out, *overrides, **options):
    return tt.train(tt.compose(*overrides, f"out={out}"), quiet=True, **options)


def equity(folder):
    return pd.read_csv(folder / "equity.csv", index_col="time", parse_dates=True)


def test_the_run_folder(tiny_run):
    info, folder = tiny_run.info, tiny_run.path
    assert (info["format"], info["frames"], info["loss"]) == (3, 1024, "ppo")
    assert info["versions"]["torch"] == version("torch")
    assert OmegaConf.load(folder / "config.yaml").policy.hidden == [8]
    for period, start in ("valid", "2000-01-11 00:00"), ("test", "2000-01-14 08:00"):
        curves = equity(folder / period)
        assert (len(curves), curves.index[0]) == (80, pd.Timestamp(start))
        assert (curves.iloc[0] == 100_000).all()
        metrics = json.loads((folder / period / "metrics.json").read_text())
        assert metrics["bars_per_year"] == 8760
        growth = curves["agent"].iloc[-1] / 100_000
        assert metrics["agent"]["total_return"] == pytest.approx(growth - 1)
        costs = pd.read_csv(folder / period / "trades.csv")["cost"].sum()
        assert metrics["agent"]["costs"] == pytest.approx(costs)
    page = (folder / "report.html").read_text()
    assert 'aria-label="Learning curve"' in page and "<script src" not in page


def test_the_kept_policy_is_the_best_on_validation(tmp_path):
    settings = (*TINY, "validate_every=256", "loss.schedule=constant", "loss.lr=0.05")
    run = train(tmp_path / "long", *settings, "frames=4096")
    curve = pd.read_csv(run.path / "curve.csv", index_col="frames")
    best = curve["valid_score"].idxmax()
    assert run.info["kept_at"] == best < 4096
    stopped = train(tmp_path / "short", *settings, f"frames={best}", f"validate_every={best}")
    kept, last = (load_file(r.path / "policy" / "weights.safetensors") for r in (run, stopped))
    assert all(kept[name].equal(last[name]) for name in kept)


def test_a_reloaded_policy_trades_exactly_as_it_did(tiny_run):
    again = tt.backtest(tiny_run.path).equity
    pd.testing.assert_frame_equal(
        again, equity(tiny_run.path / "test"), check_freq=False, rtol=1e-14
    )
    policy, env = tt.load_policy(tiny_run), tt.make_env(tt.compose(*TINY), "test")
    assert isinstance(policy, TensorDictModule)
    last = env.rollout(1000, policy)["next", "equity"][0, -1].item()
    assert last == pytest.approx(again["agent"].iloc[-1])


@pytest.mark.slow
def test_the_seed_decides_the_weights_in_a_new_process(tiny_run, tmp_path):
    python("-m", "trl_trading", "train", *TINY, f"out={tmp_path}/same")
    assert tt.Run(tmp_path / "same").info["final_weights"] == tiny_run.info["final_weights"]
    other = train(tmp_path / "other", *TINY, "seed=1")
    assert other.info["final_weights"] != tiny_run.info["final_weights"]


@pytest.mark.parametrize("cut", [320, 333, 390])
@pytest.mark.slow_variants
def test_later_bars_change_nothing_earlier(tiny_run, tmp_path, cut):
    table = make_bars(Config.of(tt.compose(*TINY))).to_frame()
    later = table["time"] >= table["time"].unique()[cut]
    table.loc[later, ["open", "high", "low", "close", "signal"]] *= 1.03
    run = train(tmp_path, *TINY, bars=table)
    for name in ("policy/weights.safetensors", "policy/transforms.safetensors", "valid/equity.csv"):
        assert (run.path / name).read_bytes() == (tiny_run.path / name).read_bytes()
    altered, original = equity(run.path / "test"), equity(tiny_run.path / "test")
    assert altered[: cut - 320].equals(original[: cut - 320]) and not altered.equals(original)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_torch_state_neither_matters_nor_changes(tiny_run, tmp_path, mode):
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    generator = torch.get_rng_state()
    try:
        with mode():
            run = train(tmp_path, *TINY)
            assert not torch.is_grad_enabled()
        assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float64, 2)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(1)
    assert torch.get_rng_state().equal(generator)
    assert run.info["final_weights"] == tiny_run.info["final_weights"]


@pytest.mark.slow
def test_a_nan_stops_the_run_with_its_key_asset_and_time(tmp_path):
    with pytest.raises(tt.UserError, match="'broken' is nan for S1 at 2000-01-05 04:00"):
        train(tmp_path, *TINY, transforms=[leaky.Broken()])


@pytest.mark.slow
def test_a_run_keeps_data_that_was_passed_and_asks_again_for_transforms(tmp_path):
    chosen = (*ON_A_FILE, "audit=false")
    run = train(tmp_path / "run", *chosen, bars=random_frame(), transforms=[leaky.honest()])
    expected = equity(run.path / "test")["agent"].tolist()
    assert tt.backtest(run).equity["agent"].tolist() == pytest.approx(expected)
    moved = shutil.move(run.path, tmp_path / "moved")
    with pytest.raises(tt.UserError, match="honest passed in Python"):
        tt.backtest(moved)
    again = tt.backtest(moved, transforms=[leaky.honest()])
    assert again.equity["agent"].tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_a_back_test_on_other_data_keeps_the_statistics_and_the_test_date(tmp_path, caplog):
    table = random_frame(bars=200)
    run = train(tmp_path, *ON_A_FILE, bars=table[table["time"] < "2021-06-03"])
    before = equity(run.path / "test")["agent"]
    # Much older bars differ, there are more new ones, and one more asset.
    table.loc[table["time"] == "2021-01-04", "close"] *= 1.000001
    longer = pd.concat([table, table[table["asset"] == "A"].assign(asset="0")])
    with caplog.at_level(logging.WARNING):
        after = tt.backtest(run, bars=longer).equity["agent"]
    assert after[: len(before)].tolist() == pytest.approx(before.tolist()) and len(after) == 80
    assert "does not know 0" in caplog.text
    with pytest.raises(tt.UserError, match="same bar size"):
        tt.backtest(run, bars=random_frame(freq="h"))


@needs_shared
@pytest.mark.slow
def test_thirty_real_stocks(cli):
    said = cli("train", f"data.path={SHARED}/full/dow30.csv.gz", "frames=8192", "out=run")
    assert "30 assets" in said and "DOW (2019-03-20)" in said
    trades = pd.read_csv("run/valid/trades.csv")
    assert trades.loc[trades["asset"] == "DOW", "time"].min() > "2019-03-20"


@needs_shared
@pytest.mark.slow
def test_minute_fx_with_signals_at_ten_times_leverage(tmp_path):
    path = f"data.path={SHARED}/full/eurusd_m1.csv.gz"
    account = ("env=signals", "env.short=true", "env.leverage=10", "env.maintenance_margin=0.03")
    costs = ("env.fee=0", "env.spread=0.0001", "env.decide_every=10", "env.flatten_at=17:00")
    run = train(tmp_path, *account, *costs, path, "frames=16384", "validate_every=16384")
    held = pd.read_csv(run.path / "test" / "weights.csv")["eurusd_m1"].abs()
    assert 2 < held.max() < 11


@needs_shared
@pytest.mark.slow
def test_hourly_bitcoin_with_brackets(tmp_path):
    settings = ("env=brackets", "env.short=true", "env.funding_rate=0.0001", "frames=16384")
    run = train(tmp_path, *settings, f"data.path={SHARED}/full/btcusd_1h.csv.gz")
    reasons = set(pd.read_csv(run.path / "test" / "trades.csv")["reason"])
    assert {"stop_loss", "take_profit"} <= reasons


def test_transforms_that_pathwise_has_been_through_can_be_used_again(tmp_path):
    class Remembering(Observation):
        shape = (1,)

        def observe(self, tensordict):
            self.last = tensordict[keys.EQUITY].float().log().view(-1, 1)
            return self.last

    chosen = (*settings("pathwise"), "frames=64", "audit=false")
    run = train(tmp_path, *chosen, transforms=[Remembering("seen")])
    saved = json.loads((tmp_path / "test" / "metrics.json").read_text())["agent"]["total_return"]
    assert tt.backtest(run).metrics.loc["agent", "total_return"] == pytest.approx(saved)
