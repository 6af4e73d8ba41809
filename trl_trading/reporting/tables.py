"""A result as formatted tables and sentences, for the terminal and the report alike."""

import math
from typing import Any

import pandas as pd

from trl_trading.data.quality import QualityIssue, coverage_issues, describe_bars
from trl_trading.envs.market import Market
from trl_trading.evaluation.comparison import Comparison
from trl_trading.evaluation.explanation import Explanation
from trl_trading.evaluation.result import AGENT, MARKET, Result
from trl_trading.options import counted
from trl_trading.stats.metrics import MIN_RETURNS, MIN_YEARS

MAIN_COLUMNS = {
    "total_return": ("Total return", "{:+z,.1%}"),
    "annual_return": ("Annual return", "{:+z,.1%}"),
    "volatility": ("Volatility", "{:.1%}"),
    "sharpe": ("Sharpe", "{:z.2f}"),
    "max_drawdown": ("Max drawdown", "{:.1%}"),
    "turnover": ("Turnover a year", "{:,.1f}"),
    "costs": ("Costs", "{:,.0f}"),
}
EXTRA_COLUMNS = {
    "sortino": ("Sortino", "{:z.2f}"),
    "calmar": ("Calmar", "{:z.2f}"),
    "alpha": ("Alpha", "{:+z,.1%}"),
    "beta": ("Beta", "{:z.2f}"),
    "exposure": ("Exposure", "{:.0%}"),
    "net_exposure": ("Net exposure", "{:z.0%}"),
    "round_trips": ("Round trips", "{:,.0f}"),
    "win_rate": ("Won", "{:.0%}"),
    "mean_profit": ("Mean profit", "{:+z,.0f}"),
    "profit_factor": ("Profit factor", "{:.2f}"),
    "mean_bars_held": ("Bars held", "{:,.0f}"),
}
LINES = {  # of the change in equity, each with its sign
    "price_gain": ("price moves", 1),
    "costs": ("trading costs", -1),
    "roll_costs": ("roll costs", -1),
    "interest": ("interest", 1),
    "borrow": ("borrow fees", 1),
    "funding": ("funding", 1),
}
BREAKDOWN_COLUMNS = {
    "bars": ("Bars", "{:,.0f}"),
    AGENT: ("Agent", "{:+z,.1%}"),
    MARKET: ("Buy-and-hold", "{:+z,.1%}"),
    "edge": ("Edge a year", "{:+z,.1%}"),
}
_ORDER_COLUMNS = {
    "quantity": ("Buy (+) or sell", "{:+z,.6g}"),
    "price": ("Last price", "{:,.6g}"),
    "cost": ("Estimated cost", "{:,.2f}"),
    "held": ("Held", "{:z,.6g}"),
    "weight": ("Weight", "{:z.1%}"),
    "target_weight": ("Target", "{:z.1%}"),
    "stop": ("Stop-loss", "{:.1%}"),
    "take": ("Take-profit", "{:.1%}"),
}
PERIOD_HEADINGS = {"valid": "Validation, on which the policy was chosen", "test": "Test"}
_YEARLY_RETURNS = ("annual_return", "alpha", "calmar")


def format_value(value: float | None, style: str) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    if abs(value) >= (1e4 if "%" in style else 1e9):
        return f"{value:.1e}x" if "%" in style else f"{value:.1e}"
    if style.endswith(".1%}") and 1e-6 <= abs(value) < 5e-4:  # else it would round to 0.0%
        return f"{100 * value:{'+' if '+' in style else ''}.1g}%"
    return style.format(value)


def columns_for(columns: dict[str, tuple[str, str]], years: float) -> dict[str, tuple[str, str]]:
    """Drop the annualised returns from `columns` if the period is under `MIN_YEARS`."""
    return {k: v for k, v in columns.items() if years >= MIN_YEARS or k not in _YEARLY_RETURNS}


def format_table(table: pd.DataFrame, columns: dict[str, tuple[str, str]]) -> pd.DataFrame:
    """Format numbers as text. `columns` has a heading and a format for each column to show."""
    cells = {
        head: [format_value(v, style) for v in table[name]]
        for name, (head, style) in columns.items()
    }
    return pd.DataFrame(cells, table.index)


def metrics_table(
    result: Result, columns: dict[str, tuple[str, str]] = MAIN_COLUMNS
) -> pd.DataFrame:
    table = result.metrics.reindex(columns=list(columns)).drop(copies_of_market(result))
    if stress := _stress_to_tell(result):
        table.loc["random (median)"] = pd.Series(stress["random"]["median"], dtype=float)
    return format_table(table, columns_for(columns, result.years))


def copies_of_market(result: Result) -> list[str]:
    """Name the baselines that only repeat buy-and-hold, because there is one asset."""
    names = result.equity.columns.intersection(
        ["equal_weight", "min_variance", "inverse_volatility"]
    )
    return list(names) if result.weights.shape[1] == 1 else []


def explanation_parts(found: Explanation, most: int = 12) -> list[str | pd.DataFrame]:
    """Return an explanation as sentences, each followed by its table of at most `most` rows."""
    period = {"train": "training", "valid": "validation"}.get(found.period, found.period)
    parts: list[str | pd.DataFrame] = [f"On the {period} period, {found.start} to {found.end}."]
    if len(found.importance):
        table = pd.DataFrame({"position": found.importance, "profit": found.profit_importance})
        columns = {
            "position": ("Change in weights", "{:.2%}"),
            "profit": ("Yearly return lost", "{:+z,.1%}"),
        }
        horizons: Any = found.correlations.columns
        columns |= {h: (f"Rank corr., {counted(h, 'bar')}", "{:+z.3f}") for h in horizons}
        parts.append(
            "Permutation importance: what changes when an input is shuffled. Beside it is the "
            "input's own rank correlation with the return over the next bars."
        )
        parts.append(format_table(table.join(found.correlations)[:most], columns))
    names = {"long": "Long", "short": "Short", "costs": "Costs", "net": "Net"}
    for name, table in {"asset": found.profits, **found.groups}.items():
        table = table[table.any(axis="columns")]
        table = table.assign(net=table["long"] + table["short"] - table["costs"])
        shown = table.loc[table["net"].abs().nlargest(most).index].sort_values(
            "net", ascending=False
        )
        if len(rest := table.drop(shown.index)):
            shown.loc[f"{len(rest)} others"] = rest.sum()
        shown = pd.concat([shown, table.sum().to_frame("all").T])
        parts.append(f"Profit by {name} and side, before financing:")
        parts.append(format_table(shown, {k: (v, "{:z,.0f}") for k, v in names.items()}))
    betas = ", ".join(f"{name} {beta:z.2f}" for name, beta in found.exposures.items())
    return [*parts, f"Betas to the benchmarks: {betas}."]


def breakdown_table(result: Result, parts: dict[str, dict[str, float | None]]) -> pd.DataFrame:
    """Format a breakdown from `stress.json`, such as the one by year."""
    table = pd.DataFrame.from_dict(parts, orient="index", dtype=float)
    table["edge"] = table["edge"].where(table["bars"] >= MIN_YEARS * result.bars_per_year)
    return format_table(
        table, {k: v for k, v in BREAKDOWN_COLUMNS.items() if table[k].notna().any()}
    )


def describe_period(result: Result) -> str:
    first, last = result.equity.index[[0, -1]].astype(str)
    if first == last:
        return f"One bar, {first}"
    return f"{first} to {last}, {len(result.equity):,} bars at {result.bars_per_year:,.0f} a year"


def result_sentences(result: Result) -> list[str]:
    """Summarise the metrics table in sentences, and count the cut, forced and unfilled orders."""
    total = result.metrics["total_return"]
    if result.trades.empty:
        said = ["The agent never traded."]
    else:
        lead = total[AGENT] - total[MARKET]
        outcome = "level with" if abs(lead) < 5e-5 else "ahead of" if lead > 0 else "behind"
        fills = counted(len(result.trades), "fill")
        said = [f"The agent ended {outcome} buy-and-hold, after {fills}."]
    if (stress := _stress_to_tell(result)) and stress["tracks_buy_and_hold"]:
        beta = format_value(result.metrics["beta"][AGENT], "{:.2f}")
        said.append(f"It is only buy-and-hold in disguise, at {beta} times the size.")
    cut = result.trades["reason"][result.trades["reason"] != "order"]
    for what, reasons in ("Cut or forced", cut), ("Not filled", result.unfilled["reason"]):
        if len(reasons):
            counts = ", ".join(f"{n:,} {why}" for why, n in reasons.value_counts().items())
            said.append(f"{what}: {counts}.")
    return said


def cost_sentences(result: Result) -> list[str]:
    """State the costs in force, and how the agent's change in equity adds up."""
    own, equity = result.metrics.T[AGENT], result.equity[AGENT]
    if equity.nunique() == 1 or pd.isna(own.get("price_gain")):
        return [result.terms]
    lines = [
        f"{name} {sign * own[key]:+z,.0f}"
        for key, (name, sign) in LINES.items()
        if own[key] or key in ("price_gain", "costs")
    ]
    change, gross = equity.iloc[-1] - equity.iloc[0], format_value(own["gross_return"], "{:+z,.1%}")
    return [
        result.terms,
        f"Equity changed by {change:+z,.0f}: {', '.join(lines)}. Before all costs and financing, "
        f"the return was {gross}.",
    ]


def stress_sentences(result: Result) -> list[str]:
    if not (stress := _stress_to_tell(result)):
        return []
    edge, random = result.metrics["alpha"][AGENT], stress["random"]
    scale, unit = (result.years, "in all") if result.is_short else (1, "a year")
    now, late = (
        format_value(v and v * scale, "{:+z,.1%}") for v in (edge, stress["edge_one_bar_later"])
    )
    said = [
        f"Its Sharpe ratio beats {random['beaten']} of {random['count']} random policies with "
        "about its turnover and exposure.",
        f"Filled one bar later, the edge goes from {now} to {late} {unit}.",
    ]
    if random["median"]["turnover"] < 0.75 * result.metrics["turnover"][AGENT]:
        said = [
            "Many of its trades open and close within a bar, which the random and the late "
            "accounts cannot copy, so their figures are no fair match."
        ]
    if result.verdict.exposures:
        said.insert(0, "These stress figures are against buy-and-hold alone.")
    if stress["extra_fee"] is None:
        return [*said, "There is no edge for higher fees or impact to take away."]
    if (fee := stress["break_even_fee"]) is None:
        said.append(f"The edge vanishes if fees rise by {stress['extra_fee']:.2g}.")
    else:
        said.append(f"The edge vanishes at a fee of {fee:.3g}.")
    if (capital := stress["break_even_capital"]) is None:
        return [*said, "The capital at which impact would eat it is unknown: that needs volume."]
    return [*said, f"Impact would eat it at a capital of about {float(f'{capital:.2g}'):,.0f}."]


def _stress_to_tell(result: Result) -> dict[str, Any] | None:
    """Return the stress figures, or None if there were no trades or too few returns."""
    return None if result.trades.empty or len(result.excess) < MIN_RETURNS else result.stress


def ranking_table(found: Comparison) -> pd.DataFrame:
    table = found.runs.groupby("config", sort=False)["sharpe"].agg(["count", "mean", "min", "max"])
    names = {"mean": "Mean", "min": "Least", "max": "Most"}
    styles = {name: (heading, "{:z.2f}") for name, heading in names.items()}
    return format_table(table, {"count": ("Seeds", "{:.0f}"), **styles})


def search_sentences(found: Comparison) -> list[str]:
    def chance(value: float | None) -> str:
        return format_value(value, "{:.2f}")

    return [
        f"The best run of the pick has a validation Sharpe ratio of {found.runs['sharpe'][0]:.2f}; "
        f"the best of {found.trials} by luck alone would have about {found.best_by_luck:.2f}.",
        f"Deflated Sharpe ratio (the chance that it is really above that): "
        f"{chance(found.deflated_sharpe)}.",
        "Hansen's p-value (how often luck gives some run such an edge): "
        f"{chance(found.spa_p_value)}.",
        f"Probability of overfitting (that the best on half of the validation period is below the "
        f"median on the rest): {chance(found.pbo)}.",
    ]


def seeds_table(found: Comparison) -> pd.DataFrame:
    """Format the test metrics of the best config's seeds, beside the baselines."""
    table = found.test_metrics
    columns = columns_for(MAIN_COLUMNS | {"alpha": EXTRA_COLUMNS["alpha"]}, table["years"].iloc[0])
    return format_table(table, columns).assign(Verdict=table["verdict"]).fillna("")


def orders_table(orders: pd.DataFrame) -> pd.DataFrame:
    """Format the rows of `orders.csv` for the assets that are traded, held or wanted."""
    table = orders.set_index("asset")
    table = table[(table[["quantity", "held", "target_weight"]] != 0).any(axis="columns")]
    shown = format_table(table, {k: v for k, v in _ORDER_COLUMNS.items() if k in table})
    return shown.assign(Note=table["reason"].replace("order", ""))


def describe_market(market: Market) -> str:
    """Describe the bars' span, and the assets that lack some bars."""
    bars = market.bars
    revived = [asset for asset, flag in zip(bars.assets, market.revived, strict=True) if flag]
    title = "Closed out in gaps longer than env.delist_after, but trading again"
    issues = (*coverage_issues(bars), QualityIssue(title, revived))
    return "\n".join([f"Data: {describe_bars(bars)}.", *(str(i) for i in issues if i.cases)])


def folds_table(table: pd.DataFrame) -> pd.DataFrame:
    sharpes = [name for name in table.columns if name.startswith("valid_sharpe_")]
    styles = {c: (c.replace("valid_sharpe_", "Validation Sharpe, "), "{:.2f}") for c in sharpes}
    styles |= {f"return_{name}": BREAKDOWN_COLUMNS[name] for name in ("agent", "buy_and_hold")}
    words = pd.DataFrame(
        {"Trades from": table["test_start"].fillna("next"), "Chosen": table["chosen"]}
    )
    return words.join(format_table(table, styles))
