"""The commands' help. It is read from their source, because importing them takes seconds."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

from trl_trading import commands

COMMANDS = sorted(file.stem for file in Path(commands.__file__).parent.glob("[!_]*.py"))
_OPTIONS = """
options:
  -m                sweep over comma-separated values
  --config PATH     start `train` or `walkforward` from a config.yaml or a run folder
  --config-dir DIR  also look in DIR for Hydra config options of your own
  --cfg job         print the config with all its keys, and exit
  --version         print the version, and exit

Settings are key=value, and costs and rates are fractions: env.fee=0.001 is 0.1%.
`trl-trading COMMAND --help` explains a command's own keys."""


class Help(NamedTuple):
    """What a command's signature and docstring say.

    Attributes:
        keys: for each of its own keys, its default as it is typed, and its meaning.
    """

    function: str
    summary: str
    keys: dict[str, tuple[str, str]]
    examples: list[str]


def read_help(name: str) -> Help:
    source = Path(commands.__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    function, declared = next(
        (node, call)
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
        for call in node.decorator_list
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "command"
    )
    shell: dict[str, str] = next(
        (ast.literal_eval(k.value) for k in declared.keywords if k.arg == "shell"), {}
    )
    text, _, examples = str(ast.get_docstring(function)).partition("\nExamples:\n")
    meanings = dict(re.findall(r"(?m)^    (\w+): (.*)", text))
    positional = [(argument, None) for argument in function.args.args]
    keys = {}
    for argument, default in (
        *positional,
        *zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True),
    ):
        key, value = shell.get(argument.arg, argument.arg), getattr(default, "value", None)
        if argument.arg not in commands.PYTHON_ONLY and not key.startswith("--"):
            keys[key] = ("" if value is None else str(value).lower(), meanings[argument.arg])
    lines = [line.strip() for line in examples.splitlines()]
    return Help(function.name, text.splitlines()[0], keys, lines)


def usage(name: str | None = None) -> str:
    chosen = {each: read_help(each) for each in ([name] if name else COMMANDS)}
    lines = [f"usage: trl-trading {name or 'COMMAND'} [-m] [--config-dir DIR] [key=value ...]", ""]
    lines += [f"  {each:<12} {found.summary}" for each, found in chosen.items()]
    if name and (own := chosen[name].keys):
        lines += ["", "its own keys:"]
        lines += [
            f"  {f'{key}={default}':<20} {meaning}" for key, (default, meaning) in own.items()
        ]
    lines += ["", "examples:"]
    lines += [f"  trl-trading {line}" for found in chosen.values() for line in found.examples]
    return "\n".join([*lines, _OPTIONS])
