"""Transforms of your own: a feature of the market, and a penalty on the account.

Run this file to use them from a script. From this folder, the command line finds them too:

    trl-trading train --config-dir conf transforms=mine
    trl-trading train +transforms.peak._target_=custom_transform.below_peak
"""

import trl_trading as tt
from trl_trading.transforms import Penalty, market_feature


@market_feature
def below_peak(bars, length=60):
    """How far each close is under its recent high. It is computed once, and normalised."""
    close = bars["close"]
    return close / close.rolling(length, min_periods=1).max() - 1


class Concentration(Penalty):
    """The sum of the squared weights."""

    def penalty(self, before, after):
        return self.env.state.weights.square().sum(-1, keepdim=True)


if __name__ == "__main__":
    mine = [below_peak(length=20), Concentration(weight=0.1)]
    run = tt.train(tt.compose("frames=20000"), transforms=mine)
    print(tt.backtest(run, "env.fee=0.002").metrics.round(3))
