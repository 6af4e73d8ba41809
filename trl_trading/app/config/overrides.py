"""Taking paths and names as they were typed, though Hydra's grammar rejects many."""

import csv
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from trl_trading.errors import UserError

_TEXT = {
    "out",
    "run",
    "actions",
    "data.path",
    "data.series",
    "data.index",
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
}
_LISTS = {"data.features", "data.assets"}
_GROUPS = {"preset", "data", "env", "transforms", "policy", "loss", "collector", "logger"}
_NO_NAME = re.compile(r"(?i)null|true|false|[-+.\d]+|\[\w*\]|\{.*\}")
_DELETED = re.compile(r"~(?!hydra\.)(\w+\.[\w.-]+)")
_PER_ASSET = re.compile(r"env\.\w+")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(overrides: list[str], key: str) -> str | None:
    """What was typed last for `key`, without any quotes around it."""
    values = [each.partition("=")[2] for each in overrides if key_of(each) == key]
    return _unquoted(values[-1]) if values and values[-1] != "null" else None


def protect(override: str, sweeping: bool = False) -> str:
    """The override in Hydra's grammar."""
    prefix, equals, value = override.partition("=")
    key = key_of(override)
    if not equals and not override.startswith("~"):
        hint = shlex.quote(f"data.path={override}") if Path(override).exists() else "seed=1"
        raise UserError(f"{override!r} is not a setting. Write key=value, such as {hint}.")
    if key in _GROUPS and _NO_NAME.fullmatch(value):  # as text, it is looked up like any option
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
        return f"{prefix}='${{trl.pairs:{items}}}'"
    return override


def deletable(overrides: Iterable[str]) -> list[str]:
    """The overrides, with each `~key` given a value first, since Hydra cannot delete a null."""
    typed = []
    for each in overrides:
        if deleted := _DELETED.fullmatch(each):
            typed.append(f"{deleted[1]}=0")
        typed.append(each)
    return typed


def escape(text: str) -> str:
    """`text`, such that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _quoted(text: str) -> str:
    text = escape(_unquoted(text))
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + "\\'" * bool(m[2]), text) + "'"


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if quoted else text


def _items(text: str) -> list[str]:
    quote = "'" if "'" in text and '"' not in text else '"'
    return [
        item.strip()
        for item in next(csv.reader([text], quotechar=quote, skipinitialspace=True), [])
    ]
