_target_: trl_trading.strategies.carry
column: carry  # the field of the data that holds the carry
length: 21  # the look-back, in bars
position_volatility: 0.1  # the yearly volatility that a position gives its equal share of equity
