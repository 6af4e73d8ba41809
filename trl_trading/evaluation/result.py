"""The outcome of a back-test, and its folder."""

import csv
import html
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trl_trading import stats
from trl_trading.data import clock
from trl_trading.data.clock import are_dates
from trl_trading.errors import UserError
from trl_trading.policies.agent import AgentKind
from trl_trading.stats.metrics import AT_LISTINGS, MIN_RETURNS, MIN_YEARS, drawdown
from trl_trading.stats.verdict import Caveats, Verdict
from trl_trading.utils import storage

AGENT, MARKET = "agent", "buy_and_hold"
BENCHMARK = "benchmark: "  # starts the columns of `excess` that replace buy-and-hold in the verdict
DOUBT = "doubt: "  # starts those that hold a part of the agent's return which may be no skill
_DOUBTS = {  # what an edge rests on, and the remedy
    "suspect bars": ("suspect bars", "`trl-trading data` lists them."),
    "interest": ("the interest of cash-like assets", "Set env.cash_rate to what cash earns."),
    "stale prices": ("stale prices", "Leave a price empty where the asset did not trade."),
    "smoothed prices": ("prices that seem interpolated or smoothed", "Use traded prices."),
    "closing hours": (
        "fills at the last close, in markets that seem to close at different hours",
        "Use real opens or none, with env.fill=next_open.",
    ),
    "bounce": ("a bid-ask bounce, which cannot be traded", "Use mid prices, or set env.spread."),
}
RESULT_FILES = (
    *("equity.csv", "trades.csv", "unfilled.csv", "weights.csv", "benchmarks.csv"),
    *(
        "excess_returns.csv",
        "costs.txt",
        "metrics.json",
        "verdict.json",
        "stress.json",
        "report.html",
    ),
)


@dataclass(frozen=True, repr=False)
class Result:
    """What an agent and the baselines did over one period.

    Attributes:
        equity: account value at each close; the columns are "agent" and each baseline.
        trades: the agent's fills: `time`, `asset`, `quantity`, `price`, `cost` and `reason`.
        unfilled: its orders of which nothing filled: `time`, `asset`, `ordered` and `reason`.
        weights: its positions at each close, as fractions of equity.
        metrics: a row for the agent and for each baseline; NaN where a figure is undefined.
        benchmarks: the value of 1 in each way to hold the whole market at no cost.
        excess: what the edge is measured on; see `excess_returns`, `BENCHMARK` and `DOUBT`.
        caveats: what the policy has seen, and every warning about the result.
        prices: each asset's closes.
        with_verdict: false for a period that the agent was chosen on, which can have no verdict.
        stress: the content of `stress.json`; None for such a period, or for a single bar.
        cost_summary: sentences that state the costs and the rates of interest in force.
        profits: by asset, the agent's price gain while `long` and while `short`, and its `costs`.
        folder: where it is stored, for a walk-forward's result or a loaded one.
        folds: a walk-forward's `folds.csv`; otherwise empty.
        agent_kind: what traded.
        units: the agent's positions at each close, in real shares; empty in a loaded result.
        untried: those of the settings that advice may name which would change something.
    """

    equity: pd.DataFrame
    trades: pd.DataFrame
    unfilled: pd.DataFrame
    weights: pd.DataFrame
    metrics: pd.DataFrame
    bars_per_year: float
    benchmarks: pd.DataFrame
    excess: pd.DataFrame
    caveats: Caveats
    prices: pd.DataFrame
    with_verdict: bool
    stress: dict[str, Any] | None = None
    cost_summary: str = ""
    profits: pd.DataFrame = field(default_factory=pd.DataFrame)
    folder: Path | None = None
    folds: pd.DataFrame = field(default_factory=pd.DataFrame)
    agent_kind: AgentKind = "policy"
    units: pd.DataFrame = field(default_factory=pd.DataFrame)
    untried: tuple[str, ...] = ()

    def __repr__(self) -> str:
        first, last = map(clock.label, self.equity.index[[0, -1]])
        own, market = self.metrics["total_return"][[AGENT, MARKET]]
        verdict = f", {self.verdict.verdict}" if self.stress is not None else ""
        return f"Result({first} to {last}: {own:+.1%}, buy-and-hold {market:+.1%}{verdict})"

    def _repr_html_(self) -> str:
        lines = [repr(self), *(str(self.verdict).splitlines() if self.stress is not None else ())]
        shown = self.metrics[["total_return", "volatility", "sharpe", "max_drawdown", "turnover"]]
        if len(self.excess) < MIN_RETURNS:
            shown = shown.drop(columns=["volatility", "sharpe"])
        table = shown.to_html(float_format="{:.3g}".format, na_rep="")
        return "".join(f"<p>{html.escape(line)}</p>" for line in lines) + table

    def plot(self) -> Any:
        """Draw every account's equity above the agent's drawdown, in a matplotlib figure."""
        from matplotlib import pyplot  # which picks a backend

        figure, (upper, lower) = pyplot.subplots(
            2, sharex=True, figsize=(9, 5.5), height_ratios=(3, 1), layout="constrained"
        )
        for name, equity in self.equity.items():
            style = (
                {"color": "black", "linewidth": 2, "zorder": 3}
                if name == AGENT
                else {"linewidth": 1}
            )
            upper.plot(equity.index, equity, label=name, **style)
        falls = 100 * drawdown(self.equity[AGENT].to_numpy())
        lower.fill_between(self.equity.index, -falls, color="black", alpha=0.3, linewidth=0)
        upper.set_ylabel("Equity")
        lower.set_ylabel("Drawdown, %")
        upper.legend(fontsize="small", ncols=2)
        figure.autofmt_xdate()
        return figure

    @cached_property
    def verdict(self) -> Verdict:
        if not self.with_verdict:
            raise UserError("The policy was selected on this period. Use the test period.")
        return verdict_on(self.excess, self.bars_per_year, self.caveats)

    @property
    def years(self) -> float:
        return len(self.excess) / self.bars_per_year

    @property
    def is_short(self) -> bool:
        """Whether a yearly figure for its return would mislead."""
        return self.years < MIN_YEARS

    def metrics_json(self) -> dict[str, Any]:
        figures = {
            str(who): {name: None if math.isnan(value) else value for name, value in row.items()}
            for who, row in self.metrics.iterrows()
        }
        whole = self.bars_per_year.is_integer()
        rate = int(self.bars_per_year) if whole else self.bars_per_year
        return {"bars_per_year": rate, **figures}

    def save(self, folder: str | Path) -> None:
        """Write the result folder, whole or not at all. Only an earlier result is replaced."""
        folder = Path(folder)
        with storage.locked(folder), storage.staging(folder, replaceable_files(folder)) as stage:
            self.write(stage)

    def write(self, folder: Path) -> None:
        """Write its files into a folder from `storage.staging`."""
        weights = self.weights.rename(columns={"time": "'time"}).rename(columns=escape_formula)
        weights = pd.DataFrame(significant(weights.to_numpy(), 6), weights.index, weights.columns)
        by_time = {"equity": self.equity, "benchmarks": self.benchmarks, "weights": weights}
        by_time["excess_returns"] = self.excess
        (folder / "costs.txt").write_text(f"{self.cost_summary}\n", encoding="utf-8")
        for name, table in by_time.items():
            table = table if table is weights else table.rename(columns=escape_formula)
            write_csv(table.reset_index(), folder / f"{name}.csv")
        for name, table in ("trades", self.trades), ("unfilled", self.unfilled):
            safe = table["asset"].astype("category").map(escape_formula).astype("str")
            write_csv(table.assign(asset=safe), folder / f"{name}.csv")
        files = {"metrics": self.metrics_json()}
        if self.stress is not None:
            files |= {"verdict": asdict(self.verdict), "stress": self.stress}
        for name, content in files.items():
            text = json.dumps(content, indent=2, allow_nan=False)
            (folder / f"{name}.json").write_text(text + "\n")


def replaceable_files(folder: Path) -> Sequence[str]:
    """The files of the result that `folder` holds, which a newer one may replace."""
    try:
        storage.read_json(folder / "metrics.json", ("bars_per_year", AGENT, MARKET))
    except UserError:
        return ()
    # A run's report is about more than its result, and any other may be the user's.
    return [name for name in RESULT_FILES if name != "report.html"]


def verdict_on(excess: pd.DataFrame, bars_per_year: float, caveats: Caveats) -> Verdict:
    """The verdict on a `Result.excess`. An edge must survive each doubt, and all of them."""
    from trl_trading.stats.significance import alpha_test  # slow to import

    is_chosen, is_doubt = (excess.columns.str.startswith(each) for each in (BENCHMARK, DOUBT))
    own, market, *benchmarks = excess.loc[:, ~is_chosen & ~is_doubt].to_numpy().T
    chosen = benchmark_returns(excess).items() if is_chosen.any() else ()
    factors = {str(name): each.to_numpy() for name, each in chosen}

    def without(names: Sequence[str]) -> Verdict:
        rest = own - excess[[DOUBT + name for name in names]].to_numpy().sum(1)
        return alpha_test(rest, market, bars_per_year, benchmarks, AT_LISTINGS in excess, factors)

    raised = [name for name in _DOUBTS if DOUBT + name in excess]
    if (found := without([])).verdict != "edge" or not raised:
        return caveats.on(found)
    fatal = [name for name in raised if without([name]).verdict != "edge"]
    clean = without(fatal or raised)
    if not fatal and clean.verdict == "edge":
        return caveats.on(found)
    causes, remedies = zip(*(_DOUBTS[name] for name in fatal or raised), strict=True)
    said = f"what looks like one rests on {', and on '.join(causes)}. Without that,"
    return caveats.on(clean.doubted(" ".join([said + clean.sentence.partition(":")[2], *remedies])))


def benchmark_returns(excess: pd.DataFrame) -> pd.DataFrame:
    """Select the columns that the verdict's alpha is measured against."""
    chosen = excess.loc[:, excess.columns.str.startswith(BENCHMARK)]
    chosen = chosen.rename(columns=lambda name: name.removeprefix(BENCHMARK))
    return chosen if chosen.shape[1] else excess[[MARKET]]


def verdict(result: Result) -> Verdict:
    """Whether a back-test shows skill or luck. Printed, it is a sentence and any warnings."""
    if not isinstance(result, Result):
        raise UserError("verdict takes a result. Write tt.verdict(tt.backtest(run)).")
    return result.verdict


def excess_returns(
    equity: pd.DataFrame,
    benchmarks: pd.DataFrame,
    weights: pd.DataFrame,
    cash_rate: np.ndarray,
    loan_rate: np.ndarray,
    short_rate: np.ndarray | float = 0.0,
) -> pd.DataFrame:
    """The per-bar returns above the cash rate of the agent, buy-and-hold and the benchmarks.

    A loan counts as costing at least the cash rate, and short proceeds as earning at most that, or
    leverage alone would look like an edge. Each rate is the interest from one close to the next.
    """
    values, held = equity[[AGENT, MARKET]].join(benchmarks), weights.to_numpy()
    excess = stats.simple_returns(values.to_numpy().T) - cash_rate
    loan, proceeds = (held.clip(min=0).sum(1) - 1).clip(min=0), -held.clip(max=0).sum(1)
    for size, subsidy in (loan, cash_rate - loan_rate), (proceeds, short_rate - cash_rate):
        excess[0] -= np.maximum(size[:-1], size[1:]) * subsidy.clip(min=0)
    return pd.DataFrame(excess.T, equity.index[1:], values.columns)


def escape_formula(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write the columns of `table`, so that pandas reads back the same values and types."""
    columns = [_column(values) for _, values in table.items()]
    text = (pc.unique(each) for each in columns if pa.types.is_large_string(each.type))
    has_separator = any(pc.any(pc.match_substring_regex(t, '[,"\r\n]')).as_py() for t in text)
    options = pyarrow.csv.WriteOptions(
        include_header=False, quoting_style="needed" if has_separator else "none"
    )
    csv.writer(header := io.StringIO(), lineterminator="\n").writerow(table.columns)
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        pyarrow.csv.write_csv(pa.table(columns, list(map(str, table.columns))), file, options)


def _column(values: pd.Series) -> pa.Array:
    if values.dtype.kind == "M":
        times = pd.DatetimeIndex(values)
        if are_dates(times):
            return pa.array(times).cast(pa.date32())
        return pa.array(times.as_unit("s") if (times == times.floor("s")).all() else times)
    if values.dtype.kind != "f":
        return pa.array(values, pa.large_string())
    numbers = values.to_numpy()
    is_whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < 1e10)
    text = pa.array(values).cast(pa.string())
    if not is_whole.any():
        return text
    return pc.if_else(
        is_whole, pc.binary_join_element_wise(text, ".0", ""), text
    )  # or "1" is read as an integer


def significant(values: np.ndarray, digits: int) -> np.ndarray:
    """Round to significant digits, down to 1e-16 or so."""
    sizes = np.abs(values).clip(1e-16, 10.0 ** (digits - 1))
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(sizes)))
    return np.round(values * scale) / scale
