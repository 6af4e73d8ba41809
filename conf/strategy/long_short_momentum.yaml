_target_: trl_trading.strategies.long_short_momentum
length: 252  # the look-back, in bars
skip: 21  # the most recent bars that the look-back skips
