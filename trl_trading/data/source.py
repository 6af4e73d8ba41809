"""What the config group `data` names."""

from abc import ABC, abstractmethod

from trl_trading.data.bars import Bars


class Source(ABC):
    """Something that gives bars."""

    @abstractmethod
    def load(self) -> Bars: ...
