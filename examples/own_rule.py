"""A strategy is a plain function from bars to target weights.

trl-trading backtest strategy=own_rule.breakout env.short=true
"""


def breakout(bars, length=100):
    """Long after a new high, and short after a new low. Other bars are NaN, and place no order."""
    close = bars["close"]
    earlier = close.shift().rolling(length)
    side = 1.0 * (close > earlier.max()) - (close < earlier.min())
    return side.where(side != 0) / len(bars.assets)
