"""The base class of everything that the config group `data` can name."""

from abc import ABC, abstractmethod

from trl_trading.data.bars import Bars


class DataSource(ABC):
    """Something that gives bars."""

    @abstractmethod
    def load(self) -> Bars: ...
