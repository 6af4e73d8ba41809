"""The outcome of a back-test, and its folder."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

AGENT = "agent"
FILES = ("equity.csv", "trades.csv", "unfilled.csv", "weights.csv", "metrics.json")


@dataclass(frozen=True)
class Result:
    """What an agent and the baselines did over one period.

    Attributes:
        equity: account value at each close; the columns are "agent" and each baseline.
        trades: the agent's fills: `time`, `asset`, `quantity`, `price`, `cost` and `reason`.
        unfilled: its orders of which nothing filled: `time`, `asset`, `ordered` and `reason`.
        weights: its positions at each close, as fractions of equity.
        metrics: a row for the agent and for each baseline; NaN where a figure is undefined.
    """

    equity: pd.DataFrame
    trades: pd.DataFrame
    unfilled: pd.DataFrame
    weights: pd.DataFrame
    metrics: pd.DataFrame
    bars_per_year: float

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
        text = json.dumps(self.metrics_json(), indent=2, allow_nan=False)
        (folder / "metrics.json").write_text(text + "\n")


def as_text(name: str) -> str:
    """`name`, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
