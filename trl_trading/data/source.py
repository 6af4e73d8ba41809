"""What the config group `data` names."""

from abc import ABC, abstractmethod

import pandas as pd

from trl_trading.data.bars import Bars


class Source(ABC):
    """Something that gives bars."""

    @abstractmethod
    def load(self) -> Bars: ...

    def instead(self, given: Bars | pd.DataFrame) -> Bars:
        """The bars to use when a caller brings data."""
        from trl_trading.data.load import load_bars

        return given if isinstance(given, Bars) else load_bars(given)
