_target_: trl_trading.strategies.long_short_momentum
length: 252  # the bars that it looks back on
skip: 21  # the newest of those, which are left out
