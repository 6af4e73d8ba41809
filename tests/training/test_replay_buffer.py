import pytest
import torch
from torch.testing import assert_close

from benchmarks.common import job
from tests.losses.parts import market, trainer
from trl_trading.collectors.replay_buffer import ReplayBuffer


def test_a_sample_has_the_market_features_that_were_not_stored():
    env = market()
    steps, memory = env.rollout(8).reshape(-1), ReplayBuffer(env, 100)
    memory.add(steps.set("row", torch.arange(32)))
    assert "returns" not in memory.snapshot()["items"]
    batch = memory.sample(20)
    assert (batch == steps[batch["row"]]).all()


def test_a_million_transitions_of_thirty_assets_take_under_two_gigabytes():
    data = ("data=noise", "data.bars=600", "data.num_assets=30", "transforms.window.size=128")
    with job(*data, "loss=sac", "loss.epochs=0.01", "collector.frames_per_batch=256") as run:
        assert not list(run.trainer.source.round())
        items = run.trainer.source._buffer._buffer.storage[:]
    assert len(items) == 256 and items.bytes() / 256 * 1_000_000 < 1e9


def test_priorities_set_the_chances_and_the_weights_undo_them():
    torch.manual_seed(0)
    env = market(num_envs=2)
    memory = ReplayBuffer(env, 2, priority=0.5)
    memory.add(env.rollout(1).reshape(-1).set("row", torch.arange(2)))
    memory.reprioritize(torch.tensor([1.0, 9.0])[memory.sample(50)["row"]])
    batch = memory.sample(4000)  # chances of 1 to 3, the square roots
    assert batch["row"].float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert_close(batch["priority_weight"], torch.tensor([1, 1 / 3])[batch["row"]])


def test_n_step_transitions_reach_across_batches():
    training = trainer(market(), "sac", frames=160, n_steps=3)
    training.run()
    items = training.source._buffer._buffer.storage[:]
    spans = items["steps_to_next_obs"][:, 0]
    assert (items["next", "bar"] - items["bar"]).equal(spans)
    assert items["next", "done"][spans < 3].all() and len(items) == 160 - 2 * 4
