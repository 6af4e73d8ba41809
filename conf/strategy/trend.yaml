_target_: trl_trading.strategies.trend
length: 252  # the bars that it looks back on
position_volatility: 0.1  # the yearly volatility that a position gives its equal share of equity
