_target_: trl_trading.strategies.trend
length: 252  # the look-back, in bars
position_volatility: 0.1  # the yearly volatility that a position gives its equal share of equity
