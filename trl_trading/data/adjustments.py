"""Adjusting prices for splits and dividends, and making the repairs that need no guess.

A function that takes `notes` appends a sentence about what it changed.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import ADJUSTMENT, PRICES, VENDOR_SPLITS
from trl_trading.data.quality import QualityIssue
from trl_trading.data.readers import names
from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.panel import Rows, describe_row, is_wanted
from trl_trading.errors import UserError

_DIVIDEND_COLUMNS = ("dividends", "dividend", "dividendamount", "divcash", "exdividend")
_SPLIT_COLUMNS = ("stocksplits", "splits", "split", "splitratio", "splitfactor", "splitcoefficient")


def mask_zero_prices(rows: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Mark zero opens, highs and lows as missing, since vendors write 0 for an unknown price."""
    counts = {name: int((rows[name] == 0).sum()) for name in PRICES[:3] if name in rows}
    if not (zeros := {name: count for name, count in counts.items() if count}):
        return rows
    counted = " and ".join(f"{count:,} of the {name}s" for name, count in zeros.items())
    notes.append(f"Zero is read as missing in {counted}.")
    return rows.assign(**{name: rows[name].mask(rows[name] == 0) for name in zeros})


def merge_ticker_case(rows: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Merge tickers that differ only in case, unless they have prices at the same time."""
    found = pd.Series(np.asarray(rows["asset"].unique(), dtype=object))
    renamed, folded = dict[str, str](), found.str.casefold()
    for _, group in found[folded.duplicated(keep=False)].groupby(folded):
        own = rows.loc[rows["asset"].isin(group), ["time", "asset"]].drop_duplicates()
        if own["time"].is_unique:
            newest = own["asset"].iloc[own["time"].argmax()]
            renamed |= {name: newest for name in group if name != newest}
    if not renamed:
        return rows
    notes.append(
        str(QualityIssue("Taken for one asset", [f"{a} and {b}" for a, b in renamed.items()]))
    )
    return rows.assign(asset=rows["asset"].astype("str").replace(renamed))


def merge_live_row(rows: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Merge a trailing live quote, which Yahoo gives a row of its own, into the last bar."""
    times = pd.DatetimeIndex(rows["time"].unique()).sort_values()
    if len(times) < 5 or clock.are_period_ends(times[:-1]):
        return rows
    steps, (bar, quote) = np.diff(times.to_numpy()), times[-2:]
    is_monthly = clock.whole_months(pd.Timedelta(steps[:-1].min())) and bar.month == quote.month
    is_same_day = clock.are_dates(times[:-1]) and bar == quote.normalize()
    if not (is_monthly or is_same_day or steps[-1] < 0.8 * steps[:-1].min()):
        return rows
    notes.append(f"The row at {clock.label(quote)} is merged into the bar at {clock.label(bar)}.")
    is_last = rows["time"] >= bar
    groups = rows[is_last].sort_values("time").groupby("asset", observed=True)
    merges = {"open": "first", "high": "max", "low": "min"}
    merged = groups.agg({name: merges.get(name, "last") for name in rows.columns.drop("asset")})
    if "volume" in rows and not is_same_day:  # a quote has its whole day's volume
        merged["volume"] = groups["volume"].sum(min_count=1)
    return pd.concat([rows[~is_last], merged.assign(time=bar).reset_index()])


def adjust_for_splits(rows: pd.DataFrame, notes: list[str], adjust: bool) -> pd.DataFrame:
    """Apply the splits that a column lists.

    With `adjust`, prices that still show a split's jump are adjusted for it. If no price shows the
    jump, the vendor has adjusted them all, and `VENDOR_SPLITS` leads back to the traded prices.
    """
    column = next((name for name in rows if names.plain(name) in _SPLIT_COLUMNS), None)
    if column is None or not (is_split := (rows[column] > 0) & (rows[column] != 1)).any():
        return rows
    scale, hidden, cases = np.ones(len(rows)), np.ones(len(rows)), []
    known = np.log(rows[ADJUSTMENT].fillna(1).to_numpy()) if ADJUSTMENT in rows else 0 * scale
    for time, asset, ratio in rows.loc[is_split, ["time", "asset", column]].itertuples(index=False):
        own = np.flatnonzero(rows["asset"] == asset)
        own = own[np.argsort(rows["time"].to_numpy()[own], kind="stable")]
        at = int(rows["time"].iloc[own].searchsorted(time))
        close = np.log(rows["close"].to_numpy()[own] * scale[own])
        opening = np.log(rows.get("open", rows["close"]).to_numpy()[own] * scale[own])
        gaps = np.where(np.isnan(opening), close, opening) - np.append(np.nan, close[:-1])
        size = abs(np.log(ratio))
        tight = min(0.3 * size, max(3 * np.median(np.abs(np.diff(close, prepend=close[0]))), 0.02))
        # The jump may be one bar off the listed date, and some vendors invert the ratio.
        readings = [(at, 1 / ratio, 0.3 * size if size > 0.6 else tight), (at, ratio, tight)]
        for row, factor, tolerance in [
            *readings,
            (at - 1, 1 / ratio, tight),
            (at + 1, 1 / ratio, tight),
        ]:
            if 0 < row < len(own) and abs(gaps[row] - np.log(factor)) < tolerance:
                scale[own[:row]] *= factor
                cases.append(f"{asset} ({ratio:g} at {clock.label(time)})")
                break
        else:
            if np.ptp(known[own[max(at - 2, 0) : at + 2]]) < size / 2:
                hidden[own[:at]] /= ratio
    if VENDOR_SPLITS not in rows and (hidden != 1).any():
        rows = rows.assign(**{VENDOR_SPLITS: hidden})
    if not (cases and adjust):
        return rows
    notes.append(
        str(QualityIssue(f"Adjusted for splits that only the column {column!r} gives", cases))
    )
    scaled = {name: rows[name] * scale for name in PRICES if name in rows}
    if "volume" in rows:
        scaled["volume"] = rows["volume"] / scale
    return rows.assign(**scaled, **{ADJUSTMENT: rows.get(ADJUSTMENT, 1.0) * scale})


def adjust_for_dividends(rows: Rows, options: ReadOptions) -> pd.DataFrame:
    """Rescale the prices and the volume to the adjusted close."""
    frame = rows.frame.copy(deep=False)
    lacking = frame["adj_close"].isna()
    # An asset with no adjusted close at all stays raw; half an adjustment would fake a jump.
    if lacking.any() and (partly := lacking & frame["asset"].isin(frame["asset"][~lacking])).any():
        if not (wanted := partly & is_wanted(frame["time"], frame["asset"], options)).any():
            return adjust_for_dividends(replace(rows, frame=frame[~partly]), options)
        row = frame[wanted].iloc[0]
        raise UserError(
            f"In {rows.table.place(row.name)}, {describe_row(row)} has a close but no "
            "adjusted close. "
            "Fill it in, delete the row, or use raw prices with data.adjust=false."
        )
    close = frame.pop("adj_close").where(~lacking, frame["close"])
    if options.repair:
        close = close * _unreflected_dividends(frame, close.mask(lacking))
    factor = close / frame["close"]
    scaled = {name: frame[name] * factor for name in ("open", "high", "low") if name in frame}
    if "volume" in frame:
        scaled["volume"] = frame["volume"] / factor
    return frame.assign(**scaled, close=close, **{ADJUSTMENT: factor})


def _unreflected_dividends(rows: pd.DataFrame, adjusted: pd.Series) -> np.ndarray | float:
    """Return each row's factor for the listed dividends that the adjusted close leaves out.

    It leaves them out in a file that grows by appending, whose old rows are never adjusted again.
    """
    column = next((name for name in rows if names.plain(name) in _DIVIDEND_COLUMNS), None)
    if column is None or not (is_paid := (rows[column] > 0) & adjusted.notna()).any():
        return 1.0
    times, close, paid = (rows[name].to_numpy() for name in ("time", "close", column))
    known, scale = np.log(adjusted.to_numpy() / close), np.ones(len(rows))
    for asset in rows["asset"][is_paid].unique():
        own = np.flatnonzero(rows["asset"] == asset)
        distinct = own[np.unique(times[own], return_index=True)[1]]
        for at in np.flatnonzero(paid[distinct[1:]] > 0) + 1:
            share = paid[distinct[at]] / close[distinct[at - 1]]
            # Rounding to cents would hide a dividend of less than a cent or two.
            is_visible = share * adjusted.to_numpy()[distinct[at]] > 0.02 and share < 0.5
            if is_visible and np.ptp(known[distinct[max(at - 2, 0) : at + 2]]) < share / 10:
                scale[own[times[own] < times[distinct[at]]]] *= 1 - share
    return scale
