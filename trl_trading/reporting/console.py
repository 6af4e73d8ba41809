"""Printing to the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

from trl_trading.reporting.blocks import Block, Code, KeyFigures, Notice, Text
from trl_trading.reporting.blocks import Table as Cells
from trl_trading.utils.progress import Advance, Display

if TYPE_CHECKING:  # `data` starts faster without the page's libraries
    from trl_trading.reporting.report import Report


def say(text: str) -> None:
    """Print to standard output. The text is never read as markup."""
    print(text, flush=True)


def table(frame: pd.DataFrame) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    shown.add_column(str(frame.index.name or ""), overflow="fold", min_width=12)
    for column in frame:
        shown.add_column(str(column), justify="right", overflow="fold")
    for label, row in frame.iterrows():
        shown.add_row(str(label), *map(str, row))
    console.print(shown)


def show(report: "Report") -> None:
    """Print a report: everything but the details that only its page has."""
    for section in report.terminal_sections():
        say(f"\n{section.heading}:" if section.heading else "")
        for block in section.blocks:
            _show_block(block)


def _show_block(block: Block) -> None:
    match block:
        case Text(sentences) if sentences:
            say("\n".join(sentences))
        case Notice(is_logged=False):
            say("\n- ".join([block.text, *block.items]))
        case KeyFigures(figures):
            say(" ".join(f"{name}: {text}." for name, text in figures.items()))
        case Code(caption, text):
            say(f"{caption}\n  {text}")
        case Cells(cells, terminal_rows=most):
            table(cells[:most])
            if most is not None and len(cells) > most:
                say(f"The report has {len(cells) - most:,} more rows.")


class Terminal(Display):
    """Shows progress and results on standard output."""

    def say(self, text: str) -> None:
        say(text)

    def show(self, shown: "Report | pd.DataFrame") -> None:
        table(shown) if isinstance(shown, pd.DataFrame) else show(shown)

    @contextmanager
    def bar(self, label: str, total: float, unit: str) -> Iterator[Advance]:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn(f"{{task.completed:,.0f}} {unit} {{task.fields[remark]}}", markup=False),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        with Progress(*columns, refresh_per_second=2) as bar:
            task = bar.add_task(label, total=total, remark="")
            yield lambda done, remark: bar.update(task, completed=done, remark=remark)

    @contextmanager
    def share(self, label: str) -> Iterator[Callable[[str, float], None]]:
        name, screen = (
            TextColumn(f"{label} {{task.description}}", markup=False),
            Console(stderr=True),
        )
        columns = (name, BarColumn(bar_width=20), TaskProgressColumn(), TimeRemainingColumn())
        with Progress(
            *columns, console=screen, transient=True, disable=not screen.is_terminal
        ) as bar:
            task = bar.add_task("", total=1)
            yield lambda name, done: bar.update(task, description=name, completed=done)
