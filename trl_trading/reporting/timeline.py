"""The data behind a page's timeline, thinned to a fixed size. `static/timeline.js` draws it.

Thinning keeps whole bars and whole fills, so every value on the page is one that occurred.
"""

from base64 import b64encode
from typing import Any

import numpy as np
import pandas as pd

from trl_trading import stats
from trl_trading.data import clock
from trl_trading.reporting.blocks import Timeline

# Plotly takes about 5 MB of the page. In base64, these take up to 2.2 MB and 2.3 MB.
_MAX_VALUES = 400_000  # of 4 bytes each
_MAX_FILLS = 60_000  # of 20 to 28 bytes each
_MAX_BARS = 20_000  # more would make the charts slow
_MAX_ASSETS = 60
_MAX_SEEDS = 20
_MAX_BREAKS = 400  # Plotly's time for each point grows with the gaps that an axis skips


def timeline_data(timeline: Timeline) -> tuple[dict[str, Any], list[str]]:
    """Return the timeline as JSON data, and sentences that say what was left out of it."""
    equity, notes = timeline.equity, []
    times = pd.DatetimeIndex(equity.index)
    seeds = timeline.seeds.iloc[:, :_MAX_SEEDS]
    if seeds.shape[1] < timeline.seeds.shape[1]:
        notes.append(f"The chart has {_MAX_SEEDS} of the {timeline.seeds.shape[1]} seeds.")
    assets, used = _largest_assets(timeline)
    if len(assets) < used:
        notes.append(
            f"The charts name the {len(assets)} assets with the largest mean weights, of {used:,}. "
            "Exposure, costs and the table of fills cover all assets."
        )
    falls = equity.iloc[:, :2].apply(lambda curve: -stats.drawdown(curve.to_numpy()))
    columns = equity.shape[1] + seeds.shape[1] + 3 * len(assets) + 8
    rows = _kept_rows(falls.iloc[:, 0], equity, min(_MAX_VALUES // columns, _MAX_BARS))
    if len(rows) < len(times):
        notes.append(
            f"The charts have {len(rows):,} of the {len(times):,} bars, including each stretch's "
            "highest and lowest equity. Every value is that bar's own. equity.csv and weights.csv "
            "have every bar."
        )

    def series(table: pd.DataFrame) -> list[list[str]]:
        return [[str(name), _packed(each.to_numpy()[rows])] for name, each in table.items()]

    data: dict[str, Any] = {
        "times": _packed(_milliseconds(times[rows]), "<f8"),
        "unit": "day" if clock.are_dates(times) else _time_unit(times),
        "breaks": _breaks(times),
        "spans": [
            [f"{span.name}: {span.policy}", *_milliseconds(pd.DatetimeIndex(span[1:3]))]
            for span in timeline.spans
        ],
        "newestFirst": timeline.newest_first,
        "equity": series(equity),
        "seeds": series(seeds),
        "drawdown": series(falls),
    }
    if assets:
        held = timeline.weights.to_numpy()[rows]
        data["long"], data["short"] = (
            _packed(side.sum(1)) for side in (held.clip(min=0), held.clip(max=0))
        )
        data["weights"] = series(timeline.weights[assets])
        data["prices"] = series(timeline.prices.reindex(equity.index, columns=assets))
        data["units"] = series(timeline.units.reindex(equity.index, columns=assets))
    if len(trades := timeline.trades):
        paid = trades.groupby("time")["cost"].sum().reindex(times, fill_value=0.0).cumsum()
        data["costs"], data["fills"] = _packed(paid.to_numpy()[rows]), _fills(trades)
        if len(trades) > _MAX_FILLS:
            notes.append(
                f"The page has the {_MAX_FILLS:,} largest of the {len(trades):,} fills. trades.csv "
                "has every fill."
            )
    return data, notes


def _largest_assets(timeline: Timeline) -> tuple[list[str], int]:
    """Return the assets to chart, by mean absolute weight, and how many were held or traded."""
    sizes = timeline.weights.abs().mean()
    traded = timeline.trades["asset"].unique() if len(timeline.trades) else []
    used = sizes[(sizes > 0) | sizes.index.isin(traded)]
    return list(used.sort_values(ascending=False, kind="stable").index[:_MAX_ASSETS]), len(used)


def _kept_rows(falls: pd.Series, equity: pd.DataFrame, most: int) -> np.ndarray:
    """Choose at most `most` rows: the ends, the worst drawdown, and each stretch's extremes."""
    count = len(equity)
    if count <= most:
        return np.arange(count)
    own = pd.Series(equity.iloc[:, 0].to_numpy()).fillna(0.0)
    stretches = own.groupby(np.arange(count) * ((most - 4) // 2) // count)
    trough = int(falls.fillna(0.0).argmin())
    peak = int(own[: trough + 1].argmax())
    return np.unique([0, count - 1, peak, trough, *stretches.idxmin(), *stretches.idxmax()])


def _fills(trades: pd.DataFrame) -> dict[str, Any]:
    total = len(trades)
    if total > _MAX_FILLS:
        value = (trades["quantity"] * trades["price"]).abs().to_numpy()
        trades = trades.iloc[np.sort(np.argpartition(-value, _MAX_FILLS)[:_MAX_FILLS])]
    trades = trades.sort_values("time", kind="stable")
    data: dict[str, Any] = {"total": total}
    bar, times = pd.factorize(trades["time"])
    data["bar"] = _packed(bar, "<u4")
    data["times"] = _packed(_milliseconds(pd.DatetimeIndex(times)), "<f8")
    for name in "asset", "reason":
        codes, labels = pd.factorize(trades[name])
        data[name], data[f"{name}s"] = _packed(codes, "<u2"), list(map(str, labels))
    return data | {name: _packed(trades[name].to_numpy()) for name in ("quantity", "price", "cost")}


def _breaks(times: pd.DatetimeIndex) -> list[list[float]]:
    """Return the nights and weekends of intraday bars, which the time axis skips."""
    if clock.are_dates(times) or len(times) < 2:
        return []
    stamps, size = np.array(_milliseconds(times)), clock.bar_size(times).total_seconds() * 1000
    gaps = np.flatnonzero(np.diff(stamps) > max(4 * size, 4 * 3600e3))
    if len(gaps) > _MAX_BREAKS:
        return []
    return [[stamps[row] + size / 2, stamps[row + 1] - size / 2] for row in gaps]


def _time_unit(times: pd.DatetimeIndex) -> str:
    return "minute" if (times == times.floor("min")).all() else "second"


def _milliseconds(times: pd.DatetimeIndex) -> list[float]:
    return times.to_numpy().astype("datetime64[ms]").astype(float).tolist()


def _packed(values: Any, dtype: str = "<f4") -> str:
    with np.errstate(over="ignore"):
        return b64encode(np.asarray(values, dtype).tobytes()).decode()
