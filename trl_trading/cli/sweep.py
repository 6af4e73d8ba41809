"""A sweep: a folder for each job, and a table at the end."""

import hashlib
import json
import logging
import math
import os
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from trl_trading.cli.plugins import Plugins
from trl_trading.errors import Stopped, UserError
from trl_trading.experiment.overrides import Protected, key_of, protect, value_of
from trl_trading.reporting import console

_SHOWN = ("mean_return", "sharpe", "total_return", "max_drawdown", "turnover")
Read = TypeVar("Read")


class Sweep:
    """Runs a sweep's jobs and reports on them.

    Jobs may run in other processes, so each leaves its outcome in a file for `report`.
    """

    def __init__(self, command: str, overrides: list[str], plugins: Plugins) -> None:
        # The same command gets the same folder, so that running it again resumes the sweep.
        named = " ".join(
            [command, *(each for each in overrides if not each.startswith(("hydra", "--")))]
        )
        out = value_of(overrides, "out") or f"runs/sweep_{_digest(named)}"
        self.command, self.folder, self._home = command, Path(out).expanduser(), Path.cwd()
        self._varied, self._is_search = plugins.varied, plugins.is_optuna
        self._no_score = plugins.no_score
        self._hydra_folder = Path(value_of(overrides, "hydra.sweep.dir") or self.folder)
        self._words = [w for w in overrides if not w.startswith("hydra") or "searchpath" in w]
        self._typed = {key_of(each) for each in overrides}
        self._outcomes = self.folder / ".outcomes"
        self._crash: str | None = None
        self.settings = [protect(f"out={self.folder}"), *plugins.settings]

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._check_folder()
        for stale in self._outcomes.glob("*.job"):
            stale.unlink()
        # The sweeper would log that a failed trial's None is not a number. `report` gives the real
        # cause.
        logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings():
                # Between jobs, joblib replaces a worker that has grown by 300 MB. No job is lost.
                warnings.filterwarnings("ignore", "A worker stopped while some jobs")
                yield
        except Stopped as stopped:
            raise Stopped("Run the same command again to resume.", stopped.signal) from None
        except UserError:
            raise
        except Exception as error:  # the launcher lost a job, or never reached its cluster
            self._crash = f"{type(error).__name__}: {error}".strip().splitlines()[0]

    def _check_folder(self) -> None:
        """Refuse a folder that holds a run, or files that Hydra's sweepers would overwrite."""
        if any(each.is_file() for each in (self.folder, *self.folder.parents)):
            raise UserError(f"out={self.folder} is a file, or a path under a file. Name a folder.")
        if (self.folder / "config.yaml").exists():
            raise UserError(f"{self.folder} holds a run. Give the sweep a folder of its own.")
        for name in "multirun.yaml", "optimization_results.yaml":
            if os.path.lexists(path := self._hydra_folder / name) and not self._wrote(path):
                raise UserError(
                    f"{path} is not from a sweep of trl-trading, and sweeps write a file of that "
                    "name. Move it, or choose another out=."
                )

    def _wrote(self, path: Path) -> bool:
        try:
            saved: Any = OmegaConf.to_container(OmegaConf.load(path))
            if path.name == "multirun.yaml":
                return saved["hydra"]["job"]["name"] == "launch" and "validate_every" in saved
            return saved["name"] == "optuna" and self._outcomes.is_dir()
        except Exception:  # a file that we did not write may hold anything
            return False

    def job(self, work: Callable[[list[str]], int]) -> float | None:
        """Run one job in its folder, and return its validation score, which sweepers maximise."""
        chosen = list(HydraConfig.get().overrides.task)
        name = self._name(chosen)
        # A swept key has this job's value. Any other stays as it was typed.
        own = {key_of(w): Protected(w) for w in chosen if self._is_swept(key_of(w))}
        words = [own.get(key_of(word), word) for word in self._words if key_of(word) != "out"]
        words += [word for key, word in own.items() if key not in self._typed]
        if self._home.is_dir():  # a cluster's worker starts elsewhere
            os.chdir(self._home)
        print(f"Running {name}", flush=True)
        outcome: dict[str, Any] = {"status": 0, "error": None}
        score = math.nan
        try:
            outcome["status"] = work([*words, f"out={self.folder / name}"])
            if self.command == "train":
                score = self._score(name)
        except UserError as error:
            outcome |= {"status": 2, "error": str(error)}
        except Exception as error:
            traceback.print_exc()
            outcome |= {"status": 1, "error": repr(error)}
        self._outcomes.mkdir(parents=True, exist_ok=True)
        parsed = OverridesParser.create().parse_overrides([*own.values()])
        swept = {word.key_or_group: word.value() for word in parsed}
        (self._outcomes / f"{name}.swept").write_text(json.dumps(swept))  # for load_runs
        # Not .json: the job named run would leave a run.json, which marks a run folder.
        (self._outcomes / f"{name}.job").write_text(json.dumps(outcome))
        return self._no_score if math.isnan(score) else score

    def report(self) -> int:
        """Print the validation figures and the failures, and return the exit status."""
        rows, errors, statuses = {}, [], set()
        for file in sorted(self._outcomes.glob("*.job")):
            try:
                status, error = _read(file, _outcome)
                if error:
                    errors.append(f"{file.stem} failed: {error}")
                else:
                    rows[file.stem] = self._figures(file.stem)
            except UserError as damage:
                status = 2
                errors.append(str(damage))
            statuses.add(status)
        if any(rows.values()):
            table = pd.DataFrame(rows, dtype=float).T
            is_slowed = (table["speed"] < 1).any()
            table = table if is_slowed else table.drop(columns="speed")
            by = next(name for name in ("sharpe", "mean_return", "score") if name in table)
            ranked = table.sort_values(by, ascending=False)
            console.say(f"\nValidation figures of the runs in {self.folder}, by {by}:")
            console.table(ranked.map(lambda value: "n/a" if math.isnan(value) else f"{value:.4g}"))
            if is_slowed:
                console.say("The selection slowed the runs whose speed is below 1.")
        if rows and self.command in ("train", "walkforward"):
            console.say(f"For a verdict: trl-trading compare {shlex.quote(f'runs={self.folder}')}")
        if self._is_search and "No trials are completed" in (self._crash or ""):
            errors.append("No trial has a validation score. Remove the cause, and search again.")
            statuses.add(2)
        elif self._crash:
            errors.append(f"the launcher failed with {self._crash}")
            statuses.add(1)
        for error in errors:
            print(f"error: {error}", file=sys.stderr)
        return 1 if 1 in statuses else max(statuses, default=0)

    def _is_swept(self, key: str) -> bool:
        return key != "out" and (key in self._varied or key not in self._typed)

    def _name(self, overrides: list[str]) -> str:
        """Name a job's folder after its swept overrides, using only characters safe in a path."""
        keys = filter(self._is_swept, map(key_of, overrides))
        exact = "_".join(f"{k}-{value_of(overrides, k) or 'null'}" for k in keys)
        plain = re.sub(r"[^\w.+-]+", "-", exact.replace("[", "").replace("]", "")).strip("-.")
        if len(plain) <= 120 and not re.search(r"[^\w.+\[\],-]", exact):
            return plain or "run"
        return f"{plain[-100:]}_{_digest(exact)}"

    def _score(self, name: str) -> float:
        return _read(self.folder / name / "run.json", lambda info: _number(info["valid_score"]))

    def _figures(self, name: str) -> dict[str, float]:
        if self.command != "train":
            return {}
        figures = {"score": self._score(name)}
        if (path := self.folder / name / "valid" / "metrics.json").exists():
            figures |= _read(path, _shown)
        return figures | {"speed": _read(self.folder / name / "run.json", _speed)}


def _read(path: Path, take: Callable[[Any], Read]) -> Read:
    try:
        return take(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, KeyError, TypeError) as error:
        again = "Run the same command again."
        remedy = f"Restore it from a copy, or delete its run's folder. {again}"
        raise UserError(
            f"{path} is damaged ({error!r}). {again if path.suffix == '.job' else remedy}"
        ) from error


def _outcome(saved: Any) -> tuple[int, str | None]:
    return int(saved["status"]), saved["error"]


def _shown(metrics: Any) -> dict[str, float]:
    return {name: _number(metrics["agent"][name]) for name in _SHOWN if name in metrics["agent"]}


def _speed(info: Any) -> float:
    return min(map(float, info.get("speeds") or ()), default=1.0)


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
