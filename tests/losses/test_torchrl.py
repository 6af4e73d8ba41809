"""TorchRL's losses on our networks, and TorchRL's actors and collectors in our trainer."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch.testing import assert_close
from torchrl import objectives
from torchrl.data import Categorical
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import EGreedyModule

import trl_trading as tt
from tests import stock
from tests.losses.parts import STOCK, market, settings
from trl_trading import losses, policies
from trl_trading.collectors.workers import torchrl_collectors
from trl_trading.evaluation import Validation
from trl_trading.training import Trainer

# TorchRL's advice on how to build its losses is for those who do so themselves.
theirs = pytest.mark.filterwarnings("ignore::UserWarning:torchrl", "ignore::UserWarning:tensordict")
CONTINUOUS = "PPO ClipPPO KLPENPPO A2C Reinforce SAC REDQ CrossQ TQC CQL IQL DDPG TD3 TD3BC"
DISCRETE = "ClipPPO KLPENPPO DQN DiscreteSAC DiscreteCQL DiscreteIQL"


def assert_it_trains(trainer, actor):
    before = [weight.clone() for weight in actor.parameters()]
    kept = trainer.run()
    assert not all(map(torch.equal, before, actor.parameters()))
    assert all(math.isfinite(value) for value in trainer.curve[-1].values())
    return kept


@pytest.mark.parametrize(
    ("name", "scheme"),
    [*((n, "weights") for n in CONTINUOUS.split()), *((n, "positions") for n in DISCRETE.split())],
)
def test_a_stock_loss_trains_our_networks(name, scheme):
    torch.manual_seed(0)
    env, algorithm = (
        market(scheme),
        losses.from_torchrl(getattr(objectives, f"{name}Loss"), batch_size=32),
    )
    learner = algorithm.learner(env, partial(policies.MLP, hidden=(8,)))
    policy = assert_it_trains(Trainer(learner, env, frames=32), learner.policy)
    assert env.action_spec.is_in(policy(env.reset())["action"])


def overrides(loss):
    chosen = [each for each in settings("sac") if not each.startswith("loss=")]
    taught = ["loss.demonstrations=buy_and_hold", "loss.demonstration_frames=64"]
    return [*chosen, f"loss={loss}", *(taught if loss == "cql" else ())]


@pytest.mark.parametrize(
    ("loss", "policy"), list(zip(STOCK, ["mlp", "gru", "eiie", "conv"], strict=True))
)
@pytest.mark.slow_variants
def test_a_stock_loss_trains_from_its_config_and_resumes_exactly(tmp_path, loss, policy):
    chosen = (*overrides(loss), f"policy={policy}", "loss.schedule=constant", "validate_every=64")
    whole = tt.train(tt.compose(*chosen, "frames=256", f"out={tmp_path}/whole"), quiet=True)
    half = tt.train(tt.compose(*chosen, "frames=64", f"out={tmp_path}/half"), quiet=True)
    resumed = tt.resume(half, "frames=256", quiet=True)
    assert whole.info["loss"] == loss
    assert resumed.info["final_weights"] == whole.info["final_weights"]
    np.testing.assert_allclose(tt.backtest(whole).equity, tt.load_result(whole).equity)


def test_any_other_is_named_by_its_class_and_gets_its_own_arguments():
    named = ("loss=reinforce", "loss._target_=torchrl.objectives.KLPENPPOLoss", "+loss.dtarg=0.3")
    learner = tt.make_learner(tt.compose(*named, "loss.lr=0.02"), market())
    assert type(learner.loss) is objectives.KLPENPPOLoss and learner.loss.dtarg == 0.3
    assert learner.optimizer.param_groups[0]["lr"] == 0.02


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("loss=redq +loss.num_qvalue_net=3", "Did you mean 'num_qvalue_nets'?"),
        ("loss=redq env=positions", "needs continuous actions"),
        ("loss=redq +loss.quantiles=3", "TQCLoss alone"),
        ("loss=redq +loss.exploration=0.1", "not stochastic"),
        ("loss=crossq +loss.tau=0.1", "no target network"),
        ("loss=bc loss._target_=torchrl.objectives.BCLoss", "pass it to Trainer"),
    ],
)
def test_what_a_stock_loss_cannot_take_is_refused(cli, typed, message):
    assert message in cli("train", "data=noise", "data.bars=200", *typed.split(), status=2)


@pytest.mark.parametrize(
    ("scheme", "loss"), [("weights", "PPO"), ("positions", "PPO"), ("weights", "SAC")]
)
def test_our_actors_rebuild_their_distribution_from_its_parameters(scheme, loss):
    env = market(scheme)
    policy = getattr(losses, loss)().learner(env).policy
    step = policy.get_dist_params(env.reset())
    rebuilt, direct = policy.build_dist_from_params(step), policy.get_dist(step)
    draw = direct.sample()
    assert_close(rebuilt.log_prob(draw), direct.log_prob(draw))
    assert_close(torch.distributions.kl_divergence(rebuilt, direct), torch.zeros(4))


@theirs
def test_our_heads_fit_a_stock_loss_that_the_user_builds():
    env = market()
    networks = policies.Networks(policies.Specs.of(env))
    actor = policies.TanhNormalActor(networks.encoder())
    loss = objectives.REDQLoss(actor, policies.QValue(networks.encoder(with_action=True)))
    assert loss.target_entropy == -3  # from the actor's spec
    assert_it_trains(
        Trainer(loss, env, actor=actor, algorithm=losses.SAC(batch_size=32), frames=32), actor
    )


@theirs
@pytest.mark.parametrize("name", stock.LOSSES)
def test_the_trainer_takes_a_stock_actor_loss_and_collector(name):
    env = stock.flat_env(*(["env=positions", "data.num_assets=1"] if name == "DQN" else ()))
    make_actor, make_loss = stock.LOSSES[name]
    loss = make_loss(actor := make_actor(env), env)
    collector = torchrl_collectors.Collector(
        env, actor, frames_per_batch=256, total_frames=512, auto_register_policy_transforms=False
    )
    validate = Validation(env, tt.data.split(env.bars).valid)
    trainer = Trainer(
        loss, env, actor=actor, collector=collector, validate=validate, validate_every=512
    )
    kept = assert_it_trains(trainer, actor)
    assert trainer.frames == 512 and kept.record.end is not None


@theirs
def test_any_iterable_collects_until_it_ends_and_resuming_says_that_it_is_not_exact(caplog):
    env = stock.flat_env()
    actor = stock.gaussian(env)

    def rollouts():
        for steps in 3, 5:
            with set_exploration_type(ExplorationType.RANDOM):
                yield env.rollout(steps, actor)

    loss = objectives.ClipPPOLoss(actor, stock.value(env))
    trainer = Trainer(loss, env, actor=actor, collector=rollouts(), frames=10_000)
    assert_it_trains(trainer, actor)
    assert trainer.frames == 8 * (3 + 5)
    trainer.restore(trainer.snapshot())
    assert "resuming is not exact" in caplog.text


@theirs
def test_a_stock_actor_on_our_collector_resumes_exactly():
    def made():
        env = stock.flat_env()
        loss = objectives.SACLoss(actor := stock.gaussian(env), stock.q_value(env))
        settings = losses.SAC(batch_size=32, schedule="constant")
        return Trainer(loss, env, actor=actor, algorithm=settings, frames=96)

    (whole := made()).run()
    next((first := made()).rounds())
    saved, second = first.snapshot(), made()
    second.restore(saved)
    second.run()
    assert second.weights_hash() == whole.weights_hash()


@theirs
@pytest.mark.parametrize(("steps", "expected"), [(256, 0.8), (16, 0.2)])
def test_exploration_modules_are_annealed_by_the_frame(steps, expected):
    env = stock.flat_env("env=positions", "data.num_assets=1")
    greedy = stock.greedy(env)
    explore = EGreedyModule(Categorical(3), eps_init=1.0, eps_end=0.2, annealing_num_steps=steps)
    loss = objectives.DQNLoss(greedy, action_space="categorical")
    actor, settings = TensorDictSequential(greedy, explore), losses.SAC(batch_size=32)
    trainer = Trainer(loss, env, actor=actor, algorithm=settings, frames=64)
    assert_it_trains(trainer, greedy)
    assert repr(trainer) == "Trainer(DQNLoss, 64 of 64 frames)"
    assert explore.eps.item() == pytest.approx(expected, abs=1e-4)


@theirs
def test_padded_rollouts_are_refused():
    env = stock.flat_env()
    loss = objectives.ClipPPOLoss(actor := stock.gaussian(env), stock.value(env))
    collector = torchrl_collectors.Collector(
        env, actor, frames_per_batch=16, split_trajs=True, auto_register_policy_transforms=False
    )
    with pytest.raises(tt.UserError, match="split_trajs"):
        Trainer(loss, env, actor=actor, collector=collector).run()


def test_crossqs_critic_normalises_by_its_running_statistics_however_long_it_has_trained():
    encoder = policies.Networks(policies.Specs.of(market())).encoder(with_action=True)
    norm = policies.QValue(encoder, batch_norm=True).norm
    norm.num_batches_tracked += 1_000_000
    features = 0.5 + 1.5 * torch.randn(256, encoder.width)
    assert_close(norm(features), features, rtol=1e-3, atol=1e-3)  # mean 0 and variance 1, so far
