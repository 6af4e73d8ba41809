"""Auditing a config for look-ahead: on request, before training, and before a verdict."""

import logging
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from torchrl.envs import Transform

from trl_trading import storage
from trl_trading.artifacts.policy import SavedPolicy, code_edits
from trl_trading.config.builders import (
    make_device,
    make_transforms,
    market_env,
    named_transforms,
    own_classes,
)
from trl_trading.config.data import make_bars, make_periods, make_source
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
from trl_trading.evaluation.leakage.probe import SCHEME, is_external, leaves
from trl_trading.process import isolated
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import Strategy
from trl_trading.transforms import Columns, MarketFeature, ScaledReturns

log = logging.getLogger(__name__)
_SIGNAL = "signal"  # the signal column of a synthetic market


def _as_feature(strategy: Strategy, fit: Callable[[], Strategy], name: str) -> MarketFeature:
    """Present a strategy's weights as a feature, so that the audit treats them alike."""

    class Weights(MarketFeature):
        standardized = False

        def compute(self, bars: Bars) -> np.ndarray:
            latest, is_new = fit().allocation(bars)
            return np.where(is_new[..., None], np.stack([latest, latest * 0 + 1], -1), np.nan)

    Weights.__module__, Weights.__name__ = strategy.source.__module__, strategy.name
    return Weights(name)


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
    findings = []
    with isolated(config.seed, config.threads, make_device(config.device)):
        if cuts:
            train = make_periods(config, bars).train
            rules = named_strategies(config, passed)
            rules = {k: each for k, each in rules.items() if shipped or each.is_user_defined}
            fits = {k: cache(partial(v.fitted, bars.head(train.stop))) for k, v in rules.items()}

            def pipeline() -> dict[str, Transform]:
                own = {k: _as_feature(v, fits[k], f"weights of {k}") for k, v in rules.items()}
                return own | _pipeline(config, passed)

            env = market_env(config, bars, train, list(pipeline().values()))
            # The parts have warned once on the real bars, and would again on each altered panel.
            with warnings.catch_warnings(action="ignore"):
                audit = Audit(trading_env(env), pipeline)
                findings = audit.run(cuts, shipped)
                if _own_code(config, passed) and not _is_made_predictable(config, bars):
                    fitted = [part_label(k, v.source) for k, v in rules.items() if v.learns]
                    tables = list(audit.tables())
                    for each in (each for each in tables if each.name in fitted):
                        each.values[: train.stop] = np.nan  # it may well know what it was fitted on
                    findings += check_leakage(bars, tables)
        if columns := _columns(config, bars, passed):
            findings += check_leakage(bars, _tables(bars, columns))
    return findings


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
    names |= {
        name: None for name in (*carries, config.strategy.get("column")) if name in bars.fields
    }
    return [name for name in names if not (name == _SIGNAL and _is_generated(config, bars))]


def _is_generated(config: Config, bars: Bars) -> bool:
    """Whether the prices and the signal are those of the config's synthetic market."""
    if bars.seed is None or not isinstance(make_source(config), Planted | Delayed | Slow):
        return False
    made = make_bars(config)
    return all(
        name in bars and np.array_equal(made.array(name), bars.array(name), equal_nan=True)
        for name in ("close", _SIGNAL)
    )


def _is_made_predictable(config: Config, bars: Bars) -> bool:
    """Whether the market is a synthetic one on which a causal feature can look like a leak."""
    return _is_generated(config, bars) and bool(check_leakage(bars, _tables(bars, [_SIGNAL])))


def _tables(bars: Bars, columns: Sequence[str]) -> list[FeatureTable]:
    return [FeatureTable(f"The column {name!r}", bars.array(name)) for name in columns]


def audit_before_training(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """Refuse a leak, and return the warnings to store with the policy."""
    if config.audit:
        return _refuse_leaks(config, bars, passed)
    return _unaudited(config, bars, passed, "audit=false")


def audit_before_verdict(
    saved: SavedPolicy | None,
    config: Config,
    bars: Bars,
    passed: Sequence[Transform] = (),
    data_hash: str | None = None,
) -> Caveats:
    """Audit again, unless these bars were audited before training and no code is the user's.

    The user's code is audited each time, since what it calls or reads may have changed unseen.

    Args:
        data_hash: the hash of the bars that were audited, if that is known.
    """
    classes = own_classes(config, passed)
    classes += [v.source for v in named_strategies(config, passed).values() if v.is_user_defined]
    if saved is None:
        return _audit_caveats(config, bars, passed)
    runs_own_code = any(not each.__module__.startswith("torchrl.") for each in classes)
    if not runs_own_code and saved.warnings is not None and bars.fingerprint() == data_hash:
        return Caveats()
    return Caveats(tuple(code_edits(saved.code, classes))) | _audit_caveats(config, bars, passed)


def audit_before_resuming(
    config: Config, bars: Bars, passed: Sequence[Transform], run: Path
) -> list[str]:
    """Run `audit_before_training`, and add the run's stored warnings and any code edits."""
    found = (
        storage.read_json(run / "run.json", None).get("warnings", [])
        if (run / "run.json").exists()
        else []
    )
    if (run / "policy" / "policy.json").exists():
        found += code_edits(SavedPolicy.open(run).code, own_classes(config, passed))
    return [*dict.fromkeys([*found, *audit_before_training(config, bars, passed)])]


def _audit_caveats(config: Config, bars: Bars, passed: Sequence[Transform]) -> Caveats:
    """Return the audit's findings as caveats. A leak withholds the verdict instead of raising."""
    if not config.audit:
        return Caveats(tuple(_unaudited(config, bars, passed, "audit=false")))
    try:
        findings = _quick_findings(config, bars, passed)
    except UserError:
        return Caveats(tuple(_unaudited(config, bars, passed, "the audit cannot run on this data")))
    leaks = any(finding.kind == "leak" for finding in findings)
    withheld = "the policy can see the future, so its result shows nothing." if leaks else None
    return Caveats(tuple(finding.message for finding in findings), withheld=withheld)


def _unaudited(config: Config, bars: Bars, passed: Sequence[Transform], why: str) -> list[str]:
    if not (names := _own_parts(config, bars, passed)):
        return []
    return [f"Not checked for look-ahead, since {why}: {', '.join(names)}."]
