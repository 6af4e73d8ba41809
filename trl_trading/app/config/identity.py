"""What must stay the same for a run to go on."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_trading.app.config.compose import Config
from trl_trading.errors import UserError

_GROUPS = ("seed", "data", "env", "transforms", "policy", "loss", "collector")
_DATA = "the data's hash"


def identity(config: Config, data_hash: str | None, passed: list[str]) -> dict[str, Any]:
    """Settings by their dotted keys. Files count by their content, so they may move."""
    settings = dict(_flattened({name: getattr(config, name) for name in _GROUPS}))
    for key in ("data.path", "data.series", "data.fields", "data.index", "data.repair"):
        settings.pop(key, None)
    if "data.stamp" in settings:  # a config without a choice used to say "start"
        settings["data.stamp"] = settings["data.stamp"] or "start"
    for key, value in settings.items():
        if key.endswith((".demonstrations", ".teacher")) and value and Path(value).is_absolute():
            settings[key] = f"content {_digest(Path(value))}"
    order = [name for name, node in (config.transforms or {}).items() if node]
    return settings | {"the transforms": order + passed, _DATA: data_hash and data_hash[:16]}


def check_same(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    """Keys that only one side has are options from another release, or part of a named change."""
    changed = [key for key in before if key in now and before[key] != now[key]]
    changed += [key for key in before.keys() ^ now.keys() if key.endswith("_target_")]
    if changed:
        said = "; ".join(f"{k} was {before.get(k)} and is now {now.get(k)}" for k in changed[:4])
        back = "the data that it was trained on" if changed == [_DATA] else "what it had"
        raise UserError(
            f"The run in {folder} cannot go on: {said}. Go back to {back}, or train anew."
        )


def _flattened(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        is_part = isinstance(value, dict) and (not prefix or "_target_" in value or name == "terms")
        if is_part:
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None or prefix != "transforms.":
            yield f"{prefix}{name}", value


def _digest(path: Path) -> str:
    weights = (path / "policy" / "weights.safetensors", path / "weights.safetensors")
    file = next(filter(Path.is_file, weights), path)
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else "missing"
