"""The sets of config keys that commands accept. A key that a command does not list is refused.

A name stands for that key and for all keys under it, except those in `_LISTED_APART`. So a command
that lists "env" takes `env.fee`, but it takes `env.num_envs` only if it lists that too.
"""

import logging
from collections.abc import Collection, Iterable

from trl_trading.errors import UserError
from trl_trading.experiment.config import CONF
from trl_trading.experiment.overrides import CONFIG_DIR, key_of
from trl_trading.utils.options import suggest

log = logging.getLogger(__name__)

EPISODES = {"env.episode_bars", "env.start_days", "env.start_at", "env.max_gap"}
PERIODS = {"data.valid_start", "data.test_start"}
FEATURES = {"transforms.window", "transforms.indicators", "transforms.columns"}
INPUTS = FEATURES | {"transforms.account", "transforms.normalize", "env.position_volatility"}
HOLDINGS = {"env.cash", "env.holdings"}
JUDGING = {"baselines", "benchmark", "data.index"}
# What any account that trades a market uses.
MARKET = HOLDINGS | {"preset", "device", "threads", "out", "data", "data.trusted", "env"}
MARKET |= {"env.decide_every", "transforms"}
# A saved agent's. A change to its inputs is refused once the config shows it.
SAVED = MARKET | INPUTS
STRATEGY = MARKET | FEATURES | JUDGING | PERIODS | {"strategy", "data.features", "seed", "audit"}
ENV = SAVED | EPISODES | PERIODS | {"task", "data.features", "transforms.reward", "seed"}
LEARNING = {"loss", "policy", "collector", "logger", "init", "members", "refit", "selection"}
LEARNING |= {"frames", "validate_every", "checkpoint_every", "compile", "env.num_envs"}
ALL = ENV | STRATEGY | LEARNING
SYNONYMS = {"commission": "fee", "slippage": "spread", "learning_rate": "lr", "capital": "cash"}
_LISTED_APART = {name for name in ALL if "." in name}


def topic_of(key: str) -> str:
    """Return the name under which the sets list a key."""
    first, second = [*key.split("."), ""][:2]
    return f"{first}.{second}" if f"{first}.{second}" in _LISTED_APART else first


def full_keys(name: str, groups: Collection[str]) -> list[str]:
    """Return the key that a name without its group may mean, such as env.fee for fee."""
    name = SYNONYMS.get(name, name)
    for group in (group for group in ("env", "data", "loss", "policy") if group in groups):
        if any(f"\n{name}:" in f.read_text("utf-8") for f in (CONF / group).glob("*.yaml")):
            return [f"{group}.{name}"]
    return []


def check_keys(
    command: str,
    overrides: Iterable[str],
    accepted: Collection[str],
    ignored: Collection[str] = (),
    others: Collection[str] = (),
) -> None:
    """Refuse an override that has no effect on `command`.

    Args:
        ignored: keys that only get a note, so that one block of settings serves several commands.
        others: the command's own keys, to suggest for a mistyped one.
    """
    for key in map(key_of, overrides):
        topic = topic_of(key)
        if {key, topic} & {*accepted, CONFIG_DIR, "hydra.searchpath"}:
            continue
        if topic in ignored:
            log.warning(f"{key} has no effect on `{command}`, and is ignored.")
        elif key.startswith("hydra"):
            raise UserError(f"{key} has an effect only on a sweep. Add -m.")
        elif topic in ALL:
            raise UserError(f"{key} has no effect on `{command}`. Leave it out.")
        else:
            choices = full_keys(key, accepted) or sorted({*accepted, *others})
            raise UserError(f"Unknown key {key!r}. {suggest(key, choices)}")
