"""One HTML file that opens offline."""

import calendar
from collections.abc import Mapping
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.io as pio
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from trl_trading import stats, storage
from trl_trading.evaluation.explanation import Explanation
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.reporting import charts
from trl_trading.reporting.tables import (
    EXTRA_COLUMNS,
    breakdown_table,
    copies_of_market,
    cost_sentences,
    describe_period,
    explanation_parts,
    format_value,
    metrics_table,
    result_sentences,
    stress_sentences,
)
from trl_trading.stats.verdict import Verdict

_MAX_ROWS = 200
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2026; max-width: 64rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; } h2 { margin: 2.5rem 0 .5rem; font-size: 1.2rem; }
.verdict { border-left: .4rem solid #7a7f87; background: #f4f5f7; padding: .8rem 1rem;
  font-size: 1.1rem; }
.edge { border-color: #1a8754; } .worse { border-color: #c0392b; }
.warning { border-left: .4rem solid #d98e04; background: #fff6e0; padding: .6rem 1rem; }
.wide, pre { overflow-x: auto; margin: 1rem 0; } pre { background: #f4f5f7; padding: 1rem; }
table { border-collapse: collapse; width: 100%; font-size: .88rem; overflow-wrap: normal;
  font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .5rem; text-align: right; border-bottom: 1px solid #dfe2e6; }
td, tbody th { white-space: nowrap; } tbody th { text-align: left; }
"""


class Report:
    """An HTML page, built from the top down. All given text is escaped."""

    def __init__(self, title: str) -> None:
        self._title, self._body = escape(title), [f"<h1>{escape(title)}</h1>"]

    def heading(self, text: str) -> None:
        self._body.append(f"<h2>{escape(text)}</h2>")

    def text(self, *sentences: str) -> None:
        self._body.append(f"<p>{escape(' '.join(sentences))}</p>")

    def table(self, table: pd.DataFrame) -> None:
        html = table.to_html(border=0, index_names=False, max_rows=_MAX_ROWS)
        self._body.append(f"<div class=wide>{html}</div>")

    def chart(self, figure: Figure) -> None:
        config = {"displayModeBar": False, "responsive": True}
        content = figure.to_dict()
        content["layout"]["template"] = pio.templates["plotly_white"].to_plotly_json()
        options = {"full_html": False, "include_plotlyjs": False, "validate": False}
        self._body.append(pio.to_html(content, config, **options))

    def verdict(self, verdict: Verdict) -> None:
        head, colon, rest = map(escape, verdict.sentence.partition(":"))
        self._body.append(f'<p class="verdict {verdict.verdict}"><b>{head}{colon}</b>{rest}</p>')
        for warning in verdict.warnings:
            self._body.append(f'<p class="warning"><b>Warning:</b> {escape(warning)}</p>')

    def result(
        self,
        result: Result,
        periods: Mapping[str, pd.Timestamp] | None = None,
        validation: Result | None = None,
    ) -> None:
        """Add the verdict, tables and charts of a period, with any validation drawn before it."""
        self.verdict(verdict := result.verdict)
        self.text(f"{describe_period(result)}.", *result_sentences(result))
        self.text(*cost_sentences(result))
        if len(equity := result.equity) == 1:
            return
        equity = equity.drop(columns=copies_of_market(result))
        if validation is not None:
            periods = {"validation": validation.equity.index[0], "test": equity.index[0]}
            self.chart(charts.equity([validation.equity, equity], periods))
        else:
            self.chart(charts.equity([equity], periods or {}))
        self.table(metrics_table(result))
        self.table(metrics_table(result, EXTRA_COLUMNS))
        if verdict.sharpe_interval and verdict.probabilistic_sharpe is not None:
            low, high = verdict.sharpe_interval
            self.text(
                f"The Sharpe ratio's 90% interval is {low:.2f} to {high:.2f}, and it is above zero "
                f"with a probability of {verdict.probabilistic_sharpe:.0%}."
            )
        self.drawdown_and_months(equity[[AGENT, MARKET]])
        if result.weights.to_numpy().any():
            self.heading("Weights")
            self.chart(charts.weights(result.weights))
        if not result.trades.empty:
            self.heading("Trades and costs")
            self.text("Prices are adjusted for later splits and dividends, where the data is.")
            self.chart(charts.trades(result.prices, result.trades))
            self.chart(charts.costs(result.trades))

    def explanation(self, found: Explanation, most: int = 8) -> None:
        for part in explanation_parts(found, most):
            self.text(part) if isinstance(part, str) else self.table(part)
        if found.curves:
            self.text("Partial dependence: the mean weight at each value of the main inputs.")
            self.chart(charts.responses(found.curves))

    def drawdown_and_months(self, equity: pd.DataFrame) -> None:
        """Add the drawdown of these accounts, and the monthly returns of the first."""
        self.heading("Drawdown")
        self.chart(charts.drawdown(equity))
        self.heading("Monthly returns")
        self._body.append(f"<div class=wide>{_months(equity.iloc[:, 0])}</div>")

    def stress(self, result: Result) -> None:
        if result.stress is None:
            return
        self.heading("Stress")
        self.text(*stress_sentences(result))
        regimes = "By the volatility of buy-and-hold just before, in thirds of the period:"
        for part, caption in ("by_year", "By year:"), ("by_volatility", regimes):
            if rows := result.stress[part]:
                self.text(caption)
                self.table(breakdown_table(result, rows))

    def write(self, path: Path, reproduce: Mapping[str, str]) -> None:
        """Write the page, ending with the `reproduce` texts under their headings."""
        self.heading("To reproduce it")
        for name, text in reproduce.items():
            opened = " open" if text.count("\n") < 12 else ""
            inner = f"<summary>{escape(name)}</summary><pre>{escape(text)}</pre>"
            self._body.append(f"<details{opened}>{inner}</details>")
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<link rel="icon" href="data:,"><title>{self._title}</title><style>{_STYLE}</style>'
            f"<script>{get_plotlyjs()}</script>"
        )
        body = "".join(self._body)
        page = f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>'
        storage.write_text(path, page)


def _months(equity: pd.Series) -> str:
    times = pd.DatetimeIndex(equity.index[1:])
    growth = pd.Series(1 + stats.simple_returns(equity.to_numpy()))
    months = (growth.groupby([times.year, times.month]).prod() - 1).unstack()
    months = months.reindex(columns=range(1, 13))
    largest = np.nanmax(np.abs(months.to_numpy())) or 1.0

    def cell(value: float) -> str:
        if np.isnan(value):
            return "<td>"
        colour = f"rgba({'26,135,84' if value > 0 else '192,57,43'},{abs(value) / largest / 2:.2f})"
        return f'<td style="background:{colour}">{format_value(value, "{:+z.1%}")}'

    rows = (f"<tr><th>{year}{''.join(map(cell, row))}" for year, row in months.iterrows())
    names = "".join(f"<th>{name}" for name in calendar.month_abbr)
    return f"<table><thead><tr>{names}<tbody>{''.join(rows)}</table>"
