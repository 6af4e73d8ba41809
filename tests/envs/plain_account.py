"""One account in plain Python, written from docs/market-model.md, to hold the ledger against."""

import math


def sign(x):
    return (x > 0) - (x < 0)


def largest(fits):
    """The largest share in [0, 1] that fits, by bisection."""
    if fits(1.0):
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


class PlainAccount:
    is_maker = False

    def __init__(self, bars, account, whole_shares=False, max_drawdown=1e9, profit_target=1e9):
        self.b, self.whole_shares = account, whole_shares
        self.lot = account.lot_size or (1.0 if whole_shares else None)
        self.assets = range(len(bars.assets))
        self.field = {name: bars.array(name).tolist() for name in bars.fields}
        self.days = [(time - bars.times[0]).days for time in bars.times]
        self.cash, self.t = account.cash, 0
        self.held, self.missing = [0.0 for _ in self.assets], [0 for _ in self.assets]
        self.entry, self.stop, self.take = ([0.0 for _ in self.assets] for _ in range(3))
        self.mark = [1.0 for _ in self.assets]
        self.mark = self.prices("close", 0)
        self.settled = self.mark  # the prices up to which futures have been paid for
        self.peak, self.max_drawdown, self.profit_target = self.cash, max_drawdown, profit_target
        self.ruined, self.triggered = False, [False for _ in self.assets]

    def live(self, t, a):
        return not math.isnan(self.field["close"][t][a])

    def prices(self, name, t):
        row = self.field[name][t]
        return [
            row[a] * self.b.multiplier if self.live(t, a) else self.mark[a] for a in self.assets
        ]

    def volume(self, t, a):
        return self.field["volume"][t][a] / self.b.multiplier

    def is_member(self, t, a):
        known = (row[a] for row in self.field.get("universe_member", [])[t::-1])
        return next(
            (bool(v) for v in known if not math.isnan(v)), "universe_member" not in self.field
        )

    def paid(self, a, price):
        """The cash that one unit changes hands for. A future's is its gain since settlement."""
        return price - self.settled[a] if self.b.futures else price

    def equity(self, prices):
        return self.cash + sum(self.held[a] * self.paid(a, prices[a]) for a in self.assets)

    def rate(self, name):
        value = getattr(self.b, name)
        return self.rates[value] if isinstance(value, str) else value

    def cost(self, t, a, quantity, price):
        if quantity == 0:
            return 0.0
        b, value = self.b, abs(quantity) * price
        rate = b.sell_fee if quantity < 0 and b.sell_fee is not None else b.fee
        if self.is_maker:
            fee = value * (rate if b.maker_fee is None else b.maker_fee)
            return max(fee, b.min_fee) if b.min_fee else fee
        last = max(row for row in range(t + 1) if self.live(row, a))
        spread = self.field[b.spread][last][a] if isinstance(b.spread, str) else b.spread
        impact = (
            b.impact * math.sqrt(abs(quantity) / self.volume(t, a)) if b.impact and last == t else 0
        )
        return max(value * rate, b.min_fee) + value * (spread / 2 + impact)

    def book(self, t, a, quantity, price):
        self.cash -= quantity * self.paid(a, price) + self.cost(t, a, quantity, price)
        self.held[a] += quantity

    def lots(self, quantity):
        return math.trunc(quantity / self.lot * (1 + 1e-11)) * self.lot if self.lot else quantity

    def nearest(self, order, held):
        if not self.lot:
            return order
        if order * held < 0 and abs(held + order) < self.lot / 2:
            return -held
        return sign(order) * math.ceil(abs(order) / self.lot - 0.5 - 1e-9) * self.lot

    def capped(self, t, a, quantity):
        if self.b.max_volume_share is None:
            return quantity
        return sign(quantity) * min(
            abs(quantity), self.lots(self.volume(t, a) * self.b.max_volume_share)
        )

    def allowed(self, t, a, q, price, worth):
        b, held = self.b, self.held[a]
        if not self.live(t, a) or (q != -held and abs(q) * price < 1e-10 * worth):
            return 0.0
        q = q if b.short else max(q, -held)
        q = self.capped(t, a, self.nearest(q, held))
        if q != -held and abs(q) * price < max(b.min_trade, b.no_trade_band * worth):
            return 0.0
        sold = max(min(-q, held), 0)
        return 0.0 if self.cost(t, a, -sold, price) > sold * price else q

    def ration(self, base, wanted, fits):
        """`base` plus as much of `wanted` as fits."""

        def plus(start, more, share):
            return [s + m * share for s, m in zip(start, more, strict=True)]

        groups = [wanted]
        if self.whole_shares:
            ranked = sorted(self.assets, key=lambda a: -abs(wanted[a]))
            groups = [[wanted[a] * (a == chosen) for a in self.assets] for chosen in ranked]
        for group in groups:
            share = largest(lambda s, start=base, more=group: fits(plus(start, more, s)))
            share *= share > 1e-9
            base = plus(base, [self.lots(each * share) for each in group], 1)
        return base

    def ration_lots(self, base, wanted, asked, fits):
        """`base` plus the nearest lots if they fit; else the full lots, and then one more each."""
        nearest = [b + self.lots(w) for b, w in zip(base, wanted, strict=True)]
        if fits([b + w for b, w in zip(base, wanted, strict=True)]):
            return nearest
        full = [
            min(w, self.lots(q - b), key=abs) for b, w, q in zip(base, wanted, asked, strict=True)
        ]
        taken = self.ration(base, full, fits)
        for a in sorted(self.assets, key=lambda a: -abs(asked[a] - taken[a])):
            more = [t + sign(wanted[a]) * self.lot * (a == i) for i, t in enumerate(taken)]
            if abs(nearest[a] - taken[a]) > self.lot / 2 and fits(more):
                taken = more
        return taken

    def execute(self, t, orders, prices, stops, takes):
        b, worth = self.b, self.equity(prices)
        wanted = [self.allowed(t, a, orders[a], prices[a], worth) for a in self.assets]
        closing = [
            sign(q) * min(abs(q), abs(h)) if q * h < 0 else 0.0
            for q, h in zip(wanted, self.held, strict=True)
        ]
        opening = [q - c for q, c in zip(wanted, closing, strict=True)]

        def costs(trades):
            return sum(self.cost(t, a, trades[a], prices[a]) for a in self.assets)

        def has_cash(trades):
            return sum(trades[a] * prices[a] for a in self.assets) + costs(trades) <= self.cash

        def has_room(trades):
            gross = sum(abs(self.held[a] + trades[a]) * prices[a] for a in self.assets)
            return gross <= b.leverage * (worth - costs(trades))

        if b.leverage <= 1 and not b.futures:
            paid = self.ration([min(c, 0) for c in closing], [max(c, 0) for c in closing], has_cash)
            opening = [o * (p == c) for o, p, c in zip(opening, paid, closing, strict=True)]
            closing = paid
        if self.lot and not self.whole_shares:
            filled = self.ration_lots(closing, opening, orders, has_room)
        else:
            filled = self.ration(closing, opening, has_room)
        for a, q in enumerate(filled):
            before = self.held[a]
            if q == 0 or (q * before >= 0 and abs(q) * prices[a] < b.min_trade):
                continue
            self.book(t, a, q, prices[a])
            if q * self.held[a] > 0:
                kept = before if before * q > 0 else 0.0
                self.entry[a] = (
                    kept * self.entry[a] + (self.held[a] - kept) * prices[a]
                ) / self.held[a]
                self.stop[a], self.take[a], self.triggered[a] = stops[a], takes[a], False

    def accrue(self, prices, days):
        b, years = self.b, days / 365
        values = [q * p for q, p in zip(self.held, prices, strict=True)]
        owed = sum(-value for value in values if value < 0)
        free = self.equity(prices) if b.futures else self.cash - owed
        self.cash += (
            max(free, 0) * ((1 + self.rate("cash_rate")) ** years - 1)
            + min(free, 0) * ((1 + b.loan_rate) ** years - 1)
            + owed * ((1 + self.rate("short_rate")) ** years - 1)
            - sum(map(abs, values)) * b.roll_cost * years
            - owed * b.borrow_rate * years
            - sum(values) * b.funding_rate * days * 24 / (b.funding_hours or 8)
        )

    def liquidate(self, t, start, worst):
        def along(way):
            return [s + way * (w - s) for s, w in zip(start, worst, strict=True)]

        def safe(way):
            gross = sum(abs(q) * p for q, p in zip(self.held, along(way), strict=True))
            return self.equity(along(way)) > self.b.maintenance_margin * gross

        if (self.b.short or self.b.leverage > 1) and not safe(1.0):
            for a, price in enumerate(along(largest(safe))):
                if self.live(t, a):
                    self.book(t, a, -self.held[a], price)

    def exits(self, t, low, high, gapped):
        """`(price, is a stop)` by asset, for the positions whose level lies in this range."""
        found = {}
        for a in self.assets:
            side = sign(self.held[a])
            if not (side and self.stop[a] and self.live(t, a)) or a in (gapped or ()):
                continue
            stop = self.entry[a] * (1 - side * self.stop[a])
            take = self.entry[a] * (1 + side * self.take[a])
            worst, best = (low[a], high[a])[::side]
            if self.triggered[a] or side * worst <= side * stop:
                found[a] = (worst if gapped is None else stop, True)
            elif side * best >= side * take:
                found[a] = (best if gapped is None else take, False)
        return found

    def leave(self, t, exits):
        for a, (price, is_stop) in exits.items():
            self.book(t, a, self.capped(t, a, -self.held[a]), price)
            self.triggered[a] = is_stop

    def resting(self, t, orders, opens):
        """Take the orders that wait out of `orders`. Return those that fill, with their limits."""
        found = {}
        for a, q in enumerate(orders):
            limit = self.mark[a] * (1 - sign(q) * self.b.limit_offset)
            is_forced = self.ruined or not self.is_member(t - 1, a)
            if q and not is_forced and not (opens[a] < limit if q > 0 else opens[a] > limit):
                orders[a] = 0.0
                low, high = self.prices("low", t)[a], self.prices("high", t)[a]
                if self.live(t, a) and (low < limit if q > 0 else high > limit):
                    found[a] = q, limit
        return found

    def fill_resting(self, t, resting, opens, stops, takes):
        exits = self.exits(t, self.prices("low", t), self.prices("high", t), ())
        for a, (_, is_stop) in exits.items():
            if is_stop and a in resting and resting[a][0] * self.held[a] < 0:
                del resting[a]
        prices = [resting[a][1] if a in resting else opens[a] for a in self.assets]
        reduces = {a: q * self.held[a] < 0 for a, (q, _) in resting.items()}
        self.is_maker = True
        for turn in False, True:
            orders = [resting[a][0] if reduces.get(a) is turn else 0.0 for a in self.assets]
            self.execute(t, orders, prices, stops, takes)
        self.is_maker = False
        return prices

    def protect(self, t, opens, gapped, rested):
        high, low = self.prices("high", t), self.prices("low", t)
        worst = [low[a] if self.held[a] > 0 else high[a] for a in self.assets]
        for a in rested:
            (high if self.held[a] > 0 else low)[a] = opens[a]
        exits = self.exits(t, low, high, gapped)
        bounded = [exits[a][0] if a in exits and exits[a][1] else worst[a] for a in self.assets]
        self.liquidate(t, opens, bounded)
        self.leave(t, exits)
        if self.b.max_volume_share:
            self.liquidate(t, opens, worst)

    def advance(self, orders, stops, takes):
        """Move on one bar, with the orders decided at this close."""
        t, before = self.t, self.equity(self.mark)
        orders = [-q for q in self.held] if self.ruined else orders
        orders = [q * self.live(t, a) for a, q in enumerate(orders)]
        orders = [q if self.is_member(t, a) else -self.held[a] for a, q in enumerate(orders)]
        self.rates = {name: rows[t][0] for name, rows in self.field.items()}
        if self.b.fill == "close":
            self.execute(t, orders, self.mark, stops, takes)
        self.accrue(self.mark, self.days[t + 1] - self.days[t] - 1)
        self.t = t = t + 1
        opens = self.prices("open", t)
        gapped, resting = self.exits(t, opens, opens, None), {}
        self.leave(t, gapped)
        if self.b.fill == "next_open":
            orders = [q * (a not in gapped) for a, q in enumerate(orders)]
            resting = self.resting(t, orders, opens) if self.b.order_type == "limit" else {}
            self.execute(t, orders, opens, stops, takes)
        self.accrue(opens, 1)
        if resting:
            opens = self.fill_resting(t, resting, opens, stops, takes)
        self.protect(t, opens, gapped, resting)
        self.mark = self.prices("close", t)
        for a in self.assets:
            self.missing[a] = 0 if self.live(t, a) else self.missing[a] + 1
            if self.missing[a] >= self.b.delist_after:
                value = self.held[a] * self.mark[a]
                usual = self.cost(t, a, -self.held[a], self.mark[a])
                self.cash += self.held[a] * self.paid(a, self.mark[a])
                self.cash -= abs(value) * self.b.delist_haircut + usual
                self.held[a] = 0.0
        if self.b.futures:
            self.cash, self.settled = self.equity(self.mark), self.mark
        equity = self.equity(self.mark)
        self.peak = max(self.peak, equity)
        self.ruined |= equity <= 1e-12 * before or equity <= self.peak * (1 - self.max_drawdown)
        self.ruined |= equity >= self.b.cash * (1 + self.profit_target)

    def orders_for(self, weights, max_weight, max_gross):
        """The orders for target weights, which are clipped and then scaled to the gross limit."""
        equity, low = self.equity(self.mark), -max_weight if self.b.short else 0
        trades = [self.live(self.t, a) and self.is_member(self.t, a) for a in self.assets]
        weights = [min(max(w, low), max_weight) * on for w, on in zip(weights, trades, strict=True)]
        stuck = sum(abs(self.held[a]) * self.mark[a] for a in self.assets if not trades[a])
        free, gross = max(max_gross - stuck / equity, 0), sum(map(abs, weights))
        scale = min(1, free / gross) if gross else 1
        return [weights[a] * scale * equity / self.mark[a] - self.held[a] for a in self.assets]
