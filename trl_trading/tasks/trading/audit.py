"""Auditing a config for look-ahead: on request, before training, and before a verdict."""

import logging
import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from torchrl.envs import Transform

from trl_trading.data.synthetic import Delayed, Planted, Slow
from trl_trading.envs.transformed import trading_env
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
from trl_trading.evaluation.leakage.probe import SCHEME, leaves
from trl_trading.experiment.build import (
    env_classes,
    market_env,
)
from trl_trading.experiment.data import data_options, make_bars, make_periods, make_source
from trl_trading.experiment.experiment import Experiment
from trl_trading.stats.verdict import Caveats, is_vouched_for
from trl_trading.strategies.actions_file import ActionsFile
from trl_trading.transforms import Columns, ScaledReturns
from trl_trading.utils.parts import is_builtin

log = logging.getLogger(__name__)


def audit_findings(experiment: Experiment, cuts: int, shipped: bool = True) -> list[Finding]:
    """Audit the parts and the columns. With `cuts=0`, only the columns are checked.

    Args:
        shipped: also audit this package's own parts.
    """
    config, bars = experiment.config, experiment.bars
    findings, tables, trusted = [], [], _trusted(experiment)
    with experiment.isolated():
        columns = _columns(experiment)
        if cuts:
            train = make_periods(config, bars).train
            rules = experiment.strategies()
            rules = {key: rule for key, rule in rules.items() if shipped or rule.is_user_defined}
            fits = {k: cache(partial(v.fitted, bars.head(train.stop))) for k, v in rules.items()}

            def pipeline() -> dict[str, Transform]:
                own = {k: as_feature(v, fits[k], f"weights of {k}") for k, v in rules.items()}
                return own | experiment.named_transforms()

            env = market_env(config, bars, train, list(pipeline().values()))
            # The parts have warned once on the real bars, and would again on each altered panel.
            with warnings.catch_warnings(action="ignore"):
                audit = Audit(trading_env(env), pipeline)
                findings = audit.run(cuts, shipped)
                if _own_code(experiment):
                    columns = _unexempt(experiment, [*columns, *audit.columns_in_use()])
                    tables = [] if _is_made_predictable(experiment) else output_tables(audit, rules)
        findings += check_leakage(bars, column_tables(bars, columns) + tables, config.env["fill"])
    return [finding for finding in findings if not is_vouched_for(finding.message, trusted)]


def audit_before_training(experiment: Experiment, earlier: Sequence[str] = ()) -> tuple[str, ...]:
    """Refuse a leak, and return the warnings to store, with a resumed run's `earlier` ones."""
    trusted = _trusted(experiment)
    earlier = [warning for warning in earlier if not is_vouched_for(warning, trusted)]
    if not experiment.config.audit:
        return tuple(dict.fromkeys([*earlier, *_unaudited(experiment, "audit=false")]))
    findings = _own_findings(experiment)
    if leaks := [finding.message for finding in findings if finding.kind == "leak"]:
        raise UserError(f"{' '.join(leaks)} To train anyway, set audit=false.")
    for finding in findings:
        log.warning(finding.message)
    return tuple(dict.fromkeys([*earlier, *(finding.message for finding in findings)]))


def audit_before_verdict(experiment: Experiment, stored: Sequence[str] = ()) -> Caveats:
    """Audit again, since the data, the fills or what the user's code reads may have changed.

    A leak withholds the verdict instead of raising. The `stored` warnings still stand.
    """
    caveats, why = Caveats(tuple(stored), trusted=_trusted(experiment)), "audit=false"
    if experiment.config.audit:
        try:
            return caveats | as_caveats(_own_findings(experiment))
        except UserError as error:
            why = f"the audit cannot run on this data ({str(error).rstrip('.')})"
    return caveats | Caveats(tuple(_unaudited(experiment, why)))


def audit_actions(experiment: Experiment, actions: ActionsFile) -> Caveats:
    """Correlate the rows of an actions file with later returns, even with `audit=false`."""
    values = np.where(actions.given.numpy(force=True), actions.actions.numpy(force=True), np.nan)
    table = FeatureTable("The actions file", values, (ACTIONS,))
    tables = [] if _is_made_predictable(experiment) else [table]
    findings = check_leakage(experiment.bars, tables, experiment.config.env["fill"])
    return Caveats(trusted=_trusted(experiment)) | as_caveats(findings)


def _own_findings(experiment: Experiment) -> list[Finding]:
    """Audit only the user's own parts and columns."""
    return audit_findings(experiment, 2 if _own_code(experiment) else 0, shipped=False)


def _trusted(experiment: Experiment) -> tuple[str, ...]:
    check_trusted(trusted := data_options(experiment.config).trusted, experiment.bars)
    return trusted


def _own_code(experiment: Experiment) -> list[str]:
    """List the parts that need auditing, such as "transforms.mine (momentum)"."""
    env, scheme = env_classes(experiment.config.env)
    kinds: dict[str, Any] = {SCHEME: scheme if is_builtin(env) else env}
    kinds |= {key: type(transform) for key, transform in experiment.named_transforms().items()}
    kinds |= {key: rule.source for key, rule in experiment.strategies().items()}
    return [part_label(key, kind) for key, kind in kinds.items() if not is_builtin(kind)]


def _columns(experiment: Experiment) -> list[str]:
    """List the columns that the agent reads, except a synthetic market's own signal."""
    transforms = [leaf for each in experiment.named_transforms().values() for leaf in leaves(each)]
    names = [name for each in transforms if isinstance(each, Columns) for name in each.names]
    carries = [each.carry for each in transforms if isinstance(each, ScaledReturns)]
    names += [name for name in carries if name and name in experiment.bars.fields]
    rule = experiment.strategies().get("strategy")
    if rule is not None and not (rule.is_user_defined or rule.learns):
        names += strategy_columns(rule, experiment.bars)
    return _unexempt(experiment, names)


def _unexempt(experiment: Experiment, names: Sequence[str]) -> list[str]:
    return [
        name for name in dict.fromkeys(names) if name != SIGNAL or not _is_generated(experiment)
    ]


def _is_generated(experiment: Experiment) -> bool:
    """Whether the prices and the signal are those of the config's synthetic market."""
    config, bars = experiment.config, experiment.bars
    if bars.seed is None or not isinstance(make_source(config), Planted | Delayed | Slow):
        return False
    made = make_bars(config)
    return all(
        name in bars and np.array_equal(made.array(name), bars.array(name), equal_nan=True)
        for name in ("close", SIGNAL)
    )


def _is_made_predictable(experiment: Experiment) -> bool:
    """Whether the market is a synthetic one on which a causal feature can look like a leak."""
    bars, fill = experiment.bars, experiment.config.env["fill"]
    return _is_generated(experiment) and bool(
        check_leakage(bars, column_tables(bars, [SIGNAL]), fill)
    )


def _unaudited(experiment: Experiment, why: str) -> list[str]:
    names = _own_code(experiment) + [f"the column {name!r}" for name in _columns(experiment)]
    if not names:
        return []
    return [
        f"Not checked for look-ahead, since {why}: {', '.join(names)}. An edge needs the audit."
    ]
