"""The `compare` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from trl_trading.commands._command import announce, command, parsed
from trl_trading.errors import UserError
from trl_trading.evaluation.comparison import Comparison, Comparisons, Ranking
from trl_trading.evaluation.result import escape_formula
from trl_trading.evaluation.table import across_markets, sweep_table
from trl_trading.experiment.experiment import Experiment, PathLike
from trl_trading.experiment.key_sets import JUDGING, SAVED
from trl_trading.experiment.overrides import key_of
from trl_trading.experiment.result_folder import provenance
from trl_trading.experiment.run_folder import optional_output
from trl_trading.reporting.comparisons import markets_report, table_sections
from trl_trading.reporting.report import Report
from trl_trading.runs.search import Pages, judge
from trl_trading.runs.sweeps import as_roots
from trl_trading.runs.trials import Trial, find_markets
from trl_trading.utils import storage

_FILES = ("compare.json", "table.csv", "curves.csv", "test", "markets")


@command(SAVED - {"preset", "device", "threads"} | JUDGING | {"data.test_start"}, writes=True)
def compare(
    runs: PathLike | Sequence[PathLike], *overrides: str, all_configs: bool = False
) -> Comparison | Ranking | Comparisons:
    """Rank a sweep's runs on validation, and test the best config of each market once.

    Overrides such as `env.fee=0.002` apply to that test. In Python, only "out=..." keeps the files.

    Args:
        runs: the folder of a sweep, or a list of folders.
        all_configs: show every config's test figures and learning curves too.

    Examples:
        compare runs=runs/sweep
        compare runs=runs/sweep env.spread=0.0005
        compare runs=runs/sweep all_configs=true
    """
    roots = as_roots(parsed(runs, [Sequence[str]]) if isinstance(runs, str) else runs)
    config = Experiment.compose(None, [word for word in overrides if key_of(word) == "out"]).config
    retest = [word for word in overrides if key_of(word) != "out"]
    with (
        optional_output(config, _FILES) as kept,
        TemporaryDirectory() as scratch,
        storage.staging(kept or Path(scratch)) as stage,
    ):
        found, report = _compare(roots, Pages(kept or Path(scratch), stage), retest, all_configs)
    if kept is not None:
        announce(report, kept)
    return found


def _compare(
    roots: Sequence[Path], pages: Pages, overrides: list[str], all_configs: bool
) -> tuple[Comparison | Ranking | Comparisons, Report]:
    markets, failed = find_markets(roots)
    title = f"The runs in {', '.join(root.name for root in roots)}"
    title += f" with {' '.join(overrides)}" if overrides else ""
    if len({isinstance(run, Trial) for each in markets.values() for run in each.runs.values()}) > 1:
        raise UserError("Some runs trade a market and some do not. Compare each kind on its own.")
    outcomes, links, rows, curves = {}, {}, [], []
    for number, (name, market) in enumerate(markets.items(), 1):
        own = pages if len(markets) == 1 else Pages(*(p / "markets" / str(number) for p in pages))
        own.stage.mkdir(parents=True, exist_ok=True)
        heading = title if own is pages else f"{title}: {name}"
        found, report, tested = judge(market, heading, failed, own, overrides, all_configs)
        outcomes[name], links[name] = found, f"markets/{number}/report.html"
        best = tested[found.runs["run"][0]]
        facts = provenance(Experiment.open(best.folder, overrides).config, best.data_hash)
        for run, config, rank in found.runs[["run", "config", "rank"]].itertuples(index=False):
            labels, its = {"market": name, "config": config}, tested[run].figures()
            shown = {k: v for k, v in its.items() if all_configs or rank == 1 or k[:5] != "test_"}
            rows.append(labels | {"seed": tested[run].config.seed, "chosen": rank == 1} | shown)
            curves.append(tested[run].curve().assign(**labels, seed=tested[run].config.seed))
        if own is not pages:
            report.write(own.stage / "report.html", facts)
        storage.write_json(own.stage / "compare.json", found.to_json() | {"overrides": overrides})
    figures = pd.DataFrame(rows)
    metric = next(n for n in ("sharpe", "mean_return", "score") if f"valid_{n}" in figures)
    table, curve = sweep_table(figures, metric), pd.concat(curves) if all_configs else None
    for file, content in ("table.csv", table), ("curves.csv", curve):
        if content is not None:
            escaped = {name: content[name].map(escape_formula) for name in ("market", "config")}
            content.assign(**escaped).to_csv(pages.stage / file, index=False)
    if len(markets) == 1:
        is_shown = all_configs or isinstance(found, Ranking)
        added = table_sections(table, metric, curve) if is_shown else []
        report = replace(report, sections=[*added, *report.sections])
        report.write(pages.stage / "report.html", facts)
        return replace(found, table=table), report
    overall = across_markets(figures, metric) if all_configs else pd.DataFrame()
    parts = {
        name: replace(each, table=table[table["market"] == name]) for name, each in outcomes.items()
    }
    whole = Comparisons(parts, table, overall)
    report = markets_report(title, whole, links, metric, curve)
    report.write(pages.stage / "report.html")
    by_market = {name: each.to_json() for name, each in outcomes.items()}
    storage.write_json(pages.stage / "compare.json", {"markets": by_market, "overrides": overrides})
    return whole, report
