"""Stateful stand-ins for Binance's spot and perpetual APIs, which enforce its rules on orders.

As at Binance, a client id is unique among open orders only, so a filled order can trade twice.
"""

import base64
import hmac
import time
from collections import defaultdict
from decimal import Decimal

from tests.live.fakes.venue import KEY, SECRET, Refusal, Venue, query_of

STATUSES = {
    "filled": "FILLED",
    "canceled": "CANCELED",
    "expired": "EXPIRED",
    "rejected": "REJECTED",
}


def _ms(moment):
    return moment.value // 10**6


def _text(number):
    return f"{number:.10f}"


class FakeBinance(Venue):
    """Spot markets against USDT. With `fee_in_coin`, a purchase pays its fee in what it buys.

    Attributes:
        fee_coin: pays every fee while it lasts, as BNB does.
        most: the largest market order.
        behind: if set, its clock is this many seconds behind ours, and it checks each request's.
        public_key: checks the signatures, in place of the secret.
        order_error: the refusal that every order gets.
    """

    fee_coin = behind = public_key = order_error = None
    most, tick = "9000000", "0.00000001"

    arguments = ("broker=ccxt", "broker.symbols={A:A/USDT,B:B/USDT,C:C/USDT}")

    def __init__(self, cash=100_000.0, fee=0.0, step="0.00000001", least=0.0, fee_in_coin=False):
        super().__init__(cash, fee)
        self.step, self.least, self.fee_in_coin = step, least, fee_in_coin

    def whole_steps(self, quantity):
        return float(Decimal(f"{quantity:.14g}") // Decimal(self.step) * Decimal(self.step))

    def fill(self, order, quantity, price):
        super().fill(order, quantity, price)
        trade = self.activities[-1]
        trade.currency = "USDT"
        coin = self.fee_coin
        if coin and self.positions[coin] >= (due := round(trade.fee / self.prices[coin], 8)):
            self.cash += trade.fee
            trade.fee, trade.currency = due, coin
            self.positions[coin] = round(self.positions[coin] - due, 9)
        elif self.fee_in_coin and quantity > 0:
            self.cash += trade.fee
            trade.fee, trade.currency = round(quantity * self.fee, 8), order.symbol
            self.positions[order.symbol] = round(self.positions[order.symbol] - trade.fee, 9)

    def refusal_for_funds(self):
        return Refusal(400, -2010, "Account has insufficient balance for requested action.")

    def error(self, code, message):
        return {"code": code, "msg": message} if code else None

    def route(self, method, path, query, headers, body):
        text, name = query or body, path.split("/", 3)[-1]
        asked = query_of(text)
        symbol = asked.get("symbol", "").removesuffix("USDT")
        match name:
            case "exchangeInfo":
                return 200, {"symbols": [self.market(each) for each in "ABCD"]}
            case "time":
                return 200, {"serverTime": self.server_time()}
            case "ticker/24hr":
                return 200, {"symbol": asked["symbol"], "lastPrice": repr(self.prices[symbol])}
        signed = text.partition("&signature=")[0].encode()
        if headers.get("X-MBX-APIKEY") != KEY:
            raise Refusal(401, -2015, f"Invalid API-key {headers.get('X-MBX-APIKEY')}.")
        if self.behind and int(asked["timestamp"]) > self.server_time() + 1000:
            raise Refusal(400, -1021, "Timestamp for this request was 1000ms ahead of the server.")
        if self.public_key:
            self.public_key.verify(base64.b64decode(asked["signature"]), signed)
        elif asked["signature"] != hmac.new(SECRET.encode(), signed, "sha256").hexdigest():
            raise Refusal(400, -1022, "Signature for this request is not valid.")
        recent = [a for a in self.activities if _ms(a.time) >= int(asked.get("startTime", 0))]
        match method, name:
            case "POST", "order":
                return 200, self.order(self.submit(symbol, asked))
            case "GET" | "DELETE", "order":
                return 200, self.order(self.find(symbol, asked, cancels=method == "DELETE"))
            case "GET", "myTrades" | "userTrades":
                until = int(asked.get("endTime", 2**62))
                fills = [a for a in recent if a.kind == "fill" and a.order.symbol == symbol]
                fills = [each for each in fills if _ms(each.time) <= until]
                return 200, [self.trade(each) for each in fills[: int(asked["limit"])]]
        return 200, self.read(name, asked, recent)

    def server_time(self):
        return int(1000 * (time.time() - self.behind)) if self.behind else _ms(self.now)

    def read(self, name, asked, recent):
        match name:
            case "account":
                locked = defaultdict(float)
                for order in self.working():
                    left = order.quantity - order.filled
                    locked["USDT"] += max(left, 0) * self.prices[order.symbol]
                    locked[order.symbol] += max(-left, 0)
                balances = [
                    {"asset": k, "free": _text(v - locked[k]), "locked": _text(locked[k])}
                    for k, v in {"USDT": self.cash, **self.positions}.items()
                ]
                return {"uid": 77, "balances": balances}
            case "capital/deposit/hisrec":
                return [
                    {"id": f"d{a.number}", "coin": "USDT", "amount": _text(a.amount), "status": 1}
                    | {"insertTime": _ms(a.time)}
                    for a in recent
                    if a.kind == "deposit" and a.amount > 0
                ]
            case "capital/withdraw/history":
                return [
                    {"id": f"w{a.number}", "coin": "USDT", "amount": _text(-a.amount - 1)}
                    | {"transactionFee": "1", "status": 6, "applyTime": f"{a.time:%F %T}"}
                    for a in recent
                    if a.kind == "deposit" and a.amount < 0
                ]
        raise Refusal(404, None, "Not Found")

    def submit(self, symbol, asked):
        name, size = asked["newClientOrderId"], Decimal(asked["quantity"])
        quantity = float(size) if asked["side"] == "BUY" else -float(size)
        reduces = asked.get("reduceOnly") == "true"
        assert asked["type"] == ("LIMIT" if "price" in asked else "MARKET") and len(name) <= 36
        if Decimal(asked.get("price", 0)) % Decimal(self.tick):
            raise Refusal(400, -1013, "Filter failure: PRICE_FILTER")
        if any(each.client_id == name for each in self.working()):
            raise Refusal(400, -2010, "Duplicate order sent.")
        if self.order_error:
            raise self.order_error
        if size > Decimal(self.most):
            raise Refusal(400, -1013, "Filter failure: MARKET_LOT_SIZE")
        if size <= 0 or size % Decimal(self.step):
            raise Refusal(400, -1013, "Filter failure: LOT_SIZE")
        if float(size) * self.prices[symbol] < self.least and not reduces:
            raise Refusal(400, -1013, "Filter failure: NOTIONAL")
        self.check_funds(symbol, quantity, reduces)
        return self.place(name, symbol, quantity, limit=float(asked.get("price", 0)))

    def check_funds(self, symbol, quantity, reduces):
        free = {
            each["asset"]: float(each["free"]) for each in self.read("account", {}, [])["balances"]
        }
        cost = quantity * self.prices[symbol] * self.ask * (1 + self.fee * (not self.fee_in_coin))
        if cost > free["USDT"] + 1e-6 or -quantity > free.get(symbol, 0):
            raise self.refusal_for_funds()

    def find(self, symbol, asked, cancels):
        for order in reversed(self.orders):
            names = (order.client_id, str(order.number))
            if (
                order.symbol == symbol
                and (asked.get("origClientOrderId") or asked["orderId"]) in names
            ):
                if cancels and order.status != "open":
                    break
                order.status = "canceled" if cancels else order.status
                return order
        if cancels:
            raise Refusal(400, -2011, "Unknown order sent.")
        raise Refusal(400, -2013, "Order does not exist.")

    def market(self, coin):
        lots = {"minQty": self.step, "maxQty": "9000000", "stepSize": self.step}
        return {
            "symbol": f"{coin}USDT",
            "status": "TRADING",
            "baseAsset": coin,
            "quoteAsset": "USDT",
            "orderTypes": ["LIMIT", "MARKET"],
            "isSpotTradingAllowed": True,
            "filters": [
                {"filterType": "PRICE_FILTER", "tickSize": self.tick},
                {"filterType": "LOT_SIZE", **lots},
                {"filterType": "MARKET_LOT_SIZE", **lots, "maxQty": self.most},
                {"filterType": "NOTIONAL", "minNotional": str(self.least)},
            ],
        }

    def order(self, order):
        opened = "PARTIALLY_FILLED" if order.filled else "NEW"
        return {
            "symbol": f"{order.symbol}USDT",
            "orderId": order.number,
            "clientOrderId": order.client_id,
            "origQty": _text(abs(order.quantity)),
            "executedQty": _text(abs(order.filled)),
            "cummulativeQuoteQty": _text(abs(order.value)),
            "status": STATUSES.get(order.status, opened),
            "type": "MARKET",
            "side": "BUY" if order.quantity > 0 else "SELL",
            "time": _ms(order.time),
        }

    def trade(self, each):
        return {
            "symbol": f"{each.order.symbol}USDT",
            "id": each.number,
            "orderId": each.order.number,
            "price": repr(each.price),
            "qty": _text(abs(each.quantity)),
            "commission": _text(each.fee),
            "commissionAsset": each.currency,
            "time": _ms(each.time),
            "isBuyer": each.quantity > 0,
            "isMaker": False,
        }


class FakePerpetuals(FakeBinance):
    """USDT perpetuals in one-way mode. `cash` is as if the positions had been bought."""

    arguments = ("broker=ccxt", "broker.symbols={A:A/USDT:USDT,B:B/USDT:USDT,C:C/USDT:USDT}")

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.entries, self.side = defaultdict(float), "BOTH"

    def fill(self, order, quantity, price):
        held, entry = self.positions[order.symbol], self.entries[order.symbol]
        if held * quantity >= 0:
            self.entries[order.symbol] = (held * entry + quantity * price) / (held + quantity)
        elif abs(quantity) > abs(held):
            self.entries[order.symbol] = price
        super().fill(order, quantity, price)

    def check_funds(self, symbol, quantity, reduces):
        held = self.positions[symbol]
        if reduces and (quantity * held >= 0 or abs(quantity) > abs(held)):
            raise Refusal(400, -2022, "ReduceOnly Order is rejected.")
        if not reduces and quantity * held < 0:  # Binance allows it, but the tests must not
            raise Refusal(400, -2010, "A position was reduced without reduceOnly.")

    def market(self, coin):
        contract = {"contractType": "PERPETUAL", "deliveryDate": 4133404800000}
        return super().market(coin) | contract | {"marginAsset": "USDT", "pair": f"{coin}USDT"}

    def read(self, name, asked, recent):
        held = {symbol: quantity for symbol, quantity in self.positions.items() if quantity}
        match name:
            case "account":
                wallet = self.cash + sum(q * self.entries[symbol] for symbol, q in held.items())
                money = {"walletBalance": wallet, "marginBalance": self.equity, "initialMargin": 0}
                money["availableBalance"] = self.equity
                return {"assets": [{"asset": "USDT"} | {k: _text(v) for k, v in money.items()}]}
            case "leverageBracket":
                bracket = {"notionalFloor": 0, "maintMarginRatio": 0.004}
                return [{"symbol": f"{each}USDT", "brackets": [bracket]} for each in "ABCD"]
            case "positionRisk":
                return [self.position(*each) for each in held.items()]
            case "income":
                kinds = {"funding": "FUNDING_FEE", "deposit": "TRANSFER"}
                others = ("COMMISSION_REBATE", "REFERRAL_KICKBACK", "INSURANCE_CLEAR")
                kinds |= {name: name for name in others}
                rows = [
                    {"symbol": f"{a.symbol}USDT" if a.symbol else "", "incomeType": kinds[a.kind]}
                    | {"income": _text(a.amount), "asset": "USDT", "time": _ms(a.time)}
                    | {"tranId": a.number}
                    for a in recent
                    if a.kind in kinds
                ]
                return [r for r in rows if asked.get("incomeType") in (None, r["incomeType"])]
        raise Refusal(404, None, "Not Found")

    def position(self, symbol, quantity):
        entry, price = self.entries[symbol], self.prices[symbol]
        numbers = {"positionAmt": quantity, "entryPrice": entry, "markPrice": price}
        numbers |= {"unRealizedProfit": quantity * (price - entry), "notional": quantity * price}
        numbers |= {
            "liquidationPrice": 0,
            "isolatedMargin": 0,
            "initialMargin": 1,
            "maintMargin": 1,
        }
        names = {"symbol": f"{symbol}USDT", "positionSide": self.side, "marginAsset": "USDT"}
        return names | {name: _text(value) for name, value in numbers.items()}
