"""Auditing a config's parts and columns for look-ahead."""

import logging
import warnings
from collections.abc import Sequence

import numpy as np
from torchrl.envs import Transform

from trl_trading.app.assembly import parts, sources
from trl_trading.app.assembly.process import isolated
from trl_trading.app.config import targets
from trl_trading.app.config.compose import Config
from trl_trading.data import Bars
from trl_trading.data.synthetic import Delayed, Planted
from trl_trading.envs import ActionScheme
from trl_trading.envs.wrapping import independent, trading_env
from trl_trading.errors import UserError
from trl_trading.evaluation.audit import Audit, Finding, Table, label
from trl_trading.evaluation.foresight import check_foresight
from trl_trading.evaluation.probe import SCHEME, is_foreign, leaves
from trl_trading.transforms import Columns

log = logging.getLogger(__name__)

_SIGNAL = "signal"  # the column of a synthetic market


def before_training(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """Stop on a leak in the user's own parts or columns. Logs the notes, and returns them."""
    findings = quick_findings(config, bars, passed)
    if leaks := [finding.message for finding in findings if finding.kind == "leak"]:
        raise UserError(f"{' '.join(leaks)} To train all the same, set audit=false.")
    for finding in findings:
        log.warning(finding.message)
    return [finding.message for finding in findings]


def own_parts(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """What there is to audit, such as "transforms.mine (momentum)" and "the column 'carry'"."""
    columns = [f"the column {name!r}" for name in _columns(config, bars, passed)]
    return _own_code(config, passed) + columns


def quick_findings(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[Finding]:
    """The findings on the user's own parts and columns alone."""
    return _findings(config, bars, passed, 2 if _own_code(config, passed) else 0, shipped=False)


def findings_of(
    config: Config, bars: Bars, passed: Sequence[Transform], cuts: int
) -> list[Finding]:
    """The findings on every part and column. With no `cuts`, only the columns are checked."""
    return _findings(config, bars, passed, cuts, shipped=True)


def _findings(
    config: Config, bars: Bars, passed: Sequence[Transform], cuts: int, shipped: bool
) -> list[Finding]:
    findings = []
    with isolated(config.seed, config.threads, parts.make_device(config.device)):
        if cuts:
            train = sources.make_periods(config, bars).train
            env = parts.market_env(config, bars, train, list(_pipeline(config, passed).values()))
            # The parts have warned once on the real bars, and would again on each altered panel.
            with warnings.catch_warnings(action="ignore"):
                audit = Audit(trading_env(env), lambda: _pipeline(config, passed))
                findings = audit.run(cuts, shipped)
                if _own_code(config, passed) and not _is_made_predictable(config, bars):
                    findings += check_foresight(bars, audit.tables())
        if columns := _columns(config, bars, passed):
            findings += check_foresight(bars, _tables(bars, columns))
    return findings


def _pipeline(config: Config, passed: Sequence[Transform]) -> dict[str, Transform]:
    copies = [independent(each) if isinstance(each, Transform) else each for each in passed]
    return parts.named_transforms(config, copies)


def _own_code(config: Config, passed: Sequence[Transform]) -> list[str]:
    scheme = targets.find(config.env, "env", ActionScheme)
    kinds = {name: type(each) for name, each in parts.named_transforms(config, passed).items()}
    return [
        label(name, kind) for name, kind in ({SCHEME: scheme} | kinds).items() if is_foreign(kind)
    ]


def _columns(config: Config, bars: Bars, passed: Sequence[Transform]) -> list[str]:
    """The columns that the policy sees, but for a signal that was made along with its market."""
    transforms = [leaf for each in parts.make_transforms(config, passed) for leaf in leaves(each)]
    names = dict.fromkeys(n for each in transforms if isinstance(each, Columns) for n in each.names)
    return [name for name in names if not (name == _SIGNAL and _is_generated(config, bars))]


def _is_generated(config: Config, bars: Bars) -> bool:
    """Whether the prices and the signal are those of the config's synthetic market."""
    if bars.seed is None or not isinstance(sources.make_source(config), Planted | Delayed):
        return False
    made = sources.make_bars(config)
    return all(
        name in bars and np.array_equal(made.array(name), bars.array(name), equal_nan=True)
        for name in ("close", _SIGNAL)
    )


def _is_made_predictable(config: Config, bars: Bars) -> bool:
    """Whether the market is a synthetic one on which an honest feature can look like a leak."""
    return _is_generated(config, bars) and bool(check_foresight(bars, _tables(bars, [_SIGNAL])))


def _tables(bars: Bars, columns: Sequence[str]) -> list[Table]:
    return [Table(f"The column {name!r}", bars.array(name)) for name in columns]
