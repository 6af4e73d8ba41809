import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_for_sb3

import trl_trading as tt
import trl_trading.gym
from tests.helpers import frame, random_frame
from trl_trading.transforms import market_feature

ID = "trl_trading/Trading-v0"
BARE = ["transforms.window=null", "transforms.indicators=null", "env.fee=0", "env.cash=1000"]
RISING = frame(1.1 ** np.arange(40))


@pytest.mark.parametrize(("scheme", "assets"), [("weights", 3), ("positions", 3), ("brackets", 1)])
def test_both_checkers_pass_without_a_warning(scheme, assets):
    bars = random_frame(assets=assets)
    env = gymnasium.make(ID, overrides=[f"env={scheme}"], bars=bars, render_mode="rgb_array")
    check_env(env.unwrapped)
    check_for_sb3(env, skip_render_check=False)


def test_an_episode_on_paper():
    env = gymnasium.make(ID, overrides=[*BARE, "env.fill=close"], bars=RISING, split="test")
    observation, info = env.reset(seed=0)
    assert (observation.tolist(), info) == ([0, 1], {"bar": 32, "equity": 1000})
    # Actions run from -1 to 1, so 0 is half invested.
    _, reward, terminated, truncated, info = env.step(np.zeros(1, "f4"))
    assert (reward, info["equity"]) == pytest.approx((100 * np.log(1.05), 1050))
    ends = [env.step(np.ones(1, "f4"))[2:4] for _ in range(6)]
    assert [(terminated, truncated), *ends] == [(False, False)] * 6 + [(False, True)]
    with pytest.raises(tt.UserError, match="Check the agent"):
        env.step(np.array([np.nan], "f4"))


def test_the_vector_env_is_one_batch_that_equals_single_envs():
    chosen = [
        *BARE,
        "env.max_drawdown=0.02",
        "+transforms.past._target_=trl_trading.transforms.AccountHistory",
    ]
    options = {"overrides": chosen, "bars": random_frame(), "split": "test"}
    batch = gymnasium.make_vec(ID, 3, **options)
    singles = gymnasium.make_vec(ID, 3, "sync", **options)
    assert isinstance(batch, trl_trading.gym.TradingVectorGym)
    assert batch.observation_space == singles.observation_space
    np.testing.assert_equal(batch.reset(seed=0), singles.reset(seed=0))
    ended = []
    for actions in np.random.default_rng(0).uniform(-1, 1, (60, 3, 3)).astype("f4"):
        actions[0] = -1  # so that one account reaches the end of the data
        ours, theirs = batch.step(actions), singles.step(actions)
        for mine, other in zip(ours[:4], theirs[:4], strict=True):
            np.testing.assert_allclose(mine, other, rtol=1e-6)
        ended.append(ours[2:4])
    assert np.sum(ended, 0).tolist()[1][0] == 2 and np.sum(ended, 0)[0, 1:].all()


def test_a_seed_decides_the_starts():
    env = gymnasium.make_vec(ID, 8, bars=random_frame())
    one, again, other = (env.reset(seed=seed)[1]["bar"].tolist() for seed in (1, 1, 2))
    assert one == again != other and len(set(one)) > 1


def test_render_draws_the_episode_so_far():
    env = gymnasium.make(ID, bars=random_frame().replace("A", "$^$"), render_mode="rgb_array")
    env.reset(seed=0)
    first = env.render()
    env.step(np.ones(3, "f4"))
    assert first.shape == (480, 640, 3) and (env.render() != first).any()
    env.reset(seed=0)
    assert (env.render() == first).all()


def test_a_function_gets_the_back_test_and_the_verdict(tmp_path):
    result = trl_trading.gym.backtest(
        lambda observation: np.ones(1), *BARE, "env.fill=close", f"out={tmp_path}", bars=RISING
    )
    assert result.equity["agent"].tolist() == pytest.approx(1000 * 1.1 ** np.arange(8))
    assert tt.verdict(result).verdict == "no_evidence" and (tmp_path / "report.html").exists()


@pytest.mark.parametrize("override", ["loss=sac", "env.num_envs=4", "seed=1"])
def test_keys_without_effect_are_refused(override):
    with pytest.raises(tt.UserError, match="no effect"):
        gymnasium.make(ID, overrides=[override])


def test_a_leak_is_refused():
    leak = market_feature(lambda bars: bars["close"].pct_change().shift(-1))(name="leak")
    with pytest.raises(tt.UserError, match="leak"):
        trl_trading.gym.backtest(lambda seen: np.ones(3), bars=random_frame(), transforms=[leak])
