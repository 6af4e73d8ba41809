"""Showing progress and results from any layer, once the caller has installed a `Display`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

Advance = Callable[[float, str], None]  # takes the amount that is done, and a remark
_LONG = 10_000


class Display:
    """Shows nothing. The terminal's subclass is in `reporting.console`."""

    def say(self, text: str) -> None:
        """Show a line of text."""

    def show(self, shown: Any) -> None:
        """Show a report or a table."""

    def share(self, label: str) -> AbstractContextManager[Callable[[str, float], None]]:
        """Show a passing bar, on a terminal only. Its callback takes a name and the share done."""
        return nullcontext(lambda name, done: None)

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


def is_shown() -> bool:
    """Whether results are printed, as in the shell, and not returned to a program."""
    return _display.get() is not None


def say(text: str) -> None:
    (_display.get() or Display()).say(text)


def show(shown: Any) -> None:
    (_display.get() or Display()).show(shown)


def share(label: str) -> AbstractContextManager[Callable[[str, float], None]]:
    return (_display.get() or Display()).share(label)


def bar(label: str, total: float, unit: str) -> AbstractContextManager[Advance]:
    return (_display.get() or Display()).bar(label, total, unit)


def counting(label: str, count: int, unit: str) -> Iterator[int]:
    """Like `range`, with a progress bar if the count is large."""
    with (bar if count >= _LONG else Display().bar)(label, count, unit) as advance:
        for number in range(count):
            if not number % 256:
                advance(number, "")
            yield number
        advance(count, "")
