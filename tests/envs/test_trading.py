"""The env as TorchRL sees it: specs, resets, episodes and state."""

import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import assert_close
from torchrl.envs import check_env_specs

import trl_trading as tt
from tests.helpers import account, bars_of, random_bars, steps
from trl_trading.data import split
from trl_trading.envs import Brackets, RandomEpisodes, TradingEnv
from trl_trading.policies import Networks, Specs, StochasticActor
from trl_trading.policies.encoders import MLP
from trl_trading.training import Single
from trl_trading.transforms import LogReturn


def config(*overrides):
    return tt.compose("data=planted", "data.bars=300", "env.num_envs=3", *overrides)


@pytest.mark.parametrize("assets", [1, 4])
@pytest.mark.parametrize("scheme", ["weights", "shares", "positions", "signals", "brackets"])
def test_specs_hold(scheme, assets):
    env = tt.make_env(config(f"env={scheme}", f"data.num_assets={assets}", "env.short=true"))
    assert env.batch_size == (3,)
    check_env_specs(env)


def test_running_out_of_bars_is_truncation():
    env = account(bars_of([1.0] * 10))
    last = steps(env, [0.5] * 20)["next"]
    assert last["done"].flatten().tolist() == [False] * 8 + [True]
    assert last["truncated"][-1] and not last["terminated"].any()
    with pytest.raises(tt.UserError, match="run out of bars"):
        env.base_env.trade(None)


def test_ruin_terminates_with_a_finite_reward():
    rollout = steps(account(bars_of([100, 100, 250, 250]), LogReturn(), short=True), [-1.0] * 3)
    assert rollout["next", "terminated"].flatten().tolist() == [False, True]
    assert all(value.isfinite().all() for value in rollout.values(True, True))


def test_a_partial_reset_leaves_the_other_accounts_alone():
    env = tt.make_env(config("data.num_assets=2"))
    step = env.step_mdp(env.rollout(5)[:, -1])
    before = step.clone()
    step["_reset"] = torch.tensor([[False], [True], [False]])
    after = env.reset(step)
    assert_close(after[::2].float(), before[::2].float())
    assert after["cash"][1] == 100_000 and not after["position"][1].any()
    moved = env.step(after.set("action", torch.zeros(3, 2)))
    assert (moved["next", "bar"] == after["bar"] + 1).all()


def test_collected_steps_are_not_overwritten_by_resets():
    env = tt.make_env(config("env.episode_bars=10"))
    networks = Networks(Specs.of(env), MLP)
    batch = Single().open(env, networks.policy(StochasticActor(networks.encoder())), 32).collect()
    assert (batch["next", "bar"] == batch["bar"] + 1).all()
    assert batch["next", "truncated"][0].flatten().nonzero().flatten().tolist() == [9, 19, 29]
    assert batch["is_init"][0].flatten().nonzero().flatten().tolist() == [0, 10, 20, 30]
    assert (batch["next", "equity"][:, 9] != 100_000).all()


def test_starts_vary_across_accounts_and_follow_the_seed():
    def starts(seed):
        return tt.make_env(config("data.bars=1000", "env.num_envs=4", f"seed={seed}")).reset()[
            "bar"
        ]

    assert len(starts(1).unique()) > 1
    assert starts(1).equal(starts(1)) and not starts(1).equal(starts(2))


def test_training_episodes_stay_inside_the_training_period():
    rollout = tt.make_env(config("env.num_envs=512")).rollout(200, break_when_any_done=False)
    assert (rollout["bar"].min(), rollout["next", "bar"].max()) == (8, 179)


def test_a_saved_state_goes_on_the_same_way():
    bars = random_bars()
    first, second = (
        TradingEnv(bars, split(bars).train, scheme=Brackets(), num_envs=4, seed=s) for s in (1, 2)
    )
    step = first.step_mdp(first.rollout(5)[:, -1])
    second.set_state(first.get_state())

    def go_on(env):
        torch.manual_seed(0)
        return env.rollout(60, tensordict=step.clone(), auto_reset=False, break_when_any_done=False)

    assert (go_on(first) == go_on(second)).all()


def start_times(**options):
    times = pd.date_range("2021-01-04", periods=24 * 14, freq="h")
    times = times[(times.day_of_week < 5) & (times.hour >= 9) & (times.hour < 16)]
    env = TradingEnv(bars_of(np.ones(70), times=times), episodes=RandomEpisodes(**options))
    return times[env.plan.starts]


def test_episodes_start_where_they_are_told():
    opens = start_times(episode_bars=3, start_days=["tue"], start_at="open")
    assert opens.astype(str).tolist() == ["2021-01-05 09:00:00", "2021-01-12 09:00:00"]
    assert set(start_times(episode_bars=3, start_at="10:30").hour) == {11}
    assert set(start_times(episode_bars=5, max_gap="2h").hour) == {9, 10}
    with pytest.raises(tt.UserError, match=r"meets env\.max_gap"):
        start_times(episode_bars=7, max_gap="2h")
