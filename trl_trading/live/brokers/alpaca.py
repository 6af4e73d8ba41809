"""Alpaca, through alpaca-py's REST client."""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import ROUND_DOWN, Decimal
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from trl_trading.errors import UserError
from trl_trading.live.brokers.base import (
    AccountSetup,
    Activity,
    ActivityKind,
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
from trl_trading.utils.options import NonNegative, Positive, checked

_DATA_HOST = "https://data.alpaca.markets"
_FINAL: dict[str, Any] = {name: name for name in ("filled", "canceled", "expired", "rejected")}
_FINAL["replaced"] = "canceled"  # by hand; the new order's fills are booked as trades by hand
_KINDS: dict[ActivityKind, str] = {
    "dividend": "DIV.*|CGD",
    "interest": "INT.*",
    "fee": "C?FEE|PT[CR]",
    "split": "S?SP(LIT)?",
    "transfer": "CS[DW]|TRANS|JNL.?|ACAT[CS]|FOPT",
}
_OPTION = re.compile(r"[A-Z]+\d{6}[CP]\d{8}")
_PAGE = 100
_MIN_PURCHASE, _MAX_COIN_ORDER = 1.0, 200_000.0  # dollars
_COLLAR = 1.02  # a purchase of coins must be covered at this multiple of the price
_COIN_FEE = 0.003  # it takes up to 0.25% from a sale's proceeds, and lists that at the day's end


@checked
class Alpaca(Broker):
    """US shares and coins at Alpaca. Keys come from APCA_API_KEY_ID and APCA_API_SECRET_KEY.

    Args:
        url: another address, for orders and prices alike.
        symbols: the broker's symbol for each asset that the data names otherwise.
    """

    short_margin, takes_limit_orders = 1.03, True

    def __init__(
        self,
        live: bool = False,
        url: str | None = None,
        symbols: dict[str, str] | None = None,
        timeout: Positive = 10.0,
        grace_period: NonNegative = 1.0,  # short, since Alpaca also refuses an id that it has seen
    ) -> None:
        super().__init__(live, timeout, grace_period)
        url = checked_url(url, live, ["paper-api.alpaca.markets"])
        self.url, self.symbols = url and url.removesuffix("/v2"), symbols or {}

    def connect(self, setup: AccountSetup) -> None:
        trading = import_extra("alpaca.trading.client", "alpaca")
        self._error = import_extra("alpaca.common.exceptions", "alpaca").APIError
        keys = environment_keys("APCA_API_KEY_ID", "APCA_API_SECRET_KEY")
        self._symbols = broker_symbols(setup, self.symbols)
        for symbol in self._symbols.values():
            if re.search(r"/(?!USD$)|..USD[TC]$", symbol):
                raise UserError(
                    f"Alpaca pays for {symbol} with another coin, and the account counts in "
                    "dollars. Name the pair in USD, as in 'broker.symbols={BTC/USDT:BTC/USD}'."
                )
        if any("/" in symbol for symbol in self._symbols.values()):
            self.purchase_margin, self.unlisted_fee = _COLLAR, _COIN_FEE
        self._held: dict[str, str] = {}  # as text, since a float loses the last of nine decimals
        # Positions name the pair BTC/USD as BTCUSD.
        self._assets = {s.replace("/", ""): asset for asset, s in self._symbols.items()}
        self._rules: dict[str, dict[str, Any]] = {}
        client = trading.TradingClient(
            *keys, paper=not self.live, raw_data=True, url_override=self.url
        )
        # The client would resend an order after a 504, and wait for ever. It has no options for
        # either, so tests hold these two private attributes to their effect.
        client._retry = 0
        client._session.request = partial(client._session.request, timeout=self.timeout)
        self._client = client

    def balance(self) -> Balance:
        account, positions = self._get("/account"), {}
        for each in self._get("/positions"):
            quantity = float(each["qty"])
            if asset := self._asset(each):
                self._held[asset] = each["qty"].removeprefix("-")
                positions[asset] = -abs(quantity) if each.get("side") == "short" else quantity
        power = account.get("buying_power")
        if any("/" in symbol for symbol in self._symbols.values()):
            power = account.get("non_marginable_buying_power", power)
        return Balance(account["cash"], positions, power, account.get("id", ""))

    def submit(self, order: Order) -> OrderStatus:
        symbol, size = self._symbols[order.asset], abs(order.quantity)
        held = self._held.get(order.asset, "0")
        request = {
            "symbol": symbol,
            "qty": held if size == float(held) else np.format_float_positional(size, 9, trim="-"),
            "side": "buy" if order.quantity > 0 else "sell",
            "type": "market",
            "time_in_force": "gtc" if "/" in symbol else "day",
            "client_order_id": order.client_id,
        }
        if order.limit_price:
            price = np.format_float_positional(order.limit_price, trim="-")
            request |= {"type": "limit", "limit_price": price}
        try:
            return _status(self._client.post("/orders", request))
        except self._error as error:
            if error.status_code in (400, 403, 404, 422) and "unique" not in str(error):
                raise OrderRejected(_message(error)) from None
            raise

    def find_order(self, order: Order) -> OrderStatus | None:
        query = {"client_order_id": order.client_id}
        try:
            return _status(self._client.get("/orders:by_client_order_id", query))
        except self._error as error:
            if error.status_code != 404:
                raise
        return None

    def cancel(self, order: Order) -> None:
        try:
            self._client.delete(f"/orders/{order.id}")
        except self._error as error:
            if error.status_code != 422:  # it is too late, and the next look-up says why
                raise

    def activities(self, since: pd.Timestamp) -> Iterator[Activity]:
        query = {"after": f"{since:%Y-%m-%dT%H:%M:%SZ}", "direction": "asc", "page_size": _PAGE}
        seen: set[str] = set()
        while True:
            page = self._get("/account/activities", query, missing=[])
            new = [each for each in page if each["id"] not in seen]
            seen.update(each["id"] for each in new)
            yield from filter(None, map(self._activity, new))
            if len(new) < _PAGE:
                return
            query["page_token"] = page[-1]["id"]

    def prices(self, assets: Sequence[str]) -> Mapping[str, float]:
        """Return the latest trades or, without market data, the marks of the positions."""
        found, symbols = dict[str, float](), [self._symbols[asset] for asset in assets]
        for version, path, is_pair, query in (
            ("v2", "/stocks/trades/latest", False, {"feed": "iex"}),
            ("v1beta3", "/crypto/us/latest/trades", True, {}),
        ):
            if chosen := ",".join(s for s in symbols if ("/" in s) == is_pair):
                where = {"base_url": self.url or _DATA_HOST, "api_version": version}
                try:
                    reply = self._client.get(path, query | {"symbols": chosen}, **where)
                except self._error as error:
                    if error.status_code not in (400, 401, 403, 404, 405, 422, 501):
                        raise
                    continue
                trades = (reply.get("trades") or {}).items()
                found |= {self._asset({"symbol": s}): float(trade["p"]) for s, trade in trades}
        if set(assets) - set(found):
            marked = (each for each in self._get("/positions") if each.get("current_price"))
            found = {self._asset(each): float(each["current_price"]) for each in marked} | found
        return found

    def clock(self) -> Clock:
        if not (reply := self._get("/clock", missing={})):
            return super().clock()
        if all("/" in symbol for symbol in self._symbols.values()):
            return Clock(reply["timestamp"])
        return Clock(reply["timestamp"], reply["is_open"], reply.get("next_open"))

    def round_quantity(self, asset: str, quantity: float, price: float, position: float) -> float:
        if quantity == -position:
            return quantity
        rules = self._rules_of(asset)
        is_short = min(position, position + quantity) < 0
        step = rules.get("min_trade_increment") or "1e-9"
        step = Decimal(step if rules.get("fractionable", True) and not is_short else 1)
        steps = (Decimal(f"{abs(quantity):.14g}") / step).to_integral_value(ROUND_DOWN)
        size = float(steps * step)
        is_small = quantity > 0 and not is_short and size * price < _MIN_PURCHASE
        if is_small or size < float(rules.get("min_order_size") or 0):
            return 0.0
        return size if quantity > 0 else -size

    def tick_size(self, asset: str, price: float) -> float:
        if "/" in self._symbols[asset]:
            return float(self._rules_of(asset).get("price_increment") or 1e-9)
        return 0.01 if price >= 1 else 0.0001

    def max_quantity(self, asset: str, price: float) -> float:
        is_capped = "/" in self._symbols[asset] and price > 0
        return _MAX_COIN_ORDER / (price * _COLLAR**2) if is_capped else np.inf

    def _rules_of(self, asset: str) -> dict[str, Any]:
        if asset not in self._rules:
            path = f"/assets/{quote(self._symbols[asset], safe='')}"
            self._rules[asset] = self._get(path, missing={})
        return self._rules[asset]

    def _get(self, path: str, query: dict[str, Any] | None = None, missing: Any = None) -> Any:
        """Make one request. `missing` stands for the reply if there is no such thing."""
        try:
            return self._client.get(path, query)
        except self._error as error:
            if error.status_code == 404 and missing is not None:
                return missing
            if error.status_code in (401, 403):
                kind = "live" if self.live else "paper"
                raise UserError(
                    f"Alpaca refused the keys. Export those of your {kind} account as "
                    "APCA_API_KEY_ID and APCA_API_SECRET_KEY."
                ) from None
            raise

    def _asset(self, reply: Mapping[str, Any]) -> str:
        """Return the policy's asset that a reply is about, or "" for any other."""
        return self._assets.get((reply.get("symbol") or "").replace("/", ""), "")

    def _activity(self, reply: Mapping[str, Any]) -> Activity | None:
        code, asset = reply["activity_type"], self._asset(reply)
        time = reply.get("transaction_time") or reply.get("created_at") or reply.get("date")
        quantity, amount = (float(reply.get(name) or 0) for name in ("qty", "net_amount"))
        if reply.get("status") == "canceled":
            return None
        if code == "FILL":
            quantity = abs(quantity) if reply["side"] == "buy" else -abs(quantity)
            price, order = float(reply["price"]), reply.get("order_id") or ""
            if asset:
                return Activity(reply["id"], time, "fill", asset, quantity, price, order_id=order)
            amount = -quantity * price * (100 if _OPTION.fullmatch(reply["symbol"]) else 1)
        kind = next((k for k, codes in _KINDS.items() if re.fullmatch(codes, code)), None)
        if reply.get("symbol") and not asset:  # money to or from an asset outside the policy
            return Activity(reply["id"], time, "transfer", amount=amount)
        if kind is None:  # such as a merger, whose effect is for the user to accept
            return None
        moved = quantity if asset and (kind == "transfer" or code == "CFEE") else 0.0
        if reply.get("activity_sub_type") == "SDIV":  # a dividend in shares is a small split
            kind = "split"
        return Activity(reply["id"], time, kind, asset, moved, amount=amount)


def _status(reply: Mapping[str, Any]) -> OrderStatus:
    filled, price = (float(reply.get(name) or 0) for name in ("filled_qty", "filled_avg_price"))
    return OrderStatus(reply["id"], _FINAL.get(reply["status"], "open"), abs(filled), price)


def _message(error: Any) -> str:
    try:
        return str(error.message)
    except (ValueError, LookupError, TypeError):
        return str(error) or f"HTTP {error.status_code}"
