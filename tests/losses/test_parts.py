import dataclasses
import math
from functools import partial

import pandas as pd
import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.envs import VecNormV2
from torchrl.objectives import ClipPPOLoss

import trl_trading as tt
from tests.helpers import random_bars
from tests.losses.parts import LOSSES, market, settings, small, trainer
from trl_trading import losses
from trl_trading.losses.batches import n_step
from trl_trading.losses.trpo import conjugate_gradient
from trl_trading.training import Trainer
from trl_trading.transforms import Observation


def test_n_step_returns_stop_at_the_end_of_an_episode():
    # Rewards 1, 2, 4, 8 at a discount of a half. The second step is terminal.
    ends = torch.tensor([[[False], [True], [False], [False]]])
    after = {"reward": torch.tensor([[[1.0], [2], [4], [8]]]), "done": ends, "terminated": ends}
    steps = TensorDict({"next": after | {"bar": torch.tensor([[1, 2, 7, 8]])}}, [1, 4])
    ahead = n_step(steps, 3, 0.5)[0]
    assert ahead["next", "reward"].flatten().tolist() == [1 + 1, 2, 4 + 4, 8]
    assert ahead["next", "bar"].tolist() == [2, 2, 8, 8]
    assert ahead["next", "terminated"].flatten().tolist() == [True, True, False, False]
    assert ahead["steps_to_next_obs"].flatten().tolist() == [2, 1, 2, 1]


def test_conjugate_gradients_solve_a_small_system():
    matrix = torch.tensor([[4.0, 1], [1, 3]])
    solution = conjugate_gradient(matrix.mv, torch.tensor([1.0, 2]))
    assert_close(solution, torch.tensor([1 / 11, 7 / 11]))


@pytest.mark.parametrize("scheme", ["weights", "positions"])
def test_a_trpo_step_stays_within_its_trust_region(scheme):
    training = trainer(market(scheme), "trpo", max_kl=0.01, batch_size=128)
    batch, actor = next(training.source.round()), training.learner.policy.actor

    def plain():
        dist = actor.get_dist(batch)
        if scheme == "positions":
            return torch.distributions.Categorical(logits=dist.logits)
        return torch.distributions.Normal(dist.loc, dist.log_scale.exp())

    before = plain()
    training.learner.update(batch)
    moved = (torch.distributions.kl_divergence(before, plain()) * batch["tradable"]).sum(-1).mean()
    assert 0.0005 < moved <= 0.01


OTHER = {
    "lr": 0.02,
    "optimizer": torch.optim.SGD,
    "schedule": "constant",
    "max_grad_norm": 0.01,
    "sparsity": 0.0,
    "batch_size": 16,
    "epochs": 3,
    "buffer_size": 20,
    "n_steps": 3,
    "priority": 0.6,
    "clip": 1e-4,
    "entropy": 0.5,
    "auto_temperature": False,
    "target_entropy": 5.0,
    "noise_kind": "ou",
    "double": False,
    "dueling": False,
    "actor_every": 1,
    "margin": 0.0,
    "temperature": 0.1,
    "horizon": 2,
    "objective": "sharpe",
    "demonstration_frames": 128,
    "pretrain_updates": 2,
    "critic_coeff": 0.1,
    "worst_window": 0.5,
    "volatility": 0.05,
}
NEED_SHARPE = ("worst_window", "volatility")


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.slow
def test_every_option_of_a_loss_changes_the_weights(loss):
    def weights(**options):
        env = market("positions" if loss in ("dqn", "dqfd") else "weights")
        training = trainer(
            env, loss, frames=257 if loss in ("bc", "iql", "trpo") else 96, **options
        )
        training.run()
        return training.weights_hash()

    usual = weights()
    assert weights() == usual
    for name, value in (dataclasses.asdict(LOSSES[loss]()) | small(loss)).items():
        if name in NEED_SHARPE:
            assert weights(objective="sharpe", **{name: OTHER[name]}) != weights(objective="sharpe")
        elif (loss, name) == ("trpo", "critic_coeff"):
            with pytest.raises(tt.UserError, match="has no effect"):
                weights(critic_coeff=0.1)
        elif name not in ("terms", "demonstrations", "risk_aversion"):
            assert weights(**{name: OTHER[name] if name in OTHER else value / 2}) != usual, name


class MeanWeights(Observation):
    """A moving average of the weights, in a buffer or in a plain attribute."""

    def __init__(self, is_buffer):
        super().__init__("mean_weights")
        self.is_buffer = is_buffer

    @property
    def shape(self):
        return (len(self.env.bars.assets), 1)

    def prepare(self):
        keep = self.register_buffer if self.is_buffer else partial(setattr, self)
        keep("mean", torch.zeros(self.env.num_envs, *self.shape))

    def observe(self, tensordict):
        self.mean = self.mean.lerp(self.env.state.weights[..., None].float(), 0.5)
        return self.mean


@pytest.mark.filterwarnings("ignore:.*VecNorm")
@pytest.mark.parametrize(
    "make",
    [
        partial(MeanWeights, True),
        partial(MeanWeights, False),
        partial(VecNormV2, ["account"], reduce_batch_dims=True),
    ],
)
def test_pathwise_trains_through_a_transform_that_remembers_the_account(make):
    training = trainer(market(extra=[make()]), "pathwise")
    before = training.weights_hash()
    training.run()
    assert training.learner.updates == 4 and training.weights_hash() != before
    assert all(each.isfinite().all() for each in training.learner.policy.parameters())


@pytest.mark.parametrize(("loss", "scheme"), [("ppo", "signals"), ("a2c", "weights")])
@pytest.mark.parametrize(
    "term", [losses.RewardPrediction, losses.ValueReplay, losses.FeatureControl]
)
@pytest.mark.slow
def test_an_auxiliary_task_shapes_the_shared_memory(term, loss, scheme):
    def trained(**terms):
        training = trainer(market(scheme), loss, "lstm", frames=128, terms=terms)
        return training.run().memory.cells[0].weight_hh, training.curve[-1]

    light, figures = trained(task=term(weight=1e-3))
    heavy, _ = trained(task=term(weight=10))
    assert 0 < figures["loss_term_task"] < math.inf and not light.equal(heavy)


@pytest.mark.slow
def test_a_smaller_student_learns_from_a_saved_policy(cli):
    # The teacher is unlike an untrained policy: cloned from a file that is short one asset.
    times = pd.date_range("2000-01-01", periods=120, freq="h", name="time")
    pd.DataFrame({"S0": -0.6, "S1": 0.3}, times).to_csv("shown.csv")
    short = ("env.short=true", "loss.lr=0.02")
    cli("train", *settings("bc"), *short, "loss.demonstrations=shown.csv", "frames=8192",
        "validate_every=8192", "checkpoint_every=null", "out=teacher")  # fmt: skip
    term = "+loss.terms.copy={_target_:trl_trading.losses.Imitation,weight:100}"
    cli("train", *settings("ppo"), *short, term, "+loss.terms.copy.teacher=teacher",
        "policy.hidden=[4]", "frames=2048", "validate_every=2048", "out=student")  # fmt: skip
    cli("train", *settings("bc"), *short, "loss.demonstrations=teacher", "frames=8192",
        "validate_every=8192", "checkpoint_every=null", "out=clone")  # fmt: skip
    for run in "teacher", "student", "clone":
        held = pd.read_csv(f"{run}/test/weights.csv")[["S0", "S1"]][1:].mean()
        assert held.tolist() == pytest.approx([-0.6, 0.3], abs=0.08), run


@pytest.mark.parametrize("loss", ["ppo", "sac", "trpo", "pathwise", "bc"])
def test_an_infinite_loss_changes_no_weight(loss):
    training = trainer(market(bars=random_bars()), loss)
    batch, before = next(training.source.round()), training.weights_hash()
    key = {"ppo": "advantage", "trpo": "advantage", "bc": "action"}.get(loss, ("next", "reward"))
    with pytest.raises(tt.UserError, match=r"'loss\w*' is (nan|-?inf)"):
        training.learner.update(batch.set(key, batch[key] + math.inf))
    assert training.weights_hash() == before


@pytest.mark.parametrize("loss", ["ppo", "a2c", "reinforce"])
def test_an_update_in_parts_is_the_update_of_the_whole_batch(monkeypatch, loss):
    def trained(cells):
        monkeypatch.setattr(losses.on_policy, "_CELLS", cells)
        made = trainer(market(), loss, "eiie", optimizer=torch.optim.SGD, lr=0.1)
        made.run()
        return made.learner.state_dict(), pd.DataFrame(made.curve)["grad_norm"].dropna().tolist()

    (whole, norms), (in_parts, own) = trained(10**9), trained(40)
    assert_close(in_parts, whole, rtol=1e-4, atol=1e-6)
    assert own == pytest.approx(norms, rel=1e-4) and norms


def test_a_subclass_that_keeps_the_objective_keeps_its_gradient_accumulation():
    class Mine(losses.PPO):
        pass

    class Wrapped(losses.PPO):
        def objective(self, actor, critic):
            return ClipPPOLoss(actor, critic, functional=False)

    assert [kind().learner(market())._is_frame_mean for kind in (Mine, Wrapped)] == [True, False]


def test_a_setting_of_our_loss_is_refused_beside_a_loss_module_of_the_users():
    built = losses.PPO().learner(env := market())
    with pytest.raises(tt.UserError, match="clip is a setting of our own loss"):
        Trainer(built.loss, env, actor=built.policy, algorithm=losses.PPO(clip=0.1))
