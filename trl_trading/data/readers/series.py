"""Joining further files to the bars: series that belong to no asset, and a field per file."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trl_trading.data import clock
from trl_trading.data.bars import ADJUSTMENT, PRICES, UNLAGGED, VENDOR_SPLITS, YEARLY, Bars
from trl_trading.data.quality import overdue_from
from trl_trading.data.readers import names
from trl_trading.data.readers.columns import find_time
from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.panel import UNADJUSTED, describe_row
from trl_trading.data.readers.side import assets_named, side_options, side_tables
from trl_trading.data.readers.tables import RawTable
from trl_trading.data.readers.values import parse_numbers, read_numbers, read_times
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import counted

log = logging.getLogger(__name__)
_SPIKE, _JUMP = np.log(1.4), np.log(5)
_OF_A_BAR = ("open", "high", "low", "volume")
_RISK_FREE = ("rf", "riskfree", "riskfreerate")
_HOLIDAYS = 4  # the most days in a row on which one market is shut while another trades


def with_series(bars: Bars, options: ReadOptions, utc: bool, known_at: pd.DatetimeIndex) -> Bars:
    """Add the series of `options.series` as fields.

    A feature sees a value once its period has ended. A cost is charged during that period.

    Args:
        utc: whether the bars' times are in UTC.
        known_at: for each bar, the latest time whose values it may see.
    """
    assert options.series is not None
    for table in side_tables(options.series, options):
        values, is_utc = read_series(table, side_options(options), bars)
        starts, known = value_times(values, is_utc, table.origin, options, bars, utc)
        for name, column in values.items():
            if str(name) in bars:
                raise UserError(f"{table.origin} has {name!r}, as the data has. Rename one.")
            check_end(column.to_frame(), f"{name!r} in {table.origin}", bars)
            seen, during = (
                as_of(column, known, known_at),
                _mean_during(column.set_axis(starts), bars),
            )
            bars = _with_field(bars, str(name), seen[:, None], during[:, None], table.origin)
            late = overdue_from(column.to_frame(), bars)
            bars = bars.replace(overdue=bars.overdue | {str(name): late})
    return bars


def with_price_fields(rows: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    """Join the open, high, low and volume files of `options.fields` to the rows, by time."""
    for name, path in (options.fields or {}).items():
        if name in rows or name in set(names.ROLES) - set(_OF_A_BAR):
            remedy = "Give it another name, or put it into the file of data.path."
            raise OptionError("fields", f".{name} is a column of the prices themselves. {remedy}")
        if name in _OF_A_BAR:
            values = _by_row(name, path, rows, options)
            if ADJUSTMENT in rows:
                values = values * rows[ADJUSTMENT].fillna(1).to_numpy() ** (
                    -1 if name == "volume" else 1
                )
            rows = rows.assign(**{name: values})
    if path := (options.fields or {}).get(UNADJUSTED, ""):
        traded = _by_row(UNADJUSTED, path, rows, options)
        rows = rows.assign(**{UNADJUSTED: np.where(traded > 0, traded, np.nan)})
        rows = without_back_adjustment(_checked_traded_prices(rows, path, options))
    return rows


def _checked_traded_prices(rows: pd.DataFrame, path: str, options: ReadOptions) -> pd.DataFrame:
    """Refuse an asset without traded prices, and drop the spikes that the closes do not share."""
    traded, origin = rows[UNADJUSTED].to_numpy(copy=True), f"data.fields.unadjusted={path}"
    for asset, own in rows.reset_index(drop=True).groupby("asset", observed=True):
        if own[UNADJUSTED].isna().all() and asset in (options.assets or [asset]):
            raise UserError(
                f"{origin} has no price of {asset}. Add that column, or a copy of its closes if "
                "those are the traded prices."
            )
        own = own.sort_values("time")
        base = own["close"] if (own["close"] > 0).all() else 1.0
        ratio = (own[UNADJUSTED] / base).set_axis(own["time"])
        kept = without_spikes(ratio, f"{asset} in {origin}", options, may_jump=True)
        traded[own.index[kept.isna()]] = np.nan
    return rows.assign(**{UNADJUSTED: traded})


def without_spikes(
    values: pd.Series, what: str, options: ReadOptions, may_jump: bool = False
) -> pd.Series:
    """Make a gap of a value that jumps and comes back. Refuse a large jump that does not.

    Args:
        may_jump: whether one is real if later values confirm it, as a split is.
    """
    if options.drop_suspects is False:
        return values
    moves = np.log(values.dropna()).diff()
    is_spike = (moves.abs() > _SPIKE) & ((moves + moves.shift(-1)).abs() < moves.abs() / 4)
    if is_spike.any():
        log.warning(f"A spike of {what}, at {clock.label(is_spike.idxmax())}, counts as a gap.")
    values = values.mask(values.index.isin(moves.index[is_spike]))
    moves = np.log(values.dropna()).diff().abs().iloc[-1 if may_jump else 0 :]
    if (moves > _JUMP).any():
        raise UserError(
            f"{what} changes by a factor of {np.exp(moves.max()):.3g} at "
            f"{clock.label(moves.idxmax())}. Correct that or, if it is real, set "
            "data.drop_suspects=false."
        )
    return values


def without_back_adjustment(rows: pd.DataFrame) -> pd.DataFrame:
    """Compound the prices that were rolled by adding a difference, whose ratios are no returns.

    Their changes are right, so a bar's return is its change over the traded price before that.
    """
    prices = {name: rows[name].to_numpy(float, copy=True) for name in PRICES if name in rows}
    times, close, traded = (rows[name].to_numpy() for name in ("time", "close", UNADJUSTED))
    for unsorted in map(np.asarray, rows.groupby("asset", observed=True).indices.values()):
        own = unsorted[np.argsort(times[unsorted], kind="stable")]
        offset = pd.Series(close[own] - traded[own]).ffill().bfill().to_numpy()
        real, change = close[own] - offset, np.diff(close[own])
        if_added, if_scaled = abs(np.diff(offset)), abs(np.diff(close[own] / real) * real[1:])
        slack = 1e-6 * real[1:]
        is_added = (if_added + slack < if_scaled).sum() > (if_scaled + slack < if_added).sum()
        if is_added or (close[own] <= 0).any():
            index = real[0] * np.append(1, real[1:] / (real[1:] - change)).cumprod()
            for values in prices.values():
                values[own] = (values[own] - offset) * index / real
    if (bad := ~(prices["close"] > 0)).any():
        where = describe_row(rows.iloc[int(bad.argmax())])
        raise OptionError("fields", f".unadjusted gives {where} no price above zero. Add that.")
    return rows.assign(**prices)


def with_traded_prices(rows: pd.DataFrame) -> pd.DataFrame:
    """Set the rows' adjustment from the field `unadjusted`, for the assets that it has."""
    if UNADJUSTED not in rows:
        return rows
    traded, rows = rows[UNADJUSTED].to_numpy(), rows.drop(columns=UNADJUSTED)
    factor = rows["close"] / traded
    is_given = rows["asset"].isin(rows["asset"][traded > 0].unique())
    if VENDOR_SPLITS in rows:
        rows = rows.assign(**{VENDOR_SPLITS: rows[VENDOR_SPLITS].mask(is_given, 1.0)})
    return rows.assign(**{ADJUSTMENT: factor.where(is_given, rows.get(ADJUSTMENT, 1.0))})


def _by_row(name: str, path: str, rows: pd.DataFrame, options: ReadOptions) -> np.ndarray:
    """Read a field's value for each of the rows, at exactly its time."""
    times = pd.DatetimeIndex(rows["time"].unique())
    table, _ = _read_field(name, path, options, list(rows["asset"].unique()), times)
    if (table < 0).any(axis=None):
        raise OptionError("fields", f".{name}={path} has a value below zero. Correct it.")
    row = table.index.get_indexer(pd.Index(rows["time"]))
    values = table.to_numpy()[row, table.columns.get_indexer(pd.Index(rows["asset"]))]
    if np.isnan(values := np.where(row < 0, np.nan, values)).all():
        raise OptionError("fields", f".{name}={path} has none of the bars' times. Check it.")
    return values


def check_end(table: pd.DataFrame, origin: str, bars: Bars, is_paid: bool = False) -> None:
    """Refuse a series, or a `[time, asset]` field, that ends well before the prices do.

    A value lasts for a few steps of its file, or as long as its column has paused before. In a
    large panel, a few assets may lose their coverage, unless the values are payments.
    """
    ends = {}
    for name, column in table.items():
        if (times := pd.DatetimeIndex(column.dropna().index)).empty:
            continue
        is_priced = bars.priced[:, bars.assets.index(name)] if name in bars.assets else slice(None)
        step = clock.bar_size(times)
        pause = (times[1:] - times[:-1]).max() if len(times) > 1 else step
        lasts = 2 * step if is_paid else max(4 * step, pause, 7 * clock.DAY)
        if bars.times[is_priced].max() > times[-1] + lasts:
            ends[name] = times[-1]
    if len(ends) > (0 if is_paid else table.shape[1] // 10):
        name = min(ends, key=lambda name: ends[name])
        whose = f" for {name}" if 1 <= len(ends) < table.shape[1] else ""
        end = clock.label(ends[name])
        shorter = f", or set data.end={end.replace(' ', 'T')}" if ends[name] > bars.times[0] else ""
        raise UserError(
            f"{origin} ends at {end}{whose}, but the prices go on to {bars.label(-1)}. "
            f"Extend it{shorter}."
        )


def with_fields(bars: Bars, options: ReadOptions, utc: bool, known_at: pd.DatetimeIndex) -> Bars:
    """Add the remaining `options.fields` as `with_series` does, but with a series per asset.

    Exchanges stamp a funding rate when it is paid, so it is charged for the period before that.
    """
    for name, path in (options.fields or {}).items():
        origin = f"data.fields.{name}={path}"
        if name in (*_OF_A_BAR, UNADJUSTED):
            if (joined := ADJUSTMENT if name == UNADJUSTED else name) in bars:
                check_end(bars[joined], origin, bars)
            if name == UNADJUSTED and joined in bars:
                late = overdue_from(bars[joined], bars)
                bars = bars.replace(overdue=bars.overdue | {joined: late})
            continue
        table, is_utc = _read_field(name, path, options, list(bars.assets), bars.times)
        starts, known = value_times(table, is_utc, path, options, bars, utc)
        oldest = max(10 * clock.bar_size(pd.DatetimeIndex(table.index)), 14 * clock.DAY)
        seen = np.stack([as_of(table[asset], known, known_at, oldest) for asset in table], 1)
        is_paid = "funding" in name.lower() and not clock.are_dates(pd.DatetimeIndex(table.index))
        check_end(table, origin, bars, is_paid)
        for asset in table if is_paid else ():
            _check_payments(table[asset].dropna().loc[bars.times[0] : bars.times[-1]], origin)
        own = [table[asset].set_axis(starts).dropna() for asset in table]
        bars = _with_field(
            bars, name, seen, np.stack([_mean_during(s, bars) for s in own], 1), path
        )
        bars = bars.replace(overdue=bars.overdue | {name: overdue_from(table, bars)})
        if is_paid:
            rates = np.stack([_mean_during(_yearly(each), bars) for each in own], 1)
            bars = bars.with_fields({name + YEARLY + UNLAGGED: rates})
    return bars


def _check_payments(paid: pd.Series, origin: str) -> None:
    """Refuse a long stretch without payments, which would go uncharged."""
    steps = paid.index.to_series().diff()
    if len(paid) > 2 and steps.max() > max(10 * steps.median(), 7 * clock.DAY):
        raise UserError(
            f"{origin} has no rate for {paid.name} in the {steps.max().days} days before "
            f"{clock.label(paid.index[int(steps.argmax())])}. Add those rates, or a 0 for each day "
            "without any."
        )


def _yearly(paid: pd.Series) -> pd.Series:
    """Convert each payment to a yearly rate over the time since the previous payment.

    The last payment is assumed to repeat once.
    """
    if paid.empty:
        return paid
    times = pd.DatetimeIndex(paid.index)
    steps = np.diff(times.to_numpy()) if len(times) > 1 else np.array([np.timedelta64(8, "h")])
    bounds = (times[:1] - steps[0]).append([times, times[-1:] + steps[-1]])
    rates = np.append(paid, paid.iloc[-1]) / clock.years_between(pd.DatetimeIndex(bounds))
    return pd.Series(np.append(rates, 0), bounds)


def _with_field(bars: Bars, name: str, seen: np.ndarray, during: np.ndarray, origin: str) -> Bars:
    if np.isnan(seen).all() and np.isnan(during).all():
        raise UserError(f"{name!r} in {origin} starts after the bars. Use an older file.")
    during = np.broadcast_to(during, bars.priced.shape)
    return bars.with_fields({name: np.where(bars.priced, seen, np.nan), name + UNLAGGED: during})


def as_of(
    column: pd.Series, known: pd.Index, known_at: pd.DatetimeIndex, oldest: Any = None
) -> np.ndarray:
    """Return the newest value that is known at each time in `known_at`, up to an `oldest` age."""
    present = column.set_axis(known).dropna()
    present = present[~present.index.duplicated("last")]
    return present.reindex(known_at, method="ffill", tolerance=oldest).to_numpy()


def _mean_during(series: pd.Series, bars: Bars) -> np.ndarray:
    """Return the `[time]` mean of a step function over each bar; NaN before its first value."""
    if (series := series.dropna()).empty:
        return np.full(len(bars), np.nan)
    origin, second = series.index[0], pd.Timedelta(seconds=1)
    starts, values = np.asarray((series.index - origin) / second), series.to_numpy()
    closes = np.asarray((bars.closed_at - origin) / second)
    opens = (closes - bars.bar_size / second).clip(min=0)
    first, last = starts.searchsorted(opens, "right") - 1, starts.searchsorted(closes) - 1
    areas = np.append(0, np.cumsum(values[:-1] * np.diff(starts)))
    area = areas[last] + values[last] * (closes - starts[last])
    area -= areas[first] + values[first] * (opens - starts[first])
    mean = np.divide(area, closes - opens, out=values[first], where=last > first)
    return np.where(last < 0, np.nan, mean)


def _read_field(
    name: str, path: str, options: ReadOptions, assets: list[str], among: pd.DatetimeIndex
) -> tuple[pd.DataFrame, bool]:
    """Read a `[time, asset]` field from wide or long tables, and whether its times are UTC."""
    parts, is_utc, own = [], False, side_options(options)
    for table in side_tables(path, options):
        time = find_time(table, {})
        times, is_utc = read_times(table, time, own, among)
        rest = [label for label in table.frame if label not in time and label != "column_1"]
        numeric = [c for c in rest if parse_numbers(table.frame[c], table.decimal)[0].notna().any()]
        if wide := names.match_assets(map(str, rest), assets):
            columns = {
                c: read_numbers(table, c) if c in wide else np.nan for c in (*wide, *numeric)
            }
            parts.append(pd.DataFrame(columns).assign(time=times).melt("time", var_name="asset"))
            continue
        who = [label for label in rest if names.role(label) == "asset"]
        numeric = [label for label in numeric if label not in who]
        named = [label for label in numeric if names.plain(name) in names.plain(label)] or numeric
        if len(named) != 1:
            raise OptionError(
                "fields",
                f".{name}: {table.origin} should have a column for each asset, such as "
                f"{assets[0]}, or a column of assets and one named {name}. Rename its columns.",
            )
        asset = assets[0] if len(assets) == 1 else table.stem
        whose = table.frame[min(who, key=names.ranked)].astype("str").str.strip() if who else asset
        parts.append(
            pd.DataFrame({"time": times, "asset": whose, "value": read_numbers(table, named[0])})
        )
    rows = pd.concat(parts)
    labels = map(str, rows["asset"].dropna().unique())
    meant = assets_named(labels, assets, f"data.fields.{name}={path}", every=True)
    if (rows := rows.assign(asset=rows["asset"].map(meant)).dropna().drop_duplicates()).empty:
        raise OptionError("fields", f".{name}={path} has no value for any of the assets. Check it.")
    if (again := rows[rows.duplicated(["time", "asset"])]).size:
        where = f"{again['asset'].iloc[0]} at {clock.label(again['time'].iloc[0])}"
        raise OptionError("fields", f".{name}={path} has two values for {where}. Delete one.")
    wide_table = rows.pivot(index="time", columns="asset", values="value")
    return wide_table.reindex(columns=assets).astype(float), is_utc


def read_series(
    table: RawTable, options: ReadOptions, bars: Bars | None = None
) -> tuple[pd.DataFrame, bool]:
    """Read a `[time, series]` table, and whether its times are UTC."""
    time = find_time(table, {})
    rest = [label for label in table.frame if label not in time and label != "column_1"]
    numeric = [c for c in rest if parse_numbers(table.frame[c], table.decimal)[0].notna().any()]
    closes = [c for c in numeric if names.role(c[0] if isinstance(c, tuple) else c) == "close"]
    if not numeric:
        raise UserError(f"{table.origin} has no column of numbers. Check data.series.")
    table = replace(table, frame=table.frame.dropna(subset=closes or numeric, how="all"))
    named = {c[1] if isinstance(c, tuple) else table.stem: c for c in closes[::-1]}
    values = pd.DataFrame(
        {
            n: read_numbers(table, c)
            for n, c in (named or dict(zip(numeric, numeric, strict=True))).items()
        }
    )
    times, is_utc = read_times(table, time, options, None if bars is None else bars.times)
    rows = values.assign(**{" time": times}).drop_duplicates().sort_values(" time", kind="stable")
    if (again := rows[" time"].duplicated()).any():
        raise UserError(f"In {table.place(again.idxmax())}, a time has a second row. Delete one.")
    return rows.set_index(" time"), is_utc


def value_times(
    values: pd.DataFrame, is_utc: bool, origin: str, options: ReadOptions, bars: Bars, utc: bool
) -> tuple[pd.Index, pd.Index]:
    """Return when each row's period starts and when its value is known, in the bars' zone."""
    stamps = pd.DatetimeIndex(values.index)
    size = clock.bar_size(stamps)
    is_alike = size > 0.8 * bars.bar_size and clock.are_period_ends(stamps)
    if bars.stamp == "start" and clock.are_period_ends(bars.times) and not is_alike:
        raise UserError(
            f"The bars are dated by their last days, such as {bars.times[0]:%A %Y-%m-%d}. With "
            f"data.stamp=start, each would see {origin} from after its close. Set data.stamp=end."
        )
    if not clock.are_dates(stamps):
        if is_utc != utc and not clock.are_dates(bars.times):
            raise UserError(f"Of {origin} and the bars, one has no time zone. Set data.timezone.")
        return stamps, stamps + size
    # A row may be dated by the start of the week or month that it sums up.
    months = clock.whole_months(size)
    known = stamps + (pd.DateOffset(months=months) if months else size)
    if utc:  # with no zone given, assume that the day ends at midnight in New York
        known = clock.in_utc(known, options.timezone or "America/New_York")
        stamps = clock.in_utc(stamps, options.timezone or "UTC")
    return stamps, known


def read_factors(path: str) -> pd.DataFrame:
    """Read `[time, factor]` returns above cash. A column for the risk-free rate is left out."""
    tables = map(_first_section, side_tables(path, ReadOptions()))
    files = [read_series(table, ReadOptions())[0] for table in tables]
    return pd.concat([_as_fractions(values, path) for values in files], axis=1, sort=True)


def _first_section(table: RawTable) -> RawTable:
    """Cut off the yearly returns that follow the monthly ones in Kenneth French's files."""
    is_title = table.frame.iloc[:, 0].astype("str").str.strip().str.startswith("Annual")
    return replace(table, frame=table.frame[~is_title.cummax()])


def _as_fractions(values: pd.DataFrame, path: str) -> pd.DataFrame:
    """Tell percent from fractions by the yearly volatility that each reading gives."""
    values = values[[name for name in values if names.plain(name) not in _RISK_FREE]]
    values = values.mask(values.isin([-99.99, -999]))
    per_year = clock.bars_per_year(pd.DatetimeIndex(values.index))
    volatility = (values.pow(2).mean() * per_year) ** 0.5
    if volatility.max() < 1.5 and values.min().min() > -1:
        return values
    if 2.5 < volatility.max() < 250 and volatility.min() > 0.75 and (values.min() < 0).all():
        return values / 100
    raise UserError(
        f"The benchmark {path} should hold factors' returns, and no prices. Its values are not "
        "clearly all fractions or all percent. Write each with a percent sign, as in 1.2%."
    )


def factor_returns(returns: pd.DataFrame, bars: Bars, rows: slice, path: str) -> pd.DataFrame:
    """Compound factors' returns from each close of `rows` to the next.

    A factor has no return on its own market's holidays. Any longer lack of returns is refused.
    """
    times, closes = pd.DatetimeIndex(returns.index), bars.closed_at[rows]
    size = clock.bar_size(times)
    ends = clock.close_times(times, size, "end" if clock.are_period_ends(times) else "start")
    # A week's or a month's last trading day may be some days before its end.
    slack = clock.DAY * (_HOLIDAYS if bars.bar_size > clock.DAY else 0)
    steps = closes.searchsorted(ends - slack if size > clock.DAY else ends) - 1
    logs = returns.apply(np.log1p).groupby(steps).sum(min_count=1).reindex(range(len(closes) - 1))
    for name in logs if len(logs) else ():
        known, lacking = returns[name].notna().to_numpy(), logs[name].isna()
        if known.any() and bars.closed_at[0] < ends[known][-1] < closes[-1] - slack:
            last = clock.label(times[known][-1])
            end = bars.label(int(bars.closed_at.searchsorted(ends[known][-1], "right")) - 1)
            raise UserError(
                f"The benchmark {path} ends at {last}, before {bars.label(rows.stop - 1)}. Extend "
                f"it, or set data.end={end.replace(' ', 'T')}."
            )
        runs = lacking.groupby((~lacking).cumsum()).transform("sum") * lacking
        if lacking.mean() > 0.1 or runs.max() > (0 if slack else _HOLIDAYS):
            first, span = rows.start + 1 + int(runs.argmax()), times[known]
            raise UserError(
                f"The benchmark {path} lacks {name} for {counted(lacking.sum(), 'bar')}, such as "
                f"{bars.label(first)}. It has returns from {clock.label(span.min())} to "
                f"{clock.label(span.max())}. Give it one for each bar, or choose bars that it "
                "covers with data.start and data.end."
            )
    return logs.fillna(0.0).apply(np.expm1).set_axis(bars.times[rows][1:])
