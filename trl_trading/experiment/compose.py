"""Composing a config with Hydra, and explaining its errors."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trl_trading.errors import UserError
from trl_trading.experiment.config import CONF, WALKFORWARD_KEYS, Config, Node, literal, resolved
from trl_trading.experiment.key_sets import SYNONYMS
from trl_trading.experiment.overrides import CONFIG_DIR, Protected, deletable, key_of, protect
from trl_trading.utils.options import suggest

_OVERRIDES = "trl.overrides"
_EXTRAS = {"joblib": "joblib", "ray": "ray", "submitit": "slurm", "optuna": "optuna"}
OmegaConf.register_new_resolver(
    "trl.pairs", lambda *items: dict(zip(items[::2], items[1::2], strict=True)), replace=True
)


def compose(*overrides: str, config_dir: str | Path | None = None) -> DictConfig:
    """Compose a config from overrides, as the command line does.

    This also works inside another Hydra application, whose state is left unchanged.

    Args:
        config_dir: a folder with options of your own, laid out like `conf/`.
    """
    words = [*overrides, *([] if config_dir is None else [f"{CONFIG_DIR}={config_dir}"])]
    try:
        cfg = compose_from("config", words)
    except UserError:  # a key under `loss` may belong to one of a walk-forward's other candidates
        if not any(key_of(word).startswith("loss.") for word in words):
            raise
        if not (cfg := compose_from("config", for_candidates(words))).get("candidates"):
            raise
    Config.of(literal({k: v for k, v in resolved(cfg).items() if k not in WALKFORWARD_KEYS}))
    OmegaConf.get_cache(cfg)[_OVERRIDES] = {"words": words}  # which copies of it keep
    return cfg


def overrides_of(cfg: Mapping[Any, Any]) -> list[str]:
    """Return the overrides that `compose`, or the user's Hydra application, composed `cfg` from."""
    if isinstance(cfg, DictConfig) and (known := OmegaConf.get_cache(cfg).get(_OVERRIDES)):
        return list(known["words"])
    if not HydraConfig.initialized():
        return []
    preset, typed = (
        HydraConfig.get().runtime.choices.get("preset"),
        HydraConfig.get().overrides.task,
    )
    return [*([f"preset={preset}"] if preset else []), *map(Protected, typed)]


def for_candidates(overrides: Iterable[str]) -> list[str]:
    """Let keys under `loss` pass that the chosen loss lacks."""
    return [Protected(f"++{protect(o)}") if o.startswith("loss.") else o for o in overrides]


def compose_from(name: str, overrides: Sequence[str], with_hydra: bool = False) -> DictConfig:
    """Compose the primary config `name` with overrides as they are typed."""
    typed = deletable(
        f"++{o}" if o.partition("=")[0] in WALKFORWARD_KEYS else o for o in map(protect, overrides)
    )
    host = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with explained(name), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose(name, typed, return_hydra_config=with_hydra)
    finally:
        GlobalHydra.instance().hydra = host


def primary(node: Node | None, *groups: str, name: str = "stored") -> str:
    """Return the name of a primary config that holds `node`, or the defaults if that is None.

    Args:
        groups: groups of options that an override may choose from.
    """
    if node is None:
        return "config"
    defaults = ["launch", "_self_", *({group: None} for group in groups)]
    ConfigStore.instance().store(name, {"defaults": defaults, **literal(node)})
    return name


def compose_node(node: Node | None, overrides: Sequence[str]) -> Node:
    """Apply overrides to a resolved config, or to the defaults if that is None."""
    if node is not None and not overrides:
        return node
    return resolved(compose_from(primary(node), overrides))


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn Hydra's errors, met while composing the config `name`, into one-line `UserError`s."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error, name)) from error


def _explain(error: Exception, name: str) -> str:
    text = str(error).strip() or str(error.__cause__).strip()
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override!r}. Write key=value, and quote a value with symbols."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        if extra := _EXTRAS.get(option.partition("_")[0]):
            return f"{group}={option} needs a plugin. Install trl-trading with its extra [{extra}]."
        choices = [each for each in error.options if each not in ("account", "common")]
        return f"{group}={option} is not an option. {suggest(option, choices)}"
    if unknown := re.match(r"Could not override '(.+?)'", text):
        return _unknown(unknown[1], name)
    if swept := re.match(r"Ambiguous value for argument '(.+)'", text):
        key, _, values = swept[1].partition("=")
        as_list = shlex.quote(f"{key}=[{values}]")
        return f"{swept[1]} has several values. Add -m to sweep them, or write a list: {as_list}."
    if exists := re.search(r"An item is already at '(.+?)'", text):
        return f"{exists[1]} is there already. Set it without the +."
    return text.splitlines()[0]


def _unknown(key: str, name: str) -> str:
    if (CONF / key).is_dir():
        return f"{key}= cannot be changed for a saved run. Change its keys, as in {key}.KEY=..."
    group, _, rest = key.partition(".")
    homes = [
        f"{group}={file.stem}"
        for file in sorted((CONF / group).glob("*.yaml"))
        if file.stem not in ("account", "common")
        and any(
            each in (rest, key) for each in _dotted(OmegaConf.to_container(OmegaConf.load(file)))
        )
    ]
    if homes and group not in compose_from(name, [], with_hydra=True).hydra.runtime.choices:
        return f"{key} belongs to {' or '.join(homes)}. Train a run with that, or drop the key."
    if homes:
        return f"{key} belongs to {' or '.join(homes)}. Choose that, or drop the key."
    known = list(_dotted(OmegaConf.to_container(compose_from(name, []))))
    parent, _, last = key.rpartition(".")
    if "." in parent and parent in known and group in ("env", "strategy"):
        return f"{parent} takes all its entries at once. Write '{parent}={{{last}:VALUE}}'."
    meant = f"{parent}.{SYNONYMS.get(last, last)}"
    known = [meant] if meant in known else [k for k in known if k.startswith(f"{group}.")] or known
    adding = f" To add it, write +{key}=..." if group == "transforms" else ""
    return f"Unknown key {key!r}. {suggest(key, known)}{adding}"


def _dotted(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        if key != "_target_":
            yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
