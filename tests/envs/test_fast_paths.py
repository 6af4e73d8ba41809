"""The shorter way through a step gives what TorchRL's does."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import Compose, StepCounter, TransformedEnv, check_env_specs

from tests.helpers import random_bars
from trl_trading import envs
from trl_trading import transforms as T
from trl_trading.envs.transformed import TransformedTradingEnv

ENDS_EARLY = (envs.MaxDrawdown(0.03),)


def pipeline(kind):
    episodes = envs.RandomEpisodes(episode_bars=7)
    base = envs.TradingEnv(random_bars(holes=True), rules=ENDS_EARLY, episodes=episodes, num_envs=4)
    seen = (T.ReturnWindow(3), T.AccountState(), T.AccountHistory(3), T.Feedback())
    return kind(base, Compose(*seen, T.DifferentialSharpe(), T.TurnoverCap(0.5)))


@pytest.mark.parametrize("foreign", [False, True])
def test_the_lean_env_steps_and_resets_as_torchrls_does(foreign):
    def steps(kind):
        env = pipeline(kind)
        step = env.reset()
        env.step(env.rand_action(step.copy()))
        if foreign:  # added after a step, so the lean env has to notice
            env.append_transform(StepCounter(3))
        torch.manual_seed(0)
        step = env.reset()
        for _ in range(30):
            done, step = env.step_and_maybe_reset(env.rand_action(step))
            yield done.to_dict(), step.to_dict()

    lean = list(steps(TransformedTradingEnv))
    assert_close(lean, list(steps(TransformedEnv)), rtol=0, atol=0)
    assert any(0 < done["next"]["done"].sum() < 4 for done, _ in lean)
    check_env_specs(pipeline(TransformedTradingEnv))
