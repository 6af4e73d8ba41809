"""Composing a config, and checking its top level."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import Field

from trl_trading.app.config.overrides import deletable, escape, protect
from trl_trading.app.usage import COMMANDS
from trl_trading.errors import UserError
from trl_trading.options import Count, checked, suggest

_PACKAGE = Path(__file__).resolve().parents[2]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_EXTRAS = {"joblib": "joblib", "ray": "ray", "submitit": "slurm", "optuna": "optuna"}

Node = dict[str, Any]
_NEWER_DATA_KEYS: Node = {
    "fields": {},
    "values": "prices",
    "calendar": None,
    "drop_suspects": False,
}
_NEWER_DATA_KEYS["repair"] = False
_NEWER_ENV_KEYS: Node = {"session": None, "timezone": None}

OmegaConf.register_new_resolver(
    "trl.pairs", lambda *items: dict(zip(items[::2], items[1::2], strict=True)), replace=True
)


@checked
@dataclass(frozen=True, kw_only=True)
class Config:
    """A resolved config. `conf/config.yaml` says what each key means."""

    seed: Annotated[int, Field(ge=0, lt=2**63)]
    device: str
    threads: Count
    compile: bool = False
    frames: Count | None
    validate_every: Count | None
    checkpoint_every: Count | None
    audit: bool
    out: str | None
    data: Node = field(default_factory=dict)
    env: Node
    transforms: dict[str, Node | None] | None = None
    policy: Node
    loss: Node
    collector: Node
    logger: Node

    @classmethod
    def of(cls, cfg: "Config | Mapping[Any, Any]") -> "Config":
        if isinstance(cfg, Config):
            return cfg
        node = resolved(cfg)
        if walking := sorted(node.keys() & COMMANDS["walkforward"].arguments):
            raise UserError(
                f"This config sets {' and '.join(walking)}, so it is for `walkforward`. Use that."
            )
        return cls(**node)

    def upgraded(self) -> "Config":
        """A stored config, with each newer key at the value that changes nothing."""
        data, env = self.data, self.env
        if data.get("_target_") == "trl_trading.data.Files":
            data = data | {k: v for k, v in _NEWER_DATA_KEYS.items() if k not in data}
        if "flatten_at" in env:
            env = env | {k: v for k, v in _NEWER_ENV_KEYS.items() if k not in env}
        return replace(self, data=data, env=env)

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(literal(vars(self)))


def compose(*overrides: str, config_dir: str | Path | None = None) -> DictConfig:
    """The config that the command line makes from these overrides.

    It also works inside another Hydra application, and leaves that one's state as it was.

    Args:
        config_dir: a folder with options of your own, laid out like `conf/`.
    """
    cfg = compose_from("config", [*map(protect, overrides)], config_dir)
    Config.of(cfg)
    return cfg


def compose_from(
    name: str,
    overrides: Sequence[str],
    config_dir: str | Path | None = None,
    with_hydra: bool = False,
) -> DictConfig:
    """`overrides` are in Hydra's grammar; see `protect`."""
    typed = deletable(overrides)
    if config_dir is not None:
        typed.append(f'hydra.searchpath=["file://{check_config_dir(config_dir)}"]')
    host = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with explained(name), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose(name, typed, return_hydra_config=with_hydra)
    finally:
        GlobalHydra.instance().hydra = host


def register(name: str, node: Node, defaults: Sequence[str]) -> str:
    """Make `node` a config that overrides can be composed onto, and return its name."""
    ConfigStore.instance().store(name, {"defaults": [*defaults], **literal(node)})
    return name


def resolved(cfg: Mapping[Any, Any]) -> Node:
    with explained("config"):
        node = cfg if isinstance(cfg, DictConfig) else OmegaConf.create(dict(cfg))
        plain = OmegaConf.to_container(node, resolve=True, throw_on_missing=True)
    assert isinstance(plain, dict)
    return {str(key): value for key, value in plain.items()}


def literal(value: Any) -> Any:
    """Plain containers whose text stays text when OmegaConf reads them."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return escape(value) if isinstance(value, str) else value


def check_config_dir(folder: str | Path) -> Path:
    folder = Path(folder).expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"There is no config folder at {folder}. Check the path.")
    for file in folder.glob("*/*.yaml"):
        if folder != CONF and (CONF / file.relative_to(folder)).exists():
            raise UserError(f"{file} is named like a built-in option, which would win. Rename it.")
    return folder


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
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is required. Give it a value."
    return text.splitlines()[0]


def _unknown(key: str, name: str) -> str:
    if (CONF / key).is_dir():
        return f"{key}= cannot be chosen anew for a saved run. Change its keys, as in {key}.KEY=..."
    group, _, rest = key.partition(".")
    homes = [
        f"{group}={file.stem}"
        for file in sorted((CONF / group).glob("*.yaml"))
        if file.stem not in ("account", "common")
        and any(
            each in (rest, key) for each in _dotted(OmegaConf.to_container(OmegaConf.load(file)))
        )
    ]
    if homes:
        return f"{key} belongs to {' or '.join(homes)}. Choose that, or drop the key."
    known = list(_dotted(OmegaConf.to_container(compose_from(name, []))))
    adding = f" To add it, write +{key}=..." * (group == "transforms")
    return f"Unknown key {key!r}. {suggest(key, known)}{adding}"


def _dotted(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        if key != "_target_":
            yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
