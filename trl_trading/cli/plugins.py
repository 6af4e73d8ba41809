"""Settings for Hydra's launchers and sweepers, where their own defaults would be wrong here."""

import math
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep
from omegaconf import DictConfig

from trl_trading.errors import UserError
from trl_trading.experiment.compose import compose_from, explained
from trl_trading.experiment.config import CONF
from trl_trading.experiment.overrides import Protected

_MAX_RUNS = 100_000
_MAX_REQUEUES = 20
# The keys that decide how many CPUs and GPUs a run needs.
_COUNTS = ("threads", "collector.workers", "jobs")
_CHOICES = ("preset", "collector", "device")


class Plugins:
    """The launcher and sweeper settings for a sweep. `overrides` are in Hydra's grammar.

    Attributes:
        varied: the keys that are swept.
        no_score: what a job without a score returns. None fails an Optuna trial, whereas NaN
            would end the search.
        settings: overrides to add. A value that the user has given is kept.
    """

    def __init__(self, command: str, primary: str, overrides: list[str]) -> None:
        with explained(primary):
            parsed = OverridesParser.create().parse_overrides(overrides)
        swept = [each for each in parsed if each.is_sweep_override()]
        self.varied = {each.key_or_group for each in swept}
        self._typed = {each.key_or_group for each in parsed}
        self._primary = primary
        self._fixed = [
            str(each.input_line)
            for each in parsed
            if each.key_or_group.startswith("hydra") or each.key_or_group in (*_COUNTS, *_CHOICES)
            if not each.is_sweep_override()
        ]
        self._swept = [each for each in swept if each.key_or_group in (*_COUNTS, *_CHOICES)]
        hydra = next(self._configs()).hydra
        self.is_optuna = hydra.sweeper._target_.endswith(".OptunaSweeper")
        # The Optuna plugin crashes if a grid's last trial fails, so in a grid a trial without a
        # score ranks last instead.
        is_grid = self.is_optuna and hydra.sweeper.sampler._target_.endswith(".GridSampler")
        self.no_score = -math.inf if is_grid else None
        if hydra.sweeper._target_.endswith(".BasicSweeper"):
            _check_count(swept)
        defaults = self._launcher(hydra.launcher) | (
            self._optuna(command) if self.is_optuna else {}
        )
        self.settings = [f"++{k}={v}" for k, v in defaults.items() if k not in self._typed]

    def _configs(self) -> Iterator[DictConfig]:
        for chosen in product(*filter(None, map(_demanding, self._swept))):
            yield compose_from(self._primary, [*map(Protected, [*self._fixed, *chosen])], True)

    def _needs(self) -> tuple[int, int]:
        """Count the CPUs and GPUs of the largest run, since a launcher gives all runs the same."""
        cpus, gpus = 1, 0
        for cfg in self._configs():
            counts = (cfg.threads, cfg.collector.get("workers"), cfg.get("jobs"))
            threads, workers, jobs = (each if isinstance(each, int) else 0 for each in counts)
            cpus = max(cpus, (threads + workers) * max(jobs, 1))
            kind, _, index = str(cfg.device).partition(":")
            if kind == "cuda":
                gpus = max(gpus, int(index) + 1 if index.isdigit() else 1)
        return cpus, gpus

    def _launcher(self, launcher: DictConfig) -> dict[str, Any]:
        kind, defaults = launcher._target_.rpartition(".")[2], {}
        if kind == "JoblibLauncher" and launcher.n_jobs == -1:
            from joblib import cpu_count

            defaults["n_jobs"] = max(cpu_count() // self._needs()[0], 1)
        elif kind == "RayLauncher" and launcher.ray.init.get("address"):
            cpus, gpus = self._needs()
            wanted = {"num_cpus": cpus, "num_gpus": gpus}.items()
            defaults = {f"ray.remote.{k}": v for k, v in wanted if k not in launcher.ray.remote}
        elif kind in ("SlurmLauncher", "LocalLauncher"):
            cpus, gpus = self._needs()
            if not any(map(launcher.get, ("cpus_per_task", "cpus_per_gpu"))):
                defaults["cpus_per_task"] = cpus
            if gpus and not any(map(launcher.get, ("gpus_per_node", "gpus_per_task", "gres"))):
                defaults["gpus_per_node"] = gpus
            if launcher.get("max_num_timeout") == 0:
                defaults["max_num_timeout"] = _MAX_REQUEUES
        return {f"hydra.launcher.{key}": value for key, value in defaults.items()}

    def _optuna(self, command: str) -> dict[str, Any]:
        if command != "train" or "hydra.sweeper.direction" in self._typed:
            raise UserError("Optuna maximises `train`'s validation score. Set no direction.")
        seed = {} if "hydra/sweeper/sampler" in self._typed else {"hydra.sweeper.sampler.seed": 0}
        return {"hydra.sweeper.direction": "maximize", "hydra.sweeper.max_failure_rate": 1.0} | seed


def _demanding(override: Override) -> list[str]:
    """Expand a swept override into one per value; a range or interval gives only its largest."""
    key, sweep = override.get_key_element(), override.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{key}={int(sweep.end or 1)}"]
    if isinstance(sweep, RangeSweep):
        return [f"{key}={max(islice(sweep.range(), _MAX_RUNS), default=1)}"]
    if isinstance(sweep, Glob):
        shipped = sweep.filter([file.stem for file in (CONF / key).glob("*.yaml")])
        return [f"{key}={name}" for name in shipped]
    return [f"{key}={value}" for value in override.sweep_string_iterator()]


def _check_count(swept: list[Override]) -> None:
    """Refuse an oversized grid, since Hydra lists all combinations before it runs the first."""
    listed = (each for each in swept if not isinstance(each.value(), Glob | IntervalSweep))
    lengths = (sum(1 for _ in islice(each.sweep_iterator(), _MAX_RUNS + 1)) for each in listed)
    if math.prod(lengths) > _MAX_RUNS:
        raise UserError(
            f"This sweep has more runs than the limit of {_MAX_RUNS:,}. Vary fewer values, or "
            "search among them with hydra/sweeper=optuna."
        )
