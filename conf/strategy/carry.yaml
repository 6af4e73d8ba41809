_target_: trl_trading.strategies.carry
column: carry  # of the data
length: 21  # the bars that it looks back on
position_volatility: 0.1  # the yearly volatility that a position gives its equal share of equity
