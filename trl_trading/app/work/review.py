"""The doubts about a policy that its results repeat: look-ahead, and code or data that changed."""

from collections.abc import Sequence
from pathlib import Path

from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.app.assembly import auditing, parts
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import own_code
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.data import Bars
from trl_trading.errors import UserError
from trl_trading.stats.verdict import Caveats


def before_training(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """Refuse a leak, and give the warnings to store with the policy."""
    if config.audit:
        return auditing.before_training(config, bars, passed)
    return _unaudited(config, bars, passed, "audit=false")


def before_judging(
    saved: SavedPolicy,
    config: Config,
    bars: Bars,
    passed: Sequence[Transform] = (),
    data_hash: str | None = None,
) -> Caveats:
    """Audit again, unless these bars were audited before training and no code is the user's.

    The user's code is audited each time, since what it calls or reads may have changed unseen.

    Args:
        data_hash: of the bars that were audited, if that is known.
    """
    classes = parts.own_classes(config, passed)
    runs_own_code = any(not each.__module__.startswith("torchrl.") for each in classes)
    if not runs_own_code and saved.warnings is not None and bars.fingerprint() == data_hash:
        return Caveats()
    return Caveats(tuple(own_code.edits(saved.code, classes))) | audited(config, bars, passed)


def before_resuming(
    config: Config, bars: Bars, passed: Sequence[Transform], run: Path
) -> list[str]:
    """As `before_training`, with the warnings that the run has already."""
    found = (
        storage.read_json(run / "run.json", None).get("warnings", [])
        if (run / "run.json").exists()
        else []
    )
    if (run / "policy" / "policy.json").exists():
        found += own_code.edits(SavedPolicy.open(run).code, parts.own_classes(config, passed))
    return [*dict.fromkeys([*found, *before_training(config, bars, passed)])]


def audited(config: Config, bars: Bars, passed: Sequence[Transform]) -> Caveats:
    """What an audit finds. A leak withholds the verdict, and stops nothing."""
    if not config.audit:
        return Caveats(tuple(_unaudited(config, bars, passed, "audit=false")))
    try:
        findings = auditing.quick_findings(config, bars, passed)
    except UserError:
        return Caveats(tuple(_unaudited(config, bars, passed, "the audit cannot run on this data")))
    leaks = any(finding.kind == "leak" for finding in findings)
    withheld = "the policy can see the future, so its result shows nothing." if leaks else None
    return Caveats(tuple(finding.message for finding in findings), withheld=withheld)


def _unaudited(config: Config, bars: Bars, passed: Sequence[Transform], why: str) -> list[str]:
    if not (names := auditing.own_parts(config, bars, passed)):
        return []
    return [f"Not checked for look-ahead, since {why}: {', '.join(names)}."]
