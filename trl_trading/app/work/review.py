"""The doubts about a policy that its results repeat: look-ahead, and code or data that changed."""

import logging
from collections.abc import Sequence

from torchrl.envs import Transform

from trl_trading.app.assembly import auditing, parts
from trl_trading.app.config.compose import Config
from trl_trading.app.stored import own_code
from trl_trading.app.stored.policy_folder import SavedPolicy
from trl_trading.data import Bars
from trl_trading.errors import UserError
from trl_trading.stats.verdict import Caveats

log = logging.getLogger(__name__)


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
    """Audit again, unless the audit before training covered these parts and these bars.

    Args:
        data_hash: of the bars that were audited, if that is known.
    """
    edited = own_code.edits(saved.code, parts.own_classes(config, passed))
    same_parts = (config.transforms, config.env.get("_target_"), len(passed)) == (
        saved.config.transforms,
        saved.config.env.get("_target_"),
        len(saved.passed),
    )
    if saved.warnings is not None and same_parts and not edited and bars.fingerprint() == data_hash:
        return Caveats()
    return Caveats(tuple(edited)) | audited(config, bars, passed)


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
