"""The resolved config as a plain object, and what must stay the same for a run to resume."""

import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import Field

from trl_trading.errors import UserError
from trl_trading.utils.options import Count, checked

log = logging.getLogger(__name__)
_PACKAGE = Path(__file__).resolve().parents[1]
# In a checkout, the package's own folder is a link, which Git on Windows may leave as a file.
CONF = (_PACKAGE / "conf").resolve() if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
Node = dict[str, Any]
Selection = Literal["significant", "best", "last", "profitable"]
DATA_FILES = ("path", "series", "index", "info", "universe", "fx")
WALKFORWARD_KEYS = (
    *("candidates", "ensemble", "warm_start", "jobs"),
    *("train_bars", "valid_bars", "test_bars", "gap"),
)
DEFAULT_TRANSFORMS = ("window", "indicators", "columns", "account", "normalize", "reward")
# At these values, a key means the same as no key.
_OPTIONAL = {
    "loss.optimizer._target_": "torch.optim.Adam",
    "loss.optimizer._partial_": True,
    "loss.critic_coeff": None,
    "data.stamp": "start",
}
_GROUPS = (
    *("seed", "task", "data", "env", "transforms", "policy", "loss", "collector", "strategy"),
    *("members", "refit", "selection"),
)
_DATA = "the data's hash"
OmegaConf.register_new_resolver(
    "trl.without", lambda names, unwanted: [n for n in names if n != unwanted], replace=True
)
OmegaConf.register_new_resolver(
    "trl.unless_given",
    lambda files, word, value: None if any(word in name for name in files or ()) else value,
    replace=True,
)


@checked
@dataclass(frozen=True, kw_only=True)
class Config:
    """A resolved config. `conf/trl_trading.yaml` says what each key means."""

    seed: Annotated[int, Field(ge=0, lt=2**63)]
    device: str
    threads: Count
    compile: bool = False
    frames: Count | None
    validate_every: Count | None
    checkpoint_every: Count | None
    init: str | None = None
    members: Annotated[int, Field(ge=1, le=1000)] = 1
    refit: bool = False
    selection: Selection | None = "best"  # None is "significant" where that applies
    audit: bool
    out: str | None
    data: Node = field(default_factory=dict)
    task: Node
    env: Node
    transforms: dict[str, Node | None] | None = None
    policy: Node
    loss: Node
    collector: Node
    logger: Node
    strategy: Node = field(default_factory=dict)
    baselines: tuple[str, ...] | None = None
    benchmark: Annotated[tuple[str, ...], Field(min_length=1)] = ("buy_and_hold",)

    @classmethod
    def of(cls, cfg: "Config | Mapping[Any, Any]") -> "Config":
        if isinstance(cfg, Config):
            return cfg
        node = resolved(cfg)
        if node.get("candidates"):
            raise UserError("This config sets candidates, so it is for `walkforward`. Use that.")
        if keys := sorted(node.keys() & WALKFORWARD_KEYS):
            log.warning(f"Only `walkforward` uses {' and '.join(keys)}.")
        return cls(**{name: value for name, value in node.items() if name not in keys})

    @classmethod
    def within(cls, cfg: "Config | Mapping[Any, Any]") -> "Config":
        """Like `of`, for the config of a user's application, which may have keys of its own."""
        if isinstance(cfg, Config):
            return cfg
        ours = {*(each.name for each in fields(cls)), *WALKFORWARD_KEYS}
        return cls.of(literal(resolved(cfg, ours)))

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(literal(vars(self)))


def resolved(cfg: Mapping[Any, Any], only: Collection[str] | None = None) -> Node:
    """Return the config, or `only` some keys, as plain containers with interpolations resolved."""
    try:
        node = cfg if isinstance(cfg, DictConfig) else OmegaConf.create(dict(cfg))
        plain = {key: _plain(node[key]) for key in node if only is None or key in only}
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is required. Give it a value.") from error
    except OmegaConfBaseException as error:
        raise UserError(str(error).strip().splitlines()[0]) from error
    return {str(key): value for key, value in plain.items()}


def _plain(value: Any) -> Any:
    if not OmegaConf.is_config(value):
        return value
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)


def literal(value: Any) -> Any:
    """Escape every string in nested containers, so that OmegaConf does not interpolate it."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return escape(value) if isinstance(value, str) else value


def escape(text: str) -> str:
    """Escape `text`, so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def run_identity(config: Config, data_hash: str | None, extra: list[str]) -> dict[str, Any]:
    """Return the settings that identify a run, by dotted key.

    Files are identified by their content, so they may move.
    """
    settings = dict(flattened({name: getattr(config, name) for name in _GROUPS}))
    for key in (*DATA_FILES, "fields", "repair", "trusted"):
        settings.pop(f"data.{key}", None)
    for key, usual in _OPTIONAL.items():
        if settings.get(key) is None:
            settings[key] = usual
    settings["init"] = config.init and f"content {_digest(Path(config.init).expanduser())}"
    for key, value in settings.items():
        if key.endswith((".demonstrations", ".teacher")) and value and Path(value).is_absolute():
            settings[key] = f"content {_digest(Path(value))}"
    order = [name for name, node in (config.transforms or {}).items() if node]
    return settings | {"the transforms": order + extra, _DATA: data_hash and data_hash[:16]}


def changed_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """List the keys of both identities whose values differ."""
    return [key for key in before if key in now and before[key] != now[key]]


def check_same(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    """Refuse to resume if the run's identity has changed.

    A key on one side only is an option that was left at its default, or belongs to a change that is
    already reported. Such a key is ignored, unless it is a `_target_`.
    """
    changed = changed_keys(before, now)
    changed += [key for key in before.keys() ^ now.keys() if key.endswith("_target_")]
    if changed:
        was, new = ({k: "null" if v is None else v for k, v in e.items()} for e in (before, now))
        said = "; ".join(f"{k} was {was.get(k)} and is now {new.get(k)}" for k in changed[:4])
        back = "the data that it was trained on" if changed == [_DATA] else "what it had"
        raise UserError(
            f"The run in {folder} cannot be resumed: {said}. Go back to {back}, or train a new run."
        )


def flattened(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        is_part = isinstance(value, dict) and (not prefix or "_target_" in value or name == "terms")
        if is_part:
            yield from flattened(value, f"{prefix}{name}.")
        elif value is not None or prefix != "transforms.":
            yield f"{prefix}{name}", value


def _digest(path: Path) -> str:
    weights = (path / "policy" / "weights.safetensors", path / "weights.safetensors")
    file = next(filter(Path.is_file, weights), path)
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16] if file.is_file() else "missing"


def unused_folder(label: str) -> Path:
    """Return a new name under `runs/`, for a command that was given no `out`."""
    stem = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}"
    names = (Path(stem + f"_{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(name for name in names if not name.exists())


INVOCATION: ContextVar[Sequence[str]] = ContextVar("command", default=())


@contextmanager
def invoked_as(words: Sequence[str]) -> Iterator[None]:
    """Name the command and arguments that would write the reports of this context again."""
    token = INVOCATION.set(words)
    try:
        yield
    finally:
        INVOCATION.reset(token)
