"""The text of `reference.md`. Meanings come from docstrings, and from the comments in `conf/`."""

import inspect
import json
import pkgutil
import re

from omegaconf import OmegaConf
from torchrl.objectives import LossModule

import trl_trading as tt
from trl_trading.cli.usage import COMMANDS, read_help
from trl_trading.experiment.compose import compose_from
from trl_trading.experiment.config import CONF, Config
from trl_trading.losses.torchrl import algorithm_class

_HEAD = """# Commands and keys

`python -m docs.generate` writes this page from the code. The [Python API](api.md) has a page of its
own. Defaults may be tuned, and a run's `config.yaml` has the values that it used.
"""
GROUPS = ("data", "env", "transforms", "policy", "loss", "strategy", "collector", "logger")
_BOUNDS = {"gt": "above", "ge": "from", "lt": "below", "le": "up to"}
_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


def page(schemas):
    """`schemas` gives, for a config node, pydantic's schema of each of its options."""
    parts = [_HEAD, "## Commands\n", _commands(), "## Config\n", _top(schemas)]
    for group in GROUPS:
        parts += [f"### `{group}`\n", _group(group, schemas)]
    presets = ", ".join(f"`{name}`" for name in _options("preset"))
    parts += ["### `preset`\n", f"None by default, or [one of](presets.md) {presets}.\n"]
    return "\n".join(parts)


def _commands():
    found = {name: read_help(name) for name in COMMANDS}
    rows = [
        [f"`{name}`", each.summary, ", ".join(f"`{key}=`" for key in each.keys)]
        for name, each in found.items()
    ]
    return _table(["command", "does", "its own keys"], rows)


def _top(schemas):
    rows = [
        [
            f"`{key}`",
            _shown(value),
            _takes(schemas(Config)[key]),
            _meaning(Config, key, ["trl_trading"]),
        ]
        for key, value in OmegaConf.to_container(tt.compose()).items()
        if key not in GROUPS
    ]
    return _table(["key", "default", "takes", "meaning"], rows)


def _group(group, schemas):
    """A row for each key and meaning, with the options that have it."""
    options, rows = _options(group), {}
    for option in options:
        files = [f"{group}/{name}" for name in (option, "account", "common", *options)]
        node = OmegaConf.to_container(compose_from("config", [f"{group}={option}"])[group])
        parts = node.items() if group == "transforms" else [(None, node)]
        for name, part in (pair for pair in parts if pair[1]):
            cls = pkgutil.resolve_name(part["_target_"])
            if issubclass(cls, LossModule):
                cls = algorithm_class(cls, "demonstrations" in part)
            for key in (key for key in part if key != "_target_"):
                dotted = ".".join(filter(None, (group, name, key)))
                row = (
                    f"`{dotted}`",
                    _takes(schemas(cls).get(key)),
                    _meaning(cls, key, files, name),
                )
                rows.setdefault(row, {}).setdefault(_shown(part[key]), []).append(option)
    usual = re.search(rf"- {group}: (\w+)", (CONF / "trl_trading.yaml").read_text())[1]
    named = ", ".join(f"`{each}`{' (default)' if each == usual else ''}" for each in options)
    everyone = [
        option for option in options if option not in ("gym", "execution", "none", "columns")
    ]
    cells = [[key, _by_option(values, everyone), *rest] for (key, *rest), values in rows.items()]
    first = list(dict.fromkeys(row[0] for row in cells))
    cells.sort(key=lambda row: first.index(row[0]))
    return f"Options: {named}.\n\n" + _table(["key", "default", "takes", "meaning"], cells)


def _by_option(values, everyone):
    return "; ".join(
        value if options == everyone else f"{value} ({', '.join(options)})"
        for value, options in values.items()
    )


def _meaning(cls, key, files, within=None):
    for each in (each for each in cls.__mro__ if each.__module__.startswith("trl_trading")):
        text = inspect.cleandoc(each.__doc__ or "")
        if found := re.search(rf"(?m)^ {{4}}{key}: (.*(?:\n {{8}}.*)*)", text):
            return " ".join(found[1].split()).removesuffix(".")
    for file in (CONF / f"{name}.yaml" for name in files):
        text = file.read_text() if file.exists() else ""
        text = text.partition(f"{within}:")[2] if within else text
        if found := re.search(rf"(?m)^[ -]*{key}: .*?# (.*)", text):
            return found[1]
    raise ValueError(f"Nothing says what {key} of {cls.__name__} means.")


def _takes(schema):
    if schema is None:
        return ""
    match schema["type"]:
        case "nullable":
            return _takes(schema["schema"])
        case "union":
            return ", or ".join(map(_takes, schema["choices"]))
        case "literal":
            return " or ".join(f"`{each}`" for each in schema["expected"])
        case "any" | "callable" | "is-instance" | "is-subclass":
            return "a `_target_`"
        case "dict":
            return "a mapping"
        case "tuple":
            return "a list"
        case "str" if schema.get("strict"):
            return "a column"
        case "str" if "pattern" in schema:
            return "a time of day" if ":" in schema["pattern"] else "a duration"
    bounds = [f"{word} {schema[key]:g}" for key, word in _BOUNDS.items() if key in schema]
    return f"{_KINDS[schema['type']]} {', '.join(b for b in bounds if 'e+' not in b)}".strip()


def _shown(value):
    value = value.get("_target_", value) if isinstance(value, dict) else value
    return f"`{value if isinstance(value, str) else json.dumps(value).replace(chr(34), '')}`"


def _table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _options(group):
    files = (CONF / group).glob("*.yaml")
    return sorted(file.stem for file in files if file.stem not in ("account", "common", "custom"))
