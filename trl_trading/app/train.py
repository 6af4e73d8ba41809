"""`train`: from a config to a run folder."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from torchrl.envs import Transform

from trl_trading.app import console, folders, parts, runs, targets
from trl_trading.app.config import Config
from trl_trading.app.policy_folder import SavedPolicy
from trl_trading.app.process import isolated
from trl_trading.app.tasks import GymTask, MarketTask
from trl_trading.app.teaching import find_teacher
from trl_trading.data import Bars
from trl_trading.evaluation.report import write_report
from trl_trading.training import Trainer
from trl_trading.training.collectors import Collection

_LIBRARIES = ("trl-trading", "torch", "torchrl", "tensordict", "numpy", "pandas")


def train(
    cfg: Mapping[Any, Any] | Config,
    *,
    bars: Bars | pd.DataFrame | None = None,
    transforms: Sequence[Transform] = (),
    quiet: bool = False,
) -> runs.Run:
    """Train, back-test on the validation and test periods, and write a run folder.

    Args:
        bars: data to use instead of the config's. The run folder keeps a copy.
        transforms: appended to the config's. Pass them again to use the run in another process.
        quiet: print nothing.
    """
    config = Config.of(cfg)
    with isolated(config.seed, config.threads, parts.make_device(config.device)):
        job = Job(config, bars, transforms, quiet)
        job.start(keep_bars=bars is not None)
        job.train()
        job.finish()
    return runs.Run(job.folder, tuple(transforms))


class Job:
    """One run's parts. Making it checks the whole config, and writes nothing."""

    def __init__(
        self,
        config: Config,
        bars: Bars | pd.DataFrame | None,
        transforms: Sequence[Transform],
        quiet: bool,
    ) -> None:
        network = config.policy.get("_target_", "").rpartition(".")[2].lower()
        self.label = f"{parts.make_recipe(config).name}_{network}"
        self.folder = folders.choose(config.out, self.label, ("valid", "test", runs.OWN_BARS))
        self.quiet, self.passed = quiet, [type(each).__name__ for each in transforms]
        self.task = (GymTask if parts.is_gym(config) else MarketTask)(config, bars, transforms)
        self.env = self.task.env
        recipe = parts.make_recipe(config, lambda name: find_teacher(name, self.env))
        self.trainer = Trainer(
            recipe.learner(self.env, parts.make_encoder(config)),
            self.env,
            frames=config.frames,
            collector=targets.build(config.collector, "collector", Collection),
            validate=self.task.validation(recipe),
            validate_every=config.validate_every,
        )
        self.config = replace(config, frames=self.trainer.budget, out=str(self.folder))

    def start(self, keep_bars: bool) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        data = self.config.data
        if keep_bars and isinstance(self.task, MarketTask):
            bars = self.task.bars
            bars.to_frame().to_parquet(self.folder / runs.OWN_BARS)
            source = {
                "_target_": "trl_trading.data.Files",
                "adjust": False,
                "stamp": bars.stamp,
            }
            use = {name: data[name] for name in vars(parts.data_use(self.config)) if name in data}
            data = use | source | {"path": str(self.folder / runs.OWN_BARS)}
        if data.get("path"):
            data = data | {"path": str(Path(data["path"]).expanduser().absolute())}
        self.config = replace(self.config, data=data)
        (self.folder / "config.yaml").write_text(self.config.to_yaml(), encoding="utf-8")
        self._write_info(finished=False)

    def train(self) -> None:
        trainer, remark = self.trainer, ""
        if not self.quiet:
            self.task.introduce()
        try:
            with console.progress(f"Training {self.label}", trainer.budget, not self.quiet) as show:
                for row in trainer.rounds():
                    if row is not None:
                        remark = f"(validation reward {row['valid_reward']:+.3g})"
                    show(trainer.frames, remark)
        finally:
            trainer.source.close()

    def finish(self) -> None:
        trainer, market = self.trainer, self.task.market
        policy, curve = trainer.kept(), pd.DataFrame(trainer.curve)
        saved = SavedPolicy(self.folder / "policy", self.config, policy.specs, market, self.passed)
        saved.write(policy, self.env)
        curve.to_csv(self.folder / "curve.csv", index=False)
        results = self.task.judge(policy, self.folder)
        write_report(
            self.folder / "report.html",
            f"{self.label} in {self.folder.name}",
            results,
            curve=curve,
            kept_at=trainer.best["frames"],
            config=self.config.to_yaml(),
        )
        self._write_info(finished=True)
        if not self.quiet:
            console.say(f"Kept the policy from {trainer.best['frames']:,} frames.")
            for heading, result in reversed(results.items()):
                console.result(heading, result)
            console.say(f"\nWrote {self.folder}. Open {self.folder / 'report.html'}.")

    def _write_info(self, finished: bool) -> None:
        trainer = self.trainer
        info = {
            "format": runs.FORMAT,
            "finished": finished,
            "loss": trainer.learner.recipe.name,
            "frames": trainer.frames,
            "train_seconds": trainer.seconds,
            "final_weights": trainer.weights_hash() if finished else None,
            "kept_at": trainer.best.get("frames"),
            "valid_score": trainer.best.get("score"),
            "data_hash": self.task.data_hash,
            "versions": {
                "python": platform.python_version(),
                **{n: version(n) for n in _LIBRARIES},
            },
        }
        folders.write_json(self.folder / "run.json", info)


def command(config: Config) -> None:
    train(config)
