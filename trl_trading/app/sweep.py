"""A sweep: a folder for each job, and a table at the end."""

import hashlib
import json
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser

from trl_trading.app.config import explained
from trl_trading.app.overrides import key_of, value_of
from trl_trading.errors import UserError

_SHOWN = ("sharpe", "total_return", "max_drawdown", "turnover")


class Sweep:
    """Jobs may run in other processes, so each leaves its outcome in a file for `report`."""

    def __init__(self, command: str, folder: Path, overrides: list[str]) -> None:
        self.command, self.folder = command, folder
        with explained("config"):
            parsed = OverridesParser.create().parse_overrides(overrides)
        self._varied = {each.key_or_group for each in parsed if each.is_sweep_override()}
        self._typed = {key_of(each) for each in overrides}
        self._outcomes = folder / ".outcomes"

    @contextmanager
    def recording(self) -> Iterator[None]:
        for stale in self._outcomes.glob("*.json"):
            stale.unlink()
        yield

    def job(self, work: Callable[[Path], int | None]) -> float:
        """Do one job in its folder. Returns its validation score, which sweepers maximise."""
        name = self._name(list(HydraConfig.get().overrides.task))
        print(f"\n== {name}", flush=True)
        outcome: dict[str, Any] = {"name": name, "status": 0, "error": None}
        try:
            outcome["status"] = work(self.folder / name) or 0
        except UserError as error:
            outcome |= {"status": 2, "error": str(error)}
        except Exception as error:
            traceback.print_exc()
            outcome |= {"status": 1, "error": repr(error)}
        self._outcomes.mkdir(parents=True, exist_ok=True)
        (self._outcomes / f"{name}.json").write_text(json.dumps(outcome))
        return math.nan if outcome["error"] else self._figures(name).get("score", math.nan)

    def report(self) -> int:
        """Print the validation figures and the failures, and return the exit status."""
        import pandas as pd

        from trl_trading.app import console

        outcomes = [json.loads(file.read_text()) for file in sorted(self._outcomes.glob("*.json"))]
        rows = {o["name"]: self._figures(o["name"]) for o in outcomes if not o["error"]}
        if any(rows.values()):
            ranked = pd.DataFrame(rows, dtype=float).T.sort_values("score", ascending=False)
            console.say(f"\nValidation figures of the runs in {self.folder}, best first:")
            console.table(ranked.map(lambda value: "n/a" if math.isnan(value) else f"{value:.4g}"))
        for outcome in outcomes:
            if outcome["error"]:
                print(f"error: {outcome['name']} failed: {outcome['error']}", file=sys.stderr)
        statuses = {outcome["status"] for outcome in outcomes}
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
        return f"{plain[-100:]}_{hashlib.sha256(exact.encode()).hexdigest()[:6]}"

    def _figures(self, name: str) -> dict[str, Any]:
        folder = self.folder / name
        if self.command != "train":
            return {}
        figures = {"score": json.loads((folder / "run.json").read_text())["valid_score"]}
        if (path := folder / "valid" / "metrics.json").exists():
            agent = json.loads(path.read_text())["agent"]
            figures |= {name: agent[name] for name in _SHOWN if name in agent}
        return figures
