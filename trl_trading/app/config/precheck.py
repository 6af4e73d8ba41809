"""Refusing a bad option of a shipped part before torch is imported, which takes seconds.

`options.json` is generated from the parts' constructors, which check everything again.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from trl_trading.app.config.targets import is_unused, options, under
from trl_trading.errors import OptionError
from trl_trading.options import check_option, suggest

FILE = Path(__file__).with_name("options.json")


@cache
def _parts() -> dict[str, Any]:
    """By target: its "options", each with a schema or none, and whose stand "beside" them."""
    return dict(json.loads(FILE.read_text(encoding="utf-8")))


def precheck(node: Mapping[str, Any], key: str = "") -> None:
    """Check each part that `node` holds, at any depth."""
    parts = _parts()
    if isinstance(target := node.get("_target_"), str) and target in parts:
        known = parts.get(parts[target]["beside"], {}).get("options", {}) | parts[target]["options"]
        with under(key):
            for name, value in options(node).items():
                if name not in known:
                    raise OptionError(name, f" is not an option. {suggest(name, known)}")
                if value is not None and known[name] is not None:
                    check_option(name, value, known[name])
    for name, value in node.items():
        if isinstance(value, dict) and not is_unused(value):
            precheck(value, f"{key}.{name}".removeprefix("."))
