"""The blocks that a report is described in. The terminal and the HTML page both render these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd


@dataclass(frozen=True)
class Text:
    """A paragraph. The terminal prints each sentence on a line of its own.

    Attributes:
        links: by its text, the relative URL of each link that the page adds at the end.
    """

    sentences: Sequence[str]
    links: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Notice:
    """A highlighted sentence, with a list of `items`.

    Attributes:
        kind: "warning", "advice", or the name of a verdict.
        is_logged: the terminal has shown it as a log message already.
    """

    kind: str
    text: str
    items: Sequence[str] = ()
    is_logged: bool = False


@dataclass(frozen=True)
class KeyFigures:
    """A few formatted figures, by name."""

    figures: Mapping[str, str]


@dataclass(frozen=True)
class Table:
    """A table of formatted cells, whose index names the rows.

    Attributes:
        meanings: by heading, what a column means. The page lists them under the table.
        links: by row name, a relative URL.
        shades: for each cell, a value from -1 (red) to 1 (green).
        terminal_rows: how many rows the terminal prints; by default all.
    """

    cells: pd.DataFrame
    meanings: Mapping[str, str] = field(default_factory=dict)
    links: Mapping[str, str] = field(default_factory=dict)
    shades: pd.DataFrame | None = None
    terminal_rows: int | None = None


@dataclass(frozen=True)
class Code:
    """Text to copy, such as a command.

    Attributes:
        folded: hide the text until its caption is opened.
        file_name: offer the text as a file of this name.
    """

    caption: str
    text: str
    folded: bool = False
    file_name: str | None = None


@dataclass(frozen=True)
class Chart:
    """A Plotly figure, as plain `data` and `layout`."""

    label: str
    data: Sequence[dict[str, Any]]
    layout: dict[str, Any]


class Span(NamedTuple):
    """A named stretch of time, such as a fold, and the policy that traded it."""

    name: str
    start: pd.Timestamp
    end: pd.Timestamp
    policy: str


@dataclass(frozen=True)
class Timeline:
    """Charts and tables that share one time axis, and zoom together.

    Attributes:
        equity: the accounts. The first is the subject, and the second is its benchmark.
        seeds: further accounts, which are drawn faintly.
        newest_first: the order in which the fills are listed at first.
    """

    equity: pd.DataFrame
    spans: Sequence[Span] = ()
    seeds: pd.DataFrame = field(default_factory=pd.DataFrame)
    weights: pd.DataFrame = field(default_factory=pd.DataFrame)
    prices: pd.DataFrame = field(default_factory=pd.DataFrame)
    trades: pd.DataFrame = field(default_factory=pd.DataFrame)
    units: pd.DataFrame = field(default_factory=pd.DataFrame)
    newest_first: bool = False


@dataclass(frozen=True)
class Written:
    """When the page was written. The page says how long ago that is, whenever it is opened."""

    time: pd.Timestamp


Block = Text | Notice | KeyFigures | Table | Code | Chart | Timeline | Written


@dataclass(frozen=True)
class Section:
    """Blocks under a heading.

    Attributes:
        blocks: shown on the page and in the terminal.
        details: shown after them, on the page only.
        is_preface: the terminal prints the section first, so that it ends with the test.
    """

    heading: str
    blocks: Sequence[Block] = ()
    details: Sequence[Block] = ()
    is_preface: bool = False
