"""Files of factor returns, such as Fama and French's."""

from dataclasses import replace

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import Bars
from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.series import read_series
from trl_trading.data.readers.side import side_tables
from trl_trading.data.readers.tables import Table
from trl_trading.errors import UserError
from trl_trading.utils.options import counted

_RISK_FREE = ("rf", "riskfree", "riskfreerate")
_HOLIDAYS = 4  # the most days in a row on which one market is shut while another trades


def read_factors(path: str) -> pd.DataFrame:
    """Read `[time, factor]` returns above cash. A column for the risk-free rate is left out."""
    tables = map(_first_section, side_tables(path, ReadOptions()))
    files = [read_series(table, ReadOptions())[0] for table in tables]
    return pd.concat([_as_fractions(values, path) for values in files], axis=1, sort=True)


def _first_section(table: Table) -> Table:
    """Cut off the yearly returns that follow the monthly ones in Kenneth French's files."""
    is_title = table.frame.iloc[:, 0].astype("str").str.strip().str.startswith("Annual")
    return replace(table, frame=table.frame[~is_title.cummax()])


def _as_fractions(values: pd.DataFrame, path: str) -> pd.DataFrame:
    """Tell percent from fractions by the yearly volatility that each reading gives."""
    values = values[[name for name in values if names.plain(name) not in _RISK_FREE]]
    values = values.mask(values.isin([-99.99, -999]))
    per_year = clock.bars_per_year(pd.DatetimeIndex(values.index))
    volatility = (values.pow(2).mean() * per_year) ** 0.5
    if volatility.max() < 1.5 and values.min().min() > -1:
        return values
    if 2.5 < volatility.max() < 250 and volatility.min() > 0.75 and (values.min() < 0).all():
        return values / 100
    raise UserError(
        f"The benchmark {path} should hold factors' returns, and no prices. Its values are not "
        "clearly all fractions or all percent. Write each with a percent sign, as in 1.2%."
    )


def factor_returns(returns: pd.DataFrame, bars: Bars, rows: slice, path: str) -> pd.DataFrame:
    """Compound factors' returns from each close of `rows` to the next.

    A factor has no return on its own market's holidays. Any longer lack of returns is refused.
    """
    times, closes = pd.DatetimeIndex(returns.index), bars.closed_at[rows]
    size = clock.bar_size(times)
    ends = clock.close_times(times, size, "end" if clock.are_period_ends(times) else "start")
    # A week's or a month's last trading day may be some days before its end.
    slack = clock.DAY * (_HOLIDAYS if bars.bar_size > clock.DAY else 0)
    steps = closes.searchsorted(ends - slack if size > clock.DAY else ends) - 1
    logs = returns.apply(np.log1p).groupby(steps).sum(min_count=1).reindex(range(len(closes) - 1))
    for name in logs if len(logs) else ():
        known, lacking = returns[name].notna().to_numpy(), logs[name].isna()
        if known.any() and bars.closed_at[0] < ends[known][-1] < closes[-1] - slack:
            last = clock.label(times[known][-1])
            end = bars.label(int(bars.closed_at.searchsorted(ends[known][-1], "right")) - 1)
            raise UserError(
                f"The benchmark {path} ends at {last}, before {bars.label(rows.stop - 1)}. Extend "
                f"it, or set data.end={end.replace(' ', 'T')}."
            )
        runs = lacking.groupby((~lacking).cumsum()).transform("sum") * lacking
        if lacking.mean() > 0.1 or runs.max() > (0 if slack else _HOLIDAYS):
            first, span = rows.start + 1 + int(runs.argmax()), times[known]
            raise UserError(
                f"The benchmark {path} lacks {name} for {counted(lacking.sum(), 'bar')}, such as "
                f"{bars.label(first)}. It has returns from {clock.label(span.min())} to "
                f"{clock.label(span.max())}. Give it one for each bar, or choose bars that it "
                "covers with data.start and data.end."
            )
    return logs.fillna(0.0).apply(np.expm1).set_axis(bars.times[rows][1:])
