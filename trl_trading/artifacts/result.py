"""Reading a result folder back."""

import io
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd

from trl_trading import storage
from trl_trading.artifacts.run import read_folds, saved_config
from trl_trading.data import clock
from trl_trading.errors import UserError
from trl_trading.evaluation.result import AGENT, MARKET, Result, excess_returns
from trl_trading.stats.metrics import MONTHLY
from trl_trading.stats.verdict import Caveats, Verdict


def load_result(path: str | os.PathLike[str]) -> Result:
    """Load a result folder, or the test result of a run. Its figures are the stored ones."""
    folder = Path(path).expanduser()
    if not (folder / "equity.csv").is_file():
        folder = folder / "test"
    if not (folder / "equity.csv").is_file():
        raise UserError(f"There is no result at {path}. Give a folder that holds equity.csv.")
    equity, weights = (read_by_time(folder / f"{name}.csv") for name in ("equity", "weights"))
    figures = storage.read_json(folder / "metrics.json", None, ["bars_per_year", AGENT, MARKET])
    bars_per_year, verdict = float(figures.pop("bars_per_year")), _verdict(folder / "verdict.json")
    homes = [each for each in (folder, folder.parent) if (each / "config.yaml").is_file()]
    terms = saved_config(homes[0]).env if homes else {}
    costs = folder / "costs.txt"
    caveats = Caveats.of(vars(verdict) if verdict else {})
    stress = folder / "stress.json"
    result = Result(
        equity=equity,
        trades=_orders(folder / "trades.csv"),
        unfilled=_orders(folder / "unfilled.csv"),
        weights=weights.rename(columns=_unescaped),
        metrics=pd.DataFrame.from_dict(figures, orient="index", dtype=float),
        bars_per_year=bars_per_year,
        benchmarks=_benchmarks(folder),
        excess=read_excess(folder, terms),
        terms=costs.read_text(encoding="utf-8").strip() if costs.is_file() else "",
        caveats=caveats,
        prices=pd.DataFrame(index=equity.index),  # a result folder holds none
        judged=verdict is not None,
        stress=storage.read_json(stress, None) if stress.is_file() else None,
        folder=folder,
        folds=read_folds(folder),
    )
    if verdict is not None:
        vars(result)["verdict"] = verdict if verdict.withheld else caveats.on(verdict)
    return result


def read_excess(folder: Path, env: Mapping[str, Any]) -> pd.DataFrame:
    """Read a result's excess returns, or compute them at the rates of `env` if it stores none."""
    if (folder / "excess_returns.csv").is_file():
        return read_by_time(folder / "excess_returns.csv")
    equity, weights = (read_by_time(folder / f"{name}.csv") for name in ("equity", "weights"))
    years = clock.years_between(pd.DatetimeIndex(equity.index))
    with storage.reading(folder / "excess_returns.csv"):
        cash, loan = ((1 + env.get(f"{name}_rate", 0.0)) ** years - 1 for name in ("cash", "loan"))
    return excess_returns(equity, _benchmarks(folder), weights, cash, loan)


def _benchmarks(folder: Path) -> pd.DataFrame:
    """Read the benchmarks, or use the equal-weight baseline if the result stores none."""
    if (folder / "benchmarks.csv").is_file():
        return read_by_time(folder / "benchmarks.csv")
    return read_by_time(folder / "equity.csv")["equal_weight"].to_frame(MONTHLY)


def _verdict(path: Path) -> Verdict | None:
    if not path.is_file():
        return None
    stored = storage.read_json(path, None, ["verdict", "sentence"])
    known = {each.name: stored[each.name] for each in fields(Verdict) if each.name in stored}
    return Verdict(**{k: tuple(v) if isinstance(v, list) else v for k, v in known.items()})  # type: ignore[arg-type]


def read_by_time(path: Path) -> pd.DataFrame:
    """Read one of a result's tables of numbers, which has a row for each time."""
    with storage.reading(path):
        if not (content := path.read_bytes()).endswith(b"\n"):
            raise ValueError("it ends within a row")
        table = pd.read_csv(io.BytesIO(content), index_col=0).astype(float)
        return table.set_axis(pd.to_datetime(table.index, format="ISO8601"))


def _orders(path: Path) -> pd.DataFrame:
    with storage.reading(path):
        table = pd.read_csv(path, dtype={"asset": "str", "reason": "str"}, na_filter=False)
        times = pd.to_datetime(table["time"], format="ISO8601")
        return table.assign(time=times, asset=table["asset"].map(_unescaped).astype("str"))


def _unescaped(name: str) -> str:
    return name[1:] if name.startswith(("'=", "'+", "'-", "'@", "'\t", "'\r", "'time")) else name
