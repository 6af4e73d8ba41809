"""Exporting a saved policy for use without this package."""

from pathlib import Path

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.artifacts.restore import restored_transforms
from trl_trading.policies.export import ExportedPolicy, export_policy
from trl_trading.process import isolated


def export_run(saved: SavedPolicy, folder: Path) -> ExportedPolicy:
    """Write the export files into `folder` atomically."""
    specs, config = saved.specs, saved.config
    bounds = {"low": specs.low, "high": specs.high}
    described = {
        "action": {"choices": specs.choices} if specs.discrete else bounds,
        "assets": saved.market.get("assets"),
        "bar_seconds": saved.market.get("bar_seconds"),
        "env": config.env,
        "transforms": config.transforms,
    }
    with isolated():
        policy = ExportedPolicy(saved.policy(), restored_transforms(saved, config))
        with storage.staging(folder) as stage:
            export_policy(policy, stage, described)
    return policy
