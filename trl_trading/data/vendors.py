"""Fetching one symbol's finished bars, from Yahoo or from a crypto exchange."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar

import pandas as pd

from trl_trading.data import clock
from trl_trading.errors import OptionError, UserError
from trl_trading.options import suggest

FIELDS = ("open", "high", "low", "close", "volume")
_WAITS = (2, 8, 30, 60)  # seconds before each further try


def now() -> pd.Timestamp:
    return pd.Timestamp.now("UTC")


class Vendor(ABC):
    """
    Attributes:
        adjusts: whether it restates old prices after a split or a dividend.
    """

    adjusts: ClassVar[bool]
    bar: pd.Timedelta

    @abstractmethod
    def fetch(self, symbol: str, start: pd.Timestamp | None, end: pd.Timestamp) -> pd.DataFrame:
        """Bars by their start: a local date, or else a time in UTC. Empty if there are none."""


class Yahoo(Vendor):
    adjusts = True
    # For each interval: how many days back Yahoo has it, and how many one request may span.
    _LIMITS: ClassVar[dict[str, tuple[int, int]]] = {
        "1m": (29, 7),
        **dict.fromkeys(("2m", "5m", "15m", "30m"), (59, 59)),
        "1h": (729, 729),
        "1d": (36_000, 36_000),
    }

    def __init__(self, bar: pd.Timedelta) -> None:
        self._library, self.bar = _extra("yfinance", "yahoo"), bar
        self._interval = _interval(bar, list(self._LIMITS), "Yahoo")

    def fetch(self, symbol: str, start: pd.Timestamp | None, end: pd.Timestamp) -> pd.DataFrame:
        reach, span = (pd.Timedelta(days=days) for days in self._LIMITS[self._interval])
        # A local date may begin up to a day before the same date in UTC.
        start = now() - reach if start is None else max(start - clock.DAY, now() - reach)
        ticker, pages = self._library.Ticker(symbol), []
        while start < end:
            page = self._page(ticker, start, start := min(start + span, end))
            if not page.empty:
                pages.append(page)
                about = ticker.history_metadata  # a failed request would clear it
                session_end = about["currentTradingPeriod"]["regular"]["end"]
                in_money = about["instrumentType"] == "CRYPTOCURRENCY"
        if not pages:
            return pd.DataFrame()
        bars = pd.concat(pages).rename(columns=lambda name: name.lower().replace(" ", "_"))
        bars = bars[[*FIELDS, "adj_close"]].astype(float)
        if in_money:
            bars["volume"] /= bars["close"]
        times = pd.DatetimeIndex(bars.index)
        # The session's last bar is finished once the session is, even if it is a short one.
        is_over = (times + self.bar <= now()) | ((times < session_end) & (session_end <= now()))
        daily = self.bar == clock.DAY
        return bars.set_axis(times.tz_localize(None) if daily else times.tz_convert("UTC"))[is_over]

    def _page(self, ticker: Any, start: pd.Timestamp, end: pd.Timestamp) -> pd.DataFrame:
        errors, debug = self._library.exceptions, self._library.config.debug

        def request() -> pd.DataFrame:
            try:
                options = {"interval": self._interval, "auto_adjust": False, "actions": False}
                return ticker.history(start=start, end=end, **options)
            except errors.YFTickerMissingError:
                return pd.DataFrame()

        # Otherwise yfinance answers a broken connection as it does an unknown symbol.
        hidden, debug.hide_exceptions = debug.hide_exceptions, False
        try:
            passing = (errors.YFRateLimitError, OSError)
            return _patiently("Yahoo", request, passing, (errors.YFException, ValueError))
        finally:
            debug.hide_exceptions = hidden


class Exchange(Vendor):
    adjusts = False
    _USUAL_BARS = 5000
    _SMALLEST_PAGE = 100

    def __init__(self, name: str, bar: pd.Timedelta) -> None:
        self._library, self._name, self.bar = _extra("ccxt", "crypto"), name, bar
        if name not in self._library.exchanges:
            hint = suggest(name, ["yahoo", *self._library.exchanges])
            raise UserError(f"vendor={name} is neither yahoo nor an exchange in ccxt. {hint}")
        self._exchange = getattr(self._library, name)({"enableRateLimit": True})
        offered = self._exchange.timeframes if self._exchange.has.get("fetchOHLCV") else None
        self._interval = _interval(bar, list(offered or ()), name)

    def fetch(self, symbol: str, start: pd.Timestamp | None, end: pd.Timestamp) -> pd.DataFrame:
        step = self.bar // pd.Timedelta("1ms")
        last = int(end.timestamp() * 1000)
        since = last - self._USUAL_BARS * step if start is None else int(start.timestamp() * 1000)
        rows, errors = [], self._library

        def request() -> list[list[float]] | None:
            try:
                return self._exchange.fetch_ohlcv(symbol, self._interval, since)
            except errors.BadSymbol:
                return None

        while since <= last:
            page = _patiently(self._name, request, (errors.NetworkError,), (errors.BaseError,))
            if page is None:
                break
            rows += (page := [row[:6] for row in page if row[0] >= since])
            # Some exchanges answer with nothing for a page that lies before the listing.
            since = int(page[-1][0]) + step if page else since + self._SMALLEST_PAGE * step
        table = pd.DataFrame(rows, columns=["time", *FIELDS], dtype=float)
        times = pd.DatetimeIndex(pd.to_datetime(table.pop("time"), unit="ms", utc=True))
        is_over = times + self.bar <= now()
        if self.bar >= clock.DAY:  # an exchange's day may start at its own midnight
            times = times.round("D").tz_localize(None)
        return table.set_axis(times)[is_over]


def _extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(f"This needs {module}. Install trl-trading's extra [{extra}].") from None


def _interval(bar: pd.Timedelta, offered: list[str], who: str) -> str:
    if (interval := clock.as_text(bar).replace("min", "m")) not in offered:
        known = ", ".join(each.replace("m", "min") for each in offered if each[-1] in "smhdw")
        raise OptionError("bar", f"={clock.as_text(bar)} is not offered by {who}, only: {known}.")
    return interval


def _patiently(
    who: str,
    request: Callable[[], Any],
    passing: tuple[type[Exception], ...],
    lasting: tuple[type[Exception], ...],
) -> Any:
    """Wait and try again after a `passing` error, such as a rate limit."""
    for wait in (*_WAITS, 0):
        try:
            return request()
        except (*passing, *lasting) as error:
            if not wait or not isinstance(error, passing):
                reason = " ".join(str(error).split())[:200]
                raise UserError(
                    f"The request to {who} failed ({type(error).__name__}: {reason}). Nothing was "
                    "written. Check the connection, and try again later."
                ) from error
            time.sleep(wait)
