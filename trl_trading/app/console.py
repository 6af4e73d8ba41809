"""What the commands print."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from trl_trading.envs.market import Market
from trl_trading.evaluation import Result, summary

_NAMED = 4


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


def result(heading: str, outcome: Result | str) -> None:
    if isinstance(outcome, str):
        return say(f"{heading}: {outcome}")
    say(f"\n{heading}: {summary.span(outcome)}")
    table(summary.figures(outcome))
    say("\n".join(summary.remarks(outcome)))


def data(market: Market) -> None:
    """Say what the bars span, and which assets do not have all of them."""
    bars, count = market.bars, len(market.bars.assets)
    say(
        f"Data: {len(bars):,} bars of {count} asset{'s' * (count > 1)}, "
        f"{bars.label(0)} to {bars.label(-1)}."
    )
    first, last = bars.priced.argmax(0), len(bars) - 1 - bars.priced[::-1].argmax(0)
    gaps = (last - first + 1 - bars.priced.sum(0)) * bars.priced.any(0)
    notes: list[tuple[str, np.ndarray, Callable[[int], str]]] = [
        ("Listed late", first > 0, lambda i: bars.label(first[i])),
        ("Ended early", last < len(bars) - 1, lambda i: bars.label(last[i])),
        ("Gaps", gaps > 0, lambda i: f"{gaps[i]:,} bar{'s' * int(gaps[i] > 1)}"),
        (
            "Closed out in gaps longer than env.delist_after",
            market.revived,
            lambda _: "it trades again",
        ),
    ]
    for title, which, detail in notes:
        if len(found := np.flatnonzero(which)):
            named = ", ".join(f"{bars.assets[i]} ({detail(int(i))})" for i in found[:_NAMED])
            say(f"{title}: {named}{f' and {len(found) - _NAMED} more' * (len(found) > _NAMED)}.")


@contextmanager
def progress(label: str, total: int, shown: bool) -> Iterator[Callable[[int, str], None]]:
    """A progress bar. It gives a function that takes the frames done, and a remark."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.completed:,.0f} frames {task.fields[remark]}"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, disable=not shown, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=total, remark="")
        yield lambda frames, remark: bar.update(task, completed=frames, remark=remark)
