"""Our side of the speed benchmarks. Each function gives a rate per second."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

import trl_trading as tt
from benchmarks.common import job
from trl_trading.envs import SequentialEpisodes, TradingEnv, derive
from trl_trading.evaluation import evaluate
from trl_trading.evaluation.runner import trade_episode
from trl_trading.policies import Specs
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.utils.process import isolated

NOISE = ("data=noise", "data.bars=3400", "data.features=[]")
ONE_ASSET = (*NOISE, "transforms.window.size=10")
# 8 features and 2 numbers of the account per asset: 300 in all.
THIRTY = (
    *(*NOISE, "data.num_assets=30", "env.cash=1e6", "transforms.window=null"),
    "transforms.indicators.names=[macd,boll_ub,boll_lb,rsi_30,cci_30,dx_30,close_30_sma,close_60_sma]",
)
SHARES = (*THIRTY, "env=shares")
PPO = (*SHARES, "loss.batch_size=1024", "loss.epochs=4", "policy.activation=tanh", "frames=65536")
COSTLY = ("env.short=true", "env.leverage=2", "env.spread=0.001", "env.borrow_rate=0.02")
PATHWISE = (*THIRTY, "loss=pathwise", "policy.activation=tanh", "frames=131072")
EXECUTION = ("preset=execution", "policy.hidden=[64,64]", "policy.activation=tanh", "frames=131072")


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
    return steps_of(tt.make_env(tt.compose(*overrides)))


def steps_of(env, steps=504):
    """With random actions, fees, observations and resets."""
    step, act = env.reset(), _random(env)
    started = time.perf_counter()
    for _ in range(steps):
        _, step = env.step_and_maybe_reset(act(step))
    step["equity"].sum().item()  # waits for a GPU
    return steps * env.num_envs / (time.perf_counter() - started)


def weights_bars(bars=3000, assets=30):
    """A back-test of a weights file that has been read: the account's value and its orders."""
    config = tt.compose("data=noise", f"data.bars={bars}", f"data.num_assets={assets}")
    market = tt.make_env(config).bars
    env = derive(TradingEnv(market, episodes=SequentialEpisodes()), record=True)
    with TemporaryDirectory() as folder:
        agent = ActionsFile(write_weights(Path(folder, "weights.parquet"), market), env.base_env)
    started = time.perf_counter()
    trade_episode(env, agent)
    env.blotter.track()
    return bars / (time.perf_counter() - started)


def write_weights(path, bars):
    weights = np.random.default_rng(0).dirichlet(np.ones(len(bars.assets)), len(bars))
    table = pd.DataFrame(weights, bars.times, bars.assets)
    table.rename_axis("time").reset_index().to_parquet(path)
    return path


def kernel_steps(threads, accounts=4096, steps=100):
    """The ledger alone, one bar at a time, on 30 assets."""
    env = tt.make_env(tt.compose(*THIRTY, f"env.num_envs={accounts}")).base_env
    env.reset()
    targets = env.scheme.targets(env.action_spec.rand().double(), env.state.tradable, env.state.bar)
    with isolated(threads=threads):
        started = time.perf_counter()
        for _ in range(steps):
            env.trade(targets)
        return steps * accounts / (time.perf_counter() - started)


def result_bars(*overrides):
    """A whole result: a network's account, 6 baselines and 20 placebos, metrics and stress."""
    with job(*overrides) as built:
        started = time.perf_counter()
        result = evaluate(built.trainer.learner.policy, built.trainer.env)
        return len(result.equity) / (time.perf_counter() - started)


def frames(*overrides):
    """Training from start to end, without validation."""
    with job(*overrides) as built:
        built.trainer.validate = None
        built.trainer.run()
        return built.trainer.frames / built.trainer.seconds


def execution_inputs():
    specs = Specs.of(tt.make_env(tt.compose(*EXECUTION)))
    return int(sum(map(np.prod, specs.observations.values())))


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
