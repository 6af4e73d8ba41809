"""What a report says about reproducing its result: the command, the versions and the config."""

import shlex
from typing import Any

from omegaconf import OmegaConf

from trl_trading.experiment.config import INVOCATION, Config, literal
from trl_trading.experiment.run_folder import library_versions
from trl_trading.reporting.blocks import Block, Code, Section, Text


def provenance(
    config: Config, data_hash: str | None, command: str | None = None, **settings: Any
) -> Section:
    """Describe how to reproduce a result.

    Args:
        command: the command that repeats the run in `config.out` from that folder's config. It is
            shown if no `invoked_as` names one.
        settings: the command's own keys.
    """
    words = INVOCATION.get() or (command and [command, "--config", str(config.out)])
    how: Block = Text(["This result was made by a Python program. Run that program again."])
    if words:
        caption = "Run this command in the same working folder, with the same files:"
        how = Code(caption, shlex.join(["trl-trading", *words]))
    facts = library_versions() | ({"data (SHA-256)": data_hash} if data_hash else {})
    versions = "\n".join(f"{name}: {value}" for name, value in facts.items())
    text = OmegaConf.to_yaml(literal(vars(config) | {"out": None} | settings))
    caption = f"Config, which the option --config of {command} loads" if command else "Config"
    details = [
        how,
        Code("Versions and data", versions, True),
        Code(caption, text, True, "config.yaml"),
    ]
    return Section("To reproduce it", details=details)
