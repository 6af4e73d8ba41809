"""Small markets and short cuts that many tests share."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torchrl.envs import Compose, TransformedEnv

import trl_trading as tt
from tests import forking
from trl_trading.envs import AccountConfig, SequentialEpisodes, TradingEnv
from trl_trading.envs.transformed import trading_env
from trl_trading.evaluation import evaluate
from trl_trading.strategies.actions_file import ActionsFile

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data is not here")

# A run that takes about a second.
TINY = ("data=planted", "data.bars=400", "data.num_assets=2", "env.num_envs=8", "frames=1024")
TINY = (*TINY, "collector.frames_per_batch=256", "policy.hidden=[8]", "validate_every=512")
FREE = {"fee": 0, "loan_rate": 0, "borrow_rate": 0, "check_rates": False}


def frame(close, start="2021-01-04", freq="D", times=None, **fields):
    """A long table from `close`: a list for the one asset "A", or a list per asset name."""

    def by_asset(values):
        return values if isinstance(values, dict) else {"A": values}

    parts = []
    for asset, prices in by_asset(close).items():
        when = pd.date_range(start, periods=len(prices), freq=freq) if times is None else times
        extra = {name: by_asset(values)[asset] for name, values in fields.items()}
        parts.append(pd.DataFrame({"time": when, "asset": asset, "close": prices, **extra}))
    return pd.concat(parts, ignore_index=True)


def bars_of(close, **fields):
    return tt.load_bars(frame(close, **fields), drop_suspects=False)


def random_frame(seed=0, bars=120, assets=3, volatility=0.02, holes=False, freq="D"):
    """Random bars with every field. With `holes`, one asset lists late and one has gaps."""
    rng = np.random.default_rng(seed)
    moves = rng.normal(0, volatility, (4, bars, assets))
    close = 50 * np.exp(np.cumsum(moves[0], 0))
    opening = np.vstack([close[:1], close[:-1]]) * np.exp(moves[1] / 2)
    fields = {
        "open": opening,
        "high": np.maximum(opening, close) * np.exp(np.abs(moves[2]) / 2),
        "low": np.minimum(opening, close) * np.exp(-np.abs(moves[3]) / 2),
        "volume": rng.integers(500, 5000, (bars, assets)),
        "extra": rng.uniform(0, 0.004, (bars, assets)),
    }
    if holes:
        close[: bars // 4, -1] = np.nan
        close[bars // 2 : bars // 2 + 4, 0] = np.nan

    def named(values):
        return dict(zip("ABCDEFGH", values.T, strict=False))

    return frame(named(close), freq=freq, **{name: named(v) for name, v in fields.items()})


def random_bars(**options):
    return tt.load_bars(random_frame(**options), drop_suspects=False)


def with_desk_data(bars, universe=True):
    """The bars with a series "rate", sectors, and with `universe` spells of membership."""
    rows, assets = np.indices(bars.priced.shape)
    fields = {"rate": 0.02 + 0.01 * (rows % 7)}
    if universe:
        fields["universe_member"] = ((rows + 5 * assets) % 13 < 9) * 1.0
    info = pd.DataFrame({"sector": assets[0] % 2}, bars.assets)
    return bars.with_fields(fields).replace(info=info)


def account(bars, *transforms, scheme=None, rules=(), decide_every=1, num_envs=1, **terms):
    """Accounts of 1,000 that pay nothing unless told to, and run through all the bars."""
    base = TradingEnv(
        bars,
        scheme=scheme,
        account=AccountConfig(**{"cash": 1000, **FREE, **terms}),
        rules=rules,
        episodes=SequentialEpisodes(),
        decide_every=decide_every,
        num_envs=num_envs,
    )
    return TransformedEnv(base, Compose(*transforms))


def scripted(env, actions):
    """An agent that takes these actions in turn. For None, or after the last, it does not trade."""
    remaining = iter(actions)
    dtype = torch.float64 if env.action_spec.dtype.is_floating_point else torch.int64

    def agent(step):
        action = next(remaining, None)
        if action is None:
            step["order"] = torch.zeros_like(step["position"])
        else:
            step.pop("order", None)
            step["action"] = torch.tensor(action, dtype=dtype).expand_as(step["position"])
        return step

    return agent


def trade(bars, actions, *transforms, **options):
    """The result of a back-test of these actions."""
    env = account(bars, *transforms, **options)
    return evaluate(scripted(env, actions), env)


def steps(env, actions):
    """The `[time]` steps of one account that takes these actions."""
    return env.rollout(len(actions), scripted(env, actions), trust_policy=True)[0]


def fills(result):
    """`(row of the filling bar, quantity, price, reason)` for each trade."""
    rows = result.equity.index.get_indexer(result.trades["time"])
    return [
        (row, pytest.approx(t.quantity), pytest.approx(t.price), t.reason)
        for row, t in zip(rows.tolist(), result.trades.itertuples(), strict=True)
    ]


def values(result):
    return pytest.approx(result.equity["agent"].tolist())


def python(*arguments, cwd=None, check=True, fresh=False):
    """Run Python in a new process, with warnings as errors.

    Unless it is `fresh`, it is forked from one that has imported our libraries, but not us.
    """
    words = ["-W", "error", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    if fresh:
        options = {"cwd": cwd, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, *words], **options)
    else:
        done = forking.run(words, str(cwd or Path.cwd()), environment)
    assert done.returncode == 0 or not check, done.stderr
    return done


def replay_actions(path, env):
    agent = ActionsFile(path, base := trading_env(env))
    return evaluate(agent, env, replace(base.period, name="replay", start=agent.first))
