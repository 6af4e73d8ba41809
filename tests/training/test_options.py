"""What a researcher expects of training: optimisers, activations, callbacks, figures and `init`."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded, Categorical

import trl_trading as tt
from tests.helpers import TINY
from tests.losses.parts import market, trainer
from trl_trading.envs import ActionScheme, Orders
from trl_trading.policies import MLP
from trl_trading.training import Callback, Trainer

SMALL = (*TINY, "data.bars=200", "frames=512", "audit=false")


def learner(*overrides):
    torch.manual_seed(0)
    return tt.make_learner(tt.compose(*overrides), market())


def train(folder, *overrides, **options):
    return tt.train(tt.compose(*SMALL, *overrides, f"out={folder}"), quiet=True, **options)


@pytest.mark.slow
def test_another_optimiser_takes_the_steps_and_resumes(tmp_path):
    chosen = ("loss.optimizer._target_=torch.optim.SGD", "+loss.optimizer.momentum=0.5")
    made = learner(*chosen, "loss.lr=0.1", "loss.sparsity=0", "loss.max_grad_norm=100")
    bias = made.policy.actor.readout.bias
    for _ in range(2):
        made.optimizer_step({"loss": bias.sum()})
    assert_close(bias.data, torch.full((3,), -0.1 - 0.15))  # the second step has half the first
    steady = (*chosen, "loss.schedule=constant")
    resumed = tt.resume(train(tmp_path / "a", *steady, "frames=256"), "frames=512", quiet=True)
    assert resumed.info["final_weights"] == train(tmp_path / "b", *steady).info["final_weights"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("gelu", nn.GELU()),
        ("leaky_relu", nn.LeakyReLU()),
        ("{_target_:torch.nn.ELU,alpha:0.3}", nn.ELU(0.3)),
        ("prelu", nn.PReLU()),
    ],
)
def test_any_activation_follows_each_layer(typed, expected):
    layers = learner(
        f"policy.activation={typed}", "policy.hidden=[4,4]"
    ).policy.actor.encoder.layers
    inputs = torch.randn(5, layers.inlet.in_features)
    assert_close(layers(inputs), expected(layers.rest[0](expected(layers.inlet(inputs)))))


class Gate:
    def __init__(self, level):
        self.level = level


class Gated(MLP):
    def __init__(self, specs, hidden, activation, gates):
        super().__init__(specs, hidden, activation)
        self.gates = gates


def test_nested_targets_are_instantiated():
    gates = f"+policy.gates=[{{_target_:{__name__}.Gate,level:2}},{{_target_:torch.nn.Tanh}}]"
    own, theirs = learner(f"policy._target_={__name__}.Gated", gates).policy.actor.encoder.gates
    assert own.level == 2 and isinstance(theirs, nn.Tanh)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("policy.activation=gelus", "Did you mean 'gelu'?"),
        ("policy.activation={_target_:pathlib.Path}", "is not called"),
        ("loss.optimizer._target_=torch.nn.Tanh", "not a torch Optimizer"),
        ("loss.optimizer._target_=torch.optim.LBFGS", "Use another optimiser"),
        ("+loss.optimizer.lr=0.1", "Set loss.lr"),
        ("+loss.optimizer.decay=0.1", "'decay'"),
        ("loss=trpo loss.critic_coeff=2", "has no effect"),
    ],
)
def test_a_bad_option_is_refused(cli, typed, message):
    assert message in cli("train", *SMALL, *typed.split(), status=2)


@pytest.mark.parametrize(("loss", "usual"), [("ppo", 0.5), ("a2c", 0.5), ("reinforce", 1.0)])
def test_the_critics_coefficient_weighs_its_squared_error(loss, usual):
    for given, weight in (None, usual), (3.0, 3.0):
        training = trainer(market(), loss, critic_coeff=given)
        batch = next(training.source.round())
        error = training.learner.critic(batch.copy())["state_value"] - batch["value_target"]
        name = "loss_value" if loss == "reinforce" else "loss_critic"
        assert_close(training.learner.losses(batch)[name], weight * error.square().mean())


def test_the_curve_has_the_means_of_a_round_and_the_learning_rate():
    training, updates = (
        trainer(market(bars=tt.make_env(tt.compose(*SMALL)).bars), frames=128, lr=1e-6),
        [],
    )
    update = training.learner.update
    training.learner.update = lambda batch: updates.append(update(batch)) or updates[-1]
    first, second = training.rounds()
    for name in "loss_critic", "grad_norm":
        assert first[name] == pytest.approx(np.mean([each[name].item() for each in updates[:4]]))
    assert (len(updates), first["lr"], second["lr"]) == (8, 1e-6, 5e-7)
    # Two standard normal draws, estimated from 64 of them.
    assert first["entropy"] == pytest.approx(math.log(math.tau * math.e), abs=0.4)
    assert first["explained_variance"] < 0.5


@pytest.mark.slow
def test_callbacks_see_every_event_change_nothing_and_can_stop(tmp_path):
    events = []

    class Watching(Callback):
        def on_start(self, trainer):
            events.append("start")

        def on_round(self, trainer, figures):
            events.append((trainer.frames, torch.rand(()).isfinite().item(), "lr" in figures))

        def on_end(self, trainer):
            events.append("end")

    callbacks = [Watching(), lambda trainer, row: events.append(row["frames"])]
    watched = train(tmp_path / "a", callbacks=callbacks)
    assert events == ["start", (256, True, True), (512, True, True), 512, "end"]
    assert watched.info["final_weights"] == train(tmp_path / "b").info["final_weights"]

    class Stopping(Callback):
        def on_round(self, trainer, figures):
            trainer.stop()

    stopped = train(tmp_path / "c", callbacks=[Stopping()])
    assert stopped.info["finished"] and stopped.curve.index.tolist() == [256]


def test_init_starts_from_the_weights_and_statistics_also_on_other_assets(tmp_path):
    first = train(tmp_path / "first", "policy=eiie")
    other = ("policy=eiie", "data.seed=5", "data.num_assets=4", "seed=1", "loss.lr=1e-9")
    second = train(tmp_path / "second", *other, f"init={first.path}")
    assert_close(second.policy.state_dict(), first.policy.state_dict(), rtol=0, atol=1e-6)
    theirs, ours = (tt.make_env(run).transform[-2].statistics for run in (first, second))
    assert_close(ours, theirs, rtol=0, atol=0)
    fresh = tt.make_env(tt.compose(*SMALL, *other)).transform[-2].statistics
    assert not fresh["returns"].equal(ours["returns"])


@pytest.mark.parametrize(
    ("typed", "message"),
    [("data.test_start=2000-01-12", "out of sample"), ("data.num_assets=3", "policy=eiie")],
)
def test_init_refuses_what_it_has_seen_or_cannot_fit(cli, tiny_run, typed, message):
    assert message in cli("train", *TINY, f"init={tiny_run.path}", typed, status=2)


class CashFirst(ActionScheme):
    differentiable = True

    def prepare(self, market, account):
        return Bounded(-1.0, 1.0, (len(market.bars.assets) + 1,))

    def orders(self, action, state):
        return Orders(state.orders_for(action.double().softmax(-1)[:, 1:]))


class SizeAndSide(ActionScheme):
    def prepare(self, market, account):
        return Bounded(0.0, 0.5, (len(market.bars.assets), 2))

    def orders(self, action, state):
        return Orders(state.orders_for(action.prod(-1)))


class PickOne(ActionScheme):
    def prepare(self, market, account):
        return Categorical(len(market.bars.assets))

    def orders(self, action, state):
        return Orders(state.orders_for(nn.functional.one_hot(action, state.price.shape[1]) / 2))


@pytest.mark.parametrize(
    ("scheme", "loss", "shape"),
    [
        ("CashFirst", "pathwise", (3,)),
        ("CashFirst", "sac", (3,)),
        ("SizeAndSide", "ppo", (2, 2)),
        ("SizeAndSide", "td3", (2, 2)),
        ("PickOne", "dqn", ()),
        ("PickOne", "ppo", ()),
    ],
)
@pytest.mark.slow
def test_a_scheme_may_have_any_action_shape(tmp_path, scheme, loss, shape):
    chosen = (
        f"env._target_={__name__}.{scheme}",
        f"loss={loss}",
        "collector.frames_per_batch=null",
    )
    run = train(tmp_path, *chosen, "audit=true")
    env = tt.make_env(run)
    assert run.policy(env.reset())["action"].shape == (8, *shape)
    assert len(tt.backtest(run).trades) and tt.orders(run)["quantity"].any()
    with pytest.raises(tt.UserError, match="one output for each asset"):
        Trainer(tt.make_learner(tt.compose(f"loss={loss}", "policy=eiie"), env), env)
