"""Running a command line: once, or through Hydra for each combination of a sweep."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, machinery
from pathlib import Path
from types import ModuleType
from typing import Any

import hydra
from omegaconf import DictConfig

from trl_trading.cli.plugins import Plugins
from trl_trading.cli.sweep import Sweep
from trl_trading.cli.usage import read_help
from trl_trading.commands._command import Command
from trl_trading.errors import UserError
from trl_trading.experiment.compose import explained, primary
from trl_trading.experiment.config import CONF
from trl_trading.experiment.key_sets import ALL, STRATEGY, topic_of
from trl_trading.experiment.overrides import deletable, key_of, protect, value_of
from trl_trading.reporting.console import Terminal
from trl_trading.utils import progress

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def launch(name: str, words: list[str], sweeping: bool, show: str | None) -> int:
    """Run the command `name`, and return the exit status.

    Args:
        show: print this part of the config instead.
    """
    command = load_command(name)
    if value_of(words, "--config") and "--config" not in command.own_keys:
        raise UserError("--config is for `train` and `walkforward`. Name a saved run with run=DIR.")
    if not (sweeping or show):
        with progress.showing(Terminal()):
            return command.run_in_shell(words)
    if sweeping and name == "resume":
        raise UserError("To resume a sweep, run its `train -m` command again.")
    command.check([word for word in words if not word.startswith("hydra")])
    source, typed = _for_hydra(command, words, sweeping)
    if show:
        settings = Plugins(name, source, typed).settings if sweeping else []
        _hydra(source, lambda cfg: None, ["--cfg", show, *typed, *settings])
        return 0
    sweep = Sweep(name, words, Plugins(name, source, typed))
    has_both = "none" in (value_of(words, "strategy") or "").split(",")

    def job(cfg: DictConfig) -> float | None:
        return sweep.job(partial(_run_job, name, has_both))

    with sweep.recording():
        _hydra(source, job, ["--multirun", *typed, *sweep.settings])
    return sweep.report()


def load_command(name: str) -> Command:
    put_working_folder_on_path()
    return getattr(import_module(f"trl_trading.commands.{name}"), read_help(name).function).command


def _run_job(name: str, has_both: bool, words: list[str]) -> int:
    """Run one job of a sweep, or resume it. A job that trains shows no test period.

    Args:
        has_both: whether the sweep has strategies and policies, whose keys are not for those.
    """
    if has_both and value_of(words, "strategy") != "none":
        words = [word for word in words if topic_of(key_of(word)) not in ALL - STRATEGY]
    command = load_command(name)
    options = {key: True for key in ("quiet", "resume") if key in command.parameters}
    with progress.showing(Terminal()):
        return command.run_in_shell(words, **options)


def _for_hydra(command: Command, words: list[str], sweeping: bool) -> tuple[str, list[str]]:
    """Return the primary config and the overrides that Hydra needs to list a sweep's jobs."""
    node, own = None, command.own_keys
    if path := value_of(words, "--config") or value_of(words, "run"):
        from trl_trading.experiment.run_folder import read_config  # which imports torch

        node = read_config(Path(path).expanduser())
    typed = []
    for word in words:
        key, protected = key_of(word), protect(word, sweeping)
        if key in ("--config", "broker", "run") or (key == "preset" and node):
            continue
        # The command checks its own keys, and those of a config that only it can read.
        is_foreign = (
            "runs" in own or "account" in own or ("candidates" in own and key[:5] == "loss.")
        )
        is_added = (key in own and key != "out") or (
            is_foreign and "." in key and "hydra" not in key
        )
        # Hydra first composes without the swept keys. Let that see one of the options and its keys.
        if sweeping and (CONF / key).is_dir() and (first := re.match(r"[\w/]+=\w+(?=,)", word)):
            typed.append(first[0])
        typed.append(f"++{protected.lstrip('+')}" if is_added and word[0] != "~" else protected)
    return primary(node, name="swept"), deletable(typed)


def _hydra(source: str, task: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    """Hand the process over to Hydra, whose entry point reads its arguments from `sys.argv`."""
    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints the error and exits
    with explained(source):
        hydra.main(str(CONF), source, version_base="1.3")(task)()


def put_working_folder_on_path() -> None:
    """Add the working folder to `sys.path`, as `python -m` does and a console script does not."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    sys.path_importer_cache[here] = _CodeFinder(here, *_LOADERS)


class _CodeFinder(machinery.FileFinder):
    """Skips folders with no code, which Python would import as namespace packages.

    Libraries would take a folder of runs named `gym` or `triton` for their optional dependency.
    """

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        if spec is None or spec.loader is not None:
            return spec
        names = (file.name for file in Path(self.path, fullname).rglob("*"))
        return (
            spec if any(name.endswith(tuple(machinery.all_suffixes())) for name in names) else None
        )
