"""Training does what was asked, and evaluation neither disturbs it nor differs from a back-test."""

import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import Compose, SerialEnv, TransformedEnv

import trl_trading as tt
from tests import own_parts
from tests.helpers import TINY, account, random_bars
from trl_trading import envs, losses
from trl_trading.data import split
from trl_trading.envs.attributes import AttributeState
from trl_trading.envs.episodes import _warn_of_seed
from trl_trading.envs.transformed import TransformedTradingEnv
from trl_trading.evaluation import Validation, evaluate
from trl_trading.training import Trainer
from trl_trading.transforms import DifferentialSharpe, LogReturn, Reward

SMALL = (*TINY, "data.bars=200", "frames=512", "audit=false")


def own(name, key="+transforms.mine"):
    return f"{key}._target_=tests.own_parts.{name}"


def small_env(*overrides, **options):
    return tt.make_env(tt.compose(*SMALL, *overrides), **options)


@pytest.mark.parametrize("part", [own("RunningMean"), own("EverySecond"), own("Averaged", "env")])
def test_how_often_it_validates_does_not_change_the_weights(part):
    def weights(every):
        torch.manual_seed(0)
        env = small_env(part)
        validate = Validation(env, split(env.bars).valid)
        learner = losses.PPO(batch_size=64, epochs=1).learner(env)
        trainer = Trainer(learner, env, frames=512, validate=validate, validate_every=every)
        trainer.run()
        return trainer.weights_hash()

    assert weights(64) == weights(512)


@pytest.mark.parametrize(
    "part",
    [
        own("WithDropout", "policy"),
        own("LateMean"),
        own("PerAccount"),
        own("EverySecond"),
        "+transforms.it={_target_:torchrl.envs.ActionDiscretizer,num_intervals:3}",
        "+transforms.it={_target_:torchrl.envs.TimeMaxPool,in_keys:[account],T:3}",
        "+transforms.it._target_=torchrl.envs.InitTracker",
    ],
)
@pytest.mark.slow_variants
def test_the_test_result_is_that_of_the_reloaded_run(tmp_path, part):
    run = tt.train(tt.compose(*SMALL, part, f"out={tmp_path / 'run'}"), quiet=True)
    tt.backtest(run.path).save(tmp_path / "again")
    test, again = (Path(each, "equity.csv") for each in (run.path / "test", tmp_path / "again"))
    assert test.read_text() == again.read_text()


def test_a_stateful_transform_that_was_passed_gives_the_same_result_each_time(tmp_path):
    config = tt.compose(*SMALL, f"out={tmp_path}")
    run = tt.train(config, transforms=[own_parts.EverySecond()], quiet=True)
    stored = Path(run.path, "test", "equity.csv").read_text()
    assert [tt.backtest(run).equity.to_csv() for _ in range(2)] == [stored] * 2


def test_statistics_in_a_submodule_that_prepare_makes_reach_a_derived_env():
    env = small_env(transforms=[own_parts.LateMean()])
    env.transform[-1].mean.value.fill_(7)
    derived = envs.derive(env, num_envs=1)
    assert derived.reset()["running"].item() == pytest.approx(7 * 0.95)
    assert env.transform[-1].mean.value == 7


def test_a_run_that_could_not_be_loaded_is_refused_before_it_trains(cli):
    assert "could not be loaded again" in cli("train", *SMALL, own("Unloadable"), "out=a", status=2)
    assert not Path("a").exists()


def test_plain_attributes_go_on_in_a_copy():
    def make():
        env = account(random_bars(), own_parts.EverySecond(), scheme=own_parts.Averaged())
        return env, AttributeState(env)

    (first, watched), (second, restored) = make(), make()
    first.rollout(5)
    restored.loads(watched.dumps())
    assert second.transform[0].count == 5 and second.scheme.recent.maxlen == 3
    assert_close(list(second.scheme.recent), list(first.scheme.recent))


def test_a_network_behind_a_function_acts_in_eval_mode_and_keeps_its_own():
    dropout, env = torch.nn.Dropout(0.5), account(random_bars(bars=20, assets=1))
    result = evaluate(lambda step: step.set("action", dropout(torch.full((1, 1), 0.4))), env)
    assert result.weights["A"][1:].between(0.35, 0.45).all() and dropout.training


def trained(algorithm, **options):
    torch.manual_seed(0)
    env = small_env()
    trainer = Trainer(algorithm.learner(env), env, frames=256, **options)
    trainer.run()
    return trainer


def test_a_loss_for_each_sample_counts_by_its_mean():
    each, mean = (
        own_parts.PolicyGradient(reduce=f, batch_size=64) for f in (torch.clone, torch.mean)
    )
    assert trained(each).weights_hash() == trained(mean).weights_hash()


def test_a_loss_that_never_reaches_the_actor_is_a_warning(caplog):
    trained(own_parts.PolicyGradient(reduce=torch.detach, batch_size=64))
    assert "has not changed the policy" in caplog.text


def test_the_best_finite_score_is_kept():
    scores = iter([math.nan, 1.0, math.inf, 2.0, math.nan, 0.5, -math.inf, 0.0])
    trainer = trained(
        losses.Pathwise(horizon=4), validate=lambda _: {"score": next(scores)}, validate_every=32
    )
    assert (trainer.best["score"], trainer.best["frames"]) == (2.0, 128)


def test_sparsity_says_when_it_has_nothing_to_act_on(caplog):
    env = small_env()
    losses.PPO(sparsity=0).learner(env, own_parts.WithoutInlet)
    losses.PPO().learner(env)
    assert not caplog.text
    losses.PPO().learner(env, own_parts.WithoutInlet)
    assert "loss.sparsity=0.3 has no effect" in caplog.text


@pytest.mark.parametrize("kind", [losses.Pathwise, own_parts.OwnPathwise])
def test_interest_alone_has_a_sharpe_ratio_of_zero(kind):
    def in_cash(step):
        return step.set("action", torch.zeros_like(step["position"]).float())

    algorithm, env = kind(objective="sharpe"), small_env("env.cash_rate=0.02")
    assert abs(Validation(env, env.period, algorithm.utility)(in_cash)["score"]) < 1e-6
    assert (
        abs(algorithm.learner(env).loss(env.rollout(8, in_cash, trust_policy=True))["loss_utility"])
        < 1e-6
    )
    moments = account(random_bars(), DifferentialSharpe(), cash_rate=0.02).rollout(
        8, in_cash, trust_policy=True
    )
    assert moments["next", "sharpe_moments"][..., 0].abs().max() < 1e-15


class _Negated(Reward):
    """It adds an inverse hook, of which its base class says that it has none."""

    def reward(self, before, after):
        return after["equity"] - before["equity"]

    def _inv_call(self, tensordict):
        return tensordict.set("action", 1 - tensordict["action"])


@pytest.mark.parametrize("parts", [[_Negated], [LogReturn, own_parts.EndsOnALoss]])
def test_the_lean_env_does_as_torchrl_with_a_users_own_hooks(parts):
    def steps(kind):
        torch.manual_seed(0)
        env = kind(envs.TradingEnv(random_bars(), num_envs=4), Compose(*(p() for p in parts)))
        step = env.reset()
        for _ in range(10):
            done, step = env.step_and_maybe_reset(env.rand_action(step))
            assert step["is_init"].equal(done["next", "terminated"])
            yield step.to_dict()

    assert_close(list(steps(TransformedTradingEnv)), list(steps(TransformedEnv)), rtol=0, atol=0)


def test_a_derived_env_follows_its_parents_seed():
    one, two = (envs.derive(small_env(f"seed={seed}")).reset()["bar"] for seed in (1, 2))
    assert not one.equal(two)


def test_copies_of_an_env_with_one_seed_are_a_warning(caplog):
    _warn_of_seed.cache_clear()
    seeded = SerialEnv(2, small_env)
    seeded.set_seed(0)
    assert not torch.equal(*seeded.reset()["bar"]) and not caplog.text
    SerialEnv(2, small_env).reset()
    assert "play identical episodes" in caplog.text


@pytest.mark.parametrize("loss", [losses.SAC, losses.TD3, losses.DDPG])
def test_placing_a_learner_moves_the_networks_that_torchrl_holds_apart(loss, monkeypatch):
    learner = loss().learner(small_env())
    monkeypatch.setattr(torch.optim, "Adam", lambda *_, **__: None)  # fused on real devices only
    monkeypatch.setattr(losses.off_policy, "SoftUpdate", lambda *_, **__: None)  # it reads storage
    apart = [
        v for v in vars(learner.to_device("meta").loss).values() if isinstance(v, torch.nn.Module)
    ]
    assert {buffer.device.type for network in apart for buffer in network.buffers()} == {"meta"}
