"""Files of factor returns, such as Fama and French's."""

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import Bars
from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions, find_files
from trl_trading.data.readers.series import read_series
from trl_trading.data.readers.tables import read_tables
from trl_trading.errors import UserError

_RISK_FREE = ("rf", "riskfree", "riskfreerate")


def read_factors(path: str) -> pd.DataFrame:
    """Read `[time, factor]` returns above cash. A column for the risk-free rate is left out."""
    tables = [each for file in find_files(path) for each in read_tables(file, ReadOptions())]
    returns = pd.concat([read_series(each, ReadOptions())[0] for each in tables], axis=1, sort=True)
    returns = returns[[name for name in returns if names.plain(name) not in _RISK_FREE]]
    if returns.empty or (returns.abs() >= 1).any(axis=None):
        raise UserError(
            f"The benchmark {path} should hold factors' returns as fractions, such as 0.01 for 1%, "
            "and no prices. Convert it."
        )
    return returns


def factor_returns(returns: pd.DataFrame, bars: Bars, rows: slice, path: str) -> pd.DataFrame:
    """Compound factors' returns from each close of `rows` to the next."""
    times, closes = pd.DatetimeIndex(returns.index), bars.closed_at[rows]
    size = clock.bar_size(times)
    stamp = "end" if clock.are_period_ends(times) else "start"
    steps = closes.searchsorted(clock.close_times(times, size, stamp)) - 1
    logs = returns.apply(np.log1p).groupby(steps).sum(min_count=1).reindex(range(len(closes) - 1))
    if len(logs) and (lacking := logs.isna().mean() > 0.1).any():
        raise UserError(
            f"The benchmark {path} lacks {lacking.idxmax()} for many of the bars from "
            f"{bars.label(rows.start)} to {bars.label(rows.stop - 1)}. Give it a return for each "
            "bar, or drop that column."
        )
    return logs.fillna(0.0).apply(np.expm1).set_axis(bars.times[rows][1:])
