"""Crypto exchanges through ccxt: spot markets, and perpetuals that settle in the quote currency."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import pandas as pd

from trl_trading.errors import OptionError, UserError
from trl_trading.live.brokers.base import (
    AccountSetup,
    Activity,
    Balance,
    Broker,
    Clock,
    Order,
    OrderRejected,
    OrderStatus,
    broker_symbols,
    checked_url,
    environment_keys,
    import_extra,
)
from trl_trading.utils.options import NonNegative, Positive, checked, suggest

_FINAL: dict[str, Any] = {name: name for name in ("canceled", "expired", "rejected")}
_FINAL["closed"] = "filled"
_SANDBOXES = ("testnet.binance.vision", "testnet.binancefuture.com")
_SANDBOXES += ("demo-api.binance.com", "demo-fapi.binance.com")  # type: ignore[assignment]
# The kinds of a futures account's income that are neither a fill nor funding.
_INCOME = dict.fromkeys(("COMMISSION_REBATE", "REFERRAL_KICKBACK", "API_REBATE"), "fee")
_INCOME |= {"FEE_RETURN": "fee", "INSURANCE_CLEAR": "fee", "CONTEST_REWARD": "transfer"}
_INCOME |= dict.fromkeys(("TRANSFER", "INTERNAL_TRANSFER", "WELCOME_BONUS"), "transfer")
_REMEDIES = {
    "-2015": "These keys may not trade. Enable trading for them, and allow this machine's address.",
    "-4061": "The account is in hedge mode. Set it to one-way mode.",
}
_PAGE = 1000
_WEEK = 7 * 86_400_000  # milliseconds; the longest span that Binance lists trades for
_RECEIVE_WINDOW = 5000  # milliseconds; Binance drops a request that takes longer to arrive
# ccxt logs each request's headers, which hold the key, so it gets a logger that no handler sees.
_SILENT = logging.Logger("ccxt", logging.CRITICAL)


@checked
class Ccxt(Broker):
    """Binance. Keys come from BINANCE_API_KEY and BINANCE_SECRET, which may be a PEM key.

    Args:
        exchange: `binance`. For any other exchange, use `Manual`.
        url: another address, for orders and prices alike.
        symbols: the broker's symbol for each asset that the data names otherwise.
    """

    takes_limit_orders = True

    def __init__(
        self,
        exchange: str = "binance",
        live: bool = False,
        url: str | None = None,
        symbols: dict[str, str] | None = None,
        timeout: Positive = 10.0,
        grace_period: NonNegative = 6.0,  # a second more than the receive window
    ) -> None:
        super().__init__(live, timeout, grace_period)
        if exchange != "binance":
            raise OptionError("exchange", f"={exchange} is not supported. Use broker=manual.")
        self.exchange, self.symbols = exchange, symbols or {}
        self.url = checked_url(url, live, _SANDBOXES)

    def connect(self, setup: AccountSetup) -> None:
        self._ccxt = import_extra("ccxt", "crypto")
        symbols = broker_symbols(setup, self.symbols)
        self._is_swap = any(":" in symbol for symbol in symbols.values())
        if setup.on_margin and not self._is_swap:
            raise UserError(
                "A spot market cannot sell short or borrow, as this policy may. Name perpetuals, "
                "as in 'broker.symbols={BTC/USDT:BTC/USDT:USDT}', or train without env.short and "
                "env.leverage."
            )
        self._client = self._new_client()
        self._client.load_markets()
        self._optional(self._client.load_time_difference)  # Binance refuses a clock that is fast
        self._others, self._fee_prices = set(setup.others), dict[str, float]()
        self._markets = {asset: self._market(asset, symbol) for asset, symbol in symbols.items()}
        self._currency, *others = {market["quote"] for market in self._markets.values()}
        if others:
            raise UserError(
                f"The assets are priced in both {self._currency} and {others[0]}, but an account "
                "has one currency. Trade pairs with the same quote currency."
            )
        coins = () if self._is_swap else self._markets.items()
        self._coins = {market["base"]: asset for asset, market in coins}

    def balance(self) -> Balance:
        try:
            found = self._client.fetch_balance()
        except self._ccxt.AuthenticationError:
            kind, name = "live" if self.live else "sandbox", self.exchange.upper()
            raise UserError(
                f"{self.exchange} refused the keys. Export those of your {kind} account as "
                f"{name}_API_KEY and {name}_SECRET."
            ) from None
        if not isinstance(found["info"], dict):
            raise self._ccxt.BadResponse("the balance is not JSON")
        cash = found["total"].get(self._currency) or 0.0
        if self._is_swap:
            return self._swap_balance(cash, found["info"])
        held = {asset: found["total"].get(coin) or 0.0 for coin, asset in self._coins.items()}
        for coin, amount in found["total"].items():
            if amount and coin not in self._coins and self._pair(coin) in self._client.markets:
                held[self._pair(coin)] = amount
                self._others.add(self._pair(coin))
        free = found["free"].get(self._currency) or 0.0
        return Balance(cash, held, free, str(found["info"].get("uid", "")))

    def submit(self, order: Order) -> OrderStatus:
        market, ccxt = self._markets[order.asset], self._ccxt
        params: dict[str, Any] = {"clientOrderId": order.client_id}
        if self._is_swap and order.reduce_only:
            params["reduceOnly"] = True
        side = "buy" if order.quantity > 0 else "sell"
        amount = float(f"{abs(order.quantity) / _size(market):.14g}")
        refusals = (ccxt.InsufficientFunds, ccxt.BadRequest, ccxt.AuthenticationError)
        refusals += (ccxt.InvalidOrder, ccxt.OperationRejected)  # type: ignore[assignment]
        try:
            reply = self._client.create_order(
                market["symbol"],
                "limit" if order.limit_price else "market",
                side,
                amount,
                order.limit_price,
                params,
            )
        except ccxt.BaseError as error:
            for code, remedy in _REMEDIES.items():
                if re.search(rf'"code": ?{code}\b', str(error)):
                    raise UserError(f"{remedy} Then run this again.") from None
            if not isinstance(error, refusals) or "duplicate" in str(error).lower():
                raise
            raise OrderRejected(str(error)) from None
        return self._status(reply, market)

    def find_order(self, order: Order) -> OrderStatus | None:
        market = self._markets[order.asset]
        try:
            reply = self._client.fetch_order_with_client_order_id(order.client_id, market["symbol"])
        except self._ccxt.OrderNotFound:
            if order.id is None:
                return None
            try:
                reply = self._client.fetch_order(order.id, market["symbol"])
            except self._ccxt.OrderNotFound:
                return None
        return self._status(reply, market)

    def cancel(self, order: Order) -> None:
        try:
            self._client.cancel_order(order.id, self._markets[order.asset]["symbol"])
        except self._ccxt.OrderNotFound:  # it is too late, and the next look-up says why
            return

    def activities(self, since: pd.Timestamp) -> Iterator[Activity]:
        client, start = self._client, since.value // 10**6
        for asset, market in self._markets.items():
            for trade in self._history(client.fetch_my_trades, market["symbol"], start):
                yield from self._fill(asset, trade, market)
        if not self._is_swap:
            yield from self._transfers(start)
            for symbol in sorted(self._others & client.markets.keys()):
                for trade in self._history(client.fetch_my_trades, symbol, start):
                    yield from self._fill(symbol, trade, client.markets[symbol])
            return
        assets = {market["symbol"]: asset for asset, market in self._markets.items()}
        for each in self._history(client.fetch_funding_history, None, start):
            if each["code"] == self._currency:
                name = f"funding {each['symbol']} {each['id']}"
                asset = assets.get(each["symbol"], "")
                kind: Any = "funding" if asset else "transfer"
                yield Activity(name, _time(each), kind, asset, amount=each["amount"])
        for each in self._history(client.fetch_ledger, None, start):
            code, symbol = each["info"]["incomeType"], each["info"].get("symbol")
            is_other = symbol and symbol not in (own["id"] for own in self._markets.values())
            kind = "transfer" if is_other and code != "FUNDING_FEE" else _INCOME.get(code)
            if kind and each["currency"] == self._currency:
                name = f"{code.lower()} {each['id']}"
                yield Activity(name, _time(each), kind, amount=float(each["info"]["income"]))

    def prices(self, assets: Sequence[str]) -> Mapping[str, float]:
        fetch = self._client.fetch_ticker
        tickers = {asset: self._optional(fetch, self._markets[asset]["symbol"]) for asset in assets}
        return {asset: each["last"] for asset, each in tickers.items() if each and each["last"]}

    def clock(self) -> Clock:
        now = self._optional(self._client.fetch_time)
        return Clock(pd.Timestamp(now, unit="ms")) if now else super().clock()

    def round_quantity(self, asset: str, quantity: float, price: float, position: float) -> float:
        market = self._markets[asset]
        try:
            wanted = float(f"{abs(quantity) / _size(market):.14g}")
            amount = float(self._client.amount_to_precision(market["symbol"], wanted))
        except self._ccxt.InvalidOrder:
            return 0.0
        least = {name: market["limits"][name]["min"] or 0 for name in ("amount", "cost")}
        size, is_exempt = amount * _size(market), self._is_swap and quantity * position < 0
        if amount < least["amount"] or (size * price < least["cost"] and not is_exempt):
            return 0.0
        return size if quantity > 0 else -size

    def tick_size(self, asset: str, price: float) -> float:
        return self._markets[asset]["precision"]["price"] or 0.0

    def max_quantity(self, asset: str, price: float) -> float:
        market = self._markets[asset]
        limits = (market["limits"].get(name, {}).get("max") for name in ("amount", "market"))
        return min(filter(None, limits), default=math.inf) * _size(market)

    def _pair(self, coin: str) -> str:
        return f"{coin}/{self._currency}" + f":{self._currency}" * self._is_swap

    def _new_client(self) -> Any:
        key, secret = environment_keys("BINANCE_API_KEY", "BINANCE_SECRET")
        options: dict[str, Any] = {"defaultType": "swap" if self._is_swap else "spot"}
        options["maxRetriesOnFailure"] = 0  # or ccxt would repeat an order
        options |= {"fetchMarkets": {"types": ["linear" if self._is_swap else "spot"]}}
        options |= {"fetchCurrencies": False, "fetchMargins": False, "recvWindow": _RECEIVE_WINDOW}
        settings = {"timeout": int(1000 * self.timeout), "options": options, "logger": _SILENT}
        client = self._ccxt.binance({"apiKey": key, "secret": secret} | settings)
        if not (self.live or self.url):  # its sandboxes are no more than other addresses
            (client.enable_demo_trading if self._is_swap else client.set_sandbox_mode)(True)
        if self.url is not None:
            paths = {name: urlsplit(each).path for name, each in client.urls["api"].items()}
            client.urls["api"] = {name: self.url + path for name, path in paths.items()}
        # ccxt raises one error for a page that does not exist and for an outage.
        client.session.hooks["response"].append(self._note_status)
        return client

    def _note_status(self, response: Any, **_: Any) -> None:
        self._http_status = response.status_code

    def _optional(self, fetch: Callable[..., Any], *arguments: Any) -> Any:
        """Return None where the exchange, its sandbox or these keys do not offer a request."""
        self._http_status = 0
        try:
            return fetch(*arguments)
        except (self._ccxt.NotSupported, self._ccxt.AuthenticationError):
            return None
        except self._ccxt.BaseError:
            if self._http_status in (404, 405, 501):
                return None
            raise

    def _history(self, fetch: Callable[..., Any], of: str | None, start: int) -> list[Any]:
        """List all records from `start` on, page by page and, for perpetuals, week by week."""
        found: list[Any] = []
        while (page := self._optional(fetch, of, start, _PAGE)) is not None:
            found += page
            if len(page) == _PAGE:
                start = max(page[-1]["timestamp"], start + 1)
            elif self._is_swap and start + _WEEK < self.clock().now.value // 10**6:
                start += _WEEK
            else:
                break
        return found

    def _market(self, asset: str, symbol: str) -> Any:
        client, kind = self._client, "perpetual" if self._is_swap else "spot"
        offered = {
            name: market
            for name, market in client.markets.items()
            if (market["swap"] and market["linear"] if self._is_swap else market["spot"])
        }
        by_id = {market["id"]: market for market in offered.values()}
        if (market := offered.get(symbol) or by_id.get(symbol)) is None:
            raise UserError(
                f"{self.exchange} has no {kind} market {symbol!r}. Name it, as in "
                f"'broker.symbols={{{asset}:SYMBOL}}'. {suggest(symbol, offered)}"
            )
        return market

    def _swap_balance(self, margin: float, info: Any) -> Balance:
        assets = {market["symbol"]: asset for asset, market in self._markets.items()}
        held, entry_value, unrealized = {}, 0.0, 0.0
        for each in self._client.fetch_positions():
            unrealized += each["unrealizedPnl"] or 0.0
            if (asset := assets.get(each["symbol"])) is None or not each["contracts"]:
                continue
            if each["hedged"]:
                raise UserError(_REMEDIES["-4061"])
            size = each["contracts"] * _size(self._markets[asset])
            held[asset] = -size if each["side"] == "short" else size
            entry_value += held[asset] * each["entryPrice"]
        # Binance's own figure does not move with prices between the two requests.
        rows = info.get("assets", ())
        wallet = next((r.get("walletBalance") for r in rows if r["asset"] == self._currency), None)
        return Balance(float(wallet or margin - unrealized) - entry_value, held)

    def _status(self, reply: Mapping[str, Any], market: Any) -> OrderStatus:
        if not reply.get("id"):
            raise self._ccxt.BadResponse("the reply has no order id")
        filled, price = (reply["filled"] or 0.0) * _size(market), reply["average"] or 0.0
        return OrderStatus(reply["id"], _FINAL.get(reply["status"], "open"), filled, price)

    def _fill(self, asset: str, trade: Mapping[str, Any], market: Any) -> Iterator[Activity]:
        """Yield a fill, and any fee that was taken in a coin, as in BNB."""
        name, time, fee = f"{trade['symbol']} {trade['id']}", _time(trade), trade["fee"] or {}
        size, cost, coin = (
            trade["amount"] * _size(market),
            fee.get("cost"),
            str(fee.get("currency")),
        )
        quantity, order = size if trade["side"] == "buy" else -size, trade["order"] or ""
        paid = cost if coin == self._currency else 0.0
        is_outside = asset in self._markets and coin not in self._coins
        if cost and is_outside and self._pair(coin) in self._client.markets:
            # A coin outside the policy paid it, so that much money has come into the account.
            if coin not in self._fee_prices:
                ticker = self._optional(self._client.fetch_ticker, self._pair(coin))
                self._fee_prices[coin] = (ticker and ticker["last"]) or 0.0
            paid = cost * self._fee_prices[coin]
            yield Activity(f"{name} fee", time, "transfer", amount=paid)
        yield Activity(
            name, time, "fill", asset, quantity, trade["price"], paid or 0, order_id=order
        )
        if cost and coin in self._coins:
            yield Activity(f"{name} fee", time, "fee", self._coins[coin], -cost, order_id=order)

    def _transfers(self, start: int) -> Iterator[Activity]:
        for fetch, sign in (self._client.fetch_deposits, 1), (self._client.fetch_withdrawals, -1):
            for each in self._optional(fetch, None, start) or ():
                # A withdrawal leaves the balance at once, and a deposit joins it when it is done.
                if each["status"] != "ok" and (sign > 0 or each["status"] != "pending"):
                    continue
                fee = (each["fee"] or {}).get("cost") or 0.0
                name, moved = f"transfer {each['id']}", sign * each["amount"] - fee * (sign < 0)
                if each["currency"] == self._currency:
                    yield Activity(name, _time(each), "transfer", amount=moved)
                elif asset := self._coins.get(each["currency"]):
                    yield Activity(name, _time(each), "transfer", asset, moved)


def _size(market: Mapping[str, Any]) -> float:
    return market["contractSize"] or 1.0


def _time(record: Mapping[str, Any]) -> pd.Timestamp:
    return pd.Timestamp(record["timestamp"], unit="ms")
