"""A user's own code within the training loop."""

from collections.abc import Callable
from typing import Any

Row = dict[str, float]


class Callback:
    """Subclass this and write any of its methods. Each may call `trainer.stop()`."""

    def on_start(self, trainer: Any) -> None:
        """Called before the first round, also of a resumed run."""

    def on_round(self, trainer: Any, figures: Row) -> None:
        """Called after each round, with the means of its losses and other figures."""

    def on_validation(self, trainer: Any, row: Row) -> None:
        """Called with each new row of the learning curve."""

    def on_end(self, trainer: Any) -> None:
        """Called once the budget is spent, or training has been stopped by a callback."""


class FunctionCallback(Callback):
    """A plain `function(trainer, row)`, which is called at each validation."""

    def __init__(self, function: Callable[[Any, Row], object]) -> None:
        self.function = function

    def on_validation(self, trainer: Any, row: Row) -> None:
        self.function(trainer, row)
