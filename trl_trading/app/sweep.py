"""A sweep: a folder for each job, and a table at the end."""

import hashlib
import json
import math
import os
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser

from trl_trading.app.config.compose import explained
from trl_trading.app.config.overrides import key_of, protect, value_of
from trl_trading.errors import Stopped, UserError

_SHOWN = ("sharpe", "total_return", "max_drawdown", "turnover")


class Sweep:
    """Jobs may run in other processes, so each leaves its outcome in a file for `report`."""

    def __init__(self, command: str, overrides: list[str], protected: list[str]) -> None:
        # The same command gets the same folder, so that running it again goes on with it.
        named = " ".join([command, *(each for each in overrides if not each.startswith("hydra"))])
        out = value_of(overrides, "out") or f"runs/sweep_{_digest(named)}"
        self.command, self.folder, self._home = command, Path(out).expanduser(), Path.cwd()
        with explained("config"):
            parsed = OverridesParser.create().parse_overrides(protected)
        self._varied = {each.key_or_group for each in parsed if each.is_sweep_override()}
        self._typed = {key_of(each) for each in overrides}
        self._outcomes = self.folder / ".outcomes"
        self._crash: str | None = None
        self.settings = [protect(f"out={self.folder}"), *self._plugin_settings(overrides)]

    @contextmanager
    def recording(self) -> Iterator[None]:
        if (self.folder / "config.yaml").exists():
            raise UserError(f"{self.folder} holds a run. Give the sweep a folder of its own.")
        for stale in self._outcomes.glob("*.job"):
            stale.unlink()
        try:
            with warnings.catch_warnings():
                # joblib replaces a worker that has grown by 300 MB, between jobs. None is lost.
                warnings.filterwarnings("ignore", "A worker stopped while some jobs")
                yield
        except Stopped as stopped:
            raise Stopped("Run the same command again to go on.", stopped.signal) from None
        except UserError:
            raise
        except Exception as error:  # the launcher lost a job, or never reached its cluster
            self._crash = f"{type(error).__name__}: {error}".strip().splitlines()[0]

    def _plugin_settings(self, overrides: list[str]) -> list[str]:
        """Defaults for Hydra's plugins, where their own would be wrong here."""
        defaults = {}
        if value_of(overrides, "hydra/launcher") == "joblib" and find_spec("joblib"):
            threads = value_of(overrides, "threads") or "1"
            each = max(map(int, re.findall(r"\d+", threads)), default=1)
            from joblib import cpu_count

            defaults["hydra.launcher.n_jobs"] = str(max(cpu_count() // max(each, 1), 1))
        if value_of(overrides, "hydra/sweeper") == "optuna":
            if self.command != "train" or "hydra.sweeper.direction" in self._typed:
                raise UserError("Optuna maximises `train`'s validation score. Set no direction.")
            defaults["hydra.sweeper.direction"] = "maximize"
            defaults["hydra.sweeper.max_failure_rate"] = "1.0"
            if "hydra/sweeper/sampler" not in self._typed:
                defaults["hydra.sweeper.sampler.seed"] = "0"
        return [f"{key}={value}" for key, value in defaults.items() if key not in self._typed]

    def job(self, work: Callable[[Path], int | None]) -> float:
        """Do one job in its folder. Returns its validation score, which sweepers maximise."""
        name = self._name(list(HydraConfig.get().overrides.task))
        if self._home.is_dir():  # a cluster's worker starts elsewhere
            os.chdir(self._home)
        print(f"Running {name}", flush=True)
        outcome: dict[str, Any] = {"name": name, "status": 0, "error": None}
        try:
            outcome["status"] = work(self.folder / name) or 0
        except UserError as error:
            outcome |= {"status": 2, "error": str(error)}
        except Exception as error:
            traceback.print_exc()
            outcome |= {"status": 1, "error": repr(error)}
        self._outcomes.mkdir(parents=True, exist_ok=True)
        # Not .json: the job named run would leave a run.json, which marks a run folder.
        (self._outcomes / f"{name}.job").write_text(json.dumps(outcome))
        return math.nan if outcome["error"] else self._figures(name).get("score", math.nan)

    def report(self) -> int:
        """Print the validation figures and the failures, and return the exit status."""
        import pandas as pd

        from trl_trading.app import console

        outcomes = [json.loads(file.read_text()) for file in sorted(self._outcomes.glob("*.job"))]
        rows = {o["name"]: self._figures(o["name"]) for o in outcomes if not o["error"]}
        if any(rows.values()):
            table = pd.DataFrame(rows, dtype=float).T
            by = "sharpe" if "sharpe" in table else "score"  # scores may be in different units
            ranked = table.sort_values(by, ascending=False)
            console.say(f"\nValidation figures of the runs in {self.folder}, by {by}:")
            console.table(ranked.map(lambda value: "n/a" if math.isnan(value) else f"{value:.4g}"))
        if rows and self.command in ("train", "walkforward"):
            console.say(f"For a verdict: trl-trading compare {shlex.quote(f'runs={self.folder}')}")
        for outcome in outcomes:
            if outcome["error"]:
                print(f"error: {outcome['name']} failed: {outcome['error']}", file=sys.stderr)
        statuses = {outcome["status"] for outcome in outcomes}
        if self._crash:
            print(f"error: the launcher failed with {self._crash}", file=sys.stderr)
            statuses.add(1)
        return 1 if 1 in statuses else max(statuses, default=0)

    def _name(self, overrides: list[str]) -> str:
        """What varies, in a form that can be typed back as part of a path."""
        keys = [
            key for key in map(key_of, overrides) if key in self._varied or key not in self._typed
        ]
        exact = "_".join(f"{k}-{value_of(overrides, k) or 'null'}" for k in keys if k != "out")
        plain = re.sub(r"[^\w.+-]+", "-", exact.replace("[", "").replace("]", "")).strip("-.")
        if len(plain) <= 120 and not re.search(r"[^\w.+\[\],-]", exact):
            return plain or "run"
        return f"{plain[-100:]}_{_digest(exact)}"

    def _figures(self, name: str) -> dict[str, Any]:
        folder = self.folder / name
        if self.command != "train":
            return {}
        figures = {"score": json.loads((folder / "run.json").read_text())["valid_score"]}
        if (path := folder / "valid" / "metrics.json").exists():
            agent = json.loads(path.read_text())["agent"]
            figures |= {name: agent[name] for name in _SHOWN if name in agent}
        return figures


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
