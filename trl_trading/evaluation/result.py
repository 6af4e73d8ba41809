"""The outcome of a back-test, and its folder."""

import json
import math
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trl_trading import stats
from trl_trading.data import clock
from trl_trading.errors import UserError
from trl_trading.stats.verdict import Verdict

AGENT, MARKET = "agent", "buy_and_hold"
FILES = (
    *("equity.csv", "trades.csv", "unfilled.csv", "weights.csv"),
    *("metrics.json", "verdict.json", "stress.json"),
)


@dataclass(frozen=True)
class Result:
    """What an agent and the baselines did over one period.

    Attributes:
        equity: account value at each close; the columns are "agent" and each baseline.
        trades: the agent's fills: `time`, `asset`, `quantity`, `price`, `cost` and `reason`.
        unfilled: its orders of which nothing filled: `time`, `asset`, `ordered` and `reason`.
        weights: its positions at each close, as fractions of equity.
        metrics: a row for the agent and for each baseline; NaN where a figure is undefined.
        excess: what the edge is measured on; see `excess_returns`.
        prices: each asset's closes.
        judged: false for a period that the agent was chosen on, which can have no verdict.
        stress: the content of `stress.json`; None for such a period, or for a single bar.
        seen_until: where the bars end that the agent learnt from, if that is after the start.
    """

    equity: pd.DataFrame
    trades: pd.DataFrame
    unfilled: pd.DataFrame
    weights: pd.DataFrame
    metrics: pd.DataFrame
    bars_per_year: float
    excess: pd.DataFrame
    prices: pd.DataFrame
    judged: bool
    stress: dict[str, Any] | None = None
    seen_until: str | None = None

    @cached_property
    def verdict(self) -> Verdict:
        from trl_trading.stats.judging import judge  # slow to import

        if not self.judged:
            raise UserError("The policy was chosen on this period. Judge it on the test period.")
        if self.seen_until is not None:
            return Verdict(
                "no_evidence",
                "No evidence of an edge: the policy was trained and chosen on bars before "
                f"{self.seen_until}, so this is not out of sample. Judge it from then on.",
            )
        own, market = (self.excess[name].to_numpy() for name in (AGENT, MARKET))
        return judge(own, market, self.bars_per_year)

    def metrics_json(self) -> dict[str, Any]:
        figures = {
            str(who): {name: None if math.isnan(value) else value for name, value in row.items()}
            for who, row in self.metrics.iterrows()
        }
        whole = self.bars_per_year.is_integer()
        rate = int(self.bars_per_year) if whole else self.bars_per_year
        return {"bars_per_year": rate, **figures}

    def save(self, folder: str | Path) -> None:
        """Write the result folder."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.equity.to_csv(folder / "equity.csv")
        self.weights.rename(columns=as_text).to_csv(folder / "weights.csv", float_format="%.6g")
        for name, table in ("trades", self.trades), ("unfilled", self.unfilled):
            safe = table.assign(asset=table["asset"].map(as_text))
            safe.to_csv(folder / f"{name}.csv", index=False)
        files = {"metrics": self.metrics_json()}
        if self.stress is not None:
            files |= {"verdict": asdict(self.verdict), "stress": self.stress}
        for name, content in files.items():
            text = json.dumps(content, indent=2, allow_nan=False)
            (folder / f"{name}.json").write_text(text + "\n")


def verdict(result: Result) -> Verdict:
    """Whether a back-test shows skill or luck. Printed, it is one sentence."""
    if not isinstance(result, Result):
        raise UserError("verdict takes a result. Write tt.verdict(tt.backtest(run)).")
    return result.verdict


def cash_returns(times: pd.Index, rate: float) -> np.ndarray:
    return (1 + rate) ** clock.years_between(pd.DatetimeIndex(times)) - 1


def excess_returns(
    equity: pd.DataFrame, weights: pd.DataFrame, cash_rate: float, loan_rate: float
) -> pd.DataFrame:
    """The per-bar returns of the agent and of buy-and-hold above the cash rate.

    A loan counts as costing at least that rate, or leverage alone would look like an edge.
    """
    interest = cash_returns(equity.index, cash_rate)
    own, market = stats.simple_returns(equity[[AGENT, MARKET]].to_numpy().T) - interest
    loan = (weights.clip(lower=0).to_numpy().sum(1) - 1).clip(min=0)
    subsidy = (interest - cash_returns(equity.index, loan_rate)).clip(min=0)
    own = own - np.maximum(loan[:-1], loan[1:]) * subsidy
    return pd.DataFrame({AGENT: own, MARKET: market}, equity.index[1:])


def as_text(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
