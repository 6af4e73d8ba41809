"""Reading a result folder back."""

import os
from dataclasses import fields
from pathlib import Path

import pandas as pd

from trl_trading import storage
from trl_trading.artifacts.run import saved_config
from trl_trading.errors import UserError
from trl_trading.evaluation.result import AGENT, MARKET, Result, excess_returns
from trl_trading.stats.metrics import MONTHLY
from trl_trading.stats.verdict import Caveats, Verdict


def load_result(path: str | os.PathLike[str]) -> Result:
    """Load a result folder, or the test result of a run. Its verdict is the stored one."""
    folder = Path(path).expanduser()
    if not (folder / "equity.csv").is_file():
        folder = folder / "test"
    if not (folder / "equity.csv").is_file():
        raise UserError(f"There is no result at {path}. Give a folder that holds equity.csv.")
    equity, weights = (_by_time(folder / f"{name}.csv") for name in ("equity", "weights"))
    benchmarks = equity[["equal_weight"]].set_axis([MONTHLY], axis="columns")
    if (folder / "benchmarks.csv").is_file():
        benchmarks = _by_time(folder / "benchmarks.csv")
    figures = storage.read_json(folder / "metrics.json", None, ["bars_per_year", AGENT, MARKET])
    bars_per_year, verdict = float(figures.pop("bars_per_year")), _verdict(folder / "verdict.json")
    homes = [each for each in (folder, folder.parent) if (each / "config.yaml").is_file()]
    terms = saved_config(homes[0]).env if homes else {}
    rates = (terms.get(name, 0.0) for name in ("cash_rate", "loan_rate"))
    doubts = {each.name: getattr(verdict, each.name) for each in fields(Caveats) if verdict}
    stress = folder / "stress.json"
    result = Result(
        equity=equity,
        trades=_orders(folder / "trades.csv"),
        unfilled=_orders(folder / "unfilled.csv"),
        weights=weights.rename(columns=_unescaped),
        metrics=pd.DataFrame.from_dict(figures, orient="index", dtype=float),
        bars_per_year=bars_per_year,
        benchmarks=benchmarks,
        excess=excess_returns(equity, benchmarks, weights, *rates),
        caveats=Caveats(**doubts),
        prices=pd.DataFrame(index=equity.index),  # a result folder holds none
        judged=verdict is not None,
        stress=storage.read_json(stress, None) if stress.is_file() else None,
        folder=folder,
    )
    if verdict is not None:
        vars(result)["verdict"] = verdict
    return result


def _verdict(path: Path) -> Verdict | None:
    if not path.is_file():
        return None
    stored = storage.read_json(path, None, ["verdict", "sentence"])
    known = {each.name: stored[each.name] for each in fields(Verdict) if each.name in stored}
    return Verdict(**{k: tuple(v) if isinstance(v, list) else v for k, v in known.items()})  # type: ignore[arg-type]


def _by_time(path: Path) -> pd.DataFrame:
    with storage.reading(path):
        table = pd.read_csv(path, index_col=0).astype(float)
        return table.set_axis(pd.to_datetime(table.index, format="ISO8601"))


def _orders(path: Path) -> pd.DataFrame:
    with storage.reading(path):
        table = pd.read_csv(path, dtype={"asset": "str", "reason": "str"}, na_filter=False)
        times = pd.to_datetime(table["time"], format="ISO8601")
        return table.assign(time=times, asset=table["asset"].map(_unescaped).astype("str"))


def _unescaped(name: str) -> str:
    return name[1:] if name.startswith(("'=", "'+", "'-", "'@", "'\t", "'\r", "'time")) else name
