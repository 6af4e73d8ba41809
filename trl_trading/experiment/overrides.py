"""Overrides as they are typed, and quoting them for Hydra."""

import csv
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from hydra.core.config_store import ConfigStore

from trl_trading.errors import UserError
from trl_trading.experiment.config import CONF, DATA_FILES, escape

CONFIG_DIR = "--config-dir"  # as a key, it names a folder of the user's own options
_TEXT = {
    *("out", "init", "run", "runs", "actions", "account", "holdings", "start"),
    *(f"data.{name}" for name in (*DATA_FILES, "start", "end", "valid_start", "test_start")),
    *("data.date_format", "data.timezone", "data.decimal", "loss.demonstrations"),
    *("broker.url", "broker.fills", "broker.orders"),
}
_LISTS = {"data.features", "data.trusted", "data.assets", "baselines", "benchmark"}
_GROUPS = ("preset", "data", "env", "transforms", "policy", "loss", "collector", "logger")
_NO_NAME = re.compile(r"(?i)null|true|false|[-+.\d]+|\[\w*\]|\{.*\}")
_DELETED = re.compile(r"~(?!hydra\.)(\w+\.[\w.-]+)")
_PER_ASSET = re.compile(r"env\.\w+|data\.drop_suspects")


class Protected(str):
    """An override that is in Hydra's grammar already, such as a job's value in a sweep."""


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(overrides: Sequence[str], key: str) -> str | None:
    """Return the last value given for `key`, unquoted; None if it is absent or null."""
    values = [each.partition("=")[2] for each in overrides if key_of(each) == key]
    return unquoted(values[-1]) if values and values[-1] != "null" else None


def protect(override: str, sweeping: bool = False) -> str:
    """Rewrite a command-line override in Hydra's grammar, quoting text and lists."""
    prefix, equals, value = override.partition("=")
    key = key_of(override)
    if isinstance(override, Protected):
        return override
    if key == CONFIG_DIR:
        return f'hydra.searchpath=["file://{check_config_dir(value)}"]'
    if not equals and not override.startswith("~"):
        hint = shlex.quote(f"data.path={override}") if Path(override).exists() else "seed=1"
        raise UserError(f"{override!r} is not a setting. Write key=value, such as {hint}.")
    if key == "strategy":
        return f"{prefix}={','.join(map(_strategy_option, split_items(value)))}"
    if key == "broker" and "." in value:  # an import path becomes an option
        ConfigStore.instance().store(value, {"_target_": value}, "broker")
    if key == "broker.symbols" and re.fullmatch(r"\{.*\}", value):
        pairs = [item.partition(":") for item in split_items(value[1:-1])]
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
        return f"{prefix}={','.join(map(_quoted, split_items(value) if several else [value]))}"
    if key.startswith("env.max_group."):
        return f"++{key}={value}"
    if key.startswith(("data.columns.", "data.fields.")):
        return f"++{key}={_quoted(value)}"
    if key in ("data.columns", "data.fields", "data.calendar") and re.fullmatch(r"\{.*\}", value):
        pairs = [item.partition(":") for item in split_items(value[1:-1])]
        return f"++{key}={{{','.join(f'{k.strip()}:{_quoted(v.strip())}' for k, _, v in pairs)}}}"
    if key in _LISTS:
        lists = re.split(r"(?<=\]),(?=\[)", value) if sweeping else [value]
        inner = (each[1:-1] if each[:1] + each[-1:] == "[]" else each for each in lists)
        return f"{prefix}=" + ",".join(f"[{','.join(map(_quoted, split_items(i)))}]" for i in inner)
    if _PER_ASSET.fullmatch(key) and re.fullmatch(r"\{[^{}]*\}", value):
        # The grammar has no way to write a key such as ^GSPC, but a resolver can.
        pairs = [item.rpartition(":") for item in split_items(value[1:-1])]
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
    text = escape(unquoted(text))
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def split_items(text: str) -> list[str]:
    quote = "'" if "'" in text and '"' not in text else '"'
    return [
        item.strip()
        for item in next(csv.reader([text], quotechar=quote, skipinitialspace=True), [])
    ]


def check_config_dir(folder: str | Path) -> Path:
    folder = Path(folder).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"There is no config folder at {folder}. Check the path.")
    for file in folder.glob("*/*.yaml"):
        if folder != CONF and (CONF / file.relative_to(folder)).exists():
            raise UserError(
                f"{file} has the name of a built-in option, which would hide it. Rename it."
            )
    return folder
