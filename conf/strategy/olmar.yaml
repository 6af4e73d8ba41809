_target_: trl_trading.strategies.olmar
window: 5  # the bars in the moving average
epsilon: 10.0  # the reversion threshold, as a bar's gross return
