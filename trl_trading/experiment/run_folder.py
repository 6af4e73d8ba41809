"""Run folders and walk-forward folders: reading them, and choosing where to write."""

import os
import platform
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from glob import has_magic
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import OmegaConf
from torchrl.envs import Transform

from trl_trading.data import Bars
from trl_trading.errors import DamagedFile, UserError
from trl_trading.evaluation.result import RESULT_FILES
from trl_trading.experiment import migrations
from trl_trading.experiment.build import blend_parts, is_strategy_name, strategy_node
from trl_trading.experiment.config import (
    DATA_FILES,
    WALKFORWARD_KEYS,
    Config,
    Node,
    literal,
    resolved,
    unused_folder,
)
from trl_trading.experiment.data import data_options
from trl_trading.experiment.policy_folder import SavedPolicy
from trl_trading.utils import storage

OWN_BARS = "bars.parquet"
OWN_INFO = "info.parquet"
_LIBRARIES = ("trl-trading", "torch", "torchrl", "tensordict", "numpy", "pandas")
WALKFORWARD_FILE, FOLDS_FILE = "walkforward.json", "folds.csv"
# A folder with any of these names holds a run or a result.
_SIGNS = ("config.yaml", "policy", "checkpoint", "equity.csv", "report.html")


@dataclass(frozen=True)
class Run:
    """A run folder. It can be used wherever a path can.

    Attributes:
        transforms: the transforms passed to `train` in Python, which a folder cannot store.
    """

    path: Path
    transforms: tuple[Transform, ...] = field(default=(), repr=False, compare=False)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        config, info = saved_config(self), self.info
        facts = {"folder": str(self.path), "loss": config.loss.get("_target_", "its own")}
        facts |= {"frames": f"{info['frames']:,}", "finished": info["finished"]}
        if (verdict := Path(self.path, "test", "verdict.json")).is_file():
            found = storage.read_json(verdict, ["sentence"])
            facts["test"] = " ".join([found["sentence"], *found.get("warnings", ())])
        return pd.Series(facts).to_frame().to_html(header=False)

    @property
    def curve(self) -> pd.DataFrame:
        """The learning curve, with a row for each validation, by frames."""
        with storage.reading(file := Path(self.path, "curve.csv")):
            return pd.read_csv(file, index_col="frames")

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def info(self) -> dict[str, Any]:
        """The content of `run.json`."""
        required = ("format", "finished", "frames", "data_hash")
        return migrations.run(storage.read_json(Path(self.path) / "run.json", required))

    @property
    def policy(self) -> Any:
        return load_policy(self)


def load_policy(path: str | os.PathLike[str]) -> Any:
    """Load the policy of a run folder or a policy folder, as a `TensorDictModule` on the CPU.

    A strategy's run gives the fitted `Strategy` instead.
    No pickle is read. The modules of any classes of your own that its config names are imported.
    """
    if (Path(path).expanduser() / "run.json").exists():
        _ = Run(Path(path).expanduser()).info
    saved = SavedPolicy.open(Path(path))
    return saved.strategy().strategy if saved.config.strategy else saved.policy()


def saved_config(path: str | os.PathLike[str]) -> Config:
    """Read the config of a run folder or a policy folder, with no `out`."""
    folder = Path(path).expanduser()
    if (folder / "run.json").is_file():
        _ = Run(folder).info
    if (folder / "config.yaml").is_file():
        try:
            if not (node := OmegaConf.load(folder / "config.yaml")):
                raise ValueError("it is empty")
            config = Config.of(literal(migrations.config(resolved(node))))  # type: ignore[arg-type]
        except Exception as error:
            raise DamagedFile(folder / "config.yaml", str(error).rstrip(".")) from error
    else:
        config = SavedPolicy.open(folder).config
    if (folder / OWN_BARS).is_file():
        config = replace(config, data=config.data | {"path": str(folder / OWN_BARS)})
    if (folder / OWN_INFO).is_file():
        config = replace(config, data=config.data | {"info": str(folder / OWN_INFO)})
    return replace(config, out=None)


def with_absolute_paths(config: Config) -> Config:
    """Make the config's input paths absolute, so that it works from any working folder."""

    def absolute(node: Node, key: str) -> Node:
        name = node.get(key)
        if not isinstance(name, str) or (key not in DATA_FILES and is_strategy_name(name)):
            return node
        return node | {key: str(Path(name).expanduser().absolute())}

    def located(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(absolute({"name": name}, "name")["name"] for name in names)

    loss = absolute(config.loss, "demonstrations")
    if terms := loss.get("terms"):
        loss = loss | {"terms": {k: t and absolute(t, "teacher") for k, t in terms.items()}}
    data = reduce(absolute, DATA_FILES, config.data)
    if files := data.get("fields"):
        data = data | {
            "fields": {k: str(Path(v).expanduser().absolute()) for k, v in files.items()}
        }
    rule = config.strategy
    is_blend = rule.get("parts") and rule["_target_"] == strategy_node("blend")["_target_"]
    return replace(
        config,
        data=data,
        loss=loss,
        strategy=rule | {"parts": blend_parts(rule)} if is_blend else rule,
        baselines=config.baselines and located(config.baselines),
        benchmark=located(config.benchmark),
        init=config.init and str(Path(config.init).expanduser().absolute()),
    )


def keep_bars(config: Config, bars: Bars, stage: Path, folder: Path) -> Config:
    """Write the bars into `stage`, and return a config that reads them from the run's `folder`."""
    with storage.replacing(stage / OWN_BARS) as file:
        bars.to_stored_frame().to_parquet(file)
    use = {name: config.data[name] for name in vars(data_options(config)) if name in config.data}
    source: Node = {"_target_": "trl_trading.data.Files", "path": str(folder / OWN_BARS)}
    source |= {"adjust": False, "drop_suspects": False, "repair": False}  # all that is done
    source |= {"fields": {}, "values": "prices", "info": None, "universe": None, "fx": None}
    calendars = {asset: name for asset, name in bars.calendars.items() if name}
    kept = use | source | {"stamp": bars.stamp, "calendar": calendars or None}
    if bars.info.shape[1]:
        with storage.replacing(stage / OWN_INFO) as file:
            bars.info.rename_axis("asset").reset_index().to_parquet(file)
        kept["info"] = str(folder / OWN_INFO)
    return with_absolute_paths(replace(config, data=kept))


def library_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}}


def read_config(path: Path) -> Node:
    """Read a YAML file with a whole config, or the config and settings of a run folder."""
    if not path.exists():
        raise UserError(f"There is no config at {path}. Give a config.yaml, or a run folder.")
    if path.is_dir():
        is_walkforward = (path / WALKFORWARD_FILE).is_file()
        return vars(saved_config(path)) | (
            walkforward_info(path)["settings"] if is_walkforward else {}
        )
    try:
        node = migrations.config(resolved(OmegaConf.load(path)))  # type: ignore[arg-type]
        settings = {key: node.pop(key) for key in WALKFORWARD_KEYS if key in node}
        return vars(replace(Config.of(literal(node)), out=None)) | settings
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{path} is not a whole config ({reason}). Give the config.yaml of a run or a report."
        ) from error


def read_folds(folder: Path) -> pd.DataFrame:
    """Read the `folds.csv` of a walk-forward. Any other folder gives an empty table."""
    if not (folder / WALKFORWARD_FILE).is_file():
        return pd.DataFrame()
    with storage.reading(folder / FOLDS_FILE):
        return pd.read_csv(folder / FOLDS_FILE, index_col="fold", dtype={"test_start": "str"})


def walkforward_info(folder: Path) -> dict[str, Any]:
    """Read the `walkforward.json` in `folder`."""
    required = ("format", "finished", "settings", "identity", "first_choice", "data_hash")
    return migrations.walkforward(storage.read_json(folder / WALKFORWARD_FILE, required))


def fold_folder(folder: Path, number: int, candidate: str) -> Path:
    """Return the run folder of a candidate in the fold `number`, which counts from 0."""
    return folder / "folds" / f"{number + 1:03}" / candidate


def choose_folder(config: Config, label: str, names: Iterable[str] = ()) -> Path:
    """Return `config.out`, refusing it if any of `names` is taken, or a new name under `runs/`."""
    if config.out is None:
        return unused_folder(label)
    folder = named_folder(config)
    if (folder / "run.json").exists():
        resume = f"`resume {shlex.quote(f'run={folder}')}`"
        raise UserError(
            f"{folder} already holds run.json. Choose another out=, or continue with {resume}."
        )
    storage.require_free(folder, [*_SIGNS, *names])
    return folder


def named_folder(config: Config) -> Path:
    """Return `config.out`, refusing a file, or the folder that `data.path` reads prices from."""
    folder = Path(str(config.out)).expanduser()
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise UserError(f"out={config.out} is a file, or a path under a file. Name a folder.")
    if isinstance(path := config.data.get("path"), str):
        source = Path(path).expanduser()
        if has_magic(source.name) and Path("equity.csv").match(source.name):
            source = source.parent
        if source.resolve() == folder.resolve():
            raise UserError(
                f"out={config.out} is where data.path looks for prices, so results would be read "
                "as prices next time. Choose another out=."
            )
    return folder


@contextmanager
def output_folder(config: Config, label: str, names: Iterable[str]) -> Iterator[Path]:
    """Choose a folder with `choose_folder`, and hold its lock for the length of the context."""
    folder = choose_folder(config, label, names)
    with storage.locked(folder):
        storage.require_free(folder, [*_SIGNS, *names])  # another process may have written first
        yield folder


@contextmanager
def optional_output(config: Config, names: Iterable[str] = RESULT_FILES) -> Iterator[Path | None]:
    """Yield the locked folder for these files; None if the config has no `out`."""
    if config.out is None:
        yield None
    else:
        with output_folder(config, "", names) as folder:
            yield folder
