"""A report, from which both the terminal's text and the HTML page are built, and that page."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from plotly.offline import get_plotlyjs

from trl_trading.reporting.blocks import (
    Block,
    Chart,
    Code,
    KeyFigures,
    Notice,
    Section,
    Table,
    Text,
    Timeline,
    Written,
)
from trl_trading.reporting.timeline import timeline_data
from trl_trading.utils import storage

_MAX_ROWS = 600
_PRINTABLE_COLUMNS = 9  # a wider table is split, so that paper loses no column


@dataclass(frozen=True)
class Report:
    """What a command found.

    Attributes:
        headline: the main figures, the verdict and its warnings. The page starts with them, and
            the terminal ends with them.
    """

    title: str
    headline: Sequence[Block] = ()
    sections: Sequence[Section] = ()

    def write(self, path: Path, *appendix: Section) -> None:
        """Write the page as one HTML file that opens offline."""
        sections = [*self.sections, *appendix]
        storage.write_text(path, render_page(self.title, self.headline, sections))

    def terminal_sections(self) -> list[Section]:
        """Return the sections that the terminal prints, in its order."""
        shown = sorted((s for s in self.sections if s.blocks), key=lambda s: not s.is_preface)
        return [*shown, Section("", self.headline)] if self.headline else shown


def render_page(title: str, headline: Sequence[Block], sections: Sequence[Section]) -> str:
    sections = [each for each in sections if each.blocks or each.details]
    links = (f'<a href="#s{n}">{escape(s.heading)}</a>' for n, s in enumerate(sections))
    body = [f"<h1>{escape(title)}</h1>", *map(_render, headline)]
    if len(sections) > 3:
        body.append(f'<nav aria-label="Contents">{" ".join(links)}</nav>')
    explained: set[tuple[str, str]] = set()

    def explained_once(block: Block) -> Block:
        if not isinstance(block, Table):
            return block
        new = [each for each in block.meanings.items() if each not in explained]
        explained.update(new)
        return replace(block, meanings=dict(new))

    for number, section in enumerate(sections):
        blocks = "".join(_render(explained_once(b)) for b in (*section.blocks, *section.details))
        body.append(f'<section id="s{number}"><h2>{escape(section.heading)}</h2>{blocks}</section>')
    content = "\n".join(body)
    scripts = [get_plotlyjs()] if '<script type="application/json"' in content else []
    scripts += [_static("report.js"), _static("timeline.js")]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title>'
        f"<style>{_static('report.css')}</style></head><body><main>{content}</main>"
        f"{''.join(f'<script>{each}</script>' for each in scripts)}</body></html>"
    )


def _render(block: Block) -> str:
    match block:
        case Text(sentences, links):
            linked = (f'<a href="{escape(url)}">{escape(text)}</a>' for text, url in links.items())
            return f"<p>{' '.join([*map(_prose, sentences), *linked])}</p>" if sentences else ""
        case Written(time):
            stamp = f'<time datetime="{time:%Y-%m-%dT%H:%M}Z">{time:%Y-%m-%d %H:%M} UTC</time>'
            return f'<p class="hint">This page was written at {stamp}.</p>'
        case Notice():
            return _notice(block)
        case KeyFigures(figures):
            tiles = (f"<div><dt>{escape(k)}<dd>{escape(v)}</div>" for k, v in figures.items())
            return f'<dl class="figures">{"".join(tiles)}</dl>'
        case Table():
            return _table(block)
        case Code():
            return _code(block)
        case Chart(label, data, layout):
            figure = _json({"data": data, "layout": layout})
            return f'<div class="chart" role="img" aria-label="{escape(label)}"></div>{figure}'
        case Timeline():
            content, notes = timeline_data(block)
            thinned = f'<p class="thinned">{escape(" ".join(notes))}</p>' if notes else ""
            return (
                f'{thinned}<div class="timeline">{_static("timeline.html")}</div>{_json(content)}'
            )


def _prose(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def _notice(notice: Notice) -> str:
    head, colon, rest = map(escape, notice.text.partition(":"))
    kind = notice.kind if notice.kind in ("warning", "advice") else f"verdict {notice.kind}"
    items = "".join(f"<li>{_prose(each)}" for each in notice.items)
    listed = f"<ul>{items}</ul>" if items else ""
    return f'<div class="{escape(kind)}"><b>{head}{colon}</b>{rest}{listed}</div>'


def _table(table: Table) -> str:
    cells = table.cells[:_MAX_ROWS]
    parts = 1 if table.shades is not None else -(-cells.shape[1] // _PRINTABLE_COLUMNS)
    html = [_grid(table, each) for each in np.array_split(np.arange(cells.shape[1]), parts)]
    if len(cells) < len(table.cells):
        html.append(f'<p class="thinned">The first {_MAX_ROWS} of {len(table.cells):,} rows.</p>')
    definitions = (f"<div><dt>{escape(k)}<dd>{escape(v)}</div>" for k, v in table.meanings.items())
    if table.meanings:
        html.append(f'<dl class="meanings">{"".join(definitions)}</dl>')
    return "".join(html)


def _grid(table: Table, columns: np.ndarray) -> str:
    cells = table.cells.iloc[:_MAX_ROWS, columns]

    def cell(row: int, column: int, text: Any) -> str:
        shade = 0.0 if table.shades is None else float(table.shades.to_numpy()[row, column])
        colour = f"rgba({'26,135,84' if shade > 0 else '192,57,43'},{abs(shade) / 2:.2f})"
        style = f' style="background:{colour}"' if shade else ""
        month = f' data-label="{escape(str(cells.columns[column]))}"' * (table.shades is not None)
        return f"<td{style}{month}>{escape(str(text))}"

    rows = []
    for row, (name, *values) in enumerate(cells.itertuples()):
        label = escape(str(name))
        if name in table.links:
            label = f'<a href="{escape(table.links[name])}">{label}</a>'
        own = "".join(cell(row, column, text) for column, text in enumerate(values))
        rows.append(f'<tr><th scope="row"><span>{label}</span></th>{own}')
    names = [cells.index.name or "", *cells.columns]
    head = "".join(f'<th scope="col">{escape(str(name))}' for name in names)
    grid = f"<table><thead><tr>{head}<tbody>{''.join(rows)}</table>"
    return f'<div class="wide" tabindex="0">{grid}</div>'


def _code(code: Code) -> str:
    save = f' data-file="{escape(code.file_name)}"' if code.file_name else ""
    text = f'<div class="code"{save}><pre>{escape(code.text)}</pre></div>'
    if code.folded:
        return f"<details><summary>{escape(code.caption)}</summary>{text}</details>"
    return f"<p>{escape(code.caption)}</p>{text}"


def _json(content: Any) -> str:
    text = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f'<script type="application/json">{text}</script>'


def _static(name: str) -> str:
    return (files("trl_trading.reporting") / "static" / name).read_text(encoding="utf-8")
