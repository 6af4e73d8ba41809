import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

import trl_trading as tt
from tests.helpers import random_bars, random_frame
from tests.losses.parts import POLICIES, market, settings, trainer
from trl_trading.policies import Specs
from trl_trading.policies.distributions import Bounds, MaskedCategorical, MaskedNormal, TanhNormal
from trl_trading.policies.encoders import Dense
from trl_trading.transforms import Feedback


def scrambled(env, policy, loss="ppo"):
    """A policy with weights large enough for every input to matter."""
    built = trainer(env, loss, policy).learner.policy
    for weight in built.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return built.requires_grad_(False)


@pytest.mark.parametrize("policy", ["eiie", "attention", "shared"])
def test_reordering_the_assets_reorders_the_action(policy):
    env = market(bars=random_bars())
    acting, step, order = scrambled(env, policy), env.rollout(3)[:, -1], [2, 0, 1]
    shuffled = step.select(*acting.in_keys).apply(lambda value: value[:, order])
    action = acting(step)["action"]
    assert_close(acting(shuffled)["action"], action[:, order])
    assert not torch.allclose(action, action[:, order])


def test_attention_ignores_an_asset_that_cannot_be_traded():
    env = market(bars=random_bars())
    acting, step = scrambled(env, "attention"), env.reset()

    def first_two(tradable, shift):
        changed = step.clone()
        changed["tradable"][:, 2] = tradable
        changed["returns"][:, 2] += shift
        return acting(changed)["action"][:, :2]

    assert first_two(False, 3).equal(first_two(False, 0))
    assert not first_two(True, 3).equal(first_two(True, 0))


@pytest.mark.parametrize("policy", ["eiie", "attention", "shared"])
@pytest.mark.slow_variants
def test_a_universe_that_it_was_not_trained_on(tmp_path, policy):
    run = tt.train(tt.compose(*settings("ppo"), f"policy={policy}", f"out={tmp_path}"), quiet=True)
    other = random_frame(assets=5, freq="h").assign(signal=0.0)
    assert set(tt.backtest(run, bars=other).trades["asset"]) == set("ABCDE")


@pytest.mark.parametrize("policy", ["lstm", "gru"])
def test_unrolling_a_stored_sequence_gives_what_was_acted_on(policy):
    # Episodes are 10 steps, so steps 7 to 24 start within one and cross two resets.
    env = market()
    acting = scrambled(env, policy)
    steps = env.rollout(25, acting, break_when_any_done=False)
    batch = steps[[2, 0], 7:].clone()
    assert batch["is_init"].sum() == 4
    acting.memory.unroll(batch)
    assert_close(acting.actor(batch.exclude("action"))["action"], steps["action"][[2, 0], 7:])
    goes_on = ~batch["next", "done"][:, :-1, 0]
    assert_close(batch["next", "features"][:, :-1][goes_on], batch["features"][:, 1:][goes_on])
    assert not steps["memory_before"][:, 10].any() and steps["memory_before"][:, 9].all()


def test_a_stacked_lstm_equals_torchs_own():
    env = market()
    memory = POLICIES["lstm"](Specs.of(env), hidden=(8, 8))
    theirs = torch.nn.LSTM(8, 8, num_layers=2, batch_first=True)
    cells = {f"{k}_l{i}": v for i, c in enumerate(memory.cells) for k, v in c.state_dict().items()}
    theirs.load_state_dict(cells)
    steps = env.rollout(6).set("memory_before", torch.zeros(4, 6, memory.state_size))
    memory.unroll(steps)
    inputs, outputs = steps["features"].split(8, -1)
    assert_close(outputs, theirs(inputs)[0])


def test_feedback_shows_the_last_action_and_reward():
    steps = market("signals", extra=[Feedback()]).rollout(12, break_when_any_done=False)
    assert steps["last_action"][:, 5].argmax(-1).equal(steps["action"][:, 4])
    assert_close(steps["last_reward"][:, 5].sinh(), steps["next", "reward"][:, 4])
    assert not steps["last_action"][:, 10].any() and not steps["last_reward"][:, 10].any()


@pytest.mark.parametrize(("kind", "expected"), [("normal", 0.0), ("ou", 0.85)])
def test_exploration_noise_has_its_size_and_its_memory(kind, expected):
    env = market(bars=random_bars(assets=1), num_envs=2000)
    acting = trainer(env, "ddpg", noise=0.1, noise_kind=kind).learner.policy
    with set_exploration_type(ExplorationType.RANDOM), torch.no_grad():
        actions = env.rollout(4, acting)["action"][..., 0]
    assert actions[:, 3].std().item() == pytest.approx(0.1, rel=0.1)
    assert torch.corrcoef(actions.T)[2, 3].item() == pytest.approx(expected, abs=0.06)


def test_the_distributions_agree_with_torchs():
    torch.manual_seed(0)
    dists, loc, log_scale = torch.distributions, torch.randn(5, 2), torch.randn(2) / 3
    ours, theirs = MaskedNormal(loc, log_scale, None), dists.Normal(loc, log_scale.exp())
    draw = theirs.sample()
    assert_close(ours.log_prob(draw), theirs.log_prob(draw).sum(-1))
    assert_close(ours.entropy(), theirs.entropy().sum(-1))
    bounds = Bounds(Specs({}, (2,), low=(-1, -1), high=(1, 1)))
    squashed, action = (
        dists.TransformedDistribution(theirs, dists.TanhTransform()),
        draw.tanh() * 0.99,
    )
    assert_close(TanhNormal(ours, bounds).log_prob(action), squashed.log_prob(action).sum(-1))
    logits = torch.randn(2, 3)
    counts = (
        torch.nn.functional.one_hot(MaskedCategorical(logits, None).sample((20_000,)))
        .float()
        .mean(0)
    )
    assert_close(counts, logits.softmax(-1), atol=0.015, rtol=0)


def test_tanh_layers_agree_with_torch():
    layers, values = Dense(1, [1], "tanh"), torch.linspace(-60, 60, 2401)[:, None].requires_grad_()
    torch.nn.init.ones_(layers.inlet.weight)
    ours, theirs = layers(values), layers.inlet(values).tanh()
    assert_close(ours, theirs, rtol=0, atol=1e-6)
    slopes = (torch.autograd.grad(each.sum(), values) for each in (ours, theirs))
    assert_close(*slopes, rtol=0, atol=1e-6)
