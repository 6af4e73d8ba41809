"""Refusing a typed key that a command would not use, or noting that it is ignored."""

import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase

from trl_trading.errors import UserError

log = logging.getLogger(__name__)
SHIPPED = ("window", "indicators", "columns", "account", "normalize", "reward")

_BUDGET = (
    "frames",
    "validate_every",
    "checkpoint_every",
    "collector*",
    "logger*",
    "env.num_envs",
    "compile",
)
_LEARNING = (*_BUDGET, "audit", "loss*", "policy*")
_EPISODES = ("env.episode_bars", "env.start_days", "env.start_at", "env.max_gap")
_SAVED = (*_LEARNING, *_EPISODES, "seed", "data.valid_start", "data.features")
_GIVEN = (*_SAVED, "data.test_start", "env.decide_every", *(f"transforms.{n}*" for n in SHIPPED))
_LIVE = (*_SAVED, "transforms.reward*", "data.test_start")

_UNUSED = {
    "orders run=": (*_LIVE, "data.index"),
    "orders run= holdings=": (*_LIVE, "data.index", "env.cash", "env.holdings"),
    "paper run=": _LIVE,
    "Trading-v0": (*_BUDGET, "loss*", "policy*", "seed", "out"),
    "backtest run=": (*_SAVED, "transforms.reward*"),
    "backtest actions=": _GIVEN,
    "resume run=": ("out",),
    "walkforward": ("data.valid_start",),
    "inspect": _LEARNING,
    "inspect run=": (*_SAVED, "data.index"),
    "audit": (*_LEARNING, "out"),
    "audit run=": (*_LEARNING, *_EPISODES, "out", "data.index"),
}

# What describes a market for training is ignored with a note by the commands that start from the
# defaults too, so that one block of `data` and `env` settings serves them all.
_USE = ("data.valid_start", "data.test_start", "data.features")
_IGNORED = {
    "backtest actions=": (*_USE, *_EPISODES, "env.num_envs"),
    "data": (*_USE, "data.index"),
    "inspect": ("data.index", "env.num_envs"),
    "audit": (*_EPISODES, "data.index", "env.num_envs"),
}

# These commands take few keys, so the ones that they use are listed instead.
_ONLY = {
    "data": ("data", "data.*", "out"),
    "export run=": ("run", "out"),
    "compare": ("runs", "out"),
    "download": ("vendor", "data.assets", "data.bar", "data.start", "data.end", "out"),
}


def check(command: str, keys: Iterable[str]) -> None:
    for key in keys:
        used = key.startswith("hydra") or _matches(key, _ONLY.get(command, ("*",)))
        if _matches(key, _IGNORED.get(command, ())):
            log.warning(f"{key} has no effect on `{command}`, and is ignored.")
        elif not used or _matches(key, _UNUSED.get(command, ())):
            raise UserError(f"{key} has no effect on `{command}`. Leave it out.")


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
