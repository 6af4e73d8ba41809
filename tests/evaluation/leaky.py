"""Transforms that see the future, and one that does not."""

import torch

from trl_trading.transforms import Observation, Overlay, Reward, market_feature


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
