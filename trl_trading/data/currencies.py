"""Exchange rates: reading them, and putting bars into the account's currency."""

import logging
import re
from functools import cache

import numpy as np
import pandas as pd

from trl_trading.data.bars import APPLIED_FX, FX, NOTIONAL_FX, PRICES, Bars
from trl_trading.data.quality import QualityIssue, overdue_from
from trl_trading.data.readers.assets import currencies_of
from trl_trading.data.readers.files import ReadOptions
from trl_trading.data.readers.series import (
    as_of,
    check_end,
    read_series,
    value_times,
    without_spikes,
)
from trl_trading.data.readers.side import side_options, side_tables
from trl_trading.data.screening import with_gaps
from trl_trading.errors import OptionError, UserError

log = logging.getLogger(__name__)
USUAL_CURRENCY = "USD"
_HUNDREDTHS = {"GBp": "GBP", "GBX": "GBP", "ZAc": "ZAR", "ZAC": "ZAR", "ILA": "ILS"}
# One of the first has always been worth well under one of the second.
_SMALL = re.compile("JPY|KRW|INR|IDR|HUF|CZK|MXN|ZAR|SEK|NOK|DKK|HKD|CNY|CNH|TWD|THB|PHP|CLP")
_LARGE = ("USD", "EUR", "GBP", "CHF", "CAD", "AUD", "NZD", "SGD")
_HEADING = re.compile(r"([A-Z]{3})[ /_.-]?([A-Z]{3})?(=X)?")


def with_exchange_rates(bars: Bars, options: ReadOptions) -> Bars:
    """Add the field `FX` from `options.fx`. It is NaN for a currency that the file lacks."""
    if (path := options.fx) is None:
        return bars
    if (codes := currencies_of(bars).replace(_HUNDREDTHS)).hasnans:
        problem = f" needs the currency of {codes.isna().idxmax()}. Give it in a column `currency`"
        raise OptionError("fx", f"{problem} of data.info, or of the prices.")
    rates, late = np.full(bars.priced.shape, np.nan), []
    for table in side_tables(path, options):
        values, is_utc = read_series(table, side_options(options), bars)
        known = value_times(values, is_utc, table.origin, options, bars, bars.zone == "UTC")[1]
        for code, column in _by_currency(values).items():
            if len(own := bars.info.index.get_indexer(codes.index[codes == code])):
                if (column <= 0).any():
                    raise OptionError(
                        "fx", f"={path} has a rate for {code} of 0 or less. Correct it."
                    )
                column = without_spikes(column, what := f"{code} in {table.origin}", options)
                check_end(column.to_frame(), what, bars)
                if np.isnan(seen := as_of(column, known, bars.closed_at)).all():
                    raise OptionError("fx", f"={path} starts after the bars. Use an older file.")
                rates[:, own] = seen[:, None]
                late.append(overdue_from(column.to_frame(), bars))
    if not late and codes.nunique() > 1:
        form = f"a column of dates, and one for each currency, headed like {codes.iloc[0]}"
        raise OptionError("fx", f"={path} has none of the assets' currencies. Give it {form}.")
    bars = bars.replace(overdue=bars.overdue | {FX: min(filter(None, late), default=None)})
    return bars.with_fields({FX: np.where(bars.priced, rates, np.nan)})


def _by_currency(values: pd.DataFrame) -> dict[str, pd.Series]:
    """Read headings such as EUR, EURUSD and USD/JPY. Yahoo's JPY=X is the last of those."""
    pairs = {}
    for name in values:
        if found := _HEADING.fullmatch(str(name).strip().upper()):
            pairs[name] = (
                (USUAL_CURRENCY, found[1]) if found[3] and not found[2] else found.group(1, 2)
            )
    named = [code for pair in pairs.values() if pair[1] for code in pair[::-1]]
    home = max(named, key=lambda code: (named.count(code), code == USUAL_CURRENCY), default=None)
    return ({home: pd.Series(1.0, values.index)} if home else {}) | {
        str(quote if base == home else base): 1 / values[name] if base == home else values[name]
        for name, (base, quote) in pairs.items()
        if (quote is None and base != home) or (quote and home in (base, quote))
    }


def in_currency(bars: Bars, currency: str | None, futures: bool) -> Bars:
    """Return the bars in the account's currency. Bars that are converted already stay as they are.

    A share is worth its price times the rate, so its prices are converted. A future keeps its
    returns, and the rate sets the value of one contract: so only each bar's profit is converted.
    """
    if bars.exchange_rate is not None or not (currency or FX in bars):
        return bars
    currency, codes = (currency or USUAL_CURRENCY).upper(), currencies_of(bars).dropna()
    rates = bars[FX] if FX in bars else bars["close"] * np.nan
    whole = codes.replace(_HUNDREDTHS)
    if (rates.min().eq(1) & rates.max().eq(1)).any() and rates[
        whole.index[whole == currency]
    ].count().any():
        # The file's own currency is among the assets', so it gives the cross rates.
        rates = rates.div(rates[whole.index[whole == currency]].max(axis=1).ffill(), axis=0)
    for asset, code in whole.items():
        _check_rate(str(asset), code, currency, rates[asset].median())
    rates.loc[:, rates.isna().all()] = 1.0
    rates *= codes.isin(_HUNDREDTHS).map({True: 0.01}).reindex(rates.columns).fillna(1.0)
    if ((rate := rates.to_numpy()) == 1)[bars.priced].all():
        return bars
    if (is_early := bars.priced & np.isnan(rate)).any():
        _note_late_rates(tuple(np.array(bars.assets)[is_early.any(0)]))
        bars = with_gaps(bars, is_early)
    prices = {name: bars.array(name) * rate for name in PRICES if name in bars}
    return bars.with_fields({APPLIED_FX: rate} | ({NOTIONAL_FX: 1 / rate} if futures else prices))


def _check_rate(asset: str, code: str, currency: str, rate: float) -> None:
    if code == currency and abs(rate - 1) > 1e-9:
        raise UserError(
            f"data.fx has a rate of {rate:.4g} for {code}, so it is not in {code}, the account's "
            "currency. Set env.currency to the one that the rates are in."
        )
    if code != currency and np.isnan(rate):
        raise UserError(
            f"{asset} is in {code}, and the account in {currency}. Give data.fx=FILE a column "
            f"{code} with the {currency} for one {code}, or set env.currency={code}."
        )
    is_small = _SMALL.fullmatch(code) and currency in _LARGE
    if (is_small and rate > 1) or ((code, currency) == ("GBP", "USD") and rate < 1):
        raise UserError(
            f"data.fx has about {rate:.4g} {currency} for one {code}, which seems upside down. "
            f"Head that column {currency}{code}."
        )


@cache
def _note_late_rates(assets: tuple[str, ...]) -> None:
    log.warning(str(QualityIssue("Not traded until data.fx has their first rate", list(assets))))


def require_one_currency(bars: Bars) -> None:
    """Refuse assets in several currencies, whose prices would be added up as they are."""
    if bars.exchange_rate is not None or not bars.info.shape[1]:
        return
    if len(firsts := (currencies := currencies_of(bars).dropna()).drop_duplicates()) > 1:
        said = " and ".join(f"{asset} is in {code}" for asset, code in firsts[:2].items())
        alike = ",".join(currencies.index[currencies == currencies.mode()[0]])
        raise UserError(
            f"{said}. Give exchange rates with data.fx=FILE, or keep one currency with "
            f"'data.assets=[{alike}]'."
        )
