"""Result folders: writing one with its report, and reading one back."""

import io
import os
import shlex
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import OmegaConf

from trl_trading.errors import DamagedFile, UserError
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.experiment import migrations
from trl_trading.experiment.config import INVOCATION, Config, literal
from trl_trading.experiment.run_folder import library_versions, read_folds, saved_config
from trl_trading.reporting.blocks import Block, Code, Section, Text
from trl_trading.reporting.report import Report
from trl_trading.stats.verdict import Caveats, Verdict
from trl_trading.utils import storage


def load_result(path: str | os.PathLike[str]) -> Result:
    """Load a result folder, or the test result of a run. Its figures are the stored ones."""
    folder = Path(path).expanduser()
    if not (folder / "equity.csv").is_file():
        folder = folder / "test"
    if not (folder / "equity.csv").is_file():
        raise UserError(f"There is no result at {path}. Give a folder that holds equity.csv.")
    tables, verdict = read_result_tables(folder), read_verdict(folder)
    equity, stress = tables["equity"], folder / "stress.json"
    figures = storage.read_json(folder / "metrics.json", ["bars_per_year", AGENT, MARKET])
    bars_per_year, caveats = float(figures.pop("bars_per_year")), Caveats.of(verdict)
    result = Result(
        equity=equity,
        trades=_orders(folder / "trades.csv"),
        unfilled=_orders(folder / "unfilled.csv"),
        weights=tables["weights"].rename(columns=_unescaped),
        metrics=pd.DataFrame.from_dict(figures, orient="index", dtype=float),
        bars_per_year=bars_per_year,
        benchmarks=tables["benchmarks"],
        excess=tables["excess_returns"],
        cost_summary=read_costs(folder),
        caveats=caveats,
        prices=pd.DataFrame(index=equity.index),  # a result folder holds none
        with_verdict=verdict is not None,
        stress=storage.read_json(stress) if stress.is_file() else None,
        folder=folder,
        folds=read_folds(folder),
    )
    if verdict is not None:
        vars(result)["verdict"] = verdict if verdict.withheld else caveats.on(verdict)
    return result


def read_result_tables(folder: Path) -> dict[str, pd.DataFrame]:
    """Read a result's tables by time, by name. One that lacks its last rows is refused."""
    names = ("equity", "weights", "benchmarks", "excess_returns")
    files = {name: folder / f"{name}.csv" for name in names}
    tables = {n: read_by_time(f) for n, f in files.items() if n in names[:2] or f.is_file()}
    lengths = {name: len(table) + (name == "excess_returns") for name, table in tables.items()}
    if short := [name for name in lengths if lengths[name] < max(lengths.values())]:
        raise DamagedFile(files[short[0]], "it lacks its last rows")
    homes = [home for home in (folder, folder.parent) if (home / "config.yaml").is_file()]
    is_whole = len(tables) == len(names)
    return migrations.result(
        folder, tables, {} if is_whole or not homes else saved_config(homes[0]).env
    )


def read_verdict(folder: Path) -> Verdict | None:
    if not (path := folder / "verdict.json").is_file():
        return None
    stored = migrations.verdict(storage.read_json(path, ["verdict", "sentence"]))
    known = {each.name: stored[each.name] for each in fields(Verdict) if each.name in stored}
    return Verdict(**{k: tuple(v) if isinstance(v, list) else v for k, v in known.items()})  # type: ignore[arg-type]


def read_costs(folder: Path) -> str:
    file = folder / "costs.txt"
    return file.read_text(encoding="utf-8").strip() if file.is_file() else ""


def write_result(
    result: Result, folder: Path, config: Config, report: Report, own: Sequence[str] = ()
) -> None:
    """Write the result and its report, atomically, replacing only the `own` files."""
    with storage.staging(folder, own) as stage:
        result.write(stage)
        report.write(stage / "report.html", provenance(config, None))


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


def provenance(
    config: Config, data_hash: str | None, command: str | None = None, **settings: Any
) -> Section:
    """Describe how to reproduce a result.

    Args:
        command: the command that repeats the run in `config.out` from that folder's config. It is
            shown if no `invoked_as` names one.
        settings: the command's own keys.
    """
    words = INVOCATION.get() or (command and [command, "--config", str(config.out)])
    how: Block = Text(["This result was made by a Python program. Run that program again."])
    if words:
        caption = "Run this command in the same working folder, with the same files:"
        how = Code(caption, shlex.join(["trl-trading", *words]))
    facts = library_versions() | ({"data (SHA-256)": data_hash} if data_hash else {})
    versions = "\n".join(f"{name}: {value}" for name, value in facts.items())
    text = OmegaConf.to_yaml(literal(vars(config) | {"out": None} | settings))
    caption = f"Config, which the option --config of {command} loads" if command else "Config"
    details = [
        how,
        Code("Versions and data", versions, True),
        Code(caption, text, True, "config.yaml"),
    ]
    return Section("To reproduce it", details=details)
