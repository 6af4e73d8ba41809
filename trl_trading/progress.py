"""Reporting progress from any layer. Nothing is shown until the caller installs a `Display`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[float, str], None]  # takes the amount that is done, and a remark


class Display:
    """Shows nothing. The terminal's subclass is in `app.console`."""

    def say(self, text: str) -> None:
        """Show a line of text."""

    def bar(self, label: str, total: float, unit: str) -> AbstractContextManager[Advance]:
        """Show a progress bar for as long as the context lasts."""
        return nullcontext(lambda done, remark: None)


_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def showing(display: Display) -> Iterator[None]:
    """Send all progress within the context to `display`."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def say(text: str) -> None:
    (_display.get() or Display()).say(text)


def bar(label: str, total: float, unit: str) -> AbstractContextManager[Advance]:
    return (_display.get() or Display()).bar(label, total, unit)
