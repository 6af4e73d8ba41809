"""A stateful stand-in for Alpaca's trading API, which enforces its rules on orders."""

import json
import uuid
from decimal import Decimal

import pandas as pd

from tests.live.fakes.venue import KEY, SECRET, Refusal, Venue, query_of

CODES = {"deposit": "CSD", "dividend": "DIV", "interest": "INT", "split": "SPLIT", "fee": "FEE"}
CODES |= {"merger": "MA", "transfer in": "ACATS", "coin fee": "CFEE", "stock dividend": "DIV"}


def _id(number):
    return str(uuid.UUID(int=number))


def _stamp(time):
    return f"{time:%Y-%m-%dT%H:%M:%S}Z"


def _text(number):
    return f"{number:.9f}".rstrip("0").rstrip(".")


class FakeAlpaca(Venue):
    """`margin` is the buying power over equity. `whole` lists the assets that have no fractions."""

    arguments = ("broker=alpaca",)

    def __init__(self, cash=100_000.0, fee=0.0, margin=1, whole=()):
        super().__init__(cash, fee)
        self.margin, self.whole, self.account_id, self.lists_fees = margin, whole, _id(77), True
        self.exact = {}  # positions that have more digits than a float

    def whole_steps(self, quantity):
        return round(quantity, 9)

    def fill(self, order, quantity, price):
        super().fill(order, quantity, price)
        if self.fee and self.lists_fees:
            self.record("fee", amount=-self.activities[-1].fee, symbol=None)

    def split(self, symbol, ratio):
        self.positions[symbol] = round(self.positions[symbol] * ratio, 9)
        self.prices[symbol] /= ratio
        self.record("split", amount=0.0, symbol=symbol)

    @property
    def buying_power(self):
        """Open orders reserve it, and a sale frees it only once it has filled."""
        gross = sum(abs(q) * self.prices[name] for name, q in self.positions.items() if q)
        opening = [o for o in self.working() if o.quantity * self.positions[o.symbol] >= 0]
        reserved = sum(self._needs(each.symbol, each.quantity - each.filled) for each in opening)
        return self.margin * self.equity - gross - reserved

    def _needs(self, symbol, quantity):
        collar = 1.03 if quantity < 0 else self.ask * (1.02 if "/" in symbol else 1)
        return abs(quantity) * self.prices[symbol] * collar

    def refusal_for_funds(self):
        return Refusal(403, 40310000, "insufficient buying power")

    def error(self, code, message):
        return {"code": code or 40410000, "message": message}

    def route(self, method, path, query, headers, body):
        given = (headers.get("APCA-API-KEY-ID"), headers.get("APCA-API-SECRET-KEY"))
        if given != (KEY, SECRET):
            raise Refusal(401, 40110000, f"{given} is not authorized")
        query = query_of(query)
        match method, path.split("/")[2:]:
            case "GET", ["account"]:
                return 200, self._account()
            case "GET", ["positions"]:
                return 200, [self._position(name) for name, q in self.positions.items() if q]
            case "GET", ["clock"]:
                opens = self.now.normalize() + pd.Timedelta(hours=14.5)
                opens += pd.Timedelta(days=int(opens <= self.now))
                times = {"timestamp": self.now, "next_open": opens, "next_close": opens}
                return 200, {k: _stamp(v) for k, v in times.items()} | {"is_open": self.is_open}
            case "GET", ["assets", *symbol] if "/".join(symbol) in self.prices:
                return 200, self._asset("/".join(symbol))
            case "GET", ["stocks", "trades", "latest"] | ["crypto", "us", "latest", "trades"]:
                asked = set(query["symbols"].split(",")) & self.prices.keys()
                return 200, {"trades": {name: {"p": self.prices[name]} for name in asked}}
            case "GET", ["account", "activities"]:
                return 200, self._activities(query)
            case "POST", ["orders"]:
                return 200, self._order(self._submit(json.loads(body)))
            case "GET", ["orders:by_client_order_id"]:
                for order in self.orders:
                    if order.client_id == query["client_order_id"]:
                        return 200, self._order(order)
            case "DELETE", ["orders", name]:
                order = self.orders[uuid.UUID(name).int - 1]
                if order.status != "open":
                    raise Refusal(422, 42210000, "order is not cancelable")
                order.status = "canceled"
                return 204, None
        raise Refusal(404, 40410000, "not found")

    def _submit(self, request):
        symbol, size, name = request["symbol"], Decimal(request["qty"]), request["client_order_id"]
        quantity = float(size) if request["side"] == "buy" else -float(size)
        held, is_fraction, is_coin = self.positions[symbol], size % 1 != 0, "/" in symbol
        allowed = ("gtc", "ioc") if is_coin else ("day",)
        invalid = {
            "client_order_id must be unique": any(o.client_id == name for o in self.orders),
            "client_order_id is too long": len(name) > 48,
            "asset not found": symbol not in self.prices,
            "qty is not valid": size <= 0 or size.as_tuple().exponent < -9 or "notional" in request,
            "order notional is over 200000": is_coin and float(size) * self.prices[symbol] > 2e5,
            "sub-penny increment": Decimal(request.get("limit_price", 0)) % Decimal("0.01") != 0,
            "limit price required": ("limit_price" in request) != (request["type"] == "limit"),
            "invalid time_in_force": request["time_in_force"] not in allowed,
            "asset is not fractionable": is_fraction and symbol in self.whole,
            "fractional orders cannot be sold short": is_fraction and held + quantity < 0,
        }
        if problem := next((text for text, applies in invalid.items() if applies), None):
            raise Refusal(422, 40010001, problem)
        working = self.working(symbol)
        free = round(held + sum(o.quantity - o.filled for o in working if o.quantity * held < 0), 9)
        is_opening, value = quantity * held >= 0, self._needs(symbol, quantity)
        forbidden = {
            "insufficient qty available for order": not is_opening and abs(quantity) > abs(free),
            "insufficient balance": not is_opening and size > Decimal(self.exact.get(symbol, size)),
            "potential wash trade detected": any(o.quantity * quantity < 0 for o in working),
            "account is not allowed to short": held + quantity < 0
            and (self.margin == 1 or self.equity < 2000),
            "cost basis must be >= 1": is_opening and quantity > 0 and value < 1,
            "insufficient buying power": is_opening and value > self.buying_power + 1e-6,
        }
        if problem := next((text for text, applies in forbidden.items() if applies), None):
            raise Refusal(403, 40310000, problem)
        return self.place(name, symbol, quantity, limit=float(request.get("limit_price", 0)))

    def _account(self):
        money = {"cash": self.cash, "equity": self.equity, "buying_power": self.buying_power}
        flags = {"shorting_enabled": self.margin > 1, "trading_blocked": False}
        return (
            {"id": self.account_id, "status": "ACTIVE"}
            | flags
            | {k: _text(v) for k, v in money.items()}
        )

    def _asset(self, symbol):
        flags = dict.fromkeys(("tradable", "marginable", "shortable", "easy_to_borrow"), True)
        names = {"id": _id(1), "symbol": symbol, "name": symbol, "status": "active"}
        kind = {"class": "crypto" if "/" in symbol else "us_equity", "exchange": "NASDAQ"}
        return flags | names | kind | {"fractionable": symbol not in self.whole}

    def _position(self, symbol):
        held, price = self.positions[symbol], self.prices[symbol]
        unused = "unrealized_pl unrealized_plpc unrealized_intraday_pl unrealized_intraday_plpc"
        numbers = dict.fromkeys(f"{unused} change_today cost_basis".split(), 0)
        numbers |= dict.fromkeys(("avg_entry_price", "current_price", "lastday_price"), price)
        numbers |= {"qty": held, "qty_available": held, "market_value": held * price}
        return {name: _text(value) for name, value in numbers.items()} | {
            "qty": self.exact.get(symbol, _text(held)),
            "asset_id": _id(1),
            "symbol": symbol.replace("/", ""),
            "exchange": "NASDAQ",
            "asset_class": "us_equity",
            "asset_marginable": True,
            "side": "long" if held > 0 else "short",
        }

    def _order(self, order):
        status = order.status
        if status == "open":
            status = "partially_filled" if order.filled else "new" if self.is_open else "accepted"
        return {
            "id": _id(order.number),
            "client_order_id": order.client_id,
            "created_at": _stamp(order.time),
            "symbol": order.symbol,
            "notional": None,
            "qty": _text(abs(order.quantity)),
            "filled_qty": _text(abs(order.filled)),
            "filled_avg_price": _text(order.value / order.filled) if order.filled else None,
            "type": "market",
            "side": "buy" if order.quantity > 0 else "sell",
            "time_in_force": "day",
            "status": status,
        }

    def _activities(self, query):
        after, token = pd.Timestamp(query["after"]).tz_convert(None), query.get("page_token", "::0")
        rows = [each for each in self.activities[int(token.split("::")[1]) :] if each.time > after]
        size = min(int(query.get("page_size", 100)), 100)
        assert query["direction"] == "asc"
        return [self._activity(each) for each in rows[:size]]

    def _activity(self, each):
        name = {"id": f"{each.time:%Y%m%d%H%M%S}000::{each.number}"}
        if each.kind != "fill":
            times = {"date": _stamp(each.time.normalize()), "created_at": _stamp(each.time)}
            facts = {"activity_type": CODES[each.kind], "net_amount": _text(each.amount)}
            facts |= {"qty": _text(each.quantity)} if "quantity" in vars(each) else {}
            facts |= {"activity_sub_type": "SDIV"} if each.kind == "stock dividend" else {}
            return name | times | facts | ({"symbol": each.symbol} if each.symbol else {})
        return name | {
            "activity_type": "FILL",
            "transaction_time": _stamp(each.time),
            "type": "fill",
            "symbol": each.order.symbol,
            "side": "buy" if each.quantity > 0 else "sell",
            "qty": _text(abs(each.quantity)),
            "price": _text(each.price),
            "order_id": _id(each.order.number),
        }


class FakeAlpacaCoins(FakeAlpaca):
    """A sale's fee comes out of its proceeds at once, and is listed at the day's end."""

    arguments, suffix = ("broker=alpaca", "broker.symbols={A:A/USD,B:B/USD,C:C/USD}"), "/USD"
    unlisted = 0.0

    def fill(self, order, quantity, price):
        super().fill(order, quantity, price)
        fee = 0.0025 * max(-quantity, 0) * price
        self.cash, self.unlisted = self.cash - fee, self.unlisted + fee

    def end_day(self):
        self.record("coin fee", amount=-self.unlisted, symbol=None)
        self.unlisted = 0.0
