"""The `train` command."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torchrl.envs import Transform

from trl_trading.commands._command import announce, command
from trl_trading.errors import UserError
from trl_trading.experiment.experiment import Data, Experiment, Source
from trl_trading.experiment.key_sets import ALL, STRATEGY, check_keys
from trl_trading.experiment.run_folder import Run
from trl_trading.runs.training import resume_run, train_run
from trl_trading.training.trainer import Callback


@command(ALL, shell={"cfg": "--config"}, not_repeated=("out", "resume"))
def train(
    cfg: Source = None,
    *overrides: str,
    resume: bool = False,
    bars: Data = None,
    transforms: Sequence[Transform] = (),
    quiet: bool = False,
    callbacks: Sequence[Callback | Callable[..., object]] = (),
) -> Run:
    """Train a policy, back-test it out of sample, and write a run folder.

    Args:
        cfg: a config, or a config.yaml or a run folder to start from; by default the defaults.
        resume: continue the run in `out`, if there is one, instead of refusing that folder.
        bars: data to use instead of the config's. The run folder keeps a copy.
        transforms: appended to the config's. Pass them again to use the run in another process.
        quiet: print nothing.
        callbacks: each a `training.Callback`, or a `function(trainer, row)` for each validation.

    Examples:
        train
        train data.path=prices.csv env.fee=0.0005 out=runs/first
        train data=planted env.short=true
        train -m loss=ppo,sac seed=0,1,2 out=runs/sweep
    """
    experiment = Experiment.compose(cfg, overrides, bars, transforms)
    if experiment.config.strategy:
        check_keys("train strategy=", overrides, STRATEGY)
    if resume and experiment.config.out is None:
        raise UserError("resume=true continues the run in out=. Give that folder.")
    folder = Path(str(experiment.config.out)).expanduser()
    if resume and (folder / "config.yaml").exists():
        if bars is not None or callbacks:
            raise UserError("A resumed run takes no bars and no callbacks. Use tt.resume(run).")
        report = resume_run(folder, experiment)
    else:
        folder, report = train_run(experiment, callbacks)
    if report is not None:
        announce(report, folder)
    return Run(folder, experiment.untrained)
