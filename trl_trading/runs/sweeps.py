"""Finding the runs under a folder, what sets them apart, and their figures as one table."""

import json
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading.errors import DamagedFile, UserError
from trl_trading.evaluation.result import AGENT
from trl_trading.experiment.build import strategy_name
from trl_trading.experiment.config import Config, run_identity
from trl_trading.experiment.run_folder import (
    WALKFORWARD_FILE,
    Run,
    fold_folder,
    saved_config,
    walkforward_info,
)
from trl_trading.utils import storage

log = logging.getLogger(__name__)
Roots = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class FinishedRun:
    """A finished run or walk-forward.

    Attributes:
        settings: everything that identifies the run except its seed, by dotted key.
        valid: the result folders used for selection. A walk-forward uses only its first fold's,
            since later folds validate in its test period.
    """

    folder: Path
    config: Config
    settings: dict[str, Any]
    data_hash: str | None
    valid: list[Path]
    test: Path

    @property
    def swept(self) -> dict[str, Any] | None:
        """The keys that a sweep varied, as they were typed; None outside a sweep."""
        if not (file := self.folder.parent / ".outcomes" / f"{self.folder.name}.swept").is_file():
            return None
        with storage.reading(file):
            return dict(json.loads(file.read_bytes()))

    @property
    def described(self) -> dict[str, str]:
        """The settings as short text."""
        settings = {key: _text(value) for key, value in self.settings.items()}
        if self.config.strategy:
            settings["strategy._target_"] = strategy_name(self.config.strategy)
        return settings

    def figures(self) -> dict[str, float]:
        """Return the agent's metrics, as `valid_sharpe`, `test_sharpe` and so on."""
        found: dict[Any, Any] = {}
        if (self.folder / "run.json").is_file():
            found["valid_score"] = Run(self.folder).info.get("valid_score")
        for split, folders in ("valid", self.valid), ("test", [self.test]):
            files = [file for each in folders if (file := each / "metrics.json").is_file()]
            rows = pd.DataFrame(
                [storage.read_json(file, [AGENT])[AGENT] for file in files], dtype=float
            )
            found |= rows.mean().add_prefix(f"{split}_").to_dict()
        return found

    def curve(self) -> pd.DataFrame:
        with storage.reading(file := self.valid[0].parent / "curve.csv"):
            return pd.read_csv(file)


def load_runs(runs: Roots) -> pd.DataFrame:
    """Read the finished runs and walk-forwards under a folder, such as a sweep's.

    Returns:
        A row for each: its `path`, each swept key, and each metric as `valid_sharpe`,
        `test_sharpe` and so on. Outside a sweep, the keys are those in which the configs differ.
    """
    found = list(find_runs(as_roots(runs))[0].values())
    keys: list[Any] = [run.swept for run in found]
    if None in keys:
        varied = _varied(
            {str(run.folder): run.described | {"seed": str(run.config.seed)} for run in found}
        )
        keys = [
            {k: (run.settings | {"seed": run.config.seed}).get(str(k)) for k in varied}
            for run in found
        ]
    tables = ({"path": [run.folder for run in found]}, keys, [run.figures() for run in found])
    return pd.concat([pd.DataFrame(each) for each in tables], axis="columns")


def as_roots(runs: Roots) -> list[Path]:
    return [Path(n).expanduser() for n in ([runs] if isinstance(runs, str | os.PathLike) else runs)]


def find_runs(roots: Sequence[Path]) -> tuple[dict[str, FinishedRun], list[str]]:
    """Find the finished runs, keyed by path under `roots`, and the names of unfinished ones."""
    found: dict[str, FinishedRun] = {}
    failed: set[str] = set()
    if missing := [root for root in roots if not root.is_dir()]:
        raise UserError(f"There is no finished run under {missing[0]}. Check the path.")
    top = Path(os.path.commonpath([os.path.normpath(root.absolute()) for root in roots]))

    def name_of(folder: Path) -> str:
        return Path(os.path.relpath(folder, top)).as_posix().removeprefix(".") or top.name

    for file in (each for root in roots for each in root.rglob(".outcomes/*.job")):
        name = name_of(file.parents[1] / file.stem)
        try:
            if storage.read_json(file, ["error"])["error"]:
                failed.add(name)
        except UserError as error:
            log.warning(str(error))
            failed.add(name)
    walks = (os.walk(root, followlinks=True) for root in dict.fromkeys(roots))
    for folder, inner, files in chain.from_iterable(walks):
        inner.sort()
        if {"run.json", WALKFORWARD_FILE} & set(files):
            inner.clear()
            name = name_of(Path(folder))
            try:
                run = _finished(Path(folder))
            except DamagedFile as error:
                log.warning(f"{name} is left out: {error}")
                run = None
            if run is None:
                failed.add(name)
            else:
                found[name] = run
    if not found:
        where = " or ".join(map(str, roots))
        raise UserError(f"There is no finished run under {where}. Give the out= of a sweep.")
    return found, sorted(failed - set(found))


def _finished(folder: Path) -> FinishedRun | None:
    config = saved_config(folder)
    settings = run_identity(config, None, []) | {"frames": config.frames}
    if (folder / WALKFORWARD_FILE).is_file():
        info = walkforward_info(folder)
        settings |= {name: value for name, value in info["settings"].items() if name != "jobs"}
        valid = [fold_folder(folder, 0, name) / "valid" for name in info["first_choice"] or ()]
        test = folder
    else:
        info, valid, test = Run(folder).info, [folder / "valid"], folder / "test"
    if not info["finished"]:
        return None
    if not test.exists() and folder.absolute().parents[1].name == "folds":
        raise UserError(f"{folder} is one fold, with no test. Give the walk-forward's own folder.")
    del settings["seed"]
    run = FinishedRun(folder, config, settings, info["data_hash"], valid, test)
    run.figures()  # which finds damage
    return run


def name_groups(settings: Mapping[str, Mapping[str, str]], keys: Collection[str]) -> dict[str, str]:
    """Name each run by the fewest of `keys` that tell its settings from the others'."""
    varied = _varied(
        {name: {k: own[k] for k in keys if k in own} for name, own in settings.items()}
    )
    chosen: list[str] = []
    for key in sorted(
        varied.columns, key=lambda key: (not key.endswith("_target_"), key[:4] != "loss")
    ):
        before = len(varied[chosen].drop_duplicates()) if chosen else 1
        if len(varied[[*chosen, key]].drop_duplicates()) > before:
            chosen.append(key)

    def label(run: str) -> str:
        values = varied[chosen].T[run].dropna().to_dict()
        if not values:  # it is alone, or lacks the others' keys, as a policy does beside strategies
            kinds = ("strategy._target_", "loss._target_", "policy.module")
            values = {k: settings[run][k] for k in kinds if k in settings[run]}
        return " ".join(f"{str(k).removesuffix('._target_')}={v}" for k, v in values.items()) or run

    return {run: label(run) for run in settings}


def _varied(settings: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    table = pd.DataFrame(settings, columns=list(settings)).T
    return table.loc[:, table.nunique(dropna=False) > 1]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.rpartition(".")[2].lower() if value.startswith("trl_trading.") else value
    return json.dumps(value, separators=(",", ":"))
