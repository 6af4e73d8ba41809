"""Auditing a config's pipeline for look-ahead."""

import logging
from collections.abc import Sequence

from torchrl.envs import Transform

from trl_trading.app.assembly import parts, sources
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config.compose import Config
from trl_trading.data import Bars
from trl_trading.envs.wrapping import independent, is_shipped, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.audit import Finding, audit
from trl_trading.evaluation.foresight import check_foresight
from trl_trading.transforms import Columns

log = logging.getLogger(__name__)


def before_training(config: Config, bars: Bars, passed: Sequence[Transform]) -> None:
    """Stop on a leak in the user's own transforms or columns."""
    transforms = parts.make_transforms(config, passed)
    own = not all(map(is_shipped, transforms))
    if not own and not any(isinstance(each, Columns) for each in transforms):
        return
    findings = findings_of(config, bars, passed, cuts=2 if own else 0)
    if leaks := [finding.message for finding in findings if finding.kind == "leak"]:
        raise UserError(f"{' '.join(leaks)} To train all the same, set audit=false.")
    for finding in findings:
        log.warning(finding.message)


def findings_of(
    config: Config, bars: Bars, passed: Sequence[Transform], cuts: int
) -> list[Finding]:
    def pipeline() -> dict[str, Transform]:
        return parts.named_transforms(config, [independent(each) for each in passed])

    with isolated(config.seed, config.threads, parts.make_device(config.device)):
        transforms = list(pipeline().values())
        env = parts.market_env(config, bars, sources.make_periods(config, bars).train, transforms)
        altered = audit(trading_env(env), pipeline, cuts) if cuts else []
        return altered + check_foresight(bars, transforms)
