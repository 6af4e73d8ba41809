"""A run folder."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.app.config.compose import Config, Node, compose_from, register
from trl_trading.app.config.overrides import protect
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.errors import DamagedFile
from trl_trading.evaluation.baselines import BASELINES
from trl_trading.policies import Policy

FORMAT = 1
OWN_BARS = "bars.parquet"
_DATA_FILES = ("path", "series", "index")
_LIBRARIES = ("trl-trading", "torch", "torchrl", "tensordict", "numpy", "pandas")


@dataclass(frozen=True)
class Run:
    """A run folder. It can be used wherever a path can.

    Attributes:
        transforms: those that were passed to `train` in Python, which no folder can hold.
    """

    path: Path
    transforms: tuple[Transform, ...] = field(default=(), repr=False, compare=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def info(self) -> dict[str, Any]:
        """The content of `run.json`."""
        required = ("finished", "frames", "data_hash")
        return storage.read_json(Path(self.path) / "run.json", FORMAT, required)

    @property
    def policy(self) -> Policy:
        return load_policy(self)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """The policy of a run folder or a policy folder, as a `TensorDictModule` on the CPU.

    No pickle is read. The modules of any classes of your own that its config names are imported.
    """
    if (Path(path).expanduser() / "run.json").exists():
        _ = Run(Path(path).expanduser()).info
    return SavedPolicy.open(Path(path)).policy()


def saved_config(path: str | os.PathLike[str]) -> Config:
    """The config of a run folder or a policy folder, with no `out`."""
    folder = Path(path).expanduser()
    if (folder / "run.json").is_file():
        _ = Run(folder).info
    if (folder / "config.yaml").is_file():
        try:
            if not (node := OmegaConf.load(folder / "config.yaml")):
                raise ValueError("it is empty")
            config = Config.of(node).upgraded()  # type: ignore[arg-type]
        except Exception as error:
            raise DamagedFile(folder / "config.yaml", str(error).rstrip(".")) from error
    else:
        config = SavedPolicy.open(folder).config
    if (folder / OWN_BARS).is_file():
        config = replace(config, data=config.data | {"path": str(folder / OWN_BARS)})
    return replace(config, out=None)


def changed_config(path: str | os.PathLike[str], overrides: Sequence[str]) -> Config:
    """The saved config, with overrides as they are typed on the command line."""
    name = register("saved_run", vars(saved_config(path)), ["launch", "_self_"])
    return Config.of(compose_from(name, [*map(protect, overrides)]))


def portable(config: Config) -> Config:
    """The config with absolute paths to its inputs, so that it works from any working folder."""

    def absolute(node: Node, key: str) -> Node:
        name = node.get(key)
        if not isinstance(name, str) or (key not in _DATA_FILES and name in BASELINES):
            return node
        return node | {key: str(Path(name).expanduser().absolute())}

    loss = absolute(config.loss, "demonstrations")
    if terms := loss.get("terms"):
        loss = loss | {"terms": {k: t and absolute(t, "teacher") for k, t in terms.items()}}
    data = reduce(absolute, _DATA_FILES, config.data)
    if files := data.get("fields"):
        data = data | {
            "fields": {k: str(Path(v).expanduser().absolute()) for k, v in files.items()}
        }
    return replace(config, data=data, loss=loss)


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}}


def provenance(config: Config, data_hash: str | None, **more: str) -> dict[str, str]:
    """What a report needs to say for its result to be reproduced."""
    facts = versions() | ({"data (SHA-256)": data_hash} if data_hash else {})
    lines = "\n".join(f"{name}: {value}" for name, value in facts.items())
    return {**more, "Versions and data": lines, "Config": config.to_yaml()}
