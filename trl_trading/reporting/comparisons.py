"""What the report of `compare` holds."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from trl_trading.evaluation.baselines import INDEX
from trl_trading.evaluation.comparison import Comparison, Comparisons, Ranking
from trl_trading.evaluation.result import AGENT, MARKET
from trl_trading.reporting import charts, sections, tables
from trl_trading.reporting.blocks import (
    Block,
    Code,
    Notice,
    Section,
    Table,
    Text,
    Timeline,
)
from trl_trading.reporting.report import Report
from trl_trading.reporting.sentences import describe_times, search_sentences
from trl_trading.reporting.tables import MetricColumn, format_table, format_value
from trl_trading.utils.options import counted

_TABLE_METRICS = ("sharpe", "total_return", "max_drawdown", "expected_shortfall", "turnover")


class BestConfig(NamedTuple):
    """The test period of a comparison's best config.

    Attributes:
        equities: by run, the content of `equity.csv`.
        cost_summary: the costs in force.
        overrides: the settings that the test period was traded again with, as they were typed.
        links: by run, the relative URL of the test period's report.
        folds: the best run's `folds.csv`, if it is a walk-forward.
    """

    equities: Mapping[str, pd.DataFrame]
    curves: Sequence[pd.DataFrame]
    cost_summary: str
    overrides: Sequence[str]
    links: Mapping[str, str]
    folds: pd.DataFrame


def comparison_report(
    title: str, found: Comparison, best: BestConfig, links: Mapping[str, str]
) -> Report:
    """Describe a comparison. `links` has the relative URL of each run's report."""
    agents = pd.DataFrame({name: equity[AGENT] for name, equity in best.equities.items()})
    markets = next(iter(best.equities.values())).filter([MARKET, INDEX])
    has_seeds, metrics = agents.shape[1] > 1, found.test_metrics
    mean = agents.mean(axis="columns").rename(_SEEDS_MEAN if has_seeds else AGENT)
    overrides = f" with {' '.join(best.overrides)}" if best.overrides else ""
    said = [
        f"The test period of {found.runs['config'][0]}{overrides}: {describe_times(agents.index)}.",
        "That config was picked on validation alone. The verdict is one test of its mean return "
        f"over {counted(agents.shape[1], 'seed')}.",
        best.cost_summary,
    ]
    timeline = Timeline(
        pd.concat([mean, markets], axis=1),
        tables.fold_spans(best.folds, agents.index),
        agents if has_seeds else pd.DataFrame(),
    )
    search: list[Block] = [tables.ranking_table(found), Text(search_sentences(found))]
    parts = [
        Section("Test", [Text(said), tables.seeds_table(found, mean.iloc[0], best.links)]),
        Section("Equity", details=[timeline]),
        Section("Monthly returns", details=[tables.months_table(mean)]),
        Section("The search, on validation", search, charts.trials(found.runs), is_preface=True),
        Section("All runs", details=[tables.runs_table(found, links)]),
        Section("Learning curves of the best config", details=charts.learning(best.curves)),
    ]
    own = metrics.T[_SEEDS_MEAN if has_seeds else agents.columns[0]]
    both = pd.concat([mean, markets[MARKET]], axis=1)
    top = sections.headline(found.verdict, own, metrics.T[MARKET], both, metrics["years"].iloc[0])
    whose = f"the mean of {agents.shape[1]} seeds" if has_seeds else "the one run"
    whose += f" of {found.runs['config'][0]}" * (found.runs["config"].nunique() > 1)
    said = [f"These figures are for {whose}, on the test period."]
    said.append(f"The run that was selected on validation is {found.best_run}.")
    url = links.get(found.runs["run"][0])
    top.insert(1, Text(said, {"Open its report.": url} if url else {}))
    if found.verdict.verdict == "edge":
        command = shlex.join(["trl-trading", "orders", f"run={found.best_run}"])
        top.append(Code("The run to trade is the best config's best run on validation:", command))
    return Report(title, top, parts)


_SEEDS_MEAN = "mean of the seeds"


def ranking_report(title: str, found: Ranking, links: Mapping[str, str]) -> Report:
    runs = found.runs.set_index("run")
    columns = {"score": MetricColumn("Validation", "{:z,.4g}")}
    table = replace(format_table(runs, columns, Config=runs["config"]), links=links)
    top: list[Block] = [Text([f"{runs['config'].iloc[0]} is the best config on validation."])]
    if found.verdict is not None:
        top += [Notice(found.verdict.verdict, found.verdict.sentence)]
        top += sections.warning_notices(found.verdict.other_warnings)
    return Report(title, top, [Section("All runs", details=[table])])


def markets_report(
    title: str,
    found: Comparisons,
    links: Mapping[str, str],
    metric: str,
    curves: pd.DataFrame | None,
) -> Report:
    """Describe a comparison on several markets. `links` has the URL of each one's report."""
    top: list[Block] = []
    for name, each in found.markets.items():
        said = f"{name}: {each.runs['config'][0]} is the best config on validation."
        if each.verdict is None:
            top.append(Text([said]))
        else:
            top.append(Notice(each.verdict.verdict, f"{said} {each.verdict.sentence}"))
            top += sections.warning_notices(each.verdict.other_warnings)
    if any(each.verdict for each in found.markets.values()):
        top.append(Text(["Each market has a test of its own. Report them all, and not the best."]))
    parts = table_sections(found.table, metric, curves, links)
    if len(overall := found.across_markets):
        cells = _with_interval(overall["iqm"], overall["low"], overall["high"], "{:z.2f}")
        name = "Sharpe ratio" if metric == "sharpe" else metric.replace("_", " ")
        scale = (
            ""
            if metric == "sharpe"
            else ", scaled from 0 for a market's worst run to 1 for its best"
        )
        said = (
            f"The mean test {name} of the middle half of each config's "
            f"runs{scale}. "
            "Its 95% interval resamples the seeds of each market, and is too narrow with under ten."
        )
        table = Table(pd.DataFrame({"Interquartile mean": cells}, overall.index))
        parts.append(Section("Across the markets", [Text([said]), table]))
    return Report(title, top, parts)


def table_sections(
    table: pd.DataFrame,
    metric: str,
    curves: pd.DataFrame | None,
    links: Mapping[str, str] | None = None,
) -> list[Section]:
    """Describe `table.csv`, with a section for each market. `curves` come with all_configs."""
    known = tables.MAIN_COLUMNS | tables.EXTRA_COLUMNS
    names = [str(k)[5:] for k in table if f"{k}_low" in table]
    names = [name for name in _TABLE_METRICS if name in names] if metric == "sharpe" else names
    columns = {
        n: known[n] if metric == "sharpe" else tables.plain_column(n) for n in (metric, *names)
    }
    main, parts = columns[metric], list[Section]()
    for market, rows in table.set_index("config").rename_axis(None).groupby("market", sort=False):
        cells = {"Seeds": rows["seeds"].tolist()}
        cells["Validation"] = [format_value(v, main.style) for v in rows[f"valid_{metric}"]]
        for name in names:
            mean, low, high = (rows[f"test_{name}{end}"] for end in ("", "_low", "_high"))
            cells[columns[name].heading] = _with_interval(mean, low, high, columns[name].style)
        meanings = {"Validation": f"the mean {main.heading} on validation, by which one was chosen"}
        if rows["difference"].notna().any():
            styles = {"difference": main.style, "p_value": "{:.2g}"}
            for heading, name in ("Difference", "difference"), ("p-value", "p_value"):
                cells[heading] = [
                    "" if pd.isna(v) else format_value(v, styles[name]) for v in rows[name]
                ]
            meanings["Difference"] = f"in the test's {main.heading}, from the chosen config"
            meanings["p-value"] = (
                "of a t-test paired by seed, with Holm's correction for all of the table's"
            )
        said = [
            "The first config was chosen on validation. The other figures are of the test: "
            "the mean of the seeds, with its 95% interval.",
            "That interval covers the luck of training, and not the luck of the test period.",
        ]
        own = {rows.index[0]: links[str(market)]} if links else {}
        shown = Table(pd.DataFrame(cells, rows.index), meanings, own)
        details = [] if curves is None else charts.overlaid(curves[curves["market"] == market])
        parts.append(
            Section(str(market) or "Every config", [shown, *[Text(said)] * (not parts)], details)
        )
    return parts


def _with_interval(mean: pd.Series, low: pd.Series, high: pd.Series, style: str) -> list[str]:
    cells = []
    for row in zip(mean, low, high, strict=True):
        middle, first, last = (format_value(value, style) for value in row)
        cells.append(
            "" if pd.isna(row[0]) else middle if pd.isna(row[1]) else f"{middle} [{first}, {last}]"
        )
    return cells
