"""What the commands print."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pandas as pd
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from trl_trading.data import Bars
from trl_trading.data.oddities import Oddity, coverage

if TYPE_CHECKING:  # these import torch, which `data` and `download` do without
    from trl_trading.envs.market import Market
    from trl_trading.evaluation import Result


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


def result(heading: str, outcome: "Result | str") -> None:
    from trl_trading.evaluation import summary

    if isinstance(outcome, str):
        return say(f"{heading}: {outcome}")
    say(f"\n{heading}: {summary.span(outcome)}")
    table(summary.figures(outcome))
    say("\n".join([*summary.remarks(outcome), *summary.stresses(outcome)]))
    if outcome.stress is not None:
        say(f"\n{outcome.verdict}")


def span(bars: Bars) -> str:
    count = len(bars.assets)
    return (
        f"{len(bars):,} bars of {count:,} asset{'s' * (count > 1)}, "
        f"{bars.label(0)} to {bars.label(-1)}"
    )


def data(market: "Market") -> None:
    """Say what the bars span, and which assets do not have all of them."""
    bars = market.bars
    say(f"Data: {span(bars)}.")
    revived = [asset for asset, is_ in zip(bars.assets, market.revived, strict=True) if is_]
    closed = Oddity("Closed out in gaps longer than env.delist_after, but trading again", revived)
    for oddity in (*coverage(bars), closed):
        if oddity.cases:
            say(str(oddity))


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
