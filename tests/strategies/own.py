"""Strategies as users write them."""

import numpy as np

from trl_trading.strategies import Strategy, strategy


def plain(bars, length=5):
    return bars["close"].pct_change(length).clip(-0.3, 0.3)


@strategy
def weekly(bars, size=0.2):
    return (size * np.sign(bars["close"].pct_change(3)))[bars.times.day_of_week == 0]


def peeks(bars):
    return 0.3 * np.sign(bars["close"].pct_change().shift(-2))


def peeks_by_gaps(bars):
    return (0 * bars["close"]).where(bars["close"].pct_change().shift(-2) > 0)


class Reverting(Strategy):
    """It is fitted, and `weights` keeps state."""

    calls = 0

    def fit(self, bars):
        self.mean, self.last = bars["close"].mean(), bars.times[-1]

    def weights(self, bars):
        self.calls += 1
        return (1 - bars["close"] / self.mean).clip(-0.3, 0.3) / self.calls


class Memorises:
    """It knows the training period by heart, and does not extend `Strategy`."""

    def fit(self, bars):
        self.later = np.sign(bars["close"].pct_change().shift(-1))

    def weights(self, bars):
        return 0.3 * self.later.reindex(bars.times).fillna(np.sign(bars["close"].diff()))


def in_words(bars):
    return bars["close"].map(lambda close: "buy")


def blind():
    return 0.1
