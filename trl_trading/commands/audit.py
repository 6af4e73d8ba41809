"""The `audit` command."""

from collections.abc import Sequence

from torchrl.envs import Transform

from trl_trading.commands._command import command
from trl_trading.evaluation.leakage.audit import Finding
from trl_trading.experiment.experiment import Data, Experiment, Source
from trl_trading.experiment.key_sets import ENV, EPISODES, STRATEGY
from trl_trading.tasks.base import make_task
from trl_trading.utils import progress

_KEYS = (ENV | STRATEGY) - EPISODES - {"out", "audit", "data.index"}


@command(
    _KEYS,
    ignored=EPISODES | {"data.index", "env.num_envs"},
    shell={"cfg": "run"},
    status=lambda findings: int(any(finding.kind == "leak" for finding in findings)),
)
def audit(
    cfg: Source = None, *overrides: str, bars: Data = None, transforms: Sequence[Transform] = ()
) -> list[Finding]:
    """Check the transforms and columns for look-ahead bias, and exit with 1 on a leak.

    In Python, it returns the findings. A finding's `kind` may be "leak".

    Args:
        cfg: a run folder, or in Python a config; by default the defaults.
        bars: data to use instead of the config's.
        transforms: appended to the config's.

    Examples:
        audit data.path=prices.csv +transforms.mine._target_=my_module.Mine
    """
    experiment = Experiment.of(cfg, overrides, bars, transforms)
    findings = make_task(experiment).audit()
    for finding in findings:
        progress.say(f"{finding.kind.capitalize()}: {finding.message}")
    if not any(finding.kind == "leak" for finding in findings):
        parts = [*experiment.named_transforms(), *["strategy"] * bool(experiment.config.strategy)]
        progress.say(f"No look-ahead found in env, {', '.join(parts)}.")
    return findings
