"""The report's charts. Each keeps a bounded number of points, however long the data."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import pairwise

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import qualitative

from trl_trading import stats

_POINTS = 700
_NAMED_ASSETS = 9
_STRATEGY_COLOURS = (
    "#1f5fbf",
    "#7a7f87",
    "#d9902f",
    "#3d9970",
    "#a64d9f",
    "#3aa6b9",
    "#b5524a",
    "#222",
)


def equity(accounts: Sequence[pd.DataFrame], periods: Mapping[str, pd.Timestamp]) -> go.Figure:
    """Plot consecutive equity curves. `periods` maps each period's name to its start."""
    curves = pd.concat(accounts)
    low, high = np.nanmin(curves), np.nanmax(curves)
    figure = _lines(accounts, "Account value")
    edges = [*periods.values(), curves.index[-1]]
    place = {"yref": "paper", "y": 1, "yanchor": "top", "xanchor": "left", "showarrow": False}
    shade = {
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "fillcolor": "rgba(136,136,136,0.07)",
        "line_width": 0,
    }
    figure.update_layout(
        shapes=[
            shade | {"x0": a, "x1": b, "layer": "below"} for a, b in list(pairwise(edges))[::2]
        ],
        annotations=[place | {"x": x, "text": name} for name, x in periods.items()][
            :: len(periods) // 12 + 1
        ],
        height=380,
    )
    return figure.update_yaxes(type="log") if low > 0 and high > 20 * low else figure


def seeds(curves: pd.DataFrame, markets: pd.DataFrame) -> go.Figure:
    figure = equity([pd.concat([curves.mean(axis="columns").rename("mean"), markets], axis=1)], {})
    for rank, (_, curve) in enumerate(curves.iloc[:, :20].items()):
        curve, line = _extremes(curve), {"color": "rgba(31,95,191,0.33)", "width": 1}
        style = {"name": "each seed", "legendgroup": "seeds", "showlegend": not rank, "line": line}
        figure.add_scatter(x=curve.index, y=curve, mode="lines", hoverinfo="skip", **style)
    return figure


def trials(table: pd.DataFrame) -> go.Figure:
    """Plot the validation Sharpe ratio of each run, by its `rank` among the configs."""
    figure = _figure("Validation Sharpe ratio")
    labels = table["run"].map(escape)
    figure.add_scatter(x=table["rank"], y=table["sharpe"], text=labels, mode="markers", name="run")
    configs = table["rank"].max()
    return figure.update_layout(showlegend=False, hovermode="closest").update_xaxes(
        title="Config, by rank", dtick=max(configs // 15, 1), range=[0.5, configs + 0.5]
    )


def trades(prices: pd.DataFrame, fills: pd.DataFrame) -> go.Figure:
    """Plot the largest fills of the most traded assets, one asset at a time."""
    fills = fills.assign(value=(fills["quantity"] * fills["price"]).abs())
    assets = fills.groupby("asset")["value"].sum().nlargest(_NAMED_ASSETS).index
    figure = _figure("Price").update_layout(hovermode="closest")
    for asset in assets:
        curve, shown = _extremes(prices[asset].dropna()), asset == assets[0]
        line = {"color": _STRATEGY_COLOURS[1], "width": 1.2}
        figure.add_scatter(x=curve.index, y=curve, name=escape(asset), line=line, visible=shown)
        own = fills[fills["asset"] == asset].nlargest(_POINTS // 2, "value")
        for name, sign, mark, colour in (
            ("buy", 1, "up", "#1a8754"),
            ("sell", -1, "down", "#c0392b"),
        ):
            side = own[sign * own["quantity"] > 0]
            size = (4 + 7 * np.sqrt(side["value"] / own["value"].max())).round(1)
            marker = {"symbol": f"triangle-{mark}", "color": colour, "size": size, "line_width": 0}
            style = {"name": name, "mode": "markers", "marker": marker, "visible": shown}
            figure.add_scatter(x=side["time"], y=side["price"], **style)
    buttons = [
        {
            "label": escape(a),
            "method": "restyle",
            "args": ["visible", (assets == a).repeat(3).tolist()],
        }
        for a in assets
    ]
    menu = {"buttons": buttons, "x": 1, "xanchor": "right", "y": 1.02, "yanchor": "bottom"}
    return figure.update_layout(updatemenus=[menu] if len(assets) > 1 else [])


def costs(fills: pd.DataFrame) -> go.Figure:
    paid = fills.groupby("time")["cost"].sum().cumsum().to_frame("costs")
    return _lines([paid], "Costs so far").update_layout(showlegend=False)


def drawdown(curves: pd.DataFrame) -> go.Figure:
    falls = curves.apply(lambda curve: -stats.drawdown(curve.to_numpy()))
    return _lines([falls], "Drawdown").update_yaxes(tickformat=".1~%")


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


def responses(curves: Mapping[str, pd.DataFrame]) -> go.Figure:
    """Plot the mean weight against each input, side by side."""
    figure, width = _figure("Mean weight"), 1 / len(curves)
    for index, (name, curve) in enumerate(curves.items()):
        axis, line = "" if index == 0 else index + 1, {"color": _STRATEGY_COLOURS[0]}
        figure.add_scatter(
            x=curve["value"], y=curve["weight"], xaxis=f"x{axis}", name=escape(name), line=line
        )
        domain = [index * width, (index + 0.88) * width]
        figure.update_layout({f"xaxis{axis}": {"domain": domain, "title": escape(name)}})
    return figure.update_layout(showlegend=False, hovermode="closest").update_yaxes(
        tickformat=".2~%"
    )


def learning(curves: Sequence[pd.DataFrame], kept_at: int | None = None) -> go.Figure:
    """Plot one run's learning curve, or overlay those of several runs."""
    figure = _figure("Mean reward of a step")
    names = {"train_reward": "training, while exploring", "valid_reward": "validation"}
    for (column, name), colour in zip(names.items(), _STRATEGY_COLOURS[1::-1], strict=True):
        for rank, curve in enumerate(each for each in curves if column in each):
            curve = curve.iloc[:: len(curve) * len(curves) // (10 * _POINTS) + 1]
            line = {"color": colour, "width": 2 if len(curves) == 1 else 1}
            style = {"name": name, "legendgroup": name, "showlegend": not rank, "line": line}
            mode = "lines" if len(curve) > 1 else "markers"
            figure.add_scatter(x=curve["frames"], y=curve[column], mode=mode, **style)
    if kept_at is not None:
        figure.add_vline(kept_at, line_dash="dot", annotation_text="kept")
    return figure.update_layout(hovermode="closest").update_xaxes(title="Frames")


def _lines(parts: Sequence[pd.DataFrame], title: str) -> go.Figure:
    figure = _figure(title)
    for rank, name in enumerate(parts[-1]):
        pieces = [_extremes(part[name]) for part in parts if name in part]
        curve = pd.concat([each for piece in pieces for each in (piece, piece.tail(1) * np.nan)])
        line = {"color": _STRATEGY_COLOURS[rank % 8], "width": (2.2, 1.6, 0.9)[min(rank, 2)]}
        figure.add_scatter(
            x=curve.index, y=curve, name=escape(str(name)), line=line, mode="lines", zorder=-rank
        )
    return figure


def _extremes(curve: pd.Series) -> pd.Series:
    """Downsample a curve to its ends, and the highest and lowest point of each bucket."""
    values = curve.reset_index(drop=True)
    stretches = values.groupby(np.arange(len(curve)) * _POINTS // len(curve))
    return curve.iloc[np.unique([0, len(curve) - 1, *stretches.idxmin(), *stretches.idxmax()])]


def _figure(title: str) -> go.Figure:
    return go.Figure(
        layout={
            "template": "none",  # `Report.chart` adds the theme, which Plotly is slow to check
            "height": 320,
            "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
            "yaxis_title": title,
            "hovermode": "x unified",
            "showlegend": True,
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        }
    )
