"""`audit`: checking a pipeline for look-ahead."""

from trl_trading.app import console
from trl_trading.app.assembly import auditing, parts, sources
from trl_trading.app.config.compose import Config


def command(config: Config, run: str | None) -> int:
    findings = auditing.findings_of(config, sources.make_bars(config), (), cuts=8)
    for finding in findings:
        console.say(f"{finding.kind.capitalize()}: {finding.message}")
    if any(finding.kind == "leak" for finding in findings):
        return 1
    console.say(f"No look-ahead found in env, {', '.join(parts.named_transforms(config))}.")
    return 0
