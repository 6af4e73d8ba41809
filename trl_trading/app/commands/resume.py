"""`resume`: going on with a run in its own folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.app import console
from trl_trading.app.assembly import parts
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config
from trl_trading.app.config.identity import check_same, identity
from trl_trading.app.stored import runs
from trl_trading.app.work import folds, walking
from trl_trading.app.work.job import Job
from trl_trading.app.work.tasks import make_task
from trl_trading.envs.wrapping import untrained
from trl_trading.errors import UserError


def resume(
    run: str | os.PathLike[str],
    *overrides: str,
    transforms: Sequence[Transform] | None = None,
    quiet: bool = False,
) -> runs.Run:
    """Continue a run from its newest checkpoint, to its own budget or to a larger "frames=N".

    Args:
        transforms: those that were passed to `train`; a `Run` from `train` has them already.
    """
    config = runs.changed_config(run, overrides)
    if config.out is not None:
        raise UserError("A run is resumed in place, so out has no effect. Leave it out.")
    if transforms is None:
        transforms = run.transforms if isinstance(run, runs.Run) else ()
    folder = Path(run).expanduser()
    kept = untrained(transforms)
    go_on(folder, config, untrained(kept), quiet)
    return runs.Run(folder, kept)


def command(config: Config, run: str | None, jobs: int | None) -> None:
    if run is None:
        raise UserError("Say which run to resume, with run=DIR.")
    go_on(Path(run).expanduser(), config, jobs=jobs)


def go_on(
    folder: Path,
    config: Config,
    transforms: Sequence[Transform] = (),
    quiet: bool = False,
    jobs: int | None = None,
) -> None:
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} is not a run folder. Give the folder that `train` wrote.")
    if (folder / folds.FILE).is_file():
        return walking.go_on(folder, config, quiet, jobs)
    if jobs is not None:
        raise UserError("jobs has an effect only on a walk-forward. Leave it out.")
    device = parts.make_device(config.device)
    with storage.locked(folder), isolated(config.seed, config.threads, device):
        storage.finish_move(folder)
        saved = runs.saved_config(folder)
        info = runs.Run(folder).info if (folder / "run.json").exists() else {}
        # Before anything is built: a changed network would otherwise fail in some other way.
        check_same(identity(saved, None, []), identity(runs.portable(config), None, []), folder)
        frames = config.frames or saved.frames
        task = make_task(config, None, transforms, folder)
        job = Job(replace(config, frames=frames), folder, task, quiet)
        if info:
            check_same(identity(job.config, info["data_hash"], job.passed), job.identity, folder)
        job.restore()
        done = job.trainer.frames or info.get("frames", 0)
        if info.get("finished") and done >= job.trainer.budget:
            if not quiet:
                console.say(f"{folder} is finished, at {done:,} frames. Raise frames= to go on.")
            return
        if info.get("finished") and not job.trainer.frames:
            raise UserError(f"{folder} has no checkpoint left to go on from. Train anew.")
        if not quiet:
            console.say(f"Resuming from {job.trainer.frames:,} of {job.trainer.budget:,} frames.")
            if frames != saved.frames:
                console.say("Schedules now follow the new budget, so a decayed rate rises again.")
        job.run()
