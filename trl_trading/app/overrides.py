"""Overrides as they are typed: quoting them for Hydra, and refusing those with no effect."""

import csv
import logging
import re
import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from hydra.core.config_store import ConfigStore

from trl_trading.config.schema import DEFAULT_TRANSFORMS, escape
from trl_trading.errors import UserError

_TEXT = {
    "out",
    "init",
    "run",
    "actions",
    "data.path",
    "data.series",
    "data.index",
    "data.info",
    "data.universe",
    "runs",
    "account",
    "holdings",
    "start",
    "data.start",
    "data.end",
    "data.date_format",
    "data.timezone",
    "data.decimal",
    "data.valid_start",
    "data.test_start",
    "loss.demonstrations",
    "broker.url",
    "broker.fills",
    "broker.orders",
}
_LISTS = {"data.features", "data.trusted", "data.assets", "baselines", "benchmark"}
_GROUPS = {
    "preset",
    "data",
    "env",
    "transforms",
    "policy",
    "loss",
    "collector",
    "logger",
    "strategy",
}
_NO_NAME = re.compile(r"(?i)null|true|false|[-+.\d]+|\[\w*\]|\{.*\}")
_DELETED = re.compile(r"~(?!hydra\.)(\w+\.[\w.-]+)")
_PER_ASSET = re.compile(r"env\.\w+|data\.drop_suspects")
log = logging.getLogger(__name__)
_BUDGET = (
    "frames",
    "validate_every",
    "checkpoint_every",
    "collector*",
    "logger*",
    "env.num_envs",
    "compile",
    "members",
    "refit",
    "selection",
)
_LEARNING = (*_BUDGET, "init", "audit", "loss*", "policy*")
_EPISODES = ("env.episode_bars", "env.start_days", "env.start_at", "env.max_gap")
_SAVED = (*_LEARNING, *_EPISODES, "seed", "data.valid_start", "data.features", "strategy*")
_NETWORK = (
    *(*_BUDGET, *_EPISODES, "init", "loss*", "policy*", "env.position_volatility"),
    *("transforms.reward*", "transforms.account*", "transforms.normalize*"),
)
_JUDGING = ("baselines", "benchmark")
_GIVEN = (
    *_SAVED,
    "data.test_start",
    "env.decide_every",
    *(f"transforms.{n}*" for n in DEFAULT_TRANSFORMS),
)
_LIVE = (*_SAVED, "transforms.reward*", "data.test_start")
_UNUSED = {
    "orders run=": (*_LIVE, *_JUDGING, "data.index"),
    "orders run= holdings=": (*_LIVE, *_JUDGING, "data.index", "env.cash", "env.holdings"),
    "explain run=": (*_LIVE, "data.index", "baselines"),
    "train strategy=": _NETWORK,
    "backtest strategy=": _NETWORK,
    "walkforward strategy=": (*_NETWORK, "data.valid_start"),
    "paper run=": _LIVE,
    "trade run=": _LIVE,
    "Trading-v0": (*_BUDGET, "init", "loss*", "policy*", "seed", "out", "strategy*"),
    "backtest run=": (*_SAVED, "transforms.reward*"),
    "backtest actions=": _GIVEN,
    "resume run=": ("out", "strategy*"),
    "walkforward": ("data.valid_start",),
    "inspect": (*_LEARNING, *_JUDGING, "strategy*"),
    "inspect run=": (*_SAVED, *_JUDGING, "data.index"),
    "audit": (*_LEARNING, "out"),
    "audit run=": (*_LEARNING, *_EPISODES, "out", "data.index"),
}
# Commands that start from the defaults ignore these training-only keys with a note instead of
# refusing them, so that one block of `data` and `env` settings serves every command.
_USE = ("data.valid_start", "data.test_start", "data.features")
_IGNORED = {
    "backtest actions=": (*_USE, *_EPISODES, "env.num_envs"),
    "data": (*_USE, "data.index", "data.trusted"),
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


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(overrides: list[str], key: str) -> str | None:
    """Return the last value given for `key`, unquoted; None if it is absent or null."""
    values = [each.partition("=")[2] for each in overrides if key_of(each) == key]
    return _unquoted(values[-1]) if values and values[-1] != "null" else None


def protect(override: str, sweeping: bool = False) -> str:
    """Rewrite a command-line override in Hydra's grammar, quoting text and lists."""
    prefix, equals, value = override.partition("=")
    key = key_of(override)
    if not equals and not override.startswith("~"):
        hint = shlex.quote(f"data.path={override}") if Path(override).exists() else "seed=1"
        raise UserError(f"{override!r} is not a setting. Write key=value, such as {hint}.")
    if key == "strategy":
        return f"{prefix}={','.join(map(_strategy_option, _items(value)))}"
    if key == "broker" and "." in value:  # an import path becomes an option
        ConfigStore.instance().store(value, {"_target_": value}, "broker")
    if key == "broker.symbols" and re.fullmatch(r"\{.*\}", value):
        pairs = [item.partition(":") for item in _items(value[1:-1])]
        items = ",".join(f'"{name.strip()}","{symbol.strip()}"' for name, _, symbol in pairs)
        return f"++{key}='${{trl.pairs:{items}}}'"
    if key.startswith("broker.") and equals:  # a user's own class has no keys to override
        prefix, override = f"++{key}", f"++{key}={value}"
    if key in _GROUPS and _NO_NAME.fullmatch(value):  # quoted, it is looked up as an option name
        return f"{prefix}={_quoted(value)}"
    if not equals or value == "null":
        return override
    if key in _TEXT or (key.startswith("loss.") and key.endswith(".teacher")):
        if not value:
            raise UserError(f"{key}= is empty. Give it a value, or leave it out.")
        several = (
            sweeping
            and key not in ("out", "data.decimal", "data.date_format")
            and not Path(value).expanduser().exists()
        )
        return f"{prefix}={','.join(map(_quoted, _items(value) if several else [value]))}"
    if key.startswith("env.max_group."):
        return f"++{key}={value}"
    if key.startswith(("data.columns.", "data.fields.")):
        return f"++{key}={_quoted(value)}"
    if key in ("data.columns", "data.fields", "data.calendar") and re.fullmatch(r"\{.*\}", value):
        pairs = [item.partition(":") for item in _items(value[1:-1])]
        return f"++{key}={{{','.join(f'{k.strip()}:{_quoted(v.strip())}' for k, _, v in pairs)}}}"
    if key in _LISTS:
        lists = re.split(r"(?<=\]),(?=\[)", value) if sweeping else [value]
        inner = (each[1:-1] if each[:1] + each[-1:] == "[]" else each for each in lists)
        return f"{prefix}=" + ",".join(f"[{','.join(map(_quoted, _items(i)))}]" for i in inner)
    if _PER_ASSET.fullmatch(key) and re.fullmatch(r"\{[^{}]*\}", value):
        # The grammar has no way to write a key such as ^GSPC, but a resolver can.
        pairs = [item.rpartition(":") for item in _items(value[1:-1])]
        items = ",".join(f'"{name.strip()}",{number}' for name, _, number in pairs)
        prefix = f"++{key}" if key == "env.max_group" else prefix
        return f"{prefix}='${{trl.pairs:{items}}}'"
    return override


def _strategy_option(name: str) -> str:
    """Return an option of the group `strategy`. An import path becomes one."""
    if "." in name:
        ConfigStore.instance().store(name, {"_target_": name}, "strategy")
    return "none" if name == "null" else _quoted(name) if _NO_NAME.fullmatch(name) else name


def deletable(overrides: Iterable[str]) -> list[str]:
    """Insert `key=0` before each `~key`, since Hydra cannot delete a key whose value is null."""
    typed = []
    for each in overrides:
        if deleted := _DELETED.fullmatch(each):
            typed.append(f"{deleted[1]}=0")
        typed.append(each)
    return typed


def _quoted(text: str) -> str:
    text = escape(_unquoted(text))
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _items(text: str) -> list[str]:
    quote = "'" if "'" in text and '"' not in text else '"'
    return [
        item.strip()
        for item in next(csv.reader([text], quotechar=quote, skipinitialspace=True), [])
    ]


def check_keys(command: str, keys: Iterable[str]) -> None:
    for key in keys:
        used = key.startswith("hydra") or _matches(key, _ONLY.get(command, ("*",)))
        if _matches(key, _IGNORED.get(command, ())):
            log.warning(f"{key} has no effect on `{command}`, and is ignored.")
        elif not used or _matches(key, _UNUSED.get(command, ())):
            raise UserError(f"{key} has no effect on `{command}`. Leave it out.")


def _matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
