"""Envs, data sources and augmentation of the user's own."""

import inspect
import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import ParallelEnv, SerialEnv, TransformedEnv

import trl_trading as tt
from tests.experiment import own_envs
from tests.helpers import (
    ROOT,
    SHARED,
    TINY,
    bars_of,
    frame,
    needs_shared,
    random_bars,
    random_frame,
    scripted,
)
from trl_trading.envs import AccountConfig, SequentialEpisodes, TradingEnv
from trl_trading.evaluation import evaluate
from trl_trading.losses import PPO
from trl_trading.policies import Specs
from trl_trading.training import Callback

slow = pytest.mark.slow
OWN = "tests.experiment.own_envs"
TARGET = ("env=custom", f"env._target_={OWN}.Target", "policy.hidden=[16]")


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return ("--config-dir", str(ROOT / "examples" / "conf"))


def train(tmp_path, *overrides, name="run", **options):
    return tt.train(tt.compose(*overrides, f"out={tmp_path / name}"), quiet=True, **options)


def metrics(run, split="test"):
    return json.loads(Path(run, split, "metrics.json").read_text())


def test_an_extra_cost_is_paid_by_the_agent_and_the_baselines(examples):
    from own_env import Taxed

    terms = {"account": AccountConfig(cash=1000, fee=0), "episodes": SequentialEpisodes()}
    env = TransformedEnv(Taxed(bars_of([10] * 4), tax=0.01, **terms))
    result = evaluate(scripted(env, [0.5]), env)
    assert result.equity["agent"].tolist() == pytest.approx([1000, 995, 995, 995])
    assert result.equity["buy_and_hold"].iloc[-1] == pytest.approx(990)
    assert result.trades["cost"].tolist() == pytest.approx([5])


@slow
def test_a_subclass_is_itself_in_a_run_a_back_test_and_on_paper(cli):
    frame([100.0 + i % 2 for i in range(100)]).to_csv("p.csv", index=False)
    own = (f"env._target_={OWN}.Rent", "+env.rent=7", "data.path=p.csv")
    cli("train", *own, "strategy=cash", "out=run")
    for result in map(tt.load_result, ("run/valid", "run/test")):
        assert result.equity["agent"].diff()[1:].tolist() == pytest.approx(
            [-7] * (len(result.equity) - 1)
        )
    assert tt.backtest("run", "env.rent=3").equity["agent"].diff().iloc[-1] == pytest.approx(-3)
    paper = tt.paper("run", "p.db", "start=2021-04-10").result
    assert paper.equity["agent"].tolist() == pytest.approx([100_000, 99_993, 99_986, 99_979])


@slow
def test_a_subclass_shows_its_entry_to_the_policy_and_survives_save_run(tmp_path):
    env = tt.make_env(config := tt.compose(*TINY, f"env._target_={OWN}.Rent", "+env.rent=1000"))
    assert "paid" in Specs.of(env).observations
    run = tt.save_run(tt.make_learner(config, env).policy, env, tmp_path / "run")
    assert tt.backtest(run).equity["cash"].diff().iloc[-1] == pytest.approx(-1000)


@slow
def test_an_entry_of_a_subclass_is_audited(cli):
    assert "Peeking" in cli("train", *TINY, f"env._target_={OWN}.Peeking", status=2)


@pytest.mark.parametrize("kind", [SerialEnv, pytest.param(ParallelEnv, marks=slow)])
def test_a_policy_sees_the_same_in_a_batch_of_envs(kind):
    make = partial(tt.make_env, tt.compose(*TINY))
    several = kind(2, make)
    try:
        assert Specs.of(several) == Specs.of(make())
    finally:
        several.close(raise_if_closed=False)


def test_a_transform_trains_in_training_rollouts_alone(tmp_path):
    own_envs.Modes.seen.clear()
    run = train(tmp_path, *TINY, "audit=false", transforms=[own_envs.Modes()])
    tt.backtest(run)
    assert {("train", True), ("valid", False), ("test", False)} <= own_envs.Modes.seen
    assert {period for period, is_training in own_envs.Modes.seen if is_training} == {"train"}


@slow
@pytest.mark.parametrize("name", ["FeatureNoise", "AssetSubset"])
def test_augmentation_changes_the_training_and_not_the_test(tmp_path, examples, name):
    run = train(tmp_path, *TINY, f"+transforms.more._target_=own_env.{name}")
    assert run.info["final_weights"] != train(tmp_path, *TINY, name="plain").info["final_weights"]
    actions, first = torch.full((8, 2), 0.3), {}
    for key, source in {"own": run, "plain": tmp_path / "plain"}.items():
        env = tt.make_env(source, "test")
        first[key] = env.step(env.reset().set("action", actions))["next"]
    assert all(first["own"][k].equal(first["plain"][k]) for k in ("returns", "position"))


def test_a_transform_with_weights_is_refused(tmp_path):
    with pytest.raises(tt.UserError, match="Encoder"):
        train(tmp_path, *TINY, transforms=[own_envs.Learnt()])


class Change(Callback):
    def __init__(self, change):
        self.change = change

    def on_start(self, trainer):
        self.change(trainer.env)


@slow
def test_a_callback_changes_the_training_alone(tmp_path):
    def dear(env):
        env.base_env.account = replace(env.base_env.account, fee=0.02)

    def harsh(env):
        env.transform[-1].weight = 5.0

    def curve(name, *callbacks):
        penalty = [own_envs.Constant(weight=1.0)]
        options = {"name": name, "transforms": penalty, "callbacks": callbacks}
        return train(tmp_path, *TINY, "loss.lr=1e-12", **options).curve

    plain, with_fee, with_penalty = curve("a"), curve("b", Change(dear)), curve("c", Change(harsh))
    assert with_penalty["train_reward"].tolist() == pytest.approx(plain["train_reward"] - 4)
    assert (with_fee["train_reward"] < plain["train_reward"] - 0.05).all()
    for changed in with_fee, with_penalty:
        assert changed["valid_score"].tolist() == pytest.approx(plain["valid_score"].tolist(), 1e-4)


def test_a_change_without_effect_is_refused(tmp_path):
    with pytest.raises(tt.UserError, match=r"dataclasses\.replace"):
        train(tmp_path, *TINY, callbacks=[Change(lambda env: setattr(env.base_env, "fee", 0.1))])


def test_an_error_in_a_feature_names_the_users_line(cli):
    said = cli("train", *TINY, f"+transforms.m._target_={OWN}.mistyped", status=2)
    assert "pct_chnage" in said and "own_envs.py:" in said


@dataclass(frozen=True, kw_only=True)
class Same(PPO):
    pass


class Bare(PPO):
    beta: float = 1.0


@slow
def test_an_empty_subclass_of_a_loss_trains_as_its_base(tmp_path):
    large = (*TINY, "collector.frames_per_batch=8192", "loss.batch_size=8192", "frames=8192")
    own = train(tmp_path, *large, f"loss._target_={__name__}.Same", name="own")
    assert own.info["final_weights"] == train(tmp_path, *large).info["final_weights"]


def test_a_loss_that_is_no_dataclass_is_told_so(cli):
    assert "@dataclass" in cli("train", f"loss._target_={__name__}.Bare", "+loss.beta=2", status=2)


def test_reset_starts_at_a_given_bar():
    env = tt.make_env(tt.compose(*TINY))
    assert env.reset(TensorDict({"bar": torch.arange(100, 108)}, [8]))["bar"].tolist() == [
        *range(100, 108)
    ]
    with pytest.raises(tt.UserError, match="can start on the bars"):
        env.reset(TensorDict({"bar": torch.full((8,), 399)}, [8]))


@slow
def test_a_step_can_be_compiled():
    one, other = (tt.make_env(tt.compose(*TINY)) for _ in range(2))
    first, second = (env.reset().set("action", torch.full((8, 2), 0.3)) for env in (one, other))
    compiled = torch.compile(one.step, backend="eager")(first)
    assert compiled["next", "equity"].equal(other.step(second)["next", "equity"])


def test_an_env_describes_itself():
    assert {"bars", "period", "account"} <= inspect.signature(TradingEnv).parameters.keys()
    env = own_envs.Rent(random_bars(), rent=3, account=AccountConfig(fee=0.002))
    assert all(
        part in repr(env) for part in ("Rent([A, B, C]", "2021-01-04", "fee=0.002", "rent=3")
    )


def test_any_env_trains_with_its_gradient_beside_its_own_baselines(cli):
    own = (f"task._target_={OWN}.TargetTask", "+env.steps=4", "loss=pathwise", "loss.horizon=4")
    cli("train", *TARGET, *own, "frames=6400", "out=run")
    found = metrics("run")
    assert found["off"]["mean_return"] == pytest.approx(-1) and found["off"]["length"] == 4
    assert found["agent"]["mean_return"] > -0.01  # an action of 0 gets -4/12
    assert tt.backtest("run").metrics["mean_return"]["agent"] == found["agent"]["mean_return"]


@slow
@pytest.mark.parametrize("loss", ["ppo", "sac", "pathwise"])
def test_a_run_on_any_env_resumes_exactly(tmp_path, loss):
    class Stop(Callback):
        def on_validation(self, trainer, *_):
            if trainer.frames > 1100:
                raise KeyboardInterrupt

    words = (*TARGET, f"loss={loss}", "frames=2048", "validate_every=256", "checkpoint_every=256")
    words += ("collector.frames_per_batch=256",) * (loss != "pathwise")
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, *words, name="cut", callbacks=[Stop()])
    resumed = tt.resume(tmp_path / "cut", quiet=True)
    assert resumed.info["final_weights"] == train(tmp_path, *words).info["final_weights"]


@pytest.mark.parametrize(
    ("word", "message"),
    [("+env.step=4", "steps"), ("data.path=p.csv", "no effect"), ("baselines=[cash]", "task")],
)
def test_a_key_that_a_custom_env_ignores_is_refused(cli, word, message):
    assert message in cli("train", *TARGET, word, status=2)


@slow
def test_a_run_on_synthetic_bars_is_tested_on_all_of_a_file(cli, examples):
    random_frame(assets=1, bars=300).to_csv("p.csv", index=False)
    cli("train", "data._target_=hedging.Brownian", "+data.bars=400", "frames=256", "out=run")
    cli("backtest", "run=run", "data.path=p.csv", "out=real")
    assert len(tt.load_result("real").equity) > 200


@slow
def test_a_sweep_of_any_env_is_compared_for_each_of_its_settings(cli):
    swept = ("+env.steps=2,3", "loss=pathwise", "loss.lr=1e-9,0.01", "seed=0,1", "frames=8192")
    cli("train", "-m", *TARGET, *swept, "out=s")
    cli("compare", "runs=s", "all_configs=true", "out=c")
    table = pd.read_csv("c/table.csv")
    chosen = table[table["chosen"]][["market", "config"]].to_numpy().tolist()
    assert chosen == [[f"env.steps={n}", "loss.lr=0.01"] for n in (2, 3)]
    assert (table["difference"].dropna() < 0).all() and len(table) == 4


@slow
def test_hedging_beats_the_band_on_simulated_prices(cli, examples):
    cli(
        "train",
        *examples,
        "-m",
        "preset=hedging",
        "env.cost=0.002,0.005",
        "out=s",
    )
    for path in tt.load_runs("s")["path"]:
        found = {name: row["mean_return"] for name, row in metrics(path).items()}
        assert found["agent"] >= max(found["band"], found["delta"])


@slow
@needs_shared
def test_hedging_the_real_index_has_less_risk_than_the_delta(cli, examples):
    file = SHARED / "markets" / "sp500_vix_daily.csv.gz"
    periods = ("data.valid_start=2007-01-01", "data.test_start=2010-01-01")
    cli("train", *examples, "preset=hedging", "data=file", f"data.path={file}", *periods, "out=run")
    assert metrics("run")["agent"]["deviation_bp"] < 0.85 * metrics("run")["delta"]["deviation_bp"]


@slow
def test_an_action_that_a_subclass_changes_is_the_one_that_is_ordered(tmp_path):
    run = train(tmp_path, *TINY, f"env._target_={OWN}.Capped", "loss=a2c")
    assert tt.orders(run)["target_weight"].tolist() == pytest.approx([0.1, 0.1])
    assert "whatever Capped() charges" in Path(run, "test", "costs.txt").read_text()


def test_a_setting_that_would_be_lost_is_refused():
    env = own_envs.Rent(random_bars(), rent=3)
    env.rent = 5
    with pytest.raises(tt.UserError, match="Make a new env with rent=5"):
        evaluate(scripted(env, []), env)


@slow
def test_what_needs_a_market_refuses_any_other_env(cli):
    cli("train", *TARGET, "frames=64", "out=run")
    assert metrics("run") != metrics("run", "valid")
    for command in "explain", "orders", "inspect", "paper account=p.db":
        assert "works on a market, not on Target" in cli(*command.split(), "run=run", status=2)
    assert "cannot be audited" in cli("audit", *TARGET[:2], status=2)
    assert "one-hot" in cli("train", "env=custom", f"env._target_={OWN}.Counted", status=2)
