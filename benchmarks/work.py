"""Our side of the speed benchmarks. Each function gives a rate per second."""

import time

import numpy as np
import torch

import trl_trading as tt
from benchmarks.common import job
from trl_trading.envs import SequentialEpisodes, derive
from trl_trading.evaluation import evaluate
from trl_trading.evaluation.runner import run_episode

NOISE = ("data=noise", "data.bars=3400", "data.features=[]")
ONE_ASSET = (*NOISE, "transforms.window.size=10")
# 8 features and 2 numbers of the account per asset: 300 in all.
THIRTY = (
    *(*NOISE, "data.num_assets=30", "env.cash=1e6", "transforms.window=null"),
    "transforms.indicators.names=[macd,boll_ub,boll_lb,rsi_30,cci_30,dx_30,close_30_sma,close_60_sma]",
)
SHARES = (*THIRTY, "env=shares")
PPO = (*SHARES, "loss.batch_size=1024", "loss.epochs=4", "policy.activation=tanh", "frames=65536")
PATHWISE = (*THIRTY, "loss=pathwise", "policy.activation=tanh", "frames=131072")


def _random(env):
    """Uniform actions. On a CPU they come from numpy, as the peers' do."""
    if env.device.type != "cpu":
        return env.rand_action
    rng, spec = np.random.default_rng(0), env.action_spec
    low, shape = float(spec.low.max()), tuple(spec.shape)
    return lambda step: step.set(
        "action", torch.from_numpy(rng.random(shape, np.float32) * (1 - low) + low)
    )


def env_steps(*overrides):
    env = tt.make_env(config := tt.compose(*overrides))
    if config.compile and not env.base_env.is_fused:
        env.base_env.compile_ledger(mode="reduce-overhead")
        steps_of(env, 3)
    return steps_of(env)


def steps_of(env, steps=504):
    """With random actions, fees, observations and resets."""
    step, act = env.reset(), _random(env)
    started = time.perf_counter()
    for _ in range(steps):
        _, step = env.step_and_maybe_reset(act(step))
    step["equity"].sum().item()  # waits for a GPU
    return steps * env.num_envs / (time.perf_counter() - started)


def backtest_steps(*overrides):
    """One account through the training period, with random actions and a log of every order."""
    env = derive(
        tt.make_env(tt.compose(*overrides)), episodes=SequentialEpisodes(), num_envs=1, record=True
    )
    started = time.perf_counter()
    steps = sum(1 for _ in run_episode(env, _random(env)))
    env.blotter.track()
    return steps / (time.perf_counter() - started)


def result_bars(*overrides):
    """A whole result: a network's account, 6 baselines and 20 copies, metrics and stress."""
    with job(*overrides) as built:
        started = time.perf_counter()
        result = evaluate(built.trainer.learner.policy, built.env)
        return len(result.equity) / (time.perf_counter() - started)


def frames(*overrides):
    """Training from start to end, without validation."""
    with job(*overrides) as built:
        built.trainer.validate = None
        built.trainer.run()
        return built.trainer.frames / built.trainer.seconds


def sac_updates(width, *overrides, updates=100):
    """Each with its sample of 256 from the replay buffer."""
    with job(*SHARES, "loss=sac", f"policy.hidden=[{width},{width}]", *overrides) as built:
        source, learner = built.trainer.source, built.trainer.learner
        for _ in range(2):
            list(map(learner.update, source.round()))
        started = time.perf_counter()
        for _ in range(updates):
            metrics = learner.update(source._buffer.sample(256))
        torch.stack(list(metrics.values())).sum().item()
        return updates / (time.perf_counter() - started)
