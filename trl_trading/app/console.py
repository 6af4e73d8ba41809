"""Printing to the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from trl_trading.progress import Advance, Display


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


class Terminal(Display):
    """Shows progress on standard output."""

    def say(self, text: str) -> None:
        say(text)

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
