"""`train`: from a config to a run folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from torchrl.envs import Transform

from trl_trading.app.assembly import parts
from trl_trading.app.assembly.process import isolated
from trl_trading.app.commands.resume import go_on
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import folders, runs
from trl_trading.app.stored.policy_folder import EARLIER
from trl_trading.app.work.job import Job
from trl_trading.app.work.tasks import make_task
from trl_trading.data import Bars
from trl_trading.envs.wrapping import untrained

_LOGS = ("curve.csv", "tensorboard", "wandb.json")
_WRITTEN = ("valid", "test", "student", EARLIER, runs.OWN_BARS, *_LOGS)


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
    kept, device = untrained(transforms), parts.make_device(config.device)
    with (
        folders.output(config, parts.label(config), _WRITTEN) as folder,
        isolated(config.seed, config.threads, device),
    ):
        job = Job(config, folder, make_task(config, bars, transforms), quiet)
        if bars is not None:
            job.keep_bars()
        job.run()
    return runs.Run(folder, kept)


def command(config: Config) -> None:
    train(config)


def in_sweep(config: Config) -> None:
    """Train without showing the test period; skip or resume a run that is there already."""
    folder = Path(str(config.out))
    if (folder / "config.yaml").exists():
        go_on(folder, config, quiet=True)
    else:
        train(config, quiet=True)
