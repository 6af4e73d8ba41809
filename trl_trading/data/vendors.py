"""Fetching one symbol's finished bars, from Yahoo or from a crypto exchange."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from http import HTTPStatus
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from trl_trading.data import clock
from trl_trading.errors import OptionError, UserError
from trl_trading.utils.options import suggest

FIELDS = ("open", "high", "low", "close", "volume")
_WAITS = (2, 8, 30, 60)  # seconds before each retry


def now() -> pd.Timestamp:
    return pd.Timestamp.now("UTC")


class Page(NamedTuple):
    """One request's result.

    Attributes:
        bars: indexed by start, a local date or else a time in UTC; may be empty.
        done: the share of the time asked for that this page and the earlier ones cover.
    """

    bars: pd.DataFrame
    done: float


class Vendor(ABC):
    """A provider of historical bars.

    Attributes:
        adjusts: whether it restates old prices after a split or a dividend.
        usual_bars: how many bars to ask for when no start is given; None for all it has.
        longest_step: the longest time from one bar to the next that is not a gap.
    """

    adjusts: ClassVar[bool]
    usual_bars: ClassVar[int | None]
    bar: pd.Timedelta
    longest_step: pd.Timedelta

    @abstractmethod
    def pages(self, symbol: str, start: pd.Timestamp | None, end: pd.Timestamp) -> Iterator[Page]:
        """Yield finished bars, oldest first. A failed request raises `UserError`.

        No page is ever skipped.
        """


class Yahoo(Vendor):
    adjusts = True
    usual_bars = None
    longest_step = pd.Timedelta(days=5)  # a weekend and two holidays
    # For each interval: how many days back Yahoo has it, and how many one request may span.
    _LIMITS: ClassVar[dict[str, tuple[int, int]]] = {
        "1m": (29, 7),
        **dict.fromkeys(("2m", "5m", "15m", "30m"), (59, 59)),
        "1h": (729, 729),
        "1d": (36_000, 36_000),
    }
    _LONGEST_DELAY = pd.Timedelta(hours=1)

    def __init__(self, bar: pd.Timedelta) -> None:
        self._library, self.bar = _extra("yfinance", "yahoo"), bar
        self._interval = _interval(bar, list(self._LIMITS), "Yahoo")

    def pages(self, symbol: str, start: pd.Timestamp | None, end: pd.Timestamp) -> Iterator[Page]:
        reach, span = (pd.Timedelta(days=days) for days in self._LIMITS[self._interval])
        # A local date may begin up to a day before the same date in UTC.
        first = start = now() - reach if start is None else max(start - clock.DAY, now() - reach)
        exists = False
        while start < end:
            bars = self._page(symbol, start, start := min(start + span, end), exists)
            exists |= not bars.empty
            yield Page(bars, (start - first).total_seconds() / (end - first).total_seconds())

    def _page(
        self, symbol: str, start: pd.Timestamp, end: pd.Timestamp, exists: bool
    ) -> pd.DataFrame:
        errors, debug = self._library.exceptions, self._library.config.debug

        def request() -> pd.DataFrame:
            # yfinance caches replies, errors too, and a `Ticker` remembers a failed look-up.
            self._library.data.YfData.cache_get.cache_clear()
            ticker, asked_at = self._library.Ticker(symbol), now()
            try:
                bars = self._history(ticker, start, end)
            except errors.YFPricesMissingError as error:
                if self._means_no_bars(error.yahoo_reason, ticker, exists):
                    return pd.DataFrame()
                raise
            return bars if bars.empty else self._finished(bars, ticker.history_metadata, asked_at)

        # Otherwise yfinance answers a broken connection as it does an unknown symbol.
        hidden, debug.hide_exceptions = debug.hide_exceptions, False
        try:
            # A reply that is not JSON raises `ValueError`, and one that is no chart `KeyError`.
            return _patiently("Yahoo", request, (errors.YFException, OSError, ValueError, KeyError))
        finally:
            debug.hide_exceptions = hidden

    def _history(self, ticker: Any, start: pd.Timestamp, end: pd.Timestamp) -> pd.DataFrame:
        try:
            options = {"interval": self._interval, "auto_adjust": False, "actions": False}
            return ticker.history(start=start, end=end, **options)
        except self._library.exceptions.YFTzMissingError:
            # This error hides Yahoo's reason. A request without dates needs no zone, so it raises
            # the real one.
            ticker.history(period="5d")
            raise

    @staticmethod
    def _means_no_bars(reason: str | None, ticker: Any, exists: bool) -> bool:
        """Whether a reply without prices says that there are none, rather than that it failed."""
        if reason is None:  # an empty chart still describes its symbol
            return "instrumentType" in ticker.history_metadata
        is_unknown = reason.startswith("No data found") and not exists
        return is_unknown or reason.startswith("Data doesn't exist")

    def _finished(self, bars: pd.DataFrame, about: Any, asked_at: pd.Timestamp) -> pd.DataFrame:
        daily = self.bar == clock.DAY
        bars = bars.rename(columns=lambda name: name.lower().replace(" ", "_"))
        # For shorter bars, yfinance's adjusted close is a copy of the close.
        bars = bars[[*FIELDS, "adj_close"] if daily else list(FIELDS)].astype(float)
        if about["instrumentType"] == "CRYPTOCURRENCY":
            bars["volume"] /= bars["close"]
        times = pd.DatetimeIndex(bars.index)
        ends, session_end = times + self.bar, about["currentTradingPeriod"]["regular"]["end"]
        quoted_at = min(asked_at, about.get("regularMarketTime") or asked_at)
        # The session's last bar is finished once the session is, even if it is a short one.
        is_over = (ends <= quoted_at) | ((times < session_end) & (session_end <= quoted_at))
        # The last quote is the last trade, which in a quiet market never reaches the bar's end.
        is_over |= ends + self._LONGEST_DELAY <= asked_at
        return bars.set_axis(times.tz_localize(None) if daily else times.tz_convert("UTC"))[is_over]


class Exchange(Vendor):
    adjusts = False
    usual_bars = 5000
    _SMALLEST_PAGE = 100

    def __init__(self, name: str, bar: pd.Timedelta) -> None:
        self._library, self._name = _extra("ccxt", "crypto"), name
        self.bar = self.longest_step = bar
        if name not in self._library.exchanges:
            hint = suggest(name, ["yahoo", *self._library.exchanges])
            raise UserError(f"vendor={name} is neither yahoo nor an exchange in ccxt. {hint}")
        self._exchange = getattr(self._library, name)({"enableRateLimit": True})
        offered = self._exchange.timeframes if self._exchange.has.get("fetchOHLCV") else None
        self._interval = _interval(bar, list(offered or ()), name)

    def pages(self, symbol: str, start: pd.Timestamp | None, end: pd.Timestamp) -> Iterator[Page]:
        assert start is not None, "`usual_bars` gives a start"
        since, days = start, None
        skips_days = self.bar < clock.DAY and "1d" in self._exchange.timeframes
        while since <= end:
            asked_at = now()
            if (bars := self._page(symbol, self._interval, since)) is None:
                return
            since, times = self._next(bars, since, self.bar), pd.DatetimeIndex(bars.index)
            if bars.empty and skips_days and since <= end:
                # Before a listing or after a delisting, skip to the next day with a daily bar.
                days = self._traded_days(symbol, since, end) if days is None else days
                days = [day for day in days if since < day + clock.DAY]
                since = max(since, days[0]) if days else end + self.bar
            is_over = times + self.bar <= asked_at
            if self.bar >= clock.DAY:  # an exchange's day may start at its own midnight
                times = times.round("D").tz_localize(None)
            done = (since - start) / (end + self.bar - start)
            yield Page(bars.set_axis(times)[is_over], min(done, 1.0))

    def _traded_days(
        self, symbol: str, start: pd.Timestamp, end: pd.Timestamp
    ) -> list[pd.Timestamp]:
        days: list[pd.Timestamp] = []
        since = start - clock.DAY
        while since <= end and (bars := self._page(symbol, "1d", since)) is not None:
            days.extend(bars.index)
            since = self._next(bars, since, clock.DAY)
        return days

    def _next(self, bars: pd.DataFrame, since: pd.Timestamp, bar: pd.Timedelta) -> pd.Timestamp:
        """Return the next page's start. Some exchanges look only one page ahead of `since`."""
        return since + self._SMALLEST_PAGE * bar if bars.empty else bars.index[-1] + bar

    def _page(self, symbol: str, interval: str, since: pd.Timestamp) -> pd.DataFrame | None:
        """Fetch one page of bars, indexed by start in UTC; None if the symbol is unknown."""
        errors, first = self._library, int(since.timestamp() * 1000)

        def request() -> list[list[float]] | None:
            try:
                self._exchange.load_markets()
                limit = self._exchange.feature_value(symbol, "fetchOHLCV", "limit")
                return self._exchange.fetch_ohlcv(symbol, interval, first, limit)
            except errors.BadSymbol:
                return None
            except errors.BaseError as error:
                # ccxt reports this status as it does an outage.
                reply = getattr(error.__context__, "response", None)
                if getattr(reply, "status_code", None) == HTTPStatus.UNAVAILABLE_FOR_LEGAL_REASONS:
                    raise UserError(
                        f"{self._name} does not serve your location (HTTP 451). "
                        "Choose another vendor=."
                    ) from error
                raise

        rows = _patiently(self._name, request, (errors.OperationFailed,), (errors.BaseError,))
        if rows is None:
            return None
        rows = [row[:6] for row in rows if row[0] >= first]
        table = pd.DataFrame(rows, columns=["time", *FIELDS], dtype=float)
        return table.set_index(pd.to_datetime(table.pop("time"), unit="ms", utc=True))


def _extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(f"This needs {module}. Install trl-trading's extra [{extra}].") from None


def _interval(bar: pd.Timedelta, offered: list[str], who: str) -> str:
    if (interval := clock.format_duration(bar).replace("min", "m")) not in offered:
        known = ", ".join(each.replace("m", "min") for each in offered if each[-1] in "smhdw")
        raise OptionError(
            "bar", f"={clock.format_duration(bar)} is not offered by {who}, only: {known}."
        )
    return interval


def _patiently(
    who: str,
    request: Callable[[], Any],
    passing: tuple[type[Exception], ...],
    lasting: tuple[type[Exception], ...] = (),
) -> Any:
    """Call `request`, retrying with backoff after a `passing` error such as a rate limit."""
    for wait in (*_WAITS, 0):
        try:
            return request()
        except (*passing, *lasting) as error:
            if not wait or not isinstance(error, passing):
                reason = " ".join(str(error).split())[:200]
                raise UserError(
                    f"The request to {who} failed ({type(error).__name__}: {reason}). "
                    "Check the connection, and try again later."
                ) from error
            time.sleep(wait)
