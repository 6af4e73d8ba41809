"""One HTML file that opens offline."""

from collections.abc import Mapping
from html import escape
from pathlib import Path

import pandas as pd
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from trl_trading.evaluation import charts, summary
from trl_trading.evaluation.result import Result

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2026; max-width: 64rem; margin: 2rem auto;
  padding: 0 1rem; }
h1 { overflow-wrap: anywhere; } h2 { margin: 2.5rem 0 0; } .quiet { color: #5c636e; margin-top: 0; }
.wide, pre { overflow-x: auto; } pre { background: #f4f5f7; padding: 1rem; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .6rem; text-align: right; border-bottom: 1px solid #dfe2e6; }
tbody th { text-align: left; }
"""


def write_report(
    path: Path,
    title: str,
    results: Mapping[str, Result | str],
    *,
    curve: pd.DataFrame | None = None,
    kept_at: int | None = None,
    config: str = "",
) -> None:
    """Write a section for each result under its heading, then the learning curve and the config."""
    body = [f"<h1>{escape(title)}</h1>"]
    for heading, result in results.items():
        if isinstance(result, str):
            body.append(f"<h2>{escape(heading)}</h2><p>{escape(result)}</p>")
            continue
        body += [
            f"<h2>{escape(heading)}</h2><p class=quiet>{escape(summary.span(result))}</p>",
            f"<p>{escape(' '.join(summary.remarks(result)))}</p>",
            f"<div class=wide>{summary.figures(result).to_html(border=0)}</div>",
            _chart(charts.equity(result.equity)),
            _chart(charts.drawdown(result.equity)),
            _chart(charts.weights(result.weights)),
        ]
    if curve is not None:
        body += ["<h2>Learning curve</h2>", _chart(charts.learning(curve, kept_at))]
    if config:
        body.append(f"<details><summary>Config</summary><pre>{escape(config)}</pre></details>")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><script>{get_plotlyjs()}</script>"
    )
    page = f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(body)}</body></html>'
    path.write_text(page, encoding="utf-8")


def _chart(figure: Figure) -> str:
    config = {"displayModeBar": False, "responsive": True}
    return str(figure.to_html(full_html=False, include_plotlyjs=False, config=config))
