"""The `resume` command."""

from collections.abc import Sequence
from pathlib import Path

from torchrl.envs import Transform

from trl_trading.commands._command import announce, command
from trl_trading.errors import UserError
from trl_trading.experiment.config import invoked_as
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.key_sets import ALL
from trl_trading.experiment.run_folder import WALKFORWARD_FILE, Run, walkforward_info
from trl_trading.runs.training import resume_run
from trl_trading.runs.walkforward import WalkForward, WalkForwardConfig
from trl_trading.utils.options import Count


@command(ALL - {"out", "strategy"})
def resume(
    run: PathLike,
    *overrides: str,
    jobs: Count | None = None,
    transforms: Sequence[Transform] | None = None,
    quiet: bool = False,
) -> Run:
    """Continue an interrupted run or walk-forward, or extend a run to a larger budget.

    Args:
        run: the folder of a run or a walk-forward.
        jobs: the number of processes that train a walk-forward's folds.
        transforms: the transforms passed to `train`. A `Run` from `train` has them already.
        quiet: print nothing.

    Examples:
        resume run=runs/first
        resume run=runs/first frames=2000000
    """
    opened, folder = Experiment.open(run, overrides, None, transforms), Path(run).expanduser()
    experiment = Experiment(opened.config, None, opened.untrained)  # training changes its own
    if not (folder / "config.yaml").is_file():
        raise UserError(f"{folder} is not a run folder. Give the folder that `train` wrote.")
    with invoked_as(()):  # a resumed run is repeated from its config
        if (folder / WALKFORWARD_FILE).is_file():
            settings = walkforward_info(folder)["settings"] | ({"jobs": jobs} if jobs else {})
            done = WalkForward(experiment, WalkForwardConfig(**settings), folder).run()
            report = done and done[1]
        elif jobs is not None:
            raise UserError("jobs has an effect only on a walk-forward. Leave it out.")
        else:
            report = resume_run(folder, experiment)
    if report is not None:
        announce(report, folder)
    return Run(folder, experiment.untrained)
