_target_: trl_trading.strategies.pamr
epsilon: 0.5  # the reversion threshold, as a bar's gross return
