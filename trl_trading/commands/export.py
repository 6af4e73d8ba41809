"""The `export` command."""

import os
from pathlib import Path

from trl_trading.commands._command import command
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.run_folder import output_folder
from trl_trading.policies.export import EXPORT_FILES, ExportedPolicy, export_policy
from trl_trading.utils import progress, storage
from trl_trading.utils.process import isolated


@command((), shell={"folder": "out"}, writes=True)
def export(run: PathLike, folder: PathLike, *overrides: str) -> Path:
    """Export a policy with torch.export and as ONNX, for use without this package.

    Args:
        run: the folder of a run, a walk-forward or a policy.
        folder: the folder to write, which is returned.

    Examples:
        export run=runs/first out=exported
    """
    experiment = Experiment.open(run).configured(out=os.fspath(folder))
    saved, config = experiment.saved, experiment.config
    specs, bounds = saved.specs, {"low": saved.specs.low, "high": saved.specs.high}
    described = {
        "action": {"choices": specs.choices} if specs.discrete else bounds,
        "assets": saved.market.get("assets"),
        "bar_seconds": saved.market.get("bar_seconds"),
        "env": config.env,
        "transforms": config.transforms,
    }
    with output_folder(config, "export", EXPORT_FILES) as written, isolated():
        policy = ExportedPolicy(saved.policy(), experiment.restored_transforms())
        with storage.staging(written) as stage:
            export_policy(policy, stage, described)
    progress.say(f"Inputs: {', '.join(policy.inputs)}. Outputs: {', '.join(policy.outputs)}.")
    progress.say(f"Wrote {', '.join(EXPORT_FILES)} in {written}.")
    return written
