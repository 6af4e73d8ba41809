"""A sweep's table: configs by markets, with intervals over the seeds."""

from typing import Any

import pandas as pd

from trl_trading.stats import seeds

_LABELS = ["market", "config"]


def sweep_table(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the content of `table.csv`, with a row for each market and config.

    Args:
        runs: the `market`, `config`, `seed` and figures of each run, and whether it is `chosen`.
            A run whose test is not to be shown has no test figures.
        metric: the one by which configs were chosen, and in which they are compared.
    """
    tested, rows = (
        list(runs.filter(regex="^test_(?!episodes|orders)").dropna(axis="columns", how="all")),
        [],
    )
    for (market, config), own in runs.set_index("seed").groupby(_LABELS, sort=False):
        row: dict[Any, Any] = {
            "market": market,
            "config": config,
            "seeds": len(own),
            "chosen": own["chosen"].all(),
        }
        row[f"valid_{metric}"] = own[f"valid_{metric}"].mean()
        for name in tested:
            low, high = seeds.mean_interval(own[name])
            row |= {name: own[name].mean(), f"{name}_low": low, f"{name}_high": high}
        if (name := f"test_{metric}") in tested and not row["chosen"] and own[name].count():
            best = runs[(runs["market"] == market) & runs["chosen"]].set_index("seed")
            row |= seeds.difference(own[name], best[name])
        rows.append(row)
    table = pd.DataFrame(rows)
    table = table.reindex(columns=[*dict.fromkeys([*table, "difference", "p_value"])])
    return table.assign(p_value=seeds.holm(table["p_value"]))


def across_markets(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the interquartile mean of each config that has test figures on every market.

    Sharpe ratios share a scale. Other figures are scaled on each market, from 0 for its worst run
    to 1 for its best.
    """
    if (name := f"test_{metric}") not in runs:
        return pd.DataFrame()
    runs = runs.dropna(subset=name)
    if metric != "sharpe":
        low, high = (runs.groupby("market")[name].transform(end) for end in ("min", "max"))
        runs = runs.assign(**{name: ((runs[name] - low) / (high - low)).fillna(1.0)})
    rows = {
        config: seeds.interquartile_mean(
            [each[name].to_numpy() for _, each in own.groupby("market")]
        )
        for config, own in runs.groupby("config", sort=False)
        if own["market"].nunique() == runs["market"].nunique()
    }
    return pd.DataFrame.from_dict(rows, orient="index")
