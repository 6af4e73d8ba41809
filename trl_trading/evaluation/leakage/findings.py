"""The audit of a strategy, and what an audit's findings mean for a verdict."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from trl_trading.data import Bars, Period
from trl_trading.data.bars import ADJUSTMENT, MEMBER, PRICES
from trl_trading.envs import TradingEnv
from trl_trading.errors import UserError
from trl_trading.evaluation.leakage.audit import Audit, FeatureTable, Finding, part_label
from trl_trading.evaluation.leakage.correlation import check_leakage
from trl_trading.evaluation.leakage.perturbation import columns_read
from trl_trading.stats.verdict import Caveats
from trl_trading.strategies import Strategy
from trl_trading.transforms import MarketFeature
from trl_trading.utils.options import suggest
from trl_trading.utils.process import isolated

ACTIONS = "actions"  # what `data.trusted` calls an actions file
SIGNAL = "signal"  # the signal column of a synthetic market


def as_feature(strategy: Strategy, fit: Callable[[], Strategy], name: str) -> MarketFeature:
    """Present a strategy's weights as a feature, so that the audit treats them alike."""

    class Weights(MarketFeature):
        standardized = False

        def compute(self, bars: Bars) -> np.ndarray:
            latest, is_new = fit().allocation(bars)
            return np.where(is_new[..., None], np.stack([latest, latest * 0 + 1], -1), np.nan)

    Weights.__module__, Weights.__name__ = strategy.source.__module__, strategy.name
    return Weights(name)


def column_tables(bars: Bars, columns: Iterable[str]) -> list[FeatureTable]:
    return [FeatureTable(f"The column {name!r}", bars.array(name), (name,)) for name in columns]


def output_tables(audit: Audit, rules: Mapping[str, Strategy]) -> list[FeatureTable]:
    """Return the audit's tables. A fitted strategy may well know the rows that it was fitted on."""
    fitted = [part_label(name, each.source) for name, each in rules.items() if each.learns]
    tables = list(audit.tables())
    for table in (each for each in tables if each.name in fitted):
        table.values[: audit.env.period.stop] = np.nan
    return tables


def strategy_columns(strategy: Strategy, bars: Bars) -> list[str]:
    """List the columns that a built-in strategy reads. None of them reads the volume."""
    if not set(bars.fields) - {*PRICES, "volume", ADJUSTMENT, MEMBER}:
        return []
    real = strategy.allocation(bars).latest
    return columns_read(
        bars, lambda other: np.allclose(real, strategy.allocation(other).latest, equal_nan=True)
    )


def strategy_findings(fitted: Strategy, env: TradingEnv, stop: int) -> list[Finding]:
    """Audit a strategy that was fitted on the rows before `stop`, and the columns that it reads."""
    bars, found, tables = env.bars, [], []
    if fitted.is_user_defined and len(bars) > 3:
        stop = max(stop, 2) if fitted.learns else len(bars) // 2
        train = env.replace(period=Period("train", 0, stop, range(stop)), rules=[], scheme=None)
        with isolated(0), warnings.catch_warnings(action="ignore"):
            audit = Audit(
                train, lambda: {"strategy": as_feature(fitted, lambda: fitted, "weights")}
            )
            found = audit.run(2, shipped=False)
            tables, columns = output_tables(audit, {"strategy": fitted}), audit.columns_in_use()
    else:
        columns = strategy_columns(fitted, bars)
    tables = column_tables(bars, columns) + tables
    if bars.seed is not None:
        tables = [each for each in tables if each.sources != (SIGNAL,)]
    return found + check_leakage(bars, tables, env.account.fill)


def check_trusted(trusted: Sequence[str], bars: Bars) -> None:
    known = (*bars.fields, ACTIONS)
    if unknown := [name for name in trusted if name not in known]:
        raise UserError(
            f"data.trusted names {unknown[0]!r}, which is neither a column of the data nor "
            f"{ACTIONS!r}. {suggest(unknown[0], known)}"
        )


def as_caveats(findings: Sequence[Finding]) -> Caveats:
    """A leak withholds the whole verdict. A note becomes a warning, which rules out an edge."""
    leaks = any(finding.kind == "leak" for finding in findings)
    withheld = "the policy can see the future, so its result shows nothing." if leaks else None
    return Caveats(tuple(finding.message for finding in findings), withheld=withheld)
