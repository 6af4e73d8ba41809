"""Our shorter versions of TorchRL's parts give what TorchRL's do."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import SACLoss

from tests.losses.parts import market, trainer
from trl_trading.collectors.workers import torchrl_collectors


def outputs_and_gradients(forward, loss, batch):
    torch.manual_seed(1)
    outputs = forward(loss, batch := batch.copy())
    losses = {name: value for name, value in outputs.items() if name.startswith("loss")}
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(sum(losses.values()), weights, materialize_grads=True)
    return outputs, losses, gradients, batch.get("td_error", None)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [("weights", {}), ("shares", {"n_steps": 3, "priority": 0.6, "policy": "attention"})],
)
def test_the_lean_sac_loss_equals_torchrls(scheme, options):
    training = trainer(market(scheme, leverage=30), "sac", **options)
    for _ in range(2):
        for batch in training.source.round():
            training.learner.update(batch)
    loss = training.learner.loss
    lean, *ours = outputs_and_gradients(type(loss).forward, loss, batch)
    full, *expected = outputs_and_gradients(SACLoss.forward, loss, batch)
    assert type(loss) is not SACLoss
    assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    assert_close(lean.to_dict(), full.select(*lean.keys()).to_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("policy", ["mlp", "lstm"])
def test_the_collector_and_its_values_equal_torchrls(policy):
    own = trainer(market(leverage=30), policy=policy).source.collector
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        ours = [own.collect().clone() for _ in range(2)]
    env = market(leverage=30)
    learner = trainer(market(leverage=30), policy=policy).learner
    collector = torchrl_collectors.Collector(
        env,
        learner.policy,
        frames_per_batch=ours[0].numel(),
        trust_policy=True,
        use_buffers=True,
        track_traj_ids=False,
        auto_register_policy_transforms=False,
    )
    for rollout in ours:
        theirs = collector.rollout()
        assert rollout["next", "done"].any()
        for key in "action", "log_prob", "returns", "is_init", "next":
            assert (rollout[key] == theirs[key]).all(), key
    learner.prepare(rollout, lagging=False)
    after = rollout["next"]
    assert_close(after["state_value"], learner.critic(after.copy())["state_value"])
