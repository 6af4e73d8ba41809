"""Parts that see the future, and some that do not."""

from functools import lru_cache

import numpy as np
import pandas as pd
import torch

from trl_trading.envs import Orders, Weights
from trl_trading.envs.rules import Rule, Schedule
from trl_trading.ledger import Reason
from trl_trading.transforms import MarketFeature, Observation, Overlay, Reward, market_feature


@market_feature
def centred(bars):
    return bars["close"].rolling(5, center=True).mean()


@market_feature
def scaled_on_everything(bars):
    return (bars["close"] - bars["close"].mean()) / bars["close"].std()


@market_feature
def back_filled_start(bars):
    return bars["close"].rolling(30).mean().bfill()


@market_feature
def back_filled_column(bars):
    return bars["extra"].bfill()


@market_feature
def back_filled_prices(bars):
    return bars["close"].bfill().mean(axis=1)


@market_feature
def shifted(bars):
    return bars["close"].shift(-1) > bars["close"]


@market_feature
def coarse_too_early(bars):
    return bars["close"].resample("4h").last().reindex(bars.times, method="ffill")


@market_feature
def survivors(bars):
    return bars["close"].notna() & bars["close"].iloc[-1].notna()


@market_feature
def honest(bars):
    return bars["close"].ewm(span=9).mean() / bars["close"].expanding().max()


class Peek(Observation):
    shape = (1,)

    def __init__(self):
        super().__init__("Peek")

    def observe(self, tensordict):
        return self.env.market.close[tensordict["bar"] + 1, :1].float()


class Hindsight(Reward):
    def reward(self, before, after):
        return self.env.market.close[after["bar"] + 1, :1]


class Broken(Observation):
    """NaN for the second asset on bar 100."""

    shape = (2, 1)

    def __init__(self):
        super().__init__("broken")

    def observe(self, tensordict):
        values = torch.zeros(len(tensordict), 2, 1)
        values[tensordict["bar"] == 100, 1] = torch.nan
        return values


@market_feature
def next_range(bars):
    return (bars["high"] / bars["low"]).shift(-1)


class Body(Observation):
    shape = (3, 1)

    def __init__(self):
        super().__init__("Body")

    def observe(self, tensordict):
        market, coming = self.env.market, tensordict["bar"] + 1
        return (market.close[coming] > market.open[coming]).float().unsqueeze(-1)


class Timing(Overlay):
    def adjust(self, orders, state):
        rises = self.env.market.close[state.bar + 1] > self.env.market.open[state.bar + 1]
        return orders._replace(quantity=orders.quantity * rises)


def centred_gap(bars):
    return bars["close"].rolling(5, center=True).mean() / bars["close"] - 1


class Centred(Weights):
    """Buys only what is below its centred mean."""

    def prepare(self, market, account):
        self.buys = market.tensor(self.gap(market.bars).to_numpy() > 0)
        return super().prepare(market, account)

    def gap(self, bars):
        return centred_gap(bars)

    def orders(self, action, state):
        return super().orders(action * self.buys[state.bar], state)


class Trailing(Centred):
    def gap(self, bars):
        return bars["close"].rolling(5).mean() / bars["close"] - 1


class Fussy(Trailing):
    """Honest, but takes no bars with a jump."""

    def gap(self, bars):
        if (bars["close"].pct_change().abs() > 0.3).any(axis=None):
            raise ValueError("a jump")
        return super().gap(bars)


class MonthEndScheme(Centred):
    def gap(self, bars):
        coming = bars["close"].shift(-1) / bars["close"] - 1
        return coming.where(pd.Series(bars.times.is_month_end, bars.times), 1.0, axis=0)


class Dodge(Rule):
    reason = Reason.TURBULENCE

    def schedule(self, bars, account):
        return Schedule(after_decision=(bars["close"].shift(-1) < bars["close"]).to_numpy())


CALENDAR = {
    "fridays": lambda times: times.day_of_week == 4,
    "month_ends": lambda times: times.is_month_end & (times.hour == times.hour.max()),
    "last_hour": lambda times: times.hour == 23,
    "third_fridays": lambda times: (times.day_of_week == 4) & ((times.day - 1) // 7 == 2),
}


@market_feature
def sometimes(bars, when="fridays"):
    """The next bar's range on some bars: it says nothing of the sign of a return."""
    spread = bars["high"] / bars["low"]
    return spread.mask(pd.Series(CALENDAR[when](bars.times), bars.times), spread.shift(-1), axis=0)


class FridayReward(Reward):
    def reward(self, before, after):
        fridays = torch.tensor(self.env.bars.times.day_of_week == 4)[before["bar"], None]
        return self.env.market.close[after["bar"] + 1, :1] * fridays


class Smoothed(Overlay):
    """Has state, and is honest unless it is told how far to peek."""

    def __init__(self, ahead=0):
        super().__init__()
        self.ahead, self.mean = ahead, 1.0

    def adjust(self, orders, state):
        ratio = self.env.market.close[state.bar + self.ahead] / state.price
        self.mean = (self.mean + ratio.mean()) / 2
        return Orders(orders.quantity * self.mean)


def memoised(key, compute=centred_gap):
    """A feature class with a cache of its own."""
    cache = {}

    class Memoised(MarketFeature):
        def __init__(self):
            super().__init__("kept")

        def compute(self, bars):
            if key(bars) not in cache:
                cache[key(bars)] = compute(bars)
            return cache[key(bars)]

    return Memoised


@lru_cache
def _kept_gap(bars):
    return centred_gap(bars)


@market_feature
def lru_cached(bars):
    return _kept_gap(bars)


class Given(Observation):
    """Shows a `[time, asset]` table that was computed elsewhere."""

    def __init__(self, table):
        super().__init__("given")
        self.table = torch.tensor(np.nan_to_num(table), dtype=torch.float32)[..., None]

    @property
    def shape(self):
        return tuple(self.table.shape[1:])

    def observe(self, tensordict):
        return self.table[tensordict["bar"]]


@market_feature
def weekday(bars):
    return pd.Series(bars.times.day_of_week + bars.times.year, bars.times)


@market_feature
def seldom(bars):
    """The next bar's range after a rare fall, and else 0."""
    return (bars["high"] / bars["low"]).shift(-1).where(bars["close"].pct_change() < -0.055, 0)


@market_feature
def unseeded(bars):
    return bars["close"] * np.random.default_rng().random()
