"""The base class of everything that the config group `data` can name."""

from abc import ABC, abstractmethod

from trl_trading.data.bars import Bars


class DataSource(ABC):
    """A source of `Bars`."""

    @abstractmethod
    def load(self) -> Bars: ...
