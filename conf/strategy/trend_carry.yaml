_target_: trl_trading.strategies.trend_carry
shrinkage: 0.6  # the share by which correlations are moved towards zero
position_volatility: 0.1  # about the yearly volatility of the book, at signals of size 1
