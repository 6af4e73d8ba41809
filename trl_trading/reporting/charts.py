"""The charts that do not lie on a report's timeline, as plain Plotly figures."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle
from textwrap import wrap
from typing import Any

import numpy as np
import pandas as pd
from plotly.colors import hex_to_rgb, qualitative

from trl_trading.data import clock
from trl_trading.reporting.blocks import Block, Chart, Text

_BLUE, _GREY = "#1f5fbf", "#7a7f87"
_OVERVIEW_POINTS = 1000
_CURVE_POINTS = 4000  # of all learning curves together
_RANKED_CONFIGS = 30
_LABEL_WIDTH = 26


def trials(runs: pd.DataFrame) -> list[Block]:
    """Plot the validation Sharpe ratio of each run, in a row for each config."""
    shown = runs[runs["rank"] <= _RANKED_CONFIGS]
    configs = shown.drop_duplicates("rank")
    labels = [_wrapped(each) for each in configs["config"]]
    points = {
        "x": _numbers(shown["sharpe"]),
        "y": shown["rank"].tolist(),
        "text": [escape(each) for each in shown["run"]],
        "mode": "markers",
        "marker": {"color": _BLUE, "size": 8},
        "hovertemplate": "%{text}: %{x:.2f}<extra></extra>",
    }
    lines = max(2, *(label.count("<br>") + 1 for label in labels))
    layout = {
        "height": 70 + 16 * lines * len(configs),
        "xaxis": {"title": {"text": "Validation Sharpe ratio"}},
        "yaxis": {
            "tickvals": configs["rank"].tolist(),
            "ticktext": labels,
            "range": [len(configs) + 0.5, 0.5],
        },
    }
    chart = Chart("The validation Sharpe ratio of each run", [points], layout)
    if len(shown) == len(runs):
        return [chart]
    return [
        chart,
        Text([f"The chart has the best {len(configs)} of {runs['rank'].max()} configs."]),
    ]


def equity(accounts: pd.DataFrame) -> Chart:
    """Plot an account and its benchmark, small enough for the top of a page."""
    rows = np.unique(np.linspace(0, len(accounts) - 1, _OVERVIEW_POINTS).round().astype(int))
    shown = accounts.iloc[rows]
    times = list(map(clock.label, shown.index))
    data = [
        {"x": times, "y": _numbers(values), "name": escape(str(name).replace("_", "-"))}
        | {"mode": "lines", "line": {"color": colour, "width": 1.8}}
        for (name, values), colour in zip(shown.items(), (_BLUE, _GREY), strict=True)
    ]
    low, high = shown.to_numpy().min(), shown.to_numpy().max()
    axis = {"title": {"text": "Equity"}, "type": "log" if 0 < 20 * low < high else "linear"}
    layout = {"height": 240, "showlegend": True, "hovermode": "x unified", "yaxis": axis}
    return Chart("Equity, beside buy-and-hold", data, layout)


def responses(curves: Mapping[str, pd.DataFrame]) -> list[Block]:
    """Plot the mean weight against each input, in a grid of two columns."""
    data, rows = [], -(-len(curves) // 2)
    grid = {"rows": rows, "columns": min(len(curves), 2), "pattern": "independent"}
    layout: dict[str, Any] = {"grid": grid | {"ygap": 0.4, "xgap": 0.3}, "height": 200 * rows}
    for index, (name, curve) in enumerate(curves.items()):
        axis = "" if index == 0 else index + 1
        points = {"x": _numbers(curve["value"]), "y": _numbers(curve["weight"])}
        style = {"line": {"color": _BLUE}, "name": escape(name)}
        data.append(points | style | {"xaxis": f"x{axis}", "yaxis": f"y{axis}"})
        layout[f"xaxis{axis}"] = {"title": {"text": escape(name)}}
        layout[f"yaxis{axis}"] = {"tickformat": ".2~%"}
    caption = "Partial dependence: the mean weight at each value of the main inputs."
    return [Text([caption]), Chart(caption, data, layout)]


def learning(curves: Sequence[pd.DataFrame], kept_at: int | None = None) -> list[Block]:
    """Plot one run's learning curve, or overlay several. A single point is not drawn."""
    names = {"train_reward": "training, while exploring", "valid_reward": "validation"}
    data: list[dict[str, Any]] = []
    stride = sum(map(len, curves)) // _CURVE_POINTS + 1
    for (column, name), colour in zip(names.items(), (_GREY, _BLUE), strict=True):
        for rank, whole in enumerate(each for each in curves if column in each):
            curve = whole.dropna(subset=column)[::stride]
            style = {"name": name, "legendgroup": name, "showlegend": not rank}
            data.append(
                {
                    "x": _numbers(curve["frames"]),
                    "y": _numbers(curve[column]),
                    "mode": "lines" if len(curve) > 1 else "markers",
                    "line": {"color": colour, "width": 2 if len(curves) == 1 else 1},
                    **style,
                }
            )
    if not any(len(each["x"]) > 1 for each in data):
        return []
    layout: dict[str, Any] = {
        "showlegend": True,
        "xaxis": {"title": {"text": "Frames"}},
        "yaxis": {"title": {"text": "Mean reward of a step"}},
    }
    if kept_at is not None:
        line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": kept_at, "x1": kept_at}
        style = {"line": {"dash": "dot", "width": 1.5}, "name": "best policy", "showlegend": True}
        layout["shapes"] = [line | style]
    thinned = [Text([f"The chart has one in {stride} validations."])] if stride > 1 else []
    return [Chart("Learning curve", data, layout), *thinned]


def overlaid(curves: pd.DataFrame) -> list[Block]:
    """Plot each config's mean validation reward, in a band from its worst seed to its best."""
    data: list[dict[str, Any]] = []
    if "valid_reward" not in curves:
        return []
    known = curves.dropna(subset="valid_reward").groupby("config", sort=True)
    for (config, runs), colour in zip(known, cycle(qualitative.D3), strict=False):
        band = runs.groupby("frames")["valid_reward"].agg(["min", "max", "mean"]).reset_index()
        shared = {
            "x": _numbers(band["frames"]),
            "legendgroup": escape(str(config)),
            "mode": "lines",
        }
        edge = shared | {"line": {"width": 0}, "showlegend": False, "hoverinfo": "skip"}
        data.append(edge | {"y": _numbers(band["min"])})
        data.append(
            edge
            | {
                "y": _numbers(band["max"]),
                "fill": "tonexty",
                "fillcolor": f"rgba{(*hex_to_rgb(colour), 0.15)}",
            }
        )
        line = {
            "name": escape(str(config)),
            "line": {"color": colour},
            "mode": "lines+markers",
            "marker": {"size": 4},
        }
        data.append(shared | line | {"y": _numbers(band["mean"])})
    titles = {"xaxis": "Frames", "yaxis": "Mean reward of a step"}
    layout = {"showlegend": True} | {axis: {"title": {"text": t}} for axis, t in titles.items()}
    caption = "Learning curves on validation: the mean of the seeds, and their range."
    return [Text([caption]), Chart(caption, data, layout)]


def _wrapped(label: str) -> str:
    return "<br>".join(map(escape, wrap(label, _LABEL_WIDTH, max_lines=4, placeholder=" ...")))


def _numbers(values: pd.Series) -> list[float | None]:
    return [float(f"{each:.7g}") if np.isfinite(each) else None for each in values.astype(float)]
