"""Auditing a config for look-ahead: on request, before training, and before a verdict."""

import logging
import warnings
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy
from trl_trading.config.builders import (
    make_device,
    make_transforms,
    market_env,
    named_transforms,
)
from trl_trading.config.data import data_options, make_bars, make_periods, make_source
from trl_trading.config.instantiate import find_class
from trl_trading.config.schema import Config
from trl_trading.config.strategies import named_strategies
from trl_trading.data import Bars
from trl_trading.data.synthetic import Delayed, Planted, Slow
from trl_trading.envs import ActionScheme
from trl_trading.envs.transformed import independent_clone, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.leakage.audit import Audit, FeatureTable, Finding, part_label
from trl_trading.evaluation.leakage.correlation import check_leakage
from trl_trading.evaluation.leakage.findings import (
    ACTIONS,
    SIGNAL,
    as_caveats,
    as_feature,
    check_trusted,
    column_tables,
    output_tables,
    strategy_columns,
)
from trl_trading.evaluation.leakage.probe import SCHEME, is_external, leaves
from trl_trading.process import isolated
from trl_trading.stats.verdict import Caveats, is_vouched_for
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.transforms import Columns, ScaledReturns

log = logging.getLogger(__name__)


def _refuse_leaks(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """Raise on a leak in the user's own parts or columns; log and return the other findings."""
    findings = _quick_findings(config, bars, passed)
    if leaks := [finding.message for finding in findings if finding.kind == "leak"]:
        raise UserError(f"{' '.join(leaks)} To train anyway, set audit=false.")
    for finding in findings:
        log.warning(finding.message)
    return [finding.message for finding in findings]


def _own_parts(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """List what needs auditing, such as "transforms.mine (momentum)" and "the column 'carry'"."""
    columns = [f"the column {name!r}" for name in _columns(config, bars, passed)]
    return _own_code(config, passed) + columns


def _quick_findings(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[Finding]:
    """Audit only the user's own parts and columns."""
    return _findings(config, bars, passed, 2 if _own_code(config, passed) else 0, shipped=False)


def audit_findings(
    config: Config, bars: Bars, passed: Sequence[Transform], cuts: int
) -> list[Finding]:
    """Audit every part and column. With `cuts=0`, only the columns are checked."""
    return _findings(config, bars, passed, cuts, shipped=True)


def _findings(
    config: Config, bars: Bars, passed: Sequence[Transform], cuts: int, shipped: bool
) -> list[Finding]:
    findings, tables, trusted = [], [], _trusted(config, bars)
    with isolated(config.seed, config.threads, make_device(config.device)):
        columns = _columns(config, bars, passed)
        if cuts:
            train = make_periods(config, bars).train
            rules = named_strategies(config, passed)
            rules = {k: each for k, each in rules.items() if shipped or each.is_user_defined}
            fits = {k: cache(partial(v.fitted, bars.head(train.stop))) for k, v in rules.items()}

            def pipeline() -> dict[str, Transform]:
                own = {k: as_feature(v, fits[k], f"weights of {k}") for k, v in rules.items()}
                return own | _pipeline(config, passed)

            env = market_env(config, bars, train, list(pipeline().values()))
            # The parts have warned once on the real bars, and would again on each altered panel.
            with warnings.catch_warnings(action="ignore"):
                audit = Audit(trading_env(env), pipeline)
                findings = audit.run(cuts, shipped)
                if _own_code(config, passed):
                    columns = _unexempt(config, bars, [*columns, *audit.columns_in_use()])
                    tables = (
                        [] if _is_made_predictable(config, bars) else output_tables(audit, rules)
                    )
        findings += check_leakage(bars, column_tables(bars, columns) + tables, config.env["fill"])
    return [each for each in findings if not is_vouched_for(each.message, trusted)]


def _trusted(config: Config, bars: Bars) -> tuple[str, ...]:
    check_trusted(trusted := data_options(config).trusted, bars)
    return trusted


def _pipeline(config: Config, passed: Sequence[Transform]) -> dict[str, Transform]:
    copies = [independent_clone(each) if isinstance(each, Transform) else each for each in passed]
    return named_transforms(config, copies)


def _own_code(config: Config, passed: Sequence[Transform]) -> list[str]:
    scheme = find_class(config.env, "env", ActionScheme)
    kinds = {name: type(each) for name, each in named_transforms(config, passed).items()}
    kinds |= {name: each.source for name, each in named_strategies(config, passed).items()}
    return [
        part_label(name, kind)
        for name, kind in ({SCHEME: scheme} | kinds).items()
        if is_external(kind)
    ]


def _columns(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """List the columns that the policy sees, except a synthetic market's own signal."""
    transforms = [leaf for each in make_transforms(config, passed) for leaf in leaves(each)]
    names = dict.fromkeys(n for each in transforms if isinstance(each, Columns) for n in each.names)
    carries = [each.carry for each in transforms if isinstance(each, ScaledReturns)]
    names |= dict.fromkeys(name for name in carries if name in bars.fields)
    rule = named_strategies(config, passed).get("strategy")
    if rule is not None and not (rule.is_user_defined or rule.learns):
        names |= dict.fromkeys(strategy_columns(rule, bars))
    return _unexempt(config, bars, list(names))


def _unexempt(config: Config, bars: Bars, names: Sequence[str]) -> list[str]:
    return [n for n in dict.fromkeys(names) if not (n == SIGNAL and _is_generated(config, bars))]


def _is_generated(config: Config, bars: Bars) -> bool:
    """Whether the prices and the signal are those of the config's synthetic market."""
    if bars.seed is None or not isinstance(make_source(config), Planted | Delayed | Slow):
        return False
    made = make_bars(config)
    return all(
        name in bars and np.array_equal(made.array(name), bars.array(name), equal_nan=True)
        for name in ("close", SIGNAL)
    )


def _is_made_predictable(config: Config, bars: Bars) -> bool:
    """Whether the market is a synthetic one on which a causal feature can look like a leak."""
    if not _is_generated(config, bars):
        return False
    return bool(check_leakage(bars, column_tables(bars, [SIGNAL]), config.env["fill"]))


def audit_before_training(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """Refuse a leak, and return the warnings to store with the policy."""
    _trusted(config, bars)
    if config.audit:
        return _refuse_leaks(config, bars, passed)
    return _unaudited(config, bars, passed, "audit=false")


def audit_before_verdict(
    saved: SavedPolicy | None, config: Config, bars: Bars, passed: Sequence[Transform] = ()
) -> Caveats:
    """Audit again, since the data, the fills or what the user's code reads may have changed.

    A leak withholds the verdict instead of raising. The warnings stored in `saved` still stand.
    """
    stored = Caveats(saved.record.warnings if saved else (), trusted=_trusted(config, bars))
    why = "audit=false"
    if config.audit:
        try:
            return stored | as_caveats(_quick_findings(config, bars, passed))
        except UserError as error:
            why = f"the audit cannot run on this data ({str(error).rstrip('.')})"
    return stored | Caveats(tuple(_unaudited(config, bars, passed, why)))


def audit_actions(config: Config, actions: ActionsFile) -> Caveats:
    """Correlate the rows of an actions file with later returns, even with `audit=false`."""
    bars = actions.env.bars
    values = np.where(actions.given.numpy(force=True), actions.actions.numpy(force=True), np.nan)
    tables = (
        []
        if _is_made_predictable(config, bars)
        else [FeatureTable("The actions file", values, (ACTIONS,))]
    )
    findings = check_leakage(bars, tables, config.env["fill"])
    return Caveats(trusted=_trusted(config, bars)) | as_caveats(findings)


def audit_before_resuming(
    config: Config, bars: Bars, passed: Sequence[Transform], run: Path
) -> list[str]:
    """Run `audit_before_training`, and add the run's stored warnings."""
    found = (
        storage.read_json(run / "run.json", None).get("warnings", [])
        if (run / "run.json").exists()
        else []
    )
    found = [each for each in found if not is_vouched_for(each, _trusted(config, bars))]
    return [*dict.fromkeys([*found, *audit_before_training(config, bars, passed)])]


def _unaudited(config: Config, bars: Bars, passed: Sequence[Transform], why: str) -> list[str]:
    if not (names := _own_parts(config, bars, passed)):
        return []
    return [
        f"Not checked for look-ahead, since {why}: {', '.join(names)}. An edge needs the audit."
    ]
