"""Every shipped loss, policy and scheme, at sizes that take an update in a blink."""

import dataclasses
from functools import partial

import torch
from torchrl.envs import Compose, TransformedEnv

from tests.helpers import random_bars
from trl_trading import envs, losses, policies, transforms
from trl_trading.experiment.config import CONF
from trl_trading.strategies import BuyAndHold
from trl_trading.strategies.agents import as_teacher
from trl_trading.training import Trainer


def _shipped(group, module):
    classes = {name.lower(): getattr(module, name) for name in module.__all__}
    classes["shared"] = policies.SharedMLP
    files = sorted((CONF / group).glob("*.yaml"))
    ours = (
        f
        for f in files
        if "_target_: trl_trading" in f.read_text() and f.stem not in ("gym", "custom", "execution")
    )
    return {file.stem: classes[file.stem] for file in ours}


LOSSES, POLICIES = _shipped("loss", losses), _shipped("policy", policies)
STOCK = ("cql", "crossq", "redq", "tqc")  # TorchRL's own, which only a config file names
SCHEMES = _shipped("env", envs)
SMALL = {"batch_size": 32, "demonstration_frames": 64, "pretrain_updates": 1, "horizon": 4}


def market(scheme="weights", bars=None, num_envs=4, extra=(), **terms):
    base = envs.TradingEnv(
        bars or random_bars(holes=True),
        scheme=SCHEMES[scheme](),
        account=envs.AccountConfig(short=True, **terms),
        episodes=envs.RandomEpisodes(episode_bars=10),
        num_envs=num_envs,
    )
    seen = (transforms.ReturnWindow(4), transforms.AccountState(), transforms.Normalize())
    return TransformedEnv(base, Compose(*seen, transforms.LogReturn(), *extra))


def small(loss):
    """The options that shrink `loss`."""
    names = {field.name for field in dataclasses.fields(LOSSES[loss])}
    return {name: value for name, value in SMALL.items() if name in names}


def trainer(env, loss="ppo", policy="mlp", frames=64, collector=None, **options):
    torch.manual_seed(0)
    if "demonstration_frames" in small(loss):
        options.setdefault("demonstrations", losses.Teacher(as_teacher(BuyAndHold(), env.base_env)))
    algorithm = LOSSES[loss](**small(loss) | options)
    learner = algorithm.learner(env, partial(POLICIES[policy], hidden=(8,)))
    return Trainer(learner, env, frames=frames, collector=collector)


def settings(loss):
    """Overrides for a run of `loss` that takes about a second."""
    chosen = [f"loss={loss}", *(f"loss.{name}={value}" for name, value in small(loss).items())]
    if "demonstration_frames" in small(loss):
        chosen.append("loss.demonstrations=buy_and_hold")
    if LOSSES[loss].actions == ("discrete",):
        chosen.append("env=positions")
    data = ("data=planted", "data.bars=120", "data.num_assets=2", "transforms.indicators=null")
    sizes = ("env.num_envs=4", "env.episode_bars=10", "policy.hidden=[8]", "validate_every=256")
    return [*data, *sizes, "frames=512", "checkpoint_every=128", *chosen]
