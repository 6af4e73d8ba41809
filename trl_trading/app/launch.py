"""Passing the command line to Hydra, and dispatching each Hydra job to its command."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module, machinery
from pathlib import Path
from types import ModuleType
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from trl_trading import progress
from trl_trading.app.compose import check_config_dir, compose_from, explained, register
from trl_trading.app.console import Terminal
from trl_trading.app.overrides import check_keys, deletable, key_of, protect, value_of
from trl_trading.app.plugins import Plugins
from trl_trading.app.sweep import Sweep
from trl_trading.app.usage import COMMANDS
from trl_trading.config.schema import (
    CONF,
    WALKFORWARD_KEYS,
    Config,
    Node,
    flattened,
    literal,
    resolved,
)
from trl_trading.errors import UserError
from trl_trading.limits import explained_memory

_SMALLER = "Use less data, or lower a size such as env.num_envs, policy.hidden or loss.buffer_size."
# A report's command must not trade for whoever copies it.
_ACTIONS = ("send", "halt", "close_all", "accept", "take_over")
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


@explained_memory("The command", _SMALLER)
def launch(
    name: str,
    overrides: list[str],
    sweeping: bool,
    config_dir: str | None,
    show: str | None,
    config_file: str | None = None,
) -> int:
    """Run the command `name` once, or once for each combination of a sweep.

    Args:
        show: print this part of the config instead.
        config_file: a whole config to start from, in place of the defaults.
    """
    if name == "compare" and sweeping and (terms := _terms(overrides)):
        raise UserError(f"compare cannot sweep {key_of(terms[0])}. Run it once for each value.")
    put_working_folder_on_path()
    if "run" in COMMANDS[name].arguments and (run := value_of(overrides, "run")):
        overrides = _without_own_preset(run, overrides, config_dir)
    primary, typed = _for_hydra(name, overrides, sweeping)
    if config_file is not None:
        primary = _stored_primary(name, config_file, overrides)
    options = [
        word
        for flag, value in (("--config", config_file), ("--config-dir", config_dir))
        for word in ((flag, value) if value else ())
    ]
    flags = ["--cfg", show] if show else []
    if config_dir is not None:
        flags += ["--config-dir", str(check_config_dir(config_dir))]
    if show:
        settings = Plugins(name, primary, typed, config_dir).settings if sweeping else []
        _hydra(primary, lambda cfg: None, [*flags, *typed, *settings])
        return 0
    if not sweeping:
        # Not through `hydra.main`, which composes twice and adds a line of its own to any error.
        for key in map(key_of, overrides):
            if key.startswith("hydra") and key != "hydra.searchpath":
                raise UserError(f"{key} has an effect only on a sweep. Add -m.")
        node = resolved(compose_from(primary, typed, config_dir))
        return _run(name, node, overrides, config_dir, options) or 0

    if name == "resume":
        raise UserError("To resume a sweep, run its `train -m` command again.")
    sweep = Sweep(name, overrides, Plugins(name, primary, typed, config_dir))

    def job(cfg: DictConfig) -> float | None:
        own = list(HydraConfig.get().overrides.task)
        return sweep.job(lambda folder: _run(name, resolved(cfg), own, config_dir, options, folder))

    with sweep.recording():
        _hydra(primary, job, [*flags, "--multirun", *typed, *sweep.settings])
    return sweep.report()


def compose_command(name: str, overrides: list[str]) -> tuple[Config, dict[str, Any]]:
    """Return the config and the arguments that these overrides give a command."""
    node = resolved(compose_from(*_for_hydra(name, overrides, sweeping=False)))
    return _split(name, node, overrides, None)


def _without_own_preset(run: str, overrides: list[str], config_dir: str | None) -> list[str]:
    """Drop a preset that the run agrees with, so that one preset can serve every command."""
    if not (typed := [each for each in overrides if key_of(each) == "preset"]):
        return overrides
    from trl_trading.artifacts.run import saved_config, with_absolute_paths

    def settings(config: Config) -> Node:
        own = with_absolute_paths(config)
        return dict(flattened({name: vars(own)[name] for name in ("data", "env", "transforms")}))

    def composed(chosen: list[str]) -> Node:
        node = resolved(compose_from("config", chosen, config_dir))
        return settings(Config(**{k: v for k, v in node.items() if k not in WALKFORWARD_KEYS}))

    own, usual = settings(saved_config(run)), composed([])
    for key, value in composed(typed).items():
        if value not in (usual.get(key), own.get(key)):
            raise UserError(
                f"{typed[-1]} has {key}={value}, but the run has {own.get(key)}. Leave the preset "
                "out, and give any key that should change."
            )
    return [each for each in overrides if each not in typed]


def _for_hydra(name: str, overrides: list[str], sweeping: bool) -> tuple[str, list[str]]:
    """Return the primary config's name, and the overrides in Hydra's grammar."""
    terms = _terms(overrides) if name == "compare" else []
    check_keys("backtest run=", map(key_of, terms))
    typed = deletable(protect(each, sweeping) for each in overrides if each not in terms)
    if name == "walkforward":  # `candidate_losses` gives each candidate the loss keys that it has
        typed = [f"++{each}" if each.startswith("loss.") else each for each in typed]
    if value_of(overrides, "account"):  # the account already stores transforms added earlier
        typed = [f"+{each}" if each.startswith("+transforms.") else each for each in typed]
    return _primary(name, [each for each in overrides if each not in terms]), typed


def _split(
    name: str, node: Node, overrides: list[str], config_dir: str | None
) -> tuple[Config, dict[str, Any]]:
    arguments = {key: node.pop(key, None) for key in COMMANDS[name].arguments}
    config = Config.of(literal(node))
    names = arguments.get("candidates")
    if isinstance(names, dict):  # from --config, which holds each candidate's whole node
        if changed := [
            key for key in map(key_of, overrides) if key.startswith(("loss", "strategy"))
        ]:
            raise UserError(f"{changed[0]} has no effect on a stored walk-forward. Leave it out.")
    elif names is not None:
        arguments["candidates"] = candidate_losses(names, overrides, config_dir)
        losses = (each for each in arguments["candidates"].values() if "strategy" not in each)
        config = replace(config, loss=next(losses, config.loss))
    if name == "compare":
        arguments["terms"] = _terms(overrides)
    return config, arguments


def _terms(overrides: list[str]) -> list[str]:
    """Select the overrides of `compare` that apply to the runs' own configs."""
    prefixes = ("env.", "data.", "transforms.", "baselines", "benchmark")
    return [each for each in overrides if key_of(each).startswith(prefixes)]


def _primary(name: str, overrides: list[str]) -> str:
    """Return the name of Hydra's primary config: a saved run's, or the defaults."""
    arguments = COMMANDS[name].arguments
    inputs = ("run", "actions", "holdings")
    given = [key for key in inputs if key in arguments and value_of(overrides, key)]
    both = "actions" in given and "run" in given  # the command itself refuses this
    named = (value_of(overrides, key) or "none" for key in ("strategy", "strategy._target_"))
    is_strategy = any(not {"none", "null"} & {*each.split(",")} for each in named)
    if is_strategy and not given and name in ("train", "backtest", "walkforward"):
        given = ["strategy"]
    check_keys(" ".join([name, *(f"{k}=" for k in given if not both)]), map(key_of, overrides))
    if "run" in given:
        if not Path(run := str(value_of(overrides, "run"))).expanduser().exists():
            raise UserError(f"There is no trained policy at {run}. Check the path.")
        from trl_trading.artifacts.run import saved_config

        saved = vars(saved_config(run))
        if "account" in arguments and "end" in saved["data"]:  # live commands need the newest bar
            saved = saved | {"data": saved["data"] | {"end": None}}
        if "account" in arguments and (account := value_of(overrides, "account")):
            from trl_trading.workflows.accounts import stored_settings

            takes_over = (value_of(overrides, "take_over") or "").lower() == "true"
            saved = saved | stored_settings(Path(account).expanduser(), run, takes_over)
        if "broker" in arguments:  # a group of options, and not a value
            node = {key: value for key, value in (saved | arguments).items() if key != "broker"}
            return register("saved_run", node, ["launch", "_self_", {"broker": None}])
        return register("saved_run", saved | arguments, ["launch", "_self_"])
    if "broker" in arguments:
        raise UserError("Say which policy to use, with run=DIR.")
    return register(f"{name}_command", arguments, ["_self_", "config"]) if arguments else "config"


def _stored_primary(name: str, path: str, overrides: list[str]) -> str:
    """Return the name of a primary config that holds the config at `path`."""
    if name not in ("train", "walkforward"):
        raise UserError("--config is for `train` and `walkforward`. Name a saved run with run=DIR.")
    from trl_trading.artifacts.run import read_config

    node = read_config(Path(path).expanduser())
    if name == "train" and node.get("candidates"):
        raise UserError(f"{path} is the config of a walk-forward. Give it to `walkforward`.")
    if node["strategy"]:
        check_keys(f"{name} strategy=", map(key_of, overrides))
    return register("stored_config", COMMANDS[name].arguments | node, ["launch", "_self_"])


def repeatable(name: str, overrides: Iterable[str]) -> list[str]:
    """Return the words of a command that can be run again, which must not reuse its `out`."""
    reuses_out = "account" in COMMANDS[name].arguments
    left_out = (*_ACTIONS, *(() if reuses_out else ("out",)))
    return [name, *(each for each in overrides if key_of(each) not in left_out)]


@explained_memory("The command", _SMALLER)
def _run(
    name: str,
    node: Node,
    overrides: list[str],
    config_dir: str | None,
    options: list[str],
    out: Path | None = None,
) -> int | None:
    put_working_folder_on_path()  # a sweep's job may be in a process of its own
    config, arguments = _split(name, node, overrides, config_dir)
    if out is not None:
        config = replace(config, out=str(out))
    module = import_module(
        f"trl_trading.app.{'data_commands' if name in ('data', 'download') else 'commands'}"
    )
    if out is not None and name in ("train", "walkforward"):
        return module.sweep_job(name, config, **arguments)
    if name in ("data", "download", "resume"):  # a resumed run is repeated from its config
        command: AbstractContextManager[None] = nullcontext()
    else:
        from trl_trading.artifacts.provenance import invoked_as

        command = invoked_as([*repeatable(name, overrides), *options])
    with progress.showing(Terminal()), command:
        return getattr(module, name)(config, **arguments)


def candidate_losses(
    names: object, overrides: list[str], config_dir: str | None
) -> dict[str, Node]:
    """Compose the `loss` node of each candidate, with the `loss.*` overrides that it accepts."""
    if not (isinstance(names, list) and names and len({*map(str, names)}) == len(names)):
        raise UserError(
            "candidates should list different losses or strategies, as in 'candidates=[ppo,trend]'."
        )
    for key in "loss", "strategy":
        if value_of(overrides, key):
            raise UserError(f"candidates replaces {key}=. Drop it, or set candidates=null.")

    preset = [each for each in overrides if key_of(each) == "preset"]

    def node(name: str, *typed: str) -> Node:
        if "." in name or (CONF / "strategy" / f"{name}.yaml").is_file():
            option = protect(f"strategy={name}")
            return {
                "strategy": resolved(compose_from("config", [*preset, option], config_dir))[
                    "strategy"
                ]
            }
        chosen = [*preset, f"loss={name}", *map(protect, typed)]
        return resolved(compose_from("config", chosen, config_dir))["loss"]

    if own := [key for key in map(key_of, overrides) if key.startswith("strategy.")]:
        raise UserError(f"{own[0]} has no effect on candidates. Leave it out.")
    known = {name: node(name) for name in map(str, names)}
    typed = {each: key_of(each).split(".")[1] for each in overrides if key_of(each)[:5] == "loss."}
    if unknown := set(typed.values()).difference(*known.values()):
        key = min(unknown)
        raise UserError(f"None of the candidates has loss.{key}. Drop it, or add one that does.")
    return {
        name: node(name, *(o for o, key in typed.items() if key in known[name])) for name in known
    }


def _hydra(primary: str, task: Callable[[DictConfig], Any], arguments: list[str]) -> None:
    """Hand the process over to Hydra, whose entry point reads its arguments from `sys.argv`."""
    sys.argv[1:] = arguments
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints the error and exits
    with explained(primary):
        hydra.main(str(CONF), primary, version_base="1.3")(task)()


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
