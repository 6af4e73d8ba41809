"""Files to `Bars`, and `Bars` to periods."""

from trl_trading.data.bars import Bars, DataSource
from trl_trading.data.load import Files, load_bars
from trl_trading.data.periods import Period, Periods, split
from trl_trading.data.synthetic import Delayed, Planted, Slow

__all__ = [
    "Bars",
    "DataSource",
    "Delayed",
    "Files",
    "Period",
    "Periods",
    "Planted",
    "Slow",
    "load_bars",
    "split",
]
