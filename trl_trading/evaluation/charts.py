"""The report's pictures. Each keeps a bounded number of points, however long the data."""

from html import escape

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative

from trl_trading import stats

_POINTS = 1500
_NAMED_ASSETS = 9
_STRATEGY_COLOURS = ("#1f5fbf", "#7a7f87", "#d9902f", "#3d9970", "#a64d9f")


def equity(curves: pd.DataFrame) -> go.Figure:
    low, high = curves.to_numpy().min(), curves.to_numpy().max()
    figure = _lines(curves, "Account value")
    return figure.update_yaxes(type="log") if low > 0 and high > 20 * low else figure


def drawdown(curves: pd.DataFrame) -> go.Figure:
    falls = curves.apply(lambda curve: -stats.drawdown(curve.to_numpy()))
    return _lines(falls, "Drawdown").update_yaxes(tickformat=".1~%")


def weights(held: pd.DataFrame) -> go.Figure:
    order = held.abs().mean().sort_values(ascending=False).index
    groups = {escape(asset): held[[asset]] for asset in order[:_NAMED_ASSETS]}
    if len(rest := order[_NAMED_ASSETS:]):
        groups[f"{len(rest)} others"] = held[rest]
    bucket = np.arange(len(held)) * min(_POINTS, len(held)) // len(held)
    times = held.index[np.unique(bucket, return_index=True)[1]]
    figure = _figure("Weights")
    for (name, columns), colour in zip(groups.items(), qualitative.T10, strict=False):
        sides = {"long": columns.clip(lower=0), "short": columns.clip(upper=0)}
        for side, values in sides.items():
            if side == "long" or values.to_numpy().any():
                figure.add_scatter(
                    x=times,
                    y=values.sum(axis="columns").groupby(bucket).mean(),
                    name=name,
                    legendgroup=name,
                    showlegend=side == "long",
                    stackgroup=side,
                    line={"width": 0, "color": colour},
                    fillcolor=colour,
                )
    return figure.update_yaxes(tickformat=".1~%")


def learning(curve: pd.DataFrame, kept_at: int | None) -> go.Figure:
    figure = _figure("Mean reward of a step")
    names = {"train_reward": "training, while exploring", "valid_reward": "validation"}
    for (column, name), colour in zip(names.items(), _STRATEGY_COLOURS[1::-1], strict=True):
        if column in curve:
            figure.add_scatter(x=curve["frames"], y=curve[column], name=name, line_color=colour)
    if kept_at is not None:
        figure.add_vline(kept_at, line_dash="dot", annotation_text="kept")
    return figure.update_xaxes(title="Frames")


def _lines(curves: pd.DataFrame, title: str) -> go.Figure:
    figure = _figure(title)
    for rank, (name, curve) in enumerate(curves.items()):
        curve = _extremes(curve)
        line = {"color": _STRATEGY_COLOURS[rank % 5], "width": 1.3 if rank else 2}
        figure.add_scatter(x=curve.index, y=curve, name=name, line=line, mode="lines", zorder=-rank)
    return figure


def _extremes(curve: pd.Series) -> pd.Series:
    """The ends of the curve, and its highest and lowest point in each of many stretches."""
    values = curve.reset_index(drop=True)
    stretches = values.groupby(np.arange(len(curve)) * _POINTS // len(curve))
    return curve.iloc[np.unique([0, len(curve) - 1, *stretches.idxmin(), *stretches.idxmax()])]


def _figure(title: str) -> go.Figure:
    return go.Figure(
        layout={
            "template": "plotly_white",
            "height": 320,
            "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
            "yaxis_title": title,
            "hovermode": "x unified",
            "showlegend": True,
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        }
    )
